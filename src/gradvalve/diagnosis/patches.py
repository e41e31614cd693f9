"""Stands in for the few functions that tell nobody when they are called, for as long as the doctor watches."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from types import GeneratorType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradvalve._torch.watching import has_unscaled, replaced
from gradvalve.optim import clip_grad

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
# Not `vars`, which would load a lazy module.
_namespace = vars(ModuleType)["__dict__"].__get__


@contextlib.contextmanager
def clip_functions(session: "Session") -> Iterator[None]:
    """In every module that has imported them, too."""
    homes = vars(torch.nn.utils), vars(clip_grad)
    originals = [home[name] for home in homes for name in _CLIPS if name in home]
    pairs = [(original, _watched_clip(session, original)) for original in originals]
    _rebind(pairs)
    try:
        yield
    finally:
        _rebind([(watched, original) for original, watched in pairs])


def _rebind(pairs: list[tuple[Any, Any]]) -> None:
    swaps = {id(old): new for old, new in pairs}
    spaces = [
        _namespace(module) for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)
    ]
    spaces += [frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe())]
    for space in spaces:
        for name in _CLIPS:
            if name in space and id(space[name]) in swaps:
                space[name] = swaps[id(space[name])]


def _watched_clip(session: "Session", clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if session.is_idle or not isinstance(parameters, (Tensor, Module, Iterator, Collection)):
            return clip(parameters, *args, **kwargs)
        if isinstance(parameters, (Tensor, Module)):
            tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters.parameters())
        else:
            tensors = list(parameters)
        if isinstance(parameters, Iterator):
            # PyTorch warns of an empty generator, and not of an empty list.
            parameters = (
                (tensor for tensor in tensors) if isinstance(parameters, GeneratorType) else iter(tensors)
            )
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        if isinstance(limit, (int, float, Tensor)) and all(isinstance(tensor, Tensor) for tensor in tensors):
            session.guarded(session.clips.called, clip.__name__.lstrip("_"), tensors, limit)
        with session.idle():
            return clip(parameters, *args, **kwargs)

    return watched


@contextlib.contextmanager
def scalers(session: "Session") -> Iterator[None]:
    scale, unscale, step, get_scale = (
        GradScaler.scale,
        GradScaler.unscale_,
        GradScaler.step,
        GradScaler.get_scale,
    )

    def note_unscaling(scaler: GradScaler, optimizer: Optimizer) -> None:
        if scaler.is_enabled() and session.scale is not None and not has_unscaled(scaler, optimizer):
            session.clips.unscaling(session.weights.of_optimizer(optimizer), session.scale)

    @functools.wraps(scale)
    def watched_scale(scaler: GradScaler, outputs: Any) -> Any:
        result = scale(scaler, outputs)
        if scaler.is_enabled():
            session.scale, session.clips.knows_scale = get_scale(scaler), False
        return result

    @functools.wraps(get_scale)
    def watched_get_scale(scaler: GradScaler) -> float:
        session.clips.knows_scale = True
        return get_scale(scaler)

    @functools.wraps(unscale)
    def watched_unscale(scaler: GradScaler, optimizer: Optimizer) -> None:
        session.guarded(note_unscaling, scaler, optimizer)
        with session.idle():
            unscale(scaler, optimizer)

    @functools.wraps(step)
    def watched_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        session.guarded(note_unscaling, scaler, optimizer)
        calls = session.step_calls
        result = step(scaler, optimizer, *args, **kwargs)
        if session.step_calls == calls:
            session.guarded(session.skipped_step, optimizer)
        return result

    with (
        replaced(GradScaler, "scale", watched_scale),
        replaced(GradScaler, "get_scale", watched_get_scale),
        replaced(GradScaler, "unscale_", watched_unscale),
        replaced(GradScaler, "step", watched_step),
    ):
        yield


def _note_rewrapping(session: "Session", name: str, source: Any, leaf: Tensor) -> None:
    if isinstance(source, Tensor) and not source.is_leaf and not session.is_idle:
        session.guarded(session.watcher.rewrap, name, source, leaf)


def new_parameters(session: "Session") -> contextlib.AbstractContextManager[None]:
    new: Any = Parameter.__new__

    def watched(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        parameter = new(cls, data, requires_grad)
        _note_rewrapping(session, "nn.Parameter", data, parameter)
        return parameter

    return replaced(Parameter, "__new__", staticmethod(watched))


def new_variables(session: "Session") -> contextlib.AbstractContextManager[None]:
    def watched(cls: type, *args: Any, **kwargs: Any) -> Any:
        variable = type.__call__(cls, *args, **kwargs)
        if args:
            _note_rewrapping(session, "Variable", args[0], variable)
        return variable

    return replaced(type(torch.autograd.Variable), "__call__", watched)
