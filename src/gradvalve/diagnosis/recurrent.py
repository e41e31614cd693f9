"""The gradient at each timestep of a recurrent layer that autograd sees as one node."""

from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import saved
from gradvalve.diagnosis.graph import Gradients, Vertex, is_ours
from gradvalve.kernels.recurrent import Scan
from gradvalve.nn.direction import Direction, has_native_kernel
from gradvalve.nn.recording import Recorder

# A layer whose results are this much larger than what it is given is worth a second look.
_SUSPICIOUS = 100


def direction_of(vertex: Vertex) -> Direction | None:
    return vertex.node.compute_gradients.__self__ if is_ours(vertex, "OneNode") else None


def prepare(vertex: Vertex) -> None:
    """Has one of gradvalve's layers record this pass, without changing the module."""
    if (direction := direction_of(vertex)) is not None and direction.recorder is None:
        vertex.node.compute_gradients = direction._replace(recorder=Recorder(), row=0).backward


def inspect(vertex: Vertex, results: Gradients, given: Gradients, *, wants_profile: bool) -> None:
    direction = None
    if vertex.is_custom:
        direction = direction_of(vertex)
    elif vertex.kind == "MkldnnRnnLayer":
        largest = max(filter(None, vertex.sent), default=0.0)
        if wants_profile or not largest < _SUSPICIOUS * vertex.received:
            direction = _shadow(vertex.node, given)
    if direction is None or direction.recorder is None:
        return
    if (trace := direction.recorder.read(direction.row + 1)) is not None:
        sizes = trace.gate_norm[-1].tolist()
        start = vertex.received / (1.0 if direction.scale is None else float(direction.scale.value()))
        is_clipped = bool(trace.gate_clipped[-1].any() or trace.state_clipped[-1].any())
        vertex.facts["through time"] = sizes if direction.scan.reverse else sizes[::-1], start, is_clipped


@torch.no_grad()
def _shadow(node: Any, given: Gradients) -> Direction | None:
    """Runs one direction of `torch.nn.LSTM` again, on the kernel that can record."""
    try:
        input, h, c, *weights = (
            saved(node, name).detach().float()
            for name in ("input", "hx_", "cx_", "weight0", "weight1", "weight2", "weight3")
        )
    except RuntimeError:  # A checkpoint hands out what it saved only once.
        return None
    if not saved(node, "has_biases"):
        weights[2:] = None, None
    operands: list[Any] = [input.flatten(0, 1), _rows(h), _rows(c), *weights, None, None]
    arriving = [None if gradient is None else _rows(gradient.float()) for gradient in given[:3]]
    direction = Direction(Scan("LSTM", len(input), None, saved(node, "reverse")), recorder=Recorder())
    kept = direction.native(operands, True)[1] if has_native_kernel(operands) else None
    direction.backward(operands, kept, arriving, [False, True, True, *[False] * 6])
    return direction


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
