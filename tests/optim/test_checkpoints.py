import copy
from pathlib import Path

import pytest
import torch
from torch import optim

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, Muon, Route, WeightDecay
from tests.places import give_gradients

# Written by `fixture()` at format version 1. It must load in every later release: never write it again.
VERSION_1 = Path(__file__).with_name("checkpoint_v1.pt")
LONG_RUN = Path(__file__).with_name("checkpoint_v1_long_run.pt")  # Likewise, by `fixture(long_run)`.


def new_weights(width=3):
    return [
        torch.linspace(-1, 1, 2 * width).view(2, width).requires_grad_(),
        torch.ones(2, requires_grad=True),
    ]


def train(optimizer, steps):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        give_gradients(
            weights, [(w.detach() * step).sin() * (1 + 9 * (step % 5 == 0)) + 0.1 for w in weights]
        )
        optimizer.step()
    return weights


def attached(weights, **rules):
    gv.attach(optimizer := optim.Adam(weights, 0.1), **rules)
    return optimizer


def every_history(weights):
    optimizer = Chain(
        weights, gv.ZClip(warmup=3, max_norm=None), Adam(), gv.AdaGC(warmup=2), WeightDecay(0.1), LR(0.1)
    )
    gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.AutoClip(90)], updates=gv.AutoClip(50, history=4))
    return optimizer


def long_run(weights):
    fork = Route(lambda weight: weight.ndim == 2, [Muon(), LR(0.02)], [Adam(), LR(0.1)])
    rules = [gv.SkipSpike(z=2, warmup=3), gv.ClipNorm(lambda step: 4 / (1 + step))]
    gv.attach(optimizer := Chain(weights, fork), grads=rules)
    return optimizer


def fixture(make=every_history):
    optimizer = make(new_weights())
    stored = copy.deepcopy({"weights": train(optimizer, range(1, 9)), "optimizer": optimizer.state_dict()})
    return {**stored, "later": train(optimizer, range(9, 16))}


def test_version_1_still_loads_and_goes_on(device):
    stored = torch.load(VERSION_1, weights_only=True, map_location=device)
    assert stored["optimizer"]["param_groups"][0]["gradvalve"]["version"] == 1
    optimizer = every_history(stored["weights"])
    optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(train(optimizer, range(9, 16)), stored["later"])


def test_a_stored_step_count_spike_history_and_route_go_on(device):
    stored = torch.load(LONG_RUN, weights_only=True, map_location=device)
    optimizer = long_run(stored["weights"])
    optimizer.load_state_dict(stored["optimizer"])
    matrix, vector = train(optimizer, range(9, 16))
    torch.testing.assert_close(vector, stored["later"][1], rtol=0, atol=2e-3)
    torch.testing.assert_close(matrix, stored["later"][0], rtol=0, atol=5e-3)  # Muon works in bfloat16.


def test_attach_adopts_a_history_that_a_plain_optimizer_loaded():
    first = attached(new_weights(), grads=gv.AutoClip())
    gv.attach(first, updates=gv.AutoClip(50))
    second = optim.Adam(copy.deepcopy(train(first, range(1, 9))), 0.1)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    gv.attach(second, grads=gv.AutoClip())
    gv.attach(second, updates=gv.AutoClip(50))
    assert all(map(torch.equal, train(first, range(9, 16)), train(second, range(9, 16))))


def test_a_checkpoint_from_before_the_rules_starts_them_afresh():
    train(plain := optim.Adam(new_weights(), 0.1), range(1, 4))
    train(used := attached(new_weights(), grads=gv.AutoClip(0)), range(1, 4))
    used.load_state_dict(plain.state_dict())
    weights = used.param_groups[0]["params"]
    give_gradients(weights, [torch.full_like(weight, 99) for weight in weights])
    used.step()
    assert weights[1].grad.tolist() == [99, 99] and used.state[weights[1]]["step"] == 4


def test_a_users_rule_keeps_a_history_too():
    class Fading(gv.Rule):
        keeps_history = True

        def apply(self, tensors, context):
            context.history["steps"] = context.history.get("steps", 0) + 1
            return [tensor / context.history["steps"] for tensor in tensors]

    first = attached(new_weights(), updates=Fading())
    second = attached(copy.deepcopy(train(first, range(1, 5))), updates=Fading())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert all(map(torch.equal, train(first, range(5, 8)), train(second, range(5, 8))))


def test_removing_rules_drops_their_history_but_not_from_a_state_dict():
    optimizer = optim.Adam(new_weights())
    with gv.attach(optimizer, grads=gv.ZClip()):
        train(optimizer, [1])
        checkpoint = optimizer.state_dict()
    assert (
        "gradvalve" not in optimizer.param_groups[0]
        and checkpoint["param_groups"][0]["gradvalve"]["histories"]
    )


def with_record(**changes):
    def make(weights):
        optimizer = attached(weights, grads=gv.ZClip())
        optimizer.register_state_dict_post_hook(
            lambda _, saved: saved["param_groups"][0]["gradvalve"].update(changes)
        )
        return optimizer

    return make


def z_clipped(weights):
    return attached(weights, grads=gv.ZClip())


def adam_chain(weights):
    return Chain(weights, Adam(), WeightDecay(0.1), LR(0.1))


@pytest.mark.parametrize(
    ("saved_by", "loaded_by", "reason"),
    [
        (lambda w: attached(w, grads=gv.AutoClip()), z_clipped, "history for"),
        (lambda w: attached(w, updates=gv.ZClip()), z_clipped, "history for"),
        (
            lambda w: attached(w, grads=gv.AutoClip(history=5)),
            lambda w: attached(w, grads=gv.AutoClip()),
            "not fit",
        ),
        (
            lambda w: attached(w, grads=gv.AutoClip()),
            lambda w: attached(w, grads=gv.AutoClip(history=5)),
            "not fit",
        ),
        (with_record(version=2), z_clipped, "format version 2"),
        (with_record(histories=3), z_clipped, "damaged"),
        (lambda w: z_clipped(new_weights(4)), z_clipped, "has shape"),
        (lambda w: adam_chain(new_weights(4)), adam_chain, "has shape"),
        (lambda w: adam_chain(w[:1]), adam_chain, "size"),
        (lambda w: Chain(w, Lion(), LR(0.1)), adam_chain, "chain of Lion"),
        (
            lambda w: Chain(w, LR(1), Momentum()),
            lambda w: Chain(w, Momentum(), LR(1)),
            "chain of LR, Momentum",
        ),
        (optim.Adamax, adam_chain, "keeps the state"),
        (lambda w: optim.Adam(w, weight_decay=0.1), adam_chain, "decay before Adam"),
        (lambda w: optim.AdamW(w, maximize=True), adam_chain, "maximize"),
    ],
)
def test_a_mismatch_is_refused_before_anything_changes(saved_by, loaded_by, reason):
    train(source := saved_by(new_weights()), range(1, 4))
    ours, control = loaded_by(new_weights()), loaded_by(new_weights())
    train(ours, range(1, 3)), train(control, range(1, 3))
    with pytest.raises(ValueError, match=reason):
        ours.load_state_dict(source.state_dict())
    assert all(map(torch.equal, train(ours, range(3, 6)), train(control, range(3, 6))))


def test_attach_refuses_a_loaded_history_of_other_rules():
    plain = optim.Adam(new_weights())
    plain.load_state_dict(z_clipped(new_weights()).state_dict())
    with pytest.raises(ValueError, match="Attach the rules that it was saved with"):
        gv.attach(plain, grads=gv.AdaGC())


@pytest.mark.parametrize(
    ("saver", "loader", "width"),
    [
        (optim.SGD, optim.Adam, 3),
        (optim.Adam, optim.SGD, 3),
        (optim.RMSprop, optim.SGD, 3),
        (optim.Adagrad, optim.Adagrad, 4),
    ],
)
def test_the_checkpoint_of_another_optimizer_changes_nothing(saver, loader, width):
    train(other := saver(new_weights(width), 0.1), [0])
    gv.attach(optimizer := loader(new_weights(), 0.1), grads=gv.ZClip())
    twin = copy.deepcopy(optimizer)
    train(optimizer, [0]), train(twin, [0])
    with pytest.raises(ValueError, match="Nothing was loaded"):
        optimizer.load_state_dict(other.state_dict())
    assert all(map(torch.equal, train(optimizer, [1]), train(twin, [1])))


@pytest.mark.parametrize("removes_again", [False, True])
def test_a_run_resumes_after_a_rule_was_removed(removes_again):
    first = optim.Adam(new_weights(), 0.1)
    with gv.attach(first, grads=gv.ZClip()):
        gv.attach(first, grads=gv.ZClip(warmup=2, max_norm=None))
        weights = train(first, range(4))
    second = optim.Adam(copy.deepcopy(weights), 0.1)
    with gv.attach(second, grads=gv.ZClip() if removes_again else []):
        gv.attach(second, grads=gv.ZClip(warmup=2, max_norm=None))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert all(map(torch.equal, train(first, range(4, 12)), train(second, range(4, 12))))


def test_another_librarys_state_may_have_any_shape():
    class RowWise(optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["sum"] = weight.grad.sum(-1, keepdim=True)

    first, second = RowWise(new_weights(), {}), RowWise(new_weights(), {})
    train(first, [0])
    gv.attach(second, grads=gv.ClipValue(1))
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["state"][0]["sum"].shape == (2, 1)
