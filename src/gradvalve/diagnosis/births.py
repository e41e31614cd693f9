"""Follows each NaN and inf of the forward pass from the call that made it."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.watching import base_of
from gradvalve.diagnosis import measure
from gradvalve.diagnosis.sites import Line, Sites
from gradvalve.weak import ByIdentity

COMPUTED, WRITTEN, GIVEN = "computed", "written", "given"

_UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "new", "resize"}
# These write a part of what may be a huge buffer, and only what they are handed.
_STORING = {"setitem", "index_put", "index_copy"}
_LOADING = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Birth(NamedTuple):
    """`how` is COMPUTED from finite values, WRITTEN as a constant, or GIVEN in a tensor of unknown origin."""

    line: Line
    operation: str
    how: str
    is_nan: bool
    bad: int
    size: int
    dtype: torch.dtype
    # The line of the constant infinities that this NaN was made of.
    made_of: Line | None = None


class Births:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._born: ByIdentity[Birth] = ByIdentity()

    def of(self, tensor: Tensor) -> Birth | None:
        if not self._born:
            return None
        return self._born.get(tensor) or self._born.get(base_of(tensor))

    def note(self, tensor: Tensor, birth: Birth) -> None:
        self._born.set(tensor, birth)
        if (base := base_of(tensor)) is not None and self._born.get(base) is None:
            self._born.set(base, birth)

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor], arguments: Any) -> Birth | None:
        """Checks a call's results. Returns the origin of what is not finite in them or in its inputs."""
        met = next(filter(None, map(self.of, inputs)), None) if self._born else None
        if name in _UNINITIALISED:
            return None
        for output in outputs:
            if not (output.is_floating_point() or output.is_complex()):
                continue
            if met is None and self._adds_nothing(name, inputs, output, arguments):
                continue
            if measure.is_finite(output):
                self._born.discard(output)
            else:
                self.note(output, met := self._origin(name, inputs, output, arguments))
        return met

    def _adds_nothing(self, name: str, inputs: list[Tensor], output: Tensor, arguments: Any) -> bool:
        if name in _STORING:
            return not _has_bad_number(arguments) and all(map(measure.is_finite, inputs[1:]))
        base = base_of(output)
        if base is None or not inputs or output is inputs[0]:
            return False
        return base is inputs[0] or base is base_of(inputs[0])

    @torch.no_grad()
    def _origin(self, name: str, inputs: list[Tensor], output: Tensor, arguments: Any) -> Birth:
        is_nan = measure.has_nan(output)

        def born(how: str, made_of: Line | None = None) -> Birth:
            line = self._sites.here()[0]
            return Birth(line, name, how, is_nan, *measure.count_bad(output), output.dtype, made_of)

        # What an in-place call has overwritten was bad only if that is on record.
        bad = [x for x in inputs if (self.of(x) if x is output else not measure.is_finite(x))]
        if not bad:
            is_written = _has_bad_number(arguments)
            return born(WRITTEN if is_written else GIVEN if name in _LOADING else COMPUTED)
        if len(bad) > 1 and name == "where":
            bad = [x for x in bad if (~x.isfinite() & ~output.isfinite() & _chosen(x, inputs)).any()] or bad
        known = [(birth, x) for x in bad if (birth := self.of(x)) is not None]
        if not known:
            return born(GIVEN)
        birth, carrier = max(known, key=lambda pair: (pair[0].how == COMPUTED, pair[0].is_nan == is_nan))
        if birth.how != COMPUTED and is_nan and not any(x is not output and measure.has_nan(x) for x in bad):
            return birth if carrier is output and birth.is_nan else born(COMPUTED, birth.line)
        if _is_elementwise(name) and _has_new_elements(bad, output) and not _has_bad_number(arguments):
            return born(COMPUTED)
        return birth


def _has_bad_number(arguments: Any) -> bool:
    return any(isinstance(value, float) and not math.isfinite(value) for value in arguments)


def _chosen(branch: Tensor, inputs: list[Tensor]) -> Tensor:
    condition = next(x for x in inputs if not x.is_floating_point()).bool()
    first = next(x for x in inputs if x.is_floating_point())
    return condition if branch is first else ~condition


@cache
def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _has_new_elements(bad: list[Tensor], output: Tensor) -> bool:
    if any(x is output or x.shape != output.shape or x.device != output.device for x in bad):
        return False
    new = ~output.isfinite()
    for x in bad:
        new &= x.isfinite()
    return bool(new.any())
