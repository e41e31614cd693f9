"""Scan.

Forward plus backward of a layer-normalised LSTM cell with `state_grad=ClipValue(1)`, with gradients for the input and
every weight, in float32 on all cores. The hand loop clamps in `register_hook`. Shapes are (steps, batch, input,
hidden). The simulator is four driven pendulums, and the handwriting network is the example's small one, on 32 lines
of 120 points.

The first call is timed in a fresh process with an empty cache, and includes importing the compiler. Memory is how far
one pass raises the peak resident size of a fresh process, on Linux, for a batch of 32 with 256 units and no outputs.
"""

import os
import subprocess
import sys
import tempfile

import torch

from benchmarks.harness import Row, compare, compare_bytes, geometric_mean
from benchmarks.scan_work import OTHER_SHAPES, SHAPES, by_hand, scanning, simulating, training
from examples.handwriting.lines import Batch
from examples.handwriting.network import Synthesis

PEER = "hand loop"


def over_shapes(title, shapes, each=None, mean=None, **options):
    rows = []
    for shape in shapes:
        pair = training(scanning(**options), shape), PEER, training(by_hand, shape)
        rows.append(compare(f"{title} {shape}", *pair, target=each, seconds=8))
        yield rows[-1]
    yield geometric_mean(f"**{title}, geometric mean**", rows, target=mean)


def in_fresh_process(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.scan_work", *map(str, arguments)]
    return float(
        subprocess.run(command, check=True, capture_output=True, env=os.environ | environment).stdout
    )


def first_call(steps):
    with tempfile.TemporaryDirectory() as cache:
        return in_fresh_process("time", steps, TORCHINDUCTOR_CACHE_DIR=cache)


def handwriting(compiles):
    torch.manual_seed(0)
    network = Synthesis(27, hidden=96, layers=3, gaussians=5, windows=2)
    pen = torch.cat([torch.randn(120, 32, 2), torch.zeros(120, 32, 1)], 2)
    batch = Batch(torch.eye(27)[torch.randint(27, (32, 6))], pen, torch.ones(120, 32, dtype=torch.bool))
    network.compiles = compiles
    return lambda: torch.autograd.grad(network.loss(batch), list(network.parameters()))


def rows():
    yield from over_shapes("`compile=True`", SHAPES, mean=0.42, compile=True)
    yield from over_shapes("`compile=True`, other shapes", OTHER_SHAPES, mean=0.42, compile=True)
    yield from over_shapes("Not compiled", SHAPES, each=1.15)
    for title, options in {"`compile=True`": {"compile": True}, "not compiled": {}}.items():
        ours = simulating(scanning(**options), 1000)
        yield compare(f"A simulator, 1,000 steps, {title}", ours, PEER, simulating(by_hand, 1000), seconds=4)
        long = simulating(scanning(**options), 100_000)
        short = simulating(scanning(**options), 10_000)
        yield compare(
            f"100,000 steps, {title}",
            long,
            "10 × 10,000 steps",
            lambda short=short: [short() for _ in range(10)],
            warmup=1,
            min_rounds=3,
        )
    work = "The handwriting network's loss and gradient, `--compile`"
    yield compare(work, handwriting(True), "not compiled", handwriting(False), seconds=6)
    short, long = first_call(10), first_call(10_000)
    yield Row(
        "The first call, 10,000 steps", "10 steps", long / short, None, f"{long:.1f} s", f"{short:.1f} s"
    )
    for title, compile in {"`compile=True`": 1, "not compiled": 0}.items() if sys.platform == "linux" else ():
        ours, theirs = (in_fresh_process("memory", 2500, every, compile) for every in (50, 0))
        yield compare_bytes(f"Memory, 2,500 steps, `checkpoint=50`, {title}", ours, "no checkpoint", theirs)
