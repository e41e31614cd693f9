"""Tells what a call does with the cut values among its inputs, and records that on its autograd node."""

from collections.abc import Mapping

from torch import Tensor

from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import operations as ops
from gradvalve.diagnosis.capture.cuts import (
    DERIVATIVE,
    DISCRETE,
    SAMPLE,
    UNKNOWN,
    Choice,
    CutValue,
    Role,
    Route,
    Trace,
    Use,
    record,
    union,
)


def record_all(
    name: str, inputs: list[Tensor], traces: list[Trace], output: Tensor, routes: dict[CutValue, Route]
) -> dict[CutValue, Route]:
    """For a call whose result has a gradient. Returns the routes of its result, brought up to date."""
    node, linked = node_of(output), union(trace.linked for trace in traces)
    activations = union(trace.linked for trace in traces if trace.has_data)
    if any(trace.has_data for trace in traces):
        record(node, Use(Role.DATA))
    if activations and name not in ops.KEEP_STATISTICS and any(_is_target(name, x) for x in traces):
        record(node, Use(Role.WEIGHTING if name in ops.SCALINGS else Role.TARGET))
    for position, (one, trace) in enumerate(zip(inputs, traces, strict=True)):
        if not trace.routes:
            continue
        is_sum = name in ops.SUMS | ops.JOINS and ops.is_per_example(one) and ops.is_per_example(output)
        if not trace.linked:
            use = Use(Role.TERM if is_sum else Role.OPERAND, by_blame(trace.routes), summands=trace.summands)
            is_zero = is_sum and one is not output and ops.is_uniform(one, 0)
            record(node, use._replace(is_subtracted=name == "sub" and position == 1, is_zero=is_zero))
        for value, route in trace.routes.items():
            # A log-probability that is fitted to what the layers make of its sample, as in a log-variance loss.
            value.is_scored |= name in ops.SQUARES and Route.SCORED in route and Route.ENTERED in route
            if value not in routes or route & Route.SCORED:
                continue
            how, is_detached = value.cut.how, route & Route.DETACHED
            has_other_weights = linked & ~(value.weights | trace.linked | UNKNOWN)
            if is_sum and trace.linked and not (is_detached or trace.linked & (value.weights | UNKNOWN)):
                record(node, Use(Role.SIDE_TERM, (value,), trace.linked))
            if route & Route.ENTERED:
                continue
            if has_other_weights and (name in ops.LAYERS or (name == "mul" and how in DISCRETE)):
                routes[value] |= Route.ENTERED
                lost = value.weights & ~(trace.linked | activations)
                if lost and (how in DISCRETE or not is_detached):
                    record(node, Use(Role.LAYER, (value,), lost))
            elif how not in (SAMPLE, DERIVATIVE):
                bypass = union(x.linked for x in traces if x.has_data and value not in x.routes)
                value.has_log_prob |= bool(bypass & value.weights) and name in ops.PICKS
                if bypass & value.weights and (name in ops.SUMS or name == "mul"):
                    del routes[value]  # A straight-through path, or a gate.
            elif not (trace.linked or is_detached):
                if how == SAMPLE and linked & value.weights and name not in ops.LAYERS | ops.JOINS:
                    routes[value] |= Route.SCORED
                    value.has_log_prob = True
                elif how == DERIVATIVE and (name in ops.COMPARISONS or not route & Route.BENT):
                    record(node, Use(Role.RESIDUAL, (value,), linked))
    return routes


def _is_target(name: str, trace: Trace) -> bool:
    """A model's own sample, or a value that follows from its own discrete choice, teaches it nothing new."""
    if trace.linked or not trace.has_data or (trace.noise and name in ("add", "mul")):
        return False
    if name in ops.PRODUCTS:
        return trace.choice != Choice.PURE  # What was looked up may be a reward.
    return not (trace.choice or any(value.cut.how == SAMPLE for value in trace.routes))


def note_scoring(first: Trace, second: Trace) -> None:
    for score, factor in ((first, second), (second, first)):
        for value, route in score.routes.items() if score.linked and factor.has_data else ():
            if route & Route.SCORED and (not factor.linked or factor.linked & ~value.weights):
                value.is_scored = True


def note_export(tensor: Tensor, trace: Trace) -> None:
    for value in trace.routes:
        value.is_exported |= value.is_one_example or (not trace.linked and tensor.numel() == value.size)


def by_blame(routes: Mapping[CutValue, Route]) -> tuple[CutValue, ...]:
    """The last cut on the way comes first, and a comparison, which is usually just a mask, last."""
    return tuple(sorted(routes, key=lambda x: (x.cut.how in DISCRETE, routes[x] & Route.DETACHED, x.order)))
