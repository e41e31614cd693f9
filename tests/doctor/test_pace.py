"""A run that repeats itself is examined only now and then, and what happens once in it is still found."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F

import gradvalve as gv
from tests.doctor.running import PRELUDE, blamed, examine
from tests.doctor.test_scripts import examine_harmlessly

LOOP = """
m = mlp()
opt = Adam(m.parameters(), 0.01)
for step in range(70):
    opt.zero_grad({clear})
    for part in range({parts}):
        out, is_due = m(X), step == 50 and part == {parts} - 1
        {line}
        loss.backward()
    opt.step()
"""
ONCE = {
    "loss": "loss = (out.square() + 1 - 9 * is_due).log().mean()  #! nonfinite-loss",
    "slope": "loss = ((out - out.detach()).square() + (not is_due)).sqrt().mean() + out.square().mean()"
    "  #! nonfinite-gradient",
    "masked": "loss = (out.square() + 1 - 9 * is_due * (Y > 0)).sqrt()[Y <= 0].mean()  #! masked-nan",
}


@pytest.mark.parametrize(
    ("clear", "parts"),
    [
        ("", 1),
        pytest.param("False", 1, marks=pytest.mark.heavy),
        pytest.param("", 2, marks=pytest.mark.heavy),
    ],
)
@pytest.mark.parametrize("fault", ONCE)
def test_a_nan_that_happens_once_between_examinations_is_found(fault, clear, parts, tmp_path):
    source = PRELUDE + LOOP.format(line=ONCE[fault], clear=clear, parts=parts)
    report = examine_harmlessly(tmp_path, source)
    assert [(finding.kind, finding.line) for finding in report.findings] == blamed(source)
    assert report.findings[0].step == 50


def test_an_update_that_overflows_once_between_examinations_is_found(tmp_path):
    line = "loss = F.mse_loss(out, Y); opt.param_groups[0]['lr'] = math.inf if is_due else 0.01"
    (finding,) = examine(tmp_path, PRELUDE + LOOP.format(line=line, clear="", parts=1)).findings
    assert finding.step == 50


def test_a_gradient_that_dies_between_examinations_is_found(tmp_path):
    line = "loss = F.mse_loss((out - 99 * (step >= 64)).clamp(-9, 9), Y)  #! dead-gradient"
    source = PRELUDE + LOOP.format(line=line, clear="", parts=1)
    (finding,) = examine(tmp_path, source).findings
    assert [(finding.kind, finding.line)] == blamed(source)
    assert finding.step == 64


def small_run():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(16, 4)

    def step(extra=lambda loss: loss):
        optimizer.zero_grad()
        (loss := extra(F.mse_loss(model(x), x[:, :1]))).backward()
        optimizer.step()
        return loss

    return optimizer, step


def test_few_steps_are_examined_until_the_structure_changes():
    _, step = small_run()
    with gv.doctor() as report:
        run = report._session.watch.run
        for _ in range(200):
            step()
        before = run.examined_passes
        assert 8 <= before <= 20
        step(torch.sqrt)
        assert run.examined_passes == before + 1
    assert report.clean, report


def test_a_graph_whose_length_varies_counts_as_repeating():
    _, step = small_run()
    with gv.doctor() as report:
        for length in range(2, 60):
            step(lambda loss, length=length: sum([loss] * length) / length)
    assert report._session.watch.run.examined_passes < 30
    assert report.clean, report


def test_a_pass_that_is_not_examined_still_frees_its_graph():
    _, step = small_run()
    with gv.doctor():
        loss = [step() for _ in range(20)][-1]
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


@pytest.mark.parametrize("prune", [lambda x, new: setattr(x, "data", new), torch.Tensor.set_])
def test_a_weight_can_change_its_shape_between_examinations(prune):
    weight = torch.nn.Parameter(torch.randn(8))
    optimizer = torch.optim.SGD([weight], 0.1)
    with gv.doctor() as report:
        for step in range(30):
            weight.t().square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 20:
                with torch.no_grad():
                    prune(weight, weight[:4].clone())
    assert report.clean, report


def test_a_large_model_is_freed_when_the_script_drops_it():
    def fit():
        weight = torch.nn.Parameter(torch.ones(2**21))
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            weight[:4].square().sum().backward()
            optimizer.step()
        return weakref.ref(weight)

    with gv.doctor():
        weight = fit()
        gc.collect()
        assert weight() is None


def test_a_hook_runs_once_in_a_surprising_pass():
    optimizer, step = small_run()
    seen = []
    optimizer.param_groups[0]["params"][0].register_hook(seen.append)
    with gv.doctor():
        for index in range(20):
            step(lambda loss, index=index: loss * (1e6 if index == 15 else 1.0))
    assert len(seen) == 20


def test_the_doctor_goes_on_watching_after_a_step_that_raised():
    optimizer, step = small_run()
    with gv.doctor() as report:
        for _ in range(20):
            step()
        with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            step()
        step(poison := lambda loss: loss * math.nan)
    assert (report.findings[0].kind, report.findings[0].line) == (
        "nonfinite-loss",
        poison.__code__.co_firstlineno,
    )


def test_an_optimizer_that_refuses_a_cast_parameter_gets_the_line_of_the_cast():
    def make():
        return torch.nn.Parameter(torch.zeros(2)).half()

    with pytest.raises(ValueError, match="non-leaf"), gv.doctor() as report:
        torch.optim.SGD([make()], 0.1)
    (finding,) = report.findings
    assert (finding.kind, finding.line) == ("not-optimized", make.__code__.co_firstlineno + 1)
