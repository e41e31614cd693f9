"""Keeps the forward calls of a step that is not examined, to look at them only if something goes wrong."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gradvalve.diagnosis.capture.frames import Stack

# The results that it keeps alive may have this many elements in all. Each call counts for at least _LEAST.
_BUDGET, _LEAST = 2**21, 2**10
_PASSES = 2  # A graph may be built a pass or two before its own, as a generator's is.

Call = tuple[Stack, str, tuple[Any, ...], dict[str, Any], Any]  # With its name, arguments and result.


class Backlog:
    def __init__(self) -> None:
        self.observe: Callable[[Call, bool], None] = lambda call, is_old: None
        self.calls: list[Call] = []  # Since the last backward pass.
        self.settled = 0  # How many were followed by a finite pass.
        self._old: deque[list[Call]] = deque(maxlen=_PASSES)
        self._size = self._largest_model = 0
        self.is_affordable = (
            False  # Whether the model is so small that keeping it alive a while does no harm.
        )

    def add(self, call: Call, size: int) -> bool:
        """Returns whether there is room for more."""
        self.calls.append(call)
        self._size += size + _LEAST
        return self._size < _BUDGET

    def note_leaves(self, leaves: Iterable[Tensor]) -> None:
        """After an examined pass. A kept call keeps its graph alive, and with that the leaves."""
        self._largest_model = max(self._largest_model, sum(map(Tensor.numel, leaves)))
        self.is_affordable = self._largest_model < _BUDGET

    def settle(self) -> None:
        """After a backward pass that showed nothing new."""
        self._old.append(self.calls)
        self.settled += len(self.calls)
        self.calls, self._size = [], 0

    def catch_up(self) -> None:
        """Must come before a later call is observed, and before a tensor is overwritten."""
        calls, self.calls, self._size = self.calls, [], 0
        for call in calls:
            self.observe(call, False)

    def catch_up_on_all(self) -> None:
        """Must come before a graph's labels are read."""
        while self._old:
            for call in self._old.popleft():
                self.observe(call, True)
        self.catch_up()

    def clear(self) -> None:
        self._old.clear()
        self.calls, self._size = [], 0
