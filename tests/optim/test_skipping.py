"""`SkipSpike`, and what a user's rule is told and may ask at an optimizer."""

import copy
import io
import math
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Momentum


def attached(params, *rules):
    optimizer = torch.optim.Adam(params, 0.1)
    gv.attach(optimizer, grads=list(rules))
    return optimizer


def chained(params, *rules):
    return Chain(params, *rules, Adam(), LR(0.1))


places = pytest.mark.parametrize("place", [attached, chained])


def moves(optimizer, norms):
    """Whether each step, on a gradient of that norm, changed the weights or the state."""
    weights, changed = optimizer.param_groups[0]["params"], []
    for norm in norms:
        before = copy.deepcopy([weights, optimizer.state_dict()["state"]])
        for weight, share in zip(weights, (0.6, 0.8), strict=True):
            weight.grad = torch.full_like(weight, share * norm)
        optimizer.step()
        try:
            torch.testing.assert_close([weights, optimizer.state_dict()["state"]], before, rtol=0, atol=0)
            changed.append(False)
        except AssertionError:
            changed.append(True)
    return changed


def pair():
    return [torch.zeros(1, requires_grad=True) for _ in range(2)]


def by_formula(norms, z, window, warmup, patience):
    history, skipped, taken = [], [], []
    for norm in norms:
        recent = np.array(history[-window:])
        is_spike = len(recent) >= warmup and norm > recent.mean() + z * max(
            recent.std(), 0.05 * recent.mean()
        )
        taken.append(not is_spike)
        history, skipped = (history, [*skipped, norm]) if is_spike else ([*history, norm], [])
        if len(skipped) == patience:
            history, skipped = skipped, []
    return taken


def rough_norms(seed, count=120):
    draw, level, norms = random.Random(seed), 1.0, []
    for _ in range(count):
        level *= 8 if draw.random() < 0.02 else 1
        norms.append(level * draw.lognormvariate(0, 0.1) * (draw.uniform(1, 4) if draw.random() < 0.1 else 1))
    return norms


@places
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:SkipSpike has skipped")
def test_it_follows_its_formula(place, seed):
    settings, norms = (3.0 + seed, 16, 5, 4), rough_norms(seed)
    rule, expected = gv.SkipSpike(*settings), by_formula(norms, *settings)
    assert moves(place(pair(), rule), norms) == expected
    assert rule.stats.acted == expected.count(False) > 2


@places
def test_a_lasting_rise_warns_and_is_then_normal(place):
    optimizer = place(pair(), gv.SkipSpike(warmup=3, patience=4))
    assert moves(optimizer, [1, 1, 1, 1.29, 9, 9, 9]) == [True] * 4 + [False] * 3
    with pytest.warns(RuntimeWarning, match="4 steps in a row, up to step 7"):
        assert moves(optimizer, [9]) == [False]
    assert moves(optimizer, [9, 9, 90]) == [True, True, False]


@places
@pytest.mark.parametrize("order", [1, -1])
def test_zero_and_nonfinite_norms_stay_out_of_the_history(place, order):
    nonfinite, spike = gv.SkipNonFinite(), gv.SkipSpike(warmup=3)
    optimizer = place(pair(), *[nonfinite, spike][::order])
    assert moves(optimizer, [1, 1, 0, math.inf, 1, math.nan, 2, 1]) == [1, 1, 1, 0, 1, 0, 0, 1]
    assert (nonfinite.stats.acted, spike.stats.acted) == (2, 1)


@places
@pytest.mark.parametrize("stop", [2, 9, 11])
@pytest.mark.filterwarnings("ignore:SkipSpike has skipped")
def test_it_resumes_bit_for_bit_with_a_schedule_beside_it(place, stop):
    def new(weights):
        return place(weights, gv.SkipSpike(warmup=4, patience=4), gv.ClipNorm(lambda step: 1 / (1 + step)))

    norms, whole, first = [1, 1.1, 0.9, 1, 1, 7, 1, 1, 5, 5, 5, 5, 5, 30, 5], pair(), pair()
    moves(new(whole), norms)
    moves(optimizer := new(first), norms[:stop])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer = new(second := copy.deepcopy(first))
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    moves(optimizer, norms[stop:])
    torch.testing.assert_close(second, whole, rtol=0, atol=0)


@pytest.mark.parametrize("damage", [{"norms": (1.0, -1.0)}, {"norms": None}, {"skipped": ("1",)}])
def test_a_damaged_history_is_refused(damage):
    moves(optimizer := attached(pair(), gv.SkipSpike()), [1, 1])
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["param_groups"][0]["gradvalve"]["histories"][0][1].update(damage)
    with pytest.raises(ValueError, match="does not fit SkipSpike"):
        optimizer.load_state_dict(checkpoint)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gv.SkipSpike(window=8), "would never skip"),
        (lambda: gv.SkipSpike(z=0), "must be positive"),
        (lambda: gv.hook(gv.SkipSpike(), pair()), "only an optimizer"),
        (lambda: gv.attach(torch.optim.SGD(pair()), updates=gv.SkipSpike()), "has been taken"),
        (lambda: gv.attach(torch.optim.LBFGS(pair()), grads=gv.SkipSpike()), "LBFGS"),
        (lambda: Chain(pair(), Adam(), gv.SkipSpike(), LR(1)), "before the steps"),
    ],
)
def test_misuse_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


class SkipsAt(gv.Rule):
    def __init__(self, *steps):
        self.steps, self.seen = steps, []

    def apply(self, tensors, context):
        self.seen.append(context.step)
        if context.step in self.steps:
            context.skip()
        return tensors


@places
def test_a_rule_of_ones_own_skips_and_its_skipped_steps_count(place):
    rule = SkipsAt(0, 2)
    assert moves(place(pair(), rule), [1] * 4) == [False, True, False, True]
    assert (rule.seen, rule.stats.calls, rule.stats.acted) == ([0, 1, 2, 3], 4, 2)


def test_a_chain_with_attached_rules_counts_each_step_once():
    inside, outside = SkipsAt(1), SkipsAt()
    gv.attach(optimizer := chained(pair(), inside), weights=outside)
    moves(optimizer, [1] * 4)
    assert (inside.seen, outside.seen) == ([0, 1, 2, 3], [0, 2, 3])


def test_a_skip_that_the_rule_swallows_still_holds():
    class Careless(gv.Rule):
        def apply(self, tensors, context):
            try:
                context.skip()
            except Exception:
                return tensors

    assert moves(attached(pair(), Careless()), [1]) == [False]


@pytest.mark.parametrize("place", ["updates", "weights", "chain"])
def test_a_skip_that_comes_too_late_is_an_error_and_moves_nothing(place):
    weights = pair()
    optimizer = Chain(weights, Momentum(), *[SkipsAt(0)] * (place == "chain"), LR(1))
    if place != "chain":
        gv.attach(optimizer, **{place: SkipsAt(0)})
    with pytest.raises(RuntimeError, match="cannot be undone"):
        moves(optimizer, [1])
    assert weights[0] == 0


def test_may_skip_is_set_by_a_call_of_skip_alone():
    class HasItsOwn(gv.Rule):
        def __init__(self, options):
            self.skip = int(options.skip)

        def apply(self, tensors, context):
            return [*tensors[self.skip :], "skip"]

    assert SkipsAt.may_skip and not HasItsOwn.may_skip and not gv.ClipNorm.may_skip


def test_a_count_that_is_first_asked_for_after_a_checkpoint_is_not_lost():
    class Late(gv.Rule):
        def apply(self, tensors, context):
            seen.extend([context.step] if tensors[0] > 5 else [])
            return tensors

    seen = []
    moves(first := attached(pair(), Late()), [1, 1, 1])
    assert "gradvalve" not in first.state_dict()["param_groups"][0]
    (second := attached(pair(), Late())).load_state_dict(first.state_dict())
    moves(second, [10])
    assert seen == [3]


class Reader(gv.Rule):
    reads_only = True

    def apply(self, tensors, context):
        self.tensors, self.norm = tensors, context.norm(tensors).item()


@places
def test_a_rule_that_only_reads_gets_no_copies(place):
    rule, weights = Reader(), pair()
    assert moves(place(weights, rule, gv.SkipNonFinite()), [5]) == [True]
    assert all(seen is weight.grad for seen, weight in zip(rule.tensors, weights, strict=True))
    assert rule.norm == pytest.approx(5) == rule.stats.norm and rule.stats.acted == 0


@pytest.mark.parametrize("place", ["grads", "updates", "weights", "state", "hook"])
def test_a_rule_that_only_reads_changes_no_bit(place):
    def train(rule):
        torch.manual_seed(0)
        model = nn.Linear(5, 3)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        if rule and place != "hook":
            gv.attach(optimizer, **{place: {"exp_avg": rule} if place == "state" else rule})
        for x in torch.randn(3, 5):
            (gv.hook(rule, model(x)) if rule and place == "hook" else model(x)).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(rule := Reader()), train(None), rtol=0, atol=0)
    assert rule.stats.calls == 3


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: 2 * x])
def test_a_false_claim_to_only_read_is_an_error(change):
    class Liar(Reader):
        def apply(self, tensors, context):
            return list(map(change, tensors))

    with pytest.raises(RuntimeError, match="declares reads_only"):
        moves(attached(pair(), Liar()), [1])


@pytest.mark.parametrize("way", ["named", "params", "chain", "unnamed"])
def test_names(way):
    class Names(gv.Rule):
        def apply(self, tensors, context):
            self.names = context.names
            return tensors

    model, rule = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), Names()
    model[0].bias.requires_grad_(False)
    if way == "chain":
        optimizer = chained(model, rule)
    else:
        optimizer = torch.optim.SGD(model.named_parameters() if way == "named" else model.parameters())
        gv.attach(optimizer, grads=rule, params=model if way == "params" else None)
    model(torch.ones(2)).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step(), optimizer.step()
    assert len(caught) == (way == "unnamed")
    positions = [f"param_groups[0]['params'][{number}]" for number in (0, 2, 3)]
    assert rule.names == (positions if way == "unnamed" else ["0.weight", "1.weight", "1.bias"])
