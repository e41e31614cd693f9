"""Weak dictionaries that run no Python code when an object dies.

Python discards a KeyboardInterrupt that is raised in a weak reference's callback. A backward pass frees tensors all
the time, so with callbacks written in Python it would often swallow Ctrl-C.
"""

import functools
import operator
import weakref
from typing import Any, Generic, TypeVar

from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

Value = TypeVar("Value")


class _IdRef(WeakIdRef):
    __slots__ = ()

    def __eq__(self, other: Any) -> bool:
        return self._id == other._id  # An entry goes before its key's id can be used again.

    __hash__ = property(operator.attrgetter("_id.__int__"))  # `id(key)`, in C.


class _Entries(dict):
    """Unlike a dict, it can be referred to weakly."""


class WeakIdDict(WeakIdKeyDictionary, Generic[Value]):
    """PyTorch's weak identity dictionary, with a callback that stays in C.

    Keys whose `==` is identity, as storages' is and tensors' is not, can use the faster `weakref.ref`.
    """

    def __init__(self, ref_type: Any = _IdRef) -> None:
        super().__init__(ref_type=ref_type)
        self.data = _Entries()
        self._remove = functools.partial(operator.delitem, weakref.proxy(self.data))
        self._disarm = functools.partial(self._remove.__setstate__, (id, (), None, None))  # type: ignore[attr-defined]

    # A key may die while the entries are being freed, or later. Its callback then does nothing. This too stays in C.
    __del__ = property(operator.attrgetter("_disarm"))

    def __bool__(self) -> bool:
        return bool(self.data)

    def items(self) -> Any:
        """A list, since the callback may delete entries at any time."""
        return [(key, value) for ref, value in self.data.copy().items() if (key := ref()) is not None]


class WeakValues(Generic[Value]):
    """Objects by an integer key, for as long as something else holds them. No key may be used twice."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}

    def get(self, number: int) -> Value | None:
        reference = self._references.get(number)
        return None if reference is None else reference()

    def set(self, number: int, value: Value) -> None:
        self._references[number] = weakref.ref(value, functools.partial(self._references.pop, number))

    def values(self) -> list[Value]:
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]
