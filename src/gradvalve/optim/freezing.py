"""Warns when a limit on the update is below a weight's floating-point spacing, so that the weight cannot move."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from gradvalve.checks import Number
from gradvalve.engine import shards
from gradvalve.engine.stats import Alarm
from gradvalve.rules import ClipNorm, ClipRMS, ClipValue, Record, Rule

_ADVICE = "Raise the limit, or keep the weights in a wider dtype and use autocast."


def warn_if_below_spacing(rules: Sequence[Rule], weights: list[Tensor]) -> None:
    """Warns ahead of time for 16-bit weights, whose update may round away before any rule sees it."""
    if not any(weight.itemsize == 2 for weight in weights):
        return
    bounds = [(rule.min, rule.max) for rule in rules if isinstance(rule, ClipValue)]
    limits = [abs(float(bound)) for pair in bounds for bound in pair if bound is not None and bound != 0]
    for weight in map(shards.local, weights if limits else ()):
        if weight.itemsize == 2 and weight.numel() and not weight.is_meta:
            peak = weight.detach().abs().max().cpu()
            spacing = (peak.nextafter(torch.full_like(peak, torch.inf)) - peak).item()
            if min(limits) < spacing:
                warnings.warn(
                    f"The update is limited to {min(limits):g}, but {weight.dtype} weights near {peak.item():g} are "
                    f"{spacing:g} apart, so the limit is too small for them to move: they would freeze. {_ADVICE}",
                    RuntimeWarning,
                    stacklevel=3,
                )
                return


def final_bounds(steps: Sequence[object]) -> tuple[Number, Number]:
    """The bounds of a chain's last `ClipValue`, if what follows it can only shrink the update. Otherwise ±inf."""
    last = next(step for step in reversed(steps) if type(step) not in (ClipNorm, ClipRMS, Record))
    low, high = (last.min, last.max) if type(last) is ClipValue else (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def tolerances(rules: Sequence[Rule], weights: list[Tensor]) -> list[float]:
    """For each weight, how many limited updates may round away for each that moves it, without a warning.

    After a rescaling by a norm a few tiny float32 updates always do, so there it warns only if most of them do.
    """
    by_value = all(isinstance(rule, (ClipValue, Record)) for rule in rules)
    return [0.0 if by_value or weight.itemsize == 2 else 1.0 for weight in weights]


class FreezeAlarm(Alarm):
    """Receives a kernel's report, at every step, of whether limited updates rounded away. It warns once."""

    def __call__(self, frozen: bool | Tensor, _: object) -> None:
        if self.goes_off(frozen):
            warnings.warn(
                "After the rule, some updates are too small for their weights to move by: they round away, and "
                f"those weights are frozen. {_ADVICE}",
                RuntimeWarning,
                stacklevel=2,
            )
