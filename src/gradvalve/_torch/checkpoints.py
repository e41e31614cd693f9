"""The two runs of an activation checkpoint: its forward pass, and the recomputation in the backward pass.

Only the doctor imports this.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor
from torch.utils.checkpoint import CheckpointError, CheckpointFunction

from gradvalve._torch.features import find
from gradvalve._torch.nodes import Node, function_of
from gradvalve._torch.patches import Patch


class Observer(Protocol):
    """Follows one call of a non-reentrant checkpoint."""

    def note_saved(self, tensor: Tensor) -> None:
        """The first run saves this tensor for the backward pass."""

    def recompute(self, function: Callable[..., Any], *args: Any) -> Any:
        """Must call the function, which raises to stop early."""

    def note_recomputed(self, tensors: list[Tensor | None]) -> None:
        """In the order of `note_saved`, with None for those that the backward pass no longer needs."""

    def note_refusal(self) -> None:
        """PyTorch is raising, because the two runs have saved other numbers or shapes of tensors."""


def is_reentrant(node: Node) -> bool:
    return function_of(node) is CheckpointFunction


@contextlib.contextmanager
def around_checkpoints(new_observer: Callable[[], Observer | None]) -> Iterator[None]:
    """Gives each non-reentrant checkpoint an observer."""
    kind = find("utils.checkpoint:_CheckpointFrame")
    if (check := getattr(kind, "check_recomputed_tensors_match", None)) is None:
        yield
        return
    initialise = kind.__init__

    def initialise_observed(frame: Any, *args: Any, **kwargs: Any) -> None:
        initialise(frame, *args, **kwargs)
        if frame.metadata_fn is not None and (observer := new_observer()) is not None:
            frame.gradvalve = observed = _Observed(observer, frame.metadata_fn)
            frame.metadata_fn = observed.describe
            frame.recompute_fn = functools.partial(observed.recompute, frame.recompute_fn)

    def check_observed(frame: Any, group: Any) -> None:
        if (observed := getattr(frame, "gradvalve", None)) is None:
            return check(frame, group)
        with observed.noting_refusal():
            check(frame, group)
        holders = (reference() for reference in frame.weak_holders)
        handles = (holder and holder.handles.get(group) for holder in holders)
        observed.observer.note_recomputed(
            [handle and frame.recomputed[group].get(handle) for handle in handles]
        )

    with (
        Patch(kind, "__init__", initialise_observed),
        Patch(kind, "check_recomputed_tensors_match", check_observed),
    ):
        yield


class _Observed:
    """It does not refer to the checkpoint's frame: a cycle would keep the checkpoint's inputs alive."""

    def __init__(self, observer: Observer, describe: Callable[[Tensor], Any]) -> None:
        self.observer, self._describe = observer, describe
        self._is_first_run = True

    def describe(self, tensor: Tensor) -> Any:
        """PyTorch calls this on each tensor that is saved, and later on each that is recomputed."""
        if self._is_first_run:
            self.observer.note_saved(tensor)
        return self._describe(tensor)

    def recompute(self, function: Callable[..., Any], *args: Any) -> Any:
        self._is_first_run = False
        with self.noting_refusal():
            return self.observer.recompute(function, *args)

    @contextlib.contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            self.observer.note_refusal()
            raise
