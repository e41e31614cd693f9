"""Describes how a custom Function's gradient departs from its true slopes."""

import itertools
import math
from collections.abc import Callable

from torch import Tensor

from gradvalve.diagnosis.differences.calls import dot
from gradvalve.diagnosis.differences.jacobian import Column

TOLERANCE = 0.05  # Fast approximations of a derivative, such as GELU's, stay below this.


class Fit:
    """A gradient beside the true slopes, on the sampled elements."""

    def __init__(self, columns: list[Column], gradient: Tensor) -> None:
        self._pairs = pairs = [(dot(gradient, column.direction), column) for column in columns]
        claimed, true = [c for c, _ in pairs], [column.slope for column in columns]
        sizes = math.hypot(*claimed), math.hypot(*true)
        product = sum(c * t for c, t in zip(claimed, true, strict=True))
        self.error = math.dist(claimed, true) / (max(sizes) or 1.0)
        self.cosine = product / (sizes[0] * sizes[1]) if all(sizes) else 0.0
        self._factor = product / sizes[1] ** 2 if sizes[1] else 0.0
        self.is_proportional = abs(self.cosine) > 0.9999 and sum(map(bool, true)) > 2
        self.is_mostly_made_up = sizes[1] < 0.7 * sizes[0]
        self._is_single = len(pairs) == 1

    def _all(self, test: Callable[[float, Column], bool]) -> bool:
        return all(test(claimed, column) for claimed, column in self._pairs)

    @property
    def never_opposes(self) -> bool:
        return self._all(lambda claimed, column: claimed == 0 or claimed * column.slope > 0)

    @property
    def leaks(self) -> bool:
        """Whether it is not zero where `forward` is flat, and has the right sign elsewhere."""
        is_zero_where_flat = self._all(lambda claimed, column: bool(column.steepness) or not claimed)
        return not is_zero_where_flat and self._all(
            lambda c, column: not column.steepness or c * column.slope > 0
        )

    @property
    def rounds_a_kink(self) -> bool:
        """Whether `forward` is as steep everywhere, as `abs` is, and the gradient levels off at its slope."""
        shares = [claimed / column.slope for claimed, column in self._pairs if column.slope]
        steepness = [column.steepness for _, column in self._pairs]
        if len(shares) < 4 or max(steepness) > 1.01 * min(steepness):
            return False
        return all(0 < share < 1.01 for share in shares) and len({round(x, 2) for x in shares}) > 3

    @property
    def is_capped(self) -> bool:
        """Whether it is right over a range of steepness, and stays near the ends of that range outside it."""
        shares = [
            (claimed / column.slope, column.steepness) for claimed, column in self._pairs if column.slope
        ]
        right = [steepness for share, steepness in shares if abs(share - 1) <= 0.01]
        if len(right) < 2 or len({round(math.log(steepness), 2) for _, steepness in shares}) < 3:
            return False
        low, high = min(right), max(right)
        return all(
            0.9 * high < share * x < x if x > high else x < low and 0 < share * x < 1.1 * low
            for share, x in shares
            if abs(share - 1) > TOLERANCE
        ) and any(share < 1 - TOLERANCE and x > high for share, x in shares)

    @property
    def is_damped(self) -> bool:
        """Whether it falls ever further short as `forward` gets steeper, as with an epsilon in a denominator."""
        shares = sorted((column.steepness, c / column.slope) for c, column in self._pairs if column.slope)
        if len(shares) < 4 or shares[-1][0] < 10 * shares[0][0] or not 0.9 < shares[0][1] < 1.01:
            return False
        return all(b < 1.01 * a and y * b > 0.99 * x * a for (x, a), (y, b) in itertools.pairwise(shares))

    def describe(self) -> str:
        if self._all(lambda claimed, _: not claimed):
            return "it gives no gradient to an input on which the result depends"
        if (self.is_proportional or self._is_single) and abs(self._factor + 1) < 0.01:
            return "its sign is wrong"
        if self.is_proportional or self._is_single:
            return f"it gives {self._factor:.3g} times the true gradient"
        return f"it differs from finite differences by {self.error:.0%}"
