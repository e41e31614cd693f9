"""`attach([a, b], ...)`. The oracle is one optimizer that holds all the parameters."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain


def model_and(count, fused=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    named = list(model.named_parameters())
    return model, [torch.optim.Adam(named[i::count], 0.05, fused=fused) for i in range(count)]


def rules():
    return [
        gv.SkipNonFinite(),
        gv.SkipSpike(warmup=3),
        gv.AdaGC(warmup=2),
        gv.ClipNorm(lambda n: 1 / (n + 1)),
    ]


FACTORS = [1, 1, math.nan, 1, 1, 300, 1, 1]


def train(model, optimizers, finish, factors=FACTORS, scaler=None):
    for factor in factors:
        loss = factor * (model(torch.ones(4)) - 3).square().mean()
        (scaler.scale(loss) if scaler else loss).backward()
        finish(optimizers)
    return model.state_dict()


def in_order(optimizers):
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def alternating(optimizers):
    optimizers.reverse()
    in_order(optimizers)


def clearing_in_place_between(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def expected_of(factors=FACTORS):
    model, (optimizer,) = model_and(1)
    gv.attach(optimizer, grads=rules())
    return train(model, [optimizer], in_order, factors)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("finish", [in_order, alternating, clearing_in_place_between])
def test_one_norm_and_one_decision(count, finish):
    model, optimizers = model_and(count)
    gv.attach(optimizers, grads=(shared := rules()))
    torch.testing.assert_close(train(model, optimizers, finish), expected_of())
    assert [(rule.stats.calls, rule.stats.acted) for rule in shared[:2]] == [(8, 1), (7, 1)]


@pytest.mark.cpu_only
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscaling", ["none", "all first", "each before its step"])
@pytest.mark.parametrize("overflowing", [0, 1])
def test_under_a_scaler_an_overflow_in_one_skips_both_and_counts_for_nothing(fused, unscaling, overflowing):
    model, optimizers = model_and(2, fused)
    gv.attach(optimizers, grads=(shared := rules()))
    scaler, spoiled = torch.amp.GradScaler("cpu", growth_interval=2), iter([0, 1, 0, 0, 0, 0, 0, 0])

    def finish(optimizers):
        if next(spoiled):
            optimizers[overflowing].param_groups[0]["params"][0].grad.fill_(math.inf)
        for optimizer in optimizers if unscaling == "all first" else ():
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            if unscaling == "each before its step":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

    found = train(model, optimizers, finish, [1, 1, 1, 1, 1, 300, 1, 1], scaler)
    torch.testing.assert_close(found, expected_of([1, 1, 1, 1, 300, 1, 1]))
    assert (shared[0].stats.calls, shared[0].stats.acted) == (7, 0)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_an_optimizer_that_sat_out_a_round_does_not_step_on_its_decision(set_to_none):
    a, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    first, second = torch.optim.SGD([a], 1.0), torch.optim.SGD([b], 1.0)
    gv.attach([first, second], grads=gv.ClipNorm(1))
    for optimizer in (first, second):
        first.zero_grad(set_to_none), second.zero_grad(set_to_none)
        (30 * a + 40 * b).backward()
        optimizer.step()
    assert (a.item(), b.item()) == pytest.approx((-0.6, -0.8))


@pytest.mark.parametrize("way", ["state_dict", "load first", "pickle"])
def test_it_resumes_bit_for_bit(way):
    def shared():
        return rules()[:3]

    model, optimizers = model_and(2)
    gv.attach(optimizers, grads=shared())
    train(model, optimizers, in_order, FACTORS[:5])
    if way == "pickle":
        twin, others = pickle.loads(pickle.dumps((model, optimizers)))
    else:
        torch.save([x.state_dict() for x in (model, *optimizers)], file := io.BytesIO())
        twin, others = model_and(2)
        if way == "state_dict":
            gv.attach(others, grads=shared())
        for one, saved in zip((twin, *others), torch.load(io.BytesIO(file.getvalue())), strict=True):
            one.load_state_dict(saved)
        if way == "load first":
            gv.attach(others, grads=shared())
    found, expected = (train(*pair, in_order, FACTORS[5:]) for pair in ((twin, others), (model, optimizers)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_other_places_params_a_chain_and_removal():
    def run(count):
        model, optimizers = model_and(count)
        optimizers[-1] = Chain(optimizers[-1].param_groups[0]["params"], Adam(), LR(0.05))
        late = {
            "updates": gv.ClipValue(0.01),
            "weights": gv.ClipRMS(0.2),
            "state": {"exp_avg": gv.Scale(0.9)},
        }
        with gv.attach(optimizers, grads=gv.ClipNorm(0.1), params=model[0], **late):
            train(model, optimizers, in_order, [1, 2, 3])
        assert not any("_gradvalve_hooks" in vars(optimizer) for optimizer in optimizers)
        return train(model, optimizers, in_order, [1])

    torch.testing.assert_close(run(2), run(1))


def test_a_rule_is_told_of_all_the_parameters_and_an_error_names_the_right_one():
    class Told(gv.Rule):
        def apply(self, tensors, context):
            self.names, self.indices = context.names, context.indices
            return tensors

    model, optimizers = model_and(2)
    gv.attach(optimizers, grads=[gv.SkipNonFinite(patience=1), rule := Told()])
    train(model, optimizers, in_order, [1])
    assert rule.names == ["0.weight", "2.weight", "0.bias", "2.bias"] and len(set(rule.indices)) == 4
    model[2].bias.grad = torch.full((2,), math.nan)
    with pytest.raises(RuntimeError, match=r"in Adam's '2\.bias'\."):
        optimizers[1].step()


def test_what_cannot_be_shared_is_refused_and_nothing_is_attached():
    _, (a, b) = model_and(2)
    gv.attach(b, grads=gv.ZClip())
    before = [set(vars(a)), set(vars(b)), copy.deepcopy(a.state_dict())]
    for given, options, words in [
        ([], {"grads": gv.ClipNorm(1)}, "no optimizer"),
        ([a, a], {"grads": gv.ClipNorm(1)}, "twice"),
        ([a, b], {"updates": gv.ClipNorm(1)}, "per_tensor=True"),
        ([a, b], {"grads": gv.ClipNorm(1)}, "shared rules first"),
    ]:
        with pytest.raises(ValueError, match=words):
            gv.attach(given, **options)
    b.param_groups[0]["gradvalve"] = {"version": 99}
    with pytest.raises(ValueError, match="version 99"):
        gv.attach([a, b], updates=gv.ClipValue(lambda step: 1))
    assert [set(vars(a)), set(vars(b)), a.state_dict()] == before


def two_sgds():
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    return weights, [torch.optim.SGD([weight], lr=1) for weight in weights]


def test_an_optimizer_without_gradients_shares_the_step_number_and_the_skip():
    ((idle, busy), optimizers), asked = two_sgds(), []
    clip = gv.ClipNorm(lambda step: asked.append(step) or 1.0)
    gv.attach(optimizers, grads=[gv.SkipNonFinite(), clip], weights=gv.Scale(0.5))
    for value in (1.0, math.nan, 1.0):
        busy.grad = torch.full((2,), value)
        in_order(optimizers)
    assert asked == [0, 1, 2] and idle.tolist() == [0.25, 0.25]


def test_shared_rules_run_once_in_a_round_that_a_later_attachment_skips():
    class Skips(gv.Rule):
        def apply(self, tensors, context):
            context.skip()

    (weights, optimizers), first = two_sgds(), gv.Scale(1.0)
    for rule in (first, gv.Scale(0.5), Skips()):
        gv.attach(optimizers, grads=rule)
    for weight in weights:
        weight.grad = torch.ones(1).expand(2)  # It cannot be written to, so a rule replaces it.
    in_order(optimizers)
    assert first.stats.calls == 1 and all(weight.tolist() == [1, 1] for weight in weights)
