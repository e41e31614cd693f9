"""`dead-gradient`: a flat stretch of some function zeroes the whole gradient of a parameter."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradvalve._torch.backward import saved, saved_dim
from gradvalve.diagnosis.findings import Finding, finding, some
from gradvalve.diagnosis.graph import Gradients, Graph, Vertex, is_ours, module_of, origins
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight
from gradvalve.weak import ByIdentity

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_STEPS = {"Round": "round", "Floor": "floor", "Ceil": "ceil", "Sign": "sign", "Sgn": "sign", "Trunc": ""}
# Flat below a bound, or above one. Descent comes back where the gradient has this sign.
_ONE_SIDED = {
    "Relu": -1,
    "Threshold": -1,
    "ClampMin": -1,
    "Maximum": -1,
    "Fmax": -1,
    "Exp": -1,
    "Softplus": -1,
}
_ONE_SIDED |= {"Elu": -1, "Gelu": -1, "Silu": -1, "Hardswish": -1, "ClampMax": 1, "Minimum": 1, "Fmin": 1}
_SQUASHING = {
    "Sigmoid": ("result", 0.5),
    "Tanh": ("result", 0.0),
    "Hardsigmoid": ("self", 0.0),
    "Erf": ("self", 0.0),
}
_SHRINKING = {"Softshrink", "Hardshrink", "FakeQuantizePerTensorAffineCachemask"}
_SHRINKING |= {"FakeQuantizePerChannelAffineCachemask"}
_SAMPLING = {"Normal", "Bernoulli", "Poisson"}
_JOINS = ("Cat", "Stack")
_IN_PLACE = {"clamp": "Clamp", "clip": "Clamp", "clamp_min": "ClampMin", "clamp_max": "ClampMax"}
_IN_PLACE |= {name.lower(): name for name in ("Relu", "Hardtanh", "Round", "Floor", "Ceil", "Sign")}
_CLAMPS = {
    "Clamp",
    "ClampMin",
    "ClampMax",
    "Hardtanh",
    "Maximum",
    "Minimum",
    "Where",
    "MaskedFill",
    "IndexPut",
}
# A gradient that has been alive must stay dead for this many steps, up to the end of the run.
_PATIENCE = 5


@dataclasses.dataclass
class _Death:
    line: Line
    operation: str
    kind: str
    first_step: int
    last_step: int
    was_alive: bool


def inspect(vertex: Vertex, results: Gradients, given: Gradients) -> None:
    if not given or given[0] is None:
        return
    has_died = 0 in vertex.sent and vertex.received > 0
    if vertex.kind in _JOINS:
        if has_died and len(vertex.users) == 1:
            _blame_user(vertex, given[0], results)
        return
    # Behind a join, this function may be flat for one of the parts and not for the others.
    follows_join = bool(vertex.sources) and getattr(vertex.sources[0], "kind", "") in _JOINS
    if not (has_died or follows_join):
        return
    try:
        stuck = _stuck(vertex, given[0])
    except RuntimeError:  # A checkpoint hands out what it saved only once.
        stuck = True
    if has_died:
        vertex.facts["flat"] = vertex if (stuck if isinstance(stuck, bool) else stuck.any()) else None
    elif isinstance(stuck, Tensor) and type(results[0]) is Tensor and results[0].shape == stuck.shape:
        vertex.facts["stuck"] = torch.empty_like(results[0], dtype=torch.bool).copy_(stuck)


def _blame_user(join: Vertex, gradient: Tensor, parts: Gradients) -> None:
    """The parts are views of the gradient, so their strides also pick their elements of a mask on it."""
    user = join.users[0][0]
    stuck = user.facts.pop("stuck", None)
    if stuck is not None and (stuck.stride(), 0) == (gradient.stride(), gradient.storage_offset()):
        silent = [
            part for part, size in zip(parts, join.sent, strict=False) if part is not None and size == 0
        ]
        if any(stuck.as_strided(x.shape, x.stride(), x.storage_offset()).any() for x in silent):
            join.facts["flat"] = user


def _kind(vertex: Vertex) -> str:
    """An in-place call on a view has a node that does not tell which call it was."""
    return _IN_PLACE.get(vertex.call.name, "") if vertex.kind == "CopySlices" else vertex.kind


def _stuck(vertex: Vertex, gradient: Tensor) -> Tensor | bool:
    """Where the function is flat, whether the loss would fall if its result moved back into range.

    A margin that is met, or a bound that the loss presses against, has a zero gradient for a good reason.
    """
    kind, node = _kind(vertex), vertex.node
    if vertex.is_custom:
        if is_ours(vertex, "Clamp"):
            x, *bounds = node.saved_tensors
            low, high = node.numbers or bounds
            return not node.inward and _wants_back(x, low, high, gradient)
        return not module_of(vertex).startswith(("gradvalve.", "torch."))
    if (
        kind in _STEPS
        or kind in _SAMPLING
        or kind in _SHRINKING
        or (kind == "Div" and saved(node, "rounding_mode"))
    ):
        return True
    if kind == "ToCopy":
        return gradient.dtype.itemsize > 2
    has_constant = sum(source is not None for source in vertex.sources) == 1
    if kind in _ONE_SIDED:
        return has_constant and gradient * _ONE_SIDED[kind] > 0
    if vertex.kind == "CopySlices":
        return bool(kind)
    if kind == "Softmax":
        return gradient < (gradient * saved(node, "result")).sum(saved_dim(node), keepdim=True)
    if kind in _SQUASHING:
        name, middle = _SQUASHING[kind]
        return (saved(node, name) - middle).sign() * gradient > 0
    if kind in ("Clamp", "Hardtanh"):
        suffix = "_val" if kind == "Hardtanh" else ""
        low, high = saved(node, "min" + suffix), saved(node, "max" + suffix)
        if low is None or high is None:
            return gradient < 0 if high is None else gradient > 0
        return _wants_back(saved(node, "self"), low, high, gradient)
    return kind in _CLAMPS and has_constant and vertex.call.is_gated


def _wants_back(x: Tensor, low: Any, high: Any, gradient: Tensor) -> Tensor | bool:
    below = low is not None and (x <= low) & (gradient < 0)
    return below | (high is not None and (x >= high) & (gradient > 0))


class Dead:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._deaths: dict[Weight, _Death] = {}
        self._alive: ByIdentity[bool] = ByIdentity()

    def judge(self, graph: Graph) -> None:
        silent = []
        for leaf in graph.leaves:
            if leaf.sent[0] == 0:
                silent.append(leaf)
            elif leaf.sent[0] is not None and leaf.weight is not None:
                self._deaths.pop(leaf.weight, None)
                if not self._alive.get(leaf.weight):
                    self._alive.set(leaf.weight, True)
        if not silent:
            return
        self._deaths = {
            w: death for w, death in self._deaths.items() if w.is_trained or w.tensor() is not None
        }
        step = self._session.step
        for vertex, leaves in _zeroing(graph, silent).items():
            for weight in filter(None, (leaf.weight for leaf in leaves)):
                death = _Death(
                    vertex.line, vertex.call.name, _kind(vertex), step, step, bool(self._alive.get(weight))
                )
                self._deaths.setdefault(weight, death).last_step = step

    def conclude(self) -> list[Finding]:
        session = self._session
        by_line: dict[Line, list[Weight]] = {}
        for weight, death in self._deaths.items():
            is_lasting = not death.was_alive or death.last_step - death.first_step + 1 >= _PATIENCE
            if is_lasting and (weight.is_optimized or not session.updates.has_stepped):
                by_line.setdefault(death.line, []).append(weight)
        found = []
        for line, weights in by_line.items():
            death = min((self._deaths[weight] for weight in weights), key=lambda death: death.first_step)
            names = session.weights.names(weights)
            since = f"from step {death.first_step} on" if death.was_alive else "in every step"
            message = f"The gradient of {some(names)} is exactly zero {since}: {_why(death)}."
            found.append(finding("dead-gradient", line, death.first_step, names, message, _fix(death)))
        return found


def _zeroing(graph: Graph, silent: list[Vertex]) -> dict[Vertex, list[Vertex]]:
    """A node may zero one of its results and not another, so it is the edges that are followed."""
    return {
        v.facts["flat"]: leaves
        for v, leaves in origins(graph, lambda size: size == 0, silent).items()
        if v.facts.get("flat")
    }


def _why(death: _Death) -> str:
    if death.kind in _STEPS or death.kind == "Div":
        return f"{death.operation} is flat everywhere"
    if death.kind in _SAMPLING:
        return f"{death.operation} draws a sample that has no slope"
    if death.kind == "ToCopy":
        return f"it underflows where {death.operation} changes the precision"
    return f"{death.operation} is flat at every input on the way there"


def _fix(death: _Death) -> str:
    if name := _STEPS.get(death.kind):
        return f"gv.{name}(x) has the same value and passes the gradient."
    if death.kind == "Normal":
        return "Write mean + std * torch.randn_like(mean), which passes the gradient."
    if death.kind in _CLAMPS:
        return "gv.clamp(x, min, max) has the same value and passes the gradient."
    if death.kind in ("Relu", "Threshold"):
        return "gv.clamp(x, min=0, grad=0.01) has the same value and leaks the gradient; or use F.leaky_relu."
    if death.kind == "ToCopy":
        return f"Scale the loss with a torch.amp.GradScaler, or use {torch.bfloat16}."
    if death.kind in _SQUASHING or death.kind == "Softmax":
        return (
            "Scale its input down (normalise the features), or keep its value with gv.straight_through(y, x)."
        )
    return "gv.straight_through(y, x) keeps the result y and passes the gradient on to the input x."
