"""Masks through the fused attention kernels: the CPU's, flash, memory-efficient, cuDNN's and other accelerators'.

A query is used if its output is, and a key and its value if a used query may attend to them. A repair is one more
run with the other rows set to zero. It is given the saved seed, so dropout drops the same weights.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gradvalve._torch.tensors import is_known_equal
from gradvalve.masks.call import AtenCall, UnsupportedError, mask_rule
from gradvalve.masks.usage import Used, along, both, fit, is_number, keep, shrink, simplify, summed_to, varies

_ON_CPU = "_scaled_dot_product_flash_attention_for_cpu_backward"
_FLASH = "_scaled_dot_product_flash_attention_backward", "_flash_attention_backward"
_EFFICIENT = "_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward"
_CUDNN = "_scaled_dot_product_cudnn_attention_backward", "_cudnn_attention_backward"
_OVERRIDEABLE = "_scaled_dot_product_fused_attention_overrideable_backward"
# These take (batch, position, head, feature), and all others (batch, head, position, feature).
_POSITIONS_FIRST = _FLASH[1], _EFFICIENT[1]
_WINDOWS = "window_size", "window_size_left", "window_size_right"
_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2  # The values of `custom_mask_type`.
_CUDNN_MASKED = -65504.0  # What PyTorch may give cuDNN, in place of −inf, where a boolean mask is False.
_UNDERFLOW = -200.0  # Its exponential is 0 in float32.
_NO_WEIGHT = 1e30  # With this logsumexp all of a row's weights are 0.


class _Masks(NamedTuple):
    """Laid out as (batch, head, position, 1 or feature), with the heads of the queries."""

    queries: Used
    keys: Used
    values: Used
    allowed: Used  # The (query, key) pairs that the bias allows.


def _heads_first(call: AtenCall, tensor: Any) -> Any:
    """Turns a tensor or a mask from the kernel's layout into that of `_Masks`, or back."""
    return tensor.transpose(1, 2) if tensor is not None and call.name in _POSITIONS_FIRST else tensor


def _bias_name(call: AtenCall) -> str:
    return "attn_mask" if call.name == _ON_CPU else "bias" if call.name == _EFFICIENT[1] else "attn_bias"


def _lengths(call: AtenCall) -> tuple[int, int]:
    dim = 1 if call.name in _POSITIONS_FIRST else -2
    return call["query"].shape[dim], call["key"].shape[dim]


def _diagonal(call: AtenCall) -> Any:
    """Under a causal mask query i sees no key after i + diagonal. None without one."""
    queries, keys = _lengths(call)
    if call["custom_mask_type"] == _FROM_BOTTOM_RIGHT or (call["is_causal"] and call.name in _FLASH):
        return 0 if is_known_equal(queries, keys) else torch.sym_max(keys - queries, 0)
    return 0 if call["is_causal"] or call["custom_mask_type"] == _FROM_TOP_LEFT else None


def _masks(call: AtenCall) -> _Masks:
    is_packed = call["cu_seqlens_q"] is not None or (call.name in (_FLASH + _CUDNN) and call[0].ndim != 4)
    if is_packed or any(call[name] is not None and not is_number(call[name], -1) for name in _WINDOWS):
        raise UnsupportedError
    used = _heads_first(call, call.term(call[0]))
    queries = along(used, [-1])
    allowed = _allowed(call, queries)
    keys = _attended_keys(call, queries, allowed)
    return _Masks(queries, keys, both(keys, along(used, [-2]) if varies(used, -1) else None), allowed)


def _allowed(call: AtenCall, queries: Used) -> Used:
    """A bias that requires grad masks only if a constant was added to it or written into it."""
    bias = call[_bias_name(call)]
    if bias is None or not (call.is_fixed(bias) or call.cancels):
        return None
    bias = shrink(bias)
    allowed = bias != -torch.inf
    if call.name in _CUDNN:
        allowed = allowed & ~((bias <= _CUDNN_MASKED) & (bias < _negligible_bias(call, queries)))
    return fit(simplify(allowed), call[0])


def _negligible_bias(call: AtenCall, queries: Used) -> Tensor:
    """For each sample, a finite bias below which a key's weight is exactly 0 for every used query.

    A query for which all keys are masked by a finite number attends to them all. Its logsumexp shows that.
    """
    query, lse = keep(call["query"], queries), call["logsumexp"].reshape(*call["query"].shape[:-1], 1)
    longest_query, longest_key = (
        torch.linalg.vector_norm(x, dim=-1, dtype=lse.dtype).amax((1, 2)) for x in (query, call["key"])
    )
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else abs(call["scale"])
    lowest = (lse if queries is None else torch.where(queries, lse, torch.inf)).amin((1, 2, 3))
    return (lowest - scale * longest_query * longest_key + _UNDERFLOW)[:, None, None, None]


def _attended_keys(call: AtenCall, queries: Used, allowed: Used) -> Used:
    """It makes no mask of all (query, key) pairs unless the bias is one."""
    (length, count), diagonal, device = _lengths(call), _diagonal(call), call[0].device
    if varies(allowed, -2):
        keys = along(_pairs(call, queries, allowed), [-2])
    elif diagonal is None or (not varies(queries, -2) and is_known_equal(length + diagonal, count)):
        keys = both(along(queries, [-2]), allowed)
    else:
        last = torch.arange(length, device=device)[:, None] + diagonal
        last = (last if queries is None else torch.where(queries, last, -1)).amax(-2, keepdim=True)
        keys = both(simplify(torch.arange(count, device=device) <= last), allowed)
    return None if (keys := fit(keys, call[0])) is None else keys.mT


def _pairs(call: AtenCall, queries: Used, allowed: Used) -> Used:
    """The used elements of the scores."""
    if (diagonal := _diagonal(call)) is not None:
        rows, columns = (torch.arange(size, device=call[0].device) for size in _lengths(call))
        allowed = both(allowed, columns <= rows[:, None] + diagonal)
    return fit(both(queries, allowed), call[0])


def _shared(used: Used, shape: Sequence[int]) -> Used:
    """For an operand that is broadcast, or each of whose heads serves several neighbouring heads of the queries."""
    used = summed_to(used, shape)
    if used is None or used.ndim < 3 or not varies(used, -3) or is_known_equal(shape[-3], used.shape[-3]):
        return used
    return simplify(used.unflatten(-3, (shape[-3], -1)).any(-3))


def _input_masks(call: AtenCall, masks: _Masks) -> dict[str, Used]:
    return {
        name: _heads_first(call, _shared(used, _heads_first(call, call[name]).shape))
        for name, used in (("query", masks.queries), ("key", masks.keys), ("value", masks.values))
    }


def _clear(call: AtenCall) -> dict[str, Tensor]:
    used, masks = call.term(call[0]), _masks(call)
    if used is None and masks.keys is None:
        return {}
    cleared = {name: keep(call[name], mask) for name, mask in _input_masks(call, masks).items()}
    cleared["out"] = keep(call["out"], used)
    if masks.queries is not None:
        cleared["logsumexp"] = _without_rows(call, masks.queries)
        bias = call[name := _bias_name(call)]
        if bias is not None and not (call.context.is_traced and call.is_fixed(bias)):
            cleared[name] = _without_nans(bias, is_aligned=call.name in _EFFICIENT)
    return cleared


def _without_rows(call: AtenCall, queries: Tensor) -> Tensor:
    """The logsumexp. cuDNN gives it a last dimension of size 1, and the memory-efficient kernel pads its rows."""
    lse = call["logsumexp"]
    if not lse.ndim == queries.ndim == 4:
        queries = queries.squeeze(-1)
        if varies(queries, -1) and not is_known_equal(lse.shape[-1], queries.shape[-1]):
            queries = F.pad(queries, (0, lse.shape[-1] - queries.shape[-1]))
    return torch.empty_like(lse).copy_(torch.where(queries, lse, _NO_WEIGHT))  # Kernels rely on its layout.


def _without_nans(bias: Tensor, *, is_aligned: bool) -> Tensor:
    """This hides nothing: a used query whose bias has a NaN or +inf also has one in its logsumexp and its output."""
    clean = shrink(bias).nan_to_num(0, 0, -torch.inf)
    if is_aligned:  # The kernel wants each row to start at a multiple of 16 bytes.
        clean = F.pad(clean, (0, 16 - clean.shape[-1] % 16))[..., : clean.shape[-1]]
    return clean.expand(bias.shape)


@mask_rule(" ".join((_ON_CPU, *_FLASH, *_EFFICIENT, *_CUDNN, _OVERRIDEABLE)), clear=_clear)
def _attention(call: AtenCall) -> list[Used]:
    masks = _masks(call)
    results = list(_input_masks(call, masks).values())
    if call["bias_requires_grad"] or (call["grad_input_mask"] and call["grad_input_mask"][3]):
        results.append(_shared(_pairs(call, masks.queries, masks.allowed), call[_bias_name(call)].shape))
    return results
