"""When autograd raises, finds the cause while the graph is still at hand."""

import collections
import re
import traceback
from typing import NamedTuple

from gradvalve._torch import nodes, watching
from gradvalve._torch.checkpoints import is_reentrant
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import old_graphs
from gradvalve.diagnosis.capture.checkpoints import RecomputationRefused
from gradvalve.diagnosis.capture.events import (
    BackwardEnded,
    BackwardRaised,
    Called,
    CallRaised,
    Overwrote,
    PassEnded,
    ScriptRaised,
    Stepped,
)
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.graph import call_of
from gradvalve.diagnosis.capture.old_graphs import EarlierPass, OldGraph, Reuse
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.capture.writes import STEP, Complaint, Write, Writes, complaint_in, find_saver
from gradvalve.diagnosis.findings import Line

_KEPT_PASSES = 64
_LOGICAL_WRITES = ("ior", "iand", "ixor")  # As in `mask |= chosen`.
_ACROSS_TURNS = (Reuse.STATE, Reuse.SUM, Reuse.COMPUTED_ONCE)


class Overwritten(NamedTuple):
    """A saved tensor has changed. Either of the two lines may be unknown."""

    write: Write | None
    saved_by: str
    saved_at: Line | None


class Misuse(NamedTuple):
    """Any other error. Its text says what is wrong, and this is the line to look at."""

    line: Line


class AutogradFailed(NamedTuple):
    """The script may yet catch the error."""

    error: Exception
    line: Line  # Where it was raised.
    cause: Overwritten | OldGraph | RecomputationRefused | Misuse
    weights: set[Weight]


class FailureWatcher:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._writes = watch, Writes()
        self._passes: collections.deque[EarlierPass] = collections.deque(maxlen=_KEPT_PASSES)
        self._refusal: RecomputationRefused | None = None

    def on_write(self, event: Overwrote) -> None:
        if event.name != "data=":
            self._writes.note(event.name, event.tensor, event.line())

    def on_call(self, event: Called) -> None:
        if event.name in _LOGICAL_WRITES:
            self._writes.note(event.name, event.outputs[0], event.line())

    def on_step(self, event: Stepped) -> None:
        self._writes.note_step(event)

    def on_pass(self, event: PassEnded) -> None:
        self._passes.append(
            EarlierPass(event.stack, nodes.next_node_number(), event.norms, event.accumulates)
        )

    def on_backward(self, event: BackwardEnded) -> None:
        if (
            len({leaf.weight.holder for leaf in event.graph.leaves if leaf.weight and leaf.weight.is_trained})
            > 1
        ):
            old_graphs.note_uses(event.graph)

    def on_refusal(self, event: RecomputationRefused) -> None:
        self._refusal = event

    def on_call_raised(self, event: CallRaised) -> None:
        if event.name == "grad":  # `autograd.grad`, whose error has come as a `BackwardRaised`.
            return
        line = event.line
        if "another view of its base has been modified" in str(event.error):
            stale = (x for x in event.inputs if x.requires_grad and node_of(x) is None)
            line = next((write.line for write in map(self._writes.latest, stale) if write), line)
        self._watch.emit(AutogradFailed(event.error, event.line, Misuse(line), set()))

    def on_script_raised(self, event: ScriptRaised) -> None:
        """`backward` checks its arguments before the engine starts, where no other event tells of an error."""
        if "created only for scalar outputs" in str(event.error):
            for frame, number in reversed(list(traceback.walk_tb(event.error.__traceback__))):
                if file := self._watch.frames.own_file(frame.f_code):
                    line = Line(file, number)
                    return self._watch.emit(AutogradFailed(event.error, line, Misuse(line), set()))

    def on_backward_raised(self, event: BackwardRaised) -> None:
        message, graph = str(event.error), old_graphs.upstream(map(node_of, event.roots))
        cause: Overwritten | OldGraph | RecomputationRefused | Misuse | None
        cause, self._refusal, failed = self._refusal, None, None
        if complaint := complaint_in(message):
            failed, cause = self._overwritten(graph, complaint)
        elif "through the graph a second time" in message:
            failed = next(filter(watching.has_refused, graph), None)
            cause = failed and self._old_graph(graph, failed)
            if failed is None:  # Only the inner pass of a reentrant checkpoint frees a graph unseen.
                cause = next((Misuse(graph[x][0]) for x in graph if is_reentrant(x) and graph[x]), None)
            if cause is None:
                return
        elif cause is None:
            named = re.match(r"[Ff]unction (\w+) returned", message)
            is_meant = (lambda x: type(x).__name__ == named[1]) if named else is_reentrant
            suspects = filter(is_meant, graph) if named or "use_reentrant" in message else ()
            cause = Misuse(next((graph[x][0] for x in suspects if graph[x]), event.line))
        weights = self._weights_before(failed)
        self._watch.weights.look_up(weights)
        self._watch.emit(AutogradFailed(event.error, event.line, cause, weights))

    def _overwritten(
        self, graph: dict[Node, Stack], complaint: Complaint
    ) -> tuple[Node | None, Overwritten | OldGraph]:
        saver, tensor = find_saver(list(graph), complaint)
        write = self._writes.culprit(complaint, saver, tensor)
        if saver is None or not graph[saver]:
            return saver, Overwritten(write, "an earlier call", None)
        # With retain_graph=True, a graph that is carried into the next turn fails here instead.
        is_update = write is None or write.name == STEP or not write.is_recorded
        if is_update and (old := self._old_graph(graph, saver)) and old.how in _ACROSS_TURNS:
            return saver, old
        name = call.name if (call := call_of(saver)) else nodes.name_of_node(saver.__class__).lower()
        return saver, Overwritten(write, name, graph[saver][0])

    def _old_graph(self, graph: dict[Node, Stack], failed: Node) -> OldGraph | None:
        number, owners = nodes.number_of(failed), self._weights_before(failed)
        since = [one for one in self._passes if one.next_node > number]
        if not since or not graph[failed]:
            return None
        earlier = next((one for one in since if not one.accumulates or owners & set(one.weights)), since[0])
        were_stepped = bool(owners & self._writes.stepped_since(number))
        frames = self._watch.frames
        variables = list(old_graphs.variables_in(frames))
        return old_graphs.explain(
            graph, failed, frames.user_stack(), earlier, owners, were_stepped, variables
        )

    def _weights_before(self, node: Node | None) -> set[Weight]:
        leaves = (x.variable for x in old_graphs.upstream([node]) if nodes.kind_of(x) == nodes.LEAF)
        return set(map(self._watch.weights.of, leaves))
