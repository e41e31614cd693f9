"""The report's charts, as inline SVG."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from gradvalve.diagnosis.findings import Line
from gradvalve.diagnosis.report.terminal import printable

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


def largest(values: Iterable[float | None]) -> float | None:
    """NaN if there is one among them, and None if there is no number."""
    result = None
    for value in values:
        if value is not None and (result is None or value > result or math.isnan(value)):
            result = value
    return result


_WIDTH, _LABELS, _ROW = 900, 230, 16
_LONGEST_LABEL = 34
_MOST_ROWS = 160
# Dark for small, light for large, and readable without colour vision.
_RAMP = ((38, 35, 94), (48, 103, 141), (53, 166, 133), (163, 213, 78), (252, 240, 140))
_ZERO, _NONFINITE = "#9aa0a6", "#e5263c"


def text(words: str) -> str:
    return escape(printable(words))


def heat_map(rows: Rows, steps_per_column: int, what: str) -> str:
    """A row per layer and a column per step, coloured on a log scale."""
    shown = list(rows.items())[:: math.ceil(len(rows) / _MOST_ROWS)]
    low, high = _decades([value for _, row in shown for value in row])
    columns = max(len(row) for _, row in shown)
    cell, bottom = (_WIDTH - _LABELS - 10) / columns, len(shown) * _ROW
    parts = []
    for index, (name, row) in enumerate(shown):
        label = name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
        parts.append(_label(_LABELS - 8, index * _ROW + 12, label, "end"))
        for column, value in enumerate(row):
            if value is not None:
                tip = f"{name}, step {column * steps_per_column}: {value:.3g}"
                place = f'x="{_LABELS + column * cell:.1f}" y="{index * _ROW}" width="{cell + 0.3:.1f}"'
                fill = _colour(value, low, high)
                title = f"<title>{text(tip)}</title>"
                parts.append(f'<rect {place} height="{_ROW - 1}" fill="{fill}">{title}</rect>')
    for column in range(0, columns, math.ceil(columns / 12)):
        x = _LABELS + (column + 0.5) * cell
        parts.append(_label(x, bottom + 13, f"{column * steps_per_column:,}", "middle"))
    parts.append(_label(_LABELS - 8, bottom + 13, "step", "end"))
    if len(shown) < len(rows):
        parts.append(_label(_LABELS - 8, bottom + 37, f"{len(shown)} of {len(rows)} layers", "end"))
    return _svg([*parts, *_legend(bottom + 27, low, high)], bottom + 44, what)


def through_time(profile: Profile) -> str:
    """The norm at each timestep, on a log scale."""
    left, right, top, bottom = 70, _WIDTH - 20, 10, 170
    low, high = _decades(list(profile.norms))

    def height(exponent: float) -> float:
        return bottom - (exponent - low) / (high - low) * (bottom - top)

    parts = []
    for exponent in range(low, high + 1, math.ceil((high - low) / 6)):
        y = height(exponent)
        parts.append(f'<path class="grid" d="M{left} {y:.1f}H{right}"/>')
        parts.append(_label(left - 8, y + 4, f"1e{exponent}", "end"))
    points = []
    for index, norm in enumerate(profile.norms):
        x = left + index / max(1, len(profile.norms) - 1) * (right - left)
        if not math.isfinite(norm):
            parts.append(f'<circle cx="{x:.1f}" cy="{top}" r="2.5" fill="{_NONFINITE}"/>')
        elif norm > 0:
            points.append(f"{x:.1f},{height(math.log10(norm)):.1f}")
    parts.append(f'<polyline class="curve" points="{" ".join(points)}"/>')
    parts.append(_label(left, bottom + 18, "first timestep", "start"))
    parts.append(_label((left + right) / 2, bottom + 18, "← the gradient flows this way", "middle"))
    parts.append(_label(right, bottom + 18, f"timestep {profile.timesteps:,}", "end"))
    return _svg(parts, bottom + 26, "Gradient norm at each timestep")


def _decades(values: list[float | None]) -> tuple[int, int]:
    exponents = [math.log10(value) for value in values if value is not None and 0 < value < math.inf]
    low = math.floor(min(exponents, default=0))
    return low, max(math.ceil(max(exponents, default=0)), low + 1)


def _colour(value: float, low: int, high: int) -> str:
    if not math.isfinite(value):
        return _NONFINITE
    return _ZERO if value == 0 else _on_ramp((math.log10(value) - low) / (high - low))


def _on_ramp(share: float) -> str:
    position = share * (len(_RAMP) - 1)
    index = min(int(position), len(_RAMP) - 2)
    pairs = zip(_RAMP[index], _RAMP[index + 1], strict=True)
    return "#" + "".join(f"{round(a + (b - a) * (position - index)):02x}" for a, b in pairs)


def _legend(y: int, low: int, high: int) -> list[str]:
    def swatch(x: int, width: int, fill: str) -> str:
        return f'<rect x="{x}" y="{y}" width="{width}" height="11" fill="{fill}"/>'

    x = _LABELS + 40
    return [
        _label(x - 6, y + 10, f"1e{low}", "end"),
        *(swatch(x + 6 * index, 6, _on_ramp(index / 29)) for index in range(30)),
        _label(x + 186, y + 10, f"1e{high}", "start"),
        swatch(x + 260, 11, _ZERO),
        _label(x + 277, y + 10, "exactly zero", "start"),
        swatch(x + 380, 11, _NONFINITE),
        _label(x + 397, y + 10, "NaN or inf", "start"),
    ]


def _label(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _svg(parts: list[str], height: float, what: str) -> str:
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{text(what)}">'
    return f'<div class="chart">{opening}{"".join(parts)}</svg></div>'
