"""The whole loop as one operator, and its backward pass as another, so that torch.compile does not unroll them.

The forward operator runs `scan` under autograd when the compiled code calls it, and returns a ticket. The backward
operator finds that autograd graph by the ticket, with which the graph is freed. So the outer graph needs to know
nothing of what a step saves, and its shapes may be symbolic.
"""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch import steps
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.operators import opaque_operator
from gradvalve._torch.tensors import is_symbolic
from gradvalve.engine import scaling, tracing
from gradvalve.engine.backprop import hook_leaves
from gradvalve.scanning import plain
from gradvalve.scanning.compiled import function
from gradvalve.scanning.job import Job
from gradvalve.scanning.step_graph import StepGraph

SCHEMA = (
    "Tensor[] init, Tensor[] xs, Tensor? reset, SymInt length, SymInt? truncate, bool reverse, "
    f"SymInt? checkpoint, {tracing.SCHEMA}, {scaling.SCHEMA}, bool uses_inductor"
)


def run(step: StepGraph, *arguments: Any) -> Sequence[Tensor]:
    """The last state and the outputs. `arguments` are the step's captured values, then those of `SCHEMA`."""
    leaves, rebuild = trees.flatten(_thawed(arguments))
    if steps.is_tracing_a_step() or not any(isinstance(x, Tensor) and is_symbolic(x) for x in leaves):
        return _run_now(step, *arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    shapes = [(result.shape, result.dtype, result.device) for result in step.results]
    # Inductor's disk cache knows the operator by its arguments, so they must tell the shapes of its results.
    key = f"{len(_scans)}-{hashlib.sha256(str(shapes).encode()).hexdigest()[:16]}"
    _scans[key] = _Scan(step, list(map(_constant_or_kind, leaves)), rebuild)
    return _AsOperators.apply(key, sizes, torch.is_grad_enabled(), *tensors)


def _thawed(arguments: Any) -> list[Any]:
    return [list(argument) if isinstance(argument, list) else argument for argument in arguments]


def _constant_or_kind(leaf: Any) -> Any:
    if isinstance(leaf, (Tensor, torch.SymInt)):
        return Tensor if isinstance(leaf, Tensor) else torch.SymInt
    return {torch.SymFloat: float, torch.SymBool: bool}.get(type(leaf), lambda same: same)(leaf)


def _run_now(
    step: StepGraph, captured: list[Any], init: Any, xs: Any, reset: Any, *others: Any
) -> list[Tensor]:
    rules, scale = tracing.decode(*others[4:7]), scaling.decode(*others[7:10])
    job = Job(list(init), list(xs), reset, plain.Options(*others[:4]), rules, scale)
    hook = functools.partial(hook_leaves, rules, scale)
    if steps.is_tracing_a_step():  # A scan inside a step is unrolled.
        return function.run_plainly(step, captured, job, hook)
    return function.run(step, captured, job, hook, others[10])


class _Scan(NamedTuple):
    """A scan in a compiled graph. Among its `leaves`, the classes Tensor and SymInt stand for operands."""

    step: StepGraph
    leaves: list[Any]
    rebuild: Callable[[list[Any]], Any]

    def run(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        operands: dict[Any, Any] = {Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(operands[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        return _run_now(self.step, *self.rebuild(leaves))


_scans: dict[str, _Scan] = {}
_graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # The inputs and the results, by ticket.
_tickets = itertools.count()


class _AsOperators(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, sizes: list[int], is_grad_enabled: bool, *tensors: Tensor) -> Any:
        ctx.wanted = [is_grad_enabled and want for want in ctx.needs_input_grad[3:]]
        *results, ticket = _forward(list(tensors), ctx.wanted, sizes, key)
        ctx.save_for_backward(ticket, *itertools.compress(tensors, ctx.wanted))
        ctx.set_materialize_grads(False)
        pairs = zip(results, _scans[key].step.results, strict=True)
        ctx.mark_non_differentiable(*(result for result, example in pairs if not example.requires_grad))
        return tuple(results)

    @staticmethod
    @skipped_by_dynamo
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        ticket, *inputs = ctx.saved_tensors
        found = iter(_backward(ticket, inputs, list(arriving)))
        return None, None, None, *(next(found) if want else None for want in ctx.wanted)


def _forward_fake(tensors: list[Tensor], wanted: list[bool], sizes: list[int], key: str) -> list[Tensor]:
    results = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in _scans[key].step.results]
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


def _forward_kernel(tensors: list[Tensor], wanted: list[bool], sizes: list[int], key: str) -> list[Tensor]:
    ticket = torch.tensor(number := next(_tickets), device="cpu")
    if not any(wanted):
        with steps.as_outside_operators(False):
            return [*map(_copy, _scans[key].run(tensors, sizes)), ticket]
    with steps.as_outside_operators(True):
        # Copies in both directions, since compiled code writes over buffers that it believes to be dead.
        inputs = [x.detach().clone().requires_grad_(want) for x, want in zip(tensors, wanted, strict=True)]
        results = _scans[key].run(inputs, sizes)
    _graphs[number] = list(itertools.compress(inputs, wanted)), results
    weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    return [*map(_copy, results), ticket]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _backward_fake(ticket: Tensor, inputs: list[Tensor], arriving: list[Tensor | None]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _backward_kernel(ticket: Tensor, _: list[Tensor], arriving: list[Tensor | None]) -> list[Tensor]:
    if int(ticket) not in _graphs:
        raise RuntimeError(
            "What a scan inside torch.compile saved for its backward pass is gone, since saved tensors were "
            "replaced by copies. Call the scan outside torch.compile, with compile=True, or do not offload them."
        )
    inputs, results = _graphs[int(ticket)]
    pairs = [(y, g) for y, g in zip(results, arriving, strict=True) if g is not None and y.requires_grad]
    with steps.as_outside_operators(True):
        ys, gradients = [y for y, _ in pairs], [g.detach() for _, g in pairs]
        found = torch.autograd.grad(ys, inputs, gradients, retain_graph=True, materialize_grads=True)
    return list(map(_copy, found))


_FORWARD_SCHEMA = "(Tensor[] tensors, bool[] wanted, SymInt[] sizes, str key) -> Tensor[]"
_BACKWARD_SCHEMA = "(Tensor ticket, Tensor[] inputs, Tensor?[] arriving) -> Tensor[]"
_forward = opaque_operator("scan", _FORWARD_SCHEMA, _forward_kernel, _forward_fake, tags=steps.LOOP_TAGS)
_backward = opaque_operator(
    "scan_backward", _BACKWARD_SCHEMA, _backward_kernel, _backward_fake, tags=steps.LOOP_TAGS[1:]
)
