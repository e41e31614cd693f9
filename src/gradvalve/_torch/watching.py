"""The spots at which a whole run can be watched: every backward pass, custom Function and forward call.

Only the doctor imports this, after `features.DOCTOR` has been required.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradvalve._torch.backward import Node, function_of
from gradvalve._torch.features import find
from gradvalve._torch.tensors import is_jit_tracing

GRAD_MODE_SWITCH = torch._C._set_grad_enabled
unwatched = torch._C.DisableTorchFunction
_INHERITED = object()
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _INHERITED else setattr(owner, name, before)


def around_engine(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Sends `backward` and `autograd.grad` through `wrapper(run, roots, seeds, retain, create, inputs, ...)`."""
    run = torch.autograd._engine_run_backward
    return replaced(torch.autograd, "_engine_run_backward", functools.partial(wrapper, run))


def around_functions(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Sends custom Functions through `wrapper(apply, name, args, kwargs)`."""
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(native.__get__(None, cls), cls.__name__, args, kwargs)

    # Up to torch 2.13 `Function.apply` calls its base class's, so an `apply` that was bound earlier is seen too.
    owner = (
        torch.autograd.Function if vars(torch.autograd.Function)["apply"] is native else _SingleLevelFunction
    )
    return replaced(owner, "apply", classmethod(apply))


@contextlib.contextmanager
def hidden_from_fast_paths(mode: TorchFunctionMode) -> Iterator[None]:
    """Attention layers leave their fused inference kernels under any mode, which would change the numbers."""
    original = torch.overrides.has_torch_function

    def has_torch_function(arguments: Any) -> bool:
        if torch.overrides._get_current_function_mode() is not mode:
            return original(arguments)
        with torch.overrides._pop_mode_temporarily():
            return original(arguments)

    # TorchScript, while PyTorch has it, knows the function by its identity.
    get_builtins = find("jit._builtins._get_builtin_table")
    builtins = get_builtins() if get_builtins else {}
    builtins[id(has_torch_function)] = "aten::has_torch_function"
    try:
        with replaced(torch.overrides, "has_torch_function", has_torch_function):
            yield
    finally:
        del builtins[id(has_torch_function)]


@contextlib.contextmanager
def entered(mode: TorchFunctionMode) -> Iterator[None]:
    """Like `with mode:`, but a mode that was pushed meanwhile and never popped stays."""
    torch.overrides._push_mode(mode)
    try:
        yield
    finally:
        stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        for other in reversed(stack):
            if other is not mode:
                torch.overrides._push_mode(other)


def is_recording() -> bool:
    """Whether tensors are stand-ins just now, or a look at one would end up in somebody's trace."""
    return bool(
        torch._C._are_functorch_transforms_active() or is_jit_tracing() or torch.compiler.is_compiling()
    )


def undispatched() -> contextlib.AbstractContextManager[Any]:
    """Keeps measurements away from dispatch modes, such as a FLOP counter."""
    return torch._C._DisableTorchDispatch()


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base has changed in a way that autograd refuses.
        return None


def is_compile_wrapper(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename


def is_reentrant_checkpoint(node: Node) -> bool:
    return function_of(node) is CheckpointFunction


def free_saved_tensors(node: Node) -> None:
    """Does what the engine would have done, had the graph not been retained."""
    for name in _saved_names(node.__class__):
        try:
            kept = getattr(node, name)
            for one in kept if isinstance(kept, tuple) else (kept,):
                if one is not None and getattr(one, "data", True) is not None:
                    one.register_hooks(_drop, _refuse)
        except RuntimeError:  # It is freed already, or belongs to hooks such as a checkpoint's.
            continue


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _drop(_: Tensor) -> None:
    return None


def _refuse(_: None) -> Tensor:
    raise RuntimeError(_FREED)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"
