"""Finds the call that has put zeros into a divisor."""

from torch import Tensor

from gradvalve._torch.nodes import FILLS, Node, kind_of, saved
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture.graph import ForwardCall, call_of

_MOST_NODES = 16
# These give zero where all that they read is zero.
_KEEP_ZEROS = {"Sum", "Mean", "Norm", "LinalgVectorNorm", "Pow", "Sqrt", "Abs", "Mul", "Div", "Amax", "Std"}
_KEEP_ZEROS |= {
    "Mm",
    "View",
    "UnsafeView",
    "Unsqueeze",
    "Squeeze",
    "Expand",
    "Relu",
    "Tanh",
    "ToCopy",
    "Clone",
}


def zeroing_call(divisor: Tensor) -> ForwardCall | None:
    """The nearest mask upstream. It reads saved tensors, so do not call it where hooks have saved them."""
    found = [node_of(divisor)]
    for node in found:
        if node is not None and _writes_zeros(node):
            return call_of(node)
        if node is not None and kind_of(node) in _KEEP_ZEROS and len(found) < _MOST_NODES:
            found += [source for source, _ in node.next_functions]
    return None


def _writes_zeros(node: Node) -> bool:
    kind, is_constant = kind_of(node), [source is None for source, _ in node.next_functions]
    if kind != "Mul" or True not in is_constant:
        return kind in FILLS or (kind == "Where" and True in is_constant)
    try:
        factor = saved(node, "self" if is_constant[0] else "other")
    except RuntimeError:  # It has been freed or overwritten.
        return False
    return isinstance(factor, Tensor) and bool((factor == 0).any())
