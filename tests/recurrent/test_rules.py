"""Rules at every step, against backpropagation written out by hand."""

import math

import pytest
import torch

import gradvalve as gv
from gradvalve import kernels
from gradvalve.engine import scaling

from . import oracle
from .cases import KINDS, Case, assert_close, assert_same, make, pack, widest

STATE_RULES = {
    "value": (lambda: gv.ClipValue(-0.2, 0.1), oracle.clip_value(-0.2, 0.1)),
    "norm": (lambda: gv.ClipNorm(0.7), oracle.clip_norm(0.7)),
    "sample": (lambda: gv.ClipNorm(0.3, dim=-1), oracle.clip_norm(0.3, dim=-1)),
    "tensor": (lambda: gv.ClipNorm(1, ord=1, per_tensor=True), oracle.clip_norm(1, 1, per_tensor=True)),
    "ord 3": (lambda: gv.ClipNorm(0.2, ord=3, dim=1, per_tensor=True), oracle.clip_norm(0.2, 3, 1, True)),
    "largest": (lambda: gv.ClipNorm(torch.tensor(0.25), ord=math.inf), oracle.clip_norm(0.25, math.inf)),
}
GATE_CLIP = oracle.clip_value(-0.1, 0.1)
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize("state", STATE_RULES)
@pytest.mark.parametrize("lengths", [None, [2, 6, 1, 4]])
def test_clips_match_the_hand_written_backward(kernel, kind, state, lengths):
    rule, by_hand = STATE_RULES[state]
    limit = 1.0 if kind in ("tanh", "relu") else 0.1
    layer = make(kind, num_layers=2, bidirectional=True, gate_grad=gv.ClipValue(limit), state_grad=rule())
    case = Case(layer, lengths=lengths)
    assert_same(case.run(layer), oracle.run(layer, case, oracle.clip_value(-limit, limit), by_hand)[0])
    assert layer.gate_grad.stats.acted > 0
    assert layer.state_grad.stats.acted > 0


@pytest.mark.cpu_only
@every_kind
@pytest.mark.parametrize("state", STATE_RULES)
def test_those_clips_run_in_the_native_loop(native_calls, kind, state):
    layer = make(kind, bidirectional=True, gate_grad=gv.ClipValue(0.1), state_grad=STATE_RULES[state][0]())
    Case(layer, lengths=[3, 1]).run(layer)
    assert native_calls == ["forward", "forward", "backward", "backward"]


class Doubling(gv.ClipValue):
    def apply(self, tensors, context):
        return [2 * tensor for tensor in super().apply(tensors, context)]


@every_kind
@pytest.mark.parametrize(
    ("rule", "by_hand"),
    [
        (gv.ClipRMS(1e9), oracle.unchanged),
        (gv.ClipNorm(0.2, dim=0, per_tensor=True), oracle.clip_norm(0.2, dim=0, per_tensor=True)),
        (gv.each(torch.tanh), lambda *tensors: [tensor.tanh() for tensor in tensors]),
        ([gv.Scale(3), gv.each(torch.sin)], lambda *tensors: [(3 * t).sin() for t in tensors]),
        (Doubling(0.1), lambda *tensors: [2 * tensor.clamp(-0.1, 0.1) for tensor in tensors]),
    ],
)
def test_any_other_rule_runs_at_each_step(kind, rule, by_hand):
    layer = make(kind, bidirectional=True, gate_grad=rule, state_grad=rule)
    case = Case(layer, lengths=[4, 2, 5])
    assert_same(case.run(layer), oracle.run(layer, case, by_hand, by_hand)[0])


@pytest.mark.parametrize(("kind", "gates"), [("peephole", 20), ("GRU", 15), ("tanh", 5)])
def test_a_function_sees_the_live_rows_of_every_step(kind, gates):
    seen = []

    def look(gradient):
        seen.append(
            gradient.shape if isinstance(gradient, torch.Tensor) else tuple(g.shape for g in gradient)
        )
        return gradient

    packed = pack([torch.ones(n, 4, dtype=widest()) for n in (3, 1)])
    make(kind, gate_grad=look, state_grad=look)(packed)[0].data.sum().backward()
    assert seen[::2] == [(1, gates), (1, gates), (2, gates)]
    assert seen[1::2] == [((n, 5), (n, 5)) if kind == "peephole" else (n, 5) for n in (1, 1, 2)]


def test_the_first_step_is_normed_jointly_even_if_only_h0_wants_a_gradient(kernel):
    layer = make("LSTM", state_grad=gv.ClipNorm(0.1)).requires_grad_(False)
    case = Case(layer)
    h0 = case.state[0].clone().requires_grad_()
    torch.autograd.backward(
        case.forward(layer, case.x, [h0, case.state[1]]), [case.grad_output, *case.grad_state]
    )
    assert_close(h0.grad, oracle.run(layer, case, state_rule=oracle.clip_norm(0.1))[0]["grad h"])


def test_a_hook_on_the_output_does_not_stop_an_explosion_and_gate_grad_does():
    stock = torch.nn.RNN(1, 4, dtype=widest(), bias=False)
    stock.weight_hh_l0.data.copy_(1.3 * torch.eye(4))
    ours = gv.nn.RNN(1, 4, dtype=widest(), bias=False, gate_grad=gv.ClipValue(10))
    ours.load_state_dict(stock.state_dict())
    x = torch.zeros(200, 1, 1, dtype=widest(), requires_grad=True)
    assert torch.autograd.grad(gv.hook(gv.ClipValue(10), stock(x)[0]).sum(), x)[0].abs().max() > 1e15
    assert torch.autograd.grad(ours(x)[0].sum(), x)[0].abs().max() <= 10 * ours.weight_ih_l0.abs().sum()


@every_kind
@pytest.mark.parametrize("state", ["value", "norm", "sample"])
@pytest.mark.parametrize("where", ["x", "grad_output"])
def test_nan_reaches_what_it_should_and_no_more(kernel, kind, state, where):
    rule, by_hand = STATE_RULES[state]
    layer = make(kind, gate_grad=gv.ClipValue(0.1), state_grad=rule())
    case = Case(layer)
    getattr(case, where)[3, 1, 0] = math.nan
    found = case.run(layer)
    assert_same(found, oracle.run(layer, case, GATE_CLIP, by_hand)[0])
    assert found["grad x"][:, 0].isfinite().all()


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh"])
def test_an_infinite_derivative_goes_to_the_bound(kernel, kind):
    layer = make(kind, gate_grad=gv.ClipValue(0.1), state_grad=gv.ClipValue(-0.2, 0.1))
    case = Case(layer)
    case.grad_output[3, 1, 0] = math.inf
    found = case.run(layer)
    assert_same(found, oracle.run(layer, case, GATE_CLIP, STATE_RULES["value"][1])[0])
    assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize("kind", ["peephole", "GRU"])
def test_an_infinite_derivative_that_no_rule_stops_is_not_made_nan(kernel, kind):
    layer = make(kind, gate_grad=gv.Scale(2))
    case = Case(layer, steps=1)
    case.grad_output[0, 1, 0] = math.inf
    found = case.run(layer)
    assert_same(found, oracle.run(layer, case, lambda raw: [2 * raw])[0])
    assert found["weight_hh_l0"].isinf().any()


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e30), pytest.param(torch.float64, 1e200, marks=pytest.mark.needs("float64"))],
)
def test_a_huge_state_norm_does_not_overflow(kernel, dtype, size):
    layer = make("GRU", dtype=dtype, state_grad=gv.ClipNorm(1e-3))
    found = Case(layer).run(layer, scale=size)
    assert (found["grad h"].cpu().double() * size).norm().item() == pytest.approx(1e-3, rel=1e-3)


@every_kind
def test_a_clip_that_is_never_reached_changes_no_bit(kind):
    layer = make(
        kind, dtype=torch.float32, record=True
    )  # Or PyTorch's kernel may run, which rounds otherwise.
    case = Case(layer)
    plain = case.run(layer)
    layer.gate_grad, layer.state_grad, layer.record = gv.ClipValue(1e6), gv.ClipNorm(1e6), False
    assert all(torch.equal(value, plain[name]) for name, value in case.run(layer).items())
    assert layer.gate_grad.stats.acted == layer.state_grad.stats.acted == 0


@every_kind
@pytest.mark.parametrize("state", ["value", "norm", "sample", "tensor"])
def test_the_trace_and_the_stats_tell_what_happened_at_each_step(kernel, kind, state):
    rule, by_hand = STATE_RULES[state]
    layer = make(
        kind, num_layers=2, bidirectional=True, gate_grad=gv.ClipValue(0.4), state_grad=rule(), record=True
    )
    case = Case(layer, lengths=[2, 6, 4])
    assert layer.trace is None
    case.run(layer)
    _, directions = oracle.run(layer, case, oracle.clip_value(-0.4, 0.4), by_hand)
    for place, used in enumerate([layer.gate_grad, layer.state_grad]):
        pairs = [direction.seen[t][place] for direction in directions for t in range(6)]
        norms = torch.stack([raw.norm() for raw, _ in pairs]).view(4, 6)
        shares = torch.stack([(raw != clipped).double().mean() for raw, clipped in pairs]).view(4, 6)
        assert_close(torch.stack(layer.trace[2 * place : 2 * place + 2]), torch.stack([norms, shares]))
        assert (used.stats.calls, used.stats.acted) == (24, shares.count_nonzero())


@pytest.mark.parametrize("state", STATE_RULES)
def test_both_kernels_report_the_same_last_norm(state):
    norms = []
    for name in ("cpu", "reference"):
        torch.manual_seed(0)
        layer = make("LSTM", gate_grad=gv.ClipValue(0.1), state_grad=STATE_RULES[state][0]())
        with kernels.forced(name), gv.loss_scale(8):
            Case(layer).run(layer, scale=8)
        norms.append([layer.gate_grad.stats.norm, layer.state_grad.stats.norm])
    assert norms[0] == pytest.approx(norms[1])


def test_recording_needs_no_rule_and_follows_the_last_pass(kernel):
    layer = make("GRU", record=True)
    Case(layer, steps=4).run(layer)
    first = layer.trace
    Case(layer, steps=7).run(layer)
    assert (first.gate_norm.shape, layer.trace.gate_norm.shape) == ((1, 4), (1, 7))
    assert layer.trace.state_norm.all()
    assert not layer.trace.gate_clipped.any()
    layer.record = False
    assert layer.trace is None


@every_kind
def test_limits_apply_to_the_true_gradient_of_a_scaled_loss(kernel, kind):
    layer = make(kind, gate_grad=gv.ClipValue(0.1), state_grad=gv.ClipNorm(0.7), record=True)
    case = Case(layer)
    expected, trace = case.run(layer), layer.trace
    with gv.loss_scale(1000):
        assert_same(case.run(layer, scale=1000), expected)
    torch.testing.assert_close(layer.trace, trace)


@pytest.mark.parametrize("kind", ["peephole", "GRU"])
def test_an_overflow_still_makes_the_scaler_skip(kernel, kind, device):
    layer = make(kind, dtype=torch.float32, gate_grad=gv.ClipValue(0.1), state_grad=gv.ClipValue(0.1))
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler(device.type, 2.0**16)
    before = layer.weight_hh_l0.clone()
    with gv.loss_scale(scaler), torch.autocast(device.type, torch.float16):
        loss = layer(torch.randn(5, 2, 4))[0].half().float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    assert torch.equal(layer.weight_hh_l0, before)


def test_float16_with_no_declared_scale_warns(kernel, monkeypatch):
    monkeypatch.setattr(scaling._process, "warned", False)
    output, _ = make("LSTM", dtype=torch.float16, gate_grad=gv.ClipValue(1))(
        torch.ones(2, 4, dtype=torch.float16)
    )
    with pytest.warns(RuntimeWarning, match="no loss scale"):
        output.sum().backward()


def test_a_tensor_limit_can_change_between_steps(kernel):
    limit = torch.tensor(1.0, dtype=widest())
    layer = make("LSTM", gate_grad=gv.ClipValue(limit))
    case = Case(layer)
    case.run(layer)
    limit.fill_(0.1)
    assert_same(case.run(layer), oracle.run(layer, case, GATE_CLIP)[0])
    if limit.is_cpu:  # Elsewhere it is a device-side assertion, after which CUDA runs nothing more.
        limit.fill_(-1)
        with pytest.raises(ValueError, match="zero or more"):
            case.run(layer)


@pytest.mark.parametrize(
    ("bad", "error"),
    [(10, TypeError), (gv.ClipValue, TypeError), (torch.nn.Tanh(), TypeError), (gv.AGC(), ValueError)],
)
def test_a_bad_rule_is_refused_at_once_and_changes_nothing(bad, error):
    with pytest.raises(error, match="state_grad"):
        gv.nn.GRUCell(2, 3, state_grad=bad)
    layer = gv.nn.LSTM(2, 3, gate_grad=(good := gv.ClipValue(1)))
    with pytest.raises(error, match="gate_grad"):
        layer.gate_grad = bad
    assert layer.gate_grad is good


@pytest.mark.parametrize("kind", ["LSTM", "peephole", "GRU", "tanh", "relu"])
def test_a_loop_over_a_cell_is_the_layer(kernel, kind):
    name, options = KINDS[kind]
    rules = {"gate_grad": gv.ClipValue(0.1), "state_grad": gv.ClipNorm(0.3, dim=-1)}
    layer, cell = make(kind), getattr(gv.nn, f"{name}Cell")(4, 5, dtype=widest(), **options, **rules)
    for key, parameter in layer.named_parameters():
        setattr(cell, key.removesuffix("_l0"), parameter)

    def loop(x, hx):
        state, outputs = (hx[0][0], hx[1][0]) if name == "LSTM" else hx[0], []
        for row in x:
            state = cell(row, state)
            outputs.append(state[0] if name == "LSTM" else state)
        return torch.stack(outputs), (state[0][None], state[1][None]) if name == "LSTM" else state[None]

    case = Case(layer)
    assert_same(case.run(layer, loop), oracle.run(layer, case, GATE_CLIP, STATE_RULES["sample"][1])[0])
