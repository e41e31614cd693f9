"""Packs many tensors, or parts of a large one, into one buffer, on which an operation is one launch.

A buffer has rows of `ROW` elements, and each piece starts a new row. So a number for each piece is a column that
broadcasts over the buffer. The padding holds arbitrary values unless it is asked to be zero.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.numerics import constants, is_cpu_or_cuda
from gradvalve.kernels.program import Scalar, in_same_order

ROW = 256
# What the buffers of one chunk may take together. The rest of 1 GiB is for samples, norms and factors.
MAX_BYTES = 960 * 2**20


class Piece(NamedTuple):
    """The block of a tensor that has this shape, from the index `starts` on. In a buffer it has these strides."""

    position: int  # The tensor's, in the program.
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        if self.shape == tensor.shape:
            return tensor
        offset = tensor.storage_offset() + sum(map(operator.mul, self.starts, tensor.stride()))
        return tensor.as_strided(self.shape, tensor.stride(), offset)


def cut(tensors: list[Tensor], dtype: torch.dtype, buffers: int) -> Iterator["Chunk"]:
    """Chunks that cover the tensors, and of which this many buffers fit in `MAX_BYTES`. With none, one chunk."""
    room = MAX_BYTES // (buffers * dtype.itemsize * ROW) if buffers else sys.maxsize
    pieces: list[Piece] = []
    left = room
    for position, tensor in enumerate(tensors):
        for piece in pieces_of(position, tensor, room * ROW):
            if (rows := _rows(piece)) > left:
                yield Chunk(pieces, dtype, tensor.device)
                pieces, left = [], room
            pieces.append(piece)
            left -= rows
    if pieces:
        yield Chunk(pieces, dtype, tensors[0].device)


def pieces_of(position: int, tensor: Tensor, most: int) -> Iterator[Piece]:
    """Blocks of at most `most` elements, each a run of the tensor's memory. An empty tensor has none."""
    if not tensor.numel():
        return
    shape, strides = tensor.shape, tensor.stride()
    if not in_same_order(tensor, tensor):  # It has gaps or repeats, which its copy will not have.
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    if tensor.numel() <= most:
        yield Piece(position, (0,) * len(shape), shape, strides)
        return
    lengths = [max(1, min(size, most // max(stride, 1))) for size, stride in zip(shape, strides, strict=True)]
    for starts in _corners(shape, lengths):
        sizes = (
            min(length, size - start) for length, size, start in zip(lengths, shape, starts, strict=True)
        )
        yield Piece(position, starts, tuple(sizes), strides)


def _corners(shape: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Unlike `itertools.product`, this takes no time for those that are not asked for."""
    if not shape:
        yield ()
        return
    for start in range(0, shape[0], lengths[0]):
        yield from ((start, *rest) for rest in _corners(shape[1:], lengths[1:]))


def _rows(piece: Piece) -> int:
    return -(-math.prod(piece.shape) // ROW)


class Chunk:
    """The pieces that are worked on together, and where each lies in a buffer. `dtype` is the working one."""

    def __init__(self, pieces: list[Piece], dtype: torch.dtype, device: torch.device) -> None:
        self.pieces, self.dtype, self.device = pieces, dtype, device
        self.row_counts = list(map(_rows, pieces))
        *self.offsets, size = itertools.accumulate((rows * ROW for rows in self.row_counts), initial=0)
        self.shape = (size // ROW, ROW)

    def of(self, column: list[Tensor]) -> "Values":
        """The column's own memory."""
        return Values(self, None, [piece.of(column[piece.position]) for piece in self.pieces])

    def new(self, dtype: torch.dtype | None = None, *, zeros: bool = False) -> "Values":
        make = torch.zeros if zeros else torch.empty
        return Values(self, make(self.shape, dtype=dtype or self.dtype, device=self.device))

    def packed(self, column: list[Tensor], dtype: torch.dtype | None = None) -> "Values":
        """A copy of the column in a new buffer."""
        return self.new(dtype).copy_(self.of(column))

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

    def add_(self, other: "Values", factor: Scalar, *, skips_zeros: bool = False) -> "Values":
        """Adds factor · other. With `skips_zeros`, an inf in `other` has no effect where the factor is zero."""
        numbers = self.chunk.each(factor)
        numbers = numbers if isinstance(numbers, list) else [numbers] * len(self.chunk.pieces)
        if not (used := [i for i, number in enumerate(numbers) if number or not skips_zeros]):
            return self
        totals, terms, factors = ([column[i] for i in used] for column in (self.parts, other.parts, numbers))
        if len(set(factors)) == 1:
            _torch.foreach_add_(totals, terms, alpha=factors[0])
        else:
            _torch.foreach_add_(totals, _torch.foreach_mul(terms, factors))
        return self

    def peaks(self) -> Tensor:
        """Each piece's largest magnitude, or NaN if it holds one."""
        peaks = torch.stack(_torch.foreach_norm(self.parts, ord=math.inf))
        if is_cpu_or_cuda(self.chunk.device):
            return peaks
        # MPS takes this norm with a maximum that may drop a NaN. A sum keeps it.
        return peaks.masked_fill_(torch.stack(_torch.foreach_norm(self.parts, ord=1)).isnan(), math.nan)
