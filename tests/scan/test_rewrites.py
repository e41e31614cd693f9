"""Steps that break what a rewrite of the traced graph might assume."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.scan.oracle import assert_like_the_loop, doubles, loop, ways

pytestmark = pytest.mark.needs("float64")


def assert_roughly_like_the_loop(scan, step, init, xs, sources, tolerance):
    """The loss is on the outputs alone, so the last step's backward pass runs without Inductor."""
    found, expected = (
        torch.autograd.grad(run(step, init, xs)[1].square().sum(), sources) for run in (scan, loop)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@ways("compiled")
def test_a_comparison_with_a_picked_element_holds_in_the_backward_pass(scan):
    weight, xs = (torch.randn(shape, requires_grad=True) for shape in ((20, 20), (3, 8, 20)))

    def step(h, x):
        a, b = (F.layer_norm(z, (20,)) for z in (h @ weight + x, x))
        h = (a * (a >= a.topk(3).values[:, -1:]) + b / b.max()).tanh() / 9
        return h, h

    assert_roughly_like_the_loop(scan, step, torch.randn(8, 20), xs, [weight, xs], 1e-3)


@pytest.mark.cpu_only
@ways("compiled")
def test_a_maximum_in_half_precision_finds_its_element(scan):
    xs = torch.randn(3, 4, 20, dtype=torch.bfloat16, requires_grad=True)

    def step(h, x):
        a, b = h / 3 + x, h / 7 - x
        return a, a.amax(-1) + torch.linalg.vector_norm(b, torch.inf, -1)

    _, ys = scan(step, torch.randn_like(xs[0]), xs)
    (gradient,) = torch.autograd.grad(ys[:, 0].sum(), xs)
    assert gradient.isfinite().all() and gradient[:, 0].any(-1).all()


@ways("traced")
@pytest.mark.parametrize("case", ["roll", "flip", "beta", "channels_last"])
def test_work_on_the_input_that_vmap_would_get_wrong(scan, case):
    weight, ignored = doubles(4, 4), torch.full((2, 4), torch.nan, dtype=torch.float64)
    of_input = {
        "roll": lambda x: x * x.sum().roll(1),
        "flip": lambda x: x * x.sum().flip(0),
        "beta": lambda x: torch.addmm(ignored, x, weight, beta=0),
        "channels_last": lambda x: (
            x.view(2, 2, 2, 1).contiguous(memory_format=torch.channels_last).flatten(1)
        ),
    }[case]
    xs = doubles(3, 2, 4)
    assert_like_the_loop(
        scan, lambda h, x: ((h + of_input(x) @ weight).sin(), h), doubles(2, 4), xs, [weight, xs]
    )


@pytest.mark.cpu_only
@ways("traced")
@pytest.mark.parametrize("case", ["group", "batch", "running", "layer"])
def test_normalisation_with_weights_wider_than_its_input(scan, case):
    weight, gain, xs = (torch.randn(shape, requires_grad=True) for shape in ((9, 9), (9,), (3, 8, 9)))
    statistics = torch.zeros(9), torch.ones(9)
    normalised = {
        "group": lambda h, x: F.group_norm(h @ weight, 1, gain, gain),
        "batch": lambda h, x: F.batch_norm(h @ weight, None, None, gain, gain, training=True),
        "running": lambda h, x: F.batch_norm(h @ weight, *statistics) * gain,
        "layer": lambda h, x: F.layer_norm(x @ weight, (9,), x[0], gain) @ weight,
    }[case]

    def step(h, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = h + x + normalised(h, x) / 9
        return h, h

    assert_roughly_like_the_loop(scan, step, torch.randn(8, 9), xs, [weight, gain, xs], 0.05)


@ways("traced")
@pytest.mark.parametrize("term", ["constant", "boolean"])
def test_a_weights_gradient_with_an_unusual_term(scan, term):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, weight, signs):
            ctx.save_for_backward(h, signs)
            return h @ (weight * signs.sign())

        @staticmethod
        def backward(ctx, gradient):
            h, signs = ctx.saved_tensors
            if term == "boolean":
                return gradient, h.t() @ gradient + (h[0] > 0), None
            return gradient, (h.t() @ gradient) * signs.sign(), signs.sign()

    def step(h, x):
        return (Product.apply(h, weight, signs) + x).sin(), h

    weight, signs, xs = doubles(4, 4), doubles(4, 4), doubles(6, 2, 4)
    assert_like_the_loop(scan, step, doubles(2, 4), xs, [weight, signs, xs])


@pytest.mark.cpu_only
@ways("traced")
def test_a_broadcast_multiplication_in_the_forward_pass_is_no_matrix_product(scan):
    """That would be rounded to TF32 on a GPU."""
    frequencies, xs = doubles(9), doubles(3, 9)
    scan(step := lambda h, x: (h + (x[:, None] * frequencies).sin(), h), init := doubles(9, 9), xs)
    with torch.profiler.profile() as profile:
        scan(step, init, xs)
    assert "aten::mm" not in {event.name for event in profile.events()}


@ways("traced")
def test_as_strided_beyond_the_end_of_a_view_is_refused(scan):
    with pytest.raises(RuntimeError, match="as_strided on a view"):
        scan(lambda h, _: ((2 * h)[:1].as_strided((3, 4), (4, 1)), None), torch.ones(3, 4), length=2)


@ways("traced")
def test_as_strided_with_an_offset_needs_a_clone_of_a_captured_tensor(scan):
    weight, init = doubles(20)[5:], doubles(4)
    with pytest.raises(RuntimeError, match="Call it on a clone"):
        scan(lambda h, _: (h * weight.view(3, 5).as_strided((4,), (1,), 6), h), init, length=2)

    def step(h, _):
        return h * weight.clone().as_strided((4,), (1,), 6) + weight.as_strided((4,), (2,)), h

    assert_like_the_loop(scan, step, init, None, [init, weight], length=3)
