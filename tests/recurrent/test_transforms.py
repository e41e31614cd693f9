"""Second passes, higher derivatives, torch.func, checkpointing, dispatch modes and tracers."""

import io
import os
import subprocess
import sys

import pytest
import torch
from torch.func import functional_call, grad, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradvalve as gv

from . import oracle
from .cases import KINDS, Case, assert_same, make, pack, widest

GATE_CLIP, STATE_CLIP = oracle.clip_value(-0.1, 0.1), oracle.clip_norm(0.3, dim=-1)
main_kinds = pytest.mark.parametrize("kind", ["projected", "GRU"])


def clipped(kind, **options):
    return make(kind, gate_grad=gv.ClipValue(0.1), state_grad=gv.ClipNorm(0.3, dim=-1), **options)


def assert_clipped(layer, case=None, **options):
    case = case or Case(layer)
    assert_same(case.run(layer, **options), oracle.run(layer, case, GATE_CLIP, STATE_CLIP)[0])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(str(operation))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", KINDS)
def test_backward_twice_gives_the_same_answer(kernel, kind):
    layer = clipped(kind)
    loss = layer(Case(layer).x)[0].square().sum()
    first, second = (torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_create_graph_clips_the_same(kernel, kind):
    assert_clipped(clipped(kind), create_graph=True)


@main_kinds
@pytest.mark.needs("float64")
def test_second_derivatives_are_exact_while_no_rule_acts(kernel, kind):
    layer = make(kind, 2, 4, gate_grad=gv.ClipValue(1e6), state_grad=gv.ClipNorm(1e6))
    names, values = zip(*layer.named_parameters(), strict=True)
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)

    def call(x, *values):
        return functional_call(layer, dict(zip(names, values, strict=True)), x)[0]

    assert torch.autograd.gradgradcheck(call, (x, *values), fast_mode=True)
    assert torch.autograd.gradcheck(call, (x, *values), fast_mode=True, check_forward_ad=True)


@main_kinds
def test_batched_gradients(kind):
    layer = make(kind, gate_grad=gv.ClipValue(1e6))
    x = Case(layer).x
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: layer(x)[0][-1], x, vectorize=v) for v in (True, False)
    ]
    torch.testing.assert_close(*jacobians)


def test_create_graph_through_a_layer_that_feeds_itself(kernel):
    ours, theirs = make("GRU", 5, gate_grad=gv.ClipValue(1e6)), torch.nn.GRU(5, 5, dtype=widest())
    theirs.load_state_dict(ours.state_dict())
    x, penalties = Case(ours).x, []
    for layer in (ours, theirs):
        with torch.backends.cudnn.flags(enabled=False):
            (first,) = torch.autograd.grad(
                layer(*layer(x))[0].sin().sum(), layer.weight_hh_l0, create_graph=True
            )
        penalties.append(torch.autograd.grad(first.square().sum(), list(layer.parameters())))
    torch.testing.assert_close(*penalties)


def per_sample_gradients(layer):
    def loss(weights, x):
        return functional_call(layer, weights, x)[0].sum()

    return lambda x: vmap(grad(loss), (None, 1))(dict(layer.named_parameters()), x)


@main_kinds
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_per_sample_gradients_match_a_loop(kind, compiled):
    layer = clipped(kind)
    x, function = Case(layer, steps=3).x, per_sample_gradients(layer)
    found = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(x)
    for sample in range(3):
        expected = torch.autograd.grad(layer(x[:, sample])[0].sum(), list(layer.parameters()))
        torch.testing.assert_close([value[sample] for value in found.values()], list(expected))


def test_jvp_is_not_clipped():
    # On a GPU, nn.GRU has no forward mode.
    ours, theirs = clipped("GRU"), torch.nn.GRU(4, 5, dtype=widest(), device="cpu")
    theirs.load_state_dict(ours.state_dict())
    x = Case(ours).x
    found, expected = (jvp(layer, (y,), (10 * y,)) for layer, y in ((ours, x), (theirs, x.cpu())))
    torch.testing.assert_close(found, expected, check_device=False)


def test_recording_under_torch_func_is_refused():
    layer = clipped("GRU", record=True)
    with pytest.raises(RuntimeError, match="cannot record"):
        per_sample_gradients(layer)(Case(layer).x)


@main_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kernel, kind, reentrant):
    layer = clipped(kind)
    x = Case(layer).x.requires_grad_()
    expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(layer.weight_hh_l0.grad, expected)


@main_kinds
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_dispatch_mode_sees_the_backward_pass_as_pytorch_operations(kind, checkpointed):
    layer, mode = clipped(kind), Operations()
    call = (lambda *arguments: checkpoint(layer, *arguments, use_reentrant=False)) if checkpointed else layer
    assert_clipped(layer, call=call, during_backward=lambda: mode)
    assert "aten.tanh_backward.default" in mode.names


@main_kinds
def test_a_dispatch_mode_around_both_passes(kind):
    layer = clipped(kind, record=True)
    with Operations():
        assert_clipped(layer)
    assert layer.gate_grad.stats.calls == 6
    assert layer.trace.gate_norm.all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has dropped TorchScript")
def test_jit_trace_takes_a_plain_layer_and_refuses_a_clipped_one():
    layer = make("GRU")
    x = Case(layer).x
    torch.testing.assert_close(torch.jit.trace(layer, x[:2])(x), layer(x))
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.trace(clipped("GRU"), x)


@pytest.fixture
def graphs():
    """A backend for torch.compile, and the sizes of the forward and backward graphs that it was given."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def note(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return make_boxed_func(graph)

    sizes = []
    torch.compiler.reset()
    return aot_autograd(fw_compiler=note), sizes


@main_kinds
def test_compiled_code_is_not_unrolled_and_counts(kernel, kind, graphs):
    backend, sizes = graphs
    layer = clipped(kind, record=True)
    case = Case(layer, steps=100)
    assert_clipped(layer, case, call=torch.compile(layer, fullgraph=True, backend=backend))
    assert max(sizes) < 60
    assert layer.gate_grad.stats.calls == 100
    trace = layer.trace
    case.run(layer)
    torch.testing.assert_close(trace, layer.trace)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["LSTM", "projected", "GRU", "relu"])
def test_inductor_does_not_recompile_for_a_limit_a_scale_or_a_length(kind):
    torch.compiler.reset()
    limit = torch.tensor(1.0, dtype=widest())
    rules = {"gate_grad": gv.ClipValue(limit), "state_grad": gv.ClipNorm(3 * limit, dim=-1)}
    layer = make(kind, num_layers=2, bidirectional=True, **rules)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with gv.loss_scale(2):
        Case(layer, steps=7, batch=6).run(layer, compiled)
    limit.fill_(0.1)
    layer.state_grad.limit.fill_(0.3)
    with torch.compiler.set_stance("fail_on_recompile"), gv.loss_scale(512):
        assert_clipped(layer, Case(layer, steps=11, batch=9), call=compiled, scale=512)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", [gv.Normalize(0.3), gv.each(torch.tanh)])
def test_inductor_runs_any_rule_in_one_graph(rule):
    torch.compiler.reset()
    layer = make("peephole", gate_grad=rule, state_grad=rule)
    case = Case(layer)
    assert_same(case.run(layer, torch.compile(layer, fullgraph=True)), case.run(layer))


@pytest.mark.heavy
def test_inductor_under_a_grad_scaler(device):
    torch.compiler.reset()
    layer, x = clipped("LSTM", dtype=torch.float32, batch_first=True), torch.randn(2, 6, 4)
    expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    scaler = torch.amp.GradScaler(device.type, 256.0, growth_interval=1)
    optimizer, compiled = torch.optim.SGD(layer.parameters(), 0), torch.compile(layer, fullgraph=True)
    for stance in ("default", "fail_on_recompile"):
        optimizer.zero_grad()
        with (
            torch.compiler.set_stance(stance),
            gv.loss_scale(scaler),
            torch.autocast(device.type, torch.float16),
        ):
            loss = compiled(x)[0].float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(layer.weight_hh_l0.grad, expected)
    assert scaler.get_scale() == 1024


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["packed", "sorted", "cell", "inference", "plain"])
def test_other_forms_compile_whole(form):
    torch.compiler.reset()
    rules = {} if form == "plain" else {"gate_grad": gv.ClipValue(0.1)}
    module = gv.nn.LSTMCell(4, 5, **rules) if form == "cell" else gv.nn.LSTM(4, 5, **rules)
    x = torch.randn(5, 4)
    if form in ("packed", "sorted"):
        x = pack([x, x[:2]], enforce_sorted=form == "sorted")
    needs_item = {"capture_scalar_outputs": True} if form == "sorted" and torch.__version__ < "2.10" else {}
    with torch.inference_mode(form == "inference"), torch._dynamo.config.patch(needs_item):
        results = [call(x)[1][0] for call in (torch.compile(module, fullgraph=True), module)]
    if form != "inference":
        results = [torch.autograd.grad(result.sum(), list(module.parameters())) for result in results]
    torch.testing.assert_close(*results)


@pytest.mark.heavy
@pytest.mark.parametrize("dynamo_first", [False, True])
def test_dynamo_admits_our_layers_alone_whenever_it_is_imported(dynamo_first):
    script = (
        f"import sys, torch{', torch._dynamo' * dynamo_first}, gradvalve as gv\n"
        f"layer = gv.nn.GRU(2, 3); assert ('torch._dynamo' in sys.modules) == {dynamo_first}\n"
        "torch.compile(layer, fullgraph=True, backend='eager')(torch.ones(4, 2))\n"
        "assert not torch._dynamo.config.allow_rnn"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ, check=True, timeout=120)


@pytest.mark.heavy
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_keeps_its_clips(strict):
    layer = clipped("peephole")
    x = Case(layer).x
    expected = torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0]
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file)
    for program in (loaded, loaded.run_decompositions()):
        module = program.module()
        torch.testing.assert_close(torch.autograd.grad(module(x)[0].sum(), module.weight_hh_l0)[0], expected)
    layer.gate_grad = torch.tanh
    with pytest.raises(Exception, match="cannot record, nor hold a Python function"):
        torch.export.export(layer, (x,), strict=strict)
