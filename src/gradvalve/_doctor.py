"""`gv.doctor` and `gv.check_gradients`, which load the diagnosis only when they are called."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

from gradvalve import interrupts
from gradvalve._torch import features

if TYPE_CHECKING:
    from gradvalve.diagnosis import Report


def doctor() -> "AbstractContextManager[Report]":
    """Watches the forward passes, backward passes and steps in a block, and names the lines that break them.

    The block computes the same numbers as without it. `report.findings` lists the causes; printing the
    report, or leaving it as the last value of a notebook cell, explains them.

    >>> weight = torch.tensor(0.96, requires_grad=True)
    >>> with gv.doctor() as report:
    ...     (weight.clamp(4, 6) - 5).square().backward()
    >>> [finding.kind for finding in report.findings]
    ['dead-gradient']
    """
    prepare()
    from gradvalve.diagnosis import watched_block

    return interrupts.Block(watched_block)


def check_gradients(
    loss_fn: Callable[[], Tensor], params: Module | Tensor | Iterable[Any] | Mapping[Any, Any]
) -> "Report":
    """Compares the gradient with finite differences at the present weights, and names the line where they part.

    It repeats random draws, holds fixed what `detach`, `no_grad` and `stop_gradient` hold fixed, honours
    gradvalve's surrogates and looks past its rules. It computes in float64 where the code allows, and says if the
    precision is too low to tell. Weights, buffers, `.grad` and random streams are left as they were.

    Args:
        loss_fn: Takes no arguments and computes the loss, a single real number. It is called many times.
        params: A module, a tensor, or an iterable or dict of these.

    >>> weight = torch.tensor([0.5, 2.0], requires_grad=True)
    >>> gv.check_gradients(lambda: weight.sin().sum(), weight).clean
    True
    >>> report = gv.check_gradients(lambda: weight.sum() * weight[0].item(), weight)
    >>> [finding.kind for finding in report.findings]
    ['wrong-gradient']
    """
    prepare()
    from gradvalve.diagnosis import gradient_check

    return gradient_check.check(loss_fn, params)


def prepare() -> None:
    """Raises if the doctor cannot run on this PyTorch. It comes before the diagnosis is imported."""
    features.DOCTOR.require()
    # A self-check that ran later would be taken for a part of the user's run.
    for feature in features.ALL:
        if feature.has_check:
            feature.problem()
