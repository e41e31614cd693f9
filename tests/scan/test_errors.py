"""Bad arguments, and steps that cannot be compiled."""

import random

import pytest
import torch

import gradvalve as gv
from tests.scan.oracle import ways


def add(state, x):
    return state + x, state


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.ones(2), add), {}, TypeError, "step first"),
        ((add, torch.ones(2)), {}, TypeError, "length=100"),
        ((add, torch.ones(2), [1, 2]), {}, TypeError, r"time as dimension 0, but got \[int, int\]"),
        ((add, torch.ones(2), iter([torch.ones(2)])), {}, TypeError, "list_iterator"),
        ((add, torch.ones(2), (torch.ones(3, 2), torch.ones(4))), {}, ValueError, r"\[3, 2\], Tensor\[4\]"),
        ((add, torch.ones(2), torch.ones(3, 2)), {"length": 4}, ValueError, r"\[3, 2\], with length=4"),
        ((add, torch.ones(2), torch.ones(0, 2)), {}, ValueError, "at least one step"),
        ((add, torch.ones(2), torch.ones(3)), {"truncate": 0}, ValueError, "truncate must be at least 1"),
        ((add, torch.ones(2), torch.ones(3)), {"checkpoint": True}, TypeError, "checkpoint=50"),
        ((add, torch.ones(2), torch.ones(3)), {"reset": torch.ones(3, 2)}, TypeError, r"done.bool\(\)"),
        (
            (add, torch.ones(2), torch.ones(3)),
            {"reset": torch.ones(2, 3) > 0},
            ValueError,
            r"\[2, 3\], for 3 steps.*\[2\]",
        ),
        (
            (add, torch.ones(()), torch.ones(3)),
            {"reset": torch.ones(3, 1) > 0},
            ValueError,
            "batch as dimension 0",
        ),
        ((add, torch.ones(2), torch.ones(3)), {"state_grad": gv.ZClip()}, ValueError, "only an optimizer"),
        (
            (add, torch.ones(2).long(), torch.ones(3)),
            {"state_grad": gv.Scale(2)},
            TypeError,
            "floating-point",
        ),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        gv.scan(*arguments, **options)


@ways("plain", "traced")
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda s, x: (s[0], None), ValueError, r"starts as \(Tensor\[2\], None\).*returned Tensor\[2\]"),
        (
            lambda s, x: ((s[0][None], None), None),
            ValueError,
            r"\(Tensor\[2\], None\).*\(Tensor\[1, 2\], None\)",
        ),
        (lambda s, x: ((s[0].half(), None), None), ValueError, "torch.float32.*returned.*torch.float16"),
        (lambda s, x: ((s[0], s[0]), None), ValueError, r"None\).*\(Tensor\[2\], Tensor\[2\]\)"),
        (lambda s, x: s[0], TypeError, r"must return \(state, y\), but returned Tensor\[2\]"),
        (lambda s, x: (s, 1.5), TypeError, "tensors or None, but the step returned float"),
        (lambda s, x: (s, s[0] + torch.ones(3)), RuntimeError, "^The size of tensor a"),
    ],
)
def test_bad_results(scan, step, error, message):
    with pytest.raises(error, match=message):
        scan(step, (torch.ones(2), None), length=3)


def test_outputs_that_change():
    with pytest.raises(ValueError, match=r"first is Tensor\[1\].*later one is Tensor\[2\]"):
        gv.scan(lambda n, _: (n + 1, torch.ones(n)), 1, length=3)


@ways("traced")
def test_a_step_that_cannot_be_traced_is_refused_with_the_reason(scan):
    seen, total, norm = [], torch.zeros(2, 2), torch.nn.BatchNorm1d(2)
    mean, variance = torch.zeros(2), torch.ones(2)

    def hooking(h, _):
        h.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return 2 * h, None

    refused = {
        r"data.dependent.*test_errors.py:\d+": lambda h, _: (h if h.sum() > 0 else -h, None),
        "side.?effect|mutat": lambda h, _: (h, seen.append(h)),
        "writes to a tensor": lambda h, _: (h, total.add_(h)),
        "batch normalisation": lambda h, _: (norm(h), None),
        "normalisation does": lambda h, _: (
            torch.nn.functional.batch_norm(h, mean, variance, training=True),
            None,
        ),
        "depends on|data.dependent": lambda h, _: (h * h[h > 0].sum(), None),
        "random module": lambda h, _: (h + random.uniform(0, 1), None),
        "register_hook|hook.*intermediate|compiled.autograd": hooking,
        "gv.branch": lambda h, _: (gv.where(h > 0, h, 0.0), None),
    }
    for reason, step in refused.items():
        with pytest.raises(RuntimeError, match=f"(?i)cannot compile this step: .*({reason})"):
            scan(step, torch.ones(2, 2, requires_grad=True), length=3)
    assert not total.any() and not mean.any() and not norm.num_batches_tracked
    with pytest.raises(TypeError, match="to be a tensor"):
        scan(lambda n, _: (n + 1, torch.ones(2)), 0, length=3)


@ways("compiled")
def test_an_index_out_of_range_raises_from_the_native_loop(scan):
    table = torch.ones(3, 2)
    with pytest.raises((IndexError, RuntimeError), match="index"):
        scan(lambda i, _: (i + 1, table[i]), torch.zeros(1, dtype=torch.long), length=5)


def test_a_state_that_changes_at_a_later_step():
    sizes = iter([2, 2, 3])
    with pytest.raises(ValueError, match=r"starts as Tensor\[2\].*returned Tensor\[3\]"):
        gv.scan(lambda h, _: (torch.ones(next(sizes)), None), torch.ones(2), length=3)


@ways("plain", "traced", "compiled")
def test_a_failed_factorisation_raises(scan):
    with pytest.raises(torch.linalg.LinAlgError):
        scan(lambda matrix, _: (matrix - torch.eye(2), torch.linalg.cholesky(matrix)), torch.eye(2), length=3)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@ways("traced")
def test_a_second_derivative_through_a_traced_function_is_refused(scan):
    first = torch.ones(2, requires_grad=True)
    state, _ = scan(lambda h, _: (Sine.apply(h), None), first, length=3)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(state.sum(), first, create_graph=True)
