"""`wrong-gradient`: a guard for a singular point takes a branch without the parameter, which then never leaves it.

The evidence is a comparison that finds a whole tensor at its threshold from the start, a branch taken on it, and
elements of a weight behind that tensor that get no gradient and stay where they are for the whole run. If the other
branch's 0/0 makes their gradient NaN instead, that is a `nonfinite-gradient`.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.tensors import is_in_memory, node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.dependence import elements_behind
from gradvalve.diagnosis.capture.events import Called, LossHasNoGraph, NodeRan, PassEnded, Run
from gradvalve.diagnosis.capture.library_lines import is_in_distributions
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line, counted

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "less", "greater", "isclose"}
_SELECTIONS = {"where": "where", "masked_fill": "masked_fill", "setitem": "masked assignment"}
_WIDEST_GUARD = 1e-2  # A larger threshold is a margin or a bound, not a guard against zero.
_NEAR = 1e-4  # To a singular point other than zero; also how far a stuck element may drift.
_FIRST_STEPS = 3  # A weight that arrives at the point later was put there, as by pruning.
_PATIENCE = 3  # In backward passes.
_MOST_GUARDS = 32

_FIX = (
    "Give the branch the first terms of the series around that point, so that it has the right slope (for a rotation "
    "by w: I + skew(w)), and keep the other branch's divisor away from zero. Or start the parameter off the point."
)


@dataclasses.dataclass(eq=False)
class _Guard:
    """One comparison that has found its operand at the singular point."""

    line: Line  # Of the branch, or until one is seen, of the comparison.
    step: int
    operand: int  # The number of its node.
    elements: dict[Weight, tuple[Tensor, Tensor]]  # A mask of those that are stuck so far, and their values.
    branch: str = "if"  # The call that selects by it. "if" until a call uses it, and "" if only others have.
    is_never_negative = False  # Of the branch that is not taken.
    is_confirmed = False  # Whether the branch is in a loss's graph, or the `if` has run in a second step.
    is_pulled = False  # Whether a nonzero gradient has arrived at the branch.
    passes: int = 0


class SingularBranch(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._guards: list[_Guard] = []
        self._conditions: WeakIdDict[_Guard] = WeakIdDict()
        self._originals: WeakIdDict[weakref.ref[Tensor]] = WeakIdDict()  # Of detached tensors.
        self._branches: dict[int, _Guard] = {}  # By the number of their nodes.

    def on_call(self, event: Called) -> None:
        if event.name in _COMPARISONS:
            if self.run.step < _FIRST_STEPS and len(self._guards) < _MOST_GUARDS and len(event.args) >= 2:
                watching.undispatched(lambda _: self._note_comparison(event), event.outputs[0])
        elif event.name in ("detach", "data") and self.run.step < _FIRST_STEPS and event.outputs:
            self._originals[event.outputs[0]] = weakref.ref(event.inputs[0])
        elif self._conditions and event.outputs:
            for condition in event.inputs:
                if (guard := self._conditions.get(condition)) is not None:
                    watching.undispatched(functools.partial(self._note_use, event, guard), condition)

    def _note_comparison(self, event: Called) -> None:
        operand, threshold = event.args[:2]
        if isinstance(operand, Tensor) and (original := self._originals.get(operand)):
            operand = original()
        if getattr(threshold, "requires_grad", False):
            operand, threshold = threshold, operand
        if not (isinstance(operand, Tensor) and operand.requires_grad and _is_at(operand, threshold)):
            return
        if is_in_distributions(event.line()):  # It is validating its arguments.
            return
        behind = ((self.run.weights.of(leaf), leaf, mask) for leaf, mask in elements_behind(operand))
        elements = {
            w: (mask, leaf.detach()[mask]) for w, leaf, mask in behind if is_in_memory(leaf) and mask.any()
        }
        if elements:
            guard = _Guard(event.line(), self.run.step, _number(operand), elements)
            guard.branch = "if" if operand.numel() == 1 else ""
            self._guards.append(guard)
            self._conditions[event.outputs[0]] = guard

    def _note_use(self, event: Called, guard: _Guard, condition: Tensor) -> None:
        result = event.outputs[0]
        if result.dtype is torch.bool:  # It is negated, reshaped or reduced.
            self._conditions[result] = guard
            if event.name in ("all", "any") and result.numel() == 1 and not guard.branch:
                guard.branch, guard.line = "if", event.line()
            return
        guard.branch = "" if guard.branch == "if" else guard.branch
        if len(self._guards) >= 2 * _MOST_GUARDS:
            return
        if (sides := _sides(event, condition)) is None:
            return
        taken, dropped = sides
        # A branch that is the operand itself makes a clamp, and one that is computed from it is a series.
        if node_of(dropped) is None or _number(dropped) == guard.operand:
            return
        # After an assignment of nothing, `taken` is the result, whose graph already holds what was dropped.
        if (taken is not result or event.name != "setitem") and self._is_series(taken, guard):
            return
        branch = dataclasses.replace(
            guard, line=event.line(), branch=_SELECTIONS[event.name], elements=dict(guard.elements)
        )
        branch.is_never_negative = nodes.kind_of(node_of(dropped)) in nodes.NEVER_NEGATIVE
        self._guards.append(branch)
        self._branches[_number(result)] = branch

    def _is_series(self, taken: Any, guard: _Guard) -> bool:
        if not getattr(taken, "requires_grad", False):
            return False
        behind = ((guard.elements.get(self.run.weights.of(x)), mask) for x, mask in elements_behind(taken))
        return any(known is not None and (known[0] & mask).any() for known, mask in behind)

    def on_node(self, event: NodeRan) -> None:
        if self._branches and (guard := self._branches.pop(nodes.number_of(event.vertex.node), None)):
            guard.is_confirmed, guard.is_pulled = True, event.vertex.received > 0
            # A norm of zero that the loss presses down is at its minimum, and zero is the right gradient.
            gradient = event.grad_outputs[0]
            if gradient is not None and guard.is_pulled and guard.is_never_negative and (gradient >= 0).all():
                guard.elements.clear()

    def on_pass(self, event: PassEnded) -> None:
        for guard in self._guards:
            guard.elements = {w: x for w, x in guard.elements.items() if _is_stuck(w, *x)}
            guard.passes += 1
        if self._guards:
            self._guards = _distinct([guard for guard in self._guards if guard.elements and guard.branch])

    def on_loss_without_graph(self, event: LossHasNoGraph) -> None:
        for guard in self._guards if not any(weights for _, weights in event.cuts) else ():
            guard.passes, guard.is_confirmed = _PATIENCE, guard.branch == "if"
            self.run.weights.look_up(guard.elements)

    def conclude(self) -> Iterator[Finding]:
        named: set[Weight] = set()
        # Of nested guards, the one nearest to the loss is to blame.
        for guard in sorted(reversed(self._guards), key=lambda guard: (not guard.is_pulled, guard.step)):
            weights = [
                w for w in guard.elements if w.is_optimized or (w.is_trained and not self.run.has_stepped)
            ]
            is_lasting = guard.passes >= _PATIENCE
            if is_lasting and guard.is_confirmed and weights and named.isdisjoint(weights):
                named.update(weights)
                yield self.finding("wrong-gradient", guard.line, guard.step, weights, _message(guard), _FIX)


def _message(guard: _Guard) -> str:
    count = sum(len(values) for _, values in guard.elements.values())
    name = "`if`" if guard.branch == "if" else guard.branch
    return (
        f"The run starts at the singular point that this {name} guards, where it takes a branch that does not depend "
        f"on {{names}}. The gradient of {counted(count, 'element')} stays 0, whatever the true slope."
    )


def _distinct(guards: list[_Guard]) -> list[_Guard]:
    """Without those that repeat an earlier step's, which they confirm if it is an `if`."""
    first: dict[Line, _Guard] = {}
    for guard in guards:
        earlier = first.setdefault(guard.line, guard)
        earlier.is_confirmed |= earlier.branch == "if" and earlier.step != guard.step
    return [guard for guard in guards if first[guard.line].step == guard.step]


def _number(tensor: Tensor) -> int:
    return -1 if (node := node_of(tensor)) is None else nodes.number_of(node)


def _is_at(operand: Tensor, threshold: Any) -> bool:
    """Whether every element is inside a narrow guard around zero, or right at the threshold."""
    if isinstance(threshold, Tensor):
        if threshold.requires_grad or not threshold.numel() or threshold.is_complex():
            return False
        threshold = threshold.flatten()[0].item()
    if (
        not isinstance(threshold, (int, float))
        or not is_in_memory(operand)
        or (x := measure.values(operand)) is None
    ):
        return False
    if abs(threshold) <= _WIDEST_GUARD:
        return x.abs().max().item() <= abs(threshold)
    return (x - threshold).abs().max().item() <= _NEAR


def _sides(event: Called, condition: Tensor) -> tuple[Any, Tensor] | None:
    """What a selecting call takes and what it drops, if it does so for all elements alike."""
    others = [x for x in (*event.args, *event.kwargs.values()) if x is not condition]
    if event.name not in _SELECTIONS or len(others) != 2 or condition.any() != condition.all():
        return None
    taken, dropped = others if bool(condition.all()) == (event.name == "where") else others[::-1]
    return (taken, dropped) if isinstance(dropped, Tensor) else None


def _is_stuck(weight: Weight, mask: Tensor, values: Tensor) -> bool:
    if weight.is_in_other_hands:
        return True
    tensor = weight.tensor()
    if (
        tensor is None
        or not tensor.requires_grad
        or (tensor.shape, tensor.device) != (mask.shape, mask.device)
    ):
        return False
    if tensor.grad is not None and tensor.grad.to_dense()[mask].any():
        return False
    return bool(((tensor.detach()[mask] - values).abs() <= _NEAR).all())
