"""Each public feature in a small model, and the plain loop that every training stack must agree with.

A step has two micro-batches. A stack accumulates them, or gives one to each rank.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, Muon, RMSprop, Route, WeightDecay


class Calls(nn.Module):
    def __init__(self, function, *rules):
        super().__init__()
        self.function, self.rules = function, rules

    def forward(self, h):
        return self.function(h, *self.rules)


class Recurrent(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, h):
        for layer in self.layers:
            result = layer(h)
            h = h + (result[0] if isinstance(result, tuple) else result)
        return h


class Net(nn.Module):
    def __init__(self, middle, factor):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 6), middle, nn.Linear(6, 1)
        self.factor = factor

    def forward(self, x):
        output = self.last(self.middle(self.first(x))).to(x.dtype)
        return self.factor * (output - 3 * x[:, :1] - 1).square().mean()


class Halve(gv.Rule):
    """Brings the global norm half way down to 0.1."""

    def apply(self, tensors, context):
        return [tensor * (0.5 + 0.05 / context.norm(tensors)) for tensor in tensors]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, 0.5, foreach=False)


def with_slope_of(h, other):
    """The value of `h`, so that a low precision cannot put it on another side of a step."""
    return h + (other - other.detach())


def clamps(h):
    leaky = gv.clamp(h, 8, 9, grad=0.5) + gv.clamp(h, -9, -8, grad="zero")
    return with_slope_of(h, gv.clamp(h, -0.2, 0.2) + leaky + gv.soft_clamp(h, -1, 1, softness=0.5))


def stepwise(h):
    return with_slope_of(h, gv.round(h) + gv.floor(h) + gv.ceil(h) - 2 * gv.sign(h))


def through(h):
    return with_slope_of(h, gv.straight_through(h > 0, h.tanh())) + gv.stop_gradient(h) / 4


def hooked(h, *rules):
    a, b = gv.hook(list(rules), (h.tanh(), h / 2))
    return a + b


def hooked_module():
    module = nn.Tanh()
    gv.hook_module(module, inputs=gv.ClipValue(0.05), outputs=gv.ClipNorm(0.3))
    return module


def valves():
    return {"gate_grad": gv.ClipValue(0.005), "state_grad": gv.ClipNorm(0.002, dim=-1)}


def recurrent_layers():
    layers = Recurrent([gv.nn.LSTM(6, 6, **valves()), gv.nn.GRU(6, 6, **valves()), nn.RNN(6, 6)])
    gv.nn.convert(layers.layers, **valves())
    return layers


def cells():
    return Recurrent([kind(6, 6, **valves()) for kind in (gv.nn.LSTMCell, gv.nn.GRUCell, gv.nn.RNNCell)])


class Scanned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.rule = nn.Linear(6, 6), gv.ClipNorm(0.02, dim=-1)

    def forward(self, h):
        def step(state, x):
            return (self.layer(state).tanh() + x).to(x.dtype), state

        last, states = gv.scan(step, h, torch.stack([h, -h, h / 2]), state_grad=self.rule)
        return last + states.mean(0)


def clip_in_place(model):
    gv.clip_grad_value_(model, 0.5)
    gv.clip_grad_norm_(model, 1.0)


def chain(model):
    averages = [RMSprop(0.5, 0.1), Momentum(0.5), Adam(eps=0.1)]
    return Chain(model, gv.ClipNorm(1), averages, WeightDecay(0.1), LR(0.02), gv.ClipValue(0.012))


def routed(model):
    """Muon's rate is small, since its bfloat16 iteration magnifies the rounding that the tests allow."""
    return Chain(model, Route(lambda weight: weight.ndim == 2, [Muon(), LR(1e-4)], [Adam(eps=0.1), LR(0.05)]))


class Average(gv.optim.Step):
    def init(self, weight):
        return {"average": torch.zeros_like(weight)}

    def update(self, tensor, weight, state, group):
        return state["average"].lerp_(tensor, 1 - group["beta"])


def built_in_rules():
    by_value = [gv.NanToNum(), gv.ClipValue(0.1), gv.Scale(2)]
    return [*by_value, gv.ClipNorm(0.25, dim=-1), gv.ClipRMS(0.05), gv.Normalize(0.4), gv.ClipNorm(0.3)]


@dataclasses.dataclass
class Feature:
    middle: Callable = nn.Tanh
    optimizer: Callable = sgd
    rules: Callable = dict
    before_step: Callable = lambda model: None
    loss_factor: float = 1

    def model(self, dtype=torch.float32):
        torch.manual_seed(0)
        return Net(self.middle(), self.loss_factor).to(dtype)

    def attached(self, model):
        optimizer = self.optimizer(model)
        if rules := self.rules():
            gv.attach(optimizer, **rules)
        return optimizer

    def declared(self):
        return contextlib.nullcontext() if self.loss_factor == 1 else gv.loss_scale(self.loss_factor)


def root(h):
    return (h - 99).sqrt()


# By the first cell of their row in docs/compatibility.md. Every `root` is NaN, and never chosen.
FEATURES = {
    "clamp": Feature(lambda: Calls(clamps)),
    "round": Feature(lambda: Calls(stepwise)),
    "straight_through": Feature(lambda: Calls(through)),
    "hook": Feature(lambda: Calls(hooked, *built_in_rules())),
    "Rule": Feature(lambda: Calls(hooked, Halve(), gv.each(torch.tanh), lambda g: (g[0] / 2, g[1] / 4))),
    "rule(tree)": Feature(lambda: Calls(lambda h, rule: rule(h), gv.ClipNorm(2))),
    "Record": Feature(
        lambda: Calls(hooked, gv.Record(), gv.ClipValue(0.02), gv.Record(per_tensor=True)),
        rules=lambda: {"grads": gv.Record(), "updates": gv.Record(per_tensor=True)},
    ),
    "hook_module": Feature(hooked_module),
    "loss_scale": Feature(lambda: Calls(hooked, gv.ClipValue(0.02)), loss_factor=4),
    "nn.LSTM": Feature(recurrent_layers),
    "nn.LSTMCell": Feature(cells),
    "scan": Feature(Scanned),
    "where": Feature(lambda: Calls(lambda h: gv.where(h > -9, h.tanh(), root(h)))),
    "respect_masks": Feature(lambda: Calls(lambda h: gv.respect_masks(torch.where(h > -9, h, root(h))))),
    "branch": Feature(lambda: Calls(lambda h: gv.branch(h > -9, torch.tanh, root, h))),
    "attach": Feature(
        rules=lambda: {
            "grads": [gv.SkipNonFinite(), gv.ClipNorm(1)],
            "updates": gv.ClipValue(0.008),
            "state": {"momentum_buffer": gv.ClipNorm(0.7)},
        }
    ),
    "SkipSpike": Feature(
        rules=lambda: {
            "grads": [gv.SkipSpike(warmup=2), gv.ClipNorm(lambda step: 1 / (1 + step))],
            "weights": gv.ClipValue(0.3),
        }
    ),
    "AGC": Feature(
        rules=lambda: {
            "grads": [
                gv.AGC(1),
                gv.AutoClip(30),
                gv.ZClip(z=1, warmup=2, max_norm=2),
                gv.AdaGC(0.9, warmup=2),
            ]
        }
    ),
    "optim.Chain": Feature(optimizer=chain),
    "optim.Lion": Feature(optimizer=lambda model: Chain(model, Lion(), LR(0.01))),
    "optim.Route": Feature(optimizer=routed),
    "optim.Step": Feature(
        optimizer=lambda model: Chain(model, Average(beta=0.5), Average(beta=0.2), LR(0.05))
    ),
    "clip_grad_norm_": Feature(before_step=clip_in_place),
}


def batches(steps, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(steps, 2, 5, 4, generator=generator, device="cpu").to(
        torch.get_default_device(), dtype
    )


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights_of(model):
    return torch.cat([whole(weight.detach()).flatten() for weight in model.parameters()])


def accumulate(model, pair):
    """Averages after the backward passes, so that it needs no declaration."""
    for x in pair:
        model(x).backward()
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad /= len(pair)


def train(feature, model, steps, backward=accumulate, dtype=torch.float32):
    optimizer = feature.attached(model)
    with feature.declared():
        for pair in batches(steps, dtype):
            optimizer.zero_grad()
            backward(model, pair)
            feature.before_step(model)
            optimizer.step()
    return weights_of(model)


def distance_from_plain_loop(feature, found, steps):
    """As a share of the way that the weights went."""
    model = feature.model(found.dtype)
    start = weights_of(model)
    expected = train(feature, model, steps, dtype=found.dtype)
    return ((found - expected).norm() / (expected - start).norm()).item()
