"""Runs an element-wise program chunk by chunk, so that its temporaries stay under 1 GiB for any model."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.amp import autocast_off
from gradvalve._torch.tensors import are_plain
from gradvalve.kernels import capture
from gradvalve.kernels.foreach import chunks, norms, units
from gradvalve.kernels.foreach.chunks import Piece, Values
from gradvalve.kernels.foreach.operations import ChunkRun, buffers_needed
from gradvalve.kernels.foreach.reports import Changes, Freezes, symmetric_limit
from gradvalve.kernels.numerics import in_range_of, joined, moved, split_factor, widest_dtype, working_dtype
from gradvalve.kernels.program import Op, Scalar, in_same_order, merged_report, need_no_graph
from gradvalve.kernels.table import FREEZES, OPERATIONS, opcodes

_SUPPORTED = opcodes("foreach")
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_dtype_of, _device_of, _shape_of = map(operator.attrgetter, ("dtype", "device", "shape"))


class Launch:
    """A program whose every tensor has been checked."""

    def __init__(self, program: list[Op]) -> None:
        self._program, self._sources = program, program[0].buffers[0]

    def run(self, targets: list[Tensor]) -> None:
        """`targets`, if any, made with `empty_like` from the sources, receive the final values."""
        program = [*self._program, Op("store", (targets,))] if targets else self._program
        results = [group.run() for group in _groups(program)]
        for op, found in zip(program, zip(*results, strict=True), strict=True):
            if op.report is not None:
                op.report(*merged_report(found))

    def norms(self, ord: float) -> Tensor:
        """Each tensor's norm after the program, from a dry run that writes and reports nothing."""
        device, found, positions = self._sources[0].device, [], []
        for group in _groups(self._program):
            is_direct = norms.is_direct(group.dtype, group.device, ord)
            measure = functools.partial(norms.piece_norms, ord=ord)
            for pieces, vector in group.dry_run(measure, 0 if is_direct else norms.BUFFERS):
                found.append(moved(vector, device))
                positions += [group.positions[piece.position] for piece in pieces]
        if not found:
            return torch.zeros(len(self._sources), dtype=widest_dtype(device), device=device)
        return norms.by_tensor(joined(found), positions, len(self._sources), ord)

    def unit_norms(self) -> Tensor:
        """The same for the 2-norms of all units (units.py), tensor after tensor."""
        found: list[list[tuple[Piece, Tensor]]] = [[] for _ in self._sources]
        for group in _groups(self._program):
            for pieces, vectors in group.dry_run(units.unit_norms, units.BUFFERS):
                for piece, vector in zip(pieces, vectors, strict=True):
                    found[group.positions[piece.position]].append((piece, vector))
        wholes = map(units.of_whole_tensor, self._sources, found)
        return joined([moved(whole, self._sources[0].device) for whole in wholes])


class _Group:
    """The tensors of a program that can share a foreach operation."""

    def __init__(self, program: list[Op], positions: list[int]) -> None:
        self.positions, self._sources = positions, program[0].buffers[0]
        self.device, self.dtype = self._sources[0].device, working_dtype(self._sources[0].dtype)
        self._program = list(map(self._prepared, program))

    def run(self) -> list[Any]:
        """Returns each operation's report."""
        program, gatherers = self._program, [op.report and self._gatherer(op) for op in self._program]
        names = [op.name for op in program]
        unpacked = names == ["load", "store"]
        if self._can_change_sources():
            program, unpacked = program[:-1], True
        with autocast_off(self._sources[0]):
            for chunk in chunks.cut(self._sources, self.dtype, 0 if unpacked else buffers_needed(program, 1)):
                ChunkRun(chunk, dry_run=False, unpacked=unpacked).run(program, gatherers)
            return [gatherer and gatherer.result() for gatherer in gatherers]

    def dry_run(self, measure: Callable[[Values], Any], buffers: int) -> list[tuple[list[Piece], Any]]:
        """Each chunk's pieces, and `measure` of their final values. It holds this many buffers, x among them."""
        program = self._program
        unpacked = not buffers and [op.name for op in program] == ["load"]
        with autocast_off(self._sources[0]):
            return [
                (chunk.pieces, measure(ChunkRun(chunk, dry_run=True, unpacked=unpacked).run(program, [])))
                for chunk in chunks.cut(
                    self._sources, self.dtype, 0 if unpacked else buffers_needed(program, buffers)
                )
            ]

    def _can_change_sources(self) -> bool:
        """Whether the program ends in the sources, and foreach operations on those would give the same bits."""
        first, between, last = self._program[0], self._program[1:-1], self._program[-1]
        if (first.name, last.name) != ("load", "store") or not all(
            map(operator.is_, self._sources, last.buffers[0])
        ):
            return False
        dtype = self._sources[0].dtype

        def suits(op: Op) -> bool:
            if op.name == "clamp" and (limit := symmetric_limit(op)) is not None:
                return limit == in_range_of(dtype, limit)
            is_one_each = any(isinstance(scalar, Tensor) and scalar.ndim for scalar in op.scalars)
            return op.name == "scale" and dtype == self.dtype and not is_one_each

        return all(map(suits, between)) and (dtype == self.dtype or len(between) == 1)

    def _gatherer(self, op: Op) -> Changes | Freezes:
        is_freezes = OPERATIONS[op.name].reports is FREEZES
        return Freezes(op, self._sources, self.dtype) if is_freezes else Changes(op)

    def _prepared(self, op: Op) -> Op:
        """The operation with scalars that are floats, or tensors on the device in the working dtype."""
        scalars = list(map(self._on_host_or_device, op.scalars))
        if op.name == "scale" and self.dtype != torch.float64:
            scalars = _float32_factors(scalars[0])
        elif op.name == "scale_units":
            op = op._replace(buffers=([moved(factors, self.device) for factors in op.buffers[0]],))
        return op._replace(scalars=tuple(map(self._narrowed, scalars)))

    def _on_host_or_device(self, scalar: Scalar) -> Scalar:
        if not isinstance(scalar, Tensor):
            return scalar
        if scalar.is_cpu and self.device.type != "cpu":
            capture.refuse(self.device, "This call", *capture.ON_THE_CPU)
            return scalar.double().tolist()
        return moved(scalar, self.device)

    def _narrowed(self, scalar: Scalar) -> Scalar:
        if isinstance(scalar, Tensor):
            return scalar.to(self.dtype)
        return scalar if isinstance(scalar, list) else in_range_of(self.dtype, float(scalar))


def _float32_factors(factor: Scalar) -> list[Any]:
    """One factor or two, whose product is the given one, which may lie beyond the range of float32."""
    if isinstance(factor, Tensor):
        return list(split_factor(factor)) if factor.dtype == torch.float64 else [factor]
    numbers = factor if isinstance(factor, list) else [factor]
    if all(not number or 2.0**-100 <= abs(number) <= 2.0**100 for number in set(numbers)):
        return [factor]
    firsts = [min(max(abs(number), 2.0**-100), 2.0**100) for number in numbers]
    seconds = [
        in_range_of(torch.float32, number / first) for number, first in zip(numbers, firsts, strict=True)
    ]
    return [firsts, seconds] if isinstance(factor, list) else [*firsts, *seconds]


def _groups(program: list[Op]) -> list[_Group]:
    """CUDA batches only tensors that agree in dtype, and whose buffers all lie densely in one order."""
    sources, columns = program[0].buffers[0], _columns(program)
    kinds: list[Any] = [map(_device_of, sources), *(map(_dtype_of, column) for column in columns)]
    if not all(all(map(Tensor.is_contiguous, column)) for column in columns):
        kinds.append(map(all, zip(*(map(in_same_order, column, sources) for column in columns), strict=True)))
    keys = zip(*kinds, strict=True)
    alike: dict[Any, list[int]] = {}
    for position, key in enumerate(keys):
        alike.setdefault(key, []).append(position)
    return [
        _Group(program if len(alike) == 1 else [op.for_tensors(part, op.report) for op in program], part)
        for part in alike.values()
    ]


def _columns(program: list[Op]) -> list[list[Tensor]]:
    """The buffers that are shaped like the sources, each once."""
    return list(
        {id(column): column for op in program if op.name != "scale_units" for column in op.buffers}.values()
    )


def bind(program: list[Op]) -> Launch | None:
    """None if the kernel lacks an operation, or must not be given one of the tensors."""
    sources, columns = program[0].buffers[0], _columns(program)
    others = [scalar for op in program for scalar in op.scalars if isinstance(scalar, Tensor)]
    for op in program:
        if op.name not in _SUPPORTED or (op.name == "replace_update" and program[0].name != "difference"):
            return None
        if op.name == "scale_units":
            others += op.buffers[0]
    if not all(are_plain(tensors) and need_no_graph(tensors) for tensors in (*columns, others)):
        return None
    kinds = _kinds(sources)
    is_alike = all(set(map(_dtype_of, column)) <= _FLOATS and _kinds(column) == kinds for column in columns)
    return Launch(program) if is_alike else None


def _kinds(column: list[Tensor]) -> tuple[list[Any], ...]:
    is_double = [dtype == torch.float64 for dtype in map(_dtype_of, column)]
    return list(map(_shape_of, column)), list(map(_device_of, column)), is_double
