"""Two oracles for a script's `cured()`: finite differences, and further training."""

import torch
from torch import nn


def _tensors(holders):
    for holder in holders:
        if isinstance(holder, nn.Module):
            yield from holder.parameters()
        elif isinstance(holder, torch.Tensor):
            yield holder


def has_true_gradient(loss_of, *holders):
    """Whether each weight has a gradient that is not zero and agrees with central differences, for the same noise.

    On the CPU it first turns the script's tensors into float64.
    """
    weights = list(_tensors(holders))
    is_wide = weights[0].is_cpu
    step, tolerance = (1e-6, 1e-5) if is_wide else (3e-3, 3e-3)

    def repeated():
        torch.manual_seed(1)
        return loss_of()

    def differences(weight, direction):
        start, values = weight.data, []
        for sign in (1, -1):
            weight.data = start + sign * step * direction
            values.append(repeated().item())
        weight.data = start
        return (values[0] - values[1]) / (2 * step)

    for tensor in _tensors(loss_of.__globals__.values()) if is_wide else ():
        tensor.data = tensor.data.double() if tensor.is_floating_point() else tensor.data
    try:
        torch.set_default_dtype(torch.float64 if is_wide else torch.float32)
        if not (loss := repeated()).requires_grad:
            return False
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        size = max(gradient.norm().item() for gradient in gradients)
        directions = [nn.functional.normalize(torch.randn(x.numel()), dim=0).view_as(x) for x in weights]
        errors = [
            abs(differences(weight, direction) - (gradient * direction).sum().item())
            for weight, gradient, direction in zip(weights, gradients, directions, strict=True)
        ]
        return size > 1e-6 and max(errors) < tolerance * size
    finally:
        torch.set_default_dtype(torch.float32)


def trained(loss_of, *holders, rate=0.1, steps=40):
    """The loss after further steps of Adam on these weights alone."""
    optimizer = torch.optim.Adam(_tensors(holders), rate)
    for _ in range(steps):
        optimizer.zero_grad()
        if (loss := loss_of()).requires_grad:
            loss.backward()
        optimizer.step()
    return loss_of().item()
