"""Each faulty loss is named, and its fix gives the gradient of a formula written out by hand. Look-alikes are left."""

import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, MixtureSameFamily, Normal

import gradvalve as gv

N, CLASSES = 12, 3


def problem():
    """`z` are logits, `c` their labels; `p` and `q` are predictions of shape (N, 1), `y` and `w` data of (N,)."""
    torch.manual_seed(0)
    x, layer, free = torch.randn(N, 4), nn.Linear(4, CLASSES + 2), nn.Parameter(torch.randn(N))
    y = x[:, 0] + 0.1 * torch.randn(N)
    data = dict(x=x, y=y, w=torch.rand(N), b=(y > 0).float(), c=x[:, :CLASSES].argmax(1), free=free)
    data |= dict(soft=x[:, :CLASSES].softmax(1), tau=torch.linspace(0.05, 0.95, N), rows=torch.arange(N))

    def forward():
        z, p, q = layer(x).split([CLASSES, 1, 1], 1)
        return types.SimpleNamespace(z=z, p=p, q=q, s=p[:, 0], t=q[:, 0], **data)

    layer.free = free
    return layer, forward


def examined(loss_of):
    layer, forward = problem()
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    with gv.doctor() as report, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(forward()).backward()
            optimizer.step()
    assert not report._session.watch.failures
    return [finding for finding in report.findings if finding.kind == "suspect-loss"]


def gradient_of(loss_of):
    layer, forward = problem()
    return torch.autograd.grad(loss_of(forward()), layer.weight)[0]


def log_likelihoods(v):
    return (v.z.exp() / v.z.exp().sum(1, keepdim=True)).log()


def likelihood(v):
    return -sum(log_likelihoods(v)[i, v.c[i]] for i in range(N)) / N


def divergence(v):
    return -(v.soft * log_likelihoods(v)).sum() / N


def binary(v):
    return sum((1 + (-v.s[i] if v.b[i] else v.s[i]).exp()).log() for i in range(N)) / N


def squares(v):
    return sum((v.s[i] - v.y[i]) ** 2 for i in range(N)) / N


def temporal_difference(v):
    return sum((v.s[i] - v.y[i] - 0.9 * v.b[i] * v.t[i].item()) ** 2 for i in range(N)) / N


def policy_gradient(v):
    return -sum(log_likelihoods(v)[i, v.c[i]] * v.y[i] for i in range(N)) / N


def clipped_surrogate(log_ratio, advantage):
    ratio = log_ratio.exp()
    return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def chosen(v):
    return v.z.log_softmax(1).gather(1, v.c[:, None])


bce, with_logits = F.binary_cross_entropy, F.binary_cross_entropy_with_logits
# The fault, words of its fix, the loss once that is applied, and what it should be.
CURES = {
    "cross_entropy": (
        lambda v: F.cross_entropy(v.z.softmax(1), v.c),
        "remove the first softmax",
        lambda v: F.cross_entropy(v.z, v.c),
        likelihood,
    ),
    "Categorical": (
        lambda v: -(Categorical(logits=v.z.softmax(1)).log_prob(v.c) * v.y).mean(),
        "probs=",
        lambda v: -(Categorical(probs=v.z.softmax(1)).log_prob(v.c) * v.y).mean(),
        policy_gradient,
    ),
    "with_logits": (
        lambda v: with_logits(v.p.sigmoid().view(-1), v.b),
        "remove the first sigmoid",
        lambda v: with_logits(v.p.view(-1), v.b),
        binary,
    ),
    "nll_loss of probabilities": (
        lambda v: F.nll_loss(v.z.softmax(1), v.c),
        "log_softmax in place",
        lambda v: F.nll_loss(v.z.log_softmax(1), v.c),
        likelihood,
    ),
    "nll_loss of scores": (
        lambda v: F.nll_loss(v.z, v.c),
        "F.cross_entropy",
        lambda v: F.cross_entropy(v.z, v.c),
        likelihood,
    ),
    "kl_div of scores": (
        lambda v: F.kl_div(v.z, v.soft, reduction="batchmean"),
        "F.log_softmax",
        lambda v: F.kl_div(F.log_softmax(v.z, 1), v.soft, reduction="batchmean"),
        divergence,
    ),
    "softmax over the batch": (
        lambda v: F.nll_loss(v.z.log_softmax(0), v.c),
        "dim=-1",
        lambda v: F.nll_loss(v.z.log_softmax(dim=-1), v.c),
        likelihood,
    ),
    "squares": (
        lambda v: ((v.p - v.y) ** 2).mean(),
        "squeeze(1) on the (12, 1) one",
        lambda v: ((v.p.squeeze(1) - v.y) ** 2).mean(),
        squares,
    ),
    "a TD target": (
        lambda v: F.mse_loss(v.p, v.y[:, None] + 0.9 * v.b * v.t.detach()),
        "unsqueeze(1) on the other",
        lambda v: F.mse_loss(v.p, v.y[:, None] + (0.9 * v.b * v.t.detach()).unsqueeze(1)),
        temporal_difference,
    ),
    "a policy gradient": (
        lambda v: -(chosen(v) * v.y).mean(),
        "squeeze(1)",
        lambda v: -(chosen(v).squeeze(1) * v.y).mean(),
        policy_gradient,
    ),
}
FAULTS = {
    "views, a cast and dropout": lambda v: F.cross_entropy(
        F.dropout(v.z.softmax(1)).bfloat16().float().view(2, -1, CLASSES).transpose(1, 2), v.c.view(2, -1)
    ),
    "stacked rows": lambda v: F.cross_entropy(torch.stack([row.softmax(0) for row in v.z]), v.c),
    "a softmax by hand": lambda v: F.cross_entropy(v.z.exp() / v.z.exp().sum(1, keepdim=True), v.c),
    "an ensemble": lambda v: F.cross_entropy((v.z.softmax(1) + (2 * v.z).softmax(1)) / 2, v.c),
    "a temperature": lambda v: F.kl_div((v.z.softmax(1) / 2).log_softmax(1), v.soft, reduction="sum"),
    "sigmoids as class scores": lambda v: F.cross_entropy(v.z.sigmoid(), v.c),
    "softmax twice, as probs": lambda v: -Categorical(v.z.softmax(1).softmax(1)).log_prob(v.c).mean(),
    "sigmoid twice": lambda v: bce(v.s.sigmoid().sigmoid(), v.b),
    "Bernoulli given probabilities": lambda v: -Bernoulli(logits=v.s.sigmoid()).log_prob(v.b).mean(),
    "kl_div of probabilities": lambda v: 4 * F.kl_div(v.z.softmax(1), v.soft, reduction="batchmean"),
    "the log of a softmax over the batch": lambda v: F.nll_loss((v.z.softmax(0) + 1e-9).log(), v.c),
    "mse_loss": lambda v: F.mse_loss(v.p, v.y),
    "l1_loss, with the target as the column": lambda v: F.l1_loss(v.s, v.y[:, None]),
    "huber_loss, weighted": lambda v: (F.huber_loss(v.p, v.y, reduction="none") * v.w).mean(),
    "absolute errors": lambda v: (v.y - v.p).abs().sum() / N,
    "a root mean square": lambda v: (v.s - v.y.view(-1, 1)).square().mean().sqrt(),
    "a difference times itself": lambda v: ((d := v.p - v.y) * d).mean(),
    "Charbonnier": lambda v: ((v.p - v.y) ** 2 + 1e-6).sqrt().mean(),
    "Huber by hand": lambda v: torch.where((d := (v.p - v.y).abs()) < 1, d**2 / 2, d - 0.5).mean(),
    "log-cosh": lambda v: (v.p - v.y).cosh().log().mean(),
    "as many timesteps as sequences": lambda v: F.mse_loss(v.p[:9].view(3, 3, 1), v.y[:9].view(3, 3)),
    "targets on a grid, as the samples are": lambda v: F.mse_loss(v.p.square().cumsum(0), v.tau),
    "sigmoid twice, in a Dice loss": lambda v: (
        1 - 2 * ((p := v.s.sigmoid().sigmoid()) * v.b).sum() / (p.sum() + v.b.sum())
    ),
    "a norm": lambda v: torch.linalg.norm(v.p - v.y),
    "images": lambda v: F.mse_loss(v.z.view(N, 1, 1, CLASSES), v.soft.view(N, 1, CLASSES)),
    "a line with no layer": lambda v: ((v.free[0] * v.x[:, :1] + v.free[1] - v.y) ** 2).mean(),
    "weights of the samples": lambda v: ((v.p - v.y[:, None]) ** 2 * v.w).mean(),
    "cross-entropy by hand": lambda v: (
        -(v.b * v.p.sigmoid().log() + (1 - v.b) * (-v.p).sigmoid().log()).mean()
    ),
    "images by hand": lambda v: (v.z.view(N, 1, 1, -1).tanh() - v.soft[:, None]).abs().mean(),
    "stacked steps": lambda v: -(torch.stack([row[:1] for row in v.z.log_softmax(1)]) * v.y).sum(),
    "a hinge": lambda v: F.relu(1 - v.y.sign() * v.p).mean(),
    "Normal": lambda v: -Normal(v.p, v.q.exp()).log_prob(v.y).sum(-1).mean(),
    "Bernoulli": lambda v: -Bernoulli(logits=v.p).log_prob(v.b).mean(),
    "actions as a column": lambda v: -(Categorical(logits=v.z).log_prob(v.c[:, None]) * v.y).mean(),
    "a mask of ends": lambda v: F.smooth_l1_loss(v.s, (v.y + 0.9 * v.b * v.q).detach()),
    "a target that is not detached": lambda v: F.mse_loss(v.p, v.y + 0.9 * v.b * v.q),
    "an advantage": lambda v: -(chosen(v)[:, 0] * (v.y - v.p).detach()).mean(),
    "a ratio": lambda v: clipped_surrogate(chosen(v) + v.w, v.y),
    "a clipped surrogate": lambda v: clipped_surrogate(v.s - v.s.detach(), v.y[:, None]),
}


def pinball(error, tau):
    return torch.max(tau * error, (tau - 1) * error).mean()


def with_metrics(v):
    metrics = F.cross_entropy(v.z.softmax(1), v.c).item(), F.mse_loss(v.p, v.y).item()
    return F.cross_entropy(v.z, v.c) + 0 * sum(metrics)


def contrastive(v):
    scores = v.z @ v.soft.T
    return F.nll_loss(scores.log_softmax(0), v.rows) + F.nll_loss(scores.log_softmax(1), v.rows)


HEALTHY = {
    "soft targets": lambda v: F.cross_entropy(v.z, (2 * v.z).softmax(1)) + with_logits(v.s, v.t.sigmoid()),
    "log_softmax twice": lambda v: F.cross_entropy(v.z.log_softmax(1), v.c),
    "the log of probabilities": lambda v: F.cross_entropy(v.z.softmax(1).log(), v.c),
    "attention": lambda v: F.cross_entropy((v.z @ v.z.T).softmax(1) @ v.z, v.c),
    "a gate": lambda v: F.cross_entropy(v.p.sigmoid() * v.z, v.c),
    "a gate on fixed logits": lambda v: F.cross_entropy(v.p.sigmoid() * v.x[:, :CLASSES], v.c),
    "a router": lambda v: F.mse_loss((v.z.sigmoid().softmax(1) * v.z).sum(1), v.y),
    "attention that is normalised twice": lambda v: F.mse_loss((v.z.softmax(0).softmax(1) * v.z).sum(1), v.y),
    "a soft cap": lambda v: F.cross_entropy(30 * (v.z / 7.5).sigmoid(), v.c),
    "gumbel": lambda v: F.mse_loss(F.gumbel_softmax(v.z.softmax(1).log()), v.soft),
    "a mixture of softmaxes": lambda v: F.nll_loss(
        (v.z.softmax(1) / 2 + (2 * v.z).softmax(1) / 2).log(), v.c
    ),
    "smooth pooling": lambda v: F.mse_loss(v.z.sigmoid().logsumexp(1) - 1, v.y),
    "a focal loss": lambda v: F.nll_loss((1 - v.z.softmax(1)) ** 2 * v.z.log_softmax(1), v.c),
    "nll_loss as a gather": lambda v: -(-F.nll_loss(v.z.softmax(1), v.c, reduction="none")).log().mean(),
    "cross-entropy in two terms": lambda v: F.nll_loss(v.z, v.c) + v.z.logsumexp(1).mean(),
    "masked classes": lambda v: F.nll_loss(v.z.log_softmax(1).masked_fill(v.soft < 0.1, -9), v.c),
    "both ways of a contrastive loss": contrastive,
    "metrics": with_metrics,
    "a term whose weight is zero": lambda v: F.mse_loss(v.s, v.y) + 0 * F.mse_loss(v.p, v.y),
    "a mean of differences": lambda v: (v.p - v.t).mean(),
    "ranking": lambda v: F.softplus(-(v.y[:, None] - v.y).sign() * (v.p - v.s)).mean(),
    "matching differences": lambda v: ((v.p - v.s) - (v.y[:, None] - v.y)).square().mean(),
    "a squared hinge on a bank": lambda v: F.relu(1 - (v.p - v.y)).square().mean(),
    "a squared AUC loss": lambda v: (1 - (v.s[:, None] - v.t)).square().mean(),
    "a margin over a bank of scores": lambda v: (1 - (v.p - v.t.detach())).square().mean(),
    "a margin that comes first": lambda v: (1 - v.s[:, None] + v.t).square().mean(),
    "two sets of scores": lambda v: 2 * (v.p - v.y).abs().mean() - (v.p - v.t).abs().mean(),
    "one label for all": lambda v: F.mse_loss(v.p, torch.ones(N)),
    "as many points of a grid": lambda v: (v.p - v.tau).square().mean(),
    "as many anchors": lambda v: (v.s[:, None] - v.w).square().mean(),
    "a Cauchy kernel": lambda v: -(torch.ones(()) / (1 + (v.p - v.y) ** 2)).mean(),
    "pairs of one class": lambda v: torch.where(v.c[:, None] == v.c, (v.p - v.y) ** 2, 0.0).mean(),
    "repulsion": lambda v: -(1 + (v.p - v.y) ** 2).log().mean(),
    "BPR": lambda v: -F.logsigmoid(v.p - v.t).mean(),
    "a kernel": lambda v: -(-((v.p - v.y) ** 2)).exp().mean(),
    "a bandwidth": lambda v: (-((v.p - v.y) ** 2) / ((v.p - v.y) ** 2).mean()).exp().mean(),
    "the energy distance": lambda v: 2 * (v.p - v.y).abs().mean() - (v.p - v.p.T).abs().mean(),
    "the nearest of the others": lambda v: ((v.p - v.y) ** 2).min(1).values.mean(),
    "distances between vectors": lambda v: (v.z[:, None] - v.soft).square().sum(-1).mean(),
    "a transport plan": lambda v: ((v.p - v.y) ** 2 * (v.z @ v.soft.T).softmax(1)).sum(),
    "an outer product": lambda v: F.mse_loss(v.p * v.t, v.x @ v.x.T),
    "a separable field": lambda v: (v.p * v.t - v.y[:, None] * v.w).square().mean(),
    "features": lambda v: F.mse_loss((v.p * v.tau).sin() @ v.free, v.y),
    "as many quantiles": lambda v: pinball(v.y[:, None] - v.s, v.tau),
    "as many Huber quantiles": lambda v: (
        F.huber_loss(v.s, v.y[:, None], reduction="none") * (v.tau - (v.y[:, None] < v.s).float()).abs()
    ).mean(),
    "as many components": lambda v: (
        -MixtureSameFamily(Categorical(logits=v.t), Normal(v.s, 1.0)).log_prob(v.y).mean()
    ),
    "as many expectiles": lambda v: torch.where(
        v.y[:, None] > v.s, v.tau * (v.y[:, None] - v.s) ** 2, (1 - v.tau) * (v.y[:, None] - v.s) ** 2
    ).mean(),
    "as many shared negatives": lambda v: (
        -F.logsigmoid(-(v.z.view(N, 1, -1).tanh() * v.z.sin()).sum(-1)).mean()
    ),
    "as many atoms": lambda v: (
        ((v.y[:, None] + 0.9 * v.tau) * (v.z @ v.soft.T).softmax(1)).sum(1).square().mean()
    ),
    "a variance for each sample": lambda v: F.gaussian_nll_loss(v.p, v.y[:, None], v.t.exp()),
    "a score of samples": lambda v: (v.y[:, None] - v.s).abs().mean() - (v.s - v.s.flip(0)).abs().mean() / 2,
    "a sharpened softmax": lambda v: F.cross_entropy(v.z.softmax(1) / 0.7, v.c),
    "as many draws": lambda v: (
        -Normal(v.free[0] + v.free[1] * torch.randn(N), 1).log_prob(v.y[:, None]).mean()
    ),
    "as many candidate slopes": lambda v: (v.x[:, :1] * v.free.exp() - v.y[:, None]).square().mean(),
}


@pytest.mark.parametrize("name", CURES)
def test_the_fix_gives_the_gradient_of_the_loss_that_was_meant(name):
    faulty, words, fixed, meant = CURES[name]
    (finding,) = examined(faulty)
    assert (finding.file, finding.line) == (__file__, faulty.__code__.co_firstlineno)
    assert words in finding.fix
    assert not examined(fixed)
    torch.testing.assert_close(gradient_of(fixed), gradient_of(meant))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert not torch.allclose(gradient_of(faulty), gradient_of(meant), rtol=0.05)


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_loss_is_one_finding(name):
    assert len(examined(FAULTS[name])) == 1


@pytest.mark.parametrize("name", HEALTHY)
def test_a_loss_that_only_looks_like_one_is_left_alone(name):
    assert not examined(HEALTHY[name])


def test_a_gradient_that_trains_nothing_may_be_of_any_quantity():
    layer, forward = problem()
    with gv.doctor() as report:
        v = forward()
        torch.autograd.grad(F.nll_loss(v.z, v.c), layer.weight)
    assert not report.findings
