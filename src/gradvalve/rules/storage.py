"""The dense real values inside a sparse, complex or sharded tensor, and the way back."""

import operator

import torch
from torch import Tensor

from gradvalve.rules import shards

_layout_of = operator.attrgetter("layout")


def all_ordinary(tensors: list[Tensor]) -> bool:
    """Whether each tensor is its own `values`. It runs at every step, so its loops stay in C."""
    return (
        set(map(_layout_of, tensors)) <= {torch.strided}
        and not any(map(Tensor.is_complex, tensors))
        and (
            set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
            or not any(map(shards.is_sharded, tensors))
        )
    )


def is_writable(tensor: Tensor) -> bool:
    """Whether writing to its `values` changes the tensor, element for element."""
    return tensor.layout is torch.strided and not tensor.is_conj() and not shards.is_pending_sum(tensor)


def settled(tensors: list[Tensor]) -> list[Tensor]:
    """Equal tensors in which each stored value is one whole element, not a term of it."""
    return [
        tensor
        if tensor.layout is torch.strided
        else tensor.coalesce()
        if tensor.is_sparse
        else tensor.to_dense()
        for tensor in shards.summed(tensors)
    ]


def values(tensor: Tensor) -> Tensor:
    """A view of what a settled tensor stores on this rank. A complex number is a pair."""
    inner = tensor.values() if tensor.is_sparse else shards.local(tensor)
    return torch.view_as_real(inner.resolve_conj()) if inner.is_complex() else inner


def holding(template: Tensor, inner: Tensor) -> Tensor:
    """The inverse of `values`."""
    if template.is_complex():
        inner = torch.view_as_complex(inner.contiguous())
    if template.is_sparse:
        return torch.sparse_coo_tensor(
            template.indices(), inner, template.shape, is_coalesced=True, check_invariants=False
        )
    return shards.spread_like(template, inner)


def in_layout_of(original: Tensor, result: Tensor) -> Tensor:
    """A sparse gradient's result as a sparse tensor. Optimizers tell its stored zeros from absent ones."""
    if not original.is_sparse:
        if original.layout is torch.strided:
            return result
        blocked = original.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = original.values().shape[1:3] if blocked else None
        return result.to_sparse(layout=original.layout, blocksize=blocksize)
    before = original.coalesce()
    if not result.is_sparse:
        stored_zeros = holding(before, torch.zeros_like(values(before)))
        result = (result.to_sparse(before.sparse_dim()) + stored_zeros).coalesce()
    same = torch.equal(result.indices(), before.indices()) and torch.equal(result.values(), before.values())
    return original if same and not result.requires_grad else result
