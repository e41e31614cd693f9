"""A step that raises, other hooks on the optimizer, and the wrapper that `attach` puts around `step`."""

import contextlib
import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.optim import LR, Chain


def failing(**rules):
    """Adam refuses the second group, after moving the first."""
    weight, table = torch.zeros(2, requires_grad=True), nn.Embedding(3, 2, sparse=True)
    optimizer = optim.Adam([{"params": [weight]}, {"params": table.parameters()}], lr=0.1)
    handle = gv.attach(optimizer, **rules) if rules else None
    return optimizer, handle


def fail(optimizer, step=None):
    (weight,), (table,) = (group["params"] for group in optimizer.param_groups)
    (weight.sum() + nn.functional.embedding(torch.tensor([0]), table, sparse=True).sum()).backward()
    with pytest.raises(RuntimeError, match="sparse"):
        (step or optimizer.step)()
    return weight


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduled", ["never", "before", "after"])
@pytest.mark.parametrize(
    "duplicate", [None, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_the_weights_go_back_and_the_state_is_clipped(scheduled, duplicate):
    optimizer, _ = failing()
    schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)] if scheduled == "before" else []
    gv.attach(optimizer, updates=gv.ClipValue(1e-3), state={"exp_avg": gv.ClipValue(0.01)})
    optimizer = duplicate(optimizer) if duplicate else optimizer
    if scheduled == "after":
        schedulers.append(optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    weight = fail(optimizer)
    assert not weight.any() and optimizer.state[weight]["exp_avg"].tolist() == pytest.approx([0.01, 0.01])
    optimizer.param_groups[1]["params"][0].grad = None
    optimizer.step()
    assert weight.tolist() == pytest.approx([-1e-3, -1e-3])
    for scheduler in schedulers if duplicate is None else ():
        scheduler.step()  # It warns if it has not seen the optimizer's step.


def test_a_step_that_was_looked_up_too_early_cannot_be_undone_and_says_so():
    optimizer, _ = failing()
    early = optimizer.step
    gv.attach(optimizer, updates=gv.ClipValue(1e-3))
    fail(optimizer, early)
    optimizer.zero_grad()
    with pytest.warns(RuntimeWarning, match="was not limited"):
        optimizer.step()


def test_lbfgs_whose_closure_raises_on_the_way():
    weight, calls = torch.zeros(1, requires_grad=True), iter(range(2))
    gv.attach(optimizer := optim.LBFGS([weight]), updates=gv.ClipValue(0.1))

    def closure():
        next(calls), optimizer.zero_grad(), (loss := (weight - 10).pow(4).sum()).backward()
        return loss

    with pytest.raises(StopIteration):
        optimizer.step(closure)
    assert weight == 0 and not optimizer.state


@pytest.mark.parametrize("earlier_steps", [0, 4])
def test_asgds_average_goes_back_too(earlier_steps):
    weight, table = torch.zeros(2, requires_grad=True), nn.Embedding(3, 2, sparse=True)
    optimizer = optim.ASGD([{"params": [weight]}, {"params": table.parameters()}], lr=1, t0=1)
    gv.attach(optimizer, updates=gv.ClipValue(1e-3))
    for _ in range(earlier_steps):
        weight.grad = torch.ones(2)
        optimizer.step()
    before = optimizer.state[weight].get("ax", weight).clone()
    fail(optimizer)
    assert torch.equal(optimizer.state[weight]["ax"], before)


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_outlives_its_optimizer_and_then_frees_the_state(scheduled):
    optimizer = optim.Adam([weight := torch.zeros(1, requires_grad=True)], lr=1)
    scheduled and optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    gv.attach(optimizer, updates=gv.ClipValue(0.25))
    weight.grad = torch.ones(1)
    (step := optimizer.step)()
    moment = weakref.ref(optimizer.state[weight]["exp_avg"])
    del optimizer
    step()
    assert weight == -0.5 and moment().item() == pytest.approx(0.19)
    del step
    assert moment() is None


def test_other_hooks_see_clipped_weights_and_cannot_undo_the_step():
    weight, seen = torch.zeros(1, requires_grad=True), []
    optimizer = optim.SGD([weight], lr=1)
    optimizer.register_step_post_hook(lambda *_: (seen.append(weight.item()), 1 / 0))
    gv.attach(optimizer, updates=gv.ClipValue(0.25))
    weight.grad = torch.ones(1)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert seen == [-0.25] and weight == -0.25


def test_a_skipped_step_that_raises_gives_the_gradients_back():
    class Fussy(optim.SGD):
        def step(self):
            raise KeyError

    weight = torch.zeros(1, requires_grad=True)
    gv.attach(optimizer := Fussy([weight]), grads=gv.SkipNonFinite(), updates=gv.ClipValue(1))
    weight.grad = torch.tensor([torch.inf])
    with pytest.raises(KeyError):
        optimizer.step()
    assert weight.grad == torch.inf


def test_the_wrapper_looks_like_the_method_and_goes_with_the_rules():
    optimizer, handle = failing(updates=gv.ClipValue(1))
    assert (
        list(inspect.signature(optimizer.step).parameters) == ["closure"]
        and optimizer.step.__self__ is optimizer
    )
    gv.attach(optimizer, grads=gv.ClipValue(1))
    handle.remove()
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("chained", [False, True])
def test_a_shallow_copy_outlives_the_original(chained):
    weight = torch.zeros(1, requires_grad=True)
    gv.attach(
        original := Chain([weight], LR(1)) if chained else optim.SGD([weight], 1), updates=gv.ClipValue(0.25)
    )
    twin = copy.copy(original)
    del original
    twin = pickle.loads(pickle.dumps(twin))
    (weight,) = twin.param_groups[0]["params"]
    weight.grad = torch.ones(1)
    twin.step()
    assert weight == -0.25


@pytest.mark.heavy
@pytest.mark.cpu_only
def test_accelerate_with_a_scaler():
    from accelerate import Accelerator

    accelerator = Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    optimizer = accelerator.prepare(failing()[0])
    gv.attach(optimizer, updates=gv.ClipValue(1e-3))
    accelerator.scaler.scale(torch.ones(()))
    assert not fail(optimizer).any()


@pytest.mark.heavy
@pytest.mark.cpu_only
def test_fabrics_optimizer_is_unwrapped():
    from lightning.fabric import Fabric

    layer = nn.Linear(1, 1, bias=False)
    before = layer.weight.item()
    layer, optimizer = Fabric(accelerator="cpu").setup(layer, optim.SGD(layer.parameters(), 1))
    gv.attach(optimizer, updates=gv.ClipValue(0.25), params=layer)
    layer(torch.ones(1)).backward()
    optimizer.step()
    assert layer.weight.item() == pytest.approx(before - 0.25)


def test_a_failed_step_leaves_no_reference_cycle():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    gv.attach(optimizer, grads=gv.ClipNorm(1))
    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        reference = weakref.ref(optimizer)
        del optimizer
        assert reference() is None
    finally:
        gc.enable()
