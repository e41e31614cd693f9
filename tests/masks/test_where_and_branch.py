import warnings

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import gradvalve as gv
from tests.masks.assertions import WIDEST


def leaf(*values):
    return torch.tensor(values, dtype=WIDEST, requires_grad=True)


def by_where(x, weight):
    return gv.where(x > 0, (weight * x).sqrt(), weight * (1 - x).log())


def by_branch(x, weight):
    return gv.branch(x > 0, lambda x, w: (w * x).sqrt(), lambda x, w: w * (1 - x).log(), x, weight)


def by_loop(x, weight):
    return torch.stack([(weight * v).sqrt() if v > 0 else weight * (1 - v).log() for v in x])


def inputs():
    return leaf(-2.0, 0.5, 1.0, 3.0), leaf(1.5)[0]


both = pytest.mark.parametrize("function", [by_where, by_branch])


@pytest.mark.parametrize("numerator", [0, 1])
def test_the_branch_not_taken_gives_no_nan(numerator):
    x = leaf(0.0)
    assert torch.autograd.grad(torch.where(x == 0, x, numerator / x), x)[0].isnan()
    assert torch.autograd.grad(gv.where(x == 0, x, numerator / x), x)[0] == 1


def test_the_same_tensor_on_both_sides_is_the_identity():
    x = leaf(0.0, 4.0, 9.0)
    root = x.sqrt()
    gv.where(x > 5, root, root).sum().backward()
    assert x.grad.tolist() == pytest.approx([torch.inf, 1 / 4, 1 / 6])


@pytest.mark.parametrize(
    "sides", [(2, 3), (2.5, torch.arange(2)), (torch.ones(3, 1).half(), 1j * torch.ones(2))]
)
def test_values_shapes_and_dtypes_are_those_of_torch_where(sides):
    condition = torch.tensor([True, False])
    sides = [side.to(condition.device) if isinstance(side, torch.Tensor) else side for side in sides]
    torch.testing.assert_close(gv.where(condition, *sides), torch.where(condition, *sides), rtol=0, atol=0)


@pytest.mark.parametrize("where_first", [True, False])
def test_a_use_outside_the_where_is_still_a_use(where_first):
    x = leaf(0.0, 4.0)
    root = x.sqrt()
    terms = [lambda: gv.where(x > 0, root, 0), lambda: root.square()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*outside the masks")
        sum(term().sum() for term in (terms if where_first else terms[::-1])).backward()
    assert x.grad[0].isnan()


def test_several_wheres_share_a_tensor():
    x = leaf(0.0, 4.0, 9.0)
    root = x.sqrt()
    (gv.where(x > 5, root, x) + gv.where(x > 1, root, 0)).sum().backward()
    assert x.grad.tolist() == pytest.approx([1, 1 + 1 / 4, 1 / 3])


@both
def test_first_second_and_third_derivatives_with_a_shared_weight(function):
    def derivatives(function):
        arguments = inputs()
        results = [function(*arguments)]
        for _ in range(3):
            slopes = torch.autograd.grad(results[-1].square().sum(), arguments, create_graph=True)
            results.append(torch.cat([slopes[0], slopes[1][None]]))
        return results

    torch.testing.assert_close(derivatives(function), derivatives(by_loop))


@both
@pytest.mark.needs("float64")
def test_finite_differences(function):
    assert gradcheck(function, inputs(), check_forward_ad=True)
    assert gradgradcheck(function, inputs())


@both
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_jacobians(function, transform):
    expected = torch.autograd.functional.jacobian(by_loop, inputs())
    torch.testing.assert_close(transform(function, (0, 1))(*inputs()), expected)


@both
def test_batched_gradients(function):
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(jacobian(function, inputs(), vectorize=True), jacobian(by_loop, inputs()))


@both
def test_vmap(function):
    x, weight = inputs()
    expected = torch.autograd.grad(by_loop(x, weight).sum(), (x, weight))
    mapped = torch.vmap(function, (0, None))(x, weight)
    torch.testing.assert_close(torch.autograd.grad(mapped.sum(), (x, weight)), expected)
    per_sample = torch.vmap(torch.func.grad(function, (0, 1)), (0, None))(x, weight)
    torch.testing.assert_close((per_sample[0], per_sample[1].sum()), expected)


@both
def test_dual_tensors(function):
    x, weight = inputs()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        tangents = [forward_ad.unpack_dual(f(dual, weight)).tangent for f in (function, by_loop)]
    torch.testing.assert_close(*tangents)


@both
def test_a_nan_on_the_chosen_side_stays(function):
    x, weight = leaf(1.0, -1.0), leaf(0.0)
    function(x, weight).sum().backward()
    assert not weight.grad.isfinite()


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_branch_compiles_whole(backend):
    arguments = inputs()
    compiled = torch.compile(by_branch, fullgraph=True, backend=backend)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*arguments).sum(), arguments) for f in (compiled, by_loop))
    )


def test_branch_never_reads_a_value():
    x = torch.ones(3, device="meta", requires_grad=True)
    by_branch(x, x[0]).sum().backward()
    assert x.grad.shape == (3,)


def test_branch_takes_numbers_integers_and_a_wider_condition():
    x = leaf(0.0, 4.0)
    condition = torch.tensor([[False, True], [False, False]])
    y = gv.branch(condition, lambda x, n, k: k * n * x.sqrt(), lambda *_: 7, x, torch.tensor(2), 3)
    y.sum().backward()
    assert y.tolist() == [[7, 12], [7, 7]]
    assert x.grad.tolist() == [0, 1.5]


def test_branch_keeps_the_precision_of_its_tensors():
    assert by_branch(torch.ones(2), leaf(1.0)[0]).dtype == torch.float32


def test_a_weight_captured_by_a_branch_gets_its_gradient():
    x, weight = inputs()
    y = gv.branch(x > 0, lambda x: weight * x.sqrt(), lambda x: weight, x)
    assert torch.autograd.grad(y.sum(), weight)[0].item() == pytest.approx(1 + x[1:].sqrt().sum().item())


def test_masks_downstream_pass_through_branch():
    x = leaf(0.0, 4.0, 0.0)
    y = gv.branch(torch.tensor([True, True, False]), torch.exp, lambda v: 1, x.sqrt())
    gv.respect_masks(y[1:].sum()).backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gv.branch(x, torch.sin, torch.cos, x), TypeError, "boolean tensor"),
        (lambda x: gv.branch(True, torch.sin, torch.cos, x), TypeError, "boolean tensor"),
        (lambda x: gv.branch(x > 0, x.sin(), x.cos(), x), TypeError, "use gv.where"),
        (lambda x: gv.branch(x > 0, x.sin, x.cos), TypeError, "^Pass branch the tensors as operands"),
        (lambda x: gv.branch(x > 0, lambda x: x[1:], torch.cos, x), ValueError, "element-wise"),
        (lambda x: gv.branch(x > 0, torch.sin, torch.sum, x), ValueError, "element-wise"),
        (lambda x: gv.branch(x > 0, torch.sin, lambda x: None, x), ValueError, "returned None"),
    ],
)
def test_branch_says_what_to_write(call, error, message):
    with pytest.raises(error, match=message):
        call(leaf(1.0, 2.0))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("function", [lambda x, w: x * (1 - w), lambda x, w: x.float() * (1 - w)])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_scalar_operand_keeps_its_digits_and_the_result_its_dtype(function, wrap):
    x = torch.tensor([1.0, -2.0], dtype=torch.bfloat16, requires_grad=True)
    weight = torch.tensor(0.999, requires_grad=True)
    found, expected = (
        wrap(lambda x, w: gv.branch(x > 0, function, function, x, w))(x, weight),
        function(x, weight),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (found, expected)))


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_gradient_of_a_narrow_shared_operand_is_summed_before_it_is_rounded(shape, wrap):
    x = torch.tensor([-1.0, 4.0]).repeat(50_000).requires_grad_()
    weight = torch.ones(shape, dtype=torch.float16, requires_grad=True)
    y = wrap(lambda x, w: gv.branch(x > 0, lambda x, w: x.sqrt() * w, lambda x, w: x, x, w))(x, weight)
    (y.mean() * 1e-3).backward()
    assert weight.grad.item() == pytest.approx(1e-3, rel=1e-2) and x.grad.isfinite().all()


def test_a_scalar_of_another_dtype_meets_the_tensors_as_it_does_outside():
    x, weight = torch.tensor([0.3, -1.0], requires_grad=True), leaf(0.3)[0]
    y = gv.branch(x > 0, lambda x, w: torch.lerp(x, x.sqrt() * (x <= w), w), lambda x, w: x, x, weight)
    found = torch.autograd.grad(y.sum(), (x, weight))
    assert found[0].tolist() == pytest.approx([0.7 + 0.15 / 0.3**0.5, 1])
    assert found[1].item() == pytest.approx(0.3**0.5 - 0.3)
