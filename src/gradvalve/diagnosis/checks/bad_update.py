"""`bad-update`: a step whose state overflowed, or whose update is NaN or rounds away."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import Overflow, Run, Stepped
from gradvalve.diagnosis.capture.weights import Weight
from gradvalve.diagnosis.checks import Check
from gradvalve.diagnosis.checks._schedule import momentum_of
from gradvalve.diagnosis.findings import Finding, Line, counted

# The steps that a weight is given to change: when most of the model is stuck, and when only it is.
_STEPS_TO_MOVE, _STEPS_TO_MOVE_ALONE = 3, 5
_IN_FLOAT32 = "Keep the weights in float32, and run the forward pass under torch.autocast for speed."
_RAISE_RATE = "Raise the learning rate, or bring these weights near 1."
_CLIP = (
    "Call torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) before step(), or write "
    "gv.attach(optimizer, grads=gv.ClipNorm(1.0))."
)
# A 16-bit weight whose magnitudes all lie in this range, as a norm layer's gain does, has only coarse elements.
_NEAR_ONE = 0.25, 2.0


@dataclasses.dataclass
class _Motion:
    """Which of a weight's sampled elements have ever changed, and the sum of each one's gradient magnitudes."""

    first: Tensor  # The sample before the first step.
    moved: Tensor
    grad_sum: Tensor
    first_rates: float  # The optimizer's `rate_sum` by then.
    rate_share: float  # Its own learning rate over the optimizer's largest.
    steps: int = 1

    @property
    def mean_gradient(self) -> float:
        return float(self.grad_sum.mean()) / self.steps

    @property
    def is_coarse(self) -> bool:
        sizes = self.first.abs()
        return sizes.dtype.itemsize == 2 and bool((sizes.clamp(*_NEAR_ONE) == sizes).all())


@dataclasses.dataclass
class _OptimizerLog:
    """One optimizer, over the whole run."""

    line: Line
    first_step: int
    is_adaptive: bool  # Whether an element's update is about the learning rate, whatever its gradient.
    momentum: float
    steps: int = 0
    rate: float = 0.0
    highest_rate: float = 0.0
    rate_sum: float = 0.0
    last_rise: int = 0  # The latest of its steps in which the rate was higher than ever, the first aside.
    longest_wait: int = 0  # For such a rise.
    motions: dict[Weight, _Motion] = dataclasses.field(default_factory=dict)
    moving: set[Weight] = dataclasses.field(default_factory=set)  # Known to change, so no longer tracked.

    def note_rate(self, rate: float) -> None:
        if rate > self.highest_rate and self.steps > 1:
            self.longest_wait = max(self.longest_wait, self.steps - max(1, self.last_rise))
            self.last_rise = self.steps
        self.rate, self.highest_rate, self.rate_sum = rate, max(rate, self.highest_rate), self.rate_sum + rate

    @property
    def is_warming_up(self) -> bool:
        """A warm-up may raise the rate only once in each epoch."""
        return self.rate == self.highest_rate and self.steps - self.last_rise < self.longest_wait


class BadUpdate(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._by_optimizer: WeakIdDict[_OptimizerLog] = WeakIdDict()
        # The latest for each line of `step()`. It outlives its optimizer, which may be new in each step.
        self._by_line: dict[Line, _OptimizerLog] = {}
        self._sound: set[Line] = set()  # The lines whose optimizer is known to change all of its weights.
        self._optimizers_at: Counter[Line] = Counter()
        self._faults: dict[Line, tuple[int, list[Weight], str, str]] = {}

    def on_step(self, event: Stepped) -> None:
        if event.line in self._sound and event.overflow is None and not event.changes:
            return
        if (log := self._by_optimizer.get(event.optimizer)) is None:
            options = event.optimizer.param_groups[0]
            is_adaptive, momentum = "eps" in options or "betas" in options, momentum_of(event)
            momentum = momentum if momentum < 1 else 0.0
            log = _OptimizerLog(event.line, self.run.step, is_adaptive, momentum)
            self._by_optimizer[event.optimizer] = log
            self._optimizers_at[event.line] += 1
        self._by_line[log.line] = log
        log.steps += 1
        if (overflow := event.overflow) is not None:
            # A gradient that this process made non-finite is the cause, and the step only its effect.
            if not overflow.follows_bad_pass and overflow.gradient_source is None:
                words = _explained(event.optimizer, event.tensors[overflow.weights[0]].dtype, overflow)
                self._faults.setdefault(log.line, (self.run.step, overflow.weights, *words))
            return
        log.note_rate(max(event.rates.values(), default=0.0))
        for weight, (old, now, _) in event.changes.items():
            if weight not in log.moving and event.rates[weight]:
                _follow_motion(log, weight, event.tensors[weight], old, now, event.rates[weight])
        if event.changes:
            self._sound.discard(event.line)
            if log.moving.issuperset(event.tensors) and self._optimizers_at[event.line] == 1:
                self._sound.add(event.line)
        # The examined steps may all lie in a warm-up, so look again 1, 2, 4... steps after it.
        if not event.changes and log.last_rise and (log.steps - log.last_rise).bit_count() == 1:
            for weight in log.motions.keys() - log.moving:
                _compare_with_first(log, weight, measure.sample(weight.tensor()))

    def conclude(self) -> Iterator[Finding]:
        faults = dict(self._faults)
        for line, log in self._by_line.items():
            if not self.run.weights_are_nonfinite and (stuck := _stuck(log)):
                motions = [log.motions[weight] for weight in stuck]
                dtype = motions[0].first.dtype
                still = 1 - sum(int(m.moved.sum()) for m in motions) / sum(len(m.moved) for m in motions)
                message = (
                    f"The update rounds away in {str(dtype).removeprefix('torch.')}: {still:.0%} of the elements of "
                    f"{{names}} have not changed in {counted(log.steps, 'step')}, at a learning rate of "
                    f"{log.highest_rate * motions[0].rate_share:g}."
                )
                if all(motion.is_coarse for motion in motions):
                    spacing = torch.finfo(dtype).eps
                    message += f" Near 1, as in a norm layer's gain, its numbers are {spacing:.2g} apart."
                fix = _IN_FLOAT32 if dtype.itemsize == 2 else _RAISE_RATE
                faults.setdefault(line, (log.first_step, stuck, message, fix))
        return (self.finding("bad-update", line, *fault) for line, fault in faults.items())


def _follow_motion(
    log: _OptimizerLog, weight: Weight, tensor: Tensor, old: Tensor, now: Tensor, rate: float
) -> None:
    if (gradient := measure.sample(tensor.grad)) is None or gradient.shape != old.shape:
        return
    if not 0 < (sizes := gradient.cpu().double().abs()).sum().item() < math.inf:
        return
    # No update can round away when it is added to 0, so a zero counts as moved.
    moved = ((now != old) | old.logical_not()).cpu()
    if (motion := log.motions.get(weight)) is None:
        log.motions[weight] = _Motion(old.cpu(), moved, sizes, log.rate_sum - log.rate, rate / log.rate)
        _compare_with_first(log, weight, None)
    else:
        motion.moved |= moved
        motion.grad_sum += sizes
        motion.steps += 1
        _compare_with_first(log, weight, now)


def _compare_with_first(log: _OptimizerLog, weight: Weight, now: Tensor | None) -> None:
    """This also sees what the steps that were not examined have done."""
    motion = log.motions[weight]
    if now is not None and now.shape == motion.first.shape:
        motion.moved |= now.cpu() != motion.first
    if _share_moved(motion) > 0.9:
        log.moving.add(weight)


def _share_moved(motion: _Motion) -> float:
    """The share of a weight's gradient that belongs to elements which have moved."""
    return motion.grad_sum.dot(motion.moved.double()).item() / motion.grad_sum.sum().item()


def _stuck(log: _OptimizerLog) -> list[Weight]:
    """The weights whose updates round away."""
    if log.is_warming_up or not log.motions:
        return []
    mean_grads = {w: m.mean_gradient for w, m in log.motions.items()}
    strongest = max(mean_grads.values())
    # A gradient that is mere rounding noise, as that of a bias before a norm, need not move anything.
    noise = max(1e-6, 1e-3 * strongest)
    driven = {w: m for w, m in log.motions.items() if m.steps >= _STEPS_TO_MOVE and mean_grads[w] > noise}
    lost = sum(len(motion.moved) * (1 - _share_moved(motion)) for motion in driven.values())
    if lost > 0.5 * sum(len(motion.moved) for motion in log.motions.values()):
        return [weight for weight, motion in driven.items() if _share_moved(motion) < 0.5]
    frozen = [w for w, m in log.motions.items() if m.steps >= _STEPS_TO_MOVE_ALONE and not w.has_moved]
    frozen = [weight for weight in frozen if not log.motions[weight].moved.any()]
    coarse = {weight for weight, motion in log.motions.items() if motion.is_coarse}
    # A gain may have a far smaller gradient than a matrix. One that sticks while most others move is let be.
    gains = [
        w for w in frozen if w in coarse and mean_grads[w] > 1e-7 and _was_due_to_move(log, log.motions[w])
    ]
    alone = [w for w in frozen if w not in coarse and w in driven and mean_grads[w] > 1e-2 * strongest]
    # In float32 too, a gain near 1 loses the tiny updates of a run that has converged.
    alone = [
        w for w in alone if not (log.motions[w].first == 1).all() or _was_due_to_move(log, log.motions[w])
    ]
    return alone + (gains if 2 * len(gains) > len(coarse) else [])


def _was_due_to_move(log: _OptimizerLog, motion: _Motion) -> bool:
    """Whether the updates that were lost could have added up to a change that its dtype can hold."""
    path = (log.rate_sum - motion.first_rates) * motion.rate_share
    path *= 1 if log.is_adaptive else motion.mean_gradient / (1 - log.momentum)
    spacing = torch.finfo(motion.first.dtype).eps * float(motion.first.abs().amin())
    # Plain descent leaves gains nearly still in float32 as well, so it must have lost more.
    return path >= spacing * (0.25 if log.is_adaptive else 2)


def _explained(optimizer: Optimizer, dtype: torch.dtype, overflow: Overflow) -> tuple[str, str]:
    name, eps = type(optimizer).__name__, optimizer.param_groups[0].get("eps")
    if overflow.had_bad_gradient:
        return (
            "step() is handed a NaN or inf gradient for {names} that no backward pass of this process made. "
            "It may come from another rank.",
            "Call step() only if all(p.grad.isfinite().all() for p in parameters), or write "
            "gv.attach(optimizer, grads=gv.SkipNonFinite()), which skips such a step.",
        )
    is_eps_zero = isinstance(eps, float) and torch.tensor(eps, dtype=dtype, device="cpu") == 0
    if overflow.is_in_weights and is_eps_zero:
        return (
            f"{name}'s eps of {eps:g} is 0 in {str(dtype).removeprefix('torch.')}, so step() divides by zero and "
            "writes NaN or inf into {names}, though every gradient is finite.",
            _IN_FLOAT32 if dtype is torch.float16 else "Give the optimizer an eps above zero, such as 1e-8.",
        )
    fix = _IN_FLOAT32 if dtype is torch.float16 else _CLIP
    finite = "though every gradient is finite"
    if overflow.state_key:
        end = "become NaN or inf" if overflow.is_in_weights else "can no longer learn"
        return f"{name}'s {overflow.state_key} overflows, {finite}, and {{names}} {end}.", fix
    return (
        f"{name}'s update of {{names}} is NaN or inf, {finite}.",
        f"Lower the learning rate if it is large. {fix}",
    )
