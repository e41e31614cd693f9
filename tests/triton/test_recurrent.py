"""The recurrent layers on the Triton kernels, against the reference kernel in float64."""

import copy
import dataclasses
import math

import pytest
import torch

import gradvalve as gv
from gradvalve import kernels
from tests.recurrent.cases import Case, assert_same, make

pytestmark = [pytest.mark.heavy, pytest.mark.triton]
CELLS = ["LSTM", "GRU", "tanh", "relu"]
STATE_RULES = {
    "range": lambda: gv.ClipValue(-0.1, 0.3),
    "tensor-limit": lambda: gv.ClipValue(torch.tensor(0.2)),
    "norm": lambda: gv.ClipNorm(0.5),
    "norm-3": lambda: gv.ClipNorm(torch.tensor(0.5), ord=3),
    "rows": lambda: gv.ClipNorm(0.3, dim=-1),
    "each": lambda: gv.ClipNorm(0.5, ord=1, per_tensor=True),
    "rows-each": lambda: gv.ClipNorm(0.2, ord=math.inf, dim=-1, per_tensor=True),
}


def check(layer, case, **options):
    """Values, gradients, statistics and the trace."""
    wide, wide_case = copy.deepcopy(layer).double(), copy.copy(case)
    wide_case.x, wide_case.state = case.x.double(), [part.double() for part in case.state]
    with kernels.forced("reference"):
        expected = wide_case.run(wide, **options)
    assert_same(case.run(layer, **options), expected)
    for rule, theirs in ((layer.gate_grad, wide.gate_grad), (layer.state_grad, wide.state_grad)):
        if rule is not None:
            stats = dataclasses.astuple(theirs.stats)
            assert dataclasses.astuple(rule.stats) == pytest.approx(stats, rel=1e-5, nan_ok=True)
    if layer.record:
        torch.testing.assert_close(layer.trace, wide.trace, rtol=1e-5, atol=0)


def single(kind, **options):
    return make(kind, dtype=torch.float32, **options)


@pytest.mark.parametrize("kind", CELLS)
def test_packed_both_ways_with_both_clips(kind, launches):
    rules = {"gate_grad": gv.ClipValue(0.2), "state_grad": gv.ClipNorm(0.3, dim=-1)}
    layer = single(kind, bidirectional=True, record=True, **rules)
    check(layer, Case(layer, lengths=[1, 3, 2]))
    assert layer.gate_grad.stats.acted and layer.state_grad.stats.acted
    assert launches == ["step_forward"] * 6 + ["step_backward", "clip_state"] * 6


@pytest.mark.parametrize("kind", CELLS)
def test_one_launch_a_step_over_several_blocks(kind, launches):
    layer = single(kind, hidden=67, bias=False, gate_grad=gv.ClipValue(0.2))
    check(layer, Case(layer, steps=2, batch=9))
    assert launches == ["step_forward"] * 2 + ["step_backward"] * 2


@pytest.mark.parametrize("kind", CELLS)
def test_resets(kind, launches):
    layer = single(kind, bidirectional=True, record=True, state_grad=gv.ClipNorm(0.3))
    case = Case(layer, lengths=[1, 3, 2])
    case.reset = torch.tensor([[1, 0, 0], [0, 0, 1], [0, 1, 0]]).bool()
    case.state[0][0, 0] = math.nan
    check(layer, case)
    assert launches == ["step_forward"] * 6 + ["step_backward", "clip_state"] * 6


@pytest.mark.parametrize("name", STATE_RULES)
def test_each_kind_of_state_clip(name, launches):
    layer = single("LSTM", hidden=67 if name == "rows" else 5, state_grad=STATE_RULES[name](), record=True)
    check(layer, Case(layer, steps=2, batch=9))
    assert layer.state_grad.stats.acted and "clip_state" in launches


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("state_rule", ["range", "rows"])
def test_a_loss_scale_and_non_finite_gradients(scaler, state_rule, device, launches):
    layer = single("LSTM", gate_grad=gv.ClipValue(0.2), state_grad=STATE_RULES[state_rule]())
    case = Case(layer, steps=2)
    case.grad_output[1, 0, 0], case.grad_output[0, 1, 1] = math.inf, math.nan
    with gv.loss_scale(torch.amp.GradScaler(device.type, init_scale=64) if scaler else 64):
        check(layer, case, scale=64)
    assert "step_backward" in launches


@pytest.mark.parametrize("size", [1e-6, 0.3, 1e3])
def test_activations_keep_their_digits(size):
    layer = gv.nn.RNN(1, 1, bias=False, record=True)
    torch.nn.init.ones_(layer.weight_ih_l0)
    x = size * torch.randn(1, 500, 1)
    torch.testing.assert_close(layer(x)[0], x.tanh(), rtol=1e-6, atol=0)


def test_autocast_does_not_reach_the_products(device, launches):
    layer, x = single("LSTM", gate_grad=gv.ClipValue(1)), torch.randn(2, 3, 4)
    with torch.autocast(device.type, torch.bfloat16):
        found = layer(x)[0]
        with kernels.forced("reference"):
            torch.testing.assert_close(found, layer(x)[0])
    assert launches == ["step_forward"] * 2


@pytest.mark.parametrize(
    "options", [{"peephole": True}, {"proj_size": 3}, {"dtype": torch.float64}, {"gate_grad": gv.ClipNorm(1)}]
)
def test_what_the_kernel_lacks_takes_the_stepwise_one(options, launches):
    layer = make("LSTM", **{"dtype": torch.float32, "state_grad": gv.ClipValue(0.2), **options})
    check(layer, Case(layer, steps=2))
    assert "step_backward" not in launches and ("step_forward" in launches) == ("gate_grad" in options)


def test_masks_leave_out_the_padding(launches):
    layer, x = single("LSTM", gate_grad=gv.ClipValue(0.2)), torch.randn(3, 2, 4)
    with kernels.forced("reference"):
        expected = torch.autograd.grad(layer(x[:2])[0].sum(), list(layer.parameters()))
    x[2] = math.nan
    found = torch.autograd.grad(gv.respect_masks(layer(x)[0][:2].sum()), list(layer.parameters()))
    torch.testing.assert_close(found, expected)
    assert launches == ["step_forward"] * 3 + ["step_backward"] * 3


def test_second_derivatives_and_a_repeated_gradient():
    layer, x = single("GRU", gate_grad=gv.ClipValue(0.2)), torch.randn(2, 3, 4, requires_grad=True)

    def derivatives():
        (slope,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(layer(x)[0].sum(), x), torch.autograd.grad(slope.square().sum(), x)

    with kernels.forced("reference"):
        expected = derivatives()
    torch.testing.assert_close(derivatives(), expected)
