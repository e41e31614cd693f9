"""The doctor where backward runs on another thread, a recurrent layer is one node, and steps can be captured."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import gradvalve as gv
from gradvalve.diagnosis.capture import measure
from tests import standin
from tests.doctor.running import PRELUDE, blamed, examine
from tests.standin.graphs import captured

on_a_device = pytest.mark.accelerator

IN_A_RECOMPUTATION = {
    "a module with no line of its own": """
m, first = nn.Sequential(nn.Linear(4, 1), nn.Hardtanh(50, 60)), nn.Linear(4, 4)
def loss():
    h = checkpoint(m, first(X), use_reentrant=True)
    return F.mse_loss(h, Y + 55)
for _ in range(6):
    loss().backward()  #! dead-gradient
""",
    "a custom Function": """
class Root(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g / 0)
first = nn.Linear(4, 1)
def block(h):
    h = Root.apply(h)  #! nonfinite-gradient
    return 2 * h
checkpoint(block, first(X), use_reentrant=True).sum().backward()
""",
}


@pytest.mark.parametrize("name", IN_A_RECOMPUTATION)
def test_a_fault_in_a_recomputation_has_its_line(name, tmp_path):
    source = PRELUDE + IN_A_RECOMPUTATION[name]
    assert [(f.kind, f.line) for f in examine(tmp_path, source).findings] == blamed(source)


ON_TWO_DEVICES = """
towers = nn.ModuleList([mlp().cpu(), mlp()])
def loss():
    on_the_host = towers[0](X.cpu()).clamp(LOW, 60)  #! dead-gradient
    return F.mse_loss(on_the_host.to(DEVICE) + towers[1](X), Y + 55)
train(Adam(towers.parameters()), loss, 20)
"""


@on_a_device
@pytest.mark.parametrize("low", [-60, 50])
def test_a_graph_that_two_threads_share(low, tmp_path):
    source = PRELUDE + ON_TWO_DEVICES.replace("LOW", str(low))
    report = examine(tmp_path, source)
    assert [(f.kind, f.line) for f in report.findings] == blamed(source) * (low > 0)
    assert report.backward_passes == 20


def test_a_healthy_loop_is_clean_and_has_no_note():
    layer = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    with gv.doctor() as report:
        for _ in range(3):
            optimizer.zero_grad()
            layer(torch.randn(3, 4)).square().sum().backward()
            optimizer.step()
    assert report.clean and not report.notes and report.steps == 3


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_a_norm_whose_squares_are_out_of_range(size):
    assert measure.norm(torch.tensor([3 * size, 4 * size])) == pytest.approx(5 * size, abs=0, rel=1e-6)


def test_threads_that_measure_at_once_leave_the_doctor_watching():
    """The first to begin is the first to end, so shared flags would be left as the second had found them."""
    began, may_end = threading.Event(), threading.Event()
    with gv.doctor() as report:
        watch = report._session.watch
        other = threading.Thread(target=watch.guarded, args=[lambda: began.set() or may_end.wait()])
        watch.guarded(lambda: other.start() or began.wait())
        may_end.set()
        other.join()
        torch.zeros(1, requires_grad=True).sqrt().backward()
    assert [finding.kind for finding in report.findings] == ["nonfinite-gradient"]


def test_a_replay_leaves_the_devices_random_numbers_alone():
    def next_number(context):
        torch.manual_seed(0)
        with context:
            weight = torch.zeros(2, requires_grad=True)
            noisy = gv.hook(lambda g: g + torch.rand_like(g), weight.sqrt())
            noisy.sum().backward()
        return torch.rand(()).item()

    assert next_number(gv.doctor()) == next_number(contextlib.nullcontext())


@on_a_device
@pytest.mark.parametrize("part", ["forward", "backward", "step"])
def test_capture_is_refused(part, device):
    weight = nn.Parameter(torch.ones(2))
    optimizer, loss = torch.optim.SGD([weight], 0.1), weight.sum()
    weight.grad = torch.ones(2)
    work = {"forward": weight.exp, "backward": loss.backward, "step": optimizer.step}[part]
    with gv.doctor() as report, pytest.raises(RuntimeError, match="Run the step without the graph"):
        captured(work, device)
    assert not report.clean and weight.tolist() == [1, 1]


@contextlib.contextmanager
def as_one_node(layer, x, first):
    """Makes the stand-in run this one call as cuDNN or MPS does. Its kernels hand back results found beforehand."""
    if standin.state.mode is None:
        yield
        return
    is_packed, weights = not torch.is_tensor(x), list(layer.parameters())
    data, sizes = (x.data, x.batch_sizes.tolist()) if is_packed else (x, [])
    output, last = layer(x, first)
    output, first, last = output.data if is_packed else output, *(both(s) for s in (first, last))
    gradients = list(torch.autograd.grad(output.square().sum(), weights))
    spare = [torch.zeros(1) for _ in range(4)]
    results = (output.detach(), *(x.detach() for x in last if x is not None), *spare)
    shape = layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first

    def forward(*_):
        if standin.state.mode == "sim-mps" and layer.mode == "LSTM" and not (is_packed or layer.proj_size):
            return torch._lstm_mps(data, first, weights, layer.bias, *shape)
        mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode)
        settings = layer.hidden_size, layer.proj_size, shape[0], shape[4], *shape[1:4], sizes, None
        return torch._cudnn_rnn(data, weights, len(layer.all_weights[0]), None, *first, mode, *settings)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(layer, "forward", forward),
    ):
        library.impl("_cudnn_rnn", lambda *_: results[:5], "PrivateUse1")
        library.impl("_cudnn_rnn_backward", lambda *_: (None, None, None, gradients), "PrivateUse1")
        library.impl("_lstm_mps", lambda *_: results[:6], "PrivateUse1")
        library.impl("lstm_mps_backward", lambda *_: (None, list(first), gradients), "PrivateUse1")
        yield


def both(state):
    return state if isinstance(state, tuple) else (state, None)


def examine_as_one_node(layer, x, batch, scale=1):
    rows = layer.num_layers * (1 + layer.bidirectional)
    first = torch.zeros(rows, batch, layer.proj_size or layer.hidden_size)
    first = (first, torch.zeros(rows, batch, layer.hidden_size)) if layer.mode == "LSTM" else first
    with as_one_node(layer, x, first), gv.doctor() as report, gv.loss_scale(scale):
        output = layer(x, first)[0]
        (output if torch.is_tensor(output) else output.data).square().sum().backward()
    assert not report.notes
    return report


@on_a_device
@pytest.mark.parametrize("std", [0.05, 2.0])
@pytest.mark.parametrize(
    "kind, options",
    [
        (nn.LSTM, {"batch_first": True, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "bias": False}),
        (nn.GRU, {}),
        (nn.RNN, {}),
    ],
)
def test_growth_inside_a_gpus_recurrent_layer_is_seen(kind, options, std):
    layer, x = kind(4, 32, **options), torch.randn(24 if kind is nn.RNN else 100, 2, 4)
    nn.init.normal_(layer.weight_hh_l0, std=std)
    report = examine_as_one_node(layer, x.transpose(0, 1) if layer.batch_first else x, 2)
    assert [finding.kind for finding in report.findings] == ["exploding-gradient"] * (std > 1)


@on_a_device
@pytest.mark.parametrize("scale", [1, 64])
@pytest.mark.parametrize(
    "kind, options",
    [("LSTM", {}), ("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {"nonlinearity": "relu"})],
)
def test_the_norms_through_a_gpus_recurrent_layer_are_its_own(kind, options, scale):
    layer = getattr(nn, kind)(3, 5, **options)
    x = pack_padded_sequence(torch.randn(7, 2, 3), torch.tensor([7, 4], device="cpu"))
    twin = getattr(gv.nn, kind)(3, 5, record=True, **options)
    twin.load_state_dict(layer.state_dict())
    twin(x)[0].data.square().sum().backward()
    (profile,) = examine_as_one_node(layer, x, 2, scale)._session.charts().profiles.values()
    assert profile.norms == pytest.approx(twin.trace.gate_norm[0].tolist(), rel=1e-3)
