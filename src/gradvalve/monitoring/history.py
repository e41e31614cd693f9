"""The run so far, for the doctor's page, in memory that does not grow with its length."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.optim import Optimizer

from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.findings import Conclusions, Line
from gradvalve.diagnosis.history.curves import Series
from gradvalve.diagnosis.history.layers import COLUMNS, Tally
from gradvalve.diagnosis.history.verdict import verdict_on
from gradvalve.diagnosis.report.charts import Charts, Layer, Rows, State, largest
from gradvalve.monitoring.layers import Layers
from gradvalve.monitoring.logs import Entry


class FixedReport(NamedTuple):
    """What a `Report` reads, where there is no doctor's session."""

    conclusions: Conclusions
    data: Charts

    def progress(self) -> tuple[int, int]:
        return self.conclusions.steps, self.conclusions.passes

    def conclude(self) -> Conclusions:
        return self.conclusions

    def charts(self) -> Charts:
        return self.data


class History:
    def __init__(self, layers: Layers, every: int, line: Line) -> None:
        """`line` is where the monitor was made."""
        self._layers, self._width, self._line = layers, every, line  # The width of a column is in steps.
        self._gradients: Rows = {}
        self._updates: Rows = {}
        self._loss, self._rates = Series(), dict[int, Series]()
        self._counts: dict[str, tuple[int, int]] = {}
        self._weight_norms: dict[str, float] = {}
        self._has_moved: set[str] = set()
        self.loss_line = line

    def add(self, entry: Entry, optimizers: Sequence[Optimizer]) -> None:
        while entry.step >= COLUMNS * self._width:
            self._width *= 2
            for row in (*self._gradients.values(), *self._updates.values()):
                row[:] = [*map(largest, zip(row[::2], row[1::2], strict=True)), *[None] * (COLUMNS // 2)]
        column = entry.step // self._width
        for rows, values in ((self._gradients, entry.grad_norms), (self._updates, entry.update_ratios)):
            for name, value in values.items():
                row = rows.get(name) or rows.setdefault(name, [None] * COLUMNS)
                row[column] = largest((row[column], value))
        for name, norm in entry.weight_norms.items():
            if entry.update_ratios.get(name) or norm != self._weight_norms.get(name, norm):
                self._has_moved.add(name)
        self._weight_norms = entry.weight_norms
        for step, loss in entry.losses.items():
            self._loss.add(step, loss)
        for position, optimizer in enumerate(optimizers):
            if rates := [float(g["lr"]) for g in optimizer.param_groups if g.get("lr") is not None]:
                self._rates.setdefault(position, Series()).add(entry.step, max(rates))
        for rule, (calls, acted) in entry.counts.items():
            old_calls, old_acted = self._counts.get(rule, (0, 0))
            self._counts[rule] = old_calls + calls, old_acted + acted

    def charts(self) -> Charts:
        gradients, updates = (
            ({name: _trimmed(row) for name, row in rows.items()}, self._width)
            for rows in (self._gradients, self._updates)
        )
        counts = [(rule, self._line, *pair) for rule, pair in self._counts.items() if pair[0]]
        losses = [self._loss.curve(self.loss_line)] if self._loss.count else []
        rates = [series.curve(self._line) for series in self._rates.values()]
        return Charts(gradients, updates, {}, counts, self._described_layers(), losses, rates)

    def verdict(self, steps: int) -> str:
        run = Watch(None).run
        run.step = run.step_calls = run.passes = steps
        run.weights.saw_optimizer = True
        run.weights_are_nonfinite = not all(norm < float("inf") for norm in self._weight_norms.values())
        sizes = dict.fromkeys(State, 0)
        for layer in self._described_layers():
            sizes[layer.state] += len(layer.parameters)
        frozen = sizes.pop(State.FROZEN)
        tally = Tally(sizes[State.UPDATED], sum(sizes.values()), frozen)
        return verdict_on(
            run, [(self.loss_line, self._loss)] * bool(self._loss.count), tally, len(self._rates)
        )

    def _described_layers(self) -> list[Layer]:
        layers = self._layers
        rows = zip(layers.names, layers.kinds, layers.parameter_names(), strict=True)
        return [
            Layer(x, "model", x, kind, self._state(x), own) for x, kind, own in rows if self._weight_norms
        ]

    def _state(self, layer: str) -> State:
        if (row := self._gradients.get(layer)) is None:
            return State.NO_GRADIENT if layer in self._weight_norms else State.FROZEN
        if not any(row):
            return State.ZERO_GRADIENT
        return State.UPDATED if layer in self._has_moved else State.NEVER_UPDATED


def _trimmed(row: list[float | None]) -> list[float | None]:
    return row[: max((column + 1 for column, value in enumerate(row) if value is not None), default=0)]
