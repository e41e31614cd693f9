"""Runs nodes of a step's graph for many steps at once, on tensors that have time as dimension 0."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradvalve.scanning.compiled.graphs import PRODUCTS, Graph, Node, aten, is_cheap, kind, value

Values = dict[Node, Any]


def is_row_product(graph: Graph, node: Node) -> bool:
    """Whether it multiplies each step's rows by the same matrix, so that all steps make one product."""
    if kind(node) not in PRODUCTS:
        return False
    return [source in graph.varying for source in node.args] == [False, True, False][-len(node.args) :]


def can_batch(graph: Graph, node: Node) -> bool:
    if is_row_product(graph, node):
        beta: Any = node.kwargs.get("beta")
        return beta != 0  # With 0, `addmm` ignores a NaN in the addend, but not under vmap.
    return is_cheap(node) and not _promotes_by_rank(graph, node) and not _vmap_mishandles(graph, node)


def _vmap_mishandles(graph: Graph, node: Node) -> bool:
    if kind(node) in ("aten.roll", "aten.flip"):  # It would roll a stack of 0-d tensors along time.
        return value(node).ndim == 0
    if kind(node) == "aten.native_layer_norm":  # A stack of weights would promote the result to their dtype.
        x, *weights = node.all_input_nodes
        return any(w in graph.varying and value(w).dtype != value(x).dtype for w in weights)
    return node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)


def _promotes_by_rank(graph: Graph, node: Node) -> bool:
    """A 0-d tensor counts for less in type promotion, and a stack of them would not."""
    tensors = {source: value(source) for source in node.all_input_nodes if isinstance(value(source), Tensor)}
    has_scalar = any(x.ndim == 0 and source in graph.varying for source, x in tensors.items())
    return has_scalar and len({x.dtype for x in tensors.values()} - {torch.bool}) > 1


def run(nodes: Sequence[Node], stacks: Values, constants: Values) -> None:
    """Adds the nodes' values to `stacks`."""
    for node in nodes:
        stacks[node] = _batched(node, stacks, constants)


def _batched(node: Node, stacks: Values, constants: Values) -> Any:
    sources = [source for source in node.all_input_nodes if source in stacks]
    stack = stacks[sources[0]]

    def call(*tensors: Tensor) -> Any:
        return apply(node, {**constants, **dict(zip(sources, tensors, strict=True))})

    if node.target is operator.getitem:
        return call(stack)
    if kind(node) in PRODUCTS:
        if node.target is aten.mm.default or constants[node.all_input_nodes[0]].ndim < 2:
            return call(stack.flatten(0, 1)).unflatten(0, stack.shape[:2])
    elif node.target is aten.t.default:
        return stack.mT if stack.ndim == 3 else stack
    return torch.vmap(call)(*(stacks[source] for source in sources))


def apply(node: Node, values: Values) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]
