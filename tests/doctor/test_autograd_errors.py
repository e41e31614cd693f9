"""Scripts that autograd ends: the error is PyTorch's own, the cause is named, and the fix lets the run learn.

In scripts/raising.txt, `#!` marks the line to blame and is followed by words that the fix must contain.
"""

import gc
import re
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from tests.doctor.running import fixed, run, scripts, written

RAISING = {name: source.replace("STEPS", "30") for name, source in scripts("raising.txt").items()}


@pytest.mark.parametrize("name", RAISING)
def test_the_cause_of_an_error_is_named_and_its_fix_lets_the_run_learn(name, tmp_path):
    source = RAISING[name]
    path = written(tmp_path, source)
    with pytest.raises(RuntimeError) as alone:
        run(path)
    with pytest.raises(RuntimeError) as watched, gv.doctor() as report:
        run(path)
    assert (watched.type, str(watched.value)) == (alone.type, str(alone.value))
    assert not report._session.watch.failures

    mark = re.search(r"#! (.*?)( #>|$)", source, flags=re.MULTILINE)
    line = source.count("\n", 0, mark.start()) + 1
    assert [(finding.kind, finding.line) for finding in report.findings] == [("autograd-error", line)], report
    assert mark[1] in report.findings[0].fix

    variables, _ = run(written(tmp_path, fixed(source)))
    assert variables["loss_of"]() < 0.1 * variables["Y"].var()


def test_an_error_that_the_script_handles_is_a_note():
    weight = torch.nn.Parameter(torch.ones(3))
    with gv.doctor() as report:
        with pytest.raises(RuntimeError, match="inplace"):
            weight.exp().add_(1).sum().backward()
        weight.exp().sum().backward()
    assert report.clean
    assert any("caught an error" in note and "overwrites" in note for note in report.notes)


def test_an_error_that_a_trainer_wraps_is_a_finding():
    def fit():
        try:
            torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()
        except RuntimeError as error:
            raise ValueError("The step failed.") from error

    with pytest.raises(ValueError, match="failed"), gv.doctor() as report:
        fit()
    assert [finding.kind for finding in report.findings] == ["autograd-error"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_comparing_a_checkpoint_keeps_none_of_its_tensors_alive(reentrant):
    layer = torch.nn.Linear(3, 3)
    gc.disable()
    try:
        with gv.doctor():
            for _ in range(2):  # The first checkpoint's imports may hold on to frames.
                x = layer(torch.ones(2, 3))
                memory = weakref.ref(x.untyped_storage())
                checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
                del x
            assert memory() is None
    finally:
        gc.enable()
