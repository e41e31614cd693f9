import contextlib

import pytest
import torch

from tests.scan.oracle import WAYS, without_inductor


@pytest.fixture
def scan(request, device):
    if request.param != "plain" and device.type not in ("cpu", "cuda"):
        pytest.skip("Dynamo cannot trace the stand-in device")
    with without_inductor() if request.param == "traced" else contextlib.nullcontext():
        yield WAYS[request.param]
    if request.param != "plain":
        torch.compiler.reset()
