"""Run as a module, outside the interpreter: compiles for sm_90 what real calls would launch, and runs none.

It prints, as JSON, each kernel's name, the size of its cubin, and its PTX.
"""

import json
import math

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels import elementwise
from gradvalve.kernels.triton import launching
from tests.kernels.programs import PROGRAMS, outcome


class Hopper:
    """As much of a driver as the compiler asks for."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def calls():
    for name in PROGRAMS:
        outcome(name, [5], torch.float32)
    for ord in (1.0, 2.0, math.inf):
        elementwise.norms([torch.ones(5)], ord)
    weight = torch.ones(5, requires_grad=True)
    weight.sum().backward()
    gv.optim.Chain(
        [weight], gv.optim.Adam(), gv.optim.WeightDecay(0.1), gv.optim.LR(1), gv.ClipNorm(1)
    ).step()
    layers = [
        gv.nn.LSTM(2, 400, gate_grad=gv.ClipValue(1), state_grad=gv.ClipNorm(1)),
        gv.nn.GRU(2, 3, state_grad=gv.ClipValue(1)),
        gv.nn.RNN(2, 1, record=True),
        gv.nn.RNN(2, 3, nonlinearity="relu", gate_grad=gv.ClipValue(1), state_grad=gv.ClipValue(1)),
    ]
    for layer in layers:
        with gv.loss_scale(torch.amp.GradScaler("cpu", enabled=layer is layers[-1])):
            layer(torch.ones(1, 1, 2))[0].sum().backward()
    with torch.no_grad():
        layers[0](torch.ones(1, 1, 2))


def main():
    compiled = []
    triton.runtime.driver.set_active(Hopper())
    launching._DEVICE_TYPE = "cpu"
    KernelInterface.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options))
    )
    with kernels.forced("triton"):
        calls()
    print(json.dumps([(kernel.name, len(kernel.asm["cubin"]), kernel.asm["ptx"]) for kernel in compiled]))


if __name__ == "__main__":
    main()
