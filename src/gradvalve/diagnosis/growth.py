"""`exploding-gradient`: it grows from one run of a repeated call to the next."""

import dataclasses
import math
from typing import TYPE_CHECKING

from gradvalve.diagnosis.findings import Finding, finding, some
from gradvalve.diagnosis.graph import RESHAPES, Graph, Vertex, is_ours, upstream, weights_behind
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_REPEATS = 6
# Growth by this much in half of the passes is an explosion, and by ten times as much in any.
_GROWTH = 1e3
# What must be left of it without its largest single jump.
_SUSTAINED = 30
_GROUPS_TO_TRY = 12
_RECURRENT_CALLS = {"rnn_tanh", "rnn_relu", "gru", "lstm", "OneNode"}


@dataclasses.dataclass
class _Explosion:
    line: Line
    step: int
    growth: float
    repeats: int
    operation: str
    weights: list[Weight]
    lines: set[Line]
    passes: int = 0


class Growth:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._explosions: list[_Explosion] = []

    def judge(self, graph: Graph) -> None:
        groups: dict[tuple[object, ...], list[Vertex]] = {}
        for vertex in graph.ran:
            if vertex.weight is None and vertex.kind not in RESHAPES and vertex.node is not None:
                groups.setdefault((vertex.call.stack, vertex.kind), []).append(vertex)
            if (profile := vertex.facts.get("through time")) is not None:
                self._judge_layer(vertex, *profile)
        repeated = [group for group in groups.values() if len(group) >= _REPEATS]
        self._chart(repeated)
        rising = [(rise, group) for group in repeated if (rise := _rise(group)) >= _GROWTH]
        rising.sort(key=lambda pair: -pair[0])
        covered: set[Vertex] = set()
        for _, group in rising[:_GROUPS_TO_TRY]:
            if covered.isdisjoint(group):
                covered |= self._judge_chain(group)

    def _chart(self, repeated: list[list[Vertex]]) -> None:
        """Draws the calls that share a weight and feed each other, which is what a recurrence is."""
        history = self._session.history
        if not history.wants_profile:
            return
        drawn: set[Vertex] = set()
        for members in sorted(repeated, key=len, reverse=True)[:_GROUPS_TO_TRY]:
            shared = _weights_of(members[0])
            group = [member for member in members if shared & _weights_of(member)]
            if len(group) >= _REPEATS and drawn.isdisjoint(group) and (chain := _between(group)):
                drawn |= chain
                history.add_profile(group[0].line, [member.received for member in reversed(group)])

    def _judge_chain(self, group: list[Vertex]) -> set[Vertex]:
        chain = _between(group)
        if sum(member in chain for member in group) < _REPEATS - 1:
            return set()
        # The loss may enter at every repeat, and with any weight: only growth beyond that counts.
        inside = chain | set(group)
        entering = [size for v in inside for user, _, size in v.arrivals() if user not in inside and size]
        start = max(filter(math.isfinite, entering), default=0.0)
        growth = _sustained_growth(start, [member.received for member in group])
        if growth >= _GROWTH and not self._is_tamed(inside):
            gains: dict[Line, float] = {}
            for vertex in inside:
                gains[vertex.line] = gains.get(vertex.line, 0.0) + _log_gain(vertex, inside)
            line = max(sorted(gains), key=gains.__getitem__)
            name = next(vertex.call.name for vertex in inside if vertex.line == line)
            self._record(
                _Explosion(line, self._session.step, growth, len(group), name, [], set(gains)), group
            )
        return inside

    def _judge_layer(self, vertex: Vertex, sizes: list[float], start: float, is_clipped: bool) -> None:
        """A fused layer is one node. `sizes` are in the order of its backward pass."""
        self._session.history.add_profile(vertex.line, sizes[::-1])
        if not is_clipped and (growth := _sustained_growth(start, sizes)) >= _GROWTH:
            line, step = vertex.line, self._session.step
            self._record(_Explosion(line, step, growth, len(sizes), vertex.call.name, [], {line}), [vertex])

    def _is_tamed(self, chain: set[Vertex]) -> bool:
        """Whether the script clips the gradient on its way, and the clip acts."""
        clips = [v for v in chain if is_ours(v, "Hook") or self._session.hooks.has_shrunk(v.node)]
        acting = [
            v for v in clips if not v.is_custom or max(filter(None, v.sent), default=0) < 0.99 * v.received
        ]
        return len(acting) >= 2

    def _record(self, new: _Explosion, group: list[Vertex]) -> None:
        known = next((old for old in self._explosions if old.lines & new.lines), None)
        if known is None:
            new.weights = weights_behind(group)
            self._session.weights.look_up(new.weights)
            self._explosions.append(known := new)
        known.passes += 1
        known.growth = max(known.growth, new.growth)

    def conclude(self) -> list[Finding]:
        found = []
        for explosion in self._explosions:
            if explosion.growth < 10 * _GROWTH and 2 * explosion.passes < self._session.passes:
                continue
            names = self._session.weights.names(explosion.weights)
            is_layer = explosion.operation in _RECURRENT_CALLS
            way = "this layer's timesteps" if is_layer else f"{explosion.repeats:,} repeats of this call"
            message = (
                f"The gradient grows by a factor of up to {explosion.growth:.1e} on its way back through "
                f"{way}, and swamps that of {some(names)}. "
                "A clip on .grad, or one hook on the result, comes after the growth."
            )
            if is_layer:
                fix = "Clip at every timestep: gv.nn.convert(model, state_grad=gv.ClipNorm(1.0))."
            else:
                fix = "Write h = gv.hook(gv.ClipNorm(1.0), h) at every repeat, or start from smaller weights."
            found.append(finding("exploding-gradient", explosion.line, explosion.step, names, message, fix))
        return found


def _rise(group: list[Vertex]) -> float:
    lowest, rise = math.inf, 0.0
    for member in group:
        if 0 < (size := member.received) < math.inf:
            lowest = min(lowest, size)
            rise = max(rise, size / lowest)
    return rise


def _sustained_growth(start: float, sizes: list[float]) -> float:
    """The peak over `start`, or nothing if one jump made most of it."""
    peak, jump = start, 1.0
    for size in sizes:
        if 0 < peak < size < math.inf:
            peak, jump = size, max(jump, size / peak)
    return peak / start if start and peak / start / jump >= _SUSTAINED else 0.0


def _between(group: list[Vertex]) -> set[Vertex]:
    """The vertices on the paths from one member to another, the later member included."""
    reachable = upstream(group)
    waiting = [member for member in group if member in reachable]
    chain = set(waiting)
    while waiting:
        for user, _ in waiting.pop().users:
            if user in reachable and user not in chain:
                chain.add(user)
                waiting.append(user)
    return chain


def _log_gain(vertex: Vertex, chain: set[Vertex]) -> float:
    onward = [
        size for size, source in zip(vertex.sent, vertex.sources, strict=False) if size and source in chain
    ]
    size, received = max(onward, default=0.0), vertex.received
    return math.log(size) - math.log(received) if 0 < size < math.inf and 0 < received < math.inf else 0.0


def _weights_of(vertex: Vertex, depth: int = 2) -> set[Weight]:
    """Those that the call was given, as they are or reshaped."""
    sources = [source for source in vertex.sources if source is not None]
    near = {source.weight for source in sources if source.weight is not None}
    views = [source for source in sources if depth and (source.kind in RESHAPES or source.kind == "ToCopy")]
    return near.union(*(_weights_of(view, depth - 1) for view in views))
