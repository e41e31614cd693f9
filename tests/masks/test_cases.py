import pytest

from tests.masks.checks import assert_repaired, assert_still_visible
from tests.masks.reported_cases import CASES, GENUINE

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_masked_case_matches_its_oracle(case):
    assert_repaired(case.inputs, case.naive, case.oracle)


@pytest.mark.parametrize("case", GENUINE, ids=lambda case: case.name)
def test_genuine_case_stays_non_finite(case):
    assert_still_visible(case.inputs, case.naive)
