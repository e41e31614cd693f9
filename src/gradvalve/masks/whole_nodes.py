"""Products, log-space scans and two matrix functions, whose masks are found for the whole node at once.

Under a dispatch mode PyTorch differentiates `prod`, `cumprod` and `det` by other, slower formulas, and those for
`logcumsumexp` and `matrix_exp` are not linear in the gradient. So these nodes run without a mode, and if the result
is not finite they are differentiated again, with harmless values in place of the unused inputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from gradvalve._torch.nodes import Node, kind_of, saved, saved_dim
from gradvalve.masks.store import MaskInfo
from gradvalve.masks.usage import Used, along, fit, is_finite, up_to_last

_FORWARD: dict[str, Callable[..., Tensor]] = {
    "Prod": torch.prod,
    "Cumprod": torch.cumprod,
    "Logcumsumexp": torch.logcumsumexp,
    "LinalgDet": torch.linalg.det,
    "LinalgMatrixExp": torch.linalg.matrix_exp,
}


def is_whole_node(node: Node) -> bool:
    return kind_of(node) in _FORWARD


def repair(node: Node, gradient: Tensor, info: MaskInfo, result: Tensor) -> tuple[Tensor, MaskInfo]:
    """The gradient of the node's input, repaired, and its info."""
    used = _used_inputs(node, info.used, result)
    strict = used if info.strict is info.used else _used_inputs(node, info.strict, result)
    kind = kind_of(node)
    in_log_space = kind == "Logcumsumexp"
    info = info._replace(used=used, strict=strict)
    has_nonfinite = not is_finite(result)
    needs_input = (has_nonfinite or not result.all()) if in_log_space else has_nonfinite and used is not None
    if not needs_input:
        return result, info
    try:
        values = saved(node, "A" if kind == "LinalgDet" else "self")
    except CheckpointError:
        return result, info._replace(lost_at=f"{node.name()} in a checkpoint that is not reentrant")
    if in_log_space:
        cancelled = values == -torch.inf
        used = ~cancelled if used is None else used & ~cancelled
    if not has_nonfinite:
        return result, info._replace(used=used)
    records_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        clean = (values if records_graph else values.detach().requires_grad_()).clone()
        if in_log_space:
            clean = clean.masked_fill(cancelled, torch.finfo(values.dtype).min / 4)
        harmless = torch.eye(clean.shape[-1], device=clean.device) if kind == "LinalgDet" else 1
        inner = clean if info.used is None else torch.where(info.used, clean, harmless)
        dim = saved_dim(node)
        output = _FORWARD[kind](inner, *(() if dim is None else (dim,)))
        if in_log_space and (gradient[values.logcumsumexp(dim) == -torch.inf] != 0).any():
            return result, info
        cotangent = gradient.reshape(output.shape).to(output.dtype)
        (again,) = torch.autograd.grad(output, clean, cotangent, create_graph=records_graph)
    return again.to(result.dtype), info._replace(used=used)


def _used_inputs(node: Node, used: Used, result: Tensor) -> Used:
    kind, dim = kind_of(node), saved_dim(node)
    if kind == "LinalgDet":
        return None if used is None else used[..., None, None]
    if kind == "LinalgMatrixExp":
        return along(used, [-2, -1])
    if used is None or dim is None or result.ndim == 0:
        return fit(used, result)
    if kind != "Prod":
        return up_to_last(used, dim)
    return used if used.ndim == result.ndim else used.unsqueeze(dim)
