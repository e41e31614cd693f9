"""Masks that enter a compiled region from an eager loss, and leave it for eager code upstream."""

import pytest
import torch
from torch import nn

import gradvalve as gv
from tests.masks.assertions import WIDEST

KEEP = torch.tensor([False, True, True])


def written_in_place(y):
    y.mul_(2)
    return y + 0


def written_through_a_view(y):
    y[0] = 1
    return y.sin()


def with_a_graph_break(y):
    y = y.sin()
    torch._dynamo.graph_break()
    return y * y.exp()


# A region is given the roots of (0, 4, 9), and what follows it drops the first. Each is (region, loss).
DROPPING_THE_FIRST = {
    "dropped after": (torch.sin, lambda z: z[1:].sum()),
    "dropped inside": (lambda y: y[1:].sin(), torch.sum),
    "an output that is not used": (lambda y: (y.cos(), y[1:].sin()), lambda z: z[1].sum()),
    "an output given twice": (lambda y: [y.sin()] * 2, lambda z: z[0][1] + z[1][2]),
    "the input itself": (lambda y: (y, y.sin()), lambda z: z[0][1] + z[1][2]),
    "a view of the input": (lambda y: (y[None], y.sin()), lambda z: z[0][0, 1] + z[1][2]),
    "a view": (lambda y: y.sin()[None].T, lambda z: z[1:].sum()),
    "a view and its base": (lambda y: (z := y.sin(), z[None]), lambda z: z[0][1] + z[1][0, 2]),
    "two views of one result": (lambda y: ((z := y.sin())[:2], z[1:]), lambda z: z[0][1] + z[1].sum()),
    "the parts of a split": (lambda y: y.sin().unbind(), lambda z: z[1] + z[2]),
    "the parts of the input": (lambda y: y.split(1), lambda z: (z[1] + z[2]).sum()),
    "a tree with integers": (
        lambda y: {"n": (y > 1).sum(), "z": y.sin(), "k": 3},
        lambda z: z["z"][KEEP].sum(),
    ),
    "an output of another dtype": (lambda y: y.sin().float(), lambda z: z[1:].sum()),
    "an expanded output": (lambda y: y.sin().expand(2, 3), lambda z: z[0, 1:].sum()),
    "an input that is written to": (written_in_place, lambda z: z[1:].sum()),
    "an input that is written to and returned": (lambda y: y.tanh_(), lambda z: z[1:].sum()),
    "an input that is overwritten in part": (written_through_a_view, torch.sum),
    "an output that is written to": (lambda y: y.sin(), lambda z: z.mul_(KEEP).sum()),
    "a graph break": (with_a_graph_break, lambda z: z[1:].sum()),
    "minus infinity after": (lambda y: 2 * y, lambda z: (z + KEEP.log()).logsumexp(0)),
    "minus infinity inside": (lambda y: (y + KEEP.log()).softmax(0), lambda z: z[1]),
}


def slope(region, loss, first, wrap=gv.respect_masks):
    x = torch.tensor([first, 4.0, 9.0], dtype=WIDEST, requires_grad=True)
    return torch.autograd.grad(wrap(loss(region(x.sqrt().clone()))), x)[0]


@pytest.mark.parametrize("where", ["upstream", pytest.param("inside", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", DROPPING_THE_FIRST)
def test_masks_cross_the_edges(name, where):
    region, loss = DROPPING_THE_FIRST[name]
    expected = slope(region, loss, 1.0, lambda loss: loss)
    if where == "inside":
        x = torch.tensor([0.0, 4.0, 9.0], dtype=WIDEST, requires_grad=True)
        compiled = torch.compile(lambda x: region(x.sqrt().clone()), backend="gradvalve_eager")
        (found,) = torch.autograd.grad(gv.respect_masks(loss(compiled(x))), x)
    else:
        found = slope(torch.compile(region, backend="gradvalve_eager"), loss, 0.0)
    torch.testing.assert_close(found, expected)


@pytest.mark.heavy
@pytest.mark.parametrize("name", DROPPING_THE_FIRST)
def test_a_use_beside_the_region_keeps_its_nan(name):
    region, loss = DROPPING_THE_FIRST[name]
    x = torch.tensor([0.0, 4.0, 9.0], dtype=WIDEST, requires_grad=True)
    y = x.sqrt()
    total = loss(torch.compile(region, backend="gradvalve_eager")(y.clone())) + y.square().sum()
    assert torch.autograd.grad(gv.respect_masks(total), x)[0].isnan().tolist() == [True, False, False]


def test_a_zero_gradient_that_is_no_mask_keeps_its_nan(backend):
    identity = torch.compile(lambda y: y * 1.5, backend=backend)
    assert slope(identity, lambda z: z.square().sum(), 0.0)[0].isnan()
    assert slope(identity, lambda z: z[1:].square().sum(), 0.0)[0] == 0


def test_minus_infinity_from_a_variable_in_the_region_is_used():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    logs = torch.compile(lambda x: x.log() * 2, backend="gradvalve_eager")(x)
    assert torch.autograd.grad(gv.respect_masks(logs.logsumexp(0)), x)[0][0].isnan()


def test_a_region_hands_its_masks_upstream_without_a_call():
    region = torch.compile(lambda y: y[1:].sum(), backend="gradvalve_eager")
    assert slope(region, lambda z: z, 0.0, lambda loss: loss).tolist() == pytest.approx([0, 1 / 4, 1 / 6])


def test_an_input_given_twice_is_used_if_either_use_is():
    both = torch.compile(lambda a, b: a[1:].sum() + b[:2].square().sum(), backend="gradvalve_eager")
    assert slope(lambda y: both(y, y), lambda z: z, 0.0)[0].isnan()
    assert slope(lambda y: both(y, y.flip(0)), lambda z: z, 0.0)[0] == 0


def test_an_input_that_is_also_given_detached_keeps_its_mask():
    region = torch.compile(lambda x, fixed: (fixed - 1) * 2 + x * 2, backend="gradvalve_eager")
    assert slope(lambda y: region(y, y.detach()), lambda z: z[1], 0.0).tolist() == [0, 0.5, 0]


def test_an_input_that_is_a_slice_keeps_its_mask():
    region = torch.compile(torch.sin, backend="gradvalve_eager")
    assert slope(lambda y: region(torch.cat([y, y])[2:5]), lambda z: z[0] * 0, 0.0).tolist() == [0, 0, 0]


def test_a_hook_on_the_regions_node_that_fills_unused_elements_makes_them_used():
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    z = torch.compile(torch.sqrt, backend="gradvalve_eager")(x)
    z.grad_fn.register_prehook(lambda gradients: (gradients[0] + 1, *gradients[1:]))
    assert torch.autograd.grad(gv.respect_masks(z[1]), x)[0].tolist() == [0.5, 0.5]


def test_inputs_that_overlap_and_are_written_to():
    def region(a, b):
        a.mul_(2)
        return a[1:].sum() + b.square().sum()

    compiled = torch.compile(region, backend="gradvalve_eager")
    found = slope(lambda y: compiled(y[:2], y[:]), lambda z: z, 0.0)
    assert found[0].isnan()
    torch.testing.assert_close(found[1:], slope(lambda y: region(y[:2], y[:]), lambda z: z, 1.0)[1:])


def test_each_pass_over_a_retained_graph_has_its_own_masks():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    with torch._functorch.config.patch(donated_buffer=False):
        y = torch.compile(torch.sqrt, backend="gradvalve_eager")(x)
        losses = (
            gv.respect_masks(y[1]),
            y.square().sum(),
            gv.respect_masks(y.square().sum()),
            gv.respect_masks(y[1]),
        )
        found = [torch.autograd.grad(loss, x, retain_graph=True)[0][0].isnan().item() for loss in losses]
    assert found == [False, True, True, False]


def test_hooks_at_the_edges_see_the_repaired_gradient_once():
    x, seen = torch.tensor([0.0, 4.0], requires_grad=True), []
    y = x * 1
    y.register_hook(seen.append)
    z = torch.compile(torch.sqrt, backend="gradvalve_eager")(y)
    z.register_hook(seen.append)
    gv.respect_masks(z[1]).backward()
    assert [gradient.tolist() for gradient in seen] == [[0, 1], [0, 0.25]]


@pytest.mark.parametrize(
    "hook", [lambda g: g + 1, lambda g: g.data.add_(1) * 1, lambda g: [g.data.add_(1), None][1]]
)
def test_a_hook_that_fills_unused_elements_makes_them_used(hook):
    x = torch.tensor([1.0, 4.0], requires_grad=True)
    z = torch.compile(torch.sqrt, backend="gradvalve_eager")(x)
    z.register_hook(hook)
    assert torch.autograd.grad(gv.respect_masks(z[1]), x)[0].tolist() == [0.5, 0.5]


def test_gradients_accumulate_over_calls():
    layer, x = nn.Linear(2, 2), torch.tensor([[1.0, 2.0], [torch.nan, 0.0]])
    compiled = torch.compile(layer, backend="gradvalve_eager")
    for _ in range(2):
        gv.respect_masks(compiled(x)[0].sum()).backward()
    assert layer.weight.grad.tolist() == [[2, 4], [2, 4]]


def test_without_gradients_nothing_is_added():
    layer, x = nn.Linear(2, 2), torch.ones(3, 2)
    compiled = torch.compile(layer, backend="gradvalve_eager")
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert torch.equal(compiled(x), layer(x))
            assert compiled(x).requires_grad == layer(x).requires_grad
