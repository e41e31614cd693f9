"""Starts a `MaskMode` for each autograd node upstream of a *root*: a result of `where` or `respect_masks`.

When a node is about to run, its pre-hook hooks its *sources*: the nodes in its `next_functions`, to which it sends
gradients. Most nodes can do without the mode, and many without the hook (shortcuts.py).
"""

import functools
import threading
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.backward import pop_node_mode, running_node, running_pass, when_pass_ends
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.nodes import Gradients, Node, hold_sources, is_compiled_node
from gradvalve._torch.tensors import storage_of, transform_levels, version
from gradvalve._torch.weak import WeakValues
from gradvalve.kernels import capture
from gradvalve.masks import lost, shortcuts, user_hooks, whole_nodes
from gradvalve.masks.lost import Sender
from gradvalve.masks.mode import MaskMode
from gradvalve.masks.node_hooks import add_posthook, add_prehook
from gradvalve.masks.nodes import only_aliases
from gradvalve.masks.store import UNKNOWN, MaskInfo, MaskStore, first_lost_at
from gradvalve.masks.unwatched import SumsMode
from gradvalve.masks.usage import is_finite, is_number
from gradvalve.masks.wholly_used import Edge, WhollyUsed

_ROOT, _HANDLER = "gradvalve.root", "gradvalve.handler"
# The node has run in a tracked pass with create_graph=True. The value is its `_later_root`.
_RECORDED = "gradvalve.recorded"
_passes: "WeakValues[BackwardPass]" = WeakValues()  # By graph task id.


class _Root(NamedTuple):
    """What a root's node has in its metadata."""

    pass_type: "type[BackwardPass]"
    earlier: MaskStore | None
    made_in_pass: int
    loss: Tensor | None
    device: torch.device


class _NodeRun(NamedTuple):
    mode: MaskMode
    gradients: Gradients
    infos: list[MaskInfo]


class NodeHandler(Protocol):
    """Follows masks through a node by its own means, as a region of the compile backend does."""

    def receive(self, owner: "BackwardPass", node: Node, gradients: Gradients) -> None: ...

    def hand_on(
        self, owner: "BackwardPass", node: Node, results: Gradients, lost_at: str | None
    ) -> Gradients: ...


def track_masks(
    tensor: Tensor,
    earlier: MaskStore | None = None,
    *,
    loss: Tensor | None = None,
    pass_type: "type[BackwardPass] | None" = None,
) -> None:
    """Makes every backward pass through `tensor` respect the masks in its node and upstream of it.

    Under create_graph=True, `earlier` has the masks of the gradients that this part of the graph was built from.
    """
    features.MASKS.require()
    if earlier is None:
        user_hooks.update_count()
    if loss is not None:
        loss = loss.detach() if is_number(loss.numel(), 1) and storage_of(loss) is not None else None
    root = _Root(pass_type or BackwardPass, earlier, running_pass(), loss, tensor.device)
    for level in transform_levels(tensor):
        node: Node = level.grad_fn
        if node is not None:
            hold_sources(node)
            node.metadata[_ROOT] = root
            add_prehook(node, _prehook)
    if earlier is None and pass_type is None and (outer := running_node()) is not None:
        # `outer` is a reentrant checkpoint, which sends its sources the results of a pass through this root.
        BackwardPass.running().expect_sources(outer)


def delegate(node: Node, handler: NodeHandler) -> None:
    """Leaves the masks of a node to its handler. The node runs without a mode."""
    node.metadata[_HANDLER] = handler
    add_posthook(node, _posthook)


class BackwardPass:
    """The masks of one backward pass. Only the engine's callback holds it, so it is freed when the pass ends."""

    mode_type, store_type = MaskMode, MaskStore

    def __init__(self, outer: "BackwardPass | None") -> None:
        if type(outer) is not type(self):  # A checkpoint may compile inside a backward pass.
            outer = None
        self.is_nested = outer is not None
        self.store: MaskStore = outer.store if outer else self.store_type()
        self.losses: list[Tensor] = outer.losses if outer else []
        self._warned: set[str] = outer._warned if outer else set()
        self._merged: set[MaskStore] = outer._merged if outer else {self.store}
        # Whether it differentiates gradients that a tracked pass with create_graph=True made.
        self.has_earlier_passes = len(self._merged) > 1
        # The nodes that are still to run, each with the last node that sent it a gradient.
        self.expected: dict[Node, Sender | None] = {}
        self.has_repaired = False  # Whether a mode has met a result that is not finite.
        self.captured_on: torch.device | None = None  # Where a CUDA graph is being captured, if anywhere.
        self.wholly_used = WhollyUsed()
        self._runs: dict[Node, _NodeRun] = {}
        # Each thread's latest mode, kept alive: torch 2.9 crashes if Dynamo suspends one that only C++ holds.
        self._latest_modes: dict[int, MaskMode | SumsMode] = {}

    @classmethod
    def running(cls, outer: "BackwardPass | None" = None) -> "BackwardPass":
        current = _passes.get(running_pass())
        if current is None:
            _passes.set(running_pass(), current := cls(outer))
            when_pass_ends(current._end)
        return current

    def _end(self) -> None:
        self.expected.clear()
        self.wholly_used = WhollyUsed()
        self._latest_modes.clear()

    def expect(self, node: Node, sender: Sender | None, *, is_unwatched: bool = False) -> None:
        """A node stays expected until its pre-hook runs or, if it is to have no mode, until its post-hook does."""
        self.expected[node] = sender
        if is_unwatched:
            add_posthook(node, _posthook)
        else:
            add_prehook(node, _prehook)

    def expect_sources(self, node: Node, sender: Sender | None = None) -> None:
        for edge in hold_sources(node):
            source, is_settled = edge[0], edge in self.wholly_used.infos
            if source is not None and not is_settled and (self.is_nested or source.next_functions):
                self.expect(source, sender)

    def tracks(self, node: Node) -> bool:
        """A loss on a gradient may also use the value that was differentiated, without the root that wrapped it."""
        return node in self.expected or (self.has_earlier_passes and _RECORDED in node.metadata)

    def nested_mode(self, node: Node) -> MaskMode:
        """The mode for the first node of a pass that one of this pass's nodes has started."""
        inner = self.running(self)
        inner.expect_sources(node)
        return self.mode_type(node, inner)

    def loss_is_finite(self) -> Tensor | None:
        """None if `respect_masks` was given no scalar."""
        finite = [loss.isfinite().reshape(()) for loss in self.losses]
        return functools.reduce(torch.logical_and, finite) if finite else None

    def start_root(self, node: Node, root: _Root) -> None:
        if capture.is_capturing(root.device):
            self.captured_on = root.device
        if root.earlier is not None and root.earlier not in self._merged:
            self._merged.add(root.earlier)
            self.store.merge(root.earlier)
            self.has_earlier_passes = True
        if root.loss is not None:
            self.losses.append(root.loss)
        # Its gradient may come from nodes without a mode, so a missing mask deserves no warning.
        self.expected.pop(node, None)

    def enter(self, node: Node, gradients: Gradients) -> None:
        sender = self.expected.pop(node, None)
        if self.captured_on is not None:
            if _HANDLER not in node.metadata and not only_aliases(node, gradients):
                lost.refuse_capture(self.captured_on, node)
        elif not self.is_nested and shortcuts.take(self, node, gradients, sender):
            return
        # A source that is already expected has a gradient waiting, which the engine adds this one to.
        needs_no_mode = only_aliases(node, gradients) and node.next_functions[0][0] not in self.expected
        if needs_no_mode and not torch.is_grad_enabled() and (node, 0) not in self.wholly_used.infos:
            self.expect_sources(node, sender)
        else:
            self.watch(node, gradients, sender)

    def watch_sums(self, node: Node, masked: list[Tensor]) -> None:
        mode = self._latest_modes[threading.get_ident()] = SumsMode(node, self, masked)
        mode.start()

    def watch(self, node: Node, gradients: Gradients, sender: Sender | None) -> None:
        """Starts the node's mode, or arranges for what takes its place."""
        mode = self._latest_modes[threading.get_ident()] = MaskMode(node, self)
        self.expect_sources(node, mode)
        infos = [
            self._receive(tensor, sender, (node, slot))
            for slot, gradient in enumerate(gradients)
            for tensor in lost.inner_tensors((gradient,))
        ]
        if (handler := node.metadata.get(_HANDLER)) is not None:
            self._runs[node] = _NodeRun(mode, (), infos)  # Without the gradients, which the node frees early.
            handler.receive(self, node, gradients)
            return
        mode.has_masks = any(info.used is not None for info in infos)
        if mode.has_masks and user_hooks.may_precede(node):
            infos = list(map(self.store.verified, lost.inner_tensors(gradients), infos))
        is_custom = mode.context.is_custom
        runs_without_mode = is_compiled_node(node) if is_custom else whole_nodes.is_whole_node(node)
        if runs_without_mode or is_custom or torch.is_grad_enabled() or lost.has_sparse(gradients):
            self._call_leave_after(node, mode, gradients, infos)
        if not runs_without_mode:
            mode.start()

    def _call_leave_after(
        self, node: Node, mode: MaskMode, gradients: Gradients, infos: list[MaskInfo]
    ) -> None:
        self._runs[node] = _NodeRun(mode, gradients, infos)
        add_posthook(node, _posthook)

    def leave(self, node: Node, gradients: Gradients, results: Gradients) -> Gradients | None:
        if node in self.expected:
            return shortcuts.leave(self, node, gradients[0], self.expected.pop(node), results)
        if (run := self._runs.pop(node, None)) is None:
            return None
        pop_node_mode()
        if (handler := node.metadata.get(_HANDLER)) is not None:
            results = handler.hand_on(self, node, results, first_lost_at(run.infos))
        elif whole_nodes.is_whole_node(node):
            results = self._leave_whole_node(node, run, results)
        elif run.mode.context.is_custom:
            self._leave_custom(node, run, results)
        elif lost.has_sparse(run.gradients):
            lost.after_sparse(self, node, results)
        if torch.is_grad_enabled():
            node.metadata[_RECORDED] = _later_root(run)
            user_hooks.note_thread()
            for result in results:
                if result is not None:
                    track_masks(result, self.store, pass_type=type(self))
        run.mode.start()  # The engine has yet to add the results to those of other nodes.
        return results

    def warn(self, lost_at: str) -> None:
        if lost_at not in self._warned:
            self._warned.add(lost_at)
            lost.warn(lost_at)

    def info_of(self, gradient: Tensor, sender: Sender | None, edge: Edge | None) -> MaskInfo:
        """The info of a gradient that arrives at a node. If the store has none, something replaced the tensor."""
        if edge in self.wholly_used.infos:
            return self.wholly_used.infos[edge]
        info = self.store.read(gradient)
        if info is not None and info is not UNKNOWN:
            return info if info.is_gradient else info._replace(is_gradient=True)
        return lost.after_replacement(sender, self.has_earlier_passes)

    def _receive(self, gradient: Tensor, sender: Sender | None, edge: Edge | None = None) -> MaskInfo:
        info = self.info_of(gradient, sender, edge)
        # Another node may be given the same tensor and need its mask. In inference mode that could be out of date.
        if edge in self.wholly_used.infos and not gradient.is_inference():
            stored = self.info_of(gradient, None, None)
            info = info if stored.used is None else stored
        self.store.write(gradient, info, version(gradient))
        return info

    def _leave_custom(self, node: Node, run: _NodeRun, results: Gradients) -> None:
        lost.after_custom(self, node, run.infos, results)

    def _leave_whole_node(self, node: Node, run: _NodeRun, results: Gradients) -> Gradients:
        (gradient,), (result,) = run.gradients, results
        if gradient is None or result is None or storage_of(result) is None or len(run.infos) != 1:
            return results
        result, info = whole_nodes.repair(node, gradient, run.infos[0], result)
        self.store_result(result, info)
        return (result,)

    def store_result(self, result: Tensor, info: MaskInfo) -> None:
        self.store.write(result, info, version(result))
        if info.lost_at and not is_finite(result):
            self.warn(info.lost_at)


def _later_root(run: _NodeRun) -> _Root | None:
    """On an accelerator, a node that has run with create_graph=True starts tracking in any later pass.

    The engine runs the newest node first, but each thread counts its own. So the nodes that a device's thread has
    recorded may run after this one, too late to show that the pass differentiates a gradient.
    """
    device = next((x.device for x in run.gradients if x is not None and not x.is_cpu), None)
    return (
        None if device is None or run.mode.context.is_traced else _Root(BackwardPass, None, -1, None, device)
    )


@skipped_by_dynamo
def _prehook(gradients: Gradients) -> None:
    node = running_node()
    if node is None:
        lost.warn_of_compiled_autograd()
        return
    root = node.metadata.get(_ROOT)
    current = _passes.get(running_pass())
    is_left_out = root is None and (current is None or not current.tracks(node))
    if is_left_out and (root := node.metadata.get(_RECORDED)) is None:
        return
    inherited = pop_node_mode()
    if current is None:
        outer: Any = inherited.owner if isinstance(inherited, MaskMode) else _passes.get(root.made_in_pass)
        current = root.pass_type.running(outer)
    if root is not None:
        current.start_root(node, root)
    current.enter(node, gradients)


@skipped_by_dynamo
def _posthook(results: Gradients, gradients: Gradients) -> Gradients | None:
    current = _passes.get(running_pass())
    return current.leave(running_node(), gradients, results) if current else None
