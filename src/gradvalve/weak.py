"""Weak dictionaries that run no Python code when an object dies.

Those of the standard library do, and Python discards a KeyboardInterrupt that is raised in such a callback. A
backward pass frees tensors all the time, so it would often swallow Ctrl-C. The callbacks here are `dict.pop`.
"""

import functools
import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ByIdentity(Generic[Value]):
    """Values that last as long as their keys do. Keys are compared with `is`."""

    def __init__(self) -> None:
        # Apart, because a reference holds `_values` through its callback, and a cycle would keep the values.
        self._values: dict[int, Value] = {}
        self._keys: dict[int, weakref.ref[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: object) -> Value | None:
        return self._values.get(id(key))

    def set(self, key: object, value: Value) -> None:
        if id(key) not in self._values:
            if len(self._keys) > 2 * len(self._values) + 64:
                self._keys = {
                    number: kept for number, kept in self._keys.copy().items() if number in self._values
                }
            self._keys[id(key)] = weakref.ref(key, functools.partial(self._values.pop, id(key)))
        self._values[id(key)] = value

    def setdefault(self, key: object, value: Value) -> Value:
        if id(key) not in self._values:
            self.set(key, value)
        return self._values[id(key)]

    def discard(self, key: object) -> None:
        self._values.pop(id(key), None)

    def items(self) -> list[tuple[Any, Value]]:
        pairs = [(self._keys[number](), value) for number, value in self._values.copy().items()]
        return [(key, value) for key, value in pairs if key is not None]

    def clear(self) -> None:
        self._values.clear()


class ByNumber(Generic[Value]):
    """Objects by number, for as long as something else holds them. No number is used twice."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Any]] = {}

    def get(self, number: int) -> Value | None:
        reference = self._references.get(number)
        return None if reference is None else reference()

    def set(self, number: int, value: Value) -> None:
        self._references[number] = weakref.ref(value, functools.partial(self._references.pop, number))

    def values(self) -> list[Value]:
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]
