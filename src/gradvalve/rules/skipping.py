"""The rules that skip a step."""

import math
import warnings
from typing import Any

from gradvalve import checks
from gradvalve.engine import ops
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Context, site_of
from gradvalve.engine.ops import Tensors

_NAMES_SHOWN = 5
_WINDOW, _TOO_MANY = 100, 25
_ADVICE = (
    "To find the cause, make the batch replayable with gv.monitor, or run `gradvalve doctor --from-step N`."
)
_LEAST_DEVIATION = 0.05  # As a share of the mean, so that a quiet run does not skip on noise.


class SkipNonFinite(BuiltIn):
    """Skips the whole step when a gradient holds NaN or inf. It comes first among the gradient rules.

    The `patience`-th such step in a row raises `RuntimeError` and names the parameters. It warns once if 25 of
    the last 100 steps were skipped. Steps that a `GradScaler` skips count toward nothing.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([weight], lr=0.1)
    >>> handle = gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.ClipNorm(1)])
    >>> weight.grad = torch.tensor([float("nan")])
    >>> optimizer.step()
    >>> weight.item()
    1.0
    """

    keeps_history = True

    def __init__(self, patience: int = 10) -> None:
        self.patience = patience
        super().__init__()

    def _validate(self) -> None:
        self.patience = checks.count("SkipNonFinite's patience", self.patience, 1, "patience=10")

    def _check_history(self, history: dict[str, Any], parameter_count: int) -> str | None:
        count = history.get("in_a_row")
        return None if type(count) is int and count >= 0 else "it holds no count of skipped steps"

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        peaks = context.norm(tensors, math.inf, per_tensor=True)
        bad = [i for i, peak in zip(context.indices, peaks.tolist(), strict=True) if not math.isfinite(peak)]
        ops.report(context, bool(bad))
        in_a_row = context.history["in_a_row"] = context.history.get("in_a_row", 0) + 1 if bad else 0
        if in_a_row >= self.patience:
            raise RuntimeError(
                f"{in_a_row} steps in a row had non-finite gradients, this one in {_names(bad, context)}. None of "
                f"them changed the weights. {_ADVICE}"
            )
        scratch = site_of(context).scratch()
        # A bit for each of the last steps.
        recent = scratch["recent"] = (2 * scratch.get("recent", 0) + bool(bad)) % 2**_WINDOW
        if recent.bit_count() >= _TOO_MANY and not scratch.get("warned"):
            scratch["warned"] = True
            warnings.warn(
                f"SkipNonFinite has skipped {_TOO_MANY} steps within the last {_WINDOW}, this one for the gradients "
                f"of {_names(bad, context)}. The model does not learn from those batches. {_ADVICE}",
                RuntimeWarning,
                stacklevel=2,
            )
        if bad:
            context.skip()
        return tensors


class SkipSpike(BuiltIn):
    """Skips the whole step when the global norm is above μ + z · max(σ, 0.05 μ). It comes before any clip.

    μ and σ are the mean and the population deviation of the last `window` norms that were not skipped, and it
    skips nothing until it has `warmup` of them. After `patience` skips in a row it takes the rise to be lasting: it
    warns, and its history starts anew from those norms. A norm that is not finite passes, for `SkipNonFinite`.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([weight], lr=1.0)
    >>> handle = gv.attach(optimizer, grads=gv.SkipSpike(warmup=3))
    >>> for gradient in (1.0, 1.0, 1.0, 50.0):
    ...     weight.grad = torch.tensor([gradient])
    ...     optimizer.step()
    >>> weight.item()
    -3.0
    """

    keeps_history = True

    def __init__(self, z: float = 6.0, window: int = 128, warmup: int = 20, patience: int = 10) -> None:
        self.z, self.window, self.warmup, self.patience = z, window, warmup, patience
        super().__init__()

    def _validate(self) -> None:
        self.z = checks.real("SkipSpike's z", self.z, "positive", "z=6.0")
        self.window = checks.count("SkipSpike's window", self.window, 1, "window=128", most=100_000)
        self.warmup = checks.count("SkipSpike's warmup", self.warmup, 1, "warmup=20")
        self.patience = checks.count("SkipSpike's patience", self.patience, 1, "patience=10")
        if self.warmup > self.window:
            raise ValueError(
                f"SkipSpike keeps {self.window} norms and waits for {self.warmup}, so it would never skip. "
                f"Write warmup={self.window} or less."
            )

    def _check_history(self, history: dict[str, Any], parameter_count: int) -> str | None:
        for key in ("norms", "skipped"):
            if not isinstance(norms := history.get(key), (tuple, list)):
                return f"it has no {key!r}"
            if not all(isinstance(norm, float) and 0 < norm < math.inf for norm in norms):
                return f"its {key!r} holds something other than norms"
        return None

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        step = context.step
        history: dict[str, Any] = context.history
        norm = context.norm(tensors).item()
        if not 0 < norm < math.inf:
            ops.report(context, False)
            return tensors
        norms: tuple[float, ...] = tuple(history.get("norms", ()))[-self.window :]
        is_spike = len(norms) >= self.warmup and self._is_outlier(norm, norms)
        ops.report(context, is_spike)
        if not is_spike:
            history.update(norms=(*norms, norm)[-self.window :], skipped=())
            return tensors
        skipped = (*history.get("skipped", ()), norm)
        if len(skipped) < self.patience:
            history.update(skipped=skipped)
        else:
            history.update(norms=skipped[-self.window :], skipped=())
            warnings.warn(
                f"SkipSpike has skipped {len(skipped)} steps in a row, up to step {step}: the norm has risen "
                f"from about {norms[-1]:.3g} to {norm:.3g}. It now takes that as normal. If the data has not changed, "
                "the run may be diverging: lower the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        context.skip()

    def _is_outlier(self, norm: float, norms: tuple[float, ...]) -> bool:
        mean = math.fsum(one / len(norms) for one in norms)
        deviation = math.dist(norms, [mean] * len(norms)) / math.sqrt(len(norms))
        return norm > mean + self.z * max(deviation, _LEAST_DEVIATION * mean)


def only_looks(rule: object) -> bool:
    """Whether it changes no gradient, so that it may come before `SkipNonFinite`."""
    return type(rule) is SkipSpike or getattr(rule, "reads_only", False)


def _names(numbers: list[int], context: Context) -> str:
    more = f" and {len(numbers) - _NAMES_SHOWN} more" if len(numbers) > _NAMES_SHOWN else ""
    return ", ".join(site_of(context).describe(number) for number in numbers[:_NAMES_SHOWN]) + more
