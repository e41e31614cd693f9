"""Makes a custom derivative survive torch.compile, torch.func, torch.export and torch.fx.

Dynamo inlines an autograd.Function and can silently drop its backward. So traced code calls a `gradvalve::` library
operator, which Dynamo cannot see into, and whose kernel applies the Function when AOTAutograd or autograd runs it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy

from gradvalve._torch import features
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.patches import call_stack
from gradvalve._torch.tensors import is_jit_tracing, transforms_active

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Inductor's disk cache knows an operator by its name and arguments alone, so this is passed as one.
# Raise it whenever an operator's schema, or the maths of a surrogate or of a built-in rule, changes.
VERSION = 2

_library = torch.library.Library("gradvalve", "FRAGMENT")
_TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"


def operator(name: str, arguments: str, returns: str) -> Callable[[Kernel], Kernel]:
    """Decorates a function so that tracers record it as `gradvalve::name`. Eager calls skip the dispatcher."""

    def register(kernel: Any) -> Any:
        _library.define(f"{name}({arguments}, int version) -> {returns}")

        def traced(*values: Any) -> Any:
            features.TRACING.require()
            _warn_if_lowered(name)
            return kernel(*values[:-1])

        _library.impl(name, traced, "CompositeImplicitAutograd")
        _register_for_transforms(name, traced)
        registered = getattr(torch.ops.gradvalve, name).default

        def call(*values: Any) -> Any:
            if is_traced(*values):
                return registered(*values, VERSION)
            features.FUNCTIONS.require()
            return kernel(*values)

        return call

    return register


def _register_for_transforms(name: str, kernel: Callable[..., Any]) -> None:
    if features.find(f"_C.DispatchKey.{_TRANSFORMS_KEY}") is not None:  # Or else tracing is refused.
        _library.impl(name, kernel, _TRANSFORMS_KEY)


def _warn_if_lowered(name: str) -> None:
    """`run_decompositions()` replaces an operator by its forward operations, which drops our backward."""
    callers = (frame.f_code.co_name for frame in call_stack())
    if name not in ("apply_rule", "branch_settle") and "run_decompositions" in callers:
        warnings.warn(
            "run_decompositions() keeps the values of gradvalve's surrogates and hooks, but drops their "
            "gradients. Use the result for inference, and train the exported program before lowering it.",
            RuntimeWarning,
            stacklevel=1,
        )


def opaque_operator(
    name: str, schema: str, kernel: Callable, fake: Callable, derivatives: Any = (), tags: Any = ()
) -> Any:
    """An operator that compiled code calls back into. `derivatives` are its two kernels for autograd and torch.func."""
    _library.define(name + schema, tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    # Not a Meta kernel, which could not mix devices: tokens and a packed sequence's sizes stay on the CPU.
    torch.library.register_fake(f"gradvalve::{name}", fake, lib=_library)
    if derivatives:
        _library.impl(name, derivatives[0], "Autograd")
        _register_for_transforms(name, derivatives[1])
    return getattr(torch.ops.gradvalve, name).default


def is_traced(*values: Any) -> bool:
    """Whether this call is being recorded into a graph."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return True
    first = values[0][0] if type(values[0]) is list else values[0]
    return isinstance(first, Proxy) or Proxy in map(type, values)


def make_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, for a Function written with `setup_context` as torch.func requires.

    That style costs more than the rest of a small call, so outside torch.func a copy of the Function is applied
    whose `forward` takes `ctx`.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    def jvp(ctx: Any, *tangents: Any) -> Any:
        features.FORWARD_MODE.require()
        # PyTorch turns forward mode off in here, which makes an outer jvp see a zero.
        with torch.autograd.forward_ad._set_fwd_grad_enabled(transforms_active()):
            return written_jvp(ctx, *tangents)

    function.backward = staticmethod(skipped_by_dynamo(function.backward))
    written_jvp, function.jvp = function.jvp, staticmethod(jvp)
    methods = {f.__name__: staticmethod(f) for f in (forward, function.backward, jvp)}
    with_ctx: Any = type(function)(function.__name__, (torch.autograd.Function,), methods)

    def apply(*inputs: Any) -> Any:
        features.FUNCTIONS.require()
        return (function if transforms_active() else with_ctx).apply(*inputs)

    return apply


def has_fused_cells(device: torch.device) -> bool:
    """Other devices have these operators too, but may lay out what they keep for the backward pass in another way."""
    return device.type == "cuda" and not features.FUSED_CELLS.problem()


def fused_lstm_cell(from_input: Tensor, from_state: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The new h and c, and the activated gates i, f, z and o side by side."""
    return torch.ops.aten._thnn_fused_lstm_cell.default(from_input, from_state, c)


def fused_gru_cell(from_input: Tensor, from_state: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """The new h, and side by side the activated gates r, z and n, the old h and the state's term of n."""
    return torch.ops.aten._thnn_fused_gru_cell.default(from_input, from_state, h)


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


def has_replaced_weights(layer: Any) -> bool:
    """Whether a torch.nn recurrent layer's next forward pass would move its weights into a new buffer for cuDNN."""
    own, pairs = layer._parameters, zip(layer._flat_weights_names, layer._flat_weight_refs, strict=True)
    return not all(name in own and ref is not None and ref() is own[name] for name, ref in pairs)
