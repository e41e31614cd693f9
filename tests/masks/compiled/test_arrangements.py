"""A compiled model with NaN padding, in the settings that people train in, against eager code on the real rows."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve._torch import features
from tests.masks.assertions import WIDEST


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4)).to(WIDEST)


def padded(rows=5, dtype=WIDEST):
    real = torch.arange(rows) % 3 != 1
    return torch.randn(rows, 4, dtype=dtype).masked_fill(~real[:, None], torch.nan), real


def assert_as_on_real_rows(model, ours, plain, rows=5):
    x, real = padded(rows)
    found = gradients(model, gv.respect_masks(ours(x)[real].square().sum()))
    torch.testing.assert_close(found, gradients(model, plain(x[real]).square().sum()))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def test_one_graph_serves_every_batch_size(backend):
    model = network()
    compiled = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    assert_as_on_real_rows(model, compiled, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (7, 12):
            assert_as_on_real_rows(model, compiled, model, rows)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "around"])
def test_checkpointing(place, reentrant):
    model = network()

    def run(block, x):
        return checkpoint(block, model[0](x), use_reentrant=reentrant)

    if place == "inside":
        ours = torch.compile(lambda x: run(model[1:], x), backend="gradvalve_eager")
    else:
        block = torch.compile(model[1:], backend="gradvalve_eager", fullgraph=True)
        ours = lambda x: run(lambda h: block(h.tanh()).sin(), x)  # noqa: E731
    plain = model if place == "inside" else lambda x: model[1:](model[0](x).tanh()).sin()
    for _ in range(2):
        assert_as_on_real_rows(model, ours, plain)


def test_a_checkpoint_inside_still_saves_memory():
    model, (x, _) = network(), padded(1000)

    def saved_bytes(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            torch.compile(function, backend="gradvalve_eager", fullgraph=True)(x)
        return sum(sizes)

    assert (
        saved_bytes(lambda x: checkpoint(model, x, use_reentrant=False)) < 1.1 * x.nbytes < saved_bytes(model)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_a_scaler_skip_only_a_real_overflow(backend, dtype, device):
    model, (x, real) = network().float(), padded(dtype=torch.float32)
    twin = copy.deepcopy(model)

    def train(model, loss_of):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler, scales = torch.amp.GradScaler(device.type, 2.0**24, backoff_factor=2.0**-8), []
        for _ in range(4):
            with torch.autocast(device.type, dtype):
                loss = loss_of()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    scales = train(model, lambda: gv.respect_masks(compiled(x)[real].float().square().sum()))
    assert scales == train(twin, lambda: twin(x[real]).float().square().sum())
    assert (scales[-1] < 2**24) == (dtype is torch.float16)
    assert scales[-1] == scales[-2]
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), rtol=0.03, atol=0.01)


INSIDE = {
    "clamp": lambda h: gv.clamp(h, -0.5, 0.5),
    "clamp with a zero gradient": lambda h: gv.clamp(h, -0.5, 0.5, grad="zero"),
    "soft_clamp": lambda h: gv.soft_clamp(h, -0.5, 0.5, softness=0.1),
    "round": lambda h: gv.round(4 * h),
    "sign": gv.sign,
    "straight_through": lambda h: gv.straight_through(h.floor(), h.tanh()),
    "stop_gradient": lambda h: h * gv.stop_gradient(h),
    "ClipValue": lambda h, rule=gv.ClipValue(0.1): gv.hook(rule, h),  # noqa: B008
    "ClipNorm": lambda h, rule=gv.ClipNorm(0.1): gv.hook(rule, h),  # noqa: B008
    "ClipNorm by row": lambda h, rule=gv.ClipNorm(0.1, dim=-1): gv.hook(rule, h),  # noqa: B008
    "ClipNorm of two": lambda h, rule=gv.ClipNorm(0.1): sum(gv.hook(rule, (h, h.sin()))),  # noqa: B008
    "NanToNum": lambda h, rule=gv.NanToNum(7.0): gv.hook(rule, h),  # noqa: B008
    "Scale": lambda h, rule=gv.Scale(-1.0): gv.hook(rule, h),  # noqa: B008
    "Normalize": lambda h, rule=gv.Normalize(): gv.hook(rule, h),  # noqa: B008
    "a function": lambda h: gv.hook(torch.tanh, h),
    "where": lambda h: gv.where(h > 0, h.sqrt(), h),
    "branch": lambda h: gv.branch(h > 0, torch.sqrt, torch.sin, h),
}


@pytest.mark.parametrize("name", INSIDE)
@pytest.mark.heavy
def test_our_own_calls_inside_the_region(name):
    model = network()

    def run(x):
        return model[2:](INSIDE[name](model[:2](x)))

    assert_as_on_real_rows(
        model, torch.compile(run, backend="gradvalve_eager", fullgraph=name != "a function"), run
    )


def test_a_module_hook_inside_the_region_acts_and_counts_once(backend):
    model, rule = network(), gv.ClipNorm(0.1)
    gv.hook_module(model[1], outputs=rule)
    assert_as_on_real_rows(model, torch.compile(model, backend=backend, fullgraph=True), model)
    assert rule.stats.calls == 2


@pytest.mark.parametrize("limit", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_with_padded_steps(kind, limit, backend):
    layer = getattr(gv.nn, kind)(4, 3, 2, gate_grad=gv.ClipValue(limit)).to(WIDEST)
    x, real = torch.randn(5, 3, 4, dtype=WIDEST), torch.arange(5)[:, None] < torch.tensor([5, 2, 0])
    expected = gradients(layer, layer(x)[0][real].square().sum())
    output, _ = torch.compile(layer, backend=backend, fullgraph=True)(
        x.masked_fill(~real[..., None], torch.nan)
    )
    torch.testing.assert_close(gradients(layer, gv.respect_masks(output[real].square().sum())), expected)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_recurrent_layer_with_an_unused_episode(bidirectional, backend):
    layer = gv.nn.LSTM(4, 3, 2, bidirectional=bidirectional).to(WIDEST)
    x, reset = torch.randn(5, 2, 4, dtype=WIDEST), torch.zeros(5, 2, dtype=torch.bool)
    real = ~reset
    reset[1, 0], reset[3, 0], real[1:3, 0] = True, True, False
    expected = gradients(layer, layer(x, reset=reset)[0][real].square().sum())
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    output, _ = compiled(x.masked_fill(~real[..., None], torch.nan), reset=reset)
    torch.testing.assert_close(gradients(layer, gv.respect_masks(output[real].square().sum())), expected)


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_recurrent_rule_that_fills_zeros_is_not_masked(number):
    layer = gv.nn.GRU(4, 3, state_grad=gv.ClipValue(number(0.5), number(1.0))).to(WIDEST)
    x = torch.randn(5, 3, 4, dtype=WIDEST)
    expected = gradients(layer, layer(x)[0][0].sum())
    compiled = torch.compile(lambda x: layer(x)[0][0].sum(), backend="gradvalve_eager", fullgraph=True)
    torch.testing.assert_close(gradients(layer, compiled(x)), expected)


@pytest.mark.parametrize("wrap", [gv.respect_masks, lambda loss: loss])
def test_a_loss_inside_the_region(wrap, backend):
    model, (x, real) = network(), padded()
    labels = torch.tensor([0, 1, 2, 3, 0])

    def loss(x, labels):
        return wrap(F.cross_entropy(model(x), labels))

    found = gradients(
        model, torch.compile(loss, backend=backend, fullgraph=True)(x, labels.where(real, -100))
    )
    torch.testing.assert_close(found, gradients(model, loss(x[real], labels[real])))


def test_a_whole_step_in_one_compiled_function():
    model, (x, real) = network(), padded()

    def step():
        return gradients(model, gv.respect_masks(model(x).where(real[:, None], 0).square().sum()))

    found = torch.compile(step, backend="gradvalve_eager")()
    torch.testing.assert_close(found, gradients(model, model(x[real]).square().sum()))


@pytest.mark.parametrize("choose", [gv.where, lambda *args: gv.respect_masks(torch.where(*args))])
def test_training_on_forces_from_torch_func(choose, backend):
    stiffness, positions = torch.tensor(2.0, requires_grad=True), torch.randn(4, 3)
    others = ~torch.eye(4, dtype=torch.bool)

    def loss(energy):
        return torch.func.grad(energy)(positions).square().sum()

    def naive(x):
        return choose(others, (stiffness / (x[:, None] - x).square().sum(-1).sqrt()).square(), 0).sum()

    def by_hand(x):
        return (stiffness**2 / (x[:, None] - x)[others].square().sum(-1)).sum()

    found, expected = torch.compile(loss, backend=backend, fullgraph=True)(naive), loss(by_hand)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, stiffness) for value in (found, expected)))


def around_a_captured_layer(layer, x, real):
    return gv.branch(real[:, None], layer, torch.zeros_like, x).square().sum()


def test_branch_around_a_captured_layer():
    model, (x, real) = network(), padded()
    compiled = torch.compile(around_a_captured_layer, backend="gradvalve_eager", fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        found = gradients(model, compiled(model, x, real))
    torch.testing.assert_close(found, gradients(model, model(x[real]).square().sum()))


def test_other_backends_name_this_one():
    model, (x, real) = network(), padded()
    with pytest.warns(RuntimeWarning, match='captures a weight.*backend="gradvalve"'):
        torch.compile(around_a_captured_layer, backend="aot_eager", fullgraph=True)(model, x, real)
    with pytest.raises(Exception, match='backend="gradvalve"'):
        torch.compile(gv.respect_masks, backend="aot_eager", fullgraph=True)(model(x))
    with pytest.warns(RuntimeWarning, match='backend="gradvalve"'):
        gv.respect_masks(torch.compile(model, backend="aot_eager")(x)[real].sum()).backward()


def test_branch_with_a_function_that_mixes_elements():
    x = torch.tensor([0.0, 4.0, 9.0, 16.0], requires_grad=True)

    def loss(x):
        return gv.branch(x > 5, lambda x: x.sqrt().roll(1), torch.sin, x).sum()

    (found,) = torch.autograd.grad(torch.compile(loss, backend="gradvalve_eager", fullgraph=True)(x), x)
    torch.testing.assert_close(found, torch.autograd.grad(x[1:3].sqrt().sum() + x[:2].sin().sum(), x)[0])


def test_other_compiled_code_is_unaffected(backend):
    def root_of_the_rest(x):
        return x.sqrt()[1:].sum()

    x = torch.tensor([0.0, 4.0], requires_grad=True)
    stock = "inductor" if backend == "gradvalve" else "aot_eager"
    for resets in (False, True, True):  # After a reset the graphs come from the disk cache.
        for name in (stock, backend, stock):
            if resets:
                torch.compiler.reset()
            (slope,) = torch.autograd.grad(torch.compile(root_of_the_rest, backend=name)(x), x)
            assert slope[0].isnan() == (name == stock)


@pytest.mark.parametrize("name", ["gradvalve", "gradvalve_eager", "inductor"])
def test_the_doctor_runs_a_region_eagerly_with_the_masks_that_it_would_have(name):
    model, (x, real) = network(), padded()
    loss = torch.compile(lambda: model(x)[real].square().sum(), backend=name)
    with gv.doctor() as report:
        found = gradients(model, loss())
    assert [finding.kind for finding in report.findings] == ["masked-nan"] * (name == "inductor")
    if name != "inductor":
        torch.testing.assert_close(found, gradients(model, model(x[real]).square().sum()))


def test_the_first_use_on_an_untested_torch_checks_itself(monkeypatch):
    monkeypatch.setattr(features, "NEWEST_TESTED", (2, 0))
    monkeypatch.setattr(features.COMPILED_MASKS, "_is_examined", False)
    model = network()
    assert_as_on_real_rows(model, torch.compile(model, backend="gradvalve_eager", fullgraph=True), model)
