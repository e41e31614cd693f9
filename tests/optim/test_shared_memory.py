"""Weights in shared memory, which other processes may step meanwhile."""

import contextlib
import copy

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [
        lambda weights: optim.AdamW(weights, 0.5, fused=True),
        lambda weights: optim.SGD(weights, 1, momentum=0.9),
        lambda weights: optim.LBFGS(weights, max_iter=3),
        lambda weights: Chain(weights, Adam(), LR(0.5)),
    ],
)
def test_a_lone_writer_gets_the_bits_of_private_weights(make, dtype):
    private, x = nn.Linear(32, 32, dtype=dtype), torch.randn(8, 32, dtype=dtype)
    shared = copy.deepcopy(private).share_memory()
    readers_view = shared.weight.detach()
    for layer in (private, shared):
        gv.attach(optimizer := make(layer.parameters()), updates=gv.ClipValue(0.1))

        def closure(layer=layer):
            layer.zero_grad(), (loss := layer(x).square().sum()).backward()
            return loss

        for _ in range(5):
            optimizer.step(closure)
    assert torch.equal(readers_view, private.weight) and torch.equal(shared.bias, private.bias)
    assert shared.weight.data_ptr() == readers_view.data_ptr()


@pytest.mark.parametrize("fails", [False, True])
def test_a_step_that_arrives_meanwhile_is_neither_limited_nor_undone(fails):
    weight = nn.Parameter(torch.zeros(2).share_memory_())
    others_view = weight.data

    class Overtaken(optim.SGD):
        def step(self):
            super().step()
            others_view.add_(10)
            if fails:
                raise KeyError

    gv.attach(optimizer := Overtaken([weight], 1), updates=gv.ClipValue(0.25))
    weight.grad = torch.ones(2)
    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        optimizer.step()
    assert weight.is_shared() and others_view.tolist() == [10 if fails else 9.75] * 2


def test_an_optimizer_that_writes_through_a_view_of_its_own_is_refused():
    class Flat(optim.Optimizer):
        def __init__(self, weight):
            super().__init__([weight], {})
            self.flat = weight.data.view(-1)

        def step(self):
            self.flat -= 1

    weight = nn.Parameter(torch.zeros(2).share_memory_())
    gv.attach(optimizer := Flat(weight), updates=gv.ClipValue(0.25))
    with pytest.raises(ValueError, match="keeps a view"):
        optimizer.step()
    assert weight.is_shared() and not weight.any()


@pytest.mark.heavy
@pytest.mark.parametrize("chained", [False, True])
def test_two_processes_lose_no_step(chained):
    weight, context = nn.Parameter(torch.zeros(8).share_memory_()), torch.multiprocessing.get_context("spawn")
    start = context.Barrier(2)
    workers = [context.Process(target=take_steps, args=(weight, chained, start)) for _ in range(2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    assert -200 <= weight.min() <= weight.max() <= -199  # Two writes can still collide, as in any Hogwild.


def take_steps(weight, chained, start):
    torch.set_num_threads(1)
    optimizer = Chain([weight], LR(1), gv.ClipValue(0.5)) if chained else optim.SGD([weight], 1)
    chained or gv.attach(optimizer, updates=gv.ClipValue(0.5))
    weight.grad = torch.ones(8)
    if not chained:  # Only overlapping steps need the private copy. A chain has none, and writes in one pass.
        start.wait()
    for _ in range(200):
        optimizer.step()
