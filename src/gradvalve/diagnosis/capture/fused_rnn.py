"""The gradient's norm at each timestep of a torch.nn recurrent layer that autograd sees as one node.

The layer is run again from the node's saved tensors, by gv.nn, which can record each timestep.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradvalve._torch.amp import autocast_off
from gradvalve._torch.nodes import Gradients, Node, saved
from gradvalve.engine import scaling
from gradvalve.kernels.recurrent import Scan
from gradvalve.nn import GRU, LSTM, RNN
from gradvalve.nn.direction import Direction, fast_kernel
from gradvalve.nn.recording import Recorder

KINDS = ("MkldnnRnnLayer", "CudnnRnn", "MiopenRnn", "LstmMps")
# By cuDNN's and MIOpen's `mode`.
_LAYERS: list[Any] = [(RNN, {"nonlinearity": "relu"}), (RNN, {}), (LSTM, {}), (GRU, {})]


def timestep_norms(kind: str, node: Node, grad_outputs: Gradients) -> list[float] | None:
    """In the order of the backward pass. Of several layers or directions, the one that reaches the largest norm."""
    try:
        saved(node, "input")
    except RuntimeError:  # A non-reentrant checkpoint unpacks each saved tensor only once.
        return None
    arriving = [None if gradient is None else gradient.detach().float() for gradient in grad_outputs[:3]]
    return _one_direction(node, arriving) if kind == "MkldnnRnnLayer" else _all_layers(node, arriving)


@torch.no_grad()
def _one_direction(node: Node, arriving: Gradients) -> list[float] | None:
    """The CPU has a node for each layer and direction of an LSTM."""
    names = "input", "hx_", "cx_", "weight0", "weight1", "weight2", "weight3"
    input, h, c, *weights = (saved(node, name).detach().float() for name in names)
    if not saved(node, "has_biases"):
        weights[2:] = None, None
    operands: list[Any] = [input.flatten(0, 1), _rows(h), _rows(c), *weights, None, None]
    arriving = [None if gradient is None else _rows(gradient) for gradient in arriving]
    direction = Direction(Scan("LSTM", len(input), None, saved(node, "reverse")), recorder=Recorder())
    kept = direction.native(operands, True)[1] if fast_kernel(operands) else None
    direction.backward(operands, kept, arriving, [False, True, True, *[False] * 6])
    return None if (found := direction.timesteps()) is None else found[0]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


@torch.enable_grad()
def _all_layers(node: Node, arriving: Gradients) -> list[float] | None:
    """A GPU has one node for the whole module. Dropout between its layers is left out."""
    input, first = saved(node, "input").detach().float().requires_grad_(), saved(node, "hx")
    parts = first if isinstance(first, tuple) else (first, saved(node, "cx"))
    state = [x.detach().float() for x in parts if x is not None]
    # Copies, since a layer may move its weights into one buffer for cuDNN.
    weights = [x.detach().float().clone() for x in saved(node, "weight") or saved(node, "params")]
    layer = _layer_like(node, input, state, weights)
    if sizes := saved(node, "batch_sizes"):
        sequence: Any = PackedSequence(input, torch.tensor(sizes, device="cpu"))
    else:
        sequence = input
    by_name = dict(zip(dict(layer.named_parameters()), weights, strict=True))
    with autocast_off(input):
        hx = tuple(state) if len(state) == 2 else state[0]
        output, last = torch.func.functional_call(layer, by_name, (sequence, hx))
        results = output.data if sizes else output, *(last if len(state) == 2 else [last])
        pairs = [pair for pair in zip(results, arriving, strict=False) if pair[1] is not None]
        if pairs:
            torch.autograd.grad([result for result, _ in pairs], input, [gradient for _, gradient in pairs])
    if layer.trace is None:
        return None
    # A trace has the true gradient's norms, and the caller's are scaled.
    scale = 1.0 if (declared := scaling.declared()) is None else float(declared.value())
    rows = [[scale * norm for norm in row] for row in layer.trace.gate_norm.tolist()]
    rows = [row if layer.bidirectional and i % 2 else row[::-1] for i, row in enumerate(rows)]
    return max(rows, key=lambda row: max(filter(math.isfinite, row), default=0.0))


def _layer_like(node: Node, input: Tensor, state: list[Tensor], weights: list[Tensor]) -> Any:
    kind, options = (LSTM, {}) if (mode := saved(node, "mode")) is None else _LAYERS[mode]
    options = options | {name: saved(node, name) for name in ("num_layers", "batch_first", "bidirectional")}
    if saved(node, "proj_size"):
        options["proj_size"] = state[0].shape[-1]
    has_bias = any(weight.ndim == 1 for weight in weights)
    return kind(input.shape[-1], state[-1].shape[-1], bias=has_bias, record=True, device="meta", **options)
