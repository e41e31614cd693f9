"""Which tensors a Triton kernel may be given, and how it is launched."""

from typing import Any

import torch
import triton
from torch import Tensor

# The interpreter follows addresses on the host.
_DEVICE_TYPE = "cpu" if triton.knobs.runtime.interpret else "cuda"


def serves(device: torch.device) -> bool:
    """Not during the capture of a CUDA graph, which would replay copies from host memory that is gone."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return device.type == _DEVICE_TYPE and not is_capturing


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    """On the device of `first`. Without fused multiply-adds, a GPU rounds as the interpreter does."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, enable_fp_fusion=False)
