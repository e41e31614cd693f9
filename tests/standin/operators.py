"""The operators that only a GPU has, for the stand-in: PyTorch's schemas and autograd nodes, with plain formulas."""

import torch
from torch.nn.attention import SDPBackend

from tests.standin import attention, recurrent

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
# An operator that PyTorch reaches only on a real GPU is in both modes, for tests that call it by name.
_BOTH, _CUDA, _MPS = attention.KERNELS | recurrent.KERNELS, {}, {}


def register(*, like_mps):
    for name, function in (_BOTH | (_MPS if like_mps else _CUDA)).items():
        _library.impl(name, function, "PrivateUse1")
    for name, function in {} if like_mps else attention.COMPOSITES.items():
        _library.impl(name, function, "PrivateUse1")
        _library.impl(name, function, "AutogradPrivateUse1")


def _kernel(table, name):
    return lambda function: table.setdefault(name, function)


@_kernel(_BOTH, "native_dropout")
def _dropout(x, p, train):
    kept = torch.empty_like(x, dtype=torch.bool)
    kept.copy_(torch.rand(x.shape, device=x.device) >= (0 if train is False else p))
    return x * kept * (1.0 if train is False else 1 / (1 - p) if p < 1 else 0.0), kept


@_kernel(_MPS, "_fused_sdp_choice")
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


@_kernel(_CUDA, "_fused_rms_norm")
def _rms_norm(x, shape, weight, eps):
    wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), list(range(-len(shape), 0))
    rstd = (
        wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)
    ).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


@_kernel(_CUDA, "_fused_rms_norm_backward")
def _rms_norm_backward(gradient, x, shape, rstd, weight, wanted):
    unit, scaled = x * rstd, gradient.to(rstd.dtype) * (1 if weight is None else weight)
    dx = rstd * (scaled - unit * (scaled * unit).mean(list(range(-len(shape), 0)), keepdim=True))
    results = dx, (gradient * unit).sum_to_size(shape)
    return tuple(y.to(x.dtype) if is_wanted else None for y, is_wanted in zip(results, wanted, strict=True))


@_kernel(_BOTH, "miopen_batch_norm")
def _miopen_batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    return aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)


@_kernel(_BOTH, "cudnn_batch_norm")
def _cudnn_batch_norm(x, *rest):
    return *_miopen_batch_norm(x, *rest), x.new_zeros(16, dtype=torch.uint8)


@_kernel(_BOTH, "miopen_batch_norm_backward")
@_kernel(_BOTH, "cudnn_batch_norm_backward")
def _batch_norm_backward(x, gradient, weight, mean, variance, saved_mean, rstd, eps, reserve=None):
    wanted = [True] * 3
    return aten.native_batch_norm_backward(
        gradient, x, weight, mean, variance, saved_mean, rstd, True, eps, wanted
    )


@_kernel(_BOTH, "cudnn_grid_sampler")
def _grid_sampler(image, grid):
    return aten.grid_sampler_2d(image, grid, 0, 0, True)


@_kernel(_BOTH, "cudnn_grid_sampler_backward")
def _grid_sampler_backward(image, grid, gradient):
    return aten.grid_sampler_2d_backward(gradient, image, grid, 0, 0, True, [True, True])


@_kernel(_BOTH, "_cudnn_ctc_loss")
def _ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, deterministic, zero_infinity):
    """It computes the gradient at once, and autograd only scales that."""
    arguments = log_probs, targets.to(log_probs.device), input_lengths, target_lengths
    losses, alphas = aten._ctc_loss(*arguments, blank)
    return losses, aten._ctc_loss_backward(torch.ones_like(losses), *arguments, losses, alphas, blank)


@_kernel(_MPS, "max_pool2d")
def _max_pool(x, *options):
    return aten.max_pool2d_with_indices(x, *options)[0]


@_kernel(_MPS, "max_pool2d_backward")
def _max_pool_backward(gradient, x, size, stride=(), padding=0, dilation=1, ceil_mode=False):
    options = size, stride, padding, dilation, ceil_mode
    indices = aten.max_pool2d_with_indices(x, *options)[1]
    return aten.max_pool2d_with_indices_backward(gradient, x, *options, indices)


@_kernel(_MPS, "linear")
def _linear(x, weight, bias=None):
    return x @ weight.t() if bias is None else x @ weight.t() + bias


@_kernel(_MPS, "linear_backward")
def _linear_backward(x, gradient, weight, wanted):
    """The kernel gives the weight's gradient whenever it gives the bias's."""
    matrix, count = torch.atleast_2d(weight), x.shape[:-1].numel()
    rows = gradient.reshape(count, len(matrix))
    dx = (rows @ matrix.conj()).view(x.shape) if wanted[0] else None
    dw = (rows.T @ x.reshape(count, x.shape[-1]).conj()).view(weight.shape) if any(wanted[1:]) else None
    return dx, dw, rows.sum(0) if wanted[2] else None
