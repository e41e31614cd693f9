"""The numbers that the page draws. `Charts()` has none."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradvalve.diagnosis.findings import Line

Row = list[float | None]  # A value for each column of steps, or None where nothing was measured.
Rows = dict[str, Row]


class Profile(NamedTuple):
    """The gradient's norm at each timestep, the first timestep first."""

    step: int
    timesteps: int
    norms: list[float]


class Point(NamedTuple):
    """Consecutive values of a curve. `mean`, `low` and `high` are of the finite ones, or NaN if there are none."""

    step: int
    mean: float
    low: float
    high: float
    has_nonfinite: bool


class Curve(NamedTuple):
    line: Line
    points: list[Point]
    values_per_point: int


class Recorded(NamedTuple):
    """The norms of one `Record`. The curve's line is the one that made it, and its steps are calls."""

    curve: Curve
    calls: int


class State(enum.Enum):
    """What became of a layer over the whole run."""

    UPDATED = "updated"
    FROZEN = "frozen"
    NO_GRADIENT = "no gradient"
    ZERO_GRADIENT = "zero gradient"
    NEVER_UPDATED = "never updated"


class Layer(NamedTuple):
    """A module's own parameters, or one of them if they differ in their state."""

    name: str  # Unique, and the key of its rows.
    model: str
    path: str  # In the model.
    kind: str  # The module's class.
    state: State
    parameters: list[str]  # As findings name them.


class Charts(NamedTuple):
    """`gradients` and `updates` have a row for each layer with a value, and the number of steps in a column."""

    gradients: tuple[Rows, int] = ({}, 1)
    updates: tuple[Rows, int] = ({}, 1)
    profiles: Mapping[Line, Profile] = {}
    counts: Sequence[tuple[str, Line, int, int]] = ()  # Each rule's label, line, calls and calls that acted.
    layers: Sequence[Layer] = ()  # In the order of their models.
    losses: Sequence[Curve] = ()
    rates: Sequence[Curve] = ()
    records: tuple[Sequence[Recorded], bool] = ((), False)  # And whether there were more than these.


def largest(values: Iterable[float | None]) -> float | None:
    """NaN if there is one among them, and None if there is no number."""
    result = None
    for value in values:
        if value is not None and (result is None or value > result or math.isnan(value)):
            result = value
    return result
