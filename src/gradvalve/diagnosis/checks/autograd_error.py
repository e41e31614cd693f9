"""`autograd-error`: autograd has ended the script with an error whose cause is on a line that can be named."""

from collections.abc import Iterator

from gradvalve.diagnosis.capture.events import Run, ScriptRaised
from gradvalve.diagnosis.capture.failures import AutogradFailed, Misuse, Overwritten
from gradvalve.diagnosis.capture.old_graphs import OldGraph, Reuse
from gradvalve.diagnosis.capture.writes import STEP
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._checkpoint_advice import cause_and_fix
from gradvalve.diagnosis.findings import Finding, Line

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "ior": "|", "iand": "&", "ixor": "^"}
_NOT_RETAIN = "retain_graph=True is no cure: the old graph holds weights that a step overwrites."
_NOT_REENTRANT = "Pass use_reentrant=False to checkpoint."

# In these, {x} is the tensor, {earlier} the line of the earlier backward pass, and {now} that of the failed one.
_REUSES = {
    Reuse.STATE: (
        "This line carries {x} into the next step with its graph, so the backward pass on {now} runs on into the "
        "step before, whose graph has been used.",
        "Detach it between steps: {name} = {name}.detach(), for each part if it is a tuple. If it is kept in a "
        f"list, empty that after each backward pass. {_NOT_RETAIN}",
    ),
    Reuse.SUM: (
        "This line adds in the loss of an earlier step, whose graph the backward pass on {earlier} has used.",
        f"Start the sum anew after each backward pass. For a running total to print, add loss.item(). {_NOT_RETAIN}",
    ),
    Reuse.COMPUTED_ONCE: (
        "This line computes {x} from {{names}} once, but the backward pass on {now} goes through it again and again.",
        "Compute it inside the loop, so that it follows the weights. If it is meant as a fixed target or input, "
        f"compute it under torch.no_grad(). {_NOT_RETAIN}",
    ),
    Reuse.FIRST_USE: (
        "This line uses {x} with its graph, so the backward pass on {earlier} goes on into {{names}}, which another "
        "optimizer trains, and frees the graph that the one on {now} needs.",
        "Use {name}.detach() in the first loss. retain_graph=True would add that loss's gradient to these weights; "
        "if that is meant, add the two losses and call backward() once.",
    ),
    Reuse.SECOND_USE: (
        "This line uses {x} with its graph, which the backward pass on {earlier} has freed. An optimizer has changed "
        "{{names}} since.",
        f"Use {{name}}.detach() here. If this loss is to train those weights too, compute it anew. {_NOT_RETAIN}",
    ),
    Reuse.TWO_LOSSES: (
        "This backward pass frees a graph that the one on {now} goes through too.",
        "Add the losses and call backward() once, before any step. If they are for different networks, give each a "
        "forward pass of its own, and detach the other network's output in it.",
    ),
    Reuse.AFTER_GRAD: (
        "This call of autograd.grad frees a graph that the backward pass on {now} goes through too.",
        "Pass create_graph=True if its result goes into a loss, and retain_graph=True if it does not.",
    ),
}

# By a phrase of PyTorch's error.
_MISUSES = {
    "leaf Variable that requires grad is being used in an in-place": (
        "This line writes into a tensor that requires a gradient, or into a view of one, while autograd records.",
        "To change the weight itself, do it under `with torch.no_grad():`. To compute from it, write into a clone().",
    ),
    "is a view and is being modified inplace": (
        "This line writes into a view that autograd cannot follow a write to, such as a part from chunk or split.",
        "Compute a new tensor (x = x + y, inplace=False), or clone() the view first.",
    ),
    "another view of its base has been modified": (
        "This line writes into a tensor whose parts, as from chunk or split, are used afterwards.",
        "Compute a new tensor (x = x + y, inplace=False), or clone() the tensor first.",
    ),
    "created only for scalar outputs": (
        "This line differentiates a tensor of several elements.",
        "Reduce the loss to one number first: loss.mean().backward().",
    ),
    "Inference tensors cannot be saved": (
        "This line trains on a tensor that was made under torch.inference_mode().",
        "Make it under torch.no_grad() instead, or clone() it first.",
    ),
    "to not have been used in the graph": (
        "The output was not computed from one of these inputs. A slice or reshape that is made later is a new tensor.",
        "Differentiate by the very tensor that went into the forward pass, and slice the result.",
    ),
    "returned an incorrect number of gradients": (
        "The backward method of this Function does not return one value for each argument of its forward method.",
        "Return a gradient for each argument, in order, with None for those that need none.",
    ),
    "returned an invalid gradient": (
        "The backward method of this Function returns a gradient that does not have the shape of its input.",
        "Return the gradients in the order of the arguments, each in the shape of its argument.",
    ),
    "use_reentrant": (
        "A reentrant checkpoint does not work with autograd.grad or with `inputs`.",
        _NOT_REENTRANT,
    ),
    "through the graph a second time": (
        "This reentrant checkpoint uses a tensor with a graph that is not among its arguments, and frees that graph.",
        _NOT_REENTRANT,
    ),
}


class AutogradError(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By the line to blame, with the error's text. The error itself would keep the script's frames alive.
        self._failures: dict[Line, tuple[str, Finding]] = {}
        self._fatal: set[str] = set()

    def on_failure(self, event: AutogradFailed) -> None:
        if (explained := _explained(event)) is not None:
            line, message, fix = explained
            self._failures.pop(line, None)  # The latest goes last.
            finding = self.finding("autograd-error", line, self.run.step, event.weights, message, fix)
            self._failures[line] = str(event.error), finding

    def on_script_raised(self, event: ScriptRaised) -> None:
        error: BaseException | None = event.error
        while (
            error is not None and str(error) not in self._fatal
        ):  # A trainer may raise its own error from it.
            self._fatal.add(str(error))
            error = error.__cause__

    def conclude(self) -> Iterator[Finding | str]:
        fatal = [finding for text, finding in self._failures.values() if text in self._fatal][-1:]
        yield from fatal
        for _, finding in self._failures.values():
            if finding not in fatal:
                place = Line(finding.file, finding.line)
                yield f"The script caught an error of autograd's that comes from {place}. {finding.message}"


def _explained(event: AutogradFailed) -> tuple[Line, str, str] | None:
    """The line to blame, the message and the fix."""
    cause = event.cause
    if isinstance(cause, Overwritten):
        return _explained_write(cause, event.line)
    if isinstance(cause, OldGraph):
        words = {"earlier": cause.earlier.seen_from(cause.line), "now": event.line.seen_from(cause.line)}
        words |= {"x": f"`{cause.variable}`" if cause.variable else "a tensor", "name": cause.variable or "x"}
        message, fix = _REUSES[cause.how]
        return cause.line, message.format(**words), fix.format(**words)
    if isinstance(cause, Misuse):
        text = str(event.error)
        return next(((cause.line, *advice) for phrase, advice in _MISUSES.items() if phrase in text), None)
    why, fix = cause_and_fix(cause.randomness)
    return cause.line, f"This checkpoint's second run saves other tensors than its first. {why}", fix


def _explained_write(cause: Overwritten, raised_at: Line) -> tuple[Line, str, str] | None:
    write, saved_by, saved_at = cause
    if write is None:
        if saved_at is None:
            return None
        message = (
            f"{saved_by} saves a tensor for the backward pass on {raised_at.seen_from(saved_at)}, and a later call "
            "changes it from the inside, as an embedding with max_norm does its weight."
        )
        return saved_at, message, "Give this line a clone() of the tensor."
    where = "" if saved_at is None else f" on {saved_at.seen_from(write.line)}"
    needed = f"that {saved_by}{where} has saved for the backward pass on {raised_at.seen_from(write.line)}"
    if write.name == STEP:
        fix = (
            "Run the forward pass for that loss again after this step. If the loss is not meant to train these "
            "weights or any before them, detach their output; if it is, step only after the last backward pass."
        )
        return write.line, f"This step changes a weight {needed}.", fix
    message = f"This line overwrites a tensor {needed}."
    if not write.is_recorded and write.name not in _OPERATORS:
        fix = "Move this update after backward(), or use a clone() of the tensor in the forward pass."
    elif write.name == "setitem":
        fix = "Write into a copy (x = x.clone() before this line), or collect the parts in a list and torch.stack them."
    elif sign := _OPERATORS.get(write.name):
        fix = f"Make a new tensor: x = x {sign} y, in place of x {sign}= y."
        fix += (
            "" if write.is_recorded else " If it is a weight or a buffer, move this update after backward()."
        )
    else:
        fix = f"Make a new tensor: call {write.name} without inplace=True, out= or a trailing underscore."
    return write.line, message, fix
