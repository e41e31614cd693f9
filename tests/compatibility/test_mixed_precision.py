"""Each place under autocast, with accumulation, gives the float32 result; an overflow skips the step."""

import copy
import math

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.optim import LR, Chain, Momentum


def sgd(fused, **rules):
    def build(model):
        optimizer = optim.SGD(model.parameters(), 0.1, 0.9, fused=fused)
        if rules:
            gv.attach(optimizer, **copy.deepcopy(rules))
        return optimizer

    return build


def same(x):
    return x


# An optimizer, and what happens to the hidden layer.
SETTINGS = {
    "hook": (sgd(False), lambda h: gv.hook(gv.ClipNorm(0.05), h)),
    "function": (sgd(False), lambda h: gv.hook(lambda g: g.clamp(-0.005, 0.005), h)),
    "clamp": (sgd(False), lambda h: gv.clamp(h, -0.2, 0.2)),
    "where": (sgd(False), lambda h: gv.where(h > -9, h, (h - 99).sqrt())),
    "respect_masks": (sgd(False), lambda h: gv.respect_masks(torch.where(h > -9, h, (h - 99).sqrt()))),
    "branch": (sgd(False), lambda h: gv.branch(h > -9, same, lambda h: (h - 99).sqrt(), h)),
    "chain": (lambda model: Chain(model, gv.SkipNonFinite(1), gv.ClipNorm(0.1), Momentum(), LR(0.1)), same),
}
for fused in (False, True):
    SETTINGS |= {
        f"grads-{fused=}": (sgd(fused, grads=[gv.SkipNonFinite(1), gv.ClipValue(0.02)]), same),
        f"adaptive-{fused=}": (sgd(fused, grads=gv.ZClip(warmup=2, max_norm=0.1)), same),
        f"updates-{fused=}": (sgd(fused, updates=gv.ClipNorm(0.01)), same),
        f"state-{fused=}": (sgd(fused, state={"momentum_buffer": gv.ClipNorm(0.05)}), same),
    }


def change_of_weights(name, dtype, device, *, overflow_first=False, unscale=False):
    torch.manual_seed(0)
    build, middle = SETTINGS[name]
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer, start = build(model), nn.utils.parameters_to_vector(model.parameters()).detach()
    batches = [torch.randn(2, 16, 4) for _ in range(4)]
    scaler = torch.amp.GradScaler(device.type, 1024, growth_interval=2, enabled=dtype == torch.float16)
    for batch, factor in zip(
        [batches[0]] * overflow_first + batches, [1e9] * overflow_first + [1] * 4, strict=True
    ):
        optimizer.zero_grad()
        for x in batch:
            with (
                gv.loss_scale(scaler),
                gv.loss_scale(0.5),
                torch.autocast(device.type, dtype, dtype is not None),
            ):
                loss = (model[1](middle(model[0](x))).float() - 3).square().mean()
            scaler.scale(loss * factor / 2).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert factor == 1 or scaler.get_scale() == 512
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.float16, {"unscale": True}),
        (torch.float16, {"overflow_first": True}),
    ],
)
def test_the_float32_result_within_rounding(name, dtype, options, device):
    expected, found = change_of_weights(name, None, device), change_of_weights(name, dtype, device, **options)
    assert (found - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


def test_a_fused_step_that_overflows_counts_toward_nothing(device):
    weight, rule = torch.zeros(1, requires_grad=True), gv.ClipValue(1)
    gv.attach(optimizer := optim.AdamW([weight], fused=True), grads=rule, updates=rule)
    scaler = torch.amp.GradScaler(device.type)
    scaler.scale(weight * math.inf).backward()
    scaler.step(optimizer)
    assert (rule.stats.calls, weight.item(), weight.grad.item(), optimizer.state) == (0, 0, math.inf, {})
