"""Tells which lines of the user's run a `gv.scan`, so that advice can be given in terms of its options."""

from collections.abc import Sequence
from types import FrameType

from gradvalve.diagnosis.capture.library_lines import CallingLine
from gradvalve.diagnosis.findings import Line
from gradvalve.scanning import plain
from gradvalve.scanning.arguments import Arguments

# Under the doctor every scan runs the plain loop.
LOOP, STEP_CALL = plain.run.__code__, Arguments.call.__code__


def reach_of(loop: FrameType) -> int:
    """The most steps that a gradient goes back through, in the scan that this frame of `LOOP` is running."""
    options = loop.f_locals["options"]
    return min(options.length, options.truncate or options.length)


def scan_around(stack: Sequence[Line]) -> CallingLine | None:
    """The line that has called the innermost running scan."""
    return next((line for line in stack if isinstance(line, CallingLine) and line.scan_reach), None)


def is_made_by_scan(line: Line) -> bool:
    """Whether the call is the loop's own and not its step's: a reset, a truncation, the rule's hook or a copy."""
    return isinstance(line, CallingLine) and line.is_made_by_scan
