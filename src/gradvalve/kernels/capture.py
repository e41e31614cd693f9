"""Refuses the capture, in a CUDA graph, of work that a replay would get wrong.

A replay repeats the device's kernels on the same memory, and runs no Python. So whatever changes from step to step
must be a tensor on the device that is updated in place.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

ON_THE_CPU = "a tensor on the CPU would keep its present value in every replay", "Move it to the device."
FIRST_STEP = (
    "its first step creates its state, which every replay would then reset",
    "Take a step outside the graph first, as with torch.optim.",
)
_is_cpu = operator.attrgetter("is_cpu")
_IN_PLACE = "Keep it in a tensor on the device, and update that in place."


def is_capturing(device: torch.device) -> bool:
    if device.type in ("cpu", "meta") or torch.compiler.is_compiling():
        return False
    ask = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    # The "cuda" tensors of a tracer exist without a GPU.
    return ask is not None and torch.get_device_module(device).is_available() and bool(ask())


def refuse(device: torch.device, subject: object, reason: str, advice: str) -> None:
    """Raises if a graph is being captured on the device."""
    if is_capturing(device):
        raise _refusal(subject, reason, advice)


def refuse_host_reads(
    device: torch.device, subject: object, advice: str = "Leave it out of the graph."
) -> None:
    refuse(device, subject, "it reads a value from the device to decide what to do", advice)


def refuse_cpu_tensors(tensors: list[Tensor]) -> None:
    """Raises if some lie on the CPU, and others on a device that is capturing."""
    if len(set(map(_is_cpu, tensors))) > 1:
        device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
        refuse(
            device, "This call", "a replay would leave out its tensors on the CPU", "Move them to the device."
        )


@contextlib.contextmanager
def updated_in_place(subject: object, states: list[dict[str, Any]]) -> Iterator[None]:
    """For use during a capture. Refuses a block that changes these dicts, and not only their tensors' values."""
    for key, value in (item for state in states for item in state.items()):
        if not (value is None or isinstance(value, (int, float, str)) or not getattr(value, "is_cpu", True)):
            advice = f"{_IN_PLACE} After loading a checkpoint, take a step outside the graph first."
            raise _refusal(
                subject, f"its {key!r} is no tensor on the device, so a replay would not advance it", advice
            )
    before = list(map(dict, states))
    yield
    for state, old in zip(states, before, strict=True):
        if changed := [key for key in {**old, **state} if state.get(key) is not old.get(key)]:
            for each, its_old in zip(states, before, strict=True):
                each.clear()
                each.update(its_old)
            if old.get(changed[0]) is None:
                raise _refusal(subject, *FIRST_STEP)
            raise _refusal(subject, f"it replaces its {changed[0]!r}, which a replay would not do", _IN_PLACE)


def _refusal(subject: object, reason: str, advice: str) -> RuntimeError:
    return RuntimeError(f"{subject} cannot be captured in a CUDA graph: {reason}. {advice}")
