"""Decides which steps are examined in full: the first, some later ones, and those after a change.

In the others the forward pass is still labelled and checked for NaNs, but the backward pass runs with no hook on its
nodes, and only the norms at its leaves are taken. If those are surprising, the pass is run again and examined.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.events import Run

_STEPS_IN_A_ROW = 8  # Examined at the start, and after a change.
_PERIOD = 31  # A prime, so that no cycle of the script's own always escapes it.
_SIGHTINGS = 3  # A structure counts as a change until it has been seen this often.
_MOST_STRUCTURES = 256
_JUMP = 30  # A norm this many times the recent ones is a surprise.


class Outline(NamedTuple):
    """A backward pass that has not run yet."""

    structure: int  # A hash of the kinds of its nodes, and of which parameters they reach.
    nodes: list[Node]
    leaves: list[Node]


def outline_of(roots: Sequence[Tensor]) -> Outline | None:
    """None if running the pass a second time could run the script's own code, in a Function or a hook."""
    found = [node for root in roots if (node := node_of(root)) is not None]
    seen, leaves = set(found), []
    for node in found:
        if (kind := nodes.kind_of(node)) in nodes.FUNCTIONS:
            return None
        if kind == nodes.LEAF:
            if watching.has_hooks(node.variable):
                return None
            leaves.append(node)
        for source, _ in nodes.hold_sources(node):
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    parameters = [id(leaf.variable) for leaf in leaves if type(leaf.variable) is not Tensor]
    return Outline(hash((*map(type, found), *parameters)), found, leaves) if leaves else None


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
        self._examine_until = _STEPS_IN_A_ROW

    def may_skip(self, outline: Outline) -> bool:
        """Whether this pass needs no examination, unless its result is surprising."""
        if (habit := self._habits.get(outline.structure)) is None:
            if len(self._habits) >= _MOST_STRUCTURES:
                self._habits.clear()
            habit = self._habits[outline.structure] = _Habit()
        habit.sightings += 1
        if habit.sightings <= _SIGHTINGS and self._run.step >= _SIGHTINGS:
            self.note_change()
        return not self._run.is_examining

    def is_surprising(self, outline: Outline, norms: list[float]) -> bool:
        """Whether the norms at the leaves are not finite, have jumped, or are zero in other places than before."""
        habit, total = self._habits[outline.structure], math.hypot(*norms)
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
