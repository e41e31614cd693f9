"""Finds the operation at which the gradient and finite differences part.

Two runs, a step to either side, give the change of every intermediate result. For a correct operation, the gradient
that it receives times the change of its results equals the gradient that it sends times the change of its inputs. What
is left over at each operation adds up to the error in the loss's slope, so the largest remainder shows the culprit.
"""

import collections
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradvalve._torch import nodes, watching
from gradvalve._torch.intercepting import gradient_hooks, is_module_hook
from gradvalve._torch.nodes import Gradients, Node
from gradvalve.diagnosis.differences.calls import Key, dot
from gradvalve.diagnosis.differences.objective import Gradient, Objective
from gradvalve.diagnosis.differences.slopes import Comparison
from gradvalve.diagnosis.differences.tracing import Call, Slot, Trace, leaves_behind, nodes_behind
from gradvalve.diagnosis.findings import Line


class Culprit(NamedTuple):
    cause: str  # "function", "unseen", or one of those in wording.py.
    line: Line
    name: str = ""  # Of the operation.
    seen_at: Line | None = None  # The line of the operation, if the cause lies on another.
    function: type | None = None
    leaves: frozenset[int] = frozenset()  # The ids of the leaves whose gradient passes through it.


def narrow(objective: Objective, gradient: Gradient, found: Comparison) -> Culprit:
    step, direction = found.difference.step, found.direction
    sides = []
    for signed in (step, -step):
        sides.append(Trace(objective.frames, is_detailed=True))
        objective.loss_at(objective.moved(direction, signed), sides[-1])
        sides[-1].drop_graph()
    base = Trace(objective.frames, is_detailed=True)
    ledger = _Ledger(base, sides, step, [(objective.params[i], x) for i, x in direction.items()])
    with ledger.hooks:  # They refer to the ledger and it to their nodes, a cycle that Python cannot collect.
        inlined = objective.gradient(base, ledger.open, is_inlined=lambda _: True)
    ledger.close()

    def shift_from(other: Gradient) -> float:
        pairs = [
            (a, x, s)
            for i, x in direction.items()
            for s, a in ((1, other.tensors[i]), (-1, inlined.tensors[i]))
        ]
        return abs(sum(sign * dot(tensor, x) for tensor, x, sign in pairs if tensor is not None))

    if shift_from(gradient) > abs(found.difference.error) / 2:  # Reentrant checkpoints make the difference.
        calls = [x for x in base.calls.values() if x.application and x.application[0] is CheckpointFunction]
        lines = {call.line: 0.0 for call in calls}
        for line in lines if len(lines) > 1 else ():
            lines[line] = shift_from(objective.gradient(is_inlined=functools.partial(Line.__ne__, line)))
        if lines:
            line = max(lines, key=lines.__getitem__)
            behind = leaves_behind(node for call in calls if call.line == line for node, _ in call.slots)
            return Culprit("checkpoint", line, leaves=behind)
    return _explained(ledger, base, sides, objective)


class _Ledger:
    """Hooks the nodes of the base run, and books what each call receives and sends."""

    def __init__(
        self, base: Trace, sides: list[Trace], step: float, leaves: list[tuple[Tensor, Tensor]]
    ) -> None:
        self._base, self._sides, self._step, self._leaves = base, sides, step, leaves
        self._changes: dict[Slot, Tensor] = {}
        self.hooks = contextlib.ExitStack()
        self.owners: dict[Node, Call] = {}
        self.of_calls: dict[Call, float] = collections.defaultdict(float)
        # What a result receives beyond what was sent to it, which is the work of a hook.
        self.of_slots: dict[Slot, float] = collections.defaultdict(float)
        # A derivative's graph leads into the middle of earlier calls, where no change is known. Their remainders
        # mean something only in sum. Each call here is joined to a later one.
        self._joined: dict[Call, Call] = {}
        self.has_unseen_code = False

    def open(self, loss: Tensor) -> None:
        with watching.unwatched():
            for call in self._base.calls.values():
                self._add(call)
            directions = {id(leaf): x for leaf, x in self._leaves}
            for node in nodes_behind(self.owners):
                if nodes.kind_of(node) == nodes.LEAF and id(node.variable) in directions:
                    self._changes[node, 0] = directions[id(node.variable)]
                    self._hook(node.register_prehook, self._receive, node)
            # Only a pass of the script's own, as inside a hook, runs the others.
            reached = nodes_behind([] if loss.grad_fn is None else [loss.grad_fn])
            built_in = (node for node in reached if nodes.kind_of(node) != nodes.CUSTOM)
            self.has_unseen_code = not self._base.unseen.isdisjoint(map(nodes.number_of, built_in))
            for node in filter(self.owners.__contains__, reached):
                if nodes.kind_of(node) == nodes.CUSTOM:
                    self._hook(node.register_prehook, self._book_grad, node, 1)
                    self._hook(node.register_hook, self._book_grad, node, -1)
                self._hook(node.register_hook, self._after, node)
            if (change := self._changes.get(root := (loss.grad_fn, loss.output_nr))) is not None:
                self.of_slots[root] -= change.sum().item()

    def _hook(self, register: Callable[..., Any], method: Callable[..., None], *args: Any) -> None:
        self.hooks.enter_context(register(functools.partial(method, *args)))

    def _add(self, call: Call) -> None:
        """A call owns the nodes of its results, and those behind them that no earlier call owns."""
        others = [side.calls[call.key].values for side in self._sides if call.key in side.calls]
        if [[x.shape for x in values] for values in others] != [[x.shape for x in call.values]] * 2:
            return
        for slot, right, left in zip(call.slots, *others, strict=True):
            self._changes.setdefault(slot, (right - left) / (2 * self._step))
        for values in (call.values, *others):
            values.clear()
        new = (node for node, _ in call.slots if node not in self.owners)
        for node in nodes_behind(new, lambda node: node in self.owners or nodes.kind_of(node) == nodes.LEAF):
            self.owners[node] = call

    def _receive(self, node: Node, arrived: Gradients) -> None:
        for position, gradient in enumerate(arrived):
            self._book((node, position), gradient, node, 1)

    def _after(self, node: Node, sent: Gradients, arrived: Gradients) -> None:
        self._receive(node, arrived)
        for slot, gradient in zip(node.next_functions, sent, strict=False):
            self._book(slot, gradient, node, -1)
            if gradient is not None and slot not in self._changes and slot[0] in self.owners:
                self._join(self.owners[slot[0]], self.owners[node])

    def _join(self, earlier: Call, later: Call) -> None:
        if (earlier := self._group_of(earlier)) is not (later := self._group_of(later)):
            self._joined[earlier] = later

    def _group_of(self, call: Call) -> Call:
        while call in self._joined:
            call = self._joined[call]
        return call

    def close(self) -> None:
        for call in self._joined:
            self.of_calls[self._group_of(call)] += self.of_calls.pop(call, 0.0)

    def _book(self, slot: Slot, gradient: Tensor | None, node: Node, sign: int) -> None:
        if gradient is not None and (change := self._changes.get(slot)) is not None:
            with watching.unwatched():
                amount = sign * dot(gradient, change)
            self.of_slots[slot] += amount
            if node in self.owners:
                self.of_calls[self.owners[node]] += amount

    def _book_grad(self, node: Node, sign: int, *_: Gradients) -> None:
        """A Function that runs a backward pass of its own adds to `.grad` directly."""
        with watching.unwatched():
            self.of_calls[self.owners[node]] += sign * sum(
                dot(x.grad, d) for x, d in self._leaves if x.grad is not None
            )


def _explained(ledger: _Ledger, base: Trace, sides: list[Trace], objective: Objective) -> Culprit:
    call = max(ledger.of_calls, key=lambda call: abs(ledger.of_calls[call]), default=None)
    largest = 0.0 if call is None else abs(ledger.of_calls[call])
    for slot, amount in sorted(ledger.of_slots.items(), key=lambda item: -abs(item[1])):
        if abs(amount) > largest and (line := _hook_line(slot, ledger, base, objective)) is not None:
            return Culprit("hook", line, leaves=leaves_behind([slot[0]]))
    own = [nodes.function_of(node) for node, owner in ledger.owners.items() if owner is call]
    if call is not None and (function := next(filter(None, own), None)) is not None:
        if is_module_hook(function):
            return Culprit("hook", call.line, leaves=call.leaves)
        return Culprit("function", call.line, function.__name__, None, function, call.leaves)
    if (fork := _first_fork(base, sides)) is not None:
        return Culprit("branch", fork.stack[0], "the Python condition")

    def moves(call: Call, field: str) -> bool:
        others = (side.calls[call.key] for side in sides if call.key in side.calls)
        return any(getattr(other, field) != getattr(call, field) for other in others)

    calls = list(base.calls.values())
    cuts = [x for x in calls[: None if call is None else calls.index(call)] if moves(x, "escaped")]
    if cuts and (call is None or moves(call, "constants")):
        if cuts[-1].application and cuts[-1].application[0] is CheckpointFunction:
            return Culprit("reentrant", cuts[-1].line)
        return Culprit("cut", cuts[-1].line, _plain(cuts[-1].key), None if call is None else call.line)
    otherwise = "unseen" if ledger.has_unseen_code else "operation"
    if call is None:  # The loss has no graph.
        return Culprit(otherwise, calls[-1].line if calls else objective.frames.user_line(), "the loss")
    if moves(call, "conditions"):
        return Culprit("branch", call.line, _plain(call.key))
    for line, shape in objective.tape.edits.items():
        if shape in call.shapes:
            return Culprit("edit", line, _plain(call.key), call.line, leaves=call.leaves)
    if call.checkpoint is not None:
        return Culprit("checkpoint", call.checkpoint, _plain(call.key), call.line, leaves=call.leaves)
    return Culprit(otherwise, call.line, _plain(call.key), leaves=call.leaves)


def _hook_line(slot: Slot, ledger: _Ledger, base: Trace, objective: Objective) -> Line | None:
    if nodes.kind_of(slot[0]) != nodes.LEAF:
        return base.hooks.get(slot) or ledger.owners[slot[0]].line
    leaf = slot[0].variable
    if id(leaf) in base.hooks or not gradient_hooks(leaf):
        return base.hooks.get(id(leaf))
    for hook in gradient_hooks(leaf).values():
        code = getattr(inspect.unwrap(hook), "__code__", None)
        if code is not None and (file := objective.frames.own_file(code)):
            return Line(file, code.co_firstlineno)
    return objective.frames.user_line()


def _first_fork(base: Trace, sides: list[Trace]) -> Key | None:
    """The last call before Python went another way than in the base run."""
    last = None
    for keys in itertools.zip_longest(base.calls, *(side.calls for side in sides)):
        if len(set(keys)) > 1:
            return last
        last = keys[0]
    return None


def _plain(key: Key) -> str:
    return {"getitem": "indexing", "setitem": "indexing"}.get(name := key.name.strip("_"), name)
