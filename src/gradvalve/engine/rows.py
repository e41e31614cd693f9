"""The rows that a `Record` keeps. They stay on their devices until they are read."""

import collections
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.patches import call_stack
from gradvalve._torch.tensors import has_values, untraced
from gradvalve.engine.stats import Tally
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import joined

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_MOST_LOOSE = (
    64  # So many new blocks are joined into one, since a small tensor costs far more than its values.
)


class RowTally(Tally):
    """Also keeps the `norm` of each `add`: a number, or with `per_tensor` a vector along the last dimension.

    Any other dimensions are samples or steps, with a row for each. The rows lie in blocks, which are matrices that are
    never written to. Whole blocks are dropped, so up to three times `keep` rows may be held.

    Attributes:
        origin: The file and the line that made the rule.
        added: How many rows it has been given, those that have been dropped or cleared included.
        has_lasting_columns: Whether a column is a parameter's number, so that rows of any length line up.
    """

    def __init__(self, per_tensor: bool, keep: int, origin: tuple[str, int]) -> None:
        self.per_tensor, self.keep, self.origin = per_tensor, keep, origin
        self.added, self.has_lasting_columns = 0, False
        self._lock = threading.RLock()  # Each device runs its backward pass on a thread of its own.
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        state = dataclasses.astuple(self.read()), self.blocks(), self.has_lasting_columns
        return RowTally, (self.per_tensor, self.keep, self.origin), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        counts, blocks, self.has_lasting_columns = state
        self.restart(*counts)
        self._set_blocks(blocks)

    def restart(self, calls: int = 0, acted: int = 0, norm: float | None = None) -> None:
        super().restart(calls, acted, norm)
        self._set_blocks(())

    def saved(self) -> Callable[[], None]:
        restore_counts, blocks, added = super().saved(), list(self._blocks), self.added

        def restore() -> None:
            restore_counts()
            self._set_blocks(blocks)
            self.added = added

        return restore

    def add(self, calls: int, acted: int | Tensor, norm: float | Tensor | None) -> None:
        self._keep_rows(norm)
        super().add(calls, acted, norm)

    def add_each(self, calls: int, acted: Tensor, norms: Tensor | None) -> None:
        if len(acted):
            self._keep_rows(norms)
            super().add(calls, acted, None if norms is None else norms[-1])

    def blocks(self, most: int | None = None) -> list[Tensor]:
        """The last `keep` rows, or `most` if that is less, as float64 matrices on the CPU. It waits for devices."""
        wanted, newest = self.keep if most is None else min(most, self.keep), []
        with self._lock, untraced():
            for block in reversed(self._blocks):
                if wanted <= 0:
                    break
                newest.append(block[-wanted:])
                wanted -= len(block)
            # MPS cannot convert to float64 even on the way out.
            return [block.cpu().to(torch.float64, copy=True) for block in _merged(reversed(newest))]

    def _set_blocks(self, blocks: Iterable[Tensor]) -> None:
        with self._lock:
            self._blocks = collections.deque(blocks)
            self._held, self._loose = sum(map(len, self._blocks)), 0

    def _keep_rows(self, norms: float | Tensor | None) -> None:
        if not (isinstance(norms, Tensor) and has_values(norms) and norms.numel()):
            return
        refuse_capture(norms.device)
        with self._lock, untraced():
            rows = norms.detach().reshape(-1, norms.shape[-1] if self.per_tensor and norms.ndim else 1)
            blocks = self._blocks
            blocks.append(rows[-self.keep :].clone())  # The caller may reuse its buffer.
            self.added += len(rows)
            self._held += len(blocks[-1])
            while self._held - len(blocks[0]) >= self.keep:
                self._held -= len(blocks.popleft())
            self._loose = min(self._loose + 1, len(blocks))
            if self._loose == _MOST_LOOSE:
                blocks.extend(_merged([blocks.pop() for _ in range(_MOST_LOOSE)][::-1]))
                self._loose = 0


def _merged(blocks: Iterable[Tensor]) -> list[Tensor]:
    """The same rows, with neighbouring blocks joined where they can be."""
    runs = itertools.groupby(blocks, lambda block: (block.device, block.dtype, block.shape[1]))
    return [joined(list(run)) for _, run in runs]


def refuse_capture(device: torch.device) -> None:
    advice = "Leave it out of the graph. The stats.norm of ClipNorm(math.inf) does follow replays."
    capture.refuse(device, "A Record", "it adds a row at each call, which a replay would not do", advice)


def calling_line() -> tuple[str, int]:
    """The innermost file and line outside gradvalve."""
    for frame in call_stack():
        if not (name := frame.f_code.co_filename).startswith(_PACKAGE):
            return name if name.startswith("<") else os.path.abspath(name), frame.f_lineno
    return "<unknown>", 0
