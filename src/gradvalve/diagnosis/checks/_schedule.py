"""The learning rates of one optimizer, and the rate to advise in their place."""

import dataclasses
import math

from gradvalve.diagnosis.capture.events import Stepped
from gradvalve.diagnosis.findings import Line


@dataclasses.dataclass
class Schedule:
    line: Line  # Of its `step()`.
    momentum: float
    first_rate: float = 0.0  # The first that is not zero.
    rate: float = 0.0
    ratio: float = 1.0  # Of the last two rates.
    growth: float = 1.0  # Over the steps for which that ratio has held.
    longest_growth: float = 1.0

    def note(self, rate: float) -> None:
        ratio = rate / self.rate if self.rate else 1.0
        is_steady = abs(ratio - self.ratio) < 1e-3
        self.growth = ratio * (self.growth if is_steady else 1.0)
        if is_steady and ratio > 1.001:
            self.longest_growth = max(self.longest_growth, self.growth)
        self.first_rate, self.rate, self.ratio = self.first_rate or rate, rate, ratio


def lower_rate(schedule: Schedule | None, most: float, factor: float) -> str:
    """The fix: at most `most` times the rate that did the harm, and `factor` times the first. None is a hand's."""
    if schedule is None:
        return f"Divide the learning rate by {_round_down(3 / min(most, factor)):,.0f}."
    if schedule.momentum >= 1:
        return f"Lower the momentum from {schedule.momentum:g} to 0.9: from 1 up, the updates never die down."
    advised = _round_down(min(most * schedule.rate, factor * schedule.first_rate * (1 - schedule.momentum)))
    if schedule.rate > 2 * schedule.first_rate:
        return (
            f"Keep the learning rate at or below lr={advised:g}: it has risen from {schedule.first_rate:.3g}."
        )
    return f"Lower the learning rate to lr={advised:g}."


def momentum_of(event: Stepped) -> float:
    """SGD's, by which later updates outgrow the first."""
    momentum = event.optimizer.param_groups[0].get("momentum")
    return float(momentum) if isinstance(momentum, (int, float)) else 0.0


def _round_down(value: float) -> float:
    """To a power of ten, or three times one."""
    power = 10.0 ** math.floor(math.log10(max(value, 1e-30)) + 1e-6)
    return 3 * power if 3 * power <= 1.000001 * value else power
