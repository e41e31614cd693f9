"""The problems that gradvalve exists for: in each, stock PyTorch fails and gradvalve is right."""

import math

import pytest
import torch
from torch import nn

import gradvalve as gv


@pytest.mark.parametrize("autocast", [False, True])
def test_a_clamp_kills_the_gradient(autocast, device):
    stock, ours = layers = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    weights = [nn.init.constant_(layer.weight, 0.96) for layer in layers]
    optimizer, one = torch.optim.Adam(weights, lr=1e-3, fused=True), torch.ones(1)
    for _ in range(4400):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, autocast):
            loss = (torch.clamp(stock(one), 4, 6) - 5).abs() + (gv.clamp(ours(one), 4, 6) - 5).abs()
        loss.backward()
        optimizer.step()
    assert stock.weight.item() == pytest.approx(0.96)
    assert ours.weight.item() == pytest.approx(5, abs=0.03)


def test_clipping_at_each_timestep():
    stock, ours = nn.LSTM(3, 32).double(), gv.nn.LSTM(3, 32, gate_grad=gv.ClipValue(10)).double()
    nn.init.normal_(stock.weight_hh_l0, std=1.5)
    ours.load_state_dict(stock.state_dict())
    x, incoming = torch.randn(40, 2, 3).double(), 300 * torch.randn(40, 2, 32).double()

    h = c = torch.zeros(2, 32).double()
    outputs = []
    for frame in x:
        gates = frame @ stock.weight_ih_l0.T + stock.bias_ih_l0 + h @ stock.weight_hh_l0.T + stock.bias_hh_l0
        gates.register_hook(lambda gradient: gradient.clamp(-10, 10))
        i, f, z, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * z.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    (graves,) = torch.autograd.grad(torch.stack(outputs), stock.weight_hh_l0, incoming.clamp(-100, 100))

    (hooked_once,) = torch.autograd.grad(stock(x)[0], stock.weight_hh_l0, incoming.clamp(-10, 10))
    (found,) = torch.autograd.grad(gv.hook(gv.ClipValue(100), ours(x)[0]), ours.weight_hh_l0, incoming)
    torch.testing.assert_close(found, graves)
    assert not torch.allclose(hooked_once, graves, rtol=0.5)
    assert not torch.allclose(hooked_once.clamp(-10, 10), graves, rtol=0.5)


def test_clipping_what_the_optimizer_does():
    stock, ours = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([stock, ours], lr=0.1)
    gv.attach(optimizer, updates=gv.ClipValue(0.001), state={"exp_avg": gv.ClipValue(0.01)}, params=ours)
    (-50 * (stock + ours)).backward()
    nn.utils.clip_grad_value_(stock, 0.001)
    optimizer.step()
    assert stock.item() == pytest.approx(0.1, rel=1e-3)
    assert (ours.item(), optimizer.state[ours]["exp_avg"].item()) == pytest.approx((0.001, -0.01))


def test_one_hook_over_several_values():
    x, y = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    unit = pytest.approx([0.4472, 0.8944], abs=1e-4)
    loss = 2 * x * (y - 2) + 1
    loss.register_hook(lambda gradient: gradient / gradient.norm())
    loss.backward()
    assert [x.grad.item(), y.grad.item()] == [2, 4]
    a, b = gv.hook(gv.Normalize(), (x, y))
    assert [gradient.item() for gradient in torch.autograd.grad(2 * a * (b - 2) + 1, (x, y))] == unit
    gv.attach(optimizer := torch.optim.SGD([x, y], lr=1), grads=gv.Normalize())
    optimizer.step()
    assert [2 - x.item(), 3 - y.item()] == unit


@pytest.mark.parametrize("numerator", [0.0, 1.0])
def test_nan_from_the_branch_not_taken(numerator):
    def gradients(where):
        x, shared = torch.tensor([0.0, 2.0], requires_grad=True), torch.tensor(numerator, requires_grad=True)
        where(x == 0, x, shared / x).sum().backward()
        return [*x.grad.tolist(), shared.grad.item()]

    assert [math.isnan(value) for value in gradients(torch.where)] == [True, False, True]
    assert gradients(gv.where) == [1, -numerator / 4, 0.5]
    r = torch.randn(4, requires_grad=True)
    assert torch.autograd.grad(gv.where(r > 0, r, r).sum(), r)[0].tolist() == [1] * 4
