"""How often each rule and each clip has acted."""

import re

from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.events import BackwardEnded, GradClipped, Stepped
from gradvalve.diagnosis.findings import Line
from gradvalve.engine.rule import Rule
from gradvalve.optim.histories import rules_of
from gradvalve.rules import Record


class RuleCounts:
    def __init__(self) -> None:
        self.counts: dict[tuple[Line, object], tuple[str, Line, int, int]] = {}
        self._read: WeakIdDict[tuple[int, int]] = WeakIdDict()  # Each rule's counts when last read.

    def on_backward(self, event: BackwardEnded) -> None:
        for vertex in event.graph.ran:
            for index, rule in enumerate(vertex.info.rules) if vertex.info else ():
                self._count_rule(rule, vertex.line, repr(rule), (index, type(rule)))
        for run in event.graph.hook_runs:
            if run.is_clip:
                self._count("register_hook", run.line, 1, run.before != run.after)

    def on_clip(self, event: GradClipped) -> None:
        if event.weights and not event.is_copy:
            self._count(event.call, event.line, 1, event.acts)

    def on_step(self, event: Stepped) -> None:
        for key, rule in rules_of(event.optimizer).items():
            place = "Chain" if key.startswith("chain/") else f"attach({re.split('[./]', key)[0]}=…)"
            self._count_rule(rule, event.line, f"{rule!r} in {place}", key)

    def _count(self, label: str, line: Line, calls: int, acted: int, key: object = None) -> None:
        *_, earlier_calls, earlier_acted = self.counts.get((line, key or label), (0, 0))
        self.counts[line, key or label] = label, line, earlier_calls + calls, earlier_acted + acted

    def _count_rule(self, rule: Rule, line: Line, label: str, key: object) -> None:
        """Adds what the rule has done since it was last read. A script may make a new one at every step."""
        if isinstance(rule, Record):  # It never acts, and has a plot of its own.
            return
        stats, (calls, acted) = rule.stats, self._read.get(rule, (0, 0))
        calls, acted = (0, 0) if stats.calls < calls else (calls, acted)
        self._read[rule] = stats.calls, stats.acted
        if stats.calls > calls:
            self._count(label, line, stats.calls - calls, stats.acted - acted, key)
