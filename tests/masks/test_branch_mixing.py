"""`branch` with functions that mix elements. The oracle is `torch.where`, on inputs where its gradient is finite."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradvalve as gv
from tests.masks.assertions import WIDEST

MATRIX = torch.arange(16.0, dtype=WIDEST, device="cpu").view(4, 4).sin()


class Shift(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.roll(1, 0))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient.roll(-1, 0))


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


def overwritten(x):
    y = x.clone()
    y[1:] = x[:-1]
    return y


FUNCTIONS = {
    "stencil": lambda x: x - x.roll(1, 0),
    "flat roll": lambda x: x.roll(1),
    "roll in rows": lambda x: x.roll(1, -1),
    "centred": lambda x: x - x.mean(),
    "centred columns": lambda x: x - x.mean(0),
    "centred rows": lambda x: x - x.mean(1, keepdim=True),
    "row sums along columns": lambda x: x * x.sum(1),
    "softmax of columns": lambda x: x.softmax(0),
    "softmax of rows": lambda x: x.softmax(-1),
    "cumsum": lambda x: x.cumsum(-2),
    "transposed": lambda x: x.T * 2,
    "flipped": lambda x: x.flip(0),
    "sorted": lambda x: x.sort(0)[0],
    "largest": lambda x: x / x.max(),
    "first row": lambda x: x * x[0],
    "first column": lambda x: x * x[:, :1],
    "times a matrix": lambda x: x @ MATRIX.to(x.device),
    "a matrix times": lambda x: MATRIX.to(x.device) @ x,
    "reshaped": lambda x: x.view(2, 8).softmax(1).view(4, 4),
    "reshaped within rows": lambda x: x.view(8, 2).softmax(1).view(4, 4),
    "stacked": lambda x: torch.stack([x, x.sin()], -1).logsumexp(-1),
    "rejoined": lambda x: torch.cat([x[2:], x[:2]]),
    "pooled": lambda x: F.avg_pool2d(x[None], 3, 1, 1)[0],
    "overwritten": overwritten,
    "custom": Shift.apply,
    "element-wise": lambda x: F.gelu(x).clamp(-1, 1) * x,
}
CONDITIONS = {
    "elements": lambda x: x > 0,
    "rows": lambda x: torch.tensor([[True], [False], [False], [True]]),
    "columns": lambda x: torch.tensor([True, False, False, True]),
}


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


def pair(function, condition, other=torch.sin):
    return (
        lambda x: gv.branch(condition(x), function, other, x),
        lambda x: torch.where(condition(x), function(x), other(x)),
    )


def slope(function, x):
    return torch.autograd.grad((function(x) * MATRIX.to(x.device)).sum(), x)[0]


def sample():
    return torch.randn(4, 4, dtype=WIDEST, requires_grad=True)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_eager_and_transformed(name, condition):
    x, (ours, stock) = sample(), pair(FUNCTIONS[name], CONDITIONS[condition])
    assert_close(slope(ours, x), slope(stock, x))
    assert_close(torch.func.jacrev(ours)(x), torch.func.jacrev(stock)(x))
    assert_close(
        *(slope(lambda x, f=f: torch.vmap(f)(torch.stack([x, -x])).sum(0), x) for f in (ours, stock))
    )
    if name != "custom":
        assert_close(torch.func.jacfwd(ours)(x), torch.func.jacfwd(stock)(x))


@pytest.mark.parametrize("condition", ["elements", "rows"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.heavy] * (name not in ("stencil", "centred rows", "custom")))
        for name in FUNCTIONS
    ],
)
def test_compiled(name, condition):
    x, (ours, stock) = sample(), pair(FUNCTIONS[name], CONDITIONS[condition])
    assert_close(slope(compiled(ours), x), slope(stock, x))


@pytest.mark.parametrize("seed", [pytest.param(i, marks=[pytest.mark.heavy] * (i >= 8)) for i in range(40)])
def test_random_compositions_on_both_sides(seed):
    chooser = random.Random(seed)

    def composed():
        parts = chooser.choices([f for name, f in FUNCTIONS.items() if name != "custom"], k=3)
        return lambda x: parts[0](parts[1](x).contiguous() + parts[2](x).contiguous())

    x = sample()
    ours, stock = pair(composed(), chooser.choice(list(CONDITIONS.values())), composed())
    assert_close(slope(ours, x), slope(stock, x))
    assert_close(
        *(torch.autograd.functional.hessian(lambda x, f=f: f(x).sin().sum(), x) for f in (ours, stock))
    )


def test_the_upwind_stencil():
    u, upwind = torch.tensor([1.0, 4, 9, 2], requires_grad=True), torch.tensor([True, True, False, False])
    y = gv.branch(upwind, lambda u: u - u.roll(1), lambda u: u.roll(-1) - u, u)
    assert torch.autograd.grad(y.square().sum(), u)[0].tolist() == [-10, 6, 14, -10]


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_an_infinite_slope_that_a_neighbour_uses_stays(wrap):
    x = torch.tensor([0.0, 4.0, 0.0], requires_grad=True)
    y = wrap(lambda x: gv.branch(x > 0, lambda x: x.sqrt().cumsum(0), torch.neg, x))(x)
    found = torch.autograd.grad(y.sum(), x)[0]
    assert found[:2].tolist() == [torch.inf, 0.25]
    assert found[2].isnan() if wrap is compiled else found[2] == -1


def unit_rows(x):
    return gv.branch(
        (x != 0).any(-1, keepdim=True), lambda x: x / x.square().sum(-1, True).sqrt(), torch.neg, x
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        compiled,
        lambda f: compiled(f, dynamic=True),
        lambda f: lambda x: compiled(torch.vmap(f))(x[None])[0],
        pytest.param(lambda f: compiled(f, backend="inductor"), marks=pytest.mark.heavy),
    ],
    ids=["eager", "compiled", "dynamic", "compiled vmap", "inductor"],
)
def test_mixing_within_rows_that_share_a_side_needs_no_masks(wrap):
    x = torch.tensor([[3.0, 4.0], [0.0, 0.0], [0.0, 2.0]], requires_grad=True)
    expected = torch.tensor([[0.032, -0.024], [-1, -1], [0.5, 0]])
    assert_close(torch.autograd.grad(wrap(unit_rows)(x).sum(), x)[0], expected)
    assert torch.autograd.grad(unit_rows(meta := x.to("meta")).sum(), meta)[0].is_meta  # It read no value.


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "root", [Root.apply, lambda x: gv.hook(gv.ClipValue(9), gv.clamp(gv.round(x), 0, 9).sqrt())]
)
def test_elementwise_functions_with_their_own_backward_still_give_no_nan(root, wrap):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    y = wrap(lambda x: gv.branch(x > 0, root, torch.neg, x))(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [-1, 0.25]


@pytest.mark.parametrize("function", [torch.sqrt, FUNCTIONS["stencil"]], ids=["element-wise", "mixing"])
def test_a_graph_break_inside_a_function(function):
    def broken(x):
        torch._dynamo.graph_break()
        return function(x)

    x = sample()
    found = slope(compiled(lambda x: gv.branch(x > 0, broken, torch.sin, x), fullgraph=False), x)
    assert_close(found, slope(lambda x: gv.where(x > 0, function(x), x.sin()), x))


def test_an_exported_branch_trains():
    class Model(torch.nn.Module):
        def forward(self, x):
            return gv.branch(x > 0, torch.sqrt, FUNCTIONS["stencil"], x)

    module = torch.export.export(Model(), (sample().detach(),)).module()
    assert_close(slope(module, x := sample()), slope(Model(), x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * w / w.sum(),
        lambda x, w: x @ w,
        lambda x, w: x * w[0],
        lambda x, w: x * (2 * w).sum(),
        lambda x, w: x * (w + 1).norm(),
    ],
)
def test_mixing_the_copies_of_a_broadcast_operand_is_refused(function):
    x, weight = sample(), sample()[0]
    with pytest.raises(ValueError, match="has broadcast to"):
        gv.branch(x > 0, function, torch.mul, x, weight)


@pytest.mark.parametrize("data_has_gradient", [False, True])
def test_a_shared_weight_may_be_mixed_once_it_has_met_the_data(data_has_gradient):
    x, weight = sample().detach().requires_grad_(data_has_gradient), sample()[0]

    def function(x, w):
        return (x * w).softmax(0)

    ours, stock = (
        gv.branch(x > 0, function, torch.mul, x, weight),
        torch.where(x > 0, function(x, weight), x * weight),
    )
    inputs = (x, weight) if data_has_gradient else weight
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, stock)))


def zeroed(x, _):
    y = x.clone()
    y[x > 1] = 0
    return y


def assigned(x, w):
    y = torch.empty_like(x)
    y[...] = x * w
    return y


DISGUISED = {
    "mse": lambda x, w: F.mse_loss(x, w, reduction="none"),
    "huber": lambda x, w: F.huber_loss(w, x, reduction="none"),
    "smooth l1": lambda x, w: F.smooth_l1_loss(w, x, reduction="none"),
    "logits": lambda x, w: F.binary_cross_entropy_with_logits(w, x, reduction="none"),
    "zeroed": zeroed,
    "assigned": assigned,
    "copied": lambda x, w: torch.empty_like(x).copy_(w) * x,
    "real": lambda x, w: torch.complex(x, w).exp().real,
    "stacked in front": lambda x, w: torch.stack([x, w]).logsumexp(0),
    "stacked copies": lambda x, w: torch.stack([w, w * w]).sum(0) * x,
    "einsum": lambda x, w: torch.einsum("ij,ij->ji", x, w).T,
    "einsum of stacks": lambda x, w: torch.einsum("kij,kij->ij", torch.stack([x, w]), torch.stack([w, x])),
    "transposed twice": lambda x, w: (x.t() * w.mT).permute(1, 0),
    "tril": lambda x, w: w.tril() * x,
    "rrelu": lambda x, w: F.rrelu(w) * x,
    "quantised": lambda x, w: torch.fake_quantize_per_tensor_affine(w.float(), 0.1, 0, -99, 99) * x,
    "regrouped": lambda x, w: (x.view(2, 8) * w.reshape(2, 8)).view(4, 4),
}


@pytest.mark.parametrize(
    "wrap", [lambda f: f, pytest.param(compiled, marks=pytest.mark.heavy)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("name", DISGUISED)
def test_elementwise_functions_in_disguise_give_no_nan(name, wrap):
    x, weight, function = sample(), sample()[0], DISGUISED[name]
    ours = wrap(lambda x, w: gv.branch(x > 0, lambda x, w: function(x.sqrt(), w), torch.mul, x, w))(x, weight)
    safe = torch.where(x > 0, function(torch.where(x > 0, x, 1).sqrt(), weight.expand(4, 4)), x * weight)
    assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (ours, safe)))


def moves(chooser, rank):
    """An operation that gives a cube of side 2 for one, with its dimensions drawn at random."""
    a, b, *rest = chooser.sample(range(-rank, 0), rank)
    return chooser.choice(
        [
            lambda x: x.transpose(a, b),
            lambda x: x.permute(a, b, *rest),
            lambda x: x.cumsum(a),
            lambda x: x.sum(a).unsqueeze(b).expand_as(x),
            lambda x: x.select(a, 1).unsqueeze(b) * x,
            lambda x: torch.stack([x, x.sin()], a).prod(b),
            lambda x: torch.cat([x, x.sin()], a).split([1, 3], a)[1].narrow(a, 1, 2),
            lambda x: torch.stack(x.unbind(a)[::-1], b),
            lambda x: x.reshape(4, 2).t().reshape(x.shape),
            lambda x: x.reshape(2, 4).softmax(a % 2).view(x.shape),
            lambda x: x @ MATRIX[:2, :2].to(x.device),
            lambda x: x @ x.sin(),
            lambda x: F.linear(x, MATRIX[:2, :2].to(x.device), MATRIX[0, :2].to(x.device)),
            lambda x: F.layer_norm(x, x.shape[a:], eps=1),
        ]
    )


@pytest.mark.parametrize("seed", range(10))
def test_random_movements_of_the_conditions_axes(seed):
    chooser = random.Random(seed)
    for _ in range(40):
        steps = [moves(chooser, 3) for _ in range(chooser.randint(1, 4))]
        shape = [chooser.choice([1, 1, 2]) for _ in range(3)]
        condition = torch.ones(shape).flatten().cumsum(0).view(shape) % 3 == 1
        ours, stock = pair(
            lambda x, steps=steps: functools.reduce(lambda x, step: step(x), steps, x),
            lambda _, condition=condition: condition,
        )
        x = torch.randn(2, 2, 2, 2, dtype=WIDEST, requires_grad=True)
        for call in (lambda f, x: f(x[0]), lambda f, x: torch.vmap(f, in_dims=1)(x)):
            assert_close(*(torch.autograd.grad(call(f, x).sin().sum(), x) for f in (ours, stock)))


def test_an_unrecognised_mixer_keeps_its_nan_in_compiled_code():
    """Selecting would drop the neighbours' share, in silence."""
    x = torch.tensor([[4.0, -1.0, 4.0]], requires_grad=True)

    def function(x):
        return gv.branch(x > 0, lambda x: x.sqrt() + 3 * F.avg_pool1d(x, 3, 1, 1), torch.neg, x)

    assert_close(torch.autograd.grad(function(x).sum(), x)[0], torch.tensor([[1.25, 1, 1.25]]))
    assert torch.autograd.grad(compiled(function)(x).sum(), x)[0][0, 1].isnan()


class RootInNumPy(Root):
    @staticmethod
    def backward(ctx, gradient):
        (root,) = ctx.saved_tensors
        return torch.from_numpy(gradient.numpy(force=True) / (2 * root.numpy(force=True))).to(root.device)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_elementwise_function_that_masks_cannot_pass(is_compiled):
    x = torch.tensor([0.0, 4.0, -1.0], requires_grad=True)
    root = compiled(lambda x: x.sqrt()) if is_compiled else RootInNumPy.apply
    with pytest.warns(RuntimeWarning, match="cannot follow masks"):
        (found,) = torch.autograd.grad(gv.branch(x > 0, root, torch.neg, x).sum(), x)
    assert found.tolist() == [-1, 0.25, -1]


def test_functionalize():
    x, functionalize = torch.tensor([0.0, 4.0], requires_grad=True), torch.func.functionalize
    root = functionalize(lambda x: gv.branch(x > 0, torch.sqrt, torch.neg, x).sum())
    assert torch.autograd.grad(root(x), x)[0].tolist() == torch.func.grad(root)(x).tolist() == [-1, 0.25]
    ours, stock = map(functionalize, pair(FUNCTIONS["stencil"], CONDITIONS["elements"]))
    assert_close(*(torch.func.jacfwd(f)(x.detach()) for f in (ours, stock)))
    with pytest.raises(ValueError, match="only element-wise"):
        ours(x)
