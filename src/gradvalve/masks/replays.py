"""Products, log-space scans and two matrix functions, which are followed as whole nodes.

Under a dispatch mode PyTorch differentiates `prod`, `cumprod` and `det` by other, slower formulas, and those
for `logcumsumexp` and `matrix_exp` are not linear in the gradient. So these nodes run unseen, and again on
clean input if need be.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from gradvalve._torch.backward import Node, saved, saved_dim
from gradvalve.masks.ledger import Mark
from gradvalve.masks.nodes import kind_of
from gradvalve.masks.usage import Used, along, fit, is_finite, up_to_last

_FORWARD: dict[str, Callable[..., Tensor]] = {
    "Prod": torch.prod,
    "Cumprod": torch.cumprod,
    "Logcumsumexp": torch.logcumsumexp,
    "LinalgDet": torch.linalg.det,
    "LinalgMatrixExp": torch.linalg.matrix_exp,
}


def is_replayed(node: Node) -> bool:
    return kind_of(node) in _FORWARD


def follow(node: Node, gradient: Tensor, mark: Mark, result: Tensor) -> tuple[Tensor, Mark]:
    """The gradient of the node's input, mended, and its mark."""
    used = _feeding(node, mark.used, result)
    strict = used if mark.strict is mark.used else _feeding(node, mark.strict, result)
    kind = kind_of(node)
    in_log_space = kind == "Logcumsumexp"
    mark = mark._replace(used=used, strict=strict)
    is_spoiled = not is_finite(result)
    needs_input = (is_spoiled or not result.all()) if in_log_space else (is_spoiled and used is not None)
    if not needs_input:
        return result, mark
    try:
        values = saved(node, "A" if kind == "LinalgDet" else "self")
    except CheckpointError:
        return result, mark._replace(lost_at=f"{node.name()} in a checkpoint that is not reentrant")
    if in_log_space:
        cancelled = values == -torch.inf
        used = ~cancelled if used is None else used & ~cancelled
    if not is_spoiled:
        return result, mark._replace(used=used)
    records_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        clean = (values if records_graph else values.detach().requires_grad_()).clone()
        if in_log_space:
            clean = clean.masked_fill(cancelled, torch.finfo(values.dtype).min / 4)
        harmless = torch.eye(clean.shape[-1], device=clean.device) if kind == "LinalgDet" else 1
        inner = clean if mark.used is None else torch.where(mark.used, clean, harmless)
        dim = saved_dim(node)
        output = _FORWARD[kind](inner, *(() if dim is None else (dim,)))
        if in_log_space and (gradient[values.logcumsumexp(dim) == -torch.inf] != 0).any():
            return result, mark
        cotangent = gradient.reshape(output.shape).to(output.dtype)
        (again,) = torch.autograd.grad(output, clean, cotangent, create_graph=records_graph)
    return again.to(result.dtype), mark._replace(used=used)


def _feeding(node: Node, used: Used, result: Tensor) -> Used:
    """The inputs that the used outputs are made of."""
    dim = saved_dim(node)
    if kind_of(node) == "LinalgDet":
        return None if used is None else used[..., None, None]
    if kind_of(node) == "LinalgMatrixExp":
        return along(used, [-2, -1])
    if used is None or dim is None or result.ndim == 0:
        return fit(used, result)
    if kind_of(node) != "Prod":
        return up_to_last(used, dim)
    return used if used.ndim == result.ndim else used.unsqueeze(dim)
