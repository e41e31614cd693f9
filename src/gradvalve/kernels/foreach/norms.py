"""Norms of many tensors that neither overflow nor lose digits, without a float64 copy."""

import math

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.foreach.chunks import Values
from gradvalve.kernels.numerics import norm, widest_dtype

# For a norm that is not direct: x, and its copy with zero padding, which may be in float64.
BUFFERS = 3


def is_direct(dtype: torch.dtype, device: torch.device, ord: float) -> bool:
    """Whether one foreach operation takes the norm: CUDA's reads narrow values, and adds them up in float64."""
    return ord == math.inf or (ord in (1, 2) and dtype != widest_dtype(device) == torch.float64)


def piece_norms(x: Values, ord: float) -> Tensor:
    """Each piece's norm, in the device's widest dtype."""
    wide = widest_dtype(x.chunk.device)
    if ord == math.inf:
        return x.peaks().to(wide)
    if is_direct(x.chunk.dtype, x.chunk.device, ord):
        return torch.stack(_torch.foreach_norm(x.parts, ord=ord, dtype=wide))
    # Divided by its peak, a piece's powers cannot overflow, and those that underflow do not matter.
    peaks = x.peaks().to(wide)
    units = torch.where((peaks > 0) & (peaks < math.inf), peaks, 1.0)
    scaled = x.chunk.new(wide, zeros=True)
    _torch.foreach_copy_(scaled.parts, x.parts)
    row_sums = scaled.buffer.div_(x.chunk.by_row(list(units))).abs_().pow_(ord).sum(1)
    return torch.stack(_torch.foreach_norm(row_sums.split(x.chunk.row_counts), ord=1)).pow_(1 / ord) * units


def by_tensor(norms: Tensor, positions: list[int], count: int, ord: float) -> Tensor:
    """Each of `count` tensors' norms, from those of pieces that belong to the tensors at `positions`."""
    if positions == list(range(count)):
        return norms
    rows: list[list[Tensor]] = [[] for _ in range(count)]
    for position, value in zip(positions, norms, strict=True):
        rows[position].append(value)
    width, zero = max(1, *map(len, rows)), norms.new_zeros(())
    table = torch.stack([value for row in rows for value in row + [zero] * (width - len(row))])
    return table if width == 1 else norm(table.view(count, width), ord, (1,)).flatten()
