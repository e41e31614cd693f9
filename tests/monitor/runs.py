"""A small run with every kind of state that a replay could disturb, and batches that spoil it."""

import contextlib
import random

import numpy as np
import torch
from torch import nn

import gradvalve as gv


class Net(nn.Module):
    def __init__(self, normed=True):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)
        self.middle = nn.Sequential(
            nn.BatchNorm1d(8) if normed else nn.Identity(), nn.Dropout(0.1), nn.Tanh()
        )
        self.register_buffer("calls", torch.zeros(()))
        self.clip = gv.ClipValue(1e6)

    def forward(self, x, weight):
        self.calls += 1
        hidden = gv.hook(self.clip, self.middle(self.first(x)))
        size = (hidden.square().sum(1, keepdim=True) * weight).sqrt()
        return self.last(hidden) + 0.1 * size


NAN_LINE = Net.forward.__code__.co_firstlineno + 3


def batch(step, part=0, fault=None):
    """With a weight of 0 the loss is finite and the gradient NaN. A target far away makes a spike."""
    draw = torch.Generator("cpu").manual_seed(100 * step + part)
    x = torch.randn(16, 4, generator=draw, device="cpu").to(torch.get_default_device())
    y, weight = x[:, :1] + 1 + 500 * (fault == "spike"), torch.ones(16, 1)
    weight[3] = float(fault != "nan")
    return x, y, weight


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def train(
    faults, *, parts=1, steps=12, watched=True, wrap=lambda x: x, around=contextlib.nullcontext, **options
):
    """`faults` are by step and micro-batch. Returns the monitor, all the run's state, and the calls made."""
    seed()
    model, noise, calls = Net(), torch.Generator("cpu").manual_seed(1), []
    optimizer, running, forward = torch.optim.AdamW(model.parameters(), 0.003), torch.zeros(()), wrap(model)
    gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.SkipSpike(warmup=4), gv.ClipNorm(1)])
    monitor = gv.monitor(forward, optimizer, **options) if watched else None

    def run(x, y, *, weight):
        calls.append(None)
        jitter = random.random() + np.random.rand() + torch.rand((), generator=noise, device="cpu").item()
        loss = (forward(x.add_(0.01 * jitter), weight) - y).square().mean() / parts
        loss.backward()
        running.add_(loss.detach())
        return loss

    run = monitor.replayable(run) if watched else run
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(parts):
            x, y, weight = batch(step, part, faults.get((step, part)))
            with around():
                run(x, y, weight=weight)
            weight.fill_(1)
        optimizer.step()
    streams = [torch.rand(2), random.random(), np.random.rand(), noise.get_state()]
    gradients, stats = [weight.grad for weight in model.parameters()], model.clip.stats
    state = [model.state_dict(), optimizer.state_dict()["state"], gradients, streams, running, stats.calls]
    return monitor, state, len(calls)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
