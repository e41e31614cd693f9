"""The time loop that accelerators run, against backpropagation written out by hand. It can run on a CPU too."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels.reference import recurrent as reference

from . import oracle
from .cases import KINDS, Case, assert_close, assert_same, make, widest
from .rule_lists import RULES, by_hand, layer_with, lists, statistics

pytestmark = pytest.mark.usefixtures("cells")
with_fixtures = settings(
    max_examples=20, suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
)
every_kind = pytest.mark.parametrize("kind", KINDS)


def without_the_reference():
    return mock.patch.object(reference, "forward", side_effect=AssertionError("The reference kernel ran."))


def check(kind, on_gates, on_state, lengths, bad=0, **options):
    """Values, gradients and the trace."""
    layer = layer_with(kind, on_gates, on_state, bidirectional=True, record=True, **options)
    case = Case(layer, lengths=lengths)
    case.grad_output[0, 0, 0] = case.grad_output[lengths[0] - 1, 0, -1] = bad
    case.grad_output[lengths[-1] // 2, -1, 1] = -bad
    with without_the_reference():
        found = case.run(layer)
    expected, directions = oracle.run(layer, case, by_hand(on_gates), by_hand(on_state))
    assert_same(found, expected)
    for place in (0, 1):
        pairs = [direction.seen[time][place] for direction in directions for time in range(max(lengths))]
        shares = [1 - raw.isclose(new, 0, 0, equal_nan=True).double().mean() for raw, new in pairs]
        expected = torch.stack([*(raw.norm() for raw, _ in pairs), *shares])
        assert_close(torch.cat(layer.trace[2 * place : 2 * place + 2]).flatten(), expected, equal_nan=True)


@with_fixtures
@given(
    kind=st.sampled_from(list(KINDS)),
    on_gates=lists,
    on_state=lists,
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    bad=st.sampled_from([0, math.nan, math.inf]),
    bias=st.booleans(),
)
def test_random_lists_match_the_hand_written_backward(kind, on_gates, on_state, lengths, bad, bias):
    check(kind, on_gates, on_state, lengths, bad, bias=bias)


@pytest.mark.parametrize("kind", ["LSTM", "projected", "GRU", "relu"])
@pytest.mark.parametrize("name", RULES)
def test_each_rule_in_both_places(kind, name):
    check(kind, [name], [name], [3, 1, 2])


@with_fixtures
@given(kind=st.sampled_from(list(KINDS)), on_gates=lists, on_state=lists, scaler=st.booleans())
def test_statistics_and_overflows_under_a_loss_scale_are_the_references(
    device, kind, on_gates, on_state, scaler
):
    ours, theirs = (layer_with(kind, on_gates, on_state) for _ in range(2))
    case = Case(ours, lengths=[3, 1, 2])
    case.grad_output[0, 2, 0] = math.inf
    with gv.loss_scale(torch.amp.GradScaler(device.type, 64.0) if scaler else 64):
        with without_the_reference():
            found = case.run(ours, scale=64)
        with kernels.forced("reference"):
            assert_same(found, case.run(theirs, scale=64))
    counts = (torch.tensor(statistics(layer), dtype=torch.float32) for layer in (ours, theirs))
    torch.testing.assert_close(*counts, rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("size", "limit"), [(2e37, 1e-20), (1e-25, 1e-26), (1e-25, 1e-20), (0, 1), (1, 0), (1, 1e300)]
)
@pytest.mark.parametrize("dim", [None, -1])
def test_a_float32_norm_neither_overflows_nor_underflows(size, limit, dim):
    layer = make("LSTM", dtype=torch.float32, state_grad=gv.ClipNorm(limit, dim=dim))
    case = Case(layer, steps=1)
    case.grad_output, case.grad_state = size * case.grad_output, [size * part for part in case.grad_state]
    expected, (direction,) = oracle.run(layer, case, state_rule=oracle.clip_norm(limit, dim=dim))
    assert_same(case.run(layer), expected)
    largest = direction.seen[0][1][0].norm(dim=dim).max().item()
    assert layer.state_grad.stats.norm == pytest.approx(largest, rel=1e-5, abs=0)
    assert layer.state_grad.stats.acted == (largest > limit)


@every_kind
def test_rules_that_do_not_act_change_no_bit(kind):
    layer = make(kind, dtype=torch.float32, record=True)
    case = Case(layer)
    plain = case.run(layer)
    layer.gate_grad = layer.state_grad = [gv.NanToNum(), gv.ClipValue(1e300), gv.Scale(1), gv.ClipNorm(1e6)]
    assert all(torch.equal(value, plain[name]) for name, value in case.run(layer).items())
    assert not any(rule.stats.acted for rule in layer.gate_grad)


@every_kind
@pytest.mark.parametrize("result", range(2))
def test_an_unused_result_and_frozen_weights(kind, result):
    layer = layer_with(kind, ["value"], ["norm"])
    case = Case(layer, lengths=[2, 3])
    arriving = [case.grad_output, *case.grad_state]
    for gradient in arriving[:result] + arriving[result + 1 :]:
        gradient.zero_()
    layer.requires_grad_(False).weight_hh_l0.requires_grad_()
    case.forward(layer, case.x, case.state)[result].backward(arriving[result])
    expected = oracle.run(layer, case, by_hand(["value"]), by_hand(["norm"]))[0]["weight_hh_l0"]
    assert_close(layer.weight_hh_l0.grad, expected)


@every_kind
def test_a_pass_changes_nothing_that_it_was_given_or_has_saved(kind):
    layer = layer_with(kind, ["value"], ["norm"])
    case = Case(layer, steps=1)
    before, arriving = copy.deepcopy(vars(case)), [case.grad_output, *case.grad_state]
    results, weights = case.forward(layer, case.x, case.state), list(layer.parameters())
    first = torch.autograd.grad(results, weights, arriving, retain_graph=True)
    for result in results:
        result.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(results, weights, arriving), first, rtol=0, atol=0)
    torch.testing.assert_close(vars(case), before, rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_padding_needs_no_replay(kind, mode):
    layer = layer_with(kind, ["value"], ["sample"])
    x = Case(layer, steps=3).x
    expected = torch.autograd.grad(layer(x[:2])[0].sum(), list(layer.parameters()))
    x[2] = math.nan
    with without_the_reference(), mode():
        found = torch.autograd.grad(gv.respect_masks(layer(x)[0][:2].sum()), list(layer.parameters()))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("context", ["autocast", "selective checkpoint", "compiled"])
def test_it_runs_under(context, device):
    layer = layer_with("LSTM", ["value"], ["norm"], dtype=torch.float32)

    def checkpointed(*arguments):
        contexts = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        return checkpoint(layer, *arguments, use_reentrant=False, context_fn=lambda: contexts)

    case, call, during_backward = Case(layer, steps=2), layer, contextlib.nullcontext
    if context == "autocast":
        during_backward = lambda: torch.autocast(device.type, torch.float16)  # noqa: E731
    else:
        torch.compiler.reset()
        call = (
            torch.compile(layer, fullgraph=True, backend="aot_eager")
            if context == "compiled"
            else checkpointed
        )
    with without_the_reference():
        found = case.run(layer, call, during_backward=during_backward)
    assert_same(found, oracle.run(layer, case, by_hand(["value"]), by_hand(["norm"]))[0])


@pytest.mark.parametrize("name", ["weight_hh_l0", "bias_hh_l0", "weight_peephole_l0"])
def test_a_weight_that_would_broadcast_is_an_error(name):
    layer = make("peephole")
    getattr(layer, name).data = getattr(layer, name).data[..., :1]
    with pytest.raises(RuntimeError, match="to have shape"):
        layer(torch.ones(2, 4, dtype=widest()))
