"""The autograd engine and the dispatcher, as seen from inside a backward pass."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradvalve._torch.features import find
from gradvalve._torch.nodes import Node, saved

Operator = Any

# Without it masks are refused, and no `NodeMode` is made.
_DispatchMode: Any = find("utils._python_dispatch.TorchDispatchMode") or object
_will_execute = find("_C._will_engine_execute_node")


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def running_pass() -> int:
    return torch._C._current_graph_task_id()


class NodeMode(_DispatchMode):
    """A dispatch mode that sees each ATen operation from `start()` to the end of the running autograd node.

    It needs no `stop`: the engine restores a thread's dispatch modes after every node, also when the node raises.
    """

    supports_higher_order_operators = True
    was_started = False
    lets_dynamo_compile = False  # Set by our own backends: masks do not pass what the others compile.

    def __init__(self) -> None:
        """One is made for each node, so it does without the base class's state, which only `with` needs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo on the first operation.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """If not, a compiled function that a reentrant checkpoint replays for the first time runs uncompiled."""
        return NodeMode.lets_dynamo_compile

    def start(self) -> None:
        if not self.was_started:
            NodeMode.was_started = True
        torch._C._push_on_torch_dispatch_stack(self)


class AroundEachOperation(_DispatchMode):
    """A dispatch mode that runs each ATen operation through `wrapper(operator, args, kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        super().__init__()
        self._wrapper = wrapper

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with lazy_conjugates():
            return self._wrapper(operator, args, kwargs or {})


def pop_node_mode() -> NodeMode | None:
    """Takes the innermost mode off this thread's stack and returns it, if it is a `NodeMode`."""
    if not (NodeMode.was_started and torch._C._len_torch_dispatch_stack()):
        return None
    if not isinstance(mode := torch.utils._python_dispatch._get_current_dispatch_mode(), NodeMode):
        return None
    torch._C._pop_torch_dispatch_stack(None)
    return mode


@contextmanager
def lazy_conjugates() -> Iterator[None]:
    """Turns lazy conjugation back on. A dispatch mode runs without it, which breaks kernels such as `pinv`."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def saving_hooks() -> object:
    """The innermost hooks for saved tensors; a checkpoint has its own while it recomputes."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def when_pass_ends(callback: Callable[[], None]) -> None:
    """Queues a callback on the running backward pass, which holds it, and drops it uncalled if the pass fails."""
    owner: Any = torch.autograd.graph
    if not hasattr(owner, "queue_callback"):
        owner = torch.autograd.Variable._execution_engine
    owner.queue_callback(callback)


class Signature:
    """An ATen operator's schema. `name` and `functional` are those of its out-of-place form."""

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
        self.has_several_results = schema is not None and len(schema.returns) > 1
        self.outs = [a.name for a in arguments if a.is_out]
        self.name = name.removesuffix("_") if self.written else name
        self.is_pointwise = torch.Tag.pointwise in getattr(operator, "tags", ())
        self.is_inplace_view = torch.Tag.inplace_view in getattr(operator, "tags", ())
        self.functional = operator
        if self.written:
            self.functional = getattr(getattr(torch.ops, self.namespace), self.name, None)


def hooks_registered() -> int:
    """How many hooks of any kind Python code has registered in this process."""
    return torch.utils.hooks.RemovableHandle.next_id


def will_run(node: Node) -> bool:
    """False for a node that the running pass leaves out, because no gradient that it was asked for lies upstream."""
    return _will_execute is None or _will_execute(node)


def result_size(node: Node) -> int:
    """The number of elements in the result of the node's forward operation. 0 if it is nested or one of several."""
    results = node._input_metadata
    return 0 if len(results) != 1 or results[0].is_nested_tensor else math.prod(results[0].shape)


def result_count(node: Node) -> int:
    """How many results the node's forward operation has."""
    return len(node._input_metadata)


def can_run_again(node: Node) -> bool:
    """Whether a built-in node's saved tensors may be read more than once, which a checkpoint's hooks forbid.

    torch 2.9 does not show those hooks, so there it holds only for a node that saves no tensor.
    """
    for name in _names_in(node.__class__, "_raw_saved_"):
        kept = getattr(node, name)
        for one in kept if isinstance(kept, tuple) else (kept,):
            if getattr(one, "unpack_hook", True) is not None:
                return False
    return True


@functools.lru_cache(maxsize=1024)
def _names_in(node_type: type, prefix: str) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(prefix)]


def peek_at_saved(node: Node, name: str) -> Any:
    """Like `nodes.saved`, but it runs no hook and raises no error. None if the value cannot be had that way."""
    kept = getattr(node, f"_raw_saved_{name}", None)
    if kept is None:
        return saved(node, name)
    return kept.data if getattr(kept, "unpack_hook", True) is None else None


def peek_at_all_saved(node: Node) -> dict[str, Any] | None:
    """By name, for a node that saves no list of tensors. None if reading them would run a hook."""
    if not can_run_again(node):
        return None
    names = (name.removeprefix("_saved_") for name in _names_in(node.__class__, "_saved_"))
    return {name: peek_at_saved(node, name) for name in names}
