import math

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import gradvalve as gv
from gradvalve.kernels.numerics import widest_dtype

INF, NAN = math.inf, math.nan
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def leaf(values, **options):
    return torch.tensor(values, requires_grad=True, **options)


def bits(tensor):
    return tensor.detach().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ours", "hard"),
    [
        (gv.round, torch.round),
        (gv.floor, torch.floor),
        (gv.ceil, torch.ceil),
        (gv.sign, torch.sign),
        (lambda x: gv.clamp(x, -0.3, 0.3), lambda x: x.clamp(-0.3, 0.3)),
        (lambda x: gv.clamp(x, min=4), lambda x: x.clamp(min=4)),
        (lambda x: gv.straight_through(x.exp(), x), torch.exp),
    ],
)
def test_the_value_is_exact_and_the_gradient_is_one(ours, hard, dtype):
    x = (
        torch.cat([100 * torch.randn(200), torch.tensor([1e9, INF, -INF, NAN, -0.0, 0.5])])
        .to(dtype)
        .requires_grad_()
    )
    result = ours(x)
    assert bits(result) == bits(hard(x))
    before = bits(x)
    result.mul_(3).backward(torch.ones_like(x))
    assert x.grad.tolist() == [3] * len(x) and bits(x) == before


@pytest.mark.parametrize(
    ("mode", "incoming", "expected"),
    [
        ("identity", 2.0, [2, 2, 2, 2, 2]),
        ("zero", 2.0, [0, 2, 2, 2, 0]),
        ("zero", INF, [0, INF, INF, INF, 0]),
        (0.25, 2.0, [0.5, 2, 2, 2, 0.5]),
        ("inward", 2.0, [0, 2, 2, 2, 2]),
        ("inward", -INF, [-INF, -INF, -INF, -INF, 0]),
    ],
)
@pytest.mark.parametrize("tensor_bounds", [(), (0,), (1,), (0, 1)])
def test_clamp_gradients_with_bounds_included(mode, incoming, expected, tensor_bounds):
    x = leaf([3.0, 4.0, 5.0, 6.0, 7.0])
    bounds = [torch.tensor(b) if i in tensor_bounds else b for i, b in enumerate((4.0, 6.0))]
    gv.clamp(x, *bounds, grad=mode).backward(torch.full((5,), incoming))
    assert x.grad.tolist() == expected


def test_tensor_bounds_broadcast_and_learn_from_what_lies_beyond_them():
    x, low, high = leaf([-1.0, 0.0, 5.0, 6.0]), leaf([[0.0], [-2.0]]), leaf(1.0)
    result = gv.clamp(x, low, high)
    result.sum().backward()
    assert torch.equal(result, torch.clamp(x, low, high))
    assert (x.grad.tolist(), low.grad.tolist(), high.grad.item()) == ([2] * 4, [[1], [0]], 4)


def test_clamp_with_zero_gradient_is_the_true_derivative():
    inputs = [leaf(v, dtype=torch.float64) for v in ([-2.0, 0.3, 4.0], [-1.0], 1.0)]
    function = lambda *args: gv.clamp(*args, grad="zero") ** 3  # noqa: E731
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def test_integers_pass():
    assert torch.equal(gv.clamp(torch.tensor([1, 9]), 2, 5), torch.tensor([2, 5]))
    assert gv.clamp(torch.tensor([1, 9]), 2.5, torch.tensor(5)).tolist() == [2.5, 5]
    assert gv.round(torch.tensor([3])).dtype == torch.int64


def test_inward_does_not_drift():
    x = leaf(5.0)
    optimizer = torch.optim.SGD([x], lr=0.05)
    for _ in range(300):
        optimizer.zero_grad()
        ((gv.clamp(x, 4, 6, grad="inward") - 7) ** 2).backward()
        optimizer.step()
    assert 6 <= x.item() < 6.2


def test_inward_refuses_forward_mode():
    with pytest.raises(RuntimeError, match="no forward-mode"):
        jvp(lambda x: gv.clamp(x, 0, 1, grad="inward"), (torch.ones(1),), (torch.ones(1),))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "call",
    [
        lambda x: gv.clamp(x, 6, 4),
        lambda x: gv.clamp(x, torch.tensor([0.0, 5.0]), 4),
        lambda x: gv.clamp(x, NAN, 4),
        lambda x: gv.clamp(x, max=torch.tensor(NAN)),
        lambda x: gv.clamp(x),
        lambda x: gv.clamp(x, 0, 1, grad="through"),
        lambda x: gv.clamp(x, 0, 1, grad=NAN),
        lambda x: gv.clamp(3.0, 0, 1),
        lambda x: gv.soft_clamp(x, 0, 1, softness=0),
        lambda x: gv.soft_clamp(x, 1, 0, softness=1),
        lambda x: gv.straight_through(x[:, None], x),
        lambda x: gv.straight_through(x, x > 0),
        lambda x: gv.stop_gradient(torch.nn.ReLU()),
        lambda x: vmap(lambda b: gv.clamp(x, b, 1))(torch.tensor([0.0, 2.0])),
    ],
)
def test_bad_arguments_say_what_to_do(call):
    with pytest.raises((ValueError, TypeError), match="[Ww]rite|Make"):
        call(torch.ones(2))


@pytest.mark.parametrize(("low", "high"), [(-1.0, 2.0), (0.0, None), (None, 0.0), (0.0, 0.0), (-INF, 2.0)])
def test_soft_clamp_and_its_derivative(low, high, device):
    x = leaf([-INF, -1e30, -3.0, -1.0, 0.0, 0.7, 2.0, 9.0, 1e30, INF], dtype=widest_dtype(device))
    y = gv.soft_clamp(x, low, high, softness=0.5)
    y.backward(torch.ones_like(y))
    low, high = -INF if low is None else low, INF if high is None else high
    slope = ((x - low) / 0.5).sigmoid().nan_to_num(1) - ((x - high) / 0.5).sigmoid().nan_to_num(0)
    torch.testing.assert_close(x.grad, slope)
    middle = x[2:-2]
    naive = middle + 0.5 * (((low - middle) / 0.5).exp().log1p() - ((middle - high) / 0.5).exp().log1p())
    torch.testing.assert_close(y[2:-2], naive)
    assert torch.equal(y[[0, 1, -2, -1]], x.clamp(low, high)[[0, 1, -2, -1]])


def test_soft_clamp_is_smooth_in_all_its_arguments():
    inputs = [leaf(v, dtype=torch.float64) for v in ([-2.0, -1.0, 0.3, 1.0], -1.0, 1.0, 0.4)]
    function = lambda x, low, high, softness: gv.soft_clamp(x, low, high, softness=softness)  # noqa: E731
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    assert function(inputs[0].bfloat16(), 0, 1, 0.1).dtype == torch.bfloat16


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_second_derivatives_are_the_surrogates(outer, inner):
    x = torch.tensor([0.3, -1.0])
    ours = outer(inner(lambda x: gv.straight_through(x > 0, x.sigmoid()).sum()))(x)
    torch.testing.assert_close(ours, hessian(lambda x: x.sigmoid().sum())(x))
    leaky = outer(inner(lambda x: gv.clamp(x**3, 0, 1, grad=0.5).sum()))(x)
    torch.testing.assert_close(leaky.diagonal(), torch.tensor([1.8, -3.0]))


def test_straight_through_gives_the_value_no_gradient(device):
    value, surrogate = leaf([1.0]), leaf([2.0], dtype=widest_dtype(device))
    result = gv.straight_through(value, surrogate)
    result.backward()
    assert (result.dtype, value.grad, surrogate.grad.item()) == (torch.float32, None, 1)


def test_samples_stay_apart_when_only_the_surrogate_is_batched():
    x = leaf([[1.0], [2.0]])
    vmap(lambda row: gv.straight_through(torch.ones(1), row))(x).backward(torch.tensor([[3.0], [4.0]]))
    assert x.grad.tolist() == [[3], [4]]


def test_stop_gradient_stops_both_modes_and_shares_no_memory():
    function = lambda x: (gv.stop_gradient({"a": [x]})["a"][0] * x).sum()  # noqa: E731
    x = torch.tensor([3.0])
    assert grad(function)(x) == 3 and jvp(function, (x,), (torch.ones(1),))[1] == 3
    gv.stop_gradient(x).zero_()
    assert x == 3
