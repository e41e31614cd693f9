"""Notices `(N, 1)` against `(N,)`, and follows the `(N, N)` result to see whether a loss treats it as N samples.

Deliberate pairs show themselves by what comes next: a mask, a matrix product, a minimum or logsumexp along one side,
a kernel, a hinge. The result is followed only through the operations of an ordinary per-sample loss, so those end it.
"""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.tensors import node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.events import Called
from gradvalve.diagnosis.capture.graph import Vertex, toward_loss
from gradvalve.diagnosis.checks._operands import (
    are_equal,
    are_scored_alike,
    has_new_dimension,
    is_misaligned,
    is_table,
    is_unsqueezed,
    may_be_samples,
)
from gradvalve.diagnosis.checks._suspicion import Suspicion
from gradvalve.diagnosis.findings import Line


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSSES = _names("mse_loss l1_loss smooth_l1_loss huber_loss gaussian_nll_loss poisson_nll_loss")
_LOG_PROBS = _names("gather binary_cross_entropy_with_logits")  # As Categorical and Bernoulli call them.
_SUMS, _PRODUCTS = _names("add sub subtract"), _names("mul multiply div divide")
_CHOICES = _names("where min max minimum maximum")
_PAIRING = _LOSSES | _LOG_PROBS | _SUMS | _PRODUCTS | _CHOICES
_KEEPING = _names("neg to float double half bfloat16 type type_as cpu cuda detach data clone contiguous")
_KEEPING |= _names("view reshape flatten squeeze unsqueeze")
_ERRORS, _REDUCTIONS = _names("pow square abs cosh"), _names("mean sum nanmean")
_NORMS = _names("norm linalg_norm linalg_vector_norm")
_HINGES = _names("relu clamp clip clamp_min softplus log_sigmoid")
_FEWEST_SAMPLES = 3
_SMALLEST_MARGIN = 0.01  # A smaller constant is an epsilon.
_MOST_LINES = 256
_PAIRWISE = "gradvalve.pairwise"  # Marks, in its metadata, a node that pairs samples on purpose.
_FIX = "Give both the same shape first, with squeeze({dim}) on the {column} one or unsqueeze({dim}) on the other."


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """A tensor that holds each sample against every other, and what has been done to it."""

    line: Line
    shapes: tuple[
        tuple[int, ...], tuple[int, ...]
    ]  # Of the operands: the one with the extra dimension first.
    order: int
    is_explicit: bool  # Whether that operand was given its extra dimension by hand.
    is_error: bool = False  # A difference that has been squared, or the like.
    is_product: bool = False  # Of something trained and another sample's factor.
    is_ratio: bool = False  # The exponential of a difference.
    is_compared: bool = False  # Whether a prediction has been added or subtracted since.
    is_weighted: bool = False  # By a vector, since it became an error if it is one.


class Broadcasts:
    def __init__(self) -> None:
        self._followed: WeakIdDict[_Pairs] = WeakIdDict()
        self._conditions: WeakIdDict[bool] = WeakIdDict()  # Comparisons of what is followed.
        self._order = itertools.count()
        # The lines that have paired a vector of this length with a column of another: equal ones are a coincidence.
        self.unlike: set[tuple[Line, int]] = set()

    def suspicion_of(self, event: Called) -> Suspicion | None:
        """For any call. There is one when a loss has summed or averaged over all the pairs."""
        if not (self._followed or event.name in _PAIRING) or not event.outputs:
            return None
        result, known = event.outputs[0], [self._followed.get(x) for x in event.inputs if self._followed]
        if any(known) and result.dtype is torch.bool:
            self._conditions[result] = True
            return None
        if any(known) and event.name == "where" and self._selects_pairs(event):
            return None
        if any(known):
            pairs = _after(event, known)
            self._followed.pop(result, None)
        else:
            pairs = self._start(event) if event.name in _PAIRING and len(event.inputs) > 1 else None
        if pairs is None:
            return None
        if not result.requires_grad:
            if pairs.is_error:
                return None  # A matrix of distances, or a metric.
            pairs = dataclasses.replace(pairs, is_product=False)
        if result.numel() > 1:
            self._followed[result] = pairs
        elif pairs.is_error or pairs.is_product:  # The mean of plain differences is right as it is.
            return _described(pairs, event.line())
        return None

    def _selects_pairs(self, event: Called) -> bool:
        """Whether `where` goes by a true matrix, and not by the errors themselves as a Huber loss does."""
        masks = (x for x in event.inputs if x.dtype is torch.bool and x not in self._conditions)
        return any(x.numel() == event.outputs[0].numel() for x in masks)

    def _start(self, event: Called) -> _Pairs | None:
        name, result = event.name, event.outputs[0]
        if any(x.is_nested or x.layout is not torch.strided for x in event.inputs):
            return None
        if name in _LOG_PROBS:
            return self._start_at_log_prob(event)
        if name not in _LOSSES and any(x.numel() >= result.numel() for x in event.inputs):
            return None
        for one, other in itertools.combinations(event.inputs[: 3 if name == "where" else 2], 2):
            column, row = (one, other) if one.ndim >= other.ndim else (other, one)
            if row.ndim == 0 or row.numel() < _FEWEST_SAMPLES or column.shape == row.shape:
                continue
            trained = [x for x in (column, row) if x.requires_grad]
            is_explicit, is_alike = has_new_dimension(column), column.numel() == row.numel()
            if is_alike and _is_pairwise(name, column, row):
                if (node := node_of(result)) is not None:
                    node.metadata[_PAIRWISE] = True
            elif (
                row.ndim == 1 and not is_alike and column.shape[1:] == (1,) and len(self.unlike) < _MOST_LINES
            ):
                self.unlike.add((event.line(), len(row)))
            elif _is_mistaken(name, column, row, result):
                line = event.line()
                shapes = tuple(column.shape), tuple(row.shape)
                is_explicit &= name not in _LOSSES
                is_product = name in _PRODUCTS and bool(trained)
                return _Pairs(line, shapes, next(self._order), is_explicit, name in _LOSSES, is_product)
        return None

    def _start_at_log_prob(self, event: Called) -> _Pairs | None:
        """A distribution expands its parameters and the values first, each along the other's samples."""
        scores, values = event.inputs[:2]
        if scores.ndim < 2 or not scores.shape[0] == scores.shape[1] >= _FEWEST_SAMPLES:
            return None
        repeats = [tuple(stride == 0 for stride in x.stride()[:2]) for x in (scores, values)]
        if sorted(repeats) != [(False, True), (True, False)]:
            return None
        size = len(scores)
        if event.name == "gather" and len(values.unique()) == size:
            return None  # Every class is scored, for every sample.
        return _Pairs(event.line(), ((size, 1), (size,)), next(self._order), False, is_product=True)


def _is_pairwise(name: str, column: Tensor, row: Tensor) -> bool:
    """For operands of one size: whether they are paired on purpose."""
    if are_equal(column, row):
        return True
    if name in _LOSSES or not column.requires_grad:
        return False
    if row.requires_grad and has_new_dimension(column):
        return True
    return name in _SUMS and (is_unsqueezed(column) or (row.requires_grad and are_scored_alike(column, row)))


def _is_mistaken(name: str, column: Tensor, row: Tensor, result: Tensor) -> bool:
    """Whether they hold values for the same samples, along different dimensions."""
    # (B, T, 1) against (B, T) broadcasts when B == T.
    is_shifted = name in _LOSSES and result.numel() == 1 and column.shape == (*row.shape, 1)
    if not (is_shifted or is_misaligned(column, row)):
        return False
    prediction, other = (column, row) if column.requires_grad else (row, column)
    if prediction.requires_grad and not other.requires_grad and is_table(other, prediction):
        return False
    return name in _LOSSES or may_be_samples(name in _SUMS, column, row)


def _after(event: Called, known: list[_Pairs | None]) -> _Pairs | None:
    """What the call makes of the pairs among its inputs. None if no per-sample loss would make that call."""
    name, result = event.name, event.outputs[0]
    all_pairs = [pairs for pairs in known if pairs is not None]
    first = min(all_pairs, key=lambda pairs: pairs.order)
    flags = ("is_error", "is_product", "is_ratio", "is_compared", "is_weighted")
    state: dict[str, Any] = {flag: any(getattr(pairs, flag) for pairs in all_pairs) for flag in flags}
    others = [x for x, pairs in zip(event.inputs, known, strict=True) if pairs is None and x.numel() > 1]
    others = [x for x in others if not (name == "where" and x.dtype is torch.bool)]
    if name not in _KEEPING and any(x.numel() > torch.Size(first.shapes[1]).numel() for x in others):
        return None  # It meets a true matrix.
    meets_prediction = any(x.requires_grad and not x.is_leaf for x in others)
    if len(all_pairs) > 1 and state["is_error"] and state["is_weighted"] and name not in _PRODUCTS:
        return None  # Each side of zero has weights of its own, as in a quantile or expectile loss.
    state["is_compared"] |= meets_prediction and (name in _SUMS or name in _LOSSES)
    if name == "mul" and len(event.inputs) == 2 and event.inputs[0] is event.inputs[1]:
        name = "square"
    if name in _SUMS and result.requires_grad and not (state["is_error"] or state["is_product"]):
        if any(isinstance(x, (int, float)) and abs(x) >= _SMALLEST_MARGIN for x in event.args):
            return None  # A margin between two scores.
    elif name in ("div", "divide") and state["is_error"] and known[0] is None:
        return None  # A kernel.
    elif name == "sqrt" and state["is_error"] and not first.is_explicit:
        pass  # A smooth absolute error.
    elif name == "log" and nodes.kind_of(node_of(event.inputs[0])) == "Cosh":
        pass
    elif name in _LOSSES or name in _ERRORS or (name in _NORMS and result.numel() == 1):
        # Without a comparison, a product is a model of its own, such as a line for each candidate slope.
        if (state["is_product"] and not state["is_compared"]) or (name == "abs" and first.is_explicit):
            return None
        state["is_error"], state["is_weighted"] = True, False
    elif name in _PRODUCTS:
        has_factor = bool(others) or len(all_pairs) > 1
        state["is_weighted"] |= bool(others) and not meets_prediction
        state["is_product"] |= meets_prediction or (state["is_ratio"] and has_factor)
    elif name == "exp" and not state["is_error"]:
        state["is_ratio"] = True
    elif name in _HINGES:
        bounds = [x for x in (*event.args[1:], *event.kwargs.values()) if x is not None]
        is_two_sided = name in ("clamp", "clip") and len(bounds) == 2
        if not (is_two_sided or (state["is_product"] and not state["is_error"])):
            return None
    elif name in _CHOICES:
        if len(event.inputs) < 2 or (name != "where" and len(all_pairs) < 2 and not others):
            return None  # Along a dimension, or against a constant.
    elif name in _REDUCTIONS:
        if result.numel() > 1 and not (state["is_error"] or state["is_product"]):
            return None
    elif name not in _KEEPING and name not in _SUMS:
        return None
    return dataclasses.replace(first, **state)


def _described(pairs: _Pairs, loss_line: Line) -> Suspicion:
    (column, row), size = pairs.shapes, pairs.shapes[1][0]
    where = "" if loss_line == pairs.line else f" on {loss_line.seen_from(pairs.line)}"
    message = (
        f"A tensor of shape {column} meets one of shape {row}, and they broadcast to "
        f"{tuple(torch.broadcast_shapes(column, row))}. The loss{where} then pairs each of the {size:,} samples "
        "with all the others, so {names} learn only from the batch's average."
    )
    dim = next((i for i, (a, b) in enumerate(zip(column, row, strict=False)) if a != b), len(row))
    return Suspicion(
        pairs.line, pairs.line, message, _FIX.format(dim=dim, column=column), _is_whole_loss, size
    )


def _is_whole_loss(vertex: Vertex) -> bool:
    """Not a statistic that the model uses, nor one term of a distance between two sets of samples."""
    later = list(toward_loss(vertex))
    if not all(x.is_scalar or x.node is None or x.kind in nodes.LINEAR for x in later):
        return False
    waiting, seen = list(later), set(later)
    for one in waiting:
        if one.kind in ("Cdist", "Pdist", "Sort") or (
            one.node is not None and _PAIRWISE in one.node.metadata
        ):
            return False
        waiting += (new := {x for x in one.producers if x is not None} - seen)
        seen |= new
    return True
