"""Element-wise programs in plain PyTorch. The operations without buffers can be differentiated and traced."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch import tensors as _torch
from ..program import Op, Scalar, detached, differs, moved, working_dtype
from .norms import norm, stacked

Tensors = list[Tensor]


def run(program: list[Op]) -> Tensors:
    """The values after the last operation, in their working precision."""
    values: Tensors = []
    for op in program:
        values = _OPERATIONS[op.name](values, op)
    return values


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """A product with a float64 factor that may lie beyond the range of the tensor's own dtype."""
    factor = moved(factor, tensor.device)
    dtype = working_dtype(tensor.dtype.to_real())
    if factor.dtype == dtype:
        return tensor * factor
    first, second = _split(factor)
    return tensor * first * second


def _split(factor: Tensor) -> tuple[Tensor, Tensor]:
    first = detached(factor).abs().clamp(2.0**-100, 2.0**100)
    return first.float(), (factor / first).float()


def _widened(tensors: Tensors) -> Tensors:
    return [tensor.float() if tensor.itemsize < 4 else tensor for tensor in tensors]


def _each(scalar: Scalar, values: Tensors) -> list[Any]:
    if isinstance(scalar, list):
        return scalar
    return list(scalar.unbind()) if isinstance(scalar, Tensor) and scalar.ndim else [scalar] * len(values)


def _columns(op: Op, values: Tensors) -> list[list[Any]]:
    return [_each(scalar, values) for scalar in op.scalars]


def _fitted(scalar: float | Tensor, value: Tensor) -> Any:
    if isinstance(scalar, Tensor):
        return moved(scalar, value.device, value.dtype)
    return math.copysign(math.inf, scalar) if abs(scalar) > torch.finfo(value.dtype).max else scalar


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
    for value, low, high in zip(values, *_columns(op, values), strict=True):
        low, high = _fitted(low, value), _fitted(high, value)
        if isinstance(low, Tensor) != isinstance(high, Tensor):
            low, high = (x if isinstance(x, Tensor) else value.new_full((), x) for x in (low, high))
        changed.append((value < low) | (value > high))
        clamped = value.clamp(low, high)
        # The slope of torch.clamp on a bound depends on the version of PyTorch.
        results.append(torch.where(changed[-1], clamped, value) if torch.is_grad_enabled() else clamped)
    _report(op, values, changed)
    return results


def _nan_to_num(values: Tensors, op: Op) -> Tensors:
    results = []
    for value, *numbers in zip(values, *_columns(op, values), strict=True):
        nan, posinf, neginf = (_fitted(number, value) for number in numbers)
        result = torch.where(value == math.inf, posinf, torch.where(value == -math.inf, neginf, value))
        results.append(torch.where(value.isnan(), nan, result))
    _report(op, values, [~value.isfinite() for value in values])
    return results


def _scale(values: Tensors, op: Op) -> Tensors:
    (factor,) = op.scalars
    if not isinstance(factor, Tensor):
        return [value * number for value, number in zip(values, _each(factor, values), strict=True)]
    parts = zip(values, *(_each(part, values) for part in (factor, *_split(factor))), strict=True)
    return [
        value * moved(whole, value.device)
        if value.dtype == torch.float64
        else value * moved(first, value.device) * moved(second, value.device)
        for value, whole, first, second in parts
    ]


def _decay(values: Tensors, op: Op) -> Tensors:
    triples = zip(values, op.buffers[0], *_columns(op, values), strict=True)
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
    momentum, gain, nesterov = _columns(op, values)
    velocity = _widened(op.buffers[0])
    _torch.foreach_mul_(velocity, momentum)
    _torch.foreach_add_(velocity, _torch.foreach_mul(values, gain))
    _write_back(op.buffers[0], velocity)
    if nesterov[0]:
        return _torch.foreach_add(values, _torch.foreach_mul(velocity, momentum))
    return [tensor.clone() for tensor in velocity]


def _adam(values: Tensors, op: Op) -> Tensors:
    beta1, beta2, eps, mean_corrector, root_corrector = _columns(op, values)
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
    alpha, eps_inside, eps_outside = _columns(op, values)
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
    beta1, beta2 = _columns(op, values)
    blend = _torch.foreach_mul(_widened(op.buffers[0]), beta1)
    _torch.foreach_add_(blend, _torch.foreach_mul(values, [1 - beta for beta in beta1]))
    _average_(op.buffers[0], beta2, values)
    # torch.sign turns NaN into 0.
    return [torch.where(tensor.isnan(), tensor, tensor.sign()) for tensor in blend]


def _store(values: Tensors, op: Op) -> Tensors:
    _torch.foreach_copy_(op.buffers[0], values)
    return values


def _stepped_inward(old: Tensor, step: Tensor) -> Tensor:
    new = (old - step).to(old.dtype)
    if old.itemsize > 2:
        return new
    return torch.where((old.float() - new.float()).abs() > step.abs(), new.nextafter(old), new)


def _subtract(values: Tensors, op: Op) -> Tensors:
    _torch.foreach_sub_(op.buffers[0], values)
    return values


def _is_frozen(limited: Tensor, old: Tensor, new: Tensor, tolerance: float) -> Tensor:
    stuck = (limited & (new == old)).sum()
    return stuck > tolerance * (limited.sum() - stuck)


def _confine(values: Tensors, op: Op) -> Tensors:
    frozen = []
    for value, weight, tolerance, *limits in zip(values, op.buffers[0], *_columns(op, values), strict=True):
        low, high, rescaled = (_fitted(limit, value) for limit in limits)
        new = (weight - value).to(weight.dtype)
        if weight.itemsize == 2:
            step = weight.float() - new.float()
            new = torch.where((step < low) | (step > high), _stepped_inward(weight, value), new)
        limited = (value != 0) & ((value <= low) | (value >= high) | (rescaled != 0))
        frozen.append(_is_frozen(limited, weight, new, tolerance))
        weight.copy_(new)
    if op.report is not None:
        op.report(stacked(frozen).any(), None)
    return values


def _restore(values: Tensors, op: Op) -> Tensors:
    frozen = []
    for value, old, new, tolerance in zip(values, *op.buffers, *_columns(op, values), strict=True):
        (before,) = _difference([], Op("difference", ([old], [new])))
        changed = differs(before, value)
        new.copy_(torch.where(changed, _stepped_inward(old, value), new))
        frozen.append(_is_frozen(changed & (value != 0), old, new, tolerance))
    if op.report is not None:
        op.report(stacked(frozen).any(), None)
    return values


_OPERATIONS: dict[str, Callable[[Tensors, Op], Tensors]] = {
    "load": _load,
    "difference": _difference,
    "clamp": _clamp,
    "nan_to_num": _nan_to_num,
    "scale": _scale,
    "decay": _decay,
    "momentum": _momentum,
    "adam": _adam,
    "rmsprop": _rmsprop,
    "lion": _lion,
    "store": _store,
    "subtract": _subtract,
    "confine": _confine,
    "restore": _restore,
}
