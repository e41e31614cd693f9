"""What is traced and when, what is kept, and the native loop."""

import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradvalve as gv
from gradvalve._torch import steps
from gradvalve.kernels import selection
from gradvalve.kernels.cpu import library, tape
from gradvalve.scanning import operators
from tests.scan.oracle import (
    assert_like_the_loop,
    clip_value,
    doubles,
    loop,
    lstm_case,
    results_and_gradients,
    ways,
    without_inductor,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.heavy]


def counting(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


@ways("traced")
def test_one_trace_serves_every_length(scan):
    cell, init, _, sources = lstm_case()
    with counting(steps, "to_aten") as traces:
        for length in (5, 9, 70, 200):
            rules = gv.ClipValue(0.5), clip_value(0.5)
            assert_like_the_loop(scan, cell, init, doubles(length, 2, 3), sources[3:], rules=rules)
            assert traces.call_count == 3  # The forward pass, the last step's backward pass, and the others'.


@ways("traced")
def test_it_follows_whatever_changes_between_calls(scan):
    settings, limit = {"rate": 0.5}, torch.tensor(1.0)

    def check(cell, batch=2, rule=None):
        def step(state, x):
            return cell(state, settings["rate"] * x)

        _, init, xs, _ = lstm_case(4, batch)
        rules = gv.ClipValue(rule or limit), clip_value(rule or limit.item())
        assert_like_the_loop(scan, step, init, xs, [xs, cell.from_state.weight], rules=rules)

    check(cell := lstm_case(dropout=0.5)[0])
    with counting(steps, "to_aten") as traces:
        limit.fill_(0.25)
        check(lstm_case(dropout=0.5)[0])
        assert not traces.called
    settings["rate"] = 2.0
    check(cell)
    check(cell.eval())
    check(cell, batch=3)
    check(cell, rule=0.1)
    check(cell, rule=0.2)
    with counting(steps, "to_aten") as traces:
        check(cell, rule=0.3)
        assert not traces.called


@ways("traced")
def test_the_products_with_weights_and_inputs_leave_the_loop(scan):
    cell, init, xs, sources = lstm_case(30)

    def run():
        torch.autograd.grad(sum(scan(cell, init, xs)[0]).sum(), sources)

    run()
    with torch.profiler.profile() as profile:
        run()
    products = sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events())
    assert products == 2 * 30 + 4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_inside_torch_compile_it_is_one_node_for_all_sizes(backend):
    cell, graphs, rule = lstm_case()[0], [], gv.ClipValue(0.5)

    def model(xs, scan=gv.scan, rule=rule):
        zeros = xs.new_zeros(xs.shape[1], 5)
        return scan(cell, (zeros, zeros), xs.sin(), state_grad=rule, truncate=4)[1].cos().sum()

    def keeping(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    compiled = torch.compile(
        model, backend=keeping if backend == "aot_eager" else backend, fullgraph=True, dynamic=True
    )
    with mock.patch.object(steps, "compiled", lambda module, _: lambda inputs: module(*inputs)):
        for shape, stance in (((6, 2, 3), "default"), ((50, 4, 3), "fail_on_recompile")):
            xs = doubles(*shape)
            sources = [xs, *cell.parameters()]
            with torch.compiler.set_stance(stance):
                loss = compiled(xs)
            found = torch.autograd.grad(loss, sources)
            assert_close(found, torch.autograd.grad(model(xs, loop, clip_value(0.5)), sources))
    assert backend == "inductor" or len(graphs[-1].graph.nodes) < 40
    del loss
    gc.collect()
    assert not operators._graphs


@pytest.mark.parametrize("cause", ["step", "rule"])
def test_after_a_graph_break_it_runs_eagerly(cause):
    weight, seen = doubles(2), []

    def step(h, _):
        if cause == "step":
            seen.append(h.sum().item())
        return h * weight, h

    rule = gv.each(lambda gradient: gradient.clamp(-0.1, 0.1)) if cause == "rule" else gv.ClipValue(0.1)
    torch.compiler.reset()
    found = torch.compile(lambda: gv.scan(step, weight + 1, length=4, state_grad=rule), backend="aot_eager")()
    assert len(seen) == 4 * (cause == "step")
    expected = loop(step, weight + 1, length=4, state_grad=clip_value(0.1))
    assert_close(*(torch.autograd.grad(ys.sum(), weight) for _, ys in (found, expected)))


def test_torch_func_inside_torch_compile():
    def loss(scan, rule, weight):
        return scan(lambda h, _: ((h * weight).sin(), h), weight, length=3, state_grad=rule)[1].sum()

    weight, rule = doubles(3), gv.ClipValue(0.5)
    torch.compiler.reset()
    found = torch.compile(
        torch.func.grad(lambda w: loss(gv.scan, rule, w)), fullgraph=True, backend="aot_eager"
    )(weight)
    assert_close(found, torch.autograd.grad(loss(loop, clip_value(0.5), weight), weight)[0])


@ways("plain", "traced")
def test_checkpoints_keep_a_state_for_each_segment(scan):
    cell, init, xs, _ = lstm_case(100)

    def kept(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            scan(cell, init, xs, **options)
        return sum(sizes)

    operands = xs.numel() + sum(weight.numel() for weight in cell.parameters())
    assert kept(checkpoint=10) <= 11 * 20 + operands and kept() > 100 * 60


@ways("traced")
def test_it_keeps_no_tensor_of_a_finished_call(scan):
    cell, init, xs, _ = lstm_case()
    state, ys = scan(cell, init, xs, state_grad=gv.ClipValue(1))
    ys.sum().backward()
    references = list(map(weakref.ref, (xs, ys, *init, cell.from_state.weight)))
    del cell, init, xs, state, ys, _
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


@ways("compiled")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_native_loop_on_every_instruction_set_and_several_threads(scan, dtype):
    """The sizes leave a part of a vector and of a tile over, and are large enough to share among threads."""
    weight, heads, bias = (
        torch.randn(shape, dtype=dtype) / 12 for shape in ((151, 151), (2, 13, 13), (151,))
    )
    sources = [x.requires_grad_() for x in (weight, heads, bias, torch.randn(70, 13, 151, dtype=dtype))]

    def step(h, x):
        h = (torch.addmm(bias, h, weight.t()) + x).tanh()
        mixed = (heads @ torch.stack([h, x])).mean(0)
        return mixed + (h @ h.t()) @ h / 500, h

    def run(scan):
        state, ys = scan(step, sources[3][0].detach(), sources[3])
        return state, ys, torch.autograd.grad(state.sum() + ys.square().sum(), sources)

    expected, threads = run(loop), torch.get_num_threads()
    tolerance = {"rtol": 1e-3, "atol": 1e-3} if dtype == torch.float32 else {}
    with selection.forced("reference"):
        assert_close(run(scan), expected, **tolerance)
    try:
        for isa, count in zip(library.load().instruction_sets, (3, 1, 2), strict=False):
            torch.set_num_threads(count)
            with selection.forced("cpu", isa=isa), counting(tape, "run") as native:
                assert_close(run(scan), expected, **tolerance)
            assert native.call_count == 2
    finally:
        torch.set_num_threads(threads)


@ways("compiled")
def test_more_threads_in_a_later_backward_pass(scan):
    """With as many threads as processors, Inductor leaves their number open but sizes its partial sums by it."""
    init, xs, threads = doubles(400, 300), doubles(2, 400, 300), torch.get_num_threads()

    def step(h, x):
        return h / h.square().mean() + x, None

    (expected,) = torch.autograd.grad(loop(step, init, xs)[0].sum(), init)
    try:
        torch.set_num_threads(2)
        with mock.patch("os.cpu_count", return_value=2):
            loss = scan(step, init, xs)[0].sum()
            for count in (2, 8):
                torch.set_num_threads(count)
                assert_close(torch.autograd.grad(loss, init, retain_graph=True)[0], expected)
    finally:
        torch.set_num_threads(threads)


def test_inside_torch_compile_python_floats_may_change():
    def model(x, rate, limit, scan=gv.scan, rule=gv.ClipValue):
        return scan(
            lambda h, _: (torch.nn.functional.leaky_relu(h.sin(), rate), h),
            x,
            length=3,
            state_grad=rule(limit),
        )[1]

    torch.compiler.reset()
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), doubles(9)
    for numbers in ((0.1, 1.5), (0.2, 1.5), (0.3, 1.2), (0.4, 1.1)):
        pair = compiled(x, *numbers), model(x, *numbers, loop, clip_value)
        assert_close(*((ys, torch.autograd.grad(ys.sum(), x)) for ys in pair))


@ways("traced")
def test_it_follows_a_hook_that_a_module_gets_later(scan):
    cell, *case = lstm_case(3)
    assert_like_the_loop(scan, cell, *case)
    with cell.from_state.register_forward_hook(lambda module, inputs, output: output.sin()):
        assert_like_the_loop(scan, cell, *case)
    assert_like_the_loop(scan, cell, *case)


@ways("traced")
def test_a_checkpoint_with_dropout_in_the_step(scan):
    cell, *case = lstm_case(3, dropout=0.3)
    assert_like_the_loop(scan, lambda state, x: checkpoint(cell, state, x, use_reentrant=False), *case)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_in_a_checkpoint_inside_torch_compile(backend):
    cell, init, xs, sources = lstm_case(4, dropout=0.3)

    def model(scan):
        return checkpoint(lambda xs: scan(cell, init, xs.sin())[1].cos(), xs, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(lambda: model(gv.scan), backend=backend, fullgraph=True)
    with without_inductor():
        assert_close(*(results_and_gradients(run, sources) for run in (compiled, lambda: model(loop))))


def test_inside_torch_compile_each_step_draws_its_own_python_number():
    def model(x):
        return gv.scan(lambda h, _: (h, h + random.uniform(0, 1)), x, length=4)[1]

    torch.compiler.reset()
    assert len(torch.compile(model, backend="aot_eager")(torch.zeros(())).unique()) == 4
