"""Traces one step, and one of its backward passes, to a graph of ATen operations."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradvalve._torch import steps
from gradvalve.engine import scaling, tracing
from gradvalve.engine.backprop import hook_leaves
from gradvalve.scanning.compiled import graphs
from gradvalve.scanning.plain import restarted
from gradvalve.scanning.step_graph import StepGraph, refusal

Flags = tuple[bool, ...]


class Like(NamedTuple):
    """What a trace depends on of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None if it is contiguous.
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, *, keeps_strides: bool = False, skip: int = 0) -> "Like":
        return cls(
            tuple(tensor.shape[skip:]),
            tensor.stride() if keeps_strides else None,
            tensor.dtype,
            tensor.device,
        )

    def empty(self) -> Tensor:
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Signature(NamedTuple):
    """The operands of a step. `captured` has a `Like` for each tensor, and any other value as it is."""

    state: tuple[Like, ...]
    x: tuple[Like, ...]
    captured: tuple[Any, ...]
    reset: Like | None

    @property
    def rows(self) -> tuple[Like, ...]:
        """Those that differ from step to step."""
        return self.x if self.reset is None else (*self.x, self.reset)

    @property
    def constants(self) -> tuple[Like, ...]:
        """The captured tensors and, if there is a reset, the first state."""
        return (
            *(x for x in self.captured if isinstance(x, Like)),
            *(() if self.reset is None else self.state),
        )


class EncodedRules(NamedTuple):
    """`state_grad` and the loss scale. Their tensors follow the step's own constants."""

    text: str
    numbers: tuple[float, ...]
    settings: tuple[Like, ...]
    factors: tuple[Like, ...]
    is_declared: bool
    has_scaler: bool


class Variant(NamedTuple):
    """What decides a step's autograd graph, and which parts of it run."""

    needs: Flags  # Whether each tensor of the state, of the rows and of the constants requires grad.
    arriving: Flags  # Whether a gradient comes for each tensor of the next state and of the output.
    rules: EncodedRules | None


class Flow(NamedTuple):
    """What a step's results are to autograd."""

    likes: tuple[Like, ...]  # Of the next state and of the output.
    needs: Flags  # Whether each of those requires grad.
    firsts: tuple[int, ...]  # For each tensor of the next state, the first position that has the same tensor.


class Traced(NamedTuple):
    graph: graphs.Graph
    state: list[fx.Node]
    rows: list[fx.Node]
    constants: list[fx.Node]
    arriving: list[fx.Node]
    results: list[fx.Node]  # The next state and the output.
    gradients: list[fx.Node | None]  # Of the state, the rows and the constants.


def flow_of(step: StepGraph, signature: Signature, needs: Flags) -> Flow:
    def run() -> Flow:
        operands = [like.empty() for like in (*signature.state, *signature.rows, *signature.constants)]
        results = _step(step, signature, _leaves(operands, needs))
        state = [id(result) for result in results[: len(signature.state)]]
        needed = tuple(result.requires_grad for result in results)
        return Flow(tuple(map(Like.of, results)), needed, tuple(map(state.index, state)))

    return _on_fake_tensors(run)


def trace(step: StepGraph, signature: Signature, flow: Flow, variant: Variant) -> Traced:
    """The step ends with the next step's reset and `state_grad`, so its backward pass begins with them."""
    rules, size = variant.rules, len(signature.state)
    extras = () if rules is None else (*rules.settings, *rules.factors)
    groups = signature.state, signature.rows, (*signature.constants, *extras)
    own = len(variant.needs)

    def both_passes(operands: list[Tensor], arriving: list[Tensor]) -> Any:
        leaves = _leaves(operands[:own], variant.needs)
        hooked = results = _step(step, signature, leaves)
        if rules is not None:
            settings, factors = (
                operands[own : own + len(rules.settings)],
                operands[own + len(rules.settings) :],
            )
            scale = scaling.decode(factors, rules.is_declared, rules.has_scaler)
            decoded = tracing.decode(rules.text, rules.numbers, settings)
            hooked = hook_leaves(decoded, scale, results[:size]) + results[size:]
        graphs.end_of_forward(torch.empty(0))
        pairs = zip(itertools.compress(hooked, variant.arriving), arriving, strict=True)
        used = [pair for pair in pairs if pair[0].requires_grad]
        sources = list(itertools.compress(leaves, variant.needs))
        found: Any = [None] * len(sources)
        if used and sources:
            found = torch.autograd.grad(
                [y for y, _ in used], sources, [g for _, g in used], allow_unused=True
            )
        remaining = iter(found)
        return [*results, *(next(remaining) if need else None for need in variant.needs)]

    def run() -> fx.GraphModule:
        operands = [like.empty() for group in groups for like in group]
        arriving = [like.empty() for like in itertools.compress(flow.likes, variant.arriving)]
        return steps.to_aten(both_passes, operands, arriving)

    graph = graphs.Graph(_on_fake_tensors(run), [*map(len, groups), sum(variant.arriving)])
    count = len(variant.arriving)
    return Traced(graph, *graph.inputs, graph.outputs[:count], graph.outputs[count:])  # type: ignore[call-arg]


def _on_fake_tensors(run: Any) -> Any:
    try:
        return steps.on_fake_tensors(run)
    except steps.data_dependent_errors() as error:
        raise refusal(
            f"a shape or a Python number in it depends on the values of a tensor ({error})"
        ) from error


def _leaves(operands: Sequence[Tensor], needs: Flags) -> list[Tensor]:
    return [x.detach().requires_grad_(need) for x, need in zip(operands, needs, strict=True)]


def _step(step: StepGraph, signature: Signature, operands: list[Tensor]) -> list[Tensor]:
    remaining = iter(operands)
    state, rows = ([next(remaining) for _ in group] for group in (signature.state, signature.rows))
    captured = [next(remaining) if isinstance(value, Like) else value for value in signature.captured]
    state, y = step(captured, state, rows[: len(signature.x)])
    return (state if signature.reset is None else restarted(rows[-1], list(remaining), state)) + y
