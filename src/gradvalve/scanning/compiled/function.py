"""The compiled loop as one node of the autograd graph."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.operators import autograd_restored
from gradvalve._torch.tensors import are_plain, operations_are_traced
from gradvalve.engine import bypass
from gradvalve.scanning import plain
from gradvalve.scanning.compiled.passes import Passes
from gradvalve.scanning.compiled.program import Program
from gradvalve.scanning.compiled.tracing import Like, Signature
from gradvalve.scanning.job import Job, only_tensors, with_tensors
from gradvalve.scanning.step_graph import MOST_TRACES, TOO_MANY_TRACES, StepGraph, refusal


def run_plainly(step: StepGraph, captured: list[Any], job: Job, hook: plain.Hook) -> list[Tensor]:
    call: Any = functools.partial(step, step.with_numbers(captured))
    state, ys = plain.run(call, hook if job.has_rules() else None, job.init, job.xs, job.reset, job.options)
    return state + ys


def run(
    step: StepGraph, captured: list[Any], job: Job, hook: plain.Hook, uses_inductor: bool
) -> list[Tensor]:
    """The last state and the stacked outputs. `hook` puts `state_grad` on the tensors of a state."""
    if bypass.is_on:  # A trace made now would leave out the step's hooks for good.
        return run_plainly(step, captured, job, hook)
    captured = step.with_numbers(captured)
    operands = [*job.init, *job.xs, *only_tensors(captured)]
    if not are_plain(operands):
        raise refusal("one of its tensors is sparse, nested or of a subclass such as DTensor")
    call = _Call(step, captured, job, hook)
    first = job.init
    if job.reset is not None:  # Later steps have their reset and their rule at the end of the step before.
        first = plain.restarted(job.reset[-1 if job.options.reverse else 0], first, first)
    first = hook(first) if job.has_rules() else first
    xs = [x.flip(0) for x in job.xs] if job.options.reverse else job.xs
    inputs = call.inputs(first, xs)
    is_wanted = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    call.passes = Passes(call.program(inputs, is_wanted, uses_inductor), job, hook, call.sizes)
    if is_wanted:
        results = list(_Scan.apply(call, *inputs))
    else:
        with torch.no_grad():
            results = call.passes.forward(inputs)[0]
    size = len(first)
    return results[:size] + [y.flip(0) for y in results[size:]] if job.options.reverse else results


class _Call:
    """One scan, in the order in which its steps run. Its inputs are the first state, the rows and the constants."""

    passes: Passes

    def __init__(self, step: StepGraph, captured: list[Any], job: Job, hook: plain.Hook) -> None:
        self._step, self._captured, self._job, self._hook = step, captured, job, hook
        self.sizes = len(job.init), len(job.xs) + (job.reset is not None)

    def inputs(self, first: list[Tensor], xs: list[Tensor]) -> list[Tensor]:
        job, constants = self._job, only_tensors(self._captured)
        if job.reset is None:
            return [*first, *xs, *constants]
        reset = job.reset.flip(0) if job.options.reverse else job.reset
        following = torch.cat([reset[1:], torch.zeros_like(reset[:1])])
        return [*first, *xs, following, *constants, *(x.contiguous() for x in job.init)]

    def program(self, inputs: list[Tensor], is_wanted: bool, uses_inductor: bool) -> Program:
        job = self._job
        signature = Signature(
            tuple(map(Like.of, job.init)),
            tuple(Like.of(x, skip=1) for x in job.xs),
            tuple(Like.of(x, keeps_strides=True) if isinstance(x, Tensor) else x for x in self._captured),
            None if job.reset is None else Like.of(job.reset, skip=1),
        )
        needs = tuple(x.requires_grad for x in inputs[len(job.init) :]) if is_wanted else None
        if (key := (signature, needs, uses_inductor)) not in self._step.programs:
            # Programs that differ only in shapes are no mistake: `torch.compile` has made those dynamic.
            numbers = {
                tuple(x for x in known[0].captured if type(x) is float) for known in self._step.programs
            }
            if len(numbers) >= MOST_TRACES:
                raise refusal(TOO_MANY_TRACES)
            self._step.programs[key] = Program(self._step, *key)
        return self._step.programs[key]

    def replay(
        self, inputs: Sequence[Tensor], arriving: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Any:
        """The backward pass by the plain loop, which `create_graph`, vmap and the tracking of masks can follow."""
        create_graph = torch.is_grad_enabled()
        if create_graph and self._step.has_custom_backward:
            raise refusal(
                "create_graph=True needs the derivative of the backward of an autograd.Function or a "
                "register_hook in it, which a trace does not keep"
            )
        with autograd_restored():
            # Aliases, so that the graph ends here even if one input was computed from another.
            aliases = [
                x.view_as(x) if want and create_graph else x.detach().requires_grad_(want)
                for x, want in zip(inputs, wanted, strict=True)
            ]
            with self.passes.first_random_state():
                results = self._plainly(aliases)
            pairs = [
                (y, g) for y, g in zip(results, arriving, strict=True) if g is not None and y.requires_grad
            ]
            ys, sources = [y for y, _ in pairs], list(itertools.compress(aliases, wanted))
            gradients = [g for _, g in pairs]
            found = iter(torch.autograd.grad(ys, sources, gradients, None, create_graph, allow_unused=True))
        return [next(found) if want else None for want in wanted]

    def _plainly(self, inputs: list[Tensor]) -> list[Tensor]:
        job, (size, rows) = self._job, self.sizes
        first, xs, constants = inputs[:size], inputs[size : size + len(job.xs)], inputs[size + rows :]
        reset = None if job.reset is None else inputs[size + rows - 1].roll(1, 0)
        call: Any = functools.partial(self._step, with_tensors(self._captured, constants))
        options, init = job.options._replace(reverse=False), first if reset is None else constants[-size:]
        state, ys = plain.run(call, self._hook if job.rules else None, init, xs, reset, options, first)
        return state + ys


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Any:
        results, saved = call.passes.forward(inputs, ctx.needs_input_grad[1:])
        ctx.call, ctx.count = call, len(inputs)
        ctx.save_for_backward(*inputs, *saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, need in zip(results, call.passes.result_needs, strict=True) if not need)
        )
        return tuple(results)

    @staticmethod
    @skipped_by_dynamo
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.count], tensors[ctx.count :]
        given = [gradient for gradient in arriving if gradient is not None]
        if torch.is_grad_enabled() or operations_are_traced() or bypass.is_on or not are_plain(given):
            return None, *ctx.call.replay(inputs, arriving, ctx.needs_input_grad[1:])
        return None, *ctx.call.passes.backward(inputs, saved, arriving)
