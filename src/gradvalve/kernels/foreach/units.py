"""The norms and the factors of units, for AGC. A unit is a slice along dimension 0, or a whole vector.

Each takes one launch for a piece.
"""

import math

import torch
from torch import Tensor

from gradvalve.kernels.foreach.chunks import Piece, Values
from gradvalve.kernels.numerics import along_first_dim, widest_dtype

BUFFERS = 3
# CUDA would copy a tensor to take its slices' norms in float64. So they are taken at two scales: at the first the
# squares of small values do not underflow, and at the second those of large ones do not overflow.
_SCALES = {torch.float32: (2.0**30, 2.0**-80), torch.float64: (2.0**400, 2.0**-600)}


def unit_count(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) > 1 else 1


def _units_of(piece: Piece) -> slice:
    first = piece.starts[0] if len(piece.shape) > 1 else 0
    return slice(first, first + unit_count(piece.shape))


def unit_norms(x: Values) -> tuple[Tensor, ...]:
    """For each piece, the 2-norms of what it holds of its units, in the device's widest dtype."""
    chunk, scales = x.chunk, _SCALES[x.chunk.dtype]
    both = x.buffer.new_empty(2, *chunk.shape)
    for scaled, scale in zip(both, scales, strict=True):
        torch.mul(x.buffer, scale, out=scaled)
    found = []
    for piece, offset in zip(chunk.pieces, chunk.offsets, strict=True):
        is_vector = len(piece.shape) < 2
        shape, strides = ((1, math.prod(piece.shape)), (0, 1)) if is_vector else (piece.shape, piece.strides)
        view = both.as_strided((2, *shape), (both.stride(0), *strides), offset)
        found.append(torch.linalg.vector_norm(view, dim=tuple(range(2, view.ndim))))
    raised, lowered = torch.cat(found, 1).to(widest_dtype(chunk.device))
    norms = torch.where(raised < math.inf, raised / scales[0], lowered / scales[1])
    return norms.split([unit_count(piece.shape) for piece in chunk.pieces])


def of_whole_tensor(tensor: Tensor, found: list[tuple[Piece, Tensor]]) -> Tensor:
    """The norms of a tensor's units, from those in its pieces."""
    if len(found) == 1:
        return found[0][1]
    total = torch.zeros(unit_count(tensor.shape), dtype=widest_dtype(tensor.device), device=tensor.device)
    for piece, norms in found:
        total[_units_of(piece)].hypot_(norms)
    return total


def scale_units_(x: Values, factors: list[Tensor]) -> None:
    """`factors` has a vector for each tensor. One in float64 makes CUDA multiply in float64, without a copy."""
    for piece, part in zip(x.chunk.pieces, x.parts, strict=True):
        part.mul_(along_first_dim(factors[piece.position][_units_of(piece)], part))
