"""What users of 0.1.0 may have stored, and the training that goes on from it. It uses the public API only."""

import copy

import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, WeightDecay

BEFORE_SAVING, AFTER_LOADING = range(1, 7), range(7, 13)


class Recurrent(nn.Module):
    """Every layer of gv.nn, and hooks on both sides of a module. Pickles name this class: it cannot move."""

    def __init__(self, *, exportable=False):
        super().__init__()
        self.lstm = gv.nn.LSTM(3, 4, gate_grad=gv.ClipValue(0.02), peephole=True, record=not exportable)
        self.gru = gv.nn.GRU(4, 4, state_grad=gv.ClipNorm(0.05, dim=-1))
        self.rnn = gv.nn.RNN(4, 4, gate_grad=[gv.NanToNum(), gv.ClipValue(-0.01, 0.05)])
        self.lstm_cell = gv.nn.LSTMCell(4, 4, gate_grad=gv.ClipValue(0.1))
        self.gru_cell = gv.nn.GRUCell(4, 4, state_grad=gv.ClipRMS(0.1))
        self.rnn_cell = gv.nn.RNNCell(4, 4, gate_grad=gv.Scale(torch.tensor(0.5)))
        self.head = nn.Linear(4, 2)
        inputs = gv.Normalize(2.0) if exportable else [gv.Normalize(2.0), gv.each(torch.tanh), torch.atan]
        self.handle = gv.hook_module(self.head, inputs=inputs, outputs=gv.ClipNorm(0.1))

    def forward(self, x):
        x = self.rnn(self.gru(self.lstm(x)[0])[0])[0].sum(0)
        y = self.head(x + self.rnn_cell(x) + self.gru_cell(x, x) + self.lstm_cell(x)[0])
        steps = (
            gv.round(y.detach() * 0 + 1.2) + gv.floor(y / 99 + 1.5) + gv.ceil(y / 99 + 0.5) + gv.sign(y + 99)
        )
        y = gv.clamp(y, -0.5, 0.5) + gv.clamp(y, max=0.1, grad="inward") + gv.soft_clamp(y, 0, softness=0.3)
        y = gv.branch(y > 0.3, torch.sqrt, torch.sin, y) + gv.straight_through(y > 99, y.tanh())
        return gv.ClipValue(9)(y) + steps / 10


def dense():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def hooked():
    model = Recurrent()
    return model, torch.optim.SGD(model.parameters(), 0.1), []


def attached():
    model = dense()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    adaptive = [gv.AutoClip(80), gv.ZClip(warmup=3, max_norm=None), gv.AdaGC(warmup=2), gv.AGC(0.5)]
    fixed = [gv.NanToNum(), gv.ClipNorm(2), gv.Scale(0.9), gv.each(torch.tanh), copy.copy]
    handles = [
        gv.attach(
            optimizer,
            grads=[gv.SkipNonFinite(), *adaptive, *fixed],
            updates=[gv.AutoClip(50, history=4), gv.ClipValue(0.02)],
            state={"exp_avg": gv.ClipRMS(0.01)},
        ),
        gv.attach(optimizer, updates=gv.Normalize(0.01), params=model[2]),
    ]
    return model, optimizer, handles


def chain():
    model = dense()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "weight_decay": 0.0}]
    first = [gv.SkipNonFinite(), gv.ZClip(warmup=3), Adam(amsgrad=True), gv.AdaGC(warmup=2), WeightDecay(0.1)]
    then = [RMSprop(centered=True), Momentum(0.5, nesterov=True), LR(0.01), gv.ClipValue(0.02)]
    return model, Chain(groups, *first, *then), []


def attached_chain():
    model = dense()
    optimizer = Chain(model, Lion(), LR(0.05))
    return model, optimizer, [gv.attach(optimizer, grads=gv.AutoClip(), updates=gv.ClipNorm(0.1))]


SUBJECTS = {build.__name__: build for build in (hooked, attached, chain, attached_chain)}


def batch(step):
    return (torch.arange(30.0).view(5, 2, 3) * step).sin()


def train(model, optimizer, steps):
    """The weights afterwards. Every fifth step has a spike."""
    for step in steps:
        optimizer.zero_grad()
        ((model(batch(step)) - 2).square().mean() * (1 + 9 * (step % 5 == 0))).backward()
        optimizer.step()
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def train_exported(program):
    module = program.module()
    return train(module, torch.optim.SGD(module.parameters(), 0.1), AFTER_LOADING)
