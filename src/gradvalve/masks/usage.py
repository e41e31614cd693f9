"""Operations on usage masks, and on the tensors that they belong to.

A usage mask belongs to a tensor of the backward pass, and is False where that tensor is zero by construction
and not by accident. It broadcasts to the tensor's shape and is kept as small as it can be: a mask of
padded tokens has one element per token. None stands for a mask that is True everywhere.

While a compiler traces, tensors are symbolic: nothing here then reads a value or compares a size that may be a symbol.
"""

import cmath
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import is_known_equal, is_symbolic
from gradvalve.kernels.numerics import working_dtype
from gradvalve.trees import is_differentiable

Used = Tensor | None

NOWHERE = torch.zeros((), dtype=torch.bool, device="cpu")
# From this size on it pays to view a mask as uint8, whose kernels are faster than those of bool.
_LARGE = 4096
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def both(first: Used, second: Used) -> Used:
    if first is None or second is None:
        return second if first is None else first
    if first is NOWHERE or second is NOWHERE:
        return NOWHERE
    return first if first is second else _combine(torch.bitwise_and, first, second)


def either(first: Used, second: Used) -> Used:
    if first is None or second is None:
        return None
    if first is NOWHERE or second is NOWHERE:
        return second if first is NOWHERE else first
    return first if first is second else _combine(torch.bitwise_or, first, second)


def _combine(logic: Callable[[Tensor, Tensor], Tensor], first: Tensor, second: Tensor) -> Tensor:
    if is_symbolic(first) or (first.numel() < _LARGE and second.numel() < _LARGE):
        return logic(first, second)
    return logic(first.view(torch.uint8), second.view(torch.uint8)).view(torch.bool)


def is_number(value: Any, number: float) -> bool:
    """Whether a size, a stride or a scalar argument is known to be `number`. A symbol is not."""
    return isinstance(value, (int, float, complex)) and value == number


def varies(used: Used, dim: int) -> bool:
    """Whether the mask may differ along the dimension."""
    return used is not None and not is_number(used.shape[dim], 1)


def fit(used: Used, tensor: Tensor) -> Used:
    """The mask with as many dimensions as its tensor, on the same device."""
    if used is NOWHERE and (is_symbolic(tensor) or not tensor.is_cpu):
        return tensor.new_zeros((1,) * tensor.ndim, dtype=torch.bool)
    if used is None or (used.ndim == tensor.ndim and used.device == tensor.device):
        return used
    return used.to(tensor.device).reshape((1,) * (tensor.ndim - used.ndim) + used.shape)


def shrink(used: Tensor) -> Tensor:
    """Undoes `expand`."""
    strides = used.stride()
    if is_symbolic(used):  # A compiler chooses layouts, which `as_strided` would prevent.
        for dim, stride in enumerate(strides):
            if is_number(stride, 0) and not is_number(used.shape[dim], 0):
                used = used.narrow(dim, 0, 1)
        return used
    if 0 not in strides:
        return used
    sizes = [size if stride else min(size, 1) for size, stride in zip(used.shape, strides, strict=True)]
    return used.as_strided(sizes, strides)


def simplify(used: Used) -> Used:
    """None in place of a mask that is True everywhere."""
    if used is None or is_symbolic(used):
        return used
    return None if (used.all() if used.numel() < _LARGE else used.view(torch.uint8).amin()) else used


def is_large(used: Used) -> bool:
    return used is not None and not is_symbolic(used) and used.numel() >= _LARGE


def compact(used: Used) -> Used:
    """The same mask, without its last dimension if it is large and does not vary along it.

    Merging attention's heads, for one, spells out a mask of tokens for every feature.
    """
    if used is None or not is_large(used) or used.shape[-1] == 1 or not used.is_cpu:
        return used
    flags = used.view(torch.uint8)
    highest = flags.amax(-1, keepdim=True)
    return simplify(highest.view(torch.bool)) if torch.equal(highest, flags.amin(-1, keepdim=True)) else used


def are_equal(first: Tensor, second: Tensor) -> bool:
    """For two masks that have values."""
    if first.shape != second.shape:
        return False
    if first.numel() < _LARGE:
        return torch.equal(first, second)
    return not _combine(torch.bitwise_xor, first, second).view(torch.uint8).amax()


def along(used: Used, dims: Iterable[int]) -> Used:
    """Whether any element along `dims` is used; the dimensions stay, with size 1."""
    if used is None or used.ndim == 0:
        return used
    varying = [dim for dim in dims if varies(used, dim)]
    if not varying:
        return used
    if is_symbolic(used):
        return used.sum(varying, keepdim=True, dtype=torch.float32) > 0  # See `materialised`.
    if used.numel() >= _LARGE:
        return simplify(used.view(torch.uint8).amax(varying, keepdim=True).view(torch.bool))
    return simplify(used.any(varying, keepdim=True))


def summed_to(used: Used, shape: Sequence[int]) -> Used:
    """The mask of `tensor.sum_to_size(shape)`."""
    if used is None:
        return None
    extra = used.ndim - len(shape)
    dims = [*range(extra), *(extra + dim for dim, size in enumerate(shape) if is_number(size, 1))]
    return None if (summed := along(used, dims)) is None else summed.reshape(summed.shape[extra:])


def materialised(used: Tensor) -> Tensor:
    """A symbolic mask that Inductor computes once and stores, and not again in each loop that reads it.

    It is stored as floats on a CPU, where Inductor's code reads booleans from memory ten times slower.
    """
    # `contiguous` would record nothing if the traced strides say so, and a kernel's real ones may differ.
    stored = (used.float() if used.is_cpu else used).clone(memory_format=torch.contiguous_format)
    stored = stored.as_strided(stored.shape, stored.stride())  # Inductor cannot inline what this reads.
    return stored > 0 if used.is_cpu else stored


def up_to_last(used: Used, dim: int) -> Used:
    """True at each used element and all that come before it along `dim`."""
    return used if used is None else simplify(used.flip(dim).cumsum(dim).flip(dim) > 0)


def indicator(used: Used, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Ones where `tensor` is used and zeros elsewhere, in its shape."""
    result = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
    return result.fill_(used is None) if used is None or used is NOWHERE else result.copy_(used)


def has_nonfinite(results: list[Any]) -> bool:
    tensors = [x for x in results if is_differentiable(x) and x.layout == torch.strided]
    if len(tensors) > 1 and not tensors[0].is_cpu and all(x.device == tensors[0].device for x in tensors):
        return not _are_finite_on_device(tensors)
    return not all(map(is_finite, tensors))


def _are_finite_on_device(tensors: list[Tensor]) -> bool:
    """The host waits once for them all, and a second time only if their sum is not finite."""
    first, *others = (x.sum(dtype=working_dtype(x.dtype)) for x in tensors)
    if cmath.isfinite(sum(others, first).item()):
        return True
    return bool(torch.stack([x.isfinite().all() for x in tensors]).all())


def is_finite(tensor: Tensor) -> bool:
    """One fast pass, and a second only to tell an overflowing sum from a NaN or inf."""
    if not tensor.is_cpu:
        return _are_finite_on_device([tensor])
    if tensor.dtype.itemsize > 2 and cmath.isfinite(tensor.sum().item()):
        return True
    if tensor.is_complex() or tensor.numel() == 0:
        return bool(tensor.isfinite().all())
    return cmath.isfinite(tensor.amax().item()) and cmath.isfinite(tensor.amin().item())


def is_zero_where_unused(tensor: Tensor, used: Tensor) -> bool:
    unused = keep(tensor.detach(), ~used)
    if unused.is_complex() or unused.numel() == 0:
        return not unused.any()
    return unused.amax().item() == 0 and unused.amin().item() == 0  # Several times faster than `any`.


def keep(tensor: Tensor, used: Used, *, inplace: bool = False) -> Tensor:
    """The tensor with zeros at its unused elements, whatever was there."""
    if used is None:
        return tensor
    if is_symbolic(tensor) and not inplace:
        if used is NOWHERE:
            return torch.zeros_like(tensor)
        # `where` takes the mask's layout, but kernels rely on that of what they saved.
        kept, like = torch.where(used.to(tensor.device), tensor, 0), torch.empty_like(tensor)
        return kept if all(map(is_known_equal, kept.stride(), like.stride())) else like.copy_(kept)
    if tensor.is_complex() or tensor.is_neg():
        return (tensor if inplace else tensor.clone()).masked_fill_(~used.to(tensor.device), 0)
    # As integers, NaN × 0 is 0. The product is vectorised, unlike masked_fill and where.
    bits = tensor.view(_SAME_WIDTH[tensor.dtype.itemsize])
    return torch.mul(bits, used.to(bits.dtype), out=bits if inplace else None).view(tensor.dtype)
