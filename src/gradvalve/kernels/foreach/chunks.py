"""Packs many tensors, or parts of a large one, into one buffer, on which an operation is one launch.

A buffer has rows of `ROW` elements, and each piece starts a new row. So a number for each piece is a column that
broadcasts over the buffer. The padding holds arbitrary values unless it is asked to be zero.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.numerics import constants
from gradvalve.kernels.program import Scalar

ROW = 256
# What the buffers of one chunk may take together. The rest of 1 GiB is for samples, norms and factors.
MAX_BYTES = 960 * 2**20
_MOST_BYTES_PER_ELEMENT = 64


class Piece(NamedTuple):
    """A dense run of a tensor's memory, from its element `start` on."""

    position: int  # The tensor's, in the program.
    start: int
    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def rows(self) -> int:
        return -(-self.size // ROW)

    def of(self, tensor: Tensor) -> Tensor:
        if self.shape == tensor.shape:
            return tensor
        return tensor.as_strided(self.shape, self.strides, int(tensor.storage_offset()) + self.start)


def keeps_units_whole(tensor: Tensor) -> bool:
    """Whether `cut` leaves every slice along dimension 0 in one piece. A vector counts as one slice."""
    least_room = MAX_BYTES // _MOST_BYTES_PER_ELEMENT
    if tensor.numel() <= least_room:
        return True
    return (
        tensor.ndim > 1
        and tensor.stride(0) * len(tensor) == tensor.numel()
        and tensor.stride(0) <= least_room
    )


def cut(tensors: list[Tensor], dtype: torch.dtype, bytes_per_element: float) -> Iterator["Chunk"]:
    """Chunks that cover the tensors, which must have no gaps in memory. Empty ones are left out."""
    room = int(MAX_BYTES / bytes_per_element) // ROW
    pieces: list[Piece] = []
    left = room
    for position, tensor in enumerate(tensors):
        for piece in _pieces(position, tensor, room * ROW):
            if (rows := piece.rows) > left:
                yield Chunk(pieces, dtype, tensor.device)
                pieces, left = [], room
            pieces.append(piece)
            left -= rows
    if pieces:
        yield Chunk(pieces, dtype, tensors[0].device)


def _pieces(position: int, tensor: Tensor, most: int) -> list[Piece]:
    if (size := tensor.numel()) <= most:
        return [Piece(position, 0, size, tensor.shape, tensor.stride())] if size else []
    shape, strides = (tensor.shape, tensor.stride()) if keeps_units_whole(tensor) else ((size,), (1,))
    step = most // strides[0]
    lengths = {first: min(step, shape[0] - first) for first in range(0, shape[0], step)}
    return [
        Piece(position, first * strides[0], length * strides[0], (length, *shape[1:]), strides)
        for first, length in lengths.items()
    ]


class Chunk:
    """The pieces that are worked on together, and where each lies in a buffer. `dtype` is the working one."""

    def __init__(self, pieces: list[Piece], dtype: torch.dtype, device: torch.device) -> None:
        self.pieces, self.dtype, self.device = pieces, dtype, device
        self.row_counts = [piece.rows for piece in pieces]
        *self.offsets, size = itertools.accumulate((rows * ROW for rows in self.row_counts), initial=0)
        self.shape = (size // ROW, ROW)

    def of(self, column: list[Tensor]) -> "Values":
        """The column's own memory."""
        return Values(self, None, [piece.of(column[piece.position]) for piece in self.pieces])

    def new(self, dtype: torch.dtype | None = None, *, zeros: bool = False) -> "Values":
        make = torch.zeros if zeros else torch.empty
        return Values(self, make(self.shape, dtype=dtype or self.dtype, device=self.device))

    def packed(
        self, column: list[Tensor], dtype: torch.dtype | None = None, *, zeros: bool = False
    ) -> "Values":
        """A copy of the column in a new buffer."""
        return self.new(dtype, zeros=zeros).copy_(self.of(column))

    def each(self, scalar: Any) -> Any:
        """Narrows a list with a number for each tensor to one for each piece, or to one number if all are equal."""
        if not isinstance(scalar, list):
            return scalar
        numbers = [scalar[piece.position] for piece in self.pieces]
        return numbers[0] if len(set(numbers)) == 1 else numbers

    def broadcast(self, scalar: Scalar) -> Any:
        """A number or a tensor that can be combined with a buffer."""
        if isinstance(scalar := self.each(scalar), list):
            return self.by_row(list(constants(scalar, self.device, self.dtype)))
        if isinstance(scalar, Tensor) and scalar.ndim:
            return self.by_row([scalar[piece.position] for piece in self.pieces])
        return scalar

    def by_row(self, numbers: list[Tensor]) -> Tensor:
        """From a 0-d tensor for each piece, a column with each row's number."""
        return torch.cat([x.expand(rows, 1) for x, rows in zip(numbers, self.row_counts, strict=True)])


class Values:
    """A value for each element of a chunk: in a buffer, or else in the tensors themselves."""

    def __init__(self, chunk: Chunk, buffer: Tensor | None, parts: list[Tensor] | None = None) -> None:
        self.chunk, self._buffer = chunk, buffer
        if parts is not None:
            self.parts = parts

    @property
    def is_packed(self) -> bool:
        return self._buffer is not None

    @property
    def buffer(self) -> Tensor:
        assert self._buffer is not None
        return self._buffer

    @functools.cached_property
    def parts(self) -> list[Tensor]:
        """A tensor for each piece. The strides are the source's, or CUDA would take a launch for each."""
        view, pairs = self.buffer.as_strided, zip(self.chunk.pieces, self.chunk.offsets, strict=True)
        return [view(piece.shape, piece.strides, offset) for piece, offset in pairs]

    def copy_(self, other: "Values") -> "Values":
        if self.is_packed and other.is_packed:
            self.buffer.copy_(other.buffer)
        else:
            _torch.foreach_copy_(self.parts, other.parts)
        return self

    def mul_(self, factor: Scalar) -> "Values":
        if isinstance(numbers := self.chunk.each(factor), float) and numbers == 1:
            return self
        if self.is_packed and not isinstance(numbers, list):
            self.buffer.mul_(self.chunk.broadcast(factor))
        else:
            _torch.foreach_mul_(self.parts, numbers)
        return self

    def add_(self, other: "Values", factor: Scalar) -> "Values":
        """Adds factor · other. Where the factor is zero, an inf in `other` has no effect."""
        numbers = self.chunk.each(factor)
        numbers = numbers if isinstance(numbers, list) else [numbers] * len(self.chunk.pieces)
        if not (used := [i for i, number in enumerate(numbers) if number]):
            return self
        totals, terms, factors = ([column[i] for i in used] for column in (self.parts, other.parts, numbers))
        if len(set(factors)) == 1:
            _torch.foreach_add_(totals, terms, alpha=factors[0])
        else:
            _torch.foreach_add_(totals, _torch.foreach_mul(terms, factors))
        return self

    def peaks(self) -> list[Tensor]:
        """Each piece's largest magnitude, or NaN if it holds one."""
        return list(_torch.foreach_norm(self.parts, ord=torch.inf))
