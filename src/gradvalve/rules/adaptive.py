"""Rules that find their limit from the weights or from earlier steps.

A norm that is zero or not finite never enters a history: distributed checkpointing runs a step of zeros,
and one zero gradient must not set a limit of zero.
"""

import heapq
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch.tensors import foreach_copy_
from gradvalve.checks import Limit, Number
from gradvalve.engine import ops
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Context, site_of
from gradvalve.engine.ops import Tensors
from gradvalve.engine.stats import Alarm
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import constants, joint_norm, moved
from gradvalve.rules.by_norm import UNLIMITED, clip_factors, to_like

History = dict[str, Any]
_NON_NEGATIVE = "finite and zero or more"
_OUTLIERS_IN_A_ROW = 50


class AGC(BuiltIn):
    """Adaptive gradient clipping (Brock et al., 2021): each unit's norm is at most limit · max(‖w‖, eps).

    A unit is a slice along dimension 0, or a whole tensor of rank 0 or 1.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), lr=0.1)
    >>> handle = gv.attach(optimizer, grads=gv.AGC(0.01))
    """

    needs_weights, _schedulable = True, UNLIMITED
    limit: Any

    def __init__(self, limit: Limit = 0.01, eps: float = 1e-3) -> None:
        self.limit, self.eps = limit, eps
        super().__init__()

    def _validate(self) -> None:
        self.limit = checks.limit("AGC's limit", self.limit, "zero or more", "AGC(0.01)")
        self.eps = checks.real("AGC's eps", self.eps, _NON_NEGATIVE, "eps=1e-3")

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        weights = [weight.detach() for weight in context.weights]
        return ops.rescale_units(tensors, weights, self._factors, context)

    def _factors(self, norms: Tensor, weight_norms: Tensor) -> Tensor:
        return clip_factors(norms, to_like(self.limit, weight_norms) * weight_norms.clamp(min=self.eps))


class AutoClip(BuiltIn):
    """Clips the global norm to a percentile of the norms seen so far (Seetharaman et al., 2020).

    Args:
        percentile: From 0 to 100, interpolated linearly. The present step's norm is included.
        history: How many steps to remember, up to ten million. With `None` it is all of them, which takes one host
            synchronisation a step on a GPU; a window stays on the device.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), lr=0.1)
    >>> handle = gv.attach(optimizer, grads=gv.AutoClip(10, history=1000))
    """

    keeps_history = True

    def __init__(self, percentile: float = 10, history: int | None = None) -> None:
        self.percentile, self.history = percentile, history
        super().__init__()

    def _validate(self) -> None:
        self.percentile = checks.real(
            "AutoClip's percentile", self.percentile, "between 0 and 100", "AutoClip(10)"
        )
        if self.history is not None:
            self.history = checks.count("AutoClip's history", self.history, 1, "history=1000", most=10**7)

    def _check(self, tensors: list[Tensor]) -> None:
        super()._check(tensors)
        if self.history is None and tensors:
            capture.refuse_host_reads(tensors[0].device, self, "Give it a window, as in history=1000.")

    def _check_history(self, history: History, parameter_count: int) -> str | None:
        if self.history is not None:
            return _fault_in(history, {"window": (self.history,)}, may_be_nan=True)
        if set(history) != {"lower", "upper"} or not all(isinstance(heap, list) for heap in history.values()):
            return "it was not saved with history=None"
        for name, sign in (("lower", -1), ("upper", 1)):
            heap = history[name]
            if not all(isinstance(value, float) and 0 < sign * value < math.inf for value in heap):
                return f"its {name!r} holds something other than norms"
            if any(heap[i] < heap[(i - 1) // 2] for i in range(1, len(heap))):
                return f"its {name!r} is out of order"
        return None

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        total = context.norm(tensors)
        percentile = self._running_percentile if self.history is None else self._window_percentile
        limit = percentile(context.history, total.detach())
        return ops.rescale(tensors, clip_factors(total, limit), context)

    def _window_percentile(self, history: History, total: Tensor) -> Tensor:
        assert self.history is not None
        window = _stored(history, "window", total, math.nan, (self.history,))
        _store(
            history, window=torch.where(_enters_history(total), torch.cat([window[1:], total[None]]), window)
        )
        ordered = history["window"].nan_to_num(math.inf).sort().values
        last = ((ordered < math.inf).sum() - 1).clamp(min=0)
        rank = last.to(total.dtype) * self.percentile / 100
        below, above = ordered[torch.stack([rank.floor(), rank.ceil()]).long()]
        return below + (above - below) * rank.frac()

    def _running_percentile(self, history: History, total: Tensor) -> float:
        """The norms below and above the percentile are in two heaps, of which the lower holds them negated."""
        lower, upper = history.setdefault("lower", []), history.setdefault("upper", [])
        value = total.item()
        if not 0 < value < math.inf:
            return math.inf
        heapq.heappush(upper, -heapq.heappushpop(lower, -value))
        rank = (len(lower) + len(upper) - 1) * self.percentile / 100
        while len(lower) != int(rank) + 1:
            source, target = (upper, lower) if len(lower) <= rank else (lower, upper)
            heapq.heappush(target, -heapq.heappop(source))
        return -lower[0] + (upper[0] + lower[0]) * (rank % 1) if upper else -lower[0]


class ZClip(BuiltIn):
    """Clips a global norm that is an outlier among recent ones (Kumar et al., 2025).

    With s the norm's z-score against a moving mean μ and variance v, a norm with s > z is brought to
    μ + z²·√v / s. During the first `warmup` steps only `max_norm` applies; `None` lifts that cap.

    Only clipped norms enter μ and v, so after a lasting rise v collapses and every step is clipped; it warns once
    when that happens. With `min_relative_std`, say 0.05, √v counts as at least that share of μ, and μ catches up.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), lr=0.1)
    >>> handle = gv.attach(optimizer, grads=gv.ZClip(max_norm=None))
    """

    keeps_history, _schedulable = True, (("max_norm", math.inf),)
    max_norm: Any

    def __init__(
        self,
        alpha: float = 0.97,
        z: float = 2.5,
        warmup: int = 25,
        max_norm: Limit | None = 1.0,
        eps: float = 1e-6,
        *,
        min_relative_std: float = 0.0,
    ) -> None:
        self.alpha, self.z, self.warmup, self.max_norm, self.eps = alpha, z, warmup, max_norm, eps
        self.min_relative_std = min_relative_std
        super().__init__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"min_relative_std": 0.0, **state})  # 0.1.0 had no such option.

    def _validate(self) -> None:
        self.alpha = checks.real("ZClip's alpha", self.alpha, "at least 0 and below 1", "alpha=0.97")
        self.z = checks.real("ZClip's z", self.z, "finite and positive", "z=2.5")
        self.warmup = checks.count("ZClip's warmup", self.warmup, 1, "warmup=25")
        self.max_norm = _checked_max_norm("ZClip", self.max_norm)
        self.eps = checks.real("ZClip's eps", self.eps, _NON_NEGATIVE, "eps=1e-6")
        self.min_relative_std = checks.real(
            "ZClip's min_relative_std", self.min_relative_std, _NON_NEGATIVE, "min_relative_std=0.05"
        )

    def _check_history(self, history: History, parameter_count: int) -> str | None:
        return _fault_in(history, {"steps": (), "mean": (), "variance": ()})

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        measured, history = context.norm(tensors), context.history
        total = measured.detach()
        steps, mean, variance = (_stored(history, key, total, 0) for key in ("steps", "mean", "variance"))
        warming = steps < self.warmup
        deviation = variance.sqrt()
        if self.min_relative_std:
            deviation = deviation.maximum(self.min_relative_std * mean)
        score = (total - mean) / (deviation + self.eps)
        is_outlier = ~warming & (score > self.z)
        target = torch.where(is_outlier, mean + self.z**2 * deviation / score, total)

        # During the warm-up this is Welford's exact mean and variance; after it, their moving averages.
        gain = torch.where(warming, 1 / (steps + 1), 1 - self.alpha)
        new_mean = mean + gain * (target - mean)
        square = (target - new_mean) * (target - torch.where(warming, mean, new_mean))
        square = square.clamp(max=torch.finfo(square.dtype).max)  # In float32 it can overflow.
        enters = _enters_history(total)
        _store(
            history,
            steps=steps + enters,
            mean=torch.where(enters, new_mean, mean),
            variance=torch.where(enters, variance + gain * (square - variance), variance),
        )

        limit = target if self.max_norm is None else target.clamp(max=to_like(self.max_norm, total))
        if not (self.min_relative_std or capture.is_capturing(total.device)):
            self._warn_if_stuck(site_of(context).scratch(), is_outlier & (limit == target))
        return ops.rescale(tensors, clip_factors(measured, limit), context)

    def _warn_if_stuck(self, scratch: dict[str, Any], is_clipped: Tensor) -> None:
        in_a_row = scratch["in_a_row"] = (_stored(scratch, "in_a_row", is_clipped.long(), 0) + 1) * is_clipped
        if scratch.setdefault("alarm", Alarm()).goes_off(in_a_row >= _OUTLIERS_IN_A_ROW):
            warnings.warn(
                f"ZClip has taken {_OUTLIERS_IN_A_ROW} steps in a row for outliers. The norm has risen for good, and "
                "its variance shrinks with each clipped step, so it will go on clipping them all. To let it catch "
                "up, write ZClip(min_relative_std=0.05).",
                RuntimeWarning,
                stacklevel=2,
            )


class AdaGC(BuiltIn):
    """Clips each tensor to `relative` times a moving average γ of its own clipped norm (Wang et al., 2025).

    During the first `warmup` steps it clips the global norm to `max_norm`, and γ is the running minimum.
    A tensor whose first gradient comes later is treated so for that one step.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(3, 2).parameters(), lr=0.1)
    >>> handle = gv.attach(optimizer, grads=gv.AdaGC())
    """

    keeps_history, _schedulable = True, (("max_norm", math.inf),)
    max_norm: Any

    def __init__(
        self, relative: float = 1.05, beta: float = 0.98, warmup: int = 100, max_norm: Limit | None = 1.0
    ) -> None:
        self.relative, self.beta, self.warmup, self.max_norm = relative, beta, warmup, max_norm
        super().__init__()

    def _validate(self) -> None:
        self.relative = checks.real("AdaGC's relative", self.relative, "finite and positive", "relative=1.05")
        self.beta = checks.real("AdaGC's beta", self.beta, "at least 0 and below 1", "beta=0.98")
        self.warmup = checks.count("AdaGC's warmup", self.warmup, 0, "warmup=100")
        self.max_norm = _checked_max_norm("AdaGC", self.max_norm)

    def _check_history(self, history: History, parameter_count: int) -> str | None:
        gamma = history.get("gamma")
        known = min(gamma.numel(), parameter_count) if isinstance(gamma, Tensor) else parameter_count
        return _fault_in(history, {"steps": (), "gamma": (known,)})

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        norms, history = context.norm(tensors, per_tensor=True), context.history
        total = joint_norm(norms, 2)
        steps, gammas = _stored(history, "steps", total, 0), _stored(history, "gamma", total, math.inf, (0,))
        if (missing := max(context.indices) + 1 - len(gammas)) > 0:
            gammas = torch.cat([gammas, gammas.new_full((missing,), math.inf)])
        indices = constants(context.indices, norms.device, norms.dtype).long()
        gamma = gammas[indices]

        warming = (steps < self.warmup) | gamma.isinf()
        globally = clip_factors(total, math.inf if self.max_norm is None else self.max_norm)
        factors = torch.where(warming, globally, clip_factors(norms, self.relative * gamma))
        clipped = (norms * factors).detach()
        average = self.beta * gamma + (1 - self.beta) * clipped
        new_gamma = torch.where(warming, gamma.minimum(clipped), average)
        enters = _enters_history(clipped) & (~warming | _enters_history(total))
        gammas = gammas.index_copy(0, indices, torch.where(enters, new_gamma, gamma))
        _store(history, gamma=gammas, steps=steps + _enters_history(total))
        return ops.rescale(tensors, factors, context)


def _enters_history(norms: Tensor) -> Tensor:
    return (norms > 0) & (norms < math.inf)


def _checked_max_norm(rule: str, max_norm: Number | None) -> Number | None:
    if max_norm is None:
        return None
    return checks.limit(f"{rule}'s max_norm", max_norm, "positive", "max_norm=1.0")


def _stored(history: History, key: str, like: Tensor, start: float, shape: tuple[int, ...] = ()) -> Tensor:
    """The history's tensor on the device of `like`, or a new one that is filled with `start`."""
    return moved(history[key], like.device, like.dtype) if key in history else like.new_full(shape, start)


def _store(history: History, **values: Tensor) -> None:
    """On a device, it writes into the tensors that are there, which the replay of a CUDA graph would read."""
    old = [history.get(key) for key in values]
    if all(map(_can_take, old, values.values())):
        foreach_copy_(old, list(values.values()))
    else:
        history.update(values)


def _can_take(old: Tensor | None, new: Tensor) -> bool:
    if old is None or new.is_cpu or old.is_inference():
        return False
    return (old.device, old.dtype, old.shape) == (new.device, new.dtype, new.shape)


def _fault_in(history: History, shapes: dict[str, Any], *, may_be_nan: bool = False) -> str | None:
    """Why a loaded history is not non-negative float tensors of these shapes, if it is not."""
    found = {key: tuple(value.shape) if isinstance(value, Tensor) else None for key, value in history.items()}
    if found != shapes:
        return f"it holds the shapes {found}, where this rule keeps {shapes}"
    for key, value in history.items():
        if not value.is_floating_point():
            return f"its {key!r} is of {value.dtype}"
        if not value.is_meta and ((value < 0).any() or (not may_be_nan and value.isnan().any())):
            return f"its {key!r} is negative or NaN"
    return None
