"""Large private buffers, kept between calls.

The C allocator returns large blocks to the system, and faulting them in again page by page takes about an
eighth of a recurrent layer's time.
"""

import ctypes
import math
import weakref
from collections import deque

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 20
_MOST_IDLE_BYTES = 256 << 20
_Window = ctypes.c_char * _MOST_IDLE_BYTES  # one type for all sizes: ctypes keeps every type for ever

# A deque needs no lock, which a finalizer could not safely take.
_idle: deque[Tensor] = deque()


def borrow(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor whose memory comes back here when its last view dies."""
    count = math.prod(shape)
    if not _SMALLEST_BYTES <= count * dtype.itemsize <= _MOST_IDLE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = take(count * dtype.itemsize)
    window = _Window.from_address(block.data_ptr())
    weakref.finalize(window, give_back, block).atexit = False
    return torch.frombuffer(window, dtype=dtype, count=count).view(shape)


def take(size: int) -> Tensor:
    """At least `size` bytes. If no idle block suits, the smaller ones are freed: the work has grown."""
    best = None
    if size >= _SMALLEST_BYTES:
        blocks = _drain()
        best = min(
            (block for block in blocks if size <= block.nbytes <= 2 * size), key=Tensor.numel, default=None
        )
        _idle.extend(
            block for block in blocks if block is not best and (best is not None or block.nbytes > size)
        )
    return torch.empty(size, dtype=torch.uint8, device="cpu") if best is None else best


def give_back(block: Tensor) -> None:
    """Keeps it in place of the oldest."""
    if _SMALLEST_BYTES <= block.nbytes <= _MOST_IDLE_BYTES:
        blocks = [*_drain(), block]
        while sum(kept.nbytes for kept in blocks) > _MOST_IDLE_BYTES:
            del blocks[0]
        _idle.extend(blocks)


def _drain() -> list[Tensor]:
    blocks = []
    try:
        while True:
            blocks.append(_idle.popleft())
    except IndexError:
        return blocks
