"""Line charts: the loss and the learning rate by step, and the gradient's norm by timestep or by call."""

import itertools
import math
from collections.abc import Iterable

from gradvalve.diagnosis.findings import Finding
from gradvalve.diagnosis.report.charts import Curve, Point, Profile, Recorded
from gradvalve.diagnosis.report.markup import badge, placed, round_numbers, row, step_axis, text

_LOG_RATIO = 30  # Positive values that span more than this factor get a log scale.
_LARGEST = 1e300  # Larger values are drawn as this, so that their differences are finite.
_NARROWEST = 0.1  # A linear axis spans this share of the values, so that a flat loss looks flat.
_MARK_SLOTS = 20  # Findings that fall in the same one of these across the chart share a badge.


class _Scale:
    """The vertical axis."""

    def __init__(self, values: Iterable[float], from_zero: bool = False, is_log: bool = False) -> None:
        finite = [max(-_LARGEST, min(value, _LARGEST)) for value in values if math.isfinite(value)]
        positive = [value for value in finite if value > 0]
        low, high = min(finite, default=0.0), max(finite, default=1.0)
        self.is_log = bool(positive) and low >= 0 and (is_log or high > _LOG_RATIO * min(positive))
        self.is_log &= not from_zero
        if self.is_log:
            low, high = math.floor(math.log10(min(positive))), math.ceil(math.log10(high))
            self._low, self._high = float(low), float(max(high, low + 1))
        else:
            low = min(low, 0.0) if from_zero else low
            margin = max(_NARROWEST * max(-low, high) - (high - low), 0.2 * (high - low)) / 2
            margin = margin if margin > 1 / _LARGEST else 1.0
            self._low, self._high = max(low - margin, 0.0) if low >= 0 else low - margin, high + margin

    def depth(self, value: float) -> float:
        """From 0 at the top to 1 at the bottom."""
        if self.is_log:
            value = math.log10(value) if value > 0 else self._low
        return self._depth(max(self._low, min(value, self._high)))

    def _depth(self, position: float) -> float:
        return (self._high - position) / (self._high - self._low)

    def ticks(self, most: int) -> list[tuple[str, float]]:
        numbers = round_numbers(self._low, self._high, most, float(self.is_log))
        return [(_power(x) if self.is_log else f"{x:.4g}", self._depth(x)) for x in numbers]


def _power(exponent: float) -> str:
    return f"{10**exponent:g}" if abs(exponent) < 4 else f"1e{exponent:.0f}"


def by_step(curve: Curve, findings: list[Finding], steps: int, is_rate: bool) -> str:
    points = curve.points
    scale = _Scale((value for point in points for value in (point.low, point.high)), from_zero=is_rate)
    shapes = _shapes(points, scale, steps)
    marks = []
    slots: dict[int, tuple[float, list[int]]] = {}
    for rank, finding in enumerate(findings, 1):
        share = min(finding.step / steps, 1)
        slots.setdefault(round(share * _MARK_SLOTS), (share, []))[1].append(rank)
    for share, ranks in slots.values():
        marks.append(f'<div class="mark" style="left:{share:.1%}">{badge(ranks)}</div>')
    peak = [f"up to {max(point.high for point in points):.3g}"] if is_rate else []
    remarks = _remarks(curve, scale, "step", *peak)
    what = "Learning rate" if is_rate else "Loss"
    plot = _plot(shapes, "".join(marks), scale, "<br>".join(remarks), f"{what} by step", is_low=is_rate)
    return plot + step_axis(steps)


def through_time(profile: Profile) -> str:
    points = [Point(index, x, x, x, not math.isfinite(x)) for index, x in enumerate(profile.norms)]
    scale = _Scale(profile.norms, is_log=True)
    shapes = _shapes(points, scale, max(1, len(points) - 1))
    ends = f"<span>first timestep</span><span>timestep {profile.timesteps:,}</span>"
    plot = _plot(shapes, "", scale, "← the gradient flows this way", "Gradient norm at each timestep")
    return plot + row("", f'<div class="ends">{ends}</div>', kind="axis")


def by_call(recorded: Recorded) -> str:
    points, last = recorded.curve.points, max(1, recorded.calls - 1)
    scale = _Scale(value for point in points for value in (point.low, point.high))
    remarks = _remarks(recorded.curve, scale, "call")
    plot = _plot(_shapes(points, scale, last), "", scale, "<br>".join(remarks), "Recorded norm by call")
    return plot + step_axis(last, "call")


def _remarks(curve: Curve, scale: _Scale, unit: str, *others: str) -> list[str]:
    remarks = [*["log scale"] * scale.is_log, *others]
    if bad := next((point for point in curve.points if point.has_nonfinite), None):
        near = "near" if curve.values_per_point > 1 else "at"
        remarks.append(f'<b class="bad">NaN or inf, first {near} {unit} {bad.step:,}</b>')
    return remarks


def _shapes(points: list[Point], scale: _Scale, steps: int) -> str:
    def spots(pairs: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{1000 * step / steps:.1f},{100 * scale.depth(value):.1f}" for step, value in pairs)

    shapes = []
    for is_bad, group in itertools.groupby(points, lambda point: point.has_nonfinite):
        if is_bad:
            left, *_, right = [1000 * point.step / steps for point in group] * 2
            shapes.append(
                f'<rect class="nan" x="{left:.1f}" width="{max(right - left, 4):.1f}" height="100"/>'
            )
    for is_finite, group in itertools.groupby(points, lambda point: math.isfinite(point.mean)):
        part = list(group) if is_finite else []
        if any(point.low < point.high for point in part):
            outline = [*((x.step, x.high) for x in part), *((x.step, x.low) for x in reversed(part))]
            shapes.append(f'<polygon class="band" points="{spots(outline)}"/>')
        if part:  # The last point is repeated, so that a lone one is drawn as a dot.
            shapes.append(f'<polyline points="{spots((x.step, x.mean) for x in (*part, part[-1]))}"/>')
    return "".join(shapes)


def _plot(shapes: str, marks: str, scale: _Scale, remark: str, what: str, is_low: bool = False) -> str:
    ticks = scale.ticks(3 if is_low else 5)
    grid = "".join(f"M0 {100 * depth:.1f}H1000" for _, depth in ticks)
    svg = (
        f'<svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img" aria-label="{text(what)}">'
        f'<path d="{grid}"/>{shapes}</svg>'
    )
    labels = "".join(placed(label, "top", depth) for label, depth in ticks)
    return row(labels, f'<div class="canvas">{svg}{marks}</div>', remark, "plot low" if is_low else "plot")
