"""Runs element-wise programs (see program.py), giving each tensor to the fastest kernel that takes it."""

from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import operations_are_traced
from gradvalve.kernels.cpu import elementwise as cpu
from gradvalve.kernels.numerics import as_wide_tensor, norm, stacked
from gradvalve.kernels.program import Op
from gradvalve.kernels.reference import elementwise as reference
from gradvalve.kernels.selection import backend

# The reference kernel needs several temporaries as large as its input, so it gets this much at a time.
_REFERENCE_BATCH = 2**24


def run(program: list[Op]) -> None:
    """Runs a program for what it writes."""
    _run(program, None)


def evaluate(program: list[Op], dtypes: list[torch.dtype]) -> list[Tensor]:
    """Runs a program and returns its values."""
    return _run(program, dtypes)


def run_one(op: Op, source: Tensor) -> tuple[Tensor, bool, float] | None:
    """A shortcut for one reporting operation on one tensor: the result and the report, or None if it has none."""
    is_simple = op.report is not None and set(map(type, op.scalars)) == {float} and not source.requires_grad
    return cpu.run_one(op, source) if is_simple and _fast_kernel(source) is cpu else None


def dry_run_norms(program: list[Op], ord: float) -> Tensor | None:
    """Each tensor's norm after the program, with nothing written or reported. None if no kernel can do that."""
    kernel = _fast_kernel(program[0].buffers[0][0])
    launch = kernel and ord in kernel.NORM_ORDERS and kernel.bind(program)
    return launch.norms(ord) if launch else None


def norms(tensors: list[Tensor], ord: float) -> Tensor:
    """Each tensor's norm, as a float64 vector."""
    if (together := dry_run_norms([Op("load", (tensors,))], ord)) is not None:
        return together
    alone = [dry_run_norms([Op("load", ([tensor],))], ord) for tensor in tensors]
    return stacked([norm(x, ord) if one is None else one[0] for x, one in zip(tensors, alone, strict=True)])


def _fast_kernel(first: Tensor) -> Any:
    if operations_are_traced() or torch.compiler.is_compiling():
        return None
    if (chosen := backend(first.device)) == "triton":
        from gradvalve.kernels.triton import elementwise as triton

        return triton
    return cpu if chosen == "cpu" else None


def _run(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    sources = program[0].buffers[0]
    kernel = _fast_kernel(sources[0])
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
            acted, norms = zip(*reports, strict=True)
            op.report(_largest(acted) > 0, None if norms[0] is None else _largest(norms))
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


def _largest(values: tuple[Any, ...]) -> Tensor:
    device = getattr(values[0], "device", torch.device("cpu"))
    return torch.stack([as_wide_tensor(value, device) for value in values]).amax()


def _on_reference(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    values = reference.run(program)
    return [value.to(dtype) for value, dtype in zip(values, dtypes, strict=True)] if dtypes else []


def _launch(launch: Any, sources: list[Tensor], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    targets = [torch.empty_like(t, dtype=dtype) for t, dtype in zip(sources, dtypes or (), strict=False)]
    launch.run(targets)
    return targets
