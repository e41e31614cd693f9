"""A stand-in accelerator, the device "sim". `pytest --device sim` runs the tests on it; it needs g++.

Its values are real, and lie in host memory. As on CUDA, a backward pass runs on the device's own thread, mixing its
tensors with the CPU's is an error, and PyTorch calls a GPU's own operators (operators.py). With `--device sim-mps` it
is like Apple's MPS instead: it has no float64, and a linear layer is one operator. It says nothing of speed, streams,
or what a GPU's kernels do with a NaN.
"""

import contextlib
import ctypes
import subprocess
import tempfile
import types
import zlib
from pathlib import Path

import torch

MODES = ("sim", "sim-mps")
NAME = "sim"

state = types.SimpleNamespace(mode=None, library=None, is_capturing=False)


def install(mode):
    """Adds the device to this process, for good: PyTorch has room for one."""
    from tests.standin import operators

    torch.utils.rename_privateuse1_backend(NAME)
    state.mode, state.library = mode, ctypes.CDLL(str(_built()))
    for counter in ("waits", "live_bytes", "peak_bytes"):
        getattr(state.library, f"standin_{counter}").restype = ctypes.c_long
    state.library.standin_set_float64(mode != "sim-mps")
    torch._register_device_module(NAME, _device_module())
    operators.register(like_mps=mode == "sim-mps")
    if mode == "sim-mps":  # PyTorch does these in float64 on every device that is not called "mps".
        torch._tensor_str._str = _with_float64()(torch._tensor_str._str)
        torch.amp.GradScaler.unscale_ = _with_float64()(torch.amp.GradScaler.unscale_)


def waits():
    """How often so far the host would have waited for the device: to read a value, or for a blocking copy."""
    return state.library.standin_waits()


@contextlib.contextmanager
def waits_forbidden():
    before = state.library.standin_forbid_waits(True)
    try:
        yield
    finally:
        state.library.standin_forbid_waits(before)


def peak_bytes(work):
    """The most memory that `work()` holds on the device at one time, beyond what was there before."""
    state.library.standin_reset_peak()
    before = state.library.standin_live_bytes()
    work()
    return state.library.standin_peak_bytes() - before


@contextlib.contextmanager
def _with_float64():
    state.library.standin_set_float64(True)
    try:
        yield
    finally:
        state.library.standin_set_float64(False)


def _built():
    import fcntl  # Not above: every test run imports this module, and Windows has no fcntl.

    source, root = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = zlib.crc32(source.read_bytes() + f"{torch.__version__} {root}".encode())
    library = Path(tempfile.gettempdir(), f"gradvalve-standin-{key:08x}.so")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The workers of pytest-xdist all get here at once.
        if not library.exists():
            paths = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", *paths, "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", source, *flags, "-o", partial := library.with_suffix(".part")], check=True)
            partial.rename(library)
    return library


def _device_module():
    """What PyTorch expects of `torch.sim`."""
    module, generator = types.ModuleType(NAME), torch.Generator(NAME)
    vars(module).update(
        default_generator=generator,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: state.is_capturing,
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda rng_state, device=None: generator.set_state(rng_state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _initialized=True,  # Only then does a checkpoint restore the random numbers.
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
    )
    return module
