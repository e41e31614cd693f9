import copy
import gc
import inspect
import math
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from tests.places import give_gradients


def variants():
    for name, kind in sorted(vars(optim).items()):
        if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer:
            accepted = inspect.signature(kind).parameters
            for options in [{}] + [{flag: True} for flag in ("foreach", "fused") if flag in accepted]:
                yield pytest.param(kind, options, id="-".join([name, *options]))


every_optimizer = pytest.mark.parametrize(("kind", "options"), list(variants()))


def weight(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def step_with(optimizer, *gradients):
    give_gradients([w for group in optimizer.param_groups for w in group["params"]], gradients)
    optimizer.step()


def problem(kind, options):
    torch.manual_seed(0)
    table = nn.Embedding(6, 4, sparse=kind is optim.SparseAdam)
    optimizer = kind(table.parameters(), lr=0.3, **options)

    def closure():
        optimizer.zero_grad()
        loss = (table(torch.tensor([0, 2, 2, 5])) - 3).pow(4).mean()
        loss.backward()
        return loss

    return table.weight, optimizer, closure


@every_optimizer
def test_the_update_of_every_optimizer_is_clipped(kind, options):
    (ours, attached, closure), (plain, stock, stock_closure) = problem(kind, options), problem(kind, options)
    gv.attach(attached, updates=gv.ClipValue(5e-4))
    for _ in range(1 if kind is optim.LBFGS else 4):
        old = plain.detach().clone()
        attached.step(closure), stock.step(stock_closure)
        assert (plain - old).abs().max() > 5e-4
        plain.detach().copy_(plain.detach().clamp(old - 5e-4, old + 5e-4))
        torch.testing.assert_close(ours, plain)


@every_optimizer
def test_the_gradient_of_every_optimizer_is_clipped(kind, options):
    (ours, attached, closure), (plain, stock, stock_closure) = problem(kind, options), problem(kind, options)
    gv.attach(attached, grads=gv.Scale(0.5))
    for _ in range(3):
        attached.step(closure=closure)
        stock.step(lambda: (stock_closure(), plain.grad.mul_(0.5))[0])
    torch.testing.assert_close(ours, plain)


@every_optimizer
def test_rules_that_do_not_act_change_no_bit(kind, options):
    (ours, attached, closure), (plain, stock, stock_closure) = problem(kind, options), problem(kind, options)
    idle = [gv.ClipValue(1e30), gv.ClipNorm(1e30), lambda tensors: tensors]
    gv.attach(attached, grads=idle, updates=idle)
    for _ in range(4):
        assert attached.step(closure) == stock.step(stock_closure)
    assert torch.equal(ours, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_idle_rules_change_no_bit_in_other_dtypes(dtype):
    start, gradient = torch.randn(2, 5000).to(dtype)
    pair = [optim.Adam([start.clone().requires_grad_()], lr=0.3, eps=1e-3) for _ in range(2)]
    idle = [gv.ClipValue(9), gv.each(lambda t: t)]
    gv.attach(pair[0], updates=idle, state={"exp_avg": idle})
    for optimizer in pair * 2:
        step_with(optimizer, gradient)
    assert torch.equal(*[optimizer.param_groups[0]["params"][0] for optimizer in pair])


def test_clipping_the_momentum_forgets_a_spike():
    optimizer = optim.SGD([w := weight(0.0)], lr=0.1, momentum=0.9)
    gv.attach(optimizer, updates=gv.ClipValue(0.1), state={"momentum_buffer": gv.ClipValue(1)})
    for gradient in [1000.0] + [0.0] * 150:
        step_with(optimizer, torch.tensor([gradient]))
    assert w.item() == pytest.approx(-1, rel=1e-4)


def test_lbfgs_converges_under_an_update_clip():
    optimizer = optim.LBFGS([w := weight(0.0)], max_iter=1)
    gv.attach(optimizer, updates=gv.ClipValue(0.1))
    for _ in range(150):
        optimizer.step(lambda: (optimizer.zero_grad(), (loss := (w - 10).square().sum()), loss.backward())[1])
    assert w.item() == pytest.approx(10, abs=0.01)


def test_gradients_are_clipped_once_after_accumulation():
    gv.attach(optimizer := optim.SGD([w := weight(0.0)], lr=1), grads=gv.ClipValue(1))
    (3 * w).backward(), (-2 * w).backward()
    optimizer.step()
    assert w.item() == -1


def test_a_subclass_that_calls_super_runs_the_rules_once_also_after_an_error():
    class Fussy(optim.SGD):
        fails = True

        def step(self, closure=None):
            super().step(closure)
            if self.fails:
                raise KeyError

    optim.SGD([weight(0.0)])
    optimizer = Fussy([w := weight(0.0)], lr=1)
    gv.attach(optimizer, grads=gv.Scale(0.5), updates=gv.Scale(0.5))
    with pytest.raises(KeyError):
        step_with(optimizer, torch.zeros(1))
    optimizer.fails = False
    step_with(optimizer, torch.ones(1))
    assert w.item() == -0.25


def test_params_narrow_a_second_call_appends_and_handles_remove():
    optimizer = optim.SGD([a := weight(0.0), b := weight(0.0)], lr=1)
    first = gv.attach(optimizer, grads=gv.ClipValue(1), params=a)
    second = gv.attach(optimizer, grads=gv.Scale(3), updates=gv.ClipValue(10), params=[b, a])
    a.grad = b.grad = torch.tensor([5.0])
    optimizer.step()
    assert (a.item(), b.item()) == (-3, -10)
    first.remove(), second.remove(), second.remove()
    step_with(optimizer, torch.tensor([20.0]), torch.tensor([20.0]))
    assert (a.item(), b.item()) == (-23, -30) and vars(optimizer).keys() == vars(optim.SGD([a])).keys()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_frozen_unused_and_added_parameters():
    tied, unused, frozen, added = weight(0.0), weight(0.0), torch.zeros(1), weight(0.0)
    optimizer = optim.SGD([tied, tied, unused, frozen], lr=1)
    gv.attach(optimizer, updates=gv.Normalize(5))
    optimizer.add_param_group({"params": added})
    (1.5 * tied + 4 * added).backward()
    optimizer.step()
    assert [w.item() for w in (tied, unused, frozen, added)] == pytest.approx([-3, 0, 0, -4])


def test_weights_stay_in_their_buffer():
    flat = torch.zeros(4)
    gv.attach(optimizer := optim.SGD([nn.Parameter(flat[1:3])], lr=1), updates=gv.ClipValue(1))
    step_with(optimizer, torch.tensor([5.0, -5.0]))
    assert flat.tolist() == [0, -1, 1, 0]


def test_an_infinite_weight_that_does_not_move_stays():
    gv.attach(optimizer := optim.SGD([w := weight(-math.inf, 0.0)], lr=1), updates=gv.ClipNorm(1))
    step_with(optimizer, torch.tensor([0.0, 5.0]))
    assert w.tolist() == [-math.inf, -1]


def fail(tensors):
    raise KeyError("the rule failed")


@pytest.mark.parametrize(
    "rules",
    [{"grads": [gv.Scale(2), fail]}, {"updates": fail}, {"state": {"exp_avg": fail}}],
    ids=lambda rules: "".join(rules),
)
def test_a_rule_that_raises_leaves_the_weights(rules):
    optimizer = optim.Adam([a := weight(1.0), b := weight(2.0)])
    gv.attach(optimizer, updates=gv.Scale(2), params=b)
    gv.attach(optimizer, params=a, **rules)
    for _ in range(2):
        with pytest.raises(KeyError, match="rule failed"):
            step_with(optimizer, torch.ones(1), torch.ones(1))
        assert (a.item(), b.item(), a.grad.item()) == (1, 2, 1)


def test_an_unknown_state_key_names_the_right_one():
    gv.attach(optimizer := optim.AdamW([w := weight(1.0)]), state={"momentum_buffer": gv.ClipValue(1)})
    with pytest.raises(ValueError, match="AdamW keeps 'exp_avg' and 'exp_avg_sq'.*state={\"exp_avg\""):
        step_with(optimizer, torch.ones(1))
    gv.attach(optimizer := optim.SGD([w]), state={"momentum_buffer": gv.ClipValue(1)})
    with pytest.raises(ValueError, match="keeps no state"):
        step_with(optimizer, torch.ones(1))
    assert w.item() == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"grads": 1.0},
        {"grads": gv.ZClip(), "updates": "clip"},
        {"state": gv.ClipValue(1)},
        {"state": {"step": gv.ClipValue(1)}},
        {"grads": gv.ZClip(), "params": []},
        {"grads": gv.ZClip(), "params": weight(1.0)},
        {"grads": gv.ClipNorm(1, dim=3)},
        {"grads": [gv.ClipValue(1), gv.SkipNonFinite()]},
        {"updates": gv.SkipNonFinite()},
    ],
)
def test_bad_arguments_change_nothing(arguments):
    optimizer = optim.Adam([weight(1.0)])
    before = set(vars(optimizer)), optimizer.state_dict()
    with pytest.raises((TypeError, ValueError)):
        gv.attach(optimizer, **arguments)
    assert (set(vars(optimizer)), optimizer.state_dict()) == before


def test_optimizers_that_cannot_be_served_are_refused():
    class Wrapper(optim.Optimizer):
        def __init__(self):
            pass

    for optimizer in (
        nn.ReLU(),
        Wrapper(),
        optim.SGD([weight(1.0)], differentiable=True),
        optim.LBFGS([weight(1.0)]),
    ):
        with pytest.raises((TypeError, ValueError), match=r"\. (Write|Attach|Call|Check)"):
            gv.attach(optimizer, grads=gv.SkipNonFinite())


@pytest.mark.parametrize("in_chain", [False, True])
@pytest.mark.parametrize("closure", [False, True])
def test_skipping_leaves_everything_and_runs_out_of_patience(in_chain, closure):
    named, rules = [("bias", weight(1.0)), ("gain", weight(1.0))], [gv.SkipNonFinite(3), gv.ZClip()]
    optimizer = (
        gv.optim.Chain(named, *rules, gv.optim.Adam(), gv.optim.LR(1)) if in_chain else optim.AdamW(named)
    )
    if not in_chain:
        gv.attach(optimizer, grads=rules)
    gv.attach(optimizer, updates=gv.ClipValue(0.1, 0.2), state={"exp_avg": gv.Scale(0.5)})
    weights = [w for _, w in named]

    def step(value):
        tensors = [torch.ones(1), torch.tensor([value])]
        optimizer.step(lambda: give_gradients(weights, tensors)) if closure else step_with(
            optimizer, *tensors
        )

    step(math.nan), step(math.inf), step(1e30)
    before = copy.deepcopy((weights, optimizer.state_dict()["state"]))
    step(math.nan), step(math.inf)
    assert weights[1].grad.item() == math.inf
    with pytest.raises(RuntimeError, match="3 steps in a row.* in 'gain'"):
        step(math.nan)
    torch.testing.assert_close((weights, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert (rules[0].stats.acted, rules[1].stats.calls) == (5, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("in_chain", [False, True])
def test_half_weights_move_no_further_than_the_limit(dtype, in_chain):
    limit, w = 1.7 * torch.finfo(dtype).eps, weight(1.0, dtype=dtype)
    if in_chain:
        optimizer = gv.optim.Chain([w], gv.optim.LR(1), gv.ClipValue(limit))
    else:
        gv.attach(optimizer := optim.SGD([w], lr=1), updates=gv.ClipValue(limit))
    for _ in range(50):
        step_with(optimizer, torch.tensor([-1.0], dtype=dtype))
    assert 1 + 25 * limit < w.item() <= 1 + 50 * limit


def test_a_limit_below_the_spacing_warns_at_once():
    with pytest.warns(RuntimeWarning, match="too small"):
        gv.attach(optim.Adam([weight(1.0, dtype=torch.bfloat16)]), updates=gv.ClipValue(1e-3))
    with pytest.warns(RuntimeWarning, match="too small"):
        gv.optim.Chain([weight(1.0, dtype=torch.bfloat16)], gv.optim.LR(1), gv.ClipValue(1e-3))


@pytest.mark.parametrize(
    ("start", "dtype", "rule", "warns"),
    [
        ((1.0, 1e-9, 1e-9), torch.bfloat16, gv.ClipNorm(1e-3), True),
        ((1000.0, 0.1, 0.1), torch.float32, gv.ClipValue(1e-5), True),
        ((1000.0, 1000.0, 0.1), torch.float32, gv.ClipNorm(1e-5), True),
        ((1000.0, 0.1, 0.1), torch.float32, gv.ClipNorm(1e-5), False),
    ],
)
def test_a_freeze_warns_once(start, dtype, rule, warns):
    gv.attach(optimizer := optim.SGD([weight(*start, dtype=dtype)], lr=1), updates=rule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            step_with(optimizer, torch.ones(3, dtype=dtype))
    assert ["frozen" in str(warning.message) for warning in caught] == [True] * warns


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_their_rules(duplicate):
    optimizer = optim.SGD([w := weight(0.0)], lr=1)
    handle = gv.attach(optimizer, grads=gv.AutoClip(0), updates=gv.Scale(2), params=w)
    step_with(optimizer, torch.ones(1))
    twin_weight, twin, twin_handle = duplicate(duplicate((w, optimizer, handle)))
    step_with(twin, torch.tensor([9.0]))
    twin_handle.remove()
    step_with(twin, torch.tensor([9.0]))
    assert (w.item(), twin_weight.item()) == (-2, -13)


def test_an_optimizer_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        gv.attach(optimizer := optim.SGD([weight(0.0)]), grads=gv.ZClip(), updates=gv.ClipValue(1))
        step_with(optimizer, torch.ones(1))
        reference = weakref.ref(optimizer)
        del optimizer
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error")
def test_schedulers_see_the_same_optimizer():
    optimizer = optim.SGD([w := weight(0.0)], lr=1)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    gv.attach(optimizer, grads=gv.ClipValue(1))
    for _ in range(2):
        step_with(optimizer, torch.tensor([9.0]))
        scheduler.step()
    assert w.item() == -1.5


@pytest.mark.parametrize("chained", [False, True])
def test_a_compiled_step(chained):
    w = weight(0.0)
    optimizer = gv.optim.Chain([w], gv.optim.LR(1)) if chained else optim.SGD([w], lr=1)
    gv.attach(optimizer, grads=gv.Scale(0.5), updates=gv.Scale(0.5))
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for _ in range(2):
        w.grad = torch.ones(1)
        step()
    assert w.item() == -0.5
