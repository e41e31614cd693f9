"""PyTorch's registry of container types."""

from collections.abc import Callable
from typing import Any

import torch

from gradvalve._torch import features


def open_registered(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The children of a registered container and a function that puts new ones back, or None."""
    features.TREES.require()
    if type(node) not in torch.utils._pytree.SUPPORTED_NODES:
        return None
    definition = torch.utils._pytree.SUPPORTED_NODES[type(node)]
    children, context = definition.flatten_fn(node)
    return list(children), lambda new: definition.unflatten_fn(new, context)
