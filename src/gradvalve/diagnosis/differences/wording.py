"""What to tell the user about each cause of a wrong gradient."""

import inspect
from typing import Any

from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.differences.functions import Kind, Verdict
from gradvalve.diagnosis.differences.narrowing import Culprit
from gradvalve.diagnosis.findings import Line

_DERIVE = (
    "Let autograd differentiate the forward code, without the Function, or make backward return the arriving gradient "
    "times the derivative of forward, for each input in the order of forward's arguments."
)
# For each cause: what happened, and the fix.
_TEXTS = {
    "hook": (
        "A hook changes the gradient here, so that it is no longer the derivative of the loss.",
        "Return None from the hook, and leave its argument as it is. If the change is meant, write it as "
        "x = gv.hook(function, x), which this check looks past.",
    ),
    "checkpoint": (
        "This checkpoint computes other values in the backward pass than it did in the forward pass.",
        "Keep preserve_rng_state=True. Draw from your own generators, and change any state, outside the checkpointed "
        "function, and pass the results in as arguments.",
    ),
    "reentrant": (
        "No input of this reentrant checkpoint requires grad, so the weights inside it get no gradient.",
        "Pass use_reentrant=False.",
    ),
    "branch": (
        "At the present weights, {name} takes a branch whose slope is not that of the loss all around them.",
        "Give the branch for the singular point the same slope as the other, by the first terms of its series "
        "and not a constant.",
    ),
    "cut": (
        "{name} takes a value out of the graph, and the loss still depends on it{where}.",
        "Keep it a tensor with its graph: torch.stack in place of torch.tensor, no item() or tolist(), and "
        "create_graph=True in autograd.grad. If it is meant to be a constant, call detach() on the tensor.",
    ),
    "edit": (
        "This writes to a tensor without autograd's knowledge, so the backward pass of {name}{where} does not match "
        "the values that the loss was computed from.",
        "Make a new tensor with an ordinary operation, as in y = y * 2, in place of writing through .data or numpy().",
    ),
    "derivative": (
        "The derivative that is taken here is differentiated again, and that second derivative is wrong.",
        "In a custom backward on the way, compute from the inputs in ctx.saved_tensors with ordinary operations. "
        "A value that forward has computed and kept on ctx has no graph.",
    ),
    "operation": (
        "The backward pass of {name} is not the derivative of its forward pass at these values.",
        "Write it with other operations that are smooth here. For a custom operator, correct its backward formula.",
    ),
}


def backward_line(function: Any, frames: UserFrames) -> Line | None:
    """Where its `backward` is written, if that is in the user's code."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    file = code and frames.own_file(code)
    return Line(file, code.co_firstlineno) if code and file else None


def of_function(function: Any, verdict: Verdict | None, line: Line, frames: UserFrames) -> tuple[str, str]:
    """The message and the fix for a Function that is applied at `line`."""
    written = backward_line(function, frames)
    message = f"{function.__name__}.backward" + (f" ({written.seen_from(line)})" if written else "")
    message += " is not the derivative of its forward"
    if verdict is None or verdict.kind is Kind.RIGHT or verdict.kind is Kind.UNKNOWN:
        return message + ".", _DERIVE
    if verdict.kind is not Kind.WRONG:
        meant = "If the difference is meant, gv.hook and gv.straight_through make it in a way that this check honours."
        return f"{message}. That may be meant, since {verdict.reason}.", f"{_DERIVE} {meant}"
    message += f" with respect to argument {verdict.position + 1}: {verdict.reason}."
    if verdict.ignores_gradient:
        return (
            message,
            "Multiply what backward returns by the gradient that it is given, as the chain rule asks.",
        )
    return message, _DERIVE


def of_culprit(culprit: Culprit) -> tuple[str, str]:
    is_derivative = (culprit.cause, culprit.name) == ("operation", "autograd.grad")
    message, fix = _TEXTS["derivative" if is_derivative else culprit.cause]
    is_elsewhere = culprit.seen_at not in (None, culprit.line)
    where = f" at {culprit.seen_at.seen_from(culprit.line)}" if culprit.seen_at and is_elsewhere else ""
    return message.format(name=culprit.name, where=where), fix
