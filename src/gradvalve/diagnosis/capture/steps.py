"""Watches optimizers and GradScalers, counts the run's steps, and measures what each step did."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve._torch.amp import has_unscaled
from gradvalve._torch.optimizers import in_nested_step, with_closure_wrapped
from gradvalve._torch.patches import Patch
from gradvalve._torch.tensors import node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import (
    GradCleared,
    MovedByHand,
    NonLeafOptimized,
    Overflow,
    Overwrote,
    PassStarting,
    Stepped,
    StepSkipped,
    Unscaled,
)
from gradvalve.diagnosis.capture.graph import call_of
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight

# After this many backward passes with no step, each further pass counts as a step.
_LONGEST_ACCUMULATION = 256
_MOST_CLEARINGS = 8  # So it does before the first step, once the gradients have been cleared this often.
# The squares of gradients below this cannot overflow a 32-bit state.
_SAFE_GRADIENT = 1e15
_STATE_CHECK_PERIOD = 16  # In steps, while the gradients are that small.


class StepWatcher:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._run = watch, watch.run
        self._steps_of: WeakIdDict[int] = WeakIdDict()  # The number of each optimizer's next step.
        self._calls_of: WeakIdDict[int] = WeakIdDict()
        # A sample of each weight, from before the optimizer's step that is under way.
        self._samples: WeakIdDict[dict[Weight, Tensor]] = WeakIdDict()
        self._gradient_norms: dict[Weight, float] = {}
        self._unstepped: set[Weight] = set()  # Those with a gradient that no optimizer has ever stepped.
        self.is_in_closure = False
        self._passes_since_step = self._clearings_since_step = self._last_cleared_pass = 0
        watch.subscribe(self)
        self._had_bad_pass = False  # Whether a pass for the latest or the coming step was not finite.

    def before_pass(self, accumulates: bool) -> None:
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

    def _number_of_step(self, optimizer: Optimizer) -> int:
        if (taken := self._steps_of.get(optimizer)) is not None:
            return taken
        # The first passes may have been counted as steps, and an optimizer may be new in each step.
        shares_first_step = self._run.step == 1 and bool(self._steps_of)
        return 0 if shares_first_step or not self._run.step_calls else self._run.step

    def _count_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step ends when the first of them has taken it."""
        run, taken = self._run, self._number_of_step(optimizer)
        run.step = run.step if run.step_calls else 0
        self._steps_of[optimizer], run.step = taken + 1, max(run.step, taken + 1)
        run.step_calls += 1
        self._passes_since_step = 0
        self._watch.pace.after_step(self._watch.lineages.is_on)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        watch = self._watch
        if not watch.is_open or in_nested_step(optimizer):
            return None
        if self._run.step_calls and self._steps_of.get(optimizer, 0) >= self._run.step:
            watch.stop_if_done()
        watch.guarded(self._begin, optimizer)
        watch.is_stepping, watch.stepper = True, weakref.ref(optimizer)
        if not self._run.is_examining:
            watch.mode.take_out()
        return with_closure_wrapped(args, kwargs, lambda inner: functools.partial(self._call_closure, inner))

    def _call_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._watch.is_stepping, self.is_in_closure = False, True
        self._watch.mode.put_back()
        try:
            result = closure(*args, **kwargs)
        finally:
            self.is_in_closure = False
        self._watch.is_stepping = True
        return result

    def _begin(self, optimizer: Optimizer) -> None:
        run, weights = self._run, self._run.weights.of_optimizer(optimizer)
        if new := [weight for weight in weights if not weight.is_optimized]:
            run.weights.holder_of(optimizer)
            run.weights.look_up(new)
        for weight in new:
            weight.is_optimized = True
            _has_changed(weight)
        run.step = run.step if run.step_calls else 0
        if run.is_examining:
            samples = ((weight, measure.sample(weight.tensor())) for weight in weights)
            self._samples[optimizer] = {weight: x.clone() for weight, x in samples if x is not None}

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._watch.is_open and not in_nested_step(optimizer):
            self._watch.is_stepping = False
            self._watch.mode.put_back()
            self._watch.guarded(self._end, optimizer)
            self._watch.guarded(self._count_step, optimizer)

    def _end(self, optimizer: Optimizer) -> None:
        run, rates, tensors = self._run, {}, {}
        for group in optimizer.param_groups:
            rate = float(group.get("lr") or 0)
            for tensor in group["params"]:
                rates[weight := run.weights.of(tensor)] = rate
                if tensor.grad is not None:
                    tensors[weight] = tensor
        sizes = measure.norms([*tensors.values(), *(tensor.grad for tensor in tensors.values())])
        bad = [weight for weight, size in zip(tensors, sizes, strict=False) if measure.is_bad(size)]
        used = {w: size for w, size in zip(tensors, sizes[len(tensors) :], strict=True) if size is not None}
        norms = {w: self._gradient_norms.pop(w) for w in rates if w in self._gradient_norms}
        overflow = None if run.weights_are_nonfinite else self._overflow(optimizer, tensors, bad, norms)
        run.has_stepped = True
        run.weights_are_nonfinite |= overflow is not None and overflow.is_in_weights
        before, changes = self._samples.pop(optimizer, {}), {}
        for weight in rates:
            if not weight.has_moved and (weight in tensors or before):
                _has_changed(weight)
        for weight, tensor in (
            tensors.items() if before and not (overflow or run.weights_are_nonfinite) else ()
        ):
            old, now = before.get(weight), measure.sample(tensor)
            if now is not None and old is not None and (now.shape, now.dtype) == (old.shape, old.dtype):
                changes[weight] = old, now, measure.norm_of_values(now - old)
        unreached = _count_unreached(rates)
        self._watch.lineages.after_step(unreached)
        line, had_gradient = self._watch.frames.user_line(), any(norms.values())
        step = self._number_of_step(optimizer)
        event = Stepped(
            optimizer, line, tensors, unreached, had_gradient, rates, overflow, used, changes, step
        )
        self._watch.emit(event)

    def _overflow(
        self, optimizer: Optimizer, tensors: dict[Weight, Any], weights: list[Weight], norms: dict
    ) -> Overflow | None:
        """`weights` are those that are not finite."""
        calls = self._calls_of[optimizer] = self._calls_of.get(optimizer, 0) + 1
        is_half = any(x.dtype is torch.float16 for x in tensors.values())
        is_risky = is_half or not all(norms.get(weight, 0) < _SAFE_GRADIENT for weight in tensors)
        keys = {}
        if weights or is_risky or calls % _STATE_CHECK_PERIOD == 1:
            keys = {w: key for w, x in tensors.items() if (key := _bad_state(optimizer.state.get(x), x))}
        if not (affected := weights or list(keys)):
            return None
        bad = [tensors[weight].grad for weight in affected if not measure.is_finite(tensors[weight].grad)]
        source = self._watch.nan_sources.of(bad[0]) if bad else None
        key = next(iter(keys.values()), None)
        return Overflow(affected, bool(weights), key, self._had_bad_pass, bool(bad), source)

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

    @contextlib.contextmanager
    def watch_scalers(self) -> Iterator[None]:
        watch, run = self._watch, self._run
        originals = {name: getattr(GradScaler, name) for name in ("scale", "get_scale", "unscale_", "step")}

        def emit(kind: type, optimizer: Optimizer) -> None:
            watch.guarded(lambda: watch.emit(kind(run.weights.of_optimizer(optimizer))))

        def note_unscaling(scaler: GradScaler, optimizer: Optimizer) -> None:
            if scaler.is_enabled() and run.scale is not None and not has_unscaled(scaler, optimizer):
                emit(Unscaled, optimizer)

        def scale(scaler: GradScaler, outputs: Any) -> Any:
            result = originals["scale"](scaler, outputs)
            if scaler.is_enabled():
                run.scale, run.knows_scale = originals["get_scale"](scaler), False
            return result

        def get_scale(scaler: GradScaler) -> float:
            run.knows_scale = True
            return originals["get_scale"](scaler)

        def unscale_(scaler: GradScaler, optimizer: Optimizer) -> None:
            note_unscaling(scaler, optimizer)
            with watch.paused():
                originals["unscale_"](scaler, optimizer)

        def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            note_unscaling(scaler, optimizer)  # A fused optimizer unscales without a call of `unscale_`.
            calls = run.step_calls
            result = originals["step"](scaler, optimizer, *args, **kwargs)
            if run.step_calls == calls:
                emit(StepSkipped, optimizer)
                watch.guarded(self._count_step, optimizer)
            return result

        wrappers: list[Any] = [scale, get_scale, unscale_, step]
        with contextlib.ExitStack() as patches:
            for (name, original), wrapper in zip(originals.items(), wrappers, strict=True):
                patches.enter_context(Patch(GradScaler, name, functools.wraps(original)(wrapper)))
            yield


def _has_changed(weight: Weight) -> bool:
    """Whether its value differs from that at the last call."""
    before, now = weight.checksum, measure.checksum(weight.tensor())
    has_changed = before is not None and now is not None and now != before
    weight.checksum = before if now is None else now
    weight.has_moved |= has_changed
    return has_changed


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
