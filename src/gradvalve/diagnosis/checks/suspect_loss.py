"""`suspect-loss`: a softmax or sigmoid applied twice, the like mismatches, and `(N, 1)` against `(N,)`."""

from collections.abc import Iterator

from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.events import BackwardEnded, Called, Run
from gradvalve.diagnosis.capture.graph import weights_upstream
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check, _probabilities
from gradvalve.diagnosis.checks._broadcasts import Broadcasts
from gradvalve.diagnosis.checks._suspicion import Suspicion
from gradvalve.diagnosis.findings import Finding, Line

_SUSPICION = "gradvalve.suspicion"


class SuspectLoss(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._broadcasts = Broadcasts()
        self._has_suspicions = False
        self._faults: dict[Line, tuple[Suspicion, int, list[Weight]]] = {}  # By their cause.

    def on_call(self, event: Called) -> None:
        suspicion = self._broadcasts.suspicion_of(event)
        if event.name in _probabilities.NAMES and event.outputs and event.outputs[0].requires_grad:
            suspicion = suspicion or _probabilities.suspicion_of(event)
        if suspicion is not None and (node := node_of(event.outputs[0])) is not None:
            node.metadata[_SUSPICION], self._has_suspicions = suspicion, True

    def on_backward(self, event: BackwardEnded) -> None:
        for vertex in reversed(event.graph.ran) if self._has_suspicions else ():
            suspicion = None if vertex.node is None else vertex.node.metadata.get(_SUSPICION)
            if suspicion is None or suspicion.cause in self._faults or not vertex.received:
                continue
            if suspicion.is_confirmed(vertex):
                self._faults[suspicion.cause] = suspicion, self.run.step, weights_upstream([vertex])

    def conclude(self) -> Iterator[Finding]:
        for suspicion, step, weights in self._faults.values():
            if (suspicion.line, suspicion.samples) in self._broadcasts.unlike:
                continue
            # A gradient that nothing is trained by, as for a saliency map, may be of any quantity.
            if trained := [weight for weight in weights if weight.is_optimized or weight.has_moved]:
                yield self.finding(
                    "suspect-loss", suspicion.line, step, trained, suspicion.message, suspicion.fix
                )
