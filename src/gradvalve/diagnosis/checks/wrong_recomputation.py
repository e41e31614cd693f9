"""`wrong-gradient`: an activation checkpoint recomputes other values than those that the loss was computed from."""

import dataclasses
import math
from collections.abc import Iterator

from gradvalve.diagnosis.capture.checkpoints import Recomputed
from gradvalve.diagnosis.capture.events import BackwardEnded, Run
from gradvalve.diagnosis.capture.graph import weights_upstream
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._checkpoint_advice import cause_and_fix
from gradvalve.diagnosis.findings import Finding, Line

# Differences, relative to a tensor's norm.
_ROUNDING = 1e-4  # Kernels that are not deterministic stay below this.
_CLEAR = 0.02  # With no random numbers to explain it, a smaller one may be half precision's rounding.
_GROSS = 0.25  # One such is enough. A smaller one must come back in a later step.


@dataclasses.dataclass
class _Mismatch:
    step: int
    largest: float = 0.0
    randomness: str | None = None
    is_certain: bool = False
    weights: set[Weight] = dataclasses.field(default_factory=set)


class WrongRecomputation(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._mismatches: dict[Line, _Mismatch] = {}

    def on_recomputed(self, event: Recomputed) -> None:
        if event.difference <= _ROUNDING or self.run.weights_are_nonfinite:
            return
        found = self._mismatches.setdefault(event.line, _Mismatch(self.run.step))
        found.largest, found.randomness = (
            max(found.largest, event.difference),
            found.randomness or event.randomness,
        )
        limit = _CLEAR if self.run.step > found.step else _GROSS
        limit = math.inf if event.has_power_iteration else limit
        found.is_certain |= event.randomness is not None or event.difference > limit

    def on_backward(self, event: BackwardEnded) -> None:
        for line, found in self._mismatches.items():
            if not found.weights:
                inside = [v for v in event.graph.vertices if v.weight is None and line in v.call.stack]
                found.weights.update(weight for weight in weights_upstream(inside) if weight.is_trained)

    def conclude(self) -> Iterator[Finding | str]:
        for line, found in self._mismatches.items():
            if found.is_certain:
                cause, fix = cause_and_fix(found.randomness)
                message = (
                    f"In the backward pass this checkpoint recomputes values that differ by {found.largest:.1%} from "
                    f"those of its first run, so the gradient of {{names}} is not that of the loss. {cause}"
                )
                yield self.finding("wrong-gradient", line, found.step, found.weights, message, fix)
            elif found.largest > _CLEAR:
                yield (
                    f"The checkpoint at {line} recomputed values that differed by up to {found.largest:.0%} from its "
                    "first run. State that moves in each call, like spectral norm's, does that."
                )
