"""The steps of each sequence that the loss never uses, for a fast kernel in a pass that follows masks."""

import torch
from torch import Tensor

from gradvalve.kernels.recurrent import Scan, Weights, live_rows
from gradvalve.masks.usage import Used, along, is_finite, keep, simplify


def operand_masks(scan: Scan, rows: int, batch: int, arriving: list[Used]) -> list[Used]:
    """For the gradients of the input, the first state and the weights, from those of the output and last state.

    Within a step every unit meets every other, so the step is used as a whole or not at all.
    """
    by_row = [along(used, [-1]) for used in arriving]
    masks = [used for used in by_row if used is not None]
    if len(masks) < len(by_row):
        return [None] * (len(arriving) + len(Weights._fields))
    output, *finals = masks
    live = (
        torch.arange(batch, device="cpu") < torch.tensor(live_rows(scan, rows, batch), device="cpu")[:, None]
    )
    read = torch.zeros_like(live).masked_scatter_(live, output.expand(rows, 1))
    reached = (read.cumsum(0) if scan.reverse else read.flip(0).cumsum(0).flip(0)) > 0
    for used in finals:
        reached |= used.reshape(1, -1)
    inputs, states, weights = reached[live][:, None], reached.any(0)[:, None], reached.any()
    return [simplify(inputs), *[simplify(states)] * len(finals), *[simplify(weights)] * len(Weights._fields)]


def cleared(by_row: Tensor, used: Used) -> Tensor:
    """With zeros for its unused rows if it is not finite, so that their zero gradients stay zero."""
    return by_row if used is None or is_finite(by_row) else keep(by_row, used)
