import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import standin
from tests.standin import lacks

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
    parser.addoption(
        "--device",
        default="cpu",
        help=f"the device that tests make their tensors on, such as cuda; the stand-in is {' or '.join(standin.MODES)}",
    )


def pytest_configure(config):
    if (mode := config.getoption("--device")) in standin.MODES:
        standin.install(mode)
    elif mode.startswith("cuda"):
        _prepare_cuda(mode)


def _prepare_cuda(device):
    """The tests' tolerances are those of float32, and some compare two runs bit for bit or forbid warnings."""
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    # The backward thread warns once if the first thing that it runs is a product.
    x = torch.ones(2, 2, device=device, requires_grad=True)
    (x @ x).sin().sum().backward()


def pytest_runtest_teardown(item):
    """After a device-side assertion all CUDA calls fail. pytest-xdist replaces a worker that has ended."""
    if item.config.getoption("--device").startswith("cuda"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            item.session.shouldfail = f"{item.nodeid} left CUDA unusable"
            raise


def pytest_collection_modifyitems(config, items):
    """A run on a device leaves out what would only repeat the CPU's run, and the other way round."""
    marker = "accelerator" if config.getoption("--device") == "cpu" else "cpu_only"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            assert name in lacks.NAMES, f"{name!r} is not in tests/standin/lacks.py"
            if name in lacks.lacking():
                pytest.skip(f"the stand-in lacks {name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo and (name := lacks.shown_by(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (lacks.__file__, 1, f"the stand-in lacks {name}")
    return report


@pytest.fixture(autouse=True)
def device(request):
    """Seeds every test, and makes the chosen device the default one."""
    chosen = request.config.getoption("--device")
    torch.manual_seed(0)
    if chosen == "cpu":
        yield torch.device(chosen)
    else:
        with torch.device(standin.NAME if chosen in standin.MODES else chosen) as default:
            yield default
