"""What the doctor found, and the words that its messages share."""

import dataclasses
import linecache
from collections.abc import Sequence
from typing import Any

from gradvalve.diagnosis.sites import Line

# Within one step, a kind can cause only those after it.
KINDS = (
    "ineffective-clip",
    "detached",
    "dead-gradient",
    "exploding-gradient",
    "nonfinite-loss",
    "masked-nan",
    "nonfinite-gradient",
    "bad-update",
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a bad gradient.

    Attributes:
        kind: One of the eight kinds, such as `"masked-nan"`.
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


def finding(kind: str, line: Line, step: int, parameters: list[str], message: str, fix: str) -> Finding:
    return Finding(kind, line.file, line.number, step, parameters, message, fix)


def source_line(file: str, number: int) -> str:
    return linecache.getline(file, number).rstrip()


def some(names: Sequence[str]) -> str:
    """'a', 'a and b', or 'a and 5 more parameters'."""
    if len(names) <= 2:
        return " and ".join(names) or "the parameters"
    return f"{names[0]} and {len(names) - 1} more parameters"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
