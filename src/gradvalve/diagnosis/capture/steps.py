"""Watches optimizers and GradScalers, counts the run's steps, and measures what each step did."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve._torch.amp import has_unscaled
from gradvalve._torch.optimizers import in_nested_step, with_closure_wrapped
from gradvalve._torch.patches import Patch
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Overflow, Run, Stepped, StepSkipped, Unscaled
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight

# After this many backward passes with no step, each further pass counts as a step.
_LONGEST_ACCUMULATION = 256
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
        self._passes_since_step = 0
        self._had_bad_pass = False  # Whether a pass for the latest or the coming step was not finite.

    def count_pass(self, leaves: list[Vertex], is_bad: bool) -> None:
        run = self._run
        self._gradient_norms.update(gradient_norms(leaves, run))
        self._had_bad_pass = is_bad or (self._had_bad_pass and self._passes_since_step > 0)
        run.passes += 1
        self._passes_since_step += 1
        has_optimizer = run.step_calls or run.weights.saw_optimizer
        run.step += not has_optimizer or self._passes_since_step > _LONGEST_ACCUMULATION

    def _count_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step ends when the first of them has taken it."""
        run, taken = self._run, self._steps_of.get(optimizer)
        if taken is None:
            # The first passes may have been counted as steps, and an optimizer may be new in each step.
            run.step = run.step if run.step_calls else 0
            shares_first_step = run.step == 1 and bool(self._steps_of)
            taken = 0 if shares_first_step else run.step
        self._steps_of[optimizer], run.step = taken + 1, max(run.step, taken + 1)
        run.step_calls += 1
        self._passes_since_step = 0

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        watch = self._watch
        if not watch.is_open or in_nested_step(optimizer):
            return None
        if self._run.step_calls and self._steps_of.get(optimizer, 0) >= self._run.step:
            watch.stop_if_done()
        watch.guarded(self._begin, optimizer)
        watch.is_stepping = True
        return with_closure_wrapped(args, kwargs, lambda inner: functools.partial(self._call_closure, inner))

    def _call_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._watch.is_stepping = False
        result = closure(*args, **kwargs)
        self._watch.is_stepping = True
        return result

    def _begin(self, optimizer: Optimizer) -> None:
        run, weights = self._run, self._run.weights.of_optimizer(optimizer)
        for weight in weights:
            weight.is_optimized = True
        run.weights.look_up(weights)
        run.weights.saw_optimizer = True
        run.step = run.step if run.step_calls else 0
        samples = ((weight, measure.sample(weight.tensor())) for weight in weights)
        self._samples[optimizer] = {weight: x.clone() for weight, x in samples if x is not None}

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._watch.is_open and not in_nested_step(optimizer):
            self._watch.is_stepping = False
            self._watch.guarded(self._end, optimizer)
            self._watch.guarded(self._count_step, optimizer)

    def _end(self, optimizer: Optimizer) -> None:
        run, groups = self._run, optimizer.param_groups
        rates = {run.weights.of(x): float(group.get("lr") or 0) for group in groups for x in group["params"]}
        tensors = {w: x for w in rates if (x := w.tensor()) is not None and x.grad is not None}
        norms = {w: self._gradient_norms.pop(w) for w in rates if w in self._gradient_norms}
        overflow = None if run.weights_are_nonfinite else self._overflow(optimizer, tensors, norms)
        run.has_stepped = True
        run.weights_are_nonfinite |= overflow is not None and overflow.is_in_weights
        before, changes = self._samples.pop(optimizer, {}), {}
        for weight, tensor in () if overflow or run.weights_are_nonfinite else tensors.items():
            old, now = before.get(weight), measure.sample(tensor)
            if now is not None and old is not None and (now.shape, now.dtype) == (old.shape, old.dtype):
                changes[weight] = old, now, measure.norm_of_values(now - old)
        unreached = _count_unreached(rates)
        self._watch.lineages.after_step(unreached)
        line, had_gradient = self._watch.frames.user_line(), any(norms.values())
        self._watch.emit(Stepped(optimizer, line, tensors, unreached, had_gradient, rates, overflow, changes))

    def _overflow(self, optimizer: Optimizer, tensors: dict[Weight, Any], norms: dict) -> Overflow | None:
        calls = self._calls_of[optimizer] = self._calls_of.get(optimizer, 0) + 1
        weights = [weight for weight, tensor in tensors.items() if not measure.is_finite(tensor)]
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


def gradient_norms(leaves: list[Vertex], run: Run) -> dict[Weight, float]:
    """The unscaled norm of the gradient of each weight that has a name."""
    norms = ((leaf.weight, leaf.sent[0]) for leaf in leaves)
    return {w: norm / (run.scale or 1) for w, norm in norms if w and w.was_looked_up and norm is not None}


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
