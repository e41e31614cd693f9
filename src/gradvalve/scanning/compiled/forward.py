"""The forward pass: what does not depend on the state is done before the loop."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradvalve.scanning.compiled import batched, graphs
from gradvalve.scanning.compiled.counts import Counts
from gradvalve.scanning.compiled.graphs import Node, ancestors, is_cheap, is_draw, is_opaque, kind, value
from gradvalve.scanning.compiled.loop import Loop
from gradvalve.scanning.compiled.tracing import Traced

# These compute new numbers, where `max` or `gather` picks from those that it is given.
_MIXING = graphs.PRODUCTS | graphs.names("bmm baddbmm mv addmv dot convolution")


class Forward:
    """It saves each step's state, random numbers and costly results. The backward pass computes the rest again.

    Attributes:
        saved_keys: The key of each saved value, by which any trace of a backward pass finds it.
        is_random: Whether the step may draw random numbers.
    """

    def __init__(self, traced: Traced, uses_inductor: bool) -> None:
        self._traced, graph = traced, traced.graph
        own = graph.forward
        draws = [node for node in own if is_draw(node) or is_opaque(node)]
        self.is_random = bool(draws)
        self._counts = Counts([node for node in own if node in graph.counts])
        self._saved = _saved(traced, set(own), draws) if any(traced.gradients) else []
        self.saved_keys = [graph.keys[node] for node in self._saved]

        # Random numbers come from PyTorch's own kernels in their own order, so they are those of the plain loop.
        can_draw_first = all(is_draw(x) and graph.varying.isdisjoint(x.all_input_nodes) for x in draws)
        self._drawn = _tensors_of(draws) if can_draw_first else []
        checks = [node for node in own if graphs.is_check(node)]
        self._checks = [node for node in checks if node not in graph.varying]
        self._early = _early(traced, ancestors([*traced.results, *self._saved]))

        ready = {*traced.rows, *self._drawn, *self._early}
        outputs = traced.results[len(traced.state) :] + [x for x in self._saved if x not in ready]
        outputs += self._counts.nodes + ([] if can_draw_first else _tensors_of(draws))
        # Inductor may drop the check of a factorisation, so the loop returns each step's status.
        self._factorisations = [x for x in checks if x in graph.varying and "linalg" in kind(x)]
        outputs += [node.all_input_nodes[0] for node in self._factorisations]
        effects = [node for node in checks if node in graph.varying and node not in self._factorisations]
        carries, public = traced.results[: len(traced.state)], len(traced.results) - len(traced.state)
        self._loop = Loop(graph, traced.state, carries, outputs, ready, effects=effects, public=public)
        self._loop.uses_inductor = uses_inductor and can_draw_first
        self._drawing = Loop(graph, [], [], self._drawn, set()) if self._drawn else None
        drawing = self._drawing.constants if self._drawing else []
        read = [*self._loop.constants, *drawing, *self._counts.tokens]
        self._constants = graph.constants_read_by(self._early, read)
        self._prepare = graph.part(traced.constants, self._constants + self._checks).forward

    def prepare(self, constants: Sequence[Tensor]) -> batched.Values:
        """What is the same at every step."""
        return dict(zip(self._constants, self._prepare(*constants), strict=False))

    def run(
        self,
        state: Sequence[Tensor],
        rows: Sequence[Tensor],
        constants: batched.Values,
        steps: int,
        counts: bool,
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The last state, and the outputs and the saved values with time as dimension 0."""
        stacks: batched.Values = dict(zip(self._traced.rows, rows, strict=True))
        if self._drawing is not None:
            stacks.update(zip(self._drawn, self._drawing.run([], {}, constants, steps)[1], strict=True))
        batched.run(self._early, stacks, constants)
        last, outputs = self._loop.run(state, stacks, constants, steps)
        size = len(self._traced.results) - len(state)
        stacks.update(zip(self._loop.outputs[size:], outputs[size:], strict=True))
        for check in self._factorisations:
            status = stacks[source := check.all_input_nodes[0]]
            for failed in status[status[..., None].flatten(1).any(1)][:1]:
                batched.apply(check, {source: failed})
        if counts:
            self._counts.add(stacks, constants, descending=False)
        return last, outputs[:size], [stacks[node] for node in self._saved]


def _saved(traced: Traced, own: set[Node], draws: list[Node]) -> list[Node]:
    graph = traced.graph
    tensors = {x for x in own & graph.varying if x.op != "placeholder" and isinstance(value(x), Tensor)}
    costly = {node for node in tensors if not is_cheap(node)}
    # A result such as that of `max` or `topk` may be compared with the tensor that it was picked from. Computed again
    # by another kernel, that tensor could differ in its last bit, so it is saved too.
    mixed = {node for node in costly if kind(node) in _MIXING}
    picked = [x for x in _read(traced, costly) - {*_tensors_of(draws)} if value(x).is_floating_point()]
    exact = {node for node in ancestors(picked, mixed) & tensors if kind(node) not in graphs.VIEWS}
    # All the state and all the draws, from which any other variant of the backward pass can compute what it needs.
    return graph.ordered({*traced.state, *_tensors_of(draws), *_read(traced, costly | exact)})


def _read(traced: Traced, available: set[Node]) -> set[Node]:
    """Which of these nodes the backward pass reads, if it computes all others again."""
    computed = ancestors([*traced.gradients, *traced.graph.counts], available)
    return available & {source for node in computed for source in node.all_input_nodes}


def _tensors_of(nodes: list[Node]) -> list[Node]:
    found: list[Any] = []
    for node in nodes:
        found += (
            [node]
            if isinstance(value(node), Tensor)
            else [x for x in node.users if x.target is operator.getitem]
        )
    return [node for node in found if isinstance(value(node), Tensor)]


def _early(traced: Traced, live: set[Node]) -> list[Node]:
    """The products of the input with a weight, and what leads to them."""
    graph, of_input = traced.graph, set(traced.rows)
    for node in graph.ordered(live & graph.varying):
        sources = graph.varying.intersection(node.all_input_nodes)
        if sources and sources <= of_input and batched.can_batch(graph, node):
            of_input.add(node)
    products = [node for node in of_input if batched.is_row_product(graph, node)]
    early = ancestors(products, traced.rows) & graph.varying
    return graph.ordered(early | {x for node in early for x in node.users if x.target is operator.getitem})
