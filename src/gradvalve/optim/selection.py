"""Follows `attach(params=...)` while the optimizer's parameters are added to or replaced."""

import operator
import warnings
import weakref
from typing import Any

from torch import Tensor, nn

from gradvalve.optim.parameters import Member


class Follower:
    """Quantisation, sharding and model surgery all put new `Parameter`s into an existing optimizer."""

    def __init__(self, members: list[Member], module: nn.Module | None = None) -> None:
        self._note(members)
        self._module = None if module is None else weakref.ref(module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": None}  # Pickling an optimizer must not pickle its model.

    def update(self, chosen: list[Tensor], members: list[Member]) -> list[Tensor]:
        """A newcomer is chosen if it is in the module, or has the position of a chosen parameter that has left."""
        weights = [member.weight for member in members]
        if len(weights) == len(self._weights) and all(map(operator.is_, weights, self._weights)):
            return chosen
        before, now, wanted = (set(map(id, tensors)) for tensors in (self._weights, weights, chosen))
        left = {
            n
            for n, w in zip(self._numbers, self._weights, strict=True)
            if id(w) in wanted and id(w) not in now
        }
        newcomers = [member for member in members if id(member.weight) not in before]
        module = None if self._module is None else self._module()
        if module is not None:
            wanted |= set(map(id, module.parameters()))
        if len(members) == len(self._weights):
            wanted |= {id(member.weight) for member in newcomers if member.number in left}
        taken = [member.weight for member in newcomers if id(member.weight) in wanted]
        if len(taken) < min(len(left), len(newcomers)):
            warnings.warn(
                f"{len(left)} of the parameters that attach(params=...) named have left the optimizer, and it is not "
                "clear which of the new ones replace them, so those get no rules. Attach again, and name them.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._note(members)
        return [weight for weight in chosen if id(weight) in now or id(weight) not in before] + taken

    def _note(self, members: list[Member]) -> None:
        self._weights, self._numbers = [m.weight for m in members], [m.number for m in members]
