"""The places where users call backward."""

import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gradvalve as gv
from tests.masks.assertions import all_finite


class Padded:
    """A small network, a batch whose second row is NaN, and the gradients from the other rows alone."""

    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4), nn.Tanh())
        self.x = torch.randn(4, 3)
        self.x[1] = torch.nan
        self.real = torch.tensor([True, False, True, True])
        self.expected = torch.autograd.grad(
            self.layers(self.x[self.real]).sum(), list(self.layers.parameters())
        )

    def loss(self, run=None):
        return (run or self.layers)(self.x)[self.real].sum()

    def grads(self):
        return tuple(parameter.grad for parameter in self.layers.parameters())

    def check(self, times=1, **tolerances):
        torch.testing.assert_close(self.grads(), tuple(times * g for g in self.expected), **tolerances)


@pytest.fixture
def padded():
    return Padded()


def roots():
    return torch.tensor([0.0, 4.0], requires_grad=True)


def test_a_trainer_may_rescale_the_loss_and_accumulate(padded):
    for _ in range(4):
        (gv.respect_masks(padded.loss()) / 2).backward()
    padded.check(2)


def test_every_tensor_of_a_tree_is_wrapped_and_the_rest_pass_through(padded):
    count = torch.tensor(3)
    result = gv.respect_masks({"losses": (padded.loss(), padded.loss()), "count": count, "name": "a"})
    assert result["count"] is count
    assert result["name"] == "a"
    sum(result["losses"]).backward()
    padded.check(2)


def test_the_result_may_be_changed_in_place(padded):
    loss = gv.respect_masks(padded.loss())
    loss *= 3
    loss.backward()
    padded.check(3)


@pytest.mark.parametrize("tree", [None, 1.5, torch.tensor(1), nn.Linear(1, 1), []])
def test_a_tree_with_no_floating_tensor_is_refused(tree):
    with pytest.raises(TypeError, match=r"respect_masks\(loss\)"):
        gv.respect_masks(tree)


def test_without_a_graph_the_values_come_back():
    with torch.inference_mode():
        assert gv.respect_masks(torch.tensor(2.0)) == 2


def test_a_retained_graph_is_repaired_only_in_passes_through_respect_masks(padded):
    loss = padded.loss()
    gate = gv.respect_masks(loss)
    gate.backward(retain_graph=True)
    gate.backward(retain_graph=True)
    padded.check(2)
    assert not all_finite(torch.autograd.grad(loss, list(padded.layers.parameters())))


def test_hooks_fire_once_and_see_the_repaired_gradient(padded):
    seen = []
    hidden = padded.layers[:2](padded.x)
    hidden.register_hook(seen.append)
    hidden.retain_grad()
    padded.layers[0].weight.register_hook(seen.append)
    padded.layers[3].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    gv.respect_masks(padded.layers[2:](hidden)[padded.real].sum()).backward()
    padded.check()
    assert len(seen) == 3
    assert all_finite([*seen, hidden.grad])


@pytest.mark.parametrize("hook", [lambda g: g + 1, lambda g: g.add_(1)], ids=["new tensor", "in place"])
def test_a_tensor_hook_that_changes_the_gradient_ends_the_mask(hook):
    x = roots()
    y = x.sqrt()
    y.register_hook(hook)
    with pytest.warns(RuntimeWarning, match="a tensor hook"):
        gv.respect_masks(y[1]).backward()
    assert x.grad.tolist() == [torch.inf, 0.5]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("mask_inside", [True, False])
def test_checkpointing(padded, reentrant, mask_inside):
    def inner(hidden):
        output = checkpoint(padded.layers[3:], padded.layers[1:3](hidden), use_reentrant=reentrant)
        return output[padded.real] if mask_inside else output

    output = checkpoint(inner, padded.layers[0](padded.x), use_reentrant=reentrant)
    gv.respect_masks((output if mask_inside else output[padded.real]).sum()).backward()
    padded.check()


@pytest.mark.parametrize("reentrant", [True, False])
def test_where_inside_a_checkpoint_reaches_what_came_before_it(padded, reentrant):
    def inner(hidden):
        return gv.where(padded.real[:, None], padded.layers[2:](hidden), 0)

    checkpoint(inner, padded.layers[:2](padded.x), use_reentrant=reentrant).sum().backward()
    padded.check()


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_keeps_constants_and_variables_apart(reentrant):
    for factor, is_masked in ((lambda x: (x > 0).float(), True), (torch.sqrt, False)):
        x = roots()
        product = checkpoint(lambda x, factor=factor: x.sqrt() * factor(x), x, use_reentrant=reentrant)
        gv.respect_masks(product.sum()).backward()
        assert all_finite([x.grad]) == is_masked


def test_selective_checkpointing(padded):
    def contexts():
        saved = torch.ops.aten.addmm.default
        return create_selective_checkpoint_contexts(
            lambda _, op, *args, **kwargs: (
                CheckpointPolicy.MUST_SAVE if op is saved else CheckpointPolicy.PREFER_RECOMPUTE
            )
        )

    loss = padded.loss(lambda x: checkpoint(padded.layers, x, use_reentrant=False, context_fn=contexts))
    gv.respect_masks(loss).backward()
    padded.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(padded, dtype, device):
    with torch.autocast(device.type, dtype):
        loss, by_hand = padded.loss(), padded.layers(padded.x[padded.real]).sum()
        padded.expected = torch.autograd.grad(by_hand, list(padded.layers.parameters()))
        gv.respect_masks(loss).backward()
    padded.check(rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("scale", "overflows"), [(16.0, False), (2.0**20, True)])
def test_a_real_overflow_reaches_the_scaler(padded, scale, overflows, device):
    scaler, optimizer = (
        torch.amp.GradScaler(device.type, scale),
        torch.optim.SGD(padded.layers.parameters(), 1.0),
    )
    before = padded.layers[0].weight.clone()
    with torch.autocast(device.type, torch.float16):
        loss = gv.respect_masks(padded.loss().float())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == (scale / 2 if overflows else scale)
    assert torch.equal(padded.layers[0].weight, before) == overflows


def test_a_second_derivative_at_a_kink_is_not_made_up():
    x = torch.zeros(2, requires_grad=True)
    (slope,) = torch.autograd.grad(gv.respect_masks(x.norm().square()), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].isnan().all()


def test_a_mask_inside_a_checkpoint_holds_for_second_derivatives():
    x = roots()
    y = checkpoint(lambda x: torch.where(x > 0, x.sqrt(), x).exp(), x, use_reentrant=False)
    (slope,) = torch.autograd.grad(gv.respect_masks(y.sum()), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0][0] == 1


def test_kernels_that_conjugate_on_the_way_are_unchanged():
    a = torch.randn(5, 3, dtype=torch.complex128, requires_grad=True)
    loss = torch.linalg.lstsq(a, torch.ones_like(a), driver="gels").solution[0].abs().sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(x, a, retain_graph=True) for x in (loss, gv.respect_masks(loss)))
    )


def test_gradient_penalty(padded):
    def penalty_gradients(x, rows, wrap):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(wrap(padded.layers(x)[rows].sum()), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(padded.layers.parameters()))

    expected = penalty_gradients(padded.x[padded.real], ..., lambda loss: loss)
    torch.testing.assert_close(penalty_gradients(padded.x, padded.real, gv.respect_masks), expected)


def test_anomaly_mode_sees_no_nan(padded):
    with torch.autograd.set_detect_anomaly(True):
        gv.respect_masks(padded.loss()).backward()
    padded.check()


def test_functional_gradient(padded):
    def loss(parameters):
        return gv.respect_masks(
            padded.loss(lambda x: torch.func.functional_call(padded.layers, parameters, x))
        )

    grads = torch.func.grad(loss)(dict(padded.layers.named_parameters()))
    torch.testing.assert_close(tuple(grads.values()), padded.expected)


def test_sparse_gradients_pass_through():
    table = nn.Embedding(3, 2, sparse=True)
    gv.respect_masks((table(torch.arange(3)) / torch.arange(3.0)[:, None])[1:].sum()).backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 1, 0.5]


def test_a_sparse_tensor_on_the_way_says_that_it_ends_the_mask():
    def slope(x):
        return torch.autograd.grad(gv.respect_masks((x.sqrt() + 1).to_sparse().to_dense()[1]), x)[0]

    assert slope(torch.tensor([1.0, 4.0], requires_grad=True)).tolist() == [0, 0.25]
    with pytest.warns(RuntimeWarning, match="a sparse tensor"):
        assert slope(roots())[0].isnan()


def test_a_loss_may_use_a_gradient_and_the_unwrapped_value_that_it_came_from():
    def slopes(root, wrap):
        x, weight = roots(), torch.tensor(2.0, requires_grad=True)
        energy = torch.where(x > 0, root(weight * x), 0).sum()
        (force,) = torch.autograd.grad(wrap(energy), x, create_graph=True)
        return torch.autograd.grad(energy.square() + force.square().sum(), [x, weight])

    expected = slopes(lambda y: torch.where(y > 0, y, 1).sqrt(), lambda energy: energy)
    torch.testing.assert_close(slopes(torch.sqrt, gv.respect_masks), expected)


def test_a_pass_through_that_value_alone_is_left_to_pytorch_on_a_cpu():
    x = roots()
    energy = x.sqrt()[1]
    torch.autograd.grad(gv.respect_masks(energy), x, create_graph=True)
    expected = torch.tensor([torch.nan if x.is_cpu else 0, 0.25])
    torch.testing.assert_close(torch.autograd.grad(energy, x)[0], expected, equal_nan=True)


def adjoint_step(dynamics):
    class Step(torch.autograd.Function):
        """An Euler step whose backward keeps the state and its adjoint in one tensor, as ODE solvers do."""

        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h + dynamics(h)

        @staticmethod
        def backward(ctx, gradient):
            h, adjoint = torch.stack([*ctx.saved_tensors, gradient])
            assert torch.tensor(1.0) >= torch.tensor(1.0)  # A solver compares times, and meets ties.
            with torch.enable_grad():
                h = h.detach().requires_grad_()
                return adjoint + torch.autograd.grad(dynamics(h), h, adjoint)[0]

    return Step.apply


def test_masks_hold_in_a_pass_that_a_function_starts():
    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    step = adjoint_step(lambda h: torch.where(h > 0, h.sqrt(), 0))
    assert torch.autograd.grad(gv.respect_masks(step(x).sum()), x)[0].tolist() == [1, 1, 1.25]
    step = adjoint_step(lambda h: torch.where(h >= 0, h.sqrt().square(), 0))
    assert torch.autograd.grad(gv.respect_masks(step(x).sum()), x)[0].isnan().tolist() == [False, True, False]


def test_a_users_dispatch_mode_still_sees_the_backward_pass(padded):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator)
            return operator(*args, **kwargs or {})

    seen = set()
    with Recorder():
        gv.respect_masks(padded.loss()).backward()
    padded.check()
    assert torch.ops.aten.gelu_backward.default in seen


def test_the_random_stream_is_untouched():
    x = torch.ones(2, 2, 2).index_fill(0, torch.tensor([0]), torch.nan).requires_grad_()
    state = torch.get_rng_state()
    gv.respect_masks(nn.GroupNorm(1, 2)(x)[1].sum()).backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_another_thread_gets_stock_gradients_meanwhile(padded):
    def stock():
        x = roots()
        x.sqrt()[1].backward()
        results.append(x.grad)

    def meanwhile(_):
        thread = threading.Thread(target=stock)
        thread.start()
        thread.join()

    results = []
    hidden = padded.layers[:2](padded.x)
    hidden.register_hook(meanwhile)
    gv.respect_masks(padded.layers[2:](hidden)[padded.real].sum()).backward()
    padded.check()
    assert results[0][0].isnan()


def test_a_failed_pass_leaves_nothing_behind():
    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 1 / 0)

    x = roots()
    watcher = weakref.ref(x)
    with pytest.raises(ZeroDivisionError):
        gv.respect_masks(Failing.apply(x.sqrt())[1]).backward()
    x.sqrt()[1].backward()
    assert x.grad[0].isnan()
    del x
    gc.collect()
    assert watcher() is None


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_nothing_piles_up_even_without_the_garbage_collector(create_graph, count):
    def steps(count):
        for _ in range(count):
            slope = torch.autograd.grad(gv.where(x > 0, x.sqrt(), x).sum(), x, create_graph=create_graph)
            if create_graph:
                torch.autograd.grad(gv.respect_masks(slope[0].sum()), x)
        return len(gc.get_objects())

    x = roots()
    gc.disable()
    try:
        assert -steps(10) + steps(count) < 50
    finally:
        gc.enable()


@pytest.mark.heavy
def test_a_graph_of_100_000_nodes():
    x = roots()
    y = x.sqrt()
    for _ in range(100_000):
        y = -y
    gv.respect_masks(y[1]).backward()
    assert x.grad.tolist() == [0, 0.25]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "choose",
    [lambda c, y: gv.where(c, y, 0), lambda c, y: gv.branch(c, torch.neg, torch.neg, y)],
    ids=["where", "branch"],
)
def test_a_deep_graph_is_freed_without_a_backward_pass(choose):
    y = x = roots()
    watcher, condition = weakref.ref(x), x > 0
    for _ in range(100_000):
        y = choose(condition, y)
    del x, y
    assert watcher() is None


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_region_says_that_it_cannot_be_repaired(padded, backend):
    compiled = torch.compile(padded.layers, backend=backend)
    with pytest.warns(RuntimeWarning, match="torch.compile"):
        gv.respect_masks(padded.loss(compiled)).backward()
    assert not all_finite(padded.grads())
    padded.layers.zero_grad()
    padded.x.nan_to_num_()
    gv.respect_masks(padded.loss(compiled)).backward()
    padded.check()


@pytest.mark.heavy
@pytest.mark.parametrize("calls_backward", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_where_inside_a_compiled_function_is_right_or_warns(backend, calls_backward):
    def function(x):
        loss = gv.where(x > 0, x.sqrt(), x).sum()
        return loss.backward() if calls_backward else loss

    torch.compiler.reset()
    x = roots()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = torch.compile(function, backend=backend)(x)
        if not calls_backward:
            loss.backward()
    warned = any("gradvalve cannot" in str(warning.message) for warning in caught)
    assert x.grad.tolist() == [1, 0.25] or (warned and x.grad[0].isnan())


@pytest.mark.heavy
def test_compiled_autograd_says_that_it_cannot_be_followed():
    x = roots()
    loss = gv.where(x > 0, x.sqrt(), x).sum()
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.warns(RuntimeWarning, match="compiled autograd"),
    ):
        torch.compile(lambda: loss.backward(), backend="eager")()


@pytest.mark.heavy
def test_fullgraph_and_export_say_what_to_do():
    class Root(nn.Module):
        def forward(self, x):
            return gv.where(x > 0, x.sqrt(), x)

    torch.compiler.reset()
    with pytest.raises(Exception, match=r"use gv\.branch"):
        torch.compile(Root(), fullgraph=True, backend="eager")(roots())
    with pytest.warns(RuntimeWarning, match="wrap its loss"):
        exported = torch.export.export(Root(), (roots(),)).module()
    x = roots()
    gv.respect_masks(exported(x).sum()).backward()
    assert x.grad.tolist() == [1, 0.25]


def test_a_product_in_a_checkpoint_that_is_not_reentrant_says_that_it_cannot_be_repaired():
    x = torch.tensor([[1.0, 2.0], [torch.nan, 1.0]], requires_grad=True)
    loss = checkpoint(lambda x: x.prod(1), x, use_reentrant=False)[0]
    with pytest.warns(RuntimeWarning, match="in a checkpoint that is not reentrant"):
        gv.respect_masks(loss).backward()
    assert x.grad[0].tolist() == [2.0, 1.0] and x.grad[1].isnan().any()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputed_buffer_of_zeros_is_no_gradient(use_reentrant):
    def loss_of(x):
        (shift := torch.zeros_like(x))[0] = 1
        return (x * ((shift + data) * weights)).sum()

    data, weights = torch.tensor([1, 1, torch.nan]), torch.tensor([1.0, 1.0, 0.0])
    x = torch.ones(3, requires_grad=True)
    gv.respect_masks(checkpoint(loss_of, x, use_reentrant=use_reentrant)).backward()
    torch.testing.assert_close(x.grad, torch.tensor([2, 1, torch.nan]), equal_nan=True)


def test_a_reshaped_mask_under_torch_func():
    linear, x = nn.Linear(8, 8), torch.randn(3, 3, 8)
    x[-1] = torch.nan

    def loss_of(x):
        return linear(nn.functional.gelu(x))[:2].square().sum()

    expected = torch.cat([torch.func.grad(loss_of)(x[:2]), torch.zeros(1, 3, 8)])
    torch.testing.assert_close(torch.func.grad(lambda x: gv.respect_masks(loss_of(x)))(x), expected)
