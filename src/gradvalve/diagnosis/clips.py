"""`ineffective-clip` on `.grad`: too early, too late, on scaled gradients, on nothing, or undone by the optimizer."""

import dataclasses
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradvalve.diagnosis import escapes, measure
from gradvalve.diagnosis.findings import Finding, finding, some
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

# A limit this large is there to read the norm, not to clip.
_NO_LIMIT = 1e6
# A limit this small is meant to make the steps small.
_TINY_LIMIT = 1e-2
_ATTACH = "gv.attach(optimizer, grads=gv.{rule}({limit:g})) clips at the right moment by itself."
_MOVE = "Move it between backward() and step(); or remove it, since " + _ATTACH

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


class Clips:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._sites: dict[Line, _Site] = {}
        self._used_up: set[Weight] = set()
        self._has_unclipped_steps = False
        # Whether the script has asked for the loss scale since it scaled this loss.
        self.knows_scale = False
        self._gradients: dict[int, Weight] | None = None

    @property
    def has_tiny_limit(self) -> bool:
        return any(site.limit <= _TINY_LIMIT for site in self._sites.values())

    def called(self, call: str, tensors: list[Tensor], limit: Any, slack: float = 0.0) -> None:
        """Before the clip acts."""
        session, limit = self._session, abs(float(limit))
        if not limit < _NO_LIMIT * (session.scale or 1):
            return
        line = session.sites.here()[0]
        site = self._sites.setdefault(line, _Site(call, limit))
        site.limit, site.was_last_empty, site.knew_scale = limit, not tensors, self.knows_scale
        if not tensors:
            self._note(site, "empty", session.step)
            return
        trainable = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        if not trainable:
            if not any(tensor.is_leaf and tensor.grad is not None for tensor in tensors):
                self._note(site, "nothing", session.step)
            return
        gradients = [tensor.grad for tensor in trainable if tensor.grad is not None]
        size = _size(gradients, by_norm="norm" in call)
        site.has_cut_hard = size > 10 * limit
        session.history.count(call, line, 1, size > limit * (1 - slack))
        site.has_seen_gradients |= size != 0
        for weight in map(session.weights.of, trainable):
            is_late = weight in self._used_up and size != 0
            site.pending_since = site.pending_since if site.pending else max(0, session.step - is_late)
            site.pending[weight] = "late" if is_late else "early"
            site.weights.add(weight)

    def clamped(self, name: str, tensor: Tensor, result: Tensor, bounds: Any) -> None:
        """A clamp anywhere: it is a clip if its operand is a parameter's gradient."""
        limits = [abs(bound) for bound in bounds if isinstance(bound, (int, float))]
        if (
            tensor.requires_grad
            or not limits
            or not self._session.passes
            or (data := measure.values(tensor)) is None
        ):
            return
        if self._gradients is None:
            held = [(x.grad, weight) for x, weight in self._session.weights.alive() if x.is_leaf]
            self._gradients = {_address(grad): weight for grad, weight in held if grad is not None}
        weight = self._gradients.get(data.data_ptr())
        owner = None if weight is None else weight.tensor()
        if weight is None or owner is None or owner.grad is None or _address(owner.grad) != data.data_ptr():
            return
        if result is tensor:
            # It has acted already, and left elements on the bound if it cut any.
            self.called("clamp_", [owner], max(limits), slack=1e-6)
            return
        if (line := self._session.sites.here()[0]) not in self._sites:
            self._sites[line] = site = _Site(name, max(limits))
            self._note(
                site, "dropped" if escapes.is_discarded(line, name) else "effective", self._session.step
            )
        self._sites[line].weights.add(weight)

    def after_backward(self, reached: set[Weight] | None) -> None:
        """`reached` is None if the pass could not be watched."""
        self._gradients = None
        self._used_up -= self._used_up.copy() if reached is None else reached
        for site in self._sites.values():
            missed = [weight for weight in site.pending if reached is None or weight in reached]
            reasons = {site.pending.pop(weight) for weight in missed}
            if reasons:
                self._note(site, min(reasons), site.pending_since)

    def unscaling(self, weights: list[Weight], scale: float) -> None:
        for site in self._sites.values():
            reasons = [site.pending.pop(weight) for weight in weights if weight in site.pending]
            # A limit that the script has multiplied by the scale is right as it is.
            is_scaled_too = site.limit >= (1e-3 * scale if site.knew_scale else max(100, 1e-2 * scale))
            if reasons:
                site.scale = max(site.scale, scale)
                self._note(site, "effective" if is_scaled_too or scale <= 1 else "scaled", site.pending_since)

    def stepped(self, weights: list[Weight], ignores_size: bool) -> None:
        stepping = [w for w in weights if (tensor := w.tensor()) is not None and tensor.grad is not None]
        is_clipped = False
        for site in self._sites.values():
            if [site.pending.pop(weight) for weight in stepping if weight in site.pending]:
                is_clipped = True
                is_undone = ignores_size and site.has_cut_hard and site.limit <= _TINY_LIMIT
                self._note(site, "undone" if is_undone else "effective", self._session.step)
        self._has_unclipped_steps |= bool(stepping) and not is_clipped
        self._used_up.update(stepping)

    def _note(self, site: _Site, outcome: str, step: int) -> None:
        site.outcomes[outcome] += 1
        site.first_steps.setdefault(outcome, step)

    def _verdict(self, site: _Site) -> str | None:
        outcomes, has_stepped = site.outcomes, self._session.updates.has_stepped
        if outcomes["scaled"] or outcomes["dropped"]:
            return "scaled" if outcomes["scaled"] else "dropped"
        if site.was_last_empty and outcomes["empty"] >= outcomes["effective"]:
            return "empty" if self._has_unclipped_steps or not has_stepped else None
        if outcomes["undone"]:
            return "undone" if outcomes["undone"] > 4 * outcomes["effective"] else None
        if outcomes["effective"]:
            return None
        if "late" in site.pending.values():
            self._note(site, "late", site.pending_since)
        if any(weight.is_optimized for weight in site.weights):
            timing = max(("late", "early"), key=outcomes.__getitem__)
            if outcomes[timing]:
                return timing
        if outcomes["early"] and not site.has_seen_gradients and not has_stepped:
            return "early"
        if not any(weight.was_reached for weight in site.weights) and self._has_unclipped_steps:
            site.first_steps.setdefault("nothing", site.pending_since)
            return "nothing"
        return None

    def conclude(self) -> list[Finding]:
        found = []
        for line, site in self._sites.items():
            if self._session.passes and (verdict := self._verdict(site)) is not None:
                weights = site.weights
                if verdict in ("empty", "nothing"):
                    weights = {weight for weight in self._used_up | weights if weight.is_optimized}
                names = self._session.weights.names(weights)
                rule = "ClipNorm" if "norm" in site.call else "ClipValue"
                facts = {
                    "call": site.call,
                    "names": some(names),
                    "limit": site.limit,
                    "scale": site.scale,
                    "rule": rule,
                }
                message, fix = (words.format(**facts) for words in _WORDS[verdict])
                found.append(
                    finding("ineffective-clip", line, site.first_steps.get(verdict, 0), names, message, fix)
                )
        return found


def _address(tensor: Tensor) -> int:
    data = measure.values(tensor)
    return 0 if data is None else data.data_ptr()


def _size(gradients: list[Tensor], by_norm: bool) -> float:
    if by_norm:
        return math.hypot(*filter(None, map(measure.norm, gradients)))
    readable = [data for gradient in gradients if (data := measure.values(gradient)) is not None]
    return max((data.abs().amax().item() for data in readable), default=0.0)
