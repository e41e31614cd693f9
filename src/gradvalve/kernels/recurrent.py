"""What the recurrent kernels are given: one direction of one layer, over rows in packed order."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# Named as torch.nn's `mode`, in the order of `Cell` in csrc/recurrent_worker.h.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}

State = tuple[Tensor, ...]  # (h, c) for an LSTM, else (h,)


class Weights(NamedTuple):
    ih: Tensor
    hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    hr: Tensor | None = None
    peephole: Tensor | None = None


class Scan(NamedTuple):
    cell: str
    steps: int
    batch_sizes: Tensor | None = None  # None when every sequence is full length
    reverse: bool = False


class Clip(NamedTuple):
    """A clip that a kernel fuses, in the units of the gradient that it meets. A norm has an `order`."""

    low: float | Tensor  # A tensor only for the Triton kernel.
    high: float | Tensor
    order: float | None = None
    per_sample: bool = False
    per_tensor: bool = False
    keep_nonfinite: bool = False


class Clipped(NamedTuple):
    """What the fused clips did, for the gates and for the state."""

    acted: Sequence[int] | Tensor  # in how many steps they changed something
    compared: Sequence[float] | Tensor  # the largest value that met the limit in the last step of the pass
    trace: Tensor | None  # (steps, place, [raw norm, share changed])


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
