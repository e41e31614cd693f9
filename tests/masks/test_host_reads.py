"""How often eager masks make the host wait for an accelerator, and what that means for CUDA graphs."""

import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gradvalve as gv
from benchmarks import transformer
from tests import standin
from tests.masks.assertions import all_finite, needs_visible_hooks
from tests.standin.graphs import captured

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("no_earlier_hooks")]
MANUAL = (Path(__file__).parents[2] / "docs/masks.md").read_text()
NAN, INF = torch.nan, torch.inf


def with_waits(work):
    if standin.state.mode:
        before = standin.waits()
        return work(), standin.waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_the_first_example_of_the_manual(device):
    names = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    assert names["layer"].weight.grad.device.type == device.type


@needs_visible_hooks
@pytest.mark.parametrize("model_class", [transformer.Transformer, transformer.StockTransformer])
@pytest.mark.parametrize("batch", ["Nothing masked", "Finite padding"])
def test_the_benchmark_transformer_waits_as_often_as_the_manual_says(batch, model_class, device):
    with torch.device("cpu"):
        features, labels = (
            transformer.padded_batch() if batch == "Finite padding" else transformer.full_batch()
        )
    model = model_class()
    loss, weights = (
        transformer.loss_of(model, features.to(device), labels.to(device)),
        list(model.parameters()),
    )
    expected = torch.autograd.grad(loss, weights, retain_graph=True)
    found, waits = with_waits(lambda: torch.autograd.grad(gv.respect_masks(loss), weights))
    torch.testing.assert_close(found, expected)
    like_cuda, like_mps = map(int, re.search(rf"\| {batch} \| (\d+) \| (\d+) \|", MANUAL).groups())
    assert waits == (like_mps if standin.state.mode == "sim-mps" else like_cuda)


@needs_visible_hooks
def test_a_product_without_a_mask_is_not_checked():
    def waits(depth):
        x = y = torch.rand(3, 3, requires_grad=True)
        for _ in range(depth):
            y = y.tan().mv(x[0]) + x
        return with_waits(gv.respect_masks(y.sum()).backward)[1]

    assert waits(6) == waits(2)


def test_an_elementwise_repair_is_no_wait():
    def waits(depth):
        x = torch.tensor([0.0, 1.0], requires_grad=True)
        y = x
        for _ in range(depth):
            y = y.sqrt()
        loss = torch.where(x > 0, y, 0).sum()
        (found,), count = with_waits(lambda: torch.autograd.grad(gv.respect_masks(loss), x))
        assert found.tolist() == [0, 0.5**depth]
        return count

    assert waits(6) == waits(2)


@pytest.mark.parametrize("bad", [NAN, INF, 1e30])
@pytest.mark.parametrize("position", range(4))
def test_one_bad_tensor_among_those_that_are_read_together(position, bad):
    w = torch.ones(2, requires_grad=True)
    shifts = (torch.tensor([bad if branch == position else 0.0, 0]) for branch in range(4))
    y = sum(F.gelu(w.sin() + shift, approximate="tanh") for shift in shifts)
    (expected,) = torch.autograd.grad(y[1], w, retain_graph=True)
    assert expected[0].isnan()
    assert torch.autograd.grad(gv.respect_masks(y[1]), w)[0].tolist() == [0, expected[1].item()]


@pytest.mark.parametrize("divisor", [0.0, 2.0])
def test_a_divisor_on_the_device(divisor):
    w = torch.ones(2, requires_grad=True)
    y = torch.stack([w[0] / torch.tensor(divisor), w[1]])
    assert torch.autograd.grad(gv.respect_masks(y[1]), w)[0].tolist() == [0, 1]


@pytest.mark.parametrize("layer", [torch.mul, torch.matmul, F.linear])
def test_a_constant_zero_stops_an_overflow_among_finite_slopes(layer):
    w = torch.ones(2, 2, requires_grad=True)
    loss = (layer(w.sin(), torch.tensor([[1.0, 0], [0, 0]])) * 1e5).sum()
    (found,) = torch.autograd.grad(gv.respect_masks(loss), w, torch.tensor(1e38))
    assert found[0, 0] == INF and not found[:, 1].any()


def test_a_sum_that_overflows_is_no_nan():
    w = torch.ones(4, requires_grad=True)
    y = w.tan() * 1
    y.register_hook(torch.clone)  # After it, anything that is not finite would be warned of.
    assert all_finite(torch.autograd.grad(gv.respect_masks(y[:3]), w, torch.full((3,), 9e37)))


def masked_root(x):
    return torch.where(x > 0, x.sqrt(), 0).sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: gv.respect_masks(masked_root(x)),
        lambda x: gv.where(x > 0, x.sqrt(), 0).sum(),
        lambda x: gv.branch(x > 0, lambda x: x.sqrt().roll(1), torch.sin, x).sum(),
    ],
    ids=["respect_masks", "where", "a branch that mixes"],
)
def test_capture_is_refused(loss, device):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    with pytest.raises(RuntimeError, match='cannot be captured in a CUDA graph.*backend="gradvalve"'):
        captured(lambda: loss(x).backward(), device)
    assert x.grad is None
    gv.respect_masks(masked_root(x)).backward()
    assert x.grad.tolist() == [0, 0.25]


def test_capture_of_eager_code_upstream_of_a_region_is_refused(device):
    torch.compiler.reset()
    x, region = torch.ones(2, requires_grad=True), torch.compile(masked_root, backend="gradvalve_eager")
    torch.autograd.grad(region(x.sin()), x)
    with pytest.raises(RuntimeError, match="SinBackward.*cannot be captured"):
        captured(lambda: torch.autograd.grad(region(x.sin()), x), device)


@pytest.mark.parametrize("way", ["compiled", "compiled and wrapped", "branch"])
def test_what_reads_nothing_is_replayed_with_new_masks(way, device):
    torch.compiler.reset()
    region = torch.compile(masked_root, backend="gradvalve_eager", fullgraph=True)
    loss = {
        "compiled": region,
        "compiled and wrapped": lambda x: gv.respect_masks(region(x)),
        "branch": lambda x: gv.branch(x > 0, torch.sqrt, torch.zeros_like, x).sum(),
    }[way]
    x, slope = torch.tensor([1.0, 4.0], requires_grad=True), torch.zeros(2)

    def work():
        slope.copy_(torch.autograd.grad(loss(x), x)[0])

    work()
    replay = captured(work, device)
    x.data[0] = 0
    replay()
    assert slope.tolist() == [0, 0.25]


def test_where_without_a_backward_pass_is_captured(device):
    x, y = torch.tensor([-1.0, 4.0]), torch.zeros(2)
    captured(lambda: y.copy_(gv.where(x > 0, x.sqrt(), x)), device)()
    assert y.tolist() == [-1, 2]
