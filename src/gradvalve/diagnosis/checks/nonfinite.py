"""A NaN or inf in the loss (`nonfinite-loss`), or in a gradient from unused (`masked-nan`) or used elements."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from gradvalve._torch.nodes import FINITE_SLOPE, LEAF
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import (
    BackwardEnded,
    BadLossTested,
    NodeRan,
    PassEnded,
    PassStarting,
    Run,
    ScriptRaised,
    Stepped,
)
from gradvalve.diagnosis.capture.graph import SEED, Graph, Vertex, origins
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.stops import AnomalyRaised, BadValueMet
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks import _advice as advice
from gradvalve.diagnosis.checks import _masking as masking
from gradvalve.diagnosis.checks._masking import key_of
from gradvalve.diagnosis.checks._stops import Stops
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
        self._stops = Stops()
        # As they were when the pass began: an optimizer may step from one of its hooks.
        self._step, self._had_bad_weights = 0, False
        self._is_accumulating = False
        self._selections: dict[tuple[Line, str], str] = {}  # Masks that were found without a second pass.

    def on_bad_value(self, event: BadValueMet) -> None:
        self._stops.note_value(event, self.run.step)

    def on_bad_loss_tested(self, event: BadLossTested) -> None:
        self._stops.note_loss(event.source, self.run.step)

    def on_error(self, event: ScriptRaised) -> None:
        self._stops.note_error(event.error)

    def on_anomaly(self, event: AnomalyRaised) -> None:
        self.on_backward(event.whole)

    def on_pass_starting(self, event: PassStarting) -> None:
        self._step, self._had_bad_weights = self.run.step, self.run.weights_are_nonfinite
        self._is_accumulating = True

    def on_node(self, event: NodeRan) -> None:
        vertex = event.vertex
        if vertex.nonfinite is None or not vertex.consumers or measure.is_bad(vertex.received):
            return
        if not (self._had_bad_weights or key_of(vertex) in self._verdicts):
            mask = masking.selection_of(vertex, event.grad_inputs)
            if mask is not None and not masking.why_mask_is_wrong(vertex, mask):
                self._selections[key_of(vertex)] = f"{mask.call.name} on {mask.line.seen_from(vertex.line)}"

    def on_pass(self, event: PassEnded) -> None:
        self._stops.note_pass()
        self._selections.clear()
        self._is_accumulating = False

    def on_backward(self, event: BackwardEnded) -> None:
        run, graph = self.run, event.graph
        if self._latest_call != run.step_calls:
            self._latest, self._latest_call = set(), run.step_calls
        if event.is_finite:
            return
        if not self._is_accumulating:
            self._step, self._had_bad_weights = run.step, run.weights_are_nonfinite
        has_just_spoiled = run.weights_are_nonfinite and not self._had_bad_weights
        # Once a weight is not finite, every later NaN is only an effect.
        is_explained = (self._incidents or self._had_bad_weights) and not has_just_spoiled
        if is_explained and not all(measure.is_finite(v.weight.tensor()) for v in graph.vertices if v.weight):
            if not run.weights_are_nonfinite:  # The script updates its weights by hand.
                self._mark_latest_harmful()
        elif event.has_bad_loss:
            new = _bad_loss(event.loss_source, graph.ran[0].line, self._step, "The loss is not finite.")
            earlier = (x for x in self._incidents.values() if x.line == new.line and not x.is_overflow)
            incident = next(earlier, None) or self._incidents.setdefault(("loss", new.line), new)
            self._count(incident, event.bad_leaves)
        else:
            self._judge_gradients(event)
        if has_just_spoiled:
            self._mark_latest_harmful()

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
        fresh = [vertex for vertex in culprits if key_of(vertex) not in self._verdicts]
        # In float16, an operation with a finite slope and finite inputs can only have overflowed.
        new = [v for v in fresh if not (_is_half(v) and v.kind in _FINITE_SLOPE and not v.call.nan_source)]
        factor = 1 / scale if scale else 1.0
        # Those that go away when the pass is replayed without the loss scale are overflows too.
        if factor < 1 and any(map(_is_half, new)):
            keys, again = set(map(key_of, new)), None
            if any(self._replays[key] < _REPLAYS_PER_LINE for key in keys):
                self._replays.update(keys)
                again = event.replay(False, factor)
            remaining = set() if again is None else _keys_at_fault(again)
            new = [vertex for vertex in new if key_of(vertex) in remaining]
        overflows = set(fresh).difference(new)
        if new:
            self._give_verdicts(new, event.graph, event.replay(True, factor))
        reached: dict[_Incident, list[Vertex]] = {}
        for vertex, leaves in culprits.items():
            incident = self._of_overflow(vertex) if vertex in overflows else self._verdicts[key_of(vertex)]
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
        genuine = set(map(key_of, new)) if masked is None else _keys_at_fault(masked)
        for vertex in new:
            kind, line, nan_source = "nonfinite-gradient", vertex.line, vertex.call.nan_source
            if hooks:
                line, fix = hooks[-1].line, advice.FOR_EDITS
                message = "This hook is given a finite gradient and returns NaN or inf."
            elif vertex.kind in (LEAF, SEED) or vertex.nonfinite is None:
                message, fix = "The gradient that is handed to this line is not finite.", advice.FOR_EDITS
            else:
                kind, ending, fix = self._verdict(vertex, masked, key_of(vertex) in genuine)
                start = advice.describe_slope(vertex.call.name, *vertex.nonfinite[:2], nan_source, line)
                message = f"{start}{ending}{advice.describe_reason(nan_source, line)}"
            # All calls that met the same NaN or inf in the forward pass make one finding.
            cause = nan_source.line if nan_source else line
            made = _Incident(kind, line, self._step, message, fix)
            self._verdicts[key_of(vertex)] = self._incidents.setdefault((kind, cause), made)

    def _verdict(self, vertex: Vertex, masked: Graph | None, is_genuine: bool) -> tuple[str, str, str]:
        """The kind, the end of the sentence on this call's slope, and the fix."""
        source, dropper = vertex.call.nan_source, self._selections.get(key_of(vertex))
        if masked is not None and not is_genuine:
            mask = masking.mask_of(vertex, masked)
            if mask is not None and (why := masking.why_mask_is_wrong(vertex, mask)):
                fix = advice.for_singular_point(vertex.call.name)
                return "nonfinite-gradient", f". The loss uses them, but {why}.", fix
            dropper = (
                "the loss" if mask is None else f"{mask.call.name} on {mask.line.seen_from(vertex.line)}"
            )
        elif masked is not None and not self.run.weights_are_nonfinite:
            dropper = None
        if dropper is not None:
            fix = advice.for_masked(source, masking.is_compiled(vertex))
            return "masked-nan", f", and {dropper} drops all of them.", fix
        ending = ", and the loss uses at least one of them."
        if masked is None:
            ending = ". The pass could not be run again to see whether the loss uses them."
        return "nonfinite-gradient", ending, advice.for_slope(vertex.call.name, source)

    def conclude(self) -> Iterator[Finding | str]:
        found = list(self._reports(list(self._incidents.values())))
        is_explained = self.run.weights_are_nonfinite or any(isinstance(one, Finding) for one in found)
        if not is_explained and (stop := self._stops.stop(self.run.passes)) is not None:
            found += self._reports([_bad_loss(stop.source, stop.source.line, stop.step, stop.outcome)])
        return iter(found)

    def _reports(self, incidents: list[_Incident]) -> Iterator[Finding | str]:
        run = self.run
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


def _bad_loss(source: NanSource | None, backward_line: Line, step: int, outcome: str) -> _Incident:
    line, cause = backward_line, "The loss was computed where it could not be watched."
    if source is not None:
        line, cause = source.line, advice.describe_source(source)
    return _Incident("nonfinite-loss", line, step, f"{cause} {outcome}", advice.for_source(source))


def _is_half(vertex: Vertex) -> bool:
    if vertex.nonfinite is not None:
        return vertex.nonfinite[2]
    tensor = vertex.weight.tensor() if vertex.weight else None
    return tensor is not None and tensor.dtype is torch.float16


def _keys_at_fault(graph: Graph) -> set[tuple[Line, str]]:
    return set(map(key_of, origins(graph, measure.is_bad, graph.bad_leaves())))
