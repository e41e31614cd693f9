import pytest

from gradvalve import kernels
from gradvalve._torch import operators
from gradvalve.kernels.cpu import recurrent
from tests import standin


@pytest.fixture(params=["cpu", "reference"])
def kernel(request):
    """On another device, "cpu" leaves the default: the stepwise kernel."""
    with kernels.forced(request.param):
        yield request.param


@pytest.fixture(params=["plain", pytest.param("fused", marks=pytest.mark.accelerator)])
def cells(request, device, monkeypatch):
    """The stepwise kernel, with or without CUDA's fused cells, which the stand-in has too."""
    if request.param == "fused" and device.type not in ("cuda", standin.NAME):
        pytest.skip(f"{device.type} does not have CUDA's fused cells")
    monkeypatch.setattr(operators, "has_fused_cells", lambda device: request.param == "fused")
    with kernels.forced("foreach"):
        yield request.param


@pytest.fixture
def native_calls(monkeypatch):
    """The names of the C++ passes that have run."""
    calls = []

    def counted(name, function):
        return lambda *arguments: calls.append(name) or function(*arguments)

    for name in ("forward", "backward"):
        monkeypatch.setattr(recurrent, name, counted(name, getattr(recurrent, name)))
    with kernels.forced("cpu"):
        yield calls
