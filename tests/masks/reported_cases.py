"""NaN gradients caused by elements that the loss never uses, in plain PyTorch.

CASES    The loss is finite and has a gradient, but stock autograd returns NaN.
         `oracle` computes the same loss without evaluating the unused elements.
GENUINE  The loss is finite and the non-finite gradient arises in an element that IS
         used. A repair tool must leave it visible (or raise), never turn it into 0.

Call `case.naive(*case.inputs())`. Inputs are fresh leaves in the widest dtype; those with
requires_grad are differentiated. Unused elements have a gradient of exactly 0.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.masks.assertions import DEVICE, WIDEST

NAN, INF = float("nan"), float("inf")


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], tuple[Tensor, ...]]
    naive: Callable[..., Tensor]
    oracle: Callable[..., Tensor] | None


CASES: list[Case] = []
GENUINE: list[Case] = []


def masked(name, inputs, naive, oracle):
    CASES.append(Case(name, inputs, naive, oracle))


def genuine(name, inputs, naive):
    GENUINE.append(Case(name, inputs, naive, None))


def var(values):
    return torch.as_tensor(values, dtype=WIDEST).clone().requires_grad_()


def const(values):
    return torch.as_tensor(values, dtype=WIDEST).clone()


@torch.compiler.assume_constant_result
def noise(seed, *shape):
    """Repeatable values that leave the global generator alone."""
    values = torch.randn(
        *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return values.to(WIDEST).to(DEVICE)


def put(t, index, value):
    t = t.clone()
    t[index] = value
    return t


def mean(terms):
    terms = list(terms)
    return sum(terms) / len(terms)


# ---------------------------------------------------------------- torch.where

masked(
    "where_divide_by_zero",
    lambda: (var([0.0, 0.5, -2.0]),),
    lambda x: torch.where(x.abs() < 0.01, x, 3 / x).sum(),
    lambda x: sum(v if v.abs() < 0.01 else 3 / v for v in x),
)


masked(
    "where_log_of_zero_scalar_fallback",
    lambda: (var([0.0, 0.7, 3.0]),),
    lambda x: x.log().where(x > 0.1, -5.0).sum(),
    lambda x: sum(v.log() if v > 0.1 else -5.0 for v in x),
)


masked(
    "where_sigmoid_both_branches_overflow",
    lambda: (var([-800.0, -0.4, 1.2, 800.0]),),
    lambda x: torch.where(x >= 0, 1 / (1 + (-x).exp()), x.exp() / (1 + x.exp())).sum(),
    lambda x: sum(1 / (1 + (-v).exp()) if v >= 0 else v.exp() / (1 + v.exp()) for v in x),
)

masked(
    "where_nested_three_regimes",
    lambda: (var([0.3, 1.0, 2.0]),),
    lambda x: torch.where(x < 0.999, (1 / x).acosh(), torch.where(x > 1.001, (1 / x).acos(), x - 1)).sum(),
    lambda x: sum((1 / v).acosh() if v < 0.999 else (1 / v).acos() if v > 1.001 else v - 1 for v in x),
)


masked(
    "where_gamma_curve_pow_base_zero",
    lambda: (var([0.0, 0.001, 0.4, 0.9]),),
    lambda x: torch.where(x > 0.0031308, 1.055 * x ** (1 / 2.4) - 0.055, 12.92 * x).sum(),
    lambda x: sum(1.055 * v ** (1 / 2.4) - 0.055 if v > 0.0031308 else 12.92 * v for v in x),
)


masked(
    "where_entropy_zero_probability",
    lambda: (var([0.0, 0.2, 0.8]),),
    lambda p: -torch.where(p > 1e-3, p * p.log(), 0.0).sum(),
    lambda p: -sum(v * v.log() for v in p if v > 1e-3),
)

masked(
    "where_kl_learned_target_with_zeros",
    lambda: (var([0.3, 0.0, 0.7]), var([0.2, -0.4, 1.0])),
    lambda q, z: torch.where(q > 1e-3, q * (q.log() - z.log_softmax(0)), 0.0).sum(),
    lambda q, z: sum(a * (a.log() - b) for a, b in zip(q, z.log_softmax(0), strict=True) if a > 1e-3),
)


masked(
    "where_heading_atan2_of_ratio_at_origin",
    lambda: (var([0.0, 1.0, -0.5]), var([0.0, 2.0, 0.7])),
    lambda y, x: torch.where(x.hypot(y) > 0.01, torch.atan2(y / x.hypot(y), x / x.hypot(y)), 0.0).sum(),
    lambda y, x: sum(
        torch.atan2(b / a.hypot(b), a / a.hypot(b)) for b, a in zip(y, x, strict=True) if a.hypot(b) > 0.01
    ),
)


masked(
    "where_lgamma_at_pole",
    lambda: (var([0.0, -2.0, 3.5]),),
    lambda x: torch.where(x > 0.5, x.lgamma(), x).sum(),
    lambda x: sum(v.lgamma() if v > 0.5 else v for v in x),
)

masked(
    "where_atanh_and_erfinv_at_edge",
    lambda: (var([1.0, -1.0, 0.4]),),
    lambda x: torch.where(x.abs() < 0.99, x.atanh() + x.erfinv(), 4 * x).sum(),
    lambda x: sum(v.atanh() + v.erfinv() if v.abs() < 0.99 else 4 * v for v in x),
)


masked(
    "where_unit_vectors_zero_row",
    lambda: (var([[1.0, 2.0, -2.0], [0.0, 0.0, 0.0]]), const([0.3, -0.2, 0.9])),
    lambda v, d: (
        torch.where(v.norm(dim=1, keepdim=True) > 0.01, v / v.norm(dim=1, keepdim=True), v) @ d
    ).sum(),
    lambda v, d: sum((r / r.norm() if r.norm() > 0.01 else r) @ d for r in v),
)


def _rotate(w, p):
    angle = w.square().sum(-1, keepdim=True).sqrt()
    wp = torch.linalg.cross(w, p)
    return p + angle.sin() / angle * wp + (1 - angle.cos()) / angle**2 * torch.linalg.cross(w, wp)


masked(
    "where_rotation_exp_at_identity",
    lambda: (var([[0.0, 0.0, 0.0], [0.3, -0.5, 0.2]]), const(noise(1, 2, 3))),
    lambda w, p: torch.where(
        w.square().sum(-1, keepdim=True) > 1e-8, _rotate(w, p), p + torch.linalg.cross(w, p)
    ).sum(),
    lambda w, p: sum(
        (_rotate(a, b) if a @ a > 1e-8 else b + torch.linalg.cross(a, b)).sum()
        for a, b in zip(w, p, strict=True)
    ),
)


def _quat_log(q):
    s = q[..., 1:].square().sum(-1, keepdim=True).sqrt()
    return q[..., 1:] * torch.atan2(s, q[..., :1]) / s


masked(
    "where_rotation_log_at_identity",
    lambda: (var([[1.0, 0.0, 0.0, 0.0], [0.8, 0.36, 0.0, -0.48]]),),
    lambda q: torch.where(
        q[:, 1:].square().sum(1, keepdim=True) > 1e-8, _quat_log(q), q[:, 1:] / q[:, :1]
    ).sum(),
    lambda q: sum((_quat_log(r) if r[1:] @ r[1:] > 1e-8 else r[1:] / r[0]).sum() for r in q),
)


masked(
    "where_complex_phase_at_zero",
    lambda: (var([0.0, 1.0, -0.3]), var([0.0, 0.5, 2.0])),
    lambda a, b: torch.where(torch.complex(a, b).abs() > 0.01, torch.complex(a, b).log().imag, 0.0).sum(),
    lambda a, b: sum(z.log().imag for z in torch.complex(a, b) if z.abs() > 0.01),
)


# ------------------------------------------- other ways of dropping elements

masked(
    "masked_fill_inverse_sqrt_degree",
    lambda: (var([0.0, 4.0, 2.0]),),
    lambda d: d.rsqrt().masked_fill(d < 0.5, 0.0).sum(),
    lambda d: sum(v.rsqrt() for v in d if v >= 0.5),
)

masked(
    "boolean_index_after_division",
    lambda: (var([1.0, -2.0, 3.0]), const([2.0, 0.0, 4.0])),
    lambda x, n: (x / n)[n != 0].sum(),
    lambda x, n: sum(a / b for a, b in zip(x, n, strict=True) if b != 0),
)


masked(
    "slice_drops_first_ratio",
    lambda: (var([0.0, 1.0, 2.5, 4.0]),),
    lambda x: (x.diff() / x[:-1])[1:].sum(),
    lambda x: sum((x[i + 1] - x[i]) / x[i] for i in (1, 2)),
)


masked(
    "nll_loss_log_of_zero_other_class",
    lambda: (var([[0.0, 0.6, 0.4], [0.9, 0.0, 0.1]]),),
    lambda p: F.nll_loss(p.log(), torch.tensor([2, 0])),
    lambda p: -(p[0, 2].log() + p[1, 0].log()) / 2,
)

masked(
    "index_select_skips_bad_row",
    lambda: (var([[1.0, 4.0], [-1.0, 0.0], [9.0, 2.0]]),),
    lambda x: x.sqrt().index_select(0, torch.tensor([2, 0, 2])).sum(),
    lambda x: 2 * x[2].sqrt().sum() + x[0].sqrt().sum(),
)


def _overwrite(x):
    y = 1 / x
    y[x.abs() < 0.01] = 0.0
    return y.sum()


masked(
    "in_place_overwrite_of_bad_values",
    lambda: (var([0.0, 2.0, -4.0]),),
    _overwrite,
    lambda x: sum(1 / v for v in x if v.abs() >= 0.01),
)


masked(
    "nan_to_num_after_log",
    lambda: (var([-1.0, 2.0, 0.5]),),
    lambda x: (x * x.log()).nan_to_num(0.0).sum(),
    lambda x: sum(v * v.log() for v in x if v > 0),
)

masked(
    "nansum_shared_scale",
    lambda: (var(0.8), const([3.0, NAN, -1.5])),
    lambda k, data: (k * data).nansum(),
    lambda k, data: sum(k * v for v in data if not v.isnan()),
)


masked(
    "nanmedian_of_ratios",
    lambda: (var(1.5), const([2.0, NAN, 5.0, 0.5])),
    lambda k, data: (data / k).nanmedian(),
    lambda k, data: data[0] / k,
)


masked(
    "minimum_loser_is_infinite",
    lambda: (var([0.0, 4.0]), var([2.0, 1.0])),
    lambda x, cap: torch.minimum(1 / x.square(), cap).sum(),
    lambda x, cap: sum(1 / v**2 if v**2 * c > 1 else c for v, c in zip(x, cap, strict=True)),
)

masked(
    "max_over_dim_losers_are_log_zero",
    lambda: (var([[0.0, 0.7, 0.3], [0.6, 0.0, 0.4]]),),
    lambda p: p.log().max(1).values.sum(),
    lambda p: p[0, 1].log() + p[1, 0].log(),
)


masked(
    "clamp_after_overflowing_exp",
    lambda: (var([0.3, 750.0]),),
    lambda x: x.exp().clamp(max=10.0).sum(),
    lambda x: sum(v.exp() if v < 2.302585 else 10.0 for v in x),
)


masked(
    "relu_hinge_inactive_at_zero_distance",
    lambda: (var([[1.0, 2.0], [0.0, 1.0]]), var([[1.0, 2.0], [2.0, -1.0]])),
    lambda a, b: F.relu((a - b).square().sum(1).sqrt() - 1).sum(),
    lambda a, b: sum((d @ d).sqrt() - 1 for d in a - b if d @ d > 1),
)

# The zeros below come from multiplying by a constant mask, not from a selection op.
# Compare GENUINE "sqrt_times_sqrt", where the zero factor depends on the input.
masked(
    "multiply_by_bool_mask",
    lambda: (var([0.0, 4.0, 1.0]),),
    lambda x: (x.sqrt() * (x > 0.5)).sum(),
    lambda x: sum(v.sqrt() for v in x if v > 0.5),
)

masked(
    "multiply_by_float_padding_mask",
    lambda: (var([[3.0, 4.0], [0.0, 0.0]]), const([1.0, 0.0])),
    lambda v, keep: (v.square().sum(1).sqrt() * keep).sum() / keep.sum(),
    lambda v, keep: mean((r @ r).sqrt() for r, k in zip(v, keep, strict=True) if k),
)

# The reverse order: in backward the inf comes first and the mask's zero meets it later.
masked(
    "mask_multiplied_before_sqrt",
    lambda: (var([2.0, 3.0, 5.0]), const([1.0, 0.0, 1.0])),
    lambda x, keep: (x * keep).sqrt().sum(),
    lambda x, keep: sum(v.sqrt() for v, k in zip(x, keep, strict=True) if k),
)

# ------------------------------------------------------- pairwise distances


def _distances(p):
    return (p[:, None] - p[None]).square().sum(-1).sqrt()


masked(
    "fill_diagonal_of_inverse_cdist",
    lambda: (var(noise(3, 4, 3)), var([1.0, -1.0, 0.5, 2.0])),
    lambda p, q: (q[:, None] * q / torch.cdist(p, p)).fill_diagonal_(0).sum(),
    lambda p, q: sum(q[i] * q[j] / (p[i] - p[j]).norm() for i in range(4) for j in range(4) if i != j),
)

masked(
    "nearest_neighbour_self_masked_with_inf",
    lambda: (var(noise(4, 4, 2)),),
    lambda p: _distances(p).masked_fill(torch.eye(4, dtype=torch.bool), INF).amin(1).sum(),
    lambda p: sum(min((p[i] - p[j]).norm() for j in range(4) if j != i) for i in range(4)),
)

# ----------------------------------------------------------- missing labels


masked(
    "huber_loss_nan_targets",
    lambda: (var([0.1, 3.4, -0.8]), const([0.5, 1.0, NAN])),
    lambda p, t: F.huber_loss(p, t, reduction="none").nansum(),
    lambda p, t: F.huber_loss(p[:2], t[:2], reduction="sum"),
)


masked(
    "normal_log_prob_shared_parameters",
    lambda: (var(0.3), var(1.4), const([0.9, NAN, -0.2])),
    lambda m, s, y: -torch.distributions.Normal(m, s, validate_args=False).log_prob(y)[y.isfinite()].sum(),
    lambda m, s, y: -torch.distributions.Normal(m, s).log_prob(y[y.isfinite()]).sum(),
)

# ------------------------------------------------------- log space, softmax

masked(
    "logsumexp_unused_row_all_minus_inf",
    lambda: (var(noise(7, 2, 3)), const([[0.0, -INF, 0.0], [-INF, -INF, -INF]])),
    lambda x, bias: (x + bias).logsumexp(1)[0],
    lambda x, bias: x[0, [0, 2]].logsumexp(0),
)

# No selection op at all: -inf is the mask, and exp(-inf) supplies the zero.
masked(
    "logsumexp_nested_impossible_state",
    lambda: (var(noise(8, 2, 2)), const([[-INF, -INF], [0.0, -0.5]])),
    lambda x, allowed: (x + allowed).logsumexp(1).logsumexp(0),
    lambda x, allowed: (x[1] + allowed[1]).logsumexp(0),
)

masked(
    "logaddexp_chain_impossible_paths",
    lambda: (var([0.2, -0.7, 1.1]), const([-INF, -INF, 0.0])),
    lambda x, b: torch.logaddexp(torch.logaddexp(x[0] + b[0], x[1] + b[1]), x[2] + b[2]),
    lambda x, b: x[2] + b[2],
)


masked(
    "cross_entropy_ignored_row_all_minus_inf",
    lambda: (var(noise(10, 2, 3)), const([[0.0, 0.0, -INF], [-INF, -INF, -INF]])),
    lambda z, bias: F.cross_entropy(z + bias, torch.tensor([1, -100])),
    lambda z, bias: -z[0, :2].log_softmax(0)[1],
)

masked(
    "entropy_of_masked_logits_nan_to_num",
    lambda: (var([0.4, -0.3, 1.5]), const([0.0, -INF, 0.0])),
    lambda z, bias: -((z + bias).softmax(0) * (z + bias).log_softmax(0)).nan_to_num().sum(),
    lambda z, bias: -(z[[0, 2]].softmax(0) * z[[0, 2]].log_softmax(0)).sum(),
)


# ------------------- shared weights: the NaN is summed inside one backward op

masked(
    "broadcast_scale_over_nan_padding",
    lambda: (const(put(noise(14, 3, 2), (1, 0), NAN)), var([0.5, -1.5]), var([0.1, 0.2])),
    lambda x, a, b: torch.where(x.isnan(), 0.0, (a * x + b).tanh()).sum(),
    lambda x, a, b: sum(
        (a[j] * x[i, j] + b[j]).tanh() for i in range(3) for j in range(2) if not x[i, j].isnan()
    ),
)

masked(
    "linear_nan_padded_row",
    lambda: (const(put(noise(15, 4, 3), 2, NAN)), var(noise(16, 2, 3)), var([0.1, -0.1])),
    lambda x, w, b: F.linear(x, w, b)[x.isfinite().all(1)].square().sum(),
    lambda x, w, b: F.linear(x[[0, 1, 3]], w, b).square().sum(),
)


def _mlp(x, w1, gain, w2):
    return F.gelu(F.layer_norm(x @ w1, (4,), gain)) @ w2


masked(
    "mlp_with_layer_norm_nan_padded_tokens",
    lambda: (
        const(put(noise(17, 2, 3, 3), (1, 2), NAN)),
        var(noise(18, 3, 4)),
        var(noise(19, 4)),
        var(noise(20, 4)),
    ),
    lambda x, *w: _mlp(x, *w).masked_fill(x.isnan().any(-1), 0.0).sum(),
    lambda x, *w: _mlp(x[0], *w).sum() + _mlp(x[1, :2], *w).sum(),
)

masked(
    "einsum_quadratic_form_inf_row",
    lambda: (const(put(noise(21, 3, 2), 0, INF)), var(noise(22, 2, 2))),
    lambda x, m: torch.einsum("bi,ij,bj->b", x, m, x)[1:].sum(),
    lambda x, m: sum(r @ m @ r for r in x[1:]),
)


def _recur(xs, wx, wh):
    h, states = wh.new_zeros(2), []
    for x in xs:
        h = (wx @ x + wh @ h).tanh()
        states.append(h)
    return torch.stack(states)


masked(
    "rnn_steps_past_sequence_end",
    lambda: (const(put(noise(25, 4, 3), 3, NAN)), var(noise(26, 2, 3)), var(noise(27, 2, 2))),
    lambda xs, wx, wh: _recur(xs, wx, wh)[2].sum(),
    lambda xs, wx, wh: _recur(xs[:3], wx, wh)[2].sum(),
)


# --------------------------------------------- one bad matrix in a batch


def _good_and(bad):
    return var([[[2.0, 0.4], [0.4, 1.0]], bad])


def _sym(a):
    return (a + a.mT) / 2


def _cholesky_loss(a):
    factor, info = torch.linalg.cholesky_ex(_sym(a))
    return factor[info == 0].diagonal(dim1=-2, dim2=-1).log().sum()


masked(
    "cholesky_ex_failed_member_dropped",
    lambda: (_good_and([[0.0, 0.0], [0.0, 0.0]]),),
    _cholesky_loss,
    lambda a: torch.linalg.cholesky(_sym(a[0])).diagonal().log().sum(),
)

masked(
    "eigh_repeated_eigenvalue_member_dropped",
    lambda: (_good_and([[1.0, 0.0], [0.0, 1.0]]),),
    lambda a: torch.linalg.eigh(_sym(a)).eigenvectors[0, 0, 0].square(),
    lambda a: torch.linalg.eigh(_sym(a[0])).eigenvectors[0, 0].square(),
)


masked(
    "inv_ex_singular_member_dropped",
    lambda: (_good_and([[1.0, 2.0], [2.0, 4.0]]),),
    lambda a: (lambda r: r.inverse[r.info == 0].sum())(torch.linalg.inv_ex(a)),
    lambda a: torch.linalg.inv(a[0]).sum(),
)


# --------------------------------------------------------- second derivative


def _force_penalty(energy):
    def loss(p, k):
        (force,) = torch.autograd.grad(energy(p, k), p, create_graph=True)
        return force[:2].square().sum()

    return loss


masked(
    "double_backward_norm_of_padding_atom",
    lambda: (var([[1.0, 0.5], [-0.3, 0.8], [0.0, 0.0]]), var(1.7)),
    _force_penalty(lambda p, k: (-k * p.norm(dim=1))[:2].exp().sum()),
    _force_penalty(lambda p, k: (-k * p[:2].norm(dim=1)).exp().sum()),
)

# ==================================================================== GENUINE
# In the first group a zero arrives from upstream, exactly as it would from a mask, but it
# is the value of a derivative. Treating 0 * inf as 0 gives a finite and WRONG answer.

genuine(
    "sqrt_then_square",  # one-sided derivative is 1
    lambda: (var([0.0, 4.0]),),
    lambda x: (x.sqrt() ** 2).sum(),
)

genuine(
    "sqrt_times_sqrt",  # 1
    lambda: (var([0.0, 4.0]),),
    lambda x: (x.sqrt() * x.sqrt()).sum(),
)

genuine(
    "cos_of_sqrt",  # -1/2
    lambda: (var([0.0, 1.0]),),
    lambda x: x.sqrt().cos().sum(),
)


genuine(
    "log_zero_in_chosen_branch",  # 1
    lambda: (var([0.0, 2.0, -1.0]),),
    lambda x: torch.where(x >= 0, x.log().exp(), x).sum(),
)

genuine(
    "mixture_weight_zero_in_log_space",  # exp(1 - 0.2), although exp(-inf) = 0 upstream
    lambda: (var([0.0, 1.0]), const([1.0, 0.2])),
    lambda w, ll: (w.log() + ll).logsumexp(0),
)


genuine(
    "selected_zero_looks_like_unselected_zero",  # element 0: true 1; element 1: masked
    lambda: (var([0.0, -1.0, 4.0]),),
    lambda x: torch.where(x >= 0, x.sqrt(), x).square().sum(),
)

# In this group the derivative is infinite, overflows float64, or does not exist.


genuine(
    "floor_at_zero_then_sqrt",  # where, because clamp's slope at its bound varies by version
    lambda: (var([0.0, 4.0]),),
    lambda x: torch.where(x < 0, 0.0, x).sqrt().sum(),
)

genuine("acos_at_one_used", lambda: (var([1.0, 0.0]),), lambda c: c.acos().sum())


genuine(
    "coincident_points_off_the_diagonal",
    lambda: (var([[1.0, 2.0], [1.0, 2.0], [0.0, 3.0]]),),
    lambda p: _distances(p).triu(1).sum(),
)


genuine("mask_misses_one_bad_element", lambda: (var([-1.0, 0.0, 9.0]),), lambda x: x.sqrt()[1:].sum())

genuine(
    "eigenvector_of_repeated_eigenvalue_used",
    lambda: (var([[1.0, 0.0], [0.0, 1.0]]),),
    lambda a: torch.linalg.eigh(a).eigenvectors[:, 0].sum(),
)
