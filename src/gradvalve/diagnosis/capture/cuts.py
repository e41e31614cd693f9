"""The calls that take a value out of the autograd graph, and the records of where such a value comes back into it."""

import dataclasses
import enum
from typing import NamedTuple

from gradvalve._torch.nodes import Node
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line

NO_GRAD, NOT_DIFFERENTIABLE, COPY, RETURNS_NONE = "no_grad", "not differentiable", "copy", "returns None"
SAMPLE = "sample"  # A draw from a continuous distribution, which could have been reparametrised.
DERIVATIVE = "derivative"  # `autograd.grad` without create_graph.
FLAT = "flat"  # It makes a node, whose derivative is zero.
DISCRETE = (NOT_DIFFERENTIABLE, FLAT)
# These turn a tensor into Python numbers or an array.
ESCAPES = {"item", "tolist", "numpy", "float", "int", "index", "array", "complex"}
_USES = "gradvalve.uses"


class Cut(NamedTuple):
    """A call whose result depends on a weight but passes it no gradient. `how` is NO_GRAD, COPY or the like."""

    line: Line
    operation: str
    how: str


Cuts = list[tuple[Cut, list[Weight]]]  # Each with the weights that it cuts off.


@dataclasses.dataclass(eq=False)
class CutValue:
    """What one line has cut off between two backward passes, and the signs that the script meant to."""

    cut: Cut
    order: int
    weights: int = 0  # As a bit set.
    size: int = 0  # The number of its elements.
    is_of_activations: bool = False  # Whether the call took the results of other calls, and not only leaves.
    is_input_derivative: bool = False  # With respect to tensors that depend on no weight.
    is_scored: bool = False  # Whether its log-probability is multiplied by a reward, as in REINFORCE.
    is_exported: bool = False  # Whether it was itself detached or taken out of PyTorch, as an action is.
    is_model_input: bool = False  # Whether it went into any layer, as an adversarial example does.


class Route(enum.IntFlag):
    """What has happened to a cut value on its way to a tensor."""

    DIRECT = 0
    DETACHED = 1  # It has been cut a second time.
    SCORED = 2  # A sample has been combined with the parameters of its distribution.
    BENT = 4  # It has gone through a nonlinear function.
    ENTERED = 8  # Other weights have been applied to it.


class Role(enum.Enum):
    """What an autograd node does with something that has no gradient."""

    DATA = enum.auto()  # Its result depends on data, and not only on weights.
    TARGET = enum.auto()  # It combines activations with data: labels, rewards, masks.
    SOURCE = enum.auto()  # A sample was drawn with its result as a parameter.
    SLICED = enum.auto()  # Some features of its result were cut.
    DRAW = enum.auto()  # It is a reparametrised sample.
    TERM = enum.auto()  # It adds a cut value, one number in all or for each example.
    SIDE_TERM = enum.auto()  # It adds a term that other weights have computed from a cut value.
    OPERAND = enum.auto()  # It takes a cut value in any other way.
    RESIDUAL = enum.auto()  # It compares a derivative with results of the same weights.
    LAYER = enum.auto()  # It applies other weights to a cut value.


class Use(NamedTuple):
    role: Role
    values: tuple[CutValue, ...] = ()  # The likeliest culprit first.
    weights: int = 0  # For a LAYER, those that it has no path to. For others, those that it has.
    summands: int = 0  # For a TERM, as in `Trace`.
    is_subtracted: bool = False
    is_zero: bool = False


def record(node: Node, use: Use) -> None:
    node.metadata.setdefault(_USES, []).append(use)


def uses_of(node: Node | None) -> list[Use]:
    return [] if node is None else node.metadata.get(_USES, [])
