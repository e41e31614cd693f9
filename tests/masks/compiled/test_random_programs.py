"""The random programs, cut at random into compiled and eager parts, so that masks cross every kind of edge."""

import itertools
import random

import pytest
import torch

import gradvalve as gv
from tests.masks.assertions import all_finite
from tests.masks.random_programs import program, run_steps


def in_parts(seed, backend):
    def run(steps, pool):
        rng = random.Random(seed)
        cuts = sorted({0, len(steps), *(rng.randrange(len(steps)) for _ in range(rng.randrange(4)))})
        for part, (start, end) in enumerate(itertools.pairwise(cuts)):
            torch.compiler.reset()
            compiled = torch.compile(run_steps, backend=backend, fullgraph=True, dynamic=seed % 5 == 0)
            pool = (compiled if part == 0 or rng.random() < 0.6 else run_steps)(steps[start:end], pool)
        return pool

    return run


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("gradvalve_eager", range(4)),
        pytest.param("gradvalve_eager", range(4, 80), marks=pytest.mark.heavy),
        pytest.param("gradvalve", range(4), marks=pytest.mark.heavy),
    ],
)
def test_gradient_is_that_of_the_used_elements(backend, seeds):
    repaired = 0
    for seed in seeds:
        leaves, loss, by_scalars = program(seed, in_parts(seed, backend))
        ours, expected, stock = (
            torch.stack(torch.autograd.grad(value, wrt, materialize_grads=True))
            for wrt, value in ((leaves, gv.respect_masks(loss)), (leaves, by_scalars), program(seed)[:2])
        )
        finite = expected.isfinite()
        assert torch.equal(ours.isfinite(), finite), f"seed {seed}"
        torch.testing.assert_close(ours[finite], expected[finite], msg=f"seed {seed}")
        repaired += all_finite([expected]) and not all_finite([stock])
    assert repaired >= len(seeds) // 8
