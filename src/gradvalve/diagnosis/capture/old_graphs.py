"""Finds how a backward pass came to reach a part of the graph that an earlier pass has used."""

import enum
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Node, number_of
from gradvalve._torch.patches import call_stack
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.frames import Stack, UserFrames
from gradvalve.diagnosis.capture.graph import Graph, call_of
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.capture.scans import scan_around
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line

_USED_AT = "gradvalve.used_at"


class Reuse(enum.Enum):
    STATE = enum.auto()  # A tensor is carried from one turn of the loop to the next.
    SUM = enum.auto()  # So is a sum of losses.
    COMPUTED_ONCE = enum.auto()  # A tensor from before the loop is used in every turn.
    FIRST_USE = enum.auto()  # One network's output goes into another's loss, and then into its own.
    SECOND_USE = enum.auto()  # The same, with its own loss and its step first.
    TWO_LOSSES = enum.auto()  # Two losses share a forward pass.
    AFTER_GRAD = enum.auto()  # `autograd.grad` has freed the graph.


class EarlierPass(NamedTuple):
    stack: Stack
    next_node: int  # The number of the first autograd node that was made after it.
    weights: Iterable[Weight]
    accumulates: bool


class OldGraph(NamedTuple):
    how: Reuse
    line: Line  # The one to change.
    earlier: Line  # Of the earlier backward pass.
    variable: str | None = None  # The script's name for the tensor.


class Variable(NamedTuple):
    name: str
    node: Node
    frame: FrameType

    def line_in(self, stack: Stack) -> Line:
        """The line of the stack that lies in this variable's function, or else the innermost."""
        code = self.frame.f_code
        numbers, file = {number for _, _, number in code.co_lines()}, code.co_filename.lstrip("./\\")
        return next((x for x in stack if x.number in numbers and x.file.endswith(file)), stack[0])


def variables_in(frames: UserFrames) -> Iterator[Variable]:
    """The variables of the user's running functions that hold a graph, alone or in a tuple."""
    for frame in call_stack():
        for name, value in list(frame.f_locals.items()) if frames.own_file(frame.f_code) else ():
            if issubclass(type(value), Tensor) or type(value) is tuple:
                found = filter(None, map(node_of, tensors_in((value,))))
                yield from (Variable(name, node, frame) for node in found)


def upstream(starts: Iterable[Node | None]) -> dict[Node, Stack]:
    """These nodes and all before them, each with its call's stack. An inner node of a call takes its consumer's."""
    waiting: list[tuple[Node, Stack]] = [(node, ()) for node in starts]
    found: dict[Node, Stack] = {}
    for node, inherited in waiting:
        if node is not None and node not in found:
            found[node] = stack = call.stack if (call := call_of(node)) else inherited
            waiting += [(source, stack) for source, _ in nodes.hold_sources(node)]
    return found


def explain(
    graph: dict[Node, Stack],
    failed: Node,
    stack: Stack,
    earlier: EarlierPass,
    owners: set[Weight],
    were_stepped: bool,
    variables: list[Variable],
) -> OldGraph:
    """The pass called at `stack` has failed at a node of `earlier`. `owners` are the weights before that node."""
    before, is_same_call = earlier.stack[0], stack == earlier.stack
    inner = {node: calls for node, calls in graph.items() if nodes.kind_of(node) != nodes.LEAF and calls}
    old_calls = {calls for node, calls in inner.items() if number_of(node) < earlier.next_node}
    # Where the forward pass began anew, if it did. What was made until then belongs to the turn before.
    repeats = [
        n
        for node, calls in inner.items()
        if (n := number_of(node)) >= earlier.next_node and calls in old_calls
    ]
    crossing = _crossing(inner, failed, min(repeats, default=earlier.next_node))
    if not earlier.accumulates and not (repeats or (is_same_call and were_stepped)):
        return OldGraph(Reuse.AFTER_GRAD, before, before)
    if crossing is None:
        return OldGraph(Reuse.TWO_LOSSES, before, before)
    kept, user = crossing
    if repeats and _is_term(graph, kept):
        return OldGraph(Reuse.SUM, graph[user][0], before)
    holder = next((x for x in variables if x.node is kept), None)
    if holder is None and repeats:  # The variable has been given the next state by now.
        alike = (x for x in variables if type(x.node) is type(kept))
        holder = next((x for x in alike if (call := call_of(x.node)) and call.stack == graph[kept]), None)

    def found(how: Reuse, calls: Stack) -> OldGraph:
        if how is Reuse.STATE and (scan := scan_around(calls)) is not None:
            calls = calls[calls.index(scan) :]  # A detach in the step would cut every timestep.
        return OldGraph(how, holder.line_in(calls) if holder else calls[0], before, holder and holder.name)

    if repeats or is_same_call:
        return found(Reuse.STATE if repeats else Reuse.COMPUTED_ONCE, graph[kept])
    if were_stepped:
        return found(Reuse.SECOND_USE, graph[user])
    if {weight.holder for weight in earlier.weights if weight.is_trained} - {
        weight.holder for weight in owners
    }:
        return found(Reuse.FIRST_USE, kept.metadata.get(_USED_AT, graph[kept]))
    return OldGraph(Reuse.TWO_LOSSES, before, before)


def note_uses(graph: Graph) -> None:
    """Keeps on each node the call that used its result, which may be gone when a later pass fails there."""
    for vertex in graph.vertices:
        if vertex.consumers and vertex.node is not None and vertex.weight is None:
            vertex.node.metadata[_USED_AT] = vertex.consumers[0][0].call.stack


def _crossing(graph: dict[Node, Stack], failed: Node, boundary: int) -> tuple[Node, Node] | None:
    """The latest node from before `boundary` that leads to `failed` and has a consumer after it, and that one."""
    leading, found = {failed}, None
    for node in sorted(graph, key=number_of):
        sources = [source for source, _ in node.next_functions if source in leading]
        if sources and number_of(node) < boundary:
            leading.add(node)
        elif sources and (found is None or number_of(max(sources, key=number_of)) > number_of(found[0])):
            found = max(sources, key=number_of), node
    return found


def _is_term(graph: dict[Node, Stack], node: Node) -> bool:
    """Whether the loss is a sum or mean with this node's result as one of its terms."""
    terms = [next(iter(graph))]
    for term in terms:
        sources = [source for source, _ in term.next_functions if source is not None]
        is_scaling = nodes.kind_of(term) in ("Mul", "Div") and len(sources) == 1
        if is_scaling or nodes.kind_of(term) in nodes.LINEAR:
            terms += [source for source in sources if source not in terms]
    return node in terms and nodes.result_shape(node) in ((), (1,))
