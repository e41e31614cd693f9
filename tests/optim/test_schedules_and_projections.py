"""Limits that are functions of the step, and `attach(weights=...)`. The oracle sets or projects by hand."""

import copy
import math

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain

RULES = {
    "ClipValue": gv.ClipValue,
    "ClipValue's min": lambda x: gv.ClipValue(min=(lambda step: -x(step)) if callable(x) else -x, max=0.5),
    "ClipValue's max": lambda x: gv.ClipValue(-0.5, x),
    "ClipNorm": gv.ClipNorm,
    "ClipRMS": gv.ClipRMS,
    "Normalize": gv.Normalize,
    "Scale": gv.Scale,
    "AGC": gv.AGC,
    "ZClip": lambda x: gv.ZClip(max_norm=x),
    "AdaGC": lambda x: gv.AdaGC(max_norm=x),
}


def train(build, steps=5, before=lambda step: None, after=lambda model: None):
    torch.manual_seed(0)
    optimizer = build(model := nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)))
    for step, x in enumerate(torch.randn(steps, 8, 4)):
        optimizer.zero_grad()
        (model(x) - 3).square().mean().backward()
        before(step)
        optimizer.step()
        with torch.no_grad():
            after(model)
    return model.state_dict()


def with_rule(place, rule, kind=torch.optim.Adam):
    def build(model):
        if place == "chain":
            return Chain(model, Adam(), LR(0.1), rule)
        optimizer = kind(model.parameters(), lr=0.1)
        if rule is not None:
            gv.attach(optimizer, **{place: {"exp_avg": rule} if place == "state" else rule})
        return optimizer

    return build


@pytest.mark.parametrize("place", ["grads", "updates", "weights", "state", "chain"])
@pytest.mark.parametrize("name", RULES)
def test_a_schedule_is_the_limit_set_by_hand_and_is_asked_once_a_step(name, place):
    asked = []

    def schedule(step):
        asked.append(step)
        return 0.05 / (1 + step)

    scheduled, plain = RULES[name](schedule), RULES[name](1.0)

    def set_by_hand(step):
        settings = vars(RULES[name](0.05 / (1 + step)))
        vars(plain).update({key: value for key, value in settings.items() if key != "_tally"})

    expected = train(with_rule(place, plain), before=set_by_hand)
    torch.testing.assert_close(train(with_rule(place, scheduled)), expected, rtol=0, atol=0)
    assert asked == [0, 1, 2, 3, 4]
    assert scheduled.stats == plain.stats and plain.stats.acted


@pytest.mark.parametrize("place", ["grads", "updates", "chain"])
@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (math.nan, ValueError), (None, TypeError)])
def test_a_bad_value_is_refused_before_anything_changes(place, value, error):
    optimizer = with_rule(place, gv.ClipNorm(lambda step: value if step else 1))(model := nn.Linear(2, 1))
    model(torch.ones(2)).backward()
    optimizer.step()
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(error, match="schedule's value for step 1"):
        optimizer.step()
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda rule: rule(torch.ones(2)),
        lambda rule: gv.hook(rule, torch.ones(2, requires_grad=True)),
        lambda rule: gv.hook_module(nn.Linear(2, 2), outputs=rule),
        lambda rule: gv.nn.LSTM(2, 2, gate_grad=rule),
    ],
)
def test_only_an_optimizer_takes_a_schedule(use):
    with pytest.raises(TypeError, match="only an optimizer counts steps"):
        use(gv.ClipValue(lambda step: 1.0))


def test_a_subclass_with_its_own_apply_is_refused_a_schedule():
    class Logged(gv.ClipNorm):
        def apply(self, tensors, context):
            return super().apply(tensors, context)

    with pytest.raises(TypeError, match="context.step"):
        Logged(lambda step: 1.0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_scaler_skips_does_not_count(fused, device):
    if fused and device.type not in ("cpu", "cuda"):
        pytest.skip("no fused optimizer")
    asked, weight = [], torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.Adam([weight], fused=fused), torch.amp.GradScaler(device.type)
    gv.attach(optimizer, grads=gv.Scale(lambda step: asked.append(step) or 1.0))
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert asked == [0, 1]


def test_the_count_is_adopted_after_a_load_and_a_damaged_one_is_refused():
    asked, weight = [], torch.ones(1, requires_grad=True)
    weight.grad, rule = torch.ones(1), gv.Scale(lambda step: asked.append(step) or 1.0)
    gv.attach(first := torch.optim.SGD([weight]), grads=rule)
    first.step(), first.step()
    (second := torch.optim.SGD([weight])).load_state_dict(first.state_dict())
    gv.attach(second, grads=rule)
    second.step()
    assert asked == [0, 1, 2]
    (checkpoint := copy.deepcopy(first.state_dict()))["param_groups"][0]["gradvalve"]["steps_taken"] = -1
    with pytest.raises(ValueError, match="damaged"):
        second.load_state_dict(checkpoint)


def onto_box(model):
    for weight in model.parameters():
        weight.clamp_(-0.1, 0.2)


def onto_ball(model):
    norm = nn.utils.parameters_to_vector(model.parameters()).norm()
    for weight in model.parameters():
        weight *= min(1, 0.5 / norm)


def onto_unit_rows(model):
    for weight in model.parameters():
        weight /= weight.norm(dim=-1, keepdim=True)


class Foreign(torch.optim.SGD):
    pass


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, Foreign])
@pytest.mark.parametrize(
    ("rule", "project"),
    [
        (gv.ClipValue(-0.1, 0.2), onto_box),
        (gv.each(lambda x: x.clamp(-0.1, 0.2)), onto_box),
        (gv.ClipNorm(0.5), onto_ball),
        (gv.Normalize(dim=-1, per_tensor=True), onto_unit_rows),
    ],
)
def test_a_projection(rule, project, kind):
    expected = train(with_rule("weights", None, kind), after=project)
    torch.testing.assert_close(train(with_rule("weights", rule, kind)), expected)


def test_a_projection_comes_after_updates_and_spares_frozen_weights_and_skipped_steps():
    moved, idle, frozen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), torch.ones(1)
    optimizer, seen = torch.optim.SGD([moved, idle, frozen], 1.0), []
    optimizer.register_step_post_hook(lambda *_: seen.append([x.item() for x in (moved, idle, frozen)]))
    gv.attach(optimizer, grads=gv.SkipNonFinite(), weights=gv.Scale(0.5))
    gv.attach(optimizer, updates=gv.ClipValue(0.5))
    address = moved.data_ptr()
    for gradient in (math.nan, 9.0):
        moved.grad = torch.tensor([gradient])
        optimizer.step()
    assert seen == [[1, 1, 1], [0.25, 0.5, 1]] and moved.data_ptr() == address
