"""The clipped GRU and RNN, and inference.

Shapes and method are those of the clipped LSTM. Inference is the forward pass under `no_grad`.
"""

from benchmarks.recurrent_work import inference, over_shapes, training


def rows():
    for name in ("GRU", "RNN"):
        yield from over_shapes(name, name, training, each=0.6, mean=0.6, seconds=1.5)
    for name in ("LSTM", "GRU", "RNN"):
        yield from over_shapes(f"{name} inference", name, inference, each=1, mean=1, seconds=1)
