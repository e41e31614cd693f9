"""What a rule's `apply` works with: its `Context`, and the operations from which the built-in rules are made.

Each operation takes a list of tensors and returns a new one, or takes a `Flow` and queues its work there. It also
reports what it did to the context, for `rule.stats`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve.checks import Number
from gradvalve.engine import shards
from gradvalve.engine.flow import Flow
from gradvalve.kernels.foreach.units import unit_count
from gradvalve.kernels.numerics import constants, detached, joint_norm, norm, stacked, times
from gradvalve.kernels.program import Op

Tensors = TypeVar("Tensors", list[Tensor], Flow)


class Context:
    """The second argument of `Rule.apply`. gradvalve makes it; all but `norm` needs an optimizer."""

    def __init__(
        self,
        weights: list[Tensor] | None = None,
        indices: list[int] | None = None,
        history: Callable[[], dict[str, Any]] | None = None,
        name_of: Callable[[int], str] = str,
        scratch: dict[str, Any] | None = None,
        why_partial: str | None = None,
    ) -> None:
        self._weights, self._indices, self._history, self._name_of = weights, indices, history, name_of
        self._scratch = {} if scratch is None else scratch
        self._why_partial = why_partial  # If the tensors are only one rank's share of the model, the reason.
        self._norm: float | Tensor | None = None  # The last norm that the rule measured.

    @property
    def weights(self) -> list[Tensor]:
        """The parameter that each tensor belongs to. Read them only."""
        return _from_optimizer("weights", self._weights)

    @property
    def indices(self) -> list[int]:
        """Each parameter's number in the optimizer, a lasting key: those without a gradient are left out."""
        return _from_optimizer("indices", self._indices)

    @property
    def history(self) -> dict[str, Any]:
        """The rule's own dict, empty at first and saved with the optimizer. Keep tensors and numbers in it."""
        return _from_optimizer("history", self._history)()

    def norm(self, tensors: Sequence[Tensor] | Flow, ord: float = 2, *, per_tensor: bool = False) -> Tensor:
        """The float64 norm of all the tensors together, or a vector of one each, across all shards."""
        ord = checks.real("ord", ord, "positive", "ord=2")
        if self._why_partial is not None and not per_tensor:
            raise ValueError(self._why_partial)
        if not isinstance(tensors, Flow):
            if not (listed := [tensors] if isinstance(tensors, Tensor) else list(tensors)):
                return torch.zeros((0,) if per_tensor else (), dtype=torch.float64, device="cpu")
            tensors = Flow(listed)
        norms = tensors.norms(ord)
        self._norm = result = norms if per_tensor else joint_norm(norms, ord)
        return result

    def _report(self, acted: bool | Tensor, norm: float | Tensor | None) -> None:
        """`run_rule` replaces this for a built-in rule. Whether a user's rule acted is found by comparing tensors."""
        self._norm = norm


def _from_optimizer(name: str, value: Any) -> Any:
    if value is None:
        raise RuntimeError(
            f"This rule asked for context.{name}, which only an optimizer has. "
            "Use the rule in gv.attach(optimizer, grads=rule) or in gv.optim.Chain."
        )
    return value


def scratch(context: Context) -> dict[str, Any]:
    """A dict that lasts from step to step like the history, but is not saved: for counts toward a warning."""
    return context._scratch


def parameter_name(context: Context, index: int) -> str:
    return context._name_of(index)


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
