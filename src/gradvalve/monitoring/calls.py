"""Keeps what it takes to run a step's forward and backward passes again, until that step is over."""

import collections
import contextlib
import copy
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from gradvalve import trees
from gradvalve._torch.tensors import buffer_table, version
from gradvalve.engine import scaling
from gradvalve.monitoring.variables import Binding, Bindings, Variables, assign, changed

MOST_CALLS = 1024
LARGE_INPUT = (
    2**26
)  # In bytes. A larger argument is more likely the data set than a batch, and is not copied.
_LARGE_BUFFER = 2**16  # In elements. A larger buffer is copied anew only if it is known to have changed.


class RandomStates:
    """Of Python, NumPy, PyTorch on the CPU and on these devices, and these generators."""

    def __init__(self, devices: set[torch.device], generators: list[Any]) -> None:
        self.devices, self.generators = devices, generators
        self._setters: list[tuple[Any, ...]] = [(random.setstate, random.getstate())]
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self._setters.append((numpy.set_state, numpy.get_state(legacy=False)))
        for device in devices:
            if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
                self._setters.append((module.set_rng_state, module.get_rng_state(device), device))  # type: ignore[union-attr]
        self._setters += [(one.set_state, one.get_state()) for one in (torch.default_generator, *generators)]

    def restore(self) -> None:
        for setter, *arguments in self._setters:
            setter(*arguments)


@dataclasses.dataclass
class Call:
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # Copies, as they were before the call.
    random_states: RandomStates
    autocast: dict[str, torch.dtype | None]  # By the type of device.
    loss_scale: scaling.LossScale | None
    variables: Variables
    # Only those that the step's earlier calls have not left so, since a replay of those makes them again.
    bindings: list[Binding]
    loss: Tensor | float | None = None

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """Those that the call was made in. Random streams and variables are left for the caller to put back."""
        self.random_states.restore()
        assign(self.bindings)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(scaling.only(self.loss_scale))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield


def copied(tree: Any) -> Any:
    """With containers and tensors of its own, since the call or the next batch may write to the given ones."""
    leaves, rebuild = trees.flatten(tree)
    return rebuild(list(map(_copied_leaf, leaves)))


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not isinstance(leaf, torch.nn.Parameter):
        is_large = leaf.numel() * leaf.itemsize > LARGE_INPUT
        return (leaf.detach() if is_large else leaf.detach().clone()).requires_grad_(leaf.requires_grad)
    if isinstance(leaf, collections.UserDict):  # As a tokenizer's batch is.
        (result := copy.copy(leaf)).data = copied(leaf.data)
        return result
    if isinstance(leaf, Iterator):
        raise TypeError(
            f"A replayable function was given a {type(leaf).__name__}, from which a replay would take other batches, "
            "and take them away from the run. Draw the batch outside the function, and pass it in."
        )
    is_array = type(leaf).__module__ == "numpy" and getattr(leaf, "nbytes", 0) <= LARGE_INPUT
    return copy.copy(leaf) if is_array else leaf


def loss_in(result: Any) -> Tensor | float | None:
    """What the function returned, if that is one number; or else its first item, or its "loss"."""
    if isinstance(result, (tuple, list)) and result:
        result = result[0]
    elif isinstance(result, dict):
        result = result.get("loss")
    if type(result) is Tensor and result.is_floating_point() and result.numel() == 1:
        return result
    return result if isinstance(result, float) else None


@dataclasses.dataclass
class SavedBuffer:
    table: dict[str, Any]
    name: str
    tensor: Tensor
    values: Tensor
    version: int


class Recorder:
    def __init__(self, model: Module) -> None:
        self.model = model
        self.calls: list[Call] = []
        self.dropped = 0  # The calls of this step beyond MOST_CALLS.
        self.buffers: dict[int, SavedBuffer] = {}  # As they were before the first call.
        self.attributes: list[
            tuple[dict[str, Any], dict[str, Any]]
        ] = []  # Each module's, and a copy from then.
        self._left: Bindings = {}  # By the last call.
        self.is_spent = self.is_replaying = False
        self.depth = 0  # How many replayable calls are under way.
        self._witness: tuple[int, int, int] | None = None  # `_first_gradient`, as the last call left it.
        self._generators: list[torch.Generator] | None = None
        self._devices: set[torch.device] = set()

    def clear(self) -> None:
        self.calls, self.dropped, self._witness, self.is_spent = [], 0, None, False
        self.attributes, self._left = [], {}

    def spend(self) -> list[Tensor | float]:
        """An optimizer has stepped on the calls so far. Returns their losses, unless another had done so before."""
        was_spent, self.is_spent = self.is_spent, True
        return [call.loss for call in self.calls if call.loss is not None and not was_spent]

    def begin(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        now = self._first_gradient()
        if self.is_spent or self._witness not in (None, now):  # Or else the script has cleared the gradients.
            self.clear()
        self._witness = now
        if not self.calls:
            self._save_model()
        bindings = (variables := Variables(function, args)).read()
        values = (*args, *kwargs.values(), *(one.value for one in bindings.values()))
        generators = [*(self._generators or ()), *(x for x in values if type(x) is torch.Generator)]
        kinds = {"cpu", *(device.type for device in self._devices)}
        autocast = {x: torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in kinds}
        states = RandomStates(self._devices, generators)
        arguments, fresh = copied((args, kwargs)), changed(bindings, self._left)
        return Call(function, arguments, states, autocast, scaling.declared(), variables, fresh)

    def end(self, call: Call, result: Any) -> None:
        loss, self._left = loss_in(result), call.variables.read()
        call.loss = loss.detach().reshape(()).float().clone() if isinstance(loss, Tensor) else loss
        if len(self.calls) < MOST_CALLS:
            self.calls.append(call)
        else:
            self.dropped += 1
        before, self._witness = self._witness, self._first_gradient()
        if (
            self._witness == before
        ):  # It has run no backward pass, so one that follows may change the version.
            self._witness = None

    def _first_gradient(self) -> tuple[int, int, int] | None:
        """The id of the first parameter that has a gradient, that of the gradient, and its version."""
        weight = next((weight for weight in self.model.parameters() if weight.grad is not None), None)
        return None if weight is None else (id(weight), id(weight.grad), version(weight.grad))  # type: ignore[arg-type]

    @torch.no_grad()
    def _save_model(self) -> None:
        old, self.buffers = self.buffers, {}
        modules = list(self.model.modules())
        # DDP's attributes say which collectives it has run, and those must not run again.
        self.attributes = [
            (vars(x), vars(x).copy()) for x in modules if not isinstance(x, DistributedDataParallel)
        ]
        for table in map(buffer_table, modules):
            for name, tensor in table.items():
                if type(tensor) is Tensor:
                    known = old.get(id(tensor))
                    if not (known and tensor.numel() > _LARGE_BUFFER and known.version == version(tensor)):
                        known = SavedBuffer(table, name, tensor, tensor.clone(), version(tensor))
                    self.buffers[id(tensor)] = known
        devices = {weight.device for weight in self.model.parameters()}
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if self._generators is None:
            attributes = (value for module in modules for value in vars(module).values())
            self._generators = [value for value in attributes if type(value) is torch.Generator]
