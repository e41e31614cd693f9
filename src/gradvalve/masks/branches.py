"""A `where` that is handed the two functions, and so needs no mask tracking."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import is_transforming
from gradvalve.trees import describe, is_differentiable


def branch(
    condition: Tensor, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Tensor:
    """`where(condition, if_true(*operands), if_false(*operands))` with no NaN from the side not taken.

    Both functions must be element-wise. Pass everything that is to be differentiated as an operand, shared
    weights included: they are broadcast against the condition and each other. Shapes are static and nothing
    waits for the device, so it works under `torch.compile(fullgraph=True)`, `vmap` and `jvp`.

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
    sides = [_fork(chosen, operand) for operand in operands]
    values = if_true(*(side for side, _ in sides)), if_false(*(side for _, side in sides))
    for name, value in zip(("if_true", "if_false"), values, strict=True):
        if not isinstance(value, (Tensor, int, float, complex)) or not _fits(value, chosen):
            raise ValueError(
                f"branch's {name} returned {describe(value)} for operands of shape {list(chosen.shape)}. "
                "It must be element-wise; for any other function, use gv.where."
            )
    return torch.where(chosen, *values)


def _fits(value: Any, chosen: Tensor) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0 or value.shape == chosen.shape


def _fork(chosen: Tensor, operand: Any) -> tuple[Any, Any]:
    """The operand twice: one takes gradients where `chosen` holds, the other where it does not."""
    if not isinstance(operand, Tensor):
        return operand, operand
    if operand.shape != chosen.shape:
        operand = operand.expand(chosen.shape)
    if not is_differentiable(operand):
        return operand, operand
    if torch.compiler.is_compiling() or is_transforming():
        fixed = operand.detach()
        return torch.where(chosen, operand, fixed), torch.where(chosen, fixed, operand)
    return _Fork.apply(chosen, operand)


class _Fork(torch.autograd.Function):
    """Copies nothing on the way forward, and joins the two gradients in a single pass on the way back."""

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
