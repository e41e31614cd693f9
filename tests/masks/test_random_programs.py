"""Random programs, run once on tensors and once on single numbers, of which only the used ones get a gradient."""

import random

import numpy as np
import pytest
import torch

import gradvalve as gv
from tests.masks.assertions import all_finite

pytestmark = pytest.mark.cpu_only

SIZE = 3
UNARY = (torch.sin, torch.tanh, torch.sigmoid, lambda x: x.square() / 2, lambda x: (x.square() + 1).rsqrt())
BINARY = (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / (b * b + 1))


def scalars(tensor):
    result = np.empty(tensor.shape, dtype=object)
    for index in np.ndindex(*tensor.shape):
        result[index] = tensor[index]
    return result


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def step(rng, pool):
    """A new (tensor, array of scalars) pair, SIZE × SIZE like those that it is made from."""
    (x, xs), (y, ys) = rng.choice(pool[-3:]), rng.choice(pool)
    dim, index = rng.randrange(2), [rng.randrange(SIZE) for _ in range(SIZE)]
    mask = torch.tensor([[rng.random() < 0.5 for _ in range(SIZE)] for _ in range(SIZE)])
    unary, binary = rng.choice(UNARY), rng.choice(BINARY)
    match rng.randrange(11):
        case 0:
            return unary(x), each(unary, xs)
        case 1:
            return binary(x, y), each(binary, xs, ys)
        case 2:
            return binary(x, y.narrow(dim, index[0], 1)), each(binary, xs, ys.take(index[:1], dim))
        case 3:
            return binary(x, y.sum(dim, keepdim=True)), each(binary, xs, ys.sum(dim, keepdims=True))
        case 4:
            return x @ y / SIZE, each(lambda v: v / SIZE, xs @ ys)
        case 5:
            return x.index_select(dim, torch.tensor(index)), xs.take(index, dim)
        case 6:
            return x.T.reshape(-1).flip(0).view(SIZE, SIZE), xs.T.reshape(-1)[::-1].reshape(SIZE, SIZE)
        case 7:
            return torch.where(mask, x, y), np.where(mask.numpy(), xs, ys)
        case 8:
            return x.cumsum(dim), xs.cumsum(dim)
        case 9:
            return torch.cat([x, y], dim).narrow(dim, 1, SIZE), np.concatenate([xs, ys], dim).take(
                [1, 2, 3], dim
            )
    x, xs = x.clone(), xs.copy()
    x[index[0], 1:], xs[index[0], 1:] = y[1:, index[1]], ys[1:, index[1]]
    return x, xs


def program(seed):
    """The leaves, the loss on tensors, and the loss on scalars."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.rand(SIZE, SIZE, dtype=torch.float64) + 0.5 for _ in range(3)]
    # A zero has a finite root with an infinite slope, which may or may not turn out to be used.
    leaves[0][rng.randrange(SIZE), rng.randrange(SIZE)] = rng.choice([0.0, 0.0, -1.0, torch.nan, torch.inf])
    pool = [(leaf.requires_grad_(), scalars(leaf)) for leaf in leaves[::-1]]
    pool[-1] = pool[-1][0].sqrt(), each(torch.sqrt, pool[-1][1])
    for _ in range(rng.randrange(2, 8)):
        pool.append(step(rng, pool))
    x, xs = pool[-1]
    used = x.isfinite() & (torch.rand(SIZE, SIZE) < 0.4)
    return leaves, x[used].sum(), sum(xs[used.numpy()], 0 * leaves[1].sum())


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
