"""Collects the numbers for the verdict and the page, in memory that does not grow with the length of the run."""

from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.history.curves import Curves
from gradvalve.diagnosis.history.layers import Layers
from gradvalve.diagnosis.history.records import Records
from gradvalve.diagnosis.history.recurrences import Recurrences
from gradvalve.diagnosis.history.rule_counts import RuleCounts
from gradvalve.diagnosis.history.verdict import verdict_on
from gradvalve.diagnosis.report.charts import Charts


class History:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._curves, self._layers = Curves(run), Layers(run)
        self._recurrences, self._rules = Recurrences(run), RuleCounts()
        self.records = Records()
        self.listeners = self._curves, self._layers, self._recurrences, self._rules, self.records

    def verdict(self) -> str:
        curves = self._curves
        return verdict_on(self._run, curves.losses(), self._layers.tally(), len(curves.rates()))

    def charts(self) -> Charts:
        layers, gradients, updates = self._layers.by_layer()
        width, counts = self._layers.steps_per_column, list(self._rules.counts.values())
        losses, rates = (
            [series.curve(line) for line, series in named]
            for named in (self._curves.losses(), self._curves.rates())
        )
        profiles = self._recurrences.profiles
        records = self.records.curves(), self.records.has_left_out
        return Charts((gradients, width), (updates, width), profiles, counts, layers, losses, rates, records)
