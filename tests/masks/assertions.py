import pytest
import torch

import gradvalve as gv
from gradvalve._torch.backward import can_run_again
from gradvalve.kernels.numerics import widest_dtype

DEVICE = torch.get_default_device()
WIDEST = widest_dtype(DEVICE)
needs_visible_hooks = pytest.mark.skipif(
    not can_run_again(torch.ones(1, requires_grad=True).sin().grad_fn),
    reason="this PyTorch does not show the hooks of a saved tensor",
)


def gradients(program, inputs, wrap=lambda loss: loss):
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(wrap(program(*inputs)), leaves, materialize_grads=True)


def all_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors)


def assert_repaired(make_inputs, naive, oracle, **tolerances):
    """Stock autograd fails on `naive`, and respect_masks gives the gradient of `oracle`."""
    assert not all_finite(gradients(naive, make_inputs())), "nothing to repair"
    expected = gradients(oracle, make_inputs())
    assert all_finite(expected)
    torch.testing.assert_close(gradients(naive, make_inputs(), gv.respect_masks), expected, **tolerances)


def assert_still_visible(make_inputs, naive):
    """Some gradient stays non-finite, and the finite ones are unchanged."""
    stock, ours = gradients(naive, make_inputs()), gradients(naive, make_inputs(), gv.respect_masks)
    assert not all_finite(ours)
    for before, after in zip(stock, ours, strict=True):
        assert torch.equal(after[before.isfinite()], before[before.isfinite()])


def assert_near_oracle(found, expected):
    """For gradients from any device and in any dtype, against those from the CPU in float64."""
    for ours, exact in zip(found, expected, strict=True):
        tolerance = max(1e-4, 8 * torch.finfo(ours.dtype).eps)
        scale = max(1, exact.abs().max().item())
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=tolerance, atol=tolerance * scale)
