"""The layers in a backward pass that follows masks."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve import kernels
from tests.recurrent.cases import KINDS, Case, make, widest

every_kind = pytest.mark.parametrize("kind", KINDS)
LENGTHS = [4, 6, 1]


def clipped(kind, **options):
    return make(kind, gate_grad=gv.ClipValue(0.1), state_grad=gv.ClipNorm(0.1, dim=-1), **options)


def padded(x, fill):
    valid = torch.arange(len(x))[:, None] < torch.tensor(LENGTHS)
    return x.masked_fill(~valid[..., None], fill), valid


def one_by_one(layer, x):
    return sum(layer(x[:length, i])[0].sum() for i, length in enumerate(LENGTHS))


@every_kind
@pytest.mark.parametrize("fill", [0.0, torch.nan, pytest.param(torch.inf, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_padding_is_left_out(kernel, kind, fill, create_graph):
    layer = clipped(kind, num_layers=2)
    x, valid = padded(Case(layer).x, fill)
    sources = [x.requires_grad_(), *layer.parameters()]
    found = torch.autograd.grad(
        gv.respect_masks(layer(x)[0][valid].sum()), sources, create_graph=create_graph
    )
    torch.testing.assert_close(found, torch.autograd.grad(one_by_one(layer, x), sources))


@pytest.mark.cpu_only
@every_kind
@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_padding_needs_only_the_native_kernel(native_calls, monkeypatch, kind, fill):
    monkeypatch.delattr(kernels.reference.recurrent, "forward")
    layer = clipped(kind, num_layers=2)
    x, valid = padded(Case(layer).x, fill)
    gv.respect_masks(layer(x)[0][valid].sum()).backward()
    assert native_calls == ["forward"] * 2 + ["backward"] * 2
    assert layer.gate_grad.stats.calls == 12


@every_kind
@pytest.mark.parametrize("lengths", [None, [5, 6, 2]])
@pytest.mark.parametrize("seed", range(4))
def test_masks_pass_through_to_the_input_and_the_first_state(kernel, kind, lengths, seed):
    """Every input has an infinite slope, so the finite gradients are those of the elements found unused."""
    layer = make(kind, bidirectional=seed % 2 == 1, gate_grad=gv.ClipValue(1e9))
    if kind == "relu":
        for weight in layer.parameters():
            weight.data.abs_()  # No unit is flat, which would be a finer mask.
    case, generator = (
        Case(layer, lengths=lengths),
        torch.Generator(layer.weight_ih_l0.device).manual_seed(seed),
    )
    roots = [torch.zeros_like(x, requires_grad=True) for x in (case.x, *case.state)]
    chosen = [
        torch.rand(*x.shape[:2], generator=generator) < 0.15 for x in (case.grad_output, *case.grad_state)
    ]

    def loss(function):
        x, *state = (function(root) + 1 for root in roots)
        results = case.forward(layer, x, state)
        return sum(result[mask].sum() for result, mask in zip(results, chosen, strict=True))

    found = torch.autograd.grad(gv.respect_masks(loss(torch.sqrt)), roots)
    for gradient, plain in zip(found, torch.autograd.grad(loss(lambda x: x), roots), strict=True):
        assert torch.equal(gradient.isfinite(), plain == 0)


@every_kind
def test_a_nan_in_a_used_step_stays_and_is_counted_once(kernel, kind):
    layer = clipped(kind)
    x, valid = padded(Case(layer).x, torch.nan)
    x[2, 1] = torch.nan
    gv.respect_masks(layer(x)[0][valid].sum()).backward()
    assert layer.weight_ih_l0.grad.isnan().any()
    assert layer.gate_grad.stats.calls == 6


def test_a_mask_finer_than_a_step_is_followed(kernel):
    cell = gv.nn.RNNCell(2, 3, gate_grad=gv.ClipValue(10))
    cell.bias_ih.data[2] = torch.nan
    x = torch.ones(2, requires_grad=True)
    output = cell(x)[:2]
    gv.respect_masks(output.sum()).backward()
    torch.testing.assert_close(x.grad, (1 - output.detach() ** 2) @ cell.weight_ih.detach()[:2])


def test_a_clip_that_moves_zero_makes_the_padding_count(kernel):
    layer = make("GRU", gate_grad=gv.ClipValue(0.5, 1))
    x, valid = padded(Case(layer).x, torch.nan)
    gv.respect_masks(layer(x)[0][valid].sum()).backward()
    assert layer.weight_ih_l0.grad.isnan().all()


def test_what_was_saved_serves_a_second_pass_unchanged(kernel):
    layer = clipped("LSTM")
    x, valid = padded(Case(layer).x, torch.nan)
    loss = layer(x)[0][valid].sum()
    assert (
        torch.autograd.grad(gv.respect_masks(loss), layer.weight_hh_l0, retain_graph=True)[0].isfinite().all()
    )
    assert torch.autograd.grad(loss, layer.weight_hh_l0)[0].isnan().all()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_in_a_checkpoint(kernel, use_reentrant):
    layer, front = clipped("LSTM"), torch.nn.Linear(4, 4, dtype=widest())
    x, valid = padded(Case(layer).x, torch.nan)
    weights = [*front.parameters(), *layer.parameters()]
    output = checkpoint(lambda x: layer(x)[0], front(x), use_reentrant=use_reentrant)
    gv.respect_masks(output[valid].sum()).backward()
    expected = torch.autograd.grad(one_by_one(layer, front(x.nan_to_num())), weights)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


def test_steps_that_an_added_infinity_cancels(kernel):
    layer, x = make("GRU", gate_grad=gv.ClipValue(1e9)), torch.ones(6, 3, 4, dtype=widest())
    x, valid = padded(x, 0)
    scores = layer(x.requires_grad_().sqrt())[0].sum(-1) + valid.log()
    gv.respect_masks(scores.logsumexp(0).sum()).backward()
    assert x.grad[valid].isfinite().all() and not x.grad[~valid].any()


def test_packed_input_with_a_sample_that_is_nan(kernel):
    layer = clipped("LSTM", bidirectional=True)
    x = Case(layer).x

    def loss(x, lengths):
        packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return pad_packed_sequence(layer(packed)[0])[0][:, 0].sum()

    expected = torch.autograd.grad(loss(x[:, :1], LENGTHS[:1]), list(layer.parameters()))
    x[:, 1] = torch.nan
    found = torch.autograd.grad(gv.respect_masks(loss(x, LENGTHS)), list(layer.parameters()))
    torch.testing.assert_close(found, expected)
