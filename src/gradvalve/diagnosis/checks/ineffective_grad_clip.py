"""`ineffective-clip` on `.grad`: too early, too late, on scaled gradients, on nothing, or undone by the optimizer."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import (
    BackwardEnded,
    BackwardUnseen,
    GradClipped,
    Run,
    Stepped,
    StepSkipped,
    Unscaled,
)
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


class IneffectiveGradClip(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sites: dict[Line, _Site] = {}
        self._used_up: set[Weight] = (
            set()
        )  # Those whose gradient a step has used, with no backward pass since.
        self._has_unclipped_steps = False

    def on_clip(self, event: GradClipped) -> None:
        step, is_new = self.run.step, event.line not in self._sites
        site = self._sites.setdefault(event.line, _Site(event.call, event.limit))
        site.weights.update(event.weights)
        if event.is_copy:
            if is_new:
                self._note(site, "dropped" if is_discarded(event.line, event.call) else "effective", step)
            return
        site.limit, site.was_last_empty, site.knew_scale = (
            event.limit,
            not event.tensors,
            self.run.knows_scale,
        )
        if not event.weights:
            if not any(tensor.is_leaf and tensor.grad is not None for tensor in event.tensors):
                self._note(site, "nothing" if event.tensors else "empty", step)
            return
        site.has_cut_hard = event.size > 10 * event.limit
        site.has_seen_gradients |= event.size != 0
        for weight in event.weights:
            is_late = weight in self._used_up and event.size != 0
            site.pending_since = site.pending_since if site.pending else max(0, step - is_late)
            site.pending[weight] = "late" if is_late else "early"

    def on_backward(self, event: BackwardEnded) -> None:
        self._overwritten({leaf.weight for leaf in event.graph.leaves}.__contains__)

    def on_unseen_backward(self, event: BackwardUnseen) -> None:
        self._overwritten(lambda _: True)

    def _overwritten(self, is_reached: Callable[[Weight], bool]) -> None:
        """A clip that a backward pass follows, and not a step, came too early or too late."""
        self._used_up = set(itertools.filterfalse(is_reached, self._used_up))
        for site in self._sites.values():
            if reasons := {site.pending.pop(weight) for weight in list(filter(is_reached, site.pending))}:
                self._note(site, min(reasons), site.pending_since)

    def on_unscaling(self, event: Unscaled) -> None:
        scale = self.run.scale or 1
        for site in self._sites.values():
            if [site.pending.pop(weight) for weight in event.weights if weight in site.pending]:
                # A limit that the script has multiplied by the scale is right as it is.
                is_scaled_too = site.limit >= (1e-3 * scale if site.knew_scale else max(100, 1e-2 * scale))
                site.scale = max(site.scale, scale)
                self._note(site, "effective" if is_scaled_too or scale <= 1 else "scaled", site.pending_since)

    def on_step(self, event: Stepped) -> None:
        self._used(list(event.tensors), lambda: _ignores_gradient_size(event))

    def on_skipped_step(self, event: StepSkipped) -> None:
        self._used([w for w in event.weights if getattr(w.tensor(), "grad", None) is not None], lambda: False)

    def _used(self, weights: list[Weight], ignores_size: Callable[[], bool]) -> None:
        is_clipped = False
        for site in self._sites.values():
            if [site.pending.pop(weight) for weight in weights if weight in site.pending]:
                is_clipped = True
                is_undone = site.has_cut_hard and site.limit <= _TINY_LIMIT and ignores_size()
                self._note(site, "undone" if is_undone else "effective", self.run.step)
        self._has_unclipped_steps |= bool(weights) and not is_clipped
        self._used_up.update(weights)

    def _note(self, site: _Site, outcome: str, step: int) -> None:
        site.outcomes[outcome] += 1
        site.first_steps.setdefault(outcome, step)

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


def _ignores_gradient_size(step: Stepped) -> bool:
    """Whether the step was far larger than plain descent would make it, and nothing limits the update."""
    if not all(key.startswith("grads/") for key in rules_of(step.optimizer)):
        return False
    samples = (measure.sample(tensor.grad) for tensor in step.tensors.values())
    pull = math.hypot(*(measure.norm(sample) or 0.0 for sample in samples if sample is not None))
    change = math.hypot(*(norm for _, _, norm in step.changes.values()))
    return change > 20 * max(step.rates.values()) * pull > 0
