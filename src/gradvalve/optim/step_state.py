"""How a Chain keeps its steps' state in `optimizer.state`: for fused steps, and for those that run in Python."""

import contextlib
import itertools
import operator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve import trees
from gradvalve._torch.amp import autocast_off
from gradvalve._torch.tensors import foreach_add_, random_state_restored
from gradvalve.engine import shards
from gradvalve.engine.user_code import checked_result
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import stacked, widest_dtype
from gradvalve.kernels.program import in_same_order
from gradvalve.optim.parameters import describe, writable_values

_gradient_of = operator.attrgetter("grad")


@dataclass
class Batch:
    """All the parameters that have a gradient, as one step sees them."""

    weights: list[Tensor]
    groups: list[dict[str, Any]]
    states: list[dict[str, Any]]
    names: dict[str, str]  # The stored key of each of the step's settings, and of its state if it is fused.
    capturable: bool

    def setting(self, name: str) -> list[Any]:
        return list(map(operator.itemgetter(self.names[name]), self.groups))

    def has(self, name: str) -> list[bool]:
        return [state.get(self.names[name]) is not None for state in self.states]

    def buffers(self, *names: str) -> tuple[list[Tensor], ...]:
        """Those of these states that the step keeps, each as a buffer for a kernel. A missing one starts at zero."""
        return tuple(self._buffer(self.names[name]) for name in names if name in self.names)

    def _buffer(self, key: str) -> list[Tensor]:
        for state, weight in zip(self.states, self.weights, strict=True):
            if state.get(key) is None:
                state[key] = torch.zeros_like(weight)
        return writable_values([state[key] for state in self.states])

    def count_step(self) -> list[Any] | Tensor:
        """Adds one to each parameter's step count, and returns the counts: as floats, or on the device."""
        key = self.names["step"]
        if self.capturable:
            return self._count_on_device(key)
        if key != "step":
            # A Python number: loading a checkpoint casts any other tensor to the weight's dtype.
            for state in self.states:
                state[key] = float(state.get(key, 0)) + 1
            return [state[key] for state in self.states]
        for state in self.states:
            if not getattr(state.get(key), "is_cpu", False):
                state[key] = torch.tensor(float(state.get(key, 0)), dtype=torch.float32, device="cpu")
        counters = [state[key] for state in self.states]
        foreach_add_(counters, torch.ones((), dtype=torch.float32, device="cpu"), alpha=1.0)
        return list(map(Tensor.tolist, counters))

    def _count_on_device(self, key: str) -> Tensor:
        for state, weight in zip(self.states, self.weights, strict=True):
            if not is_on_device_of(weight, state.get(key)):
                state[key] = torch.full(
                    (), float(state.get(key, 0)), dtype=torch.float32, device=weight.device
                )
        counters = [state[key] for state in self.states]
        foreach_add_(counters, 1.0)
        return stacked(counters).to(widest_dtype(counters[0].device))


def is_on_device_of(weight: Tensor, state: object) -> bool:
    return isinstance(state, Tensor) and state.device == weight.device


class PythonSteps:
    """Runs the steps of one chain that are not fused, a parameter at a time.

    Only `init` shows which keys a step keeps for a parameter, so it is also called once after a checkpoint is loaded.
    """

    def __init__(self, steps: dict[int, Any], fused_keys: set[str]) -> None:
        self.steps, self._fused_keys = steps, fused_keys  # The steps are by their position in the chain.
        # For each parameter and step, the stored key of each state. A weak reference would break `swap_tensors`.
        self._names: dict[Tensor, dict[int, dict[str, str]]] = {}

    def first_states(
        self, optimizer: Optimizer, weights: list[Tensor], paths: list[Any]
    ) -> list[dict[str, Any]]:
        """For each parameter, its first state if it has none. Otherwise {}, after a check of the one that it has.

        A parameter's path holds the positions of the steps that it passes.
        """
        if len(self._names) > len(optimizer.state):  # Some have left, and must not be kept alive.
            self._names = {w: names for w, names in self._names.items() if w in optimizer.state}
        return [self._first_state(optimizer, *pair) for pair in zip(weights, paths, strict=True)]

    def _first_state(self, optimizer: Optimizer, weight: Tensor, path: tuple[int, ...]) -> dict[str, Any]:
        state, names = optimizer.state.get(weight, {}), self._names.get(weight)
        first: dict[str, Any] = {}
        if names is None or (not state and any(names.values())):
            names, taken = {}, set(self._fused_keys)
            # A resumed run must draw the same random numbers as one that was never stopped.
            with random_state_restored({weight.device}) if state else contextlib.nullcontext():
                for position, step in ((i, self.steps[i]) for i in path if i in self.steps):
                    if not isinstance(made := step.init(weight), dict):
                        kind = type(made).__name__
                        raise TypeError(f"{step!r}.init must return a dict of state, not {kind}.")
                    names[position] = {key: free_name(key, taken) for key in made}
                    first.update(zip(names[position].values(), made.values(), strict=True))
            self._names[weight] = names
        if not state:
            return first
        for position, own in names.items():
            if missing := [key for key in own.values() if key not in state]:
                raise ValueError(
                    f"The state of {describe(optimizer, weight)} has no {missing[0]!r}, which "
                    f"{self.steps[position]!r} keeps. To start afresh, write del optimizer.state[parameter]."
                )
        return {}

    def run(self, position: int, tensors: list[Tensor], batch: Batch) -> list[Tensor]:
        # Each group with the step's settings under its own names. It is read-only, since a write would be lost.
        views = {
            key: MappingProxyType(group | {name: group[stored] for name, stored in batch.names.items()})
            for key, group in {id(group): group for group in batch.groups}.items()
        }
        rows = zip(tensors, batch.weights, batch.states, batch.groups, strict=True)
        with autocast_off(tensors[0]), contextlib.ExitStack() as checks:
            if capture.is_capturing(tensors[0].device):
                checks.enter_context(capture.updated_in_place(self.steps[position], batch.states))
            return [self._update(position, x, w, state, views[id(group)]) for x, w, state, group in rows]

    def _update(self, position: int, tensor: Tensor, weight: Tensor, stored: dict, group: Any) -> Tensor:
        step, names = self.steps[position], self._names[weight][position]
        state = {key: stored[name] for key, name in names.items()}
        # A copy, since the step may write to it, and it may be the parameter's `.grad`.
        result = step.update(tensor.to(weight.dtype, copy=True), weight, state, group)
        if state.keys() != names.keys():
            raise ValueError(
                f"{step!r}.update left the state {list(state)}, but init returned {list(names)}. Return every key "
                "from init, with None for a value that comes later."
            )
        stored.update({name: state[key] for key, name in names.items()})
        if not isinstance(result, Tensor) or result.shape != tensor.shape:
            raise ValueError(
                f"{step!r}.update was given {trees.describe(tensor)} but returned {trees.describe(result)}. "
                "Return a tensor of the same shape."
            )
        # A copy again, since it may be a view of the weight, or a buffer that the next call overwrites.
        return checked_result(step, tensor, result).to(tensor.dtype, copy=True)


def free_name(name: str, taken: set[str]) -> str:
    """Takes `name`, or else the first of name_2, name_3, ... that is free."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    taken.add(free := next(one for one in itertools.chain([name], numbered) if one not in taken))
    return free


def match_state(optimizer: Optimizer, weights: list[Tensor], keys: list[str]) -> None:
    """Refuses state of another shape than its weight, and gives it the weight's order in memory.

    A checkpoint keeps its own strides, and the fused kernel takes only tensors that agree in theirs. This runs at
    every step, so its loops stay in C.
    """
    _check_shapes(optimizer, weights, list(map(_gradient_of, weights)), "gradient")
    states = list(map(optimizer.state.get, weights, itertools.repeat({})))
    are_contiguous = all(map(Tensor.is_contiguous, weights))
    for key in keys:
        found: list[Any] = list(map(dict.get, states, itertools.repeat(key)))
        if type(None) in set(map(type, found)):
            found = [weight if x is None else x for weight, x in zip(weights, found, strict=True)]
        _check_shapes(optimizer, weights, found, repr(key))
        if not (are_contiguous and all(map(Tensor.is_contiguous, found))):
            for state, weight, tensor in zip(states, weights, found, strict=True):
                if _can_be_reordered(tensor, weight):
                    state[key] = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)


def _check_shapes(optimizer: Optimizer, weights: list[Tensor], tensors: list[Tensor], name: str) -> None:
    if list(map(Tensor.size, tensors)) != list(map(Tensor.size, weights)):
        weight, tensor = next((w, x) for w, x in zip(weights, tensors, strict=True) if w.shape != x.shape)
        raise ValueError(
            f"The {name} of {describe(optimizer, weight)} has shape {list(tensor.shape)}. After reshaping a "
            "parameter, set its grad to None and write del optimizer.state[parameter], or reshape those too."
        )


def _can_be_reordered(tensor: Tensor, weight: Tensor) -> bool:
    if weight.layout is not torch.strided or tensor.stride() == weight.stride() or shards.is_sharded(weight):
        return False
    # The first test is that the weight has no gaps in memory.
    return in_same_order(weight, weight) and not in_same_order(tensor, weight)
