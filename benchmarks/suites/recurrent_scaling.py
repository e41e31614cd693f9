"""The clipped LSTM's memory, long sequences and vanishing gradients.

Memory is how far two training passes raise the peak resident size of a fresh process, on Linux. The rows on
length compare one sequence of 10,000 steps with ten of 1,000, so 1 is linear. In the last row the gradient
is scaled by 1e-37, so that most of what it leads to would be denormal.
"""

import subprocess
import sys

import torch

from benchmarks.harness import compare, compare_bytes
from benchmarks.recurrent_work import SHAPES, layers, training

LONG, SHORT = (10_000, 4, 32, 128), (1_000, 4, 32, 128)
OURS, THEIRS = 0, 1


def peak(side, shape):
    command = [sys.executable, "-m", "benchmarks.recurrent_work", *map(str, (side, *shape))]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


def rows():
    if sys.platform == "linux":
        for shape in (*SHAPES, LONG):
            ours = peak(OURS, shape)
            yield compare_bytes(f"Peak memory {shape}", ours, "`nn.LSTM`", peak(THEIRS, shape), target=1)
        yield compare_bytes(f"Peak memory {LONG}", ours, "10 × 1,000 steps", 10 * peak(OURS, SHORT))
    layer = layers("LSTM", LONG)[OURS]
    short = training(layer, SHORT)
    yield compare(
        f"Time {LONG}", training(layer, LONG), "10 × 1,000 steps", lambda: [short() for _ in range(10)]
    )
    gradient = torch.randn(*SHORT[:2], SHORT[3])
    yield compare(
        f"Vanishing gradients {SHORT}", training(layer, SHORT, 1e-37 * gradient), "ordinary ones", short
    )
