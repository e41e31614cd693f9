"""Python objects as inputs of compiled code, so that equal ones share one compiled graph."""

import os
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gradvalve import weak

Owner = TypeVar("Owner")


class Tokens(Generic[Owner]):
    """A token is random, so that one from another process names nothing here. It keeps nothing alive."""

    def __init__(self) -> None:
        self._owners: weak.ByNumber[Owner] = weak.ByNumber()

    def issue(self, owner: Owner) -> Tensor:
        number = int.from_bytes(os.urandom(7), "big")
        self._owners.set(number, owner)
        return torch.tensor(number, device="cpu")

    def owner(self, token: Tensor) -> Owner | None:
        return self._owners.get(int(token))

    def owners(self) -> list[Owner]:
        return self._owners.values()
