"""`diverging`: too high a learning rate, or one outlier batch, has done harm that lasts."""

import dataclasses
import math
from collections.abc import Collection, Iterator

from gradvalve.diagnosis.capture import events, measure
from gradvalve.diagnosis.capture.weights import Holder, Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._displacement import Snapshot, sampled
from gradvalve.diagnosis.checks._loss_curve import WINDOW, LossCurve
from gradvalve.diagnosis.checks._outlier import DAMPED, Outlier
from gradvalve.diagnosis.checks._rise import Rise
from gradvalve.diagnosis.checks._schedule import Schedule, lower_rate, momentum_of
from gradvalve.diagnosis.findings import Finding, Line

_MOST_CURVES = 32
_MOST_TURNS = 4  # The later passes that one call makes for an update share the curve of the last of these.
# The factor by which such a test raises the rate, by the same ratio at every step. The second is enough if the
# script then trains well.
_RANGE_TEST, _SHORT_RANGE_TEST = 1000, 30


@dataclasses.dataclass
class _Blame:
    """The update that a curve's rise is put down to, as it was at the time."""

    rise: Rise
    line: Line
    schedule: Schedule | None  # None for an update by hand.


class Diverging(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._curves: list[LossCurve] = []
        self._blames: dict[LossCurve, _Blame] = {}
        self._slow_blames: dict[LossCurve, _Blame] = {}
        self._schedules: dict[Holder | None, Schedule] = {}
        self._unstepped: list[LossCurve] = []  # Those whose gradients the coming updates will use.
        self._has_updated = False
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
        if self._has_updated or event.is_inside_step:
            self._unstepped, self._has_updated = [], False
        if event.loss is not None and event.norms and (curve := self._curve_of(event)) is not None:
            curve.add(event.loss, event)
            if curve not in self._unstepped:
                self._unstepped.append(curve)
            if (slow := curve.slow.rise) and getattr(self._slow_blames.get(curve), "rise", None) is not slow:
                self._slow_blames[curve] = self._blame(curve, slow)
            if curve.rise is not None and getattr(self._blames.get(curve), "rise", None) is not curve.rise:
                self._blames[curve] = self._blame(curve, curve.rise)
            is_new = curve.count <= WINDOW and curve not in self._hand_lines
            self._awaits_hand = curve if is_new and not all(w.holder for w in event.norms) else None
        self._accumulates = False
        if self._returned:
            self._returned = {}

    def _curve_of(self, event: events.PassEnded) -> LossCurve | None:
        """One for each call of backward and each model, and for each loss that the call is given in turn."""
        turn = 0
        for earlier in self._unstepped:
            if earlier.stack == event.stack and not earlier.weights.isdisjoint(event.norms):
                turn = min(earlier.turn + 1, _MOST_TURNS - 1)
        for curve in reversed(self._curves):
            if (
                curve.turn == turn
                and curve.stack == event.stack
                and not curve.weights.isdisjoint(event.norms)
            ):
                return curve
        if not event.is_finite:
            return None
        if len(self._curves) >= _MOST_CURVES:
            self._curves.remove(old := min(self._curves, key=lambda x: (x.count > 1, x.last_pass)))
            self._unstepped = [curve for curve in self._unstepped if curve is not old]
            self._slow_blames.pop(old, None)
            self._blames.pop(old, None)
            self._hand_lines.pop(old, None)
        self._curves.append(LossCurve(self.run, event, turn, self._gradients))
        return self._curves[-1]

    def on_write(self, event: events.Overwrote) -> None:
        if (curve := self._awaits_hand) is not None and (written := measure.values(event.tensor)) is not None:
            tensors = (measure.values(weight.tensor()) for weight in curve.weights if not weight.holder)
            if any(x is not None and x.data_ptr() == written.data_ptr() for x in tensors):
                self._hand_lines[curve], self._awaits_hand = event.line(), None

    def on_skipped_step(self, event: events.StepSkipped) -> None:
        self._has_updated = True

    def on_hand_update(self, event: events.MovedByHand) -> None:
        self._has_updated = True
        if len(self._unstepped) > 1:
            self._note_partial(event.weights)

    def _note_partial(self, updated: Collection[Weight]) -> None:
        if len(parts := [x for x in self._unstepped if not x.weights.isdisjoint(updated)]) > 1:
            for curve in parts:
                curve.is_partial = True

    def on_step(self, event: events.Stepped) -> None:
        if not event.rates or (holder := next(iter(event.rates)).holder) is None:
            return
        if (schedule := self._schedules.get(holder)) is None:
            if len(self._schedules) >= _MOST_CURVES * 8:
                del self._schedules[next(iter(self._schedules))]
            schedule = self._schedules[holder] = Schedule(event.line, momentum_of(event))
        rate, self._has_updated = max(event.rates.values()), True
        if rate != schedule.rate or schedule.ratio != 1:
            schedule.note(rate)
        if len(self._unstepped) > 1 and self.run.is_examining:
            self._note_partial(event.rates)
        for curve in self._unstepped:
            if holder not in curve.holders:
                curve.holders = {weight.holder for weight in curve.weights} & curve.holders | {holder, None}
            if rate > 3 * schedule.first_rate:
                curve.slow.has_rising_rate = True
            if schedule.ratio > 2:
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
            blame, harm = self._lasting_harm(curve)
            if outlier is not None and curve.has_harmed(outlier) and (harm or rise is None):
                if outlier.count <= 1 + (curve.count - outlier.index) / 5:
                    found.setdefault(curve.stack[0], self._of_outlier(curve, outlier))
            elif blame is not None and harm and self._is_the_rates_doing(curve, blame.rise):
                if self._is_a_trial(curve, blame):
                    yield (
                        f"The updates of {blame.line} drove the loss up from step "
                        f"{self.run.first_step + blame.rise.step}. That looks like a search for the learning rate, "
                        "so it is no finding."
                    )
                else:
                    found.setdefault(blame.line, self._of_rate(curve, blame, harm))
        yield from found.values()

    def _lasting_harm(self, curve: LossCurve) -> tuple[_Blame | None, str]:
        """The earliest rise that has left any, and what it has left."""
        blames = [self._blames[curve]] if curve.rise else []
        if (slow := curve.slow.rise) and (curve.slow.is_sure or curve.dead(slow)):
            blames.append(self._slow_blames[curve])
        outcomes = (
            (blame, self._harm(curve, blame.rise)) for blame in sorted(blames, key=lambda x: x.rise.step)
        )
        return next((outcome for outcome in outcomes if outcome[1]), (None, ""))

    def _is_the_rates_doing(self, curve: LossCurve, rise: Rise) -> bool:
        """Not if an outlier came first, or if the loss is one of several whose sum has not suffered."""
        parts = [other for other in self._curves if _are_trained_together(curve, other)]
        if any(
            x.outlier and x.outlier.index != rise.index and 0 <= rise.step - x.outlier.step <= WINDOW
            for x in parts
        ):
            return False
        if self.run.weights_are_nonfinite or not all(x.is_finite for x in parts):
            return True
        size, gain = sum(x.start for x in parts), sum(x.level - x.first_loss for x in parts)
        has_risen = sum(x.start for x in parts if x is curve or x.rise or x.slow.rise)
        return len(parts) == 1 or gain > 0.3 * size or (2 * has_risen > size and gain > -0.5 * size)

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
        schedule = self._schedules.get(blame.rise.culprit.holder)
        growth = 1.0 if schedule is None else schedule.longest_growth
        if stops_soon and growth >= _RANGE_TEST:
            return True
        for other in self._curves:
            if other.rise is None and other.count >= WINDOW and other.level < 0.5 * other.start:
                is_alike = other.stack[0] == curve.stack[0] or growth >= _SHORT_RANGE_TEST
                if other.first_pass > curve.last_pass and is_alike:
                    return True
                if other.last_pass < curve.first_pass and other.stack == curve.stack:
                    return True
        return False

    def _of_rate(self, curve: LossCurve, blame: _Blame, harm: str) -> Finding:
        rise, schedule = blame.rise, blame.schedule
        # A sound first update promises to remove only a part of the loss.
        factor = 0.2 / (curve.first_promise or 1.0)
        most = 0.03 if curve.is_steep(rise) else 0.1
        rate = "of this update" if schedule is None else f"of {schedule.rate:.3g}"
        fix = lower_rate(schedule, most, factor)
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
            f"The batch of step {self.run.first_step + outlier.step} is an outlier: its loss is "
            f"{outlier.loss:.3g}, and its gradient is "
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


def _are_trained_together(a: LossCurve, b: LossCurve) -> bool:
    """Whether the same updates serve both, as they do the terms of a sum or tasks that take turns."""
    overlap = a.first_pass <= b.last_pass and b.first_pass <= a.last_pass
    has_same_updates = len(a.holders & b.holders) > 1 or a.holders == b.holders
    return overlap and has_same_updates and not a.weights.isdisjoint(b.weights)
