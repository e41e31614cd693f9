"""The recurrent time loop in PyTorch operations, with a backward pass written by hand. The host reads nothing.

On an accelerator a step costs what its launches cost, so whatever can be done for all steps at once is done outside
the loop: the products with the input, the cell's slopes, the weights' gradients and the rules' statistics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gradvalve._torch.amp import autocast_off
from gradvalve._torch.tensors import plain_addresses
from gradvalve.kernels.recurrent import (
    Gradients,
    Operands,
    RuleReport,
    Scan,
    State,
    StepRules,
    Wanted,
    Weights,
    live_rows,
    live_times,
    restarts_by_step,
    split,
)
from gradvalve.kernels.stepwise import cells, derivatives
from gradvalve.kernels.stepwise.rules import StepwiseRules
from gradvalve.kernels.table import CELLS

_OPERATIONS = ("clamp", "nan_to_num", "scale", "clip_norm")


def takes(operands: Operands) -> bool:
    """Whether these are ordinary float32 or float64 tensors, none of them empty."""
    tensors = [tensor for tensor in operands if tensor is not None]
    dtype, device = tensors[0].dtype, tensors[0].device
    if not all(x.dtype == dtype and x.device == device and x.numel() for x in tensors):
        return False
    is_meta = all(x.is_meta and type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
    return dtype in (torch.float32, torch.float64) and (is_meta or plain_addresses(tensors) is not None)


def takes_rules(rules: StepRules) -> bool:
    return all(op.name in _OPERATIONS for op in (*rules.on_gates, *rules.on_state))


def forward(scan: Scan, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """As `cpu.recurrent.forward`."""
    input, first, weights = split(operands)
    _check_shapes(scan, input, first, weights)
    sizes = live_rows(scan, len(input), len(first[0]))
    step, carry, rows = cells.step_of(scan.cell, weights), _Carry(first), []
    restart = _restarting(scan, sizes, input)
    with autocast_off(input):
        from_input = linear(input, weights.ih, _input_bias(scan.cell, weights)).split(sizes)
        for time in live_times(sizes, scan.reverse):
            carry.state, kept = step(from_input[time], restart(time, carry.for_rows(sizes[time])), weights)
            rows.append((carry.state[0], *kept) if save else carry.state[:1])
        ordered = zip(*(rows[::-1] if scan.reverse else rows), strict=True)
        output, *slots = (torch.cat(steps) if len(steps) > 1 else steps[0] for steps in ordered)
        del from_input, rows, ordered
        return [output, *carry.last()], torch.cat(slots, 1) if save else None


def backward(
    scan: Scan, operands: Operands, saved: Tensor, arriving: Gradients, wanted: Wanted, rules: StepRules
) -> tuple[Gradients, RuleReport]:
    """As `cpu.recurrent.backward`, but limits may be tensors on the device, and the report stays there."""
    input, first, weights = split(operands)
    sizes, widths = live_rows(scan, len(input), len(first[0])), [part.shape[1] for part in first]
    shapes = [(len(input), widths[0]), *(part.shape for part in first)]
    zero = input.new_zeros(())
    above, *last = (zero.expand(s) if x is None else x for x, s in zip(arriving, shapes, strict=True))
    times, carry = live_times(sizes, not scan.reverse), _Carry(tuple(last))
    restart = _restarting(scan, sizes, input)
    with autocast_off(input):
        cell = derivatives.OF_CELL[scan.cell](saved, weights, sizes, above)
        on_gates = StepwiseRules(rules.on_gates, cell.gates, [len(weights.hh)], sizes, rules.keep_nonfinite)
        on_state = StepwiseRules(rules.on_state, cell.state, widths, sizes, rules.keep_nonfinite)
        by_part = len(widths) == cell.state.shape[1]
        parts = on_state.result.unbind(1) if by_part else on_state.result[:, 0].split(widths, 1)
        sent = list(zip(*(part.split(sizes) for part in parts), strict=True))
        to_input = on_gates.result.view(len(input), -1)
        clipped = to_input.split(sizes)
        for time in times:
            cell.to_gates(time, carry.for_rows(sizes[time]))
            on_gates.run(time)
            cell.to_state(time, clipped[time])
            on_state.run(time)
            carry.state = restart(time, sent[time])
        to_state = cell.of_state_term(to_input)
        gradients = [
            to_input @ weights.ih if wanted[0] else None,
            *(x if want else None for x, want in zip(carry.last(), wanted[1:-6], strict=True)),
            to_input.T @ input if wanted[-6] else None,
            to_state.T @ saved[:, -widths[0] :] if wanted[-5] else None,
            to_input.sum(0) if wanted[-4] else None,
            to_state.sum(0) if wanted[-3] else None,
            cell.of_projection() if wanted[-2] else None,
            cell.of_peepholes(to_input) if wanted[-1] else None,
        ]
        acted = on_gates.acted() + on_state.acted()
        compared = on_gates.compared(times[-1]) + on_state.compared(times[-1])
        trace = torch.stack([on_gates.trace(), on_state.trace()], 1) if rules.record else None
    return gradients, RuleReport(acted, compared, trace)


class _Carry:
    """The state, or its gradient, of the sequences that are running. In one pass they only start, or only end."""

    def __init__(self, first: State) -> None:
        self.first = first
        self.state: State = ()
        self.ended: list[State] = []

    def for_rows(self, rows: int) -> State:
        if not self.state:
            return tuple(part[:rows] for part in self.first)
        if (before := self.state[0].shape[0]) < rows:
            pairs = zip(self.state, self.first, strict=True)
            return tuple(torch.cat([part, first[before:rows]]) for part, first in pairs)
        if before > rows:
            self.ended.append(tuple(part[rows:] for part in self.state))
            return tuple(part[:rows] for part in self.state)
        return self.state

    def last(self) -> list[Tensor]:
        """Copies, with every sequence's row."""
        return [torch.cat(pieces) for pieces in zip(self.state, *self.ended[::-1], strict=True)]


def _restarting(scan: Scan, sizes: list[int], like: Tensor) -> Callable[[int, State], State]:
    """A function that zeros a step's state, or its gradient, in the sequences that restart at that step."""
    if (flags := restarts_by_step(scan, sizes)) is None:
        return lambda time, state: state
    zero = like.new_zeros(())  # `where` would make a tensor of a number at every step.
    return lambda time, state: tuple(torch.where(flags[time], zero, part) for part in state)


def _input_bias(cell: str, weights: Weights) -> Tensor | None:
    """Both biases, but in a GRU the reset gate multiplies a part of the second."""
    if cell == "GRU" or weights.bias_hh is None:
        return weights.bias_ih
    return weights.bias_hh if weights.bias_ih is None else weights.bias_ih + weights.bias_hh


def _check_shapes(scan: Scan, input: Tensor, state: State, weights: Any) -> None:
    """A weight that was replaced by one of another shape might broadcast."""
    outputs, hidden = state[0].shape[1], state[-1].shape[1]
    height = CELLS[scan.cell].gates * hidden
    shapes = (height, input.shape[1]), (height, outputs), (height,), (height,), (outputs, hidden), (3, hidden)
    for name, weight, shape in zip(Weights._fields, weights, shapes, strict=True):
        if weight is not None and weight.shape != shape:
            raise RuntimeError(
                f"Expected the weight {name!r} to have shape {shape}, got {tuple(weight.shape)}."
            )
