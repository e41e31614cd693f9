"""Hands each of `branch`'s functions its own copy of the operands, and merges the two gradients.

Where a function is element-wise, an element that took the other side can only get 0 or NaN from it, and the merge
selects. Where it mixes elements, such an element may have a real gradient, and the merge must add. Which it is
shows only once the function has run, so a fork is told afterwards, before any backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import Node, hold_sources, number_of, transform_levels
from gradvalve._torch.operators import applier
from gradvalve.masks import mixing
from gradvalve.masks.mixing import Mixing, Source
from gradvalve.trees import describe


class _Sides:
    """What is known of the two functions. It stays UNKNOWN if a graph break parts the forks from the result."""

    def __init__(self) -> None:
        self.mixing = [Mixing.UNKNOWN, Mixing.UNKNOWN]


class Fork(torch.autograd.Function):
    """An operand, twice: as views, or as copies for a tracer or a transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(chosen: Tensor, operand: Tensor, sides: _Sides, copies: bool) -> tuple[Tensor, Tensor]:
        if (
            copies
        ):  # Under vmap they must be batched wherever the condition is, or the samples' gradients would mix.
            return torch.where(chosen, operand, operand), torch.where(chosen, operand, operand)
        return operand.view_as(operand), operand.view_as(operand)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        chosen, _, ctx.sides, ctx.copies = inputs
        ctx.is_elementwise = True
        ctx.save_for_backward(chosen)
        ctx.save_for_forward(chosen)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, if_true: Tensor | None, if_false: Tensor | None) -> tuple[Tensor | None, ...]:
        if if_true is None and if_false is None:
            return None, None, None, None
        (chosen,) = ctx.saved_tensors
        first, second = ctx.sides.mixing
        if first is second is Mixing.NONE:
            total = torch.where(
                chosen, 0 if if_true is None else if_true, 0 if if_false is None else if_false
            )
        else:
            parts = (if_true, chosen, first), (if_false, ~chosen, second)
            total, *rest = (_kept(gradient, own, how) for gradient, own, how in parts if gradient is not None)
            total = sum(rest, total)
        return None, total, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor, *others: None) -> tuple[Tensor, Tensor]:
        if ctx.copies:  # So that a derivative with respect to the tangent is merged in the same way.
            return _apply_fork(ctx.saved_tensors[0], tangent, ctx.sides, True)
        return tangent.view_as(tangent), tangent.view_as(tangent)


_apply_fork = applier(Fork)


def _kept(gradient: Tensor, own: Tensor, how: Mixing) -> Tensor:
    if how is Mixing.UNKNOWN:  # A finite gradient on the other side's elements shows that the function mixes.
        own = own | (~own & gradient.isfinite() & (gradient != 0)).any()
    return gradient if how is Mixing.ACROSS_ROWS else torch.where(own, gradient, 0)


def fork(chosen: Tensor, operands: list[Tensor], *, copies: bool) -> list[Tensor]:
    """Each operand for the first function, then for the second, then the next operand."""
    sides = _Sides()
    return [side for operand in operands for side in _apply_fork(chosen, operand, sides, copies)]


def settle(
    values: list[Tensor | None], forks: list[Tensor], leading: int, expanded: list[int], *, has_masks: bool
) -> bool:
    """Tells the forks what their functions turned out to be, and returns whether the result needs masks.

    The condition varies only along the first `leading` dimensions. `expanded` has, for each operand, the number of
    dimensions up to the last one along which it was expanded. With `has_masks`, what is unknown counts as mixing.
    """
    sources, sides = {}, _Sides()
    for position, forked in enumerate(forks):
        last = expanded[position // 2]
        for node in _nodes_of(forked):
            if isinstance(getattr(node, "sides", None), _Sides):
                hold_sources(node)
                sources[node], sides = Source(last > 0, last > leading), node.sides
    if not sources:  # Only a captured weight can have a gradient, if any.
        return any(value is not None and value.requires_grad for value in values)
    shape, start, needs_masks = forks[0].shape, min(map(number_of, sources)), False
    for side, value in enumerate(values):
        found = Mixing.NONE
        if value is not None:
            readings = [mixing.read(node, sources, start, shape[leading:]) for node in _nodes_of(value)]
            found = max((_placed(reading, value, shape, leading) for reading in readings), default=found)
            needs_masks |= bool(found) or any(reading.captures_weights for reading in readings)
        sides.mixing[side] = Mixing.ACROSS_ROWS if has_masks and found else found
    return needs_masks


def _nodes_of(tensor: Tensor) -> list[Node]:
    """Under torch.func, each transform has a graph of its own."""
    return [level.grad_fn for level in transform_levels(tensor) if level.grad_fn is not None]


def _placed(reading: mixing.Reading, value: Tensor, shape: torch.Size, leading: int) -> Mixing:
    """The function's mixing, with that of broadcasting its result against the condition."""
    if reading.misread:
        raise ValueError(
            f"A function given to branch applies {reading.misread} to an operand that branch has broadcast to "
            f"{list(shape)}, so the result would not be the one for that operand. Let the function capture it "
            "instead, or pass it as operand.expand(shape) if that is what you mean."
        )
    if reading.is_elementwise or (value.ndim == len(shape) and value.shape[:leading] == shape[:leading]):
        return reading.mixing
    if value.numel() < shape.numel():
        raise wrong_shape(value, shape)
    return Mixing.ACROSS_ROWS


def wrong_shape(value: Any, shape: torch.Size) -> ValueError:
    return ValueError(
        f"A function given to branch returned {describe(value)} for operands of shape {list(shape)}. It must give "
        "a value for each element, as an element-wise function does; for any other, use gv.where."
    )
