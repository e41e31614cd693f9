"""Device code for float32 values: keeping them in 16 bits, and comparing them without losing a NaN."""

import triton
import triton.language as tl

FLOAT32, BFLOAT16, FLOAT16 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def read(buffer: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`buffer` points to an address, and then to one of the three dtypes above."""
    address, dtype = tl.load(buffer), tl.load(buffer + 1)
    if dtype == FLOAT32:
        x = tl.load(address.to(tl.pointer_type(tl.float32)) + index, mask, 0.0)
    else:
        x = _from_bits(tl.load(address.to(tl.pointer_type(tl.int16)) + index, mask, 0), dtype)
    return x


@triton.jit
def write(buffer: tl.tensor, index: tl.tensor, mask: tl.tensor, x: tl.tensor) -> None:
    address, dtype = tl.load(buffer), tl.load(buffer + 1)
    if dtype == FLOAT32:
        tl.store(address.to(tl.pointer_type(tl.float32)) + index, x, mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.int16)) + index, _to_bits(x, dtype), mask)


@triton.jit
def rounded(buffer: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The nearest number that the buffer can hold."""
    dtype = tl.load(buffer + 1)
    if dtype != FLOAT32:
        x = _from_bits(_to_bits(x, dtype), dtype)
    return x


@triton.jit
def subtract_inward(buffer: tl.tensor, old: tl.tensor, step: tl.tensor) -> tl.tensor:
    """old − step, as a number that the buffer can hold. In 16 bits it is no further from `old` than `step`."""
    dtype, new = tl.load(buffer + 1), old - step
    if dtype != FLOAT32:
        bits = _to_bits(new, dtype)
        new = _from_bits(bits, dtype)
        neighbour = tl.where((new > old) == (new > 0), bits - 1, bits + 1)
        neighbour = tl.where(new == 0, tl.where(old < 0, -0x7FFF, 1).to(tl.int16), neighbour)
        new = tl.where(tl.abs(old - new) > tl.abs(step), _from_bits(neighbour, dtype), new)
    return new


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def differs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != b) & ((a == a) | (b == b))


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32)).to(tl.int64)


@triton.jit
def peak(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The largest magnitude, in float64. As integers, magnitudes keep their order and NaN is the largest."""
    bits = x.to(tl.float64).to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    return tl.max(tl.where(mask, bits, 0)).to(tl.float64, bitcast=True)


@triton.jit
def _from_bits(bits: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    if dtype == BFLOAT16:
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return x


@triton.jit
def _to_bits(x: tl.tensor, dtype: tl.tensor) -> tl.tensor:
    if dtype == BFLOAT16:
        # Rounded to nearest even by hand: the interpreter's own cast truncates, where a GPU's rounds.
        wide = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        bits = x.to(tl.float16).to(tl.int16, bitcast=True)
    return bits
