"""Checks of the numbers that users pass, with errors that say what to write instead."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.tensors import assert_on_device, has_values, transform_levels

Number = float | Tensor
Limit = Number | Callable[[int], Number]  # The function is a schedule.

_RANGES: dict[str, Callable[[Any], Any]] = {
    "a number": lambda x: x == x,
    "finite": lambda x: abs(x) < math.inf,
    "zero or more": lambda x: x >= 0,
    "finite and zero or more": lambda x: (x >= 0) & (x < math.inf),
    "positive": lambda x: x > 0,
    "finite and positive": lambda x: (x > 0) & (x < math.inf),
    "at least 0 and below 1": lambda x: (x >= 0) & (x < 1),
    "between 0 and 100": lambda x: (x >= 0) & (x <= 100),
}


def real(name: str, value: Any, must_be: str, example: str) -> float:
    """`value` as a float, if it is a Python or NumPy number in the named range."""
    if type(value) is float and _RANGES[must_be](value):
        return value
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}. Write, say, {example}.")
    if not _RANGES[must_be](value):
        raise ValueError(f"{name} must be {must_be}, but it is {value}. Write, say, {example}.")
    return value if isinstance(value, (float, torch.SymFloat)) else float(value)  # type: ignore[return-value]


def number(name: str, value: Any, must_be: str, example: str) -> Number:
    """The same, but a 0-d tensor is also taken, and kept so that its owner can change it."""
    if type(value) is float and _RANGES[must_be](value):  # A rule's settings are checked before each use.
        return value
    if not isinstance(value, Tensor):
        return real(name, value, must_be, example)
    if value.ndim or value.is_complex() or not value.dtype.is_signed:
        raise ValueError(
            f"{name} must be a number or a real, signed 0-d tensor, but it is a {value.dtype} tensor of shape "
            f"{list(value.shape)}. Write, say, {example}."
        )
    require(_RANGES[must_be](value), f"{name} must be {must_be}. Write, say, {example}.")
    return value


def is_schedule(value: object) -> bool:
    return callable(value) and not isinstance(value, (type, torch.nn.Module))


def limit(name: str, value: Any, must_be: str, example: str) -> Number:
    """A `number` in a rule. An optimizer has put its value in the place of a schedule by now."""
    if type(value) is float and _RANGES[must_be](value):
        return value
    if is_schedule(value):
        raise TypeError(
            f"{name} is a schedule, and only an optimizer counts steps. Use the rule in gv.attach or gv.optim.Chain. "
            "Anywhere else, give it a 0-d tensor and change that in place."
        )
    return number(name, value, must_be, example)


def count(name: str, value: Any, least: int, example: str, *, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}. Write, say, {example}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}. Write, say, {example}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, but it is {value:,}. Write, say, {example}.")
    return int(value)


def require(condition: bool | Tensor, message: str) -> None:
    """Raises ValueError unless all of `condition` holds. On a GPU or in a graph it asserts without waiting."""
    if isinstance(condition, Tensor):
        if torch.compiler.is_dynamo_compiling():
            return  # The operator that receives the value checks it again.
        features.FUNCTIONS.require()
        if hasattr(condition, "to_local"):
            condition = condition.to_local()
        assert isinstance(condition, Tensor)
        condition = transform_levels(transform_levels(condition)[-1].all())[-1]
        if not (condition.is_cpu and has_values(condition)) or torch.compiler.is_compiling():
            assert_on_device(condition, message)
            return
    if not condition:
        raise ValueError(message)
