"""The whole-sequence recurrent kernels of cuDNN, MIOpen and MPS for the stand-in. `nn.LSTM` does not reach them there.

Like the real ones, their backward kernels work from a buffer that the forward kernel filled, and not from the input.
"""

import torch
from torch._C import DispatchKey, DispatchKeySet

_FUNCTIONS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # By cuDNN's number for them.


def _run(mode, x, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
    """On the CPU. Each call draws the same dropout mask."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        options = has_biases, layers, dropout, train, bidirectional, batch_first
        return _FUNCTIONS[mode](x, states if len(states) == 2 else states[0], weights, *options)


def _forward(mode, x, states, weights, *options):
    outputs = _run(mode, x.cpu(), [h.cpu() for h in states], [w.cpu() for w in weights], *options)
    return [y.to(x.device) for y in outputs], torch.cat([y.flatten() for y in (x, *states)])


def _backward(mode, gradients, buffer, x, states, weights, *options):
    parts = buffer.split([y.numel() for y in (x, *states)])
    saved = [part.view(y.shape) for part, y in zip(parts, (x, *states), strict=True)]
    leaves = [y.detach().cpu() for y in (*saved, *weights)]
    nothing = DispatchKeySet(DispatchKey.Undefined)
    defaults = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    # The dispatcher has turned autograd off in here.
    with torch._C._ForceDispatchKeyGuard(defaults, nothing.add(DispatchKey.AutocastCPU)), torch.enable_grad():
        leaves = [leaf.requires_grad_() for leaf in leaves]
        outputs = _run(mode, leaves[0], leaves[1 : len(saved)], leaves[len(saved) :], *options)
        pairs = zip(outputs, gradients, strict=False)
        given = [torch.zeros_like(y) if gradient is None else gradient.cpu() for y, gradient in pairs]
        results = [y.to(x.device) for y in torch.autograd.grad(outputs, leaves, given)]
    return results[0], results[1 : len(saved)], results[len(saved) :]


def _options(per_layer, layers, batch_first, dropout, train, bidirectional, batch_sizes, _state):
    if batch_sizes:
        raise NotImplementedError("The stand-in has no kernel for packed sequences")
    return per_layer == 4, layers, dropout, train, bidirectional, batch_first


def _miopen(x, weights, per_layer, h, c, mode, _size, *options):
    states = [h] if c is None else [h, c]
    (y, h, *c), buffer = _forward(mode, x, states, weights, *_options(per_layer, *options))
    flat = torch.cat([weight.flatten() for weight in weights])
    return y, h, c[0] if c else h.new_empty(0), buffer.view(torch.uint8), flat


def _miopen_backward(x, weights, per_layer, _flat, h, c, _y, dy, dh, dc, mode, _size, *rest):
    *options, reserve, wanted = rest
    states, options = [h] if c is None else [h, c], _options(per_layer, *options)
    dx, (dh, *dc), dw = _backward(mode, (dy, dh, dc), reserve.view(x.dtype), x, states, weights, *options)
    return dx, dh, dc[0] if dc else None, dw if wanted[3] else []


def _cudnn(x, weights, per_layer, _flat, h, c, mode, size, _projection, *options):
    return _miopen(x, weights, per_layer, h, c, mode, size, *options)


def _cudnn_backward(*arguments):
    return _miopen_backward(*arguments[:12], *arguments[13:])  # MIOpen has no projections.


def _mps(x, states, weights, *options):
    outputs, buffer = _forward(2, x, states, weights, *options)
    return *outputs, buffer, x.new_zeros(1), x.new_zeros(1)


def _mps_backward(dy, dh, dc, buffer, _cells, x, _outputs, states, weights, *options):
    return _backward(2, (dy, dh, dc), buffer, x, states, weights, *options)


KERNELS = {"_cudnn_rnn": _cudnn, "_cudnn_rnn_backward": _cudnn_backward}
KERNELS |= {"miopen_rnn": _miopen, "miopen_rnn_backward": _miopen_backward}
KERNELS |= {"_lstm_mps": _mps, "lstm_mps_backward": _mps_backward}
