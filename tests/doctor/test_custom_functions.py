"""Which custom Functions the doctor takes for wrong, and which for deliberate."""

import pytest
import torch
import torch.nn.functional as F

import gradvalve as gv


def function(forward, backward):
    """`backward` gets the arriving gradient, the result and the inputs."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            result = forward(*inputs)
            ctx.save_for_backward(result, *inputs)
            return result

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom


def layer_norm_gradient(g, y, x, terms=(1, 1)):
    deviation = (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
    return (g - terms[0] * g.mean(1, keepdim=True) - terms[1] * y * (g * y).mean(1, keepdim=True)) / deviation


def matrix_root(a):
    values, vectors = torch.linalg.eigh(a.cpu())
    return (vectors * values.sqrt() @ vectors.T).to(a.device)


def matrix_root_gradient(g, y, a):
    values, vectors = (x.to(a.device) for x in torch.linalg.eigh(y.cpu()))
    return vectors @ (vectors.T @ g @ vectors / (values + values[:, None])) @ vectors.T


def fixed_point(x):
    z = torch.zeros_like(x)
    for _ in range(20):
        z = torch.tanh(0.5 * z.flip(1) + x)
    return z


def decayed_sums(x):
    state = 0
    return torch.stack([state := row.add(state, alpha=0.5) for row in x])


def four_bits(x):
    return (x * 2).round().clamp(-8, 7).to(torch.int8).to(x) / 2


def layer_norm(x):
    return F.layer_norm(x, x.shape[1:])


def one(x, w):
    return (x,)


def two(x, w):
    return x, w


# The forward, the backward, and the arguments from two tensors that require grad.
RIGHT = {
    "relu": (torch.relu, lambda g, y, x: g * (x > 0), one),
    "layer norm": (layer_norm, layer_norm_gradient, one),
    "fast gelu": (F.gelu, lambda g, y, x: g * (s := (1.702 * x).sigmoid()) * (1 + 1.702 * x * (1 - s)), one),
    "product": (torch.matmul, lambda g, y, x, w: (g @ w.T, x.T @ g), two),
    "matrix root": (matrix_root, matrix_root_gradient, lambda x, w: (x.T @ x,)),
    "log near zero": (torch.log, lambda g, y, x: g / x, lambda x, w: (x.pow(8) + 1e-6,)),
    "at a kink": (torch.abs, lambda g, y, x: g * x.sign(), lambda x, w: (x.relu(),)),
    "complex": (torch.exp, lambda g, y, x: g * y.conj(), lambda x, w: (torch.complex(x, x @ w),)),
    "half inside": (
        lambda x: torch.as_tensor(x.cpu().numpy().astype("f2") ** 2).to(x),
        lambda g, y, x: 2 * g * x,
        one,
    ),
}
DELIBERATE = {
    "sign": (torch.sign, lambda g, y, x: g * (x.abs() < 1), one),
    "round": (lambda x: (x * 127).round() / 127, lambda g, y, x: g, one),
    "scaled sign": (lambda x: x.sign() * x.abs().mean(1, keepdim=True), lambda g, y, x: g, one),
    "top k": (lambda x: x * (x >= x.topk(2).values[:, 1:]), lambda g, y, x: g, one),
    "sampling": (torch.bernoulli, lambda g, y, x: g, lambda x, w: (x.sigmoid(),)),
    "hard max": (lambda x: F.one_hot(x.argmax(1), 6).to(x), lambda g, y, x: g * x.softmax(1), one),
    "binary product": (
        lambda x, w: x @ (w.sign() * w.abs().mean()),
        lambda g, y, x, w: (g @ w.T, x.T @ g),
        two,
    ),
    "learned step": (
        lambda x, s: (x / s).round() * s,
        lambda g, y, x, s: (g, (g * (y - x) / s).sum()),
        lambda x, w: (x, w.abs().mean()),
    ),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), lambda g, y, x: g, one),
    "smoothed abs": (torch.abs, lambda g, y, x: g * x.tanh(), one),
    "some weights only": (
        lambda x, w, keep: x @ w,
        lambda g, y, x, w, keep: (g @ w.T, x.T @ g * keep, None),
        lambda x, w: (x, w, torch.rand(6, 6) > 0.5),
    ),
    "smoothed relu": (torch.relu, lambda g, y, x: g * x.sigmoid(), one),
    "guided relu": (torch.relu, lambda g, y, x: g.relu() * (x > 0), one),
    "reversal": (torch.clone, lambda g, y, x: -g, one),
    "scaling": (torch.clone, lambda g, y, x: 0.1 * g, one),
    "clipping": (torch.matmul, lambda g, y, x, w: (g.clamp(-0.1, 0.1) @ w.T, x.T @ g.clamp(-0.1, 0.1)), two),
    "normalising": (torch.tanh, lambda g, y, x: g / g.norm() * (1 - y * y), one),
    "truncated exp": (torch.exp, lambda g, y, x: g * x.clamp(-1, 0.5).exp(), one),
    "safe root": (torch.sqrt, lambda g, y, x: g / (2 * y).clamp(min=0.5), lambda x, w: (x.pow(4),)),
    "damped root": (torch.sqrt, lambda g, y, x: g / (2 * y + 0.2), lambda x, w: (x * x,)),
    "projection": (lambda x: F.normalize(x), lambda g, y, x: g, lambda x, w: (x / 2,)),
    "penalty": (torch.tanh, lambda g, y, x: g * (1 - y * y) + 0.3 * x, one),
    "one-step implicit": (fixed_point, lambda g, y, x: g * (1 - y * y), one),
    "compressed": (torch.matmul, lambda g, y, x, w: (g @ w.T, four_bits(x).T @ g), two),
    "sparsified": (torch.tanh, lambda g, y, x: F.dropout(g) * (1 - y * y), one),
    "top-k gradient": (
        torch.matmul,
        lambda g, y, x, w: ((g * (g.abs() >= g.abs().median())) @ w.T, x.T @ g),
        two,
    ),
    "feedback alignment": (
        lambda x, w, b: x @ w,
        lambda g, y, x, w, b: (g @ b, x.T @ g, None),
        lambda x, w: (x, w, torch.randn(6, 6)),
    ),
    "constant target": (
        lambda x, t: (x - t) ** 2,
        lambda g, y, x, t: (2 * g * (x - t), None),
        lambda x, w: (x, x @ w),
    ),
}
WRONG = {
    "no chain rule": (torch.tanh, lambda g, y, x: 1 - y * y, one),
    "no derivative": (torch.tanh, lambda g, y, x: g, one),
    "sum for product": (torch.tanh, lambda g, y, x: g + 1 - y * y, one),
    "input for output": (torch.sigmoid, lambda g, y, x: g * x * (1 - x), one),
    "gradient for input": (torch.relu, lambda g, y, x: g * (g > 0), one),
    "inverted mask": (torch.relu, lambda g, y, x: g * (x < 0), one),
    "no mask": (torch.relu, lambda g, y, x: g, one),
    "scan without its carry": (decayed_sums, lambda g, y, x: g, one),
    "no leak": (lambda x: F.leaky_relu(x, 0.2), lambda g, y, x: g * (x > 0), one),
    "missing factor": (torch.square, lambda g, y, x: g * x, one),
    "mean for sum": (lambda x: x.square().mean(), lambda g, y, x: 2 * g * x, one),
    "missing term": (F.silu, lambda g, y, x: g * x.sigmoid(), one),
    "diagonal softmax": (lambda x: x.softmax(1), lambda g, y, x: g * y * (1 - y), one),
    "norm without its mean": (layer_norm, lambda g, y, x: layer_norm_gradient(g, y, x, (0, 1)), one),
    "swapped": (torch.mul, lambda g, y, a, b: (g * a, g * b), lambda x, w: (x, x @ w)),
    "not transposed": (torch.matmul, lambda g, y, x, w: (g @ w, x.T @ g), two),
    "not reversed": (lambda x: x.cumsum(0), lambda g, y, x: g.cumsum(0), one),
    "forgotten weight": (torch.matmul, lambda g, y, x, w: (g @ w.T, None), two),
    "not conjugated": (torch.exp, lambda g, y, x: g * y, lambda x, w: (torch.complex(x, x @ w),)),
}


def report_on(forward, backward, arguments, seed=0):
    torch.manual_seed(seed)
    x, w = (torch.nn.Parameter(torch.randn(rows, 6)) for rows in (12, 6))
    with gv.doctor() as report:
        result = function(forward, backward).apply(*arguments(x, w))
        torch.autograd.grad((result * torch.randn_like(result)).real.sum(), (x, w), allow_unused=True)
    assert not report._session.watch.failures
    return report


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_backward_is_not_reported(name):
    report = report_on(*RIGHT[name])
    assert not report.findings, report
    assert name == "half inside" or not [note for note in report.notes if "Custom" in note]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * (i % 2)) for i, name in enumerate(DELIBERATE)]
)
def test_a_deliberate_one_is_a_note(name):
    report = report_on(*DELIBERATE[name])
    assert not report.findings, report
    if torch.get_default_device().type == "cpu":  # Without float64, a small difference may go unseen.
        assert any("looks deliberate" in note for note in report.notes), report


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_one_is_a_finding(name):
    report = report_on(*WRONG[name])
    assert [finding.kind for finding in report.findings][:1] == ["wrong-gradient"], report
