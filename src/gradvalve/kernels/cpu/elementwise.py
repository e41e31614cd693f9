"""Packs an element-wise program for csrc/elementwise.cpp, which runs it in one pass over memory."""

import ctypes
import math
import operator
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import contiguous_addresses, plain_addresses
from gradvalve.kernels.program import Op, count_writes, in_same_order, need_no_graph
from gradvalve.kernels.selection import native_function
from gradvalve.kernels.table import FREEZES, OPERATIONS, opcodes

NORM_ORDERS = (1.0, 2.0, math.inf)
_CODES = opcodes("cpu")
_DTYPES = {torch.float32: 0, torch.bfloat16: 1}
_dtype_of, _is_cpu = operator.attrgetter("dtype"), operator.attrgetter("is_cpu")


class Launch:
    """A program whose every tensor has been checked, in the layout that `Program` in the C++ source reads."""

    def __init__(self, program: list[Op], sizes: list[int], columns: dict[int, list[int]]) -> None:
        self._program, self._count = program, len(sizes)
        self._words = list(sizes)
        self._numbers: list[float] = []
        for op in program:
            self._words += (_CODES[op.name], len(op.buffers), len(op.scalars))
            for column in op.buffers:
                self._words += columns[id(column)]
            for scalar in op.scalars:
                value = scalar.tolist() if isinstance(scalar, Tensor) else scalar
                if isinstance(value, list) and len(value) != len(sizes):
                    raise ValueError(f"{op.name} has {len(value)} scalars for {len(sizes)} tensors")
                self._words.append(isinstance(value, list))
                self._numbers += value if isinstance(value, list) else [value]

    def run(self, targets: list[Tensor]) -> None:
        """`targets`, if any, made with `empty_like` from the sources, receive the final values."""
        store = [_CODES["store"], 1, 0, *map(Tensor.data_ptr, targets), *_dtype_codes(targets)]
        found, count = self._call(store if targets else [], [], dry_run=False), self._count
        for k, op in enumerate(self._program):
            count_writes(op)
            if op.report is None:
                continue
            start = 2 * k * count
            first, second = found[start : start + count], found[start + count : start + 2 * count]
            if OPERATIONS[op.name].reports is FREEZES:
                triples = zip(first, second, op.scalars[0], strict=True)  # type: ignore[arg-type]
                op.report(any(stuck > tolerance * moved for stuck, moved, tolerance in triples), None)
            else:
                op.report(any(first), math.nan if math.isnan(sum(second)) else max(second))

    def norms(self, ord: float) -> Tensor:
        """Each tensor's norm after the program, from a dry run that writes and reports nothing."""
        values = self._call([_CODES["norm"], 0, 1, False], [ord], dry_run=True)[-self._count :]
        norms = array("d", map(math.sqrt, values)) if ord == 2 else values
        return torch.frombuffer(norms, dtype=torch.float64)

    def _call(self, last_op: list[int], its_numbers: list[float], *, dry_run: bool) -> "array[float]":
        length = len(self._program) + bool(last_op)
        words = [torch.get_num_threads(), dry_run, length, self._count, *self._words, *last_op]
        table, numbers = array("q", words).tobytes(), array("d", self._numbers + its_numbers).tobytes()
        found = array("d", bytes(16 * self._count * length))
        if native_function("elementwise")(table, numbers, ctypes.c_void_p(found.buffer_info()[0])):
            raise MemoryError("The element-wise kernel could not allocate its table.")
        return found


def bind(program: list[Op]) -> Launch | None:
    """None if the kernel lacks an operation, or must not be given one of the tensors."""
    sources, columns = program[0].buffers[0], {}
    sizes, contiguous = list(map(Tensor.numel, sources)), None
    for op in program:
        if op.name not in _CODES:
            return None
        for scalar in op.scalars:
            if isinstance(scalar, Tensor) and not (scalar.is_cpu and need_no_graph([scalar])):
                return None
        for column in op.buffers:
            if id(column) in columns:
                continue
            addresses = plain_addresses(column)
            if addresses is None or not (all(map(_is_cpu, column)) and need_no_graph(column)):
                return None
            if None in (dtypes := _dtype_codes(column)):
                return None
            in_order = all(map(Tensor.is_contiguous, column))
            contiguous = in_order if contiguous is None else contiguous
            if column is not sources and list(map(Tensor.numel, column)) != sizes:
                return None
            if not (in_order and contiguous) and not all(map(in_same_order, column, sources)):
                return None
            columns[id(column)] = addresses + dtypes
    return Launch(program, sizes, columns)


class OneOperation:
    """Load, `op` and store, without the cost of `bind`, for any tensors with the sizes and dtypes of `like`."""

    def __init__(self, op: Op, like: list[Tensor], dtypes: list[int]) -> None:
        count, scalars = len(like), len(op.scalars)
        self._before = torch.get_num_threads(), 0, 3, count, *map(Tensor.numel, like), _CODES["load"], 1, 0
        # The zeros say that no scalar is a list.
        self._between = *dtypes, _CODES[op.name], 0, scalars, *[0] * scalars, _CODES["store"], 1, 0
        self._dtypes, self._numbers = dtypes, struct.pack(f"{scalars}d", *op.scalars)
        self._format, self._reports = f"{13 + scalars + 5 * count}q", ctypes.c_double * (6 * count)
        self._function = native_function("elementwise")

    def __call__(self, sources: Sequence[Tensor]) -> tuple[list[Tensor], bool, float] | None:
        """The results and the report, or None if it cannot read one of the tensors."""
        addresses = contiguous_addresses(sources)
        if addresses is None:
            return None
        count, targets, found = len(sources), list(map(torch.empty_like, sources)), self._reports()
        words = *self._before, *addresses, *self._between, *map(Tensor.data_ptr, targets), *self._dtypes
        if self._function(struct.pack(self._format, *words), self._numbers, found):
            return None
        acted, largest = found[2 * count : 3 * count], found[3 * count : 4 * count]
        return targets, any(acted), math.nan if math.isnan(sum(largest)) else max(largest)


def bind_one(op: Op, like: list[Tensor]) -> OneOperation | None:
    dtypes = _dtype_codes(like)
    return None if None in dtypes or not all(map(_is_cpu, like)) else OneOperation(op, like, dtypes)


def _dtype_codes(tensors: list[Tensor]) -> list[Any]:
    return list(map(_DTYPES.get, map(_dtype_of, tensors)))
