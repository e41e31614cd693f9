"""Packs an element-wise program into the table that `operations` reads, and runs it in one launch."""

import itertools
import math
from array import array

import torch
import triton.language as tl
from torch import Tensor

from gradvalve._torch.tensors import plain_addresses
from gradvalve.kernels.numerics import detached
from gradvalve.kernels.program import Op, Scalar, count_writes, in_same_order, need_no_graph
from gradvalve.kernels.table import FREEZES, OPERATIONS, opcodes
from gradvalve.kernels.triton import numbers, operations
from gradvalve.kernels.triton.launching import launch, serves

NORM_ORDERS = (1.0, 2.0, math.inf)
_SUPPORTED = opcodes("triton")
_DTYPES = {
    torch.float32: numbers.FLOAT32.value,
    torch.bfloat16: numbers.BFLOAT16.value,
    torch.float16: numbers.FLOAT16.value,
}


class Launch:
    """A program whose every tensor has been checked."""

    def __init__(self, program: list[Op]) -> None:
        self._program, self._sources = program, program[0].buffers[0]
        self._sizes = [source.numel() for source in self._sources]
        blocks = (-(-size // operations.BLOCK.value) for size in self._sizes)
        *self._first_blocks, self._blocks = itertools.accumulate(blocks, initial=0)

    def run(self, targets: list[Tensor]) -> None:
        """`targets`, if any, made with `empty_like` from the sources, receive the final values."""
        table, outline = self._table([*self._program, Op("store", (targets,))] if targets else self._program)
        self._launch(table, outline, None, 0)
        for op, (_, start, *_) in zip(self._program, outline, strict=False):
            count_writes(op)
            if op.report is None:
                continue
            first, second, floats = table[:, start], table[:, start + 1], table.view(torch.float64)
            if OPERATIONS[op.name].reports is FREEZES:
                op.report((first > floats[:, start + 2] * second).any(), None)
            else:
                op.report(first.any(), floats[:, start + 1].amax())

    def norms(self, ord: float) -> Tensor:
        """Each tensor's norm after the program, from a dry run that writes and reports nothing."""
        table, outline = self._table(self._program)
        partials = table.new_empty(max(self._blocks, 1), dtype=torch.float64)
        norms = partials.new_empty(len(table))
        self._launch(table, outline, partials, float(ord))
        launch(operations.finish_norms, (len(table),), table, partials, norms, table.shape[1], float(ord))
        return norms

    def _launch(self, table: Tensor, outline: tuple, partials: Tensor | None, ord: float) -> None:
        if self._blocks:
            count, width = table.shape
            launch(operations.run_program, (self._blocks,), table, count, partials, width, outline, ord)

    def _table(self, program: list[Op]) -> tuple[Tensor, tuple]:
        count, device = len(self._sizes), self._sources[0].device
        words, outline, resident = array("q", self._first_blocks + self._sizes), [], {}
        for op in program:
            name = tl.constexpr(op.name)  # Triton 3.5 cannot compile a bare string inside a tuple.
            outline.append((name, len(words) // count, len(op.scalars), len(op.buffers), bool(op.report)))
            words.frombytes(bytes(16 * count))
            for scalar in op.scalars:
                if isinstance(scalar, Tensor) and scalar.device == device:
                    resident[len(words) // count], scalar = detached(scalar), 0.0
                words.frombytes(array("d", _each(op, scalar, count)).tobytes())
            for column in op.buffers:
                words.extend(map(Tensor.data_ptr, column))
                words.extend(_DTYPES[tensor.dtype] for tensor in column)
        rows = torch.frombuffer(words, dtype=torch.int64).view(-1, count).T
        # From pinned memory, the copy does not make the host wait.
        staged = torch.empty(rows.shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        table = staged.copy_(rows).to(device, non_blocking=True)
        for position, scalar in resident.items():
            table.view(torch.float64)[:, position].copy_(scalar)
        return table, tuple(outline)


def bind(program: list[Op]) -> Launch | None:
    """None if the kernel lacks an operation, or must not be given one of the tensors."""
    sources = program[0].buffers[0]
    device = sources[0].device
    scalars = [scalar for op in program for scalar in op.scalars if isinstance(scalar, Tensor)]
    columns = [column for op in program for column in op.buffers]
    tensors = list(itertools.chain(scalars, *columns))
    if not (serves(device) and all(op.name in _SUPPORTED for op in program) and need_no_graph(tensors)):
        return None
    if plain_addresses(tensors) is None or not all(x.is_cpu or x.device == device for x in scalars):
        return None
    for column in columns:
        if list(map(Tensor.numel, column)) != list(map(Tensor.numel, sources)):
            return None
        for tensor, source in zip(column, sources, strict=True):
            if not (tensor.dtype in _DTYPES and tensor.device == device and in_same_order(tensor, source)):
                return None
    return Launch(program)


def _each(op: Op, scalar: Scalar, count: int) -> list[float]:
    value = scalar.tolist() if isinstance(scalar, Tensor) else scalar
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{op.name} has {len(value)} scalars for {count} tensors")
    return value
