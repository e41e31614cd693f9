"""Loads the library that setup.py builds from csrc/."""

import ctypes
import functools
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch  # Loaded first, so that the library shares its OpenMP runtime.

from gradvalve._torch import features
from gradvalve.kernels.table import cpp_macros

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
PATH = Path(__file__).with_name("native.lib.so")


@dataclass(frozen=True)
class Library:
    handle: ctypes.CDLL
    instruction_sets: tuple[str, ...]
    threaded: bool


@functools.cache
def load() -> Library | str:
    """The library, or the reason why there is none."""
    if problem := features.NATIVE_KERNELS.problem():
        return f"the C++ kernels cannot be used on torch {torch.__version__}: {problem}; upgrade gradvalve"
    if not PATH.exists() and sys.platform == "win32":
        return "the C++ kernels cannot be built on Windows"
    if not PATH.exists():
        return "the C++ kernels were not built; install a C++ compiler (GCC or Clang) and reinstall gradvalve"
    try:
        handle = ctypes.CDLL(str(PATH))
    except OSError as error:
        return f"the C++ kernels do not load ({error}); reinstall gradvalve"
    if _built_from_other_sources(handle):
        return "the C++ kernels are older than csrc/; run `python setup.py build_ext --inplace`"
    return Library(handle, INSTRUCTION_SETS[: handle.widest_instruction_set() + 1], bool(handle.has_openmp()))


def _built_from_other_sources(handle: ctypes.CDLL) -> bool:
    """In a checkout the Python side may have moved on, and would pass arguments that crash an old build."""
    folder = PATH.parents[3].parent / "csrc"
    if not (folder / "probe.cpp").exists():
        return False
    sources = [path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix in (".cpp", ".h")]
    return handle.source_checksum() % 2**32 != zlib.crc32(b"".join([*sources, str(cpp_macros()).encode()]))
