"""What the recurrent layers need of the dispatcher and of Dynamo."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_BUILDER = "torch._dynamo.variables.builder"
_Key = torch._C.DispatchKey

below_autograd = torch._C._AutoDispatchBelowAutograd


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Records a graph even inside an operator's kernel, where the dispatcher has turned autograd off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


@functools.cache
def admit_to_dynamo(layer_type: type) -> None:
    """Dynamo refuses every subclass of torch.nn's recurrent layers. This lifts that for ours alone.

    Its `allow_rnn` option would also make it unroll the user's other layers. Importing it takes seconds, so
    if it is not loaded yet, this waits until it is.
    """

    def admit(builder: Any) -> None:
        wrap_module = builder.VariableBuilder.wrap_module

        @functools.wraps(wrap_module)
        def wrap_ours_too(self: Any, module: Any) -> Any:
            if not isinstance(module, layer_type):
                return wrap_module(self, module)
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(self, module)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    if _BUILDER in sys.modules:
        admit(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, admit))


class _AfterImport:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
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
