"""Remembers the usage mask of each tensor of a backward pass, for as long as the tensor's memory lives."""

from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradvalve._torch.backward import has_memory, version
from gradvalve.masks.usage import Used, either, fit, simplify


class Mark(NamedTuple):
    """What is known of one tensor.

    `used` leaves out the elements that a −inf cancelled in log space. `strict` keeps them, for the node that
    may turn out to have made that −inf from a variable; when there are none it is the same object.
    """

    used: Used = None
    strict: Used = None
    is_gradient: bool = True
    lost_at: str | None = None


GRADIENT = Mark()
_Window = tuple[object, ...]


@dataclass
class _Memory:
    """One storage. Its views have a mark each until one is written to; then all read from a single mark."""

    marks: dict[_Window, tuple[Mark, int]] = field(default_factory=dict)
    whole: Mark | None = None
    whole_dtype: torch.dtype | None = None
    whole_version: int = 0


class Ledger:
    """Marks are filed under storage and strides, so they survive `detach`, and lapse at an unseen write."""

    def __init__(self) -> None:
        self._memories: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Mark | None:
        memory = self._memories.get(tensor.untyped_storage()) if has_memory(tensor) else None
        if memory is None:
            return None
        mark, expected = memory.marks.get(_window(tensor), (None, None))
        if expected == version(tensor):
            return mark
        if (whole := memory.whole) and memory.whole_version == version(tensor) and _fits(memory, tensor):
            used = simplify(_through(whole.used, tensor).clone())
            strict = used if whole.strict is whole.used else simplify(_through(whole.strict, tensor).clone())
            return whole._replace(used=used, strict=strict)
        return GRADIENT

    def note(self, tensor: Tensor, mark: Mark, at_version: int) -> None:
        if has_memory(tensor):
            storage = tensor.untyped_storage()
            memory = self._memories.get(storage)
            if memory is None:
                memory = self._memories[storage] = _Memory()
            memory.marks[_window(tensor)] = (_fitted(mark, tensor), at_version)

    def overwrite(self, tensor: Tensor, mark: Mark) -> None:
        """Notes a write that is under way: PyTorch counts it once the operation has returned."""
        if not has_memory(tensor):
            return
        storage, now = tensor.untyped_storage(), version(tensor)
        memory = self._memories.setdefault(storage, _Memory())
        covers = tensor.numel() * tensor.element_size() == storage.nbytes()
        if covers and memory.whole is None and memory.marks.keys() <= {_window(tensor)}:
            self.note(tensor, mark, now + 1)
            return
        whole = memory.whole
        if whole is None or memory.whole_version != now or not _fits(memory, tensor):
            flat = tensor.new_ones(storage.nbytes() // tensor.element_size(), dtype=torch.bool)
            whole = Mark(flat, flat, is_gradient=False)
            for (dtype, *window), (old, expected) in memory.marks.items():
                if dtype == tensor.dtype and expected == now:
                    whole = _paint(whole, window, old)
        memory.whole = _paint(whole, _window(tensor)[1:], mark)
        memory.whole_dtype, memory.whole_version = tensor.dtype, now + 1
        memory.marks.clear()

    def adopt(self, other: "Ledger") -> None:
        for storage, memory in other._memories.items():
            self._memories.setdefault(storage, memory)


def widened(mark: Mark, also: Tensor) -> Mark:
    used = simplify(either(mark.used, also))
    return mark._replace(used=used, strict=used if mark.strict is mark.used else either(mark.strict, also))


def _window(tensor: Tensor) -> _Window:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _fitted(mark: Mark, tensor: Tensor) -> Mark:
    if mark.used is None or tensor.numel() == 0:
        return mark if mark.used is None else mark._replace(used=None, strict=None)
    used = fit(mark.used, tensor)
    strict = used if mark.strict is mark.used else fit(mark.strict, tensor)
    return Mark(used, strict, mark.is_gradient, mark.lost_at)


def _fits(memory: _Memory, tensor: Tensor) -> bool:
    assert memory.whole is not None and memory.whole.used is not None
    size = memory.whole.used.numel() * tensor.element_size()
    return memory.whole_dtype == tensor.dtype and size == tensor.untyped_storage().nbytes()


def _through(flat: Used, tensor: Tensor) -> Tensor:
    assert flat is not None
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _paint(whole: Mark, window: "list | tuple", mark: Mark) -> Mark:
    shape, strides, offset = window
    assert whole.used is not None and whole.strict is not None
    strict = (
        whole.used.clone() if whole.strict is whole.used and mark.strict is not mark.used else whole.strict
    )
    if all(stride or size <= 1 for size, stride in zip(shape, strides, strict=True)):
        for flat, used in ((whole.used, mark.used), (strict, mark.strict)):
            target = flat.as_strided(shape, strides, offset)
            target.fill_(True) if used is None else target.copy_(used)
    return Mark(whole.used, strict, whole.is_gradient or mark.is_gradient, whole.lost_at or mark.lost_at)
