"""One call of `scan`, without its step and its trees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve.engine.rule import Rules
from gradvalve.engine.scaling import LossScale
from gradvalve.scanning.plain import Leaves, Options


class Job(NamedTuple):
    init: Leaves
    xs: Leaves
    reset: Tensor | None
    options: Options
    rules: Rules
    scale: LossScale | None

    def has_rules(self) -> bool:
        return len(self.rules) > 0 and torch.is_grad_enabled()

    def of_tensors(self) -> "Job":
        """The job for a captured step, which holds the other leaves as constants."""
        return self._replace(init=only_tensors(self.init), xs=only_tensors(self.xs))


def only_tensors(leaves: Leaves) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def with_tensors(leaves: Leaves, tensors: Sequence[Tensor]) -> Leaves:
    """The leaves, with these tensors in place of theirs."""
    remaining = iter(tensors)
    return [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
