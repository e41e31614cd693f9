"""Compiled code always applies its masks, so a wrong one would change a gradient that had nothing to repair."""

import pytest
import torch
import torch.nn.functional as F

from tests.masks.assertions import WIDEST

PADDING = torch.tensor([[False, False, True], [False, True, True]])
SOME = torch.tensor([[1, 0, 1], [0, 1, 0]]).bool().view(1, 2, 3, 1)


def with_backward(backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

    return lambda x: Custom.apply(x.sin())


def through_data(gradient):
    result = torch.zeros_like(gradient)
    result.data.copy_(gradient)
    return result


def through_integers(gradient):
    result = torch.zeros_like(gradient)
    result.view(torch.int64).copy_(gradient.view(torch.int64))
    return result


PROGRAMS = {
    "a sequence-first norm under a batch-first mask": (
        lambda x, w: F.layer_norm(x, (5,), w).masked_fill(PADDING.T[..., None], 0),
        [(3, 2, 5), (5,)],
    ),
    "attention that is returned transposed": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v).mT,
        [(2, 2, 3, 4)] * 3,
    ),
    "a reshape back to an earlier shape by coincidence": (
        lambda x, w: ((x.sin().view(4, 6, 2).sum((0, 2), keepdim=True) * w).view(2, 2, 3, 4) * SOME).sum(),
        [(2, 2, 3, 4), (2, 6, 4)],
    ),
    "a view of a masked product": (with_backward(lambda g: (g * PADDING.T).view(-1).view(3, 2)), [(3, 2)]),
    "a write through .data": (with_backward(through_data), [(3, 2)]),
    "a write through another dtype": (with_backward(through_integers), [(3, 2)]),
}


def assert_unchanged(program, shapes):
    inputs = [torch.randn(shape, dtype=WIDEST, requires_grad=True) for shape in shapes]
    found, expected = (
        torch.autograd.grad(function(*inputs).square().sum(), inputs)
        for function in (torch.compile(program, backend="gradvalve_eager", fullgraph=True), program)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_gradient_is_that_of_eager_pytorch(name):
    assert_unchanged(*PROGRAMS[name])


@pytest.mark.heavy
def test_a_triton_kernel_that_fills_a_tensor_of_zeros(monkeypatch):
    """Dynamo and AOTAutograd trace a real kernel. Only its launch is stood in for."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *args, **kwargs: True)

    @triton.runtime.JITFunction
    def add(source, target):
        triton.language.atomic_add(target, triton.language.load(source))

    add.run = lambda *args, **named: (lambda source, target: target.add_(source))(
        *args, *(named[name] for name in ("source", "target") if name in named)
    )

    def backward(gradient):
        result = torch.zeros_like(gradient)
        add[(1,)](gradient, result)
        return result

    assert_unchanged(with_backward(backward), [(1,)])
