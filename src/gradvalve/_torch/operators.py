"""Makes a custom derivative survive torch.compile, torch.func, torch.export and torch.fx.

Dynamo inlines an autograd.Function and can drop its backward without a word. Behind an operator that it
cannot see into, the Function is applied later, by the layer that records derivatives.
"""

import warnings
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, TypeVar, cast

import torch
from torch.fx import Proxy

from gradvalve._torch.tensors import transforms_active

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Inductor's disk cache knows an operator by its name and arguments alone, so this is passed as one.
# Raise it whenever an operator's schema, or the maths of a surrogate or of a built-in rule, changes.
VERSION = 2

_library = torch.library.Library("gradvalve", "FRAGMENT")


def never_compiled(function: Kernel) -> Kernel:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Kernel, torch._disable_dynamo(function))


def operator(name: str, arguments: str, returns: str) -> Callable[[Kernel], Kernel]:
    """Decorates a function so that tracers record it as `gradvalve::name`. Eager calls skip the dispatcher."""

    def register(kernel: Any) -> Any:
        _library.define(f"{name}({arguments}, int version) -> {returns}")

        def traced(*values: Any) -> Any:
            _warn_if_lowered(name)
            return kernel(*values[:-1])

        for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
            _library.impl(name, traced, key)
        registered = getattr(torch.ops.gradvalve, name).default

        def call(*values: Any) -> Any:
            return registered(*values, VERSION) if is_traced(*values) else kernel(*values)

        return call

    return register


def _warn_if_lowered(name: str) -> None:
    """The one trace that keeps the forward pass alone."""
    if name != "apply_rule" and any(
        frame.f_code.co_name == "run_decompositions" for frame, _ in walk_stack(None)
    ):
        warnings.warn(
            "run_decompositions() keeps the values of gradvalve's surrogates and hooks, but drops their "
            "gradients. Use the result for inference, and train the exported program before lowering it.",
            RuntimeWarning,
            stacklevel=1,
        )


def opaque_operator(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    shapes: Callable[..., Any],
    derivatives: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> Any:
    """An operator that compiled code calls back into. `derivatives` are its kernels for autograd and torch.func."""
    _library.define(name + signature)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    # Not a Meta kernel, which could not mix devices: tokens and a packed sequence's sizes stay on the CPU.
    torch.library.register_fake(f"gradvalve::{name}", shapes, lib=_library)
    if derivatives:
        _library.impl(name, derivatives[0], "Autograd")
        _library.impl(name, derivatives[1], "FuncTorchDynamicLayerFrontMode")
    return getattr(torch.ops.gradvalve, name).default


def leave_graph(reason: str) -> None:
    """Breaks the graph that Dynamo is tracing, if any. Under fullgraph=True the error gives the reason."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)


def is_exporting() -> bool:
    """In torch 2.9, Dynamo takes `torch.compiler.is_exporting()` to be true under torch.compile as well."""
    return torch.compiler._is_exporting_flag


def is_traced(*values: Any) -> bool:
    """Whether this call is being recorded into a graph."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return True
    first = values[0][0] if type(values[0]) is list else values[0]
    return isinstance(first, Proxy) or Proxy in map(type, values)


def applier(function: Any) -> Callable[..., Any]:
    """`function.apply`, for a Function written with `setup_context` as torch.func requires.

    That style costs more than the rest of a small call, so plain eager calls use a twin in the older one.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    def jvp(ctx: Any, *tangents: Any) -> Any:
        # PyTorch turns forward mode off in here, which makes an outer jvp see a zero.
        with torch.autograd.forward_ad._set_fwd_grad_enabled(transforms_active()):
            return written_jvp(ctx, *tangents)

    written_jvp, function.jvp = function.jvp, staticmethod(jvp)
    methods = {"forward": forward, "backward": function.backward, "jvp": jvp}
    twin: Any = type(function)(
        function.__name__, (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()}
    )
    return lambda *inputs: (function if transforms_active() else twin).apply(*inputs)
