"""Finds out which calls the Python wrapper that Inductor generates for a CPU graph makes, without making them.

A copy of the wrapper is run on stand-ins for tensors, with globals that hold only what is understood here: allocation,
views, matrix products and Inductor's own kernels. Anything else that it does fails, and then there is no answer.
"""

import ctypes
import dataclasses
import functools
import math
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import features


@dataclasses.dataclass(eq=False)
class Buffer:
    size: int  # In bytes. It is 0 for those that the wrapper did not allocate.


@dataclasses.dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # In bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        dims = enumerate(zip(self.shape, self.strides, strict=True))
        return all(size <= 1 or stride == math.prod(self.shape[d + 1 :]) for d, (size, stride) in dims)


class KernelCall(NamedTuple):
    address: int  # Of a C function that takes a pointer for each argument.
    arguments: tuple[View, ...]


@dataclasses.dataclass(eq=False)
class ProductCall:
    """out = addend + left @ right, of matrices or of batches of them."""

    out: View
    left: View
    right: View
    addend: View | None


@dataclasses.dataclass
class Calls:
    inputs: list[Buffer]
    constants: dict[Buffer, Tensor] = dataclasses.field(default_factory=dict)
    temporaries: list[Buffer] = dataclasses.field(default_factory=list)
    calls: list[KernelCall | ProductCall] = dataclasses.field(default_factory=list)
    results: list[View] = dataclasses.field(default_factory=list)


def calls_of(wrapper: Any, inputs: Sequence[Tensor]) -> Calls | None:
    """What the wrapper does with inputs like these, or None."""
    # If a later Inductor gave its kernels other parameters, calling them would crash, which no self-check survives.
    if features.torch_version() > features.NEWEST_TESTED or not hasattr(wrapper, "__code__"):
        return None
    views = list(map(_view_of, inputs))
    found = Calls([view.buffer for view in views])
    try:
        copy = types.FunctionType(wrapper.__code__, _globals(wrapper.__globals__, found))
        found.results = list(copy(None, views) if isinstance(wrapper, types.MethodType) else copy(views))
    except (NameError, AttributeError, TypeError, OSError):
        return None
    return found if all(isinstance(result, View) for result in found.results) else None


def _view_of(tensor: Tensor) -> View:
    return View(Buffer(0), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _globals(originals: dict[str, Any], found: Calls) -> dict[str, Any]:
    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> View:
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        found.temporaries.append(buffer := Buffer(0 if 0 in shape else (last + 1) * dtype.itemsize))
        return View(buffer, dtype, shape, strides)

    def reinterpret(view: View, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> View:
        return View(view.buffer, view.dtype, shape, strides, view.offset + offset * view.dtype.itemsize)

    def mm(left: View, right: View, *, out: View) -> None:
        found.calls.append(ProductCall(out, left, right, None))

    def addmm(addend: View, left: View, right: View, *, alpha: float = 1, beta: float = 1, out: View) -> None:
        if alpha != 1 or beta != 1:
            raise TypeError("scaled product")
        found.calls.append(ProductCall(out, left, right, addend))

    def kernel(function: Any, *arguments: View) -> None:
        if not all(isinstance(argument, View) for argument in arguments):
            raise TypeError("not a tensor")
        address: Any = ctypes.cast(ctypes.CDLL(function.__self__.__file__).kernel, ctypes.c_void_p).value
        found.calls.append(KernelCall(address, arguments))

    dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
    known: dict[str, Any] = {
        "torch": types.SimpleNamespace(**dtypes),
        "extern_kernels": types.SimpleNamespace(mm=mm, bmm=mm, addmm=addmm, baddbmm=addmm),
        "empty_strided_cpu": allocate,
        "reinterpret_tensor": reinterpret,
    }
    for name, value in originals.items():
        if name.startswith("cpp_fused"):
            known[name] = functools.partial(kernel, value)
        elif isinstance(value, Tensor):
            known[name] = _view_of(value)
            found.constants[known[name].buffer] = value
    return known
