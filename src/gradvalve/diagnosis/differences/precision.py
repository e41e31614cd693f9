"""Takes the gradient again in the widest dtype of the device, if the code allows that."""

import torch

from gradvalve.diagnosis.differences.calls import norm
from gradvalve.diagnosis.differences.objective import Gradient, Objective
from gradvalve.kernels.numerics import widest_dtype

_LARGEST_ROUNDING = 0.25  # The share of a gradient that its own precision may change.


def widest_gradient(objective: Objective, native: Gradient) -> Gradient | None:
    """The objective computes in that dtype from then on. None if it stays in the code's own precision."""
    real = min((widest_dtype(x.device) for x in objective.params), key=lambda dtype: dtype.itemsize)
    if native.dtype is real and all(x.dtype.to_real() is real for x in objective.params):
        return None
    objective.compute_in(real)
    try:
        wide = objective.gradient()
    except Exception:  # Some code, such as a compiled extension, takes only its own dtype.
        wide = None
    # A wider tensor gets other random numbers. Without those, another loss means that the code has misread one.
    limit = 100 * native.noise + 1e-3 * abs(native.loss)
    if wide is not None and wide.is_finite and (native.is_random or abs(wide.loss - native.loss) <= limit):
        return wide
    objective.compute_in(None)
    return None


def spoiled_by_rounding(objective: Objective, native: Gradient, wide: Gradient) -> list[int]:
    """The parameters whose two gradients are far apart, short of those that are zero but for rounding."""
    eps = torch.finfo(native.dtype).eps
    errors = {} if native.is_random else _distances(native, wide)
    sizes = {i: norm(x) for i, x in enumerate(wide.tensors) if x is not None}
    least = eps * max(sizes.values(), default=0.0)
    spoiled = [i for i, error in errors.items() if error > _LARGEST_ROUNDING * sizes[i] and sizes[i] > least]
    if not spoiled:
        return []
    # At a minimum the gradient is so small that the last few bits of the weights change it just as much.
    point, objective.point = objective.point, [x * (1 + 10 * eps) for x in objective.point]
    changes = _distances(objective.gradient(), wide)
    objective.point = point
    return [i for i in spoiled if errors[i] > changes.get(i, 0.0)]


def _distances(first: Gradient, second: Gradient) -> dict[int, float]:
    pairs = enumerate(zip(first.tensors, second.tensors, strict=True))
    return {i: norm(a - b) for i, (a, b) in pairs if a is not None and b is not None}
