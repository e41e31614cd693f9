"""Measures a custom Function's true derivative, from its `forward` alone."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from gradvalve.diagnosis.differences.calls import SEED, dot, norm, rms
from gradvalve.diagnosis.differences.sandbox import Sandbox

_ELEMENTS = 32  # Sampled from an input.
_PIECES, _LEVELS = 6, 6  # Of the search for a jump.


class Column(NamedTuple):
    """What moving one element of an input does."""

    direction: Tensor  # Of that move.
    slope: float  # Of the results, weighted by the arriving gradient. It is what `backward` should give.
    steepness: float  # The norm of the results' own slopes: zero where `forward` is flat.


class Jacobian:
    def __init__(self, sandbox: Sandbox, outputs: list[Tensor]) -> None:
        self._sandbox, self._generator = sandbox, torch.Generator("cpu").manual_seed(SEED)
        self._center = _joined(outputs)
        self._eps = max(
            torch.finfo(x.dtype).eps for x in (*outputs, *(sandbox.args[i] for i in sandbox.live))
        )
        self.is_double = self._eps < 1e-10
        # It follows the results and has a mean, since the terms of a normalisation's gradient depend on both.
        self.arriving = [
            self.random_like(x) + x.nan_to_num(0, 0, 0) / (3 * rms(x) or 1.0) + 0.3 for x in outputs
        ]
        self._weights = _joined(self.arriving)

    def confirms(self, position: int, gradient: Tensor) -> bool:
        """A quick test. Along one random direction, a wrong gradient passes it once in a hundred times or so."""
        return all(self._agrees(position, gradient) for _ in range(2))

    def _agrees(self, position: int, gradient: Tensor) -> bool:
        value, step = self._sandbox.args[position], 1e-6 if self.is_double else 3e-3
        direction = self.random_like(value) * (rms(value) or 1.0)
        right, left = (self._at(position, value + signed * direction) for signed in (step, -step))
        slope = dot(self._weights, right - left) / (2 * step)
        return abs(slope - dot(gradient, direction)) <= (5e-3 if self.is_double else 2e-2) * norm(
            gradient * direction
        )

    def columns(self, position: int) -> list[Column]:
        """For a sample of the elements, without those at which a kink or rounding spoils the difference."""
        value, found = self._sandbox.args[position], []
        is_symmetric, typical = _is_symmetric(value), rms(value) or 1.0
        chosen = torch.randperm(value.numel(), generator=self._generator, device="cpu")[:_ELEMENTS]
        for count, element in enumerate(chosen.tolist()):
            direction = value.new_zeros(value.shape)
            direction.view(-1)[element] = 1
            direction = direction * 1j if value.is_complex() and count % 2 else direction
            direction = direction + direction.mH if is_symmetric else direction
            step = (1e-4 if self.is_double else 3e-3) * max(abs(dot(value, direction)), typical / 10)
            # Unequal steps, since two equal ones could each climb one stair of a rounded result, and agree.
            right, left = (
                (self._at(position, value + signed * direction) - self._center) / signed
                for signed in (step, -0.71 * step)
            )
            slopes = (right + left) / 2
            rounding = self._eps * norm(self._center * (slopes != 0)) / step
            is_finite = bool((slopes.isfinite() | ~self._center.isfinite()).all())
            if is_finite and max(norm(right - left), 2 * rounding) <= 0.02 * norm(slopes):
                found.append(Column(direction, dot(self._weights, slopes), norm(slopes)))
            elif is_finite and not (norm(right) or norm(left)):
                found.append(Column(direction, 0.0, 0.0))
        return found

    def has_jump(self, position: int) -> bool:
        return any(self._finds_jump(position) for _ in range(2))

    def _finds_jump(self, position: int) -> bool:
        """Zooms in on the most irregular piece of a long line through the input. Only a jump keeps its size."""
        value = self._sandbox.args[position]
        direction = self.random_like(value) * (rms(value) or 1.0)
        start, length, sizes = -0.97, 2.0, []
        for _ in range(_LEVELS):
            length /= _PIECES
            points = [
                self._at(position, value + (start + k * length) * direction) for k in range(_PIECES + 1)
            ]
            points = [torch.view_as_real(x).flatten() if x.is_complex() else x for x in points]
            changes = torch.stack([b - a for a, b in itertools.pairwise(points)])
            irregular = (changes - changes.median(0).values).abs().nan_to_num(0, 0, 0).amax(1)
            start += length * int(irregular.argmax())
            sizes.append(irregular.max().item())
        is_steady = all(0.6 * a < b < 1.6 * a for a, b in itertools.pairwise(sizes[-3:]))
        return is_steady and sizes[-1] > max(100 * self._eps, 1e-5) * rms(self._center)

    def _at(self, position: int, value: Tensor) -> Tensor:
        try:
            result = _joined(self._sandbox.forward({position: value}))
        except (RuntimeError, ValueError, AssertionError, IndexError):  # The input has left its domain.
            return self._center * torch.nan
        return result if result.shape == self._center.shape else self._center * torch.nan

    def random_like(self, value: Tensor) -> Tensor:
        """Symmetric if the value is, since a Function of such a matrix may read only one triangle."""
        dtype = torch.complex64 if value.is_complex() else torch.float32
        drawn = torch.randn(value.shape, generator=self._generator, dtype=dtype, device="cpu").to(value)
        return (drawn + drawn.mH) / 2 if _is_symmetric(value) else drawn


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten().to(tensors[0].device) for x in tensors])


def _is_symmetric(value: Tensor) -> bool:
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2] > 1
    return is_square and norm(value - value.mH) < 1e-5 * norm(value)
