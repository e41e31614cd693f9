"""Follows the parameters that `attach(params=...)` named, as an optimizer's parameters change."""

import operator
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from gradvalve.optim.parameters import Member


class Selection:
    """Keeps `params=` up to date: quantisation and sharding put new `Parameter`s into an existing optimizer."""

    def __init__(self, members: list[Member], params: object) -> None:
        self._remember(members)
        self._module = weakref.ref(params) if isinstance(params, torch.nn.Module) else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": None}  # Pickling an optimizer must not pickle its model.

    def update(self, chosen: list[Tensor], members: list[Member]) -> list[Tensor]:
        """A new parameter is chosen if it is in the module, or has the position of a chosen one that has left."""
        weights = [member.weight for member in members]
        if len(weights) == len(self._weights) and all(map(operator.is_, weights, self._weights)):
            return chosen
        before, now, wanted = (set(map(id, tensors)) for tensors in (self._weights, weights, chosen))
        gone = wanted - now
        left = {n for n, weight in zip(self._numbers, self._weights, strict=True) if id(weight) in gone}
        added = [member for member in members if id(member.weight) not in before]
        if self._module is not None and (module := self._module()) is not None:
            wanted |= set(map(id, module.parameters()))
        if len(members) == len(self._weights):
            wanted |= {id(member.weight) for member in added if member.number in left}
        taken = [member.weight for member in added if id(member.weight) in wanted]
        if len(taken) < min(len(left), len(added)):
            warnings.warn(
                f"{len(left)} of the parameters that attach(params=...) named have left the optimizer, and it is not "
                "clear which of the new ones replace them, so those get no rules. Attach again, and name them.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._remember(members)
        return [weight for weight in chosen if id(weight) in now or id(weight) not in before] + taken

    def _remember(self, members: list[Member]) -> None:
        self._weights, self._numbers = [m.weight for m in members], [m.number for m in members]
