"""Long runs.

The transformer and its step are those of the masks suite, and a round is ten steps, so it holds one that logs. Both
sides train the same model in turn, and the monitor is put on and taken off within the time. The rules act on 10M
float32 gradients shaped like a transformer's, before fused AdamW. The hybrid has the benchmark transformer's
parameters, with fixed random gradients. On a CPU without bfloat16 kernels, such as one with AVX2 alone, PyTorch's
Muon multiplies in a plain loop and ours in float32, which is most of that row's difference. Memory is the process's
resident size after 100,000 monitored and replayable steps of a small MLP, beside that after 10,000.
"""

import contextlib
import math

import torch

import gradvalve as gv
from benchmarks.harness import compare, compare_bytes
from benchmarks.suites.doctor import resident_bytes
from benchmarks.suites.optimizers import adamw, parameters, transformer_shapes
from benchmarks.transformer import Transformer, loss_of, padded_batch
from gradvalve.optim import LR, Adam, Chain, Muon, Route, WeightDecay


def ignore(values, step):
    pass


def monitor_rows():
    torch.manual_seed(0)
    model, batch = Transformer(), padded_batch()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def ten_steps(is_monitored=False, is_replayable=False):
        def run(*batch):
            (loss := loss_of(model, *batch)).backward()
            return loss

        watching = (
            gv.monitor(model, optimizer, log=ignore, every=10) if is_monitored else contextlib.nullcontext()
        )
        with watching as monitor:
            run = monitor.replayable(run) if is_replayable else run
            for _ in range(10):
                optimizer.zero_grad()
                run(*batch)
                optimizer.step()

    options = {"seconds": 90, "warmup": 1, "target": 1.03}
    yield compare(
        "Ten steps under `monitor(every=10)`", lambda: ten_steps(True), "stock", ten_steps, **options
    )
    yield compare("The same, replayable", lambda: ten_steps(True, True), "stock", ten_steps, **options)


class Measure(gv.Rule):
    reads_only = True

    def apply(self, tensors, context):
        self.norms = context.norm(tensors, per_tensor=True)


class MeasureCopies(Measure):
    reads_only = False

    def apply(self, tensors, context):
        super().apply(tensors, context)
        return tensors


def rule_rows():
    def step(rule):
        gv.attach(optimizer := adamw(transformer_shapes(384, 4, 8000), fused=True), grads=rule)
        return optimizer.step

    peer = "`ClipNorm(inf)`", step(gv.ClipNorm(math.inf))
    yield compare("A step with your own rule that only reads", step(Measure()), *peer, target=1.3, seconds=4)
    yield compare("The same without `reads_only`", step(MeasureCopies()), *peer, seconds=4)


def hybrid_row():
    shapes = [weight.shape for weight in Transformer().parameters()]
    fork = Route(
        lambda w: w.ndim == 2, [Muon(), WeightDecay(0.1), LR(1e-3)], [Adam(), WeightDecay(0.01), LR(1e-3)]
    )
    muon = torch.optim.Muon(parameters([shape for shape in shapes if len(shape) == 2]))
    others = adamw([shape for shape in shapes if len(shape) != 2], fused=True)
    ours, peer = Chain(parameters(shapes), fork).step, "`torch.optim.Muon` and fused AdamW"
    return compare("`Route` to `Muon` and `Adam`", ours, peer, lambda: (muon.step(), others.step()), target=1)


def memory_row():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer, sizes = torch.optim.Adam(model.parameters()), {}
    gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.SkipSpike()])
    with gv.monitor(model, optimizer, log=ignore, every=10) as monitor:
        run = monitor.replayable(
            lambda x: ((loss := (model(x) - torch.randn(64, 1)).square().mean()), loss.backward())
        )
        for count in range(1, 100_001):
            optimizer.zero_grad()
            run(torch.randn(64, 16))
            optimizer.step()
            if count in (10_000, 100_000):
                sizes[count] = resident_bytes()
    return compare_bytes(
        "Memory after 100,000 steps", sizes[100_000], "after 10,000", sizes[10_000], target=1.01
    )


def rows():
    yield memory_row()
    yield from monitor_rows()
    yield from rule_rows()
    yield hybrid_row()
