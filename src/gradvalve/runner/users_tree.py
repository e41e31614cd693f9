"""Shows a plain function the gradients in the shape of the tree that was hooked."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve.rules import Context, shards
from gradvalve.rules.functions import Function


class UsersTree:
    """The shape of the tree that was hooked, without its tensors."""

    def __init__(
        self, outline: tuple[list[Any], list[int | None], trees.Rebuild], tensors: list[Tensor]
    ) -> None:
        self.others, self.slots, self.rebuild = outline
        self.zeros = [zeros_maker(tensor) for tensor in tensors]

    def around(self, gradients: dict[int, Tensor]) -> Any:
        """The tree of gradients. A member that is unused, frozen or a repeat has zeros."""
        waiting = dict(gradients)
        return self.rebuild(
            [
                other if slot is None else waiting.pop(slot) if slot in waiting else self.zeros[slot]()
                for other, slot in zip(self.others, self.slots, strict=True)
            ]
        )


class OnUsersTree(Function):
    def __init__(self, function: Callable[[Any], Any], tree: UsersTree, present: list[int]) -> None:
        super().__init__(function)
        self._tree, self._present = tree, present

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        given = self._tree.around(dict(zip(self._present, tensors, strict=True)))
        # The function may rearrange the containers that it is given.
        leaves, rebuild = trees.flatten(given)
        results = self._matched(rebuild(leaves), self.function(given))
        # Backward, so that a tensor that is listed twice gets the result in its first position.
        by_slot = dict(zip(self._tree.slots[::-1], results[::-1], strict=True))
        return [by_slot[slot] for slot in self._present]


def zeros_maker(tensor: Tensor) -> Callable[[], Tensor]:
    if shards.is_sharded(tensor):
        return shards.zeros_maker(tensor)
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return lambda: torch.zeros(shape, dtype=dtype, device=device)
