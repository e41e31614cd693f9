"""How often a rule acted, counted without waiting for a device."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.operators import opaque_operator
from gradvalve._torch.tensors import has_values, unwrapped
from gradvalve.kernels.program import detached
from gradvalve.rules.tokens import Tokens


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


class Tally:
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
            acted = unwrapped(acted)
            if not has_values(acted):
                return
            calls *= acted.numel()  # Under vmap, each sample is a call.
            if not acted.is_cpu:
                self._acted_on_device[acted.device] = self._acted_on_device.get(acted.device, 0) + acted.sum()
                acted = 0
            else:
                acted = int(acted.sum() if acted.ndim else acted)
        if isinstance(norm, Tensor):
            norm = unwrapped(detached(norm))
            norm = norm if has_values(norm) and norm.numel() else None
        self._calls += calls
        self._acted += acted
        self._norm = norm

    def read(self) -> Stats:
        acted = self._acted + sum(int(count) for count in self._acted_on_device.values())
        norm = self._norm.max().item() if isinstance(self._norm, Tensor) else self._norm
        return Stats(self._calls, acted, norm)


class TracedTally:
    """Counts from inside a graph, through an operator whose receipt the outcome must depend on."""

    def __init__(self, token: Tensor) -> None:
        self._token = token

    def add(self, calls: int, acted: bool | Tensor, norm: float | Tensor | None) -> Tensor | None:
        if not isinstance(acted, Tensor):
            acted = torch.full((), acted, device="cpu")
        measured = unwrapped(detached(norm)) if isinstance(norm, Tensor) else None
        return _record(self._token, calls, unwrapped(acted), measured)


def tally_for(token: Tensor | None) -> Tally | TracedTally | None:
    if token is None:
        return None
    token = unwrapped(token)
    return tallies.owner(token) if has_values(token) else TracedTally(token)


def _record_now(token: Tensor, calls: int, acted: Tensor, norm: Tensor | None) -> Tensor:
    if (tally := tallies.owner(token)) is not None:
        # Compiled code reuses its buffers.
        tally.add(calls, acted, None if norm is None else norm.clone())
    return _receipt(token, calls, acted, norm)


def _receipt(token: Tensor, calls: int, acted: Tensor, norm: Tensor | None) -> Tensor:
    return acted.new_ones(())


tallies: Tokens[Tally] = Tokens()
_record = opaque_operator(
    "record", "(Tensor token, int calls, Tensor acted, Tensor? norm) -> Tensor", _record_now, _receipt
)
