"""Packs an element-wise program for csrc/elementwise.cpp, which runs it in one pass over memory."""

import ctypes
import functools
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
_Kinds = tuple[tuple[int, torch.dtype], ...]  # Each tensor's size and dtype.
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
    """Load, one operation and store, without the cost of `bind`, for any tensors of these sizes and dtypes."""

    def __init__(self, function: Any, threads: int, name: str, numbers: bytes, like: _Kinds) -> None:
        count, scalars = len(like), len(numbers) // 8
        sizes, dtypes = [size for size, _ in like], [_DTYPES[dtype] for _, dtype in like]
        self._before = array("q", [threads, 0, 3, count, *sizes, _CODES["load"], 1, 0]).tobytes()
        # The zeros say that no scalar is a list.
        between = [*dtypes, _CODES[name], 0, scalars, *[0] * scalars, _CODES["store"], 1, 0]
        self._between, self._after = array("q", between).tobytes(), array("q", dtypes).tobytes()
        self._pack, self._reports = struct.Struct(f"{count}q").pack, ctypes.c_double * (6 * count)
        self._function, self._numbers = function, numbers
        self._acted, self._largest = slice(2 * count, 3 * count), slice(3 * count, 4 * count)

    def __call__(self, sources: Sequence[Tensor]) -> tuple[list[Tensor], bool, float] | None:
        """The results and the report, or None if it cannot read one of the tensors."""
        addresses = contiguous_addresses(sources)
        if addresses is None:
            return None
        targets, found, pack = list(map(torch.empty_like, sources)), self._reports(), self._pack
        words = self._before + pack(*addresses) + self._between + pack(*map(Tensor.data_ptr, targets))
        if self._function(words + self._after, self._numbers, found):
            return None
        largest = found[self._largest]
        return targets, any(found[self._acted]), math.nan if math.isnan(sum(largest)) else max(largest)


def bind_one(op: Op, like: Sequence[Tensor]) -> OneOperation | None:
    """For tensors on the CPU, and an operation whose scalars are all floats."""
    numbers = array("d", op.scalars).tobytes()  # type: ignore[type-var]  # As a key, this tells -0.0 from 0.0.
    kinds = tuple(zip(map(Tensor.numel, like), map(_dtype_of, like), strict=True))
    return _one_operation(
        native_function("elementwise").__name__, torch.get_num_threads(), op.name, numbers, kinds
    )


@functools.lru_cache(maxsize=256)
def _one_operation(symbol: str, threads: int, name: str, numbers: bytes, like: _Kinds) -> OneOperation | None:
    """`symbol` is there as a key of the cache: it names the instruction set."""
    if not all(dtype in _DTYPES for _, dtype in like):
        return None
    return OneOperation(native_function("elementwise"), threads, name, numbers, like)


def _dtype_codes(tensors: list[Tensor]) -> list[Any]:
    return list(map(_DTYPES.get, map(_dtype_of, tensors)))
