"""`bad-update`: a step whose state overflowed, or whose update is NaN or rounds away."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.optimizers import companion
from gradvalve.diagnosis import measure
from gradvalve.diagnosis.findings import Finding, counted, finding, some
from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight
from gradvalve.optim.attachment import GRADS
from gradvalve.rules import Rule
from gradvalve.weak import ByIdentity

if TYPE_CHECKING:
    from gradvalve.diagnosis.session import Session

_SAMPLE = 4096
_STEPS_TO_MOVE = 3
_STEPS_TO_MOVE_ALONE = 5
# The squares of gradients below this cannot overflow a 32-bit state.
_SAFE_GRADIENT = 1e15
_STATE_CHECK_PERIOD = 16
_IN_FLOAT32 = "Keep the weights in float32, and run the forward pass under torch.autocast for speed."


@dataclasses.dataclass
class _Motion:
    """Which of a weight's sampled elements have ever changed, and how hard each was pulled."""

    moved: Tensor
    pull: Tensor
    dtype: torch.dtype
    steps: int = 0


@dataclasses.dataclass
class _Run:
    """One optimizer, over the whole run."""

    line: Line
    first_step: int
    steps: int = 0
    starved_steps: int = 0
    rate: float = 0.0
    is_warming_up: bool = False
    motions: dict[Weight, _Motion] = dataclasses.field(default_factory=dict)
    moving: set[Weight] = dataclasses.field(default_factory=set)
    before: dict[Weight, Tensor] = dataclasses.field(default_factory=dict)
    weights: list[Weight] = dataclasses.field(default_factory=list)


class Updates:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._runs: ByIdentity[_Run] = ByIdentity()
        # By line, so that they outlive their optimizers and do not pile up.
        self._latest: dict[Line, _Run] = {}
        self._faults: dict[Line, tuple[int, list[Weight], str, str]] = {}
        self.has_stepped = False
        self.has_spoiled = False

    def before(self, optimizer: Optimizer, weights: list[Weight], line: Line) -> None:
        if (run := self._runs.get(optimizer)) is None:
            self._runs.set(optimizer, run := _Run(line, self._session.step))
        self._latest[run.line], run.weights = run, weights
        run.before = {w: sample.clone() for w in weights if (sample := _sample(w.tensor())) is not None}

    def after(self, optimizer: Optimizer, gradient_sizes: dict[Weight, float]) -> bool:
        """Returns whether the step was far larger than its gradient would make it under plain descent."""
        if (run := self._runs.get(optimizer)) is None:
            return False
        self.has_stepped = True
        run.steps += 1
        before, run.before = run.before, {}
        stepping = {w: t for w in run.weights if (t := w.tensor()) is not None and t.grad is not None}
        has_gradient = any(gradient_sizes.values())
        run.starved_steps += has_gradient and not any(
            measure.norm(t.grad) for t in stepping.values() if t.grad is not None
        )
        self._count_rules(optimizer, run.line)
        if self.has_spoiled or self._judge_values(optimizer, run, stepping, gradient_sizes):
            return False
        rates = {
            id(t): float(group.get("lr") or 0) for group in optimizer.param_groups for t in group["params"]
        }
        rate = max(rates.values(), default=0.0)
        run.is_warming_up, run.rate = rate > run.rate and run.steps > 1, rate
        changes, sizes = {}, {}
        for weight, tensor in stepping.items():
            now, old = _sample(tensor), before.get(weight)
            if now is None or old is None or now.shape != old.shape or now.dtype != old.dtype:
                continue
            changes[weight], sizes[weight] = measure.norm(now - old) or 0.0, measure.norm(old) or 0.0
            if weight not in run.moving and rates.get(id(tensor)):
                self._follow_motion(run, weight, tensor, old, now)
        self._session.history.add_updates(changes, sizes)
        if not self._session.clips.has_tiny_limit or _bounds_its_updates(optimizer):
            return False
        pulls = (measure.norm(s) or 0.0 for t in stepping.values() if (s := _sample(t.grad)) is not None)
        return math.hypot(*changes.values()) > 20 * rate * math.hypot(*pulls) > 0

    def _count_rules(self, optimizer: Any, line: Line) -> None:
        for attachment in getattr(companion(optimizer, "hooks"), "attachments", ()):
            for place, rules in attachment.places.items():
                self._session.history.count_rules(rules, line, f"attach({place.partition('.')[0]}=…)")
        self._session.history.count_rules(_chained_rules(optimizer), line, "Chain")

    def _judge_values(
        self, optimizer: Optimizer, run: _Run, stepping: dict[Weight, Tensor], sizes: dict[Weight, float]
    ) -> bool:
        session = self._session
        spoiled = [weight for weight, tensor in stepping.items() if not measure.is_finite(tensor)]
        is_risky = any(
            t.dtype is torch.float16 or not sizes.get(w, 0) < _SAFE_GRADIENT for w, t in stepping.items()
        )
        overflowed: dict[Weight, str] = {}
        if spoiled or is_risky or run.steps % _STATE_CHECK_PERIOD == 1:
            overflowed = {
                w: key for w, t in stepping.items() if (key := _bad_state(optimizer.state.get(t), t))
            }
        if not spoiled and not overflowed:
            return False
        self.has_spoiled = bool(spoiled)
        if session.nonfinite.explains_bad_gradients:
            session.nonfinite.weights_spoiled()
            return True
        weights = spoiled or list(overflowed)
        bad = [
            t.grad for w in weights if (t := stepping[w]).grad is not None and not measure.is_finite(t.grad)
        ]
        if bad and (birth := session.births.of(bad[0])) is not None:
            session.nonfinite.spoiled_later(birth, weights)
        else:
            words = _explained(optimizer, stepping[weights[0]].dtype, overflowed, bool(spoiled), bool(bad))
            self._faults.setdefault(run.line, (session.step, weights, *words))
        return True

    def _follow_motion(self, run: _Run, weight: Weight, tensor: Tensor, old: Tensor, now: Tensor) -> None:
        gradient = _sample(tensor.grad)
        if (
            gradient is None
            or gradient.shape != old.shape
            or not 0 < (measure.norm(gradient) or 0) < math.inf
        ):
            return
        # Nothing can round away beside a zero, so a zero that stays is the optimizer's own choice.
        moved, pull = (now != old) | (old == 0), gradient.abs().double()
        motion = run.motions.setdefault(weight, _Motion(moved, torch.zeros_like(pull), tensor.dtype))
        motion.moved |= moved
        motion.pull += pull
        motion.steps += 1
        if _share_moved(motion) > 0.9:
            run.moving.add(weight)

    def conclude(self) -> list[Finding]:
        faults = dict(self._faults)
        for line, run in self._latest.items():
            if run.steps and run.starved_steps == run.steps:
                message = "Every step() runs after the gradients have been cleared, so nothing changes in {}."
                faults.setdefault(
                    line, (run.first_step, run.weights, message, "Call zero_grad() before backward().")
                )
            elif not self.has_spoiled and (stuck := _stuck(run)):
                motions = [run.motions[weight] for weight in stuck]
                dtype, steps = motions[0].dtype, max(motion.steps for motion in motions)
                still = 1 - sum(int(m.moved.sum()) for m in motions) / sum(len(m.moved) for m in motions)
                message = (
                    f"The update rounds away in {str(dtype).removeprefix('torch.')}: {still:.0%} of the elements of "
                    f"{{}} have not changed in {counted(steps, 'step')}, at a learning rate of {run.rate:g}."
                )
                fix = (
                    _IN_FLOAT32
                    if dtype.itemsize == 2
                    else "Raise the learning rate, or bring these weights near 1."
                )
                faults.setdefault(line, (run.first_step, stuck, message, fix))
        found = []
        for line, (step, weights, message, fix) in faults.items():
            names = self._session.weights.names(weights)
            found.append(finding("bad-update", line, step, names, message.replace("{}", some(names)), fix))
        return found


def _sample(tensor: Tensor | None) -> Tensor | None:
    """Evenly spread elements, the same for a weight and for its gradient."""
    data = None if tensor is None or tensor.is_sparse else measure.values(tensor)
    return None if data is None else data.reshape(-1)[:: data.numel() // _SAMPLE | 1]


def _share_moved(motion: _Motion) -> float:
    return float(motion.pull[motion.moved].sum() / motion.pull.sum())


def _stuck(run: _Run) -> list[Weight]:
    motions = {weight: motion for weight, motion in run.motions.items() if motion.steps >= _STEPS_TO_MOVE}
    if run.is_warming_up or not run.motions:
        return []
    pulls = {weight: float(motion.pull.mean()) / motion.steps for weight, motion in run.motions.items()}
    strongest = max(pulls.values())
    # A gradient that is mere rounding noise, as that of a bias before a norm, need not move anything.
    pulled = {w: motion for w, motion in motions.items() if pulls[w] > max(1e-6, 1e-3 * strongest)}
    lost = sum(len(motion.moved) * (1 - _share_moved(motion)) for motion in pulled.values())
    if lost > 0.5 * sum(len(motion.moved) for motion in run.motions.values()):
        return [weight for weight, motion in pulled.items() if _share_moved(motion) < 0.5]
    # The gains of norm layers sit at 1, where the spacing is coarse, in many a model that trains well.
    return [
        weight
        for weight, motion in pulled.items()
        if motion.steps >= _STEPS_TO_MOVE_ALONE
        and not motion.moved.any()
        and pulls[weight] > 1e-2 * strongest
        and "Norm" not in weight.layer_type
    ]


def _bad_state(state: Any, weight: Tensor) -> str | None:
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, Tensor) and (value.ndim or not weight.ndim) and not measure.is_finite(value):
            return str(key)
    return None


def _chained_rules(optimizer: Any) -> list[Rule]:
    steps = vars(optimizer).get("steps")
    return [step for step in steps if isinstance(step, Rule)] if isinstance(steps, (list, tuple)) else []


def _bounds_its_updates(optimizer: Optimizer) -> bool:
    attachments = getattr(companion(optimizer, "hooks"), "attachments", ())
    return bool(_chained_rules(optimizer)) or any(place != GRADS for a in attachments for place in a.places)


def _explained(
    optimizer: Optimizer,
    dtype: torch.dtype,
    overflowed: dict[Weight, str],
    is_spoiled: bool,
    had_bad_gradient: bool,
) -> tuple[str, str]:
    name, eps = type(optimizer).__name__, optimizer.param_groups[0].get("eps")
    if had_bad_gradient:
        return (
            "step() is handed a NaN or inf gradient for {} that no backward pass of this process made. "
            "It may come from another rank.",
            "gv.attach(optimizer, grads=gv.SkipNonFinite()) skips such a step.",
        )
    if is_spoiled and isinstance(eps, float) and torch.tensor(eps, dtype=dtype, device="cpu") == 0:
        return (
            f"{name}'s eps of {eps:g} is 0 in {str(dtype).removeprefix('torch.')}, so step() divides by zero and "
            "writes NaN or inf into {}, though every gradient is finite.",
            _IN_FLOAT32 if dtype is torch.float16 else "Give the optimizer an eps above zero, such as 1e-8.",
        )
    fix = (
        _IN_FLOAT32
        if dtype is torch.float16
        else "gv.attach(optimizer, grads=gv.ClipNorm(1.0)) bounds what it is fed."
    )
    if overflowed:
        key, end = (
            next(iter(overflowed.values())),
            "become NaN or inf" if is_spoiled else "can no longer learn",
        )
        return f"{name}'s {key} overflows, though every gradient is finite, and {{}} {end}.", fix
    return (
        f"{name}'s update of {{}} is NaN or inf, though every gradient is finite.",
        f"Check its settings. {fix}",
    )
