"""What a finding on a NaN says, and the runs that a script of the corpus cannot show."""

import math
import threading

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.diagnosis.checks import _advice
from tests.doctor.oracles import agrees
from tests.doctor.running import advice_in, examine, scripts

SCRIPTS = scripts("faulty_*.txt")


def test_every_fix_is_applied_by_a_script_that_checks_the_cure():
    applied = {name for source in SCRIPTS.values() if "def cured" in source for name in advice_in(source)}
    # That for compiled code has its own test, below.
    assert {name for name in vars(_advice) if name.startswith("FOR_")} - applied == {"FOR_COMPILED_MASKS"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NaN in data from numpy", "The data already has NaN in 1 of 128 elements"),
        ("NaN padding in a recurrent layer of ours", "in the module LSTM"),
        ("an inverted padding mask in MultiheadAttention", "every position masked"),
        ("equal eigenvalues under a loss on the vectors", "equal eigenvalues"),
        ("a row that a zero factor drops before its root is divided", "mul on line {before} drops"),
        ("a row of zeros that is divided by its spread", "linear on line {before} drops"),
        ("shares of a row that a mask has emptied", "what mul on line {two_before} has masked"),
    ],
)
def test_the_message_says_what_happened(name, words, tmp_path):
    (finding,) = examine(tmp_path, SCRIPTS[name]).findings
    assert "FusedDirection" not in finding.message
    assert words.format(before=finding.line - 1, two_before=finding.line - 2) in finding.message


def test_masks_are_not_advised_where_they_give_a_wrong_gradient():
    x = nn.Parameter(torch.zeros(1))

    def loss():
        return torch.where(x == 0, 1.0, x.expm1() / x).sum()

    with gv.doctor() as report:
        loss().backward()
    assert not agrees(lambda: gv.respect_masks(loss()), [0.5], x)
    assert "respect_masks" not in report.findings[0].fix


@pytest.mark.parametrize("backend", ["aot_eager", "eager", "gradvalve_eager"])
def test_compiled_code_is_clean_only_if_the_real_run_is_right(backend):
    x = nn.Parameter(torch.tensor([-1.0, 4.0]))
    compiled = torch.compile(lambda: torch.where(x > 0, x.sqrt(), x).sum(), backend=backend)

    def loss():
        return gv.respect_masks(compiled())

    with gv.doctor() as report:
        loss().backward()
    assert report.clean == bool(agrees(loss, [1, 0.25], x)) == (backend != "aot_eager")
    assert all(_advice.FOR_COMPILED_MASKS in finding.fix for finding in report.findings)


def test_a_masked_nan_in_compiled_code_is_told_the_backend():
    x = nn.Parameter(torch.tensor([-1.0, 4.0]))
    with gv.doctor() as report:
        torch.compile(lambda: x.sqrt(), backend="aot_eager")()[1].backward()
    (finding,) = report.findings
    assert (finding.kind, _advice.FOR_COMPILED_MASKS in finding.fix) == ("masked-nan", True)


def test_a_masked_nan_comes_first_when_hooks_step_the_optimizers():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 8)), torch.randn(8, 2)
    optimizers = {weight: torch.optim.SGD([weight], 0.1) for weight in model.parameters()}
    with gv.doctor() as report:
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        out = model(x)
        torch.where(out > 0, out.sqrt(), out).sum().backward()
    assert report.findings[0].kind == "masked-nan"


@pytest.mark.heavy
def test_a_nan_is_found_after_two_threads_have_trained_and_ended():
    def train():
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

    for _ in range(10):
        with gv.doctor() as report:
            threads = [threading.Thread(target=train) for _ in range(2)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            (-nn.Parameter(torch.ones(1))).log().backward()
        (finding,) = report.findings
        assert (finding.kind, finding.message[:13]) == ("nonfinite-loss", "log makes NaN")


def test_an_error_of_shapes_is_not_put_down_to_missing_values():
    layer, target = nn.Linear(2, 3), torch.tensor([1.0, math.nan])
    with pytest.raises(RuntimeError, match="size"), gv.doctor() as report:
        torch.where(target.isnan(), 0.0, layer(torch.ones(2)) - target)
    assert not report.findings


def test_no_gradient_is_read_that_another_thread_may_be_clearing():
    class Watched(nn.Parameter):
        def __getattribute__(self, name):
            if name == "grad":
                readers.add(threading.current_thread())
            return super().__getattribute__(name)

    def train_and_wait():
        (weight := Watched(torch.ones(2))).square().sum().backward()
        torch.optim.SGD([weight], 0.1).step()
        barrier.wait(), barrier.wait()

    readers, barrier = set(), threading.Barrier(2, timeout=60)
    with gv.doctor():
        (thread := threading.Thread(target=train_and_wait)).start()
        barrier.wait()
        (own := nn.Parameter(torch.ones(2))).sum().backward()
        own.grad.clamp_(-1, 1)
        barrier.wait(), thread.join()
    assert readers == {thread}
