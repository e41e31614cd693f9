"""What the recurrent layers need of the dispatcher and of Dynamo."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from gradvalve._torch import dynamo


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Records a graph even inside an operator's kernel, where the dispatcher has turned autograd off."""
    excluded, keys = torch._C._dispatch_tls_local_exclude_set(), torch._C.DispatchKey
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield


@functools.cache
def admit_to_dynamo(layer_type: type) -> None:
    """Dynamo refuses every subclass of torch.nn's recurrent layers. This lifts that for ours alone.

    Its `allow_rnn` option would also make it unroll the user's other layers. On a PyTorch that lacks the
    method or the option, Dynamo is left to break the graph at the layer, with its own message.
    """

    def admit(builder: Any) -> None:
        try:
            wrap_module, _ = builder.VariableBuilder.wrap_module, builder.config.allow_rnn
        except AttributeError:
            return

        @functools.wraps(wrap_module)
        def wrap_ours_too(self: Any, module: Any) -> Any:
            if not isinstance(module, layer_type):
                return wrap_module(self, module)
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(self, module)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    dynamo.when_loaded(admit)
