"""Several optimizers that step in turn on the gradients of the same backward passes."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch import amp
from gradvalve._torch.nodes import next_node_number
from gradvalve._torch.tensors import version


class Round:
    """Knows which optimizers have yet to step on the gradients that the first of them has seen."""

    def __init__(self) -> None:
        # For each, by its position: a weak reference to every gradient, and its version.
        self._waiting: dict[int, dict[int, tuple[Any, int]]] = {}
        self._node_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Round, ()

    def begin(self, optimizers: Sequence[Optimizer], first: int) -> None:
        self._waiting = {position: {} for position in range(len(optimizers)) if position != first}
        self.remember(optimizers)

    def remember(self, optimizers: Sequence[Optimizer]) -> None:
        """Takes the gradients as they are now for those of this round."""
        self._node_count = next_node_number()
        for position in self._waiting:
            gradients = _gradients_of(optimizers[position])
            self._waiting[position] = {id(x): (weakref.ref(x), version(x)) for x in gradients}

    def joins(self, optimizers: Sequence[Optimizer], position: int) -> bool:
        """Whether this optimizer, which is about to step, still has this round's gradients. It then stops waiting.

        Unscaling or clipping changes a gradient's version too, so that counts only if a forward pass has run.
        """
        if (known := self._waiting.pop(position, None)) is None:
            return False
        has_run_forward = next_node_number() != self._node_count
        for gradient in _gradients_of(optimizers[position]):
            reference, old_version = known.get(id(gradient), (lambda: None, 0))
            if reference() is not gradient or (has_run_forward and version(gradient) != old_version):
                return False
        return True


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    gradients = (weight.grad for group in optimizer.param_groups for weight in group["params"])
    return [gradient for gradient in gradients if gradient is not None]


def is_still_scaled(scaler: Any, optimizer: Optimizer) -> bool:
    """A GradScaler unscales each optimizer's gradients only when that one steps."""
    return scaler is not None and not amp.has_unscaled(scaler, optimizer)
