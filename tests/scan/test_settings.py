"""Beside autocast, masks, higher derivatives, torch.func, checkpointing, export and the statistics of rules."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from tests.scan.oracle import NormalisedLSTM, clip_norm, clip_value, doubles, loop, lstm_case, ways

pytestmark = pytest.mark.needs("float64")
everywhere = ways("plain", "traced", "inside aot_eager")
outside = ways("plain", "traced")


@ways("plain", "traced", "compiled", "inside aot_eager")
def test_autocast_with_a_declared_loss_scale(scan, device):
    layer, xs = torch.nn.Linear(8, 8), torch.randn(6, 4, 8)

    def step(h, x):
        return (h := (layer(h) + layer(x)).tanh()), h

    def gradients(scan, step, rule, scale):
        with torch.autocast(device.type, torch.bfloat16), gv.loss_scale(scale):
            state, ys = scan(step, torch.zeros(4, 8), xs, state_grad=rule)
        assert (state.dtype, ys.dtype) == (torch.float32, torch.bfloat16)
        return torch.autograd.grad(scale * ys.float().sum(), layer.weight)[0] / scale

    def widening(h, x):
        return (h := step(h, x)[0]).float(), h

    expected, unclipped = (gradients(loop, widening, rule, 1) for rule in (clip_value(0.2), None))
    error = (gradients(scan, step, gv.ClipValue(0.2), 1024) - expected).norm()
    assert error < 0.02 * expected.norm() and error < 0.2 * (unclipped - expected).norm()


@outside
def test_a_scaler_still_sees_an_overflow(scan, device):
    weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler(device.type, init_scale=2.0**120)
    with gv.loss_scale(scaler):
        state, _ = scan(lambda h, _: (100 * h, None), weight, length=4, state_grad=gv.ClipValue(1e3))
    scaler.scale(state.sum()).backward()
    assert weight.grad.isinf().all()


@outside
@pytest.mark.parametrize("options", [{}, {"checkpoint": 2, "reverse": True}])
def test_upstream_of_respect_masks(scan, options):
    cell, init, xs, sources = lstm_case(5, batch=3)
    padded = xs.index_fill(1, torch.tensor(2), torch.nan)
    ys = scan(cell, init, padded, state_grad=gv.ClipValue(0.5), **options)[1]
    found = torch.autograd.grad(gv.respect_masks(ys[:, :2].square().sum()), sources)
    ys = loop(cell, (init[0][:2], init[1][:2]), xs[:, :2], state_grad=clip_value(0.5), **options)[1]
    assert_close(found, torch.autograd.grad(ys.square().sum(), sources))
    ys = scan(cell, init, padded, **options)[1]
    assert torch.autograd.grad(gv.respect_masks(ys.sum()), cell.from_state.weight)[0].isnan().any()


@outside
def test_second_derivatives_with_dropout(scan):
    cell, init, xs, sources = lstm_case(4, dropout=0.3)
    reset = torch.tensor([[True, False], [False, False], [False, True], [False, False]])

    def penalty_gradients(scan):
        torch.manual_seed(1)
        state, ys = scan(cell, init, xs, reset=reset, reverse=True, checkpoint=3)
        first = torch.autograd.grad(ys.square().sum() + state[1].sum(), sources, create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), sources)

    assert_close(penalty_gradients(scan), penalty_gradients(loop))


@outside
def test_torch_func_forward_mode_and_batched_gradients(scan):
    weight, xs = doubles(3, 3), doubles(4, 5, 3)

    def loss(scan, rule, weight, xs, **options):
        return scan(lambda h, x: ((h @ weight + x).tanh(), h), xs[0], xs, state_grad=rule, **options)[1].sum()

    per_sample = torch.func.vmap(
        torch.func.grad(lambda w, x: loss(scan, gv.ClipNorm(0.5), w, x, checkpoint=2)), (None, 0)
    )
    expected = [torch.autograd.grad(loss(loop, clip_norm(0.5), weight, x), weight)[0] for x in xs]
    assert_close(per_sample(weight, xs), torch.stack(expected))
    gradient = torch.autograd.grad(loss(loop, None, weight, xs[0]), weight)[0]
    assert_close(torch.func.jacfwd(lambda w: loss(scan, None, w, xs[0]))(weight), gradient)
    seeds = torch.tensor([1.0, 2], dtype=torch.float64)
    batched = torch.autograd.grad(loss(scan, None, weight, xs[0]), weight, seeds, is_grads_batched=True)[0]
    assert_close(batched, torch.stack([gradient, 2 * gradient]))


@everywhere
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(scan, reentrant):
    cell, init, xs, _ = lstm_case(4, dropout=0.3)

    def gradient(scan, rule, wrap):
        torch.manual_seed(1)
        cell.zero_grad()
        wrap(lambda xs: scan(cell, init, xs, state_grad=rule)[1], xs).square().sum().backward()
        return cell.from_state.weight.grad

    found = gradient(scan, gv.ClipValue(0.5), lambda run, xs: checkpoint(run, xs, use_reentrant=reentrant))
    assert_close(found, gradient(loop, clip_value(0.5), lambda run, xs: run(xs)))


@everywhere
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(scan, mode):
    cell, init, xs, _ = lstm_case(4)
    with mode():
        found = scan(cell, init, xs, state_grad=gv.ClipValue(1), checkpoint=3)
    assert not found[1].requires_grad
    assert_close(found, loop(cell, init, xs))


@ways("plain", "traced", "compiled", "inside aot_eager")
def test_a_record_has_a_row_for_each_step(scan):
    cell, init, xs, _ = lstm_case(6)
    before, after, clip, seen = gv.Record(per_tensor=True), gv.Record(), gv.ClipNorm(0.5), []

    def watching(gradients):
        seen.append(torch.stack([gradient.norm() for gradient in gradients]).cpu())
        return clip_norm(0.5)(gradients)

    for run, rule in ((scan, [before, clip, after]), (loop, watching)):
        run(cell, init, xs, state_grad=rule, checkpoint=4)[1].square().sum().backward()
    assert_close(before.norms, torch.stack(seen))
    assert_close(after.norms, before.norms.norm(dim=1).clamp(max=0.5))
    assert (clip.stats.calls, clip.stats.acted) == (6, (before.norms.norm(dim=1) > 0.5).sum())


@pytest.mark.cpu_only
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_an_exported_program_keeps_the_rule(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.rule = NormalisedLSTM(), gv.ClipValue(0.1)

        def forward(self, xs):
            return gv.scan(
                self.cell, (torch.ones(2, 5), torch.ones(2, 5)), xs, state_grad=self.rule, compile=True
            )[1]

    model, xs = Model(), torch.randn(3, 2, 3, requires_grad=True)
    exported = torch.export.export(model, (xs,), strict=strict).module()
    expected = loop(model.cell, (torch.ones(2, 5), torch.ones(2, 5)), xs, state_grad=clip_value(0.1))[1]
    assert_close(*(torch.autograd.grad(ys.square().sum(), xs) for ys in (exported(xs), expected)))


@outside
def test_check_gradients_sees_through_the_rule(scan):
    cell, init, xs, _ = lstm_case(4)
    report = gv.check_gradients(
        lambda: scan(cell, init, xs, state_grad=gv.ClipValue(0.01))[1].square().sum(), cell
    )
    assert report.clean, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_share_a_kernel_and_each_backward_pass_reads_the_limit(dtype):
    weight, rule = torch.tensor([2, -3, 0.5], dtype=dtype, requires_grad=True), gv.ClipValue(1)

    def step(state, _):
        a, b = state["a"], state["b"]
        return {"a": a * weight + b.sum(0), "b": (b.t() * 2).t() - a}, None

    def last(scan, rule):
        state, _ = scan(step, {"a": weight, "b": weight.expand(2, 3)}, length=4, state_grad=rule)
        return state["a"].sum() + state["b"].sum()

    loss = last(gv.scan, rule)
    for limit in (1.0, 4.0):
        rule.limit = limit
        found = torch.autograd.grad(loss, weight, retain_graph=True)
        assert_close(found, torch.autograd.grad(last(loop, clip_value(limit)), weight))
    assert rule.stats.calls == 8
