"""The two calls that switch mask tracking on for everything upstream of their results."""

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradvalve._torch.dynamo import graph_break, is_exporting
from gradvalve._torch.tensors import is_jit_tracing
from gradvalve.masks.compiled import backend, operators
from gradvalve.masks.passes import track_masks
from gradvalve.trees import describe, flatten, is_differentiable

Tree = TypeVar("Tree")

NEEDS_OUR_BACKEND = (
    'gv.where and gv.respect_masks need torch.compile(backend="gradvalve"). '
    "Under another backend, use gv.branch inside a compiled region"
)


def where(condition: Tensor, input: Tensor | complex, other: Tensor | complex) -> Tensor:
    """`torch.where`, except that the elements it does not choose add nothing to any gradient upstream.

    That holds for weights shared between chosen and unchosen elements too. A NaN or inf that arises in a
    chosen element stays. Under `torch.compile`, use `backend="gradvalve"`.

    >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
    >>> gv.where(x > 0, x.sqrt(), x).sum().backward()
    >>> x.grad
    tensor([1.0000, 0.2500])
    """
    return _tracked(torch.where(condition, input, other))


def respect_masks(tree: Tree) -> Tree:
    """The same values; in their backward pass, elements that they do not depend on add nothing.

    It covers every mask upstream: `where`, indexing, `masked_fill`, `nansum`, `max`, `relu`, `ignore_index`,
    a constant zero factor, a constant −inf in log space. Finite gradients do not change, and a NaN or inf
    that arises in a used element stays. Wrap the whole loss, after all its terms have been added.

    >>> weight = torch.tensor(2.0, requires_grad=True)
    >>> loss = (weight * torch.tensor([3.0, torch.nan])).nansum()
    >>> gv.respect_masks(loss).backward()
    >>> weight.grad
    tensor(3.)
    """
    leaves, rebuild = flatten(tree)
    if not any(map(is_differentiable, leaves)):
        raise TypeError(
            f"respect_masks takes a floating tensor or a tree of them, but got {describe(tree)}. "
            "Write gv.respect_masks(loss).backward()."
        )
    return rebuild([_tracked(x.clone(), is_loss=True) if is_differentiable(x) else x for x in leaves])


def _tracked(tensor: Any, *, is_loss: bool = False) -> Any:
    if is_exporting() or is_jit_tracing():
        warnings.warn(
            "gradvalve cannot follow masks in an exported or traced program: its gradients are PyTorch's own. "
            "To train it, wrap its loss in gv.respect_masks.",
            RuntimeWarning,
            stacklevel=3,
        )
    elif torch.compiler.is_dynamo_compiling() and backend.is_ours():
        return operators.tracked(tensor, is_loss)
    elif torch.compiler.is_compiling():
        graph_break(NEEDS_OUR_BACKEND)
        torch.compiler.disable(track_masks)(tensor)
    else:
        track_masks(tensor, loss=tensor if is_loss else None)
    return tensor
