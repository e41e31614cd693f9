"""Products and log-space scans, which are followed node by node and not operation by operation.

Under a dispatch mode PyTorch differentiates `cumprod` in quadratic time, and the formula for `logcumsumexp`
is not linear in the gradient. So these nodes run unseen, and are run again on clean input if need be.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from gradvalve._torch.backward import Node, saved
from gradvalve.masks.ledger import Mark
from gradvalve.masks.nodes import kind_of
from gradvalve.masks.usage import Used, fit, is_finite, up_to_last

_FORWARD: dict[str, Callable[..., Tensor]] = {
    "Prod": torch.prod,
    "Cumprod": torch.cumprod,
    "Logcumsumexp": torch.logcumsumexp,
}


def is_scan(node: Node) -> bool:
    return kind_of(node) in _FORWARD


def follow(node: Node, gradient: Tensor, mark: Mark, result: Tensor) -> tuple[Tensor, Mark]:
    """The gradient of the node's input, mended, and its mark."""
    used = _feeding(node, mark.used, result)
    strict = used if mark.strict is mark.used else _feeding(node, mark.strict, result)
    in_log_space = kind_of(node) == "Logcumsumexp"
    mark = mark._replace(used=used, strict=strict)
    if is_finite(result) or (used is None and not in_log_space):
        return result, mark
    try:
        values = saved(node, "self")
    except CheckpointError:
        return result, mark._replace(lost_at=f"{node.name()} in a checkpoint that is not reentrant")
    records_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        clean = (values if records_graph else values.detach().requires_grad_()).clone()
        if in_log_space:
            cancelled = values == -torch.inf
            used = ~cancelled if used is None else used & ~cancelled
            clean = clean.masked_fill(cancelled, torch.finfo(values.dtype).min / 4)
        inner = clean if mark.used is None else torch.where(mark.used, clean, 1)
        dim = _dim(node)
        output = _FORWARD[kind_of(node)](inner, *(() if dim is None else (dim,)))
        if in_log_space and (gradient[values.logcumsumexp(dim) == -torch.inf] != 0).any():
            return result, mark
        cotangent = gradient.reshape(output.shape).to(output.dtype)
        (again,) = torch.autograd.grad(output, clean, cotangent, create_graph=records_graph)
    return again.to(result.dtype), mark._replace(used=used)


def _feeding(node: Node, used: Used, result: Tensor) -> Used:
    """The inputs that the used outputs are made of."""
    dim = _dim(node)
    if used is None or dim is None or result.ndim == 0:
        return fit(used, result)
    if kind_of(node) != "Prod":
        return up_to_last(used, dim)
    return used if used.ndim == result.ndim else used.unsqueeze(dim)


def _dim(node: Node) -> int | None:
    dim = saved(node, "dim")
    # A negative dimension comes back as an unsigned 64-bit number.
    return dim if dim is None or dim < 2**63 else dim - 2**64
