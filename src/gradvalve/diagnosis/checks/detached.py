"""`detached`: the loss depends on the value of an optimized parameter, and no gradient ever reaches it."""

import dataclasses
from collections.abc import Iterator

from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.cuts import DERIVATIVE, NOT_DIFFERENTIABLE, Cut, Cuts
from gradvalve.diagnosis.capture.events import BackwardEnded, LossHasNoGraph, Run, Stepped
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._cut_advice import TO_FREEZE, explained
from gradvalve.diagnosis.findings import Finding, Line


@dataclasses.dataclass
class _Suspect:
    cut: Cut  # From the last pass before its optimizer's step, which is the one meant to train it.
    latest: Cut
    step: int
    norm: float | None
    # How often its norm has changed. Something else may train it, as a moving average does a target network.
    changes: int = 0


class Detached(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._suspects: dict[Weight, _Suspect] = {}
        self._has_no_graph = False

    def on_loss_without_graph(self, event: LossHasNoGraph) -> None:
        self._has_no_graph = True
        self._suspect(event.cuts)

    def on_backward(self, event: BackwardEnded) -> None:
        waiting = ((w, suspect) for w, suspect in self._suspects.items() if not w.was_reached)
        self._suspects = {w: suspect for w, suspect in waiting if w.is_optimized or w.tensor() is not None}
        self._suspect(event.cuts)

    def on_step(self, event: Stepped) -> None:
        for weight in event.unreached:
            if (suspect := self._suspects.get(weight)) and (tensor := weight.tensor()) is not None:
                suspect.cut, norm = suspect.latest, measure.norm(tensor)
                suspect.changes, suspect.norm = suspect.changes + (norm != suspect.norm), norm

    def _suspect(self, cuts: Cuts) -> None:
        # A comparison is usually just a mask, and a first-order gradient is often meant. Those go first, so that any
        # other cut overwrites `latest`.
        for cut, weights in reversed(
            sorted(cuts, key=lambda pair: pair[0].how in (NOT_DIFFERENTIABLE, DERIVATIVE))
        ):
            for weight in weights:
                if (known := self._suspects.get(weight)) is not None:
                    known.latest = cut
                elif (tensor := weight.tensor()) is not None:
                    self._suspects[weight] = _Suspect(cut, cut, self.run.step, measure.norm(tensor))

    def conclude(self) -> Iterator[Finding]:
        by_line: dict[Line, list[Weight]] = {}
        for weight, suspect in self._suspects.items():
            should_learn = weight.steps_unreached or (self._has_no_graph and not self.run.has_stepped)
            is_trained_otherwise = suspect.changes >= max(1, min(2, weight.steps_unreached - 1))
            if should_learn and not weight.was_reached and not is_trained_otherwise:
                by_line.setdefault(suspect.cut.line, []).append(weight)
        for line, weights in by_line.items():
            why, fix = explained((suspect := self._suspects[weights[0]]).cut)
            message = f"{why} The loss depends on {{names}} through it, but no gradient ever comes back."
            yield self.finding("detached", line, suspect.step, weights, message, f"{fix} {TO_FREEZE}")
