"""Each build of the C++ element-wise kernel against the reference kernel, and what it must not be given."""

import math

import pytest
import torch

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels import elementwise
from gradvalve.kernels.cpu import elementwise as cpu
from gradvalve.kernels.cpu import library
from gradvalve.kernels.program import Op
from tests.kernels.programs import PROGRAMS, assert_same_outcome, outcome

pytestmark = pytest.mark.cpu_only
BUILDS = getattr(library.load(), "instruction_sets", ["baseline"])
SIZES = [0, 1, 15, 17, 256, 257, 65_536 + 5]


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_build_matches_the_reference(isa, dtype, name):
    with kernels.forced("reference"):
        expected = outcome(name, SIZES, dtype)
    with kernels.forced("cpu", isa=isa):
        assert_same_outcome(outcome(name, SIZES, dtype), expected)


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize("ord", [1.0, 2.0, math.inf])
def test_norms(isa, ord):
    tensors = [torch.randn(size) for size in SIZES[1:]]
    tensors[2][-1], tensors[3][0], tensors[-1][20_000] = math.nan, -math.inf, math.nan
    tensors.append(torch.randn(50_000).bfloat16())
    with kernels.forced("cpu", isa=isa):
        found = elementwise.norms(tensors, ord)
    expected = torch.stack([tensor.double().norm(ord) for tensor in tensors])
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0, equal_nan=True)


def test_the_number_of_threads_changes_no_bit():
    tensors, before, norms = [torch.randn(200_001), torch.randn(70_000)], torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        norms.append(elementwise.norms(tensors, 2.0))
    torch.set_num_threads(before)
    assert torch.equal(*norms)


def test_only_plain_matching_memory_reaches_the_kernel():
    good, freed = torch.ones(4, 4), torch.ones(5, 4)[1:]
    freed.untyped_storage().resize_(0)
    odd = [
        good.T,
        good[:1].expand(4, 4),
        torch.ones(4, 8)[:, ::2],
        torch.ones(2),
        good.double(),
        good.to("meta"),
    ]
    odd += [torch._neg_view(good), good.to_sparse(), freed, good.clone().requires_grad_()]
    bound = [cpu.bind([Op("load", ([good],)), Op("store", ([target],))]) for target in [good.clone(), *odd]]
    assert [launch is not None for launch in bound] == [True] + [False] * len(odd)


def test_tensors_for_both_kernels_share_one_report():
    rule = gv.ClipValue(1)
    results = rule([torch.tensor([0.5]), torch.tensor([3.0], dtype=torch.float64), torch.tensor([-7.0])])
    assert [result.item() for result in results] == [0.5, 1, -1]
    assert (rule.stats.calls, rule.stats.acted, rule.stats.norm) == (1, 1, 7)


def test_autograd_notices_what_the_kernel_wrote():
    weight = torch.ones(3, requires_grad=True)
    stale, weight.grad = weight.square().sum(), torch.ones(3)
    gv.optim.Chain([weight], gv.optim.LR(1)).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
