"""Lets a kernel that works outside the dispatcher keep its speed in a pass that follows masks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from gradvalve._torch.backward import stop_intercepting, version
from gradvalve.masks.ledger import Ledger, Mark
from gradvalve.masks.tracer import Tracer
from gradvalve.masks.usage import NOWHERE, Used

Gradients = Sequence[Tensor | None]


class Bypass:
    """The masks of the gradients that a node was given. A missing gradient is used nowhere."""

    def __init__(self, ledger: Ledger, given: Gradients) -> None:
        self._ledger = ledger
        marks = [Mark(NOWHERE, NOWHERE) if gradient is None else ledger.read(gradient) for gradient in given]
        self._marks = [mark if mark is not None and mark.is_gradient else Mark() for mark in marks]

    @property
    def masks(self) -> list[Used]:
        return [mark.strict for mark in self._marks]

    def hand_on(self, results: Gradients, follow: Callable[[list[Used]], list[Used]]) -> None:
        """`follow` gives the masks of the results from those of the given gradients."""
        used = strict = follow(self.masks)
        if any(mark.used is not mark.strict for mark in self._marks):
            used = follow([mark.used for mark in self._marks])
        lost_at = next((mark.lost_at for mark in self._marks if mark.lost_at), None)
        for result, lenient, cautious in zip(results, used, strict, strict=True):
            if result is not None:
                self._ledger.note(result, Mark(lenient, cautious, lost_at=lost_at), version(result))


@contextmanager
def bypassed(given: Gradients) -> Iterator[Bypass | None]:
    """Hides the block's operations from the running node's tracer. It gives None if there is no tracer."""
    tracer = stop_intercepting()
    try:
        yield Bypass(tracer.ledger, given) if isinstance(tracer, Tracer) else None
    finally:
        if tracer is not None:
            tracer.start()
