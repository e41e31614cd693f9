"""Replays: they name the cause, and the run is bit for bit what it would have been."""

import collections
import contextlib
import dataclasses
import errno
import json
import math
import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import gradvalve as gv
from gradvalve.monitoring import files, incidents
from tests.monitor.runs import NAN_LINE, Net, assert_identical, batch, seed, train


@pytest.mark.parametrize("parts", [1, 5])
def test_a_nan_is_traced_to_its_line_and_batch_and_leaves_no_trace(parts):
    faults = {(7, parts // 2): "nan"}
    monitor, state, calls = train(faults, parts=parts)
    assert_identical(state, train(faults, parts=parts, watched=False)[1])
    (incident,) = monitor.incidents
    (finding,) = incident.report.findings
    assert (incident.step, incident.path, calls) == (7, None, 13 * parts)
    assert (finding.kind, finding.line, finding.step) == ("masked-nan", NAN_LINE, 7)
    assert ("micro-batch 2 " in finding.message) == (parts == 5) and not incident.report.clean


@pytest.mark.parametrize(("last", "parts"), [(True, 1), (False, 3)])
def test_a_spike_names_its_layers_and_its_micro_batch(last, parts):
    faults = {(11 if last else 8, parts - 1): "spike"}
    monitor, state, _ = train(faults, parts=parts)
    assert_identical(state, train(faults, parts=parts, watched=False)[1])
    ((finding,),) = (incident.report.findings for incident in monitor.incidents)
    assert finding.kind == "diverging" and "SkipSpike(" in finding.message and "last (" in finding.message
    assert "last.weight" in finding.parameters and "reproduce" not in finding.message
    assert ("came from micro-batch 2 " if parts > 1 else "came from the batch") in finding.message


def test_repeats_are_counted_and_not_replayed_and_another_cause_is():
    monitor, _, calls = train({(5, 0): "nan", (6, 0): "nan", (8, 0): "spike", (10, 0): "nan"})
    assert [(x.step, x.count, x.last_step) for x in monitor.incidents] == [(5, 3, 10), (8, 1, 8)]
    assert calls == 12 + 2


def test_a_repeat_long_after_is_checked_by_a_replay(monkeypatch):
    monkeypatch.setattr(incidents, "_RECHECK", 4)
    monitor, _, calls = train({(step, 0): "nan" for step in (2, 5, 6, 9)})
    assert ([incident.count for incident in monitor.incidents], calls) == ([4], 12 + 2)


def test_a_replay_has_the_autocast_and_loss_scale_of_its_call(device):
    seen = []

    def wrap(model):
        def note(*_):
            seen.append((torch.is_autocast_enabled(device.type), gv.engine.scaling.declared().value().item()))

        model.register_forward_hook(note)
        return model

    @contextlib.contextmanager
    def around():
        with torch.autocast(device.type, torch.bfloat16), gv.loss_scale(0.5):
            yield

    assert train({(1, 0): "nan"}, steps=2, wrap=wrap, around=around)[0].incidents
    assert seen == [(True, 0.5)] * 3


def small(**options):
    seed()
    model = Net(normed=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, **options.pop("sgd", {}))
    return model, optimizer, gv.monitor(model, optimizer, **options)


def loss_of(model, x, y, weight):
    return (model(x, weight) - y).square().mean()


def test_the_replay_comes_before_the_weights_move_even_with_no_rule_and_in_a_closure():
    model, optimizer, monitor = small()
    run = monitor.replayable(lambda *given: loss_of(model, *given).backward())
    optimizer.step(lambda: run(*batch(0, fault="nan")))
    assert monitor.incidents[0].report.findings[0].line == NAN_LINE and model.first.weight.isnan().all()


def test_the_replay_starts_from_the_buffers_as_they_were():
    model, optimizer, monitor = small()
    model.register_buffer("rebound", torch.ones(()))

    @monitor.replayable
    def run(x, y, weight):
        loss_of(model, x, y, weight * model.calls + model.rebound - 1).backward()
        model.rebound = model.rebound + 1

    run(*batch(0))
    optimizer.step()
    assert monitor.incidents[0].report.findings[0].line == NAN_LINE
    assert (model.calls, model.rebound) == (1, 2)


@pytest.mark.parametrize("place", ["enclosed", "global", "dict", "method", "marked method", "module"])
def test_carried_state_is_rewound_for_the_replay_and_put_back(place):
    model, optimizer, monitor = small()
    count, table, scope, model.count, model.losses = 0, {"count": 0}, {"count": 0}, 0, []

    def backward(x, y, weight, count):
        """The NaN needs the count that the second call had."""
        model.losses.append(None)
        loss_of(model, x, y, weight * (count != 2)).backward()

    def enclosed(*given):
        nonlocal count
        backward(*given, count := count + 1)

    def in_dict(*given):
        table["count"] += 1
        backward(*given, table["count"])

    def in_module(*given):
        model.count += 1
        backward(*given, model.count)

    class Loop:
        def run(self, *given):
            self.count += 1
            backward(*given, self.count)

        marked = monitor.replayable(run)

    (loop := Loop()).count, scope["backward"] = 0, backward
    exec("def run(*given): global count; count += 1; backward(*given, count)", scope)
    ways = {"enclosed": enclosed, "global": scope["run"], "dict": in_dict, "module": in_module}
    run = loop.marked if place == "marked method" else monitor.replayable(ways.get(place, loop.run))
    run(*batch(0)), run(*batch(1)), run(*batch(2))
    optimizer.step()
    (finding,) = monitor.incidents[0].report.findings
    assert finding.line == NAN_LINE and "micro-batch 1 " in finding.message
    assert count + table["count"] + scope["count"] + loop.count + model.count == len(model.losses) == 3


def test_each_call_is_replayed_on_the_loop_variables_that_it_saw():
    model, optimizer, monitor = small()
    run, table = monitor.replayable(lambda: loss_of(model, *table["batch"]).backward()), {}
    for fault in (None, "nan", None):
        table["batch"] = batch(0, fault=fault)
        run()
    table.clear()
    optimizer.step()
    assert "micro-batch 1 " in monitor.incidents[0].report.findings[0].message and not table


def test_a_fault_outside_the_function_is_said_not_to_reproduce():
    model, optimizer, monitor = small()
    monitor.replayable(lambda *given: loss_of(model, *given).backward())(*batch(0))
    model.last.bias.grad.fill_(math.nan)
    optimizer.step()
    report = monitor.incidents[0].report
    assert "did not reproduce" in str(report) and "in last." in str(report) and not report.clean


def test_a_replay_that_raises_is_reported_and_the_run_goes_on():
    model, optimizer, monitor = small()
    only_once = iter([batch(0, fault="nan")])
    monitor.replayable(lambda: loss_of(model, *next(only_once)).backward())()
    optimizer.step()
    assert "raised StopIteration" in str(monitor.incidents[0].report) and model.last.bias.grad is not None


def test_ctrl_c_in_a_replay_puts_everything_back():
    model, optimizer, monitor = small()

    @monitor.replayable
    def run(*given):
        loss_of(model, *given).backward()
        if next(is_replay):
            raise KeyboardInterrupt

    is_replay = iter([False, True, False])
    run(*batch(0, fault="nan"))
    before = [model.calls.clone(), model.last.weight.grad, torch.get_rng_state()]
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert_identical([model.calls, model.last.weight.grad, torch.get_rng_state()], before)
    optimizer.zero_grad(), run(*batch(1)), optimizer.step()
    assert not monitor.incidents


@pytest.mark.parametrize("set_to_none", [False, True])
def test_calls_whose_gradients_were_cleared_are_no_part_of_the_step(set_to_none):
    model, optimizer, monitor = small()
    run = monitor.replayable(lambda *given: loss_of(model, *given).backward())
    run(*batch(0, fault="nan"))
    optimizer.zero_grad(set_to_none)
    run(*batch(1)), run(*batch(2, fault="nan"))
    optimizer.step()
    assert "It came from micro-batch 1 (of 2" in monitor.incidents[0].report.notes[0]


@pytest.mark.cpu_only
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", [None, "overflow", "nan"])
def test_a_scalers_overflows_are_no_incidents_and_a_nan_is(fused, fault):
    def scaled(is_watched):
        logged, calls = [], []
        model, optimizer, monitor = small(sgd={"fused": fused}, log=lambda values, _: logged.append(values))
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
        if not is_watched:
            monitor.remove()

        @monitor.replayable
        def run(x, y, weight):
            calls.append(None)
            with torch.autocast("cpu", torch.float16), gv.loss_scale(scaler):
                loss = loss_of(model, x, y, weight)
            scaler.scale(loss).backward()
            return loss

        for step in range(12):
            optimizer.zero_grad()
            run(*batch(step, fault={"overflow": "spike", "nan": "nan"}.get(fault) if step == 9 else None))
            scaler.step(optimizer)
            scaler.update()
        return monitor, [model.state_dict(), scaler.get_scale()], logged, len(calls)

    monitor, state, logged, calls = scaled(True)
    monitor.remove()
    assert_identical(state, scaled(False)[1])
    assert state[1] < 2**17 and len(logged) == 12 and (fault or calls <= 13)
    assert [(x.step, x.report.findings[0].line) for x in monitor.incidents] == [(9, NAN_LINE)] * (
        fault == "nan"
    )
    assert "grad_norm" not in logged[0] and 0.1 < logged[-1]["grad_norm"] < 10


def test_two_optimizers_give_one_incident():
    seed()
    model = Net()
    pair = [torch.optim.SGD(part.parameters(), 0.01) for part in (model.first, model.last)]
    monitor = gv.monitor(model, *pair)
    gv.attach(pair, grads=[gv.SkipNonFinite(), gv.SkipSpike(warmup=3)])
    run = monitor.replayable(lambda *given: loss_of(model, *given).backward())
    for step, fault in enumerate([None, None, None, "nan", None, "spike", None]):
        model.zero_grad(), run(*batch(step, fault=fault)), pair[1].step(), pair[0].step()
    assert [(x.step, x.count) for x in monitor.incidents] == [(3, 1), (5, 1)]


def test_the_old_gradient_of_an_optimizer_that_takes_turns_is_no_second_incident():
    seed()
    model = Net(normed=False)
    pair = [torch.optim.SGD(part.parameters(), 0.01) for part in (model.last, model.first)]
    monitor = gv.monitor(model, *pair)
    run = monitor.replayable(lambda *given: loss_of(model, *given).backward())
    for optimizer in pair:
        gv.attach(optimizer, grads=gv.SkipNonFinite())
    for step in range(4):
        for turn, optimizer in enumerate(pair):
            optimizer.zero_grad()
            run(*batch(step, turn, "nan" if (step, turn) == (1, 1) else None))
            optimizer.step()
    assert [(x.step, x.count, x.report.findings[0].line) for x in monitor.incidents] == [(1, 1, NAN_LINE)]


def test_warnings_as_errors_do_not_end_the_run(tmp_path, caplog):
    model, optimizer, monitor = small(log=lambda *_: 1 / 0, incidents=tmp_path / "folder")
    (tmp_path / "folder").touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        monitor.replayable(lambda *given: loss_of(model, *given).backward())(*batch(0, fault="nan"))
        optimizer.step()
    assert "could not write" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.filterwarnings("ignore:.*(nested tensors|[Ss]parse)")
def test_arguments_that_are_not_dense_are_saved_too(tmp_path):
    model, optimizer, monitor = small(incidents=tmp_path)
    rows = [torch.ones(2), torch.ones(3)]
    odd = [torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged)]
    odd += [torch.eye(2).to_sparse(), np.ones(2, ">f4")]
    monitor.replayable(lambda *_: loss_of(model, *batch(0, fault="nan")).backward())(*odd)
    optimizer.step()
    ((*nested, sparse, swapped),) = (
        call["args"]
        for call in torch.load(monitor.incidents[0].path / "batch.pt", weights_only=True)["calls"]
    )
    assert [list(map(len, x)) for x in nested] == [[2, 3]] * 2 and sparse.is_sparse and swapped == [1, 1]


def test_under_a_doctor_of_its_own():
    with gv.doctor() as report:
        monitor, *_ = train({(7, 0): "nan"})
    assert monitor.incidents[0].report.findings[0].line == NAN_LINE and report.backward_passes == 12


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_run_is_explained_and_never_recompiled(backend):
    def compiled(model):
        return torch.compile(model, backend=backend, fullgraph=True)

    torch.compiler.reset()
    faults = {(5, 0): "nan", (8, 1): "spike"}
    expected = train(faults, parts=2, wrap=compiled, watched=False)[1]
    with torch.compiler.set_stance("fail_on_recompile"):
        monitor, state, _ = train(faults, parts=2, wrap=compiled, every=3)
    assert_identical(state, expected)
    nan, spike = (incident.report.findings[0] for incident in monitor.incidents)
    assert nan.line == NAN_LINE and "micro-batch 1 " in spike.message and "last.weight" in spike.parameters


def test_the_files(tmp_path, caplog):
    monitor, *_ = train({(7, 1): "nan"}, parts=2, incidents=tmp_path / "new")
    (incident,) = monitor.incidents
    assert list((tmp_path / "new").iterdir()) == [incident.path] and str(incident.path) in caplog.text
    assert json.loads((incident.path / "report.json").read_text())["findings"][0]["line"] == NAN_LINE
    assert all("sqrt" in (incident.path / name).read_text("utf-8") for name in ("report.txt", "report.html"))
    saved, (x, y, weight) = torch.load(incident.path / "batch.pt", weights_only=True), batch(7, 1, "nan")
    assert (saved["version"], saved["step"], len(saved["calls"])) == (1, 7, 2)
    assert_identical(saved["calls"][1], {"args": (x.cpu(), y.cpu()), "kwargs": {"weight": weight.cpu()}})


def test_any_batch_loads_with_weights_only(tmp_path):
    model, optimizer, monitor = small(incidents=tmp_path)
    box = dataclasses.make_dataclass("Box", ["x"])(torch.arange(1000)[:2])
    odd = [collections.UserDict(ids=np.arange(2)), box, np.float32(1), np.array(["a"]), model, object()]
    monitor.replayable(lambda *_: loss_of(model, *batch(0, fault="nan")).backward())(*odd)
    optimizer.step()
    (call,) = torch.load(monitor.incidents[0].path / "batch.pt", weights_only=True)["calls"]
    assert call["args"][0]["ids"].tolist() == call["args"][1]["x"].tolist() == [0, 1]
    assert call["args"][2:] == (1.0, ["a"], "<Net>", "<object>")


def test_a_full_disk_is_a_warning_and_leaves_no_part_of_a_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="could not write.*No space"):
        monitor, state, _ = train({(7, 0): "nan"}, incidents=tmp_path)
    assert monitor.incidents[0].path is None and not list(tmp_path.iterdir())
    assert_identical(state, train({(7, 0): "nan"}, watched=False)[1])


@pytest.mark.heavy
def test_folders_and_incidents_are_bounded_and_none_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_FOLDERS", 2)
    monkeypatch.setattr(incidents, "MOST_INCIDENTS", 1)
    train({(1, 0): "nan"}, incidents=tmp_path)
    with pytest.warns(RuntimeWarning, match="only count further"):
        assert len(train({(1, 0): "nan", (8, 0): "spike"}, incidents=tmp_path)[0].incidents) == 1
    with pytest.warns(RuntimeWarning, match="holds 2 incidents"):
        train({(1, 0): "nan"}, incidents=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000001", "step-000001-2"]


def test_misuse_is_refused(tmp_path):
    model, optimizer, monitor = small()
    with pytest.raises(RuntimeError, match="inside a replayable function"):
        monitor.replayable(optimizer.step)()
    with pytest.raises(TypeError, match="outside the function"):
        monitor.replayable(next)(iter([1]))
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        gv.monitor(model, optimizer, incidents=tmp_path / "file" / "below")
    with pytest.raises(ValueError, match="none of the model's"):
        gv.monitor(nn.Linear(1, 1), optimizer)
