"""Remembers the usage mask of each tensor of a backward pass, for as long as the tensor's memory lives."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve import weak
from gradvalve._torch.backward import storage_of, version
from gradvalve.masks.usage import Used, either, fit, is_zero_where_unused, simplify
from gradvalve.masks.windows import Footprint, Window, footprint, translate, window_of


class Mark(NamedTuple):
    """What is known of one tensor.

    `used` leaves out the elements that a −inf cancelled in log space. `strict` keeps them, for the node that
    may turn out to have made that −inf from a variable; when there are none it is the same object.
    """

    used: Used = None
    strict: Used = None
    is_gradient: bool = True
    lost_at: str | None = None

    def widened(self, also: Tensor) -> "Mark":
        used = simplify(either(self.used, also))
        return self._replace(
            used=used, strict=used if self.strict is self.used else either(self.strict, also)
        )


UNKNOWN = Mark()
"""For a tensor in memory that has held a gradient, and has been written to unseen."""


class _Entry(NamedTuple):
    mark: Mark
    window: Window
    dtype: torch.dtype
    version: int


# Once a view has been written to, a storage has a flat mask of all its elements under this key.
_Memory = dict[tuple[torch.dtype, Footprint] | None, _Entry]


class Ledger:
    """Marks are filed under storage and strides, so they hold for aliases, and lapse at an unseen write."""

    def __init__(self) -> None:
        self._memories: weak.ByIdentity[_Memory] = weak.ByIdentity()  # By storage.

    def read(self, tensor: Tensor) -> Mark | None:
        storage = storage_of(tensor)
        memory = None if storage is None else self._memories.get(storage)
        if memory is None:
            return None
        window = window_of(tensor)
        entry = memory.get((tensor.dtype, footprint(window)))
        if entry is None or not _is_current(entry, tensor):
            whole = _whole(memory, tensor)
            return UNKNOWN if whole is None else _cut_out(whole, window)
        mark = entry.mark
        if mark.used is None or entry.window == window:
            return mark
        used = translate(mark.used, entry.window, window)
        if mark.strict is mark.used:
            return Mark(used, used, mark.is_gradient, mark.lost_at)
        strict = None if mark.strict is None else translate(mark.strict, entry.window, window)
        return Mark(used, strict, mark.is_gradient, mark.lost_at)

    def note(self, tensor: Tensor, mark: Mark, at_version: int) -> None:
        if (storage := storage_of(tensor)) is not None:
            window = window_of(tensor)
            entry = _Entry(
                mark if mark.used is None else _fitted(mark, tensor), window, tensor.dtype, at_version
            )
            self._memories.setdefault(storage, {})[tensor.dtype, footprint(window)] = entry

    def overwrite(self, tensor: Tensor, mark: Mark) -> None:
        """Notes a write that is under way: PyTorch counts it once the operation has returned."""
        if (storage := storage_of(tensor)) is None:
            return
        memory, window = self._memories.setdefault(storage, {}), window_of(tensor)
        if tensor.nbytes == storage.nbytes():
            memory.clear()
            self.note(tensor, mark, version(tensor) + 1)
            return
        whole = _whole(memory, tensor)
        if whole is None:
            flat = tensor.new_ones(storage.nbytes() // tensor.itemsize, dtype=torch.bool)
            whole = Mark(flat, flat, is_gradient=False)
            for key, entry in memory.items():
                if key is not None and _is_current(entry, tensor):
                    whole = _paint(whole, entry.window, entry.mark)
        memory.clear()
        memory[None] = _Entry(_paint(whole, window, mark), window, tensor.dtype, version(tensor) + 1)

    def verified(self, tensor: Tensor, mark: Mark) -> Mark:
        """A gradient's mark, widened to the elements that are not the zeros it says, after an unseen write."""
        if not mark.is_gradient or mark.used is None or is_zero_where_unused(tensor, mark.used):
            return mark
        mark = mark.widened(tensor.detach() != 0)
        self.forget(tensor)
        self.note(tensor, mark, version(tensor))
        return mark

    def forget(self, tensor: Tensor) -> None:
        """Counts the whole of the tensor's storage as used."""
        if (storage := storage_of(tensor)) is not None and (memory := self._memories.get(storage)):
            memory.clear()

    def adopt(self, other: "Ledger") -> None:
        for storage, memory in other._memories.items():
            self._memories.setdefault(storage, memory)


def _is_current(entry: _Entry, tensor: Tensor) -> bool:
    return entry.dtype == tensor.dtype and entry.version == version(tensor)


def _whole(memory: _Memory, tensor: Tensor) -> Mark | None:
    entry = memory.get(None)
    if entry is None or entry.mark.used is None or not _is_current(entry, tensor):
        return None
    return (
        entry.mark if len(entry.mark.used) == tensor.untyped_storage().nbytes() // tensor.itemsize else None
    )


def _fitted(mark: Mark, tensor: Tensor) -> Mark:
    if tensor.numel() == 0:
        return mark._replace(used=None, strict=None)
    used = fit(mark.used, tensor)
    strict = used if mark.strict is mark.used else fit(mark.strict, tensor)
    return mark if used is mark.used and strict is mark.strict else mark._replace(used=used, strict=strict)


def _cut_out(whole: Mark, window: Window) -> Mark:
    assert whole.used is not None and whole.strict is not None
    used = simplify(whole.used.as_strided(*window).clone())
    strict = used if whole.strict is whole.used else simplify(whole.strict.as_strided(*window).clone())
    return whole._replace(used=used, strict=strict)


def _paint(whole: Mark, window: Window, mark: Mark) -> Mark:
    shape, strides, offset = window
    shape = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    assert whole.used is not None and whole.strict is not None
    splits = whole.strict is whole.used and mark.strict is not mark.used
    strict = whole.used.clone() if splits else whole.strict
    for flat, used in ((whole.used, mark.used), (strict, mark.strict)):
        target = flat.as_strided(shape, strides, offset)
        target.fill_(True) if used is None else target.copy_(used)
    return Mark(whole.used, strict, whole.is_gradient or mark.is_gradient, whole.lost_at or mark.lost_at)
