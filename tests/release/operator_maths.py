"""The values and gradients that gradvalve's operators give in a traced graph, on inputs that reach every case.

After raising `VERSION`, record them with `python -m tests.release.operator_maths`.
"""

import json
import math
from pathlib import Path
from unittest import mock

import torch

import gradvalve as gv
from gradvalve._torch.operators import VERSION

RECORD = Path(__file__).with_name("operators") / f"version{VERSION}.json"
RULES = {
    "ClipValue": gv.ClipValue(0.7),
    "ClipValue with bounds": gv.ClipValue(-0.2, 1.5),
    "ClipNorm": gv.ClipNorm(1.5),
    "ClipNorm by row": gv.ClipNorm(2, ord=1, dim=-1),
    "ClipNorm per tensor": gv.ClipNorm(1, ord=math.inf, per_tensor=True),
    "Normalize": gv.Normalize(3),
    "ClipRMS": gv.ClipRMS(0.5),
    "Scale": gv.Scale(-0.3),
    "NanToNum": gv.NanToNum(1, 2, 3),
}


def spoiled(x):
    return x * torch.tensor([1, math.inf, math.nan, -math.inf], dtype=x.dtype)


def recurrent(kind, reset=None, **options):
    layer = kind(4, 2, gate_grad=gv.ClipValue(0.3), state_grad=gv.ClipNorm(0.2), **options).double()
    for number, weight in enumerate(layer.requires_grad_(False).parameters()):
        weight.copy_((torch.arange(weight.numel()) + number).double().sin().view_as(weight))
    return lambda x: layer(x, reset=reset)[0]


def under(scale, function):
    def scaled(x):
        with gv.loss_scale(scale):
            return function(x)

    return scaled


def cases():
    yield from ((name, getattr(gv, name)) for name in ("round", "floor", "ceil", "sign"))
    for grad in ("identity", "inward", "zero", 0.25):
        yield f"clamp, {grad}", lambda x, grad=grad: gv.clamp(x, -1, 1.5, grad=grad)
        yield f"clamp to tensors, {grad}", lambda x, grad=grad: gv.clamp(x[0], x[1], x[1] + 1, grad=grad)
    yield "soft_clamp", lambda x: gv.soft_clamp(x, -1, 1.5, softness=0.3)
    yield "straight_through", lambda x: gv.straight_through(x > 0, x.tanh())
    yield "branch", lambda x: gv.branch(x > 0, torch.sqrt, torch.sin, x)
    for name, rule in RULES.items():
        yield f"{name}, called", lambda x, rule=rule: torch.stack(rule([x, x.cos()]))
        yield f"{name}, in a hook", lambda x, rule=rule: torch.stack(gv.hook(rule, [x, x.cos()]))
        yield f"{name}, non-finite", lambda x, rule=rule: spoiled(gv.hook(rule, x))
    yield "a scaled loss", under(4, lambda x: gv.hook(gv.ClipValue(0.2), x))
    yield (
        "a scaler",
        under(torch.amp.GradScaler("cpu", 4.0), lambda x: spoiled(gv.hook(gv.ClipValue(0.2), x))),
    )
    yield "LSTM", recurrent(gv.nn.LSTM, peephole=True, bidirectional=True)
    yield "GRU", recurrent(gv.nn.GRU)
    yield "RNN", recurrent(gv.nn.RNN)
    yield "LSTM with reset", recurrent(gv.nn.LSTM, torch.tensor([False, False, True]), bidirectional=True)


def outcome(function):
    """The result and then the gradient, as one list, by the path through the operators that a compiler takes."""
    x = torch.tensor([[-2.5, -1, -0.4, 0], [0.5, 1.5, 1.7, 3], [2, -3, 0.1, 0.9]], dtype=torch.float64)
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        y = function(x.requires_grad_())
        seed = 2 * (torch.arange(y.numel()).double() * 1.7).cos().view_as(y)
        return y.flatten().tolist() + torch.autograd.grad(y, x, seed)[0].flatten().tolist()


if __name__ == "__main__":
    with RECORD.open("x") as file:  # A version's record is never written again.
        rows = (
            f"{json.dumps(name)}: {json.dumps([float(f'{v:.10g}') for v in outcome(f)])}"
            for name, f in cases()
        )
        file.write("{\n" + ",\n".join(rows) + "\n}\n")
