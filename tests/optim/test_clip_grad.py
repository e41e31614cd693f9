import math

import pytest
import torch
from torch import nn

import gradvalve as gv
from tests.places import give_gradients, leaves_like


def with_gradients(*tensors):
    give_gradients(weights := leaves_like(tensors), tensors)
    return weights


@pytest.mark.parametrize("norm_type", [1, 2.0, 3, math.inf, "inf"])
@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_same_as_torch_where_torch_is_right(norm_type, limit, dtype):
    tensors = [torch.randn(3, 4, dtype=dtype), torch.randn(5, dtype=dtype)]
    ours, theirs = with_gradients(*tensors), with_gradients(*tensors)
    memory = [weight.grad.data_ptr() for weight in ours]
    found = gv.clip_grad_norm_(iter(ours), limit, norm_type, foreach=True)
    torch.testing.assert_close(found, nn.utils.clip_grad_norm_(theirs, limit, norm_type))
    torch.testing.assert_close([w.grad for w in ours], [w.grad for w in theirs], rtol=1e-5, atol=1e-6)
    assert memory == [weight.grad.data_ptr() for weight in ours]


@pytest.mark.parametrize(
    ("value", "count", "dtype"),
    [
        (1e20, 4, torch.float32),
        pytest.param(3e38, 4, torch.float32, marks=pytest.mark.needs("float64")),
        (1e20, 4, torch.bfloat16),
        (1e3, 10_000, torch.float16),
    ],
)
def test_huge_gradients_are_not_zeroed(value, count, dtype):
    (weight,) = with_gradients(torch.full((count,), value, dtype=dtype))
    gv.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
    torch.testing.assert_close(weight.grad, torch.full_like(weight, count**-0.5))


def test_one_nan_does_not_spread():
    weights = with_gradients(torch.tensor([math.inf, 1.0]), torch.tensor([5.0]))
    with pytest.raises(RuntimeError, match="non-finite"):
        gv.clip_grad_norm_(weights, 1, error_if_nonfinite=True)
    assert gv.clip_grad_norm_(weights, 1) == math.inf
    assert [weight.grad.tolist() for weight in weights] == [[math.inf, 1], [5]]


def test_tied_shared_expanded_and_empty_gradients():
    a, b, c, empty = leaves_like([torch.ones(2)] * 3 + [torch.ones(0)])
    a.grad, b.grad, c.grad = torch.autograd.grad(
        ((a + b) * torch.tensor([3.0, 3.0])).sum() + 3 * c.sum(), (a, b, c)
    )
    empty.grad = torch.ones(0)
    assert gv.clip_grad_norm_([a, a, b, c, empty], 1, math.inf) == 3
    assert a.grad.tolist() == b.grad.tolist() == c.grad.tolist() == [1, 1]


def test_overlapping_views_of_one_buffer():
    a, b = leaves_like([torch.ones(2)] * 2)
    flat = torch.full((3,), 4.0)
    a.grad, b.grad = flat[:2], flat[1:]
    gv.clip_grad_norm_([a, b], 4)
    assert a.grad.tolist() == b.grad.tolist() == pytest.approx([2, 2])


def test_sparse_gradients_and_modules():
    table = nn.Embedding(4, 1, sparse=True)
    table(torch.tensor([0, 0, 0, 1])).sum().backward()
    assert gv.clip_grad_norm_(table, 9).item() == pytest.approx(10**0.5)
    gv.clip_grad_value_(table, 2)
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense().flatten().tolist() == [2, 1, 0, 0]


@pytest.mark.parametrize("clip", [gv.clip_grad_norm_, gv.clip_grad_value_])
def test_the_clip_is_part_of_a_created_graph(clip):
    x = torch.tensor(2.0, requires_grad=True)
    (x.grad,) = torch.autograd.grad(3 * x**2, x, create_graph=True)
    clip(x, 1)
    assert x.grad.item() == pytest.approx(1) and abs(torch.autograd.grad(x.grad, x)[0]) < 1e-6


@pytest.mark.parametrize("clip", [gv.clip_grad_norm_, gv.clip_grad_value_])
def test_bad_input_changes_nothing(clip):
    weights = with_gradients(torch.tensor([5.0]))
    for parameters, limit in [
        ([], 1),
        (iter(()), 1),
        ([weights[0].grad], 1),
        ([None], 1),
        (weights, -1),
        (weights, math.nan),
    ]:
        with pytest.raises((ValueError, TypeError), match="[Pp]ass|Write"):
            clip(parameters, limit)
    assert weights[0].grad.item() == 5
    assert not clip(nn.Linear(1, 1), 1) and not clip(nn.Linear(1, 1).requires_grad_(False), 1)
