"""`ineffective-clip` on `.grad`: at the wrong moment, on scaled gradients or on nothing, or with a useless limit."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from gradvalve.diagnosis.capture import events, measure
from gradvalve.diagnosis.capture.user_code import is_discarded
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.optim.histories import rules_of

# A limit this small is meant to make the steps small.
_TINY_LIMIT = 1e-2
_ATTACH = "gv.attach(optimizer, grads=gv.{rule}({limit:g}))"
_OR_REMOVE = f"; or remove it, since {_ATTACH} clips at the right moment by itself."
_MOVE = "Move it between backward() and step()" + _OR_REMOVE

# The message and the fix for each way to fail.
_MESSAGES = {
    "empty": (
        "{call} is given no parameters: an iterator such as model.parameters() can be read only once.",
        "Pass a list, or call model.parameters() each time" + _OR_REMOVE,
    ),
    "nothing": (
        "{call} is given tensors that never have a .grad, and the optimizer steps on unclipped gradients.",
        "Pass the parameters that the optimizer holds" + _OR_REMOVE,
    ),
    "early": ("{call} runs before backward(), so step() uses the gradient of {names} unclipped.", _MOVE),
    "late": ("{call} runs after step(), which has already used the gradient of {names} unclipped.", _MOVE),
    "scaled": (
        "{call} runs before unscale_(), on gradients that are {scale:,.0f} times too large. The true gradient "
        "of {names} is cut to a limit that many times too small.",
        "Call scaler.unscale_(optimizer) before it" + _OR_REMOVE,
    ),
    "scaled midway": (
        "{call} runs after each micro-batch, on gradients that are {scale:,.0f} times too large. The true "
        "gradient of {names} is cut to a limit that many times too small.",
        "Move it out of the accumulation loop: call scaler.unscale_(optimizer) and then the clip once, just "
        "before scaler.step(optimizer)" + _OR_REMOVE,
    ),
    "midway": (
        "{call} cuts the partial sum after each backward pass, so the earlier micro-batches of a step count for "
        "less than the later ones in the gradient of {names}.",
        "Move it out of the accumulation loop, to just before step()" + _OR_REMOVE,
    ),
    "not positive": (
        "{call} is given a limit of {limit:g}. That does not turn it off: it {effect} every gradient of {names}.",
        "Give it a limit above zero, or skip the call when you want no clipping: if limit > 0: ...",
    ),
    "dropped": (
        "{call} returns a clipped copy, and the gradient of {names} stays as it was.",
        "Write {call}_, which works in place" + _OR_REMOVE,
    ),
    "undone": (
        "{call} cuts every gradient to {limit:g}, but this optimizer divides by the gradient's own size, so "
        "{names} still take full-size steps.",
        "Remove it, and lower the learning rate, which sets the size of these steps. Or clip the step in its place: "
        "gv.attach(optimizer, updates=gv.{rule}({limit:g})).",
    ),
}


@dataclasses.dataclass
class _ClipLine:
    """One line that clips, over the whole run."""

    call: str
    limit: float
    weights: set[Weight] = dataclasses.field(default_factory=set)
    outcomes: Counter[str] = dataclasses.field(default_factory=Counter)  # "effective", or a key of _MESSAGES.
    first_steps: dict[str, int] = dataclasses.field(default_factory=dict)
    scale: float = 1.0
    was_last_empty: bool = False
    knew_scale: bool = False
    # For each weight clipped since the last backward pass or step, the outcome if a backward pass comes next.
    pending: dict[Weight, str] = dataclasses.field(default_factory=dict)
    pending_since: int = 0
    has_cut_hard: bool = False  # Whether its last gradient was over ten times the limit.
    has_seen_gradients: bool = False
    has_acted: bool = False  # In its latest call.
    has_cut_midway: bool = False  # Whether it has acted on a sum that a later pass added to.

    @property
    def is_midway_as_a_rule(self) -> bool:
        return 2 * self.outcomes["midway"] >= self.outcomes["effective"] > 0

    def settle(self, weights: Iterable[Weight]) -> list[str]:
        """Pops these weights from `pending`."""
        return [self.pending.pop(weight) for weight in weights if weight in self.pending]

    def note(self, outcome: str, step: int) -> None:
        self.outcomes[outcome] += 1
        self.first_steps.setdefault(outcome, step)


class IneffectiveGradClip(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._clips: dict[Line, _ClipLine] = {}
        # The weights whose gradient a step has used, with no backward pass since.
        self._stepped_on: set[Weight] = set()
        self._has_unclipped_steps = False

    def on_clip(self, event: events.GradClipped) -> None:
        step, is_new = self.run.step, event.line not in self._clips
        clip = self._clips.setdefault(event.line, _ClipLine(event.call, event.limit))
        clip.weights.update(event.weights)
        if event.is_copy:
            if is_new:
                clip.note("dropped" if is_discarded(event.line, event.call) else "effective", step)
            return
        clip.limit, clip.knew_scale = event.limit, self.run.knows_scale
        clip.was_last_empty = not event.tensors
        if not event.weights:
            if not any(tensor.is_leaf and tensor.grad is not None for tensor in event.tensors):
                clip.note("nothing" if event.tensors else "empty", step)
            return
        clip.has_cut_hard = event.size > 10 * event.limit
        clip.has_seen_gradients |= event.size != 0
        clip.has_acted = event.acts or (clip.has_acted and bool(clip.pending))
        for weight in event.weights:
            is_late = weight in self._stepped_on and event.size != 0
            if not clip.pending:
                clip.pending_since = max(0, step - is_late)
            clip.pending[weight] = "late" if is_late else "midway" if event.size else "early"

    def on_clear(self, event: events.GradCleared) -> None:
        for clip in self._clips.values():
            for weight in event.weights if clip.pending else ():
                if clip.pending.get(weight) == "midway":
                    clip.pending[weight] = "early"

    def on_pass(self, event: events.PassEnded) -> None:
        if self._clips:
            self._after_backward(set(event.norms), event.accumulates)
        else:
            self._stepped_on.difference_update(event.norms)

    def on_unseen_backward(self, event: events.BackwardUnseen) -> None:
        self._after_backward(self._stepped_on.union(*(clip.pending for clip in self._clips.values())), False)

    def _after_backward(self, reached: set[Weight], accumulates: bool) -> None:
        """A clip that a backward pass follows, and not a step, came too early or too late."""
        self._stepped_on -= reached
        for clip in self._clips.values():
            if outcomes := clip.settle(reached):
                clip.note("late" if set(outcomes) == {"late"} else "early", clip.pending_since)
                if accumulates and "midway" in outcomes:
                    clip.note("midway", clip.pending_since)
                    clip.has_cut_midway |= clip.has_acted

    def on_unscaling(self, event: events.Unscaled) -> None:
        scale = self.run.scale or 1
        for clip in self._clips.values():
            if clip.settle(event.weights):
                # A limit that the script has multiplied by the scale is right as it is.
                is_scaled_too = clip.limit >= (1e-3 * scale if clip.knew_scale else max(100, 1e-2 * scale))
                clip.scale = max(clip.scale, scale)
                outcome = "effective" if is_scaled_too or scale <= 1 else "scaled"
                clip.note(outcome if clip.limit > 0 else "not positive", clip.pending_since)

    def on_step(self, event: events.Stepped) -> None:
        if not self._clips and self._has_unclipped_steps:
            self._stepped_on.update(event.tensors)
            return
        self._after_step(event.tensors, event)
        for clip in self._clips.values():
            if clip.pending:  # A clip that its step follows is in its place, even if there was no gradient.
                clip.settle(event.rates)

    def on_skipped_step(self, event: events.StepSkipped) -> None:
        self._after_step([w for w in event.weights if getattr(w.tensor(), "grad", None) is not None], None)

    def _after_step(self, weights: Collection[Weight], step: events.Stepped | None) -> None:
        is_clipped = False
        for clip in self._clips.values():
            if clip.settle(weights):
                is_clipped = True
                if clip.limit <= 0:
                    clip.note("not positive", self.run.step)
                elif not (clip.has_cut_hard and clip.limit <= _TINY_LIMIT and step):
                    clip.note("effective", self.run.step)
                elif step.changes:
                    clip.note("undone" if _ignores_size(step) else "effective", self.run.step)
        self._has_unclipped_steps |= bool(weights) and not is_clipped
        self._stepped_on.update(weights)

    def _verdict(self, clip: _ClipLine) -> str | None:
        outcomes, has_stepped = clip.outcomes, self.run.has_stepped
        if outcomes["not positive"] > outcomes["effective"]:
            return "not positive"
        if outcomes["scaled"]:
            return "scaled midway" if outcomes["midway"] else "scaled"
        if outcomes["dropped"]:
            return "dropped"
        if clip.was_last_empty and outcomes["empty"] >= outcomes["effective"]:
            return "empty" if self._has_unclipped_steps or not has_stepped else None
        if outcomes["undone"]:
            return "undone" if outcomes["undone"] > 4 * outcomes["effective"] else None
        if outcomes["effective"]:
            return "midway" if clip.has_cut_midway and clip.is_midway_as_a_rule else None
        late = outcomes["late"] + ("late" in clip.pending.values())
        if (late or outcomes["early"]) and any(weight.is_optimized for weight in clip.weights):
            return "late" if late >= outcomes["early"] else "early"
        if outcomes["early"] and not clip.has_seen_gradients and not has_stepped:
            return "early"
        if not any(weight.was_reached for weight in clip.weights) and self._has_unclipped_steps:
            return "nothing"
        return None

    def conclude(self) -> Iterator[Finding | str]:
        for line, clip in self._clips.items():
            if self.run.passes and (verdict := self._verdict(clip)) is not None:
                weights = clip.weights
                if verdict in ("empty", "nothing"):
                    weights = {weight for weight in self._stepped_on | weights if weight.is_optimized}
                rule = "ClipNorm" if "norm" in clip.call else "ClipValue"
                effect = "zeroes" if clip.limit == 0 else "reverses" if "norm" in clip.call else "overwrites"
                fields = vars(clip) | {"names": "{names}", "rule": rule, "effect": effect}
                words = (text.format(**fields) for text in _MESSAGES[verdict])
                step = clip.first_steps.get(verdict.removesuffix(" midway"), clip.pending_since)
                yield self.finding("ineffective-clip", line, step, weights, *words)
            elif clip.is_midway_as_a_rule:
                yield (
                    f"The clip at {line} runs after each micro-batch. It has not acted on a partial sum yet, but "
                    "when it does it will skew the gradient: move it to just before step()."
                )


def _ignores_size(step: events.Stepped) -> bool:
    """Whether the step was far larger than plain descent would make it, and nothing limits the update."""
    if not all(key.startswith("grads/") for key in rules_of(step.optimizer)):
        return False
    samples = (measure.sample(tensor.grad) for tensor in step.tensors.values())
    grad_norm = math.hypot(*(measure.norm_of_values(sample) for sample in samples if sample is not None))
    change = math.hypot(*(norm for _, _, norm in step.changes.values()))
    return change > 20 * max(step.rates.values()) * grad_norm > 0
