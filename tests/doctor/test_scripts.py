"""Each fault gives one finding, on its line; its fix removes it; healthy scripts give none; no number changes."""

import json
import re

import pytest
import torch

import gradvalve as gv
from gradvalve.diagnosis.checks import _advice
from tests.doctor.running import HERE, advice_in, blamed, error_of, examine, fixed, run, scripts, written

FAULTY, HEALTHY = scripts("faulty_*.txt"), scripts("healthy*.txt")
REPORTED = json.loads((HERE / "reported" / "expected.json").read_text())


@pytest.mark.parametrize("name", REPORTED)
def test_reported_scripts(name):
    path, expected = HERE / "reported" / name, REPORTED[name]
    with gv.doctor() as report:
        run(path)
    assert not report.notes
    if expected is None:
        assert report.clean, report
    else:
        (finding,) = report.findings
        assert (finding.kind, finding.file) == (expected["kind"], str(path))
        assert finding.line in expected["lines"]


def numbers_of(variables):
    tensors = [torch.get_rng_state(), torch.rand(4)]
    for value in variables.values():
        if isinstance(value, torch.nn.Module):
            tensors += [*value.state_dict().values(), *(weight.grad for weight in value.parameters())]
        elif isinstance(value, torch.Tensor):
            tensors += [value, value.grad if value.is_leaf or value.retains_grad else None]
        elif isinstance(value, gv.Rule):
            tensors.append(torch.tensor([value.stats.calls, value.stats.acted]))
    return [None if tensor is None else tensor.detach().to_dense() for tensor in tensors]


def examine_harmlessly(folder, source):
    """The report of a run that is bit for bit the same as one without the doctor."""
    path = written(folder, source)
    variables, printed = run(path)
    expected = numbers_of(variables)
    with gv.doctor() as report:
        variables, printed_under_watch = run(path)
    torch.testing.assert_close(numbers_of(variables), expected, rtol=0, atol=0, equal_nan=True)
    assert printed_under_watch == printed
    assert not report._session.watch.failures
    return report


def examine_until_error(folder, source):
    """The report of a run that ends in the same error as one without the doctor."""
    path = written(folder, source)
    with pytest.raises(error_of(source)) as plain:
        run(path)
    with pytest.raises(plain.type) as watched, gv.doctor() as report:
        run(path)
    assert str(watched.value).partition("\n")[0] == str(plain.value).partition("\n")[0]
    assert not report._session.watch.failures
    return report


def is_cured(folder, source):
    """A script's own test of whether its gradient is right or its run has learnt."""
    variables, _ = run(
        written(folder, source + "from tests.doctor.oracles import *\nwas_cured = bool(cured())\n")
    )
    return variables["was_cured"]


def calls_of_ours(source):
    return set(re.findall(r"gv\.[a-z_.]+(?=\()", re.sub("#>.*", "", source)))


# Each takes five runs, so the quick tests have every eighth one.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (i % 8 > 0)) for i, name in enumerate(FAULTY)]
)
def test_a_fault_is_one_finding_on_its_line_and_its_fix_removes_it(name, tmp_path):
    source = FAULTY[name]
    report = (examine_until_error if error_of(source) else examine_harmlessly)(tmp_path, source)
    assert [(finding.kind, finding.line) for finding in report.findings] == blamed(source), report
    proposed = " ".join(finding.fix for finding in report.findings)
    assert all(call in proposed for call in calls_of_ours(fixed(source)) - calls_of_ours(source)), proposed
    assert all(getattr(_advice, text) in proposed for text in advice_in(source)), proposed
    report = examine(tmp_path, fixed(source))
    assert report.clean, report
    if "def cured" in source:
        assert is_cured(tmp_path, fixed(source))
        assert error_of(source) or not is_cured(tmp_path, source)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (i % 2)) for i, name in enumerate(HEALTHY)]
)
def test_a_healthy_script_has_no_finding(name, tmp_path):
    report = examine_harmlessly(tmp_path, HEALTHY[name])
    assert report.clean, report
