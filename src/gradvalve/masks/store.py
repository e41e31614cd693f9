"""Stores the usage mask of each tensor of a backward pass, for as long as the tensor's storage lives."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.tensors import storage_of, untransformed, version
from gradvalve._torch.weak import WeakIdDict
from gradvalve.masks.usage import Used, compact, either, fit, is_zero_where_unused, simplify
from gradvalve.masks.views import Footprint, View, footprint, translate, view_of


class MaskInfo(NamedTuple):
    """What is known of one tensor of a backward pass.

    `used` leaves out the elements that a −inf cancelled in log space. `strict` keeps them, in case a node further
    upstream turns out to have computed that −inf from a variable. If there are none, the two are the same object.
    `is_gradient` is False for a tensor that no gradient went into, such as a buffer of zeros.
    `lost_at` names the operation through which the mask could not be followed, for the warning.
    """

    used: Used = None
    strict: Used = None
    is_gradient: bool = True
    lost_at: str | None = None

    def with_nonzeros_used(self, tensor: Tensor) -> "MaskInfo":
        nonzero = tensor.detach() != 0
        used = simplify(either(self.used, nonzero))
        strict = used if self.strict is self.used else either(self.strict, nonzero)
        return self._replace(used=used, strict=strict)

    def compacted(self) -> "MaskInfo":
        used = compact(self.used)
        return self._replace(used=used, strict=used if self.strict is self.used else compact(self.strict))


def first_lost_at(infos: Iterable[MaskInfo]) -> str | None:
    return next((info.lost_at for info in infos if info.lost_at), None)


# For a tensor whose storage has held a gradient, and has since been written to outside a `MaskMode`.
UNKNOWN = MaskInfo()


class _Entry(NamedTuple):
    info: MaskInfo
    view: View
    dtype: torch.dtype
    version: int


# The entries of one storage. Once a view has been written to, a flat mask of the whole storage is under None.
_Entries = dict[tuple[torch.dtype, Footprint] | None, _Entry]


class MaskStore:
    """Entries are keyed by storage and strides, so aliases share them. One expires when the version changes."""

    def __init__(self) -> None:
        self._by_storage: WeakIdDict[_Entries] = WeakIdDict(weakref.ref)

    def read(self, tensor: Tensor) -> MaskInfo | None:
        storage = storage_of(tensor)
        entries = None if storage is None else self._by_storage.get(storage)
        if entries is None:
            return None
        view = view_of(tensor)
        entry = entries.get((tensor.dtype, footprint(view)))
        if entry is None or not _is_current(entry, tensor):
            flat = _flat_info(entries, tensor)
            if flat is None:
                return UNKNOWN
            with untransformed():
                return _read_from(flat, view)
        info = entry.info
        if info.used is None or entry.view == view:
            return info
        with untransformed():  # A hook reads outside the mode, where torch.func would wrap a new mask.
            used = translate(info.used, entry.view, view)
            if info.strict is info.used:
                return MaskInfo(used, used, info.is_gradient, info.lost_at)
            strict = None if info.strict is None else translate(info.strict, entry.view, view)
        return MaskInfo(used, strict, info.is_gradient, info.lost_at)

    def write(self, tensor: Tensor, info: MaskInfo, at_version: int) -> None:
        if (storage := storage_of(tensor)) is not None:
            view = view_of(tensor)
            info = info if info.used is None else _fitted(info, tensor)
            entry = _Entry(info, view, tensor.dtype, at_version)
            self._by_storage.setdefault(storage, {})[tensor.dtype, footprint(view)] = entry

    def write_in_place(self, tensor: Tensor, info: MaskInfo) -> None:
        """For the target of an in-place operation. PyTorch increments the version only after the mode has returned."""
        if (storage := storage_of(tensor)) is None:
            return
        entries, view = self._by_storage.setdefault(storage, {}), view_of(tensor)
        if tensor.nbytes == storage.nbytes():
            entries.clear()
            self.write(tensor, info, version(tensor) + 1)
            return
        flat = _flat_info(entries, tensor)
        if flat is None:
            ones = tensor.new_ones(storage.nbytes() // tensor.itemsize, dtype=torch.bool)
            flat = MaskInfo(ones, ones, is_gradient=False)
            for key, entry in entries.items():
                if key is not None and _is_current(entry, tensor):
                    flat = _write_into(flat, entry.view, entry.info)
        entries.clear()
        entries[None] = _Entry(_write_into(flat, view, info), view, tensor.dtype, version(tensor) + 1)

    def verified(self, tensor: Tensor, info: MaskInfo) -> MaskInfo:
        """The info, with each nonzero element counted as used: a write through `.data` leaves no other trace."""
        if not info.is_gradient or info.used is None or is_zero_where_unused(tensor, info.used):
            return info
        info = info.with_nonzeros_used(tensor)
        self.forget(tensor)
        self.write(tensor, info, version(tensor))
        return info

    def forget(self, tensor: Tensor) -> None:
        """Counts all of the tensor's storage as used."""
        if (storage := storage_of(tensor)) is not None and (entries := self._by_storage.get(storage)):
            entries.clear()

    def merge(self, other: "MaskStore") -> None:
        for storage, entries in other._by_storage.items():
            self._by_storage.setdefault(storage, entries)


def _is_current(entry: _Entry, tensor: Tensor) -> bool:
    return entry.dtype == tensor.dtype and entry.version == version(tensor)


def _flat_info(entries: _Entries, tensor: Tensor) -> MaskInfo | None:
    """The flat mask of the tensor's whole storage, if there is one and it is current."""
    entry = entries.get(None)
    if entry is None or entry.info.used is None or not _is_current(entry, tensor):
        return None
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    return entry.info if len(entry.info.used) == size else None


def _fitted(info: MaskInfo, tensor: Tensor) -> MaskInfo:
    if tensor.numel() == 0:
        return info._replace(used=None, strict=None)
    used = fit(info.used, tensor)
    strict = used if info.strict is info.used else fit(info.strict, tensor)
    return info if used is info.used and strict is info.strict else info._replace(used=used, strict=strict)


def _read_from(flat: MaskInfo, view: View) -> MaskInfo:
    assert flat.used is not None and flat.strict is not None
    used = simplify(flat.used.as_strided(*view).clone())
    strict = used if flat.strict is flat.used else simplify(flat.strict.as_strided(*view).clone())
    return flat._replace(used=used, strict=strict)


def _write_into(flat: MaskInfo, view: View, info: MaskInfo) -> MaskInfo:
    """The flat mask of a storage, with one view's mask written into it."""
    shape, strides, offset = view
    shape = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    assert flat.used is not None and flat.strict is not None
    splits = flat.strict is flat.used and info.strict is not info.used
    strict = flat.used.clone() if splits else flat.strict
    for mask, used in ((flat.used, info.used), (strict, info.strict)):
        target = mask.as_strided(shape, strides, offset)
        target.fill_(True) if used is None else target.copy_(used)
    return MaskInfo(flat.used, strict, flat.is_gradient or info.is_gradient, flat.lost_at or info.lost_at)
