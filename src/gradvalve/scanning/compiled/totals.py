"""Sums of a node over all steps. That of a product, such as a weight's gradient, is one product of stacked factors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gradvalve.scanning.compiled import batched
from gradvalve.scanning.compiled.graphs import VIEWS, Graph, Node, aten, kind, names, value

# Linear in all their tensors together, so they commute with the sum.
_LINEAR = VIEWS | names("clone _to_copy neg sum cat stack slice_backward select_backward")


class Totals:
    """Plans the sums of `roots`.

    Attributes:
        terms: The nodes whose sums it must be given.
        factors: The nodes that it must be given for every step.
        constants: The other nodes that it reads.
    """

    def __init__(self, graph: Graph, roots: Iterable[Node], ready: set[Node]) -> None:
        self._graph = graph
        self._products = {node for node in graph.varying - ready if self._is_product(node)}
        after_products = set(self._products)
        for node in graph.ordered(graph.varying - ready):
            if self._is_linear(node) and not after_products.isdisjoint(node.all_input_nodes):
                after_products.add(node)
        reached, pending = set[Node](), list(roots)
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                if node in after_products and node not in self._products:
                    pending += graph.varying.intersection(node.all_input_nodes)
        self._nodes = graph.ordered(reached & after_products)
        self.terms = graph.ordered(reached - after_products)
        self.factors = [_untransposed(x) for n in self._nodes if n in self._products for x in n.args[:2]]
        self.constants = graph.constants_read_by(self._nodes)

    def _is_product(self, node: Node) -> bool:
        if not self._graph.varying.issuperset(node.all_input_nodes):
            return False
        if node.target is aten.embedding_dense_backward.default:
            return not node.args[4]  # Scaling by frequency counts within one step.
        if node.target not in (aten.mm.default, aten.bmm.default):
            return False
        (rows, depth), columns = value(node.all_input_nodes[0]).shape[-2:], value(node).shape[-1]
        return (
            depth * (rows + columns) <= 4 * rows * columns
        )  # Or the factors would take far more memory than it.

    def _is_linear(self, node: Node) -> bool:
        varies = [isinstance(x, Node) and x in self._graph.varying for x in node.args]
        if kind(node) in ("aten.mul", "aten.mm"):
            return sum(varies) == 1
        if kind(node) == "aten.div":
            return varies == [True, False] and not node.kwargs
        if kind(node) in ("aten.add", "aten.sub"):
            # The sum of a boolean term would not fit its dtype.
            return varies == [True, True] and len({value(x).dtype for x in node.all_input_nodes}) == 1
        is_floating = isinstance(value(node), Tensor) and value(node).is_floating_point()
        return kind(node) in _LINEAR and is_floating and self._graph.varying.issuperset(node.all_input_nodes)

    def run(self, sums: batched.Values, stacks: batched.Values, constants: batched.Values) -> batched.Values:
        totals = {**sums, **constants}  # A constant that is also a term is still itself as a factor.
        for node in self._nodes:
            totals[node] = _product(node, stacks) if node in self._products else batched.apply(node, totals)
        return totals | sums


def _untransposed(node: Any) -> Node:
    return node.args[0] if node.target is aten.t.default and value(node).ndim == 2 else node


def _product(node: Node, stacks: batched.Values) -> Tensor:
    sources = [(x, _untransposed(x)) for x in node.args[:2]]
    left, right = (stacks[base] if base is x else stacks[base].mT for x, base in sources)
    if node.target is aten.embedding_dense_backward.default:
        return aten.embedding_dense_backward.default(left, right, *node.args[2:])
    # Time joins the dimension that the product sums over.
    return left.mT.movedim(0, -3).flatten(-3, -2).mT @ right.movedim(0, -3).flatten(-3, -2)
