"""`gv.doctor`, which loads the diagnosis only when it is called."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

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


def prepare() -> None:
    """Raises if the doctor cannot run on this PyTorch. It comes before the diagnosis is imported."""
    features.DOCTOR.require()
    # A self-check that ran later would be taken for a part of the user's run.
    for feature in features.ALL:
        if feature.has_check:
            feature.problem()
