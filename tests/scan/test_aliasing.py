"""Writes in place, and tensors that share memory or are given twice."""

import contextlib
import random

import pytest
import torch
from torch.testing import assert_close

import gradvalve as gv
from tests.scan.oracle import assert_like_the_loop, clip_value, doubles, loop, ways

pytestmark = pytest.mark.needs("float64")


@ways("plain", "traced")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_to_the_state_or_the_input_changes_no_output_and_no_argument(scan, mode):
    def step(total, x):
        total += x.mul_(2)
        return total, total

    with mode():
        init, xs = torch.zeros(()), torch.ones(4)
        assert scan(step, init, xs)[1].tolist() == [2, 4, 6, 8]
    assert init == 0 and xs.tolist() == [1] * 4


def test_a_checkpoint_repeats_no_write_to_the_input():
    def step(h, x):
        return (h * weight + x.mul_(2)).sin(), h

    weight, xs = doubles(2), doubles(5, 2).detach()
    pair = (scan(step, weight, xs.clone(), checkpoint=2)[1] for scan in (gv.scan, loop))
    assert_close(*(torch.autograd.grad(ys.sum(), weight) for ys in pair))


@pytest.mark.parametrize("name", ["xs", "reset"])
def test_a_checkpoint_refuses_a_buffer_that_was_refilled(name):
    buffers = {"xs": torch.ones(4, 2), "reset": torch.ones(4, 2, dtype=torch.bool)}
    state, _ = gv.scan(lambda h, x: (h * x, None), torch.ones(2, requires_grad=True), checkpoint=2, **buffers)
    buffers[name].zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        state.sum().backward()


@ways("plain", "traced", "inside aot_eager")
def test_one_tensor_twice_in_the_first_state_has_one_gradient(scan):
    def step(state, _):
        return ((state[0] * state[1]).sin(), state[0] + state[1]), state[0]

    first, rules = doubles(3), (gv.ClipValue(0.3), clip_value(0.3))
    assert_like_the_loop(scan, step, (first, first), None, [first], length=3, rules=rules)


def test_a_hook_in_the_step_sees_one_gradient_for_a_repeated_tensor():
    def step(state, _):
        a, b = gv.hook(gv.ClipValue(0.3), state)
        return (a * b, a + b), None

    first = doubles(3)
    assert_like_the_loop(gv.scan, step, (first, first), None, [first], length=2)


@ways("traced")
def test_equal_gradients_share_no_memory(scan):
    def step(h, x):
        h = h @ flat.view(9, 9) + h @ tall.view(9, 9)
        return (h + x[0] @ square + x[1].view(2, 9) @ square).tanh(), h

    square, flat, tall, xs = doubles(9, 9), doubles(81), doubles(81, 1), (doubles(4, 2, 9), doubles(4, 18))
    state, ys = scan(step, doubles(2, 9), xs)
    (state.sum() + ys.sum()).backward()
    assert len({x.grad.data_ptr() for x in (flat, tall, *xs)}) == 4


@ways("traced", "compiled")
def test_lazy_conjugation_and_negation(scan):
    def step(h, x):
        return (h * scalar.conj().imag + x).sin() + (vector.conj() + h).imag, h

    scalar, vector = (torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((), (3,)))
    assert_like_the_loop(scan, step, doubles(3), doubles(4, 3), [scalar, vector])


@pytest.mark.cpu_only
@pytest.mark.parametrize("change", ["generator", "python", "output", "weight", "mode"])
def test_a_checkpoint_that_would_compute_other_values_is_refused(change):
    generator, numbers = torch.Generator().manual_seed(0), random.Random(0)
    weight, dropout = doubles(3, 3), torch.nn.Dropout()

    def step(h, x):
        noise = torch.rand(3, generator=generator) if change in ("generator", "output") else 0
        y = h.sin() * (1 + noise)
        noise = numbers.random() if change == "python" else 0 if change == "output" else noise
        return (h @ weight * (1 + noise) + dropout(x.detach())).tanh(), y

    state, ys = gv.scan(step, doubles(2, 3), doubles(6, 2, 3), checkpoint=3)
    if change == "weight":
        weight.data.mul_(2)
    dropout.train(change != "mode")
    with pytest.raises(RuntimeError, match="again and got other values"):
        (state.sum() + ys.sum()).backward()
