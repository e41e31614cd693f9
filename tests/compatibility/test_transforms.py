"""Surrogates and hooks under compile, torch.func, export and tracing, checked by the gradient's value."""

import io

import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap

import gradvalve as gv
from tests.oracles import STATELESS

X = [-3.0, 0.4, 2.6]
WEIGHTS = [5.0, -0.5, 2.0]
CLIP = gv.ClipValue(1)

# function, its gradient under WEIGHTS, its slope in forward mode
CASES = {
    "round": (gv.round, WEIGHTS, [1, 1, 1]),
    "clamp": (lambda x: gv.clamp(x, -1, 1), WEIGHTS, [1, 1, 1]),
    "leaky": (lambda x: gv.clamp(x, -1, torch.ones(()), grad=0.5), [2.5, -0.5, 1], [0.5, 1, 0.5]),
    "inward": (lambda x: gv.clamp(x, -1, 1, grad="inward"), [0, -0.5, 2], None),
    "soft": (lambda x: gv.soft_clamp(x, -1, 2.6, softness=0.01), [0, -0.5, 1], [0, 1, 0.5]),
    "through": (lambda x: gv.straight_through(x > 0, 2 * x), [10, -1, 4], [2, 2, 2]),
    "stop": (lambda x: x + gv.stop_gradient(x), WEIGHTS, [1, 1, 1]),
    "hook": (lambda x: gv.hook(CLIP, x), [1, -0.5, 1], [1, 1, 1]),
    "joint": (
        lambda x: torch.cat(gv.hook(gv.ClipNorm(1, ord=1), (x[:1], x[1:]))),
        [w / 7.5 for w in WEIGHTS],
        [1] * 3,
    ),
}
every_case = pytest.mark.parametrize("name", CASES)
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(backend):
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


WRAPPERS = [
    pytest.param(lambda function: function, id="eager"),
    pytest.param(compiled("aot_eager"), id="aot_eager"),
    pytest.param(compiled("inductor"), id="inductor", marks=pytest.mark.heavy),
]


def assert_gradient(function, expected, rows=None):
    x = torch.tensor(X if rows is None else [X] * rows, requires_grad=True)
    (function(x) * torch.tensor(WEIGHTS)).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor(expected, dtype=torch.float32).expand_as(x))


@every_case
@pytest.mark.parametrize("backend", ["eager", *BACKENDS])
def test_compile(name, backend):
    function, expected, _ = CASES[name]
    assert_gradient(compiled(backend)(lambda x: function(x).mul_(1)), expected)


@every_case
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_vmap_of_grad(name, wrap):
    function, expected, _ = CASES[name]
    weights = torch.tensor(WEIGHTS)
    found = wrap(vmap(grad(lambda x: (function(x) * weights).sum())))(torch.tensor([X, X]))
    torch.testing.assert_close(found, torch.tensor([expected] * 2, dtype=torch.float32))


@every_case
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_vmap_then_backward(name, wrap):
    assert_gradient(wrap(vmap(CASES[name][0])), CASES[name][1], rows=2)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][2]])
@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_jvp(name, wrap):
    function, _, slope = CASES[name]
    found = wrap(lambda x: jvp(function, (x,), (torch.ones(3),))[1])(torch.tensor(X))
    torch.testing.assert_close(found, torch.tensor(slope, dtype=torch.float32))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export_saved_and_loaded(name, strict):
    function, expected, _ = CASES[name]
    torch.export.save(
        torch.export.export(Calls(function), (torch.tensor(X),), strict=strict), file := io.BytesIO()
    )
    assert_gradient(torch.export.load(io.BytesIO(file.getvalue())).module(), expected)


@pytest.mark.parametrize("name", ["round", "clamp", "through", "hook"])
def test_symbolic_trace(name):
    assert_gradient(torch.fx.symbolic_trace(Calls(CASES[name][0])), CASES[name][1])


def test_a_python_function_is_refused_in_a_saved_or_full_graph_and_runs_live_otherwise():
    factors = [2.0]
    function = lambda x: gv.hook(lambda g: g * factors[0], x)  # noqa: E731
    with pytest.raises(RuntimeError, match="built-in rules"):
        torch.export.export(Calls(function), (torch.tensor(X),), strict=False)
    with pytest.raises(Exception, match="built-in rules"):
        compiled("aot_eager")(function)(torch.tensor(X, requires_grad=True))
    torch.compiler.reset()
    broken = torch.compile(function, backend="aot_eager")
    for factors[0] in (2.0, 3.0):
        assert_gradient(broken, [factors[0] * w for w in WEIGHTS])


BUILT_IN = [name for name in STATELESS if name not in ("each", "in-place", "users-rule", "subclass")]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("backend", BACKENDS[:1])
@pytest.mark.heavy
def test_every_built_in_rule_in_a_compiled_module_hook(name, backend):
    make, oracle = STATELESS[name]
    gv.hook_module(module := nn.Identity(), outputs=make())
    function = torch.compile(lambda *xs: module(xs), fullgraph=True, backend=backend, dynamic=True)
    incoming = [3 * torch.randn(2, 3), torch.randn(4)]
    inputs = [torch.zeros_like(tensor, requires_grad=True) for tensor in incoming]
    torch.testing.assert_close(
        list(torch.autograd.grad(function(*inputs), inputs, incoming)), oracle(incoming)
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_limits_scales_and_rules_change_without_a_recompile_and_stats_are_kept(backend, device):
    limit, scaler = torch.tensor(1.0), torch.amp.GradScaler(device.type)
    function = compiled(backend)(lambda rule, x: 10 * gv.hook(rule, x))
    for step in range(1, 4):
        rule, x = gv.ClipNorm(limit.fill_(step)), torch.ones(1, requires_grad=True)
        stance = torch.compiler.set_stance("default" if step == 1 else "fail_on_recompile")
        with stance, gv.loss_scale(scaler), gv.loss_scale(step):
            scaler.update(new_scale=2.0**step)
            scaler.scale(step * function(rule, x)).backward()
        assert x.grad.item() / 2**step / step == pytest.approx(step)
        assert (rule.stats.calls, rule.stats.acted, rule.stats.norm) == (1, 1, 10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rule_called_in_compiled_code(backend):
    rule = gv.ClipNorm(1)
    found = compiled(backend)(lambda a, b: rule({"a": a, "b": [b]}))(torch.tensor(3.0), torch.tensor(4.0))
    torch.testing.assert_close(found, {"a": torch.tensor(0.6), "b": [torch.tensor(0.8)]})
    assert rule.stats.norm == 5


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_per_sample_clipping_matches_a_loop(wrap):
    model, rule = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), gv.ClipNorm(0.5)
    parameters, samples = {k: v.detach() for k, v in model.named_parameters()}, torch.randn(6, 3)

    def loss(parameters, sample):
        return torch.func.functional_call(model, gv.hook(rule, parameters), sample).square().sum()

    found = wrap(vmap(grad(loss), (None, 0)))(parameters, samples)
    clipped = 0
    for i, sample in enumerate(samples):
        model.zero_grad()
        model(sample).square().sum().backward()
        clipped += nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        torch.testing.assert_close(
            {k: v[i] for k, v in found.items()}, {k: v.grad for k, v in model.named_parameters()}
        )
    assert (rule.stats.calls, rule.stats.acted) == (6, clipped)


def test_a_python_function_under_vmap_of_grad():
    found = vmap(grad(lambda x: (gv.hook(torch.sign, x) ** 2).sum()))(torch.tensor([[2.0], [-3.0]]))
    assert found.tolist() == [[1], [-1]]


def test_a_dataclass_in_compiled_code():
    from tests.hooks.test_hooks import Batch

    assert_gradient(compiled("aot_eager")(lambda x: gv.hook(CLIP, Batch(x, "name")).x), [1, -0.5, 1])


@pytest.mark.cpu_only
def test_crossed_tensor_bounds_raise_in_compiled_code():
    function = compiled("aot_eager")(lambda x, low: gv.clamp(x, low, 1))
    assert function(torch.zeros(1), torch.tensor(0.5)) == 0.5
    with pytest.raises(RuntimeError, match="min is above its max"):
        function(torch.zeros(1), torch.tensor(2.0))


def test_lowering_an_exported_program_says_that_it_drops_the_gradient():
    program = torch.export.export(Calls(gv.round), (torch.tensor(X),))
    with pytest.warns(RuntimeWarning, match="drops their gradients"):
        lowered = program.run_decompositions()
    assert lowered.module()(torch.tensor(X)).tolist() == [-3, 0, 3]


SHARING = {
    "idle": lambda w, x: gv.hook(gv.ClipNorm(1e9), (w, x)),
    "joint": lambda w, x: gv.hook(gv.ClipNorm(1), (w, x)),
    "alone": lambda w, x: (gv.hook(CLIP, w), x),
    "inward": lambda w, x: (gv.clamp(w, -1, 1, grad="inward"), x),
}


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize(
    "wrap", [WRAPPERS[0], pytest.param(compiled("aot_eager"), id="aot_eager", marks=pytest.mark.heavy)]
)
def test_a_tensor_that_the_samples_share_is_ruled_sample_by_sample(name, wrap):
    def loss(w, x):
        return torch.dot(*SHARING[name](w, x))

    def total(w, xs):
        return vmap(vmap(loss, (None, 0)), (None, 0))(w, xs).sum()

    inputs = w, xs = torch.tensor(X, requires_grad=True), torch.randn(2, 4, 3, requires_grad=True)
    expected = torch.autograd.grad(sum(loss(w, x) for x in xs.flatten(0, 1)), inputs)
    torch.testing.assert_close(torch.autograd.grad(wrap(total)(w, xs), inputs), expected)
    torch.testing.assert_close(wrap(grad(total, (0, 1)))(w.detach(), xs.detach()), expected)


def test_a_limit_may_be_set_to_an_integer_between_compiled_calls():
    rule = gv.ClipValue(1)
    function = compiled("aot_eager")(lambda x: gv.hook(rule, x))
    for rule.limit in (1, 2, 3):
        assert_gradient(function, [rule.limit, -0.5, min(rule.limit, 2)])


def test_one_compiled_function_takes_rules_over_different_dimensions():
    function = compiled("aot_eager")(gv.hook)
    for dim in (0, 1, (-1, 0)):
        x, rule = torch.ones(4, 9, requires_grad=True), gv.ClipNorm(1, dim=dim)
        function(rule, x).sum().backward()
        torch.testing.assert_close(x.grad, x.detach() / x.detach().norm(dim=dim, keepdim=True))
