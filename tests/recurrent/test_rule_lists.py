"""Lists of element-wise rules and ClipNorm, on the gates and on the state, inside the C++ time loop."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels.cpu import recurrent

from . import oracle
from .cases import KINDS, Case, assert_same, make, threads
from .rule_lists import by_hand, layer_with, lists, statistics

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    "grid",
    [
        (1, 1),
        pytest.param((2, 1), marks=pytest.mark.heavy),
        pytest.param((1, 2), marks=pytest.mark.heavy),
        (2, 3),
    ],
)
@given(
    kind=st.sampled_from(list(KINDS)),
    on_gates=lists,
    on_state=lists,
    bad=st.sampled_from([0, math.nan, math.inf]),
)
def test_random_lists_match_the_hand_written_backward_and_count_as_the_reference(
    grid, kind, on_gates, on_state, bad
):
    ours, reference = (
        layer_with(kind, on_gates, on_state, bidirectional=True, record=True) for _ in range(2)
    )
    case = Case(ours, lengths=[1, 6, 4, 4, 5])
    case.grad_output[3, 1, 0] = bad
    with pytest.MonkeyPatch.context() as patch, kernels.forced("cpu"), threads(2):
        patch.setattr(recurrent, "_grid", lambda threads, *sizes: grid if threads > 1 else (1, 1))
        patch.setattr("gradvalve.kernels.reference.recurrent.forward", None)
        found = case.run(ours)
    expected, directions = oracle.run(ours, case, by_hand(on_gates), by_hand(on_state))
    assert_same(found, expected)
    for place, shares in enumerate((ours.trace.gate_clipped, ours.trace.state_clipped)):
        pairs = (directions[0].seen[time][place] for time in range(6))
        changed = [1 - raw.isclose(new, 0, 0, equal_nan=True).double().mean() for raw, new in pairs]
        torch.testing.assert_close(shares[0], torch.stack(changed))
    with kernels.forced("reference"):
        case.run(reference)
    counts = [torch.tensor(statistics(layer)).view(-1, 3)[:, :2] for layer in (ours, reference)]
    torch.testing.assert_close(*counts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scaler", [False, True])
def test_a_list_acts_on_the_true_gradient_and_a_scaler_still_sees_an_overflow(native_calls, dtype, scaler):
    names = ["nan", "scale", "sample", "value"]
    ours, reference = (layer_with("LSTM", names, names[::-1], dtype=dtype) for _ in range(2))
    case, results = Case(ours), []
    case.grad_output[3, 1, 0] = math.inf
    for layer, kernel in ((ours, "cpu"), (reference, "reference")):
        with kernels.forced(kernel), gv.loss_scale(torch.amp.GradScaler("cpu", 64.0) if scaler else 64):
            results.append(case.run(layer, scale=64))
    assert native_calls == ["forward", "backward"]
    assert results[0]["weight_ih_l0"].isfinite().all() != scaler
    assert_same(*results)
    assert sum(statistics(ours), []) == pytest.approx(sum(statistics(reference), []), rel=1e-4, nan_ok=True)  # noqa: RUF017


@pytest.mark.parametrize("seven", [7, torch.tensor(7.0)])
def test_nan_to_num_does_not_hide_what_masks_would_have_repaired(kernel, seven):
    layer, x = make("GRU", gate_grad=[gv.NanToNum(nan=seven), gv.ClipValue(1)]), torch.randn(4, 2, 4).double()
    expected = torch.autograd.grad(layer(x[:, :1])[0].sum(), list(layer.parameters()))
    x[:, 1] = math.nan
    found = torch.autograd.grad(gv.respect_masks(layer(x)[0][:, 0].sum()), list(layer.parameters()))
    torch.testing.assert_close(found, expected)


def test_a_compiled_layer_runs_a_list_natively(native_calls):
    layer = layer_with("LSTM", ["nan", "norm"], ["scale", "value"])
    case = Case(layer)
    found = case.run(layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert_same(found, oracle.run(layer, case, by_hand(["nan", "norm"]), by_hand(["scale", "value"]))[0])
    assert native_calls == ["forward", "backward"]


def test_per_tensor_may_be_set_to_anything_false(native_calls):
    layer = layer_with("LSTM", ["norm"], ["norm"])
    case = Case(layer)
    expected = case.run(layer)
    layer.gate_grad[0].per_tensor = layer.state_grad[0].per_tensor = None
    assert_same(case.run(layer), expected)
    assert native_calls == ["forward", "backward"] * 2
