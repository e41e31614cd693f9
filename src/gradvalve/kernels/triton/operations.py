"""Device code for element-wise programs. The compiler unrolls a program into one pass over memory.

A table of 64-bit words has a row per tensor: its first block and its size, and then for each operation two
results, the scalars as float64, and an address and a dtype for each buffer.
"""

import triton
import triton.language as tl

from gradvalve.kernels.triton.numbers import (
    clamp,
    count,
    differs,
    is_finite,
    peak,
    read,
    rounded,
    subtract_inward,
    write,
)

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["tensors"])
def run_program(
    table: tl.tensor,
    tensors: tl.tensor,
    partials: tl.tensor,
    WIDTH: tl.constexpr,
    PROGRAM: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    """`PROGRAM` has, per operation: its name, where it is in a row, its numbers of scalars and of buffers,
    and whether it reports. With an `ORDER` it is a dry run, which writes only each block's part of a norm.
    """
    block = tl.program_id(0)
    row = table + _owner(block, table, tensors, WIDTH) * WIDTH
    index = (block - tl.load(row)) * BLOCK + tl.arange(0, BLOCK)
    inside = index < tl.load(row + 1)
    x = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(len(PROGRAM)):
        found = row + PROGRAM[k][1]
        buffers = found + 2 + PROGRAM[k][2]
        x = _apply(x, index, inside, found, buffers, PROGRAM[k][0], PROGRAM[k][3], PROGRAM[k][4], ORDER == 0)
    if ORDER == 1 or ORDER == 2:
        size = tl.where(inside, tl.abs(x), 0.0).to(tl.float64)
        tl.store(partials + block, tl.sum(size * size if ORDER == 2 else size))
    elif ORDER != 0:
        tl.store(partials + block, peak(x, inside))


@triton.jit
def finish_norms(
    table: tl.tensor, partials: tl.tensor, norms: tl.tensor, WIDTH: tl.constexpr, ORDER: tl.constexpr
) -> None:
    """In a fixed order, where atomic sums would let the replicas of a model drift apart."""
    row = table + tl.program_id(0) * WIDTH
    start = tl.load(row)
    end = start + tl.cdiv(tl.load(row + 1), BLOCK)
    total = tl.zeros([BLOCK], tl.float64)
    while start < end:
        index = start + tl.arange(0, BLOCK)
        part = tl.load(partials + index, index < end, 0.0)
        total = total + part if ORDER <= 2 else _larger(total, part)
        start += BLOCK
    norm = tl.sum(total) if ORDER <= 2 else peak(total, True)
    tl.store(norms + tl.program_id(0), tl.sqrt(norm) if ORDER == 2 else norm)


@triton.jit
def _owner(block: tl.tensor, table: tl.tensor, tensors: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The last tensor that starts at or before this block."""
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        started = tl.load(table + middle * WIDTH) <= block
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    return low


@triton.jit
def _apply(
    x: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    found: tl.tensor,
    buffers: tl.tensor,
    NAME: tl.constexpr,
    BUFFERS: tl.constexpr,
    REPORTS: tl.constexpr,
    WRITES: tl.constexpr,
) -> tl.tensor:
    s = (found + 2).to(tl.pointer_type(tl.float64))
    a, b, c = buffers, buffers + 2, buffers + 4
    writes = inside & WRITES
    if NAME == "load":
        x = read(a, index, inside)
    elif NAME == "difference":
        x = _difference(read(a, index, inside), read(b, index, inside))
    elif NAME == "clamp":
        x = _replace(x, clamp(x, _number(s), _number(s + 1)), found, inside, REPORTS and WRITES)
    elif NAME == "nan_to_num":
        replacement = tl.where(x > 0, _number(s + 1), tl.where(x < 0, _number(s + 2), _number(s)))
        x = _replace(x, tl.where(is_finite(x), x, replacement), found, inside, REPORTS and WRITES)
    elif NAME == "scale":
        # In two steps, because the factor may lie beyond the range of float32.
        first = clamp(tl.abs(tl.load(s)), 2.0**-100, 2.0**100)
        x = x * first.to(tl.float32) * (tl.load(s) / first).to(tl.float32)
    elif NAME == "decay":
        x = tl.where(tl.load(s) != 0, x + _number(s) * read(a, index, inside), x)
    elif NAME == "momentum":
        velocity = _number(s) * read(a, index, inside) + _number(s + 1) * x
        write(a, index, writes, velocity)
        x = tl.where(tl.load(s + 2) != 0, x + _number(s) * velocity, velocity)
    elif NAME == "adam":
        mean = _number(s) * read(a, index, inside) + _one_minus(s) * x
        square = _number(s + 1) * read(b, index, inside) + _one_minus(s + 1) * x * x
        write(a, index, writes, mean)
        write(b, index, writes, square)
        if BUFFERS == 3:
            square = _larger(square, read(c, index, inside))
            write(c, index, writes, square)
        x = tl.div_rn(mean * _number(s + 3), tl.sqrt_rn(square) * _number(s + 4) + _number(s + 2))
    elif NAME == "rmsprop":
        variance = _number(s) * read(a, index, inside) + _one_minus(s) * x * x
        write(a, index, writes, variance)
        if BUFFERS == 2:
            mean = _number(s) * read(b, index, inside) + _one_minus(s) * x
            write(b, index, writes, mean)
            variance = _larger(variance - mean * mean, 0.0)
        x = tl.div_rn(x, tl.sqrt_rn(variance + _number(s + 1)) + _number(s + 2))
    elif NAME == "lion":
        mean = read(a, index, inside)
        write(a, index, writes, _number(s + 1) * mean + _one_minus(s + 1) * x)
        blend = _number(s) * mean + _one_minus(s) * x
        x = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    elif NAME == "store":
        write(a, index, writes, x)
    elif NAME == "subtract":
        write(a, index, writes, read(a, index, inside) - x)
    elif NAME == "subtract_limited":
        old, low, high = read(a, index, inside), _number(s + 1), _number(s + 2)
        nearest = rounded(a, old - x)
        new = tl.where((old - nearest < low) | (old - nearest > high), subtract_inward(a, old, x), nearest)
        write(a, index, writes, new)
        rescaled = tl.zeros_like(x) + _number(s + 3) != 0  # Triton 3.5 cannot broadcast a condition.
        limited = inside & (x != 0) & ((x <= low) | (x >= high) | rescaled)
        _count_stuck(found, limited, old, new, REPORTS and WRITES)
    else:
        tl.static_assert(NAME == "replace_update")
        old = read(a, index, inside)
        changed = writes & differs(x, _difference(old, read(b, index, inside)))
        new = subtract_inward(b, old, x)
        write(b, index, changed, new)
        _count_stuck(found, changed & (x != 0), old, new, REPORTS and WRITES)
    return x


@triton.jit
def _count_stuck(
    found: tl.tensor, limited: tl.tensor, old: tl.tensor, new: tl.tensor, REPORTS: tl.constexpr
) -> None:
    if REPORTS:
        tl.atomic_add(found, count(limited & (new == old)), sem="relaxed")
        tl.atomic_add(found + 1, count(limited & (new != old)), sem="relaxed")


@triton.jit
def _replace(
    x: tl.tensor, result: tl.tensor, found: tl.tensor, inside: tl.tensor, REPORTS: tl.constexpr
) -> tl.tensor:
    if REPORTS:
        tl.atomic_add(found, count(inside & differs(x, result)), sem="relaxed")
        tl.atomic_max(found + 1, peak(x, inside).to(tl.int64, bitcast=True), sem="relaxed")
    return result


@triton.jit
def _number(scalar: tl.tensor) -> tl.tensor:
    """A float64 scalar of the table, as float32."""
    return tl.load(scalar).to(tl.float32)


@triton.jit
def _one_minus(scalar: tl.tensor) -> tl.tensor:
    return (1 - tl.load(scalar)).to(tl.float32)


@triton.jit
def _difference(old: tl.tensor, new: tl.tensor) -> tl.tensor:
    return tl.where(old == new, 0.0, old - new)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > b) | (a != a), a, b)
