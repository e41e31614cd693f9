"""The autograd engine and the dispatcher, as seen from inside a backward pass."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from gradvalve._torch.features import find

Node = Any
Operator = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# Without it masks are refused, and no `Interceptor` is made.
_DispatchMode: Any = find("utils._python_dispatch.TorchDispatchMode") or object


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def running_pass() -> int:
    return torch._C._current_graph_task_id()


class Interceptor(_DispatchMode):
    """Sees each ATen operation from `start()` to the end of the running autograd node.

    The engine restores a thread's dispatch modes after every node, also when the node raises.
    """

    supports_higher_order_operators = True
    was_started = False

    def __init__(self) -> None:
        """One is made for each node, so it does without the base class's state, which only `with` needs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo on the first operation.

    def start(self) -> None:
        if not self.was_started:
            Interceptor.was_started = True
        torch._C._push_on_torch_dispatch_stack(self)


def stop_intercepting() -> Interceptor | None:
    """Takes the innermost mode off this thread's stack and returns it, if it is an `Interceptor`."""
    if not (Interceptor.was_started and torch._C._len_torch_dispatch_stack()):
        return None
    if not isinstance(mode := torch.utils._python_dispatch._get_current_dispatch_mode(), Interceptor):
        return None
    torch._C._pop_torch_dispatch_stack(None)
    return mode


@contextmanager
def lazy_conjugates() -> Iterator[None]:
    """A mode runs with these turned off, which spoils kernels that conjugate on the way, like `pinv`."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def saving_hooks() -> object:
    """The innermost hooks for saved tensors; a checkpoint has its own while it recomputes."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def when_pass_ends(callback: Callable[[], None]) -> None:
    """The running pass owns `callback`, and drops it uncalled if it fails."""
    owner: Any = torch.autograd.graph
    if not hasattr(owner, "queue_callback"):
        owner = torch.autograd.Variable._execution_engine
    owner.queue_callback(callback)


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # Inference tensors count no writes.
        return 0


def is_python_node(node: Node) -> bool:
    return isinstance(node, BackwardCFunction)


def function_of(node: Node) -> type | None:
    """The custom Function that made this node."""
    return getattr(node, "_forward_cls", None)


def is_compiled_node(node: Node) -> bool:
    return hasattr(function_of(node), "_aot_id")


@lru_cache(maxsize=1024)
def operation_of(node_type: type) -> str:
    """'Mul' for MulBackward0, and for the node of a Function called Mul."""
    name, _, overload = node_type.__name__.rpartition("Backward")
    return name if name and (overload.isdigit() or not overload) else node_type.__name__


def hold_sources(node: Node) -> tuple[tuple[Node, int], ...]:
    """The node's `next_functions`. Call it on each node that Python has seen.

    PyTorch frees such nodes by recursion, which overflows the stack on a deep graph. Python bounds its own
    recursion when it frees containers, so one of those gets the last reference to the sources.
    """
    edges = node.metadata["gradvalve.sources"] = node.next_functions
    return edges


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def number_of(node: Node) -> int:
    """Each thread numbers its nodes in the order that it makes them. A leaf's has the largest number there is."""
    return node._sequence_nr()


def is_made_since(node: Node, number: int) -> bool:
    """Whether this thread has made the node since `next_node_number()` gave `number`."""
    return number <= number_of(node) < next_node_number()


def result_shape(node: Node, position: int = 0) -> tuple[int, ...]:
    """The shape of a result of the node's forward operation."""
    return tuple(node._input_metadata[position].shape)


def saved(node: Node, name: str) -> Any:
    """What a built-in node kept of its forward argument `name`, or None."""
    return getattr(node, f"_saved_{name}", None)


def saved_dim(node: Node) -> int | None:
    dim = saved(node, "dim")
    return dim if dim is None else _signed(dim)


def saved_dims(node: Node) -> list[int]:
    """The dimensions that the node's operation worked along. Empty if it took them all, or keeps no record."""
    if (first := saved(node, "dim0")) is not None:
        return [_signed(first), _signed(saved(node, "dim1"))]
    dims = next((kept for name in ("dim", "dims") if (kept := saved(node, name)) is not None), ())
    return [_signed(dim) for dim in (dims if isinstance(dims, tuple) else (dims,))]


def _signed(dim: int) -> int:
    """A negative dimension comes back as an unsigned 64-bit number."""
    return dim if dim < 2**63 else dim - 2**64


def transform_levels(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, then what each of torch.func's wrappers holds, outermost first."""
    yield tensor
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
        yield tensor


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None unless the tensor's elements can be read from it by their strides."""
    if not torch._C._has_storage(tensor) or tensor.is_nested or tensor.is_meta or tensor._is_zerotensor():
        return None
    return tensor.untyped_storage()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass that turns its operations into others, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """The ordinary tensors that hold the values of a possibly wrapped one."""
    *_, tensor = transform_levels(tensor)
    level = 0
    while torch._C._functorch.is_legacy_batchedtensor(tensor):  # From is_grads_batched.
        tensor = torch._remove_batch_dim(tensor, level := level + 1, 1, 0)
    if not is_wrapper(tensor):
        yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from plain_tensors(inner)


def outside_compiled_graph(function: Callable[[Tensor], None], tensor: Tensor, reason: str) -> None:
    """Ends Dynamo's graph, or fails with `reason` if it may not, and runs `function` eagerly."""
    torch._dynamo.graph_break(msg=reason)
    torch.compiler.disable(function)(tensor)


def unseen_by_dynamo(function: Function) -> Function:
    """For code of the backward pass, which Dynamo would compile if a compiled function calls `backward()`.

    Unlike `never_compiled`, it neither imports Dynamo nor adds to the cost of a call.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return disabled_on_each_call(function)
    return function


def disabled_on_each_call(function: Function) -> Function:
    """The public and slower way to keep Dynamo out, for a PyTorch that lacks the private ones."""

    @wraps(function)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function)(
            *args, **kwargs
        )

    return cast(Function, disabled)


def wait_for_collective(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


class Signature:
    """What an operator's schema says of it. `name` is that of its out-of-place form."""

    def __init__(self, operator: Operator) -> None:
        schema = getattr(operator, "_schema", None)
        arguments = schema.arguments if schema else []
        full_name: str = schema.name if schema else f"::{operator.name()}"
        self.namespace, _, name = full_name.partition("::")
        self.names = [argument.name for argument in arguments]
        self.positions = {name: position for position, name in enumerate(self.names)}
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.is_view = not self.written and any(a.alias_info for a in arguments)
        self.outs = [a.name for a in arguments if a.is_out]
        self.name = name.removesuffix("_") if self.written else name
        self.is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
        self.is_inplace_view = torch.Tag.inplace_view in getattr(operator, "tags", ())
        self.functional = operator
        if self.written:
            self.functional = getattr(getattr(torch.ops, self.namespace), self.name, None)
