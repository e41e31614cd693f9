"""Follows each value that was cut from the graph through the forward pass, and records its uses on autograd nodes.

Whether a stop-gradient is a fault depends on what the value goes on to do. loss_terms.py reads these records.
"""

import itertools
from collections.abc import Callable

from torch import Tensor

from gradvalve._torch.nodes import (
    had_no_gradient,
    nearest_nodes,
    number_of,
    slicing_behind,
    source_of_features,
)
from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import operations as ops
from gradvalve.diagnosis.capture import uses
from gradvalve.diagnosis.capture.cuts import (
    COPY,
    DERIVATIVE,
    DISCRETE,
    FLAT,
    NO_GRAD,
    NOT_DIFFERENTIABLE,
    SAMPLE,
    UNKNOWN,
    Choice,
    Cut,
    CutValue,
    Noise,
    Role,
    Route,
    Trace,
    Use,
    record,
    union,
)
from gradvalve.diagnosis.capture.frames import Stack

_MOST_VALUES = 32  # That one tensor carries.
_SOURCES = 8  # So many nodes before a sample mark the forward pass that drew it.
_SUMMAND_BITS = 4096  # They are then used again, which can only hide a fault.


class Traces:
    """`bit_of` gives a trainable leaf's bit, and 0 for any other tensor. `cut_here` describes the running call."""

    def __init__(
        self, bit_of: Callable[[Tensor], int], cut_here: Callable[[str, Tensor | None], Cut]
    ) -> None:
        self._bit_of, self._cut_here = bit_of, cut_here
        self._traces: WeakIdDict[Trace] = WeakIdDict()
        self._values: dict[tuple[object, ...], CutValue] = {}
        self._count = itertools.count()
        self.escapes: dict[Stack, Use] = {}  # What has become Python numbers or arrays.

    def end_pass(self) -> None:
        for value in self._values.values():
            value.is_stale = True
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
                self._traces[outputs[0]] = Trace(has_data=True, noise=Noise.PLAIN)
            return
        traces = list(map(self.of, inputs))
        if inputs[0] is outputs[0] and traces[0].linked == UNKNOWN and had_no_gradient(node_of(inputs[0])):
            traces[0] = self._traces.get(inputs[0]) or Trace()  # This call has only now given it a node.
        for one, trace in zip(inputs, traces, strict=True) if name in ops.LAYERS else ():
            if trace.noise == Noise.PLAIN:  # Random numbers that a layer takes are data.
                self._traces[one] = trace._replace(noise=Noise.NONE)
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
        if outputs and all(map(ops.is_discrete, outputs)):
            self.follow("a custom Function", inputs, outputs)

    def escape(self, name: str, tensor: Tensor, stack: Callable[[], Stack]) -> None:
        if not (tensor.requires_grad or tensor in self._traces):
            return
        trace = self.of(tensor)
        uses.note_export(tensor, trace)
        values = uses.by_blame(trace.routes)
        if trace.linked & ~UNKNOWN:
            values = (self._cut(name, [tensor], [trace], None),)
        if values:
            self.escapes[stack()] = Use(Role.TERM, values, summands=trace.summands)

    def _result(self, name: str, inputs: list[Tensor], traces: list[Trace], output: Tensor) -> Trace:
        node, linked = node_of(output), union(trace.linked for trace in traces)
        routes, has_data = _routes(name, traces), any(trace.has_data for trace in traces)
        is_linear = name in ops.LINEAR or (
            name in ops.SCALINGS and sum(bool(x.summands) for x in traces) == 1
        )
        summands = union(x.summands for x in traces if x.linked or node is None) if is_linear else 0
        if name in ops.DETACHING and not self._is_from_this_line(traces[0]):
            routes = {value: route | Route.DETACHED for value, route in routes.items()}
        if name in ops.LAYERS and linked:
            for value in routes:
                value.is_model_input = True
        if name in ops.PRODUCTS and len(traces) == 2:
            uses.note_scoring(*traces)
        is_flat = name in ops.FLAT or name == "normal" or (name == "softmax" and ops.is_uniform(output, 1))
        noise, choice = _noise(name, traces), _choice(name, traces)
        if linked & ~UNKNOWN and (node is None or is_flat):
            routes = {value: route | Route.DETACHED for value, route in routes.items()}
            routes[value := self._cut(name, inputs, traces, output)] = Route.DIRECT
            choice = Choice.PURE if value.cut.how in DISCRETE else choice
        elif (
            (name in ops.FLAT or ops.is_discrete(output))
            and not (linked or choice)
            and (stopped := _stopped(routes))
        ):
            # A choice is often made under no_grad or from detached values, where it would have had no gradient anyway.
            routes[self._cut(name, inputs[:1], [Trace(stopped)], output)], choice = Route.DIRECT, Choice.PURE
        if node is None or is_flat:
            linked = 0
        elif linked:
            routes = uses.record_all(name, inputs, traces, output, routes)
            if noise == Noise.DRAW:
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
        is_noisy = (
            any(x.noise == Noise.PLAIN for x in traces) if name == "mul" else traces[0].noise == Noise.DRAW
        )
        if name == "normal" or (is_noisy and (cut.how == NO_GRAD or name in ops.DETACHING)):
            cut = cut._replace(how=SAMPLE)
        elif output is not None and ops.is_discrete(output):
            cut = cut._replace(how=NOT_DIFFERENTIABLE)
        elif name in ops.FLAT or (name == "softmax" and cut.how == COPY):
            cut = cut._replace(how=FLAT) if cut.how in (COPY, NO_GRAD) else cut
        if (value := self._values.get((cut.line, cut.how))) is None:
            value = self._values[cut.line, cut.how] = CutValue(cut, next(self._count))
        value.weights |= union(trace.linked for trace in traces) & ~UNKNOWN
        value.size = 0 if output is None else output.numel()
        value.is_one_example = output is not None and (output.ndim < 2 or output.size(0) == 1)
        value.is_input_derivative = name == "grad" and any(
            x.requires_grad and not trace.linked for x, trace in zip(inputs, traces, strict=True)
        )
        for one, trace in zip(inputs, traces, strict=True):
            if trace.linked:
                value.sources.add((id(one), number_of(node_of(one)) if trace.has_node else 0))
            if trace.linked and trace.has_node:
                value.is_of_activations = True
                for source in nearest_nodes(node_of(one), _SOURCES) if cut.how == SAMPLE else ():
                    record(source, Use(Role.SOURCE, (value,)))
                if (slicing := slicing_behind(node_of(one))) and (layer := source_of_features(slicing)):
                    record(layer, Use(Role.SLICED, (value,)))
        return value


def _routes(name: str, traces: list[Trace]) -> dict[CutValue, Route]:
    keeps_shape = name in ops.LINEAR or name in ops.SELECTIONS or name in ops.SCALINGS
    routes: dict[CutValue, Route] = {}
    for trace in traces:
        for value, route in trace.routes.items():
            routes[value] = routes.get(value, Route.DIRECT) | route
    for value in () if keeps_shape else routes:
        routes[value] |= Route.BENT
    return routes


def _stopped(routes: dict[CutValue, Route]) -> int:
    """The weights that `detach` or `no_grad` has cut off."""
    return union(x.weights for x in routes if x.cut.how in (COPY, NO_GRAD) and not x.is_stale)


def _choice(name: str, traces: list[Trace]) -> Choice:
    chosen = [x.choice for x in traces if x.choice]
    others = [x for x in traces if x.has_data and not x.choice]
    if chosen and others:
        return Choice.LOOKED_UP if name in ops.LOOKUPS and not any(x.linked for x in others) else Choice.NONE
    return max(chosen, default=Choice.NONE)


def _noise(name: str, traces: list[Trace]) -> Noise:
    stages, linked = {trace.noise for trace in traces}, sum(bool(trace.linked) for trace in traces)
    if name == "mul" and linked and Noise.PLAIN in stages:
        return Noise.SCALED
    if name == "add" and linked == 2 and Noise.SCALED in stages:
        return Noise.DRAW
    is_kept = len(traces) == 1 and (name in ops.LINEAR or name in ("mul", "expand"))
    return traces[0].noise if is_kept else Noise.NONE
