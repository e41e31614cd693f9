"""Norms in plain PyTorch that neither overflow nor lose digits."""

import math

import torch
from torch import Tensor

from ..._torch.tensors import is_readable
from ..program import detached, moved, widest_dtype


def norm(tensor: Tensor, ord: float, dim: tuple[int, ...] | None = None) -> Tensor:
    """In float64: over the whole tensor, or over `dim`, which it keeps. An empty tensor gives 0."""
    wide = widest_dtype(tensor.device)
    keepdim = dim is not None
    if tensor.numel() == 0:
        return tensor.abs().sum(dim, keepdim=keepdim, dtype=wide)
    if tensor.is_complex():
        tensor = tensor.to(wide.to_complex()).abs()
    if ord == math.inf:
        return tensor.abs().amax(dim or (), keepdim=keepdim).to(wide)
    if tensor.dtype == wide or ord not in (1, 2):
        peak = norm(detached(tensor), math.inf, dim)
        unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
        return torch.linalg.vector_norm(tensor.to(wide) / unit, ord, dim, keepdim) * unit
    return torch.linalg.vector_norm(tensor, ord, dim, keepdim, dtype=wide)


def scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def stacked(values: list[Tensor]) -> Tensor:
    """Stacked on the device of the first."""
    return torch.stack([moved(value, values[0].device) for value in values])


def joint(norms: Tensor, ord: float) -> Tensor:
    """The norm of several tensors together, from their own norms along dimension 0."""
    if ord == 2 and norms.ndim == 1 and is_readable(norms):
        # After a pass over a model, the caches are cold and every small tensor operation is slow.
        values = norms.tolist()
        return scalar(math.nan if math.isnan(sum(values)) else math.hypot(*values))
    return norms[0] if norms.shape[0] == 1 else norm(norms, ord, (0,))[0]
