"""`diverging`: too high a learning rate, or one outlier batch, has done harm that lasts."""

import dataclasses
import math
from collections.abc import Iterator

from gradvalve.diagnosis.capture import events, measure
from gradvalve.diagnosis.capture.weights import Holder
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._displacement import Snapshot, sampled
from gradvalve.diagnosis.checks._loss_curve import WINDOW, LossCurve, Rise
from gradvalve.diagnosis.checks._outlier import DAMPED, Outlier
from gradvalve.diagnosis.findings import Finding, Line

_MOST_CURVES = 32
_RANGE_TEST = 1000  # The factor by which such a test raises the rate, by the same ratio at every step.


@dataclasses.dataclass
class _Schedule:
    """The learning rates of one optimizer."""

    line: Line  # Of its `step()`.
    momentum: float
    first_rate: float = 0.0  # The first that is not zero.
    rate: float = 0.0
    ratio: float = 1.0  # Of the last two rates.
    growth: float = 1.0  # Over the steps for which that ratio has held.


@dataclasses.dataclass
class _Blame:
    """The update that a curve's rise is put down to, as it was at the time."""

    rise: Rise
    line: Line
    schedule: _Schedule | None  # None for an update by hand.


class Diverging(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._curves: list[LossCurve] = []
        self._blames: dict[LossCurve, _Blame] = {}
        self._schedules: dict[Holder | None, _Schedule] = {}
        self._unstepped: set[LossCurve] = set()  # Those whose gradients the coming steps will use.
        self._has_stepped = False
        self._hand_lines: dict[LossCurve, Line] = {}
        self._awaits_hand: LossCurve | None = None  # A new curve whose weights no optimizer holds.
        self._accumulates = False
        self._returned: Snapshot = {}  # The gradients of a pass that leaves `.grad` alone.

    def on_pass_starting(self, event: events.PassStarting) -> None:
        self._accumulates = True

    def on_node(self, event: events.NodeRan) -> None:
        if not self._accumulates:
            for producer, gradient in zip(event.vertex.producers, event.grad_inputs, strict=False):
                if producer and (weight := producer.weight) and (sample := sampled(gradient)) is not None:
                    self._returned[weight] = (
                        sample + self._returned[weight] if weight in self._returned else sample
                    )

    def _gradients(self, weights: Snapshot) -> Snapshot:
        if not self._accumulates:
            return self._returned
        samples = ((weight, sampled(getattr(weight.tensor(), "grad", None))) for weight in weights)
        return {weight: sample for weight, sample in samples if sample is not None}

    def on_pass(self, event: events.PassEnded) -> None:
        if self._has_stepped:
            self._unstepped, self._has_stepped = set(), False
        if event.loss is not None and event.norms and (curve := self._curve_of(event)) is not None:
            curve.add(event.loss, event)
            self._unstepped.add(curve)
            if curve.rise is not None and getattr(self._blames.get(curve), "rise", None) is not curve.rise:
                self._blames[curve] = self._blame(curve, curve.rise)
            is_new = curve.count <= WINDOW and curve not in self._hand_lines
            self._awaits_hand = curve if is_new and not all(w.holder for w in event.norms) else None
        self._accumulates, self._returned = False, {}

    def _curve_of(self, event: events.PassEnded) -> LossCurve | None:
        """One for each call of backward and each model."""
        for curve in reversed(self._curves):
            if curve.stack == event.stack and not curve.weights.isdisjoint(event.norms):
                return curve
        if not event.is_finite:
            return None
        if len(self._curves) >= _MOST_CURVES:
            self._curves.remove(old := min(self._curves, key=lambda x: (x.count > 1, x.last_pass)))
            self._unstepped.discard(old)
            self._blames.pop(old, None)
            self._hand_lines.pop(old, None)
        self._curves.append(LossCurve(self.run, event, self._gradients))
        return self._curves[-1]

    def on_write(self, event: events.Overwrote) -> None:
        if (curve := self._awaits_hand) is not None and (written := measure.values(event.tensor)) is not None:
            tensors = (measure.values(weight.tensor()) for weight in curve.weights if not weight.holder)
            if any(x is not None and x.data_ptr() == written.data_ptr() for x in tensors):
                self._hand_lines[curve], self._awaits_hand = event.line(), None

    def on_step(self, event: events.Stepped) -> None:
        if (holder := next((weight.holder for weight in event.rates), None)) is None:
            return
        if (schedule := self._schedules.get(holder)) is None:
            if len(self._schedules) >= _MOST_CURVES * 8:
                del self._schedules[next(iter(self._schedules))]
            schedule = self._schedules[holder] = _Schedule(event.line, _momentum(event))
        rate, self._has_stepped = max(event.rates.values()), True
        ratio = rate / schedule.rate if schedule.rate else 1.0
        schedule.growth = ratio * (schedule.growth if abs(ratio - schedule.ratio) < 1e-3 else 1.0)
        schedule.first_rate, schedule.rate, schedule.ratio = schedule.first_rate or rate, rate, ratio
        for curve in tuple(self._unstepped):  # A copy, since several threads may train.
            if holder not in curve.holders:
                curve.holders = {weight.holder for weight in curve.weights} & curve.holders | {holder, None}
            if ratio > 2:
                curve.calm_passes = 0  # What follows is the new rate's doing, and no batch's.
            if (
                curve.outlier is not None
                and event.overflow is not None
                and curve.count == curve.outlier.index
            ):
                curve.outlier = None  # The overflow is a finding of its own.
            elif curve.outlier is not None and self.run.is_examining:
                curve.outlier.measure_damping(event)

    def _blame(self, curve: LossCurve, rise: Rise) -> _Blame:
        if (holder := rise.culprit.holder) is None or (schedule := self._schedules.get(holder)) is None:
            return _Blame(rise, self._hand_lines.get(curve, curve.stack[0]), None)
        return _Blame(rise, holder.line or schedule.line, dataclasses.replace(schedule))

    def conclude(self) -> Iterator[Finding | str]:
        found: dict[Line, Finding] = {}
        for curve in self._curves:
            rise, outlier = curve.rise, curve.outlier
            harm = "" if rise is None else self._harm(curve, rise)
            if outlier is not None and curve.has_harmed(outlier) and (harm or rise is None):
                if outlier.count <= 1 + (curve.count - outlier.index) / 5:
                    found.setdefault(curve.stack[0], self._of_outlier(curve, outlier))
            elif harm and not curve.follows_outlier():
                blame = self._blames[curve]
                if self._is_a_trial(curve, blame):
                    yield (
                        f"The updates of {blame.line} drove the loss up from step {blame.rise.step}. That looks "
                        "like a search for the learning rate, so it is no finding."
                    )
                else:
                    found.setdefault(blame.line, self._of_rate(curve, blame, harm))
        yield from found.values()

    def _harm(self, curve: LossCurve, rise: Rise) -> str:
        """What is left of the rise at the end, or nothing if the run has shrugged it off."""
        is_steep = curve.is_steep(rise)
        if not curve.is_finite or self.run.weights_are_nonfinite:
            return "It ends in NaN or inf." if is_steep else ""
        if curve.count - rise.index < WINDOW and not is_steep:
            return ""
        if dead := curve.dead(rise):
            return (
                f"It ends near {curve.level:.3g}, and {len(dead)} of the parameters get no gradient any more."
            )
        return f"It ends near {curve.level:.3g}." if curve.is_stuck(rise) else ""

    def _is_a_trial(self, curve: LossCurve, blame: _Blame) -> bool:
        """Whether it is a range test that stops soon after the rise, or one of a sweep in which another rate works."""
        stops_soon = 2 * (curve.count - blame.rise.index) <= blame.rise.index
        if stops_soon and blame.schedule is not None and blame.schedule.growth >= _RANGE_TEST:
            return True
        return any(
            other.rise is None
            and other.count >= WINDOW
            and other.level < 0.5 * other.start
            and (other.first_pass > curve.last_pass or other.last_pass < curve.first_pass)
            and other.stack == curve.stack
            for other in self._curves
        )

    def _of_rate(self, curve: LossCurve, blame: _Blame, harm: str) -> Finding:
        rise, schedule = blame.rise, blame.schedule
        # A sound first update promises to remove only a part of the loss.
        factor = 0.2 / (curve.first_promise or 1.0)
        most = 0.03 if curve.is_steep(rise) else 0.1
        if schedule is None:
            rate, fix = (
                "of this update",
                f"Divide the learning rate by {_round_down(3 / min(most, factor)):,.0f}.",
            )
        else:
            advised = _round_down(
                min(most * schedule.rate, factor * schedule.first_rate * (1 - schedule.momentum))
            )
            rate, fix = f"of {schedule.rate:.3g}", f"Lower the learning rate to lr={advised:g}."
            if schedule.rate > 2 * schedule.first_rate:
                fix = f"Keep the learning rate at or below lr={advised:g}: it has risen from {schedule.first_rate:.3g}."
        peak = f"{rise.peak:.3g}" if math.isfinite(rise.peak) else "an overflow"
        message = (
            f"The learning rate {rate} is too high. The updates overshoot: they move {{names}} by "
            f"{min(rise.change, 1e30):.3g} times their own size, which drives the loss from {rise.before:.3g} to "
            f"{peak}. {harm}"
        )
        return self.finding("diverging", blame.line, rise.step, rise.weights, message, fix)

    def _of_outlier(self, curve: LossCurve, outlier: Outlier) -> Finding:
        end = "in NaN or inf" if curve.has_overflowed else f"near {curve.level:.3g}"
        message = (
            f"The batch of step {outlier.step} is an outlier: its loss is {outlier.loss:.3g}, and its gradient is "
            f"{outlier.norm / (outlier.usual_norm or outlier.norm):,.0f} times the usual. The update of {{names}} has "
            f"done lasting harm: the loss was near {outlier.level:.3g} before it, and ends {end}."
        )
        if outlier.damping >= DAMPED:
            message += f" The optimizer's second moment still shrinks each step {outlier.damping:,.0f} times."
        limit = float(f"{outlier.usual_norm:.1g}") or 1.0
        fix = (
            "Find and mend the bad values in that batch, or call "
            f"torch.nn.utils.clip_grad_norm_(parameters, {limit:g}) between backward() and step()."
        )
        return self.finding("diverging", curve.stack[0], outlier.step, outlier.weights, message, fix)


def _momentum(event: events.Stepped) -> float:
    """SGD's, by which later updates outgrow the first."""
    momentum = event.optimizer.param_groups[0].get("momentum")
    return min(momentum, 0.999) if isinstance(momentum, float) else 0.0


def _round_down(value: float) -> float:
    """To a power of ten, or three times one."""
    power = 10.0 ** math.floor(math.log10(max(value, 1e-30)) + 1e-6)
    return 3 * power if 3 * power <= 1.000001 * value else power
