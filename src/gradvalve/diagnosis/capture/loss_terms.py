"""Reads the records of traces.py off one backward pass: which cut values its loss uses, and in what way."""

from collections.abc import Callable, Iterator

from gradvalve._torch import nodes
from gradvalve.diagnosis.capture.cuts import (
    DISCRETE,
    SAMPLE,
    CutValue,
    Lead,
    LossTerms,
    Role,
    Signal,
    Use,
    uses_of,
)
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.graph import Graph, Vertex
from gradvalve.diagnosis.capture.weights import Weight

WeightsOf = Callable[[int], list[Weight]]


_SUMS = ("Add", "Sub", "Rsub")
_SELECTING = nodes.FILLS | {"Where", "IndexPut", "Index"}
_SIGNALS = {Role.DATA: Signal.ACTIVATIONS, Role.WEIGHTING: Signal.WEIGHTED, Role.TARGET: Signal.TARGET}


def read(graph: Graph, summands: int, escapes: dict[Stack, Use], weights_of: WeightsOf) -> LossTerms:
    """`summands` are those of this loss, and of the one before, which may have been logged since."""
    linear, signals = _linear_tail(graph), {}
    uses = [(vertex, use) for vertex in graph.ran for use in uses_of(vertex.node)]
    terms = [(v, use) for v, use in uses if use.role is Role.TERM and v in linear]
    # A value that also enters the loss in another way does change the gradient: a target, a maximum, a normaliser.
    operands = (
        use for v, use in uses if use.role is Role.OPERAND or (use.role is Role.TERM and v not in linear)
    )
    effective = {value for use in operands for value in use.values}
    leads = list(_other_leads(uses, linear, weights_of))
    if any(use.summands & summands for _, use in terms):
        terms = []  # `a + (b - a).detach()` shows one value and differentiates another.
    for vertex, use in terms:
        for value in _idle_values(use, effective):
            is_baseline = use.is_subtracted and not value.is_of_activations and value.cut.how != SAMPLE
            weights = weights_of(value.weights)
            leads.append(Lead(value.cut, Role.TERM, vertex.call.stack, weights, is_baseline, use.is_zero))
    for vertex, use in uses:
        if use.role is Role.SIDE_TERM and vertex in linear and use.values[0].cut.how not in DISCRETE:
            lead = Lead(use.values[0].cut, use.role, vertex.call.stack, weights_of(use.values[0].weights))
            leads.append(lead._replace(trained=weights_of(use.weights)))
    for vertex, signal in _signals(graph, linear).items():
        if vertex.weight is not None:
            signals[vertex.weight] = signal
    numbers = [
        Lead(value.cut, Role.TERM, stack, weights_of(value.weights))
        for stack, escape in escapes.items()
        if not escape.summands & summands
        for value in _idle_values(escape, effective)
    ]
    sums = {vertex.call.stack for vertex in linear if vertex.kind in _SUMS}
    sums -= {vertex.call.stack for vertex, _ in terms}
    # A line that also shifts the loss inside a function, as flooding does, gives its number an effect.
    shifts = (v for v in graph.ran if v.kind in _SUMS and v.is_scalar and v not in linear)
    sums -= {v.call.stack for v in shifts if any(x.kind in ("Abs", "Relu") for x, _ in v.consumers)}
    # A comparison that only selects is a guard, as around a division.
    used = {x for v, use in uses if use.role is Role.OPERAND and v.kind not in _SELECTING for x in use.values}
    slices = [(v.node, x.values[0].cut) for v, x in uses if x.role is Role.SLICED and x.values[0] in used]
    return LossTerms(leads, signals, sums, numbers, slices)


def _idle_values(term: Use, effective: set[CutValue]) -> list[CutValue]:
    """The cuts of this forward pass that make the term a constant, and that the rest of the loss does not need."""
    needed = [value for value in effective if not _lacks_estimator(value)]
    weights = {value.weights for value in needed if value in term.values}
    idle = (x for x in term.values if not (x.is_stale or x.is_scored or x.weights in weights))
    return [value for value in idle if all(value.sources.isdisjoint(other.sources) for other in needed)]


def _lacks_estimator(value: CutValue) -> bool:
    """Whether it is a sample for which neither the path nor a score function gives a gradient."""
    return value.cut.how == SAMPLE and not (value.is_scored or (value.has_log_prob and value.is_exported))


def _other_leads(
    uses: list[tuple[Vertex, Use]], linear: set[Vertex], weights_of: WeightsOf
) -> Iterator[Lead]:
    sources = {use.values[0] for _, use in uses if use.role is Role.SOURCE}
    draws = {use.weights for _, use in uses if use.role is Role.DRAW}
    seen = set()
    for vertex, use in uses:
        if use.role not in (Role.LAYER, Role.RESIDUAL) or (use.role, value := use.values[0]) in seen:
            continue
        if use.role is Role.RESIDUAL:
            if not value.is_input_derivative or value.is_model_input or vertex in linear:
                continue
            # An equation may have coefficients to learn, but another layer's output is a student of the derivative.
            others = (weight.tensor() for weight in weights_of(use.weights & ~value.weights))
            is_weak, bits = any(x is not None and x.ndim > 1 for x in others), value.weights
        elif value.cut.how == SAMPLE:
            is_this_pass = value in sources or not value.is_of_activations
            if not (_lacks_estimator(value) and is_this_pass) or value.weights in draws:
                continue
            is_weak, bits = False, use.weights
        elif value.cut.how in DISCRETE and value.has_log_prob and (value.is_exported or value.size == 1):
            continue  # An action, whose reward may be a plain number.
        else:
            is_weak, bits = False, use.weights
        seen.add((use.role, value))
        yield Lead(value.cut, use.role, vertex.call.stack, weights_of(bits), is_weak)


def _linear_tail(graph: Graph) -> set[Vertex]:
    """The vertices of whose result the loss is a linear function, with no weighting by data."""
    linear = {vertex for vertex in graph.ran[:1] if vertex.node is None}
    for vertex in graph.ran[1:]:
        if vertex.consumers and all(consumer in linear for consumer, _ in vertex.consumers):
            variable = [producer is not None for producer in vertex.producers]
            is_weighted = any(use.role is Role.WEIGHTING for use in uses_of(vertex.node))
            is_scaling = (
                variable[:1] == [True] if vertex.kind == "Div" else vertex.kind == "Mul" and not is_weighted
            )
            is_scaling &= sum(variable) == 1
            if is_scaling or vertex.kind in nodes.LINEAR or vertex.kind in ("Cat", "Rsub"):
                linear.add(vertex)
    return linear


def _signals(graph: Graph, linear: set[Vertex]) -> dict[Vertex, Signal]:
    """The richest signal that arrives at each vertex along edges whose gradient is not zero."""
    signals = {vertex: Signal.PENALTY for vertex in graph.ran[:1]}
    for vertex in graph.ran[1:]:
        arriving = [signals[consumer] for consumer, norm in vertex.arrivals() if norm and consumer in signals]
        if not arriving:
            continue
        if vertex.is_custom and vertex.info is None:
            arriving.append(Signal.TARGET)  # What it does is not known.
        elif vertex not in linear:
            arriving += [_SIGNALS.get(use.role, Signal.NONE) for use in uses_of(vertex.node)]
        signals[vertex] = max(arriving)
    return signals
