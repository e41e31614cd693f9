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
    size = math.prod(shape) * dtype.itemsize
    if not _SMALLEST_BYTES <= size <= _MOST_IDLE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = _take_idle(size)
    if block is None:
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
    window = _Window.from_address(block.data_ptr())
    weakref.finalize(window, _give_back, block).atexit = False
    return torch.frombuffer(window, dtype=dtype, count=math.prod(shape)).view(shape)


def _take_idle(size: int) -> Tensor | None:
    """The smallest idle block that suits. If none does, the smaller ones are freed: the work has grown."""
    blocks = []
    try:
        while True:
            blocks.append(_idle.pop())
    except IndexError:
        pass
    best = min((block for block in blocks if size <= block.nbytes <= 2 * size), key=len, default=None)
    _idle.extend(block for block in blocks if block is not best and (best is not None or len(block) > size))
    return best


def _give_back(block: Tensor) -> None:
    if sum(other.nbytes for other in tuple(_idle)) + block.nbytes <= _MOST_IDLE_BYTES:
        _idle.append(block)
