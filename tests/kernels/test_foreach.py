"""The foreach kernel against the reference kernel and float64, in one chunk and cut into many."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels import elementwise
from gradvalve.kernels.foreach import chunks
from gradvalve.kernels.foreach import elementwise as foreach
from gradvalve.kernels.numerics import next_toward
from gradvalve.kernels.program import Op
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, WeightDecay
from tests.kernels.programs import PROGRAMS, assert_same_outcome, limited_subtraction, outcome

SIZES = [0, 1, 15, 256, 257, 5000]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(params=["one chunk", "many chunks"], autouse=True)
def kernel(request, monkeypatch):
    if request.param == "many chunks":
        monkeypatch.setattr(chunks, "MAX_BYTES", 2**14)
    with kernels.forced("foreach"):
        yield


def wide(tensor):
    return tensor.detach().cpu().double()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_matches_the_reference(name, dtype):
    found = outcome(name, SIZES, dtype)
    with kernels.forced("reference"):
        assert_same_outcome(found, outcome(name, SIZES, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ord", [0.5, 1.0, 2.0, 3.0, math.inf])
def test_norms_hold_at_both_ends_of_the_range(ord, dtype):
    limits = torch.finfo(dtype)
    # A device without float64 must be able to hold the norm.
    scales = [1.0, limits.tiny * 8, limits.max / (8 if dtype == torch.float16 else 1e9)]
    tensors = [torch.randn(size, dtype=dtype) * scale for size in SIZES for scale in scales]
    expected = [
        (wide(x) / scale).norm(ord) * scale if len(x) else wide(x).sum()
        for x, scale in zip(tensors, scales * len(SIZES), strict=True)
    ]
    found = elementwise.norms(tensors, ord)
    assert_close(wide(found), torch.stack(expected), rtol=1e-12 if found.itemsize == 8 else 2e-6, atol=0)


@pytest.mark.parametrize("ord", [1.0, 2.0, 3.0, math.inf])
def test_a_nan_or_an_inf_shows_in_its_own_norm_alone(ord):
    tensors = [torch.ones(5000), torch.ones(5000), torch.zeros(3), torch.ones(1), torch.ones(0)]
    tensors[0][4000], tensors[1][10] = math.nan, -math.inf
    expected = torch.tensor([math.nan, math.inf, 0, 1, 0])
    assert_close(elementwise.norms(tensors, ord).float(), expected, equal_nan=True)


def test_empty_tensors_alone():
    rule, tensors = gv.ClipValue(1), [torch.ones(0), torch.ones(3, 0).bfloat16()]
    assert [x.shape for x in gv.ClipNorm(1)(rule(tensors))] == [(0,), (3, 0)]
    assert (rule.stats.calls, rule.stats.acted, rule.stats.norm) == (1, 0, 0)


@pytest.mark.parametrize("factor", [1e-50, 1e50])
@pytest.mark.parametrize("form", ["number", "list", "tensor"])
def test_a_factor_beyond_the_range_of_float32(factor, form):
    tensors = [torch.full((3,), factor**-0.5), torch.full((2,), factor**-0.5)]
    given = {
        "number": factor,
        "list": [factor] * 2,
        "tensor": torch.tensor(factor, dtype=torch.float64, device="cpu"),
    }
    elementwise.run([Op("load", (tensors,)), Op("scale", (), (given[form],)), Op("store", (tensors,))])
    assert_close(torch.cat(tensors), torch.full((5,), factor**0.5), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("limit", [0.3, 1e5, 1e39])
def test_clipping_in_place_gives_the_bits_of_the_reference(limit, dtype):
    values, results = torch.tensor([0.1, 0.3, 0.3008, -7, 6e4, math.inf], dtype=dtype), []
    for name in ("foreach", "reference"):
        weight, rule = torch.zeros_like(values, requires_grad=True), gv.ClipValue(limit)
        gv.attach(optimizer := torch.optim.SGD([weight], 0), grads=rule)
        weight.grad = values.clone()
        with kernels.forced(name):
            optimizer.step()
        results.append((weight.grad.tolist(), rule.stats))
    assert results[0] == results[1]


def test_what_it_must_not_be_given():
    good = torch.ones(4, 4)
    odd = [torch.ones(16), good.int(), good.to("meta"), torch._neg_view(good), good.clone().requires_grad_()]
    bound = [
        foreach.bind([Op("load", ([good],)), Op("store", ([target],))]) for target in [good.clone(), *odd]
    ]
    assert [launch is not None for launch in bound] == [True] + [False] * len(odd)


@st.composite
def layouts(draw, shape):
    """Random values in any order of the dimensions, with gaps or without, anywhere in their storage."""
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2]))
    memory = torch.randn(3 + math.prod(shape) * step)[3::step].view([shape[dim] for dim in order])
    return memory.permute([order.index(dim) for dim in range(len(shape))])


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 2, 7, 40]), min_size=1, max_size=3), st.data())
def test_buffers_in_any_layout(shape, data):
    source, weight, velocity = (data.draw(layouts(shape)) for _ in range(3))
    moved = velocity * 0.5 + source
    expected, frozen = weight - moved.clamp(-1, 1), []
    program = [Op("load", ([source],)), Op("momentum", ([velocity],), (0.5, 1.0, 0.0))]
    rows = wide(moved).reshape(len(moved) if moved.ndim > 1 else 1, -1)
    assert_close(wide(elementwise.dry_run_unit_norms(program)), rows.norm(dim=1), rtol=1e-5, atol=0)
    elementwise.run(
        program + limited_subtraction([weight], 1.0, 0.0, lambda found, _: frozen.append(bool(found)))
    )
    assert_close((weight, velocity, frozen), (expected, moved, [False]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_next_16_bit_number(dtype, device):
    every = torch.arange(-(2**15), 2**15, device="cpu").short().view(dtype)
    targets = every[torch.randperm(len(every), device="cpu")]
    differ = (every < targets) | (every > targets)
    found = next_toward(every.to(device), targets.to(device)).cpu()
    assert torch.equal(found[differ], every.nextafter(targets)[differ])


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_agc_takes_each_unit(scale, dtype):
    weights = [
        torch.randn(shape, dtype=dtype)
        for shape in [(), (3000,), (300, 9), (2, 2000), (40, 3, 4, 5), (60, 40), (0,)]
    ]
    weights[4], weights[5] = weights[4].contiguous(memory_format=torch.channels_last), weights[5].T
    for weight in weights:
        weight.mul_(scale).requires_grad_().grad = torch.randn_like(weight) * scale
    expected = []
    for weight in weights:
        g, w = (
            wide(x).reshape(len(x) if x.ndim > 1 else 1, -1 if x.numel() else 0)
            for x in (weight.grad, weight)
        )
        factors = (0.9 * w.norm(dim=1) / g.norm(dim=1)).clamp(max=1)
        expected.append((g * factors[:, None]).view(weight.shape).to(dtype))
    gv.attach(optimizer := torch.optim.SGD(weights, 0), grads=gv.AGC(0.9, eps=0))
    optimizer.step()
    rtol = 1e-6 if dtype == torch.float32 else 2**-7
    assert_close([weight.grad.cpu() for weight in weights], expected, rtol=rtol, atol=0)


PARTS = {
    "momentum": lambda: Momentum(0.8, dampening=0.1),
    "nesterov": lambda: Momentum(0.5, nesterov=True),
    "adam": lambda: Adam(eps=0.1, amsgrad=True),
    "rmsprop": lambda: RMSprop(0.9, 0.1, centered=True),
    "lion": Lion,
    "decay": lambda: WeightDecay(0.1),
    "value": lambda: gv.ClipValue(0.7),
    "range": lambda: gv.ClipValue(0.1, torch.tensor(0.9)),
    "norm": lambda: gv.ClipNorm(3, per_tensor=True),
    "rms": lambda: gv.ClipRMS(0.5),
    "agc": lambda: gv.AGC(0.3),
}
OVERRIDES = {"momentum": 0.0, "betas": (0.5, 0.6), "eps": 0.3, "weight_decay": 0.2, "lr": 0.3}


@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(PARTS)), max_size=4), st.integers(0, 4), st.booleans())
def test_random_chains_on_mixed_tensors_match_the_reference(names, position, capturable):
    def train():
        torch.manual_seed(0)
        weights = [torch.randn(shape) for shape in [(3, 5), (), (70, 30), (4,), (2, 3, 2, 2), (6, 8)]]
        weights[4], weights[5] = weights[4].contiguous(memory_format=torch.channels_last), weights[5][:, ::2]
        weights = [weight.requires_grad_() for weight in weights]
        steps = [PARTS[name]() for name in names]
        steps.insert(position, LR(0.1))
        optimizer = Chain(weights[:2], *steps, capturable=capturable)
        optimizer.add_param_group(
            {"params": weights[2:], **{k: v for k, v in OVERRIDES.items() if k in optimizer.defaults}}
        )
        for step in range(3):
            for i, weight in enumerate(weights):
                weight.grad = None if i == step else torch.randn_like(weight)
            optimizer.step()
        return weights, optimizer.state_dict()["state"]

    found = train()
    with kernels.forced("reference"):
        assert_close(found, train(), rtol=1e-4, atol=1e-5)
