"""What the interceptors need to know about a PyTorch call, and how to find the same call in another run."""

import collections
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve.diagnosis.capture.frames import Stack, UserFrames

SEED = 90_210_437  # For random directions. With a usual seed they would be the user's own weights or data.

_OPERATORS_IN_PLACE = {
    f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"]
}
_COMPUTED_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
# These ask about the tensor object or its graph, so a copy must not take its place.
_BOOKKEEPING = re.compile(
    "backward|grad|requires_grad_|retain_grad|register_.*hook|size|dim|numel|stride|data_ptr|.*storage.*|element_size"
    "|is_(contiguous|floating_point|complex|set_to)|__(len|hash|repr|format|deepcopy|reduce_ex)__"
)


def name_of(func: Any) -> str:
    """Such as "mul_", "data" or "data=". It is empty for a call that computes nothing."""
    name = getattr(func, "__name__", "a call")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attribute + "=" * (name == "__set__") if attribute in _COMPUTED_ATTRIBUTES else ""
    return "" if _BOOKKEEPING.fullmatch(name) else name


def writes_first_argument(name: str, kwargs: dict[str, Any]) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    is_assignment = name in _OPERATORS_IN_PLACE or name == "__setitem__" or name.endswith("=")
    return is_method or is_assignment or bool(kwargs.get("inplace"))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to what nested lists, tuples and dicts hold. A long list of numbers is not searched."""
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple) and value and (len(value) <= 64 or isinstance(value[0], Tensor)):
        return type(value)([mapped(change, item) for item in value])
    return change(value)


def dot(first: Tensor, second: Tensor) -> float:
    """The real inner product, to which a zero times a NaN or inf adds nothing."""
    first, second = (
        x.detach() if x.layout is torch.strided else x.detach().to_dense() for x in (first, second)
    )
    product = first.conj() * second if first.itemsize > 2 else first.float() * second
    return product.real.nan_to_num(0.0, 0.0, 0.0).sum().item()


def norm(tensor: Tensor) -> float:
    return dot(tensor, tensor) ** 0.5


def rms(tensor: Tensor) -> float:
    return norm(tensor) / max(1, tensor.numel()) ** 0.5


def definition_of(function: Any) -> tuple[str, Any]:
    """Identifies a custom Function even if the script defines the class anew at each call."""
    return function.__qualname__, getattr(inspect.unwrap(function.backward), "__code__", function)


class Key(NamedTuple):
    """Names a call by its place. Unlike a running number, it survives a branch that goes another way."""

    stack: Stack
    name: str
    occurrence: int


class Keys:
    """Issues the keys of one run."""

    def __init__(self, frames: UserFrames) -> None:
        self._frames = frames
        self._counts: collections.Counter[tuple[Stack, str]] = collections.Counter()

    def next(self, name: str) -> Key:
        place = self._frames.user_stack(), name
        self._counts[place] += 1
        return Key(*place, self._counts[place])
