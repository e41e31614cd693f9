"""The host code around the Triton kernels reads nothing back. Without a GPU it runs on `meta`, launching nothing."""

import contextlib

import pytest
import torch

import gradvalve as gv
from tests.oracles import STATELESS
from tests.places import PLACES
from tests.waiting import no_waiting

pytestmark = [pytest.mark.heavy, pytest.mark.triton]


@pytest.fixture
def watched(device, monkeypatch):
    """A device, and a context in which waiting for it is an error."""
    if device.type == "cuda":
        return device, no_waiting(device)
    from gradvalve.kernels.triton import elementwise, launching, recurrent

    monkeypatch.setattr(launching, "_DEVICE_TYPE", "meta")
    for module in (elementwise, recurrent, gv.nn.direction):
        monkeypatch.setattr(module, "plain_addresses", lambda tensors: [0] * len(tensors))
    # Not `no_waiting`: under its dispatch mode, the reference kernels would run.
    return torch.device("meta"), contextlib.nullcontext()


@pytest.mark.parametrize("place", PLACES)
def test_rules_in_every_place(place, watched, launches):
    device, context = watched
    rules = [*STATELESS["list"][0](), gv.ClipValue(torch.ones((), device=device))]
    with context:
        PLACES[place](rules, [torch.ones(3, 4, device=device)])
    assert {"run_program", "finish_norms"} == set(launches)


def test_a_recurrent_layer_with_tensor_limits_and_a_loss_scale(watched, launches):
    device, context = watched
    limit = torch.ones((), device=device)
    layer = gv.nn.LSTM(
        2, 3, gate_grad=gv.ClipValue(limit), state_grad=gv.ClipNorm(limit), record=True, device=device
    )
    with context, gv.loss_scale(4 * limit):
        layer(torch.ones(1, 1, 2, device=device))[0].sum().backward()
    assert launches == ["step_forward", "step_backward", "clip_state"]
