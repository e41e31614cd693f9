"""Which weights the values of each tensor depend on, and where that dependence was cut from the autograd graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.frames import Stack, UserFrames
from gradvalve.diagnosis.capture.graph import Graph, origins
from gradvalve.diagnosis.capture.user_code import feeds_loss
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line

NO_GRAD, NOT_DIFFERENTIABLE, COPY, RETURNS_NONE = "no_grad", "not differentiable", "copy", "returns None"
_STEPS_TO_LOOK, _PASSES_TO_LOOK = 8, 64  # How long tracking stays on for a weight without a gradient.
# These turn a tensor into Python numbers or an array.
ESCAPES = {"item", "tolist", "numpy", "float", "int", "index", "array", "complex"}

# These take the shape or the type of their other operand, and none of its values.
_FIRST_ONLY = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_VALUELESS = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"}


class Cut(NamedTuple):
    """A call whose result depends on a weight but passes it no gradient. `how` is NO_GRAD, COPY or the like."""

    line: Line
    operation: str
    how: str


Cuts = list[tuple[Cut, list[Weight]]]  # Each with the weights that it cuts off.
CutBits = dict[Cut, int]  # The same, with the weights as a bit set.


class Lineage(NamedTuple):
    """The weights that a tensor depends on, as bit sets: those in its graph, and those that each cut has lost."""

    linked: int
    cuts: CutBits


_NOTHING = Lineage(0, {})


def _linked(linked: int, cuts: CutBits) -> Lineage:
    """Drops from each cut the weights that are in the graph by another path."""
    return Lineage(linked, {cut: bits & ~linked for cut, bits in cuts.items() if bits & ~linked})


class Lineages:
    """Tracks each tensor's Lineage. That slows every call, so it is on only while a weight has had no gradient."""

    def __init__(self, frames: UserFrames, weights: WeightRegistry) -> None:
        self._frames, self._weights = frames, weights
        self._lineages: WeakIdDict[Lineage] = WeakIdDict()
        self._bits: dict[Weight, int] = {}
        self.is_on = True
        # Values that became Python numbers or arrays since the last backward pass.
        self.escapes: dict[Stack, CutBits] = {}
        self.grad_off_at: Stack = ()  # Where grad mode was turned off, while it is off.
        self.inside_function: Stack = ()  # Where a custom Function was called, while its forward runs.
        self._passes = 0  # Since an optimizer last showed a new weight without a gradient.
        # The optimized or cut-off weights that have had no gradient.
        self._waiting: set[Weight] = set()

    def cuts_of(self, roots: list[Tensor]) -> Cuts:
        return [(cut, self._unreached(bits)) for root in roots for cut, bits in self.of(root).cuts.items()]

    def after_pass(self, graph: Graph, roots: list[Tensor]) -> Cuts:
        """Every cut between the loss and a weight that no gradient has reached."""
        if not self.is_on:
            return []
        cuts = self.cuts_of(roots)
        for stack, escaped in self.escapes.items():
            waiting = {cut: left for cut, bits in escaped.items() if (left := self._unreached(bits))}
            if waiting and feeds_loss(stack, {line for v in graph.vertices for line in v.call.stack}):
                cuts += waiting.items()
        self.escapes.clear()
        unreached = [leaf for leaf in graph.leaves if not leaf.is_reached]
        for vertex, leaves in origins(graph, lambda norm: norm is None, unreached).items():
            if vertex.is_user_function:
                weights = [leaf.weight for leaf in leaves if leaf.weight and not leaf.weight.was_reached]
                cuts.append((Cut(vertex.line, vertex.call.name, RETURNS_NONE), weights))
        self._waiting.update(*(weights for _, weights in cuts))
        self._passes += 1
        self._switch(self._passes < _PASSES_TO_LOOK)
        return cuts

    def after_step(self, unreached: list[Weight]) -> None:
        self._passes = 0 if any(weight.steps_unreached == 1 for weight in unreached) else self._passes
        waiting = (weight for weight in self._waiting.union(unreached) if not weight.was_reached)
        self._waiting = {weight for weight in waiting if weight.is_optimized or weight.tensor() is not None}
        is_open = any(weight.steps_unreached < _STEPS_TO_LOOK for weight in self._waiting)
        self._switch(is_open and self._passes < _PASSES_TO_LOOK)

    def _switch(self, on: bool) -> None:
        if self.is_on and not on:
            self._lineages.data.clear()
            self._bits.clear()
            self.escapes.clear()
        self.is_on = on

    def _unreached(self, bits: int) -> list[Weight]:
        return [weight for weight, bit in self._bits.items() if bits & bit and not weight.was_reached]

    def of(self, tensor: Tensor) -> Lineage:
        lineage = self._lineages.get(tensor) or _NOTHING
        # Views are ruled out first: `is_leaf` raises for one that was made and written to under no_grad.
        if tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf and not is_lazy(tensor):
            bit = self._bits.setdefault(self._weights.of(tensor), 1 << len(self._bits))
            return _linked(bit, lineage.cuts)
        return lineage

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in _VALUELESS or (name.startswith("new_") and name != "new_tensor"):
            return
        inputs = inputs[1:] if name == "new_tensor" else inputs
        linked, cuts = self._joined(inputs[:1] if name in _FIRST_ONLY else inputs)
        if not linked and not cuts:
            return
        for output in outputs:
            if node_of(output) is not None:
                lineage = _linked(linked, cuts)
            elif name == "copy" and isinstance(output, torch.nn.Parameter):
                continue  # Weights are being loaded.
            else:
                lineage = Lineage(0, self._with_cut(cuts, linked, name, output))
            self._lineages[output] = lineage
            if inputs and output is inputs[0] and (base := base_of(output)) is not None:
                self._lineages[base] = self._joined([base, output])

    def escape(self, name: str, tensor: Tensor) -> None:
        linked, cuts = self.of(tensor)
        if linked or cuts:
            earlier = self.escapes.setdefault(self._frames.user_stack(), {})
            for cut, bits in self._with_cut(cuts, linked, name, None).items():
                earlier[cut] = earlier.get(cut, 0) | bits

    def relink(self, inputs: list[Tensor], outputs: list[Tensor], line: Line) -> None:
        """A custom Function's forward runs under no_grad, which is no cut: its node links its inputs."""
        for output in outputs:
            if output.requires_grad:
                linked, cuts = self._joined([*inputs, output])
                for cut, bits in cuts.items():
                    linked |= bits if cut.line == line and cut.how == NO_GRAD else 0
                self._lineages[output] = _linked(linked, cuts)

    def _joined(self, tensors: list[Tensor]) -> Lineage:
        linked, cuts = _NOTHING
        for tensor in tensors:
            one = self.of(tensor)
            linked |= one.linked
            if not cuts:
                cuts = one.cuts
            elif one.cuts and one.cuts is not cuts:
                cuts = {**cuts, **{cut: bits | cuts.get(cut, 0) for cut, bits in one.cuts.items()}}
        return Lineage(linked, cuts)

    def _with_cut(self, cuts: CutBits, linked: int, name: str, output: Tensor | None) -> CutBits:
        if not linked:
            return cuts
        stack = self._frames.user_stack()
        if self.inside_function:
            cut = Cut(self.inside_function[0], name, NO_GRAD)
        elif not torch.is_grad_enabled():
            cut = Cut(self._line_under_no_grad(stack), name, NO_GRAD)
        else:
            is_float = output is None or output.is_floating_point() or output.is_complex()
            cut = Cut(stack[0], name, COPY if is_float else NOT_DIFFERENTIABLE)
        return {**cuts, cut: cuts.get(cut, 0) | linked}

    def _line_under_no_grad(self, stack: Stack) -> Line:
        """The statement in the `with` block or the decorated function, not one in what that calls."""
        if not self.grad_off_at:
            return stack[0]
        outer = stack[::-1]
        pairs = enumerate(zip(outer, self.grad_off_at[::-1], strict=False))
        shared = next((i for i, (line, other) in pairs if line != other), len(self.grad_off_at))
        return outer[min(shared, len(outer) - 1)]
