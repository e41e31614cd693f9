"""What the zeros and the comparisons inside one autograd node mean.

The same operations make a mask in one node and a derivative in another: `amax` and `norm` both put zeros where a
comparison holds, but only `amax` ignores those elements. So the kind of node decides.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Node, kind_of, saved
from gradvalve._torch.tensors import transforms_active
from gradvalve.masks.usage import Used, simplify

# These count a tie as used, since it is no choice. A user's Function or an in-place operation may be a clamp.
_CLAMP_LIKE = nodes.CLAMPS | {nodes.CUSTOM, "CopySlices"}
_SELECTING = _CLAMP_LIKE | nodes.EXTREMA | nodes.INDEXED_REDUCTIONS | nodes.NAN_DROPPERS
_OBSERVED = (_SELECTING - nodes.NAN_DROPPERS) | {*nodes.LOG_SUMS, "Fmax", "Fmin", "Div"}
_IN_LOG_SPACE = {*nodes.LOG_SUMS, "LogSoftmax"}
# What may lie between a masking constant and its exponential, and how many such nodes are looked at.
_BETWEEN = nodes.MOVES | {"Mul", "Div", "Neg", "Add", "Sub", "Addcmul", "MaskedFill", "Where", "LogSoftmax"}
_BETWEEN |= {"CopySlices", "Repeat", "Flip", "Roll"}
_LOOK_BACK = 16
_KEEPING_ZEROS = nodes.MOVES | {"Mul", "NativeDropout", "MaskedFill", "NanToNum"}
_run_ids = itertools.count()


class NodeContext:
    """What the mask rules need to know of the autograd node that is running."""

    def __init__(self, node: Node, losses: list[Tensor]) -> None:
        self.node, self._losses = node, losses
        self.run_id = next(_run_ids)
        self.kind = kind = kind_of(node)
        self.is_custom = kind in (nodes.CUSTOM, "CppFunction")
        # What a user's Function saved never requires grad, and neither does anything under torch.func.
        self.sees_constants = not self.is_custom and not transforms_active()
        self.selects = _selects(node, kind)  # Whether its comparisons of variables make masks.
        self.observes = kind in _OBSERVED
        # Whether a −inf input gets no weight. An exponential keeps only its result, where a zero may as well be an
        # underflow, so there a constant must have been added.
        self.cancels = kind in _IN_LOG_SPACE or (kind in nodes.EXPONENTIALS and _follows_constant(node))
        # The zeros of a masked softmax mask the other factor of a product, as attention's weights do its values.
        self.has_masked_weights = kind in nodes.PRODUCTS and any(map(makes_masked_weights, _sources(node)))
        self.undecided: list[Tensor] = []  # Where its comparisons met a tie or a NaN.
        self.weighted: Used = None  # For a sum in log space, the inputs that are not −inf.
        self._divisors: list[Tensor | float] = []

    def observe(self, name: str, args: tuple[Any, ...]) -> None:
        """Fills in `undecided`, `weighted` or the divisors from an operation that the node is about to run."""
        if self.kind in _SELECTING and name in ("eq", "ne", "lt", "le", "gt", "ge"):
            left, right = args
            undecided = (
                left == right if self.kind in nodes.NAN_DROPPERS else (left != left) | (right != right)
            )
            if self.kind in _CLAMP_LIKE:
                undecided = undecided | (left == right)
            if undecided.any():
                self.undecided.append(undecided)
        elif self.kind in nodes.LOG_SUMS and name in ("exp", "exp2", "pow"):
            self.weighted = simplify(args[-1] != nodes.LOG_SUMS[self.kind])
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
        """Whether a −inf in its result may come from finite inputs, and so not from a masking constant."""
        if self.kind == "Pow":
            return (exponent := nodes.constant_exponent(self.node)) is None or exponent.real <= 0
        return self.kind not in nodes.FINITE_RESULT or any(
            torch.as_tensor(x == 0).any() for x in self._divisors
        )


def _selects(node: Node, kind: str) -> bool:
    if kind == "LinalgVectorNorm":
        return math.isinf(saved(node, "ord"))
    if kind in nodes.INDEXED_REDUCTIONS:
        return saved(node, "reduce") in ("amax", "amin")
    return kind in _SELECTING


def only_aliases(node: Node, gradients: Sequence[Tensor | None]) -> bool:
    """Whether the node's results will be views of all of its gradient, which share its mask."""
    kind = kind_of(node)
    if kind in nodes.VIEWS:
        return gradients[0] is None or gradients[0].is_contiguous()
    return kind in nodes.PERMUTATIONS


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _is_fill(node: Node, kind: str) -> bool:
    has_constant_input = len(_sources(node)) < len(node.next_functions)
    return kind in nodes.FILLS or nodes.writes_a_number(node) or (kind in nodes.MERGES and has_constant_input)


def _follows_constant(node: Node, *, or_fill: bool = False) -> bool:
    """Whether a constant was added to the node's input shortly before, or, with `or_fill`, written into it."""
    waiting = _sources(node)
    for source in itertools.islice(waiting, _LOOK_BACK):
        kind = kind_of(source)
        if (or_fill and _is_fill(source, kind)) or any(
            term is None for term, _ in source.next_functions[: nodes.ADDITIONS.get(kind, 0)]
        ):
            return True
        if kind in _BETWEEN:
            waiting += _sources(source)
    return False


def makes_masked_weights(node: Node | None) -> bool:
    """Whether its result is that of a masked softmax, moved about or scaled by constants such as dropout's."""
    for _ in range(_LOOK_BACK):
        if (kind := kind_of(node)) in nodes.SOFTMAXES:
            return _follows_constant(node, or_fill=True)
        if kind not in _KEEPING_ZEROS or len(sources := _sources(node)) != 1:
            break
        (node,) = sources
    return False
