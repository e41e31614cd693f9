"""Replacements for the two clipping functions of `torch.nn.utils`."""

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch import features
from gradvalve._torch.dynamo import never_compiled
from gradvalve.checks import Number
from gradvalve.engine import shards
from gradvalve.engine.flow import Flow
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import joint_norm
from gradvalve.kernels.program import Op
from gradvalve.optim.parameters import Parameters, listed, names_in, transform_gradients
from gradvalve.rules.by_norm import clip_factors


@never_compiled
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: Number,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Applies `ClipNorm(max_norm, ord=norm_type)` to the `.grad`s, and returns their norm before it.

    The norm is float32, or float64 if a gradient is. `foreach` is accepted and has no effect.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3e20, 4e20])
    >>> gv.clip_grad_norm_(weight, 1), weight.grad
    (tensor(5.0000e+20), tensor([0.6000, 0.8000]))
    """
    limit = checks.number("max_norm", max_norm, "zero or more", "clip_grad_norm_(model, 1.0)")
    ord = checks.real("norm_type", float(norm_type), "positive", "norm_type=2 or norm_type=math.inf")
    weights = _with_gradients(parameters, "clip_grad_norm_")
    if not weights:
        return torch.zeros(())
    total: Tensor

    def clip(flow: Flow) -> None:
        nonlocal total
        total = joint_norm(norms := flow.norms(ord), ord)
        if error_if_nonfinite:
            capture.refuse_host_reads(total.device, "error_if_nonfinite=True", "Leave it out.")
        if error_if_nonfinite and not total.isfinite():
            name = names_in(parameters).get(id(weights[int(norms.isfinite().int().argmin())]))
            where = f", first in {name!r}" if name and not norms.isfinite().all() else ""
            raise RuntimeError(
                f"The total norm of order {ord} of the gradients is non-finite{where}, so they cannot be clipped. "
                "To skip such steps, write gv.attach(optimizer, grads=gv.SkipNonFinite())."
            )
        flow.scale(clip_factors(total, limit))

    transform_gradients(weights, clip)
    double = {weight.dtype for weight in weights} & {torch.float64, torch.complex128}
    return total if double else total.float()


@never_compiled
def clip_grad_value_(parameters: Parameters, clip_value: Number, foreach: bool | None = None) -> None:
    """Applies `ClipValue(clip_value)` to the `.grad`s. `foreach` is accepted and has no effect.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([0.5, -4.0])
    >>> gv.clip_grad_value_(weight, 1)
    >>> weight.grad
    tensor([ 0.5000, -1.0000])
    """
    limit = checks.number("clip_value", clip_value, "zero or more", "clip_grad_value_(model, 1.0)")
    if weights := _with_gradients(parameters, "clip_grad_value_"):
        transform_gradients(weights, lambda flow: flow.add(Op("clamp", (), (-limit, limit))))


def _with_gradients(parameters: Parameters, place: str) -> list[Tensor]:
    features.GRADIENTS_IN_PLACE.require()
    tensors = listed(parameters, place)
    shards.refuse_flat_shards(tensors)
    weights = [tensor for tensor in tensors if tensor.grad is not None]
    if not weights and not any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in tensors):
        raise ValueError(
            f"{place} was given tensors that have no .grad and need none: are they the gradients? "
            "Pass the parameters, or call a rule on the gradients, as in gv.ClipNorm(1.0)(gradients)."
        )
    return weights
