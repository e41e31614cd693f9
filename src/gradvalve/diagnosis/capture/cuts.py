"""The calls that take a value out of the autograd graph, and the records of where such a value comes back into it."""

import dataclasses
import enum
import functools
import operator
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gradvalve._torch.nodes import Node
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line

NO_GRAD, NOT_DIFFERENTIABLE, COPY, RETURNS_NONE = "no_grad", "not differentiable", "copy", "returns None"
SAMPLE = "sample"  # A draw from a continuous distribution, which could have been reparametrised.
DERIVATIVE = "derivative"  # `autograd.grad` without create_graph.
FLAT = "flat"  # It makes a node, whose derivative is zero.
DISCRETE = (NOT_DIFFERENTIABLE, FLAT)
# These turn a tensor into Python numbers or an array.
ESCAPES = {"item", "tolist", "numpy", "float", "int", "index", "array", "complex"}
UNKNOWN = 1  # In a set of weights, the bit for those behind a node that was made where no call was seen.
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
    sources: set[tuple[int, int]] = dataclasses.field(
        default_factory=set
    )  # Identifies the tensors that were cut.
    size: int = 0  # The number of its elements.
    is_one_example: bool = False
    is_stale: bool = False  # Whether a backward pass has ended since.
    is_of_activations: bool = False  # Whether the call took the results of other calls, and not only leaves.
    is_input_derivative: bool = False  # With respect to tensors that depend on no weight.
    has_log_prob: bool = False  # Whether a sample has been combined with the parameters of its distribution.
    is_scored: bool = False  # Whether that log-probability is multiplied by a reward, as in REINFORCE.
    is_exported: bool = False  # Whether it has left PyTorch, so that a plain number may be its reward.
    is_model_input: bool = False  # Whether it went into any layer, as an adversarial example does.


class Route(enum.IntFlag):
    """What has happened to a cut value on its way to a tensor."""

    DIRECT = 0
    DETACHED = 1  # It has been cut a second time.
    SCORED = 2  # It is a sample, and this is part of its log-probability.
    BENT = 4  # It has gone through a nonlinear function.
    ENTERED = 8  # Other weights have been applied to it.


class Noise(enum.IntEnum):
    """The stages of a reparametrised sample."""

    NONE = 0
    PLAIN = 1  # `eps`
    SCALED = 2  # `std * eps`
    DRAW = 3  # `mean + std * eps`


class Choice(enum.IntEnum):
    """Whether a tensor depends on the data only through a discrete choice, such as an argmax."""

    NONE = 0
    PURE = 1
    LOOKED_UP = 2  # The choice has picked its entries from a fixed table.


class Trace(NamedTuple):
    """What is known of one tensor of the forward pass."""

    linked: int = 0  # The trainable weights that get a gradient through this tensor, as a bit set.
    routes: Mapping[CutValue, Route] = types.MappingProxyType({})
    has_data: bool = False  # Whether it depends on anything but weights and constants.
    summands: int = 0  # For a loss, a bit for each loss in the graph of which it is a linear combination.
    noise: Noise = Noise.NONE
    choice: Choice = Choice.NONE
    has_node: bool = False


def union(bit_sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, bit_sets, 0)


class Role(enum.Enum):
    """What an autograd node does with something that has no gradient."""

    DATA = enum.auto()  # Its result depends on data, and not only on weights.
    WEIGHTING = enum.auto()  # It multiplies activations by data: rewards, masks.
    TARGET = enum.auto()  # It combines them with data in any other way: labels.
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


class Signal(enum.IntEnum):
    """What a weight's gradient can teach it."""

    NONE = 0
    PENALTY = 1  # It comes from a function of weights alone.
    ACTIVATIONS = 2  # From a function of activations, with no target.
    WEIGHTED = 3  # From one that data multiply.
    TARGET = 4


class Lead(NamedTuple):
    """A use of a cut value that may be a fault. Its `role` is TERM, SIDE_TERM, RESIDUAL or LAYER."""

    cut: Cut
    role: Role
    stack: Stack  # Of the use.
    weights: list[Weight]  # Those to which the use sends no gradient.
    is_weak: bool = False  # Whether healthy scripts often do the same.
    is_zero: bool = False
    trained: Sequence[Weight] = ()  # For a SIDE_TERM, those to which it does send a gradient.


class LossTerms(NamedTuple):
    leads: list[Lead]
    signals: dict[Weight, Signal]
    sums: set[Stack]  # The calls that add up the terms of the loss.
    escapes: list[Lead]  # Values that left PyTorch and are no part of the graph. `stack` is where they left.
    cut_slices: list[tuple[Node, Cut]]  # Layers of which the loss uses some outputs through a cut.


def record(node: Node, use: Use) -> None:
    node.metadata.setdefault(_USES, []).append(use)


def uses_of(node: Node | None) -> list[Use]:
    return [] if node is None else node.metadata.get(_USES, [])
