"""Follows each NaN and inf of the forward pass from the call that made it."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.nodes import is_pointwise
from gradvalve._torch.tensors import base_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.nan_reasons import ATTENTION_CALLS, SOFTMAX_CALLS, Reason
from gradvalve.diagnosis.findings import Line

COMPUTED, WRITTEN, GIVEN = "computed", "written", "given"

_UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "new", "resize"}
# These write into what may be a huge buffer, so only the values that they write are checked.
_STORING = {"setitem", "index_put", "index_copy"}
_ARITHMETIC = {"add", "sub", "mul", "div", "clamp", "clip", "relu", "squeeze", "unsqueeze"}
_LOADING = {"tensor", "as_tensor", "asarray", "new_tensor"}


@dataclasses.dataclass(eq=False)
class NanSource:
    """The call that made a NaN or inf, in `bad` of its result's `size` elements.

    `how` is COMPUTED from finite values, WRITTEN as a constant, or GIVEN in a tensor of unknown origin.
    """

    line: Line
    operation: str
    how: str
    is_nan: bool
    bad: int
    size: int
    dtype: torch.dtype
    # For a NaN computed from constant infinities, such as a mask of -inf: the line that wrote those.
    made_of: Line | None = None
    is_mask: bool = False  # Whether they are all -inf and were not computed, as in an attention mask.
    has_led_to_nan: bool = False  # As an inf does when it is multiplied by zero.
    reason: Reason = Reason.UNKNOWN
    needs_reason: bool = False  # True until the ForwardWatcher has looked at the call's arguments.
    has_variable_divisor: bool = False  # Whether a divisor that is zero depends on a weight.
    zeroed_by: tuple[str, Line] | None = None  # The call that has masked what that divisor is computed from.


class NanSources:
    def __init__(self, frames: UserFrames) -> None:
        self._frames = frames
        self._sources: WeakIdDict[NanSource] = WeakIdDict()

    def of(self, tensor: Tensor) -> NanSource | None:
        if not self._sources:
            return None
        base = base_of(tensor)
        return self._sources.get(tensor) or (None if base is None else self._sources.get(base))

    def of_any(self, name: str, tensor: Tensor) -> NanSource | None:
        """Like `of`, for an input of the call `name` that may be data which no call has produced."""
        return None if measure.is_finite(tensor) else self.of(tensor) or self._given(name, tensor)

    def follow(
        self, name: str, inputs: list[Tensor], outputs: list[Tensor], args: Any, writes: bool
    ) -> NanSource | None:
        """Checks a call's results. Returns the origin of what is not finite in them or in its inputs."""
        found = next(filter(None, map(self.of, inputs)), None) if self._sources else None
        if found is not None:
            found.needs_reason = False
        if name in _UNINITIALISED:
            return None
        for output in outputs:
            if not (output.is_floating_point() or output.is_complex()):
                continue
            if found is None and _cannot_add_nan(name, inputs, output, args):
                continue
            if not measure.is_finite(output):
                if found is None or not found.needs_reason:  # The results of one call share a new source.
                    found = self._origin(name, inputs, output, args, writes)
                self._sources[output] = found
                if (base := base_of(output)) is not None:
                    self._sources.setdefault(base, found)
                for statistic in inputs[1:] if name in ("batch_norm", "instance_norm") else ():
                    if not measure.is_finite(statistic):  # A running one, which the call has updated.
                        self._sources.setdefault(statistic, found)
            elif self._sources:
                self._sources.pop(output, None)
        return found

    @torch.no_grad()
    def _origin(self, name: str, inputs: list[Tensor], output: Tensor, args: Any, writes: bool) -> NanSource:
        is_nan = measure.has_nan(output)

        def new_source(how: str, made_of: Line | None = None) -> NanSource:
            source = self._new(name, how, output)
            source.made_of, source.needs_reason = made_of, how == COMPUTED
            if how == WRITTEN and is_nan and name in ("mul", "multiply") and _has_infinity(args):
                source.reason = Reason.INFINITE_FACTOR
            return source

        # An in-place call has overwritten its input, so only an earlier record can tell if that was finite.
        is_lost = writes and not (is_nan and _cannot_make_nan(name, inputs, args))
        bad = [x for x in inputs if (self.of(x) if x is output and is_lost else not measure.is_finite(x))]
        if not bad:
            return new_source(WRITTEN if _has_bad_number(args) else GIVEN if name in _LOADING else COMPUTED)
        if len(bad) > 1 and name == "where":
            bad = [x for x in bad if (~x.isfinite() & ~output.isfinite() & _chosen(x, inputs)).any()] or bad
        traced = [(source, x) for x in bad if (source := self.of(x)) is not None]
        if not traced:
            traced = [(self._given(name, x), x) for x in bad]
        source, carrier = max(traced, key=lambda pair: (pair[0].how == COMPUTED, pair[0].is_nan == is_nan))
        is_mask = source.is_mask and (source.how == WRITTEN or name in SOFTMAX_CALLS | ATTENTION_CALLS)
        if is_mask and is_nan and not any(x is not output and measure.has_nan(x) for x in bad):
            return source if carrier is output and source.is_nan else new_source(COMPUTED, source.line)
        if is_pointwise(name) and _has_new_elements(bad, output) and not _has_bad_number(args):
            return new_source(COMPUTED)
        source.has_led_to_nan |= is_nan
        return source

    def _given(self, name: str, tensor: Tensor) -> NanSource:
        source = self._new(name, GIVEN, tensor)
        if isinstance(tensor, torch.nn.Parameter):
            source.reason, source.is_mask = Reason.BAD_WEIGHT, False
        return source

    def _new(self, name: str, how: str, tensor: Tensor) -> NanSource:
        line, is_nan, data = self._frames.user_line(), measure.has_nan(tensor), measure.values(tensor)
        source = NanSource(line, name, how, is_nan, *measure.count_bad(tensor), tensor.dtype)
        source.is_mask = how != COMPUTED and data is not None and data.amax().item() < math.inf
        return source


def _cannot_add_nan(name: str, inputs: list[Tensor], output: Tensor, args: Any) -> bool:
    """Whether the call only stores finite values or takes a view, so that its result needs no check."""
    if name in _STORING:
        return not _has_bad_number(args) and all(map(measure.is_finite, inputs[1:]))
    if (base := base_of(output)) is None or not inputs or output is inputs[0]:
        return False
    return base is inputs[0] or base is base_of(inputs[0])


def _cannot_make_nan(name: str, inputs: list[Tensor], args: Any) -> bool:
    """Whether this in-place call would have given no NaN, had its first input been finite."""
    if name not in _ARITHMETIC or _has_bad_number(args) or not all(map(measure.is_finite, inputs[1:])):
        return False
    return name != "div" or not any(torch.as_tensor(x == 0).any() for x in args[1:2])


def _has_bad_number(args: Any) -> bool:
    return any(isinstance(value, float) and not math.isfinite(value) for value in args)


def _has_infinity(args: Any) -> bool:
    return any(isinstance(value, float) and math.isinf(value) for value in args)


def _chosen(branch: Tensor, inputs: list[Tensor]) -> Tensor:
    """The elements that `torch.where(*inputs)` takes from this branch."""
    condition = next(x for x in inputs if not x.is_floating_point()).bool()
    first = next(x for x in inputs if x.is_floating_point())
    return condition if branch is first else ~condition


def _has_new_elements(bad: list[Tensor], output: Tensor) -> bool:
    """Whether the output has a NaN or inf at an element where all of these inputs are finite."""
    if any(x is output or x.shape != output.shape or x.device != output.device for x in bad):
        return False
    return bool((~output.isfinite() & torch.stack([x.isfinite() for x in bad]).all(0)).any())
