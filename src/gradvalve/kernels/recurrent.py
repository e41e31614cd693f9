"""What the recurrent kernels are given: one direction of one layer, over rows in packed order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve.kernels.program import Op
from gradvalve.kernels.table import CELLS

# The input, the initial state and the six weights, some of them None. Gradients come in the same order.
Operands = Sequence[Any]
Gradients = Sequence[Tensor | None]
Wanted = Sequence[bool]  # For each operand, whether it needs a gradient.
State = tuple[Tensor, ...]  # (h, c) for an LSTM, else (h,)


class Weights(NamedTuple):
    ih: Tensor
    hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    hr: Tensor | None = None
    peephole: Tensor | None = None


class Scan(NamedTuple):
    """The time loop of one direction."""

    cell: str
    steps: int
    batch_sizes: Tensor | None = None  # None when every sequence is full length
    reverse: bool = False
    reset: Tensor | None = None  # For each row, whether it is the first step of an episode.


class StepRules(NamedTuple):
    """The operations that act at each step of the backward pass, in the units of the (scaled) gradient."""

    on_gates: Sequence[Op] = ()
    on_state: Sequence[Op] = ()
    keep_nonfinite: bool = False  # Whether a NaN or inf passes them all, so that a GradScaler sees it.
    record: bool = False  # Whether to fill in `RuleReport.trace`.


class RuleReport(NamedTuple):
    """What the operations did, those on the gates first."""

    acted: Sequence[int | Tensor] | Tensor  # in how many steps each changed something
    # the largest magnitude or norm that each met in the pass's last step
    compared: Sequence[float | Tensor] | Tensor
    trace: Tensor | None  # (steps, gates or state, [norm before the rules, share changed])


def saved_width(cell: str, weights: Weights) -> int:
    """The number of values that a fast kernel's forward pass saves for each row."""
    height, outputs = weights.hh.shape
    return CELLS[cell].saved * (height // CELLS[cell].gates) + outputs


def live_rows(scan: Scan, rows: int, batch: int) -> list[int]:
    """How many sequences are still running at each step."""
    if scan.batch_sizes is None:
        sizes = [batch] * scan.steps
    else:
        sizes = scan.batch_sizes.tolist()
        if len(sizes) != scan.steps or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
            raise RuntimeError(
                "A PackedSequence's batch_sizes must not grow or be negative. Build it with pack_sequence."
            )
    if sizes[0] != batch or sum(sizes) != rows:
        raise RuntimeError(
            f"The batch sizes describe {sum(sizes)} rows of {sizes[0]} sequences, but the data has {rows} "
            f"rows and the state {batch} sequences. Build a PackedSequence with pack_sequence."
        )
    return sizes


def live_times(sizes: list[int], descending: bool) -> list[int]:
    """The steps at which a sequence is running, in the order of a pass."""
    return [time for time, rows in enumerate(sizes) if rows][:: -1 if descending else 1]


def restarts(scan: Scan, sizes: list[int]) -> Tensor | None:
    """For each row, whether this direction starts it from zeros. `sizes` are those of `live_rows`.

    The reverse direction enters an episode at its last step, so each row takes the flag of its sequence's next step.
    """
    if scan.reset is None or not scan.reverse or not sizes[0]:
        return scan.reset
    # The rows move up by one step, and False fills in for each sequence that has no next step. Slices do that
    # without an index, which would have to be uploaded.
    pieces, start, false = [], sizes[0], scan.reset.new_zeros(sizes[0])
    for end, rows, following in zip(itertools.accumulate(sizes), sizes, [*sizes[1:], 0], strict=True):
        if following < rows:
            pieces += [scan.reset[start : end + following], false[following:rows]]
            start = end + following
    return torch.cat(pieces)


def restarts_by_step(scan: Scan, sizes: list[int]) -> Sequence[Tensor] | None:
    """`restarts`, as a column for each step."""
    return None if (flags := restarts(scan, sizes)) is None else flags[:, None].split(sizes)


def split(operands: Operands) -> tuple[Tensor, State, Weights]:
    return operands[0], tuple(operands[1:-6]), Weights(*operands[-6:])
