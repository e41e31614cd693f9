"""Follows a dimension of a tensor through autograd nodes: reshapes, transposes, reductions along others.

An operation *keeps* an axis if its result at each index along it depends only on its input at that index. A node
that is not in these tables keeps none, so they can only be too cautious.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gradvalve._torch.backward import Node, saved, saved_dims
from gradvalve.masks.nodes import kind_of

# Element-wise, though PyTorch does not tag them so, or not in every release.
_UNTAGGED = {"Alias", "Celu", "Clone", "Complex", "Conj", "CopyBackwards", "Elu", "Expand", "Fill"}
_UNTAGGED |= {"Gelu", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyRelu", "LogSigmoid", "Mish"}
_UNTAGGED |= {"MaskedFill", "NativeDropout", "NegView", "Polar", "PreluKernel", "RreluWithNoise", "Rsub"}
_UNTAGGED |= {
    "RreluWithNoiseFunctional",
    "Softplus",
    "Softshrink",
    "Threshold",
    "ToCopy",
    "Tril",
    "Triu",
    "Zero",
}
_UNTAGGED |= {"FakeQuantizePerTensorAffineCachemask", "FakeQuantizePerTensorAffineCachemaskTensorQparams"}
_UNTAGGED |= {"FakeQuantizePerChannelAffineCachemask"}
# Element-wise with reduction="none".
_LOSSES = {"MseLoss", "HuberLoss", "SmoothL1Loss", "SoftMarginLoss"}
_LOSSES |= {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
# These write into their first input, whose other elements stay where they are.
_WRITES = {"IndexPut", "IndexPutImpl", "IndexFill", "IndexAdd", "IndexCopy", "MaskedScatter", "Put"}
_WRITES |= {"Scatter", "ScatterAdd", "SliceScatter", "SelectScatter"}
# Their operators have an element-wise overload, whose node is called otherwise.
_REDUCTIONS = {"Max", "Min"}
_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_ALONG_DIMS = {"Sum", "Mean", "Nansum", "Prod", "Amax", "Amin", "Var", "Std", "Logsumexp", *_REDUCTIONS}
_ALONG_DIMS |= {"Norm", "LinalgVectorNorm", "LinalgCross", "Softmax", "LogSoftmax", "Cumsum", "Cumprod"}
_ALONG_DIMS |= {"Median", "Roll", "Flip", "Sort", "Topk", "Select", "Slice", "Cat", "Unbind", "Split"}
_ALONG_DIMS |= {"SplitWithSizes"}
# For each factor of a product, where its dimensions are in the result.
_FACTORS: dict[str, tuple[Sequence[int | None], ...]] = {
    "Dot": ([None], [None]),
    "Mv": ([0, None], [None]),
    "Mm": ([0, None], [None, 1]),
    "Bmm": ([0, 1, None], [0, None, 2]),
}
_SUMS_OF_PRODUCTS = {"Addmv": "Mv", "Addmm": "Mm", "Baddbmm": "Bmm"}

Shape = tuple[int, ...]
# For each dimension of an input, the dimension of the result that keeps it, if one does.
Targets = Sequence[int | None]


class Axis(NamedTuple):
    """`stride` counts elements in row-major order, whatever the memory format, so a reshape changes no axis."""

    size: int
    stride: int


def axes_of(shape: Shape, dims: Iterable[int]) -> list[Axis]:
    return [Axis(shape[dim], _stride(shape, dim % len(shape))) for dim in dims]


def is_elementwise(node: Node) -> bool:
    """gradvalve's own Functions say so themselves."""
    if (kind := kind_of(node)) in _LOSSES:
        return saved(node, "reduction") == 0
    return _is_elementwise_kind(kind) if kind else getattr(node, "is_elementwise", False)


@functools.cache
def _is_elementwise_kind(kind: str) -> bool:
    operator = getattr(torch.ops.aten, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower(), None)
    overloads = [] if operator is None or kind in _REDUCTIONS else operator.overloads()
    return kind in _UNTAGGED or any(torch.Tag.pointwise in getattr(operator, name).tags for name in overloads)


def is_reshape(node: Node) -> bool:
    return kind_of(node) in _RESHAPES


def targets(node: Node, position: int, shape: Shape, result: Shape) -> Targets | None:
    """For the node's input at `position`, which has this shape. None if the operation is not recognised."""
    kind, rank = kind_of(node), len(shape)
    if kind in _SUMS_OF_PRODUCTS and position:
        kind, position = _SUMS_OF_PRODUCTS[kind], position - 1
    if is_elementwise(node) or kind in _SUMS_OF_PRODUCTS or (kind in _WRITES and position == 0):
        return broadcast_targets(shape, result)
    if kind in _FACTORS:
        return _FACTORS[kind][position]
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
    if kind in _ALONG_DIMS or kind in _LOSSES:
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
