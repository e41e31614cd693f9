"""Tells whether a hook of the user's may have run on a gradient.

A hook can write through `.data` or NumPy, which changes no version counter, so an element marked unused may no longer
be zero. Checking that costs a pass over the gradient, so it is done only where there may be a hook. A node does not
show its hooks, but PyTorch counts all that Python registers, and a node can only be hooked after it was made.
"""

import threading
from collections.abc import Callable
from typing import Any

from gradvalve._torch.backward import hooks_registered
from gradvalve._torch.nodes import Node, next_node_number, number_of


class _Count:
    ours = 0  # Hooks that this package has registered.
    others = 0  # All the rest, when `update_count` last looked.
    newest_node = 0  # The number of the next node, when `update_count` last found more of those.
    thread: int | None = None  # The thread that last called `note_thread`.
    has_many_threads = False


def register_ours(register: Callable[[Any], object], hook: Callable[..., Any]) -> None:
    register(hook)
    _Count.ours += 1


def note_thread() -> None:
    """Call it where nodes are made: each thread numbers its own separately."""
    _Count.has_many_threads |= _Count.thread not in (None, threading.get_ident())
    _Count.thread = threading.get_ident()


def update_count() -> None:
    """Call it in the forward pass."""
    note_thread()
    if (others := hooks_registered() - _Count.ours) != _Count.others:
        _Count.newest_node, _Count.others = next_node_number(), others


def may_precede(node: Node) -> bool:
    """Whether a hook may lie on this node or on one downstream of it."""
    if hooks_registered() - _Count.ours != _Count.others:
        return True
    return _Count.others > 0 if _Count.has_many_threads else number_of(node) < _Count.newest_node
