"""Refuses the capture, in a CUDA graph, of work that a replay would get wrong.

A replay repeats the device's kernels on the same memory, and runs no Python. So whatever changes from step to step
must be a tensor on the device that is updated in place.
"""

import torch

ON_THE_CPU = "a tensor on the CPU would keep its present value in every replay", "Move it to the device."
FIRST_STEP = (
    "its first step creates its state, which every replay would then reset",
    "Take a step outside the graph first, as with torch.optim.",
)


def is_capturing(device: torch.device) -> bool:
    if device.type in ("cpu", "meta") or torch.compiler.is_compiling():
        return False
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    # The "cuda" tensors of a tracer exist without a GPU.
    return ask is not None and torch.get_device_module(device).is_available() and bool(ask())


def refuse(device: torch.device, subject: object, reason: str, advice: str) -> None:
    """Raises if a graph is being captured on the device."""
    if is_capturing(device):
        raise RuntimeError(f"{subject} cannot be captured in a CUDA graph: {reason}. {advice}")
