"""Sees every PyTorch call of the forward pass, and leaves a note of it on the autograd node that it makes."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradvalve._torch import watching
from gradvalve._torch.backward import Node, hold_sources
from gradvalve.diagnosis.births import Birth
from gradvalve.diagnosis.lineage import ESCAPES
from gradvalve.diagnosis.measure import tensors_in
from gradvalve.diagnosis.sites import Stack

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_CALL = "gradvalve.call"
_COMPUTING_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_OPERATORS = {"truediv": "div", "rtruediv": "div", "itruediv": "div", "rdiv": "div", "getitem": "indexing"}
_OPERATORS |= {side + name: name for side in "ri" for name in ("add", "sub", "mul", "pow", "matmul")}
_WRITING = {"setitem", "data="}
_INSPECTING = {"isnan", "isfinite", "isinf", "item"}
_HOOKING = {"register_hook", "register_post_accumulate_grad_hook"}


class Call(NamedTuple):
    stack: Stack
    name: str
    # The origin of a NaN or inf among its inputs or results.
    met: Birth | None = None
    # Whether it chose among its inputs by a condition that was computed from them.
    is_gated: bool = False


def call_of(node: Node) -> Call | None:
    return node.metadata.get(_CALL)


def label(tensor: Tensor, call: Call) -> None:
    if (node := watching.node_of(tensor)) is not None:
        node.metadata.setdefault(_CALL, call)
        hold_sources(node)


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
    """The node of an in-place clamp on a view does not show its bounds, so its name must."""
    sides = (("clamp_min", min), ("clamp_max", max))
    return next((name for name, bound in sides if bound is not None and (result == bound).all()), "")


class Watcher(TorchFunctionMode):
    def __init__(self, session: "Session") -> None:
        super().__init__()
        self._session, self._thread = session, threading.get_ident()
        self._births, self._lineages, self._sites = session.births, session.lineages, session.sites

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = self._session
        if session.is_idle or (session.is_stepping and not torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if func is watching.GRAD_MODE_SWITCH:
            if self._lineages.is_on and args[0] != torch.is_grad_enabled():
                self._lineages.grad_off_at = () if args[0] else self._sites.here()
            return func(*args, **kwargs)
        name = _name_of(func)
        if not name or watching.is_recording():
            return func(*args, **kwargs)
        if name in _HOOKING and len(args) == 2:
            args = args[0], session.hooks.wrap(args[1])
        elif name == "backward":
            session.guarded(session.detached.before_backward, list(tensors_in(args[:1])))
        result = func(*args, **kwargs)
        if isinstance(result, (Tensor, tuple, list)) or name in ESCAPES or name in _WRITING or result is None:
            session.guarded(self._observe, name, args, kwargs, result)
        return result

    def apply_function(self, apply: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Runs a custom autograd.Function, which a mode does not see as a whole."""
        session, lineages = self._session, self._lineages
        if session.is_idle or not torch.is_grad_enabled() or watching.is_recording():
            return apply(*args, **kwargs)
        if threading.get_ident() != self._thread:
            return apply(*args, **kwargs)
        stack = self._sites.here()
        outer, lineages.inside_function = lineages.inside_function, stack
        try:
            result = apply(*args, **kwargs)
        finally:
            lineages.inside_function = outer
        session.guarded(self._observe_function, Call(stack, name), args, result)
        return result

    def rewrap(self, name: str, source: Tensor, leaf: Tensor) -> None:
        """`nn.Parameter(source)` or `Variable(source)`, which a mode does not see at all."""
        if self._lineages.is_on:
            self._lineages.follow(name, [source], [leaf])

    def _observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        arguments = (*args, *kwargs.values()) if kwargs else args
        made = args[0] if name in _WRITING else None if name == "tolist" else result
        outputs = list(tensors_in((made,)))
        if not outputs and name not in ESCAPES and name != "retain_grad":
            return
        inputs = list(tensors_in(arguments))
        if name == "retain_grad":
            return self._session.hooks.retained.set(inputs[0], True)
        if name in _INSPECTING and inputs and (birth := self._births.of(inputs[0])):
            self._session.nonfinite.inspected(inputs[0], birth)
        if name in ("clamp", "clip") and inputs:
            self._session.clips.clamped(name, inputs[0], result, arguments[1:])
            if result is inputs[0] and result.requires_grad and watching.base_of(result) is not None:
                name = _saturated_side(result, *args[1:], **kwargs) or name
        met = self._births.follow(name, inputs, outputs, arguments)
        is_gated = False
        if self._lineages.is_on:
            if outputs:
                self._lineages.follow(name, inputs, outputs)
                is_gated = any(x.dtype is torch.bool and self._lineages.of(x).cuts for x in inputs)
            elif inputs:
                self._lineages.escape(name, inputs[0])
        self._label(outputs, inputs, lambda: Call(self._sites.here(), name, met, is_gated))

    def _observe_function(self, call: Call, args: Any, result: Any) -> None:
        inputs, outputs = list(tensors_in(args)), list(tensors_in((result,)))
        # The calls inside it were seen, and know better where a NaN began.
        unknown = [output for output in outputs if self._births.of(output) is None]
        met = self._births.follow(call.name, inputs, unknown, args)
        if self._lineages.is_on:
            self._lineages.relink(inputs, outputs, call.stack[0])
        self._label(outputs, inputs, lambda: call._replace(met=met))
        self._session.hooks.note_made(inputs, outputs, call.stack[0])

    def _label(self, outputs: list[Tensor], inputs: list[Tensor], make: Callable[[], Call]) -> None:
        call = None
        for output in outputs:
            if output.requires_grad:
                call = call or make()
                label(output, call)
                if inputs and output is inputs[0] and (base := watching.base_of(output)) is not None:
                    label(base, call)
