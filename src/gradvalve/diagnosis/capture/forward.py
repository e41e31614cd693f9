"""Sees every PyTorch call of the forward pass, and records its line on the autograd node that it makes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradvalve._torch import watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.nodes import info_of
from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.clipping import ClipWatcher
from gradvalve.diagnosis.capture.events import BadLossTested, HookApplied, LossHasNoGraph
from gradvalve.diagnosis.capture.graph import ForwardCall, HookRun, label
from gradvalve.diagnosis.capture.lineage import ESCAPES
from gradvalve.diagnosis.capture.measure import is_finite, norm, tensors_in
from gradvalve.diagnosis.capture.user_code import calls_a_clip, sounds_like_a_clip
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.masks.passes import track_masks

_COMPUTING_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_OPERATORS = {"truediv": "div", "rtruediv": "div", "itruediv": "div", "rdiv": "div", "getitem": "indexing"}
_OPERATORS |= {side + name: name for side in "ri" for name in ("add", "sub", "mul", "pow", "matmul")}
_WRITING = {"setitem", "data="}
_INSPECTING = {"isnan", "isfinite", "isinf", "item"}
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook"}


@functools.lru_cache(maxsize=4096)
def _name_of(function: Any) -> str:
    """The operation's plain name, or nothing for a property that computes nothing."""
    name = getattr(function, "__name__", "a call")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute + "=" * (name == "__set__") if attribute in _COMPUTING_PROPERTIES else ""
    name = name.strip("_")
    return _OPERATORS.get(name, name)


def _saturated_side(result: Tensor, min: Any = None, max: Any = None) -> str:
    """Which bound an in-place clamp on a view has set every element to. Its CopySlices node hides the bounds."""
    sides = (("clamp_min", min), ("clamp_max", max))
    return next((name for name, bound in sides if bound is not None and (result == bound).all()), "")


class _TensorHook:
    """Measures what a user's `register_hook` function does. It does not call it while a pass is replayed."""

    def __init__(self, watch: Watch, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._watch, self._function, self._line = watch, function, watch.frames.user_line()
        self._calls_a_clip, self._is_clip = calls_a_clip(function), sounds_like_a_clip(function)

    def __call__(self, gradient: Any) -> Any:
        watch, graph = self._watch, self._watch.graph
        if graph is None or not isinstance(gradient, Tensor):
            return self._function(gradient)
        if graph.is_replay:
            return None
        before = watch.guarded(norm, gradient)
        result = self._function(gradient)
        is_new = isinstance(result, Tensor) and result is not gradient
        # A hook that returns nothing new and calls no clip only logs, or updates its parameter.
        if is_new or self._calls_a_clip:
            after = watch.guarded(norm, result if is_new else gradient)
            vertex = graph.by_node.get(running_node())
            graph.hook_runs.append(HookRun(self._function, self._line, vertex, before, after, self._is_clip))
        return result


class ForwardWatcher(TorchFunctionMode):
    def __init__(self, watch: Watch, clips: ClipWatcher) -> None:
        super().__init__()
        self._watch, self._clips = watch, clips
        self.retained: WeakIdDict[bool] = WeakIdDict()  # The tensors on which `retain_grad` was called.
        self._nan_sources, self._lineages, self._frames = watch.nan_sources, watch.lineages, watch.frames

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watch = self._watch
        if watch.is_paused or (watch.is_stepping and not torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if func is watching.GRAD_MODE_SWITCH:
            if self._lineages.is_on and args[0] != torch.is_grad_enabled():
                self._lineages.grad_off_at = () if args[0] else self._frames.user_stack()
            return func(*args, **kwargs)
        name = _name_of(func)
        if not name or watching.is_recording():
            return func(*args, **kwargs)
        if name in _HOOKING and len(args) == 2:
            args = args[0], _TensorHook(watch, args[1])
        elif name == "backward":
            watch.guarded(self._before_backward, list(tensors_in(args[:1])))
        result = func(*args, **kwargs)
        if isinstance(result, (Tensor, tuple, list)) or name in ESCAPES or name in _WRITING or result is None:
            watch.guarded(self._observe, name, args, kwargs, result)
        return result

    def apply_function(self, apply: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Runs a custom autograd.Function, of which a TorchFunctionMode sees only the calls inside."""
        watch, lineages = self._watch, self._lineages
        if (
            watch.is_paused
            or not watch.thread.sees_calls
            or not torch.is_grad_enabled()
            or watching.is_recording()
        ):
            return apply(*args, **kwargs)
        stack = self._frames.user_stack()
        outer, lineages.inside_function = lineages.inside_function, stack
        try:
            result = apply(*args, **kwargs)
        finally:
            lineages.inside_function = outer
        watch.guarded(self._observe_function, ForwardCall(stack, name), args, result)
        return result

    def recompute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a checkpoint's forward pass, watched, in the middle of a backward pass."""
        with self._watch.paused(False), self:
            return function(*args)

    def note_new_leaf(self, name: str, data: Any, leaf: Tensor) -> None:
        if self._lineages.is_on and not self._watch.is_paused and isinstance(data, Tensor) and node_of(data):
            self._watch.guarded(self._lineages.follow, name, [data], [leaf])

    def _before_backward(self, roots: list[Tensor]) -> None:
        if roots and not any(root.requires_grad for root in roots):
            cuts = self._lineages.cuts_of(roots)
            self._watch.weights.look_up(weight for _, weights in cuts for weight in weights)
            self._watch.emit(LossHasNoGraph(cuts))

    def _observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        arguments = (*args, *kwargs.values()) if kwargs else args
        made = args[0] if name in _WRITING else None if name == "tolist" else result
        outputs = list(tensors_in((made,)))
        if name == "retain_grad":
            self.retained[args[0]] = True
        if not outputs and name not in ESCAPES:
            return
        inputs = list(tensors_in(arguments))
        if name in _INSPECTING and inputs and (source := self._nan_sources.of(inputs[0])):
            tested = inputs[0]
            if tested.requires_grad and tested.numel() == 1 and not is_finite(tested):
                self._watch.emit(BadLossTested(source))
        if name in ("clamp", "clip") and inputs:
            self._clips.clamped(name, inputs[0], result, arguments[1:])
            if result is inputs[0] and result.requires_grad and base_of(result) is not None:
                name = _saturated_side(result, *args[1:], **kwargs) or name
        nan_source = self._nan_sources.follow(name, inputs, outputs, arguments)
        has_condition, lineages = False, self._lineages
        if lineages.is_on and outputs:
            lineages.follow(name, inputs, outputs)
            has_condition = any(x.dtype is torch.bool and lineages.of(x).cuts for x in inputs)
        elif lineages.is_on and inputs:
            lineages.escape(name, inputs[0])
        if tracked := [output for output in outputs if output.requires_grad]:
            _label(tracked, inputs, ForwardCall(self._frames.user_stack(), name, nan_source, has_condition))
            if (
                self._frames.respects_masks
            ):  # The backend would have, had the code not been made to run eagerly.
                for output in tracked:
                    track_masks(output)

    def _observe_function(self, call: ForwardCall, args: Any, result: Any) -> None:
        inputs, outputs = list(tensors_in(args)), list(tensors_in((result,)))
        # Keep the NaN sources that the calls inside it have recorded, which are more precise.
        unknown = [output for output in outputs if self._nan_sources.of(output) is None]
        nan_source = self._nan_sources.follow(call.name, inputs, unknown, args)
        if self._lineages.is_on:
            self._lineages.relink(inputs, outputs, call.stack[0])
        _label([x for x in outputs if x.requires_grad], inputs, call._replace(nan_source=nan_source))
        if outputs and (info := info_of(node_of(outputs[0]))) is not None and info.is_hook:
            hooked = [node_of(x) or self._watch.weights.of(x) for x in inputs]
            self._watch.emit(HookApplied(call.stack[0], hooked))


def _label(outputs: list[Tensor], inputs: list[Tensor], call: ForwardCall) -> None:
    for output in outputs:
        label(output, call)
        # An in-place call on a view also gives its base a new node.
        if inputs and output is inputs[0] and (base := base_of(output)) is not None:
            label(base, call)
