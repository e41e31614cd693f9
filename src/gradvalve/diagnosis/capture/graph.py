"""One backward pass as a graph, with the norm of the gradient on each edge."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.nodes import LEAF, REARRANGEMENTS, Gradients, Node, function_of, hold_sources
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.cuts import LossTerms
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line

REPEATS = 6
SEED = "seed"  # The kind of the vertex that stands for the loss.
_CALL, _SERIAL = "gradvalve.call", "gradvalve.serial"
_serials = itertools.count(1)  # Unlike autograd's own numbers, these order the nodes of all threads.


class ForwardCall(NamedTuple):
    """The call that made an autograd node, which is kept in the node's metadata."""

    stack: Stack
    name: str
    # The origin of a NaN or inf among its inputs or results.
    nan_source: NanSource | None = None
    # Whether an input is a boolean mask that depends on weights, as in `torch.where(x > 0, x, 0)`.
    has_variable_condition: bool = False


def label(tensor: Tensor, call: ForwardCall, is_old: bool = False) -> None:
    """`is_old` if later calls may have been labelled already."""
    if (node := node_of(tensor)) is not None:
        metadata = node.metadata
        if _CALL not in metadata:
            metadata[_CALL], metadata[_SERIAL] = call, 0 if is_old else next(_serials)
        hold_sources(node)


def call_of(node: Node) -> ForwardCall | None:
    """None for the inner nodes of a composite call, and for those made where the doctor did not watch."""
    return node.metadata.get(_CALL)


def oldest_of(inputs: Sequence[Tensor]) -> int:
    """No node that was labelled before this number can lead to one of these tensors."""
    nodes = map(node_of, inputs)
    return min((0 if node is None else node.metadata.get(_SERIAL, 0) for node in nodes), default=0)


class Vertex:
    """An autograd node. It gets gradients from its `consumers`, and sends one of norm `sent[i]` to `producers[i]`."""

    weight: Weight | None = None  # For a leaf, whose one `sent` is what it receives, after the user's hooks.
    is_reached = False  # Whether a leaf got a gradient at all.
    is_scalar = False
    ndim: int | None = None  # Of the gradient that it gets, if it gets just one.
    # A leaf whose `.grad` a reentrant checkpoint hands on, so a replay must fill it.
    is_checkpoint_input = False
    # Of the first NaN or inf gradient that it sends: the bad elements, all elements, and whether float16 is involved.
    nonfinite: tuple[int, int, bool] | None = None
    adds_zeros = False  # Whether it sends a larger share of zeros than it gets. Set only in a replay.
    # For a fused recurrent layer: each timestep's norm in backward order, the arriving norm, and if a rule acted.
    timesteps: tuple[list[float], float, bool] | None = None

    def __init__(self, node: Node, call: ForwardCall) -> None:
        self.node, self.call = node, call
        self.kind = SEED if node is None else nodes.name_of_node(node.__class__)
        self.is_custom = function_of(node) is not None
        self.info = nodes.info_of(node) if self.is_custom else None  # For one of gradvalve's own Functions.
        self.producers: list[Vertex | None] = []
        self.consumers: list[tuple[Vertex, int]] = []
        self.sent: list[float | None] = []

    @property
    def backward_module(self) -> str:
        return getattr(getattr(function_of(self.node), "backward", None), "__module__", None) or ""

    @property
    def is_user_function(self) -> bool:
        return self.is_custom and self.info is None and not self.backward_module.startswith("torch.")

    @property
    def line(self) -> Line:
        return self.call.stack[0]

    def arrivals(self) -> Iterator[tuple["Vertex", float | None]]:
        """Each consumer, with the norm of the gradient that it has sent here."""
        for consumer, slot in self.consumers:
            yield consumer, consumer.sent[slot] if slot < len(consumer.sent) else None

    @property
    def received(self) -> float:
        """The largest norm among those that arrive. A NaN counts as infinite."""
        norms = [norm for _, norm in self.arrivals() if norm is not None]
        return math.inf if any(map(math.isnan, norms)) else max(norms, default=0.0)


class HookRun(NamedTuple):
    """One call of a user's `register_hook` function, with the gradient's norm before and after."""

    function: Callable[..., Any]
    line: Line
    vertex: Vertex | None
    before: float | None
    after: float | None
    is_clip: bool


class Graph:
    """`on_node(vertex, grad_inputs, grad_outputs)` is called after each node, while its gradients are at hand."""

    def __init__(self, weights: WeightRegistry, guarded: Callable, on_node: Callable) -> None:
        self._weights, self._guarded, self._on_node = weights, guarded, on_node
        self._handles: list[Any] = []
        self.vertices: list[Vertex] = []
        self.by_node: dict[Node, Vertex] = {}
        self.ran: list[Vertex] = []  # In the order of execution: each comes after all its consumers.
        self.leaves: list[Vertex] = []
        self.hook_runs: list[HookRun] = []
        self.is_replay = False  # Then no gradient reaches a `.grad`.
        self.returns_gradients = False  # Whether it is a call of `autograd.grad`.
        self.terms: LossTerms | None = None  # Set after the pass, if its forward pass was traced.

    def bad_leaves(self) -> list[Vertex]:
        return [leaf for leaf in self.leaves if measure.is_bad(leaf.sent[0])]

    @functools.cached_property
    def repeated_calls(self) -> list[list[Vertex]]:
        """The vertices of each call that ran at least REPEATS times from the same lines, as in a recurrence."""
        groups: dict[tuple[object, ...], list[Vertex]] = {}
        for vertex in self.ran:
            if vertex.weight is None and vertex.kind not in REARRANGEMENTS and vertex.node is not None:
                library_line = getattr(vertex.line, "library", None)
                groups.setdefault((vertex.call.stack, library_line, vertex.kind), []).append(vertex)
        return [_without_coefficients(group) for group in groups.values() if len(group) >= REPEATS]

    def add(
        self, roots: Sequence[Tensor], seeds: Gradients, call: ForwardCall, oldest: int = 0
    ) -> list[Vertex]:
        """Adds and hooks the nodes upstream of `roots`, back to `oldest`. Returns the new vertices, seed first."""
        seed = Vertex(None, call)
        seed.sent = list(map(measure.norm, seeds))
        added = [seed]
        known: dict[Node, Vertex] = {}
        edges: Any = [(node_of(root), 0) for root in roots]
        for vertex in added:
            if vertex is not seed:
                is_too_old = oldest and vertex.node.metadata.get(_SERIAL, oldest) < oldest
                edges = () if is_too_old else hold_sources(vertex.node)
            for slot, (node, _) in enumerate(edges):
                if node is not None and node not in known:
                    # The inner nodes of a composite call have no label, and take their consumer's.
                    known[node] = Vertex(node, node.metadata.get(_CALL, vertex.call))
                    added.append(known[node])
                    self._handles.append(self._hook(known[node]))
                if (producer := known.get(node)) is not None:
                    producer.consumers.append((vertex, slot))
                vertex.producers.append(producer)
        self.by_node.update(known)
        self.vertices += added
        self.ran.append(seed)
        return added

    def splice(self, outer: Vertex, inner: list[Vertex]) -> None:
        """Inserts the inner pass of a reentrant checkpoint between its vertex `outer` and that one's consumers."""
        seed, entries = inner[0], [v for v in inner if v.weight is not None and not v.weight.is_trained]
        seed.consumers, seed.kind = outer.consumers, "Checkpoint"
        for consumer, slot in seed.consumers:
            consumer.producers[slot] = seed
        outer.consumers = [(entry, 0) for entry in entries]
        for entry in entries:
            entry.weight, entry.producers, entry.kind = None, [outer], "Alias"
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
            vertex.node, vertex.info, vertex.consumers, vertex.producers = None, None, [], []
        self.by_node.clear()

    def take_results(self, inputs: Sequence[Tensor], gradients: Gradients) -> None:
        """Adds a leaf for each input of `autograd.grad`, which runs no AccumulateGrad node."""
        self.returns_gradients = bool(inputs)
        by_weight = {vertex.weight: vertex for vertex in self.vertices if vertex.weight}
        for tensor, gradient in zip(inputs, gradients, strict=False):
            node = node_of(tensor)
            weight = self._weights.of(tensor) if node is None else Weight(tensor, 0)
            known = self.by_node.get(node) or by_weight.get(weight)
            if known is not None and gradient is not None:
                leaf = Vertex(None, known.call)
                leaf.kind, leaf.weight, leaf.consumers = LEAF, weight, known.consumers
                self._arrive(leaf, gradient)

    def _hook(self, vertex: Vertex) -> Any:
        if vertex.kind != LEAF:
            return vertex.node.register_hook(functools.partial(self._guarded, self._after, vertex))
        vertex.weight = self._weights.of(vertex.node.variable)
        return vertex.node.register_prehook(functools.partial(self._before_leaf, vertex))

    def _before_leaf(self, vertex: Vertex, gradients: Gradients) -> Gradients | None:
        self._guarded(self._arrive, vertex, gradients[0])
        return (None,) if self.is_replay and not vertex.is_checkpoint_input else None

    def _arrive(self, vertex: Vertex, gradient: Tensor | None) -> None:
        vertex.sent = [measure.norm(gradient)]
        vertex.is_reached = gradient is not None
        self.leaves.append(vertex)
        self.ran.append(vertex)

    def _after(self, vertex: Vertex, grad_inputs: Gradients, grad_outputs: Gradients) -> None:
        sent = vertex.sent = []
        keeps_norm = vertex.kind in REARRANGEMENTS and len(vertex.consumers) == 1
        for slot, (grad, producer) in enumerate(zip(grad_inputs, vertex.producers, strict=False)):
            if grad is None or producer is None:
                sent.append(None)
            elif slot and grad is grad_inputs[slot - 1] and sent[-1] is not None:
                sent.append(sent[-1])
            elif keeps_norm and 0 < (received := vertex.received) < math.inf:
                sent.append(received)
            else:
                sent.append(norm := measure.norm(grad))
                if measure.is_bad(norm) and vertex.nonfinite is None:
                    is_half = any(x is not None and x.dtype is torch.float16 for x in (grad, *grad_outputs))
                    vertex.nonfinite = *measure.count_bad(grad), is_half
        only = grad_outputs[0] if len(grad_outputs) == 1 else None
        vertex.is_scalar = only is not None and only.numel() == 1
        vertex.ndim = None if only is None else only.ndim
        self.ran.append(vertex)
        for grad in grad_inputs if torch.is_grad_enabled() else ():  # With create_graph=True.
            if grad is not None:
                label(grad, vertex.call._replace(name=f"the derivative of {vertex.call.name}"))
        self._on_node(vertex, grad_inputs, grad_outputs)


def _without_coefficients(group: list[Vertex]) -> list[Vertex]:
    """A line may also compute a factor that is broadcast, such as a step size. Its gradient has another unit."""
    state_ndim = sorted(vertex.ndim or 0 for vertex in group)[-REPEATS]
    return [vertex for vertex in group if vertex.ndim is None or vertex.ndim >= state_ndim]


def _walk(starts: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Any]]) -> Iterator[Vertex]:
    """Breadth first. A start is included only if another one leads to it."""
    waiting, seen = list(starts), set()
    for vertex in waiting:
        for other in neighbours(vertex):
            if other is not None and other not in seen:
                seen.add(other)
                waiting.append(other)
                yield other


def toward_loss(vertex: Vertex) -> Iterator[Vertex]:
    return _walk([vertex], lambda v: (consumer for consumer, _ in v.consumers))


def weights_upstream(vertices: Iterable[Vertex]) -> list[Weight]:
    return [vertex.weight for vertex in _walk(vertices, lambda v: v.producers) if vertex.weight]


def origins(graph: Graph, matches: Callable[[Any], bool], leaves: list[Vertex]) -> dict[Vertex, list[Vertex]]:
    """Walks back from `leaves` along edges whose norm `matches`. Returns where those begin, each with its leaves."""
    reach = {leaf: {leaf} for leaf in leaves}
    found = {}
    for vertex in reversed(graph.ran):
        if (reached := reach.pop(vertex, None)) is None:
            continue
        consumers = [consumer for consumer, norm in vertex.arrivals() if consumer.sent and matches(norm)]
        for consumer in consumers:
            reach[consumer] = reach[consumer] | reached if consumer in reach else reached
        if not consumers:
            found[vertex] = list(reached)
    return dict(reversed(found.items()))


def between(group: list[Vertex]) -> set[Vertex]:
    """The vertices on the paths from one member to another, the later member included."""
    upstream = set(_walk(group, lambda v: v.producers))
    members = upstream.intersection(group)
    return members.union(_walk(members, lambda v: (x for x, _ in v.consumers if x in upstream)))
