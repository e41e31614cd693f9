"""Reads from the autograd graph whether a function given to `branch` mixes elements.

A *row* is a run of elements along the trailing dimensions over which the condition is broadcast, or else one
element. All of a row takes the same side, so a function may mix within rows, as `x / x.norm(dim=-1, keepdim=True)`
does. A node that is not recognised counts as mixing, so the tables can only be too cautious.
"""

import enum
import functools
import math
import re
from typing import NamedTuple

import torch

from gradvalve._torch.backward import Node, hold_sources, is_made_since, result_shape, saved_dims
from gradvalve.masks.nodes import kind_of

# Element-wise, though PyTorch does not tag them so, or not in every release.
_UNTAGGED = {"Alias", "Celu", "Clone", "Complex", "Conj", "Copy", "Elu", "Expand", "Fill", "Gelu"}
_UNTAGGED |= {"Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyRelu", "LogSigmoid", "MaskedFill"}
_UNTAGGED |= {"Mish", "NativeDropout", "NegView", "Polar", "PreluKernel", "Rsub", "Softplus", "Softshrink"}
_UNTAGGED |= {"Threshold", "ToCopy"}
# Their operators have an element-wise overload, whose node is called otherwise.
_REDUCTIONS = {"Max", "Min"}
_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_ALONG_DIMS = {"Sum", "Mean", "Nansum", "Prod", "Amax", "Amin", "Var", "Std", "Logsumexp", *_REDUCTIONS}
_ALONG_DIMS |= {"Norm", "LinalgVectorNorm", "LinalgCross", "Softmax", "LogSoftmax", "Cumsum", "Cumprod"}
_ALONG_DIMS |= {
    "Roll",
    "Flip",
    "Sort",
    "Select",
    "Slice",
    "Cat",
    "Stack",
    "Unbind",
    "Split",
    "SplitWithSizes",
}
# Matrix products, each with the position of the factor whose rows become those of the result.
_LEFT_FACTOR = {"Mm": 0, "Mv": 0, "Addmm": 1}


class Mixing(enum.IntEnum):
    NONE = 0
    UNKNOWN = 1  # A custom Function lies on the way.
    ACROSS_ROWS = 2


class Source(NamedTuple):
    """How the operand behind a node was expanded to the common shape."""

    is_expanded: bool
    is_expanded_within_rows: bool


class Reading(NamedTuple):
    mixing: Mixing
    is_elementwise: bool
    captures_weights: bool
    misread: (
        str | None
    )  # An operation that would give another result on an operand that had not been expanded.


def read(root: Node, sources: dict[Node, Source], start: int, row_shape: tuple[int, ...]) -> Reading:
    """Follows the operands from `sources` to `root`, through the nodes numbered from `start` on."""
    nodes, captures_weights = _in_order(root, sources, start)
    # The nodes that depend on an operand; each is expanded if all that it was computed from is.
    reached = dict(sources)
    for node in nodes:
        inputs = [reached.get(source) for source, _ in node.next_functions]
        if known := [one for one in inputs if one is not None]:
            is_expanded = len(known) == len(inputs) and all(one.is_expanded for one in known)
            is_expanded &= _is_elementwise(node) or kind_of(node) in _RESHAPES
            reached[node] = Source(is_expanded, any(one.is_expanded_within_rows for one in known))
    nodes = [node for node in nodes if node in reached]
    if root not in reached or all(map(_is_elementwise, nodes)):
        return Reading(Mixing.NONE, True, captures_weights, None)
    first = next(source for source, _ in nodes[0].next_functions if source in sources)
    rows = math.prod(result_shape(first)) // max(math.prod(row_shape), 1)  # Under vmap, those of all samples.
    mixing, misread = Mixing.NONE, None
    for node in nodes:
        kind = kind_of(node)
        if not kind and not _is_elementwise(node):
            mixing = max(mixing, Mixing.UNKNOWN)
            continue
        for position, (source, number) in enumerate(node.next_functions):
            if source not in reached:
                continue
            shape = result_shape(source, number)
            keeps_rows = rows <= 1 or _keeps_rows(node, position, shape, rows)
            mixing = mixing if keeps_rows else Mixing.ACROSS_ROWS
            is_plain = _is_elementwise(node) or kind in _RESHAPES or kind in ("Stack", "Cat")
            is_alike = keeps_rows and not reached[source].is_expanded_within_rows
            if reached[source].is_expanded and not (
                is_plain or (is_alike and len(result_shape(node)) == len(shape))
            ):
                misread = misread or node.name()
    return Reading(mixing, False, captures_weights, misread)


def _in_order(root: Node, sources: dict[Node, Source], start: int) -> tuple[list[Node], bool]:
    """The function's own nodes, each after its inputs, and whether they lead to an older one."""
    ordered, seen, captures_weights = [], set(sources), False
    pending = [(root, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            if is_made_since(node, start):
                pending += [(node, True), *((source, False) for source, _ in hold_sources(node))]
            else:
                captures_weights = True
    return ordered, captures_weights


def _is_elementwise(node: Node) -> bool:
    """gradvalve's own Functions say so themselves."""
    return _is_elementwise_kind(kind) if (kind := kind_of(node)) else getattr(node, "is_elementwise", False)


@functools.cache
def _is_elementwise_kind(kind: str) -> bool:
    operator = getattr(torch.ops.aten, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower(), None)
    overloads = [] if operator is None or kind in _REDUCTIONS else operator.overloads()
    return kind in _UNTAGGED or any(torch.Tag.pointwise in getattr(operator, name).tags for name in overloads)


def _keeps_rows(node: Node, position: int, shape: tuple[int, ...], rows: int) -> bool:
    """Whether each row of the node's result depends on the same row alone of one input, which has this shape.

    Any tensor is taken as `rows` equal runs of its elements, so a reshape changes nothing.
    """
    kind, result = kind_of(node), result_shape(node)
    if kind in _RESHAPES or (kind == "Slice" and result == shape):
        return True
    # The fewest leading dimensions that tell which row an element is in.
    leading = next((n for n in range(len(shape) + 1) if math.prod(shape[:n]) % rows == 0), None)
    if leading is None or result[:leading] != shape[:leading]:
        return False
    if _is_elementwise(node):
        return len(result) == len(shape)
    if kind in _ALONG_DIMS:
        rank, dims = len(shape) + (kind == "Stack"), saved_dims(node)
        return bool(dims) and all(dim % rank >= leading for dim in dims)
    return _LEFT_FACTOR.get(kind) == position and leading == 1
