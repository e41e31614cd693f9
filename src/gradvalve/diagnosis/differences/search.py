"""Chooses the directions: all parameters together first, and smaller groups only where those do not agree."""

import dataclasses
import math

import torch
from torch import Tensor

from gradvalve.diagnosis.differences import slopes
from gradvalve.diagnosis.differences.calls import SEED, dot, norm, rms
from gradvalve.diagnosis.differences.narrowing import Culprit, narrow
from gradvalve.diagnosis.differences.objective import Gradient, Objective, Shift
from gradvalve.diagnosis.differences.slopes import Comparison, Difference, Outcome

_SMALLEST_SCALE = 1e-2  # Small weights are moved as if they were of this size.
_STEPS_FOR_A_GROUP = 2
_PARTS = 4  # Into which a group that does not agree is split.
_WIDEST_RATIO = (
    1e4  # Between the slopes in a group. Beyond it the steepest would move by too little to count.
)
_LARGE_STEPS = (1e-3, 1e-2, 1e-4)
_MOST_STUCK = 8


@dataclasses.dataclass
class Fault:
    culprit: Culprit
    difference: Difference  # For the first of the parameters.
    params: list[int]


class Search:
    """At one point. `outcomes` has the best that any direction has shown of each parameter, or else its error."""

    def __init__(self, objective: Objective, gradient: Gradient) -> None:
        self._objective, self._gradient = objective, gradient
        self.precision = slopes.DOUBLE if gradient.dtype is torch.float64 else slopes.SINGLE
        self._generator = torch.Generator("cpu").manual_seed(SEED)
        self.outcomes: dict[int, Outcome] = {}
        self.faults: list[Fault] = []

    def run(self, params: list[int]) -> None:
        for make in (self._random, self._uphill, self._relative):
            if direction := {i: make(i) for i in params if self.outcomes.get(i) is not Outcome.DIFFERS}:
                sizes = self._slopes_to_expect(direction)
                self._check(sorted(direction, key=sizes.__getitem__), direction, sizes)
        self._check_stuck([i for i in params if self.outcomes[i] is not Outcome.DIFFERS])

    def nudge(self, params: list[int]) -> Shift:
        return self._objective.moved({i: self._random(i) for i in params}, self.precision.nudge)

    def _signs(self, i: int) -> Tensor:
        """Of either sign and of about size 1, so that no element is left out and no pattern cancels."""
        value = self._objective.point[i]
        draws = (
            torch.rand(2, *value.shape, generator=self._generator, device="cpu", dtype=torch.float32) * 2 - 1
        )
        draws += draws.sign() / 2
        drawn = torch.complex(*draws) if value.is_complex() else draws[0]
        return drawn.to(value.device, torch.promote_types(value.dtype, drawn.dtype))

    def _random(self, i: int) -> Tensor:
        return self._signs(i) * max(rms(self._objective.point[i]) or 1.0, _SMALLEST_SCALE)

    def _uphill(self, i: int) -> Tensor:
        """All elements pull the same way, which lifts the slope furthest above the rounding error."""
        direction, tensor = self._random(i), self._gradient.tensors[i]
        return (
            direction
            if tensor is None
            else torch.where(tensor == 0, direction, direction.abs() * tensor.sgn())
        )

    def _relative(self, i: int) -> Tensor:
        """In proportion to each element, for physical constants of very different sizes."""
        value = self._objective.point[i]
        return self._signs(i) * torch.where(value == 0, rms(value) or _SMALLEST_SCALE, value.abs())

    def _slopes_to_expect(self, direction: Shift) -> dict[int, float]:
        """What an error in each parameter's slope is measured against."""
        tensors, precision = self._gradient.tensors, self.precision
        sizes = {
            i: 0.0 if (g := tensors[i]) is None else max(norm(g * x), abs(dot(g, x)))
            for i, x in direction.items()
        }
        largest = max(sizes.values())
        if (
            self._gradient.noise / precision.steps[0] > precision.tolerance * precision.floor * largest
            or not largest
        ):
            # At a minimum every slope is zero, and only the curvature gives a scale.
            wide = slopes.difference(self._objective, self._gradient, direction, _LARGE_STEPS[1])
            if math.isfinite(wide.gap) and abs(wide.gap) > 10 * wide.resolution:
                largest = max(largest, abs(wide.gap))
            elif not (largest or wide.error):  # The loss is flat, as its gradient says.
                largest = math.inf
        return {
            i: x if x > precision.negligible * largest else precision.floor * largest
            for i, x in sizes.items()
        }

    def _check(self, group: list[int], direction: Shift, sizes: dict[int, float]) -> None:
        """`group` is sorted by `sizes`."""
        least = sizes[group[0]]
        allowed = self.precision.tolerance * least
        if len(group) == 1:
            self._check_one(group[0], direction[group[0]], allowed)
            return
        is_suspect = any(i not in self.outcomes and self._fault_over(i) for i in group)
        if not is_suspect and sizes[group[-1]] <= _WIDEST_RATIO * least:
            # Each parameter adds about the same to the slope, so that none hides behind another.
            balanced = {i: direction[i] * (least / sizes[i] if sizes[i] > least else 1.0) for i in group}
            steps = [step for step in self.precision.steps if self._gradient.noise / step <= allowed / 2]
            for step in steps[:_STEPS_FOR_A_GROUP]:
                found = slopes.difference(self._objective, self._gradient, balanced, step)
                if abs(found.error) + found.resolution <= allowed:
                    self.outcomes.update(dict.fromkeys(group, Outcome.AGREES))
                    return
        size = math.ceil(len(group) / _PARTS)
        for start in range(0, len(group), size):
            self._check(group[start : start + size], direction, sizes)

    def _check_one(self, i: int, direction: Tensor, allowed: float) -> None:
        fault = self._fault_over(i)
        if fault is not None and self._is_plainly_wrong(i, fault.difference.step):
            outcome = Outcome.DIFFERS
        else:
            found = self._compare({i: direction}, allowed, self.precision.steps)
            outcome = found.outcome
            if outcome is Outcome.DIFFERS and fault is None:
                outcome = self._blame(i, found, allowed)
        if outcome is Outcome.DIFFERS and fault is not None:
            fault.params.append(i)
        if outcome in (Outcome.AGREES, Outcome.DIFFERS) or self.outcomes.get(i) in (None, Outcome.NOISE):
            self.outcomes[i] = outcome

    def _is_plainly_wrong(self, i: int, step: float) -> bool:
        """A single run, which is enough to confirm what a known fault leads one to expect."""
        if self.precision is not slopes.DOUBLE:  # Its steps are so large that curvature would count.
            return False
        claimed, measured = slopes.one_sided(self._objective, self._gradient, {i: self._uphill(i)}, step)
        resolution = self._gradient.noise / step
        return abs(claimed) > 100 * resolution and abs(measured - claimed) > 5 * (
            self.precision.tolerance * abs(claimed) + resolution
        )

    def _check_stuck(self, params: list[int]) -> None:
        """Moves the elements whose gradient is exactly zero, by large steps.

        A branch such as `where(angle > 1e-4, ..., constant)` agrees with its gradient over small ones.
        """
        tensors = self._gradient.tensors
        stuck = [i for i in params if (g := tensors[i]) is None or (g == 0).any()]
        for i in sorted(stuck, key=lambda i: self._objective.point[i].numel())[:_MOST_STUCK]:
            direction = self._signs(i) if (g := tensors[i]) is None else self._signs(i) * (g == 0)
            allowed = 10 * self._gradient.noise / _LARGE_STEPS[0]
            found = self._compare({i: direction}, allowed, _LARGE_STEPS)
            if found.outcome is Outcome.DIFFERS and self._blame(i, found, allowed) is Outcome.DIFFERS:
                self.outcomes[i] = Outcome.DIFFERS

    def _compare(self, direction: Shift, allowed: float, steps: tuple[float, ...]) -> Comparison:
        return slopes.compare(self._objective, self._gradient, direction, allowed, self.precision, steps)

    def _fault_over(self, i: int) -> Fault | None:
        """A known fault that this parameter's gradient passes through."""
        return next((x for x in self.faults if id(self._objective.params[i]) in x.culprit.leaves), None)

    def _blame(self, i: int, found: Comparison, allowed: float) -> Outcome:
        if self._objective.tape.cuts:
            # A hook may supply the gradient of what was cut, as for a fixed point that is found under `no_grad`.
            with self._objective.nothing_held():
                if self._compare(found.direction, allowed, self.precision.steps).outcome is Outcome.AGREES:
                    return Outcome.AGREES
        culprit = narrow(self._objective, self._gradient, found)
        if culprit.cause == "operation" and self.precision is slopes.SINGLE:
            return (
                Outcome.KINK
            )  # That is far likelier than a wrong built-in, and rounding may have hidden it.
        same = (x for x in self.faults if (x.culprit.cause, x.culprit.line) == (culprit.cause, culprit.line))
        if (fault := next(same, None)) is None:
            self.faults.append(Fault(culprit, found.difference, [i]))
        else:
            fault.params.append(i)
            fault.culprit = fault.culprit._replace(leaves=fault.culprit.leaves | culprit.leaves)
        return Outcome.DIFFERS
