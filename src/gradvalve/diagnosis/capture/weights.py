"""The leaves that a run trains, and what the user calls them."""

import dataclasses
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve._torch.parallel import sharded_original
from gradvalve._torch.watching import WRAPPER_NAMES, is_initialised
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.frames import Stack, UserFrames
from gradvalve.diagnosis.findings import Line

_WIDEST_CONTAINER = 256
_FULL_SEARCHES = 3
_MOST_CACHED = 4096
_MODULE_ATTRIBUTES = set(vars(Module()))


@dataclasses.dataclass(eq=False)
class Holder:
    """What is known of one optimizer."""

    line: Line | None  # Where it was made, or None if that was before the doctor began to watch.
    number: int  # How many weights were known by then. Any with a larger `number` is younger.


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
        self.layer: Callable[[], Module | None] = lambda: None  # The module whose attribute it is.
        self.is_attribute = False  # Whether it is a plain tensor that a module keeps.
        self.is_unregistered = False  # Whether a module keeps it, or its layer, in a plain list or dict.
        self.made_at: Stack = ()  # For a Parameter that was made under watch.
        self.holder: Holder | None = None  # The latest optimizer that it was given to.
        self.has_moved = False  # Whether its value has changed since its first backward pass.
        self.checksum: int | None = None  # Of its value when last read.
        # Whether the script's own code has copied its gradient or combined it with other tensors.
        self.is_gradient_used = False
        # How many results of `weight - rate * gradient` nothing has used, and the line of the latest.
        self.unused_updates = 0
        self.update_line: Line | None = None
        self.thread: threading.Thread | None = None  # The one whose backward pass has last reached it.

    @property
    def is_in_other_hands(self) -> bool:
        """Whether another thread trains it. To read its `.grad` while that one clears it can crash the process."""
        return (
            self.thread is not None
            and self.thread is not threading.current_thread()
            and self.thread.is_alive()
        )

    @property
    def is_in_eval_mode(self) -> bool:
        return (layer := self.layer()) is not None and not layer.training

    @property
    def is_trained(self) -> bool:
        return self.is_optimized or self.is_parameter


class Member(NamedTuple):
    """A parameter of a model, as it was when the model was last looked at."""

    path: str
    layer_type: str
    is_frozen: bool
    weight: Weight | None  # None if nothing else has met it.


class WeightRegistry:
    def __init__(self, frames: UserFrames) -> None:
        self._frames = frames
        self._known: WeakIdDict[Weight] = WeakIdDict()
        self._optimized: dict[int, Weight] = {}  # By their tensor's id, which is a faster lookup.
        self._count = 0
        self._full_searches = 0
        self._owners: dict[str, set[str]] = {}  # For each path, the variables of the modules that have it.
        self._holders: WeakIdDict[Holder] = WeakIdDict(weakref.ref)
        self.saw_optimizer = False
        self.has_gathered = False  # Whether FSDP2 computes with copies, which it frees after each use.
        # The parameters of each module, in its own order, by the module's variable and class.
        self.models: dict[tuple[str, str], list[Member]] = {}

    def of(self, tensor: Tensor) -> Weight:
        if (weight := self._optimized.get(id(tensor))) is not None and weight.tensor() is tensor:
            return weight
        if (weight := self._known.get(tensor)) is None:
            if type(tensor) is not Tensor and (sharded := sharded_original(tensor)) is not None:
                self.has_gathered = True
                weight = self._known[tensor] = self.of(sharded)
                return weight
            self._count += 1
            weight = self._known[tensor] = Weight(tensor, self._count)
        elif weight.is_optimized and weight.tensor() is tensor and len(self._optimized) < _MOST_CACHED:
            self._optimized[id(tensor)] = weight
        return weight

    def of_optimizer(self, optimizer: Optimizer) -> list[Weight]:
        return [self.of(tensor) for group in optimizer.param_groups for tensor in group["params"]]

    def holder_of(self, optimizer: Optimizer, line: Line | None = None) -> Holder:
        """Records that the optimizer holds its weights. `line` is given while it is being made."""
        weights = self.of_optimizer(optimizer)
        holder = self._holders.setdefault(optimizer, Holder(line, self._count))
        for weight in weights:
            weight.holder = holder
        self.saw_optimizer = True
        return holder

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
            if "param_groups" in vars(value):
                self.holder_of(value)
        elif depth and not variable.startswith("_"):
            for suffix, member in _members(value):
                self._consider(variable + suffix, member, modules, depth - 1)

    def _name_members(self, variable: str, module: Module) -> None:
        while type(module).__name__ in ("DistributedDataParallel", "DataParallel"):
            module = module.get_submodule("module")
        layers = list(module.named_modules())
        members = []
        for prefix, layer in layers:
            for name, tensor in Module.named_parameters(layer, recurse=False):
                weight = self._known.get(tensor)
                path = ".".join(x for x in (*prefix.split("."), name) if x and x not in WRAPPER_NAMES)
                members.append(Member(path, type(layer).__name__, not tensor.requires_grad, weight))
                if weight is not None and len(layers) > weight.module_size:
                    weight.path, weight.variable, weight.is_named = path, variable, True
                    weight.module_size, weight.layer_type = len(layers), type(layer).__name__
                    # A DTensor is marked as a parameter only after the doctor may have met it.
                    weight.layer, weight.is_parameter = weakref.ref(layer), True
            for name in vars(layer).keys() - _MODULE_ATTRIBUTES:
                self._name_attribute(
                    variable, ".".join(filter(None, (prefix, name))), layer, vars(layer)[name]
                )
        if any(member.weight and member.weight.variable == variable for member in members):
            self.models[variable, type(module).__name__] = members

    def _name_attribute(self, variable: str, path: str, layer: Module, value: Any) -> None:
        """Names the weights that a module has as attributes and that its `parameters()` leaves out."""
        if type(value) is Tensor and (weight := self._known.get(value)) and weight.layer() is None:
            weight.path, weight.is_named, weight.layer = path, True, weakref.ref(layer)
            weight.is_attribute = True
        for suffix, member in _members(value) if type(value) in (list, tuple, dict) else ():
            if issubclass(type(member), Module) and is_initialised(member):
                parts = [(f".{name}", x, member) for name, x in Module.named_parameters(member)]
            else:
                parts = [("", member, layer)] if type(member) is Parameter else []
            for name, tensor, owner in parts:
                if (weight := self._known.get(tensor)) is not None and not weight.module_size:
                    weight.path, weight.variable, weight.is_named = path + suffix + name, variable, True
                    weight.layer, weight.is_unregistered = weakref.ref(owner), True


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
