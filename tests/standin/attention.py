"""CUDA's fused attention kernels for the stand-in, and CUDA's choice among them.

Each has the real kernel's dtypes, layouts, shape of logsumexp and causal alignment, and refuses what that refuses.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_DTYPES = {"flash": _HALVES, "cudnn": _HALVES, "efficient": (*_HALVES, torch.float32)}
_DTYPES["overrideable"] = _DTYPES["efficient"]


def choose(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    tensors, cuda = (query, key, value), torch.backends.cuda
    fits = dict.fromkeys(SDPBackend.__members__.values(), False) | {SDPBackend.MATH: cuda.math_sdp_enabled()}
    if all(x.ndim == 4 and x.stride(-1) == 1 and x.shape[0] == query.shape[0] for x in tensors):
        has_own_heads = query.shape[1] == key.shape[1] == value.shape[1]
        has_heads = (
            query.dtype in _HALVES and key.shape[1] == value.shape[1] and (has_own_heads or enable_gqa)
        )
        is_aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in tensors)
        fits[SDPBackend.FLASH_ATTENTION] = (
            cuda.flash_sdp_enabled()
            and has_heads
            and attn_mask is None
            and query.shape[-1] == value.shape[-1] <= 256
            and not (is_causal and query.shape[2] != key.shape[2])
        )
        fits[SDPBackend.EFFICIENT_ATTENTION] = (
            cuda.mem_efficient_sdp_enabled()
            and query.dtype in _DTYPES["efficient"]
            and has_own_heads
            and is_aligned
        )
        fits[SDPBackend.CUDNN_ATTENTION] = (
            cuda.cudnn_sdp_enabled()
            and has_heads
            and is_aligned
            and key.shape[2] > 1
            and (attn_mask is None or not attn_mask.requires_grad)
        )
    for number in torch._C._get_sdp_priority_order():
        if fits[SDPBackend(number)]:
            return number
    raise RuntimeError("No available kernel. Aborting execution.")


def _flash_as_on_cuda(query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask=None, scale=None):
    """PyTorch takes the choice of flash attention on an unknown device to mean the CPU's operator."""
    width = query.shape[-1]
    padded = (F.pad(x, (0, -width % 8)) if width % 8 else x for x in (query, key, value))
    scale = width**-0.5 if scale is None else scale
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)
    return out[..., :width] if width % 8 else out, lse


def _check(kernel, query, key, value, bias):
    if query.dtype not in _DTYPES[kernel]:
        raise RuntimeError(f"{kernel} attention has no kernel for {query.dtype}")
    if any(x.stride(-1) != 1 for x in (query, key, value)):
        raise RuntimeError("The last dimension must be contiguous")
    if kernel == "efficient" and bias is not None:
        if bias.shape != (*query.shape[:-1], key.shape[-2]) or bias.dtype != query.dtype:
            raise RuntimeError("attn_bias has the wrong shape or dtype")
        steps = zip(bias.shape[:-1], bias.stride(), strict=False)
        if any(size > 1 and stride * bias.itemsize % 16 for size, stride in steps):
            raise RuntimeError("attn_bias is not correctly aligned")


def _for_each_head(x, query):
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query, key, bias, diagonal, scale):
    scores = query.float() @ _for_each_head(key, query).mT * scale + (0 if bias is None else bias)
    if diagonal is None:
        return scores
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).triu(diagonal + 1)
    return scores.masked_fill(later, -torch.inf)


def _dropout(weights, p, seed):
    """The factor of each weight, from a hash of its position and the seed."""
    if not p:
        return 1
    noise = torch.arange(weights.numel(), device=weights.device).view(weights.shape) + seed
    for _ in range(3):
        noise = (noise * noise + 12345) % 2147483647
    return (noise % 1024 >= 1024 * p) / (1 - p)


def _heads_last(x, dtype):
    """The same values, stored as (batch, position, head, feature)."""
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(kernel, query, key, value, bias, p, diagonal, scale):
    _check(kernel, query, key, value, bias)
    scores = _scores(query, key, bias, diagonal, query.shape[-1] ** -0.5 if scale is None else scale)
    lse = scores.logsumexp(-1)
    lse = lse.masked_fill(lse == -torch.inf, 0)  # A query that may see no key gives zeros.
    seed = torch.randint(2**30, (), device=key.device) if p else key.new_zeros((), dtype=torch.int64)
    weights = (scores - lse[..., None]).exp() * _dropout(scores, p, seed)
    return _heads_last(weights @ _for_each_head(value, query), query.dtype), lse, seed, seed.clone()


def _backward(kernel, gradient, query, key, value, bias, out, lse, seed, p, diagonal, scale):
    _check(kernel, query, key, value, bias)
    if lse.dtype != torch.float32 or lse.shape != query.shape[:-1]:
        raise RuntimeError("logsumexp has the wrong shape or dtype")
    gradient, scale = gradient.float(), query.shape[-1] ** -0.5 if scale is None else scale
    weights = (_scores(query, key, bias, diagonal, scale) - lse[..., None]).exp()
    kept = _dropout(weights, p, seed)
    to_weights = gradient @ _for_each_head(value, query).mT * kept
    to_scores = weights * (to_weights - (gradient * out).sum(-1, keepdim=True))
    shared = to_scores.mT @ query.float() * scale, (weights * kept).mT @ gradient
    results = (
        to_scores @ _for_each_head(key, query) * scale,
        *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared),
    )
    return *(_heads_last(x, query.dtype) for x in results), to_scores.to(query.dtype)


def _from_last_key(query, key):
    return key.shape[2] - query.shape[2]


def _with_lengths(query, key, out, lse, *seeds):
    return out, lse, None, None, query.shape[2], key.shape[2], *seeds, query.new_empty(0)


def _flash(query, key, value, p=0.0, is_causal=False, debug=False, *, scale=None):
    diagonal = _from_last_key(query, key) if is_causal else None
    return _with_lengths(query, key, *_forward("flash", query, key, value, None, p, diagonal, scale))


def _flash_backward(gradient, query, key, value, out, lse, *rest, scale=None):
    *_, p, is_causal, seed, _ = rest
    diagonal = _from_last_key(query, key) if is_causal else None
    return _backward("flash", gradient, query, key, value, None, out, lse, seed, p, diagonal, scale)[:3]


def _flash_by_position(q, k, v, starts, _key_starts, _max_q, _max_k, p, is_causal, _debug, *, scale=None):
    """Takes (batch, position, head, feature)."""
    if starts is not None:
        raise NotImplementedError("The stand-in's flash attention packs no sequences")
    out, lse, *rest = _flash(*(x.transpose(1, 2) for x in (q, k, v)), p, is_causal, scale=scale)
    return out.transpose(1, 2), lse, *rest[4:]


def _flash_by_position_backward(*arguments, scale=None):
    results = _flash_backward(*(x.transpose(1, 2) for x in arguments[:5]), *arguments[5:], scale=scale)
    return tuple(x.transpose(1, 2) for x in results)


def _efficient_forward(query, key, value, bias, p, diagonal, scale):
    out, lse, *seeds = _forward("efficient", query, key, value, bias, p, diagonal, scale)
    return out, F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf), *seeds


def _efficient_gradients(gradient, query, key, value, bias, out, lse, seed, p, diagonal, scale, wants_bias):
    if lse.shape[-1] % 32 or not lse.is_contiguous() or not out.transpose(1, 2).is_contiguous():
        raise RuntimeError("logsumexp or the output is not laid out as the forward kernel left it")
    lse = lse[..., : query.shape[2]]
    results = _backward("efficient", gradient, query, key, value, bias, out, lse, seed, p, diagonal, scale)
    return *results[:3], F.pad(results[3], (0, -key.shape[2] % 16))[
        ..., : key.shape[2]
    ] if wants_bias else None


def _efficient(query, key, value, bias, wants_lse, p=0.0, is_causal=False, *, scale=None):
    return _efficient_forward(query, key, value, bias, p, 0 if is_causal else None, scale)


def _efficient_backward(
    gradient, q, k, v, bias, out, lse, seed, _, p, wanted, is_causal=False, *, scale=None
):
    diagonal = 0 if is_causal else None
    return _efficient_gradients(gradient, q, k, v, bias, out, lse, seed, p, diagonal, scale, wanted[3])


def _efficient_by_position(
    q, k, v, bias, starts, _key_starts, _max_q, _max_k, p, kind, _lse=False, *, scale=None
):
    """Takes (batch, position, head, feature). `causal_lower_right` calls it."""
    if starts is not None and len(starts) > 2:
        raise NotImplementedError("The stand-in packs no more than one sequence")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out, *rest = _efficient_forward(q, k, v, bias, p, (None, 0, _from_last_key(q, k))[kind], scale)
    return out.transpose(1, 2), *rest, q.shape[2], k.shape[2]


def _efficient_by_position_backward(gradient, q, k, v, bias, out, *rest, scale=None):
    *_, lse, p, seed, _, kind, wants_bias = rest
    gradient, q, k, v, out = (x.transpose(1, 2) for x in (gradient, q, k, v, out))
    diagonal = (None, 0, _from_last_key(q, k))[kind]
    results = _efficient_gradients(gradient, q, k, v, bias, out, lse, seed, p, diagonal, scale, wants_bias)
    return *(x.transpose(1, 2) for x in results[:3]), results[3]


def _cudnn(query, key, value, bias, wants_lse, p=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, *seeds = _forward("cudnn", query, key, value, bias, p, 0 if is_causal else None, scale)
    return _with_lengths(query, key, out, lse[..., None], *seeds)


def _cudnn_backward(gradient, q, k, v, out, lse, seed, _offset, bias, *rest, scale=None):
    *_, p, is_causal = rest
    diagonal = 0 if is_causal else None
    return _backward("cudnn", gradient, q, k, v, bias, out, lse.squeeze(3), seed, p, diagonal, scale)[:3]


def _overrideable(query, key, value, bias=None, p=0.0, is_causal=False, debug=False, *, scale=None):
    """No CUDA kernel: other accelerators put their own here."""
    diagonal = 0 if is_causal else None
    return _with_lengths(query, key, *_forward("overrideable", query, key, value, bias, p, diagonal, scale))


def _overrideable_backward(gradient, q, k, v, bias, wanted, out, lse, *rest, scale=None):
    *_, p, is_causal, seed, _ = rest
    diagonal = 0 if is_causal else None
    results = _backward("overrideable", gradient, q, k, v, bias, out, lse, seed, p, diagonal, scale)
    return *results[:3], results[3].sum_to_size(bias.shape) if wanted[3] else None


KERNELS = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_flash_attention_forward": _flash_by_position,
    "_flash_attention_backward": _flash_by_position_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_efficient_attention_forward": _efficient_by_position,
    "_efficient_attention_backward": _efficient_by_position_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_fused_attention_overrideable": _overrideable,
    "_scaled_dot_product_fused_attention_overrideable_backward": _overrideable_backward,
}
# These run above autograd and dispatch modes, as the C++ that they stand for does.
COMPOSITES = {"_fused_sdp_choice": choose, "_scaled_dot_product_flash_attention_for_cpu": _flash_as_on_cuda}
