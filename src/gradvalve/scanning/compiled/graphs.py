"""Tidies a traced graph of ATen operations, tells its nodes apart, and makes modules of parts of it."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradvalve._torch import steps
from gradvalve._torch.operators import opaque_operator
from gradvalve.scanning.step_graph import refusal

aten = torch.ops.aten
Node = fx.Node


def names(text: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in text.split())


PRODUCTS = names("mm addmm")
VIEWS = names(
    "reshape t transpose permute expand squeeze unsqueeze slice select split split_with_sizes unbind"
)
# With the element-wise ones, the operations that are cheaper to run again than to save, and that vmap can batch.
_CHEAP = VIEWS | names(
    """
    clone _to_copy cat stack sum mean var var_mean flip roll slice_backward select_backward
    linalg_vector_norm native_layer_norm _softmax _log_softmax embedding
    """
)
_NO_OPS = names("detach alias")
# These read only the shape, strides and dtype of their first argument.
_TEMPLATED = names("empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full")
_TEMPLATED |= names(
    "rand_like randn_like randint_like normal_functional uniform exponential cauchy log_normal"
)


# Called between the two passes while they are traced, and never run.
end_of_forward = opaque_operator("end_of_forward", "(Tensor any) -> Tensor", torch.clone, torch.empty_like)


def kind(node: Node) -> str:
    """The operator without its overload, such as "aten.add"."""
    return str(getattr(node.target, "overloadpacket", "")) if node.op == "call_function" else ""


def value(node: Node) -> Any:
    """The fake tensor that the node gave when it was traced."""
    return node.meta.get("val")


def is_draw(node: Node) -> bool:
    """Whether it takes random numbers."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return steps.named_arguments(node).get("dropout_p") != 0  # Attention has the tag with or without dropout.


def is_opaque(node: Node) -> bool:
    """Whether it is an operator from outside ATen, or one with a subgraph. Either may draw random numbers unseen."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return not kind(node).startswith(("aten.", "prims.", "gradvalve.record"))


def is_check(node: Node) -> bool:
    """Whether it is run only for the error that it may raise, as after `cholesky`."""
    return kind(node) in ("aten._assert_async", "aten._linalg_check_errors")


def is_cheap(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_cheap(node.all_input_nodes[0])
    if kind(node) == "aten.linalg_vector_norm" and math.isinf(steps.named_arguments(node)["ord"]):
        return False  # A maximum is saved, since the backward pass looks for the element that equals it.
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and kind(node).startswith(
        "aten."
    )
    return (is_elementwise or kind(node) in _CHEAP) and not is_draw(node)


def ancestors(roots: Iterable[Node | None], known: Any = ()) -> set[Node]:
    """The roots and all that they are computed from. It stops at those in `known`, and leaves them out."""
    found: set[Node] = set()
    pending = [root for root in roots if root is not None]
    while pending:
        if (node := pending.pop()) not in found and node not in known:
            found.add(node)
            pending += node.all_input_nodes
    return found


class Graph:
    """A functional graph, in which no two nodes compute the same and no result depends on its inputs' strides.

    Attributes:
        inputs: The placeholders, in groups of the given sizes. The third group is the same at every step.
        keys: A description of each node's computation, which is equal in other traces of the same step.
        varying: The nodes whose value may differ from step to step.
        forward: The nodes of the forward pass.
        counts: The calls of `gradvalve::record`, which adds to a rule's statistics. No other node uses them.
    """

    def __init__(self, module: fx.GraphModule, sizes: Sequence[int]) -> None:
        self._module, graph = module, module.graph
        placeholders = iter(graph.find_nodes(op="placeholder"))
        self.inputs = [list(itertools.islice(placeholders, size)) for size in sizes]
        self.counts = [node for node in graph.nodes if kind(node) == "gradvalve.record"]
        _refuse_offsets_into(self.inputs[2])
        is_backward = False
        for node in list(graph.nodes):
            is_backward |= node.target is end_of_forward
            _refuse_writes(node)
            with graph.inserting_before(node):
                _simplify(graph, node, is_backward)
        self.keys = self._merge_equal_nodes()
        self.nodes: list[Node] = [node for node in graph.nodes if node.op != "output"]
        self.forward = list(itertools.takewhile(lambda node: node.target is not end_of_forward, self.nodes))
        self.outputs: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
        self.varying = {node for group in (*self.inputs[:2], self.inputs[3]) for node in group}
        for node in self.nodes:
            if is_draw(node) or is_opaque(node) or not self.varying.isdisjoint(node.all_input_nodes):
                self.varying.add(node)

    def _merge_equal_nodes(self) -> dict[Node, int]:
        keys = {x: _key(("input", g, i)) for g, group in enumerate(self.inputs) for i, x in enumerate(group)}
        first: dict[int, Node] = {}
        seen: dict[Any, int] = {}
        for node in list(self._module.graph.nodes):
            if node.op in ("placeholder", "output"):
                continue
            if is_draw(node) or not (kind(node).startswith("aten.") or node.target is operator.getitem):
                name = "draw" if is_draw(node) else str(node.target)  # These are known by their order alone.
                seen[name] = seen.get(name, 0) + 1
                keys[node] = _key((name, seen[name]))
            else:
                arguments = fx.map_arg((node.args, node.kwargs), lambda source: ("node", keys[source]))
                keys[node] = _key((str(node.target), arguments))
            if first.setdefault(keys[node], node) is not node:
                node.replace_all_uses_with(first[keys[node]])
                self._module.graph.erase_node(node)
                del keys[node]
        return keys

    def ordered(self, nodes: set[Node]) -> list[Node]:
        return [node for node in self.nodes if node in nodes]

    def part(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> fx.GraphModule:
        """A module that computes `outputs` from `inputs`."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
        for node in self.ordered(ancestors(outputs, copies)):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.target is aten.bernoulli.p:
                copies[node].target = _bernoulli
        graph.output([copies[node] for node in outputs])
        return fx.GraphModule(self._module, graph)

    def constants_read_by(self, nodes: Iterable[Node], roots: Iterable[Node] = ()) -> list[Node]:
        """The tensors that are the same at every step, among the inputs of `nodes` and among `roots`."""
        read = {source for node in nodes if node in self.varying for source in node.all_input_nodes}
        return [x for x in self.ordered({*read, *roots} - self.varying) if isinstance(value(x), Tensor)]


def _bernoulli(like: Tensor, p: float = 0.5) -> Tensor:
    """Dropout's `bernoulli_` may draw in the order of memory. The functional form always draws row by row."""
    return torch.empty_like(like).bernoulli_(p).contiguous()


def _key(description: Any) -> int:
    """The text has the keys of the inputs in it, so its hash stands for the whole computation."""
    return hash(repr(description))


def _refuse_writes(node: Node) -> None:
    is_batch_norm = "batch_norm" in kind(node) and "backward" not in kind(node)
    arguments = steps.named_arguments(node) if is_batch_norm else {}
    if steps.writes(node.target) or (arguments.get("training") and arguments.get("running_mean") is not None):
        raise refusal(
            "it writes to a tensor that it captures, as batch normalisation does in training. Carry that tensor "
            "in the state"
        )


def _refuse_offsets_into(captured: list[Node]) -> None:
    """`as_strided` counts its offset from the start of the storage, and a trace forgets where a tensor lies in that."""
    pending = list(captured)
    while pending:
        for node in pending.pop().users:
            if kind(node) == "aten.as_strided" and steps.named_arguments(node)["storage_offset"] is not None:
                raise refusal(
                    "it calls as_strided with an offset on a tensor that it captures. Call it on a clone"
                )
            if kind(node) in VIEWS | _NO_OPS | names("view"):
                pending.append(node)


def _simplify(graph: fx.Graph, node: Node, is_backward: bool) -> None:
    name, result = kind(node), value(node)
    source: Any = node.args[0] if node.args else None
    if name in _NO_OPS or (name == "aten.clone" and _layout(value(source)) == _layout(result)):
        node.replace_all_uses_with(source)
        graph.erase_node(node)
    elif node.target in steps.RESHAPES:
        node.target = aten.reshape.default
    elif name in _TEMPLATED or (
        name == "aten.bernoulli" and len(node.args) == 2 and len(node.all_input_nodes) == 1
    ):
        node.update_arg(0, _blank(graph, value(source)))
    elif name.startswith("aten.as_strided"):
        if value(source).storage_offset() or not steps.is_dense(value(source)) or _reaches_beyond(node):
            raise refusal("it calls as_strided on a view")
        node.update_arg(0, laid_out(graph, source, value(source)))
    elif name in ("aten.native_batch_norm_backward", "aten.native_group_norm_backward"):
        _widen_statistics(graph, node)
    elif name == "gradvalve.record":  # Its result is a 1 that only keeps it in the graph.
        options = {"dtype": result.dtype, "device": result.device}
        node.replace_all_uses_with(_call(graph, result, aten.ones.default, ([],), options))
    elif is_backward and node.target is aten.mul.Tensor and _is_outer_product(node):
        # Not in the forward pass, where a multiplication must keep the digits that TF32 would drop from `mm`.
        other: Any = node.args[1]
        row = _call(graph, value(other)[None], aten.unsqueeze.default, (other, 0))
        node.target, node.args = aten.mm.default, (source, row)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """A clone also resolves a lazy conjugation or negation, which Inductor's kernels would not see."""
    return tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _widen_statistics(graph: fx.Graph, node: Node) -> None:
    """On a CPU the mean and deviation are traced and saved in the input's dtype, but the kernel needs the weight's."""
    given = {name: x for name, x in steps.named_arguments(node).items() if isinstance(x, Node)}
    dtype = functools.reduce(torch.promote_types, (value(x).dtype for x in given.values()))
    for source in (given.get(name) for name in ("mean", "rstd", "save_mean", "save_invstd")):
        if source is not None and value(source).dtype != dtype:
            wider = _call(graph, value(source).to(dtype), steps.CAST, (source,), {"dtype": dtype})
            node.replace_input_with(source, wider)


def _reaches_beyond(node: Node) -> bool:
    """Whether `as_strided` addresses memory after the end of its argument, which a copy of that would lack."""
    given = steps.named_arguments(node)
    last = sum((size - 1) * stride for size, stride in zip(given["size"], given["stride"], strict=True))
    return 0 not in given["size"] and (given["storage_offset"] or 0) + last >= value(given["self"]).numel()


def _is_outer_product(node: Node) -> bool:
    """As in the weight's gradient of a product of a matrix and a vector."""
    column, row = (value(x) if isinstance(x, Node) else None for x in node.args)
    if not (isinstance(column, Tensor) and isinstance(row, Tensor) and column.dtype == row.dtype):
        return False
    is_large = column.numel() > 8 and row.numel() > 8 and column.is_floating_point()
    return is_large and column.ndim == 2 and column.shape[1] == 1 and row.ndim == 1


def _call(graph: fx.Graph, result: Any, target: Any, args: tuple[Any, ...], kwargs: Any = None) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = result
    return node


def _blank(graph: fx.Graph, like: Tensor) -> Node:
    arguments = list(like.shape), list(like.stride())
    return _call(
        graph, like, aten.empty_strided.default, arguments, {"dtype": like.dtype, "device": like.device}
    )


def laid_out(graph: fx.Graph, source: Node, like: Tensor) -> Node:
    """A copy of the node's tensor with the strides of `like`."""
    return _call(graph, like, aten.copy.default, (_blank(graph, like), source))
