"""What the suites on recurrent layers share. Run as a module, it prints the peak memory of one pass."""

import re
import sys
from pathlib import Path

import torch

import gradvalve as gv
from benchmarks.harness import compare, geometric_mean

SHAPES = [(700, 1, 3, 400), (300, 32, 64, 400), (200, 16, 32, 64), (100, 64, 256, 256), (35, 20, 650, 650)]


def layers(name, shape, **rules):
    """Ours and PyTorch's, with the same weights."""
    ours = getattr(gv.nn, name)(*shape[2:], **(rules or {"gate_grad": gv.ClipValue(1)}))
    theirs = getattr(torch.nn, name)(*shape[2:])
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def training(layer, shape, gradient=None, input_gradient=True, **options):
    x = torch.randn(shape[:3], requires_grad=input_gradient)
    gradient = torch.randn(*shape[:2], shape[3]) if gradient is None else gradient
    sources = [x] * input_gradient + list(layer.parameters())
    return lambda: torch.autograd.grad(layer(x, **options)[0], sources, gradient)


def inference(layer, shape):
    x = torch.randn(shape[:3])
    return torch.no_grad()(lambda: layer(x))


def over_shapes(title, name, work, *, each=None, mean=None, **options):
    rows = []
    for shape in SHAPES:
        ours, theirs = (work(layer, shape) for layer in layers(name, shape))
        rows.append(compare(f"{title} {shape}", ours, f"`nn.{name}`", theirs, target=each, **options))
        yield rows[-1]
    yield geometric_mean(f"**{title}, geometric mean**", rows, target=mean)


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    side, *sizes = map(int, sys.argv[1:])
    training(layers("LSTM", (2, 2, 2, 2))[side], (2, 2, 2, 2))()
    both = layers("LSTM", sizes)
    step = training(both[side], sizes)
    before = peak_bytes()
    step()
    step()
    print(peak_bytes() - before)
