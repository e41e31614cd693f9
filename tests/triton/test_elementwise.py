"""The Triton element-wise kernel against the reference kernel, and what it must not be given."""

import math

import pytest
import torch

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import Op
from gradvalve.kernels.table import OPERATIONS
from tests.kernels import test_cpu_elementwise
from tests.kernels.programs import PROGRAMS, assert_same_outcome, outcome

pytestmark = [pytest.mark.heavy, pytest.mark.triton]
SIZES = [0, 17, 0, 1024 + 5]
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_operation_matches_the_reference_in_one_launch(name, dtype, launches):
    with kernels.forced("reference"):
        expected = outcome(name, SIZES, dtype)
    assert_same_outcome(outcome(name, SIZES, dtype), expected)
    is_left_to_others = name in OPERATIONS and "triton" not in OPERATIONS[name].kernels
    assert launches == ([] if is_left_to_others else ["run_program"])


@pytest.mark.parametrize("dtype", HALVES)
def test_sixteen_bit_rounding_is_that_of_pytorch(dtype):
    eps, tiny, largest = (getattr(torch.finfo(dtype), name) for name in ("eps", "tiny", "max"))
    edges = [
        0.3,
        1 + eps / 2,
        1 + 3 * eps / 2,
        tiny * eps,
        tiny / 3,
        largest,
        largest * (1 + eps / 2),
        math.inf,
    ]
    values = torch.cat(
        [torch.tensor(edges), -torch.tensor(edges), torch.tensor([math.nan]), torch.randn(999)]
    )
    (found,) = elementwise.evaluate([Op("load", ([values],))], [dtype])
    torch.testing.assert_close(found, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_inward_rounding_matches_the_reference_bit_for_bit(dtype):
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    old = torch.cat([torch.tensor([least, -least, 0, 0, 1, -1]), torch.randn(999)]).to(dtype)
    step = torch.cat([torch.tensor([0.75, -0.75, 0.75, -0.75, 1, 1]) * least, torch.randn(999) / 100])
    found, expected = old.clone(), old.clone()
    elementwise.run([Op("load", ([step],)), Op("subtract_limited", ([found],), (0.0,) * 4)])
    with kernels.forced("reference"):
        elementwise.run([Op("load", ([step],)), Op("subtract_limited", ([expected],), (0.0,) * 4)])
    assert torch.equal(found, expected)


@pytest.mark.parametrize("ord", [1.0, 2.0, math.inf])
def test_norms_keep_float64_digits_and_range(ord, launches):
    tensors = [torch.randn(size) for size in (1, 17, 30, 2100, 1030)]
    tensors[1][-1], tensors[2][0], tensors[4][3] = math.nan, -math.inf, math.nan
    tensors += [torch.randn(99).to(dtype) for dtype in HALVES] + [torch.randn(9) * x for x in (1e30, 1e-40)]
    expected = torch.stack([tensor.double().norm(ord) for tensor in tensors] + [torch.zeros(()).double()])
    found = elementwise.norms([*tensors, torch.ones(0)], ord)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)
    assert launches == ["run_program", "finish_norms"]


@pytest.mark.parametrize(("ord", "expected"), [(1.0, 4_498_500), (math.inf, 2999)])
def test_a_norm_of_more_blocks_than_are_summed_at_once(ord, expected):
    from gradvalve.kernels.triton import operations

    table, norms = torch.tensor([[1, 2999 * operations.BLOCK.value]]), torch.zeros(1).double()
    operations.finish_norms[(1,)](table, torch.arange(3002).double(), norms, 2, ord)
    assert norms.item() == expected


def test_a_dry_run_writes_and_reports_nothing():
    velocity, heard = torch.ones(4), []
    program = [Op("load", ([torch.ones(4)],)), Op("momentum", ([velocity],), (2.0, 1.0, 0.0))]
    program.append(Op("clamp", (), (-2.5, 2.5), lambda *report: heard.append(report)))
    assert elementwise.dry_run_norms(program, 2.0).tolist() == [5]
    assert (velocity.tolist(), heard) == ([1] * 4, [])


def test_a_factor_beyond_float32():
    (found,) = gv.Normalize()([torch.tensor([3e-41, 4e-41])])
    torch.testing.assert_close(found, torch.tensor([0.6, 0.8]), rtol=1e-4, atol=0)


def test_empty_tensors_alone():
    rule = gv.ClipValue(1)
    assert gv.ClipNorm(1)(rule(torch.ones(0, 2))).shape == (0, 2)
    assert (rule.stats.acted, rule.stats.norm) == (0, 0)


def test_only_plain_matching_memory_reaches_the_kernel():
    from gradvalve.kernels.triton.elementwise import bind

    good, freed = torch.ones(4, 4), torch.ones(5, 4)[1:]
    freed.untyped_storage().resize_(0)
    odd = [good.T, good[:1].expand(4, 4), torch.ones(4, 8)[:, ::2], torch.ones(2), good.double(), freed]
    odd += [good.to("meta"), torch.complex(good, good).conj().imag, good.to_sparse()]
    odd += [good.clone().requires_grad_()]
    bound = [bind([Op("load", ([good],)), Op("store", ([target],))]) for target in [good.half(), *odd]]
    assert [launch is not None for launch in bound] == [True] + [False] * len(odd)
    assert bind([Op("load", ([good.to("meta")],))]) is None


def test_tensors_for_both_kernels_share_one_report(launches):
    rule = gv.ClipValue(1)
    results = rule([torch.tensor([0.5]), torch.tensor([3.0], dtype=torch.float64), torch.tensor([-7.0])])
    assert [result.item() for result in results] == [0.5, 1, -1]
    assert (rule.stats.calls, rule.stats.acted, rule.stats.norm, launches) == (1, 1, 7, ["run_program"])


def test_autograd_notices_what_the_kernel_wrote(launches):
    test_cpu_elementwise.test_autograd_notices_what_the_kernel_wrote()
    assert launches == ["run_program"]
