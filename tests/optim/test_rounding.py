"""A chain's limits, where the weights are too coarse to take each update as it is."""

import warnings

import pytest
import torch

import gradvalve as gv
from gradvalve import kernels
from gradvalve.optim import LR, Adam, Chain, RMSprop


@pytest.fixture(params=["cpu", "foreach", "reference"], autouse=True)
def kernel(request):
    with kernels.forced(request.param):
        yield


def trained(start, *steps, count=20):
    optimizer = Chain([weight := start.clone().requires_grad_()], *steps)
    for _ in range(count):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return weight.detach()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "idle", [gv.ClipValue(100), gv.ClipNorm(1e9), gv.NanToNum(), gv.each(torch.clone)], ids=repr
)
def test_a_rule_that_does_not_act_changes_no_bit(idle):
    start = torch.randn(300).bfloat16()
    assert torch.equal(trained(start, Adam(), LR(3e-3), idle), trained(start, Adam(), LR(3e-3)))


@pytest.mark.parametrize("after", [[], [gv.ClipNorm(1e9)]], ids=["last", "before a norm"])
def test_rounding_never_passes_a_final_clip(after):
    start = torch.linspace(-2, 2, 301).bfloat16()
    moved = start.float() - trained(start, LR(1), gv.ClipValue(0.03), *after, count=1).float()
    assert moved.min() > 0.01 and moved.max() <= 0.03


@pytest.mark.parametrize(
    ("dtype", "start", "limit"),
    [
        (torch.bfloat16, 1, gv.ClipNorm(1e-3)),
        (torch.bfloat16, 1, gv.ClipRMS(1e-3)),
        (torch.bfloat16, 1, gv.each(lambda x: x.clamp(-1e-3, 1e-3))),
        (torch.float32, 1000, gv.ClipValue(1e-5)),
        (torch.float32, 1000, gv.ClipNorm(1e-5)),
    ],
    ids=repr,
)
def test_a_limit_that_freezes_the_weights_warns_once(dtype, start, limit):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        weight = trained(torch.full((300,), start, dtype=dtype), Adam(), LR(0.1), limit)
    assert (weight == start).all()
    assert len(heard) == 1 and "too small for their weights" in str(heard[0].message)


@pytest.mark.filterwarnings("error")
def test_a_rule_before_the_learning_rate_is_not_blamed():
    assert trained(torch.full((3,), 1000.0), gv.ClipNorm(1), LR(1e-9), gv.ClipValue(1))[0] == 1000


@pytest.mark.parametrize("step", [Adam(), RMSprop()], ids=repr)
def test_squares_in_float16_get_a_warning(step):
    with pytest.warns(RuntimeWarning, match="squares of small gradients underflow"):
        Chain([torch.ones(1, dtype=torch.float16, requires_grad=True)], step, LR(1))
