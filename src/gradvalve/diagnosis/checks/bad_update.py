"""`bad-update`: a step whose state overflowed, or whose update is NaN or rounds away."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Overflow, Run, Stepped
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.findings import Finding, Line, counted

# The steps that a weight is given to change: when most of the model is stuck, and when only it is.
_STEPS_TO_MOVE, _STEPS_TO_MOVE_ALONE = 3, 5
_IN_FLOAT32 = "Keep the weights in float32, and run the forward pass under torch.autocast for speed."
_RAISE_RATE = "Raise the learning rate, or bring these weights near 1."


@dataclasses.dataclass
class _Motion:
    """Which of a weight's sampled elements have ever changed, and the sum of each one's gradient magnitudes."""

    moved: Tensor
    grad_sum: Tensor
    dtype: torch.dtype
    steps: int = 0


@dataclasses.dataclass
class _OptimizerLog:
    """One optimizer, over the whole run."""

    line: Line
    first_step: int
    steps: int = 0
    rate: float = 0.0
    is_warming_up: bool = False
    motions: dict[Weight, _Motion] = dataclasses.field(default_factory=dict)
    moving: set[Weight] = dataclasses.field(default_factory=set)  # Known to change, so no longer tracked.


class BadUpdate(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._by_optimizer: WeakIdDict[_OptimizerLog] = WeakIdDict()
        # The latest for each line of `step()`. It outlives its optimizer, which may be new in each step.
        self._by_line: dict[Line, _OptimizerLog] = {}
        self._faults: dict[Line, tuple[int, list[Weight], str, str]] = {}

    def on_step(self, event: Stepped) -> None:
        log = self._by_optimizer.setdefault(event.optimizer, _OptimizerLog(event.line, self.run.step))
        self._by_line[log.line] = log
        log.steps += 1
        if (overflow := event.overflow) is not None:
            # A gradient that this process made non-finite is the cause, and the step only its effect.
            if not overflow.follows_bad_pass and overflow.gradient_source is None:
                words = _explained(event.optimizer, event.tensors[overflow.weights[0]].dtype, overflow)
                self._faults.setdefault(log.line, (self.run.step, overflow.weights, *words))
            return
        rate = max(event.rates.values(), default=0.0)
        log.is_warming_up, log.rate = rate > log.rate and log.steps > 1, rate
        for weight, (old, now, _) in event.changes.items():
            if weight not in log.moving and event.rates[weight]:
                _follow_motion(log, weight, event.tensors[weight], old, now)

    def conclude(self) -> Iterator[Finding]:
        faults = dict(self._faults)
        for line, log in self._by_line.items():
            if not self.run.weights_are_nonfinite and (stuck := _stuck(log)):
                motions = [log.motions[weight] for weight in stuck]
                dtype, steps = motions[0].dtype, max(motion.steps for motion in motions)
                still = 1 - sum(int(m.moved.sum()) for m in motions) / sum(len(m.moved) for m in motions)
                message = (
                    f"The update rounds away in {str(dtype).removeprefix('torch.')}: {still:.0%} of the elements of "
                    f"{{names}} have not changed in {counted(steps, 'step')}, at a learning rate of {log.rate:g}."
                )
                fix = _IN_FLOAT32 if dtype.itemsize == 2 else _RAISE_RATE
                faults.setdefault(line, (log.first_step, stuck, message, fix))
        return (self.finding("bad-update", line, *fault) for line, fault in faults.items())


def _follow_motion(log: _OptimizerLog, weight: Weight, tensor: Tensor, old: Tensor, now: Tensor) -> None:
    gradient = measure.sample(tensor.grad)
    if gradient is None or gradient.shape != old.shape or not 0 < measure.norm_of_values(gradient) < math.inf:
        return
    # No update can round away when it is added to 0, so a zero counts as moved.
    moved, grad_sum = ((now != old) | (old == 0)).cpu(), gradient.abs().cpu().double()
    motion = log.motions.setdefault(weight, _Motion(moved, torch.zeros_like(grad_sum), tensor.dtype))
    motion.moved |= moved
    motion.grad_sum += grad_sum
    motion.steps += 1
    if _share_moved(motion) > 0.9:
        log.moving.add(weight)


def _share_moved(motion: _Motion) -> float:
    """The share of a weight's gradient that belongs to elements which have moved."""
    return float(motion.grad_sum[motion.moved].sum() / motion.grad_sum.sum())


def _stuck(log: _OptimizerLog) -> list[Weight]:
    """The weights whose updates round away."""
    if log.is_warming_up or not log.motions:
        return []
    mean_grads = {w: float(m.grad_sum.mean()) / m.steps for w, m in log.motions.items()}
    strongest = max(mean_grads.values())
    # A gradient that is mere rounding noise, as that of a bias before a norm, need not move anything.
    noise = max(1e-6, 1e-3 * strongest)
    driven = {w: m for w, m in log.motions.items() if m.steps >= _STEPS_TO_MOVE and mean_grads[w] > noise}
    lost = sum(len(motion.moved) * (1 - _share_moved(motion)) for motion in driven.values())
    if lost > 0.5 * sum(len(motion.moved) for motion in log.motions.values()):
        return [weight for weight, motion in driven.items() if _share_moved(motion) < 0.5]
    # Norm layers are exempt: their gains are near 1, where floats are coarse, and stick in healthy models too.
    frozen = (w for w, m in driven.items() if m.steps >= _STEPS_TO_MOVE_ALONE and not m.moved.any())
    return [w for w in frozen if mean_grads[w] > 1e-2 * strongest and "Norm" not in w.layer_type]


def _explained(optimizer: Optimizer, dtype: torch.dtype, overflow: Overflow) -> tuple[str, str]:
    name, eps = type(optimizer).__name__, optimizer.param_groups[0].get("eps")
    if overflow.had_bad_gradient:
        return (
            "step() is handed a NaN or inf gradient for {names} that no backward pass of this process made. "
            "It may come from another rank.",
            "gv.attach(optimizer, grads=gv.SkipNonFinite()) skips such a step.",
        )
    is_eps_zero = isinstance(eps, float) and torch.tensor(eps, dtype=dtype, device="cpu") == 0
    if overflow.is_in_weights and is_eps_zero:
        return (
            f"{name}'s eps of {eps:g} is 0 in {str(dtype).removeprefix('torch.')}, so step() divides by zero and "
            "writes NaN or inf into {names}, though every gradient is finite.",
            _IN_FLOAT32 if dtype is torch.float16 else "Give the optimizer an eps above zero, such as 1e-8.",
        )
    clip = "gv.attach(optimizer, grads=gv.ClipNorm(1.0)) bounds what it is fed."
    fix = _IN_FLOAT32 if dtype is torch.float16 else clip
    finite = "though every gradient is finite"
    if overflow.state_key:
        end = "become NaN or inf" if overflow.is_in_weights else "can no longer learn"
        return f"{name}'s {overflow.state_key} overflows, {finite}, and {{names}} {end}.", fix
    return f"{name}'s update of {{names}} is NaN or inf, {finite}.", f"Check its settings. {fix}"
