"""What the two halves of `suspect-loss` share: a fault seen in the forward pass, which the backward pass confirms."""

from collections.abc import Callable
from typing import NamedTuple

from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.findings import Line


class Suspicion(NamedTuple):
    """It is kept in the metadata of the call's autograd node, so a metric that no pass reaches is never judged."""

    line: Line
    cause: Line  # Where the fix goes. One softmax is one cause, however many losses it feeds.
    message: str
    fix: str
    is_confirmed: Callable[[Vertex], bool]  # By what the graph does with the call's result.
    samples: int = 0  # For a broadcast, the length of each side.
