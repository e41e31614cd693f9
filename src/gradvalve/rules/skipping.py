"""The rule that calls a step off."""

import math
from typing import Any

from gradvalve import checks
from gradvalve.kernels.program import Report
from gradvalve.rules.base import BuiltIn
from gradvalve.rules.context import Context
from gradvalve.rules.encoding import built_in
from gradvalve.rules.flow import Flow

_NAMES_SHOWN = 5


class SkipStep(Exception):
    """Tells the optimizer to leave weights and state as they are."""


@built_in
class SkipNonFinite(BuiltIn):
    """Skips the whole step when a gradient holds NaN or inf. It comes first among the gradient rules.

    The `patience`-th such step in a row raises `RuntimeError` and names the parameters. Steps that a
    `GradScaler` skips count toward nothing.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = torch.optim.SGD([weight], lr=0.1)
    >>> handle = gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.ClipNorm(1)])
    >>> weight.grad = torch.tensor([float("nan")])
    >>> optimizer.step()
    >>> weight.item()
    1.0
    """

    keeps_history = True
    _arguments = ("patience",)

    def __init__(self, patience: int = 10) -> None:
        self.patience = patience
        super().__init__()

    def _validate(self) -> None:
        self.patience = checks.count("SkipNonFinite's patience", self.patience, 1, "patience=10")

    def _check_history(self, history: dict[str, Any], parameter_count: int) -> str | None:
        return None if isinstance(history.get("in_a_row"), int) else "it holds no count of skipped steps"

    def _lower(self, flow: Flow, context: Context, report: Report) -> None:
        peaks = flow.norms(math.inf)
        bad = [i for i, peak in zip(context.indices, peaks.tolist(), strict=True) if not math.isfinite(peak)]
        report(bool(bad), peaks.amax())
        in_a_row = context.history["in_a_row"] = context.history.get("in_a_row", 0) + 1 if bad else 0
        if in_a_row >= self.patience:
            names = ", ".join(context._name_of(i) for i in bad[:_NAMES_SHOWN])
            more = f" and {len(bad) - _NAMES_SHOWN} more" if len(bad) > _NAMES_SHOWN else ""
            raise RuntimeError(
                f"{in_a_row} steps in a row had non-finite gradients, this one in {names}{more}. None of them "
                "changed the weights. To find the cause, run the script with `gradvalve doctor`."
            )
        if bad:
            raise SkipStep
