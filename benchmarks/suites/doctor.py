"""The doctor.

The transformer and its step are those of the masks suite. The doctor is switched on and off around each of
its steps, so that both sides run interleaved, and the switching is counted against it. Memory is the
process's resident size after a small model's 10,000th watched step, beside that after its 1,000th.
"""

import gc
import os
from pathlib import Path

import torch

import gradvalve as gv
from benchmarks.harness import compare, compare_bytes
from benchmarks.transformer import StockTransformer, training_step
from gradvalve.diagnosis.session import Session


def within(context, step):
    def run():
        with context():
            step()

    return run


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def small_step():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    optimizer, x, y = torch.optim.Adam(model.parameters()), torch.randn(64, 16), torch.randn(64, 1)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    return step


def rows():
    stock = training_step()
    watched = within(Session().watching, training_step())
    yield compare("Transformer step under the doctor", watched, "stock", stock, target=1.3, seconds=8)
    anomaly = within(lambda: torch.autograd.set_detect_anomaly(True), training_step())
    yield compare("The same under PyTorch's `detect_anomaly`", anomaly, "stock", stock, seconds=3)
    watched = within(Session().watching, training_step(model_class=StockTransformer))
    stock = training_step(model_class=StockTransformer)
    yield compare(
        "The doctor on `nn.TransformerEncoderLayer`", watched, "stock", stock, target=1.3, seconds=4
    )
    sizes, step = {}, small_step()
    with gv.doctor():
        for count in range(1, 10_001):
            step()
            if count in (1_000, 10_000):
                sizes[count] = resident_bytes()
    yield compare_bytes("Memory after 10,000 steps", sizes[10_000], "after 1,000", sizes[1_000], target=1.01)
