"""Reads from the autograd graph whether a function given to `branch` mixes elements that may take different sides.

An operation *keeps* an axis if its result at each index along it depends only on its input at that index; an unknown
operation keeps none. A function does not mix if it keeps each axis along which the condition varies. So with a
condition per row, `x / x.norm(dim=-1, keepdim=True)` is as good as element-wise.
"""

import enum
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gradvalve._torch import nodes
from gradvalve._torch.nodes import OPAQUE, Node, is_elementwise, kind_of, result_shape, saved

Edge = tuple[Node, int]  # A node, and the position of one of its results.
Shape = tuple[int, ...]
DimMap = Sequence[int | None]  # For each dimension of an input, that of the result which keeps it, if any.


class Axis(NamedTuple):
    """`stride` counts elements in row-major order, whatever the memory format, so a reshape changes no axis."""

    size: int
    stride: int


class Mixing(enum.IntEnum):
    NONE = 0
    UNKNOWN = 1  # No known node mixes, but there is one whose operation the graph does not show.
    ACROSS_SIDES = 2


class FunctionGraph:
    """The nodes by which a function's value depends on its operands, which are the results of `sources`."""

    def __init__(self, value: Edge, sources: dict[Node, int]) -> None:
        self._value, self.sources = value, sources
        own, self.captures_weights = _sort_nodes(value[0], sources)
        reached = set(sources)
        for node in own:
            if any(source in reached for source, _ in node.next_functions):
                reached.add(node)
        self._nodes = [node for node in own if node in reached]
        self.is_elementwise = all(map(is_elementwise, self._nodes))

    def mixing(self, rank: int, varying: list[int]) -> Mixing:
        """Whether elements that may take different sides affect each other, in a graph that is not element-wise.

        The operands have `rank` dimensions. The condition varies along those in `varying`, counted from the end.
        """
        inputs = (edge for node in self._nodes for edge in node.next_functions)
        shape = result_shape(*next(edge for edge in inputs if edge[0] in self.sources))
        dims = [*(dim for dim in range(len(shape) - rank) if shape[dim] > 1), *varying]  # vmap's come first.
        if not dims or 0 in shape:
            return Mixing.NONE
        axes_at, result = self._source_axes(self.sources, dims), Mixing.NONE
        for node, numbers in self._results.items():
            if kind_of(node) in OPAQUE and not is_elementwise(node):
                result = Mixing.UNKNOWN
            for number in numbers:
                (first, *others), _ = _axes_in_result((node, number), axes_at)
                if first is None or any(other != first for other in others):
                    return Mixing.ACROSS_SIDES
                axes_at[node, number] = first
        value = result_shape(*self._value)
        dim_map = _broadcast_map(shape, value)
        is_aligned = all(dim % len(shape) >= len(shape) - len(value) for dim in dims)
        expected = _move_axes(_axes_of(shape, dims), shape, value, dim_map) if is_aligned else None
        return result if axes_at[self._value] == expected else Mixing.ACROSS_SIDES

    def mixes_copies(self, expanded: Collection[Node], dims: list[int], *, may_meet_data: bool) -> str | None:
        """The name of an operation that works along one of `dims` on what was computed from `expanded` alone.

        An input that needs no gradient leaves no shape in the graph. With `may_meet_data` it is taken for a
        full-sized tensor, and otherwise for a number.
        """
        axes_at = self._source_axes(expanded, dims)
        for node, numbers in self._results.items():
            edges = [edge for edge in node.next_functions if edge[0] is not None or may_meet_data]
            is_from_copies = all(edge in axes_at for edge in edges) and kind_of(node) not in OPAQUE
            for number in numbers:
                carried, is_recognised = _axes_in_result((node, number), axes_at)
                if None in carried and is_recognised:
                    return node.name()
                if is_from_copies and carried[0] is not None:
                    axes_at[node, number] = carried[0]
        return None

    @functools.cached_property
    def _results(self) -> dict[Node, set[int]]:
        """Each node after its inputs, with those of its results that are used."""
        used = defaultdict(set)
        for source, number in (self._value, *(edge for node in self._nodes for edge in node.next_functions)):
            used[source].add(number)
        return {node: used[node] for node in self._nodes}

    def _source_axes(self, sources: Collection[Node], dims: list[int]) -> dict[Edge, list[Axis]]:
        edges = {edge for node in self._nodes for edge in node.next_functions if edge[0] in sources}
        return {edge: _axes_of(result_shape(*edge), dims) for edge in edges}


def _sort_nodes(last: Node, sources: Collection[Node]) -> tuple[list[Node], bool]:
    """The function's own nodes, each after its inputs, and whether they lead to an older node: a captured weight."""
    ordered, seen, captures_weights = [], set(sources), False
    start, pending = min(map(nodes.number_of, sources)), [(last, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            if nodes.is_made_since(node, start):
                pending += [(node, True), *((source, False) for source, _ in nodes.hold_sources(node))]
            else:
                captures_weights = True
    return ordered, captures_weights


def _axes_in_result(edge: Edge, axes_at: dict[Edge, list[Axis]]) -> tuple[list[list[Axis] | None], bool]:
    """Where the axes of each input in `axes_at` lie in this result, and whether the operation is recognised."""
    node, result = edge[0], result_shape(*edge)
    carried, is_recognised = [], True
    for position, source in enumerate(node.next_functions):
        if source in axes_at:
            shape = result_shape(*source)
            dim_map = _dim_map(node, position, shape, result)
            is_recognised &= dim_map is not None
            if dim_map is None and kind_of(node) in OPAQUE:
                dim_map = _leading_map(len(shape), len(result))
            moved = None if dim_map is None else _move_axes(axes_at[source], shape, result, dim_map)
            carried.append(axes_at[source] if kind_of(node) in nodes.RESHAPES else moved)
    return carried, is_recognised


def _axes_of(shape: Shape, dims: Iterable[int]) -> list[Axis]:
    return [Axis(shape[dim], _stride(shape, dim % len(shape))) for dim in dims]


def _dim_map(node: Node, position: int, shape: Shape, result: Shape) -> DimMap | None:
    """For the node's input at `position`, which has this shape. None if the operation is not recognised."""
    kind, rank = kind_of(node), len(shape)
    if kind in nodes.ADDED_PRODUCTS and position:
        kind, position = nodes.ADDED_PRODUCTS[kind], position - 1
    if is_elementwise(node) or kind in nodes.ADDED_PRODUCTS or (kind in nodes.SCATTERS and position == 0):
        return _broadcast_map(shape, result)
    if kind in nodes.MATRIX_PRODUCTS:
        return nodes.MATRIX_PRODUCTS[kind][position]
    if kind in ("ViewAsReal", "ViewAsComplex"):
        return _leading_map(rank, len(result))
    if kind in nodes.ROW_NORMS:
        return _leading_map(rank, rank - len(saved(node, "normalized_shape")))
    if kind == "Linear":  # MPS's. The rows of the weight become the last dimension.
        by_weight = [len(result) - 1 if rank == 2 else None, None][:rank]
        return (_leading_map(rank, rank - 1), by_weight, _broadcast_map(shape, result))[position]
    if kind == "T" or (kind == "Slice" and result == shape):
        return range(rank)[:: -1 if kind == "T" else 1]
    dims = [dim % max(rank + (kind == "Stack"), 1) for dim in nodes.saved_dims(node)]
    if kind == "Stack":
        return [dim + (dim >= dims[0]) for dim in range(rank)]
    if kind == "Permute":
        return [dims.index(dim) for dim in range(rank)]
    if kind == "Transpose":
        return [sum(dims) - dim if dim in dims else dim for dim in range(rank)]
    if kind in nodes.ALONG_DIMS or kind in nodes.LOSSES:
        kept = [dim for dim in range(rank) if dims and dim not in dims]
        order = kept if len(result) < rank else list(range(rank))
        return [order.index(dim) if dim in kept else None for dim in range(rank)]
    return None


def _broadcast_map(shape: Shape, result: Shape) -> DimMap:
    return range(len(result) - len(shape), len(result))


def _leading_map(rank: int, count: int) -> DimMap:
    return [dim if dim < count else None for dim in range(rank)]


def _move_axes(axes: list[Axis], shape: Shape, result: Shape, dim_map: DimMap) -> list[Axis] | None:
    """The input's axes as they lie in the result, or None if one of them is not kept."""
    if shape == result and list(dim_map) == list(range(len(shape))):
        return axes
    moved = []
    for size, stride in axes:
        for dim, new_dim in enumerate(dim_map):
            unit = _stride(shape, dim)
            is_within_dim = stride % unit == 0 and unit * shape[dim] % (stride * size) == 0
            if is_within_dim and new_dim is not None and result[new_dim] == shape[dim]:
                moved.append(Axis(size, stride // unit * _stride(result, new_dim)))
                break
        else:
            return None
    return moved


def _stride(shape: Shape, dim: int) -> int:
    return math.prod(shape[dim + 1 :]) or 1
