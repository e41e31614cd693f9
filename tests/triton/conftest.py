"""These tests use a GPU if there is one, and otherwise Triton's interpreter on the CPU or the stand-in."""

import importlib
import warnings

import pytest
import torch

from gradvalve import kernels
from tests import standin


@pytest.fixture(scope="package")
def triton_device():
    if torch.cuda.is_available():
        yield "cuda"
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        # Triton reads the variable when it defines its own library, and torch.compile may have imported that.
        for name in ("triton.language.standard", "triton.language"):
            importlib.reload(importlib.import_module(name))
        if standin.state.mode:  # Its memory is the host's, so the interpreter can follow its addresses.
            patch.setattr("gradvalve.kernels.triton.launching._DEVICE_TYPE", standin.NAME)
        yield standin.NAME if standin.state.mode else "cpu"


@pytest.fixture(autouse=True)
def device(triton_device):
    torch.manual_seed(0)
    with torch.device(triton_device) as default, kernels.forced("triton"), warnings.catch_warnings():
        # The interpreter computes with NumPy, which warns of every inf and NaN.
        warnings.filterwarnings("ignore", ".* encountered in ", RuntimeWarning)
        yield default


@pytest.fixture
def launches(monkeypatch, device):
    """The name of each kernel that is launched, so that a test notices if it fell back to the reference."""
    from gradvalve.kernels.triton import elementwise, launching, recurrent

    names = []

    def launch(kernel, grid, first, *arguments):
        names.append(kernel.fn.__name__)
        if not first.is_meta:
            launching.launch(kernel, grid, first, *arguments)

    for module in (elementwise, recurrent):
        monkeypatch.setattr(module, "launch", launch)
    return names
