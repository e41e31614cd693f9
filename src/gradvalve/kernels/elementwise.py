"""Runs element-wise programs (see `program`), giving each tensor to the fastest kernel that takes it."""

from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import operations_are_watched
from .cpu import elementwise as cpu
from .program import Op, moved, widest_dtype
from .reference import elementwise as reference
from .reference.norms import norm, stacked
from .selection import backend


def run(program: list[Op]) -> None:
    """Runs a program for what it writes."""
    _run_parts(program, None)


def evaluate(program: list[Op], dtypes: list[torch.dtype]) -> list[Tensor]:
    """Runs a program and returns its values. Those that it does not change may be the sources themselves."""
    return _run_parts(program, dtypes)


def can_rehearse(program: list[Op], ord: float) -> bool:
    """Whether `norms` takes this program, though it does more than load."""
    kernel, fast, slow = _parts(program)
    return bool(fast) and not slow and ord in kernel.NORM_ORDERS


def norms(program: list[Op], ord: float) -> Tensor:
    """Each tensor's norm after the program, as a float64 vector. Nothing is written or reported."""
    kernel, fast, slow = _parts(program)
    if not fast or ord not in kernel.NORM_ORDERS:
        return stacked([norm(tensor, ord) for tensor in program[0].buffers[0]])
    if not slow:
        return kernel.norms(program, ord)
    values = dict(zip(fast, kernel.norms([op.narrowed(fast, None) for op in program], ord), strict=True))
    sources = program[0].buffers[0]
    return stacked([values[i] if i in values else norm(source, ord) for i, source in enumerate(sources)])


def _parts(program: list[Op]) -> tuple[Any, list[int], list[int]]:
    """A fast kernel, the positions that it takes, and the rest."""
    sources = program[0].buffers[0]
    positions = list(range(len(sources)))
    if operations_are_watched() or torch.compiler.is_compiling() or backend(sources[0].device) != "cpu":
        return None, [], positions
    refused = cpu.refused(program)
    return cpu, [i for i in positions if i not in refused] if refused else positions, sorted(refused)


def _run_parts(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    kernel, fast, slow = _parts(program)
    if not fast:
        return _on_reference(program, dtypes)
    if not slow:
        return _on_fast_kernel(kernel, program, dtypes)
    heard: list[list[Any]] = [[] for _ in program]
    results: dict[int, Tensor] = {}
    for indices in (slow, fast):
        part = [
            op.narrowed(indices, op.report and (lambda *found, into=into: into.append(found)))
            for op, into in zip(program, heard, strict=True)
        ]
        wanted = dtypes and [dtypes[i] for i in indices]
        values = _on_reference(part, wanted) if indices is slow else _on_fast_kernel(kernel, part, wanted)
        results.update(zip(indices, values, strict=False))
    for op, reports in zip(program, heard, strict=True):
        if op.report is not None:
            op.report(*(_larger(*pair) for pair in zip(*reports, strict=True)))
    return [results[i] for i in sorted(results)]


def _larger(first: Tensor | None, second: Any) -> Any:
    if first is None:
        return None
    dtype = torch.bool if first.dtype == torch.bool else widest_dtype(first.device)
    if not isinstance(second, Tensor):
        second = torch.tensor(second, dtype=dtype, device="cpu")
    return torch.maximum(first, moved(second, first.device, dtype))


def _on_reference(program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    values = reference.run(program)
    return [value.to(dtype) for value, dtype in zip(values, dtypes, strict=True)] if dtypes else []


def _on_fast_kernel(kernel: Any, program: list[Op], dtypes: list[torch.dtype] | None) -> list[Tensor]:
    if dtypes is None:
        kernel.run(program)
        return []
    targets = [torch.empty_like(t, dtype=d) for t, d in zip(program[0].buffers[0], dtypes, strict=True)]
    kernel.run([*program, Op("store", (targets,))])
    return targets
