"""`dead-gradient` or `detached`: the loss uses some outputs of a layer, whose rows of its weight get no gradient.

Rows that are merely unused, or masked, are no fault. So there must be a call to blame: a flat function that the loss
presses to leave, a product of zeros, or a cut whose value the loss uses.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import saved, saved_dim
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import BackwardEnded, NodeRan, Run, Stepped
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check, _flat, _zero_start
from gradvalve.diagnosis.checks._cut_advice import explained
from gradvalve.diagnosis.findings import Finding, Line

_LAYERS = {"Addmm", "Mm", "Linear", "Convolution"}
_PASSED = nodes.REARRANGEMENTS | nodes.SLICINGS | {"ToCopy"}
_ATTENDING = nodes.SOFTMAXES | nodes.ATTENTIONS
_ROUNDING = 1e-5  # What fused attention over one key leaves in the gradient of its queries and keys.
_LONGEST_WALK = 64
_STEPS_FROM_THE_START, _STEPS_LATER = 5, 20  # For how long the rows must have been dead when the run ends.


class _Cause(NamedTuple):
    kind: str  # Of the finding.
    line: Line
    why: str
    fix: str
    is_partial: bool = False  # Whether the call is applied to the live rows too.
    rounding: float = 0.0  # A row's gradient counts as zero up to this share of the largest.


@dataclasses.dataclass
class _Slice:
    cause: _Cause
    dim: int
    first_step: int
    is_from_start: bool
    rows: set[int] | None = None  # Those with a zero gradient in every step since.
    size: int = 0
    steps: int = 0


class DeadSlice(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._slices: dict[Weight, _Slice] = {}
        self._stepped: set[Weight] = set()

    def on_node(self, event: NodeRan) -> None:
        vertex, grad_inputs, grad_outputs = event
        is_clamp = vertex.kind in ("Clamp", "Hardtanh")
        may_be_flat = is_clamp or 0 in vertex.sent or vertex.kind in nodes.ATTENTIONS
        if not may_be_flat or (gradient := next(iter(grad_outputs), None)) is None:
            return
        if not vertex.received > 0 or gradient.is_nested or gradient.is_complex():
            return
        name, kind = vertex.call.name, _flat.kind_of(vertex)
        if vertex.kind in _ATTENDING and _flat.is_over_one_element(vertex, gradient.shape, grad_inputs):
            why, fix = f"{_flat.why(_flat.OF_ONE, name)}.", _flat.fix(_flat.OF_ONE, name)
            for layer in _layers_behind(vertex):
                self._suspect(layer, _Cause("dead-gradient", vertex.line, why, fix, True, _ROUNDING))
        elif 0 not in vertex.sent:
            if is_clamp and _blocks_columns(vertex, grad_inputs[0], gradient):
                why = f"{name} is flat at every input on the way there."
                cause = _Cause("dead-gradient", vertex.line, why, _flat.fix(kind, name), True)
                self._suspect(vertex.producers[0], cause)
        elif slicings := _slicings_behind(vertex):
            if _zero_start.is_saddle(vertex, gradient):
                why, fix = (
                    f"{name} has no slope, because all its inputs are zero.",
                    _zero_start.START_AT_RANDOM,
                )
            elif _pushes_inward(_flat.stuck_elements(vertex, gradient), gradient):
                why, fix = f"{_flat.why(kind, name)}.", _flat.fix(kind, name)
            else:
                return
            for slicing in slicings:
                self._suspect(slicing, _Cause("dead-gradient", vertex.line, why, fix))

    def on_backward(self, event: BackwardEnded) -> None:
        for node, cut in event.graph.terms.cut_slices if event.graph.terms else ():
            self._suspect(event.graph.by_node.get(node), _Cause("detached", cut.line, *explained(cut)))

    def _suspect(self, vertex: Vertex | None, cause: _Cause) -> None:
        for weight, dim in _weights_behind(vertex):
            if weight not in self._slices and (weight.is_trained or weight.holder):
                self._slices[weight] = _Slice(cause, dim, self.run.step, weight not in self._stepped)

    def on_step(self, event: Stepped) -> None:
        if event.changes:
            self._stepped.update(event.tensors)
        for weight, dead in list(self._slices.items()):
            if weight not in event.tensors or not event.had_gradient:
                continue
            if (gradient := measure.values(event.tensors[weight].grad)) is None or not gradient.ndim:
                continue
            size = dead.size = gradient.shape[dead.dim % gradient.ndim]
            used = undispatched(functools.partial(_used_rows, dead), gradient)
            dead.rows = {row for row in (range(size) if dead.rows is None else dead.rows) if not used[row]}
            dead.steps += 1
            if not dead.rows:
                del self._slices[weight]

    def conclude(self) -> Iterator[Finding]:
        by_line: dict[Line, list[Weight]] = {}
        for weight, dead in self._slices.items():
            if dead.rows and len(dead.rows) < dead.size and _is_convincing(dead, dead.rows):
                by_line.setdefault(dead.cause.line, []).append(weight)
        for line, weights in by_line.items():
            dead = self._slices[weights[0]]
            since = (
                "in every step"
                if dead.is_from_start
                else f"from step {self.run.first_step + dead.first_step} on"
            )
            rows = sorted(dead.rows or ())
            part = f"{len(rows)} of the {dead.size} outputs of {{names}} (from index {rows[0]})"
            zero = "zero" if dead.cause.rounding else "exactly zero"
            message = f"The gradient for {part} is {zero} {since}: {dead.cause.why}"
            yield self.finding(dead.cause.kind, line, dead.first_step, weights, message, dead.cause.fix)


def _used_rows(dead: _Slice, gradient: Tensor) -> list[bool]:
    rows = gradient.movedim(dead.dim, 0).reshape(dead.size, -1)
    if not dead.cause.rounding:
        return rows.any(1).tolist()
    sizes = rows.abs().amax(1)
    return (~(sizes <= dead.cause.rounding * sizes.amax())).tolist()


def _is_convincing(dead: _Slice, rows: set[int]) -> bool:
    """Scattered rows behind one clamp for all are just some dead units."""
    is_block = max(rows) - min(rows) + 1 == len(rows) and 4 * len(rows) >= dead.size
    if dead.cause.is_partial and not (is_block and dead.is_from_start):
        return False
    return dead.steps >= (_STEPS_FROM_THE_START if dead.is_from_start else _STEPS_LATER)


def _pushes_inward(stuck: Tensor | bool, gradient: Tensor) -> bool:
    return _flat.inward_share(stuck, gradient) > 0.5


def _blocks_columns(clamp: Vertex, sent: Tensor | None, gradient: Tensor) -> bool:
    low = saved(clamp.node, "min_val") if clamp.kind == "Hardtanh" else _lower_bound(clamp)
    if (
        sent is None
        or not sent.ndim
        or sent.shape != gradient.shape
        or (isinstance(low, (int, float)) and not low)
    ):
        return False  # With a lower bound of zero it is an activation, or a gate that is meant to close.
    if not (blocked := ~sent.reshape(-1, sent.shape[-1]).any(0)).any():
        return False
    return _pushes_inward(_flat.stuck_elements(clamp, gradient), gradient * blocked)


def _lower_bound(clamp: Vertex) -> object:
    try:
        return saved(clamp.node, "min")
    except RuntimeError:  # A non-reentrant checkpoint unpacks each saved tensor only once.
        return 0


def _layers_behind(vertex: Vertex) -> list[Vertex]:
    """The nearest ones, such as the fused projection of queries, keys and values."""
    found = [vertex]
    for one in found:
        if one.kind not in _LAYERS and len(found) < _LONGEST_WALK:
            found += [x for x in dict.fromkeys(one.producers) if x is not None and x not in found]
    return [x for x in found if x.kind in _LAYERS]


def _slicings_behind(vertex: Vertex) -> list[Vertex]:
    """The slicings to which it sends a zero gradient, through a few element-wise calls at most."""
    zeroed = (producer for producer, norm in zip(vertex.producers, vertex.sent, strict=False) if norm == 0)
    return [slicing for producer in zeroed if producer and (slicing := _slicing_behind(producer))]


def _slicing_behind(vertex: Vertex) -> Vertex | None:
    wanted = nodes.slicing_behind(vertex.node)
    while wanted is not None and vertex.node is not wanted and any(vertex.producers):
        vertex = next(filter(None, vertex.producers))
    return vertex if wanted is not None and vertex.node is wanted else None


def _weights_behind(vertex: Vertex | None) -> Iterator[tuple[Weight, int]]:
    """The parameter that was sliced, or the weight of the layer that was, with the dimension of its outputs."""
    dim = 0
    while vertex is not None and vertex.kind in _PASSED and vertex.producers:
        dim = saved_dim(vertex.node) or 0 if vertex.kind in nodes.SLICINGS else 0
        vertex = vertex.producers[0]
    if vertex is not None and vertex.weight is not None:
        yield vertex.weight, dim
    elif vertex is not None and vertex.kind == "Add":  # A bias.
        for producer in vertex.producers:
            if producer is not None and producer.kind != "Add":
                yield from _weights_behind(producer)
    elif vertex is not None and vertex.kind in _LAYERS and vertex.producers:
        source, dim = (
            vertex.producers[2 if vertex.kind == "Addmm" else 1],
            int(vertex.kind in ("Addmm", "Mm")),
        )
        while source is not None and source.kind in ("T", "ToCopy") and source.producers:
            dim = 1 - dim if source.kind == "T" else dim
            source = source.producers[0]
        if source is not None and source.weight is not None:
            yield source.weight, dim
