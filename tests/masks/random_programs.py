"""Random programs, run once on tensors and once on single numbers, of which only the used ones get a gradient."""

import random

import numpy as np
import torch

from tests.masks.assertions import WIDEST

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


def assigned(x, y, index):
    x = x.copy() if isinstance(x, np.ndarray) else x.clone()
    x[index[0], 1:] = y[1:, index[1]]
    return x


def random_operation(rng):
    """One function of two SIZE × SIZE tensors, and the same of two arrays of scalars."""
    dim, index = rng.randrange(2), [rng.randrange(SIZE) for _ in range(SIZE)]
    mask = torch.tensor([[rng.random() < 0.5 for _ in range(SIZE)] for _ in range(SIZE)])
    unary, binary, indices = rng.choice(UNARY), rng.choice(BINARY), torch.tensor(index)
    return rng.choice(
        [
            (lambda x, y: unary(x), lambda x, y: each(unary, x)),
            (binary, lambda x, y: each(binary, x, y)),
            (
                lambda x, y: binary(x, y.narrow(dim, index[0], 1)),
                lambda x, y: each(binary, x, y.take(index[:1], dim)),
            ),
            (
                lambda x, y: binary(x, y.sum(dim, keepdim=True)),
                lambda x, y: each(binary, x, y.sum(dim, keepdims=True)),
            ),
            (lambda x, y: x @ y / SIZE, lambda x, y: each(lambda v: v / SIZE, x @ y)),
            (lambda x, y: x.index_select(dim, indices), lambda x, y: x.take(index, dim)),
            (
                lambda x, y: x.T.reshape(-1).flip(0).view(SIZE, SIZE),
                lambda x, y: x.T.reshape(-1)[::-1].reshape(SIZE, SIZE),
            ),
            (lambda x, y: torch.where(mask, x, y), lambda x, y: np.where(mask.cpu().numpy(), x, y)),
            (lambda x, y: x.cumsum(dim),) * 2,
            (
                lambda x, y: torch.cat([x, y], dim).narrow(dim, 1, SIZE),
                lambda x, y: np.concatenate([x, y], dim).take([1, 2, 3], dim),
            ),
            (lambda x, y: assigned(x, y, index),) * 2,
            (lambda x, y: x.T,) * 2,
        ]
    )


def run_steps(steps, pool):
    """The pool, with the result of each step added. A step is a function and the positions of its two operands."""
    pool = list(pool)
    for function, first, second in steps:
        pool.append(function(pool[first], pool[second]))
    return pool


def program(seed, run=run_steps):
    """The leaves, the loss on tensors, and the loss on scalars."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.rand(SIZE, SIZE, dtype=WIDEST) + 0.5 for _ in range(3)]
    # A zero has a finite root with an infinite slope, which may or may not turn out to be used.
    leaves[0][rng.randrange(SIZE), rng.randrange(SIZE)] = rng.choice([0.0, 0.0, -1.0, torch.nan, torch.inf])
    on_tensors, on_scalars = [(lambda x, y: x.sqrt(), 0, 0)], [(lambda x, y: each(torch.sqrt, x), 0, 0)]
    for size in range(4, rng.randrange(6, 12)):
        operands = rng.randrange(size - 3, size), rng.randrange(1, size)
        for steps, function in zip((on_tensors, on_scalars), random_operation(rng), strict=True):
            steps.append((function, *operands))
    x = run(on_tensors, [leaf.requires_grad_() for leaf in leaves])[-1]
    xs = run_steps(on_scalars, map(scalars, leaves))[-1]
    used = x.isfinite() & (torch.rand(SIZE, SIZE) < 0.4)
    return leaves, x[used].sum(), sum(xs[used.cpu().numpy()], 0 * leaves[1].sum())
