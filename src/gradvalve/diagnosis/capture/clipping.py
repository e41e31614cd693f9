"""Sees the script clip `.grad`: by a `clip_grad_*` function, or by a clamp of the tensor itself."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterator
from types import GeneratorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradvalve._torch.patches import call_stack
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import GradClipped, GradRead
from gradvalve.diagnosis.capture.tensor_hooks import note_clip_of_weights, watch_function_rules
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.optim import clip_grad

_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
# Not `vars`, which would load a lazy module.
_namespace = vars(ModuleType)["__dict__"].__get__
# A limit this large is there to read the norm, not to clip.
_NO_LIMIT = 1e6


class ClipWatcher:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._run = watch, watch.run
        self._by_address: dict[int, Weight] = {}  # Each weight, by the `data_ptr` of its `.grad`.
        self._indexed_pass = 0  # The backward pass after which that was filled.

    @contextlib.contextmanager
    def watch_functions(self) -> Iterator[None]:
        homes = vars(torch.nn.utils), vars(clip_grad)
        pairs = [(home[name], self._watched(home[name])) for home in homes for name in _CLIPS if name in home]
        _rebind(pairs)
        try:
            with watch_function_rules(self._watch):
                yield
        finally:
            _rebind([(watched, original) for original, watched in pairs])

    def _watched(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(clip)
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            note_clip_of_weights()
            if self._watch.is_paused or not isinstance(parameters, (Tensor, Module, Iterator, Collection)):
                return clip(parameters, *args, **kwargs)
            given = parameters.parameters() if isinstance(parameters, Module) else parameters
            tensors = [given] if isinstance(given, Tensor) else list(given)
            # A generator stays one: PyTorch warns of an empty generator, and not of an empty list.
            if isinstance(parameters, Iterator):
                parameters = (x for x in tensors) if isinstance(parameters, GeneratorType) else iter(tensors)
            limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
            if isinstance(limit, (int, float, Tensor)) and all(isinstance(x, Tensor) for x in tensors):
                self._watch.guarded(self._emit, clip.__name__.lstrip("_"), tensors, limit)
            with self._watch.paused():
                return clip(parameters, *args, **kwargs)

        return watched

    def _emit(self, call: str, tensors: list[Tensor], limit: Any, slack: float = 0.0) -> None:
        trainable = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        weights = list(map(self._run.weights.of, trainable))
        if (limit := float(limit)) < _NO_LIMIT * (self._run.scale or 1):
            size = _size([x.grad for x in trainable], by_norm="norm" in call)
            line, acts = self._watch.frames.user_line(), size > limit * (1 - slack)
            self._watch.emit(GradClipped(call, line, limit, tensors, weights, size, acts))
        elif "norm" in call:
            for weight in weights:
                self._watch.emit(GradRead(weight))

    def clamped(self, name: str, tensor: Tensor, result: Tensor, bounds: Any) -> None:
        """After any clamp. It is a clip if its operand is a parameter's gradient."""
        limits = [abs(bound) for bound in bounds if isinstance(bound, (int, float))]
        if tensor.requires_grad or not (any(limits) and self._run.passes and (address := _address(tensor))):
            return
        if self._indexed_pass != self._run.passes:
            own = ((x, w) for x, w in self._run.weights.alive() if x.is_leaf and not w.is_in_other_hands)
            self._by_address = {_address(x.grad): w for x, w in own}
            self._indexed_pass = self._run.passes
        weight = self._by_address.get(address)
        if weight is None or (owner := weight.tensor()) is None or _address(owner.grad) != address:
            return
        if result is tensor:  # The clamp has run, so it acted if an element is on the bound.
            self._emit("clamp_", [owner], max(limits), slack=1e-6)
        else:
            line = self._watch.frames.user_line()
            self._watch.emit(GradClipped(name, line, max(limits), [owner], [weight], is_copy=True))


def _rebind(pairs: list[tuple[Any, Any]]) -> None:
    """Replaces the first of each pair by the second, in every module that has imported it."""
    swaps = {id(old): new for old, new in pairs}
    spaces = [_namespace(x) for x in list(sys.modules.values()) if issubclass(type(x), ModuleType)]
    spaces += [frame.f_globals for frame in call_stack()]
    for space in spaces:
        for name in _CLIPS:
            if name in space and id(space[name]) in swaps:
                space[name] = swaps[id(space[name])]


def _address(tensor: Tensor | None) -> int:
    return 0 if (data := measure.values(tensor)) is None else data.data_ptr()


def _size(gradients: list[Tensor | None], by_norm: bool) -> float:
    if by_norm:
        return math.hypot(*filter(None, measure.norms([x for x in gradients if x is not None])))
    readable = (data for data in map(measure.values, gradients) if data is not None)
    return max((data.abs().amax().item() for data in readable), default=0.0)
