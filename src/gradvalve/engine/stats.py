"""How often a rule acted, and when to warn, both found without waiting for a device."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gradvalve._torch.tensors import has_values, transform_levels
from gradvalve._torch.weak import WeakValues
from gradvalve.kernels.numerics import detached


@dataclasses.dataclass(frozen=True)
class Stats:
    """What a rule has seen since it was made or reset.

    Attributes:
        calls: How many times it ran.
        acted: In how many of those it changed something.
        norm: The norm that it saw last, before acting: the largest, if it takes several, and the largest
            magnitude for an element-wise rule. `None` if it has measured nothing.
    """

    calls: int
    acted: int
    norm: float | None

    @property
    def rate(self) -> float:
        """The share of calls in which it acted."""
        return self.acted / self.calls if self.calls else 0.0


Owner = TypeVar("Owner")


class Tokens(Generic[Owner]):
    """Lets compiled code refer to a Python object by a 0-d tensor, so that one graph serves many such objects.

    A token is random, so that one from another process matches no object here. It does not keep its object alive.
    """

    def __init__(self) -> None:
        self._owners: WeakValues[Owner] = WeakValues()

    def issue(self, owner: Owner) -> Tensor:
        number = int.from_bytes(os.urandom(7), "big")
        self._owners.set(number, owner)
        return torch.tensor(number, device="cpu")

    def owner(self, token: Tensor) -> Owner | None:
        return self._owners.get(int(token))

    def owners(self) -> list[Owner]:
        return self._owners.values()


class Tally:
    """The counters behind `Stats`. Counts on a GPU stay there until `read`."""

    def __init__(self, calls: int = 0, acted: int = 0, norm: float | None = None) -> None:
        self.restart(calls, acted, norm)
        self.token = tallies.issue(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, dataclasses.astuple(self.read())

    def restart(self, calls: int = 0, acted: int = 0, norm: float | None = None) -> None:
        self._calls, self._acted = calls, acted
        self._norm: float | Tensor | None = norm
        self._acted_on_device: dict[torch.device, Tensor] = {}

    def add(self, calls: int, acted: int | Tensor, norm: float | Tensor | None) -> None:
        if isinstance(acted, Tensor):
            acted = transform_levels(acted)[-1]
            if not has_values(acted):
                return
            calls *= acted.numel()  # Under vmap, each sample is a call.
            if not acted.is_cpu:
                self._acted_on_device[acted.device] = self._acted_on_device.get(acted.device, 0) + acted.sum()
                acted = 0
            else:
                acted = int(acted.sum() if acted.ndim else acted)
        if isinstance(norm, Tensor):
            norm = transform_levels(detached(norm))[-1]
            norm = norm if has_values(norm) and norm.numel() else None
        self._calls += calls
        self._acted += acted
        self._norm = norm

    def read(self) -> Stats:
        acted = self._acted + sum(int(count) for count in self._acted_on_device.values())
        norm = self._norm.max().item() if isinstance(self._norm, Tensor) else self._norm
        return Stats(self._calls, acted, norm)


tallies: Tokens[Tally] = Tokens()


@contextlib.contextmanager
def counts_restored() -> Iterator[None]:
    """Undoes what the block adds to the statistics of any rule."""
    before = [(tally, tally.read()) for tally in tallies.owners()]
    try:
        yield
    finally:
        for tally, counts in before:
            tally.restart(counts.calls, counts.acted, counts.norm)


class Alarm:
    """Decides when to give a warning whose condition may be a tensor on a GPU."""

    def __init__(self) -> None:
        self._warned = False
        self._arriving: Tensor | None = None

    def goes_off(self, condition: bool | Tensor) -> bool:
        """True the first time that the condition holds, and never again."""
        if self._warned or (isinstance(condition, Tensor) and condition.is_meta):
            return False
        if isinstance(condition, Tensor) and condition.is_cuda:
            # The flag is read a step late, from pinned memory, so that the host never waits.
            if self._arriving is None:
                self._arriving = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            earlier = bool(self._arriving)
            self._arriving.copy_(condition, non_blocking=True)
            condition = earlier
        self._warned = bool(condition)
        return self._warned
