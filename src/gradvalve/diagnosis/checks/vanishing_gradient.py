"""`vanishing-gradient`: it fades from layer to layer, until the early layers stop learning."""

import dataclasses
import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator

from gradvalve._torch.nodes import REARRANGEMENTS, SIGMOIDS
from gradvalve.diagnosis.capture import fused_rnn
from gradvalve.diagnosis.capture.events import BackwardEnded, PassEnded, Run
from gradvalve.diagnosis.capture.graph import Vertex
from gradvalve.diagnosis.capture.scans import scan_around
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._displacement import Snapshot, shifts, snapshot
from gradvalve.diagnosis.findings import Finding, Line

_FADE = 5e3  # From the last layer to an early one.
_SUSTAINED = 30  # The fade must still be this large without its two largest jumps, which may be gates.
_LAYERS = 4  # With weights of their own, on the way.
_STILL = (
    0.01  # A layer is still if it has moved by less than this share of its size, and of the farthest move.
)
_DEEP_FADE, _PLATEAU = (
    1e6,
    30,
)  # Such a fade counts even if Adam moves the layers, after this many flat steps.
_REVIVAL = (
    30  # If all the faded gradients have grown by this much since they were examined, the fade is over.
)
_FEWEST_STEPS = 3
_RECURRENT_PLATEAU = (
    25  # Every recurrence forgets, so there the loss must also have stayed flat for this long.
)
_UNDERFLOW = 1e-30  # A gradient that was this small before it became zero has faded, and was not blocked.
_WINDOW = 10
_CARRIERS = REARRANGEMENTS | {"ToCopy", "Expand"}  # These stand between a weight and the call that uses it.
_LAYER_KINDS = {
    "Addmm",
    "Mm",
    "Bmm",
    "Convolution",
    "Embedding",
}  # Calls that bring data in through a weight.


@dataclasses.dataclass
class _Fade:
    """The way from the last layer to an early one, in one pass."""

    factor: float
    layers: int
    line: Line
    calls: list[str]  # Those that take most of the gradient away, worst first.
    is_squashed: bool  # Whether the worst is a sigmoid or the like.
    is_one_call: bool
    is_recurrent: bool = False
    scan: Line | None = None  # The call of `gv.scan` that runs the recurrence.


class VanishingGradient(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._cleared: set[Weight] = set()  # Those that the gradient has reached in strength.
        self._faded: dict[Weight, float] = {}  # The others, each with the factor of its fade.
        self._fade: _Fade | None = None
        self._stack: object = None  # Of the call of backward that shows it.
        self._first_step = self._last_step = 0
        self._start: Snapshot = {}
        self._still: list[Weight] = []
        self._norms: dict[Weight, float] = {}  # Of the latest pass.
        self._examined_norms: dict[Weight, float] = {}  # Of the faded weights, in the latest examined pass.
        self._has_one_optimizer = True  # With two, as in a GAN, a flat loss may be a balance.
        self._passes = 0  # Since the fade was first seen.
        self._first_losses: list[float] = []
        self._last_losses: deque[float] = deque(maxlen=_WINDOW)

    def on_pass(self, event: PassEnded) -> None:
        if self._faded and event.loss is not None and event.stack == self._stack:
            self._norms, self._passes = event.norms, self._passes + 1
            (self._first_losses if len(self._first_losses) < _WINDOW else self._last_losses).append(
                event.loss
            )

    def on_backward(self, event: BackwardEnded) -> None:
        leaves = {
            v.weight: v for v in event.graph.leaves if v.weight and _is_trained(v.weight) and v.is_reached
        }
        if not event.is_finite or self._cleared.issuperset(leaves):
            return
        peaks = _peaks(event.graph.ran)
        fades, weakest = {}, None
        for weight, leaf in leaves.items():
            if weight not in self._cleared and (user := _last_reached(leaf)) is not None:
                if (factor := peaks.get(user, 0.0) / user.received) < _FADE:
                    self._cleared.add(weight)
                    self._faded.pop(weight, None)
                else:
                    fades[weight] = factor
        for weight in sorted(fades, key=fades.__getitem__, reverse=True)[:_LAYERS]:
            if weakest is None or weakest.is_recurrent:
                weakest = _fade_to(leaves[weight]) or weakest
        if weakest is None:
            self._cleared.update(fades)
            self._faded = {w: factor for w, factor in self._faded.items() if w not in fades}
            return
        if not self._faded:
            self._start, self._first_step = snapshot(leaves), self.run.step
            self._stack, self._first_losses = event.graph.ran[0].call.stack, []
            self._last_losses.clear()
            self._passes = 0
        # Beyond the weakest gradient, it may have underflowed.
        self._faded |= fades | {
            w: math.inf for w, v in leaves.items() if v.sent[0] == 0 and w not in self._cleared
        }
        self._fade, self._last_step = weakest, self.run.step
        self._examined_norms = {w: (leaves[w].sent[0] or 0.0) / (self.run.scale or 1) for w in fades}
        self._still = _still_among(self._faded, self._start)
        self._has_one_optimizer = len({weight.holder for weight in leaves}) == 1

    def _is_flat(self) -> bool:
        """Whether the loss has hardly fallen since its first steps."""
        if not (self._last_losses and self._has_one_optimizer):
            return False
        first = statistics.median(self._first_losses)
        return statistics.median(self._last_losses) > first - 0.1 * abs(first)

    def conclude(self) -> Iterator[Finding]:
        fade, steps = self._fade, self._last_step - self._first_step
        if fade is None or steps < _FEWEST_STEPS or (fade.is_one_call and not self._is_flat()):
            return
        if all(self._norms.get(weight, 0) > _REVIVAL * norm for weight, norm in self._examined_norms.items()):
            return
        if fade.is_recurrent:
            yield from self._of_recurrence(fade)
            return
        if weights := [weight for weight in self._still if weight in self._faded]:
            effect = f"{{names}} have moved by less than {_STILL:.0%} in {steps:,} steps"
        elif self._faded and fade.factor >= _DEEP_FADE and steps >= _PLATEAU and self._is_flat():
            weights, effect = (
                [*self._faded],
                f"{{names}} learn nothing: the loss is flat after {steps:,} steps",
            )
        else:
            return
        way = "one saturated call" if fade.is_one_call else f"{fade.layers} layers, mostly in"
        message = (
            f"The gradient shrinks by a factor of {fade.factor:.0e} on its way back through {way} "
            f"{'of ' * fade.is_one_call}{' and '.join(fade.calls)}, so that {effect}."
        )
        yield self.finding("vanishing-gradient", fade.line, self._first_step, weights, message, _fix(fade))

    def _of_recurrence(self, fade: _Fade) -> Iterator[Finding]:
        weights = [weight for weight in self._still if weight in self._faded]
        if not weights or self._passes < _RECURRENT_PLATEAU or not self._is_flat():
            return
        if statistics.median(self._last_losses) < self._first_losses[0] - 0.6 * abs(self._first_losses[0]):
            return
        message = (
            f"The gradient shrinks by a factor of {fade.factor:.0e} on its way back through the timesteps of "
            "this recurrence. So {names}, which come before it, hardly move, and the loss is flat."
        )
        fix = "Give their output to every timestep or to the layer after the recurrence, not only to the first state."
        if fade.scan is not None:
            fix = (
                f"Let the step of the scan at {fade.scan.seen_from(fade.line)} capture their output and use it at "
                "every timestep, or give it to the layer after the scan, and not only to init."
            )
        yield self.finding("vanishing-gradient", fade.line, self._first_step, weights, message, fix)


def _is_trained(weight: Weight) -> bool:
    return weight.is_trained or weight.has_moved


def _strongest_consumer(vertex: Vertex) -> Vertex | None:
    return max(vertex.arrivals(), key=lambda pair: pair[1] or 0.0, default=(None,))[0]


def _user_of(leaf: Vertex) -> Vertex | None:
    """The call that uses a weight. Of several, the one that gives it the largest gradient."""
    vertex = _strongest_consumer(leaf)
    while vertex is not None and vertex.kind in _CARRIERS:
        vertex = _strongest_consumer(vertex)
    return vertex


def _last_reached(leaf: Vertex) -> Vertex | None:
    """The call that uses a weight. If its gradient has underflowed, the last call on the way that got any."""
    if (user := _user_of(leaf)) is None or user.received:
        return user
    waiting, seen = [user], {user}
    for vertex in waiting:
        for consumer, _ in vertex.consumers:
            if 0 < (norm := consumer.received) < _UNDERFLOW:
                return consumer
            if not norm and consumer not in seen:
                seen.add(consumer)
                waiting.append(consumer)
    return None


def _weights_of(vertex: Vertex) -> Iterator[Weight]:
    for producer in vertex.producers:
        while producer is not None and producer.kind in _CARRIERS and producer.producers:
            producer = producer.producers[0]
        if producer is not None and producer.weight is not None and _is_trained(producer.weight):
            yield producer.weight


def _peaks(ran: list[Vertex]) -> dict[Vertex, float]:
    """For each vertex, the largest gradient that a layer has received on the strongest way from the loss to it."""
    peaks: dict[Vertex, float] = {}
    for vertex in ran:
        if (consumer := _strongest_consumer(vertex)) is not None:
            is_layer = any(_weights_of(vertex))
            peaks[vertex] = max(peaks.get(consumer, 0.0), vertex.received if is_layer else 0.0)
    return peaks


def _fade_to(leaf: Vertex) -> _Fade | None:
    """None if the fade is the work of a gate or two, or if a recurrence only forgets a learnt first state."""
    path, vertex = [], _last_reached(leaf)
    while vertex is not None and vertex.received:
        path.append(vertex)
        vertex = _strongest_consumer(vertex)
    layers = [vertex for vertex in path if any(_weights_of(vertex))]
    if not layers:
        return None
    del path[path.index(max(layers, key=lambda vertex: vertex.received)) + 1 :]
    uses = Counter(weight for vertex in path for weight in set(_weights_of(vertex)))
    drops = {
        later: math.log(later.received / earlier.received) for earlier, later in itertools.pairwise(path)
    }
    if not drops:
        return None
    worst, total = sorted(drops, key=drops.__getitem__, reverse=True), sum(drops.values())
    if worst[0].timesteps or worst[0].kind in fused_rnn.KINDS or max(uses.values(), default=0) > 2:
        user = _user_of(leaf)
        if user is None or user.kind not in _LAYER_KINDS or total < math.log(_DEEP_FADE):
            return None
        line = _worst_line(drops)
        scan = scan_around(next(vertex for vertex in worst if vertex.line == line).call.stack)
        return _Fade(math.exp(min(total, 700)), 0, line, [], False, False, is_recurrent=True, scan=scan)
    count = len(set(layers).intersection(path))
    is_sustained = count >= _LAYERS and total - sum(map(drops.__getitem__, worst[:2])) >= math.log(_SUSTAINED)
    if not is_sustained and not (worst[0].kind in SIGMOIDS and drops[worst[0]] >= math.log(_FADE)):
        return None
    by_name: Counter[str] = Counter()
    for vertex in drops if is_sustained else worst[:1]:
        by_name[vertex.call.name] += drops[vertex]  # type: ignore[assignment]
    calls = [name for name, drop in by_name.most_common(2) if drop > 0.2 * total]
    is_squashed = any(vertex.kind in SIGMOIDS and [vertex.call.name] == calls[:1] for vertex in drops)
    line = _worst_line(drops) if is_sustained else worst[0].line
    return _Fade(
        math.exp(min(total, 700)), count, line, calls or ["many calls"], is_squashed, not is_sustained
    )


def _worst_line(drops: dict[Vertex, float]) -> Line:
    totals: dict[Line, float] = {}
    for vertex, drop in drops.items():
        totals[vertex.line] = totals.get(vertex.line, 0.0) + drop
    return max(totals, key=totals.__getitem__)


def _still_among(faded: dict[Weight, float], start: Snapshot) -> list[Weight]:
    """Those that have hardly moved, while some other weight has."""
    moved = shifts(start, snapshot(start))
    # For each element, so that a bias that starts at zero can be compared with a matrix.
    moves = {w: x.distance / math.sqrt(t.numel()) for w, x in moved.items() if (t := w.tensor()) is not None}
    limit = _STILL * max(moves.values(), default=0.0)
    slow = (weight for weight in faded if weight in start and moves.get(weight, 0.0) < limit)
    still = [w for w in slow if w not in moved or not 0 < _STILL * moved[w].size < moved[w].distance]
    # A bias before a norm layer is still in any run.
    has_matrix = any(getattr(weight.tensor(), "ndim", 0) > 1 for weight in still)
    return still if has_matrix or 2 * len(still) > len(faded) else []


def _fix(fade: _Fade) -> str:
    if fade.is_one_call:
        return "Bring its input near zero: standardise the features, and start the bias before it at zero."
    start = "initialise the weights with nn.init.kaiming_normal_"
    first = (
        f"Use nn.ReLU between the layers and {start}"
        if fade.is_squashed
        else (f"Keep each layer's gain near 1: {start}, and drop any small factor")
    )
    return f"{first}. Or add skip connections: h = h + layer(h)."
