"""Masks through any fused backward kernel, from the sole fact that it is linear in the gradient."""

from typing import Any

import torch
from torch import Tensor

from gradvalve.kernels.numerics import widest_dtype
from gradvalve.masks.call import AtenCall, MaskRule, UnsupportedError, as_list
from gradvalve.masks.ops.movement import probe
from gradvalve.masks.usage import Used, has_nonfinite, is_finite, keep, simplify
from gradvalve.trees import is_differentiable

# These hold values of the forward pass in a buffer of bytes, in which a NaN cannot be replaced.
_BYTE_BUFFERS = ("workspace", "reserve")
_SCALES = (0.4, 1.0)  # Of the two fillings, which lie on either side of 1.


def _split(call: AtenCall) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The gradients among the operands, and the values saved by the forward pass."""
    operands = call.floating()
    named = {name: x for name, x in operands.items() if name.startswith("grad")}
    gradients = named or dict([next(iter(operands.items()))])
    if any(x.layout != torch.strided for x in operands.values()) or call["sparse"]:
        raise UnsupportedError
    if any(call[name] is not None and call[name].numel() for name in _BYTE_BUFFERS):
        raise UnsupportedError
    return gradients, {name: x for name, x in operands.items() if name not in gradients}


def _filled(values: Tensor, scale: float, seed: int, *, keep_infinities: int) -> Tensor:
    """Replaces each NaN; also +inf if `keep_infinities` is 1, and both infinities if it is 0.

    No two elements get the same value, or a kernel that subtracts a mean from an input would see 0 in every filling.
    """
    if is_finite(values):
        return values
    kept = values.isfinite()
    if keep_infinities:
        kept |= values.isinf() if keep_infinities > 1 else values == -torch.inf
    return torch.where(kept, values, scale * random_like(values, seed))


def masks(call: AtenCall) -> list[Used]:
    gradients, values = _split(call)
    probes = {name: probe(call.term(x), x) for name, x in gradients.items()}
    probes |= {name: x.nan_to_num(0.5, 0.5, 0.5) for name, x in values.items()}
    results = as_list(call.rerun(probes))
    return [simplify(result.bool()) if is_differentiable(result) else None for result in results]


def recompute(call: AtenCall, results: list[Any]) -> list[Any]:
    """Fills the non-finite saved values in two ways. A result that is the same for both does not depend on them.

    A −inf may be there on purpose, so the infinities are filled only if filling the NaNs is not enough.
    """
    gradients, values = _split(call)
    if all(call.term(x) is None for x in gradients.values()):
        return results
    # Random gradients in the widest dtype, so that neither an accidental zero nor rounding hides a dependence.
    randomised = {name: keep(random_like(x, 0), call.term(x)) for name, x in gradients.items()}
    results, tried = list(results), values
    for keep_infinities in (2, 1, 0):
        fillings = [
            {
                name: _filled(x, scale, seed, keep_infinities=keep_infinities)
                for seed, (name, x) in enumerate(values.items(), 1)
            }
            for scale in _SCALES
        ]
        if all(torch.equal(fillings[0][name], x) or x is fillings[0][name] for name, x in tried.items()):
            continue
        tried = fillings[0]
        trials = [_rerun_widened(call, randomised | filling) for filling in fillings]
        for i, (again, first, second) in enumerate(zip(as_list(call.rerun(tried)), *trials, strict=True)):
            if is_differentiable(results[i]):
                independent = (first == second) & first.isfinite() & ~results[i].isfinite()
                results[i] = torch.where(independent, again, results[i])
        if not has_nonfinite(results):
            break
    return results


def _rerun_widened(call: AtenCall, operands: dict[str, Tensor]) -> list[Any]:
    wide = {
        name: x.to(widest_dtype(x.device)) if x.is_floating_point() else x for name, x in operands.items()
    }
    try:
        return as_list(call.rerun(wide))
    except (RuntimeError, TypeError):  # Not every kernel has every dtype.
        if any(x.dtype.itemsize < 4 for x in operands.values()):
            raise UnsupportedError from None
        return as_list(call.rerun(operands))


def random_like(like: Tensor, seed: int) -> Tensor:
    """Values between 1 and 2 with no pattern, made without touching the user's random stream."""
    values = torch.rand(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (values + 1).to(like.device, like.dtype)


ANY_KERNEL = MaskRule(masks, multiplies=True, recompute=recompute)
