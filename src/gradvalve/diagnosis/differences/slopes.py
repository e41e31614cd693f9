"""Compares the gradient with finite differences along one direction, over a ladder of step sizes."""

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradvalve.diagnosis.differences.calls import dot, norm
from gradvalve.diagnosis.differences.objective import Gradient, Objective, Shift


class Precision(NamedTuple):
    steps: tuple[float, ...]  # As shares of the size of the weights, in the order in which they are tried.
    tolerance: float  # The error that passes, as a share of the slope.
    spread: float  # Two steps confirm an error if they differ by less than this share of it.
    kink: float  # A break in the slope counts from this share of the error on.
    nudge: float  # How far to move off a kink.
    # A slope below `negligible` times the largest is rounding error, and is judged as if it were `floor` times that.
    negligible: float
    floor: float


DOUBLE = Precision((1e-6, 1e-7, 1e-5, 1e-8, 1e-4, 1e-3, 1e-2, 1e-9), 1e-3, 0.05, 1e-3, 1e-3, 1e-12, 1e-4)
SINGLE = Precision((3e-3, 1e-3, 1e-2, 3e-4, 3e-2, 1e-4, 1e-1), 1e-2, 0.25, 0.25, 3e-2, 1e-5, 0.1)
_COARSE_STEP = 1e-2
_DROWNING = 1e3


class Outcome(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    KINK = enum.auto()  # The loss has a corner or a jump, or is not finite on one side.
    NOISE = enum.auto()


class Difference(NamedTuple):
    step: float
    claimed: float  # The slope by the gradient.
    measured: float  # The central difference.
    gap: float  # The slope to the right minus the slope to the left.
    resolution: float  # What rounding can add to these.

    @property
    def error(self) -> float:
        return self.measured - self.claimed


class Comparison(NamedTuple):
    outcome: Outcome
    direction: Shift
    difference: Difference


def one_sided(objective: Objective, gradient: Gradient, direction: Shift, step: float) -> tuple[float, float]:
    """The slope by the gradient, and the difference quotient."""
    values = objective.moved(direction, step)
    # By the move that the weights have made after rounding.
    moves = {i: value - objective.point[i] for i, value in values.items()}
    change = sum(
        dot(tensor, move) for i, move in moves.items() if (tensor := gradient.tensors[i]) is not None
    )
    if sum(map(norm, moves.values())) < abs(step) * sum(map(norm, direction.values())) / 2:
        return change / step, math.nan
    try:
        loss = objective.loss_at(values)
    except (RuntimeError, ValueError, AssertionError, IndexError):  # The move has left the loss's domain.
        loss = math.nan
    return change / step, (loss - gradient.loss) / step


def difference(objective: Objective, gradient: Gradient, direction: Shift, step: float) -> Difference:
    (first, right), (second, left) = (one_sided(objective, gradient, direction, x) for x in (step, -step))
    # Rounding makes the two moves unequal. That is allowed for by the gradient, unless it would drown the slopes.
    gap = right - left - (first - second if abs(first) < _DROWNING * max(abs(right), abs(left)) else 0.0)
    return Difference(step, (first + second) / 2, (right + left) / 2, gap, gradient.noise / step)


def compare(
    objective: Objective,
    gradient: Gradient,
    direction: Shift,
    allowed: float,
    precision: Precision,
    steps: Sequence[float],
) -> Comparison:
    """One step within `allowed` proves the gradient right. To prove it wrong takes two that agree, and no kink."""
    made: dict[float, Difference] = {}

    def at(step: float) -> Difference:
        if step not in made:
            made[step] = difference(objective, gradient, direction, step)
        return made[step]

    has_kink = False
    for step in sorted(steps, key=lambda step: gradient.noise / step > allowed / 2):
        if abs(at(step).error) + at(step).resolution <= allowed:
            return Comparison(Outcome.AGREES, direction, at(step))
        for fine, coarse in itertools.pairwise(map(at, sorted(made))):
            error = abs(fine.error)
            # Curvature opens the gap in proportion to the step. What is left of it at a step of 0 is a kink.
            kink = abs(fine.gap * coarse.step - coarse.gap * fine.step) / (coarse.step - fine.step)
            # Chaos, or a step far larger than the weights, makes the loss jump. The claimed slope and the estimate of
            # rounding may both dwarf that jump, so it is measured against the loss and its own slope too.
            rounding = min(8 * fine.resolution, precision.tolerance * abs(gradient.loss) / fine.step)
            if not kink <= max(rounding, precision.kink * min(error, abs(fine.measured))):
                has_kink = True
                continue
            is_confirmed = abs(fine.error - coarse.error) + fine.resolution < precision.spread * error
            # Code that rounds inside is flat over small steps, and shows its slope only over a large one.
            if error > allowed and is_confirmed and not abs(at(_COARSE_STEP).error) < error / 2:
                return Comparison(Outcome.DIFFERS, direction, fine)
    return Comparison(Outcome.KINK if has_kink else Outcome.NOISE, direction, at(steps[0]))
