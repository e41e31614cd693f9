"""What the zeros and the comparisons in each kind of autograd node mean.

The same operations serve a mask in one node and a derivative in another: `amax` and `norm` both put zeros
where a comparison holds, but only `amax` ignores those elements. A node that is not named here makes no mask
from the values of variables, so the lists can only be too cautious.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.backward import Node, is_python_node, operation_of, saved
from gradvalve._torch.tensors import transforms_active
from gradvalve.masks.usage import Used, simplify

# These choose among their inputs by comparing them. A tie or a NaN is no choice, and counts as used.
# CopySlices stands for any in-place operation on a view, and "" for any Function that the user wrote.
_CLAMPS = {"Clamp", "ClampMin", "ClampMax", "CopySlices", ""}
_COMPARING = {"Maximum", "Minimum", "Max", "Min", "Amax", "Amin", "Aminmax", "Median"} | _CLAMPS
_COMPARING |= {"ScatterReduce", "IndexReduce", "ForeachMaximum", "ForeachMinimum"}
# These are there to drop NaNs.
_DROPPING = {"Nansum", "Nanmedian", "NanToNum", "Fmax", "Fmin"}

# These give a −inf input no weight, and the exponent in their derivative then has this value.
_CANCELLING = {"Logsumexp": -torch.inf, "Logaddexp": torch.inf, "Logaddexp2": torch.inf}
# These keep only their result, where a zero may as well be an underflow: a constant must have been added.
_EXPONENTIALS = {"Exp", "Exp2", "Softmax", "SafeSoftmax"}
# Each addition comes with the number of its leading inputs that are terms.
_ADDITIONS = {"Add": 2, "Sub": 2, "Rsub": 2, "Baddbmm": 1, "Addmm": 1, "Addcmul": 1}
_PERMUTING = {"T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias", "Clone"}
_MOVING = _PERMUTING | {
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "AsStrided",
    "ToCopy",
    "Expand",
    "Slice",
    "Select",
}
_MOVING |= {"Cat", "Stack", "Index", "IndexSelect", "Gather", "Split", "SplitWithSizes", "Unbind"}
# What may lie between the constant and the exponential, and how many such nodes are looked at.
_BETWEEN = _MOVING | {"Mul", "Div", "Neg", "Add", "Sub", "Addcmul", "MaskedFill", "Where", "LogSoftmax"}
_BETWEEN |= {"CopySlices", "Repeat", "Flip", "Roll"}
_LOOK_BACK = 16
# These write constants among the elements: always, or if one of their inputs is a constant.
_FILLS, _MERGES = {"MaskedFill", "IndexFill", "ConstantPadNd"}, {"Where", "IndexPut", "Scatter", "Cat"}
_KEEPING_ZEROS = _MOVING | {"Mul", "NativeDropout", "MaskedFill", "NanToNum"}
# The zeros of a masked softmax mask the other factor of these, as attention's weights do its values.
_PRODUCTS = {"Mul", "Mm", "Bmm", "Mv", "Dot"}

# These cannot make an infinity of finite inputs, so a −inf that they hand on came from somewhere else.
_WITHOUT_POLES = {"Mul", "Div", "Sqrt", "Acos", "Asin", "Acosh", "Hypot", "Atan2", "LinalgVectorNorm", "Norm"}
_WITHOUT_POLES |= {"Mm", "Bmm", "Addmm", "Baddbmm", "Mv", "Dot", "Convolution", "Addcmul", "LogSoftmax"}
_WITHOUT_POLES |= {"Softmax", "SafeSoftmax", "Abs", "Tanh", "Sigmoid", "Softplus", "LogSigmoid", *_CANCELLING}

_SELECTING = _COMPARING | _DROPPING
_OBSERVED = {*_COMPARING, *_CANCELLING, "Fmax", "Fmin", "Div"}
_IN_LOG_SPACE = {*_CANCELLING, "LogSoftmax"}

_serials = itertools.count()


def kind_of(node: Node) -> str:
    """'Mul' for MulBackward0; nothing for a node that the user wrote, whatever its name."""
    return "" if is_python_node(node) else operation_of(node.__class__)


class Scope:
    """One run of one node."""

    def __init__(self, node: Node, losses: list[Tensor]) -> None:
        self.node, self._losses = node, losses
        self.serial = next(_serials)
        self.kind = kind = kind_of(node)
        self.is_custom = kind in ("", "CppFunction")
        # What a user's Function saved never requires grad, and neither does anything under torch.func.
        self.sees_constants = not self.is_custom and not transforms_active()
        self.selects = _selects(node, kind)
        self.observes = kind in _OBSERVED
        self.cancels = kind in _IN_LOG_SPACE or (kind in _EXPONENTIALS and _follows_constant(node))
        self.has_masked_weights = kind in _PRODUCTS and any(map(makes_masked_weights, _sources(node)))
        self.undecided: list[Tensor] = []
        self.weighted: Used = None
        self._divisors: list[Tensor | float] = []

    def observe(self, name: str, args: tuple[Any, ...]) -> None:
        """Learns from an operation that the node is about to run."""
        if self.kind in _SELECTING and name in ("eq", "ne", "lt", "le", "gt", "ge"):
            left, right = args
            undecided = left == right if self.kind in _DROPPING else (left != left) | (right != right)
            if self.kind in _CLAMPS:
                undecided = undecided | (left == right)
            if undecided.any():
                self.undecided.append(undecided)
        elif self.kind in _CANCELLING and name in ("exp", "exp2", "pow"):
            self.weighted = simplify(args[-1] != _CANCELLING[self.kind])
        elif self.kind == "Div" and name == "div":
            self._divisors.append(args[1])

    def may_ignore_zero_weights(self) -> bool:
        """Whether a masked softmax may drop a bad gradient that arrives at a weight of exactly 0.

        The weight may have underflowed instead. If the loss is finite all the same, as with an entropy, the
        weight times its slope tends to 0; if not, as with a logarithm, dropping it would be wrong.
        """
        is_masked = _follows_constant(self.node, or_fill=True)
        return is_masked and bool(self._losses) and all(loss.isfinite() for loss in self._losses)

    def may_make_infinity(self) -> bool:
        if self.kind == "Pow":
            return type(self.node).__name__ != "PowBackward0" or saved(self.node, "exponent").real <= 0
        return self.kind not in _WITHOUT_POLES or any(torch.as_tensor(x == 0).any() for x in self._divisors)


def _selects(node: Node, kind: str) -> bool:
    if kind == "LinalgVectorNorm":
        return math.isinf(saved(node, "ord"))
    if kind in ("ScatterReduce", "IndexReduce"):
        return saved(node, "reduce") in ("amax", "amin")
    return kind in _SELECTING


def only_aliases(node: Node, gradients: Sequence[Tensor | None]) -> bool:
    """Whether the node's results will be views of all of its gradient, which share its mask."""
    kind = kind_of(node)
    if kind in ("View", "UnsafeView", "ReshapeAlias"):
        return gradients[0] is None or gradients[0].is_contiguous()
    return kind in _PERMUTING


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _is_fill(node: Node, kind: str) -> bool:
    writes_a_number = type(node).__name__ == "ScatterBackward1"
    return (
        kind in _FILLS
        or writes_a_number
        or (kind in _MERGES and len(_sources(node)) < len(node.next_functions))
    )


def _follows_constant(node: Node, *, or_fill: bool = False) -> bool:
    waiting = _sources(node)
    for source in itertools.islice(waiting, _LOOK_BACK):
        kind = kind_of(source)
        if (or_fill and _is_fill(source, kind)) or any(
            term is None for term, _ in source.next_functions[: _ADDITIONS.get(kind, 0)]
        ):
            return True
        if kind in _BETWEEN:
            waiting += _sources(source)
    return False


def makes_masked_weights(node: Node | None) -> bool:
    """Whether its result is that of a masked softmax, moved about or scaled by constants such as dropout's."""
    for _ in range(_LOOK_BACK):
        if (kind := kind_of(node)) in ("Softmax", "SafeSoftmax"):
            return _follows_constant(node, or_fill=True)
        if kind not in _KEEPING_ZEROS or len(sources := _sources(node)) != 1:
            break
        (node,) = sources
    return False
