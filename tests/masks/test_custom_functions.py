"""A user's own autograd.Function: followed where it can be seen, never guessed at."""

import warnings

import pytest
import torch

import gradvalve as gv


def function(forward, backward, saved=lambda x: x):
    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(saved(x))
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    return Mine.apply


def gradient_of(program):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    gv.respect_masks(program(x)).backward()
    return x.grad


def by_numpy(gradient, slope):
    return torch.from_numpy(gradient.numpy(force=True) * slope.numpy(force=True)).to(gradient.device)


def into_zeros(gradient, slope):
    result = torch.zeros_like(gradient)
    result.numpy()[:] = gradient.numpy() * slope.numpy()
    return result


def into_buffer(gradient, x):
    result = gradient.new_empty(2, 2)
    torch.div(gradient, x.sqrt(), out=result[1])
    return result[1].mul_(0.5)


def by_autograd(gradient, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sqrt(), x, gradient)[0]


@pytest.mark.parametrize("backward", [lambda g, x: g / (2 * x.sqrt()), into_buffer, by_autograd])
def test_a_backward_made_of_tensor_operations_is_repaired(backward):
    assert gradient_of(lambda x: function(torch.sqrt, backward)(x)[1]).tolist() == [0, 0.25]


@pytest.mark.parametrize("rule", [lambda g: g.clamp(-0.5, 0.5), lambda g: g / (2 * g.norm())])
def test_masks_pass_through_a_clip(rule):
    clip = function(torch.clone, lambda g, x: rule(g))
    assert gradient_of(lambda x: clip(x.sqrt())[1]).tolist() == [0, 0.125]


@pytest.mark.parametrize("rule", [lambda g: g + 1, lambda g: g.clamp(min=1), lambda g: g.flip(0), torch.exp])
def test_an_element_that_is_given_a_gradient_is_used(rule):
    changing = function(torch.clone, lambda g, x: rule(g))
    with pytest.warns(RuntimeWarning, match="exp") if rule is torch.exp else torch.enable_grad():
        assert gradient_of(lambda x: changing(x.sqrt())[1])[0] == torch.inf


def tutorial_relu(gradient, x):
    result = gradient.clone()
    result[x < 0] = 0
    return result


@pytest.mark.parametrize(
    "backward",
    [
        tutorial_relu,
        lambda g, x: g * (x > 0),
        lambda g, x: g * (x > 0).float(),
        lambda g, x: g.masked_fill(x < 0, 0),
    ],
)
def test_a_flat_region_of_a_function_is_a_mask(backward):
    relu = function(torch.relu, backward)
    assert gradient_of(lambda x: relu(x.sqrt() - 1).sum()).tolist() == [0, 0.25]


def test_a_choice_made_by_the_size_of_the_gradient_is_not_a_mask():
    sparsify = function(torch.clone, lambda g, x: g * (~(g.abs() < 0.1)).float())
    assert gradient_of(lambda x: sparsify(x.sqrt()).square().sum())[0].isnan()


@pytest.mark.parametrize(
    "rule",
    [
        gv.ClipValue(0.5),
        gv.ClipNorm(0.5),
        gv.ClipNorm(0.5, dim=-1),
        gv.Normalize(0.5),
        gv.Scale(0.5),
        gv.ClipRMS(0.125**0.5),
        [gv.NanToNum(), gv.Scale(0.5)],
    ],
    ids=str,
)
def test_masks_pass_through_hooks(rule):
    assert gradient_of(lambda x: gv.hook(rule, x.sqrt())[1]).tolist() == pytest.approx([0, 0.125])
    assert gradient_of(lambda x: gv.hook(rule, x.sqrt()).square().sum())[0].isnan()


@pytest.mark.parametrize(
    "surrogate",
    [
        gv.round,
        gv.sign,
        lambda y: gv.clamp(y, 1, 3),
        lambda y: gv.clamp(y, 1, 3, grad="inward"),
        lambda y: gv.clamp(y, 1, 3, grad=0.1),
    ],
)
def test_a_surrogate_passes_masks_on_and_makes_none(surrogate):
    assert gradient_of(lambda x: -surrogate(x.sqrt())[1]).tolist() == [0, -0.25]
    assert gradient_of(lambda x: -surrogate(x.sqrt()).sum())[0] == -torch.inf


def test_a_clamp_that_blocks_the_gradient_is_a_mask():
    assert gradient_of(lambda x: gv.clamp(x.sqrt(), 1, 3, grad="zero").sum()).tolist() == [0, 0.25]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_made_out_of_sight_stays_and_the_function_is_named():
    root = function(torch.sqrt, by_numpy, saved=lambda x: 0.5 / x.sqrt())
    with pytest.warns(RuntimeWarning, match="MineBackward"):
        assert gradient_of(lambda x: root(x)[1])[0].isnan()


def test_a_mask_lost_out_of_sight_is_reported_only_when_it_was_needed():
    double = function(lambda x: 2 * x, by_numpy, saved=lambda x: torch.full_like(x, 2))
    assert gradient_of(lambda x: double(x.sin())[1])[0] == 0
    with pytest.warns(RuntimeWarning, match="MineBackward"):
        assert gradient_of(lambda x: double(x.sqrt())[1])[0].isnan()


@pytest.mark.parametrize(
    "backward",
    [
        lambda g, slope: g * slope,
        lambda g, slope: (
            g * slope[0].item() * torch.tensor([1, 0], device=g.device)
            + g * slope * torch.tensor([0, 1], device=g.device)
        ),
        lambda g, slope: torch.where(slope == 0, 0, g * slope),
        lambda g, slope: g * (slope != 0) * slope,
        lambda g, slope: g.clone().index_put_((slope == 0,), torch.tensor(0.0)) * slope,
        pytest.param(into_zeros, marks=pytest.mark.cpu_only),
        pytest.param(lambda g, slope: into_zeros(g, slope) * 1, marks=pytest.mark.cpu_only),
    ],
)
def test_a_saved_slope_of_zero_is_not_a_constant(backward):
    square = function(torch.square, backward, saved=lambda x: 2 * x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*MineBackward")
        gradient = gradient_of(lambda x: square(x.sqrt()).sum())
    assert gradient[0].isnan()
    assert gradient[1] == 1
