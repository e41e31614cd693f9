"""GPU kernels.

Not measured unless there is a GPU: without one the table is empty. In float32, with PyTorch's default TF32
settings and a wait for the device after each call: forward and backward of a clipped LSTM (100 steps, batch 32,
256 inputs and units) beside cuDNN's unclipped one, and one step on 231M parameters beside fused AdamW or PyTorch's
own clip. The default kernels and the Triton ones get a row each, so it needs the `triton` extra.
"""

import itertools

import torch

import gradvalve as gv
from benchmarks.harness import compare
from benchmarks.suites.optimizers import FUSED, LARGE, adamw, attached, chain, parameters
from gradvalve import kernels


def finished(work):
    def call():
        work()
        torch.cuda.synchronize()

    return call


def training(layer):
    x = torch.randn(100, 32, 256, requires_grad=True)
    return lambda: torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()])


def contests():
    """Built on the default device: what is measured, ours, the peer's name, the peer, and the target."""
    clipped, plain = gv.nn.LSTM(256, 256, gate_grad=gv.ClipValue(0.1)), torch.nn.LSTM(256, 256)
    fused, weights = adamw(LARGE, fused=True).step, parameters(LARGE)
    # The limit falls, so that every call has something to clip.
    limits = (0.999**count for count in itertools.count())
    return [
        ("LSTM with `gate_grad=ClipValue`", training(clipped), "cuDNN, unclipped", training(plain), 1.0),
        ("`Chain(Adam, ClipValue, WeightDecay, LR)`", chain(LARGE).step, FUSED, fused, 1.05),
        ("Fused AdamW with `attach(updates=ClipValue)`", attached(LARGE).step, FUSED, fused, None),
        (
            "`clip_grad_norm_`",
            lambda: gv.clip_grad_norm_(weights, next(limits)),
            "PyTorch's",
            lambda: torch.nn.utils.clip_grad_norm_(weights, next(limits)),
            None,
        ),
    ]


def rows():
    if not torch.cuda.is_available():
        return
    with torch.device("cuda"):
        built = contests()
    for work, ours, peer, theirs, target in built:
        for backend in ("foreach", "triton"):
            with kernels.forced(backend):
                name = f"{work}, {backend} kernels, {torch.cuda.get_device_name()}"
                row = compare(
                    name,
                    finished(ours),
                    peer,
                    finished(theirs),
                    target=target if backend == "triton" else None,
                )
            yield row
