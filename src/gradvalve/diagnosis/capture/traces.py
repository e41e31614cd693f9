"""Follows each value that was cut from the graph through the forward pass, and records its uses on autograd nodes.

Whether a stop-gradient is a fault depends on what the value goes on to do. loss_terms.py reads these records.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from gradvalve._torch.nodes import nearest_nodes, slicing_behind, source_of_features
from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import operations as ops
from gradvalve.diagnosis.capture.cuts import COPY, DERIVATIVE, DISCRETE, FLAT, NO_GRAD, SAMPLE
from gradvalve.diagnosis.capture.cuts import Cut, CutValue, Role, Route, Use, record
from gradvalve.diagnosis.capture.frames import Stack

UNKNOWN = 1  # The bit for weights behind a node that was made where no call was seen.
_MOST_VALUES = 32  # That one tensor carries.
_SOURCES = 8  # So many nodes before a sample mark the forward pass that drew it.
_SUMMAND_BITS = 4096  # They are then used again, which can only hide a fault.
_NOISE, _SCALED_NOISE, _DRAW = 1, 2, 3  # `eps`, `std * eps` and `mean + std * eps`.
_CHOSEN, _LOOKED_UP = 1, 2  # A function of a discrete choice alone; the entries that it picks from a fixed table.


class Trace(NamedTuple):
    linked: int = 0  # The trainable weights that get a gradient through this tensor, as a bit set.
    routes: dict[CutValue, Route] = {}
    has_data: bool = False  # Whether it depends on anything but weights and constants.
    summands: int = 0  # For a loss, a bit for each loss in the graph of which it is a linear combination.
    noise: int = 0
    choice: int = 0
    has_node: bool = False


def union(bit_sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bit_sets, 0)


class Traces:
    """`bit_of` gives a trainable leaf's bit, and 0 for any other tensor. `cut_here` describes the running call."""

    def __init__(self, bit_of: Callable[[Tensor], int], cut_here: Callable[[str, Tensor | None], Cut]) -> None:
        self._bit_of, self._cut_here = bit_of, cut_here
        self._traces: WeakIdDict[Trace] = WeakIdDict()
        self._values: dict[tuple[object, ...], CutValue] = {}
        self._count = itertools.count()
        self.escapes: dict[Stack, Use] = {}  # What has become Python numbers or arrays.

    def end_pass(self) -> None:
        self._values, self.escapes = {}, {}

    def clear(self) -> None:
        self.end_pass()
        self._traces.data.clear()

    def of(self, tensor: Tensor) -> Trace:
        if bit := self._bit_of(tensor):
            return Trace(bit)
        trace, has_node = self._traces.get(tensor), node_of(tensor) is not None
        if has_node and (trace is None or not trace.has_node):
            return Trace(UNKNOWN, has_data=True, has_node=True)
        if trace is None:
            is_single = tensor.numel() == 1 and (tensor.ndim > 0 or not tensor.is_floating_point())
            return Trace(has_data=is_single or not ops.is_uniform(tensor))
        return trace

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if name == "broadcast_tensors":
            for one, output in zip(inputs, outputs, strict=False):
                self.follow("expand", [one], [output])
            return
        inputs = ops.operands(name, inputs)
        if not any(x.requires_grad or x in self._traces for x in inputs):
            if name in ops.NOISE and not outputs[0].requires_grad:
                self._traces[outputs[0]] = Trace(has_data=True, noise=_NOISE)
            return
        traces = list(map(self.of, inputs))
        for one, trace in zip(inputs, traces, strict=True) if name in ops.LAYERS else ():
            if trace.noise == _NOISE:  # Random numbers that a layer takes are data.
                self._traces[one] = trace._replace(noise=0)
        for output in outputs:
            if self._bit_of(output):
                continue
            trace = self._traces[output] = self._result(name, inputs, traces, output)
            if output is inputs[0] and (base := base_of(output)) is not None and not self._bit_of(base):
                self._traces[base] = self._result("copy", [base, output], [self.of(base), trace], base)

    def relink(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """A custom Function decides for itself which gradients it passes."""
        linked = union(self.of(x).linked for x in inputs) | UNKNOWN
        for output in outputs:
            if node_of(output) is not None:
                self._traces[output] = Trace(linked, has_data=True, has_node=True)

    def escape(self, name: str, tensor: Tensor, stack: Callable[[], Stack]) -> None:
        if not (tensor.requires_grad or tensor in self._traces):
            return
        trace = self.of(tensor)
        _note_export(tensor, trace)
        values = _by_blame(trace.routes)
        if trace.linked & ~UNKNOWN:
            values = (self._cut(name, [tensor], [trace], None),)
        if values:
            self.escapes[stack()] = Use(Role.TERM, values, summands=trace.summands)

    def _result(self, name: str, inputs: list[Tensor], traces: list[Trace], output: Tensor) -> Trace:
        node, linked = node_of(output), union(trace.linked for trace in traces)
        routes, has_data = _routes(name, traces), any(trace.has_data for trace in traces)
        is_linear = name in ops.LINEAR or (name in ("mul", "div") and sum(bool(x.summands) for x in traces) == 1)
        summands = union(x.summands for x in traces if x.linked or node is None) if is_linear else 0
        if name in ops.DETACHING and not self._is_from_this_line(traces[0]):
            _note_export(inputs[0], traces[0])
            routes = {value: route | Route.DETACHED for value, route in routes.items()}
        if name in ops.LAYERS and linked:
            for value in routes:
                value.is_model_input = True
        if name in ops.PRODUCTS and len(traces) == 2:
            _note_scoring(*traces)
        is_flat = name in ops.FLAT or name == "normal" or (name == "softmax" and ops.is_uniform(output, 1))
        noise, choice = _noise(name, traces), _choice(name, traces)
        if linked & ~UNKNOWN and (node is None or is_flat):
            routes = {value: route | Route.DETACHED for value, route in routes.items()}
            routes[value := self._cut(name, inputs, traces, output)] = Route.DIRECT
            choice = _CHOSEN if value.cut.how in DISCRETE else choice
        if node is None or is_flat:
            linked = 0
        elif linked:
            routes = self._record_uses(name, inputs, traces, output, routes)
            if noise == _DRAW:
                record(node, Use(Role.DRAW, weights=linked))
            if not summands and ops.is_per_example(output):
                summands = 1 << next(self._count) % _SUMMAND_BITS
        if len(routes) > _MOST_VALUES:
            routes = dict(sorted(routes.items(), key=lambda pair: pair[0].order)[-_MOST_VALUES:])
        return Trace(linked, routes, has_data, summands, noise, choice, node is not None)

    def _is_from_this_line(self, trace: Trace) -> bool:
        """`autograd.functional.jacobian` detaches the result of its own `autograd.grad`."""
        lines = [value.cut.line for value in trace.routes if value.cut.how == DERIVATIVE]
        return bool(lines) and not trace.linked and self._cut_here("detach", None).line in lines

    def _cut(self, name: str, inputs: list[Tensor], traces: list[Trace], output: Tensor | None) -> CutValue:
        cut = self._cut_here(name, output)
        is_noisy = any(x.noise == _NOISE for x in traces) if name == "mul" else traces[0].noise == _DRAW
        if name == "normal" or (is_noisy and (cut.how == NO_GRAD or name in ops.DETACHING)):
            cut = cut._replace(how=SAMPLE)
        elif cut.how == COPY and (name in ops.FLAT or name == "softmax"):
            cut = cut._replace(how=FLAT)
        if (value := self._values.get((cut.line, cut.how))) is None:
            value = self._values[cut.line, cut.how] = CutValue(cut, next(self._count))
        value.weights |= union(trace.linked for trace in traces) & ~UNKNOWN
        value.size = 0 if output is None else output.numel()
        value.is_input_derivative = name == "grad" and any(
            x.requires_grad and not trace.linked for x, trace in zip(inputs, traces, strict=True)
        )
        for one, trace in zip(inputs, traces, strict=True):
            if trace.linked and trace.has_node:
                value.is_of_activations = True
                for source in nearest_nodes(node_of(one), _SOURCES) if cut.how == SAMPLE else ():
                    record(source, Use(Role.SOURCE, (value,)))
                if (slicing := slicing_behind(node_of(one))) and (layer := source_of_features(slicing)):
                    record(layer, Use(Role.SLICED, (value,)))
        return value

    def _record_uses(
        self, name: str, inputs: list[Tensor], traces: list[Trace], output: Tensor, routes: dict[CutValue, Route]
    ) -> dict[CutValue, Route]:
        """For a call whose result has a gradient. Returns the routes that are still worth following."""
        node, linked = node_of(output), union(trace.linked for trace in traces)
        if any(trace.has_data for trace in traces):
            record(node, Use(Role.DATA))
        activations = union(x.linked for x in traces if x.has_data)
        if activations and name not in ops.KEEP_STATISTICS and any(_is_target(name, x) for x in traces):
            record(node, Use(Role.TARGET))
        for position, (one, trace) in enumerate(zip(inputs, traces, strict=True)):
            is_sum = name in ops.SUMS | ops.JOINS and ops.is_per_example(one) and ops.is_per_example(output)
            if trace.routes and not trace.linked:
                use = Use(Role.OPERAND, _by_blame(trace.routes), summands=trace.summands)
                if is_sum:
                    is_subtracted = name == "sub" and position == 1
                    is_zero = one is not output and ops.is_uniform(one, 0)
                    use = use._replace(role=Role.TERM, is_subtracted=is_subtracted, is_zero=is_zero)
                record(node, use)
            for value, route in trace.routes.items():
                how, others = value.cut.how, linked & ~value.weights & ~trace.linked & ~UNKNOWN
                if value not in routes or route & Route.SCORED:
                    continue
                if route & Route.ENTERED:
                    if is_sum and not (route & Route.DETACHED or trace.linked & (value.weights | UNKNOWN)):
                        record(node, Use(Role.SIDE_TERM, (value,), trace.linked))
                elif others and (name in ops.LAYERS or (name == "mul" and how in DISCRETE)):
                    routes[value] |= Route.ENTERED
                    is_stopped = route & Route.DETACHED and how not in DISCRETE
                    if not is_stopped and (lost := value.weights & ~trace.linked & ~activations):
                        record(node, Use(Role.LAYER, (value,), lost))
                elif how != SAMPLE and how != DERIVATIVE:
                    bypass = union(x.linked for x in traces if x.has_data and value not in x.routes)
                    if bypass & value.weights and (name in ops.SUMS or name == "mul"):
                        del routes[value]  # A straight-through path, or a gate.
                elif not trace.linked and not route & Route.DETACHED:
                    if how == SAMPLE and linked & value.weights and name not in ops.LAYERS | ops.JOINS:
                        routes[value] |= Route.SCORED
                    elif how == DERIVATIVE and (name in ops.COMPARISONS or not route & Route.BENT):
                        record(node, Use(Role.RESIDUAL, (value,), linked))
        return routes


def _routes(name: str, traces: list[Trace]) -> dict[CutValue, Route]:
    keeps_shape = name in ops.LINEAR or name in ops.SELECTIONS or name in ("mul", "div")
    routes: dict[CutValue, Route] = {}
    for trace in traces:
        for value, route in trace.routes.items():
            routes[value] = routes.get(value, Route.DIRECT) | route
    for value in () if keeps_shape else routes:
        routes[value] |= Route.BENT
    return routes


def _choice(name: str, traces: list[Trace]) -> int:
    chosen, others = [x.choice for x in traces if x.choice], [x for x in traces if x.has_data and not x.choice]
    if chosen and others:
        return _LOOKED_UP if name in ops.LOOKUPS and not any(x.linked for x in others) else 0
    return max(chosen, default=0)


def _noise(name: str, traces: list[Trace]) -> int:
    stages, linked = {trace.noise for trace in traces}, sum(bool(trace.linked) for trace in traces)
    if name == "mul" and linked and _NOISE in stages:
        return _SCALED_NOISE
    if (name == "add" and linked == 2 and _SCALED_NOISE in stages) or (name == "addcmul" and _NOISE in stages):
        return _DRAW
    return traces[0].noise if len(traces) == 1 and (name in ops.LINEAR or name in ("mul", "expand")) else 0


def _is_target(name: str, trace: Trace) -> bool:
    """A value that follows from a discrete choice alone, such as the chosen code, teaches nothing new."""
    if trace.linked or not trace.has_data or (trace.noise and name in ("add", "mul")):
        return False
    return not trace.choice or (trace.choice == _LOOKED_UP and name in ops.PRODUCTS)  # A table of rewards.


def _note_scoring(first: Trace, second: Trace) -> None:
    for score, factor in ((first, second), (second, first)):
        for value, route in score.routes.items() if score.linked and factor.has_data else ():
            if route & Route.SCORED and (not factor.linked or factor.linked & ~value.weights):
                value.is_scored = True


def _note_export(tensor: Tensor, trace: Trace) -> None:
    for value in () if trace.linked else trace.routes:
        value.is_exported |= tensor.numel() == value.size


def _by_blame(routes: dict[CutValue, Route]) -> tuple[CutValue, ...]:
    """The last cut on the way comes first, and a comparison, which is usually just a mask, last."""
    return tuple(sorted(routes, key=lambda x: (x.cut.how in DISCRETE, routes[x] & Route.DETACHED, x.order)))
