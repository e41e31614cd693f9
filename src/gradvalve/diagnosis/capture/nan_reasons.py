"""Looks at the arguments of a call that has just made a NaN or inf, to tell why it did."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.nodes import SOFTMAXES, kind_of
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure


class Reason(enum.Enum):
    """Why a call made a NaN or inf. Each value is the sentence that says so."""

    UNKNOWN = ""
    EMPTY = "Its input has no elements: the batch or the selection is empty."
    IGNORED = "Every label equals ignore_index, so the mean is over no labels."
    ZERO_WEIGHTS = "The class weights of this batch's labels sum to zero, and the mean divides by that sum."
    TOO_LONG = "A target cannot be aligned, because its input length is too short for it."
    ONE_ELEMENT = "It is taken over one element, and the unbiased estimate divides by n - 1."
    MASKED_ROW = "Some rows have every position masked, and a softmax over nothing is 0/0."
    NEGATIVE_TARGET = "Its target has negative values, so it does not hold probabilities."
    ROUNDED_PROBABILITY = "A probability from softmax or sigmoid has rounded to exactly zero."
    CONSTANT_ZERO = "It takes the logarithm of zeros that no weight has produced."
    ZERO_DIVISOR = "The divisor is exactly zero there."
    ZERO_INPUT = "Its input is exactly zero there."
    NO_EPS = "Its eps is zero in this dtype, and so is the spread that it divides by."
    INFINITE_FACTOR = "Zero times infinity is NaN."
    BAD_WEIGHT = "The bad values are in a parameter, and no step that was watched has put them there."


SOFTMAX_CALLS = {"softmax", "log_softmax", "softmin", "gumbel_softmax", "special_softmax"}
ATTENTION_CALLS = {"multi_head_attention_forward", "scaled_dot_product_attention"}
DIVISIONS = {"div", "divide", "true_divide", "reciprocal"}
_LOGARITHMS = {"log", "log2", "log10"}
_SPREADS = {"std", "var", "std_mean", "var_mean", "cov", "corrcoef"}
_NORMS = {"rms_norm", "layer_norm", "group_norm", "batch_norm", "instance_norm"}
_NORMS |= {"normalize", "cosine_similarity"}


def why_computed(name: str, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor) -> Reason:
    """For a call whose inputs were finite, masks of -inf aside."""
    arguments = (*args, *kwargs.values())
    inputs = list(measure.tensors_in(arguments))
    if not inputs:
        return Reason.UNKNOWN
    if not inputs[0].numel():
        return Reason.EMPTY
    if name in ("cross_entropy", "nll_loss"):
        return _why_no_mean(inputs[1], kwargs.get("weight"), kwargs.get("ignore_index", -100))
    if name == "ctc_loss" and not measure.has_nan(output):
        return Reason.TOO_LONG
    if name in _SPREADS and inputs[0].numel() <= output.numel():
        return Reason.ONE_ELEMENT
    if name in SOFTMAX_CALLS | ATTENTION_CALLS and any(map(_may_be_mask, inputs)) and not _is_huge(inputs[0]):
        return Reason.MASKED_ROW
    if name == "kl_div" and not kwargs.get("log_target") and (inputs[1] < 0).any():
        return Reason.NEGATIVE_TARGET
    if name in _LOGARITHMS and not measure.has_nan(output) and output.amax() < math.inf:
        return _why_zero(inputs[0])
    if name in ("rsqrt", "pow") and not measure.has_nan(output) and _is_zero_where_bad(inputs[0], output):
        return Reason.ZERO_INPUT
    if name in DIVISIONS and _divides_by_zero(arguments, output):
        return Reason.ZERO_DIVISOR
    if name in _NORMS and not _is_huge(inputs[0]):
        eps = kwargs.get("eps", next((x for x in reversed(args[1:]) if type(x) is float), None))
        if eps is not None and torch.tensor(eps, dtype=output.dtype, device="cpu") == 0:
            return Reason.NO_EPS
    return Reason.UNKNOWN


def _why_no_mean(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Reason:
    if labels.is_floating_point():
        return Reason.UNKNOWN
    if not (counted := labels[labels != ignore_index]).numel():
        return Reason.IGNORED
    return Reason.ZERO_WEIGHTS if weight is not None and weight[counted.long()].sum() == 0 else Reason.UNKNOWN


def _why_zero(argument: Tensor) -> Reason:
    if (node := node_of(argument)) is None:
        return Reason.ZERO_INPUT if argument.requires_grad else Reason.CONSTANT_ZERO
    # Back through calls with one differentiable input, such as `1 - p` or `p.gather(...)`.
    for _ in range(4):
        if (kind := kind_of(node)) in SOFTMAXES or kind == "Sigmoid":
            return Reason.ROUNDED_PROBABILITY
        sources = [source for source, _ in node.next_functions if source is not None]
        if len(sources) != 1 or kind in ("Mul", "MaskedFill", "Where"):
            break
        node = sources[0]
    return Reason.ZERO_INPUT


def _divides_by_zero(arguments: Sequence[Any], output: Tensor) -> bool:
    """`1 / x` gives its divisor first, and `x / d` second."""
    operands = [x for x in arguments[:2] if isinstance(x, (Tensor, int, float))]
    has_divisor_first = len(operands) == 1 or (not isinstance(operands[1], Tensor) and operands[1] != 0)
    divisor = torch.as_tensor(operands[not has_divisor_first], device=output.device)
    return _is_zero_where_bad(divisor, output)


def _is_zero_where_bad(argument: Tensor, output: Tensor) -> bool:
    return bool(((argument == 0) & ~output.isfinite()).any())


def _may_be_mask(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bool or (tensor.is_floating_point() and bool(tensor.isneginf().any()))


def _is_huge(tensor: Tensor) -> bool:
    """Whether the square of a finite element would overflow."""
    return bool(tensor.nan_to_num(0, 0, 0).abs().amax() > math.sqrt(torch.finfo(tensor.dtype).max))
