"""`reset`, against the loop written by hand and against running each episode on its own."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

import gradvalve as gv
from gradvalve import kernels

from . import oracle
from .cases import KINDS, Case, assert_close, assert_same, make, pack, widest

KERNELS = ["cpu", "foreach", "reference"]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, indirect=True)
main_kinds = pytest.mark.parametrize("kind", ["projected", "GRU"])
kinds, seeds = st.sampled_from(list(KINDS)), st.integers(0, 999)
shares = st.sampled_from([0.3, 0.6, 0, 1])
batches = st.sampled_from([{}, {"steps": 1}]) | st.fixed_dictionaries(
    {"lengths": st.lists(st.integers(1, 5), min_size=1, max_size=4)}
)


class EpisodeByEpisode(Case):
    """Runs the layer once for each episode, without `reset`."""

    def __init__(self, case):
        vars(self).update(vars(case))

    def forward(self, layer, x, state):
        is_reverse = (torch.arange(len(state[0])) % (1 + layer.bidirectional) == 1)[:, None]
        outputs, lasts = [], []
        for i, length in enumerate(self.lengths or [len(x)] * x.shape[1]):
            flags = self.reset[:length, i].tolist()
            bounds, runs = [0, *(t for t in range(1, length) if flags[t]), length], []
            for start, end in itertools.pairwise(bounds):
                is_given = torch.where(is_reverse, end == length, start == 0 and not flags[0])
                first = [part[:, i] * is_given for part in state]
                output, last = layer(x[start:end, i], tuple(first) if len(first) == 2 else first[0])
                runs.append((output, last if len(first) == 2 else [last]))
            padding = x.new_zeros(len(x) - length, output.shape[1])
            outputs.append(torch.cat([*(run[0] for run in runs), padding]))
            lasts.append(
                [torch.where(is_reverse, a, b) for a, b in zip(runs[0][1], runs[-1][1], strict=True)]
            )
        return [torch.stack(parts, 1) for parts in (outputs, *zip(*lasts, strict=True))]


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=12)
@given(kinds, batches, shares, st.booleans(), st.sampled_from([None, -1]), seeds)
def test_values_gradients_and_trace_are_those_of_the_loop(kernel, kind, batch, share, both_ways, dim, seed):
    torch.manual_seed(seed)
    rules = {"gate_grad": gv.ClipValue(0.3), "state_grad": gv.ClipNorm(0.2, dim=dim), "record": True}
    layer = make(kind, num_layers=1 + seed % 2, bidirectional=both_ways, **rules)
    case = Case(layer, resets=share, **batch)
    clips = oracle.clip_value(-0.3, 0.3), oracle.clip_norm(0.2, dim=dim)
    expected, directions = oracle.run(layer, case, *clips)
    with kernels.forced(kernel):
        assert_same(case.run(layer), expected)
    norms = [torch.stack([one.seen[t][1][0].norm() for t in range(len(case.x))]) for one in directions]
    assert_close(layer.trace.state_norm, torch.stack(norms), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(max_examples=10)
@given(kinds, batches, shares, st.booleans(), st.booleans(), seeds)
def test_it_is_each_episode_run_on_its_own(kernel, kind, batch, share, both_ways, clips, seed):
    torch.manual_seed(seed)
    rules = {"gate_grad": gv.ClipValue(0.3), "state_grad": gv.ClipNorm(0.2, dim=-1)} if clips else {}
    layer = make(kind, num_layers=1 + seed % 2, bidirectional=both_ways, **rules)
    case = Case(layer, resets=share, **batch)
    expected = EpisodeByEpisode(case).run(layer)
    with kernels.forced(kernel):
        assert_same(case.run(layer), expected)


@pytest.mark.heavy
@every_kernel
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [None, [3, 9, 1, 9, 6]])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_every_cell_on_every_kernel(kernel, kind, lengths):
    layer = make(kind, num_layers=2, bidirectional=True, state_grad=gv.ClipNorm(0.2, dim=-1))
    case = Case(layer, lengths=lengths, resets=0.3)
    found = case.run(layer)
    assert_same(found, oracle.run(layer, case, state_rule=oracle.clip_norm(0.2, dim=-1))[0])
    assert_same(found, EpisodeByEpisode(case).run(layer))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_with_and_without_fused_cells(cells, kind):
    layer = make(kind, bidirectional=True)
    case = Case(layer, lengths=[2, 5, 4], resets=0.4)
    assert_same(case.run(layer), oracle.run(layer, case)[0])


@every_kernel
@pytest.mark.parametrize("kind", ["projected", "GRU", "relu"])
@pytest.mark.parametrize("fill", [math.nan, math.inf])
def test_nothing_non_finite_crosses_a_reset(kernel, kind, fill):
    layer = make(kind, num_layers=2, bidirectional=True, state_grad=gv.ClipNorm(0.2, dim=-1))
    case = Case(layer, resets=0)
    case.reset[::2] = True
    expected = case.run(layer)
    case.x[2:4] = case.grad_output[2:4] = fill
    for part in case.state:
        part[::2] = fill  # The forward direction's.
    found = case.run(layer)
    for results in (found, expected):
        for name in list(results):
            if name in ("output", "grad x"):
                results[name] = torch.cat([results[name][:2], results[name][4:]])
            elif name.startswith(("weight", "bias")):
                del results[name]
    assert_same(found, expected)
    assert not found["grad h"][::2].any()


@every_kernel
def test_the_state_rule_acts_before_the_gradient_is_dropped(kernel):
    layer = make("GRU", state_grad=gv.ClipValue(0.5, 1))
    case = Case(layer, resets=0.4)
    case.reset[0] = torch.tensor([True, False, True])
    found = case.run(layer)
    assert_same(found, oracle.run(layer, case, state_rule=oracle.clip_value(0.5, 1))[0])
    assert found["grad h"][0].any(1).tolist() == [False, True, False]
    assert layer.state_grad.stats.calls == 6


def test_a_rule_that_is_a_function():
    layer = make("LSTM", state_grad=gv.each(torch.tanh))
    case = Case(layer, resets=0.4)
    expected = oracle.run(layer, case, state_rule=lambda *parts: [part.tanh() for part in parts])[0]
    assert_same(case.run(layer), expected)


@pytest.mark.cpu_only
def test_the_whole_sequence_is_one_native_call(native_calls):
    layer = make("LSTM")
    Case(layer, resets=0.5).run(layer)
    assert native_calls == ["forward", "backward"]


@pytest.mark.parametrize("kind", ["LSTM", "peephole", "GRU"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_layouts_and_one_step_at_a_time(kind, batch_first):
    layer = make(kind, num_layers=2, batch_first=batch_first, gate_grad=gv.ClipValue(1))
    case = Case(layer, resets=0.4)
    case.state = [torch.zeros_like(part) for part in case.state]
    expected, time = oracle.run(layer, case)[0]["output"], int(batch_first)
    x, reset = case.x.transpose(0, time), case.reset.transpose(0, time)
    assert_close(layer(x, reset=reset)[0].transpose(0, time), expected)
    assert_close(layer(case.x[:, 1], reset=case.reset[:, 1])[0], expected[:, 1])
    state = alone = None
    with torch.inference_mode():
        for t in range(6):
            output, state = layer(x.narrow(time, t, 1), state, reset=reset.narrow(time, t, 1))
            assert_close(output.squeeze(time), expected[t])
            output, alone = layer(case.x[t : t + 1, 1], alone, reset=case.reset[t : t + 1, 1])
            assert_close(output[0], expected[t, 1])


@every_kernel
def test_the_flags_may_be_refilled_before_backward(kernel):
    layer = make("GRU")
    case = Case(layer, resets=0.4)
    expected = oracle.run(layer, case)[0]["grad x"]
    results = case.forward(layer, case.x.requires_grad_(), case.state)
    case.reset.fill_(True)
    torch.autograd.backward(results, [case.grad_output, *case.grad_state])
    assert_close(case.x.grad, expected)


@every_kernel
def test_dropout_acts_between_the_layers(kernel):
    layer = make("LSTM", num_layers=2, dropout=1.0)
    case = Case(layer, resets=0.4)
    assert_same(case.run(layer), EpisodeByEpisode(case).run(layer))


@main_kinds
def test_autocast(kind, device):
    layer = make(kind, dtype=torch.float32, gate_grad=gv.ClipValue(1))
    case = Case(layer, resets=0.4)
    with torch.autocast(device.type, torch.bfloat16):
        dtype, found = layer(case.x)[0].dtype, case.run(layer)
        assert layer(case.x, reset=case.reset)[0].dtype == dtype
    assert_same(found, oracle.run(layer, case, oracle.clip_value(-1, 1))[0], 2e-2)


def flags(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.bool, **options})


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize(
    ("reset", "error", "message"),
    [
        (
            lambda t: flags(3, t),
            ValueError,
            r"shape \(3, \d\), but .* \(\d, 3, 4\) needs \(\d, 3\).*reset\.T",
        ),
        (lambda t: flags(t, 3, 1), ValueError, r"\(time, batch\)\. Write reset=reset\.reshape\(\d, 3\)"),
        (lambda t: flags(t, 2), ValueError, r"torch\.zeros\(\(\d, 3\), dtype=torch\.bool\)"),
        (lambda t: flags(t, 3).float(), TypeError, r"torch\.float32, but .* torch\.bool.*reset\.bool\(\)"),
        (lambda t: flags(t, 3, device="meta"), ValueError, r"on meta, but the input is on \w+.*reset\.to\("),
        (lambda t: [[False] * 3] * t, TypeError, r"not list\. Write reset=torch\.as_tensor"),
        (lambda t: pack([flags(t)] * 3), TypeError, "Pack both or neither"),
    ],
)
def test_a_reset_that_does_not_fit_is_refused(steps, reset, error, message):
    with torch.no_grad(), pytest.raises(error, match=message):
        make("GRU")(torch.zeros(steps, 3, 4, dtype=widest()), reset=reset(steps))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (None, "is a Tensor"),
        ([2, 4, 2], r"shape \(8,\), but the input needs \(7,\)"),
        ([2, 3, 2], r"batch_sizes=tensor\(\[3, 3, 1\].*but the input has batch_sizes=tensor\(\[3, 2, 1, 1\]"),
        ([4, 2, 1], "sorted_indices=None, but"),
        pytest.param([1, 4, 2], r"sorted_indices=tensor\(\[1, 2, 0\]\), but", marks=pytest.mark.cpu_only),
    ],
)
def test_a_reset_that_is_packed_otherwise_is_refused(lengths, message):
    x = pack_padded_sequence(torch.zeros(4, 3, 4, dtype=widest()), [2, 4, 1], enforce_sorted=False)
    reset = flags(4, 3)
    if lengths:
        reset = pack_padded_sequence(reset, lengths, enforce_sorted=lengths == [4, 2, 1])
    with pytest.raises((TypeError, ValueError), match=message + ".*reset=pack_padded_sequence"):
        make("GRU")(x, reset=reset)
