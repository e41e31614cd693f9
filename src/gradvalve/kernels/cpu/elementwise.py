"""Packs an element-wise program for csrc/elementwise.cpp, which runs it in one pass over memory."""

import ctypes
import math
from array import array

import torch
from torch import Tensor

from ..._torch.tensors import is_plain_memory
from ..program import Op
from ..selection import native_function

# In the order of `Code` in csrc/elementwise.cpp, each with the buffers that it writes.
_WRITES = {
    "load": (),
    "difference": (),
    "clamp": (),
    "nan_to_num": (),
    "scale": (),
    "decay": (),
    "momentum": (0,),
    "adam": (0, 1, 2),
    "rmsprop": (0, 1),
    "lion": (0,),
    "store": (0,),
    "subtract": (0,),
    "restore": (1,),
    "norm": (),
}
_CODES = {name: code for code, name in enumerate(_WRITES)}
_DTYPES = {torch.float32: 0, torch.bfloat16: 1}
NORM_ORDERS = (1.0, 2.0, math.inf)


def refused(program: list[Op]) -> set[int]:
    """The positions of the tensors that must not be handed to the C++ kernel."""
    tracking = torch.is_grad_enabled()
    sources = program[0].buffers[0]
    columns = {}
    for op in program:
        for column in op.buffers:
            columns[id(column)] = column
        for scalar in op.scalars:
            if isinstance(scalar, Tensor) and (not scalar.is_cpu or (tracking and scalar.requires_grad)):
                return set(range(len(sources)))
    positions = set()
    for column in columns.values():
        for i, (tensor, source) in enumerate(zip(column, sources, strict=True)):
            if not (
                tensor.dtype in _DTYPES
                and is_plain_memory(tensor)
                and not (tracking and tensor.requires_grad)
                and (tensor is source or tensor.shape == source.shape)
                and (source.is_contiguous() if tensor.is_contiguous() else _dense_like(tensor, source))
                and tensor.untyped_storage().nbytes()
                >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
            ):
                positions.add(i)
    return positions


def run(program: list[Op]) -> None:
    found = _call(program, rehearse=False)
    count = len(program[0].buffers[0])
    for k, op in enumerate(program):
        for b in _WRITES[op.name]:
            if b < len(op.buffers):
                torch.autograd.graph.increment_version(op.buffers[b])
        if op.report is None:
            continue
        start = 2 * k * count
        first, second = found[start : start + count], found[start + count : start + 2 * count]
        if op.name == "restore":
            (tolerances,) = op.scalars
            assert isinstance(tolerances, list)
            op.report(any(s > t * m for s, m, t in zip(first, second, tolerances, strict=True)), None)
        else:
            op.report(any(first), math.nan if math.isnan(sum(second)) else max(second))


def norms(program: list[Op], ord: float) -> Tensor:
    """Each tensor's norm after the program, which is only rehearsed: it writes and reports nothing."""
    found = _call([*program, Op("norm", (), (ord,))], rehearse=True)
    values = found[-len(program[0].buffers[0]) :]
    return torch.tensor(
        [math.sqrt(v) for v in values] if ord == 2 else values, dtype=torch.float64, device="cpu"
    )


def _dense_like(tensor: Tensor, source: Tensor) -> bool:
    """Whether both fill their memory without gaps or overlap, in the same order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return tensor.stride() == source.stride()


def _call(program: list[Op], *, rehearse: bool) -> "array[float]":
    """Two results per operation and tensor. `Program` in the C++ source reads this layout."""
    sources = program[0].buffers[0]
    count = len(sources)
    words = [torch.get_num_threads(), rehearse, len(program), count, *[t.numel() for t in sources]]
    numbers: list[float] = []
    for op in program:
        words += (_CODES[op.name], len(op.buffers), len(op.scalars))
        for column in op.buffers:
            words += [tensor.data_ptr() for tensor in column]
            words += [_DTYPES[tensor.dtype] for tensor in column]
        for scalar in op.scalars:
            value = scalar.tolist() if isinstance(scalar, Tensor) else scalar
            if not isinstance(value, list):
                value = [value] * count
            elif len(value) != count:
                raise ValueError(f"{op.name} has {len(value)} scalars for {count} tensors")
            numbers += value
    found = array("d", bytes(16 * count * len(program)))
    packed = array("q", words), array("d", numbers), found
    if native_function("elementwise")(*[ctypes.c_void_p(part.buffer_info()[0]) for part in packed]):
        raise MemoryError("The element-wise kernel could not allocate its table.")
    return found
