"""Refuses to go on when a checkpointed segment of the plain loop would not compute what it did the first time."""

import math
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import plain_addresses, untraced, version


def versions(leaves: list[Any]) -> list[int]:
    return [version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]


class Recomputation:
    """`given` are the arguments of the scan, which every run of a segment reads."""

    def __init__(self, given: list[Any]) -> None:
        self._given, self._versions = given, versions(given)
        self._sums: dict[int, list[float]] = {}

    def check_arguments(self) -> None:
        if versions(self._given) != self._versions:
            raise RuntimeError(
                "scan's init, xs or reset has been modified in place, but checkpoint= needs it to compute the "
                "steps again. Modify it after the backward pass, or give scan a clone."
            )

    def check_results(self, start: int, results: list[Any]) -> None:
        """Only CPU tensors are compared: a GPU would have to be waited for, and need not repeat its own results."""
        with torch.no_grad(), untraced():
            sums = [
                _checksum(x) for x in results if isinstance(x, Tensor) and x.is_cpu and plain_addresses([x])
            ]
        first = self._sums.setdefault(start, sums)
        if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(first, sums, strict=False)):
            raise RuntimeError(
                f"scan's checkpoint= computed the steps from {start} again and got other values, so the gradient "
                "would be wrong. Draw random numbers from PyTorch's default generator or pass them in xs, and "
                "change no weight or mode before the backward pass."
            )


def _checksum(tensor: Tensor) -> float:
    """The sum of the finite magnitudes."""
    magnitudes = tensor.abs() if tensor.is_complex() else tensor.double().abs()
    return magnitudes.nan_to_num(0, 0).sum(dtype=torch.float64).item()
