"""Scan beside JAX.

The same cell, clip and gradients as in the suite on `scan`, under `jax.jit` with `lax.scan`, on all cores.
JAX's inputs are already its own arrays, and its compilation is not counted.
"""

import jax
import jax.numpy as jnp
import numpy
import torch

from benchmarks.harness import compare, geometric_mean
from benchmarks.scan_work import SHAPES, Cell, scanning, training


@jax.custom_vjp
def clipped(state):
    return state


clipped.defvjp(lambda state: (state, None), lambda _, g: (jax.tree.map(lambda x: jnp.clip(x, -1, 1), g),))


def normalised(x, weights, name):
    standard = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def outputs(weights, xs):
    def step(state, x):
        h, c = clipped(state)
        gates = x @ weights["from_input.weight"].T + weights["from_input.bias"]
        i, f, g, o = jnp.split(
            normalised(gates + h @ weights["from_state.weight"].T, weights, "gate_norm"), 4, -1
        )
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(normalised(c, weights, "cell_norm"))
        return (h, c), h

    zeros = jnp.zeros((xs.shape[1], len(weights["cell_norm.bias"])))
    return jax.lax.scan(step, (zeros, zeros), xs)[1]


@jax.jit
def gradients(weights, xs, gradient):
    return jax.vjp(outputs, weights, xs)[1](gradient)


def in_jax(cell, shape):
    weights = {name: jnp.asarray(weight.numpy()) for name, weight in cell.state_dict().items()}
    xs, gradient = torch.randn(shape[:3]), torch.randn(*shape[:2], shape[3])
    operands = weights, jnp.asarray(xs.numpy()), jnp.asarray(gradient.numpy())
    with torch.no_grad():
        expected = scanning()(cell, tuple(torch.zeros(2, shape[1], shape[3])), xs[:5])[1]
    numpy.testing.assert_allclose(outputs(weights, operands[1][:5]), expected, atol=1e-4)
    return lambda: jax.block_until_ready(gradients(*operands))


def rows():
    measured = []
    for shape in SHAPES:
        ours = training(scanning(compile=True), shape, cell := Cell(*shape[2:]))
        peer = f"JAX {jax.__version__}"
        measured.append(compare(f"`compile=True` {shape}", ours, peer, in_jax(cell, shape), seconds=6))
        yield measured[-1]
    yield geometric_mean("**Geometric mean**", measured)
