"""The operators that only an accelerator has, against the CPU in float64 with the padding really removed."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradvalve as gv
from tests import standin
from tests.masks.assertions import all_finite, assert_near_oracle
from tests.waiting import no_waiting

pytestmark = pytest.mark.accelerator
aten, NAN, INF = torch.ops.aten, torch.nan, torch.inf
only_the_stand_in = pytest.mark.skipif(standin.state.mode is None, reason="CUDA has no such kernel")
in_both_modes = pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])


def check(device, make, padded, trimmed, *, is_compiled=False, dtype=torch.float32):
    """`make()` gives a module and tensors. `padded` is their loss on the device, and `trimmed` that on the CPU."""
    with torch.device("cpu"):
        model, *tensors = make()
        exact = copy.deepcopy(model.to(dtype)).double()
        leaves = [x.to(dtype).double().requires_grad_() for x in tensors]
        loss = trimmed(exact, *leaves)
        expected = torch.autograd.grad(loss, [*leaves, *exact.parameters()], materialize_grads=True)
    model, leaves = model.to(device), [x.to(device, dtype).requires_grad_() for x in tensors]
    inputs = [*leaves, *model.parameters()]
    assert not all_finite(torch.autograd.grad(padded(model, *leaves), inputs)), "nothing to repair"
    if is_compiled:
        torch.compiler.reset()
        loss = torch.compile(padded, backend="gradvalve_eager", fullgraph=True)(model, *leaves)
        with no_waiting(device):
            found = torch.autograd.grad(loss, inputs)
    else:
        found = torch.autograd.grad(gv.respect_masks(padded(model, *leaves)), inputs)
    assert_near_oracle(found, expected)


def with_nan(x, *index):
    x[index] = NAN
    return x


@in_both_modes
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", [(4, 3), (4, 2, 3), (4, 1, 2, 3)])
def test_linear_with_padded_rows(shape, has_bias, is_compiled, device):
    check(
        device,
        lambda: (nn.Linear(3, 5, has_bias), with_nan(torch.rand(shape), slice(2, None))),
        lambda layer, x: layer(x.sqrt())[:2].sin().sum(),
        lambda layer, x: layer(x[:2].sqrt()).sin().sum(),
        is_compiled=is_compiled,
    )


@in_both_modes
def test_linear_with_unused_outputs(is_compiled, device):
    check(
        device,
        lambda: (
            nn.Identity(),
            torch.rand(2, 4, 3),
            with_nan(torch.rand(5, 3), 4),
            with_nan(torch.rand(5), 4),
        ),
        lambda _, x, w, b: F.linear(x, w.sqrt(), b.sqrt())[..., :4].sin().sum(),
        lambda _, x, w, b: F.linear(x, w[:4].sqrt(), b[:4].sqrt()).sin().sum(),
        is_compiled=is_compiled,
    )


def test_linear_with_a_vector_as_its_weight(device):
    check(
        device,
        lambda: (nn.Identity(), with_nan(torch.rand(2, 4, 3), 1), torch.rand(3)),
        lambda _, x, w: F.linear(x.sqrt(), w)[0].sin().sum(),
        lambda _, x, w: F.linear(x[0].sqrt(), w).sin().sum(),
    )


@pytest.mark.parametrize("seed", range(25))
def test_linear_leaves_out_exactly_the_unused_terms(seed, device):
    """A random mask, NaNs in random places, and at times a constant factor with zeros, against a sum of terms."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with torch.device("cpu"):
        x, w, kept = torch.rand(2, 2, 3), torch.rand(4, 3), torch.rand(2, 2, 4) < 0.4
        constant, variable = rng.sample([x, w], 2)
        is_constant = rng.random() < 0.5
        constant.mul_(torch.rand(constant.shape) < 0.6 if is_constant else 1)
        variable.view(-1)[rng.randrange(12)] = 0
        constant.view(-1)[rng.randrange(12)] = NAN
        terms = kept[..., None] & ((constant != 0) | (not is_constant)).unsqueeze(-2 if constant is x else 0)
        leaf = variable.double().requires_grad_()
        pair = (constant, leaf) if constant is x else (leaf, constant)
        factors = [y[terms] for y in torch.broadcast_tensors(pair[0][..., None, :], pair[1], terms)[:2]]
        roots = [y.sqrt() for y in factors]
        (expected,) = torch.autograd.grad((roots[0] * roots[1]).sum(), leaf)
    leaf, other = variable.to(device).requires_grad_(), constant.to(device).requires_grad_(not is_constant)
    y = F.linear(*(y.sqrt() for y in ((other, leaf) if constant is x else (leaf, other))))
    (found,) = torch.autograd.grad(gv.respect_masks(y[kept.to(device)].sum()), leaf)
    torch.testing.assert_close(found.cpu(), expected.float(), equal_nan=True)


def lstm_cell(cell, x, h, c):
    return torch.cat(cell(x, (h, c)), 1)


CELLS = {
    "LSTM": (nn.LSTMCell, lstm_cell),
    "LSTM, h alone": (nn.LSTMCell, lambda cell, x, h, c: cell(x, (h, c))[0]),
    "LSTM, c alone": (nn.LSTMCell, lambda cell, x, h, c: cell(x, (h, c))[1]),
    "LSTM, two steps": (nn.LSTMCell, lambda cell, x, h, c: lstm_cell(cell, x, *cell(x, (h, c)))),
    "GRU": (nn.GRUCell, lambda cell, x, h, c: cell(x, h * c)),
}


# torch 2.13 cannot trace a fused cell without a bias.
@pytest.mark.parametrize(("has_bias", "is_compiled"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", CELLS)
def test_cell_with_padded_samples(name, has_bias, is_compiled, device):
    kind, run = CELLS[name]
    check(
        device,
        lambda: (kind(3, 3, has_bias), *(with_nan(torch.rand(5, 3), 2 + i) for i in range(3))),
        lambda cell, *inputs: run(cell, *(x.sqrt() for x in inputs))[:2].sin().sum(),
        lambda cell, *inputs: run(cell, *(x[:2].sqrt() for x in inputs)).sin().sum(),
        is_compiled=is_compiled,
    )


def lstm_units(gates, c):
    i, f, z, o = gates
    new_c = f.sigmoid() * c + i.sigmoid() * z.tanh()
    return o.sigmoid() * new_c.tanh(), new_c


@pytest.mark.parametrize("seed", range(12))
def test_lstm_cell_with_unused_units(seed, device):
    """The gates of an unused unit are NaN, and so is the output gate where only the cell state is used."""
    torch.manual_seed(seed)
    uses_h, uses_c = masks = torch.rand(2, 3, 4, device="cpu") < 0.4
    uses_h[0, 0], uses_h[1, 1] = True, False
    on_device = masks.to(device)

    def make():
        gates, c = torch.rand(3, 4, 4), torch.rand(3, 4)
        gates.transpose(0, 1)[:, ~masks.any(0)] = gates[:, 3][~uses_h] = c[~masks.any(0)] = NAN
        return nn.Identity(), gates, c, torch.rand(4, 4)

    def padded(_, gates, c, bias):
        gates, bias = gates.sqrt().flatten(1), bias.flatten()
        states = aten._thnn_fused_lstm_cell(gates, gates, c.sqrt(), bias, bias)
        return states[0][on_device[0]].sum() + states[1][on_device[1]].sum()

    def trimmed(_, gates, c, bias):
        def gate(n, used):
            return 2 * (gates[:, n][used].sqrt() + bias[n].expand(3, 4)[used])

        h, _ = lstm_units([gate(n, uses_h) for n in range(4)], c[uses_h].sqrt())
        return h.sum() + lstm_units([gate(n, uses_c) for n in (0, 1, 2, 2)], c[uses_c].sqrt())[1].sum()

    check(device, make, padded, trimmed)


@in_both_modes
def test_gru_cell_with_unused_units(is_compiled, device):
    def padded(_, gates, h, bias):
        gates, bias = gates.sqrt().flatten(1), bias.flatten()
        return aten._thnn_fused_gru_cell(gates, gates, h.sqrt(), bias, bias)[0][:, :3].sum()

    def trimmed(_, gates, h, bias):
        r, z, n = (gates[..., :3].sqrt() + bias[:, :3]).unbind(1)
        return torch.lerp((n + (2 * r).sigmoid() * n).tanh(), h[:, :3].sqrt(), (2 * z).sigmoid()).sum()

    def make():
        return nn.Identity(), with_nan(torch.rand(2, 3, 4), ..., 3), torch.rand(2, 4), torch.rand(3, 4)

    check(device, make, padded, trimmed, is_compiled=is_compiled)


def by_library(library, layer, x, *states):
    """On a real GPU the layer itself calls the library's kernel."""
    if standin.state.mode is None:
        y, final = layer(x, states if len(states) == 2 else states[0])
        return y, final[0] if len(states) == 2 else final
    weights = [weight for group in layer.all_weights for weight in group]
    count, both_ways, first = layer.num_layers, layer.bidirectional, layer.batch_first
    if library == "mps":
        return aten._lstm_mps(x, states, weights, True, count, layer.dropout, True, both_ways, first)[:2]
    mode, (h, c) = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode), (*states, None)[:2]
    options = count, first, layer.dropout, True, both_ways, [], None
    if library == "miopen":
        return aten.miopen_rnn(x, weights, 4, h, c, mode, layer.hidden_size, *options)[:2]
    return aten._cudnn_rnn(x, weights, 4, None, h, c, mode, layer.hidden_size, 0, *options)[:2]


LAYERS = [("cudnn", kind) for kind in (nn.LSTM, nn.GRU, nn.RNN)]
LAYERS += [pytest.param(library, nn.LSTM, marks=only_the_stand_in) for library in ("miopen", "mps")]


@pytest.mark.parametrize(("library", "kind"), LAYERS)
@pytest.mark.parametrize("seed", range(8))
def test_recurrent_layer_with_padded_steps(library, kind, seed, device):
    rng = random.Random(seed)
    first, both_ways, count = bool(seed % 2), seed % 4 == 2, rng.randint(1, 2)
    lengths = [4, 0, *(rng.choice([0, 4] if both_ways else [1, 2, 3]) for _ in range(2))]

    def make():
        x, states = torch.rand(4, 4, 2), torch.rand(1 + (kind is nn.LSTM), count * (1 + both_ways), 4, 3)
        for sample, length in enumerate(lengths):
            x[length:, sample] = NAN
        layer = kind(2, 3, count, batch_first=first, bidirectional=both_ways)
        return layer, x, *with_nan(states, ..., 1, slice(None))

    def padded(layer, x, *states):
        x = x.sqrt().transpose(0, 1) if first else x.sqrt()
        y, h = by_library(library, layer, x, *(state.sqrt() for state in states))
        y = y if first else y.transpose(0, 1)
        return h[:, 0].sum() + sum(y[sample, :length].sin().sum() for sample, length in enumerate(lengths))

    def trimmed(layer, x, *states):
        loss = 0
        for sample, length in enumerate(lengths):
            if length:
                start = tuple(state[:, sample].sqrt() for state in states)
                y, h = layer(x[:length, sample].sqrt(), start if kind is nn.LSTM else start[0])
                loss += y.sin().sum() + (sample == 0) * (h[0] if kind is nn.LSTM else h).sum()
        return loss

    check(device, make, padded, trimmed)


@pytest.mark.parametrize(("library", "kind"), LAYERS)
def test_dropout_between_recurrent_layers_warns(library, kind):
    """The NaN is in the weights' gradients alone, which the kernel returns as a list."""
    layer, x = kind(2, 3, 2, dropout=0.5), with_nan(torch.rand(4, 2, 2), 3)
    y, _ = by_library(library, layer, x, *torch.zeros(1 + (kind is nn.LSTM), 2, 2, 3))
    with pytest.warns(RuntimeWarning, match="rnn_backward|lstm_mps_backward"):
        assert not all_finite(torch.autograd.grad(gv.respect_masks(y[:3].sum()), list(layer.parameters())))


@pytest.mark.parametrize(("library", "kind"), LAYERS)
def test_one_direction_of_two_warns(library, kind):
    layer, x = kind(2, 3, bidirectional=True), with_nan(torch.rand(4, 2, 2), 3)
    y, _ = by_library(library, layer, x, *torch.zeros(1 + (kind is nn.LSTM), 2, 2, 3))
    with pytest.warns(RuntimeWarning, match="rnn_backward|lstm_mps_backward"):
        assert not all_finite(torch.autograd.grad(gv.respect_masks(y[:3, :, :3].sum()), layer.weight_ih_l0))


@in_both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_affine", [False, True])
@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_rms_norm_with_padded_rows(shape, is_affine, dtype, is_compiled, device):
    check(
        device,
        lambda: (nn.RMSNorm(shape, 1e-5, is_affine), with_nan(torch.rand(3, 3, 4) + 0.5, 2)),
        lambda norm, x: norm(x.sqrt())[:2].sin().sum(),
        lambda norm, x: norm(x[:2].sqrt()).sin().sum(),
        is_compiled=is_compiled,
        dtype=dtype,
    )


@in_both_modes
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(
    "kernel", [torch.cudnn_batch_norm, pytest.param(torch.miopen_batch_norm, marks=only_the_stand_in)]
)
def test_batch_norm_with_an_unused_channel_or_sample(kernel, is_training, is_compiled, device):
    samples = 4 if is_training else 3

    def normalised(function, x, weight, bias):
        running = torch.zeros_like(bias), torch.ones_like(bias)
        return function(x.sqrt(), weight.sqrt(), bias, *running, is_training, 0.1, 1e-5)[0]

    check(
        device,
        lambda: (
            nn.Identity(),
            with_nan(torch.rand(4, 3, 2, 2), 3, slice(2 * is_training, 3)),
            *torch.rand(2, 3),
        ),
        lambda _, *inputs: normalised(kernel, *inputs)[:samples, :2].sin().sum(),
        lambda _, x, w, b: normalised(torch.native_batch_norm, x[:samples, :2], w[:2], b[:2]).sin().sum(),
        is_compiled=is_compiled,
    )


def test_a_dropped_sample_is_still_in_a_batch_norms_statistics():
    x, weight, bias = with_nan(torch.rand(4, 3, 2), 3, 0), *torch.rand(2, 3, requires_grad=True)
    y = torch.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]
    assert torch.autograd.grad(gv.respect_masks(y[:3].sum()), weight)[0].isnan().tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 4), lambda: nn.BatchNorm1d(4).eval()])
def test_other_norms_in_16_bits(norm, device):
    check(
        device,
        lambda: (norm(), with_nan(torch.rand(3, 4, 5) + 0.5, 2)),
        lambda norm, x: norm(x.sqrt())[:2].sin().sum(),
        lambda norm, x: norm(x[:2].sqrt()).sin().sum(),
        dtype=torch.float16,
    )


@in_both_modes
def test_cudnn_grid_sampler_with_padded_points_and_samples(is_compiled, device):
    def make():
        return nn.Identity(), with_nan(torch.rand(2, 2, 3, 3), 1), with_nan(torch.rand(2, 2, 3, 2), 0, 1)

    check(
        device,
        make,
        lambda _, image, grid: torch.cudnn_grid_sampler(image.sqrt(), grid.sqrt())[0, :, 0].sum(),
        lambda _, image, grid: F.grid_sample(image[:1].sqrt(), grid[:1, :1].sqrt(), align_corners=True).sum(),
        is_compiled=is_compiled,
    )


def cudnn_ctc(log_probs):
    targets = torch.tensor([1, 2, 2, 1], dtype=torch.int32, device="cpu")
    return aten._cudnn_ctc_loss(log_probs, targets, [4, 4], [2, 2], 0, True, False)[0]


def test_cudnn_ctc_with_a_padded_sample(device):
    check(
        device,
        lambda: (nn.Identity(), with_nan(torch.rand(4, 2, 4), slice(None), 1)),
        lambda _, x: cudnn_ctc(x.sqrt().log_softmax(-1))[0],
        lambda _, x: F.ctc_loss(
            x[:, 0].sqrt().log_softmax(-1), torch.tensor([1, 2]), [4], [2], reduction="sum"
        ),
    )


def test_cudnn_ctc_warns_of_a_banned_token():
    x = torch.tensor([1.0, 2, 3, 0]).repeat(4, 2, 1).requires_grad_()
    loss = cudnn_ctc(x.sqrt().log_softmax(-1) + torch.tensor([0, 0, 0, -INF])).sum()
    with pytest.warns(RuntimeWarning, match="CudnnCtcLoss"):
        assert not all_finite(torch.autograd.grad(gv.respect_masks(loss), x))


@in_both_modes
def test_max_pooling_drops_the_losers(is_compiled, device):
    check(
        device,
        lambda: (nn.Identity(), torch.tensor([[[[0.0, 4, 9, 0], [1, 0, 0, 1]]]])),
        lambda _, x: F.max_pool2d(x.sqrt(), 2).sum(),
        lambda _, x: x[0, 0, 0, 1:3].sqrt().sum(),
        is_compiled=is_compiled,
    )


def test_dropout_drops_an_infinite_slope_on_either_side():
    x = torch.ones(64, requires_grad=True)
    y = F.dropout((x - 1).sqrt() + 2)
    assert torch.equal(torch.autograd.grad(gv.respect_masks(y.sum()), x)[0], torch.where(y > 0, INF, 0))
    y = F.dropout(2 * x).sqrt()
    assert torch.equal(torch.autograd.grad(gv.respect_masks(y.sum()), x)[0], y / 2)


@in_both_modes
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_unbind_with_an_unused_piece(shape, is_compiled, device):
    check(
        device,
        lambda: (nn.Identity(), with_nan(torch.rand(shape), 1)),
        lambda _, x: sum(x.sqrt().unbind()[::2]).sum(),
        lambda _, x: x[::2].sqrt().sum(),
        is_compiled=is_compiled,
    )


@pytest.mark.parametrize(("library", "kind"), LAYERS)
def test_an_unused_upper_layer_warns(library, kind):
    h = torch.tensor([1.0, 0.0]).view(2, 1, 1).repeat(1, 1, 3).requires_grad_()
    states = [h.sqrt(), torch.zeros(2, 1, 3)][: 1 + (kind is nn.LSTM)]
    _, last = by_library(library, kind(2, 3, 2), torch.ones(4, 1, 2), *states)
    with pytest.warns(RuntimeWarning, match="rnn_backward|lstm_mps_backward"):
        assert not all_finite(torch.autograd.grad(gv.respect_masks(last[0].sum()), h))


CROSSINGS = {
    "to the CPU": lambda w, device: w.to(device).sqrt().cpu()[:2],
    "to the device": lambda w, device: w.sqrt().to(device)[:2],
    "by a copy": lambda w, device: torch.empty(3).copy_(w.sqrt())[:2],
    "as a number": lambda w, device: torch.cat([x * torch.ones(1) for x in w.sqrt()])[:2],
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_a_mask_crosses_between_devices(name, device):
    w = torch.tensor([1.0, 4.0, 0.0], device="cpu", requires_grad=True)
    assert torch.autograd.grad(gv.respect_masks(CROSSINGS[name](w, device).sum()), w)[0].tolist() == [
        0.5,
        0.25,
        0,
    ]


def test_two_backward_threads_in_one_pass():
    towers = [nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(64, 64), nn.Tanh()))) for _ in range(2)]
    x, weights = with_nan(torch.randn(256, 64), 255), [w for tower in towers for w in tower.parameters()]
    for _ in range(10):
        on_cpu = towers[0](x)[:-1].cpu().abs().sum(1).abs().cumsum(0).abs().sum()
        on_device = towers[1](x.clone())[:-1].abs().sum().cpu()
        assert all_finite(torch.autograd.grad(gv.respect_masks(on_cpu + on_device), weights))
