"""The norms and the factors of units, for AGC. A unit is a slice along dimension 0, or a whole vector.

Each takes one launch for a tensor.
"""

import torch
from torch import Tensor

from gradvalve.kernels.foreach.chunks import Piece, Values
from gradvalve.kernels.numerics import widest_dtype

BUFFERS = 3
# CUDA would copy a tensor to take its slices' norms in float64. So they are taken at two scales: at the first the
# squares of small values do not underflow, and at the second those of large ones do not overflow.
_SCALES = {torch.float32: (2.0**30, 2.0**-80), torch.float64: (2.0**400, 2.0**-600)}


def unit_count(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) > 1 else 1


def unit_norms(x: Values) -> Tensor:
    """The 2-norms of all units, piece after piece, in the device's widest dtype."""
    chunk, scales = x.chunk, _SCALES[x.chunk.dtype]
    both = x.buffer.new_empty(2, *chunk.shape)
    for scaled, scale in zip(both, scales, strict=True):
        torch.mul(x.buffer, scale, out=scaled)
    found = []
    for piece, offset in zip(chunk.pieces, chunk.offsets, strict=True):
        shape, strides = (piece.shape, piece.strides) if len(piece.shape) > 1 else ((1, piece.size), (0, 1))
        view = both.as_strided((2, *shape), (both.stride(0), *strides), offset)
        found.append(torch.linalg.vector_norm(view, dim=tuple(range(2, view.ndim))))
    raised, lowered = torch.cat(found, 1).to(widest_dtype(chunk.device))
    return torch.where(raised < torch.inf, raised / scales[0], lowered / scales[1])


def scale_units_(x: Values, factors: list[Tensor]) -> None:
    """`factors` has a vector for each tensor. One in float64 makes CUDA multiply in float64, without a copy."""
    for piece, part in zip(x.chunk.pieces, x.parts, strict=True):
        part.mul_(_factors_of(piece, factors[piece.position]))


def _factors_of(piece: Piece, factors: Tensor) -> Tensor:
    if len(piece.shape) < 2:
        return factors.view([1] * len(piece.shape))
    first = piece.start and piece.start // piece.strides[0]
    return factors[first : first + piece.shape[0]].view(-1, *[1] * (len(piece.shape) - 1))
