"""Element-wise programs in plain PyTorch. The operation "clamp" of table.py is the function `_clamp`, and so on.

The operations without buffers can be differentiated and traced.
"""

import math
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import tensors as _torch
from gradvalve.kernels.numerics import (
    along_first_dim,
    detached,
    differs,
    in_range_of,
    moved,
    next_toward,
    norm,
    split_factor,
    stacked,
    times,
)
from gradvalve.kernels.program import Op, Scalar

Tensors = list[Tensor]


def run(program: list[Op]) -> Tensors:
    """The values after the last operation, in their working precision."""
    values: Tensors = []
    for op in program:
        values = globals()[f"_{op.name}"](values, op)
    return values


def _widened(tensors: Tensors) -> Tensors:
    return [tensor.float() if tensor.itemsize < 4 else tensor for tensor in tensors]


def _each(scalar: Scalar, values: Tensors) -> list[Any]:
    if isinstance(scalar, list):
        return scalar
    return list(scalar.unbind()) if isinstance(scalar, Tensor) and scalar.ndim else [scalar] * len(values)


def _scalars(op: Op, values: Tensors) -> list[list[Any]]:
    """Each of the operation's scalars, as a list with one for each tensor."""
    return [_each(scalar, values) for scalar in op.scalars]


def _like(scalar: float | Tensor, value: Tensor) -> Any:
    """A scalar that `value` can be combined with: on its device, and infinite if beyond its range."""
    if isinstance(scalar, Tensor):
        return moved(scalar, value.device, value.dtype)
    return in_range_of(value.dtype, scalar)


def _report(op: Op, values: Tensors, changed: Tensors) -> None:
    if op.report is not None:
        peaks = [norm(detached(value), math.inf) for value in values]
        op.report(stacked([mask.any() for mask in changed]).any(), stacked(peaks).amax())


def _load(_: Tensors, op: Op) -> Tensors:
    return _widened(op.buffers[0])


def _difference(_: Tensors, op: Op) -> Tensors:
    pairs = zip(_widened(op.buffers[0]), _widened(op.buffers[1]), strict=True)
    return [torch.where(old == new, 0.0, old - new) for old, new in pairs]


def _clamp(values: Tensors, op: Op) -> Tensors:
    results, changed = [], []
    for value, low, high in zip(values, *_scalars(op, values), strict=True):
        low, high = _like(low, value), _like(high, value)
        if isinstance(low, Tensor) != isinstance(high, Tensor):
            low, high = (x if isinstance(x, Tensor) else value.new_full((), x) for x in (low, high))
        changed.append((value < low) | (value > high))
        clamped = value.clamp(low, high)
        # The slope of torch.clamp on a bound depends on the version of PyTorch.
        results.append(torch.where(changed[-1], clamped, value) if torch.is_grad_enabled() else clamped)
    _report(op, values, changed)
    return results


def _nan_to_num(values: Tensors, op: Op) -> Tensors:
    results, is_transformed = [], _torch.derivatives_are_transformed()
    for value, *numbers in zip(values, *_scalars(op, values), strict=True):
        nan, posinf, neginf = (_like(number, value) for number in numbers)
        # Masks stay through `torch.nan_to_num`, unlike through `where`. But it takes no tensors, and lets a NaN
        # tangent through.
        if is_transformed or any(isinstance(number, Tensor) for number in numbers):
            infinities = torch.where(value > 0, posinf, torch.where(value < 0, neginf, value))
            masked_one = 1 if is_transformed else detached(value).nan_to_num(1, 1, 1)
            replacements = torch.where(value.isnan(), nan, infinities) * masked_one
        else:
            replacements = detached(value).nan_to_num(nan, posinf, neginf)
        results.append(torch.where(value.isfinite(), value, replacements))
    _report(op, values, [~value.isfinite() for value in values])
    return results


def _scale(values: Tensors, op: Op) -> Tensors:
    (factor,) = op.scalars
    if not isinstance(factor, Tensor):
        return [value * number for value, number in zip(values, _each(factor, values), strict=True)]
    parts = zip(values, *(_each(part, values) for part in (factor, *split_factor(factor))), strict=True)
    return [
        value * moved(whole, value.device)
        if value.dtype == torch.float64
        else value * moved(first, value.device) * moved(second, value.device)
        for value, whole, first, second in parts
    ]


def _scale_units(values: Tensors, op: Op) -> Tensors:
    pairs = zip(values, op.buffers[0], strict=True)
    return [times(value, along_first_dim(factors, value)) for value, factors in pairs]


def _decay(values: Tensors, op: Op) -> Tensors:
    triples = zip(values, op.buffers[0], *_scalars(op, values), strict=True)
    return [value.add(weight, alpha=rate) if rate else value for value, weight, rate in triples]


def _average_(state: Tensors, keep: list[float], values: Tensors, *, square: bool = False) -> Tensors:
    """Advances a moving average, and returns it as it was before rounding to the state's dtype."""
    wide, gain = _widened(state), [1 - k for k in keep]
    _torch.foreach_mul_(wide, keep)
    if square:
        _torch.foreach_addcmul_(wide, values, values, gain)
    else:
        _torch.foreach_add_(wide, _torch.foreach_mul(values, gain))
    _write_back(state, wide)
    return wide


def _write_back(state: Tensors, wide: Tensors) -> None:
    for narrow, tensor in zip(state, wide, strict=True):
        if narrow is not tensor:
            narrow.copy_(tensor)


def _momentum(values: Tensors, op: Op) -> Tensors:
    momentum, gain, nesterov = _scalars(op, values)
    velocity = _widened(op.buffers[0])
    _torch.foreach_mul_(velocity, momentum)
    _torch.foreach_add_(velocity, _torch.foreach_mul(values, gain))
    _write_back(op.buffers[0], velocity)
    if nesterov[0]:
        return _torch.foreach_add(values, _torch.foreach_mul(velocity, momentum))
    return [tensor.clone() for tensor in velocity]


def _adam(values: Tensors, op: Op) -> Tensors:
    beta1, beta2, eps, mean_corrector, root_corrector = _scalars(op, values)
    mean = _average_(op.buffers[0], beta1, values)
    square = _average_(op.buffers[1], beta2, values, square=True)
    if len(op.buffers) == 3:
        peak = _widened(op.buffers[2])
        _torch.foreach_maximum_(peak, square)
        _write_back(op.buffers[2], peak)
        square = peak
    root = [tensor.sqrt() for tensor in square]
    _torch.foreach_mul_(root, root_corrector)
    _torch.foreach_add_(root, eps)
    return _torch.foreach_div(_torch.foreach_mul(mean, mean_corrector), root)


def _rmsprop(values: Tensors, op: Op) -> Tensors:
    alpha, eps_inside, eps_outside = _scalars(op, values)
    variance = _average_(op.buffers[0], alpha, values, square=True)
    if len(op.buffers) == 2:
        means = _average_(op.buffers[1], alpha, values)
        # Rounding can leave the difference a little below zero.
        variance = [v.addcmul(m, m, value=-1).clamp_(min=0) for v, m in zip(variance, means, strict=True)]
    root = _torch.foreach_add(variance, eps_inside)
    _torch.foreach_sqrt_(root)
    _torch.foreach_add_(root, eps_outside)
    return _torch.foreach_div(values, root)


def _lion(values: Tensors, op: Op) -> Tensors:
    beta1, beta2 = _scalars(op, values)
    blend = _torch.foreach_mul(_widened(op.buffers[0]), beta1)
    _torch.foreach_add_(blend, _torch.foreach_mul(values, [1 - beta for beta in beta1]))
    _average_(op.buffers[0], beta2, values)
    # torch.sign turns NaN into 0.
    return [torch.where(tensor.isnan(), tensor, tensor.sign()) for tensor in blend]


def _store(values: Tensors, op: Op) -> Tensors:
    # Not a foreach copy: on CUDA, older versions of it take every target to have the first one's dtype.
    for target, value in zip(op.buffers[0], values, strict=True):
        target.copy_(value)
    return values


def _subtract_inward(old: Tensor, step: Tensor) -> Tensor:
    """old − step. A 16-bit result is rounded toward `old` where the nearest one would be further than `step`."""
    new = (old - step).to(old.dtype)
    if old.itemsize > 2:
        return new
    return torch.where((old.float() - new.float()).abs() > step.abs(), next_toward(new, old), new)


def _subtract(values: Tensors, op: Op) -> Tensors:
    _torch.foreach_sub_(op.buffers[0], values)
    return values


def _is_frozen(limited: Tensor, old: Tensor, new: Tensor, tolerance: float) -> Tensor:
    stuck = (limited & (new == old)).sum()
    return stuck > tolerance * (limited.sum() - stuck)


def _subtract_limited(values: Tensors, op: Op) -> Tensors:
    frozen = []
    for value, weight, tolerance, *limits in zip(values, op.buffers[0], *_scalars(op, values), strict=True):
        low, high, rescaled = (_like(limit, value) for limit in limits)
        new = (weight - value).to(weight.dtype)
        if weight.itemsize == 2:
            step = weight.float() - new.float()
            new = torch.where((step < low) | (step > high), _subtract_inward(weight, value), new)
        limited = (value != 0) & ((value <= low) | (value >= high) | (rescaled != 0))
        frozen.append(_is_frozen(limited, weight, new, tolerance))
        weight.copy_(new)
    if op.report is not None:
        op.report(stacked(frozen).any(), None)
    return values


def _replace_update(values: Tensors, op: Op) -> Tensors:
    frozen = []
    for value, old, new, tolerance in zip(values, *op.buffers, *_scalars(op, values), strict=True):
        (before,) = _difference([], Op("difference", ([old], [new])))
        changed = differs(before, value)
        new.copy_(torch.where(changed, _subtract_inward(old, value), new))
        frozen.append(_is_frozen(changed & (value != 0), old, new, tolerance))
    if op.report is not None:
        op.report(stacked(frozen).any(), None)
    return values
