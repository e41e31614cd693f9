"""`nonfinite-loss`, `masked-nan` and `nonfinite-gradient`."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradvalve.diagnosis import advice, measure
from gradvalve.diagnosis.births import Birth
from gradvalve.diagnosis.findings import Finding, counted, finding, some
from gradvalve.diagnosis.graph import LEAF, SEED, Gradients, Graph, Vertex, origins
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

# Runs the pass again, with its masks respected or not and its seed times a factor. None if it cannot be.
Replay = Callable[[bool, float], Graph | None]

# Linear in the gradient with finite factors: only a gradient that is too large makes these overflow.
_WITHOUT_POLES = {
    "ToCopy",
    "Mm",
    "Addmm",
    "Bmm",
    "Mul",
    "Add",
    "Sub",
    "Sum",
    "Mean",
    "Convolution",
    "MseLoss",
}
_WITHOUT_POLES |= {"Embedding", "NllLoss", "LogSoftmax", "Softmax", "Expand", "View", "T", LEAF, SEED}
_REPLAYS_PER_LINE = 3
_RARE = 0.25


@dataclasses.dataclass
class _Incident:
    kind: str
    line: Line
    step: int
    message: str
    fix: str
    weights: set[Weight] = dataclasses.field(default_factory=set)
    passes: int = 0
    # An overflow of scaled float16 gradients is routine, as long as the step is skipped.
    is_overflow: bool = False
    was_hidden_by_scaler: bool = False


def inspect(vertex: Vertex, results: Gradients, given: Gradients) -> None:
    for result, size in zip(results, vertex.sent, strict=False):
        if result is not None and measure.is_bad(size):
            is_half = any(x is not None and x.dtype is torch.float16 for x in (result, *given))
            vertex.facts["bad"] = (*measure.count_bad(result), is_half)
            return


def count_zeros(vertex: Vertex, results: Gradients, given: Gradients) -> None:
    shares = [[measure.share_of_zeros(x) for x in side if x is not None] for side in (results, given)]
    vertex.facts["adds zeros"] = max(shares[0], default=0) > max(shares[1], default=0) + 1e-12


class NonFinite:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._incidents: dict[Any, _Incident] = {}
        self._verdicts: dict[tuple[Line, str], _Incident] = {}
        self._replays: dict[tuple[Line, str], int] = {}
        # What went wrong in the passes that the next step will use.
        self._latest: list[_Incident] = []
        self._latest_call = 0
        self._harmful: set[int] = set()
        self._never_used: tuple[Birth, int] | None = None
        # Whether the script has passed over a bad loss before, and so has a guard of its own.
        self._goes_on = False

    @property
    def explains_bad_gradients(self) -> bool:
        return bool(self._latest)

    def inspected(self, tensor: Tensor, birth: Birth) -> None:
        """The script is testing a bad loss, and may stop before any backward pass."""
        if tensor.requires_grad and tensor.numel() == 1 and not measure.is_finite(tensor):
            self._never_used = self._never_used or (birth, self._session.step)

    def weights_spoiled(self) -> None:
        self._harmful.update(map(id, self._latest))

    def judge(self, graph: Graph, roots: list[Tensor], replay: Replay) -> bool:
        """Returns whether the pass was finite, so that other questions can be asked of it."""
        self._goes_on |= self._never_used is not None
        self._never_used = None
        if self._latest_call != self._session.step_calls:
            self._latest, self._latest_call = [], self._session.step_calls
        bad_loss = next((x for x in roots if x.numel() == 1 and not measure.is_finite(x)), None)
        if bad_loss is None and not graph.has_bad:
            return True
        session = self._session
        leaves = [leaf for leaf in graph.leaves if leaf.weight is not None]
        is_explained = self._incidents or session.updates.has_spoiled
        if is_explained and not all(_is_finite(vertex.weight) for vertex in graph.vertices):
            if not session.updates.has_spoiled:
                self.weights_spoiled()
            return False
        bad = [leaf for leaf in leaves if measure.is_bad(leaf.sent[0])]
        if bad_loss is not None:
            birth = session.births.of(bad_loss)
            self._count(self._of_loss(birth, graph.ran[0].line, session.step), bad)
        else:
            self._judge_gradients(graph, bad, replay)
        return False

    def spoiled_later(self, birth: Birth, weights: list[Weight]) -> None:
        """The gradients were finite when the backward pass ended, and the script's own code changed that."""
        message = f"{advice.describe_birth(birth)} That is after backward(), in the gradients themselves."
        made = _Incident("nonfinite-gradient", birth.line, self._session.step, message, advice.FOR_EDITS)
        incident = self._incidents.setdefault(birth.line, made)
        incident.weights.update(weights)
        self._harmful.add(id(incident))

    def _of_loss(self, birth: Birth | None, fallback: Line, step: int) -> _Incident:
        line = birth.line if birth else fallback
        message = (
            advice.describe_birth(birth) if birth else "The loss was computed where it could not be watched."
        )
        made = _Incident(
            "nonfinite-loss", line, step, f"{message} The loss is not finite.", advice.for_birth(birth)
        )
        earlier = (
            incident
            for incident in self._incidents.values()
            if incident.line == line and not incident.is_overflow
        )
        return next(earlier, None) or self._incidents.setdefault(("loss", line), made)

    def _count(self, incident: _Incident, leaves: list[Vertex]) -> None:
        incident.weights.update(
            leaf.weight for leaf in leaves if leaf.weight and _matters(leaf.weight, incident)
        )
        self._session.weights.look_up(incident.weights if not incident.passes else ())
        incident.passes += 1
        incident.was_hidden_by_scaler |= self._session.scale is not None
        if all(incident is not other for other in self._latest):
            self._latest.append(incident)

    def _judge_gradients(self, graph: Graph, bad: list[Vertex], replay: Replay) -> None:
        session = self._session
        if any(leaf.weight and leaf.weight.is_trained for leaf in graph.leaves):
            bad = [
                leaf for leaf in bad if leaf.weight and (leaf.weight.is_trained or leaf.weight.was_reached)
            ]
        culprits = origins(graph, measure.is_bad, bad)
        new = [vertex for vertex in culprits if _key(vertex) not in self._verdicts]
        overflows = [v for v in new if _is_half(v) and v.kind in _WITHOUT_POLES and v.call.met is None]
        new = [vertex for vertex in new if vertex not in overflows]
        factor = 1 / session.scale if session.scale else 1.0
        if factor < 1 and any(map(_is_half, new)):
            remaining = self._without_scale(new, replay, factor)
            overflows += [vertex for vertex in new if _key(vertex) not in remaining]
            new = [vertex for vertex in new if _key(vertex) in remaining]
        if new:
            self._give_verdicts(new, replay(True, factor))
        reached: dict[int, tuple[_Incident, list[Vertex]]] = {}
        for vertex, leaves in culprits.items():
            incident = self._of_overflow(vertex) if vertex in overflows else self._verdicts[_key(vertex)]
            reached.setdefault(id(incident), (incident, []))[1].extend(leaves)
        for incident, leaves in reached.values():
            self._count(incident, leaves)
            if session.scale is not None and session.scale <= 1:
                self._harmful.add(id(incident))

    def _without_scale(self, new: list[Vertex], replay: Replay, factor: float) -> set[tuple[Line, str]]:
        """The culprits that remain when the loss is not scaled."""
        keys = set(map(_key, new))
        if all(self._replays.get(key, 0) >= _REPLAYS_PER_LINE for key in keys):
            return set()
        self._replays.update({key: self._replays.get(key, 0) + 1 for key in keys})
        again = replay(False, factor)
        return set() if again is None else set(map(_key, _culprits(again)))

    def _of_overflow(self, vertex: Vertex) -> _Incident:
        message = f"The gradient of {vertex.call.name} overflows float16, whose largest value is 65,504."
        made = _Incident("nonfinite-gradient", vertex.line, self._session.step, message, advice.FOR_OVERFLOW)
        made.is_overflow = True
        return self._incidents.setdefault("overflow", made)

    def _give_verdicts(self, new: list[Vertex], masked: Graph | None) -> None:
        genuine = set(map(_key, new if masked is None else _culprits(masked)))
        for vertex in new:
            is_masked = _key(vertex) not in genuine
            line, met = vertex.line, vertex.call.met
            if vertex.kind in (LEAF, SEED) or "bad" not in vertex.facts:
                message, fix = "The gradient that is handed to this line is not finite.", advice.FOR_EDITS
            else:
                count, size, _ = vertex.facts["bad"]
                message = advice.describe_slope(vertex.call.name, count, size, met, line)
                fix = advice.for_slope(vertex.call.name)
            if hooked := self._session.hooks.culprit:
                line, message, fix = (
                    hooked,
                    "This hook is given a finite gradient and returns NaN or inf.",
                    advice.FOR_EDITS,
                )
                is_masked = False
            elif is_masked and masked is not None:
                mask = _mask_of(masked.by_node.get(vertex.node) or _twin(masked, vertex))
                dropper = "the loss" if mask is None else f"{mask.call.name} on {mask.line.seen_from(line)}"
                message, fix = f"{message}, and {dropper} drops all of them.", advice.FOR_MASKED
            elif masked is None:
                message += ". The pass could not be run again to see whether the loss uses them."
            elif "bad" in vertex.facts:
                message += ", and the loss uses at least one of them."
            kind = "masked-nan" if is_masked else "nonfinite-gradient"
            # All the calls that one bad value has passed through have that value as their one cause.
            cause = met.line if met else line
            made = _Incident(kind, line, self._session.step, message, fix)
            self._verdicts[_key(vertex)] = self._incidents.setdefault((kind, cause), made)

    def conclude(self, notes: list[str]) -> list[Finding]:
        session = self._session
        if self._never_used and not (self._goes_on or self._incidents or session.updates.has_spoiled):
            self._harmful.add(
                id(self._of_loss(self._never_used[0], self._never_used[0].line, self._never_used[1]))
            )
        found = []
        for incident in self._incidents.values():
            names = session.weights.names(incident.weights)
            harmed = id(incident) in self._harmful
            if incident.is_overflow and not harmed and (incident.was_hidden_by_scaler or session.step):
                continue
            is_rare = incident.passes <= max(1, _RARE * session.passes) and incident.step + 1 < session.step
            if (
                is_rare
                and names
                and not harmed
                and not incident.was_hidden_by_scaler
                and session.updates.has_stepped
            ):
                notes.append(
                    f"{incident.line} made a NaN or inf in {counted(incident.passes, 'backward pass')} of "
                    f"{session.passes:,}, and the script kept it from the weights. {incident.message}"
                )
            else:
                message = f"{incident.message} It reaches {some(names)}." if names else incident.message
                found.append(
                    finding(incident.kind, incident.line, incident.step, names, message, incident.fix)
                )
        return found


def _key(vertex: Vertex) -> tuple[Line, str]:
    return vertex.line, vertex.kind


def _is_half(vertex: Vertex) -> bool:
    if "bad" in vertex.facts:
        return bool(vertex.facts["bad"][2])
    tensor = vertex.weight.tensor() if vertex.weight else None
    return tensor is not None and tensor.dtype is torch.float16


def _is_finite(weight: Weight | None) -> bool:
    tensor = weight.tensor() if weight else None
    return tensor is None or measure.is_finite(tensor)


def _matters(weight: Weight, incident: _Incident) -> bool:
    """A script that makes a new leaf at each step must not make the list grow."""
    return weight.is_trained or not incident.passes


def _culprits(graph: Graph) -> list[Vertex]:
    return list(origins(graph, measure.is_bad, [x for x in graph.leaves if measure.is_bad(x.sent[0])]))


def _twin(graph: Graph, vertex: Vertex) -> Vertex | None:
    """A checkpoint makes new nodes each time."""
    return next((other for other in graph.ran if _key(other) == _key(vertex)), None)


def _mask_of(vertex: Vertex | None) -> Vertex | None:
    """The nearest call between this one and the loss that puts zeros into the gradient."""
    waiting = [] if vertex is None else [vertex]
    seen = set(waiting)
    for current in waiting:
        if current is not vertex and current.facts.get("adds zeros"):
            return current
        users = [user for user, _ in current.users if user not in seen]
        seen.update(users)
        waiting += users
    return vertex if vertex is not None and vertex.facts.get("adds zeros") else None
