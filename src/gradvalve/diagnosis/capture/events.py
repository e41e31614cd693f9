"""What the capture tells the checks: events, and the facts that hold between them.

A listener must not keep an event's tensors or graph: that would keep the script's memory alive.

Once a run repeats itself, only some steps are *examined* (pace.py). `Called`, `NodeRan` and `BackwardEnded` come only
from those, and from any pass that is new in its structure or surprising in its result. The others always come.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.nodes import Gradients, Node
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.graph import ForwardCall, Graph, Vertex
from gradvalve.diagnosis.capture.lineage import Cuts
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.weights import Weight, WeightRegistry
from gradvalve.diagnosis.findings import Line


class Run:
    """Facts that the capture keeps up to date. Listeners only read them."""

    def __init__(self, weights: WeightRegistry) -> None:
        self.weights = weights
        self.step = 0  # The optimizer step that is under way. With no optimizer, each backward pass is one.
        self.first_step = 0  # The script's own number for step 0, which a report adds to each that it names.
        self.passes = 0
        self.examined_passes = 0  # Those that have ended with a `BackwardEnded`.
        self.is_examining = True  # Whether the step that is under way is examined.
        self.was_cut_short = False  # Whether the script raised, was interrupted or was stopped by `--steps`.
        self.step_calls = 0  # Of any optimizer's `step`, those that a GradScaler skipped included.
        self.has_stepped = False
        self.weights_are_nonfinite = False  # Whether a step has written a NaN or inf into them.
        self.scale: float | None = None  # What a GradScaler has multiplied the loss by.
        self.knows_scale = False  # Whether the script has called `get_scale()` since it scaled this loss.


class Called(NamedTuple):
    """After a PyTorch call of an examined step. `inputs` and `outputs` are the tensors among arguments and results."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    line: Callable[[], Line]  # Finds the user's line, which takes time.


class Overwrote(NamedTuple):
    """After a call that has written into this tensor in place."""

    name: str
    tensor: Tensor
    line: Callable[[], Line]


class FunctionApplied(NamedTuple):
    """After the `apply` of a custom autograd.Function, with grad mode on."""

    function: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    call: ForwardCall


class CallRaised(NamedTuple):
    """A forward call has raised. The script may yet catch the error."""

    name: str
    inputs: list[Tensor]
    error: Exception
    line: Line


class BackwardRaised(NamedTuple):
    """The autograd engine has raised. The script may yet catch the error."""

    roots: list[Tensor]
    error: Exception
    line: Line


class ScriptRaised(NamedTuple):
    """An error is ending the script, or the `with` block."""

    error: Exception


class PassStarting(NamedTuple):
    """A backward pass is about to add to `.grad`."""


class PassEnded(NamedTuple):
    """After each backward pass, examined or not, and after its `BackwardEnded` if it has one."""

    stack: Stack  # Of the call of `backward` or `autograd.grad`.
    loss: float | None  # Without a GradScaler's factor. None unless the pass starts from single numbers.
    norms: dict[Weight, float]  # Of this pass's own gradient for each leaf that it reached, unscaled too.
    accumulates: bool  # False for `autograd.grad`, which leaves `.grad` alone.
    is_finite: bool  # Both the loss and the gradients.
    is_inside_step: bool  # Whether a closure ran it, or an optimizer stepped from one of its hooks.
    is_hooked: bool  # Whether the script has hooks or retained gradients, by which it may see gradients.


class GradRead(NamedTuple):
    """The script's own code has computed something from this weight's `.grad`."""

    weight: Weight


class GradCleared(NamedTuple):
    """The `.grad` of these weights has been set to zero, to None, or to a tensor that replaces it."""

    line: Line
    weights: list[Weight]


class MovedByHand(NamedTuple):
    """These weights, which no optimizer has stepped, have changed since the last backward pass."""

    weights: list[Weight]


class NonLeafOptimized(NamedTuple):
    """An optimizer is about to refuse a tensor, because the call `made_by` has computed it from a weight."""

    line: Line
    made_by: ForwardCall | None


class NodeRan(NamedTuple):
    """After each node of a backward pass, with the arguments of `Node.register_hook`."""

    vertex: Vertex
    grad_inputs: Gradients
    grad_outputs: Gradients


class BackwardEnded(NamedTuple):
    graph: Graph
    is_finite: bool  # Both the loss and the gradients.
    has_bad_loss: bool
    loss_source: NanSource | None  # Where that NaN or inf came from, if it is known.
    bad_leaves: list[Vertex]  # Those with a non-finite gradient that the run trains.
    cuts: Cuts
    # `replay(respect_masks, loss_factor)` runs the pass again. It returns None if that is not possible.
    replay: Callable[[bool, float], Graph | None]


class BackwardUnseen(NamedTuple):
    """A pass ran inside a torch.func transform, where it cannot be measured."""


class LossHasNoGraph(NamedTuple):
    """PyTorch is about to refuse a call of `backward`."""

    cuts: Cuts


class BadLossTested(NamedTuple):
    """The script has called `isnan`, `item` or the like on a non-finite loss, and may skip its backward pass."""

    source: NanSource


class HookApplied(NamedTuple):
    """`gv.hook` was called on these tensors, each given as its `grad_fn` or, for a leaf, its Weight."""

    line: Line
    inputs: list[Node | Weight]


class GradClipped(NamedTuple):
    """A `clip_grad_*` function is about to run, or a `.grad` has been clamped."""

    call: str
    line: Line
    limit: float
    tensors: list[Tensor]
    weights: list[Weight]  # Of those tensors that are trainable.
    size: float = 0.0  # Of their gradients: the norm or the largest magnitude, whichever it limits.
    acts: bool = False  # Whether that exceeds the limit.
    is_copy: bool = False  # Whether it was a clamp out of place.


class Unscaled(NamedTuple):
    """A GradScaler is about to divide the gradients of these weights by `Run.scale`."""

    weights: list[Weight]


class StepSkipped(NamedTuple):
    """A GradScaler found an overflow."""

    weights: list[Weight]


class ClosureRepeated(NamedTuple):
    """An optimizer calls its closure again within one step, as LBFGS does, having used the last call's gradients."""

    line: Line  # Of the step.
    weights: list[Weight]


class Overflow(NamedTuple):
    """The NaN or inf that a step has left in the weights or in the optimizer's state."""

    weights: list[Weight]  # Those that are not finite, or else those whose state is not.
    is_in_weights: bool
    state_key: str | None  # The first entry of `optimizer.state` that is not finite.
    follows_bad_pass: bool  # Whether a backward pass since the last step was not finite.
    had_bad_gradient: bool
    gradient_source: NanSource | None  # For a gradient that the script's own code made non-finite.


class Stepped(NamedTuple):
    optimizer: Optimizer
    line: Line
    tensors: dict[Weight, Tensor]  # The weights that have a `.grad`.
    unreached: list[Weight]  # Trainable ones that no gradient has ever reached.
    had_gradient: bool  # Whether a backward pass since their last step gave one of them a nonzero gradient.
    rates: dict[Weight, float]  # All its weights, with their learning rates.
    overflow: Overflow | None
    gradient_norms: dict[Weight, float]  # Of each `.grad` as the step left it: accumulated, and clipped.
    # A sample of each one's elements before and after the step, and the norm of the difference. Empty on overflow,
    # and if the step is not examined.
    changes: dict[Weight, tuple[Tensor, Tensor, float]]
    step: int  # `Run.step` is one more if another optimizer has taken this step already.
