"""The C++ kernel on odd sizes, every instruction set and every arrangement of threads."""

import concurrent.futures
import math
import mmap
import os
import subprocess
import sys
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradvalve as gv
from gradvalve import kernels
from gradvalve.kernels.cpu import buffers, library, recurrent
from gradvalve.kernels.recurrent import Scan, Weights

from . import oracle
from .cases import KINDS, Case, assert_same, make, threads

pytestmark = pytest.mark.cpu_only
INSTRUCTION_SETS = getattr(library.load(), "instruction_sets", ["baseline"])


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request):
    with kernels.forced("cpu", isa=request.param):
        yield


def check(kind, inputs, hidden, dim=-1, case=(), **options):
    rules = {"gate_grad": gv.ClipValue(0.3), "state_grad": gv.ClipNorm(1, dim=dim), "record": True}
    layer = make(kind, inputs, hidden, **rules, **options)
    case = Case(layer, **dict(case))
    expected, directions = oracle.run(layer, case, oracle.clip_value(-0.3, 0.3), oracle.clip_norm(1, dim=dim))
    assert_same(case.run(layer), expected)
    norms = torch.stack([directions[0].seen[t][1][0].norm() for t in range(len(case.x))])
    torch.testing.assert_close(layer.trace.state_norm[0], norms, rtol=1e-4, atol=1e-6)
    with torch.no_grad():
        assert_same({"output": case.forward(layer, case.x, case.state)[0]}, {"output": expected["output"]})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["peephole", "GRU", "tanh"])
@pytest.mark.parametrize(
    ("hidden", "batch", "steps"), [(1, 1, 1), (1, 7, 3), (17, 0, 2), (17, 1, 5), (650, 1, 1)]
)
def test_odd_sizes(isa, kind, hidden, batch, steps, dtype):
    check(kind, 3, hidden, case={"steps": steps, "batch": batch}, dtype=dtype)


@pytest.mark.parametrize(
    ("inputs", "hidden", "steps", "batch"),
    [(460, 120, 3, 5), (2, 4, 450, 1), (5, 9, 2, 700), (3, 33, 25, 31)],
)
def test_sizes_beyond_one_block_or_chunk(isa, inputs, hidden, steps, batch):
    check("projected", inputs, hidden, case={"steps": steps, "batch": batch})


@pytest.mark.parametrize("grid", [(2, 1), (1, 2), (3, 1), (2, 3)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [pytest.param(None, marks=pytest.mark.heavy), -1])
def test_every_arrangement_of_threads(monkeypatch, grid, kind, dim):
    monkeypatch.setattr(recurrent, "_grid", lambda threads, *sizes: grid if threads > 1 else (1, 1))
    with kernels.forced("cpu"), threads(2):
        check(kind, 3, 19, dim, {"lengths": [1, 9, 4, 4, 7]}, bidirectional=True)


@pytest.mark.parametrize("grid", [(2, 1), (2, 2)])
def test_threads_agree_across_chunks(monkeypatch, grid):
    monkeypatch.setattr(recurrent, "_grid", lambda threads, *sizes: grid if threads > 1 else (1, 1))
    with kernels.forced("cpu"), threads(2):
        check("projected", 3, 7, None, {"lengths": list(range(1, 46))}, bidirectional=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["projected", "GRU", "relu"])
def test_resets_on_every_instruction_set(isa, kind, dtype):
    for case in ({"lengths": [1, 5, 3, 3]}, {"steps": 2, "batch": 0}):
        check(kind, 3, 17, case=case | {"resets": 0.4}, bidirectional=True, dtype=dtype)


@pytest.mark.parametrize("grid", [(2, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize("kind", ["projected", "GRU"])
@pytest.mark.parametrize("copies", [1, pytest.param(35, marks=pytest.mark.heavy)])
def test_resets_in_every_arrangement_of_threads(monkeypatch, grid, kind, copies):
    """With 35 copies of the batch, the steps span several chunks."""
    monkeypatch.setattr(recurrent, "_grid", lambda threads, *sizes: grid if threads > 1 else (1, 1))
    with kernels.forced("cpu"), threads(2):
        check(kind, 3, 19, None, {"lengths": [1, 2, 4, 4, 7] * copies, "resets": 0.3}, bidirectional=True)


@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from(INSTRUCTION_SETS),
    st.integers(1, 70),
    st.integers(4, 140),
    st.lists(st.integers(1, 5), min_size=1, max_size=20),
    st.booleans(),
)
def test_random_sizes(kind, isa, inputs, hidden, lengths, bias):
    torch.manual_seed(0)
    with kernels.forced("cpu", isa=isa), threads(2):
        check(kind, inputs, hidden, case={"lengths": lengths}, bias=bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_are_accurate_from_tiny_to_infinite(isa, dtype):
    sizes = torch.cat(
        [torch.logspace(-30, 30, 601), torch.linspace(0, 40, 4001), torch.tensor([math.inf, math.nan])]
    )
    x = torch.cat([sizes, -sizes]).to(dtype)[:, None]
    one, zero = torch.ones(1, 1, dtype=dtype), torch.zeros_like(x)
    tanh = recurrent.forward(Scan("RNN_TANH", 1), [x, zero, *Weights(one, 0 * one)], False)[0][0]
    # With a candidate of 0 and a state of 1, a GRU returns its update gate.
    weights = Weights(torch.tensor([[1.0], [1.0], [0.0]], dtype=dtype), torch.zeros(3, 1, dtype=dtype))
    sigmoid = recurrent.forward(Scan("GRU", 1), [x.clamp(-1e38, 1e38), zero + 1, *weights], False)[0][0]
    close = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 4 * torch.finfo(dtype).tiny, "equal_nan": True}
    torch.testing.assert_close(tanh.double(), x.double().tanh(), **close)
    torch.testing.assert_close(sigmoid.double(), x.double().sigmoid(), **close)


@pytest.mark.parametrize(
    "frozen", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "weight_hr_l0", "weight_peephole_l0"]
)
def test_a_frozen_weight_changes_no_other_gradient(frozen):
    layer = make("projected", gate_grad=gv.ClipValue(0.1))
    case = Case(layer)
    expected = case.run(layer)
    getattr(layer, frozen).requires_grad_(False)
    torch.autograd.backward(case.forward(layer, case.x, case.state), [case.grad_output, *case.grad_state])
    for name, parameter in layer.named_parameters():
        assert parameter.grad is None if name == frozen else torch.equal(parameter.grad, expected[name])


@pytest.mark.parametrize("callers_flush", [False, True])
def test_denormals_are_flushed_inside_and_the_callers_mode_is_kept(isa, callers_flush):
    layer = gv.nn.RNN(1, 300, bias=False, gate_grad=gv.ClipValue(1e9))
    layer.weight_hh_l0.data.copy_(0.5 * torch.eye(300))
    x = torch.zeros(140, 8, 1, requires_grad=True)
    tiny = torch.full((1 << 17,), 1e-30)
    try:
        callers_flush = torch.set_flush_denormal(callers_flush) and callers_flush
        with threads(2):
            layer(x)[1].sum().backward()
            survivors = (tiny * 1e-10).view(torch.int32).bool()
    finally:
        torch.set_flush_denormal(False)
    assert not survivors[0] if callers_flush else survivors.all()
    assert x.grad[-100].all()
    assert not x.grad[:10].any()


def test_inference_saves_nothing(monkeypatch):
    sizes, take = [], buffers.take
    monkeypatch.setattr(buffers, "take", lambda size: sizes.append(size) or take(size))
    with kernels.forced("cpu"), threads(1), torch.no_grad():
        output, _ = gv.nn.LSTM(4, 32, gate_grad=gv.each(torch.tanh))(torch.ones(3000, 4, 4))
    assert 0 < sum(sizes) < output.nbytes / 4


def test_a_buffer_is_lent_again_only_after_its_last_view_has_died(monkeypatch):
    monkeypatch.setattr(buffers, "_kept", type(buffers._kept)())
    first = buffers.borrow((1 << 20,), torch.float32)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = buffers.borrow((1 << 20,), torch.float32)
    assert second.data_ptr() != address
    del view
    assert buffers.borrow((1 << 19, 2), torch.float32).data_ptr() == address
    monkeypatch.setattr(buffers, "_MOST_KEPT_BYTES", 5 << 20)
    second.fill_(7)
    buffers.borrow((1 << 20,), torch.float32).fill_(8)
    assert [one.block.nbytes for one in buffers._kept] == [4 << 20] and (second == 7).all()


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has transparent huge pages")
@pytest.mark.parametrize("size", [2 << 20, (4 << 20) + 4, 9_000_000])
def test_huge_pages_are_asked_for_inside_the_tensor_alone(monkeypatch, size):
    asked, page = [], 2 << 20
    libc = types.SimpleNamespace(madvise=lambda first, count, _: asked.append((first.value, count.value)))
    monkeypatch.setattr(buffers, "_libc", lambda: libc)
    start = buffers.empty((size // 4,), torch.float32).data_ptr()
    ((first, count),) = asked
    inside = [
        at for at in range(start // page * page, start + size, page) if start <= at <= start + size - page
    ]
    assert list(range(first, first + count, page)) == inside


def test_python_threads_may_share_a_layer():
    layer = make("LSTM", 8, 64, gate_grad=gv.ClipValue(0.1))
    cases = [Case(layer, steps=40, batch=9) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for case, found in zip(cases, list(pool.map(lambda case: case.run(layer), cases)), strict=True):
            assert_same(found, case.run(layer))


@pytest.mark.parametrize(
    "name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0", "weight_hr_l0", "weight_peephole_l0"]
)
@pytest.mark.parametrize(
    "damage", [lambda w: w[:-1], lambda w: w[..., :-1], lambda w: w[None], lambda w: w.float()]
)
def test_a_weight_of_the_wrong_shape_or_dtype_is_an_error(name, damage):
    layer = make("projected")
    case = Case(layer)
    getattr(layer, name).data = damage(getattr(layer, name).data)
    with kernels.forced("cpu"), pytest.raises((RuntimeError, ValueError)):
        case.run(layer)


def test_a_weight_whose_memory_was_freed_is_an_error():
    layer = make("GRU")
    layer.weight_hh_l0.data.untyped_storage().resize_(0)
    with kernels.forced("cpu"), pytest.raises(RuntimeError, match="weight_hh"):
        layer(torch.ones(2, 4, dtype=torch.float64))


@pytest.mark.heavy
def test_fewer_threads_than_were_asked_for():
    script = (
        "import torch, gradvalve as gv; torch.set_num_threads(4); x = torch.randn(5, 32, 8)\n"
        "ours = gv.nn.GRU(8, 64); theirs = torch.nn.GRU(8, 64); theirs.load_state_dict(ours.state_dict())\n"
        "grads = [torch.autograd.grad(m(x)[0].sum(), list(m.parameters())) for m in (ours, theirs)]\n"
        "torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)"
    )
    subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "OMP_THREAD_LIMIT": "1"}, check=True, timeout=120
    )
