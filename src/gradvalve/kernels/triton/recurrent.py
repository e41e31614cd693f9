"""The recurrent time loop: at each step, one of PyTorch's matrix products and one kernel from `cells`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..cpu.recurrent import saved_width
from ..program import moved
from ..recurrent import GATES, Clip, Clipped, Scan, State, Weights, live_rows
from ..reference.norms import norm
from . import cells
from .launching import is_plain, launch, serves

_NO_CLIP = Clip(-math.inf, math.inf)


def takes(input: Tensor, state: State, weights: Weights) -> bool:
    """Projections, peepholes and float64 are left to the reference kernel."""
    tensors = [tensor for tensor in (input, *state, *weights) if tensor is not None]
    return (
        serves(input.device)
        and weights.hr is None
        and weights.peephole is None
        and all(
            t.dtype == torch.float32 and t.device == input.device and t.numel() and is_plain(t)
            for t in tensors
        )
    )


def forward(
    scan: Scan, input: Tensor, state: State, weights: Weights, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    """As `cpu.recurrent.forward`."""
    sizes, carried = _checked(scan, input, state, weights)
    h, c, hidden = carried[0], carried[-1], carried.shape[2]
    output = input.new_empty(len(input), hidden)
    saved = input.new_empty(len(input), saved_width(scan.cell, weights)) if save else None
    outputs, saves = output.split(sizes), [None] * scan.steps if saved is None else saved.split(sizes)
    with _autocast_off(input):
        from_input = linear(input, weights.ih, weights.bias_ih).contiguous().split(sizes)
        for time in _times(sizes, scan.reverse):
            from_state = linear(h[: sizes[time]], weights.hh, weights.bias_hh).contiguous()
            size, buffers = (
                sizes[time] * hidden,
                (from_input[time], from_state, h, c, outputs[time], saves[time]),
            )
            launch(cells.step_forward, (_blocks(size),), *buffers, size, hidden, scan.cell)
    return [output, *(part.clone() for part in carried)], saved


def backward(
    scan: Scan,
    input: Tensor,
    state: State,
    weights: Weights,
    saved: Tensor,
    arriving: Sequence[Tensor | None],
    wanted: Sequence[bool],
    clips: Sequence[Clip | None],
    record: bool,
) -> tuple[list[Tensor | None], Clipped]:
    """As `cpu.recurrent.backward`, but limits may be tensors, and the report stays on the device."""
    shapes = [(len(input), state[0].shape[1]), *(part.shape for part in state)]
    grad_output, *grad_state = (
        input.new_zeros(shape) if gradient is None else gradient
        for gradient, shape in zip(arriving, shapes, strict=True)
    )
    sizes, carried = _checked(scan, input, grad_state, weights)
    dh, dc, (parts, batch, hidden), gates = carried[0], carried[-1], carried.shape, GATES[scan.cell]
    to_input = input.new_empty(len(input), gates * hidden)
    to_state = torch.empty_like(to_input) if scan.cell == "GRU" else to_input
    seen = input.new_zeros(scan.steps, 2, gates * _blocks(batch * hidden), 3, dtype=torch.float64)
    on_gates, on_state = (clip or _NO_CLIP for clip in clips)
    gate_limits, state_limits = _limits(on_gates, input.device), _limits(on_state, input.device)
    by_step = [tensor.contiguous().split(sizes) for tensor in (grad_output, saved, to_input, to_state)]
    constants = hidden, scan.cell, on_gates.keep_nonfinite
    with _autocast_off(input):
        for time in _times(sizes, not scan.reverse):
            rows, size, buffers = sizes[time], sizes[time] * hidden, [column[time] for column in by_step]
            launch(
                cells.step_backward,
                (_blocks(size),),
                dh,
                dc,
                *buffers,
                gate_limits,
                seen[time, 0],
                size,
                *constants,
            )
            dh[:rows].addmm_(buffers[-1], weights.hh, beta=int(scan.cell == "GRU"))
            if clips[1] or record:
                _clip_state(carried[:, :rows], on_state, state_limits, seen[time, 1])
        gradients = [
            to_input @ weights.ih if wanted[0] else None,
            *(part.clone() for part in carried),
            to_input.T @ input if wanted[-6] else None,
            to_state.T @ saved[:, -hidden:] if wanted[-5] else None,
            to_input.sum(0) if wanted[-4] else None,
            to_state.sum(0) if wanted[-3] else None,
        ]
    counts = [(rows * hidden * gates, rows * hidden * parts) for rows in sizes] if record else None
    return [*gradients, None, None], _report(seen, -1 if scan.reverse else 0, counts)


def _clip_state(state: Tensor, clip: Clip, limits: Tensor, seen: Tensor) -> None:
    parts, rows, hidden = state.shape
    norms, strides = None, (0, 0)
    if clip.order is not None:
        dims = (0,) * (not clip.per_tensor) + (1,) * (not clip.per_sample) + (2,)
        norms = norm(state, clip.order, dims).expand(parts, rows, 1)
        strides = norms.stride(0), norms.stride(1)
    launch(
        cells.clip_state,
        (_blocks(rows * hidden), parts),
        state,
        state.stride(0),
        norms,
        *strides,
        limits,
        seen,
        rows * hidden,
        hidden,
        clip.keep_nonfinite,
    )


def _report(seen: Tensor, last: int, counts: list[tuple[int, int]] | None) -> Clipped:
    """`counts`, the elements at each step and place, are given if a trace is wanted."""
    squares, changed, compared = seen.unbind(3)
    changed, trace = changed.sum(2), None
    if counts:
        shares = changed / moved(torch.tensor(counts, device="cpu").clamp(min=1), seen.device)
        trace = torch.stack([squares.sum(2).sqrt(), shares], 2)
    return Clipped((changed > 0).sum(0), compared[last].amax(1), trace)


def _limits(clip: Clip, device: torch.device) -> Tensor:
    return torch.stack(
        [
            moved(limit, device, torch.float64)
            if isinstance(limit, Tensor)
            else torch.full((), limit, dtype=torch.float64, device=device)
            for limit in (clip.low, clip.high)
        ]
    )


def _checked(
    scan: Scan, input: Tensor, state: Sequence[Tensor], weights: Weights
) -> tuple[list[int], Tensor]:
    """The live rows at each step, and a copy of the state with its parts stacked."""
    carried = torch.stack(list(state)).contiguous()
    parts, batch, hidden = carried.shape
    height = GATES[scan.cell] * hidden
    if (
        parts != 1 + (scan.cell == "LSTM")
        or len(weights.ih) != height
        or weights.hh.shape != (height, hidden)
    ):
        raise RuntimeError(
            f"A state of {parts} by {hidden} units does not fit {scan.cell} weights of shapes "
            f"{tuple(weights.ih.shape)} and {tuple(weights.hh.shape)}."
        )
    return live_rows(scan, len(input), batch), carried


def _times(sizes: list[int], descending: bool) -> list[int]:
    return [time for time, rows in enumerate(sizes) if rows][:: -1 if descending else 1]


def _blocks(size: int) -> int:
    return -(-size // cells.BLOCK.value)


def _autocast_off(tensor: Tensor) -> torch.autocast:
    """The kernels read every product as float32."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
