"""`reset` with masks, the doctor, higher derivatives, torch.func and tracers."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call, grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve import kernels

from . import oracle
from .cases import Case, assert_same, make, widest
from .test_resets import KERNELS, every_kernel, main_kinds
from .test_transforms import Operations, assert_clipped, clipped


def with_an_unused_episode(layer):
    """The input, with NaN in the second of the first sample's three episodes; the flags; the other steps."""
    case = Case(layer, resets=0)
    case.reset[2, 0] = case.reset[4, 0] = True
    used = torch.ones_like(case.reset)
    used[2:4, 0] = False
    return case.x.masked_fill(~used[..., None], torch.nan), case.reset, used


@every_kernel
@main_kinds
@pytest.mark.parametrize("create_graph", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_nan_of_an_unused_episode_reaches_no_weight(kernel, kind, create_graph, monkeypatch):
    layer = clipped(kind, num_layers=1 + (not create_graph), bidirectional=True)
    x, reset, used = with_an_unused_episode(layer)
    if kernel != "reference" and not create_graph:
        monkeypatch.delattr(kernels.reference.recurrent, "forward")

    def loss(x):
        output, last = layer(x, reset=reset)
        return output[used].sum() + last[-1].sum()

    weights = list(layer.parameters())
    found = torch.autograd.grad(gv.respect_masks(loss(x)), weights, create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(loss(x.nan_to_num()), weights))


@every_kernel
def test_a_dropped_state_is_unused_even_if_every_output_is_used(kernel):
    layer = make("LSTM")
    case = Case(layer, resets=0)
    case.reset[0, 1] = True
    earlier = case.x.clone()
    earlier[:, 1] = torch.nan

    def loss(earlier):
        return layer(case.x, layer(earlier)[1], reset=case.reset)[0].sum()

    weights = list(layer.parameters())
    found = torch.autograd.grad(gv.respect_masks(loss(earlier)), weights)
    torch.testing.assert_close(found, torch.autograd.grad(loss(case.x), weights))


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=8)
@given(st.sampled_from([None, [5, 6, 2]]), st.booleans(), st.sampled_from([0.15, 0, 1]), st.integers(0, 999))
def test_masks_end_at_resets(kernel, lengths, both_ways, share, seed):
    """Every input has an infinite slope, so the finite gradients are those of the elements found unused."""
    torch.manual_seed(seed)
    layer = make("LSTM", bidirectional=both_ways)
    case = Case(layer, lengths=lengths, resets=0.3)
    roots = [torch.zeros_like(x, requires_grad=True) for x in (case.x, *case.state)]
    chosen = [torch.rand(case.x.shape[:2]) < share, *(torch.rand(x.shape[:2]) < 0.3 for x in case.state)]

    def loss(function):
        x, *state = (function(root) + 1 for root in roots)
        return sum(y[mask].sum() for y, mask in zip(case.forward(layer, x, state), chosen, strict=True))

    with kernels.forced(kernel):
        found = torch.autograd.grad(gv.respect_masks(loss(torch.sqrt)), roots)
    for gradient, plain in zip(found, torch.autograd.grad(loss(lambda x: x), roots), strict=True):
        assert torch.equal(gradient.isfinite(), plain == 0)


def test_the_doctor_does_not_mind_a_dropped_nan():
    layer = make("LSTM")
    case, optimizer = Case(layer, resets=0.3), torch.optim.SGD(layer.parameters(), 0.1)
    case.reset[0], state = True, [torch.full_like(part, torch.nan) for part in case.state]
    expected = oracle.run(layer, case)[0]
    with gv.doctor() as report:
        results = case.forward(layer, case.x, state)
        torch.autograd.backward(results, [case.grad_output, *case.grad_state])
        optimizer.step()
    assert not report.findings
    assert_same({"": layer.weight_hh_l0.grad}, {"": expected["weight_hh_l0"]})


@every_kernel
@main_kinds
def test_create_graph_checkpoints_and_dispatch_modes(kernel, kind):
    layer = clipped(kind, bidirectional=True)
    case = Case(layer, lengths=[2, 4, 3], resets=0.4)
    assert_clipped(layer, case, create_graph=True)

    def checkpointed(x, hx, reset):  # PyTorch 2.9's checkpoint takes no PackedSequence as an argument.
        return checkpoint(lambda hx: layer(x, hx, reset=reset), hx, use_reentrant=False)

    assert_clipped(layer, case, call=checkpointed)
    with Operations():
        assert_clipped(layer, case)


@pytest.mark.needs("float64")
def test_second_derivatives_and_forward_mode():
    layer = make("peephole", 2, 3, bidirectional=True)
    x, reset = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), torch.tensor([False, False, True])
    assert torch.autograd.gradgradcheck(lambda x: layer(x, reset=reset)[0], x, fast_mode=True)
    tangent = jvp(lambda x: layer(x, reset=reset)[0], (x,), (reset[:, None] * x.detach(),))[1]
    assert tangent.any(1).tolist() == reset.tolist()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_per_sample_gradients_with_flags_for_each_sample(compiled):
    layer = clipped("GRU", bidirectional=True)
    case, weights = Case(layer, steps=3, resets=0.5), dict(layer.named_parameters())

    def loss(weights, x, reset):
        return functional_call(layer, weights, x, {"reset": reset})[0].sum()

    def function(x, reset):
        return vmap(grad(loss), (None, 1, 1))(weights, x, reset)

    call = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    found = call(case.x, case.reset)
    for i in range(3):
        expected = torch.autograd.grad(loss(weights, case.x[:, i], case.reset[:, i]), list(weights.values()))
        torch.testing.assert_close([value[i] for value in found.values()], list(expected))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["projected", "GRU"])
def test_inductor_does_not_recompile_for_other_flags_or_lengths(kernel, kind):
    torch.compiler.reset()
    layer = clipped(kind, num_layers=2, bidirectional=True, record=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert_clipped(layer, Case(layer, steps=7, batch=6, resets=0.3), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_clipped(layer, Case(layer, steps=11, batch=9, resets=0.3), call=compiled)


@pytest.mark.heavy
@pytest.mark.parametrize("batch", [{}, {"lengths": [2, 5, 3]}, {"steps": 1}])
def test_a_layer_without_rules_compiles_whole(batch):
    torch.compiler.reset()
    layer = make("GRU", bidirectional="lengths" in batch)
    case, compiled = (
        Case(layer, resets=0.4, **batch),
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
    )
    assert_same(case.run(layer, compiled), oracle.run(layer, case)[0])


@pytest.mark.heavy
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [make, clipped])
def test_an_exported_layer_takes_new_flags(build, strict):
    layer = build("LSTM", bidirectional=True, batch_first=True)
    x, reset = torch.randn(3, 6, 4, dtype=widest()), torch.rand(3, 6) < 0.4
    expected = torch.autograd.grad(layer(x, reset=reset)[0].sum(), layer.weight_hh_l0)
    torch.export.save(
        torch.export.export(layer, (x,), {"reset": ~reset}, strict=strict), file := io.BytesIO()
    )
    file.seek(0)
    loaded = torch.export.load(file)
    for module in (loaded.module(), loaded.run_decompositions().module()):
        found = torch.autograd.grad(module(x, reset=reset)[0].sum(), module.weight_hh_l0)
        torch.testing.assert_close(found, expected)
