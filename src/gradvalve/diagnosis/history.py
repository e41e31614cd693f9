"""Collects the numbers for the page's charts, in memory that does not grow with the length of the run."""

import math
import re
from collections.abc import Callable

from gradvalve._torch.nodes import REARRANGEMENTS
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.backward import wants_profile
from gradvalve.diagnosis.capture.events import BackwardEnded, GradClipped, PassEnded, Run, Stepped
from gradvalve.diagnosis.capture.graph import REPEATS, Graph, Vertex, between
from gradvalve.diagnosis.capture.measure import norm_of_values
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line
from gradvalve.diagnosis.report.charts import Charts, Profile, Rows
from gradvalve.engine.rule import Rule
from gradvalve.optim.histories import rules_of

COLUMNS = 96
_PROFILE_POINTS = 400
_MOST_PROFILES, _CALLS_TO_TRY = 8, 12


class Table:
    """A value per weight and step. When it is full, neighbouring columns merge into the larger of the two."""

    def __init__(self) -> None:
        self.rows: dict[Weight, list[float | None]] = {}
        self.width = 1  # Steps per column.
        self.used = 0

    def add(self, step: int, values: dict[Weight, float]) -> None:
        while step // self.width >= COLUMNS:
            self.width *= 2
            self.used = (self.used + 1) // 2
            for row in self.rows.values():
                row[:] = [*map(_larger, row[::2], row[1::2]), *[None] * (COLUMNS // 2)]
        column = step // self.width
        self.used = max(self.used, column + 1)
        for weight, value in values.items():
            if weight not in self.rows:
                self.rows[weight] = [None] * COLUMNS
            self.rows[weight][column] = _larger(self.rows[weight][column], value)

    def by_layer(self, name: Callable[[Weight], str]) -> tuple[Rows, int]:
        """The largest value among the weights of each layer, and the number of steps in a column."""
        layers: Rows = {}
        for weight in sorted(self.rows, key=lambda weight: weight.number):
            layer = (weight.module_size and name(weight).rpartition(".")[0]) or name(weight)
            row = self.rows[weight][: self.used]
            layers[layer] = list(map(_larger, layers.get(layer, row), row))
        return layers, self.width


def _larger(a: float | None, b: float | None) -> float | None:
    if a is None or b is None:
        return b if a is None else a
    return a if math.isnan(a) or a > b else b


class History:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._gradients, self._updates = Table(), Table()
        self._profiles: dict[Line, Profile] = {}  # For each line, the steepest seen.
        self._counts: dict[tuple[Line, object], tuple[str, Line, int, int]] = {}
        self._read: WeakIdDict[tuple[int, int]] = WeakIdDict()  # Each rule's counts when last read.

    def charts(self) -> Charts:
        gradients, updates = (t.by_layer(self._run.weights.name) for t in (self._gradients, self._updates))
        return Charts(gradients, updates, self._profiles, list(self._counts.values()))

    def on_pass(self, event: PassEnded) -> None:
        self._gradients.add(self._run.step, {w: norm for w, norm in event.norms.items() if w.was_looked_up})

    def on_backward(self, event: BackwardEnded) -> None:
        graph = event.graph
        is_meaningful = event.is_finite or not self._run.weights_are_nonfinite
        for vertex in graph.ran:
            for index, rule in enumerate(vertex.info.rules) if vertex.info else ():
                self._count_rule(rule, vertex.line, repr(rule), (index, type(rule)))
            if vertex.timesteps is not None and is_meaningful:
                self._add_profile(vertex.line, vertex.timesteps[0][::-1])
        for run in graph.hook_runs:
            if run.is_clip:
                self._count("register_hook", run.line, 1, run.before != run.after)
        if is_meaningful and wants_profile(self._run):
            self._profile_recurrences(graph)

    def on_clip(self, event: GradClipped) -> None:
        if event.weights and not event.is_copy:
            self._count(event.call, event.line, 1, event.acts)

    def on_step(self, event: Stepped) -> None:
        for key, rule in rules_of(event.optimizer).items():
            place = "Chain" if key.startswith("chain/") else f"attach({re.split('[./]', key)[0]}=…)"
            self._count_rule(rule, event.line, f"{rule!r} in {place}", key)
        if not (event.overflow or self._run.weights_are_nonfinite):
            norms = ((w, change, norm_of_values(old)) for w, (old, _, change) in event.changes.items())
            self._updates.add(self._run.step, {w: change / norm for w, change, norm in norms if norm})

    def _profile_recurrences(self, graph: Graph) -> None:
        """A recurrence is a call whose runs share a weight and feed each other."""
        drawn: set[Vertex] = set()
        for runs in sorted(graph.repeated_calls, key=len, reverse=True)[:_CALLS_TO_TRY]:
            shared = _weights_of(runs[0])
            group = [vertex for vertex in runs if shared & _weights_of(vertex)]
            if len(group) >= REPEATS and drawn.isdisjoint(group) and (chain := between(group)):
                drawn |= chain
                self._add_profile(group[0].line, [vertex.received for vertex in reversed(group)])

    def _add_profile(self, line: Line, norms: list[float]) -> None:
        known = self._profiles.get(line)
        new = Profile(self._run.step, len(norms), norms[:: math.ceil(len(norms) / _PROFILE_POINTS) or 1])
        if len(self._profiles) < _MOST_PROFILES if known is None else _steepness(new) > _steepness(known):
            self._profiles[line] = new

    def _count(self, label: str, line: Line, calls: int, acted: int, key: object = None) -> None:
        *_, earlier_calls, earlier_acted = self._counts.get((line, key or label), (0, 0))
        self._counts[line, key or label] = label, line, earlier_calls + calls, earlier_acted + acted

    def _count_rule(self, rule: Rule, line: Line, label: str, key: object) -> None:
        """Adds what the rule has done since it was last read. A script may make a new one at every step."""
        stats, (calls, acted) = rule.stats, self._read.get(rule, (0, 0))
        calls, acted = (0, 0) if stats.calls < calls else (calls, acted)
        self._read[rule] = stats.calls, stats.acted
        if stats.calls > calls:
            self._count(label, line, stats.calls - calls, stats.acted - acted, key)


def _weights_of(vertex: Vertex, depth: int = 2) -> set[Weight]:
    """The weights that are inputs of the call, directly or through up to `depth` views or casts."""
    inputs = [x for x in vertex.producers if x is not None]
    views = [x for x in inputs if depth and (x.kind in REARRANGEMENTS or x.kind == "ToCopy")]
    return {x.weight for x in inputs if x.weight}.union(*(_weights_of(x, depth - 1) for x in views))


def _steepness(profile: Profile) -> float:
    finite = [norm for norm in profile.norms if 0 < norm < math.inf]
    return max(finite) / finite[-1] if finite else 0.0
