"""Every rule, in every place that takes it, against its oracle."""

import contextlib
import copy
import io
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradvalve as gv
from gradvalve import kernels
from tests.oracles import ADAPTIVE, STATELESS, norm
from tests.places import PLACES, give_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*too small for")

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.bfloat16: 2e-2, torch.float16: 3e-3}
SHAPES = [(), (1,), (5,), (0,), (2, 3), (3, 0), (2, 1, 4), (300,)]
every_rule = pytest.mark.parametrize("name", STATELESS)
every_place = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@st.composite
def gradients(draw, dtypes=tuple(TOLERANCE), specials=(0.0, math.inf, -math.inf, math.nan)):
    """Mixed ranks in any order, at several scales, some with zeros or non-finite values."""
    generator = torch.Generator("cpu").manual_seed(draw(st.integers(0, 999)))
    dtype, tensors = draw(st.sampled_from(dtypes)), []
    for shape in draw(st.lists(st.sampled_from(SHAPES), min_size=1, max_size=4)):
        tensor = torch.randn(shape, generator=generator, device="cpu") * draw(
            st.sampled_from([0, 0.01, 1, 30])
        )
        if tensor.numel() and draw(st.integers(0, 4)) == 0:
            tensor.view(-1)[-1] = draw(st.sampled_from(specials))
        tensors.append(tensor.to(torch.get_default_device(), dtype))
    return tensors


def assert_matches(found, expected, dtype):
    for ours, right in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        tiny = torch.finfo(dtype).tiny
        torch.testing.assert_close(
            ours.to(right.dtype), right, rtol=TOLERANCE[dtype], atol=tiny, equal_nan=True
        )


def check(name, place, tensors):
    make, oracle = STATELESS[name]
    before = [tensor.clone() for tensor in tensors]
    assert_matches(place(make(), tensors), oracle([t.double() for t in before]), tensors[0].dtype)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


@every_rule
@settings(max_examples=25)
@given(tensors=gradients(), reference=st.booleans())
def test_every_place_matches_the_oracle(name, tensors, reference):
    with kernels.forced("reference") if reference else contextlib.nullcontext():
        for place in PLACES.values():
            check(name, place, tensors)


@every_place
@pytest.mark.parametrize("name", ["value", "norm", "norm-1", "normalize", "rms", "norm-rows"])
@pytest.mark.parametrize("size", [1e-42, 1e-25, 1e20, 5e37])
def test_norms_neither_overflow_nor_vanish(name, place, size):
    check(name, place, [torch.full((40,), size), torch.tensor([[-size, size / 2]])])


@every_place
@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_float64_norms_neither_overflow_nor_vanish(place, size):
    check("normalize", place, [torch.full((4,), size, dtype=torch.float64)])


@every_place
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_under_the_limit_no_bit_changes(place, dtype):
    tensors = [torch.randn(shape).to(dtype) for shape in SHAPES]
    rules = [gv.ClipValue(99), gv.ClipNorm(999), gv.ClipNorm(99, dim=-1, per_tensor=True), gv.ClipRMS(99)]
    rules += [gv.NanToNum(), gv.Scale(1), gv.each(lambda t: t)]
    assert all(map(torch.equal, place(rules, tensors), tensors))
    assert [(rule.stats.calls, rule.stats.acted) for rule in rules] == [(1, 0)] * len(rules)


@every_place
def test_a_norm_exactly_at_the_limit_is_left(place):
    tensors = [torch.tensor([3e-7, 0.0]), torch.tensor(4e-7)]
    assert all(map(torch.equal, place(gv.ClipNorm(norm(tensors) * (1 + 1e-15)), tensors), tensors))


@every_place
def test_stats(place):
    by_norm, by_value, own = gv.ClipNorm(10), gv.ClipValue(7), gv.each(lambda t: t.clamp(max=5))
    for scale in (10.0, 4.0, 1.0):
        place([by_norm, by_value, own], [torch.tensor([3 * scale]), torch.tensor(4 * scale)])
    assert (by_norm.stats.calls, by_norm.stats.acted, by_norm.stats.norm) == (3, 2, 5)
    assert (by_value.stats.acted, by_value.stats.norm, by_value.stats.rate) == (2, 4, 2 / 3)
    assert (own.stats.calls, own.stats.acted, own.stats.norm) == (3, 2, None)


@every_place
@pytest.mark.parametrize(
    "name", ["norm", "norm-1", "norm-inf", "normalize", "rms", "norm-rows", "scale", "each"]
)
def test_complex(place, name):
    tensors = [3 * torch.randn(3, 2, dtype=torch.complex64), torch.randn(4, dtype=torch.complex64).conj()]
    make, oracle = STATELESS[name]
    weights_like = [tensor.resolve_conj() for tensor in tensors]
    found = place(make(), tensors if place is PLACES["call"] else weights_like)
    torch.testing.assert_close(list(found), oracle(weights_like))


@every_place
def test_complex_parts_are_clipped_separately(place):
    assert place(gv.ClipValue(1), [torch.tensor([3 - 0.5j])])[0].item() == 1 - 0.5j


@every_place
@every_rule
def test_tensors_in_any_memory_order(place, name):
    base = 2 * torch.randn(2, 3, 4, 5)
    check(
        name,
        place,
        [base.to(memory_format=torch.channels_last), base[0, 0].T, base[:, 1, ::2], base[1].clone()],
    )


@every_rule
@pytest.mark.parametrize("where", ["call", "hook", "grads", "chain"])
def test_sparse_gradients_act_as_dense_ones(name, where):
    weight = torch.zeros(5, 2, requires_grad=True)
    values = torch.tensor([[0.6, 1.0], [0.6, -3.0], [0.0, 0.0], [2.0, 0.1]])
    sparse = torch.sparse_coo_tensor([[1, 1, 2, 4]], values, (5, 2), check_invariants=True)
    make, oracle = STATELESS[name]
    weight.grad = sparse
    if where == "call":
        (found,) = PLACES["call"](make(), [sparse])
    elif where == "hook":
        (found,) = torch.autograd.grad(gv.hook(make(), weight), weight, sparse)
    elif where == "grads":
        gv.attach(optimizer := torch.optim.SGD([weight]), grads=make())
        optimizer.step()
        found = weight.grad
    else:
        gv.optim.Chain([weight], make(), gv.optim.LR(1)).step()
        found = -weight.detach()
    assert found.is_sparse == (where != "chain")
    assert_matches([found.to_dense()], oracle([sparse.to_dense().double()]), torch.float32)


@every_place
@pytest.mark.parametrize(
    ("function", "shown"),
    [
        (lambda ts: ts[:1], r"\[Tensor\[2\], Tensor\[3\]\] but returned \[Tensor\[2\]\]"),
        (lambda ts: [t.sum() for t in ts], r"but returned \[Tensor\[\], Tensor\[\]\]"),
        (lambda ts: None, "but returned None"),
    ],
)
def test_a_wrong_structure_is_shown_beside_the_right_one(place, function, shown):
    class Wrong(gv.Rule):
        def apply(self, tensors, context):
            return function(tensors)

    with pytest.raises(ValueError, match=shown):
        place(Wrong() if place is PLACES["call"] else function, [torch.ones(2), torch.ones(3)])


@every_place
def test_a_wrong_dtype_is_refused(place):
    with pytest.raises(TypeError, match="returned .*int64"):
        place(gv.each(torch.Tensor.long), [torch.ones(2)])


@pytest.mark.parametrize("make", [gv.AGC, gv.AutoClip, gv.ZClip, gv.AdaGC, gv.SkipNonFinite])
@pytest.mark.parametrize("place", ["call", "hook", "module-inputs", "module-outputs"])
def test_rules_with_a_memory_are_refused_outside_an_optimizer(make, place):
    with pytest.raises(ValueError, match=r"only an optimizer has.*gv\.attach"):
        PLACES[place](make(), [torch.ones(2)])


def optimizer_with(rule, place, weights):
    if place == "chain":
        return gv.optim.Chain(weights, rule, gv.optim.LR(1))
    optimizer = torch.optim.SGD([{"params": weights[:1]}, {"params": weights[1:]}], lr=1)
    gv.attach(optimizer, **{place: rule})
    return optimizer


def spiky_gradients(weights, step):
    tensors = [torch.randn_like(weight) * (40 if step % 7 == 6 else 1) for weight in weights]
    if step in (0, 9):
        tensors = [torch.zeros_like(tensor) for tensor in tensors]
    if step in (2, 12):
        tensors[1].view(-1)[0] = math.nan if step == 2 else math.inf
    if step < 8:
        tensors[2].zero_()
    return tensors


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize("place", ["grads", "updates", "chain"])
@pytest.mark.parametrize("dtype", [pytest.param(torch.float64, marks=pytest.mark.heavy), torch.float32])
def test_adaptive_rules_follow_their_formulas(name, place, dtype):
    make, make_oracle = ADAPTIVE[name]
    weights = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(4,), (3, 2, 2), (), (2, 5)]]
    start = [weight.detach().clone() for weight in weights]
    optimizer, oracle = optimizer_with(make(), place, weights), make_oracle()
    for step in range(40):
        tensors = spiky_gradients(weights, step)
        give_gradients(weights, tensors)
        optimizer.step()
        expected = oracle([t.double() for t in tensors], [w.double() for w in start])
        for weight, old, update in zip(weights, start, expected, strict=True):
            tolerance = 10 * TOLERANCE[dtype]
            found = (old - weight.detach()).double()
            torch.testing.assert_close(found, update, rtol=tolerance, atol=tolerance, equal_nan=True)
            weight.detach().copy_(old)


@pytest.mark.parametrize("name", [*ADAPTIVE, "norm", "users-rule"])
@pytest.mark.parametrize("place", ["grads", "updates", "chain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_into_fresh_parameters_is_bit_for_bit(name, place, dtype):
    make = (ADAPTIVE | STATELESS)[name][0]
    weights = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(4,), (3, 2), (2,)]]
    batches = [[torch.randn_like(w) * (1 + 20 * (step % 6 == 5)) for w in weights] for step in range(24)]

    def train(optimizer, weights, batches):
        for batch in batches:
            give_gradients(weights, batch)
            optimizer.step()

    optimizer = optimizer_with(make(), place, weights)
    train(optimizer, weights, batches[:10])
    fresh = copy.deepcopy(weights)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    train(optimizer, weights, batches[10:])
    resumed = optimizer_with(make(), place, fresh)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(resumed, fresh, batches[10:])
    assert all(map(torch.equal, weights, fresh))


@given(tensors=gradients(dtypes=(torch.float64,), specials=(0.0,)), limit=st.floats(1e-3, 10))
def test_clipping_bounds_keeps_direction_and_is_idempotent(tensors, limit):
    once = gv.ClipNorm(limit)(tensors)
    assert norm(once) == pytest.approx(min(limit, norm(tensors)))
    assert all(torch.equal(a.sign(), b.sign()) for a, b in zip(once, tensors, strict=True))
    torch.testing.assert_close(gv.ClipNorm(limit)(once), once)


@every_rule
@pytest.mark.parametrize("place", ["gate_grad", "state_grad"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_at_each_timestep(name, place, dtype):
    """With identity weights and a ReLU that stays on, each step hands its gradient on as the rule left it."""
    make, oracle = STATELESS[name]
    layer = gv.nn.RNN(3, 3, nonlinearity="relu", bias=False, **{place: make()}).to(dtype)
    for weight in layer.parameters():
        torch.nn.init.eye_(weight)
    start, incoming = torch.ones(1, 2, 3, dtype=dtype, requires_grad=True), torch.randn(4, 2, 3, dtype=dtype)
    layer(torch.ones_like(incoming), start)[0].backward(incoming)
    expected = 0
    for step in incoming.flip(0):
        (expected,) = oracle([step.double() + expected])
    torch.testing.assert_close(start.grad[0], expected.to(dtype))


@pytest.mark.parametrize("name", ADAPTIVE)
def test_a_history_holds_no_graph(name):
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = optimizer_with(ADAPTIVE[name][0](), "grads", weights)
    for weight in weights:
        (weight.grad,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    optimizer.step()
    assert copy.deepcopy(optimizer.state_dict())["param_groups"][0]["lr"] == 1
