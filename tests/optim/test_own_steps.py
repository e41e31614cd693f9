"""Subclasses of `optim.Step`, and the built-in steps' own `update`, which must be what their kernels compute."""

import copy
import functools
import io
import operator
import pickle
import weakref

import pytest
import torch

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, Step, WeightDecay
from tests.optim.test_chain import EQUIVALENTS, groups, train
from tests.places import give_gradients


class Adagrad(Step):
    defaults = {"eps": 1e-10}  # noqa: RUF012

    def init(self, weight):
        return {"step": torch.zeros((), device="cpu"), "sum": torch.zeros_like(weight)}

    def update(self, tensor, weight, state, group):
        state["step"] += 1
        return tensor.div_(state["sum"].addcmul_(tensor, tensor).sqrt() + group["eps"])


class Factored(Step):
    """Its keys depend on the weight, its state is shaped otherwise, and its names mean other things in torch.optim."""

    def init(self, weight):
        return {"mu": None} | (
            {"exp_avg_sq": torch.rand(len(weight), dtype=weight.dtype)} if weight.ndim > 1 else {}
        )

    def update(self, tensor, weight, state, group):
        state["mu"] = tensor if state["mu"] is None else state["mu"].lerp(tensor, 0.5)
        if weight.ndim < 2:
            return state["mu"]
        state["exp_avg_sq"] += tensor.flatten(1).square().mean(1)
        return state["mu"] / state["exp_avg_sq"].sum().sqrt()


class Calling(Step):
    def __init__(self, update, init=lambda weight: {}):
        self._update, self.init = update, init

    def update(self, *arguments):
        return self._update(*arguments)


def in_python(step):
    """The same built-in step, run through its `init` and `update`."""
    kind = type(step)
    twin = copy.copy(step)
    twin.__class__ = type(kind.__name__, (kind,), {"update": lambda self, *args: kind.update(self, *args)})
    return twin


def reloaded(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_step_of_ones_own_matches_torch_with_groups_and_a_scheduler():
    (ours, our_groups), (theirs, their_groups) = (groups(torch.float64, eps=0.1, lr=0.3) for _ in range(2))
    chain, stock = (
        Chain(our_groups, WeightDecay(0.1), Adagrad(), LR(0.1)),
        torch.optim.Adagrad(their_groups, 0.1, 0, 0.1),
    )
    for optimizer, weights in ((chain, ours), (stock, theirs)):
        train(optimizer, weights, range(30), torch.optim.lr_scheduler.StepLR(optimizer, 7))
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(
        [chain.state[w] for w in ours], [stock.state[w] for w in theirs], check_device=False
    )


@pytest.mark.parametrize("name", EQUIVALENTS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_built_in_updates_match_torch(name, dtype):
    steps, stock, overrides = EQUIVALENTS[name]
    (ours, our_groups), (theirs, their_groups) = groups(dtype, **overrides), groups(dtype, **overrides)
    train(Chain(our_groups, *map(in_python, steps)), ours, range(30))
    train(stock(their_groups), theirs, range(30))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("step", [Lion(), RMSprop(eps=0.1, eps_inside_root=True), Momentum(0, dampening=0.5)])
def test_the_other_built_in_updates_match_their_kernels(step):
    (ours, our_groups), (fused, fused_groups) = groups(torch.float64), groups(torch.float64)
    train(Chain(our_groups, in_python(step), LR(0.1)), ours, range(30))
    train(Chain(fused_groups, step, LR(0.1)), fused, range(30))
    torch.testing.assert_close(ours, fused, rtol=1e-10, atol=1e-10)


def test_a_subclass_is_fused_unless_it_changes_the_formula(monkeypatch):
    class Preset(Adam):
        def __init__(self):
            super().__init__(eps=1.0)

    class Halved(Adam):
        def update(self, *arguments):
            return super().update(*arguments) / 2

    for step, expected in ((Halved(eps=1.0), -0.25), (Preset(), -0.5)):
        give_gradients([weight := torch.zeros(1, requires_grad=True)], [torch.ones(1)])
        Chain([weight], step, LR(1)).step()
        assert weight.item() == pytest.approx(expected)
        monkeypatch.setattr(torch.Tensor, "lerp_", None)  # Only `update` calls it.


def mixed(parameters):
    return Chain(parameters, gv.ZClip(warmup=2), Adagrad(eps=0.1), Factored(), Adam(), Factored(), LR(0.1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_it_resumes_bit_for_bit(dtype, how):
    weights, given = groups(dtype)
    train(first := mixed(given), weights, range(5))
    if how == "state_dict":
        resumed = [weight.detach().clone().requires_grad_() for weight in weights]
        second = mixed([{"params": resumed[:1]}, {"params": resumed[1:]}])
        second.load_state_dict(reloaded(first.state_dict()))
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
        resumed = [weight for group in second.param_groups for weight in group["params"]]
    draws = []
    for optimizer, tensors in ((first, weights), (second, resumed)):
        train(optimizer, tensors, [5])
        draws.append(torch.rand(1))
        train(optimizer, tensors, range(6, 10))
    torch.testing.assert_close([resumed, draws[0]], [weights, draws[1]], rtol=0, atol=0)


def test_names_that_are_taken_get_a_number_and_the_built_in_steps_keep_theirs():
    weights, given = groups()
    train(optimizer := mixed(given), weights, [0])
    built_in = {"step", "exp_avg", "exp_avg_sq"}
    assert optimizer.state[weights[0]].keys() == built_in | {"step_2", "sum", "mu", "mu_2"}
    assert optimizer.state[weights[2]].keys() - optimizer.state[weights[0]].keys() == {
        "exp_avg_sq_2",
        "exp_avg_sq_3",
    }
    assert (optimizer.defaults["eps"], optimizer.defaults["eps_2"]) == (1e-8, 0.1)


def test_a_second_count_survives_a_bfloat16_checkpoint():
    give_gradients(
        [weight := torch.zeros(1, dtype=torch.bfloat16, requires_grad=True)], [torch.ones(1).bfloat16()]
    )
    (optimizer := Chain([weight], Adam(), Adagrad(), LR(0.1))).step()
    optimizer.state[weight]["step_2"].fill_(1001)
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    assert optimizer.state[weight]["step_2"] == 1001


def test_state_is_cast_on_loading():
    (weights, given), (wide, wide_groups) = groups(), groups(torch.float64)
    train(first := Chain(given, Adagrad(), LR(0.1)), weights, [0])
    (second := Chain(wide_groups, Adagrad(), LR(0.1))).load_state_dict(first.state_dict())
    assert [value.dtype for value in second.state[wide[0]].values()] == [torch.float32, torch.float64]


def test_it_gets_a_copy_in_the_weights_dtype_and_init_runs_once():
    seen, inits = [], []
    step = Calling(lambda x, *_: seen.append(x.dtype) or x.mul_(2), lambda weight: inits.append(weight) or {})
    for dtype in (torch.float32, torch.bfloat16):
        give_gradients(
            [weight := torch.zeros(1, dtype=dtype, requires_grad=True)], [torch.ones(1, dtype=dtype)]
        )
        optimizer = Chain([weight], step, LR(1))
        optimizer.step(), optimizer.step()
        assert (weight.item(), weight.grad.item(), seen[-1]) == (-4, 1, dtype)
    assert len(inits) == 2


def test_a_skipped_step_makes_no_state_and_cleared_state_starts_afresh():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = Chain([weight], gv.SkipNonFinite(), Adagrad(), LR(1))
    for gradient, expected in ((torch.nan, 0), (3.0, -1), (5.0, -2)):
        weight.grad = torch.tensor([gradient])
        optimizer.step()
        assert (weight.item(), bool(optimizer.state)) == (expected, expected != 0)
        optimizer.state.clear()


def test_rules_can_be_attached_to_its_state():
    give_gradients([weight := torch.zeros(1, requires_grad=True)], [torch.full((1,), 3.0)])
    gv.attach(
        optimizer := Chain([weight], Adagrad(), LR(1)),
        updates=gv.ClipValue(0.5),
        state={"sum": gv.ClipValue(2)},
    )
    optimizer.step()
    assert (weight.item(), optimizer.state[weight]["sum"].item()) == (-0.5, 2)


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [
        (Calling(lambda *_: None), ValueError, r"given Tensor\[2\] but returned None"),
        (Calling(lambda x, *_: x.sum()), ValueError, r"returned Tensor\[\]"),
        (Calling(lambda x, *_: x.long()), TypeError, "torch.int64"),
        (
            Calling(lambda x, w, state, group: state.setdefault("late", x)),
            ValueError,
            "Return every key from init",
        ),
        (Calling(lambda x, *_: x, lambda weight: None), TypeError, "init must return a dict"),
        (Calling(lambda *_: 1 / 0), ZeroDivisionError, None),
    ],
)
def test_a_faulty_step_is_named_and_moves_no_weight(step, error, words):
    give_gradients([weight := torch.zeros(2, requires_grad=True)], [torch.ones(2)])
    with pytest.raises(error, match=words):
        Chain([weight], step, LR(1)).step()
    assert not weight.any()


@pytest.mark.parametrize(
    ("step", "words"),
    [(Step(), "must implement update"), (Adagrad(params=1), "defaults"), (Adagrad, "the class")],
)
def test_what_cannot_be_a_step_is_refused_at_once(step, words):
    with pytest.raises(TypeError, match=words):
        Chain([torch.zeros(1, requires_grad=True)], step, LR(1))


def test_a_checkpoint_that_does_not_fit_is_refused():
    weights, given = groups()
    train(optimizer := Chain(given, Adagrad(), LR(0.1)), weights, [0])
    with pytest.raises(ValueError, match="a chain of Adagrad, LR"):
        Chain(groups()[1], Factored(eps=1), LR(0.1)).load_state_dict(optimizer.state_dict())
    del (damaged := reloaded(optimizer.state_dict()))["state"][0]["sum"]
    with pytest.raises(ValueError, match="damaged"):
        optimizer.load_state_dict(damaged)
    optimizer.load_state_dict({**damaged, "state": dict(damaged["state"])})
    before = copy.deepcopy(weights)
    with pytest.raises(ValueError, match="has no 'sum', which Adagrad"):
        train(optimizer, weights, [1])
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


def stepped(*steps, dtype=torch.float32):
    """A weight of zero, and its chain, after one step on a gradient of one."""
    weight = torch.zeros(1, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    (optimizer := Chain([weight], *steps)).step()
    return weight, optimizer


def test_writing_to_defaults_without_init_changes_no_other_step():
    class Times(Step):
        def __init__(self, factor):
            self.defaults["factor"] = factor

        def update(self, tensor, weight, state, group):
            return tensor * group["factor"]

    assert stepped(Times(2), Times(3), LR(1))[0].item() == -6
    assert Step.defaults == {}


def test_it_may_return_a_view_of_the_weight_or_a_buffer_that_it_reuses():
    weight = torch.arange(4.0).view(2, 2).requires_grad_()
    weight.grad, expected = torch.ones(2, 2), weight - weight.T
    Chain([weight], LR(1), Calling(lambda x, weight, *_: weight.T)).step()
    assert torch.equal(weight, expected)

    buffer, weights = torch.zeros(1), [torch.zeros(1, requires_grad=True) for _ in range(2)]
    give_gradients(weights, [torch.ones(1), torch.full((1,), 3.0)])
    Chain(weights, Calling(lambda x, *_: buffer.copy_(x)), LR(1)).step()
    assert [weight.item() for weight in weights] == [-1, -3]


def test_a_write_to_the_group_raises_rather_than_being_lost():
    with pytest.raises(TypeError, match="item assignment"):
        stepped(Calling(lambda x, weight, state, group: operator.setitem(group, "count", 1)), LR(1))


def test_a_string_in_the_state_survives_a_checkpoint():
    weight, optimizer = stepped(Calling(lambda x, *_: x, lambda weight: {"phase": "warm"}), LR(1))
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    assert optimizer.state[weight] == {"phase": "warm"}


def test_its_parameters_can_be_swapped_and_are_freed_once_they_leave():
    weight, optimizer = stepped(Adagrad(), LR(1))
    torch.utils.swap_tensors(weight, torch.zeros(1, requires_grad=True))
    give_gradients([new := torch.zeros(1, requires_grad=True)], [torch.ones(1)])
    optimizer.param_groups[0]["params"], old = [new], weakref.ref(weight)
    del optimizer.state[weight], weight
    optimizer.step()
    assert old() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_subclass_may_add_settings_and_state(dtype):
    class Damped(Adam):
        defaults = {"first": 0.5}  # noqa: RUF012

        def __init__(self, lr):
            super().__init__()
            self.defaults["second"] = lr

        def init(self, weight):
            return super().init(weight) | {"later": None}

        def update(self, tensor, weight, state, group):
            return super().update(tensor, weight, state, group) * group["first"] * group["second"]

    class Rate(LR):
        pass

    assert stepped(Damped(lr=0.25), Rate(lr=1), dtype=dtype)[0].item() == pytest.approx(-0.125)


def test_an_override_runs_even_if_it_wraps_the_original():
    class Halved(Adam):
        @functools.wraps(Adam.update)
        def update(self, *arguments):
            return super().update(*arguments) / 2

    assert stepped(Halved(), LR(1))[0].item() == pytest.approx(-0.5)


def test_a_subclass_of_adam_refuses_a_checkpoint_with_the_other_kind_of_decay():
    weight, optimizer = stepped(in_python(Adam()), WeightDecay(0.1), LR(1))
    with pytest.raises(ValueError, match="weight decay before Adam"):
        optimizer.load_state_dict(torch.optim.Adam([weight], weight_decay=0.1).state_dict())
