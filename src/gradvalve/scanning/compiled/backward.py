"""The backward pass: the loop computes the state's gradient, and the products for weights and inputs come after it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve.scanning.compiled import batched
from gradvalve.scanning.compiled.counts import Counts
from gradvalve.scanning.compiled.graphs import Node, ancestors, value
from gradvalve.scanning.compiled.loop import Loop
from gradvalve.scanning.compiled.totals import Totals
from gradvalve.scanning.compiled.tracing import Flags, Traced

Gradients = list[Tensor | None]


class Backward:
    """One variant of the backward pass, for any number of steps in a row.

    Attributes:
        sent: Which tensors of the state get a gradient. Only if those are the ones for which a gradient
            arrives can it run for more than one step.
    """

    def __init__(self, traced: Traced, arriving: Flags, saved_keys: list[int]) -> None:
        self._traced, graph = traced, traced.graph
        size, rows = len(traced.state), len(traced.rows)
        to_state, self._to_rows = traced.gradients[:size], traced.gradients[size : size + rows]
        self._to_constants = traced.gradients[size + rows :]
        self.sent = tuple(node is not None for node in to_state)
        by_key = {key: node for node, key in graph.keys.items()}
        self._saved = [by_key.get(key) for key in saved_keys]
        carried = sum(arriving[:size])
        self._from_outputs = traced.arriving[carried:]
        ready = {*traced.rows, *self._from_outputs, *filter(None, self._saved)}

        self._counts = Counts([node for node in graph.counts if node not in graph.forward])
        next_carries = [node for node in to_state if node is not None]
        in_loop = ancestors([*next_carries, *self._counts.nodes], ready)
        self._totals = Totals(graph, filter(None, self._to_constants), ready)
        stacked = [*self._totals.factors, *filter(None, self._to_rows)]
        live = in_loop | ancestors([*stacked, *self._totals.terms], ready)
        self._late = _late(traced, live, in_loop)

        late = set(self._late)
        read = {*stacked, *(x for node in late for x in node.all_input_nodes if x in graph.varying)}
        outputs = graph.ordered({*(read - late - ready), *self._counts.nodes})
        self._summed = [node for node in self._totals.terms if node not in late]
        self._loop = Loop(graph, traced.arriving[:carried], next_carries, outputs, ready, summed=self._summed)
        read = {*self._loop.constants, *self._totals.constants, *self._counts.tokens}
        self._constants = graph.constants_read_by(self._late, read)
        self._prepare = graph.part(traced.constants, self._constants).forward

    def run(
        self,
        arriving: Sequence[Tensor],
        from_outputs: Sequence[Tensor],
        rows: Sequence[Tensor],
        saved: Sequence[Tensor],
        constants: Sequence[Tensor],
        steps: int,
        uses_inductor: bool,
        rule: Callable[[list[Tensor]], list[Tensor]] | None,
    ) -> tuple[Gradients, Gradients, Gradients]:
        """The gradients of the state, the rows and the constants. `rule` is a `state_grad` that was not traced."""
        fixed = dict(zip(self._constants, self._prepare(*constants), strict=True))
        nodes: list[Any] = [*self._traced.rows, *self._from_outputs, *self._saved]
        stacks = dict(zip(nodes, [*rows, *from_outputs, *saved], strict=True))
        self._loop.uses_inductor |= uses_inductor
        carries, outputs = self._loop.run(arriving, stacks, fixed, steps, descending=True, before=rule)
        stacks.update(zip(self._loop.outputs, outputs, strict=True))
        self._counts.add(stacks, fixed, descending=True)
        batched.run(self._late, stacks, fixed)

        remaining = iter(carries)
        to_state = [next(remaining) if is_sent else None for is_sent in self.sent]
        sums = dict(zip(self._summed, remaining, strict=True))
        sums.update({node: torch.sum(stacks[node], 0) for node in self._totals.terms if node not in sums})
        totals = self._totals.run({node: x.to(value(node).dtype) for node, x in sums.items()}, stacks, fixed)
        to_rows = [None if node is None else stacks[node] for node in self._to_rows]
        return to_state, to_rows, [None if node is None else totals[node] for node in self._to_constants]


def _late(traced: Traced, live: set[Node], in_loop: set[Node]) -> list[Node]:
    """The products with a weight that the state's gradient does not need, and what follows from them."""
    graph = traced.graph
    nodes = graph.ordered((live & graph.varying) - in_loop)
    can_wait: set[Node] = set()
    for node in reversed(nodes):
        if batched.can_batch(graph, node) and can_wait.issuperset(live.intersection(node.users)):
            can_wait.add(node)
    late: set[Node] = set()
    for node in nodes:
        if node in can_wait and (
            batched.is_row_product(graph, node) or not late.isdisjoint(node.all_input_nodes)
        ):
            late.add(node)
    return graph.ordered(late)
