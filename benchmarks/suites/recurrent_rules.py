"""Other rules on the LSTM's gates, and resets.

Forward plus backward, as for the clipped LSTM. The peer is our own layer with `gate_grad=ClipValue(1)`.
In the rows with `reset`, one step in twenty starts an episode, and the peer is the same layer without it.
"""

import torch

from benchmarks.harness import compare
from benchmarks.recurrent_work import SHAPES, layers, training
from gradvalve import ClipNorm, ClipValue, NanToNum


def rows():
    for shape in SHAPES[2:4]:
        one_clamp = training(layers("LSTM", shape)[0], shape)
        for title, rules in {
            "[NanToNum(), ClipValue(1)]": [NanToNum(), ClipValue(1)],
            "ClipNorm(1)": ClipNorm(1),
            "ClipNorm(1, dim=-1)": ClipNorm(1, dim=-1),
        }.items():
            ours = training(layers("LSTM", shape, gate_grad=rules)[0], shape)
            yield compare(f"LSTM {shape}, `gate_grad={title}`", ours, "`ClipValue(1)`", one_clamp)
    for name, shape in (("LSTM", SHAPES[2]), ("LSTM", SHAPES[3]), ("GRU", SHAPES[2]), ("RNN", SHAPES[2])):
        layer, reset = layers(name, shape)[0], torch.rand(shape[:2]) < 0.05
        ours, without = training(layer, shape, reset=reset), training(layer, shape)
        yield compare(f"{name} {shape}, `reset=`", ours, "no `reset`", without, target=1.1)
