"""Collects the numbers from one call of the logger to the next, and hands them over."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve.kernels.numerics import joint_norm, moved
from gradvalve.monitoring.layers import ABSENT, Layers, Norms, joined, norms_of
from gradvalve.optim.histories import labelled_rules

_MOST_LOSSES = 256  # In one window. In a longer one, several steps share a mean.


class Entry(NamedTuple):
    """The steps since the last entry. The dicts are by layer, and lack those with nothing to say."""

    step: int
    losses: dict[int, float]  # By step, the mean of its calls.
    grad_norm: float | None
    grad_norms: dict[str, float]
    update_ratios: dict[str, float]
    weight_norms: dict[str, float]
    counts: dict[str, tuple[int, int]]  # Each rule's calls, and those in which it acted.

    def values(self) -> dict[str, float]:
        rates = {rule: acted / calls for rule, (calls, acted) in self.counts.items() if calls}
        named = {"grad_norm": self.grad_norms, "update_ratio": self.update_ratios}
        named |= {"weight_norm": self.weight_norms, "rate": rates}
        total = {} if self.grad_norm is None else {"grad_norm": self.grad_norm}
        return total | {f"{kind}/{name}": x for kind, table in named.items() for name, x in table.items()}


class Window:
    def __init__(self, layers: Layers, every: int) -> None:
        self._layers, self._steps_per_loss = layers, -(-every // _MOST_LOSSES)
        self._peaks: Tensor | None = None  # The largest global norm, and then the largest of each layer.
        self._losses: dict[int, tuple[Any, int]] = {}  # Their sum and their number.
        self._counts: dict[str, tuple[int, int]] = {}

    def add_gradients(self, norms: Norms, *, may_overflow: bool) -> None:
        """A GradScaler's overflows are left out, since they say nothing of the model."""
        total = joint_norm(norms.values, 2)
        peaks = torch.cat([total[None], self._layers.by_layer(norms)])
        if may_overflow:
            peaks = peaks.where(total.isfinite(), ABSENT)
        if (old := self._peaks) is not None:
            peaks[: len(old)] = peaks[: len(old)].maximum(moved(old, peaks.device, peaks.dtype))
        self._peaks = peaks

    def add_loss(self, step: int, loss: Tensor | float) -> None:
        total, count = self._losses.get(first := step - step % self._steps_per_loss, (0.0, 0))
        self._losses[first] = total + loss, count + 1

    def start_counting(self, optimizers: Sequence[Optimizer]) -> None:
        self._new_counts(optimizers)

    def close(
        self,
        step: int,
        optimizers: Sequence[Optimizer],
        weights: list[Tensor],
        updates: list[tuple[Norms, Norms]],
    ) -> Entry:
        """`updates` has the norms before the last step, and those of its change. Here the host waits."""
        total, *peaks = [ABSENT] if self._peaks is None else self._peaks.tolist()
        losses = {first: float(summed) / count for first, (summed, count) in self._losses.items()}
        self._peaks, self._losses = None, {}
        sizes = self._read([norms_of(weights, weights)] if weights else [])
        before, changes = (self._read([pair[side] for pair in updates]) for side in (0, 1))
        # A layer that starts at zero moves by all of its new size.
        ratios = {
            name: x and x / (before[name] or sizes.get(name) or math.nan) for name, x in changes.items()
        }
        total = None if total == ABSENT else total
        return Entry(step, losses, total, self._named(peaks), ratios, sizes, self._new_counts(optimizers))

    def _read(self, parts: list[Norms]) -> dict[str, float]:
        return self._named(self._layers.by_layer(joined(parts)).tolist()) if parts else {}

    def _named(self, norms: list[float]) -> dict[str, float]:
        return {name: norm for name, norm in zip(self._layers.names, norms, strict=False) if norm != ABSENT}

    def _new_counts(self, optimizers: Sequence[Optimizer]) -> dict[str, tuple[int, int]]:
        old, stats = self._counts, {key: rule.stats for key, rule in labelled_rules(optimizers).items()}
        self._counts, new = {key: (one.calls, one.acted) for key, one in stats.items()}, {}
        for key, (calls, acted) in self._counts.items():
            calls_before, acted_before = old.get(key, (0, 0))
            was_reset = calls < calls_before or not 0 <= acted - acted_before <= calls - calls_before
            new[key] = (calls, acted) if was_reset else (calls - calls_before, acted - acted_before)
        return new


class Logger:
    """The user's function or writer. What it raises is a warning, once for each class of error."""

    def __init__(self, log: Any) -> None:
        if not (log is None or callable(log) or hasattr(log, "add_scalar")):
            raise TypeError(
                f"log must be a function of (values, step) or a TensorBoard writer, not {type(log).__name__}. "
                "Write, say, log=wandb.log or log=SummaryWriter()."
            )
        self._log = log
        self.fallback: Callable[[dict[str, float], int], object] | None = None  # A trainer's.
        self._errors: set[type] = set()

    def __call__(self, values: dict[str, float], step: int) -> None:
        try:
            if hasattr(self._log, "add_scalar"):
                for name, value in values.items():
                    self._log.add_scalar(name, value, step)
            elif (log := self.fallback if self._log is None else self._log) is not None:
                log(values, step)
        except Exception as error:
            if type(error) not in self._errors:
                self._errors.add(type(error))
                warn(
                    f"The monitor's logger raised {error!r} at step {step}. The run goes on, and the logger will be "
                    "called again, with no further warning for this error."
                )


def warn(message: str) -> None:
    """Where warnings are errors it logs the message instead, since the monitor must not end a run."""
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    except RuntimeWarning:
        logging.getLogger("gradvalve").warning("gradvalve: %s", message)
