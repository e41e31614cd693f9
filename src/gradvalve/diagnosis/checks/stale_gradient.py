"""`stale-gradient`: a step uses gradients that an earlier one has used, or `zero_grad` discards some that none has."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Any

from gradvalve.diagnosis.capture import events, measure
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line, counted

# It must be the loop's habit: a skipped batch, or the remainder of an epoch, is no fault.
_SHARE, _TIMES = 0.4, 2
_LONGEST_ACCUMULATION = 256
_NOWHERE = Line("", 0)
_CLEAR_FIRST = (
    "Call optimizer.zero_grad() once for each step: before the first backward(), or right after step()."
)


@dataclasses.dataclass
class _Tally:
    """How often something went wrong, out of how many chances."""

    chances: int = 0
    times: int = 0
    line: Line = _NOWHERE
    first_step: int = 0
    weights: Collection[Weight] = ()

    def add(self, line: Line, step: int, weights: Collection[Weight]) -> None:
        if not self.times:
            self.line, self.first_step, self.weights = line, step, weights
        self.times += 1

    @property
    def is_habit(self) -> bool:
        return self.times >= max(_TIMES, _SHARE * self.chances)


@dataclasses.dataclass(eq=False)
class _OpenPass:
    """A backward pass whose gradients nothing has used yet."""

    stack: Stack
    reached: Collection[Weight]
    kept: set[Weight]  # The trained weights whose `.grad` still holds its gradient.


class StaleGradient(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._open: deque[_OpenPass] = deque(maxlen=_LONGEST_ACCUMULATION)
        self._read: set[Weight] = set()  # Since the last backward pass.
        self._used: dict[Weight, float] = {}  # The norm of each `.grad` that an update has used.
        self._carried: set[Weight] = set()  # Those of them that were unchanged when the next pass began.
        self._added_at: dict[Weight, Line] = {}  # The pass that has then added to them.
        self._cleared_at: dict[Weight, Line] = {}  # Since the last pass that reached them.
        # The pass that ran through each of these on its way to weights that another optimizer has since stepped.
        self._passed_through: dict[Weight, Stack] = {}
        self._discards: dict[Stack, _Tally] = {}  # By the call of backward.
        self._accumulating: set[Stack] = set()  # The calls of which one update has used several passes.
        self._deferring: set[Line] = set()  # The calls of `step()` that have left every weight as it was.
        self._repeating: set[Line] = set()  # And those that call their closure several times.
        self._discarded_since_update: set[Stack] = set()
        self._updates_after_discard: Counter[Stack] = Counter()
        self._for_analysis: set[Stack] = set()  # The calls that may have a purpose other than training.
        # By the line of `step()`, which is None for updates by hand.
        self._reuses: dict[Line | None, _Tally] = defaultdict(_Tally)
        self._empty_steps: dict[Line, _Tally] = defaultdict(_Tally)
        self._mixed_steps: dict[Line, _Tally] = defaultdict(_Tally)

    def on_pass_starting(self, event: events.PassStarting) -> None:
        # A gradient that the script has scaled since, as for a momentum of its own, is kept on purpose.
        for weight in list(self._used):
            norm = None if weight.is_in_other_hands else self._used.pop(weight, None)
            if norm and math.isclose(_gradient_norm(weight), norm, rel_tol=1e-4):
                self._carried.add(weight)
        self._read.clear()

    def on_pass(self, event: events.PassEnded) -> None:
        if not event.accumulates:
            return
        trained = {w for w, norm in event.norms.items() if norm and (w.holder or w.has_moved)}
        for weight in self._carried & trained if self._carried else ():
            self._added_at.setdefault(weight, event.stack[0])
        _forget(self._cleared_at, trained)
        if trained and event.is_finite and not event.is_inside_step:
            if (tally := self._discards.get(event.stack)) is None:
                tally = self._discards[event.stack] = _Tally()
                has_other_leaves = not all(weight.is_trained for weight in event.norms)
                if event.is_hooked or has_other_leaves or all(w.is_in_eval_mode for w in trained):
                    self._for_analysis.add(event.stack)
            tally.chances += 1
            self._open.append(_OpenPass(event.stack, event.norms, trained))

    def on_read(self, event: events.GradRead) -> None:
        self._read.add(event.weight)
        if self._open:
            self._close([one for one in self._open if event.weight in one.reached])

    def on_clear(self, event: events.GradCleared) -> None:
        cleared = set(event.weights)
        _forget(self._used, cleared)
        if self._added_at or self._passed_through or self._carried:
            _forget(self._added_at, cleared)
            _forget(self._passed_through, cleared)
            self._carried -= cleared
        for weight in cleared:
            if weight.holder and weight not in self._cleared_at:
                self._cleared_at[weight] = event.line
        for one in list(self._open) if self._open else ():
            one.kept -= cleared
            if not one.kept:
                self._open.remove(one)
                self._discards[one.stack].add(event.line, self.run.step, list(one.reached))
                self._discarded_since_update.add(one.stack)

    def on_step(self, event: events.Stepped) -> None:
        if self.run.is_examining:
            self._look_for_side_gradients(event)
            # An optimizer may accumulate by itself, and apply the sum only in some of its steps.
            has_stood_still = event.changes and not any(change for _, _, change in event.changes.values())
            if has_stood_still and any(event.rates.values()) and any(event.gradient_norms.values()):
                self._deferring.add(event.line)
        self._after_update(event.line, event.rates, event.gradient_norms)
        if event.unreached and not any(weight.was_reached for weight in event.rates):
            self._open.clear()  # They were meant for this step, and a cut in the graph has sent them elsewhere.
        tally = self._empty_steps[event.line]
        tally.chances += 1
        if event.had_gradient and not any(event.gradient_norms.values()):
            cleared = [w for w in event.rates if w.was_reached and w in self._cleared_at]
            if cleared:
                tally.add(self._cleared_at[cleared[0]], self.run.step, cleared)

    def _look_for_side_gradients(self, event: events.Stepped) -> None:
        """A generator's loss leaves gradients in the critic, which must be cleared before the critic's own pass."""
        own = [one for one in self._open if not one.kept.isdisjoint(event.rates)]
        side = {w: self._passed_through.pop(w) for w in event.rates if w in self._passed_through}
        tally = self._mixed_steps[event.line]
        tally.chances += 1
        if side and own and not any(one.stack in side.values() for one in own):
            tally.add(own[0].stack[0], event.step, list(side))
        for one in own:
            # An examined pass lists its leaves in the order that it reaches them, so the first is nearest the loss.
            if next(iter(one.reached)) in (left := one.kept.difference(event.rates)):
                self._passed_through.update(dict.fromkeys(left, one.stack))

    def on_skipped_step(self, event: events.StepSkipped) -> None:
        self._close([one for one in self._open if not one.kept.isdisjoint(event.weights)])

    def on_repeated_closure(self, event: events.ClosureRepeated) -> None:
        self._repeating.add(event.line)
        self._after_update(event.line, event.weights, {w: _gradient_norm(w) for w in event.weights})

    def on_hand_update(self, event: events.MovedByHand) -> None:
        if weights := self._read.intersection(event.weights):
            self._after_update(None, weights, {weight: _gradient_norm(weight) for weight in weights})

    def _after_update(self, line: Line | None, held: Collection[Weight], norms: dict[Weight, float]) -> None:
        if len(self._open) > 1:
            self._close(used := [one for one in self._open if not one.kept.isdisjoint(held)])
            self._accumulating.update(a.stack for a, b in itertools.pairwise(used) if a.stack == b.stack)
        elif self._open and not self._open[0].kept.isdisjoint(held):
            self._open.clear()
        if self._discarded_since_update:
            self._updates_after_discard.update(self._discarded_since_update)
            self._discarded_since_update.clear()
        tally = self._reuses[line]
        tally.chances += 1
        if self._added_at and (stale := [w for w, norm in norms.items() if norm and w in self._added_at]):
            tally.add(self._added_at[stale[0]], self.run.step, stale)
            _forget(self._added_at, set(stale))
        if self._carried:
            self._carried.difference_update(norms)
        self._used.update(norms)

    def _close(self, used: list[_OpenPass]) -> None:
        for one in used:
            self._open.remove(one)

    def conclude(self) -> Iterator[Finding]:
        found: dict[Line, tuple[_Tally, str, str]] = {}
        for step, tally in self._empty_steps.items():
            if tally.times >= max(1, tally.chances - 1):
                message = (
                    f"This clears the gradients of {{names}} after backward() and before the step() on "
                    f"{step.seen_from(tally.line)}, which is left with nothing to apply."
                )
                found.setdefault(tally.line, (tally, message, _CLEAR_FIRST))
        for stack, tally in self._discards.items() if self._reuses else ():
            if self._is_wasteful(stack, tally):
                message = (
                    f"This discards the gradients of {tally.times:,} of the {tally.chances:,} backward passes on "
                    f"{stack[0].seen_from(tally.line)} before any step has used them, so {{names}} learn "
                    "nothing from those."
                )
                found.setdefault(tally.line, (tally, message, _CLEAR_FIRST))
        for update, tally in self._reuses.items():
            if tally.is_habit and update not in self._deferring:
                message = (
                    "This adds to gradients of {names} that an update has used already, and the next one applies "
                    f"the sum. That happens in {tally.times:,} of {counted(tally.chances, 'update')}."
                )
                fix = _CLEAR_FIRST if update else "Set each weight's .grad to None after its update."
                if update in self._repeating:
                    fix = "Call optimizer.zero_grad() at the start of the closure, which each step runs several times."
                found.setdefault(tally.line, (tally, message, fix))
        for tally in self._mixed_steps.values():
            if tally.is_habit and not any(other.is_habit for other in self._reuses.values()):
                message = (
                    "This adds to gradients that {names} still have from another loss, which passed through them "
                    "to train other weights. Their step applies the sum."
                )
                found.setdefault(
                    tally.line, (tally, message, "Call their zero_grad() right before this pass.")
                )
        for line, (tally, message, fix) in found.items():
            # The cause is there from the step before the first one that shows it.
            yield self.finding(
                "stale-gradient", line, max(0, tally.first_step - 1), tally.weights, message, fix
            )

    def _is_wasteful(self, stack: Stack, tally: _Tally) -> bool:
        if not tally.is_habit or (stack in self._accumulating and 2 * tally.times <= tally.chances):
            return False
        if tally.chances - tally.times > sum(one.stack == stack for one in self._open):
            return True  # Steps use the other passes of this call, so it is there to train.
        return stack not in self._for_analysis and self._updates_after_discard[stack] >= max(
            3, self.run.step / 2
        )


def _forget(table: dict[Weight, Any], weights: set[Weight]) -> None:
    if weights.issuperset(table):
        table.clear()
    else:
        for weight in weights:
            table.pop(weight, None)


def _gradient_norm(weight: Weight) -> float:
    return measure.norm(getattr(weight.tensor(), "grad", None)) or 0.0
