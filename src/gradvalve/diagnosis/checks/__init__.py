"""Each public module here has one `Check`, which turns the capture's events into findings. None knows another."""

from collections.abc import Iterable

from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.capture.library_lines import describe_callee
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Finding, Line, some


class Check:
    """Each doctor makes one of every subclass, and calls its `on_...` methods by the type of their `event`."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def conclude(self) -> Iterable[Finding | str]:
        """The findings so far, and notes that are not findings. It may be called more than once."""
        raise NotImplementedError

    def finding(
        self, kind: str, line: Line, step: int, weights: Iterable[Weight], message: str, fix: str
    ) -> Finding:
        """The names of the weights take the place of "{names}" in the message."""
        names = self.run.weights.names(weights)
        message = message.replace("{names}", some(names)) + describe_callee(line)
        return Finding(kind, line.file, line.number, step, names, message, fix)
