"""Which leaves the values of each tensor come from, and where that dependence left the graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradvalve._torch.watching import base_of
from gradvalve.diagnosis.sites import Line, Sites, Stack
from gradvalve.diagnosis.weights import Weight, Weights
from gradvalve.weak import ByIdentity

NO_GRAD, NOT_DIFFERENTIABLE, COPY = "no_grad", "not differentiable", "copy"
ESCAPES = {"item", "tolist", "numpy", "float", "int", "index", "array", "complex"}

# These take the shape or the type of their other operand, and none of its values.
_FIRST_ONLY = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_VALUELESS = {"zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"}


class Cut(NamedTuple):
    line: Line
    operation: str
    how: str


class Lineage(NamedTuple):
    """Sets of leaves, as the bits of an integer: those still linked, and those behind each cut."""

    linked: int
    cuts: dict[Cut, int]


_NOTHING = Lineage(0, {})


def _linked(linked: int, cuts: dict[Cut, int]) -> Lineage:
    """A cut does not matter to a leaf that is linked by another way."""
    return Lineage(linked, {cut: bits & ~linked for cut, bits in cuts.items() if bits & ~linked})


class Lineages:
    """Costs time at every call, so it is on only while a parameter is still waiting for its first gradient."""

    def __init__(self, sites: Sites, weights: Weights) -> None:
        self._sites, self._weights = sites, weights
        self._lineages: ByIdentity[Lineage] = ByIdentity()
        self._bits: dict[Weight, int] = {}
        self.is_on = True
        # Values that became Python numbers or arrays since the last backward pass.
        self.escapes: dict[Stack, dict[Cut, int]] = {}
        self.grad_off_at: Stack = ()
        self.inside_function: Stack = ()

    def switch(self, on: bool) -> None:
        if self.is_on and not on:
            self._lineages.clear()
            self._bits.clear()
            self.escapes.clear()
        self.is_on = on

    def leaves(self, bits: int) -> list[Weight]:
        return [weight for weight, bit in self._bits.items() if bits & bit]

    def of(self, tensor: Tensor) -> Lineage:
        lineage = self._lineages.get(tensor) or _NOTHING
        if tensor.requires_grad and tensor.is_leaf and base_of(tensor) is None and not is_lazy(tensor):
            bit = self._bits.setdefault(self._weights.of(tensor), 1 << len(self._bits))
            return _linked(bit, lineage.cuts)
        return lineage

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name in _VALUELESS or (name.startswith("new_") and name != "new_tensor"):
            return
        if name == "new_tensor":
            inputs = inputs[1:]
        linked, cuts = self._joined(inputs[:1] if name in _FIRST_ONLY else inputs)
        if not linked and not cuts:
            return
        for output in outputs:
            if output.requires_grad and not output.is_leaf:
                lineage = _linked(linked, cuts)
            elif name == "copy" and isinstance(output, torch.nn.Parameter):
                continue  # Weights are being loaded.
            else:
                lineage = Lineage(0, self._with_cut(cuts, linked, name, output))
            self._lineages.set(output, lineage)
            if inputs and output is inputs[0] and (base := base_of(output)) is not None:
                self._lineages.set(base, self._joined([base, output]))

    def escape(self, name: str, tensor: Tensor) -> None:
        linked, cuts = self.of(tensor)
        if linked or cuts:
            earlier = self.escapes.setdefault(self._sites.here(), {})
            for cut, bits in self._with_cut(cuts, linked, name, None).items():
                earlier[cut] = earlier.get(cut, 0) | bits

    def relink(self, inputs: list[Tensor], outputs: list[Tensor], line: Line) -> None:
        """A custom Function works without a graph, but its node stands for all that it did."""
        for output in outputs:
            if output.requires_grad:
                linked, cuts = self._joined([*inputs, output])
                for cut, bits in cuts.items():
                    linked |= bits if cut.line == line and cut.how == NO_GRAD else 0
                self._lineages.set(output, _linked(linked, cuts))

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

    def _with_cut(
        self, cuts: dict[Cut, int], linked: int, name: str, output: Tensor | None
    ) -> dict[Cut, int]:
        if not linked:
            return cuts
        stack = self._sites.here()
        if self.inside_function:
            cut = Cut(self.inside_function[0], name, NO_GRAD)
        elif not torch.is_grad_enabled():
            cut = Cut(self._line_under_no_grad(stack), name, NO_GRAD)
        elif output is None or output.is_floating_point() or output.is_complex():
            cut = Cut(stack[0], name, COPY)
        else:
            cut = Cut(stack[0], name, NOT_DIFFERENTIABLE)
        return {**cuts, cut: cuts.get(cut, 0) | linked}

    def _line_under_no_grad(self, stack: Stack) -> Line:
        """The statement in the `with` block or the decorated function, not one in what that calls."""
        if not self.grad_off_at:
            return stack[0]
        outer = stack[::-1]
        shared = next(
            (
                i
                for i, pair in enumerate(zip(outer, self.grad_off_at[::-1], strict=False))
                if pair[0] != pair[1]
            ),
            len(self.grad_off_at),
        )
        return outer[min(shared, len(outer) - 1)]
