"""Trains the network, and keeps all that is needed to resume or to write in one checkpoint."""

import dataclasses
import math
import pickle
import random
import statistics

import torch
from tqdm import tqdm

import gradvalve as gv

from .lines import Coding, Refusal
from .network import Synthesis

SIZES = {
    "small": {
        "network": {"hidden": 96, "layers": 3, "gaussians": 5, "windows": 2},
        "batch": 32,
        "rate": 3e-4,
        "decay": True,
        "steps": 1500,
    },
    "paper": {
        "network": {"hidden": 400, "layers": 3, "gaussians": 20, "windows": 10},
        "batch": 32,
        "rate": 1e-4,
        "decay": False,
        "steps": 30_000,
    },
}
SAVE_EVERY = 100
MOST_HELD_OUT = 512


class Run:
    """`settings` is an entry of SIZES, with `seed`, `clip`, `data` and what `start` measures added."""

    def __init__(self, settings, coding):
        self.settings, self.coding, self.losses = settings, coding, []
        torch.manual_seed(settings["seed"])
        options = {name: settings[name] for name in ("points_per_character", "clip")}
        self.network = Synthesis(len(coding.alphabet), **settings["network"], **options)
        self.optimizer = gv.optim.Chain(
            self.network.parameters(),
            gv.optim.RMSprop(alpha=0.95, eps=1e-4, centered=True, eps_inside_root=True),
            gv.optim.LR(settings["rate"]),
            gv.optim.Momentum(0.9),
        )

    @classmethod
    def start(cls, settings, lines):
        pace = sum(len(line.pen) for line in lines) / sum(len(line.text) for line in lines)
        longest = max(len(line.text) for line in lines)
        return cls({**settings, "points_per_character": pace, "longest": longest}, Coding.of(lines))

    @classmethod
    def load(cls, path):
        try:
            saved = torch.load(path, weights_only=True)
            run = cls(saved["settings"], Coding(**saved["coding"]))
            run.network.load_state_dict(saved["network"])
            run.optimizer.load_state_dict(saved["optimizer"])
            run.losses = saved["losses"]
        except FileNotFoundError:
            raise Refusal(f"There is no checkpoint at {path}. Make one with the train command.") from None
        except (LookupError, TypeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise Refusal(f"{path} is not a checkpoint of this example ({type(error).__name__}).") from None
        return run

    def save(self, path):
        saved = {"settings": self.settings, "coding": dataclasses.asdict(self.coding), "losses": self.losses}
        saved |= {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        path.parent.mkdir(parents=True, exist_ok=True)
        # Through another name, so that an interruption never leaves half a checkpoint.
        torch.save(saved, unfinished := path.with_name(path.name + ".partial"))
        unfinished.replace(path)

    def train(self, lines, path):
        """Goes on to the last step. Returns the loss on the lines that it held out."""
        lines = random.Random(0).sample(lines, len(lines))
        held = min(MOST_HELD_OUT, math.ceil(len(lines) / 20))
        held_out, by_length = lines[:held], sorted(lines[held:], key=lambda line: len(line.pen))
        last = self.settings["steps"]
        with tqdm(initial=len(self.losses), total=last, unit="step", mininterval=1) as bar:
            while len(self.losses) < last:
                self._step(self._pick(by_length))
                bar.set_postfix_str(
                    f"{statistics.fmean(self.losses[-50:]):.2f} nats per point", refresh=False
                )
                bar.update()
                if len(self.losses) % SAVE_EVERY == 0 or len(self.losses) == last:
                    self.save(path)
        with torch.no_grad():
            batches = [self.coding.batch(held_out[i : i + 64]) for i in range(0, held, 64)]
            return sum(self.network.loss(b).item() for b in batches) / sum(len(line.pen) for line in held_out)

    def _pick(self, by_length):
        """Lines of similar length, chosen by the step's number alone so that a resumed run gets the same."""
        chance, size = random.Random(f"{self.settings['seed']} {len(self.losses)}"), self.settings["batch"]
        first = chance.randrange(len(by_length))
        near = by_length[max(0, first - 8 * size) : first + 8 * size]
        return self.coding.batch(chance.sample(near, min(size, len(near))))

    def _step(self, batch):
        if self.settings["decay"]:
            left = 1 - len(self.losses) / self.settings["steps"]
            self.optimizer.param_groups[0]["lr"] = self.settings["rate"] * min(1, 2 * left)
        self.optimizer.zero_grad()
        loss = self.network.loss(batch)
        loss.backward()
        if not all(
            tensor.isfinite().all() for tensor in (loss, *(p.grad for p in self.network.parameters()))
        ):
            raise Refusal(
                f"Training diverged at step {len(self.losses) + 1}. The last checkpoint is as it was."
            )
        self.optimizer.step()
        self.losses.append(loss.item() / batch.is_point.sum().item())
