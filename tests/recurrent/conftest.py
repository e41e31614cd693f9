import pytest

from gradvalve import kernels
from gradvalve.kernels.cpu import recurrent


@pytest.fixture(params=["cpu", "reference"])
def kernel(request):
    with kernels.forced(request.param):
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
