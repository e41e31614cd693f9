"""The doctor.

The transformer and its step are those of the masks suite. The doctor is switched on and off around each of
its steps, so that both sides run interleaved, and the switching is counted against it. A first step, under a
new doctor, is examined in full, as are the next seven. Most later ones are not. A run of several steps is timed
with the doctor's start and its report. Each MLP has ReLUs, Adam and batches of 64. Memory is the process's resident
size after the smallest MLP's 10,000th watched step, beside that after its 1,000th.
"""

import gc
import itertools
import os
from pathlib import Path

import torch

import gradvalve as gv
from benchmarks.harness import compare, compare_bytes
from benchmarks.transformer import StockTransformer, training_step
from gradvalve.diagnosis.session import Session

MLPS = (16, 32, 1), (64, 128, 128, 10), (784, 256, 10)


def within(context, step):
    def run():
        with context():
            step()

    return run


def repeated(step, times):
    def run():
        for _ in range(times):
            step()

    return run


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def mlp_step(*widths):
    torch.manual_seed(0)
    layers = [x for a, b in itertools.pairwise(widths) for x in (torch.nn.Linear(a, b), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(64, widths[0]), torch.randn(64, widths[-1])

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return step


def mlp_row(widths):
    def stock():
        repeated(mlp_step(*widths), 200)()

    def watched():
        with gv.doctor() as report:
            stock()
        assert report.clean, report

    work = f"200 steps of an MLP, {'-'.join(map(str, widths))}"
    return compare(work, watched, "stock", stock, target=2, seconds=8)


def rows():
    stock = training_step()
    first = within(lambda: Session().watching(), training_step())
    yield compare("Transformer step under the doctor, first", first, "stock", stock, target=1.3, seconds=8)
    later = within(Session().watching, training_step())
    yield compare("The same, later", later, "stock", stock, target=1.3, seconds=8, warmup=8)
    run = within(gv.doctor, repeated(training_step(), 5))
    yield compare("A run of 5 steps", run, "stock", repeated(stock, 5), target=1.3, seconds=20, warmup=1)
    anomaly = within(lambda: torch.autograd.set_detect_anomaly(True), training_step())
    yield compare("One step under PyTorch's `detect_anomaly`", anomaly, "stock", stock, seconds=3)
    first = within(lambda: Session().watching(), training_step(model_class=StockTransformer))
    stock = training_step(model_class=StockTransformer)
    yield compare("First step of `nn.TransformerEncoderLayer`", first, "stock", stock, target=1.3, seconds=8)
    yield from map(mlp_row, MLPS)
    sizes, step = {}, mlp_step(*MLPS[0])
    with gv.doctor():
        for count in range(1, 10_001):
            step()
            if count in (1_000, 10_000):
                sizes[count] = resident_bytes()
    yield compare_bytes("Memory after 10,000 steps", sizes[10_000], "after 1,000", sizes[1_000], target=1.01)
