"""Sees every PyTorch call of the forward pass, and records its line on the autograd node that it makes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradvalve._torch import watching
from gradvalve._torch.backward import saving_hooks
from gradvalve._torch.nodes import info_of
from gradvalve._torch.parallel import is_gathering
from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import events
from gradvalve.diagnosis.capture.backlog import Call
from gradvalve.diagnosis.capture.clipping import ClipWatcher
from gradvalve.diagnosis.capture.grad_uses import GradUses
from gradvalve.diagnosis.capture.graph import ForwardCall, label
from gradvalve.diagnosis.capture.lineage import ESCAPES
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.capture.nan_reasons import Reason, why_computed
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.stops import FINITE_TESTS, StopWatcher
from gradvalve.diagnosis.capture.tensor_hooks import TensorHook
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.zeros import zeroing_call
from gradvalve.masks.passes import track_masks
from gradvalve.nn.direction import FusedDirection

_COMPUTING_PROPERTIES = {"data", "grad", "T", "mT", "H", "mH", "real", "imag"}
_OPERATORS = {"truediv": "div", "rtruediv": "div", "itruediv": "div", "rdiv": "div", "getitem": "indexing"}
_OPERATORS |= {side + name: name for side in "ri" for name in ("add", "sub", "mul", "pow", "matmul")}
_WRITING = {"setitem", "data="}
# While an old graph lives, autograd expects its leaves to keep their shapes. These calls can change them.
_RESHAPING = {"data=", "set", "resize", "resize_as"}
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod")}
_FLAG_SETTERS = {"requires_grad_", "detach_", "share_memory_"}
_GRAD_ATTRIBUTE = {"grad", "grad="}
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook"}
_URGENT = {*_WRITING, *_HOOKING, *FINITE_TESTS, "retain_grad", "grad"}  # These are never left for later.


@functools.lru_cache(maxsize=4096)
def _name_of(function: Any) -> str:
    """The operation's plain name, or nothing for a property that computes nothing."""
    name = getattr(function, "__name__", "a call")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute + "=" * (name == "__set__") if attribute in _COMPUTING_PROPERTIES else ""
    name = name.strip("_")
    return _OPERATORS.get(name, name)


@functools.lru_cache(maxsize=4096)
def _is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _AUGMENTED if name.endswith("__") else name.endswith("_") and name not in _FLAG_SETTERS


def _saturated_side(result: Tensor, min: Any = None, max: Any = None) -> str:
    """Which bound an in-place clamp on a view has set every element to. Its CopySlices node hides the bounds."""
    sides = (("clamp_min", min), ("clamp_max", max))
    return next((name for name, bound in sides if bound is not None and (result == bound).all()), "")


class ForwardWatcher(TorchFunctionMode):
    def __init__(self, watch: Watch, clips: ClipWatcher, grad_uses: GradUses) -> None:
        super().__init__()
        self._watch, self._clips, self._grad_uses = watch, clips, grad_uses
        self.has_saving_hooks = False  # Whether tensors have been saved through hooks, as in a checkpoint.
        self.retained: WeakIdDict[bool] = WeakIdDict()  # The tensors on which `retain_grad` was called.
        self._conditions: WeakIdDict[bool] = WeakIdDict()  # Whether each boolean tensor depends on a weight.
        self._backlog, watch.backlog.observe = watch.backlog, self._observe_late
        self._stops = StopWatcher(watch, self.retained)
        self._nan_sources, self._lineages, self._frames = watch.nan_sources, watch.lineages, watch.frames

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watch, name = self._watch, _name_of(func)
        if not name or watch.is_paused or (watch.is_stepping and not torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if func is watching.GRAD_MODE_SWITCH:
            if self._lineages.is_on and args[0] != torch.is_grad_enabled():
                self._lineages.grad_off_at = () if args[0] else self._frames.user_stack()
            return func(*args, **kwargs)
        if watching.is_recording():
            return func(*args, **kwargs)
        is_in_place = _is_in_place(func) or bool(kwargs and (kwargs.get("inplace") or "out" in kwargs))
        if name in _RESHAPING:
            watch.guarded(self._backlog.catch_up_on_all)
        elif (is_in_place or name in _WRITING) and self._backlog.calls:
            watch.guarded(self._backlog.catch_up)
        if name in _HOOKING and len(args) == 2:
            args, watch.is_hooked = (args[0], TensorHook(watch, args[1])), True
        elif name == "backward" and not (type(args[0]) is Tensor and args[0].requires_grad):
            watch.guarded(self._before_backward, list(tensors_in(args[:1])))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if name != "backward":
                watch.guarded(self._note_error, name, (*args, *kwargs.values()), error)
            raise
        if name == "backward":
            return result
        if name in _GRAD_ATTRIBUTE and func.__name__.startswith("__"):
            watch.guarded(self._grad_uses.note_attribute, args, result)
        elif not (watch.run.is_examining or is_in_place or name in _URGENT) and self._can_wait():
            self._defer(name, args, kwargs, result)
        elif (
            isinstance(result, (Tensor, tuple, list)) or name in ESCAPES or name in _WRITING or result is None
        ):
            watch.guarded(self._observe, name, args, kwargs, result, is_in_place)
        return result

    def _can_wait(self) -> bool:
        is_special = self._lineages.is_on or self._lineages.inside_function or self._frames.saw_compiled
        is_special = is_special or not self._backlog.is_affordable or self._watch.weights.has_gathered
        return not (is_special or self._watch.graph or self._grad_uses.is_following or saving_hooks())

    def _defer(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if type(result) is Tensor:
            size = result.numel()
        elif name in ESCAPES and not (isinstance(result, (int, float)) and math.isfinite(result)):
            return self._watch.guarded(self._observe, name, args, kwargs, result, False)
        elif not (size := sum(self._watch.guarded(Tensor.numel, x) or 1 for x in tensors_in((result,)))):
            return None
        if not self._backlog.add((self._frames.user_stack(), name, args, kwargs, result), size):
            self._watch.guarded(self._backlog.catch_up)
        return None

    def _observe_late(self, call: Call, is_old: bool) -> None:
        stack, name, args, kwargs, result = call
        inputs, outputs = list(tensors_in((*args, *kwargs.values()))), list(tensors_in((result,)))
        self._frames.pinned = stack
        try:
            source = self._follow_nans(name, args, kwargs, inputs, outputs, False)
            self._label_call(name, inputs, outputs, source, False, is_old)
        finally:
            self._frames.pinned = ()

    def apply_function(self, apply: Callable[..., Any], function: type, args: Any, kwargs: Any) -> Any:
        """Runs a custom autograd.Function, of which a TorchFunctionMode sees only the calls inside."""
        watch, lineages = self._watch, self._lineages
        if (
            watch.is_paused
            or not watch.thread.sees_calls
            or not torch.is_grad_enabled()
            or watching.is_recording()
        ):
            return apply(*args, **kwargs)
        watch.guarded(self._backlog.catch_up)
        stack = self._frames.user_stack()
        outer, lineages.inside_function = lineages.inside_function, stack
        try:
            result = apply(*args, **kwargs)
        finally:
            lineages.inside_function = outer
        call = ForwardCall(stack, "the recurrent layer" if function is FusedDirection else function.__name__)
        watch.guarded(self._observe_function, call, args, result)
        watch.guarded(watch.emit, events.FunctionApplied(function, args, kwargs, result, call))
        return result

    def recompute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a checkpoint's forward pass, watched, in the middle of a backward pass."""
        with self._watch.paused(False), self:
            return function(*args)

    def note_new_leaf(self, name: str, data: Any, leaf: Tensor) -> None:
        if not self._watch.is_paused:
            self._watch.guarded(self._observe_new_leaf, name, data, leaf)

    def _observe_new_leaf(self, name: str, data: Any, leaf: Tensor) -> None:
        if isinstance(data, Tensor) and node_of(data):
            if self._lineages.is_on:
                self._lineages.follow(name, [data], [leaf])
        elif isinstance(leaf, torch.nn.Parameter) and not is_gathering():
            self._watch.weights.of(leaf).made_at = self._frames.user_stack()

    def _note_error(self, name: str, arguments: Any, error: Exception) -> None:
        inputs = list(tensors_in(arguments))
        self._backlog.catch_up_on_all()
        self._watch.emit(events.CallRaised(name, inputs, error, self._frames.user_line()))
        self._stops.note_error(name, inputs, error)

    def _before_backward(self, roots: list[Tensor]) -> None:
        if roots and not any(root.requires_grad for root in roots):
            cuts = self._lineages.cuts_of(roots)
            self._watch.weights.look_up(weight for _, weights in cuts for weight in weights)
            self._watch.emit(events.LossHasNoGraph(cuts))

    def _observe(self, name: str, args: Any, kwargs: Any, result: Any, is_in_place: bool) -> None:
        arguments = (*args, *kwargs.values()) if kwargs else args
        made = args[0] if name in _WRITING else None if name == "tolist" else result
        outputs = list(tensors_in((made,)))
        if name == "retain_grad":
            self.retained[args[0]] = self._watch.is_hooked = True
        if not outputs and name not in ESCAPES:
            return
        inputs, watch = list(tensors_in(arguments)), self._watch
        if self._backlog.calls:
            self._backlog.catch_up()
        self._grad_uses.follow(name, inputs, outputs)
        if outputs and inputs and (name in _WRITING or is_in_place):
            watch.emit(events.Overwrote(name, outputs[0], self._frames.user_line))
        if name in ("clamp", "clip") and inputs:
            self._clips.clamped(name, inputs[0], result, arguments[1:])
            if result is inputs[0] and result.requires_grad and base_of(result) is not None:
                name = _saturated_side(result, *args[1:], **kwargs) or name
        nan_source = self._follow_nans(name, args, kwargs, inputs, outputs, is_in_place or name in _WRITING)
        has_condition, lineages = False, self._lineages
        if lineages.is_on and outputs:
            lineages.follow(name, inputs, outputs)
            has_condition = any(x.dtype is torch.bool and lineages.of(x).cuts for x in inputs)
        elif lineages.is_on and inputs:
            lineages.escape(name, inputs[0])
        if tracked := self._label_call(name, inputs, outputs, nan_source, has_condition):
            self.has_saving_hooks |= saving_hooks() is not None
            # The backend would have tracked them, had the code not been made to run eagerly.
            for output in tracked if self._frames.respects_masks else ():
                track_masks(output)
        if watch.run.is_examining:
            watch.emit(events.Called(name, args, kwargs, inputs, outputs, self._frames.user_line))

    def _follow_nans(
        self, name: str, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor], writes: bool
    ) -> NanSource | None:
        source = self._nan_sources.follow(name, inputs, outputs, (*args, *kwargs.values()), writes)
        if source is not None or name in FINITE_TESTS:
            self._observe_bad(name, args, kwargs, inputs, outputs, source)
        return source

    def _label_call(
        self,
        name: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        source: NanSource | None,
        has_condition: bool,
        is_old: bool = False,
    ) -> list[Tensor]:
        """Returns the results that require a gradient."""
        if source is not None:
            has_condition |= any(map(self._conditions.get, inputs))
        if tracked := [output for output in outputs if output.requires_grad]:
            self._stops.finite_calls += source is None and not is_old
            _label(
                tracked, inputs, ForwardCall(self._frames.user_stack(), name, source, has_condition), is_old
            )
        elif outputs and outputs[0].dtype is torch.bool:
            self._conditions[outputs[0]] = any(x.requires_grad or self._conditions.get(x) for x in inputs)
        return tracked

    def _observe_bad(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
        source: NanSource | None,
    ) -> None:
        """For a call that has made or met a NaN or inf, or has looked for one."""
        if source is not None and source.needs_reason:
            source.needs_reason = False
            with torch.no_grad():
                source.reason = why_computed(name, args, kwargs, outputs[0])
            if source.reason is Reason.ZERO_DIVISOR or (
                source.reason is Reason.ZERO_INPUT and "log" not in name
            ):
                source.has_variable_divisor = inputs[-1].requires_grad
                if not self.has_saving_hooks and (mask := zeroing_call(inputs[-1])) is not None:
                    source.zeroed_by = mask.name, mask.stack[0]
        elif inputs and (name in ESCAPES or (outputs and outputs[0].dtype is torch.bool)):
            self._stops.note_test(name, inputs[0])

    def _observe_function(self, call: ForwardCall, args: Any, result: Any) -> None:
        inputs, outputs = list(tensors_in(args)), list(tensors_in((result,)))
        # Keep the NaN sources that the calls inside it have recorded, which are more precise.
        unknown = [output for output in outputs if self._nan_sources.of(output) is None]
        nan_source = self._nan_sources.follow(call.name, inputs, unknown, args, True)
        if self._lineages.is_on:
            self._lineages.relink(inputs, outputs, call.stack[0])
        _label([x for x in outputs if x.requires_grad], inputs, call._replace(nan_source=nan_source))
        if outputs and (info := info_of(node_of(outputs[0]))) is not None and info.is_hook:
            hooked = [node_of(x) or self._watch.weights.of(x) for x in inputs]
            self._watch.emit(events.HookApplied(call.stack[0], hooked))


def _label(outputs: list[Tensor], inputs: list[Tensor], call: ForwardCall, is_old: bool = False) -> None:
    for output in outputs:
        label(output, call, is_old)
        # An in-place call on a view also gives its base a new node.
        if inputs and output is inputs[0] and (base := base_of(output)) is not None:
            label(base, call, is_old)
