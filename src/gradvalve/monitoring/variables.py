"""The Python variables through which a function can carry state, such as a recurrent one, from one call to the next."""

import contextlib
import inspect
from collections.abc import Iterable
from types import CellType
from typing import Any, NamedTuple

_LARGE_DICT = 256  # A dict with more entries is more likely a vocabulary than state.


class Binding(NamedTuple):
    owner: dict[Any, Any] | CellType
    name: Any
    value: Any


Bindings = dict[tuple[int, Any], Binding]  # By the owner's id and the name.


class Variables:
    """The globals and enclosed variables that a function names, the attributes of `self`, and dicts among these."""

    def __init__(self, function: Any, args: tuple[Any, ...]) -> None:
        plain = inspect.unwrap(function, stop=inspect.ismethod)
        owners = [plain.__self__] if inspect.ismethod(plain) else []
        self._cells: tuple[CellType, ...] = ()
        self._globals: dict[str, Any] = {}
        self._names: tuple[str, ...] = ()
        if (code := getattr(plain := inspect.unwrap(plain), "__code__", None)) is not None:
            self._cells, self._globals, self._names = (
                plain.__closure__ or (),
                plain.__globals__,
                code.co_names,
            )
            if not owners and code.co_varnames[:1] == ("self",):
                owners += args[:1]
        self._tables = [x for owner in owners if type(x := getattr(owner, "__dict__", None)) is dict]
        values = (binding.value for binding in self.read().values())
        self._tables += [x for x in values if type(x) is dict and len(x) <= _LARGE_DICT]

    def read(self) -> Bindings:
        found = [Binding(self._globals, x, self._globals[x]) for x in self._names if x in self._globals]
        found += [Binding(table, *entry) for table in self._tables for entry in table.copy().items()]
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # It is yet to be assigned.
                found.append(Binding(cell, None, cell.cell_contents))
        return {(id(one.owner), one.name): one for one in found}

    def restore(self, before: Bindings) -> None:
        for key, (owner, name, _) in self.read().items():
            if key not in before and isinstance(owner, dict):
                del owner[name]
        assign(before.values())


def changed(now: Bindings, before: Bindings) -> list[Binding]:
    return [one for key, one in now.items() if key not in before or before[key].value is not one.value]


def assign(bindings: Iterable[Binding]) -> None:
    for owner, name, value in bindings:
        if isinstance(owner, CellType):
            owner.cell_contents = value
        else:
            owner[name] = value
