"""Following cut values: what is only a note, when the tracking stops, and how its work grows."""

import sys

import pytest
import torch
from torch import nn

import gradvalve as gv
from tests.doctor.running import PRELUDE, examine

WEAK = {
    "a probe of an encoder that learns without targets": (
        "F.mse_loss(head(m(X).detach()), Y) - m(X).std()",
        "detach cuts the graph",
    ),
    "a baseline from another forward pass": (
        "m(X).square().mean() - torch.no_grad()(lambda: m(-X).square().mean())()",
        "is a constant",
    ),
}


@pytest.mark.parametrize("name", WEAK)
def test_weak_evidence_is_a_note(name, tmp_path):
    loss, words = WEAK[name]
    source = f"m, head = mlp(4), mlp()\ntrain(Adam([*m.parameters(), *head.parameters()]), lambda: {loss})\n"
    report = examine(tmp_path, PRELUDE + source)
    (note,) = report.notes
    assert report.clean and words in note and "may be meant" in note


def test_a_healthy_run_stops_the_tracking_after_three_steps():
    model, x, is_on = nn.Linear(2, 1), torch.randn(4, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gv.doctor() as report:
        for _ in range(40):
            is_on.append(report._session.watch.lineages.is_on)
            optimizer.zero_grad()
            (model(x) - model(-x).detach()).square().mean().backward()
            optimizer.step()
    assert is_on == [True] * 3 + [False] * 37


def work_for(calls, is_leaf, create_graph):
    """The calls, of Python and of C functions, in one watched step with this many calls of `autograd.grad`."""
    model, count = nn.Linear(2, 2), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def tick(*_):
        nonlocal count
        count += 1

    with gv.doctor() as report:
        z, volume, before = torch.ones(2, 2, requires_grad=True), 0, sys.getprofile()
        sys.setprofile(tick)
        try:
            for _ in range(calls):
                z = z.detach().requires_grad_() if is_leaf else z
                v = model(z).tanh()
                (slope,) = torch.autograd.grad(v.sum(), z, retain_graph=True, create_graph=create_graph)
                volume, z = volume + slope[:, 0] + v[:, 0], z + (v + slope) / calls
            (z.square().sum(1) - volume).mean().backward()
            optimizer.step()
        finally:
            sys.setprofile(before)
    assert not report._session.watch.failures
    return count


@pytest.mark.parametrize(("is_leaf", "create_graph"), [(False, True), (True, False)])
def test_work_is_linear_in_the_calls_of_autograd_grad(is_leaf, create_graph):
    work_for(2, is_leaf, create_graph)
    assert work_for(80, is_leaf, create_graph) < 4.4 * work_for(20, is_leaf, create_graph)
