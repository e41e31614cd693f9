"""Rules that rescale by a norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch.tensors import is_readable
from gradvalve.checks import Limit, Number
from gradvalve.engine import ops
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Context
from gradvalve.engine.ops import Tensors
from gradvalve.kernels.numerics import detached, joint_norm, moved, norm, scalar, stacked

Dims = int | Sequence[int] | None
UNLIMITED = (("limit", math.inf),)


def to_like(value: Number, norms: Tensor) -> Number:
    """A limit that is a tensor, on the device of the norms and in their dtype."""
    return moved(value, norms.device, norms.dtype) if isinstance(value, Tensor) else value


def ratio_where(acts: Tensor, target: Number, norms: Tensor) -> Tensor:
    """target / norms where the rule acts and exactly 1 elsewhere, with no NaN in its derivative."""
    return torch.where(acts, target, torch.ones_like(norms)) / torch.where(acts, norms, 1.0)


def clip_factors(norms: Tensor, limit: Number) -> Tensor:
    """min(1, limit / norm) for each norm, and 1 for one that is not finite."""
    if isinstance(limit, float) and norms.ndim == 0 and is_readable(norms):
        total = norms.item()
        return scalar(limit / total if limit < total < math.inf else 1.0)
    limit = to_like(limit, norms)
    return ratio_where((norms > limit) & (norms < math.inf), limit, norms)


class _ByNorm(BuiltIn):
    """Multiplies by a function of a norm, which a subclass gives as `_factors`."""

    def __init__(self, ord: float, dim: Dims, per_tensor: bool) -> None:
        self.ord, self.dim, self.per_tensor = ord, dim, bool(per_tensor)
        super().__init__()

    def _factors(self, norms: Tensor) -> Tensor:
        raise NotImplementedError

    def _validate(self) -> None:
        name = type(self).__name__
        self.ord = checks.real(f"{name}'s ord", self.ord, "positive", "ord=2 or ord=math.inf")
        if self.dim is None:
            return
        self.dim = tuple(self.dim) if isinstance(self.dim, (tuple, list)) else self.dim
        dims = self.dim if isinstance(self.dim, tuple) else (self.dim,)
        if not dims or not all(isinstance(d, int) and not isinstance(d, bool) for d in dims):
            raise TypeError(f"{name}'s dim must be one or more integers. Write, say, dim=-1 or dim=(1, 2).")

    @property
    def _dims(self) -> tuple[int, ...]:
        return (self.dim,) if isinstance(self.dim, int) else tuple(self.dim or ())

    def _check(self, tensors: list[Tensor]) -> None:
        super()._check(tensors)
        if self.dim is None:
            return
        shapes = [self._shape_of_norms(tensor) for tensor in tensors]
        if not self.per_tensor and any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                f"{self!r} takes joint norms, so the tensors must agree in their other dimensions, but their "
                f"shapes are {[list(tensor.shape) for tensor in tensors]}. For norms within each tensor, "
                "add per_tensor=True."
            )

    def _shape_of_norms(self, tensor: Tensor) -> list[int]:
        rank = max(tensor.ndim, 1)
        taken = {d % rank for d in self._dims if -rank <= d < rank}
        if len(taken) < len(self._dims):
            raise ValueError(
                f"{self!r} cannot take a norm over those dimensions of a tensor of shape {list(tensor.shape)}. "
                f"Name distinct dimensions from {-rank} to {rank - 1}."
            )
        return [size for d, size in enumerate(tensor.shape) if d not in taken]

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        if self.dim is None:
            norms = context.norm(tensors, self.ord, per_tensor=self.per_tensor)
            return ops.rescale(tensors, self._factors(norms), context)
        if self.per_tensor or len(tensors) == 1:
            return ops.rescale_slices(tensors, lambda _: self._dims, self._slice_factors, context)
        # A joint norm pairs the slices of tensors that may be sharded differently, so it needs them whole.
        return ops.rescale_slices(tensors, lambda x: tuple(range(x.ndim)), self._slice_factors, context)

    def _slice_factors(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        norms = [norm(tensor, self.ord, self._dims) for tensor in tensors]
        if self.per_tensor:
            return [self._factors(values) for values in norms], norms
        together = joint_norm(stacked([values.flatten() for values in norms]), self.ord)
        factors = self._factors(together)
        return [factors.reshape(values.shape) for values in norms], [together]


class ClipNorm(_ByNorm):
    """Scales down to a norm of `limit` (Pascanu et al., 2013). Under the limit, no bit changes.

    A non-finite norm leaves its tensors as they are, so that one NaN does not spread.

    Args:
        limit: The largest norm to let through.
        ord: The order of the norm: any positive number, or `math.inf`.
        dim: The dimensions that the norm is taken over, so `dim=-1` is one norm per row. Default: all.
        per_tensor: A norm for each tensor, in place of one over all of them together.

    >>> gv.ClipNorm(1)((torch.tensor(3.0), torch.tensor(4.0)))
    (tensor(0.6000), tensor(0.8000))
    """

    _schedulable = UNLIMITED

    def __init__(self, limit: Limit, *, ord: float = 2, dim: Dims = None, per_tensor: bool = False) -> None:
        self.limit: Any = limit
        super().__init__(ord, dim, per_tensor)

    def _validate(self) -> None:
        self.limit = checks.limit("ClipNorm's limit", self.limit, "zero or more", "ClipNorm(1.0)")
        super()._validate()

    def _factors(self, norms: Tensor) -> Tensor:
        return clip_factors(norms, self.limit)


class Normalize(_ByNorm):
    """Scales up or down to exactly `norm`. Zero stays zero. The options are those of `ClipNorm`.

    >>> gv.Normalize()(torch.tensor([0.03, 0.04]))
    tensor([0.6000, 0.8000])
    """

    _schedulable = (("norm", 1.0),)

    def __init__(
        self, norm: Limit = 1.0, *, ord: float = 2, dim: Dims = None, per_tensor: bool = False
    ) -> None:
        self.norm: Any = norm
        super().__init__(ord, dim, per_tensor)

    def _validate(self) -> None:
        self.norm = checks.limit("Normalize's norm", self.norm, "finite and zero or more", "Normalize(1.0)")
        super()._validate()

    def _factors(self, norms: Tensor) -> Tensor:
        target = to_like(self.norm, norms)
        # Zero, and a float64 norm so small that the factor would overflow, are left alone.
        reachable = detached(norms) * torch.finfo(norms.dtype).max > target
        return ratio_where(reachable & (norms < math.inf), target, norms)


class ClipRMS(BuiltIn):
    """Scales each tensor down to a root mean square of `limit`, as in Adafactor (Shazeer and Stern, 2018).

    >>> gv.ClipRMS(1)(torch.tensor([4.0, 0.0, 0.0, 0.0]))
    tensor([2., 0., 0., 0.])
    """

    _schedulable = UNLIMITED

    def __init__(self, limit: Limit) -> None:
        self.limit: Any = limit
        super().__init__()

    def _validate(self) -> None:
        self.limit = checks.limit("ClipRMS's limit", self.limit, "zero or more", "ClipRMS(1.0)")

    def apply(self, tensors: Tensors, context: Context) -> Tensors:
        return ops.rescale(tensors, clip_factors(ops.rms(tensors, context), self.limit), context)
