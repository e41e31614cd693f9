"""The operators that only a GPU has, for the stand-in: PyTorch's schemas and autograd nodes, with plain formulas."""

import torch
from torch.nn.attention import SDPBackend

_library = torch.library.Library("aten", "IMPL")
_BOTH, _CUDA, _MPS = {}, {}, {}


def register(*, like_mps):
    for name, function in (_BOTH | (_MPS if like_mps else _CUDA)).items():
        _library.impl(name, function, "PrivateUse1")


def _kernel(table, name):
    return lambda function: table.setdefault(name, function)


@_kernel(_BOTH, "native_dropout")
def _dropout(x, p, train):
    kept = torch.rand(x.shape, device=x.device) >= (0 if train is False else p)
    return x * kept * (1.0 if train is False else 1 / (1 - p) if p < 1 else 0.0), kept


@_kernel(_BOTH, "_fused_sdp_choice")
def _choose_attention(query, key, value, *_, **__):
    return int(SDPBackend.MATH)


@_kernel(_BOTH, "_thnn_fused_lstm_cell")
def _lstm_cell(from_input, from_state, c, input_bias=None, state_bias=None):
    gates = from_input + from_state + (0 if input_bias is None else input_bias + state_bias)
    i, f, z, o = gates.chunk(4, 1)
    i, f, z, o = i.sigmoid(), f.sigmoid(), z.tanh(), o.sigmoid()
    new_c = f * c + i * z
    return o * new_c.tanh(), new_c, torch.cat([i, f, z, o], 1)


@_kernel(_BOTH, "_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(dh, dc, c, new_c, workspace, has_bias):
    (i, f, z, o), squashed = workspace.chunk(4, 1), new_c.tanh()
    dh, dc = (torch.zeros_like(c) if gradient is None else gradient for gradient in (dh, dc))
    dc = dc + dh * o * (1 - squashed**2)
    parts = [dc * z * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - z**2), dh * squashed * o * (1 - o)]
    gates = torch.cat(parts, 1)
    return gates, dc * f, gates.sum(0) if has_bias else None


@_kernel(_BOTH, "_thnn_fused_gru_cell")
def _gru_cell(from_input, from_state, h, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3, 1), from_state.chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, hn], 1)


@_kernel(_BOTH, "_thnn_fused_gru_cell_backward")
def _gru_cell_backward(dh, workspace, has_bias):
    r, z, n, h, hn = workspace.chunk(5, 1)
    dn, dz = dh * (1 - z) * (1 - n**2), dh * (h - n) * z * (1 - z)
    dr = dn * hn * r * (1 - r)
    to_input, to_state = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return to_input, to_state, dh * z, *((to_input.sum(0), to_state.sum(0)) if has_bias else (None, None))


@_kernel(_MPS, "linear")
def _linear(x, weight, bias=None):
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@_kernel(_MPS, "linear_backward")
def _linear_backward(x, gradient, weight, wanted):
    rows = gradient.reshape(-1, gradient.shape[-1])
    results = gradient @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))
