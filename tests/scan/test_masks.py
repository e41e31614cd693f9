"""Masks through a scan inside torch.compile, and `gv.where` and `gv.branch` inside a compiled step."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve.scanning.compiled import function
from tests.scan.oracle import clip_norm, doubles, loop, lstm_case, without_inductor

pytestmark = [pytest.mark.needs("float64"), pytest.mark.heavy]


@pytest.fixture(autouse=True)
def fresh_compiler(device):
    if device.type not in ("cpu", "cuda"):
        pytest.skip("Dynamo cannot trace the stand-in device")
    yield
    torch.compiler.reset()


@pytest.fixture
def replays():
    """Counts the backward passes that fall back on the plain loop."""
    with mock.patch.object(function._Call, "replay", autospec=True, side_effect=function._Call.replay) as spy:
        yield spy


def ours(run, backend="gradvalve_eager", **options):
    return torch.compile(run, backend=backend, fullgraph=True, **options)


def with_last_sample(xs, value):
    return torch.cat([xs[:, :-1], torch.full_like(xs[:, -1:], value)], 1)


@pytest.mark.parametrize(
    ("backend", "options"),
    [("gradvalve_eager", {"checkpoint": 2, "reverse": True, "truncate": 3}), ("gradvalve", {})],
)
def test_an_unused_sample_adds_nothing_and_a_finite_run_keeps_the_compiled_loop(backend, options, replays):
    cell, init, xs, _ = lstm_case(5, batch=3)
    before, record = nn.Linear(3, 3).double(), gv.Record()
    xs, init = xs.detach(), tuple(x.detach() for x in init)
    weights = [*cell.parameters(), *before.parameters()]

    def loss(xs):
        ys = gv.scan(cell, init, before(xs), state_grad=[record, gv.ClipNorm(0.5)], **options)[1]
        return ys[:, :2].square().sum()

    ys = loop(cell, (init[0][:2], init[1][:2]), before(xs[:, :2]), state_grad=clip_norm(0.5), **options)[1]
    expected, compiled = torch.autograd.grad(ys.square().sum(), weights), ours(loss, backend)
    with without_inductor():
        assert_close(torch.autograd.grad(compiled(xs), weights), expected)
        assert not replays.called
        assert_close(torch.autograd.grad(compiled(with_last_sample(xs, torch.nan)), weights), expected)
        assert_close(*record.norms.chunk(2))  # The pass that was given up has left no rows.
        assert (
            torch.autograd.grad(compiled(with_last_sample(xs, torch.nan).flip(1)), weights)[0].isnan().any()
        )


def test_masks_come_from_outside_the_region_and_go_on_to_what_lies_before_it():
    weight, xs, init = doubles(3, 3), doubles(4, 3, 3), doubles(3, 3)
    reset = torch.tensor([[False] * 3, [False] * 3, [True, False, True], [False] * 3])

    def step(h, x):
        h = (h @ weight + x).tanh()
        return h, h

    def gradients(run):
        last, ys = run(with_last_sample(xs.exp(), -1).sqrt())
        return torch.autograd.grad(gv.respect_masks(last[0].sum() + ys[:3, :2].sum()), [weight, xs, init])

    def run(xs):
        return gv.scan(step, init, xs, reset=reset)

    found = gradients(ours(run, dynamic=True))
    assert all(x.isfinite().all() for x in found)
    assert_close(found, gradients(run))


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_finite_scan_hands_its_masks_to_an_infinite_slope_before_it(is_inside):
    weight, xs = doubles(3, 3), with_last_sample(doubles(4, 3, 3).exp(), 0).detach().requires_grad_()

    def loss(xs, scan=gv.scan):
        xs = xs.sqrt() if is_inside else xs
        return scan(lambda h, x: ((h @ weight + x).tanh(), None), torch.zeros_like(xs[0]), xs)[0][:2].sum()

    found = torch.autograd.grad(ours(loss)(xs if is_inside else xs.sqrt()), [weight, xs])
    expected = torch.autograd.grad(loss(xs[:, :2] if is_inside else xs[:, :2].sqrt(), loop), [weight, xs])
    assert_close(found, expected)


def test_two_scans_in_a_checkpoint_with_dropout_and_nan_after_each_end():
    weight, xs, lengths = doubles(3, 3), doubles(5, 3, 3), torch.tensor([5, 3, 1])
    is_real = (torch.arange(5)[:, None] < lengths)[..., None]

    def step(h, x):
        h = (h @ weight + nn.functional.dropout(x, 0.3)).tanh()
        return h, h

    def loss(xs):
        for _ in range(2):
            xs = gv.scan(step, torch.zeros_like(xs[0]), xs)[1]
        return torch.where(is_real, xs, 0).sum()

    def gradients(run, padding):
        torch.manual_seed(1)
        return torch.autograd.grad(
            checkpoint(run, torch.where(is_real, xs, padding), use_reentrant=False), [weight, xs]
        )

    assert_close(gradients(ours(loss), torch.nan), gradients(loss, 0.0))


def test_a_rule_that_hides_a_nan_does_not_hide_the_need_for_masks():
    init = torch.tensor([0.0, 4.0], dtype=torch.float64, requires_grad=True)

    def loss(init):
        last, ys = gv.scan(lambda h, _: (2 * h, h.sqrt()), init, length=3, state_grad=gv.NanToNum())
        return last.sum() + ys[:, 1].sum()

    init = nn.Parameter(init)
    assert torch.autograd.grad(ours(loss)(init), init)[0][0] == 8


ROOTS = {
    "torch.where": lambda z, w: torch.where(z > 0, w * z.sqrt(), z),
    "gv.where": lambda z, w: gv.where(z > 0, w * z.sqrt(), z),
    "captured": lambda z, w: gv.branch(z > 0, lambda z: w * z.sqrt(), lambda z: z, z),
    "operand": lambda z, w: gv.branch(z > 0, lambda z, w: w * z.sqrt(), lambda z, w: z, z, w),
    "mixing": lambda z, w: gv.branch(
        z > 0, lambda z, w: w * z.sqrt() + 0 * z.roll(1, 0), lambda z, w: z, z, w
    ),
}


def rooted(kind, **options):
    """A loss whose step takes a root where it can, its sources, and their gradients."""
    torch.manual_seed(0)
    weight, xs = nn.Parameter(doubles(3).exp()), doubles(4, 2, 3)

    def loss(root=ROOTS[kind], scan=gv.scan):
        return scan(lambda h, x: (root(0.5 * h + x, weight), None), torch.zeros_like(xs[0]), xs, **options)[
            0
        ].sum()

    safe = loss(lambda z, w: torch.where(z > 0, w * z.abs().sqrt(), z), loop)
    return loss, [weight, xs], torch.autograd.grad(safe, [weight, xs])


@pytest.mark.filterwarnings("error:.*gv.branch", "error:gradvalve")
@pytest.mark.parametrize("kind", ["torch.where", "gv.where", "captured", "mixing"])
def test_a_mask_inside_the_step_under_our_backend(kind):
    loss, sources, expected = rooted(kind)
    assert_close(torch.autograd.grad(ours(loss)(), sources), expected)


def test_where_in_a_compiled_step_is_refused_with_advice_that_works():
    with without_inductor():
        with pytest.raises(RuntimeError, match=r"torch\.where there and wrap the loss in gv\.respect_masks"):
            rooted("gv.where", compile=True)[0]()
        for kind, wrap in (("torch.where", gv.respect_masks), ("operand", torch.clone)):
            loss, sources, expected = rooted(kind, compile=True)
            assert_close(torch.autograd.grad(wrap(loss()), sources), expected)


def test_a_branch_that_captures_a_weight_in_a_compiled_step_warns():
    loss, sources, expected = rooted("captured", compile=True)
    with without_inductor():
        with pytest.warns(RuntimeWarning, match="pass the weight as an operand"):
            total = loss()
        assert_close(torch.autograd.grad(gv.respect_masks(total), sources), expected)


def test_a_scan_under_another_backend_warns_that_masks_do_not_pass():
    loss, sources, _ = rooted("torch.where")
    with pytest.warns(RuntimeWarning, match='backend="gradvalve"'):
        torch.autograd.grad(gv.respect_masks(ours(loss, "aot_eager")()), sources)
