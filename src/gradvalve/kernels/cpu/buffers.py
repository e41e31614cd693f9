"""Large buffers that are cheap to fault in.

The C allocator returns large blocks to the system, and faulting them in again page by page takes up to a fifth
of a recurrent layer's time. So private buffers are kept between calls, and new ones ask for huge pages.
"""

import ctypes
import functools
import math
import mmap
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 20
_MOST_KEPT_BYTES = 256 << 20
_HUGE_PAGE_BYTES = 2 << 20
_Window = ctypes.c_char * _MOST_KEPT_BYTES  # one type for all sizes: ctypes keeps every type for ever


class _Kept(NamedTuple):
    """A block, and a weak reference to the ctypes array through which it is lent out, if it is.

    It is idle again once that has died. A finalizer could say so, but would swallow Ctrl-C.
    """

    block: Tensor
    window: "weakref.ref[Any] | None"

    @property
    def is_idle(self) -> bool:
        return self.window is None or self.window() is None


_kept: deque[_Kept] = deque()  # A deque needs no lock.


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An ordinary uninitialised CPU tensor. On Linux, the huge pages that fit into it are asked for, as NumPy does."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        first = -(-tensor.data_ptr() // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES
        size = (tensor.data_ptr() + tensor.nbytes - first) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def borrow(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised CPU tensor whose memory can be used again when its last view has died."""
    count = math.prod(shape)
    if not _SMALLEST_BYTES <= count * dtype.itemsize <= _MOST_KEPT_BYTES:
        return empty(shape, dtype)
    block = take(count * dtype.itemsize)
    window: Any = _Window.from_address(block.data_ptr())
    window.block = block  # The tensor holds the window, and so its memory, whether or not that is kept here.
    _keep(_Kept(block, weakref.ref(window)))
    return torch.frombuffer(window, dtype=dtype, count=count).view(shape)


def take(size: int) -> Tensor:
    """At least `size` bytes. If no idle block suits, the smaller ones are freed: the work has grown."""
    best = None
    if size >= _SMALLEST_BYTES:
        kept = _drain()
        suitable = (one for one in kept if one.is_idle and size <= one.block.nbytes <= 2 * size)
        best = min(suitable, key=lambda one: one.block.nbytes, default=None)
        _kept.extend(
            one
            for one in kept
            if one is not best and (best is not None or one.block.nbytes > size or not one.is_idle)
        )
    return empty((size,), torch.uint8) if best is None else best.block


def give_back(block: Tensor) -> None:
    _keep(_Kept(block, None))


def _keep(newest: _Kept) -> None:
    """Keeps it in place of the oldest."""
    if _SMALLEST_BYTES <= newest.block.nbytes <= _MOST_KEPT_BYTES:
        kept = [*_drain(), newest]
        while sum(one.block.nbytes for one in kept) > _MOST_KEPT_BYTES:
            del kept[0]
        _kept.extend(kept)


def _drain() -> list[_Kept]:
    kept = []
    try:
        while True:
            kept.append(_kept.popleft())
    except IndexError:
        return kept
