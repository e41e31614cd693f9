"""Rules, hooks, attach and Chain never make the host wait for the device, and never mix devices.

With `--device`, the device itself reports each wait. Otherwise `meta` stands in for a GPU.
"""

import pytest
import torch

import gradvalve as gv
from gradvalve.engine import stats
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, WeightDecay
from tests.oracles import ADAPTIVE, STATELESS
from tests.places import PLACES, give_gradients, leaves_like
from tests.waiting import no_waiting

UNBOUNDED_HISTORY = ["auto", "auto-100"]
WITH_LIMIT = {
    "value": gv.ClipValue,
    "value-range": lambda limit: gv.ClipValue(-1, limit),
    "norm": gv.ClipNorm,
    "rows": lambda limit: gv.ClipNorm(limit, dim=-1, per_tensor=True),
    "normalize": gv.Normalize,
    "rms": gv.ClipRMS,
    "scale": gv.Scale,
    "nan-to-num": gv.NanToNum,
    "agc": gv.AGC,
    "z": lambda limit: gv.ZClip(max_norm=limit),
    "adagc": lambda limit: gv.AdaGC(max_norm=limit),
}


@pytest.fixture
def gpu(device, monkeypatch):
    if device.type != "cpu":
        return device
    monkeypatch.setattr(stats, "has_values", lambda tensor: True)  # So that rules count, as on a GPU.
    return torch.device("meta")


@pytest.fixture(params=["host", "device"])
def limit(request, gpu):
    return torch.tensor(0.5, device="cpu" if request.param == "host" else gpu)


def gradients(device, dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype, device=device) for shape in [(3, 4), ()]]


def check(work, tensors):
    with no_waiting(tensors[0].device):
        results = work(tensors)
    assert [(t.shape, t.dtype, t.device) for t in results] == [(t.shape, t.dtype, t.device) for t in tensors]


def check_steps(optimizer, weights):
    def two_steps(tensors):
        for _ in range(2):
            give_gradients(weights, tensors)
            optimizer.step()
        return weights

    check(two_steps, [torch.ones_like(weight) for weight in weights])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", STATELESS)
def test_every_rule_in_every_place(name, place, gpu):
    rule = STATELESS[name][0]()
    check(lambda tensors: PLACES[place](rule, tensors), gradients(gpu))


@pytest.mark.parametrize("place", ["grads", "updates", "state", "chain"])
@pytest.mark.parametrize("name", [name for name in ADAPTIVE if name not in UNBOUNDED_HISTORY])
def test_every_adaptive_rule_at_every_optimizer(name, place, gpu):
    rule, weights = ADAPTIVE[name][0](), leaves_like(gradients(gpu))
    optimizer = Chain(weights, rule, LR(1)) if place == "chain" else torch.optim.SGD(weights, 1, 0.5)
    if place != "chain":
        gv.attach(optimizer, **{place: {"momentum_buffer": rule} if place == "state" else rule})
    check_steps(optimizer, weights)


@pytest.mark.parametrize("name", WITH_LIMIT)
def test_a_tensor_limit(name, limit, gpu):
    rule = WITH_LIMIT[name](limit)
    check(lambda tensors: PLACES["chain"](rule, tensors), gradients(gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_step_of_a_chain(dtype, limit, gpu):
    weights = leaves_like(gradients(gpu, dtype))
    steps = [Momentum(nesterov=True), Adam(amsgrad=True), RMSprop(centered=True), Lion(), WeightDecay(0.1)]
    groups = [{"params": weights[:1], "lr": 0.1}, {"params": weights[1:]}]
    check_steps(Chain(groups, *steps, LR(limit), gv.ClipValue(1)), weights)


def test_the_clipping_functions(limit, gpu):
    def clip(tensors):
        give_gradients(weights := leaves_like(tensors), tensors)
        gv.clip_grad_value_(weights, limit)
        return [weights[0].grad, gv.clip_grad_norm_(weights, limit)]

    check(clip, gradients(gpu))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_tensor_loss_scale(dtype, limit, gpu):
    def hooked(tensors):
        inputs = leaves_like(tensors)
        with gv.loss_scale(4), gv.loss_scale(limit):
            return torch.autograd.grad(gv.hook(gv.ClipNorm(1), inputs), inputs, tensors)

    check(hooked, gradients(gpu, dtype))


@pytest.mark.parametrize(
    "surrogate",
    [
        lambda x, bound: gv.clamp(x, 0, 1),
        lambda x, bound: gv.clamp(x, 0, bound, grad="inward"),
        lambda x, bound: gv.clamp(x, min=bound, grad=0.1),
        lambda x, bound: gv.clamp(x, x.detach() - 1, bound),
        lambda x, bound: gv.soft_clamp(x, 0, bound, softness=bound),
        lambda x, bound: gv.straight_through(x > 0, gv.round(x)),
    ],
)
def test_surrogates(surrogate, limit, gpu):
    def differentiate(tensors):
        inputs = leaves_like(tensors)
        return torch.autograd.grad([surrogate(x, limit) for x in inputs], inputs, tensors)

    check(differentiate, gradients(gpu))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers(kind, limit, gpu):
    rules = {"gate_grad": gv.ClipValue(limit), "state_grad": gv.ClipNorm(limit, dim=-1)}
    layer = getattr(gv.nn, kind)(2, 3, record=True, device=gpu, **rules)
    inputs = [torch.ones(2, 1, 2, device=gpu, requires_grad=True)]
    check(lambda inputs: torch.autograd.grad(layer(*inputs)[0].sum(), inputs), inputs)


@pytest.mark.parametrize(
    "work",
    [
        lambda tensors: PLACES["grads"](gv.SkipNonFinite(), tensors),
        lambda tensors: PLACES["grads"](gv.AutoClip(history=None), tensors),
        lambda tensors: torch.ones(2, device="cpu").to(tensors[0].device),
        lambda tensors: tensors[0].new_tensor([1, 2]),
        lambda tensors: tensors[0][torch.zeros(1, dtype=torch.int64, device="cpu")],
    ],
)
def test_a_wait_is_noticed(work, gpu):
    with pytest.raises(RuntimeError, match="synchronizing|mixes devices|meta tensor"):
        check(work, gradients(gpu))
