"""The weak identity dictionary sets private attributes of PyTorch's, so that no Python runs when a key dies."""

import gc
import sys
import weakref

import pytest
import torch

from gradvalve._torch.weak import WeakIdDict

each_kind = pytest.mark.parametrize(
    ("options", "make"), [((), lambda: torch.ones(2)), ((weakref.ref,), lambda: torch.UntypedStorage(1))]
)


@each_kind
def test_an_entry_goes_with_its_key_and_no_python_runs_for_that(options, make):
    table, keys, calls = WeakIdDict(*options), [make(), make()], []
    table[keys[0]], table[keys[1]] = "first", "second"
    assert (table[keys[0]], make() in table, len(table.items())) == ("first", False, 2)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del keys[0]
    sys.setprofile(None)
    assert ([value for _, value in table.items()], len(table), calls) == (["second"], 1, [])


@each_kind
def test_values_go_with_the_table_without_the_garbage_collector(options, make):
    table, key = WeakIdDict(*options), make()
    gc.disable()
    try:
        value = weakref.ref(table.setdefault(key, torch.ones(1)))
        del table
        assert value() is None
    finally:
        gc.enable()


def test_a_key_that_only_another_entry_holds_dies_quietly_with_the_dictionary(monkeypatch):
    raised = []
    monkeypatch.setattr(sys, "unraisablehook", raised.append)
    table, first, second = WeakIdDict(), torch.ones(1), torch.ones(1)
    table[first], table[second] = second, None
    del second, table
    assert not raised
