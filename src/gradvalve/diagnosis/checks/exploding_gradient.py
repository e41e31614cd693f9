"""`exploding-gradient`: it grows from one run of a repeated call to the next."""

import dataclasses
import math
from collections.abc import Iterator

from gradvalve.diagnosis.capture.events import BackwardEnded, Run
from gradvalve.diagnosis.capture.graph import REPEATS, Graph, Vertex, between, weights_upstream
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line

# Growth by this much in half of the passes is an explosion, and by ten times as much in any.
_GROWTH = 1e3
# The growth must still be this large without its largest single jump.
_SUSTAINED = 30
_GROUPS_TO_TRY = 12
_RECURRENT_CALLS = {"rnn_tanh", "rnn_relu", "gru", "lstm"}


@dataclasses.dataclass
class _Explosion:
    line: Line
    growth: float
    repeats: int
    is_layer: bool
    lines: set[Line]  # All that the gradient grows through.
    step: int = 0
    passes: int = 0
    weights: list[Weight] = dataclasses.field(default_factory=list)


class ExplodingGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._explosions: list[_Explosion] = []

    def on_backward(self, event: BackwardEnded) -> None:
        if self.run.weights_are_nonfinite and not event.is_finite:
            return
        for vertex in event.graph.ran:
            if vertex.timesteps is not None:
                norms, start, is_clipped = vertex.timesteps
                if not is_clipped and (growth := _sustained_growth(start, norms)) >= _GROWTH:
                    self._record(_Explosion(vertex.line, growth, len(norms), True, {vertex.line}), [vertex])
        rising = [(rise, group) for group in event.graph.repeated_calls if (rise := _rise(group)) >= _GROWTH]
        covered: set[Vertex] = set()
        for _, group in sorted(rising, key=lambda pair: -pair[0])[:_GROUPS_TO_TRY]:
            if covered.isdisjoint(group):
                covered |= self._judge_chain(group, event.graph)

    def _judge_chain(self, group: list[Vertex], graph: Graph) -> set[Vertex]:
        """Records growth along the paths between the runs of one call. Returns the vertices on those paths."""
        chain = between(group)
        if sum(member in chain for member in group) < REPEATS - 1:
            return set()
        # The loss may enter at every repeat, and with any weight: only growth beyond that counts.
        inside = chain | set(group)
        entering = [norm for v in inside for sender, norm in v.arrivals() if sender not in inside and norm]
        start = max(filter(math.isfinite, entering), default=0.0)
        growth = _sustained_growth(start, [member.received for member in group])
        if growth >= _GROWTH and not _is_clipped(inside, graph):
            gains: dict[Line, float] = {}
            for vertex in inside:
                gains[vertex.line] = gains.get(vertex.line, 0.0) + _log_gain(vertex, inside)
            line = max(sorted(gains), key=gains.__getitem__)
            is_layer = any(v.timesteps or v.call.name in _RECURRENT_CALLS for v in inside if v.line == line)
            self._record(_Explosion(line, growth, len(group), is_layer, set(gains)), group)
        return inside

    def _record(self, new: _Explosion, group: list[Vertex]) -> None:
        known = next((old for old in self._explosions if old.lines & new.lines), None)
        if known is None:
            new.step, new.weights = self.run.step, weights_upstream(group)
            self.run.weights.look_up(new.weights)
            self._explosions.append(known := new)
        known.passes += 1
        known.growth = max(known.growth, new.growth)

    def conclude(self) -> Iterator[Finding]:
        for one in self._explosions:
            if one.growth < 10 * _GROWTH and 2 * one.passes < self.run.examined_passes:
                continue
            if one.is_layer:
                way = "this layer's timesteps"
                fix = "Clip at every timestep: gv.nn.convert(model, state_grad=gv.ClipNorm(1.0))."
            else:
                way = f"{one.repeats:,} repeats of this call"
                fix = "Write h = gv.hook(gv.ClipNorm(1.0), h) at every repeat, or start from smaller weights."
            message = (
                f"The gradient grows by a factor of up to {one.growth:.1e} on its way back through {way}, and "
                "swamps that of {names}. A clip on .grad, or one hook on the result, comes after the growth."
            )
            yield self.finding("exploding-gradient", one.line, one.step, one.weights, message, fix)


def _is_clipped(chain: set[Vertex], graph: Graph) -> bool:
    """Whether at least two of the script's hooks in the chain shrink the gradient."""
    acting = {run.vertex for run in graph.hook_runs if (run.after or 0) < 0.99 * (run.before or 0)}
    hooks = (v for v in chain if v.info is not None and v.info.is_hook)
    acting.update(v for v in hooks if max(filter(None, v.sent), default=0) < 0.99 * v.received)
    return len(chain.intersection(acting)) >= 2


def _rise(group: list[Vertex]) -> float:
    """The largest factor by which the gradient at one run of a call exceeds that at an earlier one."""
    lowest, rise = math.inf, 0.0
    for member in group:
        if 0 < (norm := member.received) < math.inf:
            lowest = min(lowest, norm)
            rise = max(rise, norm / lowest)
    return rise


def _sustained_growth(start: float, norms: list[float]) -> float:
    """The peak over `start`, or 0 if one jump made most of it."""
    peak, jump = start, 1.0
    for norm in norms:
        if 0 < peak < norm < math.inf:
            peak, jump = norm, max(jump, norm / peak)
    return peak / start if start and peak / start / jump >= _SUSTAINED else 0.0


def _log_gain(vertex: Vertex, chain: set[Vertex]) -> float:
    """The log of the factor by which this vertex multiplies the gradient that stays in the chain."""
    onward = [norm for norm, x in zip(vertex.sent, vertex.producers, strict=False) if norm and x in chain]
    norm, received = max(onward, default=0.0), vertex.received
    return math.log(norm) - math.log(received) if 0 < norm < math.inf and 0 < received < math.inf else 0.0
