"""Rules that can go wrong slowly say so, once."""

import warnings

import pytest
import torch

import gradvalve as gv


def run(rule, norms):
    """The warnings, and each step's norm after the rule."""
    weight, after = torch.zeros(1, requires_grad=True), []
    gv.attach(optimizer := torch.optim.SGD([weight], 0.0), grads=rule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for norm in norms:
            weight.grad = torch.tensor([float(norm)])
            optimizer.step()
            after.append(weight.grad.item())
    return [str(warning.message) for warning in caught], torch.tensor(after)


def noisy(*levels):
    return torch.cat([level * (1 + 0.05 * torch.randn(steps)) for level, steps in levels])


def test_zclip_warns_once_when_it_is_stuck_after_a_lasting_rise():
    messages, after = run(gv.ZClip(max_norm=None), noisy((1, 100), (1.5, 300)))
    assert len(messages) == 1 and "min_relative_std" in messages[0] and after[-50:].max() < 1.2


def test_with_a_floor_zclip_catches_up_and_still_clips_a_spike():
    norms = noisy((1, 100), (1.5, 400), (15, 1))
    messages, after = run(gv.ZClip(max_norm=None, min_relative_std=0.05), norms)
    assert not messages and (after == norms)[-51:-1].sum() > 45 and after[-1] < 1.7


def test_the_floor_is_the_formulas():
    _, after = run(gv.ZClip(warmup=2, max_norm=None, min_relative_std=0.1), [2, 2, 4])
    assert after[2].item() == pytest.approx(2 + 2.5**2 * 0.2 / 10, rel=1e-5)


@pytest.mark.parametrize(
    "levels", [[(1, 100), (9, 1)] * 3, [(5, 100), (8, 100)]], ids=["spikes", "under the cap"]
)
def test_zclip_is_quiet_otherwise(levels):
    assert not run(gv.ZClip(max_norm=2), noisy(*levels))[0]


@pytest.mark.parametrize(("skipped", "warns"), [(9, True), (3, True), (1, False)])
def test_skipping_much_of_a_run_warns_once(skipped, warns):
    messages, _ = run(gv.SkipNonFinite(), ([torch.nan] * skipped + [1] * (10 - skipped)) * 20)
    assert ["does not learn from those batches" in message for message in messages] == [True] * warns
