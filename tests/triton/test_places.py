"""Rules, attach and Chain from end to end on the Triton kernels."""

import pytest
import torch

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, WeightDecay
from tests.oracles import ADAPTIVE, STATELESS
from tests.places import PLACES, give_gradients

pytestmark = [pytest.mark.heavy, pytest.mark.triton]


def random_tensors():
    return [3 * torch.randn(3, 4), torch.randn(5)]


def check(rule, oracle, place, launches):
    tensors = random_tensors()
    found = PLACES[place](rule, tensors)
    torch.testing.assert_close(
        [t.double() for t in found], oracle([t.double() for t in tensors]), atol=1e-6, rtol=1e-6
    )
    assert "run_program" in launches


@pytest.mark.parametrize("place", PLACES)
def test_a_list_of_rules_in_every_place(place, launches):
    make, oracle = STATELESS["list"]
    check(make(), oracle, place, launches)


@pytest.mark.parametrize("name", ["value-tensor", "norm-3", "norm-each", "rms", "users-rule"])
def test_rules_on_updates(name, launches):
    make, oracle = STATELESS[name]
    check(make(), oracle, "updates", launches)


def test_an_adaptive_rule(launches):
    make, make_oracle = ADAPTIVE["auto-window"]
    weights, oracle = [t.requires_grad_() for t in random_tensors()], make_oracle()
    optimizer = torch.optim.SGD(weights, lr=0)
    gv.attach(optimizer, grads=make())
    for size in (1, 2, 5):
        gradients = [size * tensor for tensor in random_tensors()]
        give_gradients(weights, gradients)
        optimizer.step()
        torch.testing.assert_close([weight.grad for weight in weights], oracle(gradients, weights))
    assert "finish_norms" in launches


def test_a_chain_is_adamw_in_one_launch_a_step(launches):
    ours = [tensor.requires_grad_() for tensor in random_tensors()]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    groups = [[{"params": weights[:1]}, {"params": weights[1:], "lr": 0.3}] for weights in (ours, theirs)]
    chain = Chain(groups[0], Adam(), WeightDecay(0.1), LR(0.1))
    adamw = torch.optim.AdamW(groups[1], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        gradients = random_tensors()
        for weights, optimizer in ((ours, chain), (theirs, adamw)):
            give_gradients(weights, gradients)
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert launches == ["run_program"] * 3
