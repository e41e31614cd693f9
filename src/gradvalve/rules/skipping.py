"""The rule that skips a step."""

import math
import warnings
from typing import Any

from gradvalve import checks
from gradvalve.engine import ops
from gradvalve.engine.ops import Context, Tensors
from gradvalve.engine.rule import BuiltIn
from gradvalve.kernels import capture

_NAMES_SHOWN = 5
_WINDOW, _TOO_MANY = 100, 25
_ADVICE = "To find the cause, run the script with `gradvalve doctor`."


class SkipStep(Exception):
    """Tells the optimizer to leave weights and state as they are."""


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
        capture.refuse_host_reads(peaks.device, self)
        bad = [i for i, peak in zip(context.indices, peaks.tolist(), strict=True) if not math.isfinite(peak)]
        ops.report(context, bool(bad))
        in_a_row = context.history["in_a_row"] = context.history.get("in_a_row", 0) + 1 if bad else 0
        if in_a_row >= self.patience:
            raise RuntimeError(
                f"{in_a_row} steps in a row had non-finite gradients, this one in {_names(bad, context)}. None of "
                f"them changed the weights. {_ADVICE}"
            )
        scratch = ops.scratch(context)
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
            raise SkipStep
        return tensors


def _names(numbers: list[int], context: Context) -> str:
    more = f" and {len(numbers) - _NAMES_SHOWN} more" if len(numbers) > _NAMES_SHOWN else ""
    return ", ".join(ops.parameter_name(context, number) for number in numbers[:_NAMES_SHOWN]) + more
