"""One step as Dynamo traced it, cut out from between the two markers of capture.py."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

MOST_TRACES = 64  # Of one step. Beyond that, something that it reads changes at every call.
TOO_MANY_TRACES = (
    f"it has been traced {MOST_TRACES} times, since a shape or a Python value that it reads keeps changing. "
    "Make such a value a tensor"
)
_CUT = "gradvalve_cut"  # The key under which a body keeps its rewritten form.


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"scan cannot compile this step: {reason.rstrip('.')}. Without compile=True, and outside torch.compile, "
        "any step runs."
    )


class StepGraph:
    """A function of the state, the input and the captured values, all flat, to the next state and the output.

    Attributes:
        results: Dynamo's stand-ins for the last state and the stacked outputs.
        has_own_operators: Whether hooks or other operators of gradvalve lie inside it.
        has_custom_backward: Whether a Function or a tensor's hook does. Dynamo traces those without grad.
        programs: What compiled/ has made of it, by the shapes that it was for.
    """

    def __init__(
        self, module: fx.GraphModule, results: list[Tensor], devices: set[str], numbers: set[int]
    ) -> None:
        """`numbers` are the positions of the captured floats that arrive as tensors."""
        self._module, self.results, self._numbers = module, results, numbers
        graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
        names = {_name_of(node) for graph in graphs for node in graph.nodes}
        self.has_own_operators = any(name.startswith("gradvalve.") for name in names)
        self.has_custom_backward = not names.isdisjoint(("autograd_function_apply", "register_hook"))
        self.programs: dict[Any, Any] = {}
        # Dynamo guards on autocast, but leaves it out of the graph.
        kinds = [kind for kind in devices if torch.amp.is_autocast_available(kind)]
        self._autocast = {
            k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds
        }

    def with_numbers(self, captured: Sequence[Any]) -> list[Any]:
        """The captured values as the graph takes them."""
        return [
            x.item() if i in self._numbers and isinstance(x, Tensor) else x for i, x in enumerate(captured)
        ]

    def __call__(
        self, captured: Sequence[Any], state: Sequence[Tensor], x: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        # As `scan_begin` gave them to Dynamo: contiguous, and free to be written to.
        copies = [leaf.clone(memory_format=torch.contiguous_format) for leaf in (*state, *x)]
        with self._as_traced():
            results = self._module.forward(copies, *captured)
        return list(results[: len(state)]), list(results[len(state) :])

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._autocast.items():
                if dtype is not None or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            yield


def cut_out(body: fx.GraphModule, loop: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """The body, with `loop(step, captured values, *arguments of scan_end)` in place of its step."""
    if _CUT not in body.meta:
        body.meta[_CUT] = _rewritten(body, loop).forward
    return body.meta[_CUT]


def _rewritten(body: fx.GraphModule, loop: Callable[..., Sequence[Tensor]]) -> fx.GraphModule:
    nodes = list(body.graph.nodes)
    begin, end = (_marker(nodes, name) for name in ("scan_begin", "scan_end"))
    inside = [n for n in nodes[nodes.index(begin) + 1 : nodes.index(end)] if n.op != "placeholder"]
    numbers = [node for node in inside if _is_python_float(node)]
    inside = [node for node in inside if node not in numbers]
    results: Any = end.args[0]
    _refuse_hooks_on_the_state(begin)
    step, captured = _step_between(body, begin, inside, results)

    examples = [node.meta.get("example_value") for node in nodes]
    devices = {x.device.type for x in examples if isinstance(x, Tensor)}
    positions = {i for i, node in enumerate(captured) if node in numbers}
    step_graph = StepGraph(step, list(end.meta["example_value"]), devices, positions)
    graph, copies, dropped = fx.Graph(), dict[fx.Node, fx.Node](), {begin, *inside}

    def run_loop(*arguments: Any) -> Sequence[Tensor]:
        return loop(step_graph, *arguments)

    for node in nodes:
        if node is end:
            arguments: Any = fx.map_arg((captured, *end.args[1:-1]), copies.__getitem__)
            copies[node] = graph.call_function(run_loop, arguments)
        elif node in numbers:
            copies[node] = copies[node.all_input_nodes[0]]
        elif node not in dropped:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(body, graph)


def _refuse_hooks_on_the_state(begin: fx.Node) -> None:
    """In the plain loop such a hook also acts on the gradient of an earlier output that is the same tensor."""
    state: Any = begin.args[0]
    leaves: list[Any] = list(begin.users)
    for leaf in leaves:
        hooks = [node for node in leaf.users if _name_of(node) == "register_hook" and node.args[0] is leaf]
        if hooks and leaf.args[1] < len(state):
            raise refusal("it calls register_hook on the state that it receives. Pass state_grad= instead")


def _is_python_float(node: fx.Node) -> bool:
    """Dynamo passes a float that has changed between calls as a 0-d tensor, and calls `item` on it."""
    if node.op != "call_method" or node.target != "item" or node.all_input_nodes[0].op != "placeholder":
        return False
    example = node.all_input_nodes[0].meta["example_value"]
    return example.dtype == torch.float64 and example.is_cpu and not example.requires_grad


def _step_between(
    body: fx.GraphModule, begin: fx.Node, inside: list[fx.Node], results: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """A module of these nodes, and the nodes from outside that it takes after the results of `begin`."""
    read = dict.fromkeys([*(source for node in inside for source in node.all_input_nodes), *results])
    known = {begin, *inside}
    outside = [node for node in read if node not in known]
    captured = [node for node in outside if node.op != "get_attr"]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate([begin, *captured])}
    for node in [*(node for node in outside if node.op == "get_attr"), *inside]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if _name_of(node) == "tag_activation_checkpoint":
            copies[node].target, copies[node].kwargs = _without_checkpoint, {}
    graph.output([copies[node] for node in results])
    return fx.GraphModule(body, graph), captured


def _without_checkpoint(module: fx.GraphModule, *arguments: Any) -> Any:
    """The compiled loop chooses for itself what to save, and a traced checkpoint fails on dropout."""
    return module(*arguments)


def _marker(nodes: list[fx.Node], name: str) -> fx.Node:
    """There is only one, since the markers of a scan inside the step are in a body of their own."""
    return next(node for node in nodes if _name_of(node) == f"gradvalve.{name}.default")


def _name_of(node: fx.Node) -> str:
    return str(node.target) if node.op == "call_function" else ""
