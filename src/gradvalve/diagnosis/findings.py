"""What the doctor found, which is all that the checks and the report share."""

import dataclasses
import linecache
import os
from collections.abc import Sequence
from typing import Any, NamedTuple


class Line(NamedTuple):
    file: str
    number: int

    def seen_from(self, other: "Line") -> str:
        """How to name it in a message about `other`."""
        return f"line {self.number}" if self.file == other.file else str(self)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a bad gradient.

    Attributes:
        kind: The kind of fault, such as `"masked-nan"`.
        file: The user's file.
        line: The line in it, from 1.
        step: The optimizer step in which it first happened, from 0.
        parameters: The names of the parameters that it affects.
        message: What happened.
        fix: What to write instead.
    """

    kind: str
    file: str
    line: int
    step: int
    parameters: list[str]
    message: str
    fix: str

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Unchecked(str):
    """A note on something that could not be checked, as a whole sentence."""


# How a verdict on training begins.
LEARNING, NOT_LEARNING, UNCLEAR = "Learning", "Not learning", "Cannot tell if it is learning"


class Conclusions(NamedTuple):
    title: str
    steps: int
    passes: int
    findings: list[Finding]
    notes: list[str]
    verdict: str = ""  # Whether the run is learning.
    unchecked: Sequence[str] = ()
    is_complete: bool = True  # False if a check failed or could tell nothing, so that the run is not clean.
    first_step: int = 0  # Where the doctor began to watch. The charts count from there.
    counts_passes: bool = True  # A monitor sees only the steps.

    def summary(self) -> str:
        if not (self.findings or self.passes):
            return "No backward pass ran, so nothing was checked."
        found = counted(len(self.findings), "finding") if self.findings else "No findings"
        summary = f"{found} in {counted(self.steps, 'step')}"
        summary += f" ({counted(self.passes, 'backward pass')})" * self.counts_passes
        if not self.findings and self.verdict.startswith(NOT_LEARNING):
            return f"{summary}, but the run is not learning."
        return (
            f"{summary}." if self.findings or self.is_complete else f"{summary}, but checking was incomplete."
        )

    def other_notes(self) -> list[str]:
        """Those that `unchecked` does not repeat."""
        return [note for note in self.notes if note not in self.unchecked]


def source_line(file: str, number: int) -> str:
    return linecache.getline(file, number).rstrip()


def some(names: Sequence[str]) -> str:
    """'a', 'a and b', or 'a and 5 more parameters'."""
    if len(names) <= 2:
        return " and ".join(names) or "the parameters"
    return f"{names[0]} and {len(names) - 1} more parameters"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
