"""Takes the nodes of a backward pass that can do without a dispatch mode, which costs far more than a small kernel.

Those that neither receive a mask nor make one need nothing (wholly_used.py), nor do those whose masks cannot matter
(slopes.py). Many others run as they are, and have their results checked (unwatched.py).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradvalve._torch.nodes import Gradients, Node, hold_sources, kind_of
from gradvalve._torch.tensors import derivatives_are_transformed, dispatch_mode_active, is_plain, version
from gradvalve.masks import user_hooks
from gradvalve.masks.call import UnsupportedError
from gradvalve.masks.lost import Sender
from gradvalve.masks.node_hooks import has_prehook
from gradvalve.masks.store import MaskInfo, MaskStore
from gradvalve.masks.unwatched import UnwatchedRun, run_again, suits, suits_on_device
from gradvalve.masks.usage import has_nonfinite
from gradvalve.masks.wholly_used import Edge, WhollyUsed, makes_no_mask


class Owner(Protocol):
    """What is needed of the `BackwardPass`, which cannot be imported without a cycle."""

    store: MaskStore
    wholly_used: WhollyUsed
    has_earlier_passes: bool
    has_repaired: bool

    def expect(self, node: Node, sender: Sender | None, *, is_unwatched: bool) -> None: ...

    def info_of(self, gradient: Tensor, sender: Sender | None, edge: Edge) -> MaskInfo: ...

    def watch(self, node: Node, gradients: Gradients, sender: Sender | None) -> None: ...

    def watch_sums(self, node: Node, masked: list[Tensor]) -> None: ...


@dataclass(slots=True)
class _Sent:
    """The `Sender` of a masked gradient. It holds no tensor, since its source may run much later."""

    node: Node
    has_masks: bool = True


def are_possible(gradients: Gradients) -> bool:
    """Under create_graph the next pass needs what a mode records, and a subclass may send its mask to other ranks."""
    if torch.is_grad_enabled() or dispatch_mode_active() or derivatives_are_transformed():
        return False
    return all(x is None or (is_plain(x) and x.numel()) for x in gradients)


def take(owner: Owner, node: Node, gradients: Gradients, sender: Sender | None) -> bool:
    """For a node that is about to run. False if it needs a mode."""
    if not are_possible(gradients):
        return False
    if _skip(owner, node, gradients, sender):
        return True
    if gradients[0] is None or not (_suits if gradients[0].is_cpu else _suits_on_device)(owner, node):
        return False
    owner.expect(node, sender, is_unwatched=True)
    return True


def leave(
    owner: Owner, node: Node, gradient: Tensor | None, sender: Sender | None, results: Gradients
) -> Gradients | None:
    """For a node that has run without a mode. Returns its new results, if it had to run again under one."""
    masked = None if gradient is None else _finish(owner, node, gradient, sender, results)
    if masked is None:
        owner.watch(node, (gradient,), sender)
        return None if gradient is None else run_again(node, gradient, results)
    if masked:
        owner.watch_sums(node, masked)
    return None


def _skip(owner: Owner, node: Node, gradients: Gradients, sender: Sender | None) -> bool:
    """Whether the node needs no more attention. If so, its sources have been seen to."""
    kind, edges = kind_of(node), hold_sources(node)
    is_whole, lost_at = True, None
    for slot, gradient in enumerate(gradients):
        if gradient is None:
            is_whole = False
        else:
            info = owner.info_of(gradient, sender, (node, slot))
            is_whole, lost_at = is_whole and info.used is None, lost_at or info.lost_at
    wholly_used, only_linear = owner.wholly_used, _only_linear(owner, lost_at)
    passes_on = makes_no_mask(node, kind, edges, only_linear=only_linear)
    if lost_at:
        can_skip = is_whole and passes_on and not has_nonfinite(list(gradients))
    elif passes_on and is_whole:
        can_skip = True
    else:
        can_skip = wholly_used.makes_unread_masks(kind, edges) or (
            passes_on and wholly_used.slopes.are_finite_from(node)
        )
    on_cpu = all(x is None or x.is_cpu for x in gradients)
    can_skip = can_skip or (not on_cpu and not lost_at and wholly_used.slopes.cancels_nothing(node))
    if not can_skip or all(x is None for x in gradients):
        return False
    _send_whole(owner, edges, lost_at, on_cpu=on_cpu)
    return True


def _finish(
    owner: Owner, node: Node, gradient: Tensor, sender: Sender | None, results: Gradients
) -> list[Tensor] | None:
    """Repairs the results and hands on their masks. Returns those that have one, or None if that takes a mode."""
    if not is_plain(gradient) or user_hooks.may_precede(node):
        return None
    info = owner.info_of(gradient, sender, (node, 0))
    edges, wholly_used, whole, masked = hold_sources(node), owner.wholly_used, [], []
    if not gradient.is_cpu:
        if any(map(wholly_used.needs_mask, edges)) or has_nonfinite(list(results)):
            return None
        sent = [edge for edge, result in zip(edges, results, strict=True) if result is not None]
        _send_whole(owner, sent, info.lost_at, on_cpu=False)
        return []
    run = UnwatchedRun(node, gradient, info, owner.store, is_first_order=not owner.has_earlier_passes)
    try:
        for position, (edge, result) in enumerate(zip(edges, results, strict=True)):
            if result is None:
                continue
            run.repair(position, result)
            if wholly_used.needs_mask(edge) and (found := run.info_of(position, result)).used is not None:
                masked.append((edge[0], result, found))
            elif edge not in wholly_used.infos:
                whole.append(edge)
    except UnsupportedError:
        return None
    if whole:
        _send_whole(owner, whole, info.lost_at, on_cpu=True)
    for source, result, found in masked:
        owner.store.write(result, found, version(result))
        _expect(owner, source, _Sent(node), on_cpu=True)
    return [result for _, result, _ in masked]


def _send_whole(owner: Owner, edges: Iterable[Edge], lost_at: str | None, *, on_cpu: bool) -> None:
    info = MaskInfo(lost_at=lost_at)
    for node in owner.wholly_used.add(edges, info, only_linear=_only_linear(owner, lost_at)):
        _expect(owner, node, None, on_cpu=on_cpu)


def _expect(owner: Owner, node: Node, sender: Sender | None, *, on_cpu: bool) -> None:
    owner.expect(node, sender, is_unwatched=on_cpu and not has_prehook(node) and _suits(owner, node))


def _suits(owner: Owner, node: Node) -> bool:
    return suits(node, owner.wholly_used, has_repaired=owner.has_repaired)


def _suits_on_device(owner: Owner, node: Node) -> bool:
    return suits_on_device(node, owner.wholly_used)


def _only_linear(owner: Owner, lost_at: str | None) -> bool:
    """After a lost mask a NaN must be noticed, and in a second-order pass a saved tensor may have a mask."""
    return lost_at is not None or owner.has_earlier_passes
