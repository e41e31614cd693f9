"""Gradients that are written to in ways that no version counter shows."""

import threading
import warnings

import pytest
import torch

import gradvalve as gv

WRITES = {
    "data": lambda gradient, i: gradient.data.__setitem__(i, 1),
    "numpy": lambda gradient, i: gradient.numpy().__setitem__(i, 1),
    "dlpack": lambda gradient, i: torch.from_dlpack(gradient).__setitem__(i, 1),
}


def tensor_hook(y, write):
    y.register_hook(write)
    return y


def node_prehook(y, write):
    y.grad_fn.register_prehook(lambda gradients: write(gradients[0]))
    return y


def node_posthook(y, write):
    (z := y * 1).grad_fn.register_hook(lambda results, _: write(results[0]))
    return z


def function(y, write):
    class Writing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: (write(gradient), gradient * 1)[1])

    return Writing.apply(y)


each_way = pytest.mark.parametrize("place", [tensor_hook, node_prehook, node_posthook, function])


def slope(loss, x):
    with warnings.catch_warnings():  # A write that ends the mask leaves the NaN, and says so.
        warnings.filterwarnings("ignore", "gradvalve cannot follow")
        return torch.autograd.grad(gv.respect_masks(loss), x)[0]


@each_way
@pytest.mark.parametrize(
    "how", ["data", *(pytest.param(x, marks=pytest.mark.cpu_only) for x in ("numpy", "dlpack"))]
)
def test_a_written_element_is_used(place, how):
    x = torch.tensor([0.0, 4.0, 16.0], requires_grad=True)
    found = slope(place(x.sqrt(), lambda gradient: WRITES[how](gradient, 2))[1:2].sum(), x)
    assert found[1:].tolist() == [1 / 4, 1 / 8] and not found[0].nan_to_num()


@each_way
def test_its_nan_stays_even_past_a_slope_of_zero(place):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    write = WRITES["numpy" if x.is_cpu else "data"]
    assert slope(place(x.sqrt().square(), lambda gradient: write(gradient, 0))[1], x)[0].isnan()


@pytest.mark.parametrize("when", ["after the call", "before another pass", "in another thread"])
def test_whenever_the_hook_was_registered(when):
    x, losses = torch.tensor([0.0, 4.0, 16.0], requires_grad=True), []

    def forward():
        y = x.sqrt()
        if when == "after the call":
            losses.append(gv.respect_masks(y[1]))
        y.register_hook(lambda gradient: WRITES["data"](gradient, 2))
        losses.append(gv.respect_masks(y[1]))

    if when == "in another thread":
        (thread := threading.Thread(target=forward)).start()
        thread.join()
    else:
        forward()
    if when != "after the call":
        slope(x.sqrt()[1], x)
    assert torch.autograd.grad(losses[0], x)[0].tolist() == [0, 1 / 4, 1 / 8]


def test_a_hook_that_only_looks_keeps_the_mask():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    assert slope(tensor_hook(x.sqrt(), lambda gradient: None)[1], x).tolist() == [0, 0.25]
