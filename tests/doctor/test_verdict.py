"""The end of every report: whether the run is learning, and what was not checked."""

import json
import math
import random
import tracemalloc

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.diagnosis.checks.exploding_gradient import ExplodingGradient
from gradvalve.diagnosis.findings import Unchecked
from gradvalve.diagnosis.history.curves import Series
from gradvalve.diagnosis.history.trend import Direction, trend_of
from tests.doctor.running import PRELUDE, examine

FIT = "lambda: F.mse_loss(net(X), Y)"
GAN = """
g, d = mlp(4), mlp()
opt_g, opt_d = Adam(g.parameters(), 0.01), Adam(d.parameters(), 0.01)
for _ in range(30):
    train(opt_d, lambda: F.softplus(d(g(X).detach())).mean() + F.softplus(-d(X + 3)).mean(), 1)
    train(opt_g, lambda: F.softplus(-d(g(X))).mean(), 1)
"""
VERDICTS = {
    "healthy": (f"train(Adam(net.parameters(), 0.03), {FIT}, 30)", "Learning: the loss fell", "4 of 4"),
    "short": (f"train(Adam(net.parameters(), 0.03), {FIT}, 3)", "Cannot tell", "too short"),
    "slow": (f"train(SGD(net.parameters(), 3e-4), {FIT}, 30)", "Learning, but barely", "4 of 4"),
    "flat": (f"train(SGD(net.parameters(), 1e-5), {FIT}, 30)", "Not learning", "converged"),
    "rising": (f"train(SGD(net.parameters(), 0.003, maximize=True), {FIT}, 30)", "Not learning", "rose"),
    "overflowing": (f"train(SGD(net.parameters(), 1e6), {FIT}, 12)", "Not learning", "NaN or inf since"),
    "never stepped": ("for _ in range(9): F.mse_loss(net(X), Y).backward()", "Not learning", "0 of 4"),
    "frozen": (
        f"net[0].requires_grad_(False)\ntrain(Adam(net[2].parameters(), 0.03), {FIT}, 30)",
        "Learning: ",
        "2 of 2 parameters moved (100%), and 2 more are frozen",
    ),
    "cut": (
        "train(Adam(net.parameters(), 0.03), lambda: F.mse_loss(net[2](net[:2](X).detach()), Y), 30)",
        "Learning, in part",
        "2 of 4 parameters moved (50%)",
    ),
    "by hand": (
        "for _ in range(12):\n    net.zero_grad()\n    F.mse_loss(net(X), Y).backward()\n"
        "    for p in net.parameters(): p.data -= 0.05 * p.grad",
        "Learning: ",
        "4 of 4",
    ),
    "a surrogate loss": (
        "train(SGD(net.parameters(), 0.01), lambda: (net(X) * torch.randn(32, 1)).mean(), 30)",
        "Cannot tell",
        "may not measure progress",
    ),
    "no single number": ("net(X).backward(Y)", "Cannot tell", "no loss could be read"),
    "no backward pass": ("net(X)", "Cannot tell", "no backward pass"),
    "a GAN": (GAN, "Cannot tell", "; the loss at script.py:"),
}


def test_the_way_down_from_a_blow_up_is_no_progress():
    series = Series()
    for step, value in enumerate([1.0, *(6 + 1e12 * 0.5**index for index in range(80))]):
        series.add(step, value)
    assert trend_of(series).direction is not Direction.FELL


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict(name, tmp_path):
    source, heading, words = VERDICTS[name]
    report = examine(tmp_path, f"{PRELUDE}net = mlp()\n{source}\n")
    assert report.verdict.startswith(heading) and words in report.verdict, report.verdict
    printed = " ".join(str(report).split())
    gaps = ["Not checked:", *report.unchecked] if report.backward_passes else []
    assert printed.endswith(f"{report.verdict} {' - '.join(gaps)}".strip())
    assert ("but the run is not learning" in printed) == (heading == "Not learning" and not report.findings)


def test_it_gives_the_true_losses_and_an_ordinary_run_has_no_notes():
    weight = nn.Parameter(torch.tensor(3.0))
    optimizer = torch.optim.SGD([weight], 0.01)
    with gv.doctor() as report:
        for _ in range(100):
            optimizer.zero_grad()
            weight.square().backward()
            optimizer.step()
    assert f"fell from 9 to {9 * 0.98**198:.3g};" in report.verdict
    assert report.clean and not report.notes
    assert "of 100 backward passes were examined in full" in report.unchecked[0]
    assert "gv.check_gradients" in report.unchecked[1]
    assert list(json.loads(report.to_json())) == ["version", "findings"]


def test_what_was_not_checked(monkeypatch):
    monkeypatch.setattr(ExplodingGradient, "conclude", lambda _: [Unchecked("A check gave up."), "A remark."])
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(KeyError), gv.doctor() as report:
        torch.func.grad(torch.sum)(weight)
        weight.sum().backward()
        raise KeyError
    for words in ("gave up", "torch.func", "cut short", "No optimizer was seen"):
        assert sum(words in gap for gap in report.unchecked) == str(report).count(words) == 1
    assert any("torch.func" in note for note in report.notes)
    assert "A remark." in report.notes and "A remark." not in report.unchecked


def direction_of(values):
    series = Series()
    for step, value in enumerate(values):
        series.add(step, value)
    return trend_of(series).direction


@pytest.mark.parametrize("length", [30, 100, 1000])
@pytest.mark.parametrize(
    ("shape", "direction"),
    [
        (lambda t: 1.0, Direction.FLAT),
        (lambda t: 2 - t, Direction.FELL),
        (lambda t: 1 + t, Direction.ROSE),
        (lambda t: 5**t * 50 ** math.sin(math.pi * t), Direction.ROSE),
        (lambda t: 1 + 9 * (t == 0), Direction.FELL),
        (lambda t: 2 - t + 500 * (0.89 < t < 0.905), Direction.FELL),
        (lambda t: 0.2 + 2 * math.exp(-20 * t) + 1.8 * (t > 0.7), Direction.REBOUNDED),
    ],
)
def test_the_trend_is_seen_through_noise(shape, direction, length):
    rng = random.Random(0)
    runs = ([shape(step / length) * rng.gauss(1, 0.1) for step in range(length)] for _ in range(20))
    assert sum(direction_of(values) is direction for values in runs) >= 18


def test_a_long_series_keeps_its_extremes_in_little_memory():
    series = Series()
    tracemalloc.start()
    for step in range(20_000):
        series.add(step, {777: 50.0, 9_000: math.nan}.get(step, 1.0))
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    points = series.points()
    assert size < 100_000
    assert max(point.high for point in points) == 50
    assert [point.step // 128 for point in points if point.has_nonfinite] == [9_000 // 128]
