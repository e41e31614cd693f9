"""Each masked and each genuine case, as one compiled graph."""

import pytest
import torch

from tests.masks import more_cases, reported_cases
from tests.masks.assertions import all_finite, gradients
from tests.masks.reported_cases import noise, var


def poisoned(name, bad):
    return lambda w: more_cases.POISONED[name](bad, w).sin().sum()


REPORTED = {case.name: (case.inputs, case.naive, case.oracle) for case in reported_cases.CASES}
MASKED = REPORTED | {f"more: {name}": case for name, case in more_cases.MASKED.items()}
for name in more_cases.POISONED:
    MASKED[f"poisoned: {name}"] = lambda: (var(noise(6, 10)),), poisoned(name, torch.nan), poisoned(name, 0.7)
GENUINE = {case.name: (case.inputs, case.naive) for case in reported_cases.GENUINE}
GENUINE |= {f"more: {name}": (more_cases.ZERO_FIRST, naive) for name, naive in more_cases.GENUINE.items()}

# PyTorch cannot compile these as one graph, but for the last, to which it gives a wrong gradient itself.
LEFT_OUT = ("double_backward_norm_of_padding_atom", "sparse_matrix", "ctc_", "on_a_label_margin")
MASKED, GENUINE = (
    {name: case for name, case in cases.items() if not name.split(": ")[-1].startswith(LEFT_OUT)}
    for cases in (MASKED, GENUINE)
)


def runs(names):
    """All cases without code generation, a few of them among the quick tests, and a few under Inductor."""
    heavy = pytest.mark.heavy
    yield from (
        pytest.param(x, "gradvalve_eager", marks=heavy if i % 12 else ()) for i, x in enumerate(names)
    )
    yield from (pytest.param(name, "gradvalve", marks=heavy) for name in list(names)[5::40])


def compiled_gradients(inputs, program, backend):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        return gradients(torch.compile(program, backend=backend, fullgraph=True), inputs())


@pytest.mark.parametrize(("name", "backend"), list(runs(MASKED)))
def test_masked_case_matches_its_oracle(name, backend):
    inputs, naive, oracle = MASKED[name]
    torch.testing.assert_close(compiled_gradients(inputs, naive, backend), gradients(oracle, inputs()))


@pytest.mark.parametrize(("name", "backend"), list(runs(GENUINE)))
def test_genuine_case_stays_non_finite(name, backend):
    inputs, naive = GENUINE[name]
    found = compiled_gradients(inputs, naive, backend)
    assert not all_finite(found)
    for stock, ours in zip(gradients(naive, inputs()), found, strict=True):
        torch.testing.assert_close(ours[stock.isfinite()], stock[stock.isfinite()])
