"""The pieces of HTML that the charts share. Labels are HTML and not SVG, so that they stay legible at any width."""

import math
from collections.abc import Iterable
from html import escape

from gradvalve.diagnosis.report.terminal import printable


def text(words: str) -> str:
    return escape(printable(words))


def caption(words: str) -> str:
    return f'<p class="soft">{text(words)}</p>'


def badge(ranks: Iterable[int]) -> str:
    """The numbers by which the charts refer to findings."""
    numbers = [str(rank) for rank in ranks]
    return f'<b class="badge">{", ".join(numbers[:3])}{"…" * (len(numbers) > 3)}</b>' if numbers else ""


def row(left: str, middle: str, right: str = "", kind: str = "") -> str:
    """Every chart has these three columns, so that all their steps line up."""
    return f'<div class="gv-row {kind}"><div>{left}</div>{middle}<div>{right}</div></div>'


def placed(words: str, side: str, share: float) -> str:
    return f'<span style="{side}:{share:.1%}">{words}</span>'


def round_numbers(low: float, high: float, most: int, smallest_gap: float = 0.0) -> list[float]:
    """Evenly spaced, for an axis. `high` must exceed `low`."""
    rough = max((high - low) / most, smallest_gap)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def step_axis(steps: int, unit: str = "step") -> str:
    ticks = (placed(f"{step:,.0f}", "left", step / steps) for step in round_numbers(0, steps, 5, 1))
    return row("", f'<div class="steps">{"".join(ticks)}</div>', unit, "axis")
