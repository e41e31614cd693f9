"""`exploding-gradient`: it grows from one run of a repeated call to the next."""

import dataclasses
import math
import statistics
from collections import deque
from collections.abc import Iterator

from gradvalve.diagnosis.capture.events import BackwardEnded, PassEnded, Run
from gradvalve.diagnosis.capture.frames import Stack
from gradvalve.diagnosis.capture.graph import REPEATS, Graph, Vertex, between, weights_upstream
from gradvalve.diagnosis.capture.library_lines import CallingLine
from gradvalve.diagnosis.capture.scans import is_made_by_scan, scan_around
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._displacement import Snapshot, shifts, snapshot
from gradvalve.diagnosis.findings import Finding, Line

# Growth by this much in half of the passes is an explosion, and by ten times as much in any.
_GROWTH = 1e3
# The growth must still be this large without its largest single jump.
_SUSTAINED = 30
# An explosion in so few steps is only a note, if so many follow in which the run learns without one.
_PASSING, _AFTERMATH = 2, 8
_WRECK = 3
# A clip at each repeat should allow the first multiple of what the loss feeds in. If that enters at many repeats
# it adds up, so the clip should allow its sum, up to the second multiple.
_HEADROOM, _MOST_HEADROOM = 3, 30
_GROUPS_TO_TRY = 12
_RECURRENT_CALLS = {"rnn_tanh", "rnn_relu", "gru", "lstm"}


@dataclasses.dataclass
class _Explosion:
    line: Line
    growth: float
    repeats: int
    is_layer: bool
    lines: set[Line]  # All that the gradient grows through.
    limit: float  # The norm to clip at, without the factor of a GradScaler.
    is_stack: bool = False  # Whether each repeat has weights of its own.
    scan: CallingLine | None = None  # The call of `gv.scan` whose steps the repeats are.
    step: int = 0
    last_step: int = -1
    steps: int = 0
    passes: int = 0
    before: Snapshot = dataclasses.field(default_factory=dict)  # The weights, until the update has been seen.
    has_wrecked: bool = False  # Whether that update moved one by several times its own size.
    weights: list[Weight] = dataclasses.field(default_factory=list)


class ExplodingGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._explosions: list[_Explosion] = []
        self._first_loss, self._is_finite = math.nan, True
        self._stack: Stack = ()  # Of the first call of backward, whose losses are followed.
        self._losses: deque[float] = deque(maxlen=_AFTERMATH)

    def on_pass(self, event: PassEnded) -> None:
        self._is_finite = event.is_finite
        if event.loss is not None and event.accumulates:
            if not self._stack:
                self._stack, self._first_loss = event.stack, event.loss
            elif event.stack == self._stack:
                self._losses.append(event.loss)

    def on_backward(self, event: BackwardEnded) -> None:
        for one in self._explosions:
            if one.before and self.run.step > one.last_step:
                moved, one.before = shifts(one.before, snapshot(one.before)).values(), {}
                one.has_wrecked |= any(0 < _WRECK * shift.size < shift.distance for shift in moved)
        if self.run.weights_are_nonfinite and not event.is_finite:
            return
        for vertex in event.graph.ran:
            if vertex.timesteps is not None:
                norms, start, is_clipped = vertex.timesteps
                if not is_clipped and (growth := _sustained_growth(start, norms)) >= _GROWTH:
                    limit = _HEADROOM * start / (self.run.scale or 1)
                    self._record(
                        _Explosion(vertex.line, growth, len(norms), True, {vertex.line}, limit), [vertex]
                    )
        # A scan's own calls are no place to measure at: one line makes them for every tensor of the state.
        groups = [group for group in event.graph.repeated_calls if not is_made_by_scan(group[0].line)]
        rising = [(rise, group) for group in groups if (rise := _rise(group)) >= _GROWTH]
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
            for vertex in [v for v in inside if not is_made_by_scan(v.line)] or inside:
                gains[vertex.line] = gains.get(vertex.line, 0.0) + _log_gain(vertex, inside)
            line = max(sorted(gains), key=gains.__getitem__)
            is_layer = any(v.timesteps or v.call.name in _RECURRENT_CALLS for v in inside if v.line == line)
            is_stack = len(weights_upstream(group)) >= len(group) - 1
            limit = min(max(_HEADROOM * start, sum(entering)), _MOST_HEADROOM * start)
            facts = line, growth, len(group), is_layer, set(gains), limit / (self.run.scale or 1)
            self._record(_Explosion(*facts, is_stack, scan_around(group[0].call.stack)), group)
        return inside

    def _record(self, new: _Explosion, group: list[Vertex]) -> None:
        known = next((old for old in self._explosions if old.lines & new.lines), None)
        if known is None:
            new.step, new.weights = self.run.step, weights_upstream(group)
            self.run.weights.look_up(new.weights)
            self._explosions.append(known := new)
        known.before = snapshot(known.weights) if known.steps < _PASSING else {}
        known.passes += 1
        known.steps, known.last_step = known.steps + (known.last_step != self.run.step), self.run.step
        known.growth = max(known.growth, new.growth)

    def _has_passed(self, one: _Explosion) -> bool:
        """Whether it was a short spike, after which the loss fell."""
        if one.steps > _PASSING or self.run.step - one.last_step <= _AFTERMATH:
            return False
        if one.has_wrecked or not self._is_finite:
            return False
        return bool(self._losses) and statistics.median(self._losses) < self._first_loss - 0.1 * abs(
            self._first_loss
        )

    def conclude(self) -> Iterator[Finding | str]:
        for one in self._explosions:
            if one.growth < 10 * _GROWTH and 2 * one.passes < self.run.examined_passes:
                continue
            way = "this layer's timesteps" if one.is_layer else f"{one.repeats:,} repeats of this call"
            if self._has_passed(one):
                yield (
                    f"In step {self.run.first_step + one.step} the gradient grew by a factor of {one.growth:.1e} "
                    f"through {one.line}. That did not last, and the run went on to learn."
                )
                continue
            message = (
                f"The gradient grows by a factor of up to {one.growth:.1e} on its way back through {way}, and "
                "swamps that of {names}. A clip on .grad, or one hook on the result, comes after the growth."
            )
            yield self.finding("exploding-gradient", one.line, one.step, one.weights, message, _fix(one))


def _fix(one: _Explosion) -> str:
    clip = f"gv.ClipNorm({float(f'{one.limit:.1g}'):g})"
    if one.is_layer:
        return (
            "Start from smaller recurrent weights, as nn.init.orthogonal_ gives. Or clip at every timestep: "
            f"gv.nn.convert(model, state_grad={clip})."
        )
    if one.is_stack:  # A clip would bound the gradient, and leave the forward pass chaotic.
        return "Start from smaller weights, as nn.init.xavier_normal_ gives."
    repeats = one.repeats if one.scan is None else min(one.repeats, one.scan.scan_reach)
    span = max(2, round(repeats / math.log(one.growth, 1.25)))  # Over which it grows by a quarter.
    start = "If the weights are learnt from a random start, make that smaller."
    if one.scan is not None:
        return (
            f"Give the scan at {one.scan.seen_from(one.line)} state_grad={clip}, which clips at every step, or "
            f"truncate={span}. {start}"
        )
    return (
        f"Truncate the backward pass with h = h.detach() every {span:,} repeats, or write h = gv.hook({clip}, h) "
        f"at every repeat, as gv.scan(step, h, xs, state_grad={clip}) does. {start}"
    )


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
