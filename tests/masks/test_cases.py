import pytest
import torch

import gradvalve as gv
from tests.masks import more_cases, reported_cases
from tests.masks.assertions import WIDEST, all_finite, assert_repaired, assert_still_visible, gradients
from tests.masks.reported_cases import noise, var


@pytest.mark.parametrize("case", reported_cases.CASES, ids=lambda case: case.name)
def test_reported_masked_case_matches_its_oracle(case):
    assert_repaired(case.inputs, case.naive, case.oracle)


@pytest.mark.parametrize("case", reported_cases.GENUINE, ids=lambda case: case.name)
def test_reported_genuine_case_stays_non_finite(case):
    assert_still_visible(case.inputs, case.naive)


@pytest.mark.parametrize("name", more_cases.MASKED)
def test_masked_case_matches_its_oracle(name):
    assert_repaired(*more_cases.MASKED[name])


@pytest.mark.parametrize("name", more_cases.GENUINE)
def test_genuine_case_stays_non_finite(name):
    assert_still_visible(more_cases.ZERO_FIRST, more_cases.GENUINE[name])


def loss_of(name, bad):
    return lambda w: more_cases.POISONED[name](bad, w).sin().sum()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", more_cases.POISONED)
def test_poison_in_unused_elements_changes_nothing(name, bad):
    assert_repaired(lambda: (var(noise(6, 10)),), loss_of(name, bad), loss_of(name, 0.7))


@pytest.mark.parametrize("name", more_cases.POISONED)
def test_finite_gradients_keep_every_bit(name):
    stock = gradients(loss_of(name, 0.7), (var(noise(6, 10)),))
    ours = gradients(loss_of(name, 0.7), (var(noise(6, 10)),), gv.respect_masks)
    assert all_finite(stock)
    assert torch.equal(ours[0], stock[0])


WITHOUT_SECOND_DERIVATIVE = ("attention_sequence", "cdist", "pdist", "ctc", "sampled")


@pytest.mark.parametrize(
    "name", [n for n in more_cases.POISONED if not any(x in n for x in WITHOUT_SECOND_DERIVATIVE)]
)
def test_second_derivatives_need_no_second_call(name):
    def curvature(bad, wrap):
        w = var(noise(6, 10))
        (slope,) = torch.autograd.grad(wrap(loss_of(name, bad)(w)), w, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    tolerances = {} if WIDEST is torch.float64 else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(
        curvature(torch.nan, gv.respect_masks), curvature(0.7, lambda loss: loss), **tolerances
    )
