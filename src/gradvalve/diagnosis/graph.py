"""One backward pass as a graph, with the size of the gradient on each edge."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import Node, function_of, hold_sources, is_python_node, operation_of
from gradvalve._torch.watching import node_of
from gradvalve.diagnosis import measure
from gradvalve.diagnosis.forward import Call, call_of, label
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight, Weights

Gradients = Sequence[Tensor | None]
Inspector = Callable[["Vertex", Gradients, Gradients], None]

LEAF, SEED = "AccumulateGrad", "seed"
RESHAPES = {
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "T",
    "Transpose",
    "Permute",
    "Squeeze",
    "Unsqueeze",
    "Clone",
    "Alias",
}


class Vertex:
    """An autograd node. Its `users` hand it gradients, and it hands on `sent[i]` to `sources[i]`."""

    __slots__ = (
        "call",
        "facts",
        "is_custom",
        "is_scalar",
        "kind",
        "node",
        "sent",
        "sources",
        "users",
        "weight",
    )

    def __init__(self, node: Node, call: Call) -> None:
        self.node, self.call = node, call
        self.is_custom = is_python_node(node)
        self.kind = SEED if node is None else operation_of(node.__class__)
        self.is_scalar = False
        self.sources: list[Vertex | None] = []
        self.users: list[tuple[Vertex, int]] = []
        # Norms. A leaf has one: that of what it receives, after the user's hooks.
        self.sent: list[float | None] = []
        self.weight: Weight | None = None
        # What inspectors saw while the gradients were at hand.
        self.facts: dict[str, Any] = {}

    @property
    def line(self) -> Line:
        return self.call.stack[0]

    def arrivals(self) -> Iterator[tuple["Vertex", int, float | None]]:
        for user, slot in self.users:
            yield user, slot, user.sent[slot] if slot < len(user.sent) else None

    @property
    def received(self) -> float:
        """The largest norm among those that arrive. A NaN counts as infinite."""
        sizes = [size for _, _, size in self.arrivals() if size is not None]
        return math.inf if any(map(math.isnan, sizes)) else max(sizes, default=0.0)


class Graph:
    def __init__(
        self, weights: Weights, guarded: Callable[..., Any], inspectors: Sequence[Inspector]
    ) -> None:
        self._weights, self._guarded, self._inspectors = weights, guarded, inspectors
        self._handles: list[Any] = []
        self.vertices: list[Vertex] = []
        self.by_node: dict[Node, Vertex] = {}
        # In the order in which they ran, so that a vertex comes after all its users.
        self.ran: list[Vertex] = []
        self.leaves: list[Vertex] = []
        self.swallows = False
        self.has_bad = False

    def add(self, roots: Sequence[Tensor], seeds: Gradients, call: Call) -> list[Vertex]:
        """Takes in all that lies upstream of `roots`, and hooks it. Returns the new vertices, seed first."""
        seed = Vertex(None, call)
        seed.sent = [None if gradient is None else measure.norm(gradient) for gradient in seeds]
        added = [seed]
        known: dict[Node, Vertex] = {}
        edges: Any = [(node_of(root), 0) for root in roots]
        for vertex in added:
            for slot, (node, _) in enumerate(edges if vertex is seed else hold_sources(vertex.node)):
                source = None if node is None else known.get(node)
                if source is None and node is not None:
                    # The inner nodes of a composite call have no note of their own.
                    source = known[node] = Vertex(node, call_of(node) or vertex.call)
                    added.append(source)
                    self._hook(source)
                if source is not None:
                    source.users.append((vertex, slot))
                vertex.sources.append(source)
        self.by_node.update(known)
        self.vertices += added
        self.ran.append(seed)
        return added

    def splice(self, outer: Vertex, inner: list[Vertex]) -> None:
        """Puts the pass that a reentrant checkpoint has just run in front of the checkpoint's own vertex."""
        seed, entries = inner[0], [v for v in inner if v.weight is not None and not v.weight.is_trained]
        seed.users, seed.kind = outer.users, "Checkpoint"
        for user, slot in seed.users:
            user.sources[slot] = seed
        outer.users = [(entry, 0) for entry in entries]
        for entry in entries:
            entry.weight, entry.sources, entry.kind = None, [outer], "Alias"
        self.leaves = [leaf for leaf in self.leaves if leaf.weight is not None]

    def unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def dissolve(self) -> None:
        """Breaks the cycles, so that the user's graph goes when it would have and not at the next collection."""
        self.unhook()
        for vertex in self.vertices:
            vertex.node, vertex.users, vertex.sources = None, [], []
        self.by_node.clear()

    def take_result(self, tensor: Tensor, gradient: Tensor | None) -> None:
        """Makes a leaf of one input of `autograd.grad`, for which no node runs."""
        node = node_of(tensor)
        weight = self._weights.of(tensor) if node is None else Weight(tensor, 0)
        known = self.by_node.get(node) or next((v for v in self.vertices if v.weight is weight), None)
        if known is not None and gradient is not None:
            leaf = Vertex(None, known.call)
            leaf.kind, leaf.weight, leaf.users = LEAF, weight, known.users
            self._arrive(leaf, (gradient,))

    def _hook(self, vertex: Vertex) -> None:
        if vertex.kind == LEAF:
            vertex.weight = self._weights.of(vertex.node.variable)
            self._handles.append(vertex.node.register_prehook(functools.partial(self._before_leaf, vertex)))
        else:
            hook = functools.partial(self._guarded, self._after, vertex)
            self._handles.append(vertex.node.register_hook(hook))

    def _before_leaf(self, vertex: Vertex, gradients: Gradients) -> Gradients | None:
        self._guarded(self._arrive, vertex, gradients)
        return (None,) if self.swallows else None

    def _arrive(self, vertex: Vertex, gradients: Gradients) -> None:
        size = None if gradients[0] is None else measure.norm(gradients[0])
        vertex.sent = [size]
        vertex.facts["reached"] = gradients[0] is not None
        self.has_bad |= measure.is_bad(size)
        self.leaves.append(vertex)
        self.ran.append(vertex)

    def _after(self, vertex: Vertex, results: Gradients, given: Gradients) -> None:
        sent: list[float | None] = []
        for slot, (result, source) in enumerate(zip(results, vertex.sources, strict=False)):
            if result is None or source is None:
                sent.append(None)
            elif slot and result is results[slot - 1] and sent[-1] is not None:
                sent.append(sent[-1])
            elif (
                vertex.kind in RESHAPES
                and len(vertex.users) == 1
                and 0 < (size := vertex.received) < math.inf
            ):
                sent.append(size)
            else:
                sent.append(measure.norm(result))
        vertex.sent = sent
        vertex.is_scalar = len(given) == 1 and given[0] is not None and given[0].numel() == 1
        self.ran.append(vertex)
        if torch.is_grad_enabled():
            for result in results:
                if result is not None:
                    label(result, vertex.call._replace(name=f"the derivative of {vertex.call.name}"))
        for inspect in self._inspectors:
            inspect(vertex, results, given)


def upstream(starts: Iterable[Vertex]) -> set[Vertex]:
    """All that the gradient can reach from these vertices, leaving them out unless one reaches another."""
    found: set[Vertex] = set()
    waiting = list(starts)
    while waiting:
        for source in waiting.pop().sources:
            if source is not None and source not in found:
                found.add(source)
                waiting.append(source)
    return found


def weights_behind(vertices: Iterable[Vertex]) -> list[Weight]:
    return [vertex.weight for vertex in upstream(vertices) if vertex.weight is not None]


def origins(
    graph: Graph, carries: Callable[[float | None], bool], leaves: list[Vertex]
) -> dict[Vertex, list[Vertex]]:
    """Where gradients of one sort (NaN, say, or zero) begin, each with those of `leaves` that it reaches."""
    reach = {leaf: {leaf} for leaf in leaves}
    found = {}
    for vertex in reversed(graph.ran):
        if (reached := reach.pop(vertex, None)) is None:
            continue
        users = [user for user, _, size in vertex.arrivals() if user.sent and carries(size)]
        for user in users:
            reach[user] = reach[user] | reached if user in reach else reached
        if not users:
            found[vertex] = list(reached)
    return dict(reversed(found.items()))


def is_ours(vertex: Vertex, name: str) -> bool:
    """Whether this is the node of one of gradvalve's own Functions."""
    return vertex.kind == name and vertex.is_custom and module_of(vertex).startswith("gradvalve.")


def module_of(vertex: Vertex) -> str:
    function = function_of(vertex.node)
    return function.backward.__module__ if function is not None and hasattr(function, "backward") else ""
