"""The cells of docs/compatibility.md that need one process and no trainer, and the limits that it states."""

import functools
import math

import pytest
import torch
from torch.func import functional_call, grad, jacfwd, jvp, vmap

import gradvalve as gv
from gradvalve.kernels.numerics import widest_dtype
from tests.compatibility import table
from tests.compatibility.features import (
    FEATURES,
    Calls,
    Feature,
    accumulate,
    batches,
    distance_from_plain_loop,
    train,
    weights_of,
)

every_feature = pytest.mark.parametrize("name", FEATURES)
STEPS = 4


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_every_public_name_has_a_row():
    public = {*gv.__all__, *(f"nn.{n}" for n in gv.nn.__all__), *(f"optim.{n}" for n in gv.optim.__all__)}
    for (title, *_), _, *rows in table.tables():
        if title == "Feature":
            listed = {name for row in rows for name in table.names_in(row[0])}
            assert public - listed <= {"nn", "optim", "nn.Trace", "doctor", "check_gradients", "monitor"}


def test_every_cell_has_a_test():
    tests = dict(next(rows for (title, *_), _, *rows in table.tables() if title == "Setting"))
    assert set(table.cells()) == {(name, setting) for name in FEATURES for setting in tests}
    for cell in tests.values():
        path, function = cell.strip("`").split("::")
        assert f"def {function}(" in (table.PAGE.parents[1] / path).read_text("utf-8")


@every_feature
def test_the_weights_would_show_a_feature_that_is_dropped(name, monkeypatch):
    feature = FEATURES[name]
    expected = train(feature, feature.model(), STEPS)
    model = feature.model()
    for hard in ("round", "floor", "ceil", "sign", "where"):
        monkeypatch.setattr(gv, hard, getattr(torch, hard))
    monkeypatch.setattr(gv, "clamp", lambda x, low, high, grad=None: x.clamp(low, high))
    monkeypatch.setattr(gv, "straight_through", lambda value, surrogate: value.float())
    monkeypatch.setattr(gv, "respect_masks", lambda x: x)
    monkeypatch.setattr(gv, "branch", lambda chosen, a, b, x: torch.where(chosen, a(x), b(x)))
    monkeypatch.setattr(gv, "hook", lambda rule, tree: tree)
    monkeypatch.setattr(gv.ClipNorm, "__call__", lambda rule, tree: tree)
    monkeypatch.setattr(gv, "scan", lambda *args, state_grad, scan=gv.scan: scan(*args))
    model.middle._forward_hooks.clear()
    model.middle._forward_pre_hooks.clear()
    for layer in getattr(model.middle, "layers", ()):
        layer.gate_grad = layer.state_grad = None
    found = train(Feature(loss_factor=feature.loss_factor), model, STEPS)
    assert not (found - expected).norm() < 0.1 * (expected - weights_of(feature.model())).norm()


def distance_under_autocast(feature, dtype, device):
    """Under float16 the first step overflows, and must leave no trace but a lower scale."""
    model, data = feature.model(), batches(STEPS)
    optimizer = feature.attached(model)
    scaler = torch.amp.GradScaler(device.type, 256, enabled=dtype == torch.float16)
    for pair, factor in [(data[0], math.inf)] * scaler.is_enabled() + [(pair, 1) for pair in data]:
        optimizer.zero_grad()
        for x in pair:
            with (
                feature.declared(),
                gv.loss_scale(scaler),
                gv.loss_scale(0.5),
                torch.autocast(device.type, dtype),
            ):
                loss = model(x)
            scaler.scale(loss * factor / 2).backward()
        scaler.unscale_(optimizer)
        feature.before_step(model)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (128 if scaler.is_enabled() else 1)
    return distance_from_plain_loop(feature, weights_of(model), STEPS)


@every_feature
def test_fp16_scaler(name, device):
    table.check(
        name, "fp16 scaler", lambda: distance_under_autocast(FEATURES[name], torch.float16, device), 0.005
    )


@every_feature
def test_bf16_autocast(name, device):
    distance = functools.partial(distance_under_autocast, FEATURES[name], torch.bfloat16, device)
    table.check(name, "bf16 autocast", distance, 0.03)


def distance_with(feature, backward):
    return distance_from_plain_loop(feature, train(feature, feature.model(), STEPS, backward), STEPS)


def through(convert):
    """Backward passes through a conversion of the model that shares its parameters."""
    converted = functools.cache(convert)
    return lambda model, pair: accumulate(converted(model), pair)


def compiled(fullgraph=True):
    return through(lambda model: torch.compile(model, fullgraph=fullgraph, backend="aot_eager"))


@pytest.mark.heavy
@every_feature
def test_compile(name):
    table.check(name, "torch.compile", lambda: distance_with(FEATURES[name], compiled()), 1e-4)


@pytest.mark.heavy
def test_python_rules_break_the_graph_and_are_right():
    assert distance_with(FEATURES["Rule"], compiled(fullgraph=False)) < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["attach", "AGC", "optim.Chain", "clip_grad_norm_"])
def test_a_compiled_step(name):
    feature = FEATURES[name]
    optimizer = feature.attached(model := feature.model())

    @torch.compile(backend="aot_eager")
    def step():
        feature.before_step(model)
        optimizer.step()

    for pair in batches(STEPS):
        optimizer.zero_grad()
        accumulate(model, pair)
        step()
    assert distance_from_plain_loop(feature, weights_of(model), STEPS) < 1e-4


def by_transform(transform):
    def backward(model, pair):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = vmap(transform(lambda weights, x: functional_call(model, weights, x)), (None, 0))(
            weights, pair
        )
        for name, weight in model.named_parameters():
            weight.grad = gradients[name].mean(0)

    return backward


@every_feature
def test_vmap_of_grad(name):
    table.check(name, "vmap/grad", lambda: distance_with(FEATURES[name], by_transform(grad)), 1e-4)


@every_feature
def test_jvp(name, device):
    feature = FEATURES[name]
    if table.cells()[name, "jvp"] != "no effect":
        return table.check(name, "jvp", lambda: distance_with(feature, by_transform(jacfwd)), 1e-4)
    model, (x, direction) = feature.model(widest_dtype(device)), batches(1, widest_dtype(device))[0]
    with feature.declared():
        slope = jvp(model, (x,), (direction,))[1]
    model, x, direction = (one.cpu().double() for one in (model, x, direction))
    expected = (model(x + 1e-6 * direction) - model(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(slope.cpu(), expected.to(slope.dtype))


@pytest.mark.heavy
@every_feature
def test_export(name):
    exported = through(lambda model: torch.export.export(model, (batches(1)[0, 0],)).module())
    table.check(name, "export", lambda: distance_with(FEATURES[name], exported), 1e-4)


@pytest.mark.heavy
def test_an_exported_program_keeps_no_stats_and_decomposed_it_keeps_only_values():
    rule, x = gv.ClipValue(1), torch.tensor([1.7], requires_grad=True)
    program = torch.export.export(Calls(lambda x: 5 * gv.hook(rule, x) + gv.round(x)), (x,))
    assert torch.autograd.grad(program.module()(x), x)[0] == 2
    assert rule.stats.calls == 0
    with pytest.warns(Warning, match="run_decompositions"):
        decomposed = program.run_decompositions().module()(x)
    assert (decomposed.item(), torch.autograd.grad(decomposed, x)[0].item()) == (10.5, 5)


@pytest.mark.heavy
def test_double_backward_through_a_compiled_graph_raises():
    rule, x = gv.ClipValue(9), torch.ones((), requires_grad=True)
    loss = torch.compile(lambda x: gv.hook(rule, x) ** 3, fullgraph=True, backend="aot_eager")(x)
    with pytest.raises(RuntimeError, match="double backward|create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)[0].backward()


@pytest.mark.heavy
def test_an_unused_member_gets_zeros_only_if_it_leaves_a_compiled_region():
    rule = gv.ClipNorm(1)
    eager = lambda a, b: gv.hook(rule, (a, b))  # noqa: E731
    for function, expected in ((eager, None), (torch.compile(eager, fullgraph=True, backend="aot_eager"), 0)):
        a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
        (5 * function(a, b)[0]).backward()
        assert (a.grad, b.grad) == (1, expected)
