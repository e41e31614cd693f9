"""Draws surrogates.png, beside this file. Needs the examples extra."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import gradvalve as gv

SURROGATES = {
    "clamp(x, -1, 1)": lambda x: gv.clamp(x, -1, 1),
    "grad=0.2": lambda x: gv.clamp(x, -1, 1, grad=0.2),
    'grad="inward", g > 0': lambda x: gv.clamp(x, -1, 1, grad="inward"),
    'grad="zero"': lambda x: gv.clamp(x, -1, 1, grad="zero"),
    "soft_clamp, softness=0.2": lambda x: gv.soft_clamp(x, -1, 1, softness=0.2),
    "round(x)": gv.round,
    "sign(x)": gv.sign,
    "straight_through(x > 0, tanh x)": lambda x: gv.straight_through(x > 0, x.tanh()),
}

figure = Figure(figsize=(10, 4.4), layout="constrained")
x = torch.linspace(-2.4, 2.4, 1000)
for axes, (title, function) in zip(
    figure.subplots(2, 4, sharex=True, sharey=True).flat, SURROGATES.items(), strict=True
):
    lines = axes.plot(x, function(x)) + axes.plot(x, torch.vmap(torch.func.grad(function))(x), linestyle="--")
    axes.set_title(title, fontsize=10)
    axes.grid(color="0.92")
figure.legend(lines, ["value", "gradient"], loc="outside lower center", ncols=2, frameon=False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
