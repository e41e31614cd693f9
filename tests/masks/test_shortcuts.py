"""Nodes that run without a dispatch mode give what they would give under one."""

import contextlib
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve.masks import passes, shortcuts, unwatched, usage
from tests.masks.assertions import needs_visible_hooks

pytestmark = pytest.mark.usefixtures("no_earlier_hooks")
NAN, INF = torch.nan, torch.inf


@pytest.fixture
def modes(monkeypatch):
    """The names of the nodes that get a mode."""
    names = []

    class Counted(passes.MaskMode):
        def __init__(self, node, owner):
            super().__init__(node, owner)
            names.append(node.name())

    monkeypatch.setattr(passes, "MaskMode", Counted)
    return names


def roots():
    return torch.tensor([0.0, 4.0], requires_grad=True)


def slope(loss, x):
    return torch.autograd.grad(gv.respect_masks(loss), x)[0]


def assert_same(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


def choices(rng, *shape):
    return torch.tensor([rng.random() < 0.6 for _ in range(torch.Size(shape).numel())]).view(shape)


def shared(x):
    return x * x + x


STEPS = [
    lambda x, y, rng: rng.choice([torch.sqrt, torch.log, torch.sin, torch.tanh, torch.exp, torch.abs])(x),
    lambda x, y, rng: rng.choice([torch.relu, torch.neg, torch.square, torch.sign, torch.clone, shared])(x),
    lambda x, y, rng: rng.choice([torch.add, torch.sub, torch.mul, torch.div, torch.maximum])(x, y),
    lambda x, y, rng: rng.choice([torch.add, torch.mul, torch.div])(x, rng.choice([y[0], y[:, :1], y[1, 1]])),
    lambda x, y, rng: x * rng.choice([0, 0.5, INF, choices(rng, 3), choices(rng, 3, 3).double()]),
    lambda x, y, rng: x / rng.choice([2, 0, INF, 1 / choices(rng, 3).double()]),
    lambda x, y, rng: torch.add(x, y, alpha=rng.choice([0, 2])) ** rng.choice([0, 1, 0.5]),
    lambda x, y, rng: torch.where(choices(rng, 3, rng.choice([1, 3])), x, rng.choice([y, y[0], 1.0])),
    lambda x, y, rng: gv.where(x > 0, x.sqrt(), rng.choice([y, 0.0])),
    lambda x, y, rng: x.masked_fill(choices(rng, 3), rng.choice([1.0, -INF, y[0, 0]])),
    lambda x, y, rng: x.clamp(0.5, 1.2),
    lambda x, y, rng: x @ rng.choice([y, y.T, choices(rng, 3, 3).double()]),
    lambda x, y, rng: F.linear(x, y, y[0]),
    lambda x, y, rng: x.sum(rng.randrange(2), keepdim=rng.random() < 0.5) + y,
    lambda x, y, rng: torch.stack([rng.choice(x.unbind(rng.randrange(2))) for _ in range(3)]),
    lambda x, y, rng: torch.cat([x[:1], y[:0] * x[0], y[1:]]).T,
    lambda x, y, rng: x[torch.tensor([rng.randrange(3) for _ in range(3)])],
    lambda x, y, rng: (x + choices(rng, 3).double().log()).softmax(1) * y,
    lambda x, y, rng: (x + choices(rng, 3).double().log()).logsumexp(1, keepdim=True) + y,
    lambda x, y, rng: (x.float() * y).cumsum(0),
    lambda x, y, rng: (torch.complex(x, y).conj() * torch.complex(y, x)).imag,
    lambda x, y, rng: F.layer_norm(x, (3,), y[0], y[1]),
    lambda x, y, rng: (x[None].expand(2, 3, 3) @ torch.stack([x, y]))[1],
    lambda x, y, rng: F.dropout(F.gelu(x)),
    lambda x, y, rng: F.mse_loss(x, y, reduction="none"),
]


def outcome(seed, order):
    """The gradients of a random program, and whether there was a warning."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.rand(3, 3, dtype=torch.float64) + 0.25 for _ in range(2)]
    leaves[0][rng.randrange(3), rng.randrange(3)] = rng.choice([0.0, 0.0, -1.0])
    pool = [leaves[1].requires_grad_(), leaves[0].requires_grad_()]
    if rng.random() < 0.6:
        pool[1] = pool[1].sqrt()
    for _ in range(rng.randrange(1, 7)):
        pool.append(rng.choice(STEPS)(rng.choice(pool[-2:]), rng.choice(pool), rng))
    last = pool[-1] if rng.random() < 0.3 else torch.where(choices(rng, 3, 3), pool[-1], 0)
    loss = last.sum() if rng.random() < 0.2 else gv.respect_masks(last.sum())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = torch.autograd.grad(loss, leaves, create_graph=order > 1, materialize_grads=True)
        if order > 1:
            penalty = sum(x.square().sum() for x in found) + 0 * leaves[1].sum()
            found = torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return torch.stack(found), bool(caught)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("order", "counts_as_large"), [(1, False), (1, True), (2, False)])
def test_random_programs_give_the_same_as_under_a_mode(order, counts_as_large, count, monkeypatch):
    if counts_as_large:
        monkeypatch.setattr(unwatched, "_SMALL", 0)
        monkeypatch.setattr(usage, "_LARGE", 2)
    fast = [outcome(seed, order) for seed in range(count)]
    monkeypatch.setattr(shortcuts, "are_possible", lambda gradients: False)
    for seed, (found, has_warned) in enumerate(fast):
        expected, should_warn = outcome(seed, order)
        # Under a mode, PyTorch sums the gradient of masked_fill's value in another order.
        torch.testing.assert_close(
            found, expected, rtol=1e-10, atol=1e-12, equal_nan=True, msg=f"seed {seed}"
        )
        # A second-order pass may warn of a lost mask in a tensor that is wholly used anyway.
        assert has_warned == should_warn or (should_warn and order == 2), f"seed {seed}"
    assert count / 4 < sum(bool(found.isfinite().all()) for found, _ in fast) < count


@needs_visible_hooks
@pytest.mark.parametrize(
    "split", [lambda s: s.unbind(-1), lambda s: (s[:, 0], s[:, 1])], ids=["unbind", "index"]
)
def test_a_simulation_without_masks_needs_no_mode(split, modes):
    rate, state = torch.tensor(2.0, requires_grad=True), torch.randn(4, 2)
    for _ in range(5):
        x, v = split(state)
        state = state + 0.1 * torch.stack([v, -rate * x.sin()], -1)
    loss = state.square().mean()
    assert torch.equal(torch.autograd.grad(loss, rate, retain_graph=True)[0], slope(loss, rate))
    assert not modes


@needs_visible_hooks
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("where", [torch.where, gv.where])
@pytest.mark.cpu_only  # On an accelerator, looking at the results would be a wait.
def test_an_elementwise_repair_needs_no_mode(where, shape, modes):
    start, weight = torch.tensor([-1.0, 0, 4], requires_grad=True), torch.ones(shape, requires_grad=True)

    def loss(where, root):
        h = start
        for _ in range(5):
            h = h - 0.1 * where(h > 0, weight * root(h), 0)
        return h.sum()

    expected = torch.autograd.grad(loss(torch.where, lambda h: h.where(h > 0, 1).sqrt()), [start, weight])
    torch.testing.assert_close(
        torch.autograd.grad(gv.respect_masks(loss(where, torch.sqrt)), [start, weight]), expected
    )
    assert not modes


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda r: r * torch.tensor([0.0, 1]), [0, 0.25]),
        (lambda r: torch.tensor([0.0, 1]) * r, [0, 0.25]),
        (lambda r: r / torch.tensor([INF, 1]), [0, 0.25]),
        (lambda r: r * 0, [0.0, 0]),
        (lambda r: r**0, [0.0, 0]),
        (lambda r: torch.ones(2).add(r, alpha=0), [0.0, 0]),
        (lambda r: r.div(2, rounding_mode="floor"), [0.0, 0]),
        (lambda r: r.unbind()[1], [0, 0.25]),
        (lambda r: r[1] + r[1], [0, 0.5]),
        (lambda r: r * (r + torch.tensor([-INF, 0])).softmax(0), [0, 0.25]),
    ],
)
def test_a_node_of_an_ordinary_kind_may_make_a_mask(program, expected):
    x = roots()
    assert_same(slope(program(x.sqrt()).sum(), x), expected)


@pytest.mark.parametrize("is_masked_first", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_a_wholly_used_gradient_ends_the_mask_of_one_that_it_is_added_to(is_masked_first, inference):
    """In inference mode the engine adds in place, and no version counter shows it."""
    x = roots()
    root = x.sqrt()
    terms = [lambda: root.square().sum(), lambda: (root * torch.tensor([0.0, 1])).sum()]
    loss = gv.respect_masks(sum(term() for term in terms[:: 1 if is_masked_first else -1]))
    with torch.inference_mode(inference):
        torch.set_grad_enabled(not inference)
        assert_same(torch.autograd.grad(loss, x)[0], [NAN, 1.25])


def test_an_accidental_zero_beside_a_mask_is_used():
    x = torch.tensor([0.0, 0.0, 4.0], requires_grad=True)
    chosen = torch.where(torch.tensor([False, True, True]), x.sqrt().square(), 0)
    assert_same(slope(chosen.sum(), x), [0, NAN, 1])


@pytest.mark.parametrize("is_outside_first", [False, True])
def test_a_use_outside_the_masks_counts_even_if_its_gradient_is_zero(is_outside_first):
    x = roots()
    root = x.sqrt()
    terms = [lambda: gv.where(x > 0, root, 0).sum(), lambda: root.square().sum()]
    loss = sum(term() for term in terms[:: 1 if is_outside_first else -1])
    with contextlib.nullcontext() if is_outside_first else pytest.warns(RuntimeWarning, match="another use"):
        assert_same(torch.autograd.grad(loss, x)[0], [NAN, 1.25])


def test_a_lost_mask_is_reported_beyond_nodes_that_need_no_hook():
    x = roots()
    y = (2 * x.sqrt().sin() + 1).neg()
    y.register_hook(torch.clone)
    with pytest.warns(RuntimeWarning, match="a tensor hook"):
        assert slope(y[1], x)[0].isnan()


def test_a_hook_on_a_node_sees_its_repaired_result_once():
    x, seen = roots(), []
    root = x.sqrt()
    root.grad_fn.register_hook(lambda results, _: seen.append(results[0].tolist()))
    slope(torch.where(x > 0, root, 0).sum(), x)
    assert seen == [[0, 0.25]]


def test_saved_tensors_are_unpacked_no_more_often_than_without_masks():
    def unpacked(wrap):
        x, calls = roots(), []
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda kept: calls.append(None) or kept):
            loss = torch.where(x < 9, (x.sqrt() * torch.tensor([0.0, 1]) * 2).clamp(max=5), 0).sum()
        return torch.autograd.grad(wrap(loss), x)[0], len(calls)

    found, count = unpacked(gv.respect_masks)
    assert found.tolist() == [0, 0.5] and count == unpacked(lambda loss: loss)[1]


def test_a_constant_in_a_checkpoint_is_a_mask():
    x = roots()
    y = checkpoint(lambda x: x.sqrt() * torch.tensor([0.0, 1]), x, use_reentrant=False)
    assert slope(y.sum(), x).tolist() == [0, 0.25]


def test_a_second_run_sums_and_casts_as_the_first_does():
    x = torch.tensor([[0.0], [4.0]], dtype=torch.float16, requires_grad=True)
    found = slope((x.sqrt() * torch.tensor([[0.0, 0], [1, 2]], dtype=torch.float64)).sum(), x)
    assert found.dtype == torch.float16 and found.tolist() == [[0], [0.75]]


def test_a_pass_does_not_walk_the_part_of_the_graph_that_it_leaves_out():
    first = y = roots().sin()
    for _ in range(5):
        y = -y
    assert slope((2 * y).sum(), y).tolist() == [2, 2]
    assert not first.grad_fn.metadata


def test_a_freed_graph_gives_the_usual_error():
    x = roots()
    loss = (x.sin() * torch.ones(2)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        slope(loss, x)


def test_a_masked_lazy_conjugate_keeps_its_mask_when_it_is_added_to():
    x = roots()
    z = x.sqrt() * (1 + 1j)
    assert slope(torch.where(x > 0, (z.conj() * z).real, 0).sum(), x).tolist() == [0, 2]


def test_a_relu_masks_a_small_tensor():
    x = roots()
    assert slope((x.sqrt() - 1).relu().sum(), x).tolist() == [0, 0.25]


def test_a_product_with_lazy_zeros_in_a_second_order_pass():
    x = torch.tensor([1.0, 4.0, 2.0], requires_grad=True)
    y = (x.abs() + torch.tensor([-INF, 0, 0])).logsumexp(0)
    found, expected = (
        torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0][1:].square().sum(), x)
        for loss in (gv.respect_masks(y), x[1:].logsumexp(0))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("padding", [1.0, NAN])
def test_large_layers_pass_on_the_masks_of_their_rows(padding):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    x, real = torch.ones(200, 64, requires_grad=True), torch.arange(200) % 2 == 0
    inputs = [x, *layers.parameters()]
    padded = (x * real[:, None]).sqrt() + torch.where(real, 0, padding)[:, None]
    found = torch.autograd.grad(gv.respect_masks(layers(padded)[real].sum()), inputs)
    torch.testing.assert_close(
        found, torch.autograd.grad(layers(x[real].sqrt()).sum(), inputs), rtol=1e-4, atol=1e-4
    )


def test_the_rows_that_a_sparse_variable_never_reads_are_unused():
    x = roots()
    matrix = torch.tensor([[0.0, 2.0]]).to_sparse().requires_grad_()
    assert slope(torch.mm(matrix, x.sqrt()[:, None]).sum(), x).tolist() == [0, 0.5]


@needs_visible_hooks
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_transformer_with_finite_values_needs_no_masks(dropout, modes):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout, batch_first=True)
    real = torch.arange(80) < torch.tensor([[80], [50], [60], [70]])
    loss = layer(torch.randn(4, 80, 32), src_key_padding_mask=~real)[real].sin().sum()
    expected = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
    assert all(
        map(torch.equal, torch.autograd.grad(gv.respect_masks(loss), list(layer.parameters())), expected)
    )
    assert all("Attention" in name or "NativeDropout" in name for name in modes)


@pytest.mark.parametrize(
    "layer",
    [
        lambda w: w * torch.tensor([INF, 1]),
        lambda w: torch.stack([w[0] * INF, w[1]]),
        lambda w: torch.stack([w[0].add(w[0], alpha=INF), w[1]]),
        lambda w: w / torch.tensor([0.0, 1]),
        lambda w: torch.stack([w[0] / 0, w[1]]),
        lambda w: (w * torch.tensor([200.0, 1])).exp(),
        lambda w: F.gelu(w + torch.tensor([1e30, 0]), approximate="tanh"),
        lambda w: (torch.tensor([[NAN, 1], [1, 1]]).T.contiguous().T @ w[:, None].expand(2, 2))[:, 0],
        lambda w: F.layer_norm(w + torch.tensor([[0.0, 0], [0, 1]]), (2,), eps=0)[:, 0],
    ],
)
def test_a_slope_that_is_not_finite_is_found_far_upstream(layer):
    w = torch.ones(2, requires_grad=True)
    loss = layer(w).relu().clone().neg()[1]
    assert not torch.autograd.grad(loss, w, retain_graph=True)[0].isfinite().all()
    assert slope(loss, w).isfinite().all()


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize("bad_slope", [torch.sqrt, lambda y: y * 1e30 * 1e30])
def test_a_constant_zero_stops_an_infinity_among_finite_slopes(bad_slope, size):
    w = torch.ones(size, requires_grad=True)
    assert not slope(bad_slope(w.sin() * torch.zeros(size)).sum(), w).any()


def test_a_gradient_keeps_its_mask_if_only_one_of_its_two_receivers_needs_it():
    x = roots()
    root = x.sqrt()
    assert slope((root + torch.ones(2, 2).mv(x))[1], x).tolist() == [1, 1.25]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_weight_whose_memory_is_freed_between_the_passes_is_not_read(requires_grad):
    x, weight = roots(), torch.ones(2, requires_grad=requires_grad)
    y = x * weight

    def gather(_):
        weight.untyped_storage().resize_(8)
        weight.data.fill_(2)

    y.register_hook(gather)
    weight.untyped_storage().resize_(0)
    assert slope((y + 1)[1], x).tolist() == [0, 2]
