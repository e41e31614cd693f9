"""What a layer costs on an accelerator: its operations, its waits and its copies. And CUDA graphs."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradvalve as gv
from tests.standin.graphs import captured
from tests.waiting import no_waiting

from .cases import KINDS, Case, assert_same, make, pack, widest

_MANUAL = (Path(__file__).parents[2] / "docs/recurrent.md").read_text()
_ROWS = re.findall(r"^\| `(\w+_grad=[^`]*)`(.*?) \| (\d.*) \|$", _MANUAL, re.MULTILINE)
PUBLISHED = {(rules, bool(scaler)): counts.split(" | ") for rules, scaler, counts in _ROWS}


class Launches(TorchDispatchMode):
    """Every operation but views and allocations, with its results."""

    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.namespace == "aten", f"{operation} would hide its own operations"
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or "empty" in operation.name() or "_unsafe_view" in operation.name()):
            self.results.append([x for x in tree_leaves(result) if isinstance(x, torch.Tensor)])
        return result


def launches(layer, steps, batch=2, resets=False):
    x = torch.ones(steps, batch, layer.input_size, requires_grad=True)
    reset = torch.ones(steps, batch, dtype=torch.bool) if resets else None
    with Launches() as mode:
        torch.autograd.grad(layer(x, reset=reset)[0].sum(), [x, *layer.parameters()])
    return mode.results


@pytest.mark.parametrize(("rules", "scaler"), PUBLISHED)
def test_the_operations_in_a_step_are_those_in_the_manual(cells, device, rules, scaler):
    for name, published in zip(("LSTM", "GRU", "RNN"), PUBLISHED[rules, scaler], strict=True):
        layer = getattr(gv.nn, name)(2, 3, **eval(f"dict({rules})", vars(gv).copy()))
        with gv.loss_scale(torch.amp.GradScaler(device.type, enabled=scaler)):
            launches(layer, 1)
            short, long = (len(launches(layer, steps)) for steps in (2, 4))
        counts = [int(count) for count in re.findall(r"\d+", published)]
        assert (long - short) / 2 == counts[-1 if cells == "fused" else 0]
        assert 2 * short - long <= 100


def test_the_manual_has_the_usual_clips_at_twenty_operations_or_fewer():
    usual = [int(counts[0].split()[0]) for (_, scaler), counts in PUBLISHED.items() if not scaler]
    assert len(usual) >= 4 and max(usual) <= 20


@pytest.mark.parametrize(("name", "extra"), [("LSTM", 4), ("GRU", 2)])
def test_a_reset_costs_one_operation_for_each_part_of_the_state_and_pass(cells, name, extra):
    layer = getattr(gv.nn, name)(2, 3, gate_grad=gv.ClipValue(1))
    launches(layer, 1)
    short, long = (len(launches(layer, n, resets=True)) - len(launches(layer, n)) for n in (2, 4))
    assert (long - short) / 2 == extra


def test_recording_costs_no_operation_in_a_step_and_nothing_large_is_float64(cells):
    rules = {"gate_grad": gv.ClipValue(1), "state_grad": gv.ClipNorm(1)}
    plain, recording = (gv.nn.LSTM(2, 9, record=record, **rules) for record in (False, True))
    launches(plain, 1)
    extra = [len(launches(recording, steps)) - len(launches(plain, steps)) for steps in (2, 4)]
    assert extra[0] == extra[1]
    wide = [x.numel() for results in launches(recording, 4) for x in results if x.dtype == torch.float64]
    assert max(wide, default=0) <= 4 * 2 * 2  # The trace.


@pytest.mark.accelerator
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("packed", [False, True])
def test_the_host_never_waits(kind, packed, device):
    limit, x = torch.tensor(0.1), torch.randn(3, 2, 4, dtype=widest())
    rules = [gv.NanToNum(limit), gv.Scale(limit), gv.ClipValue(limit), gv.ClipNorm(limit, dim=-1)]
    layer = make(kind, bidirectional=True, gate_grad=rules, state_grad=rules, record=True)
    x, scaler = pack([x[:, 0], x[:1, 1]]) if packed else x, torch.amp.GradScaler(device.type)
    with gv.loss_scale(scaler), gv.loss_scale(2), no_waiting(device):
        output = layer(x)[0]
        (output.data if packed else output).sum().backward()
    assert rules[-1].stats.calls == 12


@pytest.mark.accelerator
@pytest.mark.parametrize("packed", [False, True])
def test_the_host_never_waits_for_resets(packed, device):
    layer = make("LSTM", bidirectional=True)
    x, reset = torch.randn(3, 2, 4, dtype=widest()), torch.rand(3, 2) < 0.5
    if packed:
        x, reset = (pack([y[:1, 0], y[:, 1]], enforce_sorted=False) for y in (x, reset))
    with no_waiting(device):
        output = layer(x, reset=reset)[0]
        (output.data if packed else output).sum().backward()


def warmed_up(layer, x, reset=None):
    def work():
        with gv.loss_scale(8):
            loss = 8 * layer(x, reset=reset)[0].square().sum()
        found[:] = torch.autograd.grad(loss, list(layer.parameters()))

    found = []
    work()
    return work, found


@pytest.mark.accelerator
@pytest.mark.parametrize("kind", ["LSTM", "projected", "GRU", "relu"])
@pytest.mark.parametrize("other_rules", [[], [gv.each(torch.tanh)]])
def test_a_cuda_graph_follows_new_data_and_limits_and_counts(cells, device, kind, other_rules):
    limit = torch.tensor(1e3)
    layer = make(kind, gate_grad=[gv.ClipValue(limit), *other_rules], state_grad=gv.ClipNorm(0.05))
    x, eager = Case(layer).x, copy.deepcopy(layer)
    (work, found), (eager_work, expected) = warmed_up(layer, x), warmed_up(eager, x)
    replay = captured(work, device)
    for value in (0.02, 1e3, 0.01):
        x.normal_()
        limit.fill_(value)
        eager.gate_grad[0].limit.fill_(value)
        replay()
        eager_work()
        assert_same(dict(enumerate(found)), dict(enumerate(expected)))
        for ours, theirs in ((layer.gate_grad[0], eager.gate_grad[0]), (layer.state_grad, eager.state_grad)):
            assert vars(ours.stats) == pytest.approx(vars(theirs.stats))
    assert 0 < layer.gate_grad[0].stats.acted < layer.gate_grad[0].stats.calls == 24


@pytest.mark.accelerator
def test_a_cuda_graph_follows_new_resets(device):
    layer = make("GRU", bidirectional=True)
    case = Case(layer, resets=0)
    work, found = warmed_up(layer, case.x, case.reset)
    replay = captured(work, device)
    case.reset[2, 1] = True
    replay()
    assert_same(dict(enumerate(found)), dict(enumerate(warmed_up(layer, case.x, case.reset)[1])))


@pytest.mark.accelerator
@pytest.mark.parametrize("cause", ["record", "limit"])
def test_a_cuda_graph_is_refused_what_it_could_not_replay(device, cause):
    limit = torch.tensor(1.0, device="cpu" if cause == "limit" else device)
    layer = make("LSTM", gate_grad=gv.ClipValue(limit), record=cause == "record")
    work, _ = warmed_up(layer, Case(layer).x)
    with pytest.raises(
        RuntimeError, match="cannot be captured.*" + ("record to False" if layer.record else "CPU")
    ):
        captured(work, device)
