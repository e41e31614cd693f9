"""Small numeric helpers in plain PyTorch: working dtypes, and norms that neither overflow nor lose digits."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import (
    derivatives_are_transformed,
    foreach_add_,
    has_values,
    is_readable,
    untraced,
)
from gradvalve.kernels import capture

_widest: dict[torch.device, torch.dtype] = {}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def is_cpu_or_cuda(device: torch.device) -> bool:
    """Whether PyTorch has every dtype and operator there. Meta tensors stand for CUDA's."""
    return device.type in ("cpu", "cuda", "meta")


def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it, as Apple's MPS and some Intel GPUs do."""
    if is_cpu_or_cuda(device):
        return torch.float64
    if device not in _widest:
        try:
            with untraced():
                _widest[device] = torch.ones(1, dtype=torch.float64, device=device).dtype
        except (TypeError, RuntimeError):
            _widest[device] = torch.float32
    return _widest[device]


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to`, without waiting for the device where that is safe. float64 becomes the device's widest dtype."""
    if (dtype := dtype or tensor.dtype) == torch.float64:
        dtype = widest_dtype(device)
    if tensor.device == device:
        return tensor.to(dtype)
    if not tensor.is_cpu:
        # MPS cannot convert to float64 even on the way out.
        return tensor.to(device).to(dtype)
    capture.refuse(device, "This call", *capture.ON_THE_CPU)
    # Only CUDA is known to have read a temporary by the time that a non-blocking copy returns.
    if device.type in ("cuda", "meta"):
        return tensor.to(device, dtype, non_blocking=True)
    tensor = tensor.to(dtype)
    if (
        tensor.ndim == 0
        and has_values(tensor)
        and not (tensor.requires_grad or derivatives_are_transformed())
    ):
        with untraced():
            value = tensor.item()
        return torch.full((), value, dtype=dtype, device=device)
    return tensor.to(device)


def detached(tensor: Tensor) -> Tensor:
    """A batch of `is_grads_batched` has no `detach`."""
    return tensor.detach() if tensor.requires_grad else tensor


def differs(before: Tensor, after: Tensor) -> Tensor:
    """Which elements have changed. A NaN that stays NaN has not."""
    return (before != after) & ~(before.isnan() & after.isnan())


def norm(tensor: Tensor, ord: float, dim: tuple[int, ...] | None = None) -> Tensor:
    """In float64: over the whole tensor, or over `dim`, which it keeps. An empty tensor gives 0."""
    wide = widest_dtype(tensor.device)
    keepdim = dim is not None
    if tensor.numel() == 0:
        return tensor.abs().sum(dim, keepdim=keepdim, dtype=wide)
    if tensor.is_complex():
        tensor = tensor.to(wide.to_complex()).abs()
    if ord == math.inf:
        return tensor.abs().amax(dim or (), keepdim=keepdim).to(wide)
    if tensor.dtype == wide or ord not in (1, 2):
        peak = norm(detached(tensor), math.inf, dim)
        unit = torch.where((peak > 0) & (peak < math.inf), peak, 1.0)
        return torch.linalg.vector_norm(tensor.to(wide) / unit, ord, dim, keepdim) * unit
    return torch.linalg.vector_norm(tensor, ord, dim, keepdim, dtype=wide)


def scalar(value: float) -> Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")


def constants(numbers: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """A vector of these numbers. They reach a device as a kernel's arguments, which needs no copy and no wait."""
    if device.type == "cpu":
        return torch.tensor(numbers, dtype=dtype, device=device)
    vector = torch.zeros(len(numbers), dtype=dtype, device=device)
    foreach_add_(list(vector), list(map(float, numbers)))
    return vector


def in_range_of(dtype: torch.dtype, number: float) -> float:
    """The number, or infinity if the dtype cannot hold it. PyTorch would raise."""
    return math.copysign(math.inf, number) if abs(number) > torch.finfo(dtype).max else number


def next_toward(tensor: Tensor, target: Tensor) -> Tensor:
    """`nextafter` for the elements of a 16-bit tensor that differ from the target's. MPS's leaves bfloat16 as it is."""
    if is_cpu_or_cuda(tensor.device):
        return tensor.nextafter(target)
    # The bits below the sign count the magnitudes in order.
    grows = ((target > tensor) == (tensor > 0)).to(torch.int16)
    stepped = grows.mul_(2).sub_(1).add_(tensor.view(torch.int16))
    from_zero = (target.view(torch.int16) & -(2**15)).add_(1)
    return torch.where(tensor == 0, from_zero, stepped, out=stepped).view(tensor.dtype)


def along_first_dim(vector: Tensor, tensor: Tensor) -> Tensor:
    """A view of the vector that broadcasts over the tensor's other dimensions."""
    return vector.view([len(vector), *[1] * tensor.ndim][: tensor.ndim])


def joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


def stacked(values: list[Tensor]) -> Tensor:
    """Stacked on the device of the first."""
    return torch.stack([moved(value, values[0].device) for value in values])


def joint_norm(norms: Tensor, ord: float) -> Tensor:
    """The norm of several tensors together, from their own norms along dimension 0."""
    if ord == 2 and norms.ndim == 1 and is_readable(norms):
        # After a pass over a model, the caches are cold and every small tensor operation is slow.
        values = norms.tolist()
        return scalar(math.nan if math.isnan(sum(values)) else math.hypot(*values))
    return norms[0] if norms.shape[0] == 1 else norm(norms, ord, (0,))[0]


def times(tensor: Tensor, factor: Tensor) -> Tensor:
    """A product with a float64 factor that may lie beyond the range of the tensor's own dtype."""
    factor = moved(factor, tensor.device)
    dtype = working_dtype(tensor.dtype.to_real())
    if factor.dtype == dtype:
        return tensor * factor
    first, second = split_factor(factor)
    return tensor * first * second


def split_factor(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Two float32 factors whose product is the float64 one."""
    first = detached(factor).abs().clamp(2.0**-100, 2.0**100)
    return first.float(), (factor / first).float()


def as_wide_tensor(value: Any, device: torch.device) -> Tensor:
    """A number or a tensor, on the device and in its widest dtype, without waiting for it."""
    dtype = widest_dtype(device)
    if isinstance(value, Tensor):
        return moved(value, device, dtype)
    return torch.full((), value, dtype=dtype, device=device)
