"""Packs an element-wise program for csrc/elementwise.cpp, which runs it in one pass over memory."""

import ctypes
import math
import operator
import struct
from array import array

import torch
from torch import Tensor

from ..._torch.tensors import is_plain_memory
from ..program import REPORTING_FREEZES, WRITES, Op, in_same_order, untracked
from ..selection import native_function

_CODES = {name: code for code, name in enumerate(WRITES)}
_DTYPES = {torch.float32: 0, torch.bfloat16: 1}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
NORM_ORDERS = (1.0, 2.0, math.inf)
_dtype_of, _is_cpu = operator.attrgetter("dtype"), operator.attrgetter("is_cpu")
_pack_clamp, _pack_bounds, _ClampResults = (
    struct.Struct("20q").pack,
    struct.Struct("2d").pack,
    ctypes.c_double * 6,
)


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
        last = [_CODES["store"], 1, 0, *_described(targets)] if targets else []
        found, count = self._call(last, [], rehearse=False), self._count
        for k, op in enumerate(self._program):
            for b in WRITES[op.name]:
                if b < len(op.buffers):
                    torch.autograd.graph.increment_version(op.buffers[b])
            if op.report is None:
                continue
            start = 2 * k * count
            first, second = found[start : start + count], found[start + count : start + 2 * count]
            if op.name in REPORTING_FREEZES:
                triples = zip(first, second, op.scalars[0], strict=True)  # type: ignore[arg-type]
                op.report(any(stuck > tolerance * moved for stuck, moved, tolerance in triples), None)
            else:
                op.report(any(first), math.nan if math.isnan(sum(second)) else max(second))

    def norms(self, ord: float) -> Tensor:
        """Each tensor's norm after the program, which is only rehearsed: it writes and reports nothing."""
        values = self._call([_CODES["norm"], 0, 1, False], [ord], rehearse=True)[-self._count :]
        return torch.frombuffer(
            array("d", map(math.sqrt, values)) if ord == 2 else values, dtype=torch.float64
        )

    def _call(self, last_op: list[int], its_numbers: list[float], *, rehearse: bool) -> "array[float]":
        length = len(self._program) + bool(last_op)
        words = [torch.get_num_threads(), rehearse, length, self._count, *self._words, *last_op]
        return _call(words, self._numbers + its_numbers, 2 * self._count * length)


def bind(program: list[Op]) -> Launch | None:
    """None if the kernel must not be given one of the tensors."""
    sources, columns = program[0].buffers[0], {}
    sizes, contiguous = list(map(Tensor.numel, sources)), None
    for op in program:
        for scalar in op.scalars:
            if isinstance(scalar, Tensor) and not (scalar.is_cpu and untracked([scalar])):
                return None
        for column in op.buffers:
            if id(column) in columns:
                continue
            if (described := _described_if_plain(column)) is None:
                return None
            in_order = all(map(Tensor.is_contiguous, column))
            contiguous = in_order if contiguous is None else contiguous
            if column is not sources and list(map(Tensor.numel, column)) != sizes:
                return None
            if not (in_order and contiguous) and not all(map(in_same_order, column, sources)):
                return None
            columns[id(column)] = described
    return Launch(program, sizes, columns)


def clamp(source: Tensor, low: float, high: float) -> tuple[Tensor, bool, float] | None:
    """The commonest program, without the cost of building it: the result, and the clamp's report."""
    dtype = _DTYPES.get(source.dtype)
    if dtype is None or not (is_plain_memory(source) and source.is_contiguous() and untracked([source])):
        return None
    if not source.untyped_storage().data_ptr():
        return None
    target, found = torch.empty_like(source), _ClampResults()
    load, store = (_CODES["load"], 1, 0, source.data_ptr()), (_CODES["store"], 1, 0, target.data_ptr())
    words = _pack_clamp(
        torch.get_num_threads(),
        0,
        3,
        1,
        source.numel(),
        *load,
        dtype,
        _CODES["clamp"],
        0,
        2,
        0,
        0,
        *store,
        dtype,
    )
    if native_function("elementwise")(words, _pack_bounds(low, high), found):
        return None
    return target, found[2] != 0, found[3]


def _call(words: list[int], numbers: list[float], results: int) -> "array[float]":
    found = array("d", bytes(8 * results))
    address = ctypes.c_void_p(found.buffer_info()[0])
    if native_function("elementwise")(array("q", words).tobytes(), array("d", numbers).tobytes(), address):
        raise MemoryError("The element-wise kernel could not allocate its table.")
    return found


def _described(tensors: list[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, tensors), *map(_DTYPES.__getitem__, map(_dtype_of, tensors))]


def _described_if_plain(tensors: list[Tensor]) -> list[int] | None:
    """Addresses and dtypes. It runs for every tensor at every step, so its loops stay in C."""
    if not (
        _PLAIN_TYPES.issuperset(map(type, tensors)) and all(map(_is_cpu, tensors)) and untracked(tensors)
    ):
        return None
    try:
        described = _described(tensors)
    except (KeyError, RuntimeError):  # Another dtype, or no memory of its own.
        return None
    # Storage that was freed, as FSDP does, leaves an address that is only the tensor's offset.
    freed = min(described[: len(tensors)]) <= 4 * max(map(Tensor.storage_offset, tensors)) and any(
        tensor.numel() and not tensor.untyped_storage().data_ptr() for tensor in tensors
    )
    return None if freed or any(map(Tensor.is_neg, tensors)) else described
