"""Carries masks through an operator whose kernel runs a backward pass of its own, as that of `scan` does.

The masks enter and leave the operator as the codes of carriers.py. Its kernel has values to look at, so it first
runs the pass without masks, which is much faster, and runs it again with them only if they can make a difference.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Gradients, Node, kind_of
from gradvalve.engine.stats import tallies
from gradvalve.masks.compiled import carriers
from gradvalve.masks.compiled.operators import HAS_CARRIER
from gradvalve.masks.passes import BackwardPass, delegate, track_masks
from gradvalve.masks.slopes import MOVING
from gradvalve.masks.store import MaskInfo, MaskStore
from gradvalve.masks.usage import NOWHERE, are_equal, has_nonfinite, shrink, simplify

# Where the result of one of these is finite, so are its slopes.
_SHOWS_BAD_SLOPES = MOVING | nodes.PRODUCTS | nodes.ROW_NORMS | {*nodes.ADDED_PRODUCTS, "Add", "Sub", "Rsub"}
_SHOWS_BAD_SLOPES |= {"Convolution", "NativeDropout", "Linear"}


class Need(enum.IntEnum):
    """When the mask of an input's gradient matters to what lies upstream."""

    NEVER = 0  # It is a parameter.
    IF_NOT_FINITE = 1  # Only if the input is not finite, as after an embedding or a linear layer.
    ALWAYS = 2


def need_of(source: Node) -> Need:
    """For the input that this node has made, in a graph that is being traced."""
    waiting, seen = [source], {source}
    for node in waiting:
        if HAS_CARRIER in node.metadata:  # Anything may lie before the region.
            return Need.ALWAYS
        if node.next_functions and kind_of(node) not in _SHOWS_BAD_SLOPES:
            return Need.ALWAYS
        new = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= new
        waiting += new
    return Need.IF_NOT_FINITE if source.next_functions else Need.NEVER


def code_of(gradient: Tensor | None, store: MaskStore) -> Tensor | None:
    """None if all of the gradient is used."""
    if gradient is None or (info := store.read(gradient)) is None or info.used is None:
        return None
    return shrink(carriers.encode(info, gradient))


def grad_with_codes(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    codes: Sequence[Tensor | None],
    needs: Sequence[int],
    loss_is_finite: Tensor | None,
    *,
    hides_nan: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """`autograd.grad` that respects masks, and a code for each input that has a `Need`. It retains the graph.

    If the pass `hides_nan`, finite results do not show that it has met none.
    """
    found = None if hides_nan else _without_masks(outputs, inputs, gradients, needs)
    store = MaskStore()
    if found is None:
        seed = _Seed(gradients, codes, loss_is_finite)
        token = _Root.apply(seed, *outputs)
        track_masks(token, pass_type=BackwardPass)
        delegate(token.grad_fn, seed)
        found, store = torch.autograd.grad(token, inputs, retain_graph=True, allow_unused=True), seed.store
    infos = [MaskInfo(NOWHERE, NOWHERE) if x is None else store.read(x) or MaskInfo() for x in found]
    results = [torch.zeros_like(x) if one is None else one for x, one in zip(inputs, found, strict=True)]
    wanted = itertools.compress(zip(infos, results, strict=True), needs)
    return results, [carriers.encode(info, result) for info, result in wanted]


def _without_masks(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradients: Sequence[Tensor], needs: Sequence[int]
) -> Gradients | None:
    """None if masks could change these gradients or any upstream. Then the rules have not counted this pass."""
    restorers = [tally.saved() for tally in tallies.owners()]
    found = torch.autograd.grad(outputs, inputs, gradients, retain_graph=True, allow_unused=True)
    if not (has_nonfinite(list(found)) or any(map(_may_need_mask, inputs, found, needs))):
        return found
    for restore in restorers:
        restore()
    return None


def _may_need_mask(input: Tensor, gradient: Tensor | None, need: int) -> bool:
    """An unused element of a finite gradient is zero, so a gradient without zeros has no mask."""
    if gradient is None or need == Need.NEVER:
        return False
    return (need == Need.ALWAYS or has_nonfinite([input.detach()])) and not gradient.all()


class _Seed:
    """The `NodeHandler` that gives the first gradients their masks."""

    store: MaskStore

    def __init__(
        self, gradients: Sequence[Tensor], codes: Sequence[Tensor | None], loss_is_finite: Tensor | None
    ) -> None:
        self.gradients, self._codes = gradients, codes
        self._losses = [] if loss_is_finite is None else [torch.where(loss_is_finite, 0.0, torch.nan)]

    def receive(self, owner: BackwardPass, node: Node, gradients: Gradients) -> None:
        owner.is_nested = (
            True  # Such a pass takes no shortcuts, which would leave out the masks of the leaves.
        )
        self.store, owner.losses = owner.store, self._losses

    def hand_on(self, owner: BackwardPass, node: Node, results: Gradients, lost_at: str | None) -> Gradients:
        for result, code in zip(results, self._codes, strict=True):
            if result is not None:
                owner.store_result(result, MaskInfo() if code is None else _decoded(code))
        return results


def _decoded(code: Tensor) -> MaskInfo:
    info = carriers.decode(code)
    used, strict = simplify(info.used), simplify(info.strict)
    are_alike = used is not None and strict is not None and are_equal(used, strict)
    return MaskInfo(used, used if are_alike else strict)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seed: _Seed, *outputs: Tensor) -> Tensor:
        ctx.gradients = seed.gradients
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # Copies, since the store finds a mask by its memory, which two gradients may share.
        return None, *(x.clone(memory_format=torch.contiguous_format) for x in ctx.gradients)
