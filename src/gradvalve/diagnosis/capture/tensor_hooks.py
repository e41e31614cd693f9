"""Measures what the script's own hooks on tensors do to a gradient."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradvalve._torch.backward import running_node
from gradvalve.diagnosis.capture.graph import HookRun
from gradvalve.diagnosis.capture.measure import norm
from gradvalve.diagnosis.capture.user_code import calls_a_clip, sounds_like_a_clip
from gradvalve.diagnosis.capture.watch import Watch


class TensorHook:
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
