"""Decides which kernels run, and says why."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gradvalve._torch import features
from gradvalve.kernels.cpu import library

BACKENDS = ("reference", "cpu", "triton", "foreach")
_CHOICES = {"GRADVALVE_KERNELS": BACKENDS, "GRADVALVE_ISA": library.INSTRUCTION_SETS}
_overrides: dict[str, str] = {}


def backend(device: torch.device) -> str:
    """Which of `BACKENDS` serves this device. Whatever a fast one lacks goes to the reference."""
    wanted = _wanted_backend()
    if wanted not in ("", "cpu"):
        return wanted
    if device.type != "cpu":
        # The foreach kernel works through views of memory, which a device that records its operations lacks.
        return "reference" if device.type in ("xla", "lazy") else "foreach"
    if isinstance(loaded := library.load(), str):
        if not features.being_checked():  # A self-check silences warnings, and this one comes once.
            _warn_once(f"gradvalve is using its slower PyTorch kernels: {loaded}.")
        return "reference"
    return "cpu"


def instruction_set() -> str:
    """The build of the C++ kernels that runs: the widest that the processor has, unless one is forced."""
    available = _library().instruction_sets
    wanted = _setting("GRADVALVE_ISA")
    if wanted and wanted not in available:
        raise RuntimeError(
            f"GRADVALVE_ISA={wanted}, but this processor runs only {', '.join(available)}. "
            "Choose one of those, or unset it."
        )
    return wanted or available[-1]


def native_function(name: str) -> Any:
    """The C function that csrc/ exports as `GV_NAME(name)`. Pass it ctypes values."""
    return _look_up(name, _setting("GRADVALVE_ISA"))


@functools.cache
def _look_up(name: str, forced_isa: str) -> Any:
    """`forced_isa` is there as a key of the cache."""
    return getattr(_library().handle, f"{name}_{instruction_set()}")


def describe() -> str:
    """One line that says which kernels CPU tensors use, and why."""
    wanted = _wanted_backend()
    if wanted not in ("", "cpu"):
        return f"{wanted} (forced by GRADVALVE_KERNELS)"
    if isinstance(loaded := library.load(), str):
        return f"reference ({loaded})"
    why = "forced by GRADVALVE_ISA" if _setting("GRADVALVE_ISA") else "the widest that this processor runs"
    threads = f"threads: {torch.get_num_threads()}" if loaded.threaded else "one thread: built without OpenMP"
    return f"cpu (C++; {instruction_set()}, {why}; {threads})"


@contextlib.contextmanager
def forced(kernels: str, *, isa: str | None = None) -> Iterator[None]:
    """Overrides GRADVALVE_KERNELS, and GRADVALVE_ISA if given, in the whole process. For tests."""
    before = dict(_overrides)
    _overrides.update({"GRADVALVE_KERNELS": kernels} | ({"GRADVALVE_ISA": isa} if isa else {}))
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(before)


def _setting(variable: str) -> str:
    value = _overrides.get(variable) or os.environ.get(variable, "")
    if value and (value := value.strip().lower()) and value not in _CHOICES[variable]:
        raise ValueError(
            f"{variable} is {value!r}. Set it to one of {', '.join(_CHOICES[variable])}, "
            "or unset it to let gradvalve choose."
        )
    return value


def _wanted_backend() -> str:
    wanted = _setting("GRADVALVE_KERNELS")
    if wanted == "cpu" and isinstance(loaded := library.load(), str):
        raise RuntimeError(f"GRADVALVE_KERNELS=cpu, but {loaded}. Unset it to use the reference kernels.")
    if wanted == "triton" and not _has_triton():
        raise RuntimeError("GRADVALVE_KERNELS=triton, but Triton is missing. Install triton, or unset it.")
    return wanted


def _library() -> library.Library:
    if isinstance(loaded := library.load(), str):
        raise RuntimeError(loaded)
    return loaded


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
