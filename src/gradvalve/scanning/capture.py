"""Has Dynamo trace one step, which finds the tensors that it captures and guards on its Python values.

The step is traced as the body of a higher-order operator, where Dynamo refuses side effects: they would happen once,
and not at every step. Two marker operators, `scan_begin` and `scan_end`, enclose it. When the graph runs, the nodes
between the markers are cut out as a `StepGraph`, and a loop over that takes the place of `scan_end`.
"""

from __future__ import annotations  # Or Dynamo would have to evaluate those of the inner functions.

import functools
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradvalve import trees
from gradvalve._torch import features, steps
from gradvalve._torch.compiling import constant_to_dynamo, tracing_backends
from gradvalve._torch.dynamo import graph_break
from gradvalve._torch.operators import operator
from gradvalve._torch.tensors import random_state_restored
from gradvalve.engine import scaling, tracing
from gradvalve.masks.respect import NEEDS_OUR_BACKEND
from gradvalve.scanning import operators
from gradvalve.scanning.arguments import Arguments, output_leaves
from gradvalve.scanning.job import Job, only_tensors, with_tensors
from gradvalve.scanning.plain import Leaves, Options
from gradvalve.scanning.step_graph import MOST_TRACES, TOO_MANY_TRACES, StepGraph, cut_out, refusal

_MASKS_IN_STEP = (
    "gv.where and gv.respect_masks cannot be in it. Write torch.where there and wrap the loss in gv.respect_masks, "
    'or use gv.branch, or call the scan inside torch.compile(backend="gradvalve")'
)
_PYTHON_DRAWS = (
    "Python's random module would give every step the same number. Draw with torch.rand or the like"
)


@operator("scan_begin", "Tensor[] state, Tensor[] x", "Tensor[]")
def _begin(state: list[Tensor], x: list[Tensor]) -> list[Tensor]:
    # Later states may require grad if the first does not, and without that Dynamo drops a Function's backward.
    wanted = [torch.is_grad_enabled() and trees.is_differentiable(leaf) for leaf in state]
    fresh = [
        leaf.new_empty(leaf.shape).requires_grad_(want) for leaf, want in zip(state, wanted, strict=True)
    ]
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in fresh + x]


@operator("scan_end", f"Tensor[] results, {operators.SCHEMA}", "Tensor[]")
def _end(
    results: list[Tensor], init: list[Tensor], xs: Any, reset: Any, length: int, *_: Any
) -> list[Tensor]:
    shaped = results[: len(init)] + [y.expand(length, *y.shape) for y in results[len(init) :]]
    return [result.clone(memory_format=torch.contiguous_format) for result in shaped]


def _traced_step(arguments: Arguments, x: list[Tensor], encoded: tuple[Any, ...]) -> tuple[Any, Any]:
    steps.fill_kl_cache()
    size = len(init := only_tensors(arguments.init))
    begun, draws = _begin(init, x), steps.python_draws()
    state, y = arguments.call(
        with_tensors(arguments.init, begun[:size]), with_tensors(arguments.xs, begun[size:])
    )
    if steps.python_draws() > draws:
        graph_break(_PYTHON_DRAWS)
    _refuse_changed_numbers(arguments.init, state)
    leaves, rebuild_y = output_leaves(y)
    results = _end(only_tensors(state + leaves), *encoded)
    last = with_tensors(arguments.init, results[:size])
    return arguments.rebuild_state(last), rebuild_y(with_tensors(leaves, results[size:]))


def _refuse_changed_numbers(init: Leaves, state: Leaves) -> None:
    for first, leaf in zip(init, state, strict=True):
        if not isinstance(first, Tensor) and leaf is not first and leaf != first:
            raise TypeError(
                "A compiled scan needs every leaf of the state that changes to be a tensor, but the step turned "
                f"{first!r} into {leaf!r}."
            )


def _encoded(job: Job, uses_inductor: bool) -> tuple[Any, ...]:
    """The arguments of `operators.SCHEMA`."""
    tensors = only_tensors(job.init), only_tensors(job.xs), job.reset
    return *tensors, *job.options, *tracing.encode(job.rules), *scaling.encode(job.scale), uses_inductor


def as_one_node(
    arguments: Arguments, job: Job, compile: bool, eagerly: Callable[..., Any]
) -> tuple[Any, Any]:
    """`scan` inside torch.compile. `eagerly` runs it if Dynamo gives up on the step and breaks the graph."""
    x, encoded = [leaf[0] for leaf in only_tensors(job.xs)], _encoded(job, compile or _is_for_inductor())

    def body() -> tuple[Any, Any]:
        if not torch.compiler.is_dynamo_compiling():
            return eagerly(arguments, job, compile)
        return _traced_step(arguments, x, encoded)

    return steps.traced_as_subgraph(_looping, body)


@constant_to_dynamo
def _is_for_inductor() -> bool:
    features.COMPILED_SCAN.require()
    names = [getattr(backend, "compiler_name", None) for backend in tracing_backends()]
    return not any("eager" in str(name) for name in names)


def _looping(body: Any) -> Any:
    if not isinstance(body, fx.GraphModule):
        return body
    # Rules are text in the graph: those of `state_grad`, and those of the hooks in the step.
    hides_nan = any("NanToNum" in part.code for part in body.modules() if isinstance(part, fx.GraphModule))
    return cut_out(body, functools.partial(operators.run, hides_nan=hides_nan))


class Captured(NamedTuple):
    step: StepGraph
    values: list[Any]  # What the step captures, as of this call.
    example: tuple[Any, Any]  # The trees of the results, with empty tensors in them.

    def trees(self, results: list[Tensor]) -> tuple[Any, Any]:
        leaves, rebuild = trees.flatten(self.example)
        return rebuild(with_tensors(leaves, results))


_handed = threading.local()


def _hand_over(step: StepGraph, values: list[Any], *_: Any) -> list[Tensor]:
    _handed.step = step, values
    return [torch.empty(0)] * len(step.results)


def _handing_over(body: fx.GraphModule) -> Any:
    return cut_out(body, _hand_over)


def _capture(step: Callable[..., Any], init: Any, xs: Any) -> Any:
    if (
        not torch.compiler.is_dynamo_compiling()
    ):  # As under `set_stance("force_eager")`, which the doctor sets.
        return None
    arguments = Arguments(step, init, xs, 1)
    job = Job(arguments.init, arguments.xs, None, Options(1, None, False, None), (), None)
    x, encoded = [leaf[0] for leaf in only_tensors(job.xs)], _encoded(job, False)
    return steps.traced_as_subgraph(_handing_over, lambda: _traced_step(arguments, x, encoded))


def _unchanged(graph: fx.GraphModule, _: Any) -> Any:
    return graph.forward


@functools.cache
def _capture_for(_: Any) -> Any:
    """A copy of `_capture` for each step's code, since Dynamo counts and searches its graphs by code object."""
    copy = types.FunctionType(_capture.__code__.replace(), globals())
    return torch.compile(copy, backend=_unchanged, fullgraph=True, dynamic=False)


def _code_of(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return getattr(step, "__code__", type(step))


def captured(arguments: Arguments) -> Captured | None:
    """The step's graph for `compile=True`, or None if compilation is switched off."""
    features.COMPILED_SCAN.require()
    # New tensors, so that the guards do not depend on the length, the strides, or which of them are the same tensor.
    init = [_example(leaf) for leaf in arguments.init]
    xs = [None if leaf is None else _example(leaf[:1]) for leaf in arguments.xs]
    try:
        with steps.capturing(MOST_TRACES):
            run = _capture_for(_code_of(arguments.step))
            example = run(arguments.step, arguments.rebuild_state(init), arguments.rebuild_x(xs))
    except steps.too_many_traces():
        raise refusal(TOO_MANY_TRACES) from None
    except steps.tracing_errors() as error:
        _raise_own_error(arguments, init, xs)
        reason = _PYTHON_DRAWS if _PYTHON_DRAWS in str(error) else steps.reason_of(error)
        raise refusal(reason.replace(NEEDS_OUR_BACKEND, _MASKS_IN_STEP)) from error
    if example is None:
        return None
    step, values = vars(_handed).pop("step")
    return Captured(step, values, example)


def _example(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone(memory_format=torch.contiguous_format).requires_grad_(leaf.requires_grad)


def _raise_own_error(arguments: Arguments, init: Leaves, xs: Leaves) -> None:
    """Runs one step without Dynamo, which would bury an error of the step or of its result in one of its own."""
    state = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in init]
    with random_state_restored({leaf.device for leaf in only_tensors(init + xs)}):
        state, y = arguments.call(state, [x if x is None else x[0].clone() for x in xs])
    _refuse_changed_numbers(init, state)
    output_leaves(y)
