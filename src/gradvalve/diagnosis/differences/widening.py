"""Runs code that was written for a lower precision in a higher one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.intercepting import Interceptor
from gradvalve.diagnosis.differences.calls import mapped, name_of, writes_first_argument

_CASTS = {"float", "half", "bfloat16", "cfloat", "chalf"}


def wider(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    """The dtype that takes the place of this one when real numbers are computed in `real`."""
    if dtype.is_complex:
        return torch.promote_types(dtype, real.to_complex())
    return real if dtype.is_floating_point and 1 < dtype.itemsize < real.itemsize else dtype


class Widening(Interceptor):
    """Casts arguments and new tensors up, and turns every cast down into a cast to the wide dtype."""

    def __init__(self, real: torch.dtype) -> None:
        super().__init__()
        self._real = real

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        if not name or name in ("data", "data=", "view"):  # A view with a dtype reinterprets bits.
            return func(*args, **kwargs)
        if name in _CASTS:
            return args[0].to(wider(getattr(torch, name), self._real))
        kept = 1 if writes_first_argument(name, kwargs) else 0
        named = {key: x if key == "out" else mapped(self._widened, x) for key, x in kwargs.items()}
        result = func(*args[:kept], *mapped(self._widened, tuple(args[kept:])), **named)
        if kept or "out" in kwargs or not isinstance(result, Tensor):
            return result
        if result.requires_grad and result.is_leaf and wider(result.dtype, self._real) != result.dtype:
            return self._widened(result.detach()).requires_grad_()
        return self._widened(result)

    def apply(self, apply: Callable[..., Any], function: type, args: Any, kwargs: Any) -> Any:
        return apply(*[self._widened(x) if isinstance(x, Tensor) else x for x in args], **kwargs)

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if (dtype := wider(value.dtype, self._real)) == value.dtype else value.to(dtype)
        return wider(value, self._real) if isinstance(value, torch.dtype) else value
