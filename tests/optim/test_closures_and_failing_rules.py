"""Steps in which a rule raises, or something other than the optimizer writes to the weights."""

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.optim import LR, Chain


class ThirdParty(optim.SGD):
    def step(self, closure):
        return super().step(closure)


class SharpnessAware(optim.SGD):
    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight.data.add_(1)
        closure()
        weight.data.sub_(1)
        super().step()


@pytest.mark.parametrize("kind", [optim.SGD, ThirdParty, lambda weights, lr: Chain(weights, LR(lr))])
def test_what_the_closure_does_to_the_weights_is_not_an_update(kind):
    table = nn.Embedding.from_pretrained(torch.tensor([[3.0, 4.0]]), freeze=False, max_norm=1)
    gv.attach(optimizer := kind(table.parameters(), 1.0), updates=gv.ClipValue(0.01))
    optimizer.step(lambda: table(torch.tensor([0])).sum().backward())
    torch.testing.assert_close(table.weight, torch.tensor([[0.59, 0.79]]))


def test_a_detour_before_the_closure_is_not_taken_for_the_old_weights():
    weight = torch.zeros(1, requires_grad=True)
    gv.attach(optimizer := SharpnessAware([weight], 1.0), updates=gv.ClipValue(0.25))
    optimizer.step(lambda: weight.sum().backward())
    assert weight == -0.25


def test_parameters_in_the_same_memory_are_refused():
    whole = torch.zeros(4, 2)
    first, second, alias = nn.Parameter(whole[:2]), nn.Parameter(whole[2:]), nn.Parameter(whole[2:].T)
    gv.attach(optimizer := optim.SGD([first, second], 1.0), updates=gv.ClipValue(1))
    Chain([nn.Parameter(column) for column in whole.T], LR(1))
    optimizer.add_param_group({"params": [alias]})
    for refused in (optimizer.step, lambda: Chain([second, alias], LR(1))):
        with pytest.raises(ValueError, match="share their memory"):
            refused()


@pytest.mark.parametrize("place", ["grads", "updates"])
def test_a_fused_optimizer_under_a_scaler_goes_on_after_a_rule_raised(place, device):
    divisors = iter([0, 1])
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler(device.type)
    optimizer = optim.SGD([weight], 0.25, fused=True)
    gv.attach(optimizer, **{place: gv.each(lambda x: x * (1 / next(divisors)))})

    def step():
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)

    with pytest.raises(ZeroDivisionError):
        step()
    scaler.update()
    step()
    assert weight == 0.75


def test_state_that_a_rule_cannot_take_may_come_late():
    matrix, vector = torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    optimizer = optim.Adam([matrix, vector], 0.1)
    gv.attach(optimizer, state={"exp_avg": gv.ClipNorm(1, dim=1, per_tensor=True)})
    matrix.grad = torch.ones(2, 2)
    optimizer.step()
    before, vector.grad = matrix.detach().clone(), torch.ones(2)
    with pytest.raises(ValueError, match="cannot take a norm"):
        optimizer.step()
    assert torch.equal(matrix, before) and (vector == 1).all()


def test_a_second_attachment_that_fails_leaves_the_gradients():
    optimizer = optim.SGD([weight := torch.ones(1, requires_grad=True)], 1.0)
    gv.attach(optimizer, grads=gv.Scale(0.5))
    gv.attach(optimizer, grads=lambda gradients: None)
    weight.grad = torch.ones(1)
    with pytest.raises(ValueError, match="Return the same structure"):
        optimizer.step()
    assert weight.grad == 1 and weight == 1


def test_skipping_is_refused_where_the_weights_move_before_the_closure():
    weight = torch.zeros(1, requires_grad=True)
    gv.attach(optimizer := SharpnessAware([weight], 1.0), grads=gv.SkipNonFinite())
    with pytest.raises(RuntimeError, match="cannot skip a step of SharpnessAware"):
        optimizer.step(lambda: weight.sum().backward())
    assert weight == 0


def test_a_skipped_step_stays_skipped_when_the_closure_runs_again():
    class Twice(optim.SGD):
        def step(self, closure):
            closure()
            super().step(closure)

    weight, gradients = torch.zeros(1, requires_grad=True), iter([torch.nan, 5.0])
    gv.attach(optimizer := Twice([weight], 1.0), grads=gv.SkipNonFinite())
    optimizer.step(lambda: setattr(weight, "grad", torch.tensor([next(gradients)])))
    assert weight == 0


def test_a_closure_that_is_never_called_is_refused():
    class Deaf(optim.SGD):
        def step(self, closure):
            super().step()

    gv.attach(optimizer := Deaf([weight := torch.zeros(1, requires_grad=True)], 1.0), grads=gv.ClipValue(1))
    weight.grad = torch.tensor([100.0])
    with pytest.raises(RuntimeError, match="did not call the closure"):
        optimizer.step(lambda: None)
    assert weight == 0


def test_parameters_that_are_tied_before_the_first_step_are_refused_unless_frozen():
    first, second = (nn.Parameter(torch.zeros(2, 3)) for _ in range(2))
    optimizer = Chain([first, second], LR(1))
    second.data = first.data[:, :2]
    (first.sum() + second.sum()).backward()
    with pytest.raises(ValueError, match="share their memory"):
        optimizer.step()
    Chain([first, second.requires_grad_(False)], LR(1))
