import math
import threading
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve.engine import scaling


@pytest.fixture(autouse=True)
def nothing_declared(monkeypatch):
    monkeypatch.setattr(scaling._process, "warned", False)
    yield
    gv.set_loss_scale(None)


def clipped(x, rule=None):
    return (gv.hook(rule or gv.ClipValue(1), x) * x.new_tensor([0.5, 3.0])).float().sum()


def pair(dtype=torch.float32):
    return torch.ones(2, dtype=dtype, requires_grad=True)


def test_declarations_multiply_and_are_captured_in_the_forward_pass():
    gv.set_loss_scale(8)
    with gv.loss_scale(4), gv.loss_scale(torch.tensor(0.5)):
        loss = clipped(x := pair())
    gv.set_loss_scale(None)
    (16 * loss).backward()
    assert (x.grad / 16).tolist() == [0.5, 1] and scaling.declared() is None


def test_the_scalers_value_is_read_in_backward_and_counts_once(device):
    scaler = torch.amp.GradScaler(device.type, init_scale=4)
    with gv.loss_scale(scaler), gv.loss_scale(scaler):
        loss = clipped(x := pair(torch.float16))
    scaler.update(new_scale=1024.0)
    scaler.scale(loss).backward()
    assert (x.grad / 1024).tolist() == [0.5, 1]


def test_an_odd_scale_changes_no_bit_under_the_limit():
    x, incoming = torch.zeros(1000, requires_grad=True), torch.randn(1000)
    with gv.loss_scale(1 / 3):
        gv.hook(gv.ClipValue(99), x).backward(incoming)
    assert torch.equal(x.grad, incoming)


@pytest.mark.parametrize("rule", [gv.ClipValue(1), gv.NanToNum(), gv.ClipNorm(1), lambda g: g.clamp(-1, 1)])
def test_an_overflow_still_reaches_the_scaler(rule, device):
    x, scaler = pair(), torch.amp.GradScaler(device.type, init_scale=2**15)
    with gv.loss_scale(scaler):
        scaler.scale(clipped(x.half(), rule)).backward()
    scaler.step(torch.optim.SGD([x], lr=1))
    scaler.update()
    assert x.tolist() == [1, 1] and scaler.get_scale() == 2**14


@pytest.mark.parametrize("declared", [2, torch.amp.GradScaler("cpu", enabled=False)])
def test_without_a_live_scaler_inf_goes_to_the_bound(declared):
    with gv.loss_scale(declared):
        gv.hook(gv.ClipValue(1), x := pair()).backward(torch.tensor([math.inf, 0]))
    assert x.grad.tolist() == [2 if declared == 2 else 1, 0]


def test_other_threads_see_the_declaration():
    seen = []
    with gv.loss_scale(8):
        thread = threading.Thread(target=lambda: seen.append(scaling.declared().value().item()))
        thread.start()
        thread.join()
    assert seen == [8]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_replayed_forward_pass_keeps_its_own_declaration(reentrant):
    x, y = pair(), pair()
    with gv.loss_scale(64):
        first = checkpoint(clipped, x, use_reentrant=reentrant)
    with gv.loss_scale(2):
        second = checkpoint(clipped, y, use_reentrant=reentrant)
    (64 * first + 2 * second).backward()
    assert (x.grad / 64).tolist() == (y.grad / 2).tolist() == [0.5, 1]


def test_float16_with_nothing_declared_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with gv.loss_scale(1):
            clipped(pair(torch.float16)).backward()
        clipped(pair(torch.bfloat16)).backward()
        assert not caught
        for _ in range(2):
            clipped(pair(torch.float16)).backward()
    assert len(caught) == 1 and "set_loss_scale" in str(caught[0].message)


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf, "scaler"])
def test_a_bad_scale_leaves_the_old_one(scale):
    gv.set_loss_scale(2)
    with pytest.raises((ValueError, TypeError), match="Write"):
        gv.set_loss_scale(scale)
    assert scaling.declared().value() == 2


def test_optimizers_ignore_the_declaration():
    gv.attach(optimizer := torch.optim.SGD([x := pair()], lr=1), grads=gv.ClipValue(1))
    with gv.loss_scale(100):
        (5 * x.sum()).backward()
        optimizer.step()
    assert x.tolist() == [0, 0]


def test_an_overflow_also_passes_while_a_graph_is_created(device):
    with gv.loss_scale(torch.amp.GradScaler(device.type, init_scale=4)):
        result = gv.hook(gv.ClipValue(1), x := pair())
    assert torch.autograd.grad(result, x, torch.tensor([math.inf, 9]), create_graph=True)[0].tolist() == [
        math.inf,
        4,
    ]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_keeps_blocks_inside_it_apart_from_those_outside(use_reentrant):
    def segment(x):
        with gv.loss_scale(8):
            first = 8 * clipped(x)
        return first + clipped(x)

    with gv.loss_scale(4):
        loss = checkpoint(segment, x := pair(), use_reentrant=use_reentrant)
    (4 * loss).backward()
    assert (x.grad / 4).tolist() == [4.5, 9]


def test_a_replay_ignores_a_block_around_backward():
    loss = checkpoint(clipped, x := pair(), use_reentrant=True)
    with gv.loss_scale(1024):
        loss.backward()
    assert x.grad.tolist() == [0.5, 1]


def test_a_replayed_cell_knows_the_scale_of_its_first_pass():
    cell = gv.nn.RNNCell(2, 1, gate_grad=gv.ClipValue(1))
    with gv.loss_scale(4):
        output = checkpoint(cell, pair(), use_reentrant=True)
    (4 * 1e6 * output.sum()).backward()
    assert cell.bias_ih.grad / 4 == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
def test_compiled_code_in_a_checkpoint_is_replayed_in_its_block_or_refused(backend):
    torch.compiler.reset()
    segment = torch.compile(clipped, fullgraph=True, backend=backend)
    with gv.loss_scale(8):
        (8 * checkpoint(segment, x := pair(), use_reentrant=True)).backward()
        late = checkpoint(segment, x, use_reentrant=True)
        with torch.no_grad():
            assert segment(x) == 3.5
    with pytest.raises(RuntimeError, match="inside that block"):
        late.backward()
    assert (x.grad / 8).tolist() == [0.5, 1]
