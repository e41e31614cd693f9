"""Measures what the script's own hooks do to a gradient, and tells a clip by the operations that it runs on it."""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradvalve._torch.backward import running_node
from gradvalve._torch.patches import Patch
from gradvalve._torch.tensors import storage_of
from gradvalve._torch.watching import undispatched
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.graph import HookRun, Vertex
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.findings import Line
from gradvalve.engine.rule import Function
from gradvalve.rules import ClipNorm, ClipRMS, ClipValue, Normalize

CLIP_RULES = (ClipNorm, ClipRMS, ClipValue, Normalize)


class _Made(enum.Flag):
    """How a tensor has been computed from the gradient."""

    FROM_GRADIENT = enum.auto()
    BY_BOUND = enum.auto()  # Element by element.
    BY_SIZE = enum.auto()  # From a norm or the like.


_BOUNDING = "clamp clip clamp_min clamp_max hardtanh minimum maximum tanh sign"
_SIZING = "norm linalg_norm linalg_vector_norm normalize renorm abs square pow std max min amax"
_MEANINGS = dict.fromkeys(_BOUNDING.split(), _Made.BY_BOUND) | dict.fromkeys(_SIZING.split(), _Made.BY_SIZE)
_LIMITED = _Made.BY_BOUND | _Made.BY_SIZE
_READS = ("item", "float", "bool")
_running = threading.local()  # Its `trace` is that of the hook which this thread is running.


class ClipRan(NamedTuple):
    """An event: a hook, or a plain function given to `gv.hook`, has run a clip in the pass that is under way."""

    line: Line | None  # Of `register_hook`. None for a function of `gv.hook`.
    vertex: Vertex
    before: float | None = None  # The gradient's norm.
    after: float | None = None
    limit: float | None = None  # The result's largest magnitude or its norm, whichever was limited.
    is_dropped: bool = False  # Whether the clipped gradient was neither returned, used nor kept.


class _Trace(TorchFunctionMode):
    """Follows the gradient through the PyTorch calls of one hook."""

    def __init__(self, watch: Watch, gradients: Sequence[Tensor]) -> None:
        super().__init__()
        self._watch, self._gradients = watch, gradients
        self._made: WeakIdDict[_Made] = WeakIdDict()
        self._made.update((gradient, _Made.FROM_GRADIENT) for gradient in gradients)
        self._last_clipped: int | None = None  # The id of the latest clipped copy, until a call uses it.
        self.has_read_size = self.has_clipped_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._watch.guarded(self._follow, func, (*args, *(kwargs or {}).values()), result)
        return result

    def _follow(self, func: Any, arguments: Any, result: Any) -> None:
        name, inputs = getattr(func, "__name__", "").strip("_"), list(measure.tensors_in(arguments))
        if not (made := self.made(inputs)):
            return
        if any(id(x) == self._last_clipped for x in inputs):
            self._last_clipped = None
        self.has_read_size |= name in _READS and _Made.BY_SIZE in made
        made |= _MEANINGS.get(name, made)
        for output in measure.tensors_in((result,)):
            self._made[output] = made
            for gradient in self._gradients if made & _LIMITED and output.is_floating_point() else ():
                if (storage := storage_of(output)) is not None and storage is storage_of(gradient):
                    self._made[gradient] = made  # It has been written in place, perhaps through a view.
                elif output.shape == gradient.shape and name not in ("abs", "square", "pow"):
                    self._last_clipped = id(output)

    def made(self, tensors: Sequence[Any]) -> _Made:
        found = (self._made.get(x) for x in tensors if isinstance(x, Tensor))
        return functools.reduce(_Made.__or__, filter(None, found), _Made(0))

    def has_dropped_a_clip(self) -> bool:
        return self._last_clipped is not None and all(
            id(x) != self._last_clipped for x, _ in self._made.items()
        )

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        outer, _running.trace = getattr(_running, "trace", None), self
        try:
            with self:
                return function(*args)
        finally:
            _running.trace = outer


def note_clip_of_weights() -> None:
    """A `clip_grad_*` function has been called, perhaps by a hook."""
    if (trace := getattr(_running, "trace", None)) is not None:
        trace.has_clipped_weights = True


class TensorHook:
    """Measures what a user's `register_hook` function does. It does not call it while a pass is replayed."""

    def __init__(self, watch: Watch, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._watch, self._function, self._line = watch, function, watch.frames.user_line()

    def __call__(self, gradient: Any) -> Any:
        watch, graph = self._watch, self._watch.graph
        if graph is None or not isinstance(gradient, Tensor):
            return self._function(gradient)
        if graph.is_replay:
            return None
        if (
            gradient.requires_grad and gradient.is_leaf
        ):  # It is the parameter, after its gradient has been added.
            return self._function(gradient)
        before, trace = watch.guarded(measure.norm, gradient), _Trace(watch, [gradient])
        result = trace.run(self._function, gradient)
        watch.guarded(self._record, trace, gradient, result, before)
        return result

    def _record(self, trace: _Trace, gradient: Tensor, result: Any, before: float | None) -> None:
        graph = self._watch.graph
        is_new = isinstance(result, Tensor) and result is not gradient
        passed_on = result if is_new else gradient
        made, is_dropped = trace.made([passed_on]), not is_new and trace.has_dropped_a_clip()
        is_clip = bool(made & _LIMITED) or trace.has_clipped_weights or isinstance(self._function, CLIP_RULES)
        if graph is None or not (is_new or is_clip or is_dropped):
            return  # It only logs.
        after, vertex = measure.norm(passed_on), graph.by_node.get(running_node())
        # A factor that Python has computed from the norm is 1 below the limit, and far less on a large gradient.
        # A hook that logs the norm and applies a fixed factor shows neither.
        if is_new and trace.has_read_size and before is not None and after is not None:
            is_clip |= after == before or after < 1e-2 * before
        graph.hook_runs.append(HookRun(self._function, self._line, vertex, before, after, is_clip))
        if vertex is not None and (is_clip or is_dropped):
            limit, data = after, measure.values(passed_on)
            if _Made.BY_SIZE not in made and _Made.BY_BOUND in made and data is not None:
                limit = undispatched(lambda x: x.abs().amax().item(), data)
            self._watch.emit(ClipRan(self._line, vertex, before, after, limit, is_dropped and not is_clip))


@contextlib.contextmanager
def watch_function_rules(watch: Watch) -> Iterator[None]:
    """Follows the gradient through the plain functions that `gv.hook` is given as rules."""

    def traced(apply: Callable[..., Any]) -> Callable[..., Any]:
        def run(rule: Function, tensors: list[Tensor], context: Any) -> Any:
            graph = watch.graph
            if graph is None or graph.is_replay or (vertex := graph.by_node.get(running_node())) is None:
                return apply(rule, tensors, context)
            trace = _Trace(watch, tensors)
            results = trace.run(apply, rule, tensors, context)
            if trace.made(list(measure.tensors_in((results,)))) & _LIMITED:
                watch.guarded(watch.emit, ClipRan(None, vertex))
            return results

        return run

    kinds: list[type[Function]] = [Function, *Function.__subclasses__()]
    with contextlib.ExitStack() as patches:
        for kind in kinds:
            patches.enter_context(Patch(kind, "apply", traced(kind.apply)))
        yield
