"""The rules of the time loop. Each keeps its result for every step, so that all statistics are taken after the loop."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradvalve.kernels.numerics import as_wide_tensor, differs, in_range_of, norm, split_factor, widest_dtype
from gradvalve.kernels.program import Op

_WITHIN_ROW = (1, 2)


class _Rule:
    """One operation of table.py, on `(rows, parts, width)` tensors."""

    def __call__(self, x: Tensor, out: Tensor) -> None:
        raise NotImplementedError

    def changed_rows(self, x: Tensor, result: Tensor) -> Tensor:
        return differs(x, result).flatten(1).any(1)

    def compared(self, x: Tensor) -> Tensor:
        return norm(x, math.inf)


class _Clamp(_Rule):
    def __init__(self, like: Tensor, *bounds: Any) -> None:
        self.bounds = _settings(bounds, like)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        torch.clamp(x, *self.bounds, out=out)


class _NanToNum(_Rule):
    def __init__(self, like: Tensor, *numbers: Any) -> None:
        self.numbers = _settings(numbers, like)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        nan, posinf, neginf = self.numbers
        if isinstance(nan, Tensor):
            others = torch.where(x == math.inf, posinf, torch.where(x == -math.inf, neginf, x))
            torch.where(x.isnan(), nan, others, out=out)
        else:
            torch.nan_to_num(x, nan, posinf, neginf, out=out)

    def changed_rows(self, x: Tensor, result: Tensor) -> Tensor:
        return ~_is_finite(x).flatten(1).all(1)


class _Scale(_Rule):
    def __init__(self, like: Tensor, factor: Any) -> None:
        self.factor = as_wide_tensor(factor, like.device)
        self.parts = (self.factor,) if self.factor.dtype == like.dtype else split_factor(self.factor)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        torch.mul(x if len(self.parts) == 1 else x * self.parts[0], self.parts[-1], out=out)

    def changed_rows(self, x: Tensor, result: Tensor) -> Tensor:
        return (self.factor != 1).expand(len(x))


class _ClipNorm(_Rule):
    def __init__(
        self, like: Tensor, limit: Any, order: float, per_sample: bool, widths: Sequence[int]
    ) -> None:
        """`widths` are those of the tensors that get a norm each."""
        self.limit, self.order = _as_tensor(_settings([limit], like)[0], like), order
        by_part = len(widths) == like.shape[1]
        self.dims = (0,) * (not per_sample) + (1,) * (not by_part) + (2,)
        self.widths = [like.shape[2]] if by_part or len(widths) == 1 else list(widths)

    def __call__(self, x: Tensor, out: Tensor) -> None:
        if len(self.widths) == 1:
            self._clip(x, out)
        else:
            torch.cat([self._clip(part, None) for part in x.split(self.widths, 2)], 2, out=out)

    def _clip(self, x: Tensor, out: Tensor | None) -> Tensor:
        peak, unit, unit_norm = _measure(x, self.order, self.dims)
        # Neither the norm nor limit / norm is formed: each may lie beyond the range of the dtype.
        new_peak = self.limit / unit_norm
        return torch.where(peak > new_peak, unit * new_peak, x, out=out)

    def compared(self, x: Tensor) -> Tensor:
        return torch.cat([_norms(part, self.order, self.dims) for part in x.split(self.widths, 2)]).amax()


class StepwiseRules:
    """The operations at one place. `raw` is `(rows, parts, width)`, and is filled step by step.

    `widths` are those of the tensors that the rules take a row to be: one for the gates, two for an LSTM's state.
    If it is one tensor, `result` is contiguous.
    """

    def __init__(
        self, ops: Sequence[Op], raw: Tensor, widths: Sequence[int], sizes: list[int], keep_nonfinite: bool
    ) -> None:
        self.rules, self.sizes = [_rule_of(op, raw, widths) for op in ops], sizes
        # ClipNorm lets every NaN and inf through by itself.
        self.restores = keep_nonfinite and any(op.name != "clip_norm" for op in ops)
        self.copies = not ops and len(widths) == 1 and not raw.is_contiguous()
        stages = len(ops) + self.restores + self.copies
        self.values = [raw, *(raw.new_empty(raw.shape) for _ in range(stages))]
        self.by_step = list(zip(*(values.split(sizes) for values in self.values), strict=True))
        self.result = self.values[-1]

    def run(self, time: int) -> None:
        """Fills this step's rows of `result`."""
        values = self.by_step[time]
        for k, rule in enumerate(self.rules):
            rule(values[k], values[k + 1])
        if self.restores:
            torch.where(_is_finite(values[0]), values[-2], values[0], out=values[-1])
        elif self.copies:
            values[1].copy_(values[0])

    def acted(self) -> list[Tensor]:
        """In how many steps each operation changed something."""
        rows = (rule.changed_rows(*self.values[k : k + 2]) for k, rule in enumerate(self.rules))
        return [self._padded(changed).any(1).sum() for changed in rows]

    def compared(self, time: int) -> list[Tensor]:
        return [rule.compared(x) for rule, x in zip(self.rules, self.by_step[time], strict=False)]

    def trace(self) -> Tensor:
        """For each step, the norm before the operations and the share of elements that they changed."""
        raw = self.values[0]
        norms = _norms(raw, 2, _WITHIN_ROW).flatten()
        changed = differs(raw, self.values[len(self.rules)]).sum(_WITHIN_ROW)
        elements = self._padded(torch.full_like(changed, raw[0].numel())).sum(1).clamp(min=1)
        shares = self._padded(changed).sum(1).to(norms.dtype) / elements
        return torch.stack([norm(self._padded(norms), 2, (1,))[:, 0], shares], 1)

    def _padded(self, by_row: Tensor) -> Tensor:
        """`(steps, batch)`, with zeros for the sequences that have ended. An index would have to be uploaded."""
        batch = self.sizes[0]
        if self.sizes[-1] < batch:
            zeros = by_row.new_zeros(batch)
            by_row = torch.cat([x for rows in by_row.split(self.sizes) for x in (rows, zeros[len(rows) :])])
        return by_row.reshape(-1, batch)


def _rule_of(op: Any, like: Tensor, widths: Sequence[int]) -> _Rule:
    if op.name == "clip_norm":
        limit, order, per_sample, per_tensor = op.scalars
        return _ClipNorm(like, limit, order, per_sample, widths if per_tensor else [sum(widths)])
    return {"clamp": _Clamp, "nan_to_num": _NanToNum, "scale": _Scale}[op.name](like, *op.scalars)


def _settings(values: Sequence[Any], like: Tensor) -> list[Any]:
    """All as numbers or all as tensors, infinite where they lie beyond the range of the dtype."""
    values = [x if isinstance(x, Tensor) else in_range_of(like.dtype, x) for x in values]
    return [_as_tensor(x, like) for x in values] if any(isinstance(x, Tensor) for x in values) else values


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    return value.to(like.dtype) if isinstance(value, Tensor) else like.new_full((), value)


def _is_finite(x: Tensor) -> Tensor:
    """In half the operations of `isfinite`."""
    return x.abs() < math.inf


def _measure(x: Tensor, order: float, dims: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The largest magnitude, x divided by it, and the norm of that, which is NaN if x is zero or not finite."""
    peak = vector_norm(x, math.inf, dims, keepdim=True)
    return peak, (unit := x / peak), vector_norm(unit, order, dims, keepdim=True)


def _norms(x: Tensor, order: float, dims: tuple[int, ...]) -> Tensor:
    """In the device's widest dtype, with no copy of x in it."""
    peak, _, unit_norm = _measure(x, order, dims)
    return peak.to(widest_dtype(x.device)) * unit_norm.nan_to_num(1.0)
