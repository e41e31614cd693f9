"""Lets `updates=` work on weights that other processes step too, as under Hogwild.

Old minus new weights would count their steps as a part of this one, and the correction would write over them. So
the optimizer and the rules work on a private copy, and only the limited change is added to the shared weights.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve.optim import weight_copies
from gradvalve.optim.parameters import describe, is_known
from gradvalve.rules import shards


def is_shared(weight: Tensor) -> bool:
    is_ordinary = weight.is_cpu and weight.layout is torch.strided and not shards.is_sharded(weight)
    return is_ordinary and weight.untyped_storage().is_shared()


class PrivateCopies:
    def __init__(self) -> None:
        # Each parameter, its shared data, and the values that those had at first.
        self._taken: list[tuple[Tensor, Tensor, Tensor]] = []

    def take(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        """Points those of the parameters that are shared to copies of their values."""
        shared = list(filter(is_shared, weights))
        if shared and not is_known(optimizer) and (viewed := weight_copies.viewed_by(optimizer, shared)):
            raise ValueError(
                f"{describe(optimizer, viewed[0])} is in shared memory, and {type(optimizer).__name__} keeps a view "
                "of it, so attach(updates=...) cannot tell its steps from those of other processes. Use grads=, or "
                "a gv.optim.Chain with the rule after LR."
            )
        for weight in shared:
            self._taken.append((weight, weight.data, start := weight.data.clone()))
            weight.data = start.clone()

    def publish(self) -> None:
        """Adds what has changed to the shared weights, and points the parameters back to them."""
        while self._taken:
            weight, shared, start = self._taken[-1]
            private, weight.data = weight.data, shared
            del self._taken[-1]
            # Ctrl-C came before it was taken, or as it was put back.
            if private.data_ptr() == shared.data_ptr():
                continue
            shared += (change := torch.where(private == start, 0, private - start))
            # What that sum has rounded away, so that a lone writer gets the very bits that it computed.
            if (rest := (private - (start + change)).nan_to_num(0, 0, 0)).any():
                shared += rest
