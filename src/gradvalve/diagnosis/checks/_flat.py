"""Functions that are flat at their inputs: whether that holds learning back, and what to write instead."""

from typing import Any

from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Gradients, saved, saved_dim
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.operations import is_uniform
from gradvalve.diagnosis.checks._cut_advice import REPARAMETRISE, SOFTMAX_OF_ONE

# The node of an in-place call on a view does not tell which call it was, so its kind comes from the call's name.
_IN_PLACE = {"clamp": "Clamp", "clip": "Clamp", "clamp_min": "ClampMin", "clamp_max": "ClampMax"}
_IN_PLACE |= {name.lower(): name for name in ("Relu", "Hardtanh", "Round", "Floor", "Ceil", "Sign")}
_FLAT_ANYWHERE = {*nodes.STEP_FUNCTIONS, *nodes.SAMPLERS, *nodes.SHRINKS, *nodes.QUANTISERS}
BOUNDS = nodes.CLAMPS | {"Hardtanh", "Maximum", "Minimum"}
_CLAMP_LIKE = BOUNDS | {"Where", "MaskedFill", "IndexPut"}
_IS_ZERO = "gradvalve.is_zero"
OF_ONE = "of one element"  # Stands for the kind of a softmax or a norm over one element.
_ONE_KEY = (
    "Give it a sequence of several tokens, and check which dimension it takes for the sequence: inputs of shape "
    "(batch, tokens, features) need batch_first=True."
)
_KEEP = "x + (y - x).detach(), or gv.straight_through(y, x), keeps the result y and passes the gradient to x"


def kind_of(vertex: Vertex) -> str:
    return _IN_PLACE.get(vertex.call.name, "") if vertex.kind == "CopySlices" else vertex.kind


def stuck_elements(vertex: Vertex, gradient: Tensor) -> Tensor | bool:
    """For each element at which the function is flat, whether the loss would fall if its result moved back into range.

    A margin that is met, or a bound that the loss presses against, has a zero gradient for a good reason.
    """
    try:
        return _stuck_elements(vertex, gradient)
    except RuntimeError:  # A non-reentrant checkpoint unpacks each saved tensor only once.
        return True


def _stuck_elements(vertex: Vertex, gradient: Tensor) -> Tensor | bool:
    kind, node = kind_of(vertex), vertex.node
    if vertex.is_custom:
        clamp = None if vertex.info is None else vertex.info.blocking_clamp(node)
        # If it passes a gradient to another input, this one may be a bound that no value has reached.
        is_flat = vertex.is_user_function and not any(vertex.sent) and not _is_at_floor(vertex, gradient)
        return is_flat if clamp is None else _descends_into_range(*clamp, gradient)
    if kind in _FLAT_ANYWHERE or (kind == "Div" and saved(node, "rounding_mode")):
        return True
    if kind == "ToCopy":
        return gradient.dtype.itemsize > 2
    has_constant = sum(producer is not None for producer in vertex.producers) == 1
    if kind in nodes.FLAT_BELOW or kind in nodes.FLAT_ABOVE:
        return has_constant and (gradient < 0 if kind in nodes.FLAT_BELOW else gradient > 0)
    if vertex.kind == "CopySlices":
        return bool(kind)
    if kind == "Softmax":
        return gradient < (gradient * saved(node, "result")).sum(saved_dim(node), keepdim=True)
    if kind in nodes.SIGMOIDS:
        name, middle = nodes.SIGMOIDS[kind]
        return (saved(node, name) - middle).sign() * gradient > 0
    if kind in ("Clamp", "Hardtanh"):
        if vertex.sent[0] and 0 in vertex.sent:
            return False  # A trained bound that no value has reached.
        suffix = "_val" if kind == "Hardtanh" else ""
        low, high = saved(node, "min" + suffix), saved(node, "max" + suffix)
        if low is None or high is None:
            return gradient < 0 if high is None else gradient > 0
        return _descends_into_range(saved(node, "self"), low, high, gradient)
    is_clamp = kind in _CLAMP_LIKE and has_constant and vertex.call.has_variable_condition
    return is_clamp and not _is_at_floor(vertex, gradient)


def note_result(result: Tensor) -> None:
    """For a selection or a custom Function, whose node does not tell which value it is flat at."""
    if (node := node_of(result)) is not None and is_uniform(result, 0):
        node.metadata[_IS_ZERO] = True


def _is_at_floor(vertex: Vertex, gradient: Tensor) -> bool:
    """Whether it is a penalty of zero, such as a margin that is met or a guarded norm."""
    return _IS_ZERO in vertex.node.metadata and not gradient.is_complex() and bool((gradient >= 0).all())


def inward_share(stuck: Tensor | bool, gradient: Tensor) -> float:
    """How much of the gradient asks to leave the flat region. Against a bound, only its noise does."""
    if isinstance(stuck, bool):
        return float(stuck)
    return ((gradient * stuck).abs().sum() / gradient.abs().sum()).item()


def _descends_into_range(x: Tensor, low: Any, high: Any, gradient: Tensor) -> Tensor | bool:
    """Where x is out of range and descent would move it toward the range."""
    below = low is not None and (x <= low) & (gradient < 0)
    return below | (high is not None and (x >= high) & (gradient > 0))


def is_over_one_element(vertex: Vertex, shape: Any, sent: Gradients) -> bool:
    """Whether it normalises each element by itself, so that its result, of this shape, ignores its input."""
    node, kind = vertex.node, vertex.kind
    if kind in nodes.ATTENTIONS:
        return any(x is not None and x.size(-2) == 1 for x in sent[1:3])  # The keys or the values.
    if kind in nodes.SOFTMAXES or kind == "LogSoftmax":
        return not shape or shape[saved_dim(node)] == 1
    if kind == "NativeLayerNorm":
        return set(saved(node, "normalized_shape")) == {1}
    if kind == "NativeGroupNorm":
        return shape[1:].numel() == saved(node, "group")
    if kind == "Div" and vertex.call.name == "normalize" and (divisor := vertex.producers[1]) is not None:
        while divisor.kind != "LinalgVectorNorm" and divisor.producers and divisor.producers[0] is not None:
            divisor = divisor.producers[0]
        return divisor.kind == "LinalgVectorNorm" and nodes.result_shape(divisor.node) == tuple(shape)
    return False


def ignores(vertex: Vertex, slot: int) -> bool:
    """For one that is over one element: whether it ignores this input, and does not use it as a gain or a value."""
    return slot != 2 if vertex.kind in nodes.ATTENTIONS else slot == 0 or vertex.kind == "Div"


def why(kind: str, operation: str) -> str:
    if kind == OF_ONE and "attention" in operation:
        return f"{operation} is given a single key, so its softmax is 1 whatever the query and the key"
    if kind == OF_ONE:
        return f"{operation} normalises over a single element, so its result does not depend on its input"
    if kind in nodes.STEP_FUNCTIONS or kind == "Div":
        return f"{operation} is flat everywhere"
    if kind in nodes.SAMPLERS:
        return f"{operation} draws a sample that has no slope"
    if kind == "ToCopy":
        return f"it underflows where {operation} changes the precision"
    return f"{operation} is flat at every input on the way there"


def fix(kind: str, operation: str) -> str:
    if kind == OF_ONE and "attention" in operation:
        return _ONE_KEY
    if kind == OF_ONE:
        return (
            "Normalise over a dimension with several elements, or not at all."
            if "norm" in operation
            else SOFTMAX_OF_ONE
        )
    if name := nodes.STEP_FUNCTIONS.get(kind):
        return f"x + (x.{name}() - x).detach(), or gv.{name}(x), has the same value and passes the gradient."
    if kind == "Normal":
        return REPARAMETRISE
    if kind in _CLAMP_LIKE:
        return (
            "Start its input inside the bounds. Or write x + (x.clamp(min, max) - x).detach(), or "
            "gv.clamp(x, min, max), which has the same value and passes the gradient."
        )
    if kind in ("Relu", "Threshold"):
        return "Use F.leaky_relu. Or gv.clamp(x, min=0, grad=0.01) has the same value and leaks the gradient."
    if kind == "ToCopy":
        return "Scale the loss with a torch.amp.GradScaler, or use torch.bfloat16."
    if kind in nodes.SIGMOIDS or kind == "Softmax":
        return f"Scale its input down (normalise the features). Or {_KEEP}."
    return f"{_KEEP}."
