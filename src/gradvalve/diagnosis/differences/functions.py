"""Judges whether a custom Function's `backward` is the derivative of its `forward`, or is meant not to be."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.tensors import are_plain
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import dot, norm
from gradvalve.diagnosis.differences.jacobian import Column, Jacobian
from gradvalve.diagnosis.differences.sandbox import Habits, IrreversibleCall, Sandbox
from gradvalve.kernels.numerics import widest_dtype

_TOLERANCE = 0.05  # Fast approximations of a derivative, such as GELU's, stay below this.
_MOST_TESTED, _MOST_JUDGED = 16, 3  # Inputs. A test takes 2 runs of `forward`, and a judgement about 100.
_ITERATIONS = 8  # A line that runs this often is in a solver's loop.
_SMALL = 2.0**-20  # An arriving gradient that no clip acts on.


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
    is_leaf = [isinstance(x, Tensor) and x.is_leaf for x in args]
    sandbox = Sandbox(function, args, kwargs, frames)
    try:
        return sandbox.within(lambda: _Examination(sandbox, is_leaf).verdict())
    except IrreversibleCall as call:
        return Verdict(Kind.UNKNOWN, f"it calls `{call}`, whose effect could not be undone")
    except Exception as error:
        return Verdict(Kind.UNKNOWN, f"it raised {type(error).__name__} when it was run a second time")


class _Examination:
    def __init__(self, sandbox: Sandbox, is_leaf: list[bool]) -> None:
        self._sandbox, self._is_leaf = sandbox, is_leaf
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
            if (
                verdicts[-1].kind is Kind.SURROGATE
            ):  # The slopes for a quantiser's scale and bounds are made up too.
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
            is_reversed = any(
                x.shape == value.shape and dot(x, gradient) < 0 for x in self._jacobian.arriving
            )
            return Verdict(Kind.SURROGATE if is_reversed else Kind.DELIBERATE, "its forward is the identity")
        columns = self._jacobian.columns(position)
        if not columns:
            return self._judge_unmeasured(position)
        if (fit := _Fit(columns, gradient)).error <= _TOLERANCE:
            return Verdict(Kind.RIGHT)
        if self._jacobian.has_jump(position):
            is_right_elsewhere = _Fit([x for x in columns if x.steepness], gradient).error <= _TOLERANCE
            if is_right_elsewhere or fit.is_mostly_made_up:
                return Verdict(Kind.SURROGATE, "its forward is a step function")
            return Verdict(Kind.DELIBERATE, "its forward has jumps")
        if not any(column.steepness for column in columns):
            return Verdict(Kind.SURROGATE, "its forward is flat")
        if not norm(gradient) and not self._is_leaf[position] and any(map(norm, sent.values())):
            return Verdict(Kind.DELIBERATE, "it treats one of its inputs as a constant")
        if norm(gradient) and _are_close([self._backward(-1.0)[position]], [gradient], 1e-6):
            return Verdict(Kind.WRONG, "it ignores the gradient that arrives", ignores_gradient=True)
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

    def _purpose(self, position: int, gradient: Tensor, columns: list[Column], fit: "_Fit") -> str:
        """The evidence that the difference is meant, if there is any."""
        offset = self._backward(0.0)[position].nan_to_num()
        if norm(offset) and _Fit(columns, gradient - offset).error <= _TOLERANCE:
            return "it adds a term of its own to the true gradient"
        if not self._is_linear(position, gradient, offset):
            small = _Fit(columns, (self._backward(_SMALL)[position] - offset) / _SMALL)
            if small.error <= _TOLERANCE or fit.never_opposes or fit.cosine > 0.9:
                return "it clips, normalises or thins out the gradient"
        if fit.leaks:
            return "it passes a gradient where its forward is flat"
        if fit.is_capped:
            return "it limits the slope where its forward is steepest"
        if self._has_own_setting(position, gradient):
            return "it depends on an argument that its forward does not use"
        habits = Habits(self._sandbox.frames)
        self._backward(1.0, None, habits)
        if habits.draws_in == {True}:
            return "it is a random estimate"
        is_solver = habits.runs_autograd or max(habits.calls.values(), default=0) >= _ITERATIONS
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

    def _is_linear(self, position: int, gradient: Tensor, offset: Tensor) -> bool:
        """In the arriving gradient, as any derivative is. `offset` is what it sends when zeros arrive."""
        other = [self._jacobian.random_like(x) for x in self._outputs]
        mixed = [x - 3 * g for x, g in zip(other, self._jacobian.arriving, strict=True)]
        first, second = (self._sandbox.backward(x)[position] for x in (other, mixed))
        return (
            first is None or second is None or _are_close([first - second], [3 * (gradient - offset)], 1e-2)
        )

    def _has_own_setting(self, position: int, gradient: Tensor) -> bool:
        """Such as a surrogate's width, or the fixed matrix of feedback alignment."""
        for i, value in enumerate(self._sandbox.args):
            is_real = type(value) is float or (isinstance(value, Tensor) and value.is_floating_point())
            if is_real and i not in self._sandbox.live:
                change = {i: value * 0.9 + 0.01}
                is_unused = _are_close(self._sandbox.forward(change), self._outputs, 0.0)
                if is_unused and not _are_close([self._backward(1.0, change)[position]], [gradient], 1e-6):
                    return True
        return False


class _Fit:
    """A gradient beside the true slopes, on the sampled elements."""

    def __init__(self, columns: list[Column], gradient: Tensor) -> None:
        self._pairs = pairs = [(dot(gradient, column.direction), column) for column in columns]
        claimed, true = [c for c, _ in pairs], [column.slope for column in columns]
        sizes = math.hypot(*claimed), math.hypot(*true)
        product = sum(c * t for c, t in zip(claimed, true, strict=True))
        self.error = math.dist(claimed, true) / (max(sizes) or 1.0)
        self.cosine = product / (sizes[0] * sizes[1]) if all(sizes) else 0.0
        self._factor = product / sizes[1] ** 2 if sizes[1] else 0.0
        self.is_proportional = abs(self.cosine) > 0.9999 and sum(map(bool, true)) > 2
        self.is_mostly_made_up = sizes[1] < 0.7 * sizes[0]
        self._is_single = len(pairs) == 1

    def _all(self, test: Callable[[float, Column], bool]) -> bool:
        return all(test(claimed, column) for claimed, column in self._pairs)

    @property
    def never_opposes(self) -> bool:
        return self._all(lambda claimed, column: claimed == 0 or claimed * column.slope > 0)

    @property
    def leaks(self) -> bool:
        """Whether it is not zero where `forward` is flat, and has the right sign elsewhere."""
        is_zero_where_flat = self._all(lambda claimed, column: bool(column.steepness) or not claimed)
        return not is_zero_where_flat and self._all(
            lambda c, column: not column.steepness or c * column.slope > 0
        )

    @property
    def is_capped(self) -> bool:
        """Whether it is right over a range of steepness, and stays near the ends of that range outside it."""
        shares = [
            (claimed / column.slope, column.steepness) for claimed, column in self._pairs if column.slope
        ]
        right = [steepness for share, steepness in shares if abs(share - 1) <= 0.01]
        if len(right) < 2 or len({round(math.log(steepness), 2) for _, steepness in shares}) < 3:
            return False
        low, high = min(right), max(right)
        return all(
            0.9 * high < share * x < x if x > high else x < low and 0 < share * x < 1.1 * low
            for share, x in shares
            if abs(share - 1) > _TOLERANCE
        ) and any(share < 1 - _TOLERANCE and x > high for share, x in shares)

    def describe(self) -> str:
        if self._all(lambda claimed, _: not claimed):
            return "it gives no gradient to an input on which the result depends"
        if (self.is_proportional or self._is_single) and abs(self._factor + 1) < 0.01:
            return "its sign is wrong"
        if self.is_proportional or self._is_single:
            return f"it gives {self._factor:.3g} times the true gradient"
        return f"it differs from finite differences by {self.error:.0%}"


def _are_close(first: list[Tensor], second: list[Tensor], share: float) -> bool:
    if [x.shape for x in first] != [x.shape for x in second]:
        return False
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.isfinite(), b.isfinite()) and norm(a - b) <= share * norm(b) for a, b in pairs)
