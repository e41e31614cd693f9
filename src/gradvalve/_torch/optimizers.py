"""An optimizer's hooks: installed so that copies keep them, and run once though `step` calls `super().step()`."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

_PREFIX = "_gradvalve"
_HOOK_TABLES = {
    "before_step": "_optimizer_step_pre_hooks",
    "after_step": "_optimizer_step_post_hooks",
    "before_load": "_optimizer_load_state_dict_pre_hooks",
    "after_load": "_optimizer_load_state_dict_post_hooks",
}
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def runs_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that never called `Optimizer.__init__`."""
    return _HOOK_TABLES["before_step"] in vars(optimizer)


def companion(optimizer: Optimizer, name: str) -> Any:
    return vars(optimizer).get(f"{_PREFIX}_{name}")


def install(optimizer: Optimizer, name: str, companion: Any) -> None:
    """Keeps `companion` on the optimizer, with those of its methods that `_HOOK_TABLES` names as hooks."""
    key = f"{_PREFIX}_{name}"
    vars(optimizer).update({key: companion, "__getstate__": _StateWithCompanions(optimizer)})
    for method, table in _HOOK_TABLES.items():
        if hasattr(companion, method):
            getattr(optimizer, table)[key] = getattr(companion, method)


def uninstall(optimizer: Optimizer, name: str) -> None:
    key = f"{_PREFIX}_{name}"
    del vars(optimizer)[key]
    for table in _HOOK_TABLES.values():
        getattr(optimizer, table).pop(key, None)
    if not any(attribute.startswith(_PREFIX) for attribute in vars(optimizer)):
        del vars(optimizer)["__getstate__"]


def with_closure_wrapped(
    args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """From within a step hook, whose `args` begin with the optimizer. None if the step has no closure."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


def forget_scaler(optimizer: Optimizer) -> None:
    """A GradScaler leaves these on a fused optimizer whose step raises, and would use them again."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def in_nested_step(optimizer: Optimizer) -> bool:
    """From within a step hook. A counter would be left wrong by a step that raises, so this reads the stack."""
    depth = 0
    frame: Any = sys._getframe(1)
    while frame is not None:
        # By name, because torch.compile runs altered copies of the code.
        if (
            frame.f_code.co_filename == _STEP_WRAPPER.co_filename
            and frame.f_code.co_name == _STEP_WRAPPER.co_name
        ):
            depth += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth > 1


class _StateWithCompanions:
    """Stands in for one optimizer's `__getstate__`, which drops all hooks."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Any = weakref.ref(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer(),)

    def __call__(self) -> dict[str, Any]:
        optimizer = self._optimizer()
        kind: Any = type(optimizer)
        state: dict[str, Any] = {**kind.__getstate__(optimizer), "__getstate__": self}
        state.update({key: value for key, value in vars(optimizer).items() if key.startswith(_PREFIX)})
        for table in _HOOK_TABLES.values():
            hooks = getattr(optimizer, table).items()
            state.setdefault(table, OrderedDict((k, hook) for k, hook in hooks if str(k).startswith(_PREFIX)))
        return state
