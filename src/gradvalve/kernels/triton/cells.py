"""Device code for one timestep of a recurrent cell, with the clips fused in.

A program takes a block of the `size` hidden units of the live rows. Every buffer is contiguous float32, and a
row of `saved` is laid out as table.py says. A clip reads its bounds from `limits`, and leaves in `seen`
three numbers per block: the sum of raw squares, how many it changed, and the largest value that it compared.
"""

import triton
import triton.language as tl

from gradvalve.kernels.triton.numbers import clamp, count, differs, is_finite, peak

BLOCK = tl.constexpr(512)


@triton.jit(do_not_specialize=["size"])
def step_forward(
    from_input: tl.tensor,
    from_state: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    output: tl.tensor,
    saved: tl.tensor,
    size: tl.tensor,
    H: tl.constexpr,
    CELL: tl.constexpr,
) -> None:
    """Advances `h` and `c` in place."""
    at, live = _block(size)
    before = tl.load(h + at, live)
    if CELL == "LSTM":
        gate = _first_slot(at, H, 4)
        i = tl.sigmoid(_total(from_input, from_state, gate, live))
        f = tl.sigmoid(_total(from_input, from_state, gate + H, live))
        z = _tanh(_total(from_input, from_state, gate + 2 * H, live))
        o = tl.sigmoid(_total(from_input, from_state, gate + 3 * H, live))
        cell = tl.load(c + at, live)
        tl.store(c + at, f * cell + i * z, live)
        after = o * _tanh(f * cell + i * z)
        kept = [i, f, z, o, cell, before]
    elif CELL == "GRU":
        gate = _first_slot(at, H, 3)
        r = tl.sigmoid(_total(from_input, from_state, gate, live))
        z = tl.sigmoid(_total(from_input, from_state, gate + H, live))
        state_n = tl.load(from_state + gate + 2 * H, live)
        n = _tanh(tl.load(from_input + gate + 2 * H, live) + r * state_n)
        after = (1 - z) * n + z * before
        kept = [r, z, n, state_n, before]
    else:
        total = _total(from_input, from_state, at, live)
        after = tl.where(total < 0, 0.0, total) if CELL == "RNN_RELU" else _tanh(total)
        kept = [after, before]
    tl.store(h + at, after, live)
    tl.store(output + at, after, live)
    if saved is not None:
        for k in tl.static_range(len(kept)):
            tl.store(saved + _first_slot(at, H, len(kept)) + k * H, kept[k], live)


@triton.jit(do_not_specialize=["size"])
def step_backward(
    grad_h: tl.tensor,
    grad_c: tl.tensor,
    grad_output: tl.tensor,
    saved: tl.tensor,
    to_input: tl.tensor,
    to_state: tl.tensor,
    limits: tl.tensor,
    seen: tl.tensor,
    size: tl.tensor,
    H: tl.constexpr,
    CELL: tl.constexpr,
    SAVED: tl.constexpr,
    KEEP_NONFINITE: tl.constexpr,
) -> None:
    """Writes the gates' clipped derivatives; only a GRU's differ between `to_input` and `to_state`.

    `grad_c`, and a GRU's `grad_h`, are left with the part of the state's gradient that passes no gate.
    """
    at, live = _block(size)
    dh = tl.load(grad_h + at, live) + tl.load(grad_output + at, live)
    slot = saved + _first_slot(at, H, SAVED)
    if CELL == "LSTM":
        i, f, z = tl.load(slot, live), tl.load(slot + H, live), tl.load(slot + 2 * H, live)
        o, cell = tl.load(slot + 3 * H, live), tl.load(slot + 4 * H, live)
        squashed = _tanh(f * cell + i * z)
        dc = tl.load(grad_c + at, live) + dh * o * (1 - squashed * squashed)
        tl.store(grad_c + at, dc * f, live)
        raw = [dc * z * _slope(i), dc * cell * _slope(f), dc * i * (1 - z * z), dh * squashed * _slope(o)]
    elif CELL == "GRU":
        r, z, n = tl.load(slot, live), tl.load(slot + H, live), tl.load(slot + 2 * H, live)
        state_n, before = tl.load(slot + 3 * H, live), tl.load(slot + 4 * H, live)
        dn = dh * (1 - z) * (1 - n * n)
        tl.store(grad_h + at, dh * z, live)
        raw = [dn * state_n * _slope(r), dh * (before - n) * _slope(z), dn]
    else:
        after = tl.load(slot, live)
        raw = [tl.where(after <= 0, 0.0, dh) if CELL == "RNN_RELU" else dh * (1 - after * after)]
    for k in tl.static_range(len(raw)):
        gate = _first_slot(at, H, len(raw)) + k * H
        clipped = _clip_values(raw[k], limits, KEEP_NONFINITE)
        _note(seen + 3 * k * tl.num_programs(0), raw[k], clipped, raw[k], live)
        tl.store(to_input + gate, clipped, live)
        if CELL == "GRU":
            tl.store(to_state + gate, clipped * r if k == 2 else clipped, live)


@triton.jit(do_not_specialize=["size", "part_stride", "norm_part_stride", "norm_row_stride"])
def clip_state(
    state: tl.tensor,
    part_stride: tl.tensor,
    norms: tl.tensor,
    norm_part_stride: tl.tensor,
    norm_row_stride: tl.tensor,
    limits: tl.tensor,
    seen: tl.tensor,
    size: tl.tensor,
    H: tl.constexpr,
    KEEP_NONFINITE: tl.constexpr,
) -> None:
    """In place, on each part of the state: by value, or given float64 `norms`, down to the upper limit."""
    at, live = _block(size)
    part = tl.program_id(1)
    raw = tl.load(state + part * part_stride + at, live)
    if norms is None:
        clipped, compared = _clip_values(raw, limits, KEEP_NONFINITE), raw
    else:
        compared = tl.load(norms + part * norm_part_stride + at // H * norm_row_stride, live)
        limit = tl.load(limits + 1)
        scaled = (raw.to(tl.float64) * (limit / compared)).to(tl.float32)
        clipped = tl.where((compared > limit) & is_finite(compared), scaled, raw)
    _note(seen + 3 * part * tl.num_programs(0), raw, clipped, compared, live)
    tl.store(state + part * part_stride + at, clipped, live)


@triton.jit
def _clip_values(x: tl.tensor, limits: tl.tensor, KEEP_NONFINITE: tl.constexpr) -> tl.tensor:
    clipped = clamp(x, tl.load(limits).to(tl.float32), tl.load(limits + 1).to(tl.float32))
    return tl.where(is_finite(x), clipped, x) if KEEP_NONFINITE else clipped


@triton.jit
def _note(seen: tl.tensor, raw: tl.tensor, clipped: tl.tensor, compared: tl.tensor, live: tl.tensor) -> None:
    wide, own = tl.where(live, raw, 0.0).to(tl.float64), seen + 3 * tl.program_id(0)
    tl.store(own, tl.sum(wide * wide))
    tl.store(own + 1, count(live & differs(raw, clipped)).to(tl.float64))
    tl.store(own + 2, peak(compared, live))


@triton.jit
def _block(size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < size


@triton.jit
def _first_slot(at: tl.tensor, H: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """Where a unit lies in a matrix whose rows have several slots of `H` units."""
    return at // H * (SLOTS * H) + at % H


@triton.jit
def _total(from_input: tl.tensor, from_state: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(from_input + at, live) + tl.load(from_state + at, live)


@triton.jit
def _slope(sigmoid: tl.tensor) -> tl.tensor:
    return (1 - sigmoid) * sigmoid


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice. Near zero it is the series, where 1 − e would lose digits."""
    e, s = tl.exp(-2 * tl.abs(x)), x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 1 / 16, series, tl.where(x < 0, e - 1, 1 - e) / (1 + e))
