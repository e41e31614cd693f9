"""Compares what an activation checkpoint recomputes with what its first run computed, on samples."""

import math
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import watching
from gradvalve._torch.checkpoints import is_reentrant
from gradvalve._torch.nodes import kind_of
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure, side_effects
from gradvalve.diagnosis.capture.events import Called, FunctionApplied
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.findings import Line

# The sources of random numbers that a recomputation may draw from afresh.
TORCH, PYTHON, NUMPY, GENERATOR = (
    "PyTorch's generator",
    "Python's random",
    "numpy.random",
    "a torch.Generator",
)


class Recomputed(NamedTuple):
    """A checkpoint has run again. For a non-reentrant one, it comes only from examined steps."""

    line: Line
    difference: float  # The largest between the two runs, relative to the norm of the tensor.
    randomness: str | None  # The source from which it drew new numbers: TORCH, PYTHON or the like.
    has_power_iteration: bool  # As in spectral norm, where the second run takes it one step further.


class RecomputationRefused(NamedTuple):
    """PyTorch is raising, because a checkpoint has recomputed other numbers or shapes of tensors."""

    line: Line
    randomness: str | None


class _Sample(NamedTuple):
    values: Tensor
    is_activation: bool  # As opposed to a mask, noise or a kernel's workspace.


class CheckpointWatcher:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        # The generators that calls were given, for as long as the step lasts, by their `id`.
        self.generators: dict[int, torch.Generator] = {}
        self._step = 0
        self.iterating_lines: set[Line] = set()  # Those that run a power iteration on a buffer.

    def new_observer(self) -> "_Checkpoint | None":
        watch = self.watch
        if not watch.is_open or watching.is_recording():
            return None
        return _Checkpoint(self, watch.frames.user_line(), is_compared=watch.run.is_examining)

    def on_call(self, event: Called) -> None:
        if event.name == "normalize" and event.kwargs.get("out") is not None:
            self.iterating_lines.update(self.watch.frames.user_stack())
        if event.kwargs and (generator := event.kwargs.get("generator")) is not None:
            if self._step != self.watch.run.step:
                self._step, self.generators = self.watch.run.step, {}
            self.generators[id(generator)] = generator

    def on_function(self, event: FunctionApplied) -> None:
        """A reentrant checkpoint saves nothing in its first run, so its results are compared, in every step."""
        results = list(measure.tensors_in((event.result,)))
        if (node := next(filter(None, map(node_of, results)), None)) and is_reentrant(node):
            checkpoint = _Checkpoint(self, event.call.stack[0], rewinds_torch=node.preserve_rng_state)
            for result in results:
                checkpoint.note_saved(result)
            watching.around_recomputation(node, checkpoint.recompute_results)


class _Checkpoint:
    """One call of `checkpoint`. It lives as long as that call's graph."""

    def __init__(
        self, watcher: CheckpointWatcher, line: Line, *, is_compared: bool = True, rewinds_torch: bool = False
    ) -> None:
        """`rewinds_torch` says that PyTorch's generators are rewound around `recompute`, where that is not seen."""
        self._watcher, self._watch = watcher, watcher.watch
        self._line, self._rewinds_torch = line, rewinds_torch
        self._is_compared = is_compared and not side_effects.is_undoing()
        self._samples: list[_Sample | None] = []
        self._randomness: str | None = None

    def note_saved(self, tensor: Tensor) -> None:
        if self._is_compared:
            self._samples.append(self._watch.guarded(watching.undispatched, _sample, tensor))

    def recompute(self, function: Callable[..., Any], *args: Any) -> Any:
        if side_effects.is_undoing():
            return side_effects.recorded(function, *args)
        if not self._watch.is_open:
            return function(*args)
        before = self._watch.guarded(self._random_states, args) or {}
        try:
            return function(*args)
        finally:
            after = self._watch.guarded(self._random_states, args) or {}
            self._randomness = next((name for name in before if before[name] != after.get(name)), None)

    def recompute_results(self, function: Callable[..., Any], *args: Any) -> Any:
        result = self.recompute(function, *args)
        with watching.unwatched():
            results = [None if _ends_with_constant_term(x) else x for x in measure.tensors_in((result,))]
        self.note_recomputed(results)
        return result

    def note_recomputed(self, tensors: Sequence[Tensor | None]) -> None:
        if self._samples and self._watch.is_open and not side_effects.is_undoing():
            self._watch.guarded(watching.undispatched, self._compare, tensors)

    def note_refusal(self) -> None:
        if self._watch.is_open and not side_effects.is_undoing():
            self._watch.guarded(self._watch.emit, RecomputationRefused(self._line, self._randomness))

    def _compare(self, tensors: Any) -> None:
        largest = 0.0
        for first, tensor in zip(self._samples, tensors, strict=False):
            if first is None or tensor is None or (second := _values(tensor)) is None:
                continue
            if first.values.shape != second.shape or torch.equal(first.values, second):
                continue
            # A workspace may hold anything, so of the other tensors only noise and masks count.
            if first.is_activation or self._randomness or (_is_mask(first.values) and _is_mask(second)):
                largest = max(largest, _difference(first.values, second))
        iterates = self._line in self._watcher.iterating_lines
        self._watch.emit(Recomputed(self._line, largest, self._randomness, iterates))

    def _random_states(self, args: Any) -> dict[str, Any]:
        states: dict[str, Any] = {PYTHON: random.getstate()}
        if numpy := sys.modules.get("numpy.random"):
            state = numpy.get_state(legacy=False)["state"]
            states[NUMPY] = [x.tobytes() if hasattr(x, "tobytes") else x for x in state.values()]
        states[GENERATOR] = [_hashed(one.get_state()) for one in self._watcher.generators.values()]
        if not self._rewinds_torch:
            devices = {x.device for x in measure.tensors_in(args) if not (x.is_cpu or x.is_meta)}
            others = (torch.get_device_module(device).get_rng_state(device) for device in devices)
            states[TORCH] = list(map(_hashed, (torch.get_rng_state(), *others)))
        return states


def _ends_with_constant_term(result: Tensor) -> bool:
    """Noise that is added last changes the result, and not the gradient."""
    node = node_of(result)
    return (
        node is not None
        and kind_of(node) in ("Add", "Sub")
        and any(x is None for x, _ in node.next_functions)
    )


def _hashed(state: Tensor) -> int:
    return hash(bytes(watching.undispatched(Tensor.tolist, state)))


def _sample(tensor: Tensor) -> _Sample | None:
    # Vectors with no gradient are statistics, such as batch norm's and spectral norm's, which move in each run.
    if (tensor.requires_grad or tensor.ndim > 1) and (values := _values(tensor)) is not None:
        return _Sample(values.clone(), tensor.requires_grad)
    return None


def _values(tensor: Tensor) -> Tensor | None:
    sample = measure.sample(tensor.half() if tensor.dtype is torch.bool else tensor)
    return None if sample is None else sample.float()


def _is_mask(values: Tensor) -> bool:
    return bool(((values == 0) | (values == values.max())).all())


def _difference(first: Tensor, second: Tensor) -> float:
    are_finite = first.isfinite() & second.isfinite()
    first, second = first.where(are_finite, 0), second.where(are_finite, 0)
    size = max(measure.norm_of_values(first), measure.norm_of_values(second))
    return measure.norm_of_values(first - second) / size if 0 < size < math.inf else 0.0
