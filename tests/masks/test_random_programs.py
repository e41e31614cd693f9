import pytest
import torch

import gradvalve as gv
from tests.masks.assertions import all_finite
from tests.masks.random_programs import program


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_gradient_is_that_of_the_used_elements(first_seed):
    repaired = genuine = 0
    for seed in range(first_seed, first_seed + 100):
        leaves, loss, by_scalars = program(seed)
        stock, ours, expected = (
            torch.stack(torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True))
            for value in (loss, gv.respect_masks(loss), by_scalars)
        )
        finite = expected.isfinite()
        assert torch.equal(ours.isfinite(), finite), f"seed {seed}"
        torch.testing.assert_close(ours[finite], expected[finite], msg=f"seed {seed}")
        repaired += all_finite([expected]) and not all_finite([stock])
        genuine += not all_finite([expected])
    assert repaired > 30
    assert genuine > 3
