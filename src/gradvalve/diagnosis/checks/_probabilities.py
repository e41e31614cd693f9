"""Notices a loss that is given the wrong one of logits, probabilities and log-probabilities."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import LINEAR, MOVES, SOFTMAXES, Node
from gradvalve._torch.tensors import node_of
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Called
from gradvalve.diagnosis.capture.graph import SEED, Vertex, call_of, toward_loss
from gradvalve.diagnosis.capture.library_lines import CallingLine
from gradvalve.diagnosis.checks._suspicion import Suspicion
from gradvalve.diagnosis.findings import Line

# The calls that take logits, each with the function that it applies to them.
_TAKE_LOGITS = dict.fromkeys(("cross_entropy", "log_softmax", "softmax", "logsumexp"), "softmax")
_TAKE_LOGITS |= dict.fromkeys(("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"), "sigmoid")
_TAKE_LOGITS |= dict.fromkeys(("log_sigmoid", "sigmoid"), "sigmoid")
NAMES = frozenset({*_TAKE_LOGITS, "nll_loss", "kl_div"})

_KEEP_RANGE = MOVES | nodes.CLAMPS | {"NativeDropout", "MaskedFill", "Mean"}
_WITH_CONSTANT = frozenset({"Add", "Mul", "Div"})
_LAYERS = frozenset({"Addmm", "Mm", "Convolution", "Linear", "Relu"})
_LOG_LOSSES = frozenset({"Log", "Log1p", "Xlogy", "NllLoss", "NllLoss2D"}) | nodes.LOSSES
_LONGEST_WALK = 256
_ROWS = 64  # Only this many are read.


class _Source(NamedTuple):
    """The operation that computed a tensor's values, before views, casts, dropout and the like."""

    node: Node
    kind: str
    is_rescaled: bool  # Whether a constant has been added or multiplied since.

    @property
    def function(self) -> str | None:
        return "softmax" if self.kind in SOFTMAXES else "sigmoid" if self.kind == "Sigmoid" else None


def suspicion_of(event: Called) -> Suspicion | None:
    """For a call in NAMES."""
    given = event.kwargs.get("input", event.inputs[0])
    source = _source_of(node_of(given))
    if source is None or given.is_nested or (data := measure.values(given)) is None:
        return None
    judge = _given_as_logits if event.name in _TAKE_LOGITS else _given_as_log_probabilities
    return undispatched(lambda data: judge(event, source, data), data)


def _given_as_logits(event: Called, source: _Source, data: Tensor) -> Suspicion | None:
    name, second, first = event.name, _TAKE_LOGITS[event.name], source.function
    if first is not None and not _are_probabilities(source, data):
        return None  # A gate, or a soft cap such as 30 * sigmoid(x).
    if first is None and second == "softmax" and _is_softmax_by_hand(source, data, _class_dim(event, data)):
        first = "softmax"
    # A softmax of sigmoids, or the reverse, is a way to build a gate.
    if first is None or (name in ("softmax", "sigmoid", "log_sigmoid") and first != second):
        return None
    tests = {"softmax": _feeds_a_log, "sigmoid": _meets_labels, "logsumexp": _normalises}
    who = "This call" if name == "logsumexp" else name
    message = (
        f"{who} takes logits and applies a {second}, but it is given the probabilities from "
        f"{_place(event, source, first)}. As logits they lie between 0 and 1, so the model can never be "
        "confident, and the gradient of {names} fades where it is most wrong."
    )
    fix = f"Pass the logits: remove the first {first}, and apply it only where you need probabilities."
    if name == "logsumexp":
        fix += " A distribution also takes them as probs=."
    return Suspicion(event.line(), _line_of(event, source), message, fix, tests.get(name, lambda _: True))


def _given_as_log_probabilities(event: Called, source: _Source, data: Tensor) -> Suspicion | None:
    name, test = event.name, _is_a_term
    if source.function is not None and _are_probabilities(source, data):
        what = f"the probabilities from {_place(event, source, source.function)}"
        fix = f"Write log_softmax in place of that {source.function}."
    elif source.kind in _LAYERS and data.amax() > 0:
        what, fix = (
            "raw scores, which can lower it without limit",
            "Apply F.log_softmax(x, dim) to them first.",
        )
        if name == "nll_loss":
            test, fix = _is_the_only_term, "Write F.cross_entropy in its place, which takes raw scores."
    elif name == "nll_loss" and (softmax := _softmax_across_samples(event, source, data)):
        what = f"those of {_place(event, softmax, 'softmax')}, which runs along another dimension than the classes"
        fix = "Give that softmax the dimension of the classes: dim=-1 for scores of shape (batch, classes)."
    else:
        return None
    message = f"{name} takes log-probabilities of the classes, but it is given {what}. So {{names}} follow "
    message += "the gradient of another loss."
    return Suspicion(event.line(), _line_of(event, source), message, fix, test)


def _source_of(node: Node | None) -> _Source | None:
    """None if there is no one kind of source, as after a concatenation of unlike tensors."""
    waiting, found, is_rescaled = [node], [], False
    for node in waiting:
        if node is None or len(waiting) > _LONGEST_WALK:
            return None
        kind, info = nodes.kind_of(node), nodes.info_of(node)
        sources = [source for source, _ in nodes.hold_sources(node)]
        variables = [source for source in sources if source is not None]
        if kind in nodes.JOINS:
            waiting += sources
        elif kind in _KEEP_RANGE or (info is not None and info.is_hook and len(variables) == 1):
            waiting.append(sources[0])
        elif kind in _WITH_CONSTANT and len(variables) == 1 and (kind != "Div" or sources[0] is not None):
            is_rescaled |= (call := call_of(node)) is None or "dropout" not in call.name
            waiting += variables
        else:
            found.append(node)
    kinds = set(map(nodes.kind_of, found))
    return _Source(found[0], kinds.pop(), is_rescaled) if len(kinds) == 1 else None


def _line_of(event: Called, source: _Source) -> Line:
    return event.line() if (call := call_of(source.node)) is None else call.stack[0]


def _place(event: Called, source: _Source, function: str) -> str:
    if (call := call_of(source.node)) is None:
        return f"a {function}"
    line = call.stack[0]
    module = f" in {line.module}," if isinstance(line, CallingLine) and line.module else ""
    return f"the {function}{module} on {line.seen_from(event.line())}"


def _class_dim(event: Called, data: Tensor) -> int | None:
    if event.name in ("cross_entropy", "nll_loss"):
        return min(1, data.ndim - 1)
    dim = event.kwargs.get("dim", event.args[1] if len(event.args) > 1 else None)
    return dim if isinstance(dim, int) else None


def _are_probabilities(source: _Source, data: Tensor) -> bool:
    """For the result of a softmax or sigmoid. A softmax may have been scaled down since, as by a temperature."""
    if not source.is_rescaled:
        return True
    if source.function == "sigmoid" or not (shape := nodes.result_shape(source.node)):
        return False
    classes = shape[nodes.saved_dim(source.node) or 0]
    return bool(data.amin() >= 0 and data.float().mean() * classes <= 1.05)


def _rows(data: Tensor, dim: int) -> Tensor:
    """Some of its vectors along `dim`, as a matrix."""
    data = data.movedim(dim, -1)
    while data.ndim > 2:
        data = data[0] if data[0].numel() >= _ROWS * data.shape[-1] else data[:_ROWS].flatten(0, 1)
    return data.reshape(-1, data.shape[-1])[:_ROWS]


def _is_softmax_by_hand(source: _Source, data: Tensor, dim: int | None) -> bool:
    """Whether the values are distributions, and not by chance or by their initialisation."""
    if dim is None or not data.ndim or source.kind in (nodes.LEAF, "Addmm", "Convolution", "LogSoftmax"):
        return False
    rows = _rows(data, dim)
    if not 0 <= rows.amin() < rows.amax() or rows.shape[1] < 2:
        return False
    error = (rows.float().sum(1) - 1).abs().amax().item()
    has_enough = len(rows) >= 4 or source.kind in ("Div", "Exp")
    return has_enough and error < max(1e-4, 2 * torch.finfo(data.dtype).eps)


def _softmax_across_samples(event: Called, source: _Source, data: Tensor) -> _Source | None:
    """The softmax that made these log-probabilities, if they do not add up to 1 over the classes."""
    found = _source_of(nodes.hold_sources(source.node)[0][0]) if source.kind == "Log" else source
    if found is None or found.kind not in (SOFTMAXES if source.kind == "Log" else ("LogSoftmax",)):
        return None
    shape, dim = nodes.result_shape(found.node), nodes.saved_dim(found.node)
    if source.is_rescaled or data.ndim < 2 or math.prod(shape) != data.numel() or dim is None:
        return None
    target = event.inputs[1] if len(event.inputs) > 1 else data
    # A contrastive loss matches the columns of a square matrix to its rows as well.
    if data.shape[0] == data.shape[1] and len(target.unique()) == target.numel():
        return None
    if shape[dim] == data.shape[1] and shape != data.shape:
        return None  # It may be over the classes, some of which have been masked since.
    is_other_dim = shape != data.shape or dim % data.ndim != 1
    return found if is_other_dim and _rows(data, 1).float().logsumexp(1).abs().amax() > 0.1 else None


def _first_uses(vertex: Vertex, passes: Callable[[Vertex], bool]) -> list[Vertex]:
    """The consumers, looking past those that `passes`."""
    waiting, seen = [vertex], {}
    for one in waiting:
        for consumer, _ in one.consumers:
            if consumer not in seen:
                seen[consumer] = is_passed = passes(consumer)
                waiting += [consumer] * is_passed
    return [consumer for consumer, is_passed in seen.items() if not is_passed]


def _variables(vertex: Vertex) -> int:
    return sum(producer is not None for producer in vertex.producers)


def _feeds_a_log(vertex: Vertex) -> bool:
    """Whether the result is taken as probabilities by a loss, and is not a weight inside the model."""

    def passes(one: Vertex) -> bool:  # Categorical divides its probabilities by their sum, and clamps them.
        return (
            one.kind in _KEEP_RANGE
            or one.kind in ("Div", "Sum")
            or (one.kind == "Add" and _variables(one) == 1)
        )

    return any(use.kind in _LOG_LOSSES for use in _first_uses(vertex, passes))


def _meets_labels(vertex: Vertex) -> bool:
    """In a log-likelihood, or in a sum of products with them, as for a Dice loss."""
    products = (x for x in _first_uses(vertex, lambda one: one.kind in MOVES) if x.kind == "Mul")
    overlaps = (x for x in products if _variables(x) == 1 and all(y.kind == "Sum" for y, _ in x.consumers))
    is_summed = any(x.kind == "Sum" for x in _first_uses(vertex, lambda one: one.kind in MOVES))
    return _feeds_a_log(vertex) or (is_summed and any(overlaps))


def _normalises(vertex: Vertex) -> bool:
    """Whether a logsumexp is subtracted from scores or they from it, and so is not a smooth maximum."""
    uses = _first_uses(vertex, lambda one: one.kind in MOVES)
    return any(use.kind == "Sub" and _variables(use) == 2 for use in uses)


def _is_a_term(vertex: Vertex) -> bool:
    """Whether the result is only added to the loss. `nll_loss` also serves to pick each sample's own class."""
    adding = LINEAR - {"Neg", "Sub"} | {SEED}
    return all(x.kind in adding or (x.kind in ("Mul", "Div") and x.is_scalar) for x in toward_loss(vertex))


def _is_the_only_term(vertex: Vertex) -> bool:
    """And no other term, such as a logsumexp, is computed from the same scores."""
    producer = vertex.producers[0]
    while producer is not None and len(producer.consumers) == 1 and producer.kind not in _LAYERS:
        producer = next(filter(None, producer.producers), None)
    return producer is not None and len(producer.consumers) == 1 and _is_a_term(vertex)
