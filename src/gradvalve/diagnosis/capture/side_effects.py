"""Undoes what the script's code changes when it is run once more than it would have been."""

import contextlib
import functools
import gc
import io
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gradvalve._torch.backward import AroundEachOperation, Operator, Signature
from gradvalve._torch.tensors import is_in_memory, storage_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.measure import tensors_in

_UNDECLARED_WRITES = ("running_mean", "running_var")  # Batch norm's schemas do not say that it writes these.
_signature = functools.lru_cache(maxsize=1024)(Signature)


def generator_savers() -> dict[int, Callable[[Any], Callable[[], object]]]:
    """By the id of Python's or NumPy's class of generator: a function that saves one's state, and returns the undo."""
    savers: dict[int, Any] = {id(random.Random): lambda x: functools.partial(x.setstate, x.getstate())}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        savers[id(numpy.RandomState)] = lambda x: functools.partial(x.set_state, x.get_state(legacy=False))
        savers[id(numpy.Generator)] = lambda x: functools.partial(
            setattr, x.bit_generator, "state", x.bit_generator.state
        )
    return savers


class Journal:
    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()  # Latest first.
        self._temporaries: WeakIdDict[bool] = WeakIdDict()  # The storages that the recomputation has made.
        self._has_objects = False

    def note_objects(self) -> None:
        """Python cannot report writes to attributes, so every module and random generator is noted beforehand."""
        if self._has_objects:
            return
        self._has_objects, savers = True, generator_savers()
        for value in gc.get_objects():
            kind = type(value)  # Not `isinstance`, which would make a lazy proxy load its target.
            if issubclass(kind, Module):
                for table in (vars(value), vars(value).get("_buffers")):
                    if type(table) is dict:
                        self.undo.callback(_restore_entries, table, dict(table))
                for items in (x for x in vars(value).values() if type(x) is list):
                    self.undo.callback(items.__setitem__, slice(None), items[:])
            elif (save := savers.get(id(kind))) is not None:
                self.undo.callback(save(value))

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        signature = _signature(operator)
        given = dict(zip(signature.names, args, strict=False), **kwargs)
        if (generator := given.get("generator")) is not None:
            self.undo.callback(generator.set_state, generator.get_state())
        for tensor in tensors_in([given.get(name) for name in (*signature.written, *_UNDECLARED_WRITES)]):
            storage = storage_of(tensor)
            is_lasting = storage is None or (storage not in self._temporaries and storage.nbytes() > 0)
            if is_lasting and not signature.is_inplace_view:
                self.undo.callback(_restore_values, tensor, tensor.clone())
        result = operator(*args, **kwargs)
        if not (signature.is_view or signature.written):
            inputs = [storage_of(x) for x in tensors_in(args)]
            for storage in map(storage_of, tensors_in((result,))):
                if storage is not None and not any(storage is other for other in inputs):
                    self._temporaries[storage] = True
        return result

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the function, and drops what it prints.

        It records writes to tensors, attributes of modules, and random generators other than PyTorch's default ones.
        """
        self.note_objects()
        with AroundEachOperation(self.run), contextlib.redirect_stdout(io.StringIO()):
            return function(*args)


def _restore_entries(table: dict[str, Any], before: dict[str, Any]) -> None:
    for name in table.keys() - before.keys():
        del table[name]
    table.update(before)


def _restore_values(tensor: Tensor, before: Tensor) -> None:
    # An `out=` argument may have been resized, and FSDP frees the memory of its gathered parameters.
    if tensor.shape == before.shape and (is_in_memory(tensor) or storage_of(tensor) is None):
        with torch.no_grad():
            tensor.data.copy_(before)


_journals: list[Journal] = []


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """At its end, undoes what was `recorded` meanwhile."""
    _journals.append(journal := Journal())
    try:
        with journal.undo:
            yield
    finally:
        _journals.remove(journal)


def is_undoing() -> bool:
    return bool(_journals)


def recorded(function: Callable[..., Any], *args: Any) -> Any:
    """`Journal.call`, inside `undone`."""
    return _journals[-1].call(function, *args)
