"""Puts a layer between user code and PyTorch, for the checks that run that code again with other numbers.

Only the doctor imports this, after `features.DOCTOR` has been required.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from gradvalve._torch.patches import Patch

_OVERRIDE_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class Interceptor(TorchFunctionMode):
    """A mode that also sees custom Functions, and the calls inside backward passes. The last one entered goes first."""

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def apply(self, apply: Callable[..., Any], function: type, args: Any, kwargs: Any) -> Any:
        return apply(*args, **kwargs)

    def backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with (
            self
        ):  # `Tensor.backward` has passed through every mode, and each has taken itself off the stack.
            return engine(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        # Up to torch 2.13 `Function.apply` is written in Python, and calls its base class's.
        written = getattr(vars(torch.autograd.Function)["apply"], "__func__", None)
        is_in_python = getattr(written, "__module__", None) == torch.autograd.Function.__module__
        owner = _SingleLevelFunction if is_in_python else torch.autograd.Function
        inner = vars(owner).get("apply", vars(torch._C._FunctionBase)["apply"])

        def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
            bound = inner.__get__(None, cls)
            return self.apply(bound, cls, args, kwargs) if is_open else bound(*args, **kwargs)

        engine = functools.partial(self.backward, torch.autograd._engine_run_backward)
        is_open = True  # An `apply` that was put in a variable outlives the patch.
        try:
            with (
                Patch(owner, "apply", classmethod(apply)),
                Patch(torch.autograd, "_engine_run_backward", engine),
                self,
            ):
                yield
        finally:
            is_open = False


def is_inside_function() -> bool:
    """Whether the `forward` of a custom Function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@functools.lru_cache(maxsize=1024)
def body_that_detaches(func: Any) -> Callable[..., Any] | None:
    """For a function of `torch.nn.functional` that stops a gradient, a copy whose inner calls a mode can see."""
    if not isinstance(func, types.FunctionType) or func.__module__ != torch.nn.functional.__name__:
        return None
    if not any("detach" in name or "no_grad" in name for name in func.__code__.co_names):
        return None
    names = {**func.__globals__, **dict.fromkeys(_OVERRIDE_TESTS, lambda *_: False)}
    body = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def set_version(tensor: Tensor, number: int) -> None:
    """After a write has been undone, so that a graph that has saved the tensor still accepts it."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def has_implicit_gradient(operation: Any) -> bool:
    """For a call or a Function that samples by rejection: its gradient is that of the quantile, not of the draw."""
    return operation is torch._standard_gamma or operation is torch.distributions.dirichlet._Dirichlet


def is_module_hook(function: type) -> bool:
    return function is torch.nn.modules._functions.BackwardHookFunction


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live table of `register_hook`, or an empty one."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """The same for `register_post_accumulate_grad_hook`."""
    return {} if tensor._post_accumulate_grad_hooks is None else tensor._post_accumulate_grad_hooks
