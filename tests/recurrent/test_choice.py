"""When a layer leaves its work to torch.nn, and so to cuDNN on a GPU."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels.cpu import library

from . import oracle
from .cases import Case, assert_same, make, pack, threads, widest

MODULES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]


@pytest.fixture
def theirs(monkeypatch):
    """The names of the torch.nn modules whose `forward` has run."""
    calls = []

    def counted(name, forward):
        return lambda *arguments: calls.append(name) or forward(*arguments)

    for name in MODULES:
        module = getattr(torch.nn, name)
        monkeypatch.setattr(module, "forward", counted(name, module.forward))
    return calls


@pytest.fixture
def pytorch_is_faster(monkeypatch):
    """As it is on every accelerator."""
    monkeypatch.setattr(library, "load", lambda: "the C++ kernels were not built")
    with kernels.forced("foreach"):
        yield


@pytest.mark.usefixtures("pytorch_is_faster")
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "relu"])
@pytest.mark.parametrize("lengths", [None, [2, 3]])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_is_pytorchs(theirs, kind, lengths, mode):
    layer = make(kind, num_layers=2, dropout=0.5, gate_grad=gv.each(torch.tanh), record=True).eval()
    case = Case(layer.requires_grad_(mode is not torch.enable_grad), steps=3, lengths=lengths)
    with mode():
        found = dict(zip(["output", "h", "c"], case.forward(layer, case.x, case.state), strict=False))
    assert len(theirs) == 1
    expected = oracle.run(layer, case)[0]
    assert_same(found, {name: expected[name] for name in found})


@pytest.mark.usefixtures("pytorch_is_faster")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("source", ["nothing", "input", "state", "parameter", "plain tensor"])
def test_rules_act_if_anything_requires_grad(theirs, name, source):
    module = getattr(gv.nn, name)(2, 3, gate_grad=gv.ClipValue(1e-3)).requires_grad_(False)
    is_cell = name.endswith("Cell")
    x, h = (
        torch.ones(1, 2, requires_grad=source == "input"),
        torch.ones(1, 3, requires_grad=source == "state"),
    )
    weight = getattr(module, key := "bias_hh" if is_cell else "bias_hh_l0").requires_grad_(
        source == "parameter"
    )
    if source == "plain tensor":  # As weight dropout and hypernetworks leave it.
        delattr(module, key)
        setattr(module, key, weight.detach().requires_grad_())
    output = module(x, (h.detach(), h) if "LSTM" in name else h)[0]
    assert theirs == [name] * (source == "nothing")
    if source != "nothing":
        output.sum().backward()
        assert module.gate_grad.stats.acted == 1


@pytest.mark.usefixtures("pytorch_is_faster")
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_reentrant_checkpoint_keeps_its_dropout_and_its_loss_scale(theirs, dropout):
    layer = make("LSTM", num_layers=2, dropout=dropout, gate_grad=gv.ClipValue(0.01))
    x, gradients = Case(layer).x.requires_grad_(), []
    for call in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=True)):
        torch.manual_seed(1)
        with gv.loss_scale(8):
            output = call(lambda x: layer(x)[0], x)
        (8 * output.square().sum()).backward()
        gradients.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*gradients)
    assert theirs == ([] if dropout else ["LSTM"])


@pytest.mark.usefixtures("pytorch_is_faster")
def test_peepholes_and_forward_mode_stay_with_us(theirs):
    x, layer = torch.ones(3, 2, 4, dtype=widest()), make("GRU", gate_grad=gv.ClipValue(1))
    with torch.no_grad():
        make("peephole")(x)
        assert torch.func.jvp(layer, (x,), (x,))[1][0].any()
    assert not theirs


@pytest.mark.cpu_only
@pytest.mark.parametrize("build", ["full", "128-bit", "one thread", "missing"])
@pytest.mark.parametrize(("name", "hidden"), [("LSTM", 4), ("GRU", 4), ("GRU", 300)])
def test_a_layer_with_no_rule_takes_the_faster_kernel(theirs, monkeypatch, build, name, hidden):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(
        kernels.cpu.recurrent, "instruction_set", lambda: "baseline" if build == "128-bit" else "avx2"
    )
    loaded = dataclasses.replace(library.load(), threaded=build != "one thread")
    monkeypatch.setattr(library, "load", lambda: "it was not built" if build == "missing" else loaded)
    layer, x = getattr(gv.nn, name)(2, hidden), torch.ones(3, 2, 2)
    with threads(2):
        layer(x), layer(pack(list(x.unbind(1))))
    is_ours = build == "full" or (build != "missing" and (name, hidden) == ("GRU", 4))
    assert theirs == ([] if is_ours else [name] * 2)


@pytest.mark.accelerator
def test_inference_leaves_swapped_weights_where_they_are(theirs):
    """FSDP swaps them before each call, and later writes to that same memory."""
    layer = gv.nn.LSTM(2, 3, gate_grad=gv.ClipValue(1))
    layer.weight_hh_l0 = swapped = torch.nn.Parameter(torch.ones(12, 3))
    address = swapped.data_ptr()
    with torch.no_grad():
        layer(torch.ones(4, 1, 2))
    assert not theirs and swapped.data_ptr() == address


@pytest.mark.accelerator
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("form", ["no state", "state", "packed"])
def test_inference_under_autocast_gives_what_training_does(theirs, name, form, device):
    module, is_cell = getattr(gv.nn, name)(2, 3, gate_grad=gv.ClipValue(1)), name.endswith("Cell")
    x, h = (torch.randn(shape) for shape in ([(2, 2), (2, 3)] if is_cell else [(4, 2, 2), (1, 2, 3)]))
    x = x.bfloat16()
    if form == "packed" and not is_cell:
        x = pack([x[:2, 0], x[:, 1]], enforce_sorted=False)
    state = None if form == "no state" else (h, h) if "LSTM" in name else h
    with torch.autocast(device.type, torch.bfloat16):
        expected = module(x, state)
        with torch.no_grad():
            found = module(x, state)
    assert theirs == [name] * (not is_cell)
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-5)
