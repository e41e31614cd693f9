"""Keeps a chain's state in line with its weights, which users reshape, convert and load."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve.kernels.program import in_same_order
from gradvalve.optim.parameters import describe
from gradvalve.rules import shards

_gradient_of = operator.attrgetter("grad")


def match_state(optimizer: Optimizer, weights: list[Tensor], keys: list[str]) -> None:
    """Refuses state of another shape than its weight, and gives it the weight's order in memory.

    A checkpoint keeps its own strides, and the fused kernel takes only tensors that agree in theirs. This runs at
    every step, so its loops stay in C.
    """
    _refuse_other_shapes(optimizer, weights, list(map(_gradient_of, weights)), "gradient")
    states = list(map(optimizer.state.get, weights, itertools.repeat({})))
    are_contiguous = all(map(Tensor.is_contiguous, weights))
    for key in keys:
        found: list[Any] = list(map(dict.get, states, itertools.repeat(key)))
        if type(None) in set(map(type, found)):
            found = [
                weight if tensor is None else tensor for weight, tensor in zip(weights, found, strict=True)
            ]
        _refuse_other_shapes(optimizer, weights, found, repr(key))
        if not (are_contiguous and all(map(Tensor.is_contiguous, found))):
            for state, weight, tensor in zip(states, weights, found, strict=True):
                if _can_be_reordered(tensor, weight):
                    state[key] = torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor)


def _refuse_other_shapes(
    optimizer: Optimizer, weights: list[Tensor], tensors: list[Tensor], name: str
) -> None:
    if list(map(Tensor.size, tensors)) != list(map(Tensor.size, weights)):
        weight, tensor = next(
            pair for pair in zip(weights, tensors, strict=True) if pair[0].shape != pair[1].shape
        )
        raise ValueError(
            f"The {name} of {describe(optimizer, weight)} has shape {list(tensor.shape)}. After reshaping a "
            "parameter, set its grad to None and write del optimizer.state[parameter], or reshape those too."
        )


def _can_be_reordered(tensor: Tensor, weight: Tensor) -> bool:
    if weight.layout is not torch.strided or tensor.stride() == weight.stride() or shards.is_sharded(weight):
        return False
    # The weight must have no gaps.
    return in_same_order(weight, weight) and not in_same_order(tensor, weight)
