"""What the monitor logs, against norms taken by hand in float64."""

import copy
import gc
import math
import pickle
import sys
import tracemalloc

import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain
from tests.monitor.runs import assert_identical, train
from tests.waiting import no_waiting


def blocks():
    block = lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))  # noqa: E731
    model = nn.Sequential(nn.Sequential(block(), block()), nn.Linear(4, 1))
    model.register_parameter("gain", nn.Parameter(torch.ones(())))
    return model


def backward(model, factor=1.0):
    model.zero_grad()
    (factor * model.gain * (model(torch.randn(8, 4)) - 1).square().mean()).backward()


def by_layer(named, depth):
    squares = {}
    for name, tensor in named:
        layer = ".".join(name.split(".")[:-1][:depth]) or "root"
        squares[layer] = squares.get(layer, 0) + tensor.detach().cpu().double().square().sum().item()
    return {layer: math.sqrt(square) for layer, square in squares.items()}


def watched(model, *optimizers, **options):
    logged = {}
    return gv.monitor(
        model, *optimizers, log=lambda values, step: logged.update({step: values}), **options
    ), logged


def one(model):
    return [torch.optim.AdamW(model.parameters(), 0.01)]


def two(model):
    weights = list(model.parameters())
    return [torch.optim.SGD(weights[::2], 0.1), Chain(weights[1::2], Adam(), LR(0.01))]


@pytest.mark.parametrize("depth", [None, 0, 2])
@pytest.mark.parametrize("make", [one, two])
@pytest.mark.parametrize("rules_first", [False, True])
def test_the_values(depth, make, rules_first):
    optimizers, clip = make(model := blocks()), gv.ClipNorm(50)
    handle = rules_first and gv.attach(optimizers, grads=clip)
    _, logged = watched(model, *optimizers, every=3, depth=depth)
    handle = handle or gv.attach(optimizers, grads=clip)
    gradients = []
    for step, factor in enumerate([1, 1e3, 1, 1, 1, 1, 1]):
        backward(model, factor)
        gradients.append(by_layer(((name, x.grad) for name, x in model.named_parameters()), depth))
        old = copy.deepcopy(model.state_dict())
        for optimizer in optimizers:
            optimizer.step()
        if step % 3 == 2:
            new, recent = model.state_dict(), gradients[-3:]
            changes, sizes = (
                by_layer(((n, new[n] - old[n]) for n in new), depth),
                by_layer(old.items(), depth),
            )
            expected = {"grad_norm": max(math.hypot(*norms.values()) for norms in recent)}
            for layer, norm in by_layer(new.items(), depth).items():
                expected[f"grad_norm/{layer}"] = max(norms[layer] for norms in recent)
                expected[f"update_ratio/{layer}"] = changes[layer] / sizes[layer]
                expected[f"weight_norm/{layer}"] = norm
            expected["rate/grads/ClipNorm/0"] = sum(math.hypot(*x.values()) > 50 for x in recent) / 3
            assert logged[step] == pytest.approx(expected, rel=1e-4)
            assert all(type(value) is float for value in logged[step].values())
    assert list(logged) == [2, 5]


def test_it_changes_no_bit():
    assert_identical(train({}, every=2)[1], train({}, watched=False)[1])


def test_the_update_of_a_large_layer_is_estimated_and_no_copy_is_kept():
    model = nn.Sequential(nn.Linear(1024, 512, bias=False))
    _, logged = watched(model, optimizer := torch.optim.SGD(model.parameters(), 1.0))
    model[0].weight.grad = torch.randn(512, 1024) * (torch.arange(1024) % 8 == 3)
    expected = model[0].weight.grad.norm() / model[0].weight.norm()
    before = {id(x) for x in gc.get_objects() if type(x) is torch.Tensor}
    optimizer.step()
    assert logged[0]["update_ratio/0"] == pytest.approx(expected.item(), rel=0.03)
    assert sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor and id(x) not in before) < 100


def test_odd_layers():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("used", "tied", "idle", "frozen", "zero")})
    model["rows"], outside = (
        nn.Embedding(5, 2, sparse=True),
        torch.ones(2, dtype=torch.cfloat, requires_grad=True),
    )
    model["tied"].weight, model["tied"].bias = model["used"].weight, None
    model["frozen"].requires_grad_(False)
    nn.init.zeros_(model["zero"].weight), nn.init.zeros_(model["zero"].bias)
    _, logged = watched(model, optimizer := torch.optim.SGD([*model.parameters(), outside], 0.1))
    hidden = model["tied"](model["used"](torch.ones(2))) + model["zero"](torch.ones(2))
    (hidden.sum() + model["rows"](torch.tensor([1, 1])).sum() + 1e30 * outside.real.sum()).backward()
    optimizer.step()
    values = logged[0]
    assert {key for key in values if key.startswith("grad_norm/")} == {
        f"grad_norm/{layer}" for layer in ("used", "zero", "rows", "other")
    }
    assert values["grad_norm/rows"] == pytest.approx(math.sqrt(8)) and values["update_ratio/idle"] == 0
    assert values["grad_norm"] == pytest.approx(math.sqrt(2) * 1e30) and values["update_ratio/zero"] == 1


def test_a_nan_is_logged_and_a_skipped_step_has_no_update():
    (optimizer,) = one(model := blocks())
    gv.attach(optimizer, grads=gv.SkipNonFinite())
    _, logged = watched(model, optimizer, every=2)
    for factor in (math.nan, 1, 1, math.nan):
        backward(model, factor), optimizer.step()
    assert (
        math.isnan(logged[1]["grad_norm/1"])
        and logged[1]["update_ratio/1"] > 0 == logged[3]["update_ratio/1"]
    )
    assert logged[3]["rate/grads/SkipNonFinite/0"] == 0.5


def test_optimizers_that_take_turns_are_each_measured_on_their_own_gradient():
    model = nn.ModuleDict({"critic": nn.Linear(1, 1, bias=False), "actor": nn.Linear(1, 1, bias=False)})
    optimizers = [torch.optim.SGD(part.parameters()) for part in model.values()]
    _, logged = watched(model, *optimizers)
    for turn in (0, 0, 1):
        model.zero_grad()
        sum(weight.sum() * (2 + 5 * turn) for weight in model.parameters()).backward()
        optimizers[turn].step()
    assert list(logged) == [0, 1] and (logged[1]["grad_norm/critic"], logged[1]["grad_norm/actor"]) == (2, 7)


def test_with_no_optimizer_it_follows_those_of_the_model():
    monitor, logged = watched(model := blocks())
    for optimizer in (*one(model), *one(blocks())):
        backward(model), optimizer.step()
    monitor.remove()
    one(model)[0].step()
    assert list(logged) == [0] and logged[0]["grad_norm/1"] > 0


def test_a_resumed_run_goes_on_counting_and_copies_of_the_optimizer_are_not_watched():
    (first,) = one(model := blocks())
    with watched(model, first)[0]:
        backward(model), first.step(), first.step()
        second = pickle.loads(pickle.dumps(first))
    assert not (first._optimizer_step_pre_hooks or second._optimizer_step_pre_hooks)
    (second,) = one(model)
    _, logged = watched(model, second)
    second.load_state_dict(first.state_dict()), second.step()
    assert list(logged) == [2]


def test_a_logger_that_raises_warns_once_and_is_called_again():
    steps = []
    (optimizer,) = one(model := blocks())
    gv.monitor(model, optimizer, log=lambda values, step: steps.append(step) or 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        backward(model), optimizer.step(), optimizer.step()
    assert (steps, len(caught)) == ([0, 1], 1)


def test_the_host_waits_only_when_it_logs(device):
    with torch.device(device := torch.device("meta") if device.type == "cpu" else device):
        model = blocks()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        gv.attach(optimizer, grads=gv.ClipNorm(1))
        watched(model, optimizer, every=4)
        for _ in range(3):
            backward(model)
            with no_waiting(device):
                optimizer.step()


@pytest.mark.cpu_only
@pytest.mark.heavy
def test_memory_is_flat():
    model = nn.Linear(2, 1)
    monitor = gv.monitor(model, optimizer := torch.optim.SGD(model.parameters(), 0.0))
    run, sizes = monitor.replayable(lambda x: (loss := model(x).sum(), loss.backward())), []
    tracemalloc.start()
    try:
        for step in range(1536):
            optimizer.zero_grad(), run(torch.ones(2)), optimizer.step()
            if step in (767, 1535):
                gc.collect()
                # Python's cache of attribute lookups holds up to 4,096 of the names that PyTorch makes.
                (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


def test_the_page(tmp_path):
    monitor, *_ = train({(7, 0): "nan", (30, 0): "nan"}, steps=120, every=2)
    monitor.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    parts = (
        "masked-nan",
        "happened 2 times",
        "the loss fell",
        "middle.0",
        "grads/ClipNorm/0",
        "Update-to",
    )
    assert all(part in page for part in parts) and len(list(tmp_path.iterdir())) == 1
    gv.monitor(model := blocks(), *one(model)).save(tmp_path / "empty.html")
    with pytest.raises(ValueError, match="End the name"):
        monitor.save(tmp_path / "run.pdf")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"every": 0}, ValueError),
        ({"every": 1.5}, TypeError),
        ({"depth": -1}, ValueError),
        ({"log": "a"}, TypeError),
    ],
)
def test_bad_options_are_refused(options, error):
    (optimizer,) = one(model := blocks())
    with pytest.raises(error, match="Write, say"):
        gv.monitor(model, optimizer, **options)
    assert not optimizer._optimizer_step_pre_hooks
