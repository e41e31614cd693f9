"""Starts a `MaskMode` for each autograd node upstream of a *root*: a result of `where` or `respect_masks`.

The graph is not walked beforehand. When a node is about to run, its pre-hook hooks the nodes that it feeds.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.backward import pop_node_mode, running_node, running_pass, when_pass_ends
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.nodes import Node, hold_sources, is_compiled_node
from gradvalve._torch.tensors import plain_tensors, storage_of, transform_levels, version
from gradvalve._torch.weak import WeakValues
from gradvalve.masks import user_hooks, whole_nodes
from gradvalve.masks.mode import MaskMode
from gradvalve.masks.nodes import only_aliases
from gradvalve.masks.store import UNKNOWN, MaskInfo, MaskStore
from gradvalve.masks.usage import is_finite

Gradients = Sequence[Tensor | None]

_BEFORE, _AFTER, _ROOT = "gradvalve.before", "gradvalve.after", "gradvalve.root"
_passes: "WeakValues[BackwardPass]" = WeakValues()  # By the engine's number for the pass.


class _Root(NamedTuple):
    """What a root's node has in its metadata."""

    earlier: MaskStore | None
    made_in_pass: int
    loss: Tensor | None


class _NodeRun(NamedTuple):
    mode: MaskMode
    gradients: Gradients
    infos: list[MaskInfo]


def track_masks(tensor: Tensor, earlier: MaskStore | None = None, *, is_loss: bool = False) -> None:
    """Makes every backward pass through `tensor` respect the masks in its node and upstream of it.

    Under create_graph=True, `earlier` has the masks of the gradients that this part of the graph was built from.
    """
    features.MASKS.require()
    if earlier is None:
        user_hooks.note()
    loss = tensor.detach() if is_loss and tensor.numel() == 1 and storage_of(tensor) is not None else None
    for level in transform_levels(tensor):
        node: Node = level.grad_fn
        if node is not None:
            hold_sources(node)
            node.metadata[_ROOT] = _Root(earlier, running_pass(), loss)
            _hook_before(node)
    if earlier is None and (outer := running_node()) is not None:
        # A reentrant checkpoint will run a pass of its own through the root, and hand on the result.
        BackwardPass.running().expect_sources(outer)


class BackwardPass:
    """The masks of one backward pass. Only the engine's callback holds it, so it is freed when the pass ends."""

    def __init__(self, outer: "BackwardPass | None") -> None:
        self.is_nested = outer is not None
        self.store: MaskStore = outer.store if outer else MaskStore()
        self.losses: list[Tensor] = outer.losses if outer else []
        self._warned: set[str] = outer._warned if outer else set()
        self._adopted: set[MaskStore] = outer._adopted if outer else {self.store}
        # The nodes that are still to run, each with the mode of the last node that sent it a gradient.
        self.expected: dict[Node, MaskMode | None] = {}
        self._runs: dict[Node, _NodeRun] = {}
        # Each thread's latest mode, kept alive: torch 2.9 crashes if Dynamo suspends one that only C++ holds.
        self._latest: dict[int, MaskMode] = {}

    @classmethod
    def running(cls, outer: "BackwardPass | None" = None) -> "BackwardPass":
        this = _passes.get(running_pass())
        if this is None:
            _passes.set(running_pass(), this := cls(outer))
            when_pass_ends(this._end)
        return this

    def _end(self) -> None:
        self.expected.clear()
        self._latest.clear()

    def expect_sources(self, node: Node, sender: MaskMode | None = None) -> None:
        for source, _ in hold_sources(node):
            if source is not None and (self.is_nested or source.next_functions):
                self.expected[source] = sender
                _hook_before(source)

    def descend(self, node: Node) -> MaskMode:
        """The mode for the first node of a pass that one of this pass's nodes has started."""
        inner = BackwardPass.running(self)
        inner.expect_sources(node)
        return MaskMode(node, inner)

    def adopt(self, earlier: MaskStore | None) -> None:
        if earlier is not None and earlier not in self._adopted:
            self._adopted.add(earlier)
            self.store.adopt(earlier)

    def enter(self, node: Node, gradients: Gradients) -> None:
        sender = self.expected.pop(node, None)
        needs_no_mode = only_aliases(node, gradients) and not torch.is_grad_enabled()
        # A source that is already expected has a gradient waiting, which the engine adds this one to.
        if needs_no_mode and node.next_functions[0][0] not in self.expected:
            self.expect_sources(node, sender)
            return
        mode = self._latest[threading.get_ident()] = MaskMode(node, self)
        self.expect_sources(node, mode)
        infos = [self._receive(gradient, sender) for gradient in _plain(gradients)]
        mode.has_masks = any(info.used is not None for info in infos)
        if mode.has_masks and user_hooks.may_precede(node):
            infos = list(map(self.store.verified, _plain(gradients), infos))
        runs_without_mode = (
            is_compiled_node(node) if mode.context.is_custom else whole_nodes.is_whole_node(node)
        )
        if runs_without_mode or mode.context.is_custom or torch.is_grad_enabled():
            self._runs[node] = _NodeRun(mode, gradients, infos)
            if _AFTER not in node.metadata:
                node.metadata[_AFTER] = True
                user_hooks.register_ours(node.register_hook, _after)
        if not runs_without_mode:
            mode.start()

    def leave(self, node: Node, results: Gradients) -> Gradients | None:
        if (run := self._runs.pop(node, None)) is None:
            return None
        pop_node_mode()
        if whole_nodes.is_whole_node(node):
            results = self._leave_whole_node(node, run, results)
        elif run.mode.context.is_custom:
            self._leave_custom(node, run, results)
        if torch.is_grad_enabled():
            for result in results:
                if result is not None:
                    track_masks(result, self.store)
        run.mode.start()  # The engine has yet to add the results to those of other nodes.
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

    def _receive(self, gradient: Tensor, sender: MaskMode | None) -> MaskInfo:
        """The info of a gradient that arrives at a node. If the store has none, something replaced the tensor."""
        info = self.store.read(gradient)
        if info is not None and info is not UNKNOWN:
            if info.is_gradient:
                return info
            info = info._replace(is_gradient=True)
        elif sender is not None and sender.has_masks and not sender.context.is_custom:
            name = sender.context.node.name()
            info = MaskInfo(
                lost_at=f"a tensor hook before {name}, or another use of that tensor outside the masks"
            )
        else:
            info = MaskInfo()
        self.store.note(gradient, info, version(gradient))
        return info

    def _leave_custom(self, node: Node, run: _NodeRun, results: Gradients) -> None:
        """A Function may compute where the dispatcher cannot see, so its masks are checked."""
        lost_at = next((info.lost_at for info in run.infos if info.lost_at), None)
        if is_compiled_node(node):
            lost_at = "a region compiled by torch.compile (use gv.branch inside it, or run it eagerly)"
        elif any(info.used is not None for info in run.infos):
            lost_at = lost_at or node.name()
        for result in _plain(results):
            info = self.store.read(result)
            if info is None or info is UNKNOWN or not info.is_gradient or is_compiled_node(node):
                may_mask = not result.all()
                info = MaskInfo(lost_at=lost_at or (node.name() if may_mask else None))
            elif info.used is not None:
                if not is_finite(result) and not result.masked_fill(info.used, 0).isfinite().all():
                    self.warn(node.name())
                info = info.widened(result.detach() != 0)
            self.store.note(result, info, version(result))
            if info.lost_at and not is_finite(result):
                self.warn(info.lost_at)

    def _leave_whole_node(self, node: Node, run: _NodeRun, results: Gradients) -> Gradients:
        (gradient,), (result,) = run.gradients, results
        if gradient is None or result is None or storage_of(result) is None or len(run.infos) != 1:
            return results
        result, info = whole_nodes.follow(node, gradient, run.infos[0], result)
        self.store.note(result, info, version(result))
        if info.lost_at and not is_finite(result):
            self.warn(info.lost_at)
        return (result,)


def _hook_before(node: Node) -> None:
    # The hook stays for the life of the node, holds nothing, and does nothing in a pass that does not expect it.
    if _BEFORE not in (metadata := node.metadata):
        metadata[_BEFORE] = True
        user_hooks.register_ours(node.register_prehook, _before)


@skipped_by_dynamo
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
    root = node.metadata.get(_ROOT)
    this = _passes.get(running_pass())
    if root is None and (this is None or node not in this.expected):
        return
    inherited = pop_node_mode()
    if this is None:
        outer: Any = inherited.owner if isinstance(inherited, MaskMode) else _passes.get(root.made_in_pass)
        this = BackwardPass.running(outer)
    if root is not None:
        this.adopt(root.earlier)
        if root.loss is not None:
            this.losses.append(root.loss)
        this.expected.pop(node, None)  # A root's gradient comes from outside the masks, and has none.
    this.enter(node, gradients)


@skipped_by_dynamo
def _after(results: Gradients, _: Gradients) -> Gradients | None:
    this = _passes.get(running_pass())
    return this.leave(running_node(), results) if this else None


def _plain(gradients: Gradients) -> Iterator[Tensor]:
    for gradient in gradients:
        if gradient is not None:
            yield from (plain for plain in plain_tensors(gradient) if storage_of(plain) is not None)
