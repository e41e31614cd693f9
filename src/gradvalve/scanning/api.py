"""The function `scan`, which chooses how the loop runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch.dynamo import graph_break, is_exporting, never_compiled
from gradvalve._torch.operators import is_traced
from gradvalve._torch.tensors import operations_are_traced, transforms_active
from gradvalve.engine import bypass, scaling
from gradvalve.engine.backprop import repeated_hook
from gradvalve.engine.rule import RuleLike, can_be_traced, resolve
from gradvalve.scanning import capture, plain
from gradvalve.scanning.arguments import Arguments, CheckedStep, count
from gradvalve.scanning.compiled import function
from gradvalve.scanning.job import Job, only_tensors, with_tensors


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    state_grad: RuleLike | None = None,
    truncate: int | None = None,
    reset: Tensor | None = None,
    reverse: bool = False,
    checkpoint: int | None = None,
    compile: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, y = step(state, x)` along dimension 0 of `xs`, and returns the last state and the stacked `y`.

    The state, `x` and `y` are tensors or trees of them. Weights that `step` captures get their gradients.

    >>> x = torch.ones((), requires_grad=True)
    >>> last, ys = gv.scan(lambda x, _: (2 * x, x), x, length=4, state_grad=gv.ClipValue(3))
    >>> last.backward()
    >>> ys.detach(), x.grad
    (tensor([1., 2., 4., 8.]), tensor(3.))

    Args:
        step: A function or a module. The state must keep its structure, shapes and dtypes.
        init: The first state.
        xs: The inputs. With none, `x` is `None`.
        length: The number of steps, if there is no `xs`.
        state_grad: A rule on what each step sends back to the state that it received, all its tensors together.
        truncate: With `truncate=k`, steps k, 2k, ... send nothing back.
        reset: Booleans of shape `(time, batch)`. Where true, that sample starts the step from `init`.
        reverse: Runs from the last input to the first. The outputs stay in the order of the inputs.
        checkpoint: With `checkpoint=k`, keeps the state of every k-th step and computes the rest again in the
            backward pass, with the same random numbers.
        compile: Traces `step` once for each set of shapes, whatever the length, and compiles it with Inductor.
    """
    arguments = Arguments(step, init, xs, count("length", length))
    options = plain.Options(
        arguments.length, count("truncate", truncate), bool(reverse), count("checkpoint", checkpoint)
    )
    if reset is not None:
        arguments.check_reset(reset)
    rules = () if state_grad is None else resolve(state_grad, "scan(state_grad=...)")
    if rules and not any(trees.is_differentiable(leaf) for leaf in arguments.init):
        raise TypeError(f"state_grad needs a floating-point tensor in the state, {trees.describe(init)}.")
    job = Job(arguments.init, arguments.xs, reset, options, rules, scaling.declared())
    if not torch.compiler.is_dynamo_compiling():
        return _eagerly(arguments, job, compile)
    if is_exporting() or transforms_active():
        return _plainly(arguments, job)
    if can_be_traced(rules):
        return capture.as_one_node(arguments, job, compile, _eagerly)
    graph_break(
        "A graph cannot hold a Python function as state_grad: use built-in rules, or fullgraph=False."
    )
    return _outside_graph(arguments, job, compile)


def _eagerly(arguments: Arguments, job: Job, compile: bool) -> tuple[Any, Any]:
    is_followed = operations_are_traced() or torch.compiler.is_compiling() or bypass.is_on
    if not compile or is_followed or (captured := capture.captured(arguments)) is None:
        return _plainly(arguments, job)
    hook, init = _hook_of(arguments, job), job.init

    def on_tensors(tensors: list[Tensor]) -> list[Tensor]:
        return only_tensors(hook(with_tensors(init, tensors)))

    return captured.trees(function.run(captured.step, captured.values, job.of_tensors(), on_tensors, True))


_outside_graph = never_compiled(_eagerly)


def _plainly(arguments: Arguments, job: Job) -> tuple[Any, Any]:
    step, hook = CheckedStep(arguments), _hook_of(arguments, job) if job.has_rules() else None
    state, ys = plain.run(step, hook, job.init, job.xs, job.reset, job.options)
    return arguments.rebuild_state(state), step.rebuild_y(ys)


def _hook_of(arguments: Arguments, job: Job) -> plain.Hook:
    if can_be_traced(job.rules) and not is_traced(job.reset):  # Then they need no tree and no operator.
        return repeated_hook(job.rules, job.scale, job.init)
    return functools.partial(arguments.hook, job.rules, job.scale)
