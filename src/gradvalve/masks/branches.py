"""A `where` that is handed the two functions, and so needs no mask tracking."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import Node, hold_sources, is_made_since, next_node_number
from gradvalve._torch.tensors import transforms_active
from gradvalve.masks.passes import open_gate
from gradvalve.trees import describe, is_differentiable


def branch(
    condition: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Tensor:
    """`where(condition, if_true(*operands), if_false(*operands))` with no NaN from the side not taken.

    Both functions must be element-wise. Pass everything that is to be differentiated as an operand, shared
    weights included: they are broadcast against the condition and each other. Shapes are static and nothing
    waits for the device, so it works under `torch.compile(fullgraph=True)`, `vmap` and `jvp`. A weight that a
    function captures instead is handled as by `gv.where`, in eager mode only; so is one of another dtype.

    >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
    >>> gv.branch(x > 0, torch.sqrt, lambda x: x, x).sum().backward()
    >>> x.grad
    tensor([1.0000, 0.2500])
    """
    if not isinstance(condition, Tensor) or condition.dtype != torch.bool:
        found = condition.dtype if isinstance(condition, Tensor) else describe(condition)
        raise TypeError(f"branch's condition must be a boolean tensor, such as x > 0, but got {found}.")
    if not (callable(if_true) and callable(if_false)):
        raise TypeError(
            "branch takes two functions, as in gv.branch(x > 0, torch.sqrt, lambda x: x, x). "
            "For tensors that are already computed, use gv.where."
        )
    if not any(isinstance(operand, Tensor) for operand in operands):
        raise TypeError(
            "Pass branch the tensors as operands, as in gv.branch(x > 0, torch.sqrt, lambda x: x, x)."
        )
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    chosen = torch.broadcast_tensors(condition, *tensors)[0]
    if torch.compiler.is_compiling() or transforms_active():
        return _traced(chosen, if_true, if_false, operands)
    # An operand that cannot be expanded stays as it is, like a weight that the functions capture.
    sides = [(x, x) if _would_change_type(x, chosen, operands) else _fork(chosen, x) for x in operands]
    forks = {first.grad_fn for first, second in sides if first is not second}
    start = next_node_number()
    for fork in forks - {None}:
        hold_sources(fork)
    values = _evaluate(chosen, if_true, if_false, sides)
    result = torch.where(chosen, values[0], values[1])
    for value in values:
        if isinstance(value, Tensor) and value.requires_grad:
            sources = _sources(value, start)
            if sources & forks and value.numel() < chosen.numel():
                raise _not_elementwise(value, chosen)
            if sources - forks:
                open_gate(result)
    return result


def _traced(chosen: Tensor, if_true: Callable, if_false: Callable, operands: tuple[Any, ...]) -> Tensor:
    """Masks cannot be followed here, so an operand that would change type is expanded in the widest one."""
    sides, is_widened = [], False
    for operand in operands:
        if _would_change_type(operand, chosen, operands):
            if not is_differentiable(operand) or not (operand.requires_grad or transforms_active()):
                sides.append((operand, operand))
                continue
            for other in operands:
                if isinstance(other, Tensor) and other.is_floating_point():
                    operand = operand.to(torch.promote_types(operand.dtype, other.dtype))
            is_widened = True
        sides.append(_fork_by_where(chosen, _expanded(operand, chosen)))
    first, second = _evaluate(chosen, if_true, if_false, sides)
    result = torch.where(chosen, first, second)
    return (
        result.to(torch.where(chosen, if_true(*operands), if_false(*operands)).dtype)
        if is_widened
        else result
    )


def _would_change_type(operand: Any, chosen: Tensor, operands: tuple[Any, ...]) -> bool:
    """Expanded, a 0-d tensor would widen what it meets, and a narrow one would round each term of its gradient."""
    if not isinstance(operand, Tensor) or operand.shape == chosen.shape:
        return False
    others = [other.dtype for other in operands if is_differentiable(other) and other.dtype != operand.dtype]
    if operand.ndim == 0:
        return bool(others)
    return is_differentiable(operand) and any(dtype.itemsize > operand.dtype.itemsize for dtype in others)


def _evaluate(chosen: Tensor, if_true: Callable, if_false: Callable, sides: list[tuple[Any, Any]]) -> tuple:
    values = if_true(*(side for side, _ in sides)), if_false(*(side for _, side in sides))
    for value in values:
        if isinstance(value, Tensor):
            pairs = zip(value.shape[::-1], chosen.shape[::-1], strict=False)
            if not all(size == other or size == 1 or other == 1 for size, other in pairs):
                raise _not_elementwise(value, chosen)
        elif not isinstance(value, (int, float, complex)):
            raise _not_elementwise(value, chosen)
    return values


def _not_elementwise(value: Any, chosen: Tensor) -> ValueError:
    return ValueError(
        f"A function given to branch returned {describe(value)} for operands of shape {list(chosen.shape)}. "
        "It must be element-wise; for any other function, use gv.where."
    )


def _sources(value: Tensor, start: int) -> set[Node]:
    """The nodes from before `start` that the value's own nodes lead to."""
    seen, pending = set(), [value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if is_made_since(node, start):
                pending += [source for source, _ in hold_sources(node)]
    return {node for node in seen if not is_made_since(node, start)}


def _expanded(operand: Any, chosen: Tensor) -> Any:
    if not isinstance(operand, Tensor) or operand.shape == chosen.shape:
        return operand
    # Only as a 0-d tensor may it lie on another device.
    return (operand if operand.ndim else operand.to(chosen.device)).expand(chosen.shape)


def _fork(chosen: Tensor, operand: Any) -> tuple[Any, Any]:
    operand = _expanded(operand, chosen)
    return _Fork.apply(chosen, operand) if is_differentiable(operand) else (operand, operand)


def _fork_by_where(chosen: Tensor, operand: Any) -> tuple[Any, Any]:
    """The operand twice: one takes gradients where `chosen` holds, the other where it does not."""
    if not is_differentiable(operand):
        return operand, operand
    fixed = operand.detach()
    return torch.where(chosen, operand, fixed), torch.where(chosen, fixed, operand)


class _Fork(torch.autograd.Function):
    """The same fork, which copies nothing on the way forward and makes a single pass on the way back."""

    @staticmethod
    def forward(ctx: Any, chosen: Tensor, operand: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(chosen)
        ctx.set_materialize_grads(False)
        return operand.view_as(operand), operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, if_true: Tensor | None, if_false: Tensor | None) -> tuple[None, Tensor | None]:
        if if_true is None and if_false is None:
            return None, None
        (chosen,) = ctx.saved_tensors
        return None, torch.where(
            chosen, 0 if if_true is None else if_true, 0 if if_false is None else if_false
        )

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> tuple[Tensor, Tensor]:
        return tangent.view_as(tangent), tangent.view_as(tangent)
