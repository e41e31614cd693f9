"""One backward pass as a graph, with the size of the gradient on each edge."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.nodes import LEAF, REARRANGEMENTS, Node, function_of, hold_sources
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.sites import Stack
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line

Gradients = Sequence[Tensor | None]

REPEATS = 6
SEED = "seed"  # The kind of the vertex that stands for the loss.
_CALL = "gradvalve.call"


class ForwardCall(NamedTuple):
    """The call that made an autograd node, which is kept in the node's metadata."""

    stack: Stack
    name: str
    # The origin of a NaN or inf among its inputs or results.
    met: NanSource | None = None
    # Whether it chose among its inputs by a condition that was computed from them.
    has_variable_condition: bool = False


def label(tensor: Tensor, call: ForwardCall) -> None:
    if (node := node_of(tensor)) is not None:
        node.metadata.setdefault(_CALL, call)
        hold_sources(node)


class Vertex:
    """An autograd node. Its `users` hand it gradients, and it hands on one of norm `sent[i]` to `sources[i]`."""

    weight: Weight | None = None  # For a leaf, whose one `sent` is what it receives, after the user's hooks.
    is_reached = False  # Whether a leaf got a gradient at all.
    is_scalar = False
    # Of its first result that is not finite: the bad elements, all elements, and whether float16 is involved.
    nonfinite: tuple[int, int, bool] | None = None
    adds_zeros = False  # Whether its results have more zeros than it was given. Only a replay finds out.
    # For a fused recurrent layer: the norms in the order of the pass, the one it began with, and if a rule acted.
    timesteps: tuple[list[float], float, bool] | None = None

    def __init__(self, node: Node, call: ForwardCall) -> None:
        self.node, self.call = node, call
        self.kind = SEED if node is None else nodes.name_of_node(node.__class__)
        self.is_custom = function_of(node) is not None
        self.info = nodes.info_of(node) if self.is_custom else None  # For one of gradvalve's own Functions.
        self.sources: list[Vertex | None] = []
        self.users: list[tuple[Vertex, int]] = []
        self.sent: list[float | None] = []

    @property
    def function_module(self) -> str:
        """The module that defines a custom Function's backward."""
        return getattr(getattr(function_of(self.node), "backward", None), "__module__", None) or ""

    @property
    def is_users_function(self) -> bool:
        return self.is_custom and self.info is None and not self.function_module.startswith("torch.")

    @property
    def line(self) -> Line:
        return self.call.stack[0]

    def arrivals(self) -> Iterator[tuple["Vertex", float | None]]:
        """Each consumer, with the norm of the gradient that it has sent here."""
        for user, slot in self.users:
            yield user, user.sent[slot] if slot < len(user.sent) else None

    @property
    def received(self) -> float:
        """The largest norm among those that arrive. A NaN counts as infinite."""
        sizes = [size for _, size in self.arrivals() if size is not None]
        return math.inf if any(map(math.isnan, sizes)) else max(sizes, default=0.0)


class HookRun(NamedTuple):
    """One call of a function that the user gave to `register_hook`, with the gradient's norm before and after."""

    function: Callable[..., Any]
    line: Line
    vertex: Vertex | None
    before: float | None
    after: float | None
    is_clip: bool


class Graph:
    """`on_node(vertex, results, given)` is called after each node, while its gradients are at hand."""

    def __init__(self, weights: WeightRegistry, guarded: Callable, on_node: Callable) -> None:
        self._weights, self._guarded, self._on_node = weights, guarded, on_node
        self._handles: list[Any] = []
        self.vertices: list[Vertex] = []
        self.by_node: dict[Node, Vertex] = {}
        self.ran: list[Vertex] = []  # In the order of execution: each comes after all its consumers.
        self.leaves: list[Vertex] = []
        self.hook_runs: list[HookRun] = []
        self.is_replay = False  # Then no gradient reaches a `.grad`.

    def bad_leaves(self) -> list[Vertex]:
        return [leaf for leaf in self.leaves if measure.is_bad(leaf.sent[0])]

    @functools.cached_property
    def repeated_calls(self) -> list[list[Vertex]]:
        """The vertices of each call that ran at least REPEATS times from the same lines, as in a recurrence."""
        groups: dict[tuple[object, ...], list[Vertex]] = {}
        for vertex in self.ran:
            if vertex.weight is None and vertex.kind not in REARRANGEMENTS and vertex.node is not None:
                groups.setdefault((vertex.call.stack, vertex.kind), []).append(vertex)
        return [group for group in groups.values() if len(group) >= REPEATS]

    def add(self, roots: Sequence[Tensor], seeds: Gradients, call: ForwardCall) -> list[Vertex]:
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
                    source = known[node] = Vertex(node, node.metadata.get(_CALL, vertex.call))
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

    def free_saved_tensors(self) -> None:
        for vertex in self.ran:
            if vertex.node is not None:
                watching.free_saved_tensors(vertex.node)

    def release(self) -> None:
        """Breaks the reference cycles, so that the user's graph is freed as early as without the doctor."""
        self.unhook()
        for vertex in self.vertices:
            vertex.node, vertex.info, vertex.users, vertex.sources = None, None, [], []
        self.by_node.clear()

    def take_results(self, inputs: Sequence[Tensor], gradients: Gradients) -> None:
        """Adds a leaf for each input of `autograd.grad`, which runs no AccumulateGrad node."""
        for tensor, gradient in zip(inputs, gradients, strict=False):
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
        return (None,) if self.is_replay else None

    def _arrive(self, vertex: Vertex, gradients: Gradients) -> None:
        vertex.sent = [None if gradients[0] is None else measure.norm(gradients[0])]
        vertex.is_reached = gradients[0] is not None
        self.leaves.append(vertex)
        self.ran.append(vertex)

    def _after(self, vertex: Vertex, results: Gradients, given: Gradients) -> None:
        sent: list[float | None] = []
        keeps_norm = vertex.kind in REARRANGEMENTS and len(vertex.users) == 1
        for slot, (result, source) in enumerate(zip(results, vertex.sources, strict=False)):
            if result is None or source is None:
                sent.append(None)
            elif slot and result is results[slot - 1] and sent[-1] is not None:
                sent.append(sent[-1])
            elif keeps_norm and 0 < (size := vertex.received) < math.inf:
                sent.append(size)
            else:
                sent.append(norm := measure.norm(result))
                if measure.is_bad(norm) and vertex.nonfinite is None:
                    is_half = any(x is not None and x.dtype is torch.float16 for x in (result, *given))
                    vertex.nonfinite = *measure.count_bad(result), is_half
        vertex.sent = sent
        vertex.is_scalar = len(given) == 1 and given[0] is not None and given[0].numel() == 1
        self.ran.append(vertex)
        if torch.is_grad_enabled():
            for result in results:
                if result is not None:
                    label(result, vertex.call._replace(name=f"the derivative of {vertex.call.name}"))
        self._on_node(vertex, results, given)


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


def origins(graph: Graph, carries: Callable[[Any], bool], leaves: list[Vertex]) -> dict[Vertex, list[Vertex]]:
    """Where gradients of one sort (NaN, say, or zero) begin, each with those of `leaves` that it reaches."""
    reach = {leaf: {leaf} for leaf in leaves}
    found = {}
    for vertex in reversed(graph.ran):
        if (reached := reach.pop(vertex, None)) is None:
            continue
        users = [user for user, size in vertex.arrivals() if user.sent and carries(size)]
        for user in users:
            reach[user] = reach[user] | reached if user in reach else reached
        if not users:
            found[vertex] = list(reached)
    return dict(reversed(found.items()))


def between(group: list[Vertex]) -> set[Vertex]:
    """The vertices on the paths from one member to another, the later member included."""
    reachable = upstream(group)
    waiting = [member for member in group if member in reachable]
    chain = set(waiting)
    while waiting:
        for user, _ in waiting.pop().users:
            if user in reachable and user not in chain:
                chain.add(user)
                waiting.append(user)
    return chain
