import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that tests make their tensors on")


@pytest.fixture(autouse=True)
def device(request):
    """Seeds every test, and makes the chosen device the default one."""
    chosen = "cpu" if request.node.get_closest_marker("cpu_only") else request.config.getoption("--device")
    torch.manual_seed(0)
    if chosen == "cpu":
        yield torch.device(chosen)
    else:
        with torch.device(chosen) as default:
            yield default
