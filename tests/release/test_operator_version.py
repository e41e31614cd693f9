"""Inductor's disk cache knows an operator by its name and arguments, so new maths needs a new `VERSION`."""

import json
from pathlib import Path

import pytest
import torch

from tests.release import operator_maths

pytestmark = pytest.mark.cpu_only
CASES = dict(operator_maths.cases())
SCHEMAS = Path(__file__).with_name("operators") / "schemas.txt"


@pytest.mark.parametrize("name", CASES)
def test_the_maths_is_that_of_this_version(name):
    assert operator_maths.RECORD.exists(), "VERSION is new: run python -m tests.release.operator_maths"
    recorded = json.loads(operator_maths.RECORD.read_text())[name]
    assert operator_maths.outcome(CASES[name]) == pytest.approx(recorded, rel=1e-8, abs=1e-10, nan_ok=True), (
        "An operator's maths has changed, and cached compiled code would keep the old one. Raise VERSION in "
        "gradvalve/_torch/operators.py, then run python -m tests.release.operator_maths."
    )


def test_the_schemas_are_as_released():
    """Exported programs call the operators by these. schemas.txt may gain lines, and lose none."""
    schemas = {
        str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("gradvalve::")
    }
    assert {text for text in schemas if "::probe" not in text} == set(SCHEMAS.read_text().splitlines())
