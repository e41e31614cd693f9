"""An optimizer's hooks: installed so that copies keep them, and run once though `step` calls `super().step()`.

A *companion* is an object of ours that lives on an optimizer under a name. Its methods that `_HOOK_TABLES` names
become the optimizer's hooks.
"""

import functools
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from gradvalve._torch.patches import call_stack

_PREFIX = "_gradvalve"
_HOOK_TABLES = {
    "before_step": "_optimizer_step_pre_hooks",
    "after_step": "_optimizer_step_post_hooks",
    "after_save": "_optimizer_state_dict_post_hooks",
    "before_load": "_optimizer_load_state_dict_pre_hooks",
    "after_load": "_optimizer_load_state_dict_post_hooks",
}
_TABLE_NAMES = set(_HOOK_TABLES.values())


def runs_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    return vars(optimizer).keys() >= _TABLE_NAMES


def companion(optimizer: Optimizer, name: str) -> Any:
    return vars(optimizer).get(f"{_PREFIX}_{name}")


def install(optimizer: Optimizer, name: str, companion: Any) -> None:
    """Keeps `companion` on the optimizer, and registers its hooks."""
    key = f"{_PREFIX}_{name}"
    vars(optimizer).update({key: companion, "__reduce_ex__": _ReduceWithCompanions(optimizer)})
    for method, table in _HOOK_TABLES.items():
        if hasattr(companion, method):
            getattr(optimizer, table)[key] = getattr(companion, method)
    # First, so that other hooks, such as an EMA's, see the final weights.
    if hasattr(companion, "after_step"):
        getattr(optimizer, _HOOK_TABLES["after_step"]).move_to_end(key, last=False)


def uninstall(optimizer: Optimizer, name: str) -> None:
    key = f"{_PREFIX}_{name}"
    del vars(optimizer)[key]
    for table in _HOOK_TABLES.values():
        getattr(optimizer, table).pop(key, None)
    if not any(attribute.startswith(_PREFIX) for attribute in vars(optimizer)):
        vars(optimizer).pop("__reduce_ex__", None)


def observe(optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., Any]) -> list[Any]:
    """Registers step hooks, the first ahead of all others. Copies of the optimizer do not get them."""
    first = optimizer.register_step_pre_hook(before)
    getattr(optimizer, _HOOK_TABLES["before_step"]).move_to_end(first.id, last=False)
    return [first, optimizer.register_step_post_hook(after)]


def wrap_step(owner: Any) -> None:
    """Sends `owner.step()` through the `around_step` of the "hooks" companion: no hook runs when a step raises.

    `owner` is an optimizer, or a wrapper that has one as its `optimizer`.
    """
    if not isinstance(inner := vars(owner).get("step"), _WrappedStep):
        vars(owner)["step"] = _WrappedStep(owner, inner)


def unwrap_step(optimizer: Optimizer) -> None:
    """If a scheduler has wrapped the step since, ours stays inside its wrapper and does nothing."""
    if isinstance(step := vars(optimizer).get("step"), _WrappedStep):
        del vars(optimizer)["step"]
        vars(optimizer).update({} if step.inner is None else {"step": step.inner})


def steps_during_backward(optimizer: Optimizer) -> bool:
    """Whether it is a ZeroRedundancyOptimizer whose work DDP's communication hook does, and not its `step`."""
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


def with_closure_wrapped(
    args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """From within a step hook, whose `args` begin with the optimizer. None if the step has no closure."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


def without_trainer_wrappers(optimizer: Any) -> Any:
    """Those pass `step` on to their `optimizer`, and do nothing to the weights themselves."""
    wrappers = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}
    while not wrappers.isdisjoint(kind.__name__ for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def metadata_of(state: object) -> dict[str, Any]:
    """A module's `state_dict` has this attribute, so `torch.load(weights_only=True)` keeps it on an OrderedDict."""
    return getattr(state, "_metadata", {})


def with_metadata(state: dict[Any, Any], metadata: dict[str, Any]) -> dict[Any, Any]:
    result: Any = OrderedDict(state)
    result._metadata = metadata
    return result


def in_nested_step(optimizer: Optimizer) -> bool:
    """From within a step hook: whether it runs for a `super().step()` call."""
    return step_depth(optimizer) > 1


def step_depth(optimizer: Optimizer) -> int:
    """How many calls of its `step` are under way. A counter would be left wrong by one that raises."""
    # By name, because torch.compile runs altered copies of the code.
    name, file = _code_that_runs_hooks()
    steps = (f for f in call_stack() if f.f_code.co_name == name and f.f_code.co_filename == file)
    return sum(frame.f_locals.get("self") is optimizer for frame in steps)


@functools.cache
def _code_that_runs_hooks() -> tuple[str, str]:
    code = Optimizer.profile_hook_step(lambda: None).__code__
    return code.co_name, code.co_filename


class _WrappedStep:
    """Replaces one object's bound `step`, as a scheduler's wrapper does.

    A reference to the object would make a cycle, and the optimizer's state would wait for the garbage collector. So
    this holds the object's `__dict__`, and removes itself from that when the object dies. If the user still has this
    `step` then, it runs on a new object with the same `__dict__`, as a bound method would go on working.
    """

    def __init__(self, owner: Any, inner: Callable[..., Any] | None) -> None:
        self._kind, self._attributes, self.inner = type(owner), vars(owner), inner
        self._owner: Any = weakref.ref(owner, functools.partial(self._attributes.pop, "step"))
        self.__name__, self.__qualname__ = "step", f"{type(owner).__name__}.step"
        self.__signature__ = inspect.signature(MethodType(type(owner).step, owner))  # A GradScaler reads it.
        if hasattr(inner, "_wrapped_by_lr_sched"):
            self._wrapped_by_lr_sched = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__, None)

    @property
    def __self__(self) -> Any:
        if (owner := self._owner()) is None:
            owner = object.__new__(self._kind)
            owner.__dict__ = self._attributes
        return owner

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler that is made later calls this, with the optimizer."""
        return lambda _, *args, **kwargs: self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = owner = self.__self__
        # A scheduler's wrapper is of no use once the object that it refers to has died.
        step = self.inner if self.inner and self._owner() is owner else MethodType(type(owner).step, owner)
        if not runs_hooks(owner):
            optimizer = owner.optimizer
        hooks = companion(optimizer, "hooks")
        return step(*args, **kwargs) if hooks is None else hooks.around_step(optimizer, step, args, kwargs)


class _ReduceWithCompanions:
    """Replaces one optimizer's `__reduce_ex__`, since `Optimizer.__getstate__` drops all hooks."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Any = weakref.ref(optimizer)

    def __call__(self, protocol: int) -> Any:
        optimizer = self._optimizer()
        kind: Any = type(optimizer)
        make, arguments, *rest = kind.__reduce_ex__(optimizer, protocol)
        if not (rest and isinstance(rest[0], dict)):
            return make, arguments, *rest
        # These are bound to this very optimizer, so a copy gets its own.
        state = {k: v for k, v in rest[0].items() if k not in ("__reduce_ex__", "__getstate__", "step")}
        state.update({key: value for key, value in vars(optimizer).items() if key.startswith(_PREFIX)})
        for table in _HOOK_TABLES.values():
            hooks = getattr(optimizer, table).items()
            state.setdefault(table, OrderedDict((k, hook) for k, hook in hooks if str(k).startswith(_PREFIX)))
        is_wrapped = getattr(companion(optimizer, "hooks"), "acts_after_the_step", False)
        return _new_optimizer, (make, arguments, is_wrapped), state, *rest[1:]


def _new_optimizer(make: Callable[..., Optimizer], arguments: tuple[Any, ...], is_wrapped: bool) -> Optimizer:
    """Pickles name this function."""
    optimizer = make(*arguments)
    vars(optimizer)["__reduce_ex__"] = _ReduceWithCompanions(optimizer)
    if is_wrapped:
        wrap_step(optimizer)
    return optimizer


def _StateWithCompanions(optimizer: Optimizer) -> Callable[[], Any]:
    """The pickles of 0.1.0 call this, and keep the result as the optimizer's `__getstate__`."""
    reference = weakref.ref(_new_optimizer(lambda: optimizer, (), is_wrapped=True))
    get_state: Any = type(optimizer).__getstate__
    return lambda: get_state(reference())
