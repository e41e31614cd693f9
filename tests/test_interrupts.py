"""Ctrl-C at any moment is raised, and leaves nothing half done."""

import contextlib
import copy
import itertools
import signal
import sys

import pytest
import torch
from torch import nn, optim

import gradvalve as gv
from gradvalve.engine import scaling
from gradvalve.optim import LR, Adam, Chain
from tests.interrupting import interrupted_at

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
    torch.set_grad_enabled(True)  # An interrupt can land inside torch.no_grad's own __exit__.


def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def stepped_once(kind=optim.Adam, **rules):
    weights = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    gv.attach(optimizer := kind(weights, lr=0.1), **rules)
    for weight in weights:
        weight.grad = torch.ones(2)
    optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("with_closure", [False, True])
def test_no_line_of_a_step_leaves_a_weight_over_the_limit(with_closure):
    weights, optimizer = stepped_once(updates=gv.ClipValue(1e-3), state={"exp_avg": gv.ClipValue(0.01)})
    closure = [lambda: None] * with_closure
    for position in itertools.count(0, 3):
        before = torch.stack(weights).detach()
        is_interrupted = interrupted_at(position, lambda: optimizer.step(*closure), where="")
        assert (before - torch.stack(weights)).abs().max() <= 1.001e-3, position
        assert all(state["exp_avg"].max() <= 0.01 for state in optimizer.state.values()), position
        if not is_interrupted:
            break
    assert position > 300 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("chained", [False, True])
def test_ctrl_c_waits_for_the_end_of_a_step(chained):
    def trained(middle):
        weight = torch.zeros(2, requires_grad=True)
        weight.grad = torch.ones(2)
        rules = [gv.ZClip(), gv.each(lambda x: (middle(), x)[1]), gv.ClipValue(1e-3)]
        optimizer = Chain([weight], Adam(), LR(0.1), rules) if chained else optim.Adam([weight], 0.1)
        chained or gv.attach(optimizer, updates=rules)
        with pytest.raises(KeyboardInterrupt) if middle is ctrl_c else contextlib.nullcontext():
            optimizer.step()
        return weight, optimizer.state_dict()["state"]

    torch.testing.assert_close(trained(ctrl_c), trained(lambda: None), rtol=0, atol=0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait_and_the_weights_go_back():
    weights, optimizer = stepped_once(updates=gv.ClipValue(1e-3))
    before, reached = copy.deepcopy(weights), []
    gv.attach(optimizer, updates=lambda updates: (ctrl_c(), reached.append(1), ctrl_c(), reached.append(2)))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert reached == [1] and all(map(torch.equal, weights, before))


def test_a_closure_is_interrupted_at_once():
    _, optimizer = stepped_once(updates=gv.ClipValue(1e-3))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(lambda: (ctrl_c(), pytest.fail("the closure went on")))


def test_a_handler_of_the_users_is_called_and_kept():
    calls = []
    signal.signal(signal.SIGINT, handler := lambda *_: calls.append("handler"))
    stepped_once(updates=gv.each(lambda x: (calls or ctrl_c(), calls.append("rule"), x)[2]))
    assert calls == ["rule", "rule", "handler"] and signal.getsignal(signal.SIGINT) is handler


def test_no_python_code_runs_when_a_backward_pass_frees_something():
    """Python discards an exception that is raised in a weak reference's callback or in a finalizer."""
    layer, x, seen = gv.nn.LSTM(2, 64, gate_grad=gv.ClipValue(1)), torch.ones(300, 4, 2), set()

    def run():
        output = gv.hook(gv.ClipValue(1), layer(x)[0])
        gv.respect_masks(output.relu().sqrt()[:5].sum()).backward()

    run()
    sys.setprofile(lambda frame, *_: seen.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        run()
    finally:
        sys.setprofile(None)
    assert len(seen) > 50
    assert not [place for place in seen if place[0].endswith("weakref.py") or place[1] == "__del__"]


def test_no_line_of_a_masked_pass_swallows_it_or_spoils_the_next():
    layer, x = nn.Linear(2, 1), torch.tensor([[1.0, 2.0], [torch.nan, torch.nan]])

    def run():
        with gv.loss_scale(4):
            loss = gv.hook(gv.ClipValue(1), layer(x))[0].sum()
            return torch.autograd.grad(gv.respect_masks(4 * loss), layer.weight)[0]

    run()
    for position in itertools.chain(range(150), itertools.count(150, 13)):
        is_interrupted = interrupted_at(position, run)
        assert scaling.declared() is None, position
        if not is_interrupted:
            break
    assert position > 1000 and run().tolist() == [[4, 8]]


@pytest.mark.parametrize("block", [lambda: gv.loss_scale(8), gv.doctor], ids=["loss_scale", "doctor"])
def test_a_block_is_closed_while_the_traceback_lives(block):
    def trace(frame, event, _):
        if frame.f_code.co_name in ("leave", "__exit__"):
            raise KeyboardInterrupt

    previous = sys.gettrace()
    with pytest.raises(KeyboardInterrupt) as kept, block():
        sys.settrace(trace)
    sys.settrace(previous)
    assert kept.traceback and scaling.declared() is None
    with gv.doctor():  # It refuses to start beside another.
        pass


def test_blocks_work_as_decorators_and_on_a_stack():
    scaled = gv.loss_scale(8)(lambda: scaling.declared().value())
    with contextlib.ExitStack() as stack:
        stack.enter_context(gv.loss_scale(2))
        assert scaled() == scaled() == 16
    assert scaling.declared() is None
