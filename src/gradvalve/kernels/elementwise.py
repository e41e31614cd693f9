"""Runs element-wise programs (see program.py), giving each tensor to the fastest kernel that takes it."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import may_batch, operations_are_traced
from gradvalve.kernels.capture import is_capturing
from gradvalve.kernels.cpu import elementwise as cpu
from gradvalve.kernels.foreach import elementwise as foreach
from gradvalve.kernels.numerics import norm, stacked
from gradvalve.kernels.program import Op, merged_report
from gradvalve.kernels.reference import elementwise as reference
from gradvalve.kernels.selection import backend

# The reference kernel needs several temporaries as large as its input, so it gets this much at a time.
_REFERENCE_BATCH = 2**24
_is_cpu = operator.attrgetter("is_cpu")


def run(program: list[Op]) -> None:
    """Runs a program for what it writes."""
    _run(program, None)


def evaluate(program: list[Op], dtypes: list[torch.dtype]) -> list[Tensor]:
    """Runs a program and returns its values."""
    return _run(program, dtypes)


def bind_one(op: Op, like: Sequence[Tensor]) -> cpu.OneOperation | None:
    """A shortcut for one reporting operation on tensors like these, if it has one."""
    is_simple = op.report is not None and set(map(type, op.scalars)) == {float}
    return (
        cpu.bind_one(op, like)
        if is_simple and all(map(_is_cpu, like)) and _fast_kernel(like) is cpu
        else None
    )


def dry_run_norms(program: list[Op], ord: float) -> Tensor | None:
    """Each tensor's norm after the program, with nothing written or reported. None if no kernel can do that."""
    kernel = _fast_kernel(program[0].buffers[0])
    launch = kernel and (kernel is foreach or ord in kernel.NORM_ORDERS) and kernel.bind(program)
    return launch.norms(ord) if launch else None


def norms(tensors: list[Tensor], ord: float) -> Tensor:
    """Each tensor's norm, as a float64 vector."""
    if (together := dry_run_norms([Op("load", (tensors,))], ord)) is not None:
        return together
    alone = [dry_run_norms([Op("load", ([tensor],))], ord) for tensor in tensors]
    return stacked([norm(x, ord) if one is None else one[0] for x, one in zip(tensors, alone, strict=True)])


def dry_run_unit_norms(program: list[Op]) -> Tensor | None:
    """The same for the 2-norm of each slice along dimension 0, or of a whole vector: tensor after tensor."""
    launch = foreach.bind(program) if _fast_kernel(program[0].buffers[0]) is foreach else None
    return launch.unit_norms() if launch else None


def _fast_kernel(sources: Sequence[Tensor]) -> Any:
    """The kernel of the first accelerator among the tensors' devices, or else the CPU's."""
    if torch.compiler.is_compiling():
        return None
    device = next(itertools.filterfalse(_is_cpu, sources), sources[0]).device
    if (chosen := backend(device)) == "foreach" or (chosen == "triton" and is_capturing(device)):
        return foreach if may_batch() else None
    if operations_are_traced():
        return None
    if chosen == "triton":
        from gradvalve.kernels.triton import elementwise as triton

        return triton
    return cpu if chosen == "cpu" else None


def _run(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    sources = program[0].buffers[0]
    kernel = _fast_kernel(sources)
    if kernel is foreach and dtypes and len(sources) == 1 and sources[0].numel() <= _REFERENCE_BATCH:
        kernel = None  # There is nothing to batch or to split, and the reference reports exactly.
    if kernel and (launch := kernel.bind(program)):
        return _launch(launch, sources, dtypes)
    batches = _batches(program, kernel)
    if len(batches) == 1:
        return _on_reference(program, dtypes)
    reports_by_op: list[list[Any]] = [[] for _ in program]
    results: dict[int, Tensor] = {}
    for positions in batches:
        part = [
            op.for_tensors(positions, op.report and (lambda *found, into=into: into.append(found)))
            for op, into in zip(program, reports_by_op, strict=True)
        ]
        wanted, launch = dtypes and [dtypes[i] for i in positions], kernel and kernel.bind(part)
        values = _launch(launch, part[0].buffers[0], wanted) if launch else _on_reference(part, wanted)
        results.update(zip(positions, values, strict=False))
    for op, reports in zip(program, reports_by_op, strict=True):
        if op.report is not None:
            op.report(*merged_report(reports))
    return [results[i] for i in sorted(results)]


def _batches(program: list[Op], kernel: Any) -> list[list[int]]:
    """The positions of the tensors, grouped for the reference kernel, then all those for the fast one."""
    sources = program[0].buffers[0]
    if torch.compiler.is_compiling():
        return [list(range(len(sources)))]
    slow: list[list[int]] = []
    fast, room = [], 0
    for i, source in enumerate(sources):
        if kernel and kernel.bind([op.for_tensors([i], None) for op in program]):
            fast.append(i)
            continue
        if room <= 0:
            slow.append([])
            room = _REFERENCE_BATCH
        slow[-1].append(i)
        room -= source.numel()
    return [*slow, fast] if fast else slow


def _on_reference(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    values = reference.run(program)
    return [value.to(dtype) for value, dtype in zip(values, dtypes, strict=True)] if dtypes else []


def _launch(launch: Any, sources: list[Tensor], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    targets = [torch.empty_like(t, dtype=dtype) for t, dtype in zip(sources, dtypes or (), strict=False)]
    launch.run(targets)
    return targets
