"""Finds the Python objects that a function can reach, and undoes its changes to them."""

import argparse
import collections
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.side_effects import generator_savers

_MOST_OBJECTS = 100_000
_WIDEST_SEARCHED, _WIDEST_SAVED = 2_000, 1_000_000
_ATOMS = (int, float, bool, str, bytes, type(None))
_ABSENT = object()


class PythonState:
    """Saves the random generators that `roots` lead to, the attributes of modules, and variables that hold tensors.

    With `everything`, it also saves the other globals, captured variables, classes and containers on the way.
    """

    def __init__(self, roots: Iterable[Any], frames: UserFrames, *, everything: bool) -> None:
        self._frames, self._everything = frames, everything
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[tuple[int, bool], Any] = {}  # The values keep the ids in use.
        self._numpy: Any = sys.modules.get("numpy")
        self.generators: list[torch.Generator] = []
        self._undo.append(functools.partial(random.setstate, random.getstate()))
        if self._numpy is not None:
            self._undo.append(functools.partial(self._numpy.random.set_state, self._numpy.random.get_state()))
        self._generator_savers = generator_savers()  # After NumPy's lazy `random` has been loaded.
        waiting = collections.deque((root, everything) for root in roots)
        while waiting and len(self._seen) < _MOST_OBJECTS:
            value, saves = waiting.popleft()
            if type(value) in _ATOMS or (id(value), saves) in self._seen:
                continue
            self._seen[id(value), saves] = value
            if not self._save_generator(value):
                # What a module owns is saved, but not what its hooks and methods refer to.
                saves = everything or issubclass(type(value), Module) or (saves and not callable(value))
                waiting.extend((member, saves) for member in self._open(value, saves))
        self._seen.clear()

    def add_generator(self, generator: torch.Generator) -> None:
        if not any(generator is known for known in self.generators):
            self.generators.append(generator)
            self._undo.append(functools.partial(generator.set_state, generator.get_state()))

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def _save_generator(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, torch.Generator):
            self.add_generator(value)
        elif issubclass(kind, torch.quasirandom.SobolEngine):  # Its tensors are saved like any others.
            self._undo.append(functools.partial(_refill, vars(value), _content(vars(value))))
        elif (save := self._generator_savers.get(id(kind))) is not None:
            self._undo.append(save(value))
        else:
            return False
        return True

    def _open(self, value: Any, saves: bool) -> Iterable[Any]:
        """What it refers to. Types are tested without `isinstance`, which would make a lazy proxy load its target."""
        kind = type(value)
        if issubclass(kind, (dict, list, set, collections.deque, tuple)):
            if saves and not issubclass(kind, tuple) and len(value) <= _WIDEST_SAVED:
                self._undo.append(functools.partial(_refill, value, _content(value)))
            elif kind is dict and len(value) <= _WIDEST_SEARCHED:
                self._save_names(value, list(value))
            return (
                ()
                if len(value) > _WIDEST_SEARCHED
                else list(value.values() if issubclass(kind, dict) else value)
            )
        if kind is types.FunctionType:
            return list(self._open_function(value))
        if kind is types.MethodType:
            return value.__func__, value.__self__
        if kind in (staticmethod, classmethod):
            return (value.__func__,)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if self._numpy is not None and kind is self._numpy.ndarray:
            if saves and value.flags.writeable and value.size <= _WIDEST_SAVED:
                self._undo.append(functools.partial(self._numpy.copyto, value, value.copy()))
            return ()
        if issubclass(kind, type):
            if not self._is_users(value):
                return ()
            if self._everything:
                self._undo.append(functools.partial(_reset_class, value, dict(vars(value))))
            return *vars(value).values(), *value.__bases__
        is_plain = issubclass(kind, (Module, types.SimpleNamespace, argparse.Namespace)) or self._is_users(
            kind
        )
        return (vars(value), kind) if is_plain and kind.__dictoffset__ else ()

    def _open_function(self, function: types.FunctionType) -> Iterator[Any]:
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
            if self._everything or _holds_tensors(cell.cell_contents):
                self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        if self._frames.own_file(function.__code__) is None:
            return
        yield function.__defaults__
        yield vars(function)
        names = set(_names_in(function.__code__))
        scopes = [function.__globals__]
        scopes += [
            vars(x) for x in map(scopes[0].get, names) if type(x) is types.ModuleType and self._is_users(x)
        ]
        for scope in scopes:
            yield from map(scope.get, names)
            self._save_names(scope, names)

    def _save_names(self, scope: dict[Any, Any], names: Iterable[Any]) -> None:
        wanted = (name for name in names if self._everything or _holds_tensors(scope.get(name)))
        if before := {name: scope.get(name, _ABSENT) for name in wanted}:
            self._undo.append(functools.partial(_reset_names, scope, before))

    def _is_users(self, owner: Any) -> bool:
        """For a class or a Python module."""
        members = (
            getattr(x, "__func__", x) if type(x) in (staticmethod, classmethod) else x
            for x in vars(owner).values()
        )
        if any(self._frames.own_file(x.__code__) for x in members if type(x) is types.FunctionType):
            return True
        name = owner.__name__ if type(owner) is types.ModuleType else owner.__module__
        file = getattr(sys.modules.get(name), "__file__", None)
        if not isinstance(file, str):
            return name == "__main__"
        return self._frames.own_file(compile("", file, "exec")) is not None


def _holds_tensors(value: Any) -> bool:
    """Whether it is a tensor, or a tuple of them such as an LSTM's state."""
    return issubclass(type(value[0] if type(value) is tuple and value else value), torch.Tensor)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, content: list[Any]) -> None:
    if list(map(id, _content(container))) == list(map(id, content)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(content, content[len(content) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _reset_names(scope: dict[str, Any], before: dict[str, Any]) -> None:
    for name, value in before.items():
        if value is _ABSENT:
            scope.pop(name, None)
        else:
            scope[name] = value


def _reset_class(kind: type, before: dict[str, Any]) -> None:
    for name in vars(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)
