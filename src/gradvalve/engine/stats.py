"""How often a rule acted, and when to warn, both found without waiting for a device."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gradvalve._torch.tensors import has_values, transform_levels, untransformed
from gradvalve._torch.weak import WeakValues
from gradvalve.kernels.capture import is_capturing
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


class _DeviceCounts:
    """Counts that are updated in place, so that the replay of a CUDA graph adds to them."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.calls, self.acted = torch.zeros(2, dtype=torch.int64, device=device)
        self.is_captured = False  # From then on, the calls and the norm are kept here too.
        self.norm: Tensor | None = None

    def add(self, calls: int, acted: Tensor, norm: float | Tensor | None) -> None:
        self.acted.add_(acted.sum() if acted.ndim else acted)
        self.is_captured = self.is_captured or is_capturing(acted.device)
        if self.is_captured:
            self.calls.add_(calls)
            if isinstance(norm, Tensor):
                with torch.inference_mode(False):
                    self.norm = norm.max() if self.norm is None else self.norm.copy_(norm.max())


class Tally:
    """The counters behind `Stats`. Counts on a GPU stay there until `read`."""

    def __init__(self, calls: int = 0, acted: int = 0, norm: float | None = None) -> None:
        self._on_devices: dict[torch.device, _DeviceCounts] = {}
        self.restart(calls, acted, norm)
        self.token = tallies.issue(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, dataclasses.astuple(self.read())

    def restart(self, calls: int = 0, acted: int = 0, norm: float | None = None) -> None:
        self._calls, self._acted = calls, acted
        self._norm: float | Tensor | None = norm
        for counts in self._on_devices.values():
            counts.calls.zero_()
            counts.acted.zero_()

    def saved(self) -> Callable[[], None]:
        """A function that puts it back as it is now."""
        return functools.partial(self.restart, *dataclasses.astuple(self.read()))

    def add(self, calls: int, acted: int | Tensor, norm: float | Tensor | None) -> None:
        if isinstance(norm, Tensor):
            norm = transform_levels(detached(norm))[-1]
            norm = norm if has_values(norm) and norm.numel() else None
        if isinstance(acted, Tensor):
            acted = transform_levels(acted)[-1]
            if not has_values(acted):
                return
            calls *= acted.numel()  # Under vmap, each sample is a call.
            if acted.is_cpu:
                acted = int(acted.sum() if acted.ndim else acted)
            else:
                with untransformed():
                    counts = self._on_devices.get(acted.device) or _DeviceCounts(acted.device)
                    counts.add(calls, acted, norm)
                self._on_devices[acted.device] = counts
                calls, acted = 0 if counts.is_captured else calls, 0
        self._calls += calls
        self._acted += acted
        self._norm = norm

    def add_each(self, calls: int, acted: Tensor, norms: Tensor | None) -> None:
        """`add(calls, acted[i], norms[i])` for each `i` in turn, in constant time and without waiting for a device."""
        if len(acted):
            self.add(calls, acted, None if norms is None else norms[-1])

    def read(self) -> Stats:
        calls, acted, norm = self._calls, self._acted, self._norm
        for counts in self._on_devices.values():
            acted += int(counts.acted)
            if counts.is_captured and (replayed := int(counts.calls)):
                calls, norm = calls + replayed, counts.norm
        return Stats(calls, acted, norm.max().item() if isinstance(norm, Tensor) else norm)


tallies: Tokens[Tally] = Tokens()


@contextlib.contextmanager
def counts_restored() -> Iterator[None]:
    """Undoes what the block adds to the statistics of any rule, and to the rows of a `Record`."""
    restorers = [tally.saved() for tally in tallies.owners()]
    try:
        yield
    finally:
        for restore in restorers:
            restore()


# A copy may still be on its way to one of these when its `Alarm` is dropped. CUDA's pinned memory knows that itself.
_flags_in_use: list[Tensor] = []


class Alarm:
    """Decides when to give a warning whose condition may be a tensor on a GPU."""

    def __init__(self) -> None:
        self._warned = False
        self._arriving: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_arriving": None}

    def goes_off(self, condition: bool | Tensor) -> bool:
        """True the first time that the condition holds, and never again."""
        if self._warned:
            return False
        if isinstance(condition, Tensor) and not condition.is_cpu:
            if condition.is_meta or is_capturing(condition.device):
                return False
            # This reads whatever has arrived, which may be an earlier step's flag, so that the host never waits.
            condition = self._flag(condition).copy_(condition, non_blocking=True)
        self._warned = bool(condition)
        return self._warned

    def _flag(self, condition: Tensor) -> Tensor:
        if self._arriving is None:
            with torch.inference_mode(False):
                self._arriving = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=condition.is_cuda)
            if not condition.is_cuda:
                _flags_in_use.append(self._arriving)
        return self._arriving
