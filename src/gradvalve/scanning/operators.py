"""The whole loop as one operator, and its backward pass as another, so that torch.compile does not unroll them.

The forward operator runs `scan` under autograd when the compiled code calls it, and returns a ticket. The backward
operator finds that autograd graph by the ticket, with which the graph is freed. So the outer graph needs to know
nothing of what a step saves, and its shapes may be symbolic.

Under backend="gradvalve" the backward operator is another one, which also takes and returns masks.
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
from gradvalve._torch.tensors import is_symbolic, version
from gradvalve.engine import scaling, tracing
from gradvalve.engine.backprop import hook_leaves
from gradvalve.masks.compiled import carriers, nested
from gradvalve.masks.mode import masks_suspended
from gradvalve.masks.passes import BackwardPass
from gradvalve.masks.store import MaskInfo
from gradvalve.scanning import plain
from gradvalve.scanning.compiled import function
from gradvalve.scanning.job import Job
from gradvalve.scanning.step_graph import StepGraph

SCHEMA = (
    "Tensor[] init, Tensor[] xs, Tensor? reset, SymInt length, SymInt? truncate, bool reverse, "
    f"SymInt? checkpoint, {tracing.SCHEMA}, {scaling.SCHEMA}, bool uses_inductor"
)


def run(step: StepGraph, *arguments: Any, hides_nan: bool = False) -> Sequence[Tensor]:
    """The last state and the outputs. `arguments` are the step's captured values, then those of `SCHEMA`."""
    leaves, rebuild = trees.flatten(_thawed(arguments))
    if steps.is_tracing_a_step() or not any(isinstance(x, Tensor) and is_symbolic(x) for x in leaves):
        return _run_now(step, *arguments)
    # A tensor that is given twice is one operand, since a rule must see one gradient for it.
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    positions = {key: i for i, key in enumerate(tensors)}
    slots = [positions[id(leaf)] for leaf in leaves if isinstance(leaf, Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    shapes = [(result.shape, result.dtype, result.device) for result in step.results]
    # Inductor's disk cache knows the operator by its arguments, so they must tell the shapes of its results.
    key = f"{len(_scans)}-{hashlib.sha256(str(shapes).encode()).hexdigest()[:16]}"
    _scans[key] = _Scan(step, list(map(_constant_or_kind, leaves)), slots, rebuild, hides_nan)
    return _AsOperators.apply(key, sizes, torch.is_grad_enabled(), *tensors.values())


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
    slots: list[int]  # For each of those tensors, its position among the operands.
    rebuild: Callable[[list[Any]], Any]
    hides_nan: bool  # Whether a rule in it replaces a NaN in the gradient.

    def run(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        operands: dict[Any, Any] = {Tensor: (tensors[i] for i in self.slots), torch.SymInt: iter(sizes)}
        leaves = [next(operands[leaf]) if isinstance(leaf, type) else leaf for leaf in self.leaves]
        return _run_now(self.step, *self.rebuild(leaves))


_scans: dict[str, _Scan] = {}
_graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # The inputs and the results, by ticket.
_tickets = itertools.count()


class _AsOperators(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, sizes: list[int], is_grad_enabled: bool, *tensors: Tensor) -> Any:
        ctx.wanted = [is_grad_enabled and want for want in ctx.needs_input_grad[3:]]
        # To repeat the draws in a checkpoint, AOTAutograd looks for the device among arguments that are in no list.
        on_device = next((x for x in tensors if not x.is_cpu), tensors[0])
        *results, ticket = _forward(list(tensors), ctx.wanted, sizes, key, on_device)
        ctx.save_for_backward(ticket, *itertools.compress(tensors, ctx.wanted))
        ctx.hides_nan = _scans[key].hides_nan
        ctx.set_materialize_grads(False)
        pairs = zip(results, _scans[key].step.results, strict=True)
        ctx.mark_non_differentiable(*(result for result, example in pairs if not example.requires_grad))
        return tuple(results)

    @staticmethod
    @skipped_by_dynamo
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        ticket, *inputs = ctx.saved_tensors
        with masks_suspended(()) as masks:
            if masks is None:
                found = iter(_backward(ticket, inputs, list(arriving)))
            else:
                found = iter(_with_masks(ctx, ticket, inputs, list(arriving)))
        return None, None, None, *(next(found) if want else None for want in ctx.wanted)


def _with_masks(
    ctx: Any, ticket: Tensor, inputs: list[Tensor], arriving: list[Tensor | None]
) -> list[Tensor]:
    owner = BackwardPass.running()
    needs = [int(nested.need_of(node)) for node, _ in itertools.compress(ctx.next_functions, ctx.wanted)]
    codes = [nested.code_of(gradient, owner.store) for gradient in arriving]
    results = _masked_backward(ticket, inputs, arriving, codes, needs, owner.loss_is_finite(), ctx.hides_nan)
    found, found_codes = results[: len(inputs)], iter(results[len(inputs) :])
    for gradient, need in zip(found, needs, strict=True):
        info = carriers.decode(next(found_codes)) if need else MaskInfo()
        owner.store.write(gradient, info, version(gradient))
    return found


def _forward_fake(
    tensors: list[Tensor], wanted: list[bool], sizes: list[int], key: str, _: Tensor
) -> list[Tensor]:
    results = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in _scans[key].step.results]
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


def _forward_kernel(
    tensors: list[Tensor], wanted: list[bool], sizes: list[int], key: str, _: Tensor
) -> list[Tensor]:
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


def _graph_of(ticket: Tensor, arriving: list[Tensor | None]) -> tuple[Any, Any, Any, list[bool]]:
    """The outputs, the inputs and the gradients for `autograd.grad`, and which of the results those outputs are."""
    if int(ticket) not in _graphs:
        raise RuntimeError(
            "What a scan inside torch.compile saved for its backward pass is gone, since saved tensors were "
            "replaced by copies. Call the scan outside torch.compile, with compile=True, or do not offload them."
        )
    inputs, results = _graphs[int(ticket)]
    chosen = [g is not None and y.requires_grad for y, g in zip(results, arriving, strict=True)]
    gradients: list[Any] = list(itertools.compress(arriving, chosen))
    return list(itertools.compress(results, chosen)), inputs, [g.detach() for g in gradients], chosen


def _backward_kernel(ticket: Tensor, _: list[Tensor], arriving: list[Tensor | None]) -> list[Tensor]:
    with steps.as_outside_operators(True):
        ys, inputs, gradients, _chosen = _graph_of(ticket, arriving)
        found = torch.autograd.grad(ys, inputs, gradients, retain_graph=True, materialize_grads=True)
    return list(map(_copy, found))


def _masked_fake(
    _: Tensor, inputs: list[Tensor], arriving: Any, codes: Any, needs: list[int], *__: Any
) -> Any:
    with_codes = itertools.compress(inputs, needs)
    return [x.new_empty(x.shape) for x in inputs] + [
        x.new_empty(x.shape, dtype=carriers.DTYPE) for x in with_codes
    ]


def _masked_kernel(
    ticket: Tensor,
    _: list[Tensor],
    arriving: list[Tensor | None],
    codes: list[Tensor | None],
    needs: list[int],
    loss_is_finite: Tensor | None,
    hides_nan: bool,
) -> list[Tensor]:
    with steps.as_outside_operators(True):
        ys, inputs, gradients, chosen = _graph_of(ticket, arriving)
        codes = list(itertools.compress(codes, chosen))
        found = nested.grad_with_codes(
            ys, inputs, gradients, codes, needs, loss_is_finite, hides_nan=hides_nan
        )
    return list(map(_copy, itertools.chain(*found)))


_FORWARD_SCHEMA = "(Tensor[] tensors, bool[] wanted, SymInt[] sizes, str key, Tensor on_device) -> Tensor[]"
_BACKWARD_SCHEMA = "(Tensor ticket, Tensor[] inputs, Tensor?[] arriving) -> Tensor[]"
_MASKED_SCHEMA = (
    "(Tensor ticket, Tensor[] inputs, Tensor?[] arriving, Tensor?[] codes, int[] needs, Tensor? loss_is_finite, "
    "bool hides_nan) -> Tensor[]"
)
_forward = opaque_operator("scan", _FORWARD_SCHEMA, _forward_kernel, _forward_fake, tags=steps.LOOP_TAGS)
_backward = opaque_operator(
    "scan_backward", _BACKWARD_SCHEMA, _backward_kernel, _backward_fake, tags=steps.LOOP_TAGS[1:]
)
_masked_backward = opaque_operator(
    "scan_masked_backward", _MASKED_SCHEMA, _masked_kernel, _masked_fake, tags=steps.LOOP_TAGS[1:]
)
