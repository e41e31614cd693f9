"""Masks through one direction of a recurrent layer, by whole steps: within one, every unit depends on every other."""

import torch
from torch import Tensor

from gradvalve.kernels.recurrent import Operands, Scan, Weights, split
from gradvalve.masks.usage import NOWHERE, Used, along, simplify


def operand_masks(scan: Scan, operands: Operands, arriving: list[Used]) -> list[Used]:
    """The masks of the gradients of the input, first state and weights, from those of the output and last state.

    It reads no value of a symbolic tensor, so a compiler can trace it.
    """
    input, state, _ = split(operands)
    by_row = [along(used, [-1]) for used in arriving]
    if (
        scan.reset is not None
    ):  # Even a result that is used everywhere may not reach every step, or the first state.
        by_row = [scan.reset.new_ones(()) if used is None else used for used in by_row]
    masks = [used for used in by_row if used is not None]
    if len(masks) < len(by_row):
        return [None] * (len(arriving) + len(Weights._fields))
    output, *finals = masks
    rows, batch = input.shape[0], state[0].shape[0]
    places = (
        None if scan.batch_sizes is None else _times_and_sequences(scan.batch_sizes.to(input.device), rows)
    )
    blank = input.new_zeros((scan.steps, batch), dtype=torch.bool)

    def padded(flags: Tensor) -> Tensor:
        return flags.reshape(blank.shape) if places is None else blank.index_put(places, flags)

    read = blank if output is NOWHERE else padded(output.reshape(-1).expand(rows))
    read_last = [used.reshape(1, -1) for used in finals if used is not NOWHERE]
    if scan.reset is None:
        reached = (read.cumsum(0) if scan.reverse else read.flip(0).cumsum(0).flip(0)) > 0
        for used in read_last:
            reached = reached | used
        states = reached.any(0)
    else:
        reached, states = _reached_in_episodes(read, read_last, padded(scan.reset), scan.reverse)
    inputs = reached.reshape(rows, 1) if places is None else reached[places][:, None]
    states, weights = states[:, None], reached.any()
    return [simplify(inputs), *[simplify(states)] * len(finals), *[simplify(weights)] * len(Weights._fields)]


def _reached_in_episodes(
    read: Tensor, read_last: list[Tensor], reset: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Which steps, and which sequences' first states, a used gradient reaches without crossing a reset.

    `read` and `reset` are `(steps, batch)`. A packed sequence's padding counts as part of its last episode.
    """
    episode = reset.cumsum(0)
    # From here on, steps are in the order of the backward pass, and episodes are numbered from 0 in that order.
    episode, read = (
        (episode - episode[:1], read) if reverse else ((episode[-1:] - episode).flip(0), read.flip(0))
    )
    reached = torch.where(read, episode, -1).cummax(0).values == episode
    for used in read_last:
        reached = reached | (used & (episode == 0))
    return (reached, reached[-1]) if reverse else (reached.flip(0), reached[-1] & ~reset[0])


def _times_and_sequences(batch_sizes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The step and the sequence that each row of a packed batch belongs to."""
    ends, row = batch_sizes.cumsum(0), torch.arange(rows, device=batch_sizes.device)
    times = torch.searchsorted(ends, row, right=True)
    return times, row - (ends - batch_sizes)[times]
