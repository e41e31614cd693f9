"""Real gloo processes on loopback against one process. The checks are in the modules beside it."""

import pytest
import torch

from tests.distributed import doctor_checks, dtensor_checks, long_run_checks, model_checks, ranks

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]

CHECKS = (
    doctor_checks.CHECKS
    | dtensor_checks.CHECKS
    | model_checks.CHECKS
    | long_run_checks.CHECKS
    | model_checks.GRID_CHECKS
)
# A mesh of 2 × 2 needs four ranks.
ON_FOUR = [
    *model_checks.GRID_CHECKS,
    *("chain-norm", "chain-agc", "hook-norm-rows", "clip_functions", "count_collectives", "skipped_steps"),
]


def outcomes(world_size, test, request, tmp_path_factory):
    names = [item.callspec.params["name"] for item in request.session.items if item.function is test]
    return ranks.run({name: CHECKS[name] for name in names}, world_size, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    return outcomes(2, test_two_ranks, request, tmp_path_factory)


@pytest.fixture(scope="module")
def four_ranks(request, tmp_path_factory):
    return outcomes(4, test_four_ranks, request, tmp_path_factory)


@pytest.mark.parametrize(
    "name", doctor_checks.CHECKS | dtensor_checks.CHECKS | model_checks.CHECKS | long_run_checks.CHECKS
)
def test_two_ranks(name, two_ranks):
    assert not two_ranks[name], two_ranks[name]


@pytest.mark.parametrize("name", ON_FOUR)
def test_four_ranks(name, four_ranks):
    if name.startswith("fsdp_over_tensor_parallel") and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 itself gathers these uneven shards in the wrong order")
    assert not four_ranks[name], four_ranks[name]
