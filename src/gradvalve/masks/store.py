"""Stores the usage mask of each tensor of a backward pass, for as long as the tensor's memory lives."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.tensors import storage_of, version
from gradvalve._torch.weak import WeakIdDict
from gradvalve.masks.usage import Used, either, fit, is_zero_where_unused, simplify
from gradvalve.masks.views import Footprint, View, footprint, translate, view_of


class MaskInfo(NamedTuple):
    """What is known of one tensor of a backward pass.

    `used` leaves out the elements that a −inf cancelled in log space. `strict` keeps them, in case a node further
    upstream turns out to have computed that −inf from a variable. If there are none, the two are the same object.
    `lost_at` names the operation through which the mask could not be followed, for the warning.
    """

    used: Used = None
    strict: Used = None
    is_gradient: bool = True
    lost_at: str | None = None

    def widened(self, also: Tensor) -> "MaskInfo":
        used = simplify(either(self.used, also))
        return self._replace(
            used=used, strict=used if self.strict is self.used else either(self.strict, also)
        )


# For a tensor whose storage has held a gradient, and has since been written to outside a `MaskMode`.
UNKNOWN = MaskInfo()


class _Entry(NamedTuple):
    info: MaskInfo
    view: View
    dtype: torch.dtype
    version: int


# The entries of one storage. Once a view has been written to, a flat mask of the whole storage is under None.
_Memory = dict[tuple[torch.dtype, Footprint] | None, _Entry]


class MaskStore:
    """Entries are keyed by storage and strides, so aliases share them. One is void once the version changes."""

    def __init__(self) -> None:
        self._memories: WeakIdDict[_Memory] = WeakIdDict(weakref.ref)  # By storage.

    def read(self, tensor: Tensor) -> MaskInfo | None:
        storage = storage_of(tensor)
        memory = None if storage is None else self._memories.get(storage)
        if memory is None:
            return None
        view = view_of(tensor)
        entry = memory.get((tensor.dtype, footprint(view)))
        if entry is None or not _is_current(entry, tensor):
            whole = _whole(memory, tensor)
            return UNKNOWN if whole is None else _read_from(whole, view)
        info = entry.info
        if info.used is None or entry.view == view:
            return info
        used = translate(info.used, entry.view, view)
        if info.strict is info.used:
            return MaskInfo(used, used, info.is_gradient, info.lost_at)
        strict = None if info.strict is None else translate(info.strict, entry.view, view)
        return MaskInfo(used, strict, info.is_gradient, info.lost_at)

    def note(self, tensor: Tensor, info: MaskInfo, at_version: int) -> None:
        if (storage := storage_of(tensor)) is not None:
            view = view_of(tensor)
            entry = _Entry(
                info if info.used is None else _fitted(info, tensor), view, tensor.dtype, at_version
            )
            self._memories.setdefault(storage, {})[tensor.dtype, footprint(view)] = entry

    def overwrite(self, tensor: Tensor, info: MaskInfo) -> None:
        """Notes an in-place write. PyTorch raises the version only after the mode has returned."""
        if (storage := storage_of(tensor)) is None:
            return
        memory, view = self._memories.setdefault(storage, {}), view_of(tensor)
        if tensor.nbytes == storage.nbytes():
            memory.clear()
            self.note(tensor, info, version(tensor) + 1)
            return
        whole = _whole(memory, tensor)
        if whole is None:
            flat = tensor.new_ones(storage.nbytes() // tensor.itemsize, dtype=torch.bool)
            whole = MaskInfo(flat, flat, is_gradient=False)
            for key, entry in memory.items():
                if key is not None and _is_current(entry, tensor):
                    whole = _write_into(whole, entry.view, entry.info)
        memory.clear()
        memory[None] = _Entry(_write_into(whole, view, info), view, tensor.dtype, version(tensor) + 1)

    def verified(self, tensor: Tensor, info: MaskInfo) -> MaskInfo:
        """The info, with each nonzero element counted as used: a write through `.data` leaves no other trace."""
        if not info.is_gradient or info.used is None or is_zero_where_unused(tensor, info.used):
            return info
        info = info.widened(tensor.detach() != 0)
        self.forget(tensor)
        self.note(tensor, info, version(tensor))
        return info

    def forget(self, tensor: Tensor) -> None:
        """Counts the whole of the tensor's storage as used."""
        if (storage := storage_of(tensor)) is not None and (memory := self._memories.get(storage)):
            memory.clear()

    def adopt(self, other: "MaskStore") -> None:
        for storage, memory in other._memories.items():
            self._memories.setdefault(storage, memory)


def _is_current(entry: _Entry, tensor: Tensor) -> bool:
    return entry.dtype == tensor.dtype and entry.version == version(tensor)


def _whole(memory: _Memory, tensor: Tensor) -> MaskInfo | None:
    """The flat mask of the tensor's whole storage, if there is one and it is current."""
    entry = memory.get(None)
    if entry is None or entry.info.used is None or not _is_current(entry, tensor):
        return None
    return (
        entry.info if len(entry.info.used) == tensor.untyped_storage().nbytes() // tensor.itemsize else None
    )


def _fitted(info: MaskInfo, tensor: Tensor) -> MaskInfo:
    if tensor.numel() == 0:
        return info._replace(used=None, strict=None)
    used = fit(info.used, tensor)
    strict = used if info.strict is info.used else fit(info.strict, tensor)
    return info if used is info.used and strict is info.strict else info._replace(used=used, strict=strict)


def _read_from(whole: MaskInfo, view: View) -> MaskInfo:
    assert whole.used is not None and whole.strict is not None
    used = simplify(whole.used.as_strided(*view).clone())
    strict = used if whole.strict is whole.used else simplify(whole.strict.as_strided(*view).clone())
    return whole._replace(used=used, strict=strict)


def _write_into(whole: MaskInfo, view: View, info: MaskInfo) -> MaskInfo:
    """The flat mask of a storage, with one view's mask written into it."""
    shape, strides, offset = view
    shape = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    assert whole.used is not None and whole.strict is not None
    splits = whole.strict is whole.used and info.strict is not info.used
    strict = whole.used.clone() if splits else whole.strict
    for flat, used in ((whole.used, info.used), (strict, info.strict)):
        target = flat.as_strided(shape, strides, offset)
        target.fill_(True) if used is None else target.copy_(used)
    return MaskInfo(whole.used, strict, whole.is_gradient or info.is_gradient, whole.lost_at or info.lost_at)
