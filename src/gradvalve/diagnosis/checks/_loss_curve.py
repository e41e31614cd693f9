"""Follows the loss of one `backward()` call, and tells the rises that updates made from those that the data made.

The test is the gradient times the displacement since the loss was last calm. Both belong to the present batch, so
a harder batch, a moving target or an opponent's step does not pass it. A rise that fails it becomes the new normal.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable

from gradvalve.diagnosis.capture.events import PassEnded, Run
from gradvalve.diagnosis.capture.weights import Holder, Weight
from gradvalve.diagnosis.checks._displacement import (
    Shift,
    Snapshot,
    downhill_shares,
    farthest,
    relative_change,
    shifts,
    slopes,
    snapshot,
)
from gradvalve.diagnosis.checks._outlier import Outlier
from gradvalve.diagnosis.checks._rise import Rise, SlowRise

WINDOW = 12  # The level of the loss is the median of this many passes.
_DECAY = 0.97  # Of the ceiling, in each pass.
# Multiples of the ceiling. The last is for a loss that may be negative.
_SUSPECT, _RISE, _RUNAWAY = 2, 3, 1000
_STEEP = 30  # A rise by this factor counts even if the run ends before it could recover.
_EXPLAINED = 0.5  # The share of the loss that the displacement must account for.
_FAR = 0.3  # A move by this share of the weights' own size is no small correction.
_LEAP = 10  # Nor does a run that is otherwise sound move by this multiple of it before the loss overflows.
# An outlier's gradient is this many times the recent ones, and this many times the largest so far.
_SPIKE, _RECORD = 30, 8
_CALM_PASSES, _FIRST_PASSES = 4, 5
_DEAD_PASSES = 4  # One batch may leave a branch or a hinge without a gradient.
_FROM_ZERO = 10  # Any move is far for weights that start at zero, so their loss must stay this much higher.
# A bounded loss cannot rise far. This multiple of the first one counts, if it comes in the first passes, and each
# update has moved the weights by this share of their size.
_WORSE, _EARLY_PASSES, _VIOLENT = 1.3, 16, 0.15
# A first update with smaller `downhill_shares` is a sampler's. An optimizer may also precondition or decay.
_DOWNHILL, _DOWNHILL_BY_HAND = 0.5, 0.95


class LossCurve:
    def __init__(
        self, run: Run, event: PassEnded, turn: int, gradients: Callable[[Snapshot], Snapshot]
    ) -> None:
        self._run, self._gradients = run, gradients
        self.stack, self.weights = event.stack, event.norms.keys()
        self.turn = turn  # Its place among the passes that this call makes for one update.
        # The optimizers that step on this loss, and None for a hand.
        self.holders: set[Holder | None] = {None}
        self.is_partial = False  # Whether other passes add to the gradient that its updates use.
        self._ascending: set[Weight] = set()  # Those that are trained to raise it, as a multiplier is.
        self.count = self.calm_passes = 0
        self.first_pass = self.last_pass = run.passes
        self.first_loss = event.loss or 0.0
        self.start = self.ceiling = abs(self.first_loss)  # The ceiling is a maximum that decays.
        self.recent: deque[float] = deque(maxlen=4 * WINDOW)
        self._norms = deque([event.norms], maxlen=_DEAD_PASSES)  # Of the latest finite passes.
        self.is_signed, self.is_finite = False, True
        self.has_overflowed = False  # Whether a rise has ended in NaN or inf.
        self.usual_norm = self.largest_norm = 0.0
        # The fall that the first update promised, as a share of the loss. It is 0 or less if that was no descent.
        self.first_promise: float | None = None
        self.rise: Rise | None = None
        self.slow = SlowRise(run, self._moved, gradients)
        self.outlier: Outlier | None = None
        self._origin, self._first_norms = snapshot(event.norms), event.norms
        self._zero_at_first = {weight for weight, values in self._origin.items() if not values.any()}
        self._anchor: Snapshot = {}
        self._anchor_gradients: Snapshot = {}
        self._anchor_norms, self._anchor_index = event.norms, 0
        self._blamed_loss, self._culprit = 0.0, next(iter(event.norms))
        self._suspect_since: int | None = None  # The step from which the updates account for the rise.

    @property
    def level(self) -> float:
        return statistics.median(list(self.recent)[-WINDOW:])

    def add(self, loss: float, event: PassEnded) -> None:
        self.count, self.last_pass = self.count + 1, self._run.passes
        if self.has_overflowed:
            return
        norm = math.hypot(*event.norms.values())
        if self._anchor_gradients and (self._run.is_examining or self.count - self._anchor_index == 1):
            self._judge_first_update()
        self.is_finite = math.isfinite(loss)
        if not self.is_finite:
            self._after_overflow()
            return
        if math.isfinite(norm):
            if self.rise is not None and self.rise.is_slight and loss < 0.8 * self.start:
                self.rise = None
            if self.rise is not None and not self.rise.is_slight:
                self._follow(self.rise, loss)
            elif not (norm > _SPIKE * self.usual_norm and self._is_outlier(loss, norm, event)):
                self._judge(loss, norm, event)
                if self._origin and self.rise is None:
                    self._judge_start(loss, event)
            if loss > (slow := self.slow).alarm or slow.probe or slow.rise:
                self._judge_slow_rise(loss, event)
            self._norms.append(event.norms)
        elif self.rise is not None:
            self.rise.peak = max(self.rise.peak, loss)
        self.recent.append(loss)
        if self.count == _FIRST_PASSES:
            self.slow.begin(self.recent)
        if self.outlier is not None:
            self._follow_outlier(self.outlier, norm)

    def _follow_outlier(self, outlier: Outlier, norm: float) -> None:
        if (age := self.count - outlier.index) > 3 * WINDOW:
            outlier.largest_later = max(outlier.largest_later, self.usual_norm if self.calm_passes else 0.0)
        elif age > 0:
            if age <= WINDOW:
                outlier.norms_after.append(norm)
            if age % WINDOW == 0:
                outlier.worst_after = max(outlier.worst_after, self.level)

    def _judge(self, loss: float, norm: float, event: PassEnded) -> None:
        self.is_signed |= loss < 0
        is_above = loss > self.ceiling and (self.first_promise or 0) > 0
        is_suspect = is_above and loss > _SUSPECT * self.ceiling
        # An old anchor cannot tell what the last update did. An ordinary one makes no jump, so a jump is new data.
        is_anchor_old = self.calm_passes >= _CALM_PASSES and self.count - self._anchor_index > 1
        if is_suspect and is_anchor_old and loss <= _SUSPECT * self.recent[-1]:
            self._drop_anchor(event)  # The next pass tests one update.
            return
        if is_suspect and not is_anchor_old and self._blame_updates(loss, event):
            self.calm_passes = 0
            return
        self.calm_passes += 1
        self.usual_norm *= 0.9
        if norm > self.usual_norm:
            self.usual_norm, self.largest_norm = norm, max(norm, self.largest_norm)
        if is_above and not is_suspect:
            return  # The ceiling stays, so that a slow rise is tested too.
        self._suspect_since, self.ceiling = None, max(abs(loss), _DECAY * self.ceiling)
        is_due = self._run.is_examining and self.count - self._anchor_index >= WINDOW
        if is_suspect or is_due or self.count <= 2 * _CALM_PASSES:
            self._drop_anchor(event)

    def _drop_anchor(self, event: PassEnded) -> None:
        self._anchor, self._anchor_norms, self._anchor_index = snapshot(event.norms), event.norms, self.count
        self._anchor_gradients = self._gradients(self._anchor) if self.first_promise is None else {}

    def _judge_start(self, loss: float, event: PassEnded) -> None:
        if self.count > _EARLY_PASSES or self.is_signed:
            self._origin = {}
        elif _WORSE * self.start < loss < 10 * self.start and (self.first_promise or 0) > 0:
            moved = {weight: shift for weight, shift in self._moved(self._origin).items() if shift.size}
            if (change := relative_change(moved, self._first_norms)) >= max(1, _VIOLENT * self.count):
                added = sum(slopes(moved, self._gradients(self._origin), event.norms).values())
                # A saturated output has no slope, so there the size of the move must do.
                if added > loss - self.start or change >= self.count:
                    facts = self.start, loss, change, farthest(moved), [*moved], self._first_norms
                    self.rise = Rise(
                        max(0, self._run.step - self.count + 1), self.count, *facts, is_slight=True
                    )

    def _judge_slow_rise(self, loss: float, event: PassEnded) -> None:
        if (rise := (slow := self.slow).rise) is not None:
            rise.peak = max(rise.peak, loss)
            if (self.count - rise.index) % (2 * WINDOW) == 0 and self.level < 0.5 * self.start:
                slow.take_back()
        if slow.probe is not None:
            slow.measure(slow.probe, loss, event.norms)
        elif loss > slow.alarm and not self.is_signed and (self.first_promise or 0) > 0:
            slow.start_probe(loss, list(self.recent)[-WINDOW:], self.count, self._norms[-1])

    def _moved(self, since: Snapshot) -> dict[Weight, Shift]:
        return shifts(
            since, snapshot(w for w in since if w.holder in self.holders and w not in self._ascending)
        )

    def _judge_first_update(self) -> None:
        moved, gradients, norms = self._moved(self._anchor), self._anchor_gradients, self._anchor_norms
        if found := slopes(moved, gradients, norms):
            shares = downhill_shares(moved, gradients)
            self._ascending = set() if self.is_partial else {w for w in shares if shares[w] < -0.99}
            promise = -sum(slope for weight, slope in found.items() if weight not in self._ascending)
            main = min(found, key=found.__getitem__)
            is_descent = self.is_partial or shares.get(main, 0) > (
                _DOWNHILL if main.holder else _DOWNHILL_BY_HAND
            )
            self.first_promise = is_descent * promise / (self.ceiling or math.inf)
            self._anchor_gradients = {}
        elif moved and not any(norms.values()):
            self.first_promise, self._anchor_gradients = 0.0, {}  # They have moved without a gradient.

    def _blame_updates(self, loss: float, event: PassEnded) -> bool:
        if self._suspect_since is not None and loss < 1.2 * self._blamed_loss:
            return self.count - self._anchor_index < 8 * WINDOW  # The last test holds for a while.
        moved = self._moved(self._anchor)
        added = slopes(moved, self._gradients(self._anchor), event.norms)
        if not sum(added.values()) > _EXPLAINED * (loss - self.ceiling):
            return False
        change = relative_change(moved, event.norms)
        if change < 1 and self.outlier is not None and self.count - self.outlier.index <= WINDOW:
            return (
                False  # The ceiling is still that of the data before the outlier, which may be here to stay.
            )
        if self._suspect_since is None:  # Later, all weights are thrown about.
            self._culprit = max(added, key=added.__getitem__)
        step = self._suspect_since = self._first_bad_update()
        self._blamed_loss = loss
        is_far = change >= _FAR and loss > _RISE * self.ceiling and not self.is_signed
        if is_far or (loss > _RUNAWAY * max(self.ceiling, self.start) and change >= _FAR / 3):
            culprit = self._culprit
            self.rise = Rise(
                step, self.count, self.ceiling, loss, change, culprit, [*moved], self._anchor_norms
            )
        return True

    def _first_bad_update(self) -> int:
        if self.rise is not None:
            return self.rise.step
        return max(0, self._run.step - 1) if self._suspect_since is None else self._suspect_since

    def _follow(self, rise: Rise, loss: float) -> None:
        rise.peak = max(rise.peak, loss)
        if (self.count - rise.index) % WINDOW == 0 and not (self.is_stuck(rise) or self.dead(rise)):
            self.rise, self._suspect_since, self._anchor = None, None, snapshot(self._norms[-1])
            self.ceiling = max(map(abs, (loss, *list(self.recent)[-WINDOW:])))

    def is_stuck(self, rise: Rise) -> bool:
        """Whether the loss is no better than it was at the start, or than it was before the rise."""
        since = min(WINDOW, self.count - rise.index + 1)
        reference = max(self.start, rise.before)
        share = _WORSE if rise.is_slight else 0.5 if rise.peak > 10 * reference else 0.8
        if self._zero_at_first.issuperset(rise.weights):
            share = _FROM_ZERO
        lower_quartile = sorted(latest := list(self.recent)[-since:])[len(latest) // 4]
        return lower_quartile > share * reference

    def is_steep(self, rise: Rise) -> bool:
        return rise.peak > _STEEP * max(rise.before, self.start)

    def dead(self, rise: Rise) -> list[Weight]:
        """The weights that have lost their gradient, while the loss is still large and others have kept theirs."""
        dead = [weight for weight in rise.weights if rise.alive.get(weight)]
        for norms in self._norms:
            floor = 1e-6 * max(norms.values())
            dead = [weight for weight in dead if norms.get(weight, math.inf) <= floor]
        return dead if 3 * len(dead) >= len(rise.weights) and self.level > 0.01 * self.start else []

    def _after_overflow(self) -> None:
        """A loss that overflows at once shows no rise. Only the size of the move can tell of the rate."""
        if self.rise is not None and self.is_steep(self.rise):
            self.has_overflowed = True
        elif self._run.weights_are_nonfinite:
            return  # The step itself has made the NaN, as Adam's does in float16.
        elif (self.first_promise or 0) > 0 and self.count - self._anchor_index <= 3:
            moved = {weight: shift for weight, shift in self._moved(self._anchor).items() if shift.size}
            if (change := relative_change(moved, self._anchor_norms)) >= _LEAP:
                facts = self.ceiling, math.inf, change, farthest(moved), [*moved]
                self.rise, self.has_overflowed = Rise(self._first_bad_update(), self.count, *facts, {}), True

    def _is_outlier(self, loss: float, norm: float, event: PassEnded) -> bool:
        if norm <= _RECORD * self.largest_norm or self.calm_passes < _CALM_PASSES:
            return False
        if (known := self.outlier) and (self.count - known.index < WINDOW or self.has_harmed(known)):
            known.count += 1
        else:
            level, older = self.level, statistics.median(list(self.recent)[:WINDOW])
            was_learning = level < 0.8 * older or self.count < 3 * WINDOW
            facts = loss, norm, self.usual_norm, level, was_learning, [*event.norms]
            self.outlier = Outlier(self._run.step, self.count, *facts)
        self.calm_passes = 0
        self._drop_anchor(event)
        return True

    def follows_outlier(self) -> bool:
        """Whether the rise came right after an outlier, and so is not the rate's doing."""
        return bool(self.rise and self.outlier and 0 < self.rise.index - self.outlier.index <= WINDOW)

    def has_harmed(self, outlier: Outlier) -> bool:
        if self.rise is not None and self.follows_outlier():
            return (
                self.has_overflowed
                or max(self.level, self.recent[-1]) > outlier.level
                or bool(self.dead(self.rise))
            )
        return self.count - outlier.index >= WINDOW and outlier.has_harmed(self.level, self.start)
