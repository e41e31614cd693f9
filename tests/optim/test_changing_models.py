"""Parameters that are replaced, reshaped, lazy or shared, and settings that come late."""

import copy

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Momentum


def step_on_ones(optimizer):
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.ones_like(weight)
    optimizer.step()


def zeros(*shape):
    return nn.Parameter(torch.zeros(shape))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("named_by", [lambda layer: layer, lambda layer: list(layer.parameters())])
def test_a_replaced_parameter_is_clipped(named_by):
    layer, other = nn.Linear(3, 2), zeros(1)
    optimizer = optim.SGD([*layer.parameters(), other], lr=1)
    gv.attach(optimizer, updates=gv.ClipValue(0.25), params=named_by(layer))
    layer.weight = optimizer.param_groups[0]["params"][0] = zeros(4, 3)
    other = optimizer.param_groups[0]["params"][2] = zeros(1)
    step_on_ones(optimizer)
    assert (layer.weight == -0.25).all() and other == -1


def test_a_module_is_followed_wherever_its_new_parameter_goes():
    optimizer = optim.SGD((layer := nn.Linear(3, 2)).parameters(), lr=1)
    gv.attach(optimizer, grads=gv.ClipValue(0.25), params=layer)
    layer.gain, other = zeros(1), zeros(1)
    optimizer.add_param_group({"params": [other, layer.gain]})
    step_on_ones(optimizer)
    assert (layer.gain, other) == (-0.25, -1)


def test_a_replacement_that_cannot_be_told_warns():
    optimizer = optim.SGD([first := zeros(1), zeros(1)], lr=1)
    gv.attach(optimizer, grads=gv.ClipValue(0.25), params=first)
    del optimizer.param_groups[0]["params"][0]
    optimizer.add_param_group({"params": zeros(2)})
    with pytest.warns(RuntimeWarning, match="have left the optimizer"):
        step_on_ones(optimizer)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("chained", [False, True])
def test_a_lazy_layer_is_left_out_until_it_has_run(chained, with_closure):
    layers = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])
    rule = gv.ClipNorm(1e-3, dim=-1, per_tensor=True)
    optimizer = Chain(layers, Adam(), LR(1), rule) if chained else optim.Adam(layers.parameters(), 1)
    chained or gv.attach(optimizer, updates=rule, state={"exp_avg": gv.ClipValue(1)})
    for layer in layers:
        before = []

        def closure(layer=layer, before=before):
            layer(torch.ones(3)).sum().backward()
            before.append(layer.bias.detach().clone())

        optimizer.step(closure) if with_closure else (closure(), optimizer.step())
        assert (layer.bias - before[0]).norm().item() == pytest.approx(1e-3, rel=1e-3)
        optimizer.load_state_dict(optimizer.state_dict())
        gv.clip_grad_norm_(layers, 1)


@pytest.mark.parametrize("stale", ["state", "gradient"])
def test_a_reshaped_parameter_is_refused_before_anything_changes(stale):
    weight = zeros(2, 3)
    step_on_ones(optimizer := Chain([("gain", weight)], gv.ZClip(), Adam(), LR(0.1)))
    before = copy.deepcopy(optimizer.state_dict())
    weight.data = weight.data.t().contiguous()
    with pytest.raises(ValueError, match=r"of 'gain' has shape \[2, 3\]"):
        step_on_ones(optimizer) if stale == "state" else optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])
    assert optimizer.param_groups[0]["gradvalve"]["histories"][0][1]["steps"] == 1
    del optimizer.state[weight]
    step_on_ones(optimizer)


@pytest.mark.parametrize("saved_last", [False, True])
def test_state_takes_the_memory_format_of_its_weight(saved_last):
    formats = [torch.contiguous_format, torch.channels_last][:: -1 if saved_last else 1]
    first = nn.Conv2d(3, 4, 3).to(memory_format=formats[0])
    first(x := torch.randn(1, 3, 5, 5)).square().sum().backward()
    (saver := Chain(first, Adam(), LR(0.1))).step()
    second = copy.deepcopy(first).to(memory_format=formats[1])
    (loader := Chain(second, Adam(), LR(0.1))).load_state_dict(copy.deepcopy(saver.state_dict()))
    for layer, optimizer in ((first, saver), (second, loader)):
        optimizer.zero_grad(), layer(x).square().sum().backward(), optimizer.step()
    assert {loader.state[second.weight][key].stride() for key in ("exp_avg", "exp_avg_sq")} == {
        second.weight.stride()
    }
    torch.testing.assert_close(second.weight, first.weight)


@pytest.mark.parametrize(
    "setting",
    [
        {"weight_decay": 0.5},
        {"maximize": True},
        {"betas": (0.9, 0.99)},
        {"nesterov": True},
        {"amsgrad": True},
    ],
)
def test_a_late_setting_is_not_ignored(setting):
    optimizer = Chain([weight := zeros(1)], Momentum(), LR(0.1))
    optimizer.param_groups[0].update(setting)
    with pytest.raises(ValueError, match=f"has {next(iter(setting))}="):
        step_on_ones(optimizer)
    assert weight == 0 and not optimizer.state


@pytest.mark.parametrize("chained", [False, True])
def test_errors_name_the_parameter_if_they_have_seen_the_module(chained):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer = Chain(model, gv.SkipNonFinite(1), LR(1)) if chained else optim.SGD(model.parameters())
    chained or gv.attach(optimizer, grads=gv.SkipNonFinite(1), params=model)
    model[1].bias.grad = torch.tensor([torch.nan])
    with pytest.raises(RuntimeError, match="in '1.bias'"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="in '1.bias'"):
        gv.clip_grad_norm_(model, 1, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="being '1.weight'"):
        gv.attach(optim.SGD(model[0].parameters()), grads=gv.ClipValue(1), params=model)
    model[1].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match="'0.weight'.* and '1.weight'.* share their memory"):
        Chain(model, LR(1))
