"""The operations from which the built-in rules are made.

Each operation takes a list of tensors and returns a new one, or takes a `Flow` and queues its work there. It also
reports what it did to the context, for `rule.stats`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradvalve._torch.tensors import has_values, samples_first, untransformed
from gradvalve.checks import Number
from gradvalve.engine import shards
from gradvalve.engine.context import Columns, Context
from gradvalve.engine.flow import Flow
from gradvalve.engine.rows import refuse_capture
from gradvalve.kernels.foreach.units import unit_count
from gradvalve.kernels.numerics import constants, detached, norm, stacked, times
from gradvalve.kernels.program import Op

Tensors = TypeVar("Tensors", list[Tensor], Flow)


def report(context: Context, acted: bool | Tensor) -> None:
    """Counts a call of the rule, with the last norm that it measured."""
    context._report(acted, context._norm)


def rms(tensors: Tensors, context: Context) -> Tensor:
    """Each tensor's root mean square, as a float64 vector."""
    norms = context.norm(tensors, per_tensor=True)
    sizes = [tensor.numel() for tensor in (tensors.templates if isinstance(tensors, Flow) else tensors)]
    if all(type(size) is int for size in sizes):
        counts = constants(sizes, norms.device, norms.dtype)
    else:  # torch.tensor would freeze the sizes of a graph with dynamic shapes.
        counts = torch.stack([norms.new_full((), size) for size in sizes])
    context._norm = result = norms / counts.clamp(min=1).sqrt()
    return result


def measure(tensors: Tensors, context: Context, *, per_tensor: bool) -> None:
    """Reports the norm, or with `per_tensor` one for each column of the place, and changes nothing.

    Under vmap the report has a leading dimension for the samples.
    """
    refuse_capture((flow := _flow_of(tensors)).device)
    with torch.no_grad():
        norms = context.norm(flow.for_reading(), per_tensor=per_tensor)
        if per_tensor and (columns := context._site.columns() if context._site else context._columns):
            norms = _spread(norms, columns)
        norms = samples_first(norms)
        samples = norms.shape[: norms.ndim - per_tensor]
        with untransformed():
            acted = False if has_values(norms) and not samples else _unmergeable_false(samples, norms.device)
    context._report(acted, norms)


def _unmergeable_false(shape: torch.Size, device: torch.device) -> Tensor:
    """A compiler would merge two calls with the same gradient into one row, but it never merges two `empty`s."""
    anything = torch.empty(shape, dtype=torch.uint8, device=device)
    return anything != anything


def _spread(norms: Tensor, columns: Columns) -> Tensor:
    """With 0 in the other columns. Indexing would have to copy the positions to the device."""
    if list(columns.positions) == list(range(columns.total)):
        return norms
    found, zero = dict(zip(columns.positions, norms.unbind(), strict=True)), norms.new_zeros(())
    return torch.stack([found.get(position, zero) for position in range(columns.total)])


def clamp(tensors: Tensors, low: Number, high: Number, context: Context, *, keeps_zero: bool) -> Tensors:
    """`keeps_zero` says that low <= 0 <= high. Otherwise sparse tensors are made dense."""
    flow = _flow_of(tensors)
    if not keeps_zero:
        flow.densify()
    flow.add(Op("clamp", (), (low, high), context._report))
    return _result(flow, tensors)


def nan_to_num(tensors: Tensors, nan: Number, posinf: Number, neginf: Number, context: Context) -> Tensors:
    (flow := _flow_of(tensors)).add(Op("nan_to_num", (), (nan, posinf, neginf), context._report))
    return _result(flow, tensors)


def multiply(tensors: Tensors, factor: Number, context: Context) -> Tensors:
    (flow := _flow_of(tensors)).add(Op("scale", (), (factor,)))
    context._report(factor != 1, None)
    return _result(flow, tensors)


def rescale(tensors: Tensors, factors: Tensor, context: Context) -> Tensors:
    """Multiplies by one float64 factor, or by one per tensor. Factors of 1 cost no pass over memory."""
    report(context, (flow := _flow_of(tensors)).scale(factors))
    return _result(flow, tensors)


def rescale_slices(
    tensors: Tensors,
    dims_of: Callable[[Tensor], tuple[int, ...]],
    factors_of: Callable[..., tuple[list[Tensor], list[Tensor]]],
    context: Context,
    weights: list[Tensor] | None = None,
) -> Tensors:
    """Multiplies each tensor by factors that broadcast over it.

    `factors_of` takes the tensors, and the weights if given, and returns the factors and the norms behind them.
    It gets dense, local tensors: of a DTensor, a part that is whole along `dims_of(tensor)`.
    """
    (flow := _flow_of(tensors)).densify()
    given = flow.tensors()
    wholes = [shards.whole_along(tensor, dims_of(tensor)) for tensor in given]
    columns = [wholes] if weights is None else [wholes, list(map(shards.placed_like, wholes, weights))]
    factors, norms = factors_of(*(list(map(shards.local, column)) for column in columns))
    scaled = [
        shards.from_local(whole, times(shards.local(whole), factor).to(whole.dtype))
        for whole, factor in zip(wholes, factors, strict=True)
    ]
    flow.restart(list(map(shards.placed_like, given, scaled)))
    acted = stacked([(factor != 1).any() for factor in factors]).any()
    context._report(acted, stacked([norm(detached(values), math.inf) for values in norms]))
    return _result(flow, tensors)


def rescale_units(
    tensors: Tensors, weights: list[Tensor], factors_of: Callable[[Tensor, Tensor], Tensor], context: Context
) -> Tensors:
    """Multiplies each unit by `factors_of(its norm, its weights' norm)`, which must work element by element.

    A unit is a slice along dimension 0, or a whole tensor of rank 0 or 1.
    """
    flow = _flow_of(tensors)
    if (norms := flow.unit_norms()) is not None and (sizes := Flow(weights).unit_norms()) is not None:
        factors = factors_of(norms, sizes)
        counts = [unit_count(weight.shape) for weight in weights]
        flow.add(Op("scale_units", (list(factors.split(counts)),)))
        context._report((factors != 1).any(), norms)
        return _result(flow, tensors)

    def for_each_tensor(*columns: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        norms, sizes = ([norm(x, 2, _unit_dims(x)) for x in column] for column in columns)
        return list(map(factors_of, norms, sizes)), norms

    return _result(rescale_slices(flow, _unit_dims, for_each_tensor, context, weights), tensors)


def _unit_dims(tensor: Tensor) -> tuple[int, ...]:
    return tuple(range(1, tensor.ndim)) or (0,)


class OpCollector:
    """Takes the place of a `Flow` to learn which operation an element-wise rule queues."""

    def add(self, op: Op) -> None:
        self.op = op

    def densify(self) -> None:
        pass


def _flow_of(tensors: Any) -> Any:
    return tensors if isinstance(tensors, (Flow, OpCollector)) else Flow(list(tensors))


def _result(flow: Any, tensors: Any) -> Any:
    return flow if flow is tensors else flow.results()
