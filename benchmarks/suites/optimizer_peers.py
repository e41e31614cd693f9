"""Other libraries of composable optimizers.

One step of AdamW with a clipped update, on the 23M parameters of the optimizer benchmark. HeavyBall has no
element-wise clip of its own, so it and gradvalve clip the update's root mean square. HeavyBall compiles its
kernels at the first step, which is not counted.
"""

import heavyball
import torchzero as tz

import gradvalve as gv
from benchmarks.harness import compare
from benchmarks.suites.optimizers import SMALL, chain, parameters
from gradvalve.optim import LR, Adam, Chain, WeightDecay


def stepping(optimizer):
    """Both peers may use up `.grad`, so every contender starts its step by putting the same tensors back."""
    pairs = [(weight, weight.grad) for group in optimizer.param_groups for weight in group["params"]]

    def step():
        for weight, gradient in pairs:
            weight.grad = gradient
        optimizer.step()

    return step


def rows():
    modules = tz.m.Adam(), tz.m.ClipValue(0.5), tz.m.WeightDecay(0.01), tz.m.LR(1e-5)
    peer = tz.Optimizer(parameters(SMALL), *modules)
    yield compare(
        "`Chain(Adam, ClipValue, WeightDecay, LR)`", stepping(chain(SMALL)), "torchzero", stepping(peer)
    )
    ours = Chain(parameters(SMALL), Adam(), gv.ClipRMS(1), WeightDecay(0.01), LR(1e-5))
    peer = heavyball.AdamW(
        parameters(SMALL), 1e-5, weight_decay=0.01, update_clipping=heavyball.utils.rmsnorm_clip_
    )
    yield compare("`Chain(Adam, ClipRMS, WeightDecay, LR)`", stepping(ours), "HeavyBall", stepping(peer))
