"""Reads from the autograd graph whether a function given to `branch` mixes elements that may take different sides.

It does not if it keeps each dimension along which the condition varies. So with a condition per row,
`x / x.norm(dim=-1, keepdim=True)` is as good as element-wise.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Collection

from gradvalve._torch.nodes import (
    OPAQUE,
    RESHAPES,
    Node,
    hold_sources,
    is_elementwise,
    is_made_since,
    kind_of,
    number_of,
    result_shape,
)
from gradvalve.masks import axes
from gradvalve.masks.axes import Axis, Shape

Edge = tuple[Node, int]  # A node, and the position of one of its results.


class Mixing(enum.IntEnum):
    NONE = 0
    UNKNOWN = 1  # An opaque node lies on the way, and no other mixes.
    ACROSS_SIDES = 2


class FunctionGraph:
    """The nodes by which a function's value depends on its operands, which are the results of `sources`."""

    def __init__(self, root: Edge, sources: Collection[Node]) -> None:
        self._root, self._sources = root, sources
        own, self.captures_weights = _in_order(root[0], sources)
        reached = set(sources)
        for node in own:
            if any(source in reached for source, _ in node.next_functions):
                reached.add(node)
        self._nodes = [node for node in own if node in reached]
        self.is_elementwise = all(map(is_elementwise, self._nodes))

    def mixing(self, rank: int, varying: list[int]) -> Mixing:
        """Whether elements that may take different sides affect each other, in a graph that is not element-wise.

        The operands have `rank` dimensions, and the condition varies along these, counted from the end.
        """
        inputs = (edge for node in self._nodes for edge in node.next_functions)
        shape = result_shape(*next(edge for edge in inputs if edge[0] in self._sources))
        dims = [*(dim for dim in range(len(shape) - rank) if shape[dim] > 1), *varying]  # vmap's come first.
        if not dims or 0 in shape:
            return Mixing.NONE
        found, result = self._start(self._sources, dims), Mixing.NONE
        for node, numbers in self._results.items():
            if kind_of(node) in OPAQUE and not is_elementwise(node):
                result = Mixing.UNKNOWN
            for number in numbers:
                first, *others = _through((node, number), found)
                if first is None or any(other != first for other in others):
                    return Mixing.ACROSS_SIDES
                found[node, number] = first
        value = result_shape(*self._root)
        places = axes.broadcast_targets(shape, value)
        is_aligned = all(dim % len(shape) >= len(shape) - len(value) for dim in dims)
        expected = axes.carried(axes.axes_of(shape, dims), shape, value, places) if is_aligned else None
        return result if found[self._root] == expected else Mixing.ACROSS_SIDES

    def mixes_copies(self, expanded: Collection[Node], dims: list[int], *, may_meet_data: bool) -> str | None:
        """The name of an operation that works along one of `dims` on what was computed from `expanded` alone.

        An input that needs no gradient leaves no shape in the graph. With `may_meet_data` it is taken for a
        full-sized tensor, and otherwise for a number.
        """
        found = self._start(expanded, dims)
        for node, numbers in self._results.items():
            edges = [edge for edge in node.next_functions if edge[0] is not None or may_meet_data]
            is_pure = all(edge in found for edge in edges) and kind_of(node) not in OPAQUE
            for number in numbers:
                carried = _through((node, number), found)
                if None in carried and _is_recognised((node, number), found):
                    return node.name()
                if is_pure and carried[0] is not None:
                    found[node, number] = carried[0]
        return None

    @functools.cached_property
    def _results(self) -> dict[Node, set[int]]:
        """Each node after its inputs, with those of its results that are used."""
        used = defaultdict(set)
        for source, number in (self._root, *(edge for node in self._nodes for edge in node.next_functions)):
            used[source].add(number)
        return {node: used[node] for node in self._nodes}

    def _start(self, sources: Collection[Node], dims: list[int]) -> dict[Edge, list[Axis]]:
        edges = {edge for node in self._nodes for edge in node.next_functions if edge[0] in sources}
        return {edge: axes.axes_of(result_shape(*edge), dims) for edge in edges}


def _in_order(root: Node, sources: Collection[Node]) -> tuple[list[Node], bool]:
    """The function's own nodes, each after its inputs, and whether they lead to an older one."""
    ordered, seen, captures_weights = [], set(sources), False
    start, pending = min(map(number_of, sources)), [(root, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            if is_made_since(node, start):
                pending += [(node, True), *((source, False) for source, _ in hold_sources(node))]
            else:
                captures_weights = True
    return ordered, captures_weights


def _inputs(node: Node, found: dict[Edge, list[Axis]]) -> list[tuple[int, Shape, list[Axis]]]:
    edges = enumerate(node.next_functions)
    return [(position, result_shape(*edge), found[edge]) for position, edge in edges if edge in found]


def _through(edge: Edge, found: dict[Edge, list[Axis]]) -> list[list[Axis] | None]:
    """For each input of the node whose axes were found, where they lie in this result."""
    node, result, carried = edge[0], result_shape(*edge), []
    for position, shape, own in _inputs(node, found):
        places = axes.targets(node, position, shape, result)
        if places is None and kind_of(node) in OPAQUE:
            places = axes.leading_targets(len(shape), len(result))
        moved = None if places is None else axes.carried(own, shape, result, places)
        carried.append(own if kind_of(node) in RESHAPES else moved)
    return carried


def _is_recognised(edge: Edge, found: dict[Edge, list[Axis]]) -> bool:
    node, result = edge[0], result_shape(*edge)
    return all(
        axes.targets(node, position, shape, result) is not None for position, shape, _ in _inputs(node, found)
    )
