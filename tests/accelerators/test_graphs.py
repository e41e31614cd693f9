"""A step that is captured in a CUDA graph is replayed as it would have run, or its capture is refused."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import gradvalve as gv
from gradvalve.engine.stats import Stats
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, Step, WeightDecay
from tests.oracles import ADAPTIVE, STATELESS
from tests.standin.graphs import captured

pytestmark = pytest.mark.accelerator
REFUSED = ("auto", "auto-100", "record")
RULES = {name: make for name, (make, _) in (STATELESS | ADAPTIVE).items() if name not in REFUSED}


def new_weights(dtype=torch.float32):
    weights = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in [(3, 4), (5,), (2, 2)]]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return weights


def trained(make_optimizer, device, *, replayed, steps=14, dtype=torch.float32, between=None):
    """Two steps to warm up, and then the rest. One gradient is a spike."""
    torch.manual_seed(0)
    optimizer = make_optimizer(weights := new_weights(dtype))
    step = optimizer.step
    for count in range(steps):
        if replayed and count == 2:
            step = captured(optimizer.step, device)
        for weight in weights:
            weight.grad.copy_(torch.randn_like(weight) * (1000 if count == steps - 3 else 1))
        step()
        if between:
            between(optimizer)
    return weights, optimizer


def assert_replays(make_optimizer, device, **options):
    (expected, eager), (found, replayed) = (
        trained(make_optimizer, device, replayed=r, **options) for r in (False, True)
    )
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(replayed.state_dict()["state"], eager.state_dict()["state"], rtol=0, atol=0)


def sgd_with(**places):
    def make(weights):
        gv.attach(optimizer := torch.optim.SGD(weights, 0.1, 0.5), **copy.deepcopy(places))
        return optimizer

    return make


@pytest.mark.parametrize("place", ["grads", "updates", "state", "chain"])
@pytest.mark.parametrize("name", RULES)
def test_every_rule_at_every_optimizer(name, place, device):
    if place == "chain":
        return assert_replays(lambda weights: Chain(weights, RULES[name](), LR(0.1)), device)
    rule = RULES[name]()
    assert_replays(sgd_with(**{place: {"momentum_buffer": rule} if place == "state" else rule}), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_step_of_a_chain(dtype, device):
    def make(weights):
        steps = Momentum(nesterov=True), Adam(amsgrad=True), RMSprop(centered=True), Adam(), WeightDecay(0.1)
        groups = [{"params": weights[:1], "betas": (0.0, 0.9), "lr": 0.2}, {"params": weights[1:]}]
        return Chain(groups, *steps, LR(0.1), gv.ClipValue(0.1), capturable=True)

    assert_replays(make, device, dtype=dtype)


@pytest.mark.parametrize("step", [Momentum, Lion])
def test_a_chain_that_counts_no_steps_needs_no_flag(step, device):
    assert_replays(lambda weights: Chain(weights, step(), LR(0.1)), device)


def test_a_replayed_adam_is_pytorchs_and_follows_a_rate_on_the_device(device):
    def anneal(optimizer):
        optimizer.param_groups[0]["lr"] *= 0.9

    def chain(weights):
        return Chain(weights, Adam(), LR(torch.tensor(1.0)), capturable=True)

    found, _ = trained(chain, device, replayed=True, between=anneal)
    expected, _ = trained(
        lambda weights: torch.optim.Adam(weights, 1.0), device, replayed=False, between=anneal
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


def test_a_replayed_zclip_stops_a_spike(device):
    weight = torch.zeros(1, requires_grad=True)
    gv.attach(optimizer := torch.optim.SGD([weight], 1.0), grads=gv.ZClip(max_norm=None))
    weight.grad = torch.ones(1)
    optimizer.step()
    replay = captured(optimizer.step, device)
    for gradient in [1.1, 1.0] * 19 + [1000.0]:
        weight.grad.fill_(gradient)
        replay()
    assert 1 < weight.grad.item() < 1.1


def test_the_clipping_functions_follow_a_limit_on_the_device(device):
    weights, limit, norm = new_weights(), torch.tensor(9.0), torch.zeros(())

    def clip():
        gv.clip_grad_value_(weights, limit)
        norm.copy_(gv.clip_grad_norm_(weights, limit))

    replay = captured(clip, device)
    limit.fill_(0.5)
    replay()
    assert_close(norm.item(), 0.5 * 21**0.5)
    assert_close(weights[1].grad, torch.full((5,), 0.5 / 21**0.5))


@pytest.mark.parametrize("make", [gv.ClipValue, gv.ClipNorm])
def test_statistics_count_replays_and_can_be_reset(make, device):
    rule, weights = make(5), new_weights()
    (optimizer := Chain(weights, rule, LR(0.1))).step()
    rule.reset_stats()
    replay = captured(optimizer.step, device)
    for step, size in [(replay, 9), (optimizer.step, 0), (replay, 7)]:
        for weight in weights:
            weight.grad.zero_()
        weights[1].grad[0] = size
        step()
    assert rule.stats == Stats(3, 2, 7)
    rule.reset_stats()
    assert rule.stats == Stats(0, 0, None)
    replay()
    assert rule.stats == Stats(1, 1, 7)


class Average(Step):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def init(self, weight):
        return {
            "average": torch.zeros_like(weight),
            "count": torch.zeros((), device="cpu") if self.how == "host" else 0,
        }

    def update(self, tensor, weight, state, group):
        if self.how == "replaces":
            state["average"] = state["average"].clone()
        if self.how in ("counts", "host"):
            state["count"] += 1
        return state["average"].lerp_(tensor, 0.1)


class Remembers(gv.Rule):
    def __init__(self, in_place):
        self.in_place = in_place

    def apply(self, tensors, context):
        total = context.history.setdefault("total", torch.ones(()))
        context.history["total"] = (total.add_ if self.in_place else total.add)(context.norm(tensors))
        return [tensor / total for tensor in tensors]


def test_the_users_own_parts_that_work_in_place(device):
    assert_replays(lambda weights: Chain(weights, Remembers(True), Average("in place"), LR(0.1)), device)


def on_cpu(value):
    return torch.tensor(value, device="cpu")


REFUSED = {
    "host counts": (lambda w: Chain(w, Adam(), LR(0.1)), r"Write Chain\(..., capturable=True\)"),
    "a rate on the CPU": (lambda w: Chain(w, LR(on_cpu(0.1))), "tensor on the CPU"),
    "a norm limit on the CPU": (sgd_with(grads=gv.ClipNorm(on_cpu(1.0))), "tensor on the CPU"),
    "a value limit on the CPU": (sgd_with(grads=gv.ClipValue(on_cpu(1.0))), "tensor on the CPU"),
    "skipping": (sgd_with(grads=gv.SkipNonFinite()), "SkipNonFinite.* reads a value"),
    "an unbounded history": (sgd_with(grads=gv.AutoClip()), "history=1000"),
    "a replaced history": (sgd_with(grads=Remembers(False)), "replaces its 'total'"),
    "a replaced state": (lambda w: Chain(w, Average("replaces"), LR(0.1)), "replaces its 'average'"),
    "a count in Python": (lambda w: Chain(w, Average("counts"), LR(0.1)), "replaces its 'count'"),
    "a count on the CPU": (
        lambda w: Chain(w, Average("host"), LR(0.1)),
        "'count' is no tensor on the device",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_replayed_is_refused_and_training_can_go_on(name, device):
    make, message = REFUSED[name]

    def try_to_capture(optimizer):
        with pytest.raises(RuntimeError, match=message):
            captured(optimizer.step, device)

    found, _ = trained(make, device, replayed=False, steps=3, between=try_to_capture)
    assert_close(found, trained(make, device, replayed=False, steps=3)[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: Chain(weights, Adam(), LR(0.1), capturable=True),
        lambda weights: Chain(weights, Momentum(), LR(0.1)),
        lambda weights: Chain(weights, Average("in place"), LR(0.1)),
        lambda weights: Chain(weights, gv.AdaGC(), LR(0.1)),
        sgd_with(grads=gv.ZClip()),
    ],
)
def test_a_first_step_is_refused(make, device):
    with pytest.raises(RuntimeError, match="Take a step outside the graph first"):
        captured(make(new_weights()).step, device)


@pytest.mark.parametrize("position", [0, 3])
def test_a_parameter_on_the_cpu_is_refused(position, device):
    (weights := new_weights()).insert(position, extra := torch.ones(2, device="cpu", requires_grad=True))
    extra.grad = torch.ones_like(extra)
    (optimizer := Chain(weights, Momentum(), LR(0.1))).step()
    for work in (optimizer.step, lambda: gv.clip_grad_value_(weights, 0.5)):
        with pytest.raises(RuntimeError, match="leave out its tensors on the CPU"):
            captured(work, device)


def test_decisions_on_the_host_are_refused(device):
    weights = new_weights()
    with pytest.raises(RuntimeError, match="error_if_nonfinite=True cannot be captured"):
        captured(lambda: gv.clip_grad_norm_(weights, 1, error_if_nonfinite=True), device)
    (optimizer := sgd_with(grads=gv.ClipNorm(1))(weights)).found_inf = torch.zeros(())
    with pytest.raises(RuntimeError, match="under a GradScaler cannot be captured"):
        captured(optimizer.step, device)


@pytest.mark.parametrize(("saved", "loaded"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_moves_between_the_two_kinds_of_chain(saved, loaded, device):
    def make(weights, capturable):
        return Chain(weights, gv.ZClip(warmup=2), Adam(), Adam(), LR(0.01), capturable=capturable)

    weights, first = trained(lambda w: make(w, saved), device, replayed=saved, steps=5, dtype=torch.bfloat16)
    for state in first.state.values():
        state["step_2"] += 300  # bfloat16 cannot hold it.
    torch.save(first.state_dict(), file := io.BytesIO())
    second = make(copies := copy.deepcopy(weights), loaded)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    for optimizer in (first, second, third := copy.deepcopy(second)):
        for weight, original in zip(optimizer.param_groups[0]["params"], weights, strict=True):
            weight.grad = original.grad
        optimizer.step()
    assert_close(copies, weights)
    assert second.state_dict()["param_groups"][0].get("capturable", False) == loaded
    for state in (*second.state.values(), *third.state.values()):
        assert (float(state["step"]), float(state["step_2"]), state["step"].is_cpu) == (6, 306, not loaded)
