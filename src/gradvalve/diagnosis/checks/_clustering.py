"""Tells the assignments of a clustering objective from a choice that only a regulariser trains.

A prior or a balancing term makes the scores of all examples alike. A term that drives them apart is an objective in
its own right, so the scores need no gradient from what follows their argmax.
"""

from torch import Tensor

from gradvalve._torch.tensors import node_of
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Called, NodeRan
from gradvalve.diagnosis.findings import Line

_SCORES = "gradvalve.scores"
_CLEAR = 0.3  # The cosine between the direction of descent and the scores' departure from their mean.
_MOST_SCORES = 2**20


class Clusterings:
    def __init__(self) -> None:
        self.lines: set[Line] = set()  # Of each argmax whose scores the loss has driven apart.
        self._has_scores = False

    def note_call(self, event: Called) -> None:
        if event.name not in ("argmax", "max") or len(event.inputs) != 1:
            return
        scores = event.inputs[0]
        if (node := node_of(scores)) is None or scores.is_nested or scores.ndim < 2:
            return
        if scores.numel() <= _MOST_SCORES and (values := measure.values(scores)) is not None:
            node.metadata[_SCORES] = event.line(), scores.output_nr, undispatched(_centred, values)
            self._has_scores = True

    def note_node(self, event: NodeRan) -> None:
        if not self._has_scores or (known := event.vertex.node.metadata.pop(_SCORES, None)) is None:
            return
        line, position, centred = known
        if (
            gradient := measure.values(event.grad_outputs[position])
        ) is None or gradient.shape != centred.shape:
            return
        if undispatched(lambda x: bool(-(x * centred).sum() > _CLEAR * x.norm() * centred.norm()), gradient):
            self.lines.add(line)


def _centred(scores: Tensor) -> Tensor:
    return scores.detach().float() - scores.detach().float().mean(0)
