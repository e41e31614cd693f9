"""Gathers what the operations report (table.py) from norms and samples, so that it costs few launches."""

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.foreach.chunks import ROW, Chunk, Values, pieces_of
from gradvalve.kernels.numerics import joined
from gradvalve.kernels.program import Op


def symmetric_limit(op: Op) -> float | None:
    """The limit of a clamp to ±limit, which has acted if a magnitude exceeds it."""
    low, high = op.scalars
    return high if isinstance(low, float) and isinstance(high, float) and low == -high else None


class Changes:
    """The report of "clamp" and "nan_to_num". The operation adds each piece's peak and, if need be, its flag."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self.peaks: list[Tensor] = []
        self.flags: list[Tensor] = []

    def result(self) -> tuple[bool | Tensor, float | Tensor]:
        if not self.peaks:
            return False, 0.0
        peaks = joined(self.peaks)
        peak = peaks.amax()
        if self._op.name == "nan_to_num":
            return (peak < torch.inf).logical_not_(), peak
        if (limit := symmetric_limit(self._op)) is None:
            return joined(self.flags).any(), peak
        # A 16-bit comparison would round the limit.
        return ((peaks.float() if peaks.itemsize == 2 else peaks) > limit).any(), peak


class Freezes:
    """The report of "subtract_limited" and "replace_update", from up to `ROW` elements at the start of each tensor."""

    def __init__(self, op: Op, sources: list[Tensor], dtype: torch.dtype) -> None:
        pieces = [next(pieces_of(i, source, ROW)) for i, source in enumerate(sources) if source.numel()]
        self._op, self._samples = op, Chunk(pieces, dtype, sources[0].device)
        self._rows = {piece.position: row for row, piece in enumerate(pieces)}
        self._updates = self._samples.new(zeros=True)
        self._before = [self._samples.packed(column).buffer for column in op.buffers if pieces]

    def sample(self, updates: Values) -> None:
        """A tensor's sample lies at the start of its first piece."""
        sources, targets = [], []
        for piece, offset in zip(updates.chunk.pieces, updates.chunk.offsets, strict=True):
            if not any(piece.starts):
                targets.append(target := self._updates.parts[self._rows[piece.position]])
                sources.append(updates.buffer.as_strided(target.shape, piece.strides, offset))
        if targets:
            _torch.foreach_copy_(targets, sources)

    def result(self) -> tuple[bool | Tensor, None]:
        if not self._rows:
            return False, None
        updates, old = self._updates.buffer, self._before[0]
        tolerance, *limits = map(self._samples.broadcast, self._op.scalars)
        if limits:
            low, high, rescaled = limits
            limited = (updates <= low) | (updates >= high) | (rescaled != 0)
        else:
            limited = updates != old - self._before[1]
        limited &= updates != 0  # This also leaves out the padding.
        stuck = (limited & (self._samples.packed(self._op.buffers[-1]).buffer == old)).sum(1, keepdim=True)
        return (stuck > tolerance * (limited.sum(1, keepdim=True) - stuck)).any(), None
