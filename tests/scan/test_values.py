"""Values and gradients against a plain float64 loop."""

import collections
import dataclasses
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradvalve as gv
from tests.scan.oracle import assert_like_the_loop, clip_norm, clip_value, doubles, loop, lstm_case, ways

pytestmark = pytest.mark.needs("float64")
everywhere = ways("plain", "traced", "inside aot_eager")
outside = ways("plain", "traced")


def rules_of(kind):
    return {
        None: (None, None),
        "value": (gv.ClipValue(0.5), clip_value(0.5)),
        "norm": (gv.ClipNorm(0.5), clip_norm(0.5)),
        "function": (lambda state: type(state)(clip_norm(0.5)(state)), clip_norm(0.5)),
    }[kind]


@outside
@pytest.mark.parametrize("rule", [None, "value", "norm", "function"])
def test_every_combination_of_options(scan, rule):
    case, flags = lstm_case(dropout=0.3), torch.rand(7, 2) < 0.3
    for truncate, reset, reverse, checkpoint in itertools.product(
        [None, 3], [None, flags], [False, True], [None, 2]
    ):
        options = {"truncate": truncate, "reset": reset, "reverse": reverse, "checkpoint": checkpoint}
        assert_like_the_loop(scan, *case, rules=rules_of(rule), **options)


@ways("traced", "compiled", "inside aot_eager", "inside inductor", quick=["traced"])
def test_all_options_together(scan):
    options = {"truncate": 5, "reset": torch.rand(12, 2) < 0.3, "reverse": True, "checkpoint": 4}
    assert_like_the_loop(scan, *lstm_case(12, dropout=0.3), rules=rules_of("norm"), **options)


@outside
@pytest.mark.parametrize("options", [{}, {"length": 1}, {"truncate": 1}, {"truncate": 4}, {"checkpoint": 1}])
def test_a_loss_on_the_last_state_or_the_outputs_alone(scan, options):
    cell, init, xs, sources = lstm_case(options.get("length", 9))
    for loss in (lambda state, _: 9 * state[1].sum(), lambda _, ys: 9 * ys.sum()):
        assert_like_the_loop(scan, cell, init, xs, sources, rules=rules_of("norm"), loss=loss, **options)


Pair = collections.namedtuple("Pair", "left right")


@everywhere
def test_trees_with_integers_and_none(scan):
    table, weight = doubles(6, 3), doubles(3, 3)

    def step(state, x):
        h = (
            state["h"].left @ weight + F.embedding(x["tokens"], table) + table[state["count"][None] % 6]
        ).tanh()
        new = {"count": state["count"] + 1, "h": Pair(h * x["gain"][0], None)}
        return new, {"best": h.argmax(-1), "both": [h, None, h.sum()]}

    init = {"count": torch.tensor(0), "h": Pair(doubles(2, 3), None)}
    xs = {"tokens": torch.randint(6, (8, 2)), "gain": (doubles(8), None)}
    sources = [table, weight, init["h"].left, xs["gain"][0]]
    assert_like_the_loop(scan, step, init, xs, sources, rules=rules_of("norm"))


@dataclasses.dataclass
class Body:
    position: torch.Tensor
    steps: int


def test_a_dataclass_with_a_python_number_and_keys_in_another_order():
    def step(state, _):
        body = state["body"]
        return {"other": state["other"], "body": Body(2 * body.position, body.steps + 1)}, None

    state, ys = gv.scan(step, {"body": Body(torch.ones(()), 0), "other": "text"}, length=3)
    assert (state, ys) == ({"body": Body(torch.tensor(8.0), 3), "other": "text"}, None)


@everywhere
def test_tied_computed_and_frozen_weights(scan):
    first, second = torch.nn.Linear(4, 4).double(), torch.nn.Linear(4, 4).double()
    second.weight, first.bias.requires_grad = first.weight, False
    third = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4).double())
    log_rate, heads, unused = doubles(), doubles(2, 2, 2), doubles(1)

    def step(h, x):
        mixed = torch.einsum("bhi,hij->bhj", h.unflatten(1, (2, 2)), heads).flatten(1)
        h = h + log_rate.exp() * (second(first(x).relu()) + third(h) + mixed).tanh()
        return h, h @ first.weight

    xs = doubles(6, 3, 4)
    sources = [first.weight, second.bias, *third.parameters(), log_rate, heads, xs]
    sources += [unused] * (scan is gv.scan)
    assert_like_the_loop(
        scan, step, torch.zeros(3, 4, dtype=torch.float64), xs, sources, rules=rules_of("value")
    )


@everywhere
def test_a_weight_that_is_computed_outside_and_is_also_the_first_state(scan):
    raw = doubles(12, 12, scale=0.3)

    def run(scan):
        weight = raw.tanh()
        state, ys = scan(lambda h, _: ((weight @ h).sin(), h), weight[0], length=5)
        return torch.autograd.grad(state.sum() + ys.square().sum(), raw)

    assert_close(run(scan), run(loop))


@everywhere
def test_hooks_surrogates_and_branch_inside_the_step(scan):
    weight, on_gates, on_weight = doubles(4, 4), gv.ClipValue(0.3), gv.ClipNorm(0.4)

    def step(h, x):
        gates = gv.hook(on_gates, h @ gv.hook(on_weight, weight) + x)
        h = gv.branch(gates > 0, torch.sqrt, torch.tanh, gv.clamp(gates, -1, 1)) + gv.round(h) / 4
        return h, gv.sign(h)

    xs = doubles(6, 2, 4)
    found = assert_like_the_loop(scan, step, torch.ones(2, 4, dtype=torch.float64), xs, [weight, xs])
    assert found[1][0].isfinite().all() and on_gates.stats.calls == on_weight.stats.calls == 12
    assert on_gates.stats.acted % 2 == on_weight.stats.acted % 2 == 0


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


@everywhere
def test_a_custom_function_on_a_state_that_requires_no_grad_at_first(scan):
    xs = doubles(5, 2)
    assert_like_the_loop(scan, lambda h, x: (Halved.apply(h) + x, h), xs[0].detach(), xs, [xs])


@outside
def test_a_joint_norm_leaves_out_what_requires_no_grad_yet(scan):
    force = doubles(2)

    def step(state, _):
        position, speed, time = state
        return (position + speed, speed + force * time.cos() - position.detach(), time + 0.1), position * time

    init = (*torch.ones(2, 2, dtype=torch.float64), torch.zeros((), dtype=torch.float64))
    for truncate in (None, 4):
        found = assert_like_the_loop(
            scan, step, init, None, [force], length=9, truncate=truncate, rules=rules_of("norm")
        )
        assert not found[0][0][2].requires_grad


@outside
@pytest.mark.parametrize("rule", ["value", "function"])
def test_one_tensor_twice_in_the_state_has_one_gradient(scan, rule):
    def step(state, x):
        h = (state[0] + 2 * state[1] * x).sin()
        return (h, h), h

    xs = doubles(6, 3)
    init = doubles(3), doubles(3)
    assert_like_the_loop(scan, step, init, xs, [*init, xs], rules=rules_of(rule))


@outside
def test_an_unused_result_sends_no_zero_through_an_infinite_slope(scan):
    unused = doubles()

    def step(state, x):
        h, root = state
        return (h + x + root, (x * x).sqrt()), (h, (0 * h * unused).sqrt())

    xs = torch.tensor([1.0, 2, 3, 0], dtype=torch.float64, requires_grad=True)
    init = doubles(), doubles()
    found = assert_like_the_loop(
        scan, step, init, xs, [xs, unused], loss=lambda state, ys: state[0] + ys[0].sum()
    )
    assert found[1][0].isfinite().all() and found[1][1] is None


@everywhere
def test_a_reset_lets_no_nan_into_the_next_episode(scan):
    xs = torch.tensor([[1.0], [torch.nan], [2], [3]], dtype=torch.float64, requires_grad=True)
    reset = torch.tensor([[False], [False], [True], [False]])
    state, _ = scan(lambda h, x: (h + x, None), torch.ones(1, dtype=torch.float64), xs, reset=reset)
    assert state.item() == 6 and torch.autograd.grad(state, xs)[0].flatten().tolist() == [0, 0, 1, 1]


@everywhere
def test_writes_inside_the_step(scan):
    weight, xs = doubles(4, 4), doubles(5, 3, 2)

    def step(h, x):
        h = h @ weight
        h[:, 1:3] += x
        h.t()[0].mul_(2)
        return h.tanh_(), h.t()

    assert_like_the_loop(scan, step, doubles(3, 4), xs, [weight, xs], checkpoint=2)


@ways("plain", "traced", "compiled")
def test_draws_that_depend_on_the_state(scan):
    weight = doubles(4, 4)

    def step(h, _):
        probabilities = (h @ weight + torch.randn_like(h)).softmax(-1)
        torch.rand(3)
        choice = torch.multinomial(probabilities, 1)[:, 0]
        return F.one_hot(choice, 4) + probabilities - probabilities.detach(), choice

    assert_like_the_loop(scan, step, doubles(3, 4), None, [weight], length=6, checkpoint=4)


@ways("plain", "traced", "compiled")
def test_convolution_and_attention(scan):
    convolution, memory = torch.nn.Conv1d(2, 2, 3, padding=1).double(), doubles(3, 2, 5, 4)

    def step(h, x):
        read = F.scaled_dot_product_attention(h[:, :, None], memory, memory)[:, :, 0]
        return (convolution(h + x) + read).tanh(), read

    xs = doubles(5, 3, 2, 4)
    assert_like_the_loop(scan, step, doubles(3, 2, 4), xs, [*convolution.parameters(), memory, xs])


@everywhere
def test_a_scan_inside_a_step(scan):
    weight = doubles(3, 3)

    def step(h, x):
        return gv.scan(lambda h, _: ((h @ weight + x).tanh(), h), h, length=2, state_grad=rule)

    rule, xs = gv.ClipValue(0.4), doubles(4, 2, 3)
    assert_like_the_loop(scan, step, doubles(2, 3), xs, [weight, xs])


def random_cell(generator, width):
    """A step on a state of two tensors, made of a few random operations, and its weights."""
    weights = [doubles(width, width, scale=width**-0.5) for _ in range(2)]
    vector, rule = doubles(width), gv.ClipValue(0.6)
    operations = [
        lambda a, b: a @ weights[0] + b,
        lambda a, b: F.linear(a, weights[1], vector),
        lambda a, b: F.linear(torch.cat([a, b], -1), torch.cat(weights, 1)),
        lambda a, b: a @ (weights[0] * weights[1].t()),
        lambda a, b: a.sigmoid() * b,
        lambda a, b: F.layer_norm(a, (width,), vector),
        lambda a, b: (a * vector).softmax(-1) - b.detach(),
        lambda a, b: F.dropout(a, 0.3) + b.flip(0),
        lambda a, b: gv.hook(rule, a + b),
        lambda a, b: (a @ b.t() / width) @ a,
        lambda a, b: torch.where(a > b, a, b.roll(1, 1)) + torch.randn_like(a),
    ]
    plan = [
        (generator.choice(operations), generator.randrange(3 + i), generator.randrange(3 + i))
        for i in range(6)
    ]
    picks = [generator.randrange(5, 9), generator.randrange(9), generator.randrange(4, 9)]

    def step(state, x):
        values = [*state, x]
        for operation, a, b in plan:
            values.append(operation(values[a], values[b]))
        return (values[picks[0]].tanh(), values[picks[1]].sin()), values[picks[2]]

    return step, [*weights, vector]


def check_a_random_cell(scan, seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    length, batch, width = generator.randint(1, 9), generator.choice([1, 3, 7]), generator.choice([2, 9, 20])
    step, weights = random_cell(generator, width)
    init, xs = (doubles(batch, width), doubles(batch, width)), doubles(length, batch, width)
    for tensor in (*init, xs, *weights):
        tensor.requires_grad_(generator.random() < 0.7)
    anchor = doubles()
    options = {
        "truncate": generator.choice([None, None, 1, 3]),
        "checkpoint": generator.choice([None, None, 1, 4]),
        "reverse": generator.random() < 0.3,
        "reset": generator.choice([None, torch.rand(length, batch) < 0.3]),
        "rules": rules_of(generator.choice([None, "value", "norm"])),
    }
    used = generator.choice([(0,), (1,), (2,), (0, 2), (0, 1, 2)])

    def loss(state, ys):
        return anchor + sum((2 * (*state, ys)[i]).sin().sum() for i in used)

    sources = [x for x in (*init, xs, *weights, anchor) if x.requires_grad]
    assert_like_the_loop(scan, step, init, xs, sources, loss=loss, **options)


def test_random_cells():
    for seed in range(40):
        check_a_random_cell(gv.scan, seed)


@ways("traced")
@pytest.mark.parametrize("seed", range(12))
def test_random_cells_traced(scan, seed):
    check_a_random_cell(scan, seed)


@ways("compiled")
@pytest.mark.parametrize("seed", [100, 101])
def test_random_cells_compiled(scan, seed):
    check_a_random_cell(scan, seed)


@ways("plain", "traced", "compiled")
def test_cells_of_torch_and_of_gradvalve(scan):
    ours, theirs = (
        gv.nn.LSTMCell(3, 4, peephole=True, gate_grad=gv.ClipValue(0.3)).double(),
        torch.nn.GRUCell(4, 4).double(),
    )

    def step(state, x):
        lower = ours(x, state[0])
        return (lower, upper := theirs(lower[0], state[1])), upper

    init, xs = ((doubles(2, 4), doubles(2, 4)), doubles(2, 4)), doubles(6, 2, 3)
    assert_like_the_loop(scan, step, init, xs, [xs, init[1], *ours.parameters(), *theirs.parameters()])
    assert ours.gate_grad.stats.calls == 12


@ways("traced")
def test_a_custom_operator_that_draws_and_cond(scan):
    @torch.library.custom_op("scan_tests::noise", mutates_args=())
    def noise(like: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(like)

    noise.register_fake(torch.empty_like)

    def step(h, x):
        h = F.dropout(h, 0.2) * noise(x.detach()) + x
        if torch.compiler.is_compiling():
            return torch.cond(h.sum() > 0, lambda h: h.sin(), lambda h: h.cos(), (h,)), h
        return h.sin() if h.sum() > 0 else h.cos(), h

    xs = doubles(6, 3)
    assert_like_the_loop(scan, step, doubles(3), xs, [xs], checkpoint=4)


@ways("traced", "compiled")
def test_forces_from_an_energy_and_complex_numbers(scan):
    stiffness, turn = doubles(3), doubles(3)

    def step(state, _):
        position, phase = state
        force = torch.func.grad(lambda q: (stiffness * q.cos()).sum())(position)
        phase = phase.conj() * torch.polar(torch.ones_like(turn), turn + position)
        return (position + 0.1 * force + phase.real, phase), phase.imag

    init = doubles(3), torch.ones(3, dtype=torch.complex128)
    assert_like_the_loop(scan, step, init, None, [stiffness, turn], length=5, loss=lambda _, ys: ys.sum())


@ways("plain", "traced")
def test_dropout_on_a_transposed_tensor(scan):
    weight = doubles(5, 5)
    init, xs = doubles(5, 5), doubles(4, 5, 5)
    assert_like_the_loop(scan, lambda h, x: (F.dropout((h @ weight).t()).sin() + x, h), init, xs, [weight])


@ways("traced")
def test_a_wider_scalar_input_does_not_widen_a_product(scan):
    weight, values = torch.randn(3, 3, requires_grad=True), torch.randn(2, 3)

    def step(h, time):
        return (h @ weight + values.clamp(max=time) @ weight).tanh(), h

    times = torch.rand(4, dtype=torch.float64)
    assert_close(scan(step, values, times), loop(step, values, times))


@ways("traced")
def test_an_inner_scans_norm_leaves_out_what_requires_no_grad_yet(scan):
    def step(h, x):
        (a, b), _ = gv.scan(inner, (h, weight * x), length=2, state_grad=rule)
        return a + b, a

    def inner(state, _):
        return (3 * (state[0] * state[1]).sin(), 2 * state[1]), None

    weight, rule = doubles(3), gv.ClipNorm(0.3)
    assert_like_the_loop(scan, step, doubles(3).detach(), doubles(4, 3).detach(), [weight])


@ways("traced", "inside aot_eager")
def test_a_world_model_with_sampled_latents(scan):
    cell, heads = torch.nn.GRUCell(2, 4).double(), torch.nn.Linear(4, 8).double()

    def step(state, x):
        h = cell(state[1], state[0])
        prior, posterior = (
            torch.distributions.Normal(part[:, :2], part[:, 2:].exp()) for part in (heads(h) + x).chunk(2, -1)
        )
        return (h, posterior.rsample()), torch.distributions.kl_divergence(posterior, prior)

    init, xs = (doubles(3, 4), doubles(3, 2)), doubles(5, 3, 8)
    with mock.patch.dict(torch.distributions.kl._KL_MEMOIZE, clear=True):
        assert_like_the_loop(scan, step, init, xs, [xs, *cell.parameters()], reset=torch.rand(5, 3) < 0.3)


@ways("plain", "traced")
def test_a_truncation_before_the_last_step_leaves_a_reset_state_without_a_gradient(scan):
    init, xs = doubles(2), doubles(3, 2)
    state, _ = scan(lambda h, x: (h * x, None), init, xs, reset=torch.rand(3, 2) < 0.5, truncate=2)
    assert torch.autograd.grad(state.sum(), [init, xs], allow_unused=True)[0] is None
