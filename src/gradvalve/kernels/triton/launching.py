"""Which tensors a Triton kernel may be given, and how it is launched."""

from typing import Any

import torch
import triton
from torch import Tensor

# The interpreter follows addresses on the host.
_DEVICE_TYPE = "cpu" if triton.knobs.runtime.interpret else "cuda"


def serves(device: torch.device) -> bool:
    """Not during the capture of a CUDA graph, which would replay copies from host memory that is gone."""
    return device.type == _DEVICE_TYPE and not (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the values are exactly what lies at `data_ptr()`."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_neg():
        return False
    try:
        # Storage that was freed, as FSDP does, has no address.
        return bool(tensor.untyped_storage().data_ptr()) or not tensor.numel()
    except RuntimeError:  # Sparse, batched or otherwise without memory of its own.
        return False


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    """On the device of `first`. Without fused multiply-adds, a GPU rounds as the interpreter does."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, enable_fp_fusion=False)
