"""Changes to Dynamo. Importing it takes seconds, so each of them waits until the program does."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from gradvalve._torch import features

_BUILDER = "torch._dynamo.variables.builder"
_SKIP_HOOK_GUARDS = "skip_nnmodule_hook_guards"


def when_loaded(change: Callable[[Any], object]) -> None:
    """Calls `change` with the module of Dynamo's `VariableBuilder`, now or once that has been imported."""
    if _BUILDER in sys.modules:
        change(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, change))


def guard_module_hooks() -> None:
    """Makes compiled code notice a module's hooks.

    By default Dynamo does not guard on a module having no hooks. A graph that was compiled without a hook would
    go on running after one is added, and would also serve another model of the same class that has one.
    """
    if "torch._dynamo" not in sys.modules:
        _guard_module_hooks_later()
        return
    features.MODULE_HOOKS.require()
    if _turn_hook_guards_on():
        torch.compiler.reset()


@functools.cache
def _guard_module_hooks_later() -> None:
    when_loaded(lambda _: _turn_hook_guards_on())


def _turn_hook_guards_on() -> bool:
    """Returns whether they were off. A PyTorch without the option is taken to guard always."""
    config: Any = features.find("_dynamo.config:_config") or {}
    if _SKIP_HOOK_GUARDS not in config:
        return False
    options = sys.modules["torch._dynamo.config"]
    was_off = getattr(options, _SKIP_HOOK_GUARDS)
    setattr(options, _SKIP_HOOK_GUARDS, False)
    config[_SKIP_HOOK_GUARDS].default = False  # The line above may hold for this thread only.
    return was_off


class _AfterImport:
    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self.name: str | None = name
        self.then = then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = None
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                self.then(module)

        spec.loader.exec_module = execute_then
        return spec
