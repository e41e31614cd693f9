"""Watches optimizers, counts the run's steps, and measures what each step did."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.backward import running_node
from gradvalve._torch.optimizers import in_nested_step, with_closure_wrapped
from gradvalve._torch.patches import Patch
from gradvalve._torch.tensors import node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import (
    ClosureRepeated,
    GradCleared,
    MovedByHand,
    NonLeafOptimized,
    Overflow,
    Overwrote,
    PassStarting,
    Stepped,
)
from gradvalve.diagnosis.capture.graph import call_of
from gradvalve.diagnosis.capture.scalers import watch_scalers
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight

# After this many backward passes with no step, each further pass counts as a step.
_LONGEST_ACCUMULATION = 256
_MOST_CLEARINGS = 8  # So it does before the first step, once the gradients have been cleared this often.
# The squares of gradients below this cannot overflow a 32-bit state.
_SAFE_GRADIENT = 1e15
_STATE_CHECK_PERIOD = 32  # In steps, while the gradients are that small.


@dataclasses.dataclass
class _Stepper:
    """The state that is kept for one optimizer."""

    next_step: int | None = None
    calls: int = 0
    is_under_way: bool = False  # It stays set if the step raises.
    has_called_closure: bool = False  # In that step.
    # Whether its `step` has called that of its base class, which runs the hooks again.
    calls_super: bool = False
    # A sample of each weight, from before the step that is under way.
    samples: dict[Weight, Tensor] = dataclasses.field(default_factory=dict)


class StepWatcher:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._run = watch, watch.run
        self._steppers: WeakIdDict[_Stepper] = WeakIdDict(weakref.ref)
        self._gradient_norms: dict[Weight, float] = {}
        self._unstepped: set[Weight] = set()  # Those with a gradient that no optimizer has ever stepped.
        self.is_in_closure = False
        self._passes_since_step = self._clearings_since_step = self._last_cleared_pass = 0
        watch.subscribe(self)
        self._had_bad_pass = False  # Whether a pass for the latest or the coming step was not finite.

    def before_pass(self, accumulates: bool) -> None:
        if self._unstepped:
            self.look_for_hand_updates()
        if accumulates:
            self._watch.emit(PassStarting())

    def look_for_hand_updates(self) -> None:
        waiting = [weight for weight in self._unstepped if not weight.is_optimized]
        self._unstepped = {weight for weight in waiting if weight.tensor() is not None}
        if moved := [weight for weight in waiting if _has_changed(weight)]:
            self._unstepped.difference_update(moved)
            self._watch.emit(MovedByHand(moved))

    def count_pass(self, norms: dict[Weight, float], is_bad: bool) -> None:
        run = self._run
        for weight, norm in norms.items():
            if weight.was_looked_up:
                self._gradient_norms[weight] = norm
                if not weight.is_optimized and weight not in self._unstepped:
                    _has_changed(weight)
                    self._unstepped.add(weight)
        self._had_bad_pass = is_bad or (self._had_bad_pass and self._passes_since_step > 0)
        run.passes += 1
        self._passes_since_step += 1
        has_optimizer = run.step_calls or run.weights.saw_optimizer
        if (
            not has_optimizer
            or self._passes_since_step > _LONGEST_ACCUMULATION
            or self._is_not_accumulating()
        ):
            run.step += 1
            self._watch.pace.after_step(self._watch.lineages.is_on)

    def _is_not_accumulating(self) -> bool:
        return self._clearings_since_step > _MOST_CLEARINGS and not self._run.step_calls

    def on_clear(self, event: GradCleared) -> None:
        self._clearings_since_step += self._last_cleared_pass != self._run.passes
        self._last_cleared_pass = self._run.passes

    def on_write(self, event: Overwrote) -> None:
        if event.name == "data=" and (weight := self._run.weights.of(event.tensor)).was_reached:
            weight.has_moved = True

    def _stepper_of(self, optimizer: Optimizer) -> _Stepper:
        return self._steppers.get(optimizer) or self._steppers.setdefault(optimizer, _Stepper())

    def _number_of_step(self, stepper: _Stepper) -> int:
        if stepper.next_step is not None:
            return stepper.next_step
        # The first passes may have been counted as steps, and an optimizer may be new in each step.
        shares_first_step = self._run.step == 1 and any(x.next_step for _, x in self._steppers.items())
        return 0 if shares_first_step or not self._run.step_calls else self._run.step

    def _count_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step ends when the first of them has taken it."""
        run, stepper = self._run, self._stepper_of(optimizer)
        stepper.next_step = self._number_of_step(stepper) + 1
        run.step = max(run.step if run.step_calls else 0, stepper.next_step)
        run.step_calls += 1
        self._passes_since_step = 0
        self._watch.pace.after_step(self._watch.lineages.is_on)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        watch, run, stepper = self._watch, self._run, self._stepper_of(optimizer)
        if not watch.is_open:
            return None
        if stepper.is_under_way and in_nested_step(optimizer):
            stepper.calls_super = True
            return None
        if run.step_calls and (stepper.next_step or 0) >= run.step:
            watch.stop_if_done()
        if run.is_examining or not stepper.calls:
            watch.guarded(self._begin, optimizer, stepper)
        if stepper.calls and not watch.lineages.is_on:
            watch.mode.take_out()
        watch.is_stepping = stepper.is_under_way = True
        watch.stepper = weakref.ref(optimizer)
        if len(args) == 1 and not kwargs:
            return None
        stepper.has_called_closure = False
        return with_closure_wrapped(
            args, kwargs, lambda closure: functools.partial(self._call_closure, optimizer, closure)
        )

    def _call_closure(
        self, optimizer: Optimizer, closure: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if (stepper := self._stepper_of(optimizer)).has_called_closure:
            self._watch.guarded(self._before_repeat, optimizer)
        stepper.has_called_closure = True
        self._watch.is_stepping, self.is_in_closure = False, True
        self._watch.mode.put_back()
        try:
            result = closure(*args, **kwargs)
        finally:
            self.is_in_closure = False
        self._watch.is_stepping = True
        return result

    def _before_repeat(self, optimizer: Optimizer) -> None:
        line, weights = self._watch.frames.user_line(), self._run.weights.of_optimizer(optimizer)
        self._watch.emit(ClosureRepeated(line, weights))

    def _begin(self, optimizer: Optimizer, stepper: _Stepper) -> None:
        run, weights = self._run, self._run.weights.of_optimizer(optimizer)
        self._meet(optimizer, weights)
        run.step = run.step if run.step_calls else 0
        if run.is_examining:
            samples = ((weight, measure.sample(weight.tensor())) for weight in weights)
            stepper.samples = {weight: x.clone() for weight, x in samples if x is not None}

    def _meet(self, optimizer: Optimizer, weights: Iterable[Weight]) -> None:
        if new := [weight for weight in weights if not weight.is_optimized]:
            self._run.weights.holder_of(optimizer)
            self._run.weights.look_up(new)
        for weight in new:
            weight.is_optimized = True
            _has_changed(weight)

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        watch, stepper = self._watch, self._stepper_of(optimizer)
        # The doctor may have begun to watch in the middle of this step.
        if watch.is_open and stepper.is_under_way and not (stepper.calls_super and in_nested_step(optimizer)):
            watch.is_stepping = stepper.is_under_way = False
            watch.guarded(self._end, optimizer, stepper)
            watch.mode.put_back()
            self._count_step(optimizer)

    def _end(self, optimizer: Optimizer, stepper: _Stepper) -> None:
        run, rates, tensors, gradients, unsettled = self._run, {}, {}, [], []
        for group in optimizer.param_groups:
            rate = float(group.get("lr") or 0)
            for tensor in group["params"]:
                rates[weight := run.weights.of(tensor)] = rate
                if (gradient := tensor.grad) is not None:
                    tensors[weight] = tensor
                    gradients.append(gradient)
                if not (weight.has_moved and weight.was_reached and weight.is_optimized):
                    unsettled.append(weight)
        stepper.calls += 1
        sizes = measure.norms([*tensors.values(), *gradients])
        used = {w: size for w, size in zip(tensors, sizes[len(tensors) :], strict=True) if size is not None}
        norms = [self._gradient_norms.pop(weight, 0.0) for weight in rates]
        overflow = None
        if not run.weights_are_nonfinite:
            bad = [weight for weight, size in zip(tensors, sizes, strict=False) if measure.is_bad(size)]
            is_risky = not sum(norms) < _SAFE_GRADIENT or torch.float16 in [x.dtype for x in gradients]
            if bad or is_risky or stepper.calls % _STATE_CHECK_PERIOD == 1:
                overflow = self._overflow(optimizer, tensors, bad)
                run.weights_are_nonfinite = overflow is not None and overflow.is_in_weights
        run.has_stepped = True
        before, stepper.samples = stepper.samples, {}
        changes = _changes(before, tensors) if before and not (overflow or run.weights_are_nonfinite) else {}
        unreached = []
        if unsettled:
            self._meet(optimizer, unsettled)
            for weight in unsettled:
                if not weight.has_moved and (weight in tensors or before):
                    _has_changed(weight)
            unreached = _count_unreached(unsettled)
        if unreached or self._watch.lineages.is_on:
            self._watch.lineages.after_step(unreached)
        line, step = self._watch.frames.user_line(), self._number_of_step(stepper)
        event = Stepped(optimizer, line, tensors, unreached, any(norms), rates, overflow, used, changes, step)
        self._watch.emit(event)

    def _overflow(
        self, optimizer: Optimizer, tensors: dict[Weight, Any], bad: list[Weight]
    ) -> Overflow | None:
        """`bad` are the weights that are not finite."""
        keys = {w: key for w, x in tensors.items() if (key := _bad_state(optimizer.state.get(x), x))}
        if not (affected := bad or list(keys)):
            return None
        gradients = [tensors[w].grad for w in affected if not measure.is_finite(tensors[w].grad)]
        source = self._watch.nan_sources.of(gradients[0]) if gradients else None
        key = next(iter(keys.values()), None)
        # A step from a hook comes before the end of the pass that has made its gradient.
        is_from_pass = self._had_bad_pass or (
            bool(gradients) and source is None and running_node() is not None
        )
        return Overflow(affected, bool(bad), key, is_from_pass, bool(gradients), source)

    def watch_new_optimizers(self) -> Patch:
        watch, original = self._watch, Optimizer.add_param_group

        def note(optimizer: Optimizer, group: Any) -> None:
            line = watch.frames.user_line()
            if optimizer.param_groups and optimizer.param_groups[-1] is group:
                watch.weights.holder_of(optimizer, line)
            elif isinstance(group, dict) and isinstance(tensors := group.get("params"), list):
                refused = (node_of(x) for x in tensors if isinstance(x, Tensor) and not x.retains_grad)
                if (node := next(filter(None, refused), None)) is not None:
                    watch.emit(NonLeafOptimized(line, call_of(node)))

        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, param_group: Any) -> None:
            try:
                original(optimizer, param_group)
            finally:
                if watch.is_open:
                    watch.guarded(note, optimizer, param_group)

        return Patch(Optimizer, "add_param_group", add_param_group)

    def watch_scalers(self) -> contextlib.AbstractContextManager[None]:
        return watch_scalers(self._watch, self._count_step)


def _has_changed(weight: Weight) -> bool:
    """Whether its value differs from that at the last call."""
    before, now = weight.checksum, measure.checksum(weight.tensor())
    has_changed = before is not None and now is not None and now != before
    weight.checksum = before if now is None else now
    weight.has_moved |= has_changed
    return has_changed


def _changes(before: dict[Weight, Tensor], tensors: dict[Weight, Tensor]) -> dict[Weight, Any]:
    changes = {}
    for weight, tensor in tensors.items():
        old, now = before.get(weight), measure.sample(tensor)
        if now is not None and old is not None and (now.shape, now.dtype) == (old.shape, old.dtype):
            now = now.contiguous()
            changes[weight] = old, now, (change := measure.norm_of_values(now - old))
            weight.has_moved |= change > 0
    return changes


def _count_unreached(weights: Iterable[Weight]) -> list[Weight]:
    """The trainable weights that no gradient has ever reached. Adds this step to their counts."""
    unreached = []
    for weight in weights:
        if not weight.was_reached and (tensor := weight.tensor()) is not None and tensor.requires_grad:
            # The script may write its gradients by hand.
            weight.was_reached = bool(measure.norm(tensor.grad))
            if not weight.was_reached:
                weight.steps_unreached += 1
                unreached.append(weight)
    return unreached


def _bad_state(state: Any, weight: Tensor) -> str | None:
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, Tensor) and (value.ndim or not weight.ndim) and not measure.is_finite(value):
            return str(key)
    return None
