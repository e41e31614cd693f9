"""Puts a tracer on each autograd node upstream of a gate, one node ahead of the engine."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve import weak
from gradvalve._torch import features
from gradvalve._torch.backward import (
    Node,
    hold_sources,
    is_compiled_node,
    plain_tensors,
    running_node,
    running_pass,
    stop_intercepting,
    storage_of,
    transform_levels,
    unseen_by_dynamo,
    version,
    when_pass_ends,
)
from gradvalve.masks import replays, user_hooks
from gradvalve.masks.ledger import UNKNOWN, Ledger, Mark
from gradvalve.masks.nodes import only_aliases
from gradvalve.masks.tracer import Tracer
from gradvalve.masks.usage import is_finite

Gradients = Sequence[Tensor | None]

_BEFORE, _AFTER, _GATE = "gradvalve.before", "gradvalve.after", "gradvalve.gate"
_passes: "weak.ByNumber[Pass]" = weak.ByNumber()


class _Gate(NamedTuple):
    earlier: Ledger | None
    made_in_pass: int
    loss: Tensor | None


class _Run(NamedTuple):
    tracer: Tracer
    gradients: Gradients
    marks: list[Mark]


def open_gate(tensor: Tensor, earlier: Ledger | None = None, *, is_loss: bool = False) -> None:
    """Makes every backward pass through `tensor` respect the masks in its node and upstream of it.

    `earlier` has the masks of the gradients that this part of the graph was built from.
    """
    features.MASKS.require()
    if earlier is None:
        user_hooks.note()
    loss = tensor.detach() if is_loss and tensor.numel() == 1 and storage_of(tensor) is not None else None
    for level in transform_levels(tensor):
        node: Node = level.grad_fn
        if node is not None:
            hold_sources(node)
            node.metadata[_GATE] = _Gate(earlier, running_pass(), loss)
            _hook_before(node)
    if earlier is None and (outer := running_node()) is not None:
        # A reentrant checkpoint will run a pass of its own through the gate, and hand on the result.
        Pass.running().await_sources(outer)


class Pass:
    """The masks of one backward pass. Only the engine holds them, so they go when it ends or fails."""

    def __init__(self, outer: "Pass | None") -> None:
        self.is_nested = outer is not None
        self.ledger: Ledger = outer.ledger if outer else Ledger()
        self.losses: list[Tensor] = outer.losses if outer else []
        self._warned: set[str] = outer._warned if outer else set()
        self._adopted: set[Ledger] = outer._adopted if outer else {self.ledger}
        self.awaited: dict[Node, Tracer | None] = {}
        self._runs: dict[Node, _Run] = {}
        # By thread. torch 2.9 crashes when Dynamo sets aside a mode that only the dispatcher holds.
        self._latest: dict[int, Tracer] = {}

    @classmethod
    def running(cls, outer: "Pass | None" = None) -> "Pass":
        this = _passes.get(running_pass())
        if this is None:
            _passes.set(running_pass(), this := cls(outer))
            when_pass_ends(this._end)
        return this

    def _end(self) -> None:
        self.awaited.clear()
        self._latest.clear()

    def await_sources(self, node: Node, sender: Tracer | None = None) -> None:
        for source, _ in hold_sources(node):
            if source is not None and (self.is_nested or source.next_functions):
                self.awaited[source] = sender
                _hook_before(source)

    def descend(self, node: Node) -> Tracer:
        """The tracer for the first node of a pass that one of this pass's nodes has started."""
        inner = Pass.running(self)
        inner.await_sources(node)
        return Tracer(node, inner)

    def adopt(self, earlier: Ledger | None) -> None:
        if earlier is not None and earlier not in self._adopted:
            self._adopted.add(earlier)
            self.ledger.adopt(earlier)

    def enter(self, node: Node, gradients: Gradients) -> None:
        sender = self.awaited.pop(node, None)
        is_idle = only_aliases(node, gradients) and not torch.is_grad_enabled()
        # A source that is already awaited has a gradient waiting, which the engine adds this one to.
        if is_idle and node.next_functions[0][0] not in self.awaited:
            self.await_sources(node, sender)
            return
        tracer = self._latest[threading.get_ident()] = Tracer(node, self)
        self.await_sources(node, tracer)
        marks = [self._receive(gradient, sender) for gradient in _plain(gradients)]
        tracer.has_masks = any(mark.used is not None for mark in marks)
        if tracer.has_masks and user_hooks.may_precede(node):
            marks = list(map(self.ledger.verified, _plain(gradients), marks))
        unseen = is_compiled_node(node) if tracer.scope.is_custom else replays.is_replayed(node)
        if unseen or tracer.scope.is_custom or torch.is_grad_enabled():
            self._runs[node] = _Run(tracer, gradients, marks)
            if _AFTER not in node.metadata:
                node.metadata[_AFTER] = True
                user_hooks.register_ours(node.register_hook, _after)
        if not unseen:
            tracer.start()

    def leave(self, node: Node, results: Gradients) -> Gradients | None:
        if (run := self._runs.pop(node, None)) is None:
            return None
        stop_intercepting()
        if replays.is_replayed(node):
            results = self._leave_replayed(node, run, results)
        elif run.tracer.scope.is_custom:
            self._leave_custom(node, run, results)
        if torch.is_grad_enabled():
            for result in results:
                if result is not None:
                    open_gate(result, self.ledger)
        run.tracer.start()  # The engine has yet to add the results to those of other nodes.
        return results

    def warn(self, lost_at: str) -> None:
        if lost_at not in self._warned:
            self._warned.add(lost_at)
            warnings.warn(
                f"gradvalve cannot follow masks through {lost_at}, and the gradient is not finite there or "
                "further upstream. It is left as it is, though the cause may be an unused element. Give that "
                "operation finite inputs, or drop the unused elements before it.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _receive(self, gradient: Tensor, sender: Tracer | None) -> Mark:
        mark = self.ledger.read(gradient)
        if mark is not None and mark is not UNKNOWN:
            if mark.is_gradient:
                return mark
            mark = mark._replace(is_gradient=True)
        elif sender is not None and sender.has_masks and not sender.scope.is_custom:
            name = sender.scope.node.name()
            mark = Mark(
                lost_at=f"a tensor hook before {name}, or another use of that tensor outside the masks"
            )
        else:
            mark = Mark()
        self.ledger.note(gradient, mark, version(gradient))
        return mark

    def _leave_custom(self, node: Node, run: _Run, results: Gradients) -> None:
        """A Function may compute where the dispatcher cannot see, so its masks are checked."""
        lost_at = next((mark.lost_at for mark in run.marks if mark.lost_at), None)
        if is_compiled_node(node):
            lost_at = "a region compiled by torch.compile (use gv.branch inside it, or run it eagerly)"
        elif any(mark.used is not None for mark in run.marks):
            lost_at = lost_at or node.name()
        for result in _plain(results):
            mark = self.ledger.read(result)
            if mark is None or mark is UNKNOWN or not mark.is_gradient or is_compiled_node(node):
                may_mask = not result.all()
                mark = Mark(lost_at=lost_at or (node.name() if may_mask else None))
            elif mark.used is not None:
                if not is_finite(result) and not result.masked_fill(mark.used, 0).isfinite().all():
                    self.warn(node.name())
                mark = mark.widened(result.detach() != 0)
            self.ledger.note(result, mark, version(result))
            if mark.lost_at and not is_finite(result):
                self.warn(mark.lost_at)

    def _leave_replayed(self, node: Node, run: _Run, results: Gradients) -> Gradients:
        (gradient,), (result,) = run.gradients, results
        if gradient is None or result is None or storage_of(result) is None or len(run.marks) != 1:
            return results
        result, mark = replays.follow(node, gradient, run.marks[0], result)
        self.ledger.note(result, mark, version(result))
        if mark.lost_at and not is_finite(result):
            self.warn(mark.lost_at)
        return (result,)


def _hook_before(node: Node) -> None:
    # The hook stays for the life of the node, holds nothing, and is idle in a pass that does not await it.
    if _BEFORE not in (metadata := node.metadata):
        metadata[_BEFORE] = True
        user_hooks.register_ours(node.register_prehook, _before)


@unseen_by_dynamo
def _before(gradients: Gradients) -> None:
    node = running_node()
    if node is None:
        warnings.warn(
            "gradvalve cannot follow masks under compiled autograd, so the gradients are PyTorch's own. "
            "Use gv.branch, or run the backward pass eagerly.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    gate = node.metadata.get(_GATE)
    this = _passes.get(running_pass())
    if gate is None and (this is None or node not in this.awaited):
        return
    inherited = stop_intercepting()
    if this is None:
        outer: Any = inherited.owner if isinstance(inherited, Tracer) else _passes.get(gate.made_in_pass)
        this = Pass.running(outer)
    if gate is not None:
        this.adopt(gate.earlier)
        if gate.loss is not None:
            this.losses.append(gate.loss)
        this.awaited.pop(node, None)  # A gate expects gradients from outside.
    this.enter(node, gradients)


@unseen_by_dynamo
def _after(results: Gradients, _: Gradients) -> Gradients | None:
    this = _passes.get(running_pass())
    return this.leave(running_node(), results) if this else None


def _plain(gradients: Gradients) -> Iterator[Tensor]:
    for gradient in gradients:
        if gradient is not None:
            yield from (plain for plain in plain_tensors(gradient) if storage_of(plain) is not None)
