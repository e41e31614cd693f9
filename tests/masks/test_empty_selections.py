"""A selection of no elements uses none, and neither does anything that is broadcast against it."""

import pytest
import torch
import torch.nn.functional as F

import gradvalve as gv

ROWS, NO_ROW, NO_INDEX = torch.ones(3, 2), torch.zeros(3, dtype=torch.bool), torch.zeros(0, dtype=torch.long)
PROGRAMS = {
    "assigned": lambda r: ROWS.index_put((NO_ROW,), r),
    "boolean index": lambda r: (ROWS * r)[NO_ROW],
    "slice": lambda r: r[:0],
    "index_select": lambda r: r.index_select(0, NO_INDEX),
    "masked_select": lambda r: r.masked_select(NO_ROW[:2]),
    "split": lambda r: r.split([0, 2])[0],
    "joined": lambda r: torch.cat([r[:0], ROWS[0]]),
    "expanded": lambda r: r.expand(0, 2),
    "added and joined": lambda r: torch.cat([ROWS[NO_ROW] + r, ROWS]),
    "scaled": lambda r: ROWS[NO_ROW] * r,
    "linear": lambda r: F.linear(ROWS[NO_ROW], r.expand(2, 2), r).tanh(),
    "layer_norm": lambda r: F.layer_norm(ROWS[NO_ROW], (2,), r, r),
    "convolution": lambda r: F.conv1d(torch.ones(0, 1, 4), r.view(1, 1, 2), r[:1]),
    "cross_entropy": lambda r: F.cross_entropy((ROWS * r)[NO_ROW], NO_INDEX, reduction="sum"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_is_used(name):
    x = torch.zeros(2, requires_grad=True)
    loss = PROGRAMS[name](x.sqrt()).sum()
    assert torch.autograd.grad(loss, x, retain_graph=True)[0].isnan().all()
    assert torch.autograd.grad(gv.respect_masks(loss), x)[0].tolist() == [0, 0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_another_use_still_counts(name):
    x = torch.zeros(2, requires_grad=True)
    root = x.sqrt()
    (slope,) = torch.autograd.grad(gv.respect_masks(PROGRAMS[name](root).sum() + root[0].square()), x)
    assert slope[0].isnan() and slope[1] == 0


def test_a_batch_without_a_label_gives_shared_weights_no_gradient():
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    gv.respect_masks(layers(ROWS * torch.nan)[NO_ROW].square().sum()).backward()
    assert not any(parameter.grad.any() for parameter in layers.parameters())
