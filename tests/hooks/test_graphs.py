"""Hooks, loss scales and surrogates in a CUDA graph: a replay is right, or the capture is refused."""

import pytest
import torch

import gradvalve as gv
from tests.standin.graphs import captured

pytestmark = pytest.mark.accelerator


def gradient_step(function, x, result):
    return lambda: result.copy_(torch.autograd.grad(function(x).square().sum(), x)[0])


def assert_replays_are_right(function, device, between=lambda: None):
    x, expected, found = torch.zeros(6, requires_grad=True), torch.zeros(6), torch.zeros(6)
    eager = gradient_step(function, x, expected)
    eager()
    replay = captured(gradient_step(function, x, found), device)
    for size in (0.1, 1, 30):
        x.detach().copy_(size * torch.randn(6))
        between()
        eager()
        replay()
        torch.testing.assert_close(found, expected)


def scaled(scale):
    def function(x):
        with gv.loss_scale(scale), gv.loss_scale(0.5):
            return gv.hook(rule, x)

    rule = gv.ClipValue(1)
    return function


def hooked(rule):
    return lambda x: torch.cat(gv.hook(rule, (x, 2 * x)))


FUNCTIONS = {
    "value": lambda: hooked(gv.ClipValue(1)),
    "norm": lambda: hooked(gv.ClipNorm(1)),
    "function": lambda: hooked(gv.each(torch.tanh)),
    "scale": lambda: scaled(8),
    "round": lambda: gv.round,
    "straight-through": lambda: lambda x: gv.straight_through(x > 0, x.sigmoid()),
}
WITH_A_TENSOR = {
    "scale": scaled,
    "clamp": lambda limit: lambda x: gv.clamp(x, -1, limit, grad="inward"),
    "soft-bound": lambda limit: lambda x: gv.soft_clamp(x, -1, limit, softness=0.5),
    "softness": lambda limit: lambda x: gv.soft_clamp(x, -1, 1, softness=limit),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_follows_its_input(name, device):
    assert_replays_are_right(FUNCTIONS[name](), device)


@pytest.mark.parametrize("name", WITH_A_TENSOR)
def test_a_replay_follows_a_tensor_on_the_device(name, device):
    limit = torch.tensor(0.5)
    assert_replays_are_right(WITH_A_TENSOR[name](limit), device, lambda: limit.mul_(2))


def test_a_replay_follows_a_scaler(device):
    scaler = torch.amp.GradScaler(device.type, init_scale=1)
    assert_replays_are_right(scaled(scaler), device, lambda: scaler.update(2 * scaler.get_scale()))


@pytest.mark.parametrize("name", WITH_A_TENSOR)
def test_a_tensor_on_the_cpu_is_refused(name, device):
    with pytest.raises(RuntimeError, match="would keep its present value"):
        assert_replays_are_right(WITH_A_TENSOR[name](torch.tensor(0.5, device="cpu")), device)


@pytest.mark.heavy
@pytest.mark.needs("Inductor")
@pytest.mark.parametrize("backend", ["inductor", "gradvalve"])
def test_the_graphs_that_torch_compile_captures(backend):
    rule, x = gv.ClipNorm(1), torch.zeros(6, requires_grad=True)
    select = gv.where if backend == "gradvalve" else lambda condition, chosen, other: other

    def function(x):
        return select(x > 0, x.sqrt(), gv.clamp(gv.hook(rule, x), -1, 1)).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, mode="reduce-overhead", fullgraph=True)
    for size in (0.1, 1, 30, 0.5):  # It warms up, captures, and then replays.
        x.detach().copy_(size * torch.randn(6))
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))
