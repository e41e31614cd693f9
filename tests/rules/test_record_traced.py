"""`Record` under torch.func, torch.compile and masks."""

import copy

import pytest
import torch
from torch.func import grad, jacrev, jvp, vmap
from torch.testing import assert_close

import gradvalve as gv
from tests.rules.test_record import assert_rows, both_kinds, row_of
from tests.standin.graphs import captured


def product(record):
    """The gradient of `a` is 2 b, and that of `b` is 2 a."""
    return lambda a, b: 2 * torch.mul(*gv.hook(record, (a, b))).sum()


@both_kinds
@pytest.mark.parametrize("dim", [0, 1])
def test_under_vmap_each_sample_is_a_call(per_tensor, dim):
    record, a, b = gv.Record(per_tensor=per_tensor), torch.randn(3, 3), torch.randn(3)
    vmap(grad(product(record), (0, 1)), (dim, None))(a, b)
    assert_rows(record, [row_of([2 * b, 2 * x], per_tensor) for x in a.unbind(dim)])
    assert record.stats.calls == 3


@both_kinds
def test_nested_vmaps_give_the_order_of_nested_loops(per_tensor):
    record, a = gv.Record(per_tensor=per_tensor), torch.randn(2, 3, 4)
    vmap(vmap(lambda x: record((x, 2 * x))), 1)(a)
    assert_rows(record, [row_of([x, 2 * x], per_tensor) for part in a.unbind(1) for x in part])


def test_jacobians_and_forward_mode():
    record, x, slopes = gv.Record(), torch.ones(2), torch.tensor([3.0, 4.0])
    jacrev(lambda x: slopes * gv.hook(record, x))(x)
    torch.autograd.functional.jacobian(lambda x: slopes * gv.hook(record, x), x, vectorize=True)
    assert_close(jvp(record, (slopes,), (x,)), (slopes, x))
    assert_rows(record, [3, 4, 3, 4, 5])


def masked(record, x):
    a, b = gv.hook(record, (x.sqrt(), x.log()))
    return gv.respect_masks(torch.where(x > 0, a * b, 0)).sum()


@both_kinds
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("backend", [None, pytest.param("gradvalve_eager", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("scale", [None, 3])
def test_masks_pass_through_it(per_tensor, backend, scale):
    torch.compiler.reset()
    record, x = gv.Record(per_tensor=per_tensor), torch.tensor([4.0, -1.0], requires_grad=True)
    function = torch.compile(masked, backend=backend, fullgraph=True) if backend else masked
    with gv.loss_scale(scale) if scale else torch.enable_grad():
        (found,) = torch.autograd.grad(function(record, x) * (scale or 1), x)
    assert_close(found, torch.autograd.grad(masked([], x) * (scale or 1), x)[0])
    assert found[1] == 0
    assert_rows(record, [row_of([x[:1].log(), x[:1].sqrt()], per_tensor)])


def unrolled(record, h, unused):
    for factor in (2, 3, 4):
        h = factor * gv.hook(record, (None, h, unused))[1]
    return record((None, h, None))[1].sum()


@pytest.mark.heavy
@both_kinds
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_only)])
def test_one_whole_graph_serves_every_record(per_tensor, backend):
    torch.compiler.reset()
    compiled = torch.compile(unrolled, backend=backend, fullgraph=True)
    h, unused = torch.randn(5, requires_grad=True), torch.ones(2, requires_grad=True)
    first, eager = gv.Record(per_tensor=per_tensor), gv.Record(per_tensor=per_tensor)
    for _ in range(2):
        unrolled(eager, h, unused).backward()
    second = copy.deepcopy(first)
    compiled(first, h, unused).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for record in (second, first, second):
            compiled(record, h, unused).backward()
    assert len(eager.norms) == 8
    assert_rows(first, eager.norms.tolist())
    assert_rows(second, eager.norms.tolist())


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cpu_only)])
def test_equal_calls_in_a_graph_are_not_merged(backend):
    record, (a, b) = gv.Record(), torch.ones(2, 9, requires_grad=True)
    add = torch.compile(lambda a, b: gv.hook(record, a) + gv.hook(record, b), backend=backend, fullgraph=True)
    add(a, b).sum().backward()
    assert_rows(record, [3, 3])


@pytest.mark.heavy
@both_kinds
def test_a_compiled_vmap(per_tensor):
    record, a, b = gv.Record(per_tensor=per_tensor), torch.randn(3, 4), torch.randn(3)
    torch.compile(vmap(grad(product(record), (0, 1)), (1, None)), backend="aot_eager", fullgraph=True)(a, b)
    assert_rows(record, [row_of([2 * b, 2 * x], per_tensor) for x in a.unbind(1)])


@pytest.mark.heavy
def test_a_compiled_layer():
    layer, x = gv.nn.LSTM(2, 3, state_grad=gv.Record(per_tensor=True)), torch.randn(4, 2, 2)
    twin = copy.deepcopy(layer)
    layer(x)[0].sum().backward()
    torch.compile(twin, backend="aot_eager", fullgraph=True)(x)[0].sum().backward()
    assert twin.state_grad.norms.shape == (4, 2)
    assert_rows(twin.state_grad, layer.state_grad.norms.tolist())


@pytest.mark.heavy
def test_one_made_inside_a_graph_says_that_it_has_kept_nothing():
    def function(x):
        record = gv.Record()
        return gv.hook(record, x), record

    y, record = torch.compile(function, backend="aot_eager", fullgraph=True)(
        torch.ones((), requires_grad=True)
    )
    y.backward()
    with pytest.raises(RuntimeError, match="Make it outside"):
        _ = record.norms


@pytest.mark.heavy
@pytest.mark.accelerator
def test_a_cuda_graph_of_compiled_code_is_refused(device):
    record, x = gv.Record(), torch.ones(4)
    compiled = torch.compile(lambda x: record(x), backend="aot_eager", fullgraph=True)
    compiled(x)
    with pytest.raises(RuntimeError, match="A Record cannot be captured"):
        captured(lambda: compiled(x), device)
    assert_rows(record, [2])
