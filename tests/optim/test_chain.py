import contextlib
import copy
import inspect
import itertools
import math

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import gradvalve as gv
from gradvalve import kernels
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, WeightDecay
from tests.places import give_gradients

# A chain, the equivalent torch optimizer, and what the second group overrides.
EQUIVALENTS = {
    "sgd": ([LR(0.01)], lambda p: optim.SGD(p, 0.01), {"lr": 0.02}),
    "momentum": (
        [WeightDecay(0.1), Momentum(0.9, dampening=0.2), LR(0.01)],
        lambda p: optim.SGD(p, 0.01, 0.9, 0.2, 0.1),
        {"momentum": 0.5, "weight_decay": 0},
    ),
    "nesterov": ([Momentum(nesterov=True), LR(0.01)], lambda p: optim.SGD(p, 0.01, 0.9, nesterov=True), {}),
    "adam": (
        [WeightDecay(0.1), Adam(), LR(0.01)],
        lambda p: optim.Adam(p, 0.01, weight_decay=0.1),
        {"eps": 0.1},
    ),
    "amsgrad": (
        [Adam(amsgrad=True), LR(0.01)],
        lambda p: optim.Adam(p, 0.01, amsgrad=True),
        {"betas": (0.5, 0.9)},
    ),
    "adamw": (
        [Adam(), WeightDecay(0.1), LR(0.01)],
        lambda p: optim.AdamW(p, 0.01, weight_decay=0.1),
        {"lr": 0.03},
    ),
    "rmsprop": ([RMSprop(), LR(0.01)], lambda p: optim.RMSprop(p, 0.01), {"eps": 0.1}),
    "centered": (
        [RMSprop(0.9, centered=True), Momentum(0.5), LR(0.01)],
        lambda p: optim.RMSprop(p, 0.01, 0.9, momentum=0.5, centered=True),
        {},
    ),
}
both_kernels = pytest.mark.parametrize(
    "kernel", [contextlib.nullcontext, lambda: kernels.forced("reference")]
)


def groups(dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    weights = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(300,), (), (2, 3, 2, 2)]]
    return weights, [{"params": weights[:1]}, {"params": weights[1:], **overrides}]


def train(optimizer, weights, steps, scheduler=None):
    """The second weight has a gradient every third step only, and one of them is as small as eps."""
    for step in steps:
        torch.manual_seed(step)
        give_gradients(
            weights, [torch.randn_like(w) * scale for w, scale in zip(weights, (1, 1, 1e-8), strict=True)]
        )
        if step % 3:
            weights[1].grad = None
        optimizer.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


@pytest.mark.parametrize("name", EQUIVALENTS)
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(t, marks=pytest.mark.heavy) for t in (torch.float64, torch.complex64))],
)
def test_chains_match_torch_over_200_steps(name, dtype):
    steps, stock, overrides = EQUIVALENTS[name]
    (ours, our_groups), (theirs, their_groups) = groups(dtype, **overrides), groups(dtype, **overrides)
    train(Chain(our_groups, *steps), ours, range(200))
    train(stock(their_groups), theirs, range(200))
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_checkpoints_go_to_torch_and_back(name):
    steps, stock, overrides = EQUIVALENTS[name]
    (ours, our_groups), (theirs, their_groups) = groups(**overrides), groups(**overrides)
    train(stock(their_groups), theirs, range(12))
    checkpoint = None
    for turn, make in enumerate([stock, lambda p: Chain(p, *steps)] * 2):
        optimizer = make([dict(group) for group in our_groups])
        if checkpoint:
            optimizer.load_state_dict(checkpoint)
        train(optimizer, ours, range(3 * turn, 3 * turn + 3))
        checkpoint = optimizer.state_dict()
    torch.testing.assert_close(ours, theirs)


def by_hand(name):
    """One step of a chain as a function of (x, weight), from the formulas."""
    m = v = t = 0

    def step(x, w):
        nonlocal m, v, t
        if name == "lion":
            x, m = (0.9 * m + 0.1 * x).sign(), 0.99 * m + 0.01 * x
            return x
        if name == "momentum":
            m = 0.9 * m + x
            return m
        if name in ("graves", "adam"):
            m, v, t = 0.95 * m + 0.05 * x, 0.95 * v + 0.05 * x * x, t + 1
            if name == "graves":
                return x / (v - m * m + 1e-4).sqrt()
            return m / (1 - 0.95**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-3)
        return {"decay": x + 0.1 * w, "lr": 0.1 * x, "norm": x / max(1, x.norm()), "tanh": x.tanh()}[name]

    return step


PARTS = {
    "lion": Lion,
    "momentum": Momentum,
    "graves": lambda: RMSprop(0.95, 1e-4, centered=True, eps_inside_root=True),
    "adam": lambda: Adam((0.95, 0.95), 1e-3),
    "decay": lambda: WeightDecay(0.1),
    "lr": lambda: LR(0.1),
    "norm": lambda: gv.ClipNorm(1),
    "tanh": lambda: gv.each(torch.tanh),
}


@both_kernels
@pytest.mark.parametrize("first", [name for name in PARTS if name != "lr"])
def test_steps_in_any_order_even_twice(first, kernel):
    for second, position in itertools.product([name for name in PARTS if name != "lr"], range(3)):
        order = [first, second]
        order.insert(position, "lr")
        weight = torch.randn(9, requires_grad=True)
        expected, optimizer = weight.detach().double(), Chain([weight], *[PARTS[name]() for name in order])
        oracle = [by_hand(name) for name in order]
        for _ in range(4):
            weight.grad = gradient = torch.randn(9)
            x = gradient.double()
            with kernel():
                optimizer.step()
            assert weight.grad is gradient and torch.equal(gradient.double(), x)
            for step in oracle:
                x = step(x, expected)
            expected = expected - x
        torch.testing.assert_close(weight.detach().double(), expected, rtol=1e-4, atol=1e-4, msg=str(order))


SCHEDULERS = {
    "LambdaLR": [lambda step: 0.9**step],
    "MultiplicativeLR": [lambda step: 0.9],
    "StepLR": [3],
    "MultiStepLR": [[2, 5]],
    "ExponentialLR": [0.9],
    "CosineAnnealingLR": [10],
    "CosineAnnealingWarmRestarts": [4],
    "CyclicLR": [0.001, 0.1, 3],
    "OneCycleLR": [0.1, 20],
    "ReduceLROnPlateau": ["min", 0.5, 1],
}


def scheduler_for(name, optimizer):
    parts = lambda: [lr_scheduler.StepLR(optimizer, 2), lr_scheduler.ExponentialLR(optimizer, 0.9)]  # noqa: E731
    if name == "SequentialLR":
        return lr_scheduler.SequentialLR(optimizer, parts(), [4])
    if name == "ChainedScheduler":
        return lr_scheduler.ChainedScheduler(parts())
    return getattr(lr_scheduler, name)(optimizer, *SCHEDULERS.get(name, []))


@pytest.mark.parametrize("spelling", ["adamw", "momentum"])
@pytest.mark.parametrize("name", [name for name in lr_scheduler.__all__ if name != "LRScheduler"])
def test_every_scheduler(name, spelling):
    steps, stock, _ = EQUIVALENTS[spelling]
    (ours, our_groups), (theirs, their_groups) = groups(), groups()
    for optimizer, weights in ((Chain(our_groups, *steps), ours), (stock(their_groups), theirs)):
        train(optimizer, weights, range(12), scheduler_for(name, optimizer))
    torch.testing.assert_close(ours, theirs)


def test_closures_tensor_rates_added_groups_and_copies():
    a, b, rate = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True), torch.tensor(1.0)
    optimizer = Chain([a], Momentum(0.5), LR(rate))
    optimizer.add_param_group({"params": b, "lr": 3, "name": "late"})
    rate.fill_(2)
    with torch.no_grad():
        assert optimizer.step(lambda: ((a + b).backward(), "loss")[1]) == "loss"
    twin_a, twin = copy.deepcopy((a, optimizer))
    twin_a.grad = torch.zeros(1)
    twin.step()
    assert (a.item(), b.item(), twin_a.item()) == (-2, -3, -3)


def test_attach_clips_a_chains_state():
    optimizer = Chain([weight := torch.zeros(1, requires_grad=True)], Adam(), LR(1))
    gv.attach(optimizer, state={"exp_avg": gv.ClipValue(0.01)})
    weight.grad = torch.ones(1)
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(0.01)


@both_kernels
def test_half_weights_are_stepped_in_float32(kernel):
    for dtype in (torch.bfloat16, torch.float16):
        optimizer = Chain([weight := torch.zeros(2, dtype=dtype, requires_grad=True)], Adam(), LR(0.5))
        weight.grad = torch.tensor([1e-4, 0], dtype=dtype)
        with kernel():
            optimizer.step()
        assert weight.tolist() == [-0.5, 0] and optimizer.state[weight]["exp_avg"].dtype == dtype


@both_kernels
@pytest.mark.parametrize("step", [Lion(), Adam(amsgrad=True), RMSprop(centered=True)], ids=repr)
def test_no_step_hides_a_nan(step, kernel):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.tensor([math.nan, 1.0])
    with kernel():
        Chain([weight], step, LR(1)).step()
    assert weight.isnan().tolist() == [True, False]


def test_a_rule_that_raises_at_the_very_end_leaves_the_weights():
    weights, _ = groups()
    before = copy.deepcopy(weights)
    with pytest.raises(ZeroDivisionError):
        train(Chain(weights, Adam(), LR(1), lambda tensors: 1 / 0), weights, [0])
    assert all(map(torch.equal, weights, before))


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda p: Chain(p, Adam()), "exactly one LR"),
        (lambda p: Chain(p, LR(1), LR(1)), "exactly one LR"),
        (lambda p: Chain(Adam(), LR(1)), "parameters first"),
        (lambda p: Chain(p, Adam, LR(1)), r"Write Adam\(...\)"),
        (lambda p: Chain(p, optim.Adam(p), LR(1)), "gv.attach"),
        (lambda p: Chain(p, 1e-3), "Write"),
        (lambda p: Chain([], LR(1)), "empty"),
        (lambda p: Chain(p, Adam(), gv.SkipNonFinite(), LR(1)), "must come first"),
        (lambda p: Chain([{"params": p, "weight_decay": 0.1}], LR(1)), "Add WeightDecay"),
        (lambda p: Chain([{"params": p, "lr": -1}], LR(1)), "Write"),
        (lambda p: Chain([{"params": p, "amsgrad": True}], Adam(), LR(1)), r"Adam\(amsgrad=True\)"),
        (lambda p: Adam(iter(p), lr=1e-3), r"Chain\(model.parameters\(\), gv.optim.Adam\(\)"),
        (lambda p: Lion(p), r"Chain\("),
        (lambda p: Momentum([{"params": p}]), r"Chain\("),
        (lambda p: Adam(betas=(0.9, 1)), "Write"),
        (lambda p: LR(math.nan), "Write"),
    ],
)
def test_what_makes_no_sense_is_refused_when_built(build, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        build(list(nn.Linear(1, 1).parameters()))


def test_steps_show_their_own_signatures():
    assert list(inspect.signature(Adam).parameters) == ["betas", "eps", "amsgrad"]


@pytest.mark.cpu_only
def test_a_fused_chain_allocates_nothing_the_size_of_a_parameter():
    weight = torch.randn(100_000, requires_grad=True)
    weight.grad = torch.randn(100_000)
    optimizer = Chain(
        [weight], gv.ClipNorm(1), Adam(), gv.ClipRMS(0.5), gv.ClipValue(1), WeightDecay(0.1), LR(0.1)
    )
    optimizer.step()
    with kernels.forced("cpu"), torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000
