"""`masked-nan` that only the real run has, because the doctor runs compiled code eagerly.

There `respect_masks` repairs a NaN that it cannot reach inside a region of another backend. So each node of such a
region is called once more, without masks, and a NaN that it makes is followed to see if it would reach a weight.
"""

from collections.abc import Iterator

from torch import Tensor

from gradvalve._torch.nodes import LEAF, Gradients
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import BackwardEnded, BackwardRaised, NodeRan, Run
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.library_lines import hides_masks
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks import _advice as advice
from gradvalve.diagnosis.findings import Finding
from gradvalve.masks.node_hooks import has_prehook


class MaskedNanWhenCompiled(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tracks_masks = False  # In the running pass.
        # Where a non-finite gradient would arrive: the node that made it, and the gradient for each result.
        self._arriving: dict[Vertex, tuple[Vertex, dict[int, Tensor]]] = {}
        self._found: list[Finding] = []

    def on_node(self, event: NodeRan) -> None:
        vertex = event.vertex
        self._tracks_masks = self._tracks_masks or has_prehook(vertex.node)
        if not self._tracks_masks or self._found:
            return
        origin, bad = self._arriving.pop(vertex, (vertex, {}))
        if vertex.is_custom or not (bad or hides_masks(vertex.line)):
            return
        given = [bad.get(position, gradient) for position, gradient in enumerate(event.grad_outputs)]
        edges = zip(_without_masks(vertex, given), vertex.producers, vertex.node.next_functions, strict=False)
        for gradient, producer, (_, position) in edges:
            if producer is not None and gradient is not None and not measure.is_finite(gradient):
                self._arriving.setdefault(producer, (origin, {}))[1][position] = gradient

    def on_backward(self, event: BackwardEnded) -> None:
        leaves = [x for x in self._arriving if x.kind == LEAF and x.weight and x.weight.is_trained]
        if leaves and event.is_finite:
            origin = self._arriving[leaves[0]][0]
            message = (
                f"The backward pass of {origin.call.name} makes a NaN in elements that the loss does not use. It is "
                "repaired here only because the doctor runs compiled code eagerly: in the real run it reaches {names}."
            )
            fix, weights = (
                advice.for_masked(origin.call.nan_source, True),
                [x.weight for x in leaves if x.weight],
            )
            self._found.append(self.finding("masked-nan", origin.line, self.run.step, weights, message, fix))
        self._forget_pass()

    def on_backward_raised(self, event: BackwardRaised) -> None:
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._tracks_masks, self._arriving = False, {}

    def conclude(self) -> Iterator[Finding]:
        return iter(self._found)


def _without_masks(vertex: Vertex, given: Gradients) -> Gradients:
    try:
        sent = undispatched(lambda gradients: vertex.node(*gradients), given)  # type: ignore[arg-type]
    except RuntimeError:  # A checkpoint unpacks each saved tensor only once.
        return ()
    return sent if isinstance(sent, tuple) else (sent,)
