"""The table of operations is what the kernels implement."""

import pytest
import torch

from gradvalve import kernels
from gradvalve.kernels import elementwise, table
from gradvalve.kernels.program import Op
from gradvalve.kernels.reference import elementwise as reference
from tests.kernels.programs import PROGRAMS


def test_each_operation_has_a_reference_and_a_program_that_gives_it_the_arguments_of_its_row():
    ops = [op for make in PROGRAMS.values() for op in make(lambda *_: [None], 1, None)]
    elementwise_names = table.OPERATIONS.keys() - {"norm", "clip_norm"}
    assert all(callable(getattr(reference, f"_{name}")) for name in elementwise_names)
    assert {op.name for op in ops} | {"load", "store"} == elementwise_names
    for op in ops:
        row = table.OPERATIONS[op.name]
        for given, names in ((op.buffers, row.buffers.split()), (op.scalars, row.scalars.split())):
            assert sum(not name.endswith("?") for name in names) <= len(given) <= len(names), op.name


@pytest.mark.cpu_only
def test_an_operation_may_exist_in_the_reference_alone(monkeypatch):
    monkeypatch.setitem(table.OPERATIONS, "cube", table.Operation())
    monkeypatch.setattr(reference, "_cube", lambda values, op: [value**3 for value in values], raising=False)
    program = [
        Op("load", ([torch.tensor([1.0, 2.0]), torch.tensor(-3.0)],)),
        Op("cube"),
        Op("clamp", (), (-9.0, 5.0)),
    ]
    with kernels.forced("cpu"):
        assert [x.tolist() for x in elementwise.evaluate(program, [torch.float32] * 2)] == [[1, 5], -9]
