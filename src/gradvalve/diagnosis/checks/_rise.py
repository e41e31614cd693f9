"""A rise of the loss that the updates have caused, and the search for one that comes by degrees.

A rate that grows slowly makes no single jump that could be tested. So once the loss has crept above its first value,
a few updates in a row are measured.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks._displacement import (
    Shift,
    Snapshot,
    farthest,
    relative_change,
    slopes,
    snapshot,
)

_ALARM, _RUNAWAY = 2, 100  # Multiples of the first loss.
_JUMP = 5  # A loss this many times all the recent ones has not crept up.
_UPDATES = 8
_VIOLENT = 0.05  # The share of their own size by which each update moves the weights.
_OVERSHOOT = 0.05  # The share of the loss that the last update has added, on average.


@dataclasses.dataclass
class Rise:
    """The updates have driven the loss up, and it has not come back."""

    step: int
    index: int  # Of its first pass among those of the curve.
    before: float  # The ceiling until then.
    peak: float
    change: float  # The `relative_change` of the weights.
    culprit: Weight  # The one whose move added most to the loss.
    weights: list[Weight]
    alive: dict[Weight, float]  # The gradient norms until then.
    is_slight: bool = False  # Then a single good loss is enough to take it back.


@dataclasses.dataclass
class _Probe:
    """The measurements of some updates in a row."""

    step: int
    index: int
    alive: dict[Weight, float]
    last: Snapshot  # The weights in the latest pass.
    losses: list[float] = dataclasses.field(default_factory=list)
    changes: list[float] = dataclasses.field(default_factory=list)
    added: float = 0.0  # To the loss, by the updates.


class SlowRise:
    def __init__(
        self,
        run: Run,
        moved: Callable[[Snapshot], dict[Weight, Shift]],
        gradients: Callable[[Snapshot], Snapshot],
    ) -> None:
        self._run, self._moved, self._gradients = run, moved, gradients
        self._start = math.inf  # The loss at first.
        self._jumped_to = 0.0  # The loss after its latest jump, which may be the data's doing.
        self.alarm = math.inf  # A loss above this starts a probe.
        self.probe: _Probe | None = None
        self.rise: Rise | None = None
        self.has_rising_rate = False
        self.is_sure = False  # Until then, the rise counts only if weights lose their gradient.

    def begin(self, first_losses: Sequence[float]) -> None:
        """Several, since a noisy loss may start far below its usual size."""
        self._start = max(first_losses[0], statistics.median(first_losses))
        self.alarm = _ALARM * self._start

    def start_probe(
        self, loss: float, recent: Sequence[float], index: int, norms: dict[Weight, float]
    ) -> None:
        """`recent` and `norms` are those of the passes before."""
        if loss > _JUMP * max(recent, default=0.0):
            self.alarm, self._jumped_to = _ALARM * loss, loss
        else:
            self.probe = _Probe(self._run.step, index, norms, snapshot(norms))

    def measure(self, probe: _Probe, loss: float, norms: dict[Weight, float]) -> None:
        moved = self._moved(probe.last)
        if loss > _JUMP * max(probe.losses, default=math.inf):
            self._jumped_to = loss
        probe.losses.append(loss)
        probe.changes.append(relative_change(moved, norms))
        probe.added += sum(slopes(moved, self._gradients(probe.last), norms).values())
        probe.last = snapshot(norms)
        if len(probe.losses) < _UPDATES:
            return
        level, change = statistics.median(probe.losses), statistics.median(probe.changes)
        peak, self.probe, self.alarm = max(self.alarm, *probe.losses), None, 1.5 * max(self.alarm, level)
        if change < _VIOLENT or not moved:
            return
        if self.rise is None:
            facts = self._start, peak, change, farthest(moved), [*probe.alive], probe.alive
            self.rise = Rise(max(0, probe.step - 1), probe.index, *facts)
        if probe.added >= _OVERSHOOT * sum(probe.losses) and (
            self.has_rising_rate or level > _RUNAWAY * max(self._start, self._jumped_to)
        ):
            self.is_sure, self.alarm = True, math.inf

    def take_back(self) -> None:
        self.rise, self.is_sure, self.alarm = None, False, _ALARM * self._start
