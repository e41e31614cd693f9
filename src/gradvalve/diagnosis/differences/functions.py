"""Judges whether a custom Function's `backward` is the derivative of its `forward`, or is meant not to be."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.nodes import function_of
from gradvalve._torch.tensors import are_plain, node_of
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import dot, norm
from gradvalve.diagnosis.differences.fit import TOLERANCE, Fit
from gradvalve.diagnosis.differences.jacobian import Column, Jacobian
from gradvalve.diagnosis.differences.sandbox import Habits, IrreversibleCall, Sandbox
from gradvalve.kernels.numerics import widest_dtype

_MOST_TESTED, _MOST_JUDGED = 16, 3  # Inputs. A test takes 4 runs of `forward`, and a judgement about 100.
_ITERATIONS = 8  # A line that runs this often is in a solver's loop.
_SMALL = 2.0**-20  # An arriving gradient that no clip acts on.
_JUMPS = "its forward has jumps"


class Kind(enum.IntEnum):
    """The larger says more."""

    RIGHT = enum.auto()
    UNKNOWN = enum.auto()
    DELIBERATE = enum.auto()
    SURROGATE = enum.auto()  # Deliberate beyond doubt: `forward` has no useful derivative, or it is reversed.
    WRONG = enum.auto()


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""  # A clause.
    position: int = 0  # Of the input that it is about.
    ignores_gradient: bool = False


def examine(function: type, args: tuple[Any, ...], kwargs: dict[str, Any], frames: UserFrames) -> Verdict:
    """Runs the Function again near these arguments, with no effect on the script."""
    if not are_plain(list(tensors_in(args))):
        return Verdict(Kind.UNKNOWN, "it takes a sparse, nested or distributed tensor")
    # An input that is the result of an earlier call is the state of a recurrence, and not a target.
    may_be_constant = [
        isinstance(x, Tensor) and not x.is_leaf and function_of(node_of(x)) is not function for x in args
    ]
    sandbox = Sandbox(function, args, kwargs, frames)
    try:
        return sandbox.within(lambda: _Examination(sandbox, may_be_constant).verdict())
    except IrreversibleCall as call:
        return Verdict(Kind.UNKNOWN, f"it calls `{call}`, whose effect could not be undone")
    except Exception as error:
        return Verdict(Kind.UNKNOWN, f"it raised {type(error).__name__} when it was run a second time")


class _Examination:
    def __init__(self, sandbox: Sandbox, may_be_constant: list[bool]) -> None:
        self._sandbox, self._may_be_constant = sandbox, may_be_constant
        self._outputs = sandbox.forward()
        sandbox.backward(self._outputs)  # So that any cache of its own is filled in its own precision.
        sandbox.compute_in(widest_dtype(sandbox.args[sandbox.live[0]].device))
        try:
            wide = sandbox.forward()
            sandbox.backward(wide)
            works = _are_close(
                wide, self._outputs, 10 * max(torch.finfo(x.dtype).eps for x in self._outputs) + 1e-3
            )
        except Exception:
            works = False
        if works:
            self._outputs = wide
        else:
            sandbox.compute_in(None)
        self._jacobian = Jacobian(sandbox, self._outputs)

    def verdict(self) -> Verdict:
        sent = self._backward(1.0)
        tested = [i for i, x in sent.items() if x.numel()][:_MOST_TESTED]
        doubtful = [i for i in tested if not self._jacobian.confirms(i, sent[i])][:_MOST_JUDGED]
        if doubtful and not _are_close(self._sandbox.forward(), self._outputs, 1e-6):
            return Verdict(Kind.UNKNOWN, "its forward gives other values each time")
        verdicts = []
        for position in doubtful:
            verdicts.append(self._judge(position, sent)._replace(position=position))
            # With a step in one input, such as a quantised weight, the slopes for the others are made up too.
            if verdicts[-1].kind is Kind.SURROGATE or verdicts[-1].reason == _JUMPS:
                return verdicts[-1]
        return max(verdicts, key=lambda verdict: verdict.kind, default=Verdict(Kind.RIGHT))

    def _backward(
        self, factor: float, changes: Any = None, habits: Habits | None = None
    ) -> dict[int, Tensor]:
        sent = self._sandbox.backward([factor * x for x in self._jacobian.arriving], changes, habits)
        return {i: torch.zeros_like(self._sandbox.args[i]) if x is None else x for i, x in sent.items()}

    def _judge(self, position: int, sent: dict[int, Tensor]) -> Verdict:
        gradient, value = sent[position], self._sandbox.args[position]
        if not bool(gradient.isfinite().all()):
            return Verdict(Kind.UNKNOWN, "its gradient is not finite")
        if self._is_identity(position):
            alike = (x for x in self._jacobian.arriving if x.shape == value.shape)
            is_reversed = any(dot(x, gradient) < -0.7 * norm(x) * norm(gradient) for x in alike)
            return Verdict(Kind.SURROGATE if is_reversed else Kind.DELIBERATE, "its forward is the identity")
        columns = self._jacobian.columns(position)
        if not columns:
            return self._judge_unmeasured(position)
        if (fit := Fit(columns, gradient)).error <= TOLERANCE:
            return Verdict(Kind.RIGHT)
        is_flat = not any(column.steepness for column in columns)
        if not is_flat and norm(gradient) and _are_close([self._backward(-1.0)[position]], [gradient], 1e-6):
            return Verdict(Kind.WRONG, "it ignores the gradient that arrives", ignores_gradient=True)
        if self._jacobian.has_jump(position):
            is_right_elsewhere = Fit([x for x in columns if x.steepness], gradient).error <= TOLERANCE
            if is_right_elsewhere or fit.is_mostly_made_up:
                return Verdict(Kind.SURROGATE, "its forward is a step function")
            return Verdict(Kind.DELIBERATE, _JUMPS)
        if is_flat:
            return Verdict(Kind.SURROGATE, "its forward is flat")
        if not norm(gradient) and self._may_be_constant[position] and any(map(norm, sent.values())):
            return Verdict(Kind.DELIBERATE, "it treats one of its inputs as a constant")
        if fit.leaks and self._forgets_mask(position, gradient):
            return Verdict(
                Kind.WRONG,
                "it ignores its saved tensors and passes a gradient where its forward is flat",
            )
        if reason := self._purpose(position, gradient, columns, fit):
            return Verdict(Kind.DELIBERATE, reason)
        return Verdict(Kind.WRONG, fit.describe())

    def _judge_unmeasured(self, position: int) -> Verdict:
        if self._jacobian.has_jump(position):
            return Verdict(Kind.SURROGATE, "its forward is a step function")
        return Verdict(Kind.UNKNOWN, "its input is at a kink, or its precision is too low to tell")

    def _is_identity(self, position: int) -> bool:
        """Also away from these inputs, which may be special: a 0, or a gain of 1."""
        args = self._sandbox.args
        if not any(_are_close([x], [args[position]], 1e-12) for x in self._outputs):
            return False
        others = {i: args[i] * 0.9 + (0.0 if norm(args[i]) else 0.1) for i in self._sandbox.live}
        return any(_are_close([x], [others[position]], 1e-12) for x in self._sandbox.forward(others))

    def _forgets_mask(self, position: int, gradient: Tensor) -> bool:
        """A straight-through estimator has no need to save a tensor. A bound other than zero is no activation's."""
        if not _are_close([gradient], self._jacobian.arriving, 1e-6):
            return False
        doubled = self._sandbox.forward({position: 2 * self._sandbox.args[position]})
        return _are_close(doubled, [2 * x for x in self._outputs], 1e-6) and self._habits().saves

    def _habits(self) -> Habits:
        habits = Habits(self._sandbox.frames)
        self._backward(1.0, None, habits)
        return habits

    def _purpose(self, position: int, gradient: Tensor, columns: list[Column], fit: Fit) -> str:
        """The evidence that the difference is meant, if there is any."""
        offset = self._backward(0.0)[position].nan_to_num()
        if norm(offset) and Fit(columns, gradient - offset).error <= TOLERANCE:
            return "it adds a term of its own to the true gradient"
        if not self._is_linear(position, gradient, offset):
            small = Fit(columns, (self._backward(_SMALL)[position] - offset) / _SMALL)
            if small.error <= TOLERANCE or fit.never_opposes or fit.cosine > 0.9:
                return "it clips, normalises or thins out the gradient"
        if fit.leaks:
            return "it passes a gradient where its forward is flat"
        if fit.cosine > 0.5 and _are_close([gradient], self._jacobian.arriving, 1e-6):
            again = self._sandbox.forward({position: self._outputs[0]})
            if _are_close(again, self._outputs, 1e-5):
                return "it passes straight through a projection"
        if fit.is_capped or fit.is_damped:
            return "it limits the slope where its forward is steepest"
        if self._has_own_setting(position, gradient):
            return "it depends on an argument that its forward does not use"
        if fit.rounds_a_kink and self._is_even(position):
            return "it rounds off a kink"
        habits = self._habits()
        if habits.draws_in == {True}:
            return "it is a random estimate"
        turns = max(habits.calls.values(), default=0)
        # A loop over an input's timesteps has an exact derivative.
        is_scan = turns in self._sandbox.args[position].shape and turns in self._outputs[0].shape
        is_solver = habits.runs_autograd or (turns >= _ITERATIONS and not is_scan)
        compresses = habits.makes_bytes or any(
            name in ("round", "round_", "topk") for _, name in habits.calls
        )
        if (is_solver or compresses) and fit.cosine > 0.5 and not fit.is_proportional:
            return (
                "it approximates the gradient of an iteration"
                if is_solver
                else "it works from compressed values"
            )
        return ""

    def _is_even(self, position: int) -> bool:
        return _are_close(
            self._sandbox.forward({position: -self._sandbox.args[position]}), self._outputs, 1e-6
        )

    def _is_linear(self, position: int, gradient: Tensor, offset: Tensor) -> bool:
        """In the arriving gradient, as any derivative is. `offset` is what it sends when zeros arrive."""
        other = [self._jacobian.random_like(x) for x in self._outputs]
        mixed = [x - 3 * g for x, g in zip(other, self._jacobian.arriving, strict=True)]
        first, second = (self._sandbox.backward(x)[position] for x in (other, mixed))
        return (
            first is None or second is None or _are_close([first - second], [3 * (gradient - offset)], 1e-2)
        )

    def _has_own_setting(self, position: int, gradient: Tensor) -> bool:
        """Such as a surrogate's width, the fixed matrix of feedback alignment, or a mask of the weights to train."""
        for i, value in enumerate(self._sandbox.args):
            is_real = type(value) is float or (isinstance(value, Tensor) and value.is_floating_point())
            is_mask = isinstance(value, Tensor) and value.dtype is torch.bool
            if (is_real or is_mask) and i not in self._sandbox.live:
                change = {i: ~value if is_mask else value * 0.9 + 0.01}
                is_unused = _are_close(self._sandbox.forward(change), self._outputs, 0.0)
                if is_unused and not _are_close([self._backward(1.0, change)[position]], [gradient], 1e-6):
                    return True
        return False


def _are_close(first: list[Tensor], second: list[Tensor], share: float) -> bool:
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.isfinite(), b.isfinite()) and norm(a - b) <= share * norm(b) for a, b in pairs)
