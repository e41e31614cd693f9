"""PyTorch's registry of container types."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree


def open_registered(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a registered container and a function that puts new ones back, or None."""
    if type(node) not in _pytree.SUPPORTED_NODES:
        return None
    definition = _pytree.SUPPORTED_NODES[type(node)]
    children, context = definition.flatten_fn(node)
    return list(children), lambda new: definition.unflatten_fn(new, context)
