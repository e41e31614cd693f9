"""The dense real values inside a sparse, complex or sharded tensor, and how to rebuild it from them."""

import operator

import torch
from torch import Tensor

from gradvalve.engine import shards
from gradvalve.kernels.program import span

_layout_of = operator.attrgetter("layout")


def all_ordinary(tensors: list[Tensor]) -> bool:
    """Whether all are dense, real and not sharded. It runs at every step, so its loops stay in C."""
    if not set(map(_layout_of, tensors)) <= {torch.strided} or any(map(Tensor.is_complex, tensors)):
        return False
    return set(map(type, tensors)) <= {Tensor, torch.nn.Parameter} or not any(map(shards.is_sharded, tensors))


def is_writable(tensor: Tensor) -> bool:
    """Whether writing to its `values` changes the tensor, element for element."""
    return tensor.layout is torch.strided and not tensor.is_conj() and not shards.is_pending_sum(tensor)


def coalesced(tensors: list[Tensor]) -> list[Tensor]:
    """Equal tensors in which each stored value is a whole element: coalesced, and all-reduced if `Partial`."""
    return [
        t.coalesce() if t.is_sparse else t if t.layout is torch.strided else t.to_dense()
        for t in shards.summed(tensors)
    ]


def values(tensor: Tensor) -> Tensor:
    """A view of what a coalesced tensor stores on this rank. A complex number is a pair."""
    inner = tensor.values() if tensor.is_sparse else shards.local(tensor)
    return torch.view_as_real(inner.resolve_conj()) if inner.is_complex() else inner


def from_values(template: Tensor, inner: Tensor) -> Tensor:
    """The inverse of `values`."""
    if template.is_complex():
        inner = torch.view_as_complex(inner.contiguous())
    if template.is_sparse:
        return torch.sparse_coo_tensor(
            template.indices(), inner, template.shape, is_coalesced=True, check_invariants=False
        )
    return shards.from_local(template, inner)


def in_layout_of(original: Tensor, result: Tensor) -> Tensor:
    """The result in the original's sparse layout. Stored zeros stay stored, since optimizers update those rows."""
    if not original.is_sparse:
        if original.layout is torch.strided:
            return result
        blocked = original.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = original.values().shape[1:3] if blocked else None
        return result.to_sparse(layout=original.layout, blocksize=blocksize)
    before = original.coalesce()
    if not result.is_sparse:
        stored_zeros = from_values(before, torch.zeros_like(values(before)))
        result = (result.to_sparse(before.sparse_dim()) + stored_zeros).coalesce()
    same = torch.equal(result.indices(), before.indices()) and torch.equal(result.values(), before.values())
    return original if same and not result.requires_grad else result


def overlapping(tensors: list[Tensor]) -> set[int]:
    """Positions of those that may overlap themselves or one another, as `autograd.grad`'s results can."""
    shared, spans = set(), []
    for i, whole in enumerate(tensors):
        tensor = shards.local(whole)
        if tensor.layout is not torch.strided or not tensor.numel():
            continue
        extent = span(tensor) * tensor.itemsize
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            if extent != tensor.nbytes or any(size > 1 and not stride for size, stride in steps):
                shared.add(i)
        if not tensor.is_meta:  # It has no address.
            spans.append((tensor.data_ptr(), extent, i))
    furthest, owner = 0, 0
    for start, extent, i in sorted(spans):
        if start < furthest:
            shared |= {i, owner}
        if start + extent > furthest:
            furthest, owner = start + extent, i
    return shared
