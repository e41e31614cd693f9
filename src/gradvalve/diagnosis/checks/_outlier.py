"""Whether one batch with a huge gradient has done harm that lasts."""

import dataclasses
import math
import statistics

from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Stepped
from gradvalve.diagnosis.capture.weights import Weight

DAMPED, _FROZEN = 10, 50  # Factors by which it has shrunk an adaptive optimizer's steps.
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")  # Adam's, RMSprop's and Adagrad's.
_ISOLATED = 20  # If the gradients after it are not this much smaller, the data has changed for good.
_FORETASTE = (
    4  # If ordinary ones later come this close, it was only the first of its kind, as a first reward is.
)


@dataclasses.dataclass
class Outlier:
    """One batch with a far larger gradient than any other, at weights that had only had ordinary updates."""

    step: int
    index: int
    loss: float
    norm: float
    usual_norm: float
    level: float  # Of the loss before it.
    was_learning: bool  # Whether the loss was still falling, or had hardly had the time to.
    weights: list[Weight]
    count: int = 1
    worst_after: float = 0.0  # The highest level in the passes that follow it closely.
    largest_later: float = 0.0  # Of the ordinary gradients once those have passed.
    damping: float = 0.0  # By how much the optimizer's second moment still shrinks the steps.
    norms_after: list[float] = dataclasses.field(default_factory=list)  # In the next few passes.

    def measure_damping(self, event: Stepped) -> None:
        """The root of the optimizer's second moment, over the usual norm of the gradients that it is given."""
        states = (event.optimizer.state.get(tensor) for tensor in event.tensors.values())
        moments = (x.get(key) for x in states if isinstance(x, dict) for key in _SECOND_MOMENTS)
        total = sum(x.float().sum().item() for x in map(measure.values, moments) if x is not None)
        usual = max(self.usual_norm, math.hypot(*event.gradient_norms.values()), 1e-30)
        self.damping = math.sqrt(total) / usual

    def has_harmed(self, level: float, start: float) -> bool:
        """Whether the loss rose after it and is still higher, or the steps froze while there was more to learn."""
        if _ISOLATED * statistics.median(self.norms_after or [math.inf]) > self.norm:
            return False
        if _FORETASTE * self.largest_later > self.norm:
            return False
        if self.damping >= _FROZEN and self.was_learning and level > 0.01 * start:
            return True
        higher = min(level, self.worst_after) - self.level
        return higher > (0.3 if self.damping >= DAMPED else 2) * abs(self.level) and higher > 0.002 * start
