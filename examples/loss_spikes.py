"""Corrupted batches make spikes in a small language model. Plots its loss under each kind of clip.

Needs the examples extra: pip install ".[examples]"
"""

import argparse
import statistics

import text
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Chain, Momentum

LENGTH, BATCH, WIDTH = 8, 256, 256
RULES = {
    "no clip": list,
    "ClipNorm(1)": lambda: gv.ClipNorm(1),
    "AutoClip()": gv.AutoClip,
    "ZClip(max_norm=None)": lambda: gv.ZClip(max_norm=None),
    "AdaGC(warmup=25)": lambda: gv.AdaGC(warmup=25),
    "AGC(0.05)": lambda: gv.AGC(0.05),
}


def train(rule, characters, kinds, steps, corrupted, seed):
    """The loss on held-out text after every second step. The model predicts a character from the eight before."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    layers = (
        nn.Embedding(kinds, 16),
        nn.Flatten(),
        nn.Linear(16 * LENGTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, kinds),
    )
    model = nn.Sequential(*layers)
    optimizer = Chain(model.parameters(), rule, Momentum(0.9), LR(0.2))
    split = len(characters) * 9 // 10
    held_out, losses = text.batch(characters[split:], LENGTH, 1024, generator), []

    def loss_on(inputs, targets):
        return nn.functional.cross_entropy(model(inputs.T), targets[-1])

    for step in range(steps):
        inputs, targets = text.batch(characters[:split], LENGTH, BATCH, generator)
        if step in corrupted:  # A damaged file: one random passage, over and over.
            inputs, targets = (
                torch.randint(kinds, (LENGTH, 1), generator=generator).expand(-1, BATCH) for _ in "xy"
            )
        optimizer.zero_grad()
        loss_on(inputs, targets).backward()
        optimizer.step()
        if step % 2:
            with torch.no_grad():
                losses.append(loss_on(*held_out).item())
    return losses


def plot(curves, corrupted, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for step in corrupted:
        axes.axvline(step, color="0.88", zorder=0)
    for name, losses in curves.items():
        axes.plot(range(1, 2 * len(losses), 2), losses, label=name, linewidth=1.2)
    best = min(min(losses) for losses in curves.values())
    axes.set(
        xlabel="step (grey: a corrupted batch)", ylabel="loss on held-out text", ylim=(best - 0.1, best + 3)
    )
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="a text file (default: Python's manual)")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="loss_spikes.png", help="the picture to write")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    characters, kinds = text.load(arguments.text, at_least=100)
    corrupted, curves = range(100, arguments.steps, 100), {}
    for name, make in RULES.items():
        curves[name] = losses = train(make(), characters, kinds, arguments.steps, corrupted, arguments.seed)
        later = losses[len(losses) // 3 :]
        print(
            f"{name:<22} final loss {statistics.fmean(losses[-10:]):.2f}, worst after the first third {max(later):.2f}"
        )
    plot(curves, corrupted, arguments.plot)
    print(f"Wrote {arguments.plot}")


if __name__ == "__main__":
    main()
