"""The clipped LSTM.

Forward plus backward, with gradients for the input and every weight, in float32 on all cores. Ours has
`gate_grad=ClipValue(1)`; the peer, on oneDNN, clips nothing. Shapes are (steps, batch, input, hidden).

"Products alone" is the time that the pass's multiplications would take at the best rate that a large matrix
product reached in this run, in MKL or oneDNN. It is a yardstick, not a strict bound: our own products can
be faster than theirs. A processor with AVX-512 also gets rows for our AVX2 build, in which the peer keeps its
widest instructions.

The peer allocates its workspace at every pass, and part of its time goes to faulting those pages in. In the
"memory kept" rows glibc's allocator is told never to give memory back, which is the peer's best case.
"""

import ctypes
import platform
from functools import partial

import torch

from benchmarks.harness import Row, compare, interleave
from benchmarks.recurrent_work import SHAPES, layers, over_shapes, training
from gradvalve import ClipNorm, ClipValue, kernels


def best_rate(size=1536):
    a, b = torch.randn(2, size, size)
    products = [lambda: a @ b]
    if torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn(), b.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(*blocked))
    return 2 * size**3 / min(map(min, interleave(products)))


def keep_freed_memory():
    trim_threshold, mmap_max = -1, -4
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def seconds(duration):
    number, unit = duration.split()
    return float(number) * {"s": 1, "ms": 1e-3, "µs": 1e-6}[unit]


def rows():
    measured = list(over_shapes("LSTM", "LSTM", training, each=0.9, mean=0.65, seconds=10))
    yield from measured
    first_layer = partial(training, input_gradient=False)
    yield from over_shapes("LSTM, input needs no gradient", "LSTM", first_layer, seconds=1.5)
    rate = best_rate()
    for (steps, batch, inputs, hidden), row in zip(SHAPES, measured, strict=False):
        least = 3 * 2 * steps * batch * 4 * hidden * (inputs + hidden) / rate
        peer = f"products alone, at {rate / 1e9:.0f} GFLOP/s"
        yield Row(row.work, peer, seconds(row.ours) / least, None, row.ours, f"{least * 1e3:.3g} ms")
    shape = SHAPES[3]
    for title, options in {
        "also `state_grad=ClipNorm(1, dim=-1)`": {"state_grad": ClipNorm(1, dim=-1)},
        "also `record=True`": {"record": True},
        "on the reference path, with a Python function": {
            "gate_grad": lambda gradient: gradient.clamp(-1, 1)
        },
    }.items():
        ours, theirs = layers("LSTM", shape, **{"gate_grad": ClipValue(1), **options})
        yield compare(f"LSTM {shape}, {title}", training(ours, shape), "`nn.LSTM`", training(theirs, shape))
    if kernels.instruction_set() == "avx512":
        with kernels.forced("cpu", isa="avx2"):
            yield from over_shapes("LSTM, AVX2 build", "LSTM", training, seconds=1.5)
    if platform.libc_ver()[0] == "glibc":  # Last, because it cannot be undone.
        keep_freed_memory()
        yield from over_shapes("LSTM, memory kept", "LSTM", training, seconds=3)
