import torch

import gradvalve as gv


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
