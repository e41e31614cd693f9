"""The counters behind `rule.stats`."""

import contextlib

import pytest
import torch

from gradvalve.engine.stats import Tally
from tests.waiting import no_waiting


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("samples", [(), (3,)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_adding_many_steps_at_once_equals_adding_each(steps, samples, has_norms, device):
    acted = torch.rand(steps, *samples) < 0.5
    norms = torch.rand(steps, *samples, 2) if has_norms else None
    at_once, in_turn = Tally(4, 1, 7.0), Tally(4, 1, 7.0)
    with contextlib.nullcontext() if device.type == "cpu" else no_waiting(device):
        at_once.add_each(2, acted, norms)
    for i in range(steps):
        in_turn.add(2, acted[i], None if norms is None else norms[i])
    assert at_once.read() == in_turn.read()
