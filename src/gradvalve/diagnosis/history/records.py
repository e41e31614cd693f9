"""The norms that each `Record` has kept while the doctor watched."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.events import PassEnded, Stepped
from gradvalve.diagnosis.findings import Line
from gradvalve.diagnosis.history.curves import Series
from gradvalve.diagnosis.report.charts import Recorded
from gradvalve.engine.rows import RowTally
from gradvalve.engine.stats import tallies

_MOST_PLOTS, _MOST_FOR_A_LINE = 12, 6


@dataclasses.dataclass
class _Plot:
    tally: weakref.ref[RowTally]
    line: Line
    series: Series = dataclasses.field(default_factory=Series)
    calls: int = 0  # With those that the Record had dropped before they could be read.


class Records:
    """Finds them among all rules' tallies, so that it makes no difference where they sit."""

    def __init__(self) -> None:
        self._plots: list[_Plot] = []
        self._read: WeakIdDict[int] = WeakIdDict()  # Each tally's `added` when it was last read.
        self.has_left_out = False

    @contextlib.contextmanager
    def watching(self, guarded: Callable[..., Any]) -> Iterator[None]:
        """Rows from before or after this block are not the run's."""
        for tally in _row_tallies():
            self._read[tally] = tally.added
        try:
            yield
        finally:
            guarded(self._read_new_rows)

    def on_pass(self, event: PassEnded) -> None:
        self._read_new_rows()

    def on_step(self, event: Stepped) -> None:
        self._read_new_rows()

    def curves(self) -> list[Recorded]:
        """By line, and those of one line in the order in which they were first filled."""
        plots = sorted((plot for plot in self._plots if plot.series.count), key=lambda plot: plot.line)
        return [Recorded(plot.series.curve(plot.line), plot.calls) for plot in plots]

    def _read_new_rows(self) -> None:
        for tally in _row_tallies():
            new, self._read[tally] = tally.added - self._read.get(tally, 0), tally.added
            if new > 0 and (plot := self._plot_of(tally)) is not None:
                rows = [row for block in tally.blocks(new) for row in block.tolist()]
                plot.calls += new
                for call, row in enumerate(rows, plot.calls - len(rows)):
                    plot.series.add(call, math.hypot(*row))

    def _plot_of(self, tally: RowTally) -> _Plot | None:
        """A script may make a new Record at every step. That continues the plot of one that is gone."""
        line = Line(*tally.origin)
        of_line = [plot for plot in self._plots if plot.line == line]
        for owner in (tally, None):
            if (plot := next((plot for plot in of_line if plot.tally() is owner), None)) is not None:
                plot.tally = weakref.ref(tally)
                return plot
        if len(self._plots) == _MOST_PLOTS or len(of_line) == _MOST_FOR_A_LINE:
            self.has_left_out = True
            return None
        self._plots.append(_Plot(weakref.ref(tally), line))
        return self._plots[-1]


def _row_tallies() -> list[RowTally]:
    return [tally for tally in tallies.owners() if isinstance(tally, RowTally)]
