"""The leaves that a run trains, and what the user calls them."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve._torch.watching import WRAPPER_NAMES, is_initialised
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.frames import UserFrames

_WIDEST_CONTAINER = 256
_FULL_SEARCHES = 3


class Weight:
    """What is known of one leaf tensor. It outlives the tensor, so that the report can name it."""

    def __init__(self, tensor: Tensor, number: int) -> None:
        self.tensor = weakref.ref(tensor)
        self.number = number
        self.is_parameter = isinstance(tensor, Parameter)
        self.path = "a lazy parameter" if is_lazy(tensor) else f"a tensor of shape {list(tensor.shape)}"
        self.variable = ""  # The script's name for the module that `path` starts from.
        self.layer_type = ""
        self.is_named = self.was_looked_up = False  # Whether `path` is final; whether `look_up` has seen it.
        self.is_optimized = False  # Whether an optimizer that holds it has stepped.
        self.was_reached = False  # Whether a gradient has ever arrived.
        self.steps_unreached = 0  # How often its optimizer stepped before that.
        # The number of submodules of the outermost module found to hold it.
        self.module_size = 0

    @property
    def is_trained(self) -> bool:
        return self.is_optimized or self.is_parameter


class WeightRegistry:
    def __init__(self, frames: UserFrames) -> None:
        self._frames = frames
        self._known: WeakIdDict[Weight] = WeakIdDict()
        self._count = 0
        self._full_searches = 0
        self._owners: dict[str, set[str]] = {}  # For each path, the variables of the modules that have it.
        self.saw_optimizer = False

    def of(self, tensor: Tensor) -> Weight:
        if (weight := self._known.get(tensor)) is None:
            self._count += 1
            weight = self._known[tensor] = Weight(tensor, self._count)
        return weight

    def of_optimizer(self, optimizer: Optimizer) -> list[Weight]:
        return [self.of(tensor) for group in optimizer.param_groups for tensor in group["params"]]

    def alive(self) -> list[tuple[Tensor, Weight]]:
        return self._known.items()

    def name(self, weight: Weight) -> str:
        """Its name in its module, after the module's variable where two modules use that name."""
        is_shared = weight.variable and len(self._owners.get(weight.path, ())) > 1
        return f"{weight.variable}.{weight.path}" if is_shared else weight.path

    def names(self, weights: Iterable[Weight]) -> list[str]:
        return [self.name(weight) for weight in sorted(set(weights), key=lambda weight: weight.number)]

    def look_up(self, weights: Iterable[Weight]) -> None:
        """Names new weights from the variables on the call stack, or else from all live modules."""
        wanted = [weight for weight in weights if not weight.was_looked_up]
        if not wanted:
            return
        modules: set[int] = set()
        for variable, value in self._variables():
            self._consider(variable, value, modules, 2)
        lost = any(weight.is_parameter and not weight.module_size for weight in wanted)
        if lost and any(not w.is_named for w in wanted) and self._full_searches < _FULL_SEARCHES:
            self._full_searches += 1
            for value in gc.get_objects():
                if issubclass(type(value), Module):
                    self._consider(type(value).__name__, value, modules, 0)
        for weight in wanted:
            weight.was_looked_up = True
            if weight.module_size:
                self._owners.setdefault(weight.path, set()).add(weight.variable)

    def _variables(self) -> Iterator[tuple[str, Any]]:
        """Outermost first, since that is where a model has its own name and is not `self`."""
        for frame in reversed(list(self._frames.whole_stack())):
            if self._frames.own_file(frame.f_code):
                yield from list(frame.f_globals.items())
                yield from list(frame.f_locals.items())

    def _consider(self, variable: str, value: Any, modules: set[int], depth: int) -> None:
        # Not `isinstance`, which reads `__class__` and would make a lazy proxy load its target.
        kind = type(value)
        if issubclass(kind, Module):
            if id(value) not in modules and is_initialised(value):
                modules.add(id(value))
                self._name_members(variable, value)
        elif issubclass(kind, Tensor):
            if (weight := self._known.get(value)) is not None and not weight.is_named:
                # A member of a container keeps this name only until a variable of its own is found.
                is_final = depth == 2 or ("[" not in variable and len(variable) > 1)
                weight.path, weight.is_named = variable, is_final
        elif issubclass(kind, Optimizer):
            self.saw_optimizer = True
        elif depth and not variable.startswith("_"):
            for suffix, member in _members(value):
                self._consider(variable + suffix, member, modules, depth - 1)

    def _name_members(self, variable: str, module: Module) -> None:
        while type(module).__name__ in ("DistributedDataParallel", "DataParallel"):
            module = module.get_submodule("module")
        layers = list(module.named_modules())
        for prefix, layer in layers:
            for name, tensor in Module.named_parameters(layer, recurse=False):
                weight = self._known.get(tensor)
                if weight is not None and len(layers) > weight.module_size:
                    parts = (x for x in (*prefix.split("."), name) if x and x not in WRAPPER_NAMES)
                    weight.path, weight.variable, weight.is_named = ".".join(parts), variable, True
                    weight.module_size, weight.layer_type = len(layers), type(layer).__name__


def _members(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _WIDEST_CONTAINER:
        return [(f"[{index}]", member) for index, member in enumerate(value)]
    if kind is dict and len(value) <= _WIDEST_CONTAINER:
        return [(f"[{key!r}]", member) for key, member in value.items() if type(key) in (str, int)]
    if kind.__module__ == "builtins" or issubclass(kind, type):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [(f".{name}", member) for name, member in list(attributes.items())[:_WIDEST_CONTAINER]]
