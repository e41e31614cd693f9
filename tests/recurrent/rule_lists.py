"""Random lists of the rules that a kernel runs itself, each with its formula for the oracle."""

import torch
from hypothesis import strategies as st

import gradvalve as gv

from . import oracle
from .cases import make


def on_each(function):
    return lambda *tensors: list(map(function, tensors))


RULES = {
    "value": (lambda: gv.ClipValue(-0.2, 0.1), oracle.clip_value(-0.2, 0.1)),
    "positive": (lambda: gv.ClipValue(0.01, None), oracle.clip_value(0.01, None)),
    "scale": (lambda: gv.Scale(torch.tensor(-1.5)), on_each(lambda x: -1.5 * x)),
    "same": (lambda: gv.Scale(1), oracle.unchanged),
    "nan": (lambda: gv.NanToNum(0.25, 2, -3), on_each(lambda x: x.nan_to_num(0.25, 2, -3))),
    "norm": (lambda: gv.ClipNorm(0.65), oracle.clip_norm(0.65)),
    "sample": (lambda: gv.ClipNorm(0.3, dim=-1), oracle.clip_norm(0.3, dim=-1)),
    "tensor": (lambda: gv.ClipNorm(0.9, ord=1, per_tensor=True), oracle.clip_norm(0.9, 1, per_tensor=True)),
}
lists = st.lists(st.sampled_from(list(RULES)), max_size=3, unique=True)


def by_hand(names):
    def run(*tensors):
        for name in names:
            tensors = RULES[name][1](*tensors)
        return tensors

    return run


def layer_with(kind, on_gates, on_state, **options):
    torch.manual_seed(0)
    gate_grad, state_grad = ([RULES[name][0]() for name in names] for names in (on_gates, on_state))
    return make(kind, 3, 19, gate_grad=gate_grad, state_grad=state_grad, **options)


def statistics(layer):
    stats = [rule.stats for rule in (*layer.gate_grad, *layer.state_grad)]
    return [[one.calls, one.acted, -1 if one.norm is None else one.norm] for one in stats]
