"""The recurrent time loop: at each step, one of PyTorch's matrix products and one kernel from `cells`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gradvalve._torch.amp import autocast_off
from gradvalve._torch.tensors import plain_addresses
from gradvalve.kernels.numerics import as_wide_tensor, moved, norm
from gradvalve.kernels.program import Op
from gradvalve.kernels.recurrent import (
    Gradients,
    Operands,
    RuleReport,
    Scan,
    StepRules,
    Wanted,
    Weights,
    live_rows,
    live_times,
    restarts_by_step,
    saved_width,
    split,
)
from gradvalve.kernels.table import CELLS
from gradvalve.kernels.triton import cells
from gradvalve.kernels.triton.launching import launch, serves

_NO_CLIP = Op("clamp", (), (-math.inf, math.inf))


def takes(operands: Operands) -> bool:
    """Projections, peepholes and float64 are left to the stepwise kernel."""
    (input, _, weights), tensors = split(operands), [tensor for tensor in operands if tensor is not None]
    if not serves(input.device) or weights.hr is not None or weights.peephole is not None:
        return False
    is_alike = all(t.dtype == torch.float32 and t.device == input.device and t.numel() for t in tensors)
    return is_alike and plain_addresses(tensors) is not None


def takes_rules(rules: StepRules) -> bool:
    on_gates, on_state = ([op.name for op in ops] for ops in rules[:2])
    return on_gates in ([], ["clamp"]) and on_state in ([], ["clamp"], ["clip_norm"])


def forward(scan: Scan, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """As `cpu.recurrent.forward`."""
    input, state, weights = split(operands)
    sizes, carried = _checked(scan, input, state, weights)
    h, c, hidden = carried[0], carried[-1], carried.shape[2]
    output = input.new_empty(len(input), hidden)
    saved = input.new_empty(len(input), saved_width(scan.cell, weights)) if save else None
    outputs, saves = output.split(sizes), [None] * scan.steps if saved is None else saved.split(sizes)
    restarts = restarts_by_step(scan, sizes)
    with autocast_off(input):
        from_input = linear(input, weights.ih, weights.bias_ih).contiguous().split(sizes)
        for time in live_times(sizes, scan.reverse):
            if restarts is not None:
                carried[:, : sizes[time]].masked_fill_(restarts[time], 0)
            from_state = linear(h[: sizes[time]], weights.hh, weights.bias_hh).contiguous()
            size = sizes[time] * hidden
            buffers = from_input[time], from_state, h, c, outputs[time], saves[time]
            launch(cells.step_forward, (_blocks(size),), *buffers, size, hidden, scan.cell)
    return [output, *(part.clone() for part in carried)], saved


def backward(
    scan: Scan, operands: Operands, saved: Tensor, arriving: Gradients, wanted: Wanted, rules: StepRules
) -> tuple[Gradients, RuleReport]:
    """As `cpu.recurrent.backward`, but limits may be tensors, and the report stays on the device."""
    input, state, weights = split(operands)
    shapes = [(len(input), state[0].shape[1]), *(part.shape for part in state)]
    grad_output, *grad_state = (
        input.new_zeros(shape) if gradient is None else gradient
        for gradient, shape in zip(arriving, shapes, strict=True)
    )
    sizes, carried = _checked(scan, input, grad_state, weights)
    dh, dc, (parts, batch, hidden), gates = carried[0], carried[-1], carried.shape, CELLS[scan.cell].gates
    to_input = input.new_empty(len(input), gates * hidden)
    to_state = torch.empty_like(to_input) if scan.cell == "GRU" else to_input
    seen = input.new_zeros(scan.steps, 2, gates * _blocks(batch * hidden), 3, dtype=torch.float64)
    on_gates, on_state = (ops[0] if ops else _NO_CLIP for ops in rules[:2])
    gate_limits, state_limits = _limits(on_gates, input.device), _limits(on_state, input.device)
    by_step = [tensor.contiguous().split(sizes) for tensor in (grad_output, saved, to_input, to_state)]
    constants = hidden, scan.cell, CELLS[scan.cell].saved + 1, rules.keep_nonfinite
    restarts = restarts_by_step(scan, sizes)
    with autocast_off(input):
        for time in live_times(sizes, not scan.reverse):
            rows, size, buffers = sizes[time], sizes[time] * hidden, [column[time] for column in by_step]
            arguments: Any = dh, dc, *buffers, gate_limits, seen[time, 0], size
            launch(cells.step_backward, (_blocks(size),), *arguments, *constants)
            dh[:rows].addmm_(buffers[-1], weights.hh, beta=int(scan.cell == "GRU"))
            if rules.on_state or rules.record:
                _clip_state(carried[:, :rows], on_state, state_limits, seen[time, 1], rules.keep_nonfinite)
            if restarts is not None:
                carried[:, :rows].masked_fill_(restarts[time], 0)
        gradients = [
            to_input @ weights.ih if wanted[0] else None,
            *(part.clone() for part in carried),
            to_input.T @ input if wanted[-6] else None,
            to_state.T @ saved[:, -hidden:] if wanted[-5] else None,
            to_input.sum(0) if wanted[-4] else None,
            to_state.sum(0) if wanted[-3] else None,
        ]
    counts = [(rows * hidden * gates, rows * hidden * parts) for rows in sizes] if rules.record else None
    acted, compared, trace = _report(seen, -1 if scan.reverse else 0, counts)
    places = slice(not rules.on_gates, 1 + bool(rules.on_state))
    return [*gradients, None, None], RuleReport(acted[places], compared[places], trace)


def _clip_state(state: Tensor, op: Any, limits: Tensor, seen: Tensor, keep_nonfinite: bool) -> None:
    parts, rows, hidden = state.shape
    norms, strides = None, (0, 0)
    if op.name == "clip_norm":
        _, order, per_sample, per_tensor = op.scalars
        dims = (0,) * (not per_tensor) + (1,) * (not per_sample) + (2,)
        norms = norm(state, order, dims).expand(parts, rows, 1)
        strides = norms.stride(0), norms.stride(1)
    arguments = state, state.stride(0), norms, *strides, limits, seen, rows * hidden, hidden, keep_nonfinite
    launch(cells.clip_state, (_blocks(rows * hidden), parts), *arguments)


def _report(seen: Tensor, last: int, counts: list[tuple[int, int]] | None) -> RuleReport:
    """`counts`, the elements at each step and place, are given if a trace is wanted."""
    squares, changed, compared = seen.unbind(3)
    changed, trace = changed.sum(2), None
    if counts:
        shares = changed / moved(torch.tensor(counts, device="cpu").clamp(min=1), seen.device)
        trace = torch.stack([squares.sum(2).sqrt(), shares], 2)
    return RuleReport((changed > 0).sum(0), compared[last].amax(1), trace)


def _limits(op: Op, device: torch.device) -> Tensor:
    limits = op.scalars if op.name == "clamp" else (0, op.scalars[0])
    return torch.stack([as_wide_tensor(limit, device) for limit in limits])


def _checked(scan: Scan, input: Tensor, state: Any, weights: Weights) -> tuple[list[int], Tensor]:
    """The live rows at each step, and a copy of the state with its parts stacked."""
    carried = torch.stack(list(state)).contiguous()
    parts, batch, hidden = carried.shape
    cell = CELLS[scan.cell]
    height = cell.gates * hidden
    if parts != cell.state_parts or len(weights.ih) != height or weights.hh.shape != (height, hidden):
        raise RuntimeError(
            f"A state of {parts} by {hidden} units does not fit {scan.cell} weights of shapes "
            f"{tuple(weights.ih.shape)} and {tuple(weights.hh.shape)}."
        )
    return live_rows(scan, len(input), batch), carried


def _blocks(size: int) -> int:
    return -(-size // cells.BLOCK.value)
