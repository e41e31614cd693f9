"""Norms, finiteness and samples of tensors of any dtype and layout, outside autograd."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradvalve._torch.tensors import (
    dispatch_mode_active,
    foreach_function,
    has_values,
    is_in_memory,
    plain_tensors,
)
from gradvalve._torch.watching import GRAD_MODE_SWITCH, undispatched
from gradvalve.engine import storage
from gradvalve.kernels.capture import is_capturing
from gradvalve.kernels.numerics import widest_dtype
from gradvalve.masks import usage

_SAMPLE = 4096
_SMALL = 2**16
_LOWEST_ADDRESS = 2**20
_foreach_norm = foreach_function("norm")
_PLAIN, _WIDE = (Tensor, torch.nn.Parameter), (torch.float32, torch.float64)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEASURABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class CannotWatchError(RuntimeError):
    """Reaches the script, unlike the other errors in the doctor's own work."""


def values(tensor: Tensor | None) -> Tensor | None:
    """The real numbers that this process holds of a tensor, or None if there are none to read."""
    if tensor is None:
        return None
    if type(tensor) not in _PLAIN:
        inner = next(plain_tensors(tensor), None)
        if inner is None or is_lazy(inner):
            return None
        tensor = inner.as_subclass(Tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_sparse or tensor.dtype.is_complex:
        tensor = storage.values(tensor.coalesce() if tensor.is_sparse else tensor)
    if tensor.dtype not in _MEASURABLE or tensor.layout is not torch.strided:
        return None
    if not (is_in_memory(tensor) and has_values(tensor) and tensor.numel()):  # FSDP frees its parameters.
        return None
    if not tensor.is_cpu and is_capturing(tensor.device):
        raise CannotWatchError(
            "The doctor cannot watch the capture of a CUDA graph: it reads values, which a capture forbids, and "
            "would see nothing of the replays. Run the step without the graph while you examine it."
        )
    return tensor


def is_finite(tensor: Tensor | None) -> bool:
    return (data := values(tensor)) is None or undispatched(usage.is_finite, data)


def has_nan(tensor: Tensor) -> bool:
    return (data := values(tensor)) is not None and math.isnan(data.amax().item())


def norm(tensor: Tensor | None) -> float | None:
    """The Euclidean norm: zero only if all elements are, and finite if all are. None if it cannot be read."""
    return None if (data := values(tensor)) is None else undispatched(_norm, data)


def norms(tensors: Sequence[Any]) -> list[float | None]:
    """The `norm` of each. Small dense ones on the CPU take one call together, since calls are most of their cost."""
    if len(tensors) < 2 or dispatch_mode_active() or not all(map(is_small, tensors)):
        return list(map(norm, tensors))
    was_enabled = torch.is_grad_enabled()
    try:
        GRAD_MODE_SWITCH(False)
        found: list[Any] = list(map(Tensor.item, _foreach_norm(tensors)))
    except RuntimeError:  # One is of a kind that has no such kernel.
        return list(map(norm, tensors))
    finally:
        GRAD_MODE_SWITCH(was_enabled)
    if min(found) > 1e-15 and sum(found) < math.inf:
        return found
    return [x if 1e-15 < x < math.inf else norm(tensor) for x, tensor in zip(found, tensors, strict=True)]


def is_small(tensor: Any) -> bool:
    """Whether it is a small, dense tensor of 32 or 64-bit floats whose values lie in the CPU's memory."""
    try:
        # Freed storage, as FSDP leaves it, gives an address that is only the tensor's offset.
        is_plain = type(tensor) in _PLAIN and tensor.dtype in _WIDE and tensor.is_cpu
        return is_plain and tensor.numel() <= _SMALL and tensor.data_ptr() > _LOWEST_ADDRESS
    except RuntimeError:  # A sparse tensor has no address.
        return False


def number(tensor: Any) -> float | None:
    """The value of a real tensor of one element, or else None."""
    if tensor is None or tensor.numel() != 1:
        return None
    if is_small(tensor) and not dispatch_mode_active():
        return tensor.item()
    return (
        None if tensor.is_complex() or (data := values(tensor)) is None else undispatched(Tensor.item, data)
    )


def checksum(tensor: Tensor | None) -> int | None:
    """The wrapping sum of the elements' bits, which a change of any element changes."""
    if (data := values(tensor)) is None:
        return None
    integer = _INTEGERS[data.dtype.itemsize]
    return undispatched(lambda x: x.resolve_neg().view(integer).sum(dtype=integer).item(), data)


def norm_of_values(data: Tensor) -> float:
    """`norm` of a result of `values` or `sample`, which needs no second look at its type and layout."""
    return undispatched(_norm, data)


def _norm(data: Tensor) -> float:
    if data.dtype.itemsize == 2:
        data = data.float()
    if not data.is_contiguous():
        data = data.permute(sorted(range(data.ndim), key=data.stride, reverse=True))
    if data.is_contiguous():
        flat = data if data.ndim == 1 else data.view(-1)
        result = math.sqrt(flat.dot(flat).item())
    else:
        result = torch.linalg.vector_norm(data).item()
    if 1e-15 < result < math.inf:
        return result
    # The squares may have overflowed or underflowed, so scale by the largest element first.
    largest = data.abs().amax().item()
    if largest == 0 or not math.isfinite(largest):
        return largest
    # By a tensor: a GPU would multiply by a number's reciprocal, which overflows if that is subnormal.
    wide = data.to(widest_dtype(data.device))
    return min(largest * torch.linalg.vector_norm(wide / wide.abs().amax()).item(), 1e308)


def is_bad(size: float | None) -> bool:
    return size is not None and not math.isfinite(size)


def count_bad(tensor: Tensor) -> tuple[int, int]:
    """The number of NaN or inf elements, and of all."""
    data = values(tensor)
    return (0, 0) if data is None else (int((~data.isfinite()).sum()), data.numel())


def tensors_in(items: Any) -> Iterator[Tensor]:
    """The tensors in nested lists and tuples. A long list of numbers is data, and is not searched."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (list, tuple)) and item and (len(item) <= 64 or isinstance(item[0], Tensor)):
            yield from tensors_in(item)


def sample(tensor: Tensor | None) -> Tensor | None:
    """Evenly spread elements, the same for a weight and for its gradient."""
    if tensor is None or tensor.is_sparse or (data := values(tensor)) is None:
        return None
    stride = data.numel() // _SAMPLE | 1  # Odd, so that it does not pick the same column of every row.
    return data.flatten()[::stride] if stride > 1 else data.flatten()
