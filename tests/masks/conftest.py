import warnings

import pytest
import torch

from gradvalve._torch.backward import hooks_registered
from gradvalve.masks import user_hooks
from tests import standin


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The tables of cases hold tensors, so they are imported with the chosen device as the default one."""
    if (chosen := collector.config.getoption("--device")) == "cpu":
        return (yield)
    with torch.device(standin.NAME if chosen in standin.MODES else chosen):
        return (yield)


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="gradvalve")
        yield


@pytest.fixture
def no_earlier_hooks(monkeypatch):
    """The hooks and threads of other tests would switch a shortcut off."""
    count = type("Count", (user_hooks._Count,), {"newest_node": 0, "thread": None, "has_many_threads": False})
    count.others = hooks_registered() - count.ours
    monkeypatch.setattr(user_hooks, "_Count", count)
