"""Weights that start at zero and hold each other there, and the lines that made them zero."""

import weakref
from collections.abc import Callable

from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.tensors import base_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Called
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line, some

START_AT_RANDOM = "Start it away from zero: keep the default initialisation, or use nn.init.normal_."
_ALIASING = {"data", "detach", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
_MAKING = {"zeros", "zeros_like"}
_EVEN = ("Pow", "Abs")  # Their slope at zero is zero.
_PRODUCTS = {*nodes.PRODUCTS, *nodes.ADDED_PRODUCTS, *nodes.ROW_NORMS, *nodes.LIBRARY_BATCH_NORMS}
_PRODUCTS |= nodes.ATTENTIONS
_PRODUCTS |= {"Addcmul", "Convolution", "Linear", "Trilinear", "NativeBatchNorm", "NativeGroupNorm"}


class Zeroings:
    """For each weight, the last line that wrote into it before its first gradient."""

    def __init__(self, weights: WeightRegistry) -> None:
        self._weights = weights
        self._lines: WeakIdDict[Line] = WeakIdDict(weakref.ref)
        self._aliases: WeakIdDict[Weight] = (
            WeakIdDict()
        )  # The results of `weight.data`, `weight.to` and so on.

    def note_call(self, call: Called) -> None:
        if call.name in _ALIASING and call.outputs and (weight := self._weight_of(call.inputs[0])):
            self._aliases[call.outputs[0]] = weight
        elif call.name in _MAKING or (call.name == "data=" and call.inputs[-1] not in self._aliases):
            self.note_write(call.outputs[0], call.line)

    def note_write(self, tensor: Tensor, line: Callable[[], Line]) -> None:
        if (weight := self._aliases.get(tensor) or self._weight_of(tensor)) is not None:
            if weight not in self._lines and is_zero(weight):
                self._lines[weight] = line()
            elif weight in self._lines and not is_zero(weight):
                del self._lines[weight]

    def line_of(self, weight: Weight) -> Line | None:
        return self._lines.get(weight) or next(iter(weight.made_at), None)

    def _weight_of(self, tensor: Tensor) -> Weight | None:
        if not (tensor.requires_grad and base_of(tensor) is None and tensor.is_leaf):
            return None
        return None if (weight := self._weights.of(tensor)).was_reached else weight


def is_zero(weight: Weight) -> bool:
    return measure.norm(weight.tensor()) == 0


def is_saddle(vertex: Vertex, gradient: Tensor) -> bool:
    """For a vertex that gets a gradient: whether it is a product of two factors that are both zero, or a square."""
    zeroed = [producer for producer, norm in zip(vertex.producers, vertex.sent, strict=False) if norm == 0]
    if vertex.kind in _EVEN or (vertex.kind == "Mul" and len(zeroed) == 2 and zeroed[0] is zeroed[1]):
        return not gradient.is_complex() and bool((gradient < 0).any())  # Else zero is the minimum.
    return vertex.kind in _PRODUCTS and len(zeroed) >= 2


def zero_factors(product: Vertex, dead: list[Weight]) -> tuple[Weight, ...]:
    """The weights of all zeros that make its factors zero. First comes the one that is best started at random."""
    found, waiting, seen, suspects = [], [product], {product}, set(dead)
    for vertex in waiting:
        for producer, norm in zip(vertex.producers, vertex.sent, strict=False):
            if producer is not None and norm == 0 and producer not in seen:
                seen.add(producer)
                waiting.append(producer)
        if vertex.weight in suspects and is_zero(vertex.weight):
            found.append(vertex.weight)
    # Zero is an ordinary start for a bias or a gate, and for the later one of two matrices.
    return tuple(sorted(found, key=lambda weight: (not _is_matrix(weight), weight.number)))


def zero_layer_before(relu: Vertex) -> tuple[Weight, ...]:
    """The weights of the layer that feeds it, if they are all zero."""
    layer = _past_rearrangements(relu.producers[0])
    sources = map(_past_rearrangements, layer.producers) if layer and layer.kind in _PRODUCTS else [layer]
    weights = [source.weight for source in sources if source is not None and source.weight is not None]
    if not all(map(is_zero, weights)):
        return ()
    return tuple(sorted(weights, key=lambda weight: weight.number))


def _past_rearrangements(vertex: Vertex | None) -> Vertex | None:
    while vertex is not None and vertex.kind in nodes.REARRANGEMENTS | {"ToCopy"} and vertex.producers:
        vertex = vertex.producers[0]
    return vertex


def _is_matrix(weight: Weight) -> bool:
    return (tensor := weight.tensor()) is not None and tensor.ndim > 1 and tensor.numel() > 1


def explained(zeros: list[str], kind: str, operation: str, where: str) -> tuple[str, str]:
    start = f"{some(zeros)} start{'s' * (len(zeros) == 1)} at zero"
    if kind in _PRODUCTS and len(zeros) > 1:
        return (
            f"{start}, so both factors of {operation} on {where} are zero, and each waits for the other to move",
            "Keep the default initialisation, or use nn.init.normal_. Of two factors, only one may start at zero.",
        )
    return (
        f"{start}, where {operation} on {where} has no slope",
        START_AT_RANDOM,
    )
