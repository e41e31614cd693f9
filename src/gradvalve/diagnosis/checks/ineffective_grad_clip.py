"""`ineffective-clip` on `.grad`: too early, too late, on scaled gradients, on nothing, or undone by the optimizer."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from gradvalve.diagnosis.capture import events, measure
from gradvalve.diagnosis.capture.source import is_discarded
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.optim.histories import rules_of

# A limit this small is meant to make the steps small.
_TINY_LIMIT = 1e-2
_ATTACH = "gv.attach(optimizer, grads=gv.{rule}({limit:g})) clips at the right moment by itself."
_MOVE = "Move it between backward() and step(); or remove it, since " + _ATTACH

# For each way in which a clip can fail, the message and the fix.
_WORDS = {
    "empty": (
        "{call} is given no parameters: an iterator such as model.parameters() can be read only once.",
        "Pass a list, or call model.parameters() each time; or remove it, since " + _ATTACH,
    ),
    "nothing": (
        "{call} is given tensors that never have a .grad, and the optimizer steps on unclipped gradients.",
        "Pass the parameters that the optimizer holds; or remove it, since " + _ATTACH,
    ),
    "early": ("{call} runs before backward(), so step() uses the gradient of {names} unclipped.", _MOVE),
    "late": ("{call} runs after step(), which has already used the gradient of {names} unclipped.", _MOVE),
    "scaled": (
        "{call} runs before unscale_(), on gradients that are {scale:,.0f} times too large. The true gradient "
        "of {names} is cut to a limit that many times too small.",
        "Call scaler.unscale_(optimizer) before it; or remove it, since " + _ATTACH,
    ),
    "dropped": (
        "{call} returns a clipped copy, and the gradient of {names} stays as it was.",
        "Write {call}_, which works in place; or remove it, since " + _ATTACH,
    ),
    "undone": (
        "{call} cuts every gradient to {limit:g}, but this optimizer divides by the gradient's own size, so "
        "{names} still take full-size steps.",
        "Clip the step in its place: gv.attach(optimizer, updates=gv.{rule}({limit:g})).",
    ),
}


@dataclasses.dataclass
class _Site:
    """One line that clips, over the whole run."""

    call: str
    limit: float
    weights: set[Weight] = dataclasses.field(default_factory=set)
    outcomes: Counter[str] = dataclasses.field(default_factory=Counter)
    first_steps: dict[str, int] = dataclasses.field(default_factory=dict)
    scale: float = 1.0
    was_last_empty: bool = False
    knew_scale: bool = False
    # Its calls since the last backward pass or step: for each weight, what goes wrong if backward comes next.
    pending: dict[Weight, str] = dataclasses.field(default_factory=dict)
    pending_since: int = 0
    has_cut_hard: bool = False
    has_seen_gradients: bool = False

    def settle(self, weights: Iterable[Weight]) -> list[str]:
        """Removes these weights from `pending`, and returns what it had for them."""
        return [self.pending.pop(weight) for weight in weights if weight in self.pending]

    def note(self, outcome: str, step: int) -> None:
        self.outcomes[outcome] += 1
        self.first_steps.setdefault(outcome, step)


class IneffectiveGradClip(Check):
    def __init__(self, run: events.Run) -> None:
        super().__init__(run)
        self._sites: dict[Line, _Site] = {}
        # The weights whose gradient a step has used, with no backward pass since.
        self._used_up: set[Weight] = set()
        self._has_unclipped_steps = False

    def on_clip(self, event: events.GradClipped) -> None:
        step, is_new = self.run.step, event.line not in self._sites
        site = self._sites.setdefault(event.line, _Site(event.call, event.limit))
        site.weights.update(event.weights)
        if event.is_copy:
            if is_new:
                site.note("dropped" if is_discarded(event.line, event.call) else "effective", step)
            return
        site.limit, site.knew_scale = event.limit, self.run.knows_scale
        site.was_last_empty = not event.tensors
        if not event.weights:
            if not any(tensor.is_leaf and tensor.grad is not None for tensor in event.tensors):
                site.note("nothing" if event.tensors else "empty", step)
            return
        site.has_cut_hard = event.size > 10 * event.limit
        site.has_seen_gradients |= event.size != 0
        for weight in event.weights:
            is_late = weight in self._used_up and event.size != 0
            site.pending_since = site.pending_since if site.pending else max(0, step - is_late)
            site.pending[weight] = "late" if is_late else "early"

    def on_backward(self, event: events.BackwardEnded) -> None:
        self._after_backward({leaf.weight for leaf in event.graph.leaves if leaf.weight})

    def on_unseen_backward(self, event: events.BackwardUnseen) -> None:
        self._after_backward(self._used_up.union(*(site.pending for site in self._sites.values())))

    def _after_backward(self, reached: set[Weight]) -> None:
        """A clip that a backward pass follows, and not a step, came too early or too late."""
        self._used_up -= reached
        for site in self._sites.values():
            if outcomes := site.settle(reached):
                site.note("early" if "early" in outcomes else "late", site.pending_since)

    def on_unscaling(self, event: events.Unscaled) -> None:
        scale = self.run.scale or 1
        for site in self._sites.values():
            if site.settle(event.weights):
                # A limit that the script has multiplied by the scale is right as it is.
                is_scaled_too = site.limit >= (1e-3 * scale if site.knew_scale else max(100, 1e-2 * scale))
                site.scale = max(site.scale, scale)
                site.note("effective" if is_scaled_too or scale <= 1 else "scaled", site.pending_since)

    def on_step(self, event: events.Stepped) -> None:
        self._after_step(list(event.tensors), event)

    def on_skipped_step(self, event: events.StepSkipped) -> None:
        self._after_step([w for w in event.weights if getattr(w.tensor(), "grad", None) is not None], None)

    def _after_step(self, weights: list[Weight], step: events.Stepped | None) -> None:
        is_clipped = False
        for site in self._sites.values():
            if site.settle(weights):
                is_clipped = True
                is_undone = site.has_cut_hard and site.limit <= _TINY_LIMIT and step and _ignores_size(step)
                site.note("undone" if is_undone else "effective", self.run.step)
        self._has_unclipped_steps |= bool(weights) and not is_clipped
        self._used_up.update(weights)

    def _verdict(self, site: _Site) -> str | None:
        outcomes, has_stepped = site.outcomes, self.run.has_stepped
        if outcomes["scaled"] or outcomes["dropped"]:
            return "scaled" if outcomes["scaled"] else "dropped"
        if site.was_last_empty and outcomes["empty"] >= outcomes["effective"]:
            return "empty" if self._has_unclipped_steps or not has_stepped else None
        if outcomes["undone"]:
            return "undone" if outcomes["undone"] > 4 * outcomes["effective"] else None
        if outcomes["effective"]:
            return None
        late = outcomes["late"] + ("late" in site.pending.values())
        if (late or outcomes["early"]) and any(weight.is_optimized for weight in site.weights):
            return "late" if late >= outcomes["early"] else "early"
        if outcomes["early"] and not site.has_seen_gradients and not has_stepped:
            return "early"
        if not any(weight.was_reached for weight in site.weights) and self._has_unclipped_steps:
            return "nothing"
        return None

    def conclude(self) -> Iterator[Finding]:
        for line, site in self._sites.items():
            if self.run.passes and (verdict := self._verdict(site)) is not None:
                weights = site.weights
                if verdict in ("empty", "nothing"):
                    weights = {weight for weight in self._used_up | weights if weight.is_optimized}
                rule = "ClipNorm" if "norm" in site.call else "ClipValue"
                words = (text.format(**vars(site), names="{names}", rule=rule) for text in _WORDS[verdict])
                step = site.first_steps.get(verdict, site.pending_since)
                yield self.finding("ineffective-clip", line, step, weights, *words)


def _ignores_size(step: events.Stepped) -> bool:
    """Whether the step was far larger than plain descent would make it, and nothing limits the update."""
    if not all(key.startswith("grads/") for key in rules_of(step.optimizer)):
        return False
    samples = (measure.sample(tensor.grad) for tensor in step.tensors.values())
    pull = math.hypot(*(measure.norm_of_values(sample) for sample in samples if sample is not None))
    change = math.hypot(*(norm for _, _, norm in step.changes.values()))
    return change > 20 * max(step.rates.values()) * pull > 0
