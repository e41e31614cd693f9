"""A NaN or inf in the loss (`nonfinite-loss`), or in a gradient from unused (`masked-nan`) or used elements."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from gradvalve._torch.nodes import FINITE_SLOPE, LEAF
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import BackwardEnded, BadLossTested, PassEnded, Run, Stepped
from gradvalve.diagnosis.capture.graph import SEED, Graph, Vertex, origins, toward_loss
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks import _advice as advice
from gradvalve.diagnosis.findings import Finding, Line, counted

_FINITE_SLOPE = FINITE_SLOPE | {SEED}
_REPLAYS_PER_LINE = 3
_RARE = 0.25  # A NaN in at most this share of the passes, and kept from the weights, is only a note.


@dataclasses.dataclass(eq=False)
class _Incident:
    """One cause of NaN or inf, over the whole run."""

    kind: str
    line: Line
    step: int
    message: str
    fix: str
    is_overflow: bool = False  # Of float16. With a GradScaler that is routine, if the step is skipped.
    weights: set[Weight] = dataclasses.field(default_factory=set)
    passes: int = 0
    was_hidden_by_scaler: bool = False  # Whether a GradScaler was in use, which skips such steps.
    is_harmful: bool = False  # Whether it reached the weights, or would have.


class NonFinite(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._incidents: dict[Any, _Incident] = {}
        self._verdicts: dict[tuple[Line, str], _Incident] = {}  # By the node at which the gradient goes bad.
        self._replays: Counter[tuple[Line, str]] = Counter()
        self._latest: set[_Incident] = set()  # Those of the passes since the last step.
        self._latest_call = 0  # `run.step_calls` during those passes.
        # A bad loss that the script has tested and no backward pass has followed yet, and its step.
        self._tested: tuple[NanSource, int] | None = None
        self._has_guard = False  # Whether the script has gone on after such a loss, and so handles it.

    def on_bad_loss_tested(self, event: BadLossTested) -> None:
        self._tested = self._tested or (event.source, self.run.step)

    def on_pass(self, event: PassEnded) -> None:
        self._has_guard, self._tested = self._has_guard or self._tested is not None, None

    def on_backward(self, event: BackwardEnded) -> None:
        run, graph = self.run, event.graph
        if self._latest_call != run.step_calls:
            self._latest, self._latest_call = set(), run.step_calls
        if event.is_finite:
            return
        # Once a weight is not finite, every later NaN is only an effect.
        is_explained = self._incidents or run.weights_are_nonfinite
        if is_explained and not all(measure.is_finite(v.weight.tensor()) for v in graph.vertices if v.weight):
            if not run.weights_are_nonfinite:  # The script updates its weights by hand.
                self._mark_latest_harmful()
        elif event.has_bad_loss:
            new = _bad_loss(event.loss_source, graph.ran[0].line, run.step)
            earlier = (x for x in self._incidents.values() if x.line == new.line and not x.is_overflow)
            incident = next(earlier, None) or self._incidents.setdefault(("loss", new.line), new)
            self._count(incident, event.bad_leaves)
        else:
            self._judge_gradients(event)

    def on_step(self, event: Stepped) -> None:
        if (overflow := event.overflow) is None:
            return
        if overflow.follows_bad_pass:
            self._mark_latest_harmful()
        elif (source := overflow.gradient_source) is not None:
            cause = advice.describe_source(source)
            message = f"{cause} That is after backward(), in the gradients themselves."
            made = _Incident("nonfinite-gradient", source.line, self.run.step, message, advice.FOR_EDITS)
            incident = self._incidents.setdefault(source.line, made)
            incident.weights.update(overflow.weights)
            incident.is_harmful = True

    def _mark_latest_harmful(self) -> None:
        for incident in self._latest:
            incident.is_harmful = True

    def _count(self, incident: _Incident, leaves: list[Vertex]) -> None:
        # After the first pass only trained weights are added: a script may make a new leaf at each step.
        weights = filter(None, (leaf.weight for leaf in leaves))
        incident.weights.update(weight for weight in weights if weight.is_trained or not incident.passes)
        self.run.weights.look_up(() if incident.passes else incident.weights)
        incident.passes += 1
        incident.was_hidden_by_scaler |= self.run.scale is not None
        self._latest.add(incident)

    def _judge_gradients(self, event: BackwardEnded) -> None:
        scale, culprits = self.run.scale, origins(event.graph, measure.is_bad, event.bad_leaves)
        fresh = [vertex for vertex in culprits if _key(vertex) not in self._verdicts]
        # In float16, an operation with a finite slope and finite inputs can only have overflowed.
        new = [v for v in fresh if not (_is_half(v) and v.kind in _FINITE_SLOPE and not v.call.nan_source)]
        factor = 1 / scale if scale else 1.0
        # Those that go away when the pass is replayed without the loss scale are overflows too.
        if factor < 1 and any(map(_is_half, new)):
            keys, again = set(map(_key, new)), None
            if any(self._replays[key] < _REPLAYS_PER_LINE for key in keys):
                self._replays.update(keys)
                again = event.replay(False, factor)
            remaining = set() if again is None else _keys_at_fault(again)
            new = [vertex for vertex in new if _key(vertex) in remaining]
        overflows = set(fresh).difference(new)
        if new:
            self._give_verdicts(new, event.graph, event.replay(True, factor))
        reached: dict[_Incident, list[Vertex]] = {}
        for vertex, leaves in culprits.items():
            incident = self._of_overflow(vertex) if vertex in overflows else self._verdicts[_key(vertex)]
            reached.setdefault(incident, []).extend(leaves)
        for incident, leaves in reached.items():
            self._count(incident, leaves)
            incident.is_harmful |= scale is not None and scale <= 1

    def _of_overflow(self, vertex: Vertex) -> _Incident:
        message = f"The gradient of {vertex.call.name} overflows float16, whose largest value is 65,504."
        made = _Incident("nonfinite-gradient", vertex.line, self.run.step, message, advice.FOR_OVERFLOW, True)
        return self._incidents.setdefault("overflow", made)

    def _give_verdicts(self, new: list[Vertex], graph: Graph, masked: Graph | None) -> None:
        """`masked` is the pass run again with its masks respected. A NaN that is gone there was masked."""
        hooks = [x for x in graph.hook_runs if measure.is_bad(x.after) and not measure.is_bad(x.before)]
        genuine = set(map(_key, new)) if masked is None else _keys_at_fault(masked)
        for vertex in new:
            is_masked = _key(vertex) not in genuine
            line, nan_source = vertex.line, vertex.call.nan_source
            if vertex.kind in (LEAF, SEED) or vertex.nonfinite is None:
                message, fix = "The gradient that is handed to this line is not finite.", advice.FOR_EDITS
            else:
                count, size, _ = vertex.nonfinite
                message = advice.describe_slope(vertex.call.name, count, size, nan_source, line)
                fix = advice.for_slope(vertex.call.name)
            if hooks:
                line, fix, is_masked = hooks[-1].line, advice.FOR_EDITS, False
                message = "This hook is given a finite gradient and returns NaN or inf."
            elif is_masked and masked is not None:
                # A checkpoint makes new nodes in each pass, so those are matched by line and kind.
                twins = (other for other in masked.ran if _key(other) == _key(vertex))
                twin = masked.by_node.get(vertex.node) or next(twins, None)
                # The mask is the nearest call on the way to the loss that puts zeros into the gradient.
                mask = twin and next((v for v in (*toward_loss(twin), twin) if v.adds_zeros), None)
                dropper = "the loss" if mask is None else f"{mask.call.name} on {mask.line.seen_from(line)}"
                message, fix = f"{message}, and {dropper} drops all of them.", advice.FOR_MASKED
            elif masked is None:
                message += ". The pass could not be run again to see whether the loss uses them."
            elif vertex.nonfinite is not None:
                message += ", and the loss uses at least one of them."
            kind = "masked-nan" if is_masked else "nonfinite-gradient"
            # All calls that met the same NaN or inf in the forward pass make one finding.
            cause = nan_source.line if nan_source else line
            made = _Incident(kind, line, self.run.step, message, fix)
            self._verdicts[_key(vertex)] = self._incidents.setdefault((kind, cause), made)

    def conclude(self) -> Iterator[Finding | str]:
        run, incidents = self.run, list(self._incidents.values())
        if self._tested and not (self._has_guard or incidents or run.weights_are_nonfinite):
            source, step = self._tested
            incidents.append(_bad_loss(source, source.line, step))
        for one in incidents:
            if one.is_overflow and not one.is_harmful and (one.was_hidden_by_scaler or run.step):
                continue
            is_rare = one.passes <= max(1, _RARE * run.passes) and one.step + 1 < run.step
            was_skipped = run.has_stepped and not (one.is_harmful or one.was_hidden_by_scaler)
            if is_rare and one.weights and was_skipped:
                yield (
                    f"{one.line} made a NaN or inf in {counted(one.passes, 'backward pass')} of "
                    f"{run.passes:,}, and the script kept it from the weights. {one.message}"
                )
            else:
                message = one.message + " It reaches {names}." * bool(one.weights)
                yield self.finding(one.kind, one.line, one.step, one.weights, message, one.fix)


def _bad_loss(source: NanSource | None, backward_line: Line, step: int) -> _Incident:
    line, cause = backward_line, "The loss was computed where it could not be watched."
    if source is not None:
        line, cause = source.line, advice.describe_source(source)
    message = f"{cause} The loss is not finite."
    return _Incident("nonfinite-loss", line, step, message, advice.for_source(source))


def _key(vertex: Vertex) -> tuple[Line, str]:
    return vertex.line, vertex.kind


def _is_half(vertex: Vertex) -> bool:
    if vertex.nonfinite is not None:
        return vertex.nonfinite[2]
    tensor = vertex.weight.tensor() if vertex.weight else None
    return tensor is not None and tensor.dtype is torch.float16


def _keys_at_fault(graph: Graph) -> set[tuple[Line, str]]:
    return set(map(_key, origins(graph, measure.is_bad, graph.bad_leaves())))
