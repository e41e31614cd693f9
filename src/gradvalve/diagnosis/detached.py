"""`detached`: the loss depends on the value of an optimized parameter, and no gradient ever reaches it."""

import dataclasses
from typing import TYPE_CHECKING

from torch import Tensor

from gradvalve.diagnosis import escapes, measure
from gradvalve.diagnosis.findings import Finding, finding, some
from gradvalve.diagnosis.graph import Graph, module_of, origins
from gradvalve.diagnosis.lineage import COPY, ESCAPES, NO_GRAD, NOT_DIFFERENTIABLE, Cut
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_STEPS_TO_LOOK = 8
_PASSES_TO_LOOK = 64
_RETURNS_NONE = "returns None"


@dataclasses.dataclass
class _Suspect:
    # Of several passes, the one just before its optimizer's step was meant for it.
    cut: Cut
    latest: Cut
    step: int
    size: float | None
    # If it keeps changing something else trains it, as a moving average does a target network.
    changes: int = 0


class Detached:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._suspects: dict[Weight, _Suspect] = {}
        self._waited: dict[Weight, int] = {}
        self._looked = 0
        self._has_no_graph = False
        self._strangers: tuple[Line, int, list[Weight]] | None = None

    def before_backward(self, roots: list[Tensor]) -> None:
        """PyTorch is about to refuse a loss that has no graph at all."""
        if roots and not any(root.requires_grad for root in roots):
            self._has_no_graph = True
            self._suspect(self._cuts(roots))
            self._session.weights.look_up(self._suspects)

    def judge(self, graph: Graph, roots: list[Tensor]) -> None:
        lineages = self._session.lineages
        for leaf in graph.leaves:
            if leaf.weight is not None and leaf.facts["reached"]:
                leaf.weight.was_reached = True
                self._suspects.pop(leaf.weight, None)
        if not lineages.is_on:
            return
        cuts = self._cuts(roots)
        for stack, escaped in lineages.escapes.items():
            waiting = {cut: left for cut, bits in escaped.items() if (left := self._waiting(bits))}
            if waiting and escapes.comes_back(stack, {line for v in graph.vertices for line in v.call.stack}):
                cuts += waiting.items()
        lineages.escapes.clear()
        self._suspects = {
            w: one for w, one in self._suspects.items() if w.is_optimized or w.tensor() is not None
        }
        starved = [leaf for leaf in graph.leaves if not leaf.facts["reached"]]
        for vertex, leaves in origins(graph, lambda size: size is None, starved).items():
            if vertex.is_custom and not module_of(vertex).startswith(("gradvalve.", "torch.")):
                weights = [leaf.weight for leaf in leaves if leaf.weight and not leaf.weight.was_reached]
                cuts.append((Cut(vertex.line, vertex.call.name, _RETURNS_NONE), weights))
        self._suspect(cuts)
        self._looked += 1
        if self._looked >= _PASSES_TO_LOOK:
            lineages.switch(False)

    def stepped(self, weights: list[Weight], line: Line) -> None:
        waiting = []
        for weight in weights:
            tensor = weight.tensor()
            if tensor is None or weight.was_reached or not tensor.requires_grad:
                continue
            if tensor.grad is not None and measure.norm(tensor.grad):
                weight.was_reached = True  # The script writes its gradients by hand.
                continue
            waiting.append(weight)
            self._waited[weight] = self._waited.get(weight, 0) + 1
            if (suspect := self._suspects.get(weight)) is not None:
                suspect.cut = suspect.latest
                size = measure.norm(tensor)
                suspect.changes, suspect.size = suspect.changes + (size != suspect.size), size
        if waiting and not any(weight.was_reached for weight in weights) and self._strangers is None:
            self._strangers = line, self._session.step, waiting
        self._waited = {weight: count for weight, count in self._waited.items() if not weight.was_reached}
        if any(self._waited[weight] == 1 for weight in waiting):
            self._looked = 0
        is_open = any(count < _STEPS_TO_LOOK for count in self._waited.values())
        is_open |= any(weight not in self._waited for weight in self._suspects)
        self._session.lineages.switch(is_open and self._looked < _PASSES_TO_LOOK)

    def _cuts(self, roots: list[Tensor]) -> list[tuple[Cut, list[Weight]]]:
        lineages = self._session.lineages
        return [(cut, self._waiting(bits)) for root in roots for cut, bits in lineages.of(root).cuts.items()]

    def _waiting(self, bits: int) -> list[Weight]:
        return [weight for weight in self._session.lineages.leaves(bits) if not weight.was_reached]

    def _suspect(self, cuts: list[tuple[Cut, list[Weight]]]) -> None:
        # A comparison beside a detach is a mask, and the detach is the cause. So that one is written last.
        ranked = sorted(cuts, key=lambda pair: pair[0].how == NOT_DIFFERENTIABLE)
        for cut, weights in reversed(ranked):
            for weight in weights:
                if (known := self._suspects.get(weight)) is not None:
                    known.latest = cut
                elif (tensor := weight.tensor()) is not None:
                    self._suspects[weight] = _Suspect(cut, cut, self._session.step, measure.norm(tensor))

    def conclude(self) -> list[Finding]:
        session = self._session
        by_line: dict[Line, list[Weight]] = {}
        for weight, suspect in self._suspects.items():
            is_meant = weight in self._waited or (self._has_no_graph and not session.updates.has_stepped)
            is_trained_otherwise = suspect.changes >= max(1, min(2, self._waited.get(weight, 0) - 1))
            if is_meant and not weight.was_reached and not is_trained_otherwise:
                by_line.setdefault(suspect.cut.line, []).append(weight)
        found = []
        for line, weights in by_line.items():
            suspect, names = self._suspects[weights[0]], session.weights.names(weights)
            why, fix = _explained(suspect.cut)
            message = f"{why} The loss depends on {some(names)} through it, but no gradient ever comes back."
            found.append(finding("detached", line, suspect.step, names, message, fix))
        return found or self._of_strangers()

    def _of_strangers(self) -> list[Finding]:
        if self._strangers is None:
            return []
        line, step, held = self._strangers
        weights = self._session.weights
        others = [w for _, w in weights.alive() if w.is_parameter and w.was_reached and not w.is_optimized]
        if not others or any(weight.was_reached or weight in self._suspects for weight in held):
            return []
        names = weights.names(others)
        message = f"No gradient ever reaches what this optimizer holds. It goes to {some(names)} instead."
        fix = (
            "Make the optimizer after the model's last copy or replacement, from the parameters that it uses."
        )
        return [finding("detached", line, step, names, message, fix)]


def _explained(cut: Cut) -> tuple[str, str]:
    name = cut.operation
    if cut.how == NO_GRAD:
        return (
            "This line runs without recording a graph (under no_grad, or in a reentrant checkpoint).",
            "Move it out of torch.no_grad(), or pass use_reentrant=False. To freeze these parameters on "
            "purpose, call requires_grad_(False) on them.",
        )
    if cut.how == NOT_DIFFERENTIABLE:
        return (
            f"{name} gives integers or booleans, which have no gradient.",
            "gv.straight_through(hard, soft) has the value of the first and the gradient of the second.",
        )
    if cut.how != COPY:
        return f"The backward method of {name} returns None for this input.", "Return its gradient there."
    if name in ESCAPES:
        return (
            f"{name} takes the value out of PyTorch.",
            "Keep it a tensor, and compute with torch functions.",
        )
    if name in ("detach", "data", "nn.Parameter", "Variable"):
        return (
            f"{name} cuts the graph.",
            "Use the tensor itself. To freeze these parameters on purpose, call requires_grad_(False) on them.",
        )
    return f"{name} copies the values out of the graph.", "Build the tensor with torch.stack or torch.cat."
