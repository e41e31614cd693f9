"""The loss at each call of `backward`, and the learning rate of each optimizer, by step."""

import math

from gradvalve.diagnosis.capture.events import PassEnded, Run, Stepped
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.findings import Line
from gradvalve.diagnosis.report.charts import Curve, Point

_MOST_POINTS = 256
_FIRST_VALUES = 16
_MOST_SERIES = 16


class Series:
    """A number over time. When it is full, neighbouring points merge."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[float] = []  # The first finite values, which merging would blur.
        self.nonfinite_count = self.nonfinite_since = (
            0  # Of the latest values in a row; the first one's step.
        )
        self.width = 1  # Values per point.
        self._bins: list[
            list[float]
        ] = []  # Each is [step, finite values, their sum, low, high, other values].

    def add(self, step: int, value: float) -> None:
        bins = self._bins
        if self.count % self.width == 0:
            if len(bins) == _MOST_POINTS:
                bins[:] = map(_merged, bins[::2], bins[1::2])
                self.width *= 2
            bins.append([step, 0, 0.0, math.inf, -math.inf, 0])
        self.count += 1
        last = bins[-1]
        if not math.isfinite(value):
            last[5] += 1
            self.nonfinite_since = self.nonfinite_since if self.nonfinite_count else step
            self.nonfinite_count += 1
            return
        self.nonfinite_count = 0
        last[1:5] = last[1] + 1, last[2] + value, min(last[3], value), max(last[4], value)
        if len(self.first) < _FIRST_VALUES:
            self.first.append(value)

    def points(self) -> list[Point]:
        return [
            Point(int(step), min(max(total / count, low), high), low, high, bool(others))
            if count
            else Point(int(step), math.nan, math.nan, math.nan, True)
            for step, count, total, low, high, others in self._bins
        ]

    def curve(self, line: Line) -> Curve:
        return Curve(line, self.points(), self.width)


def _merged(a: list[float], b: list[float]) -> list[float]:
    return [a[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4]), a[5] + b[5]]


class Curves:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._losses: dict[Stack, Series] = {}
        self._outputs: dict[Stack, Series] = {}  # For `autograd.grad`, whose output is often not a loss.
        self._rates: dict[tuple[Line, str, str], Series] = {}

    def on_pass(self, event: PassEnded) -> None:
        if event.loss is not None and (event.accumulates or not self._losses):
            known = self._losses if event.accumulates else self._outputs
            self._add(known, event.stack, self._run.step, event.loss)

    def on_step(self, event: Stepped) -> None:
        if event.rates and event.optimizer.param_groups[0].get("lr") is not None:
            # One line may step several optimizers, and a script may make a new one for each step.
            first = next(iter(event.rates))
            self._add(
                self._rates, (event.line, first.variable, first.path), event.step, max(event.rates.values())
            )

    def _add(self, known: dict, key: object, step: int, value: float) -> None:
        if (series := known.get(key)) is None:
            if len(known) == _MOST_SERIES:
                del known[min(known, key=lambda key: known[key].count)]
            series = known[key] = Series()
        series.add(step, value)

    def losses(self) -> list[tuple[Line, Series]]:
        known = self._losses or self._outputs
        return [(_own_line(stack, list(known)), series) for stack, series in known.items()]

    def rates(self) -> list[tuple[Line, Series]]:
        return [(key[0], series) for key, series in self._rates.items()]


def _own_line(stack: Stack, stacks: list[Stack]) -> Line:
    """The innermost line that no other stack has, since several losses may share a function that calls backward."""
    shared = {line for other in stacks if other != stack for line in other}
    return next((line for line in stack if line not in shared), stack[0])
