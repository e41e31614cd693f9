"""Rules that treat each element on its own."""

import math
from typing import Any

from torch import Tensor

from gradvalve import checks
from gradvalve.checks import Limit, Number
from gradvalve.engine import ops
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Context
from gradvalve.engine.ops import Tensors

_CLIP_VALUE = "ClipValue(1.0) or ClipValue(-0.5, 2.0)"


class ClipValue(BuiltIn):
    """Clips each element: `ClipValue(limit)` to ±limit, `ClipValue(min, max)` to that range.

    ±inf goes to the bound and NaN stays NaN. One of `min` and `max` may be `None`. The two parts of a
    complex number are clipped separately.

    >>> gv.ClipValue(1)(torch.tensor([-3.0, 0.5, float("inf"), float("nan")]))
    tensor([-1.0000,  0.5000,  1.0000,     nan])
    """

    _arguments, _is_elementwise = ("limit", "_min", "_max"), True
    _schedulable = (("limit", math.inf), ("_min", -math.inf), ("_max", math.inf))

    def __init__(
        self,
        *bounds: Limit | None,
        limit: Limit | None = None,
        min: Limit | None = None,
        max: Limit | None = None,
    ) -> None:
        named = [value is not None for value in (limit, min, max)]
        if len(bounds) == 2 and not any(named):
            min, max = bounds
        elif len(bounds) == 1 and not any(named):
            limit = bounds[0]
        elif len(bounds) == 1 and named == [False, False, True]:
            min = bounds[0]
        elif bounds:
            raise TypeError(f"ClipValue takes one limit or two bounds. Write, say, {_CLIP_VALUE}.")
        self.limit: Any = limit
        self._min: Any = min
        self._max: Any = max
        super().__init__()

    def __repr__(self) -> str:
        bounds = f"{self._min!r}, {self._max!r}" if self.limit is None else repr(self.limit)
        return f"{type(self).__name__}({bounds})"

    @property
    def min(self) -> Any:
        """The lower bound."""
        if checks.is_schedule(limit := self.limit):
            return lambda step: -limit(step)
        return self._min if self.limit is None else -self.limit

    @property
    def max(self) -> Any:
        """The upper bound."""
        return self._max if self.limit is None else self.limit

    def _validate(self) -> None:
        if (self.limit is None) == (self._min is None and self._max is None):
            raise TypeError(f"ClipValue takes either a limit or min and max. Write, say, {_CLIP_VALUE}.")
        if self.limit is not None:
            self.limit = checks.limit("ClipValue's limit", self.limit, "zero or more", _CLIP_VALUE)
        if self._min is not None:
            self._min = checks.limit("ClipValue's min", self._min, "a number", _CLIP_VALUE)
        if self._max is not None:
            self._max = checks.limit("ClipValue's max", self._max, "a number", _CLIP_VALUE)
        if self._min is not None and self._max is not None:
            message = "ClipValue's min is above its max. Write the lower bound first."
            checks.require(self._min <= self._max, message)

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        if self.limit is not None:
            return ops.clamp(tensors, -self.limit, self.limit, context, keeps_zero=True)
        low = -math.inf if self._min is None else self._min
        high = math.inf if self._max is None else self._max
        keeps_zero = not (isinstance(low, Tensor) or isinstance(high, Tensor)) and low <= 0 <= high
        return ops.clamp(tensors, low, high, context, keeps_zero=bool(keeps_zero))


class Scale(BuiltIn):
    """Multiplies by `factor`. A negative one reverses the gradient (Ganin and Lempitsky, 2015).

    >>> gv.Scale(-2)(torch.tensor([1.0, 3.0]))
    tensor([-2., -6.])
    """

    _is_elementwise, _schedulable = True, (("factor", 1.0),)

    def __init__(self, factor: Limit) -> None:
        self.factor: Any = factor
        super().__init__()

    def _validate(self) -> None:
        self.factor = checks.limit("Scale's factor", self.factor, "finite", "Scale(0.5)")

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        return ops.multiply(tensors, self.factor, context)


class NanToNum(BuiltIn):
    """Replaces NaN and ±inf. It is the only rule that hides a NaN: try `respect_masks` first.

    >>> gv.NanToNum(posinf=9)(torch.tensor([float("nan"), float("inf"), 2.0]))
    tensor([0., 9., 2.])
    """

    _is_elementwise = True

    def __init__(self, nan: Number = 0.0, posinf: Number = 0.0, neginf: Number = 0.0) -> None:
        self.nan, self.posinf, self.neginf = nan, posinf, neginf
        super().__init__()

    def _validate(self) -> None:
        self.nan = checks.number("NanToNum's nan", self.nan, "a number", "NanToNum(nan=0.0)")
        self.posinf = checks.number("NanToNum's posinf", self.posinf, "a number", "NanToNum(posinf=0.0)")
        self.neginf = checks.number("NanToNum's neginf", self.neginf, "a number", "NanToNum(neginf=0.0)")

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        return ops.nan_to_num(tensors, self.nan, self.posinf, self.neginf, context)
