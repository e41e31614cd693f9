"""The numbers that the doctor advises for runs that diverge or explode, and the order of causes and effects."""

import contextlib
import functools
import re
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import gradvalve as gv
from gradvalve.diagnosis.checks._ranking import ranked
from gradvalve.diagnosis.findings import Finding


def only_finding(run, kind):
    with gv.doctor() as report:
        run()
    assert not report._session.watch.failures
    assert [finding.kind for finding in report.findings] == [kind], report
    return report.findings[0]


def number_after(words, text):
    return float(re.search(re.escape(words) + r"([\d.]*\d(e[-+]\d+)?)", text)[1])


def regression(optimizer_of, rate, steps):
    torch.manual_seed(0)
    x, model = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer, losses = optimizer_of(model.parameters(), rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :1].abs() + x[:, 1:2])).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_the_advised_rate_trains(kind, momentum):
    run = functools.partial(regression, functools.partial(kind, momentum=momentum))
    finding = only_finding(lambda: run(20.0, 15), "diverging")
    losses = run(number_after("lr=", finding.fix), 120)
    assert statistics.median(losses[-10:]) < 0.4 * losses[0]


def lorenz_height(rho, steps, each=lambda step, state: state):
    """The mean of z along chaotic trajectories."""
    torch.manual_seed(0)
    state, total = 5 * torch.randn(32, 3) + torch.tensor([0, 0, 25.0]), 0
    for step in range(steps):
        x, y, z = state.unbind(1)
        state = each(
            step, state + 0.015 * torch.stack([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z], 1)
        )
        total = total + state[:, 2].mean() / steps
    return total


@pytest.mark.heavy
def test_both_fixes_for_a_chaotic_rollout_give_the_slope_of_its_statistics():
    rho, steps = torch.tensor(28.0, requires_grad=True), 600

    def slope(*each):
        return torch.autograd.grad(lorenz_height(rho, steps, *each), rho)[0].item()

    fix = only_finding(lambda: lorenz_height(rho, steps).backward(), "exploding-gradient").fix
    span, clip = number_after("every ", fix), gv.ClipNorm(number_after("ClipNorm(", fix))
    wanted = (lorenz_height(30.0, steps) - lorenz_height(26.0, steps)).item() / 4
    assert abs(rho.grad) > 100 * wanted
    assert slope(lambda step, h: h if (step + 1) % span else h.detach()) == pytest.approx(wanted, rel=0.3)
    assert slope(lambda step, h: gv.hook(clip, h)) == pytest.approx(wanted, rel=0.3)


def selective():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize("kind", [gv.nn.RNN, gv.nn.LSTM])
@pytest.mark.parametrize("way", ["reentrant", "plain checkpoint", "selective", "flop counter"])
def test_our_layer_is_seen_to_explode_however_it_is_run(kind, way):
    torch.manual_seed(0)
    layer, x = kind(4, 32), torch.randn(100, 4, 4, requires_grad=True)
    nn.init.normal_(layer.weight_hh_l0, std=2.0 if kind is gv.nn.LSTM else 0.7)

    def last(x):
        return layer(x)[0][-1]

    def run():
        options = {"use_reentrant": way == "reentrant"} | (
            {"context_fn": selective} if way == "selective" else {}
        )
        with FlopCounterMode(display=False) if way == "flop counter" else contextlib.nullcontext():
            (last(x) if way == "flop counter" else checkpoint(last, x, **options)).square().mean().backward()

    assert only_finding(run, "exploding-gradient").line == last.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("found", "reported"),
    [
        ("dead-gradient 2 a, nonfinite-loss 9 a, diverging 0 a", "diverging"),
        ("dead-gradient 2 b, diverging 0 a", "diverging dead-gradient"),
        ("diverging 0 a, exploding-gradient 0 a", "exploding-gradient"),
        ("diverging 0 a, exploding-gradient 1 a", "diverging"),
        ("diverging 7 a, stale-gradient 0 a", "stale-gradient"),
        ("diverging 7 a, nonfinite-gradient 3 a", "nonfinite-gradient diverging"),
        ("bad-update 0 a, dead-gradient 0 a, vanishing-gradient 0 a", "vanishing-gradient"),
        ("detached 0 a, dead-gradient 0 a, masked-nan 1 a, wrong-gradient 0 a", "wrong-gradient"),
        ("nonfinite-gradient 2 a, detached 0 b, wrong-gradient 0 a", "wrong-gradient detached"),
        ("detached 0 b, not-optimized 0 a", "not-optimized detached"),
    ],
)
def test_an_effect_is_hidden_only_by_its_own_cause(found, reported):
    parts = map(str.split, found.split(", "))
    findings = [Finding(kind, "train.py", 1, int(step), [name], "", "") for kind, step, name in parts]
    assert [finding.kind for finding in ranked(findings)] == reported.split()
