"""Random inputs for a layer, and one way to run any layer on them."""

import contextlib

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import gradvalve as gv
from gradvalve.kernels.numerics import widest_dtype

KINDS = {
    "LSTM": ("LSTM", {}),
    "peephole": ("LSTM", {"peephole": True}),
    "projected": ("LSTM", {"peephole": True, "proj_size": 3}),
    "GRU": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}


def widest():
    """float64, or float32 on a device that lacks it. The oracle runs on the CPU, in float64 either way."""
    return widest_dtype(torch.get_default_device())


def pack(sequences, **options):
    """PyTorch wants the lengths on the CPU, and `pack_sequence` would make them on the default device."""
    with torch.device("cpu"):
        return pack_sequence(sequences, **options)


def make(kind, inputs=4, hidden=5, **options):
    name, extra = KINDS[kind]
    return getattr(gv.nn, name)(inputs, hidden, **{"dtype": widest(), **extra, **options})


class Case:
    def __init__(self, layer, steps=6, batch=3, lengths=None, resets=None):
        """`resets` is the share of steps that start an episode."""

        def random(*shape):
            return torch.randn(shape, dtype=layer.weight_ih_l0.dtype)

        directions, width = 1 + layer.bidirectional, layer.proj_size or layer.hidden_size
        steps, batch = (max(lengths), len(lengths)) if lengths else (steps, batch)
        sizes = [width, layer.hidden_size] if layer.mode == "LSTM" else [width]
        self.lengths = lengths
        self.x, self.grad_output = (
            random(steps, batch, layer.input_size),
            random(steps, batch, directions * width),
        )
        self.state = [random(layer.num_layers * directions, batch, size) for size in sizes]
        self.grad_state = [random(*part.shape) for part in self.state]
        self.reset = None if resets is None else torch.rand(steps, batch) < resets

    def forward(self, layer, x, state):
        def laid_out(x):
            return pack_padded_sequence(x, self.lengths, enforce_sorted=False) if self.lengths else x

        options = {} if self.reset is None else {"reset": laid_out(self.reset)}
        output, last = layer(laid_out(x), tuple(state) if len(state) == 2 else state[0], **options)
        return [
            pad_packed_sequence(output)[0] if self.lengths else output,
            *(last if len(state) == 2 else [last]),
        ]

    def run(self, layer, call=None, scale=1, during_backward=contextlib.nullcontext, **options):
        """Outputs and gradients, by name."""
        x, *state = (tensor.clone().requires_grad_() for tensor in (self.x, *self.state))
        results = self.forward(layer if call is None else call, x, state)
        sources = dict(zip(["grad x", "grad h", "grad c"], [x, *state], strict=False)) | dict(
            layer.named_parameters()
        )
        arriving = [grad * scale for grad in (self.grad_output, *self.grad_state)]
        with during_backward():
            grads = torch.autograd.grad(results, list(sources.values()), arriving, **options)
        found = dict(zip(["output", "h", "c"], results, strict=False))
        return found | {name: grad / scale for name, grad in zip(sources, grads, strict=True)}


def assert_close(found, expected, **tolerances):
    """`expected` is the oracle's, in float64 on the CPU."""
    torch.testing.assert_close(found.cpu(), expected.to(found.dtype), **tolerances)


def assert_same(found, expected, tolerance=None):
    """Close, relative to each tensor's largest element, and non-finite in the same places."""
    assert found.keys() == expected.keys()
    for name, value in found.items():
        relative = tolerance or (1e-11 if value.dtype == torch.float64 else 3e-5)
        finite = expected[name].detach().nan_to_num(0, 0, 0)
        size = finite.abs().max().item() if finite.numel() else 0
        torch.testing.assert_close(
            value.cpu().double(),
            expected[name].cpu().double(),
            rtol=0,
            atol=relative * size,
            equal_nan=True,
            msg=lambda message, name=name: f"{name}: {message}",
        )


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
