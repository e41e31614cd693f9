"""Which elements of which weights a tensor was computed from, a few operations back."""

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.backward import can_run_again, result_count
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import node_of

_MOST_NODES = 64
_BIAS_POSITIONS = {"Addmm": 0, "Linear": 2}
_SELECTING = (nodes.MOVES - nodes.JOINS - {"ToCopy"}) | {"Embedding"}


@torch.no_grad()
def elements_behind(tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each leaf with a boolean mask. A linear layer ends the search, and its bias stands for it.

    Indexing is followed exactly. Any other operation is taken to use all of its inputs.
    """
    if (start := node_of(tensor)) is None:
        return [(tensor, torch.ones_like(tensor, dtype=torch.bool))]
    masks: dict[Node, Tensor] = {}
    # Each node, which of its results is used, and where that is nonzero; None stands for everywhere.
    waiting: list[tuple[Node, int, Tensor | None]] = [(start, tensor.output_nr, None)]
    for count, (node, position, used) in enumerate(waiting):
        if count >= _MOST_NODES:
            return []
        kind, sources = nodes.kind_of(node), nodes.hold_sources(node)
        if kind == nodes.LEAF:
            leaf = node.variable
            mask = torch.ones_like(leaf, dtype=torch.bool) if used is None else used.to_dense() != 0
            masks[node] = masks.get(node, mask) | mask
        elif kind in _BIAS_POSITIONS:
            if (bias := sources[_BIAS_POSITIONS[kind]][0]) is not None and nodes.kind_of(bias) == nodes.LEAF:
                waiting.append((bias, 0, None if used is None else used.sum_to_size(bias.variable.shape)))
        elif kind in _SELECTING and can_run_again(node):
            waiting.append((*sources[0], _selected(node, position, used, tensor)))
        else:
            waiting += [(source, index, None) for source, index in sources if source is not None]
    return [(node.variable, mask) for node, mask in masks.items()]


def _selected(node: Node, position: int, used: Tensor | None, like: Tensor) -> Tensor | None:
    """Runs the node's backward on ones, which shows the elements that its forward took. No hook runs."""
    given: list[Tensor | None] = [None] * result_count(node)
    given[position] = like.new_ones(nodes.result_shape(node, position)) if used is None else used
    try:
        result = node(*given)
    except RuntimeError:  # Its graph has been freed.
        return None
    return result[0] if isinstance(result, tuple) else result
