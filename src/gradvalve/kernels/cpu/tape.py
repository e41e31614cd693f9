"""Runs a step that Inductor compiled for a CPU many times over, with no Python between the steps (csrc/tape.cpp).

The calls that Inductor's wrapper makes for one step are known from _torch/wrappers.py. Here they become a table of
addresses, each of which moves on by one row at every step or stays. A constant matrix is packed once for all steps.
"""

import ctypes
import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.wrappers import Buffer, Calls, KernelCall, ProductCall, View
from gradvalve.kernels.cpu import buffers
from gradvalve.kernels.selection import native_function

_CALL_KERNEL, _COPY_BYTES, _PRODUCT = range(3)
_ARGUMENT_COUNTS = 32, 128  # A kernel's arguments are filled up to one of these.
_ALIGNMENT = 64
_Place = tuple[int, int]  # An address at step 0, and the bytes by which it moves at each step.


def takes(calls: Calls) -> bool:
    are_own = all(view.buffer not in calls.inputs and view.is_contiguous for view in calls.results)
    return are_own and all(map(_takes_call, calls.calls))


def _takes_call(call: KernelCall | ProductCall) -> bool:
    if isinstance(call, KernelCall):
        return len(call.arguments) <= _ARGUMENT_COUNTS[-1]
    if call.out.dtype not in (torch.float32, torch.float64) or 0 in (*call.left.shape, *call.right.shape):
        return False
    by_rows = [call.out] if call.addend is None else [call.out, call.addend]
    are_dense = all(1 in _strides(factor, factor)[1:] for factor in (call.left, call.right))
    return are_dense and all(_strides(view, call.out)[2] == 1 for view in by_rows)


def _strides(view: View, like: View) -> tuple[int, int, int]:
    """As a batch of matrices with the shape of `like`. A lone row or column may be said to have any stride."""
    shape, wanted, strides = ((1,) * (3 - len(x)) + tuple(x) for x in (view.shape, like.shape, view.strides))
    batch, row, column = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return batch, 1 if wanted[1] == 1 else row, 1 if wanted[2] == 1 else column


def run(
    calls: Calls,
    carries: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Tensor],
    outputs: Sequence[Tensor],
    steps: int,
    descending: bool,
) -> list[Tensor] | None:
    """Fills `outputs` and returns the last carries. None if a kernel raised an error, which the wrapper can tell.

    The step's inputs are the carries, a row of each of `rows`, and the constants. Its results are the next carries,
    and a row of each of `outputs`. All but the constants are contiguous.
    """
    carries = [carry.clone() for carry in carries]
    given = [*map(_fixed, carries), *map(_moving, rows), *map(_fixed, constants)]
    places = dict(zip(calls.inputs, given, strict=True))
    places.update({buffer: _fixed(tensor) for buffer, tensor in calls.constants.items()})
    unchanging = {*calls.inputs[len(carries) + len(rows) :], *calls.constants}
    copies = []
    for result, output in zip(calls.results[len(carries) :], outputs, strict=True):
        if result.buffer not in places and result.buffer.size == result.size:
            places[result.buffer] = _moving(output)  # The step writes it where it belongs.
        else:
            copies.append((_moving(output), result))
    copies += [(_fixed(carry), result) for carry, result in zip(carries, calls.results, strict=False)]

    products = [call for call in calls.calls if isinstance(call, ProductCall)]
    rooms = {call: (_room_for(call.right), _by_rows(call.left)) for call in products}
    added = [view.buffer for call, pair in rooms.items() for view in pair if view is not call.left]
    scratch = [buffer for buffer in (*calls.temporaries, *added) if buffer not in places]
    memory = buffers.borrow((sum(_aligned(buffer.size) for buffer in scratch) + _ALIGNMENT,), torch.uint8)
    address = _aligned(memory.data_ptr())
    for buffer in scratch:
        places[buffer], address = (address, 0), address + _aligned(buffer.size)

    def place(view: View) -> _Place:
        start, advance = places[view.buffer]
        return start + view.offset, advance

    words = array("q")
    for call in calls.calls:
        if isinstance(call, KernelCall):
            count = next(count for count in _ARGUMENT_COUNTS if count >= len(call.arguments))
            operands = [word for view in call.arguments for word in place(view)]
            _add(words, _CALL_KERNEL, [call.address, *operands, *[0] * (2 * count - len(operands))])
        else:
            packed, left = rooms[call]
            operands = _product(call, call.right.buffer in unchanging, place)
            _add(words, _PRODUCT, [*operands, *place(packed), *place(left), *_strides(left, left)])
    for target, result in copies:
        if result.size:
            _add(words, _COPY_BYTES, [*target, *place(result), result.size])
    table, sizes = ctypes.c_void_p(words.buffer_info()[0]), map(ctypes.c_int64, (len(words), steps))
    return (
        None if native_function("run_tape")(table, *sizes, descending, torch.get_num_threads()) else carries
    )


def _product(call: ProductCall, is_constant: bool, place: Any) -> list[int]:
    """The words of `Product` in the C++ source, up to `packed`."""
    out, left, right, addend = call.out, call.left, call.right, call.addend
    words = [
        out.dtype == torch.float64,
        is_constant,
        math.prod(out.shape[:-2]),
        *left.shape[-2:],
        out.shape[-1],
    ]
    for view in (out, left, right):
        words += *place(view), *_strides(view, view)
    return words + ([0] * 5 if addend is None else [*place(addend), *_strides(addend, out)])


def _add(words: "array[int]", instruction: int, operands: list[int]) -> None:
    words.extend([instruction, len(operands), *operands])


def _fixed(tensor: Tensor) -> _Place:
    return tensor.data_ptr(), 0


def _moving(stack: Tensor) -> _Place:
    return stack.data_ptr(), stack.nbytes // len(stack)


def _room_for(matrices: View) -> View:
    """A new buffer of that shape, whose rows are filled up to whole vectors."""
    *outer, columns = matrices.shape
    row = _aligned(columns * matrices.dtype.itemsize) // matrices.dtype.itemsize
    strides = (outer[-1] * row, row, 1)[-len(matrices.shape) :]
    return View(
        Buffer(math.prod(outer) * row * matrices.dtype.itemsize), matrices.dtype, matrices.shape, strides
    )


def _by_rows(matrices: View) -> View:
    return matrices if _strides(matrices, matrices)[2] == 1 else _room_for(matrices)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
