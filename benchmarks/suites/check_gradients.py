"""`gv.check_gradients`.

The transformer is that of the masks suite, in float32, so the check runs it in float64. The planted error is a backward
that is 3% too large, after the last block: it reaches nearly every parameter, and each is then tested alone.
"""

import torch

import gradvalve as gv
from benchmarks.harness import compare
from benchmarks.transformer import Transformer, loss_of, padded_batch, training_step


class TooSteep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 1.03 * grad


def check(is_wrong):
    torch.manual_seed(0)
    model, batch = Transformer(), padded_batch()
    if is_wrong:
        model.head.register_forward_pre_hook(lambda _, args: TooSteep.apply(*args))

    def run():
        report = gv.check_gradients(lambda: loss_of(model, *batch), model)
        assert report.findings if is_wrong else report.clean, report

    return run


def rows():
    step, rounds = training_step(), {"min_rounds": 2, "warmup": 1}
    step()
    yield compare("`check_gradients` on the transformer", check(False), "one step", step, **rounds)
    yield compare("The same with a wrong backward", check(True), "one step", step, **rounds)
