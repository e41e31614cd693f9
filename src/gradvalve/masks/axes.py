"""Follows a dimension of a tensor through autograd nodes: reshapes, transposes, reductions along others.

An operation *keeps* an axis if its result at each index along it depends only on its input at that index. A node
that is not in these tables keeps none, so they can only be too strict_mask.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Node, is_elementwise, kind_of, saved, saved_dims

Shape = tuple[int, ...]
# For each dimension of an input, the dimension of the result that keeps it, if one does.
Targets = Sequence[int | None]


class Axis(NamedTuple):
    """`stride` counts elements in row-major order, whatever the memory format, so a reshape changes no axis."""

    size: int
    stride: int


def axes_of(shape: Shape, dims: Iterable[int]) -> list[Axis]:
    return [Axis(shape[dim], _stride(shape, dim % len(shape))) for dim in dims]


def targets(node: Node, position: int, shape: Shape, result: Shape) -> Targets | None:
    """For the node's input at `position`, which has this shape. None if the operation is not recognised."""
    kind, rank = kind_of(node), len(shape)
    if kind in nodes.ADDED_PRODUCTS and position:
        kind, position = nodes.ADDED_PRODUCTS[kind], position - 1
    if is_elementwise(node) or kind in nodes.ADDED_PRODUCTS or (kind in nodes.SCATTERS and position == 0):
        return broadcast_targets(shape, result)
    if kind in nodes.MATRIX_PRODUCTS:
        return nodes.MATRIX_PRODUCTS[kind][position]
    if kind in ("ViewAsReal", "ViewAsComplex"):
        return leading_targets(rank, len(result))
    if kind == "NativeLayerNorm":
        return leading_targets(rank, rank - len(saved(node, "normalized_shape")))
    if kind == "T" or (kind == "Slice" and result == shape):
        return range(rank)[:: -1 if kind == "T" else 1]
    dims = [dim % max(rank + (kind == "Stack"), 1) for dim in saved_dims(node)]
    if kind == "Stack":
        return [dim + (dim >= dims[0]) for dim in range(rank)]
    if kind == "Permute":
        return [dims.index(dim) for dim in range(rank)]
    if kind == "Transpose":
        return [sum(dims) - dim if dim in dims else dim for dim in range(rank)]
    if kind in nodes.ALONG_DIMS or kind in nodes.LOSSES:
        kept = [dim for dim in range(rank) if dims and dim not in dims]
        order = kept if len(result) < rank else list(range(rank))
        return [order.index(dim) if dim in kept else None for dim in range(rank)]
    return None


def broadcast_targets(shape: Shape, result: Shape) -> Targets:
    return range(len(result) - len(shape), len(result))


def leading_targets(rank: int, count: int) -> Targets:
    return [dim if dim < count else None for dim in range(rank)]


def carried(axes: list[Axis], shape: Shape, result: Shape, places: Targets) -> list[Axis] | None:
    """The input's axes as they lie in the result, or None if one of them is not kept."""
    if shape == result and list(places) == list(range(len(shape))):
        return axes
    moved = []
    for size, stride in axes:
        for dim, place in enumerate(places):
            unit = _stride(shape, dim)
            is_within_dim = stride % unit == 0 and unit * shape[dim] % (stride * size) == 0
            if is_within_dim and place is not None and result[place] == shape[dim]:
                moved.append(Axis(size, stride // unit * _stride(result, place)))
                break
        else:
            return None
    return moved


def _stride(shape: Shape, dim: int) -> int:
    return math.prod(shape[dim + 1 :]) or 1
