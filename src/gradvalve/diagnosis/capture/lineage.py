"""Which weights the values of each tensor depend on, and where that dependence was cut from the autograd graph."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import loss_terms, operations
from gradvalve.diagnosis.capture.cuts import (
    COPY,
    DERIVATIVE,
    ESCAPES,
    NO_GRAD,
    NOT_DIFFERENTIABLE,
    RETURNS_NONE,
    SAMPLE,
    Cut,
    Cuts,
    union,
)
from gradvalve.diagnosis.capture.frames import Stack, UserFrames
from gradvalve.diagnosis.capture.graph import Graph, origins
from gradvalve.diagnosis.capture.traces import Traces
from gradvalve.diagnosis.capture.user_code import feeds_loss
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line

__all__ = ["ESCAPES", "Cuts", "Lineages"]

_STEPS_TO_LOOK, _PASSES_TO_LOOK = 8, 64  # How long tracking stays on for a weight without a gradient.
_INPUT_PASSES_PER_PASS = 16  # So many that only differentiate with respect to inputs count as one.
# Each new kind of loss is tracked in this many steps, if they come soon enough.
_SIGHTINGS, _LONGEST_WAIT, _MOST_LOSSES = 3, 20, 8

CutBits = dict[Cut, int]  # Each cut, with the weights that it cuts off as a bit set.


class Lineage(NamedTuple):
    """The weights that a tensor depends on, as bit sets: those in its graph, and those that each cut has lost."""

    linked: int
    cuts: CutBits


_NOTHING = Lineage(0, {})


def _linked(linked: int, cuts: CutBits) -> Lineage:
    """Drops from each cut the weights that are in the graph by another path."""
    return Lineage(linked, {cut: bits & ~linked for cut, bits in cuts.items() if bits & ~linked})


class Lineages:
    """Tracks each tensor's Lineage. That is slow, so it is on only for a new loss or a weight with no gradient."""

    def __init__(self, frames: UserFrames, weights: WeightRegistry) -> None:
        self._frames, self._weights = frames, weights
        self._lineages: WeakIdDict[Lineage] = WeakIdDict()
        self._bits: dict[Weight, int] = {}
        self._by_position: list[Weight] = []  # The lowest bit is taken: it is cuts.UNKNOWN.
        self._reached = 0  # Bits that are known to be of weights that have had a gradient.
        self._traces = Traces(self._trainable_bit, self._cut_here)
        self._last_summands = 0
        # For each kind of loss, the steps in which it was tracked, and the step at which to give up on it.
        self._losses: dict[int, tuple[set[int], int]] = {}
        self._steps = 0
        self.is_on = True
        # Values that became Python numbers or arrays since the last backward pass.
        self.escapes: dict[Stack, CutBits] = {}
        self.grad_off_at: Stack = ()  # Where grad mode was turned off, while it is off.
        self.inside_function: Stack = ()  # Where a custom Function was called, while its forward runs.
        self._passes = 0.0  # Since an optimizer last showed a new weight without a gradient.
        # The optimized or cut-off weights that have had no gradient.
        self._waiting: set[Weight] = set()

    def cuts_of(self, roots: list[Tensor]) -> Cuts:
        return [(cut, self._unreached(bits)) for root in roots for cut, bits in self.of(root).cuts.items()]

    def after_pass(self, graph: Graph, roots: list[Tensor]) -> Cuts:
        """Every cut between the loss and a weight that no gradient has reached."""
        if not graph.returns_gradients:
            self._note_loss(graph)
        if not self.is_on:
            self._switch(self._has_new_loss() and self._passes < _PASSES_TO_LOOK)
            return []
        if not graph.returns_gradients:
            summands, traces = union(self._traces.of(root).summands for root in roots), self._traces
            graph.terms = loss_terms.read(
                graph, summands | self._last_summands, traces.escapes, self._weights_of
            )
            self._last_summands = summands
            traces.end_pass()
        cuts = self.cuts_of(roots)
        for stack, escaped in self.escapes.items():
            waiting = {cut: left for cut, bits in escaped.items() if (left := self._unreached(bits))}
            if waiting and feeds_loss(stack, {line for v in graph.vertices for line in v.call.stack}):
                cuts += waiting.items()
        self.escapes.clear()
        unreached = [leaf for leaf in graph.leaves if not leaf.is_reached]
        for vertex, leaves in origins(graph, lambda norm: norm is None, unreached).items():
            if vertex.is_user_function:
                weights = [leaf.weight for leaf in leaves if leaf.weight and not leaf.weight.was_reached]
                cuts.append((Cut(vertex.line, vertex.call.name, RETURNS_NONE), weights))
        self._waiting.update(*(weights for _, weights in cuts))
        is_for_inputs = not any(leaf.weight and leaf.weight.is_trained for leaf in graph.leaves)
        self._passes += 1 / _INPUT_PASSES_PER_PASS if is_for_inputs and self._weights.saw_optimizer else 1
        self._switch(self._passes < _PASSES_TO_LOOK)
        return cuts

    def _note_loss(self, graph: Graph) -> None:
        """Losses are of one kind if the same lines make their graphs."""
        kind = hash(frozenset(vertex.line for vertex in graph.vertices))
        if kind not in self._losses and len(self._losses) < _MOST_LOSSES:
            self._losses[kind] = set(), self._steps + _LONGEST_WAIT
            self._passes = 0
        if self.is_on and kind in self._losses and len(steps := self._losses[kind][0]) < _SIGHTINGS:
            self._losses[kind] = steps | {self._steps}, self._steps + _LONGEST_WAIT

    def _has_new_loss(self) -> bool:
        return any(len(steps) < _SIGHTINGS and self._steps < end for steps, end in self._losses.values())

    def after_step(self, unreached: list[Weight]) -> None:
        self._passes = 0 if any(weight.steps_unreached == 1 for weight in unreached) else self._passes
        waiting = (weight for weight in self._waiting.union(unreached) if not weight.was_reached)
        self._waiting = {weight for weight in waiting if weight.is_optimized or weight.tensor() is not None}
        is_open = any(weight.steps_unreached < _STEPS_TO_LOOK for weight in self._waiting)
        self._steps += 1
        self._switch((is_open or self._has_new_loss()) and self._passes < _PASSES_TO_LOOK)

    def _switch(self, on: bool) -> None:
        if self.is_on and not on:
            self._lineages.data.clear()
            self._bits, self._by_position, self._reached = {}, [], 0
            self._traces.clear()
            self.escapes.clear()
        self.is_on = on

    def _weights_of(self, bits: int) -> list[Weight]:
        digits = reversed(f"{bits >> 1:b}" if bits > 1 else "")
        return list(itertools.compress(self._by_position, map("1".__eq__, digits)))

    def _unreached(self, bits: int) -> list[Weight]:
        weights = self._weights_of(bits & ~self._reached)
        self._reached |= union(self._bits[weight] for weight in weights if weight.was_reached)
        return [weight for weight in weights if not weight.was_reached]

    def _bit(self, tensor: Tensor) -> int:
        """0 unless it is a leaf that requires a gradient."""
        # Views are ruled out first: `is_leaf` raises for one that was made and written to under no_grad.
        if not (tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf and not is_lazy(tensor)):
            return 0
        if (weight := self._weights.of(tensor)) not in self._bits:
            self._by_position.append(weight)
            self._bits[weight] = 1 << len(self._by_position)
        return self._bits[weight]

    def _trainable_bit(self, tensor: Tensor) -> int:
        if bit := self._bit(tensor):
            weight = self._by_position[bit.bit_length() - 2]
            return bit if weight.is_trained or weight.holder else 0
        return 0

    def of(self, tensor: Tensor) -> Lineage:
        lineage = self._lineages.get(tensor) or _NOTHING
        return _linked(bit, lineage.cuts) if (bit := self._bit(tensor)) else lineage

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not self.inside_function:
            self._traces.follow(name, inputs, outputs)
        inputs = operations.operands(name, inputs)
        linked, cuts = self._joined(inputs)
        if not linked and not cuts:
            return
        for output in outputs:
            if node_of(output) is not None:
                lineage = _linked(linked, cuts)
            elif name == "copy" and isinstance(output, torch.nn.Parameter):
                continue  # Weights are being loaded.
            else:
                lineage = Lineage(0, self._with_cut(cuts, linked, name, output))
            self._lineages[output] = lineage
            if inputs and output is inputs[0] and (base := base_of(output)) is not None:
                self._lineages[base] = self._joined([base, output])

    def escape(self, name: str, tensor: Tensor) -> None:
        self._traces.escape(name, tensor, self._frames.user_stack)
        linked, cuts = self.of(tensor)
        if linked or cuts:
            earlier = self.escapes.setdefault(self._frames.user_stack(), {})
            for cut, bits in self._with_cut(cuts, linked, name, None).items():
                earlier[cut] = earlier.get(cut, 0) | bits

    def relink(self, inputs: list[Tensor], outputs: list[Tensor], line: Line) -> None:
        """A custom Function's forward runs under no_grad, which is no cut: its node links its inputs."""
        self._traces.relink(inputs, outputs)
        for output in outputs:
            if output.requires_grad:
                linked, cuts = self._joined([*inputs, output])
                for cut, bits in cuts.items():
                    linked |= bits if cut.line == line and cut.how == NO_GRAD else 0
                self._lineages[output] = _linked(linked, cuts)

    def _joined(self, tensors: list[Tensor]) -> Lineage:
        linked, cuts = _NOTHING
        for tensor in tensors:
            one = self.of(tensor)
            linked |= one.linked
            if not cuts:
                cuts = one.cuts
            elif one.cuts and one.cuts is not cuts:
                cuts = {**cuts, **{cut: bits | cuts.get(cut, 0) for cut, bits in one.cuts.items()}}
        return Lineage(linked, cuts)

    def _with_cut(self, cuts: CutBits, linked: int, name: str, output: Tensor | None) -> CutBits:
        if not linked:
            return cuts
        cut = self._cut_here(name, output)
        return {**cuts, cut: cuts.get(cut, 0) | linked}

    def _cut_here(self, name: str, output: Tensor | None) -> Cut:
        stack = self._frames.user_stack()
        if self.inside_function:
            return Cut(self.inside_function[0], name, NO_GRAD)
        if not torch.is_grad_enabled():
            # If this very line has turned grad mode off, a library has done so.
            source = operations.sampling_distribution() if self.grad_off_at == stack else None
            if source is not None:
                return Cut(stack[0], "sample", SAMPLE if source.has_rsample else NOT_DIFFERENTIABLE)
            return Cut(self._line_under_no_grad(stack), name, NO_GRAD)
        if name == "grad":
            return Cut(stack[0], name, DERIVATIVE)
        is_float = output is None or output.is_floating_point() or output.is_complex()
        return Cut(stack[0], name, COPY if is_float else NOT_DIFFERENTIABLE)

    def _line_under_no_grad(self, stack: Stack) -> Line:
        """The statement in the `with` block or the decorated function, not one in what that calls."""
        if not self.grad_off_at:
            return stack[0]
        outer = stack[::-1]
        pairs = enumerate(zip(outer, self.grad_off_at[::-1], strict=False))
        shared = next((i for i, (line, other) in pairs if line != other), len(self.grad_off_at))
        return outer[min(shared, len(outer) - 1)]
