"""Which way a noisy loss has gone."""

import bisect
import enum
import math
from statistics import median
from typing import NamedTuple

from gradvalve.diagnosis.history.curves import Series

FEWEST_VALUES = 8
_SIGNIFICANT = 2.8  # Standard deviations of a rank statistic. Noise alone exceeds it once in 200 runs.
_STEADY = 6  # This many values that all go one way are not noise, and need no median.
_BLOW_UP = 100  # An early level that many times the first value is no start to measure progress from.
_SMALLEST_CHANGE, _HIDDEN_CHANGE = 0.01, 0.15  # Of the loss at the start.


class Direction(enum.Enum):
    FELL = enum.auto()
    ROSE = enum.auto()
    FLAT = enum.auto()
    REBOUNDED = enum.auto()  # It fell, and then lost most of what it had gained.
    TOO_SHORT = enum.auto()
    NONFINITE = enum.auto()


class Trend(NamedTuple):
    direction: Direction
    start: float = math.nan
    end: float = math.nan
    best: float = math.nan
    has_negatives: bool = False
    is_noisy: bool = False  # Whether a fall by `_HIDDEN_CHANGE` could have gone unseen.


def trend_of(series: Series) -> Trend:
    if series.nonfinite_count >= min(3, series.count):
        return Trend(Direction.NONFINITE)
    points = [point for point in series.points() if math.isfinite(point.mean)]
    means = [point.mean for point in points]
    if len(means) < FEWEST_VALUES:
        return Trend(Direction.TOO_SHORT, means[0], means[-1])
    window, noise = max(4, len(means) // 10), _noise(means)
    start, end = _start(series, median(means[:window]), noise), median(means[-window:])
    end = means[-1] if _is_monotonic(means[-_STEADY:]) else end
    best = min(median(means[index : index + window]) for index in range(len(means) - window + 1))
    margin, rise = _SMALLEST_CHANGE * abs(start), _rank_trend(means)
    is_steady = abs(rise) > _SIGNIFICANT and (end - start) * rise > 0
    is_large = abs(end - start) > 4 * noise
    if min(start, *means) > 0:  # The noise may grow with the loss.
        is_large |= abs(math.log(end) - math.log(start)) > 4 * _noise([*map(math.log, means)])
    is_large &= len(means) >= 2 * FEWEST_VALUES
    if start - best > max(5 * margin, 3 * noise) and end - best > max((start - best) / 2, 5 * noise):
        direction = Direction.REBOUNDED
    elif (is_steady or is_large) and abs(end - start) > margin:
        direction = Direction.FELL if end < start else Direction.ROSE
    else:
        direction = Direction.FLAT
    is_noisy = _SIGNIFICANT * noise * math.sqrt(12 / len(means)) > _HIDDEN_CHANGE * abs(start)
    return Trend(direction, start, end, best, any(point.low < 0 for point in points), is_noisy)


def _start(series: Series, early: float, noise_of_points: float) -> float:
    """The early level, unless the very first values stand out from it: a loss may do all its falling in those."""
    if _is_monotonic(series.first[:_STEADY]) or 0 < _BLOW_UP * series.first[0] < early:
        return series.first[0]
    noise = max(_noise(series.first), noise_of_points * math.sqrt(series.width))
    for count in (1, 4, 16):
        level = median(series.first[:count])
        if count < series.count / 4 and abs(level - early) > 6 * noise / math.sqrt(count):
            return level
    return early


def _is_monotonic(values: list[float]) -> bool:
    return sorted(values) in (values, values[::-1])


def _noise(values: list[float]) -> float:
    """A standard deviation from the second differences, which neither a slope nor a few spikes inflate."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]
    return median(bends) / (0.6745 * math.sqrt(6))


def _rank_trend(values: list[float]) -> float:
    """The Mann-Kendall statistic, in standard deviations. It is positive if later values tend to be larger."""
    count, rises = len(values), 0
    earlier: list[float] = []  # Sorted.
    for value in values:
        rises += bisect.bisect_left(earlier, value) + bisect.bisect_right(earlier, value) - len(earlier)
        bisect.insort(earlier, value)
    return rises / math.sqrt(count * (count - 1) * (2 * count + 5) / 18)
