"""The gradient's norm back through time, for each line that runs a recurrence."""

import math

from gradvalve._torch.nodes import REARRANGEMENTS
from gradvalve.diagnosis.capture.backward import wants_profile
from gradvalve.diagnosis.capture.events import BackwardEnded, Run
from gradvalve.diagnosis.capture.graph import REPEATS, Graph, Vertex, between
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.findings import Line
from gradvalve.diagnosis.report.charts import Profile

_PROFILE_POINTS = 400
_MOST_PROFILES, _CALLS_TO_TRY = 8, 12


class Recurrences:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.profiles: dict[Line, Profile] = {}  # For each line, the steepest seen.

    def on_backward(self, event: BackwardEnded) -> None:
        if self._run.weights_are_nonfinite and not event.is_finite:
            return
        for vertex in event.graph.ran:
            if vertex.timesteps is not None:
                self._add_profile(vertex.line, vertex.timesteps[0][::-1])
        if wants_profile(self._run):
            self._profile_recurrences(event.graph)

    def _profile_recurrences(self, graph: Graph) -> None:
        """A recurrence is a call whose runs share a weight and feed each other."""
        drawn: set[Vertex] = set()
        for runs in sorted(graph.repeated_calls, key=len, reverse=True)[:_CALLS_TO_TRY]:
            shared = _weights_of(runs[0])
            group = [vertex for vertex in runs if shared & _weights_of(vertex)]
            if len(group) >= REPEATS and drawn.isdisjoint(group) and (chain := between(group)):
                drawn |= chain
                self._add_profile(group[0].line, [vertex.received for vertex in reversed(group)])

    def _add_profile(self, line: Line, norms: list[float]) -> None:
        known = self.profiles.get(line)
        new = Profile(self._run.step, len(norms), norms[:: math.ceil(len(norms) / _PROFILE_POINTS) or 1])
        if len(self.profiles) < _MOST_PROFILES if known is None else _steepness(new) > _steepness(known):
            self.profiles[line] = new


def _weights_of(vertex: Vertex, depth: int = 2) -> set[Weight]:
    """The weights that are inputs of the call, directly or through up to `depth` views or casts."""
    inputs = [x for x in vertex.producers if x is not None]
    views = [x for x in inputs if depth and (x.kind in REARRANGEMENTS or x.kind == "ToCopy")]
    return {x.weight for x in inputs if x.weight}.union(*(_weights_of(x, depth - 1) for x in views))


def _steepness(profile: Profile) -> float:
    finite = [norm for norm in profile.norms if 0 < norm < math.inf]
    return max(finite) / finite[-1] if finite else 0.0
