"""`dead-gradient`: a flat function, or a product of zeros, zeroes the whole gradient of a parameter."""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Gradients
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.events import BackwardEnded, Called, FunctionApplied, NodeRan, Overwrote, Run
from gradvalve.diagnosis.capture.graph import Graph, Vertex, origins
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check, _flat, _zero_start
from gradvalve.diagnosis.findings import Finding, Line

# A gradient that was once nonzero must stay zero for this many steps, up to the end of the run.
_PATIENCE = 5
_NOISE = 0.5  # At a bound that the loss presses against, less than this share of the gradient points back.
_MEMORY = 0.9  # What is left of the earlier passes' pull after each pass.
_STEPS_TO_START = 2  # Zeros that wait for others to move have had this many steps since any did.


@dataclasses.dataclass
class _Death:
    """The steps since one weight's gradient became zero, and the call that is to blame."""

    line: Line
    operation: str
    kind: str
    first_step: int
    was_alive: bool
    last_step: int = 0
    zeros: tuple[Weight, ...] = ()  # The weights of all zeros that hold the call at its flat point.


class DeadGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._deaths: dict[Weight, _Death] = {}
        # The weights that have had a nonzero gradient.
        self._alive: WeakIdDict[bool] = WeakIdDict(weakref.ref)
        self._last_awakening = 0  # The last step in which a weight that was held by zeros got a gradient.
        self._zeroings = _zero_start.Zeroings(run.weights)
        # For each clamp that has been flat, a sum that is positive if more than noise pulls its result back into range.
        self._pulls: defaultdict[Line, float] = defaultdict(float)
        # In this pass: for each vertex that sends a zero gradient, the flat function to blame.
        self._flat: dict[Vertex, Vertex] = {}
        self._saddles: set[Vertex] = set()
        self._over_one: set[Vertex] = set()
        # For a function of a `cat` or `stack`, its mask from `stuck_elements`. Weak, since the pass may raise.
        self._stuck: WeakIdDict[Tensor] = WeakIdDict(weakref.ref)

    def on_call(self, event: Called) -> None:
        self._zeroings.note_call(event)
        if event.name in ("where", "masked_fill", "setitem") and event.outputs:
            _flat.note_result(event.outputs[0])

    def on_function(self, event: FunctionApplied) -> None:
        if isinstance(event.result, Tensor):
            _flat.note_result(event.result)

    def on_write(self, event: Overwrote) -> None:
        if (
            self.run.is_examining and event.name != "data="
        ):  # That may be just `Module.to`, which `note_call` can tell.
            self._zeroings.note_write(event.tensor, event.line)

    def on_node(self, event: NodeRan) -> None:
        vertex, grad_inputs, grad_outputs = event
        if not grad_outputs or (gradient := grad_outputs[0]) is None:
            return
        has_died = 0 in vertex.sent and vertex.received > 0
        if vertex.kind in nodes.JOINS:
            if has_died and len(vertex.consumers) == 1:
                self._blame_consumer(vertex, gradient, grad_inputs)
            return
        if not gradient.is_nested and _flat.is_over_one_element(vertex, gradient.shape, grad_inputs):
            if vertex.received > 0:
                self._over_one.add(vertex)
            return
        if has_died and _zero_start.is_saddle(vertex, gradient):
            self._saddles.add(vertex)
        # A function of a `cat` or `stack` may be flat for one of the parts and not for the others.
        if not (has_died or (vertex.producers and getattr(vertex.producers[0], "kind", "") in nodes.JOINS)):
            return
        stuck = _flat.stuck_elements(vertex, gradient)
        if has_died:
            if _flat.kind_of(vertex) in _flat.BOUNDS:
                pull = _flat.inward_share(stuck, gradient) - _NOISE
                self._pulls[vertex.line] = _MEMORY * self._pulls[vertex.line] + pull
            if stuck.any() if isinstance(stuck, Tensor) else stuck:
                self._flat[vertex] = vertex
        elif isinstance(stuck, Tensor) and type(x := grad_inputs[0]) is Tensor and x.shape == stuck.shape:
            self._stuck[vertex] = torch.empty_like(x, dtype=torch.bool).copy_(stuck)

    def _blame_consumer(self, join: Vertex, gradient: Tensor, parts: Gradients) -> None:
        """Blames a join's zero part on its consumer. Parts are views of `gradient`, so their strides fit the mask."""
        stuck = self._stuck.pop(consumer := join.consumers[0][0], None)
        if stuck is not None and (stuck.stride(), 0) == (gradient.stride(), gradient.storage_offset()):
            zeros = [x for x, norm in zip(parts, join.sent, strict=False) if x is not None and norm == 0]
            if any(stuck.as_strided(x.shape, x.stride(), x.storage_offset()).any() for x in zeros):
                self._flat[join] = consumer

    def on_backward(self, event: BackwardEnded) -> None:
        flat, saddles, over_one = self._flat, self._saddles, self._over_one
        self._flat, self._saddles, self._over_one = {}, set(), set()
        if not event.is_finite:
            return
        ignored, zeros = _ignored_weights(event.graph, over_one), []
        for leaf in event.graph.leaves:
            if leaf.weight in ignored:
                self._note(ignored[leaf.weight], _flat.OF_ONE, [leaf.weight])
            elif leaf.sent[0] == 0:
                zeros.append(leaf)
            elif leaf.sent[0] is not None and leaf.weight is not None:
                if (death := self._deaths.pop(leaf.weight, None)) and death.zeros:
                    self._last_awakening = self.run.step
                self._alive[leaf.weight] = True
        if not (zeros or ignored):
            return
        self._deaths = {w: x for w, x in self._deaths.items() if w.is_trained or w.tensor() is not None}
        for origin, leaves in origins(event.graph, lambda norm: norm == 0, zeros).items():
            weights = [leaf.weight for leaf in leaves if leaf.weight]
            if (vertex := flat.get(origin)) is not None:
                kind = _flat.kind_of(vertex)
                self._note(
                    vertex, kind, weights, _zero_start.zero_layer_before(vertex) if kind == "Relu" else ()
                )
            elif origin in saddles and (held := _zero_start.zero_factors(origin, weights)):
                self._note(
                    origin, origin.kind, [weight for weight in weights if weight not in self._alive], held
                )

    def _note(self, vertex: Vertex, kind: str, weights: list[Weight], zeros: tuple[Weight, ...] = ()) -> None:
        step = self.run.step
        for weight in weights:
            death = _Death(vertex.line, vertex.call.name, kind, step, weight in self._alive, zeros=zeros)
            self._deaths.setdefault(weight, death).last_step = step

    def conclude(self) -> Iterator[Finding]:
        by_line: dict[Line, list[Weight]] = {}
        for weight, death in self._deaths.items():
            is_lasting = not death.was_alive or death.last_step - death.first_step + 1 >= _PATIENCE
            if death.was_alive and death.kind in _flat.BOUNDS:
                is_lasting &= self._pulls[death.line] >= 0
            if death.zeros:
                is_lasting &= death.last_step - max(self._last_awakening, death.first_step) >= _STEPS_TO_START
            if is_lasting and (weight.is_optimized or not self.run.has_stepped):
                line = self._zeroings.line_of(death.zeros[0]) if death.zeros else None
                by_line.setdefault(line or death.line, []).append(weight)
        for line, weights in by_line.items():
            death = min((self._deaths[weight] for weight in weights), key=lambda death: death.first_step)
            since = (
                f"from step {self.run.first_step + death.first_step} on"
                if death.was_alive
                else "in every step"
            )
            if death.zeros:
                names = self.run.weights.names(death.zeros)
                why, fix = _zero_start.explained(
                    names, death.kind, death.operation, death.line.seen_from(line)
                )
            else:
                why, fix = _flat.why(death.kind, death.operation), _flat.fix(death.kind, death.operation)
            zero = "zero" if death.kind == _flat.OF_ONE else "exactly zero"
            message = f"The gradient of {{names}} is {zero} {since}: {why}."
            yield self.finding("dead-gradient", line, death.first_step, weights, message, fix)


def _ignored_weights(graph: Graph, over_one: set[Vertex]) -> dict[Weight, Vertex]:
    """The weights whose only gradient is the rounding error of one of these normalisations, each with that one."""
    if not over_one:
        return {}
    live: set[Vertex] = set(graph.ran[:1])
    blocked: dict[Vertex, Vertex] = {}
    for vertex in graph.ran[1:]:
        for consumer, slot in vertex.consumers:
            if consumer not in live:
                if consumer in blocked:
                    blocked.setdefault(vertex, blocked[consumer])
            elif consumer in over_one and _flat.ignores(consumer, slot):
                blocked.setdefault(vertex, consumer)
            elif any(consumer.sent[slot : slot + 1]):
                live.add(vertex)
    return {x.weight: blocked[x] for x in graph.leaves if x.weight and x in blocked and x not in live}
