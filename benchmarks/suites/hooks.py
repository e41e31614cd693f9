"""Surrogates and hooks.

Forward and backward in eager mode, float32, beside the plainest `autograd.Function` that does the same: a
clamp whose backward is the identity, and a clone whose backward is a clamp. The peers check nothing, keep no
statistics and do not work under `torch.func`.
"""

import torch

import gradvalve as gv
from benchmarks.harness import compare


class PlainClamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-1, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class PlainHook(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1, 1)


def both_passes(function, size):
    x, incoming = torch.randn(size, requires_grad=True), torch.randn(size)
    return lambda: torch.autograd.grad(function(x), x, incoming)


def rows():
    rule = gv.ClipValue(1)
    for work, ours, theirs in [
        ("`clamp`", lambda x: gv.clamp(x, -1, 1), PlainClamp.apply),
        ("`hook(ClipValue)`", lambda x: gv.hook(rule, x), PlainHook.apply),
    ]:
        for size, target in [(1_000_000, 1.1), (16, 2)]:
            pair = both_passes(ours, size), "hand-written Function", both_passes(theirs, size)
            yield compare(f"{work}, {size:,} elements", *pair, target=target)
