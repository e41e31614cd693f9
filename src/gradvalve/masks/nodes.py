"""What the zeros and the comparisons inside one autograd node mean.

The same operations make a mask in one node and a derivative in another: `amax` and `norm` both put zeros where a
comparison holds, but only `amax` ignores those elements. So the kind of node decides.
A *variable* is a value that depends on something that requires grad; only the zeros of a constant are masks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Node, kind_of, saved
from gradvalve._torch.tensors import storage_of, transforms_active
from gradvalve.masks.usage import Used, is_number, simplify
from gradvalve.trees import is_differentiable

# In these, an input that ties with the bound is used. A custom Function or an in-place operation may be a clamp.
_CLAMP_LIKE = nodes.CLAMPS | {nodes.CUSTOM, "CopySlices", "Logit", "Renorm"}
_SELECTING = _CLAMP_LIKE | nodes.EXTREMA | nodes.INDEXED_REDUCTIONS | nodes.NAN_DROPPERS
_OBSERVED = (_SELECTING - nodes.NAN_DROPPERS) | {*nodes.LOG_SUMS, "Fmax", "Fmin", "Div"}
_IN_LOG_SPACE = {*nodes.LOG_SUMS, "LogSoftmax", "CtcLoss"}
# What may lie between a masking constant and its exponential, and how many such nodes are looked at. Those that only
# move the elements of one tensor are not counted.
_ONLY_MOVING = (nodes.MOVES - nodes.JOINS) | {"Repeat", "Flip", "Roll"}
_BEFORE_EXP = nodes.JOINS | {"Mul", "Div", "Neg", "Add", "Sub", "Addcmul", "MaskedFill", "Where"}
_BEFORE_EXP |= {"LogSoftmax", "CopySlices"}
_LOOK_BACK = 16
_PRODUCTS = nodes.PRODUCTS | {"Linear"}
_KEEPING_ZEROS = nodes.JOINS | {"Mul", "NativeDropout", "MaskedFill", "NanToNum"}
_ORIGIN, _LONG_CHAIN = "gradvalve.origin", 8  # A key of a node's metadata, and how many moves earn an entry.
_LABEL = "_gradvalve_computed"  # An attribute of tensors: (run id, label in that run, label in later runs).
_run_ids = itertools.count()


class NodeContext:
    """What the mask rules need to know of the autograd node that is running."""

    is_traced = False  # Whether a compiler is tracing the pass, so that no value can be read.
    # Whether a rule has counted elements as used that may not be, so that a NaN upstream deserves a warning.
    has_coarse_mask = False

    def __init__(self, node: Node, loss_is_finite: Callable[[], Tensor | None]) -> None:
        self.node, self._loss_is_finite = node, loss_is_finite
        self.run_id = next(_run_ids)
        self.kind = kind = kind_of(node)
        self.is_custom = kind in nodes.FUNCTIONS
        # What a custom Function saved never requires grad, and neither does anything under torch.func.
        self.can_tell_constants = not self.is_custom and not transforms_active()
        if kind in nodes.PRECOMPUTED:  # It does not show which zeros and NaNs come from banned tokens.
            self.can_tell_constants, self.has_coarse_mask = False, True
        self.selects = _selects(node, kind)  # Whether its comparisons of variables make masks.
        self.observes = kind in _OBSERVED  # Whether `observe` has anything to record.
        # Whether a −inf input gets no weight. An exponential saves only its result, where a zero may be an
        # underflow, so it counts only if a constant was added to its input.
        self.cancels = kind in _IN_LOG_SPACE or (kind in nodes.EXPONENTIALS and _follows_constant(node))
        self.cancels |= kind in nodes.ATTENTIONS and _has_masked_bias(node)
        # The zeros of a masked softmax mask the other factor of a product, as attention's weights do its values.
        self.has_masked_weights = kind in _PRODUCTS and any(map(is_masked_softmax, _sources(node)))
        self.ties_or_nans: list[Tensor] = []  # Where its comparisons met a tie or a NaN.
        self.uncancelled: Used = None  # For a sum in log space, the inputs that are not −inf.
        self._divisors: list[Tensor | float] = []

    def observe(self, name: str, args: tuple[Any, ...]) -> None:
        """Records `ties_or_nans`, `uncancelled` or the divisors from an operation that the node is about to run."""
        if self.kind in _SELECTING and name in ("eq", "ne", "lt", "le", "gt", "ge"):
            left, right = args
            found = left == right if self.kind in nodes.NAN_DROPPERS else (left != left) | (right != right)
            if self.kind in _CLAMP_LIKE:
                found = found | (left == right)
            if self.is_traced or found.any():
                self.ties_or_nans.append(found)
        elif self.kind in nodes.LOG_SUMS and name in ("exp", "exp2", "pow"):
            self.uncancelled = simplify(args[-1] != nodes.LOG_SUMS[self.kind])
        elif self.kind == "Div" and name == "div":
            self._divisors.append(args[1])

    def note_coarse_mask(self, used: Used, dims: list[int]) -> None:
        """For a rule that keeps one mask for all elements along `dims`: records whether that loses anything."""
        if used is not None and not self.is_traced:
            self.has_coarse_mask |= bool((used.any(dims, keepdim=True) & ~used).any())

    def has_separate_parts(self) -> bool:
        """Whether the node's complex input was just put together from real tensors."""
        origins = map(_origin, _sources(self.node))
        return any(kind_of(x) in ("Complex", "ViewAsComplex") or nodes.has_real_result(x) for x in origins)

    def may_ignore_zero_weights(self) -> Tensor | None:
        """Whether a masked softmax may drop a non-finite gradient that arrives at a weight of exactly 0. None is no.
        The weight may have underflowed instead. If the loss is finite all the same, as with an entropy, the
        weight times its slope tends to 0; if not, as with a logarithm, dropping it would be wrong.
        """
        return self._loss_is_finite() if _follows_constant(self.node, or_fill=True) else None

    def may_make_infinity(self) -> bool | Tensor:
        """Whether a −inf in its result may come from finite inputs, and so not from a masking constant."""
        if self.kind == "Pow":
            return (exponent := nodes.constant_exponent(self.node)) is None or exponent.real <= 0
        if self.kind == "CtcLoss":  # It is never negative.
            return False
        if self.kind not in nodes.FINITE_RESULT or any(is_number(x, 0) for x in self._divisors):
            return True
        zeros = [(x == 0).any() for x in self._divisors if isinstance(x, Tensor)]
        return functools.reduce(torch.logical_or, zeros) if zeros else False

    def is_variable(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or self.label(tensor):
            return True
        return not self.can_tell_constants and is_differentiable(tensor)

    def is_masked_weights(self, tensor: Tensor) -> bool:
        """Whether it is a masked softmax's result. Never in float16, where unmasked weights often underflow."""
        if not self.has_masked_weights or tensor.dtype is torch.float16 or storage_of(tensor) is None:
            return False
        label = self.label(tensor)
        return label == "masked weights" if label else is_masked_softmax(tensor.grad_fn)

    def label(self, tensor: Tensor) -> str | None:
        run_id, label, in_later_runs = getattr(tensor, _LABEL, (None, None, None))
        return label if run_id == self.run_id else in_later_runs

    def label_alias(self, result: Tensor, operand: Tensor) -> None:
        if self.is_masked_weights(operand):
            setattr(result, _LABEL, (self.run_id, "masked weights", None))
        elif self.is_variable(operand):
            self.label_computed(result, [operand])

    def label_computed(self, result: Tensor, operands: list[Tensor], of_gradient: bool = False) -> None:
        """Labels a tensor that the node computed from variables: it does not require grad, but is no constant.

        The label is "of a gradient", "choice" (computed from a boolean mask alone) or "value".
        """
        if of_gradient or any(self.label(operand) == "of a gradient" for operand in operands):
            label = "of a gradient"
        else:
            label = "choice" if len(operands) == 1 and operands[0].dtype == torch.bool else "value"
        # Under create_graph a condition is saved, and the next pass must not take it for the user's mask:
        # `norm` sets its slope to 0 where its result is 0, but the second derivative there is not 0.
        is_lasting = result.dtype == torch.bool and (not self.selects or bool(self.ties_or_nans))
        setattr(result, _LABEL, (self.run_id, label, "from an earlier pass" if is_lasting else None))


def _selects(node: Node, kind: str) -> bool:
    if kind == "LinalgVectorNorm":
        return math.isinf(saved(node, "ord"))
    if kind == "Renorm":
        return math.isinf(saved(node, "p"))
    if kind in nodes.INDEXED_REDUCTIONS:
        return saved(node, "reduce") in ("amax", "amin")
    return kind in _SELECTING


def only_aliases(node: Node, gradients: Sequence[Tensor | None]) -> bool:
    """Whether the node only reshapes or permutes its gradient, without a copy, so that the store finds its mask."""
    kind = kind_of(node)
    if kind in nodes.VIEWS:
        return gradients[0] is None or gradients[0].is_contiguous()
    return kind in nodes.PERMUTATIONS


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _origin(node: Node) -> Node:
    """The nearest node, from this one upstream, that does more than move the elements of one tensor.

    A long chain remembers the answer in each of its nodes, so that many walks over it take linear time in all.
    """
    chain: list[Node] = []
    while kind_of(node) in _ONLY_MOVING and (source := node.next_functions[0][0]) is not None:
        chain.append(node)
        node = source if len(chain) < _LONG_CHAIN else node.metadata.get(_ORIGIN, source)
    if len(chain) > _LONG_CHAIN:
        for move in chain:
            nodes.hold_sources(move)
            move.metadata[_ORIGIN] = node
    return node


def is_guarding_relu(node: Node) -> bool:
    """Whether it is a relu whose input is never negative, as in `lp_pool`. Each of its zeros is then a tie."""
    if kind_of(node) != "Relu":
        return False
    if (kind := kind_of(origin := _origin(node.next_functions[0][0]))) == "Pow":
        exponent = nodes.constant_exponent(origin)
        return isinstance(exponent, (int, float)) and exponent % 2 != 1
    return kind in nodes.NEVER_NEGATIVE


def _is_fill(node: Node, kind: str) -> bool:
    has_constant_input = len(_sources(node)) < len(node.next_functions)
    return kind in nodes.FILLS or nodes.writes_a_number(node) or (kind in nodes.MERGES and has_constant_input)


def _has_masked_bias(node: Node) -> bool:
    """Whether fused attention has a bias that requires grad, with a constant added to it or written into it."""
    if len(node.next_functions) < 4 or (source := node.next_functions[3][0]) is None:
        return False
    if kind_of(origin := _origin(source)) == "ConstantPadNd":  # PyTorch pads it to align its rows.
        source = origin.next_functions[0][0]
    return _is_near_constant([source], or_fill=True)


def _follows_constant(node: Node, *, or_fill: bool = False) -> bool:
    """Whether a constant was added to the node's input shortly before, or, with `or_fill`, written into it."""
    return _is_near_constant(_sources(node), or_fill=or_fill)


def _is_near_constant(waiting: list[Node], *, or_fill: bool) -> bool:
    for source in map(_origin, itertools.islice(waiting, _LOOK_BACK)):
        kind = kind_of(source)
        terms = source.next_functions[: nodes.ADDITIONS.get(kind, 0)]
        if any(term is None for term, _ in terms) or (or_fill and _is_fill(source, kind)):
            return True
        if kind in _BEFORE_EXP:
            waiting += _sources(source)
    return False


def is_masked_softmax(node: Node | None) -> bool:
    """Whether the node's result is a masked softmax's, perhaps rearranged, or scaled by constants such as dropout's."""
    for _ in range(_LOOK_BACK):
        if (kind := kind_of(node)) in _ONLY_MOVING:
            kind = kind_of(node := _origin(node))
        if kind in nodes.SOFTMAXES:
            return _follows_constant(node, or_fill=True)
        if kind not in _KEEPING_ZEROS or len(sources := _sources(node)) != 1:
            break
        (node,) = sources
    return False
