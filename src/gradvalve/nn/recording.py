"""What the gradient looked like at each timestep."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.tensors import has_values
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import differs, norm
from gradvalve.rules import Context, Rule

ON_GATES, ON_STATE = 0, 1


class Trace(NamedTuple):
    """A layer's last backward pass. Each field has a column per timestep, and rows ordered as in `h_n`.

    Attributes:
        gate_norm: The Euclidean norm, over the batch, of the gates' derivatives before `gate_grad`.
        gate_clipped: The share of those derivatives that `gate_grad` changed.
        state_norm: The same for what the step sends back to its state, before `state_grad`.
        state_clipped: The share that `state_grad` changed.

    >>> layer = gv.nn.GRU(2, 3, num_layers=2, record=True)
    >>> layer(torch.ones(5, 1, 2))[0].sum().backward()
    >>> layer.trace.gate_norm.shape
    torch.Size([2, 5])
    """

    gate_norm: Tensor
    gate_clipped: Tensor
    state_norm: Tensor
    state_clipped: Tensor


class Recorder:
    """Keeps a `(steps, place, [norm, share])` table for each layer and direction."""

    def __init__(self) -> None:
        self._tables: dict[int, Tensor] = {}

    def write(self, row: int, table: Tensor) -> None:
        reason = (
            "its trace is a new tensor at each pass, so replays could write to one that is no longer read"
        )
        capture.refuse(table.device, "A recurrent layer that records", reason, "Set its record to False.")
        self._tables = {key: kept for key, kept in self._tables.items() if len(kept) == len(table)}
        self._tables[row] = table

    def read(self, rows: int) -> Trace | None:
        if not self._tables:
            return None
        unreached = torch.full_like(next(iter(self._tables.values())), math.nan)
        tables = torch.stack([self._tables.get(row, unreached) for row in range(rows)])
        return Trace(*tables.flatten(2).unbind(2))


class Probes:
    """Fills one table on the reference kernel, by an observing rule before the user's rules and one after them."""

    def __init__(self, recorder: Recorder, row: int, table: Tensor) -> None:
        self.recorder, self.row, self.table = recorder, row, table

    def around(self, rules: tuple[Rule, ...], place: int, time: int) -> tuple[Rule, ...]:
        raw: list[Tensor] = []

        def compare(result: Tensor) -> None:
            before = raw.pop()
            if has_values(before):
                changed = differs(before, result)
                self.table[time, place, 0] = norm(before, 2)
                self.table[time, place, 1] = changed.sum(dtype=self.table.dtype) / max(1, changed.numel())
                self.recorder.write(self.row, self.table)

        return (_Observer(raw.append), *rules, _Observer(compare))


class _Observer(Rule):
    def __init__(self, observe: Callable[[Tensor], None]) -> None:
        self.observe = observe

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        with torch.no_grad():
            self.observe(torch.cat(tensors, -1))
        return tensors
