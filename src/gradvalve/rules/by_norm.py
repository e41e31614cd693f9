"""Rules that rescale by a norm."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch.tensors import is_readable
from gradvalve.checks import Number
from gradvalve.kernels.program import Report, detached, moved
from gradvalve.kernels.reference.elementwise import times
from gradvalve.kernels.reference.norms import joint, norm, scalar, stacked
from gradvalve.rules import shards
from gradvalve.rules.base import BuiltIn
from gradvalve.rules.context import Context
from gradvalve.rules.encoding import built_in
from gradvalve.rules.flow import Flow

Dims = int | Sequence[int] | None


def beside(value: Number, norms: Tensor) -> Number:
    return moved(value, norms.device, norms.dtype) if isinstance(value, Tensor) else value


def ratio_where(acts: Tensor, target: Number, norms: Tensor) -> Tensor:
    """target / norms where the rule acts and exactly 1 elsewhere, with no NaN in its derivative."""
    return torch.where(acts, target, torch.ones_like(norms)) / torch.where(acts, norms, 1.0)


def clip_factors(norms: Tensor, limit: Number) -> Tensor:
    """What brings each finite norm down to the limit."""
    if isinstance(limit, float) and norms.ndim == 0 and is_readable(norms):
        total = norms.item()
        return scalar(limit / total if limit < total < math.inf else 1.0)
    limit = beside(limit, norms)
    return ratio_where((norms > limit) & (norms < math.inf), limit, norms)


def rescale(flow: Flow, factors: Tensor, norms: Tensor, report: Report) -> None:
    report(flow.scale(factors), norms.amax() if norms.ndim else norms)


def rescale_slices(
    flow: Flow,
    dims: list[tuple[int, ...]],
    decide: Callable[[list[Tensor]], tuple[list[Tensor], list[Tensor]]],
    report: Report,
) -> None:
    """`decide` gets tensors that are whole along `dims`, and returns local factors and norms for each."""
    flow.densify()
    tensors = flow.tensors()
    wholes = [shards.whole_along(*pair) for pair in zip(tensors, dims, strict=True)]
    factors, norms = decide(wholes)
    scaled = [
        shards.spread_like(whole, times(shards.local(whole), factor).to(whole.dtype))
        for whole, factor in zip(wholes, factors, strict=True)
    ]
    flow.restart([shards.placed_like(*pair) for pair in zip(tensors, scaled, strict=True)])
    acted = stacked([(factor != 1).any() for factor in factors]).any()
    report(acted, stacked([norm(detached(values), math.inf) for values in norms]).amax())


class _ByNorm(BuiltIn):
    def __init__(self, ord: float, dim: Dims, per_tensor: bool) -> None:
        self.ord, self.dim, self.per_tensor = ord, dim, bool(per_tensor)
        super().__init__()

    def _factors(self, norms: Tensor) -> Tensor:
        raise NotImplementedError

    def _validate(self) -> None:
        name = type(self).__name__
        self.ord = checks.real(f"{name}'s ord", self.ord, "positive", "ord=2 or ord=math.inf")
        if self.dim is not None:
            dims = tuple(self.dim) if isinstance(self.dim, (tuple, list)) else (self.dim,)
            if not dims or not all(isinstance(d, int) and not isinstance(d, bool) for d in dims):
                raise TypeError(
                    f"{name}'s dim must be one or more integers. Write, say, dim=-1 or dim=(1, 2)."
                )
            self.dim = dims if isinstance(self.dim, (tuple, list)) else self.dim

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

    def _lower(self, flow: Flow, context: Context, report: Report) -> None:
        if self.dim is None:
            norms = flow.norms(self.ord)
            norms = norms if self.per_tensor else joint(norms, self.ord)
            return rescale(flow, self._factors(norms), norms, report)
        # For a joint norm, the slices of differently sharded tensors must lie on the same rank.
        alone = self.per_tensor or len(flow.templates) == 1
        dims = [self._dims if alone else tuple(range(tensor.ndim)) for tensor in flow.templates]
        return rescale_slices(flow, dims, self._decide, report)

    def _decide(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        norms = [norm(shards.local(tensor), self.ord, self._dims) for tensor in tensors]
        if self.per_tensor:
            return [self._factors(values) for values in norms], norms
        together = joint(stacked([values.flatten() for values in norms]), self.ord)
        factors = self._factors(together)
        return [factors.reshape(values.shape) for values in norms], [together]


@built_in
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

    _arguments = ("limit", "ord", "dim", "per_tensor")

    def __init__(self, limit: Number, *, ord: float = 2, dim: Dims = None, per_tensor: bool = False) -> None:
        self.limit = limit
        super().__init__(ord, dim, per_tensor)

    def _validate(self) -> None:
        self.limit = checks.number("ClipNorm's limit", self.limit, "zero or more", "ClipNorm(1.0)")
        super()._validate()

    def _factors(self, norms: Tensor) -> Tensor:
        return clip_factors(norms, self.limit)


@built_in
class Normalize(_ByNorm):
    """Scales up or down to exactly `norm`. Zero stays zero. The options are those of `ClipNorm`.

    >>> gv.Normalize()(torch.tensor([0.03, 0.04]))
    tensor([0.6000, 0.8000])
    """

    _arguments = ("norm", "ord", "dim", "per_tensor")

    def __init__(
        self, norm: Number = 1.0, *, ord: float = 2, dim: Dims = None, per_tensor: bool = False
    ) -> None:
        self.norm = norm
        super().__init__(ord, dim, per_tensor)

    def _validate(self) -> None:
        self.norm = checks.number("Normalize's norm", self.norm, "finite and zero or more", "Normalize(1.0)")
        super()._validate()

    def _factors(self, norms: Tensor) -> Tensor:
        target = beside(self.norm, norms)
        # Zero, and a float64 norm so small that the factor would overflow, are left alone.
        reachable = detached(norms) * torch.finfo(norms.dtype).max > target
        return ratio_where(reachable & (norms < math.inf), target, norms)


@built_in
class ClipRMS(BuiltIn):
    """Scales each tensor down to a root mean square of `limit`, as in Adafactor (Shazeer and Stern, 2018).

    >>> gv.ClipRMS(1)(torch.tensor([4.0, 0.0, 0.0, 0.0]))
    tensor([2., 0., 0., 0.])
    """

    _arguments = ("limit",)

    def __init__(self, limit: Number) -> None:
        self.limit = limit
        super().__init__()

    def _validate(self) -> None:
        self.limit = checks.number("ClipRMS's limit", self.limit, "zero or more", "ClipRMS(1.0)")

    def _lower(self, flow: Flow, context: Context, report: Report) -> None:
        norms = flow.norms(2)
        sizes = [tensor.numel() for tensor in flow.templates]
        if all(type(size) is int for size in sizes):
            counts = moved(torch.tensor(sizes, dtype=norms.dtype, device="cpu"), norms.device)
        else:  # torch.tensor would freeze the sizes of a graph with dynamic shapes.
            counts = torch.stack(
                [torch.full((), size, dtype=norms.dtype, device=norms.device) for size in sizes]
            )
        rms = norms / counts.clamp(min=1).sqrt()
        rescale(flow, clip_factors(rms, self.limit), rms, report)
