"""`no-update`: backward passes that no step follows, or a step whose learning rate is zero."""

import dataclasses
from collections.abc import Collection, Iterator

from gradvalve.diagnosis.capture import events
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line, counted

_PATIENCE = 4  # Passes or steps. Fewer may be an accumulation or a warm-up that has only begun.
_SPENT = 1e-6  # A rate this far below its peak counts as zero...
_SPENT_SHARE, _SPENT_STEPS = 0.6, 15  # ...if it stays there for this share of the run, and this many steps.
_STEP = "Call optimizer.step() after backward(), and optimizer.zero_grad() after that."


@dataclasses.dataclass
class _Passes:
    """Those of one call of `backward`."""

    first_step: int
    count: int = 0
    waiting: int = 0  # Since an update last moved one of its weights.
    longest_wait: int = 0  # Before an earlier update.
    waiting_since: int = 0
    reads: int = 0  # How many of the waiting passes' gradients the script has looked at.
    first_loss: float | None = None
    last_loss: float | None = None
    # With the count of their nonzero gradients, which may stop once an optimizer has stepped them.
    weights: dict[Weight, int] = dataclasses.field(default_factory=dict)
    stepped: set[Weight] = dataclasses.field(default_factory=set)  # Those that it has.
    after_clearing: int = 0  # How often it was the first to reach weights that are cleared and never stepped.
    is_training: bool = False  # Whether one of those has been in a module in training mode, or in none.


@dataclasses.dataclass
class _Rates:
    """Those of one call of `step`."""

    steps: int = 0
    peak: float = 0.0
    spent_steps: int = 0  # In a row, up to now.
    spent_since: int = 0
    weights: Collection[Weight] = ()


class NoUpdate(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._passes: dict[Stack, _Passes] = {}
        self._rates: dict[Line, _Rates] = {}
        self._cleared: set[Weight] = set()
        self._unread: _Passes | None = None  # The latest, until the script looks at a gradient.

    def on_clear(self, event: events.GradCleared) -> None:
        for weight in event.weights:
            if not weight.is_optimized and weight.holder:
                self._cleared.add(weight)

    def on_read(self, event: events.GradRead) -> None:
        if self._unread is not None:
            self._unread.reads += 1
            self._unread = None

    def on_pass(self, event: events.PassEnded) -> None:
        if (log := self._passes.get(event.stack)) is None:
            log = self._passes[event.stack] = _Passes(self.run.step, first_loss=event.loss)
        if not log.waiting:
            log.waiting_since, log.reads = self.run.step, 0
        self._unread, log.last_loss = log, event.loss
        log.count += 1
        log.waiting += event.accumulates and not event.is_inside_step
        if self._cleared:
            log.after_clearing += not self._cleared.isdisjoint(event.norms)
            self._cleared.clear()
        if self.run.is_examining:
            log.weights = {w: count for w, count in log.weights.items() if w.holder or w.tensor() is not None}
            log.stepped = {weight for weight in log.weights if weight.is_optimized}
        if log.stepped.issuperset(event.norms):
            return
        for weight, norm in event.norms.items():
            if norm and (weight.was_looked_up or weight.unused_updates):
                log.weights[weight] = log.weights.get(weight, 0) + 1
                log.is_training = log.is_training or (weight.is_trained and not weight.is_in_eval_mode)

    def on_step(self, event: events.Stepped) -> None:
        self._after_update(event.rates)
        if not any(event.gradient_norms.values()):
            return
        if not (rate := max(event.rates.values())) and event.optimizer.param_groups[0].get("lr") is None:
            return
        if (log := self._rates.get(event.line)) is None:
            log = self._rates[event.line] = _Rates()
        log.steps += 1
        if rate > log.peak:
            log.peak = rate
        if rate > _SPENT * log.peak:
            log.spent_steps = 0
        else:
            log.spent_since = log.spent_since if log.spent_steps else event.step
            log.spent_steps, log.weights = log.spent_steps + 1, list(event.tensors)

    def on_skipped_step(self, event: events.StepSkipped) -> None:
        for log in self._passes.values():
            log.waiting = 0
            for weight in event.weights:
                log.weights.pop(weight, None)

    def on_hand_update(self, event: events.MovedByHand) -> None:
        self._after_update(event.weights)

    def _after_update(self, weights: Collection[Weight]) -> None:
        for log in self._passes.values():
            if log.waiting and not log.weights.keys().isdisjoint(weights):
                log.longest_wait, log.waiting = max(log.longest_wait, log.waiting), 0

    def conclude(self) -> Iterator[Finding | str]:
        blamed: set[Weight] = set()
        # The pass that is meant for the weights comes first: another may reach them on its way, as a GAN's does.
        for stack, log in sorted(self._passes.items(), key=lambda x: (-x[1].after_clearing, -x[1].waiting)):
            finding = self._lost_update(log, blamed) or self._never_stepped(stack[0], log, blamed)
            if finding := finding or self._no_longer_stepped(stack[0], log):
                yield finding
        for line, rates in self._rates.items():
            if outcome := self._zero_rate(line, rates):
                yield outcome

    def _unmoved(self, log: _Passes, blamed: set[Weight]) -> list[Weight]:
        often = (weight for weight, count in log.weights.items() if count >= _PATIENCE)
        return [
            w for w in often if w.checksum is not None and not (w.has_moved or w.is_optimized or w in blamed)
        ]

    def _lost_update(self, log: _Passes, blamed: set[Weight]) -> Finding | None:
        weights = [weight for weight in self._unmoved(log, blamed) if weight.unused_updates >= _PATIENCE]
        if not weights or (line := weights[0].update_line) is None:
            return None
        blamed.update(weights)
        message = "This computes new values for {names} in a new tensor, which nothing uses. The weights never change."
        fix = "Update in place, under torch.no_grad(): weight -= rate * weight.grad."
        return self.finding("no-update", line, log.first_step, weights, message, fix)

    def _never_stepped(self, line: Line, log: _Passes, blamed: set[Weight]) -> Finding | None:
        weights = [w for w in self._unmoved(log, blamed) if w.holder and not w.is_gradient_used]
        if self.run.has_stepped:  # Another optimizer does, so this one may be waiting for a later phase.
            is_waiting = self.run.was_cut_short and not log.waiting
            weights = [weight for weight in weights if not (is_waiting or weight.is_in_eval_mode)]
        elif not log.is_training or (self.run.was_cut_short and not self.run.step):
            return None
        if not weights or (holder := weights[0].holder) is None:
            return None
        blamed.update(weights)
        whose = (
            "their optimizer" if holder.line is None else f"the optimizer of {holder.line.seen_from(line)}"
        )
        message = (
            f"This gives {{names}} a gradient in {counted(log.weights[weights[0]], 'backward pass')}, but step() "
            f"of {whose} is never called, and they never change."
        )
        # Another optimizer may have ended the step before the first of these passes.
        return self.finding("no-update", line, max(0, log.first_step - 1), weights, message, _STEP)

    def _no_longer_stepped(self, line: Line, log: _Passes) -> Finding | None:
        weights = [weight for weight in log.weights if weight.is_optimized]
        is_long = log.waiting - log.reads > max(2 * _PATIENCE, 3 * log.longest_wait, log.count / 2)
        if not (is_long and log.longest_wait and weights) or any(w.is_gradient_used for w in log.weights):
            return None
        message = (
            f"No step() follows the last {log.waiting:,} of the {log.count:,} backward passes here, so {{names}} "
            "have stopped changing."
        )
        return self.finding("no-update", line, log.waiting_since, weights, message, _STEP)

    def _zero_rate(self, line: Line, log: _Rates) -> Finding | str | None:
        if log.peak == 0 and log.steps >= _PATIENCE and not any(weight.has_moved for weight in log.weights):
            message = f"The learning rate is 0 in all {log.steps:,} steps, so {{names}} never change."
            fix = (
                "Give it a rate above 0. A warm-up from 0 needs scheduler.step() after each optimizer.step()."
            )
        elif log.peak and log.spent_steps >= max(_SPENT_STEPS, _SPENT_SHARE * log.steps):
            fall = f"has fallen from {log.peak:g} to nothing for the last {log.spent_steps:,} of {log.steps:,} steps"
            if self._has_learnt(log.weights):
                return (
                    f"The learning rate of {line} {fall}. The run had learnt by then, and may have converged."
                )
            message = f"The learning rate {fall}, so {{names}} have stopped changing."
            fix = "Count the schedule in calls of scheduler.step(): make it as long as the run, or call it less often."
        else:
            return None
        return self.finding("no-update", line, log.spent_since, log.weights, message, fix)

    def _has_learnt(self, weights: Collection[Weight]) -> bool:
        """Whether a loss of these weights has fallen by half."""
        return any(
            log.last_loss < log.first_loss - 0.5 * abs(log.first_loss)
            for log in self._passes.values()
            if not (log.first_loss is None or log.last_loss is None or log.weights.keys().isdisjoint(weights))
        )
