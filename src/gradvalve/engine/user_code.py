"""Calls a user's rule, and checks what a user's rule or step has returned."""

from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch.amp import autocast_off
from gradvalve._torch.tensors import version
from gradvalve.engine import shards
from gradvalve.engine.context import Context
from gradvalve.engine.flow import Flow
from gradvalve.kernels.numerics import differs, stacked


def run_without_copies(rule: Any, flow: Flow, context: Context) -> bool:
    given = [tensor.to_dense() if tensor.is_sparse else tensor for tensor in flow.tensors()]
    versions = list(map(version, given))
    with autocast_off(given[0]):
        returned = rule.apply(list(given), context)
    is_same = isinstance(returned, (list, tuple)) and list(map(id, returned)) == list(map(id, given))
    if list(map(version, given)) != versions or not (is_same or returned is None):
        raise RuntimeError(
            f"{type(rule).__name__} declares reads_only, but it has changed its tensors or returned others. "
            "Return those that it was given, or remove reads_only."
        )
    return False


def run_on_copies(rule: Any, flow: Flow, context: Context) -> Tensor:
    flow.densify()
    given = flow.tensors()
    # A gradient may be shared with another branch of the graph, and the user's code may write to it.
    copies = [tensor.clone() for tensor in given]
    with autocast_off(given[0]):
        leaves = checked_leaves(rule, given, rule.apply(copies, context))
    results = [checked_result(rule, x, leaf).to(x.dtype) for x, leaf in zip(given, leaves, strict=True)]
    changes = [differs(shards.local(a), shards.local(b)).any() for a, b in zip(given, results, strict=True)]
    flow.restart(results)
    return stacked(changes).any()


def checked_leaves(rule: Any, given: Any, returned: Any) -> list[Any]:
    """The leaves of what the rule returned, which must have the structure and the shapes of what it was given."""
    if (leaves := trees.matching_leaves(given, returned)) is None:
        raise ValueError(
            f"{rule!r} was given {trees.describe(given)} but returned {trees.describe(returned)}. "
            "Return the same structure and shapes; gv.each(function) lifts a function of one tensor."
        )
    return leaves


def checked_result(author: object, given: Tensor, result: Tensor) -> Tensor:
    """What a user's rule or step returned, sharded like what it was given."""
    if not trees.is_differentiable(result) or _kind(result) != _kind(given):
        raise TypeError(
            f"{author!r} was given a {_kind(given)} tensor of {given.dtype} and returned a "
            f"{_kind(result)} one of {result.dtype}. Return the same kind, as with result.to(given)."
        )
    return shards.placed_like(given, result)


def _kind(tensor: Tensor) -> str:
    words = ["sharded"] * shards.is_sharded(tensor) + ["sparse"] * (tensor.layout is not torch.strided)
    return " ".join([*words, "complex" if tensor.is_complex() else "real", str(tensor.device)])
