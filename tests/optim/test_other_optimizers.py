"""Optimizers from outside PyTorch: small ones written here, and the real packages."""

import copy
import importlib

import pytest
import torch
from torch import nn, optim

import gradvalve as gv

pytestmark = pytest.mark.cpu_only


def model_and_step(make, dtype=torch.float32, width=8):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)).to(dtype)
    optimizer, x = make(list(model.parameters())), torch.randn(16, width, dtype=dtype)

    def step():
        """The largest change of a weight."""
        before = copy.deepcopy(list(model.parameters()))
        optimizer.zero_grad()
        (model(x) - 3).square().mean().backward()
        optimizer.step()
        return max((old - new).abs().max() for old, new in zip(before, model.parameters(), strict=True))

    return model, optimizer, step


class Descent(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for i, weight in enumerate(self.param_groups[0]["params"]):
            self.move(i, weight, self.state[weight], -0.1 * weight.grad if weight.grad is not None else 0)


class MastersInState(Descent):
    def move(self, i, weight, state, change):
        weight.copy_(state.setdefault("anything", weight.detach().float().clone()).add_(change))


class FlatMaster(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.flat = torch.cat([weight.detach().float().flatten() for weight in params])

    def move(self, i, weight, state, change):
        master = self.flat.split([w.numel() for w in self.param_groups[0]["params"]])[i]
        weight.copy_(master.view_as(weight).add_(change))


class MastersInModule(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.masters = nn.ParameterList(weight.detach().float().clone() for weight in params)

    def move(self, i, weight, state, change):
        weight.copy_(self.masters[i].add_(change))


class Lookahead(Descent):
    def __init__(self, params):
        super().__init__(params)
        self.behind, self.count = [weight.detach().clone() for weight in params], 0

    def move(self, i, weight, state, change):
        self.count += i == 0
        weight += change
        if self.count % 5 == 0:
            weight.copy_(self.behind[i].lerp_(weight, 0.5))


class Anchored(Descent):
    """It keeps the first weights, the last ones, the update and the gradient, and none of them comes back."""

    def move(self, i, weight, state, change):
        state.setdefault("first", weight.clone())
        state.update(last=weight.clone(), update=change, gradient=weight.grad.clone())
        weight += change


def real(path, **options):
    def make(weights):
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)(weights, **options)

    return pytest.param(make, id=path, marks=pytest.mark.heavy)


def around(path):
    def make(weights):
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)(optim.Adam(weights, 0.1))

    return pytest.param(make, id=path, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    "make",
    [
        MastersInState,
        FlatMaster,
        MastersInModule,
        Lookahead,
        real("schedulefree.AdamWScheduleFree", lr=0.1),
        real("schedulefree.SGDScheduleFree", lr=0.1),
        real("schedulefree.RAdamScheduleFree", lr=0.1),
        real("pytorch_optimizer.Ranger", lr=0.1),
        real("pytorch_optimizer.ScheduleFreeAdamW", lr=0.1),
        around("pytorch_optimizer.Lookahead"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:.*(freeze|frozen)")
def test_updates_refuses_an_optimizer_with_weights_of_its_own(make, dtype):
    model, optimizer, step = model_and_step(make, dtype)
    with pytest.raises(
        (ValueError, TypeError), match="its own copy of the weights|Attach to the optimizer that it"
    ):
        gv.attach(optimizer, updates=gv.ClipValue(0.01))
        for _ in range(8):
            before = copy.deepcopy(model.state_dict())
            assert step() <= 0.01001
    if "before" in locals():
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        with pytest.raises(ValueError, match="its own copy"):
            step()


@pytest.mark.heavy
def test_grads_suits_a_schedule_free_optimizer():
    from schedulefree import AdamWScheduleFree

    (ours, attached, step), (plain, stock, plain_step) = (model_and_step(AdamWScheduleFree) for _ in range(2))
    gv.attach(attached, grads=gv.ClipNorm(0.1))
    stock.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(plain.parameters(), 0.1) and None)
    for optimizer, take in ((attached, step), (stock, plain_step)):
        optimizer.train(), [take() for _ in range(5)], optimizer.eval()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        Anchored,
        real("prodigyopt.Prodigy", d0=0.1),
        real("bitsandbytes.optim.Adam8bit", lr=0.1),
        real("torchao.optim.Adam8bit", lr=0.1),
        real("pytorch_optimizer.Lion", lr=0.1),
        real("pytorch_optimizer.SOAP", lr=0.1),
        real("pytorch_optimizer.Adan", lr=0.1),
    ],
)
@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_updates_limits_the_others(make, starts_at_zero):
    model, optimizer, step = model_and_step(make, width=64)
    [nn.init.zeros_(weight) for weight in model.parameters() if starts_at_zero]
    gv.attach(optimizer, updates=gv.ClipValue(1e-3))
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
        assert max(step() for _ in range(6)).item() == pytest.approx(1e-3, rel=1e-3)


def test_a_weight_that_moves_without_a_gradient_is_limited_or_skipped_too():
    class Decaying(Descent):
        def move(self, i, weight, state, change):
            weight.mul_(0.5).add_(change)

    used, unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    gv.attach(optimizer := Decaying([used, unused]), grads=gv.SkipNonFinite(), updates=gv.ClipValue(0.25))
    for gradient in (1, torch.nan):
        used.grad = torch.full((1,), float(gradient))
        optimizer.step()
        assert (used, unused) == (0.75, 0.75)


@pytest.mark.parametrize("foreach", [False, True])
def test_asgd_averages_the_limited_weights(foreach):
    weight, expected = torch.zeros(1, requires_grad=True), torch.zeros(1)
    gv.attach(optimizer := optim.ASGD([weight], 1, t0=1, foreach=foreach), updates=gv.ClipValue(0.125))
    for _ in range(6):
        rate, weight.grad = float(optimizer.state[weight].get("mu", 1)), torch.ones(1)
        optimizer.step()
        expected += rate * (weight.detach() - expected)
    assert rate < 1 and weight == -0.75
    torch.testing.assert_close(optimizer.state[weight]["ax"], expected)


class Bytes(Descent):
    """It quantises the state of large tensors only."""

    def move(self, i, weight, state, change):
        dtype = torch.uint8 if weight.numel() >= 4096 else torch.float32
        state.update(state1=torch.ones_like(weight, dtype=dtype), absmax1=torch.ones(2))
        weight += change


@pytest.mark.parametrize("make", [Bytes, real("bitsandbytes.optim.Adam8bit"), real("torchao.optim.Adam8bit")])
@pytest.mark.parametrize("key", ["exp_avg", "state1", "absmax1"])
def test_state_refuses_quantised_moments(make, key):
    model, optimizer, step = model_and_step(make, width=64)
    before = copy.deepcopy(model.state_dict())
    gv.attach(optimizer, state={key: gv.ClipValue(1e-3)})
    for _ in range(2):
        with (
            pytest.raises(ValueError, match="quantised .* Clip the gradient"),
            torch.compiler.set_stance("force_eager"),
        ):
            step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.heavy
def test_state_clips_the_32_bit_moments_of_bitsandbytes():
    from bitsandbytes.optim import Adam32bit

    _, optimizer, step = model_and_step(Adam32bit, width=64)
    gv.attach(optimizer, state={"state1": gv.ClipValue(1e-3)})
    step()
    assert max(state["state1"].abs().max() for state in optimizer.state.values()) == torch.tensor(1e-3)
