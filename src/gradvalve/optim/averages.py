"""Keeps ASGD's average to the weights that `updates=` has let stand. ASGD takes them in before the rules act."""

from torch import Tensor
from torch.optim import ASGD


class Averages:
    """Made before the step."""

    def __init__(self, optimizer: ASGD, weights: list[Tensor]) -> None:
        self._state, self._weights = optimizer.state, weights
        begun = {weight: self._state[weight] for weight in self._weights if self._state.get(weight)}
        self._old = {weight: state["ax"].clone() for weight, state in begun.items()}
        self._rates = {weight: state["mu"].clone() for weight, state in begun.items()}

    def correct(self, weights: list[Tensor], proposed: list[Tensor]) -> None:
        """`proposed` are the weights as ASGD left them."""
        for weight, unruled in zip(weights, proposed, strict=True):
            if state := self._state.get(weight):
                state["ax"] += self._rates.get(weight, 1) * (weight - unruled)

    def restore(self) -> None:
        """After a failed step, once the weights are back."""
        for weight in self._weights:
            if state := self._state.get(weight):
                state["ax"].copy_(self._old.get(weight, weight))
