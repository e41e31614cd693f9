"""The operations of table.py on one chunk: "clamp" is the method `ChunkRun.clamp`, and so on.

They work in place. No list that goes to a foreach operation other than a copy mixes dtypes, since CUDA would then
take a launch for each tensor.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.foreach.chunks import Chunk, Values
from gradvalve.kernels.foreach.reports import Changes, Freezes, symmetric_limit
from gradvalve.kernels.foreach.units import scale_units_
from gradvalve.kernels.numerics import next_toward
from gradvalve.kernels.program import Op, Scalar

# The most buffers in the working dtype that each operation holds at a time, x among them.
_BUFFERS = {"load": 1, "scale": 1, "scale_units": 1, "store": 1, "subtract": 2, "replace_update": 3}
_BUFFERS |= {"difference": 2, "nan_to_num": 2, "clamp": 3}
_MOST_BUFFERS = 4
_KEPT_BY_DIFFERENCE = 3


def buffers_needed(program: list[Op], at_the_end: int) -> int:
    """`at_the_end` is how many the caller holds when it uses the final x."""
    most = max(at_the_end, *(_BUFFERS.get(op.name, _MOST_BUFFERS) for op in program))
    return most + _KEPT_BY_DIFFERENCE * (program[0].name == "difference")


class ChunkRun:
    """Holds x while the operations run. If `unpacked`, x is the sources' own memory.

    A dry run works on copies of the buffers that it would change.
    """

    x: Values

    def __init__(self, chunk: Chunk, *, dry_run: bool, unpacked: bool) -> None:
        self._chunk, self._dry_run, self._unpacked = chunk, dry_run, unpacked

    def run(self, program: list[Op], gatherers: list[Any]) -> Values:
        """An operation adds to its report if it has a gatherer at its position."""
        for position, op in enumerate(program):
            getattr(self, op.name)(op, gatherers[position] if gatherers else None)
        return self.x

    def load(self, op: Op, _: None) -> None:
        self.x = (self._chunk.of if self._unpacked else self._chunk.packed)(op.buffers[0])

    def difference(self, op: Op, _: None) -> None:
        old, new = (self._chunk.packed(column, column[0].dtype).buffer for column in op.buffers)
        difference = _minus(old, new).masked_fill_(old == new, 0)
        self._old, self._new, self._difference = old, new, difference
        self.x = Values(self._chunk, difference.clone())

    def clamp(self, op: Op, changes: Changes | None) -> None:
        low, high = map(self._chunk.broadcast, op.scalars)
        if changes:
            changes.peaks.append(self.x.peaks())
        if changes and symmetric_limit(op) is None:
            outside = (self.x.buffer < low).logical_or_(self.x.buffer > high)
            changes.flags.append(Values(self._chunk, outside.to(self._chunk.dtype)).peaks())
        if not self.x.is_packed:
            _torch.foreach_clamp_min_(self.x.parts, low)
            _torch.foreach_clamp_max_(self.x.parts, high)
        elif isinstance(low, Tensor) == isinstance(high, Tensor):
            self.x.buffer.clamp_(low, high)
        else:
            self.x.buffer.clamp_(min=low).clamp_(max=high)

    def nan_to_num(self, op: Op, changes: Changes | None) -> None:
        x, numbers = self.x.buffer, list(map(self._chunk.broadcast, op.scalars))
        if changes:
            changes.peaks.append(self.x.peaks())
        if all(isinstance(number, float) and math.isfinite(number) for number in numbers):
            x.nan_to_num_(*numbers)
            return
        for mask, number in zip((x.isnan(), x == math.inf, x == -math.inf), numbers, strict=True):
            torch.where(mask, number if isinstance(number, Tensor) else x.new_full((), number), x, out=x)

    def scale(self, op: Op, _: None) -> None:
        for factor in op.scalars:  # Two, where one could not hold the range.
            self.x.mul_(factor)

    def scale_units(self, op: Op, _: None) -> None:
        scale_units_(self.x, op.buffers[0])

    def decay(self, op: Op, _: None) -> None:
        self.x.add_(self._widened(op.buffers[0]), op.scalars[0], skips_zeros=True)

    def momentum(self, op: Op, _: None) -> None:
        momentum, gain, nesterov = op.scalars
        velocity = self._state(op.buffers[0]).mul_(momentum).add_(self.x, gain)
        self._write_back(op.buffers[0], velocity)
        self.x.add_(velocity, momentum) if nesterov else self.x.copy_(velocity)

    def adam(self, op: Op, _: None) -> None:
        beta1, beta2, eps, mean_corrector, root_corrector = op.scalars
        mean = self._average(op.buffers[0], beta1)
        square = self._average(op.buffers[1], beta2, of_squares=True)
        if len(op.buffers) == 3:
            peak = self._state(op.buffers[2])
            _torch.foreach_maximum_(peak.parts, square.parts)
            square = self._write_back(op.buffers[2], peak)
        root = self._as_buffer(square)
        root.buffer.sqrt_()
        root.mul_(root_corrector).buffer.add_(self._chunk.broadcast(eps))
        self.x = mean if mean.is_packed else self.x.copy_(mean)
        self.x.mul_(mean_corrector).buffer.div_(root.buffer)

    def rmsprop(self, op: Op, _: None) -> None:
        alpha, eps_inside, eps_outside = op.scalars
        variance = self._as_buffer(self._average(op.buffers[0], alpha, of_squares=True))
        if len(op.buffers) == 2:
            mean = self._average(op.buffers[1], alpha).parts
            _torch.foreach_addcmul_(variance.parts, mean, mean, [-1.0] * len(mean))
            variance.buffer.clamp_(min=0)  # Rounding can leave the difference a little below zero.
        root = variance.buffer.add_(self._chunk.broadcast(eps_inside)).sqrt_()
        self.x.buffer.div_(root.add_(self._chunk.broadcast(eps_outside)))

    def lion(self, op: Op, _: None) -> None:
        beta1, beta2 = op.scalars
        blend = self._chunk.packed(op.buffers[0]).mul_(beta1).add_(self.x, _complement(beta1)).buffer
        self._average(op.buffers[0], beta2)
        torch.sign(blend, out=self.x.buffer).masked_fill_(blend.isnan(), math.nan)  # It turns NaN into 0.

    def store(self, op: Op, _: None) -> None:
        self._chunk.of(op.buffers[0]).copy_(self.x)

    def subtract(self, op: Op, _: None) -> None:
        self._write_back(op.buffers[0], self._state(op.buffers[0]).add_(self.x, -1.0))

    def subtract_limited(self, op: Op, freezes: Freezes | None) -> None:
        (weights,), (low, high) = op.buffers, map(self._chunk.broadcast, op.scalars[1:3])
        if freezes:
            freezes.sample(self.x)
        if weights[0].itemsize > 2 or symmetric_limit(op._replace(scalars=(low, high))) == math.inf:
            return self.subtract(op, None)
        old = self._chunk.packed(weights, weights[0].dtype).buffer
        self._chunk.of(weights).copy_(Values(self._chunk, _rounded_inward(old, self.x.buffer, (low, high))))

    def replace_update(self, op: Op, freezes: Freezes | None) -> None:
        x, old = self.x.buffer, self._old
        if freezes:
            freezes.sample(self.x)
        bits = torch.int32 if x.itemsize == 4 else torch.int64  # So that a NaN equals itself.
        changed = x.view(bits) != self._difference.view(bits)
        limited = _rounded_inward(old, x, None) if old.itemsize == 2 else old - x
        torch.where(changed, limited, self._new, out=limited)
        self._chunk.of(op.buffers[1]).copy_(Values(self._chunk, limited))

    def _widened(self, column: list[Tensor]) -> Values:
        return (self._chunk.of if column[0].dtype == self._chunk.dtype else self._chunk.packed)(column)

    def _state(self, column: list[Tensor]) -> Values:
        """Values to change in place, and then to pass to `_write_back`."""
        return self._chunk.packed(column) if self._dry_run else self._widened(column)

    def _write_back(self, column: list[Tensor], values: Values) -> Values:
        if values.is_packed and not self._dry_run:
            self._chunk.of(column).copy_(values)
        return values

    def _as_buffer(self, state: Values) -> Values:
        """State that has been written back, in memory that may be overwritten."""
        return state if state.is_packed else self._chunk.new().copy_(state)

    def _average(self, column: list[Tensor], keep: Scalar, *, of_squares: bool = False) -> Values:
        """Advances a moving average, and returns it as it was before rounding to the state's dtype."""
        average, gain, x = self._state(column).mul_(keep), _complement(keep), self.x
        if of_squares:
            gains = [gain[p.position] if isinstance(gain, list) else gain for p in self._chunk.pieces]
            _torch.foreach_addcmul_(average.parts, x.parts, x.parts, gains)
        else:
            average.add_(x, gain)
        return self._write_back(column, average)


def _complement(share: Any) -> Any:
    return [1 - number for number in share] if isinstance(share, list) else 1 - share


def _minus(first: Tensor, second: Tensor) -> Tensor:
    """The difference of two 16-bit tensors needs float32."""
    return first.float().sub_(second) if first.itemsize == 2 else first - second


def _rounded_inward(old: Tensor, step: Tensor, bounds: tuple[Any, Any] | None) -> Tensor:
    """old − step in 16 bits: toward `old` where the nearest value is further than `step`, and beyond any bounds."""
    nearest = torch.sub(old, step, out=torch.empty_like(old))
    taken = _minus(old, nearest)
    outside = bounds and (taken < bounds[0]).logical_or_(taken > bounds[1])
    too_far = taken.div_(step) > 1
    del taken
    too_far = too_far if outside is None else too_far.logical_and_(outside)
    return torch.where(too_far, next_toward(nearest, old), nearest, out=nearest)
