"""Finds the mask that drops a NaN, and tells whether dropping it leaves the true gradient."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradvalve._torch.nodes import ADDED_PRODUCTS, FILLS, LEAF, MATRIX_PRODUCTS, Gradients, result_shape
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture.graph import Graph, Vertex, toward_loss
from gradvalve.diagnosis.capture.library_lines import hides_masks
from gradvalve.diagnosis.findings import Line

# A function of a length alone is even, so its slope at zero is 0.
_LENGTHS = {"Norm", "LinalgVectorNorm", "Sqrt", "Abs", "Hypot", "Cdist", "Pdist"}
_PRODUCTS = {*MATRIX_PRODUCTS, *ADDED_PRODUCTS, "Convolution", "Linear"}
_CONDITIONAL = FILLS | {"Where", "IndexPut"}
# Their backward pass copies or drops each element of the gradient, and reads no weight.
_SELECTIONS = _CONDITIONAL | {"Index", "Slice", "Select", "MaskedSelect", "Nansum", "NanToNum", "Gather"}


def key_of(vertex: Vertex) -> tuple[Line, str]:
    return vertex.line, vertex.kind


def mask_of(vertex: Vertex, masked: Graph) -> Vertex | None:
    """The nearest call that puts zeros into the gradient, in the pass that was run with its masks respected."""
    # A checkpoint makes new nodes in each pass, so those are matched by line and kind.
    twins = (other for other in masked.ran if key_of(other) == key_of(vertex))
    if (twin := masked.by_node.get(vertex.node) or next(twins, None)) is None:
        return None
    # A quotient sends zeros to its divisor wherever its numerator is zero, so it masks only as a last resort.
    later = [x for x in toward_loss(twin) if x.adds_zeros]
    # An earlier product drops the elements that a constant factor or a row of its input has made zero.
    earlier = (
        x for x in _upstream([twin], ()) if x.adds_zeros or (x.kind in _PRODUCTS and None in x.producers)
    )
    masks = itertools.chain((x for x in later if x.kind != "Div"), earlier, later, [twin] * twin.adds_zeros)
    return next(masks, None)


def selection_of(vertex: Vertex, gradients: Gradients) -> Vertex | None:
    """The call that takes this element-wise call's result and drops each element whose gradient is not finite.

    It needs no second pass, which is impossible once a hook has changed the weights.
    """
    consumer, slot = vertex.consumers[0]
    if len(vertex.consumers) != 1 or consumer.kind not in _SELECTIONS or consumer.is_custom:
        return None
    sent = [x for x in gradients if x is not None]
    try:
        used = undispatched(lambda like: consumer.node(like.new_ones(result_shape(consumer.node))), sent[0])
    except RuntimeError:  # A checkpoint unpacks each saved tensor only once.
        return None
    used = used if isinstance(used, Tensor) else used[slot]
    is_dropped = all(x.shape == used.shape and not torch.any(~x.isfinite() & (used != 0)) for x in sent)
    return consumer if is_dropped else None


def why_mask_is_wrong(vertex: Vertex, mask: Vertex) -> str | None:
    """The end of a sentence, if the mask stands in for a removable singularity, whose true slope need not be 0."""
    is_same_call = mask.line == vertex.line and mask.call.name == vertex.call.name
    if is_same_call and vertex.call.name.startswith("the derivative of"):
        return "PyTorch's formula for the first derivative treats that point apart, and has no slope there"
    source = vertex.call.nan_source
    # A quotient that stays infinite is a true pole, where no slope is right.
    if source is None or not source.has_variable_divisor or not (source.is_nan or source.has_led_to_nan):
        return None
    if not (mask.kind == "NanToNum" or mask.call.has_variable_condition):
        return None
    has_constant_branch = sum(producer is not None for producer in mask.producers) == 1
    is_filling = mask.kind in _CONDITIONAL or mask.kind in ("NanToNum", "CopySlices")
    if is_filling and has_constant_branch and any(x.kind == LEAF for x in _upstream([mask], _LENGTHS)):
        place = mask.line.seen_from(vertex.line)
        return f"{mask.call.name} on {place} puts a constant in place of that 0/0, which has no slope"
    return None


def is_compiled(vertex: Vertex) -> bool:
    """Whether it, or a call between it and the loss, is compiled by a backend that loses masks."""
    return any(hides_masks(x.line) for x in (vertex, *toward_loss(vertex)))


def _upstream(starts: list[Vertex], stop_at: Iterable[str]) -> Iterator[Vertex]:
    """Breadth first, and not past the given kinds."""
    waiting, seen = list(starts), set()
    for vertex in waiting:
        for producer in vertex.producers:
            if producer is not None and producer not in seen and producer.kind not in stop_at:
                seen.add(producer)
                waiting.append(producer)
                yield producer
