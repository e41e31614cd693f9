"""The places at which a whole run can be watched: every backward pass, custom Function and forward call.

Only the doctor imports this, after `features.DOCTOR` has been required.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from gradvalve._torch.backward import running_node
from gradvalve._torch.checkpoints import is_reentrant
from gradvalve._torch.features import find
from gradvalve._torch.nodes import Node
from gradvalve._torch.patches import Patch
from gradvalve._torch.tensors import dispatch_mode_active

GRAD_MODE_SWITCH = torch._C._set_grad_enabled
unwatched = torch._C.DisableTorchFunction
# Without their Python wrappers, since they are asked at each of the script's calls.
_in_transform, _in_trace = torch._C._are_functorch_transforms_active, find("_C._is_tracing") or bool
# What torch.compile, activation checkpointing and FSDP add to the names of parameters.
WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_FREED = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Saved intermediate values of the graph are freed when you call .backward() or "
    "autograd.grad(). Specify retain_graph=True if you need to backward through the graph a second time or if "
    "you need to access saved tensors after calling backward."
)
_REFUSED = "gradvalve.refused"


def around_engine(wrapper: Callable[..., Any]) -> Patch:
    """Sends `backward` and `autograd.grad` through `wrapper(run, roots, seeds, retain, create, inputs, ...)`."""
    run = torch.autograd._engine_run_backward
    return Patch(torch.autograd, "_engine_run_backward", functools.partial(wrapper, run))


def around_functions(wrapper: Callable[..., Any]) -> Patch:
    """Sends custom Functions through `wrapper(apply, function, args, kwargs)`."""
    native = vars(torch._C._FunctionBase)["apply"]

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(native.__get__(None, cls), cls, args, kwargs)

    # Up to torch 2.13 `Function.apply` calls its base class's, so an `apply` that was bound earlier is seen too.
    is_native = vars(torch.autograd.Function)["apply"] is native
    return Patch(torch.autograd.Function if is_native else _SingleLevelFunction, "apply", classmethod(apply))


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
        with Patch(torch.overrides, "has_torch_function", has_torch_function):
            yield
    finally:
        del builtins[id(has_torch_function)]


class RemovableMode:
    """Keeps a mode on this thread's stack, from which it can be taken for a while: a mode slows every call."""

    def __init__(self) -> None:
        self._mode: TorchFunctionMode | None = None
        self._taken_by: int | None = None  # A thread.
        self._depth = 0

    @contextlib.contextmanager
    def entered(self, mode: TorchFunctionMode) -> Iterator[None]:
        """Like `with mode:`, but a mode that was pushed meanwhile and never popped stays."""
        self._mode, self._taken_by = mode, None
        torch.overrides._push_mode(mode)
        try:
            yield
        finally:
            self._mode = self._taken_by = None
            for other in _pop_modes_above(0):
                if other is not mode:
                    torch.overrides._push_mode(other)

    def take_out(self) -> bool:
        """Does nothing, and returns False, unless it is this thread's innermost mode."""
        if self._taken_by is not None or not (depth := torch._C._len_torch_function_stack()):
            return False
        if torch._C._get_function_stack_at(depth - 1) is not self._mode:
            return False
        self._taken_by, self._depth = threading.get_ident(), depth - 1
        torch._C._pop_torch_function_stack()
        return True

    def put_back(self) -> None:
        if self._taken_by == threading.get_ident():
            self._taken_by = None
            is_on_top = torch._C._len_torch_function_stack() == self._depth
            for mode in (self._mode,) if is_on_top else (self._mode, *_pop_modes_above(self._depth)):
                torch._C._push_on_torch_function_stack(mode)


def _pop_modes_above(depth: int) -> list[TorchFunctionMode]:
    """Outermost first."""
    return [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack() - depth)][::-1]


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def is_recording() -> bool:
    """Whether a tracer or a torch.func transform is active, so that tensors have no values of their own to read."""
    return _in_transform() or _in_trace() or torch.compiler.is_compiling()


def undispatched(measure: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Keeps a measurement away from dispatch modes, such as a FLOP counter."""
    if not dispatch_mode_active():
        return measure(tensor)
    with torch._C._DisableTorchDispatch():
        return measure(tensor)


def is_compile_wrapper(code: CodeType) -> bool:
    return code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename


def around_recomputation(node: Node, wrapper: Callable[..., Any]) -> None:
    """If the node is a reentrant checkpoint's, sends its second forward pass through `wrapper(function, *args)`."""
    if is_reentrant(node) and wrapper not in (wrappers := node.__dict__.setdefault("gradvalve_wrappers", [])):
        wrappers.append(wrapper)
        node.run_function = functools.partial(wrapper, node.run_function)


@contextlib.contextmanager
def around_new_leaves(notify: Callable[[str, Any, Tensor], None]) -> Iterator[None]:
    """Calls `notify(name, x, leaf)` after each `nn.Parameter(x)` and `Variable(x)`."""
    new: Any = torch.nn.Parameter.__new__

    def new_parameter(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        notify("nn.Parameter", data, parameter := new(cls, data, requires_grad))
        return parameter

    def new_variable(cls: type, *args: Any, **kwargs: Any) -> Any:
        notify("Variable", args[0] if args else None, variable := type.__call__(cls, *args, **kwargs))
        return variable

    with (
        Patch(torch.nn.Parameter, "__new__", staticmethod(new_parameter)),
        Patch(type(torch.autograd.Variable), "__call__", new_variable),
    ):
        yield


def free_saved_tensors(node: Node) -> None:
    """Does what the engine would have done, had the graph not been retained."""
    is_out_of_reach = node.__class__.__name__ == "CopySlices"  # It hides the node that it wraps.
    for name in _saved_names(node.__class__):
        try:
            kept = getattr(node, name)
            for one in kept if isinstance(kept, tuple) else (kept,):
                if one is not None and getattr(one, "data", True) is not None:
                    one.register_hooks(_drop, _refuse)
        except (
            RuntimeError
        ) as error:  # It is None, is freed already, or belongs to hooks such as a checkpoint's.
            is_out_of_reach |= "already been set" in str(error)
    if is_out_of_reach:
        node.register_prehook(_refuse)


def may_save(kind: type) -> bool:
    """Whether `free_saved_tensors` has anything to do for nodes of this class."""
    return bool(_saved_names(kind)) or kind.__name__ == "CopySlices"


def has_refused(node: Node) -> bool:
    """Whether a backward pass has failed at this node because of `free_saved_tensors`."""
    return _REFUSED in node.metadata


def overwritten_in(node: Node) -> Iterator[tuple[str, Tensor | None]]:
    """PyTorch's error for each of the node's saved tensors that has changed, and the tensor (None on torch 2.9).

    torch 2.9 does not show a saved tensor's hooks either, so there this may run them.
    """
    for name in _saved_names(node.__class__):
        kept: Any = ()
        try:
            found = getattr(node, name)
            kept = found if isinstance(found, tuple) else (found,)
            if not any(getattr(one, "unpack_hook", None) for one in kept):
                getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
        except RuntimeError as error:
            yield from ((str(error), getattr(one, "data", None)) for one in kept)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def _drop(_: Tensor) -> None:
    return None


def _refuse(_: object) -> Tensor:
    if (node := running_node()) is not None:
        node.metadata[_REFUSED] = True
    raise RuntimeError(_FREED)


def is_initialised(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)
