"""Decides which steps are examined in full: the first, some later ones, and those after a change.

In the others the forward pass is still labelled and checked for NaNs, but the backward pass runs with no hook on its
nodes, and only the norms at its leaves are taken. If those are surprising, the pass is run again and examined.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradvalve._torch import nodes, watching
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.events import Run

_STEPS_IN_A_ROW = 8  # Examined at the start, and after a change.
_PERIOD = 61  # A prime, so that no cycle of the script's own always escapes it.
_SIGHTINGS = 3  # A structure counts as a change until it has been seen this often.
_MOST_STRUCTURES = 256
_MOST_VARIANTS = 6  # Further structures from the same parts count as repeats of the last.
_JUMP = 30  # A norm this many times the recent ones is a surprise.
_SHALLOW = 64  # So few nodes cannot overflow the stack when they are freed.
_LEAF, _FUNCTION, _SAVING = "leaf", "function", "saving"


class Outline(NamedTuple):
    """A backward pass that has not run yet."""

    structure: int  # A hash of the parts.
    parts: tuple[object, ...]  # The kinds of its nodes, and the ids of the parameters that they reach.
    saving: list[Node]  # Its nodes that may hold saved tensors.
    leaves: dict[Node, Tensor]
    adding: list[Node]  # Those of the leaves that have a `.grad` already.


def outline_of(roots: Sequence[Tensor]) -> Outline | None:
    """None if running the pass a second time could run the script's own code, in a Function or a hook."""
    found = [node for root in roots if (node := node_of(root)) is not None]
    seen, leaves, saving = {None, *found}, {}, []
    for node in found:
        if (role := _role_of(node.__class__)) is _LEAF:
            leaves[node] = node.variable
            continue
        if role is _FUNCTION:
            return None
        if role is _SAVING:
            saving.append(node)
        for source, _ in node.next_functions if len(found) < _SHALLOW else nodes.hold_sources(node):
            if source not in seen:
                seen.add(source)
                found.append(source)
    parameters, adding = [], []
    for node, leaf in leaves.items():
        if watching.has_hooks(leaf):
            return None
        if type(leaf) is not Tensor:
            parameters.append(id(leaf))
        if leaf.grad is not None:
            adding.append(node)
    parts = (*map(type, found), *parameters)
    return Outline(hash(parts), parts, saving, leaves, adding) if leaves else None


@functools.lru_cache(maxsize=1024)
def _role_of(node_type: Any) -> str | None:
    name = nodes.CUSTOM if issubclass(node_type, BackwardCFunction) else nodes.name_of_node(node_type)
    if name == nodes.LEAF:
        return _LEAF
    return _FUNCTION if name in nodes.FUNCTIONS else _SAVING if watching.may_save(node_type) else None


@dataclasses.dataclass
class _Habit:
    """What the passes of one structure have been like."""

    sightings: int = 0
    zeros: int = 0  # How many leaves got no gradient, or one of exactly zero.
    typical_norm: float = 0.0  # A maximum that decays.


class Pace:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._habits: dict[int, _Habit] = {}
        self._families: dict[int, list[_Habit]] = {}  # By the set of their parts.
        self._examine_until = _STEPS_IN_A_ROW

    def may_skip(self, outline: Outline) -> bool:
        """Whether this pass needs no examination, unless its result is surprising."""
        if (habit := self._habits.get(outline.structure)) is None:
            if len(self._habits) >= _MOST_STRUCTURES:
                self._habits.clear()
            habit = self._habits[outline.structure] = self._new_habit(outline)
        habit.sightings += 1
        if habit.sightings <= _SIGHTINGS and self._run.step >= _SIGHTINGS:
            self.note_change()
        return not self._run.is_examining

    def _new_habit(self, outline: Outline) -> _Habit:
        """Sequences of varying length, or an adaptive solver, make ever new structures from the same parts."""
        if len(self._families) >= _MOST_STRUCTURES:
            self._families.clear()
        family = self._families.setdefault(hash(frozenset(outline.parts)), [])
        if len(family) < _MOST_VARIANTS:
            family.append(_Habit())
        return family[-1]

    def is_surprising(self, outline: Outline, norms: Collection[float]) -> bool:
        """Whether the norms at the leaves are not finite, have jumped, or are zero in other places than before."""
        habit, total = self._habits[outline.structure], math.hypot(*norms) / (self._run.scale or 1)
        zeros = len(outline.leaves) - sum(map(bool, norms))
        is_usual = total <= _JUMP * habit.typical_norm and zeros == habit.zeros
        habit.zeros = zeros
        if math.isfinite(total):
            habit.typical_norm = max(total, 0.9 * habit.typical_norm)
        if not is_usual and habit.sightings > 1:
            self.note_change()
        return not is_usual

    def note_change(self) -> None:
        self._examine_until, self._run.is_examining = self._run.step + _STEPS_IN_A_ROW, True

    def after_step(self, is_wanted: bool) -> None:
        run = self._run
        run.is_examining = is_wanted or run.step < self._examine_until or run.step % _PERIOD == 0
