"""Runs a part of a step's graph once for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradvalve import kernels
from gradvalve._torch import steps as private
from gradvalve._torch import wrappers
from gradvalve.kernels.cpu import buffers, tape
from gradvalve.kernels.numerics import working_dtype
from gradvalve.scanning.compiled import graphs
from gradvalve.scanning.compiled.batched import Values
from gradvalve.scanning.compiled.graphs import Graph, Node, aten, value
from gradvalve.scanning.compiled.tracing import Like

_CPU = torch.device("cpu")
_BLOCK = 64  # The steps whose outputs are copied into the stacks together.


class Loop:
    """Each step takes the carries of the step before it, its own row of some stacks, and the constants.

    It returns the next carries, and a row of each output. The running totals of `summed` are further carries.

    Attributes:
        constants: The nodes that `run` must find among the constants.
        uses_inductor: If not, the graph's operations are called one by one.
    """

    def __init__(
        self,
        graph: Graph,
        carries: Sequence[Node],
        next_carries: Sequence[Node],
        outputs: Sequence[Node],
        ready: set[Node],
        *,
        summed: Sequence[Node] = (),
        effects: Sequence[Node] = (),
        public: int = 0,
    ) -> None:
        """`ready` have been computed for all steps. `effects` are run for their errors. The user gets the first
        `public` outputs.
        """
        self._public = public
        results = [*next_carries, *summed, *outputs]
        nodes = graphs.ancestors([*results, *effects], ready)
        self._rows = graph.ordered(ready & {*results, *(x for node in nodes for x in node.all_input_nodes)})
        self.outputs, self.constants = list(outputs), graph.constants_read_by(nodes, results)
        self._module = graph.part([*carries, *self._rows, *self.constants], [*results, *effects])
        self._totals = [Like.of(value(x))._replace(dtype=working_dtype(value(x).dtype)) for x in summed]
        self._carried = len(next_carries) + len(summed)
        self._likes = [Like.of(value(node)) for node in outputs]
        _complete(
            self._module, self._rows, len(carries), range(len(next_carries), self._carried), len(results)
        )
        self.uses_inductor = False
        self._compiled: dict[Any, Any] = {}

    def run(
        self,
        carries: Sequence[Tensor],
        stacks: Values,
        constants: Values,
        steps: int,
        *,
        descending: bool = False,
        before: Callable[[list[Tensor]], list[Tensor]] | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The last carries and totals, and the stacked outputs. `before` changes the carries ahead of each step."""
        size = len(carries)
        carries = [*map(_dense, carries), *(like.empty().zero_() for like in self._totals)]
        rows = [_dense(stacks[node]) for node in self._rows]
        fixed = [_resolved(constants[node]) for node in self.constants]
        outputs = [_stack(like, steps, i >= self._public) for i, like in enumerate(self._likes)]
        if not (self._carried or outputs):
            return [], []
        call, calls = self._callable(carries, rows, fixed)
        is_native = calls is not None and before is None and kernels.backend(_CPU) == "cpu"
        last = tape.run(calls, carries, rows, fixed, outputs, steps, descending) if is_native else None
        if last is not None:
            return last, outputs
        direction = -1 if descending else 1
        for start in range(0, steps, _BLOCK)[::direction]:
            block, found = slice(start, start + _BLOCK), []
            by_step = zip(range(steps)[block], *(row[block].unbind() for row in rows), strict=True)
            for _, *own_rows in list(by_step)[::direction]:
                if before is not None:
                    carries[:size] = map(_dense, before(carries[:size]))
                results = call([*carries, *own_rows, *fixed])
                carries = list(results[: self._carried])
                found.append(results[self._carried :])
            for output, column in zip(outputs, zip(*found[::direction], strict=True), strict=True):
                torch.stack(column, out=output[block])
        return carries, outputs

    def _callable(self, carries: list[Tensor], rows: list[Tensor], fixed: list[Tensor]) -> tuple[Any, Any]:
        """A function of the list of one step's inputs, and the calls that it makes, if C++ can make them."""
        if not self.uses_inductor:
            return lambda inputs: self._module.forward(*inputs), None
        strides = tuple(x.stride() for x in fixed)
        if strides not in self._compiled:
            likes = [*map(Like.of, carries), *(Like.of(row, skip=1) for row in rows)]
            examples = [like.empty() for like in likes] + fixed
            call = private.compiled(self._module, examples)
            calls = wrappers.calls_of(call, examples) if all(x.is_cpu for x in examples) else None
            self._compiled[strides] = call, calls if calls is not None and tape.takes(calls) else None
        return self._compiled[strides]


def _resolved(tensor: Tensor) -> Tensor:
    """Inductor's kernels read memory, and would miss a lazy conjugation or negation."""
    return tensor.resolve_conj().resolve_neg()


def _dense(tensor: Tensor) -> Tensor:
    return _resolved(tensor.contiguous())


def _stack(like: Like, steps: int, is_private: bool) -> Tensor:
    if is_private and like.device == _CPU:
        return buffers.borrow((steps, *like.shape), like.dtype)
    return torch.empty((steps, *like.shape), dtype=like.dtype, device=like.device)


def _complete(module: fx.GraphModule, rows: list[Node], carries: int, summed: range, results: int) -> None:
    """Adds the running totals, and makes the results contiguous tensors of their own."""
    graph = module.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    body = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(body):
        for row, placeholder in zip(rows, inputs[carries:], strict=False):
            # Stacks are contiguous, and a kernel may need the strides that it was traced with.
            if not value(row).is_contiguous() and private.is_dense(value(row)):
                users, copy = list(placeholder.users), graphs.laid_out(graph, placeholder, value(row))
                for user in users:
                    user.replace_input_with(placeholder, copy)
    returned: list[Any] = list(output.args[0])[:results]  # type: ignore[arg-type]
    first = (
        inputs[carries] if carries < len(inputs) else next(n for n in graph.nodes if n.op != "placeholder")
    )
    for position in summed:
        with graph.inserting_before(first):
            total = graph.placeholder(f"total_{position}")
        with graph.inserting_before(output):
            returned[position] = graph.call_function(aten.add.Tensor, (total, returned[position]))
    with graph.inserting_before(output):
        options: Any = {"memory_format": torch.contiguous_format}
        output.args = ([graph.call_function(aten.clone.default, (node,), options) for node in returned],)
    module.recompile()
