"""Programs beyond the reported ones.

MASKED has (inputs, naive, oracle). POISONED has programs of `bad`, a finite number in the oracle and NaN or
inf in the naive run, which the loss never uses. GENUINE has programs whose NaN is in a used element.
"""

import torch
import torch.nn.functional as F

from tests.masks.assertions import WIDEST
from tests.masks.reported_cases import INF, NAN, const, noise, put, var

ZERO_FIRST = lambda: (var([0.0, 4.0, 9.0]),)  # noqa: E731
KEEP = torch.tensor([False, True, True])
BIAS = const([-INF, 0.0, -0.5])


def rest_of_roots(x):
    return x[1:].sqrt().sum()


def assigned(x):
    y = x.new_zeros(5)
    y[1:4] = x.sqrt()
    y[:2] = 1
    return y.sum() - 2


def scaled_in_place(x):
    y = x.sqrt()[None].repeat(2, 1)
    y[0].mul_(KEEP)
    return y[0].sum()


# Each of these drops the first of three square roots, whose slope is infinite, and sums the others.
DROPS = {
    "assignment_to_slices": assigned,
    "in_place_product_on_a_view": scaled_in_place,
    "in_place_relu_on_a_view": lambda x: (x.sqrt() - 1)[None].relu_().sum(),
    "in_place_clamp_on_a_view": lambda x: (x.sqrt() + 0)[None].clamp_(min=1).sum(),
    "topk": lambda x: x.sqrt().topk(2).values.sum(),
    "sort": lambda x: x.sqrt().sort().values[1:].sum(),
    "gather": lambda x: x.sqrt().gather(0, torch.tensor([2, 1])).sum(),
    "take": lambda x: x.sqrt().take(torch.tensor([2, 1])).sum(),
    "masked_select": lambda x: x.sqrt().masked_select(KEEP).sum(),
    "masked_scatter": lambda x: x.sqrt().masked_scatter(~KEEP, const([1.0])).sum(),
    "scatter": lambda x: x.sqrt().scatter(0, torch.tensor([0]), 1.0).sum(),
    "index_fill": lambda x: x.sqrt().index_fill(0, torch.tensor([0]), 1.0).sum(),
    "index_copy": lambda x: x.sqrt().index_copy(0, torch.tensor([0]), const([1.0])).sum(),
    "index_add_to_a_dropped_bin": lambda x: x.new_zeros(2).index_add(0, KEEP.long(), x.sqrt())[1],
    "scatter_add_to_a_dropped_bin": lambda x: x.new_zeros(2).scatter_add(0, KEEP.long(), x.sqrt())[1],
    "scatter_max": lambda x: (
        x.new_zeros(2).scatter_reduce(0, torch.tensor([0, 0, 1]), x.sqrt(), "amax").sum()
    ),
    "split": lambda x: x.sqrt().split([1, 2])[1].sum(),
    "unbind": lambda x: sum(x.sqrt().unbind()[1:]),
    "cat": lambda x: torch.cat([x, x.sqrt()])[4:].sum(),
    "negative_padding": lambda x: F.pad(x.sqrt(), (-1, 2)).sum(),
    "roll": lambda x: x.sqrt().roll(-1)[:2].sum(),
    "reversed_cumsum": lambda x: x.sqrt().flip(0).cumsum(0)[1],
    "triu": lambda x: x.sqrt()[None].triu(1).sum(),
    "unfold": lambda x: x.sqrt().unfold(0, 2, 1)[1].sum(),
    "repeat_interleave": lambda x: x.sqrt().repeat_interleave(KEEP.long()).sum(),
    "as_strided": lambda x: x.sqrt().as_strided((2,), (1,), 1).sum(),
    "integer_mask": lambda x: (KEEP.long() * x.sqrt()).sum(),
    "constant_numerator": lambda x: (KEEP.to(WIDEST) / x.rsqrt()).sum(),
    "infinite_constant_divisor": lambda x: (x.sqrt() / const([INF, 1.0, 1.0])).sum(),
    "lerp": lambda x: torch.lerp(torch.zeros_like(x), x.sqrt(), KEEP.to(WIDEST)).sum(),
    "addcmul": lambda x: torch.zeros_like(x).addcmul(x.sqrt(), KEEP.to(WIDEST)).sum(),
    "dot": lambda x: x.sqrt() @ KEEP.to(WIDEST),
    "matrix_vector": lambda x: (torch.eye(3).to(WIDEST)[1:] @ x.sqrt()).sum(),
    "einsum": lambda x: torch.einsum("i,ji->", x.sqrt(), torch.eye(3).to(WIDEST)[1:]),
    "sparse_matrix": lambda x: (torch.eye(3).to(WIDEST)[1:].to_sparse() @ x.sqrt()[:, None]).sum(),
    "constant_kernel": lambda x: F.conv1d(x.sqrt()[None], KEEP.to(WIDEST)[None, None]).sum(),
    "max_pool": lambda x: F.max_pool1d(x.sqrt()[None], 2, 1).sum(),
    "avg_pool": lambda x: 2 * F.avg_pool1d(x.sqrt()[None], 2, 1)[0, 1],
    "nearest_resize": lambda x: F.interpolate(x.sqrt()[None, None], 6)[..., 2:].sum() / 2,
    "embedding": lambda x: F.embedding(torch.tensor([1, 2]), x.sqrt()[:, None]).sum(),
    "embedding_bag": lambda x: F.embedding_bag(torch.tensor([[1, 2]]), x.sqrt()[:, None], mode="sum").sum(),
    "class_weight_zero": lambda x: (
        -F.nll_loss(x.sqrt().diag(), torch.arange(3), KEEP.to(WIDEST), reduction="sum")
    ),
    "hardtanh": lambda x: F.hardtanh(x.sqrt(), 1, 10).sum(),
    "threshold": lambda x: F.threshold(x.sqrt(), 1, 0).sum(),
    "softshrink": lambda x: F.softshrink(x.sqrt()).sum(),
    "tensor_bound": lambda x: x.sqrt().clamp(min=torch.ones_like(x)).sum(),
    "fmax": lambda x: x.sqrt().fmax(torch.ones_like(x)).sum(),
    "max_and_median": lambda x: x.sqrt().max() + x.sqrt().median(),
    "infinity_norm": lambda x: x.sqrt().norm(INF) + x.sqrt().kthvalue(2).values,
    "cummax": lambda x: x.sqrt().cummax(0).values[1:].sum(),
    "through_float32": lambda x: x.sqrt().float()[1:].sum().to(WIDEST),
    "transposed_kernel_channel": lambda x: F.conv_transpose1d(const([[1.0]]), x.sqrt()[None, :, None])[
        1:
    ].sum(),
    "cropped_transposed_kernel": lambda x: F.conv_transpose1d(const([[1.0]]), x.sqrt()[None, None])[
        0, 1:
    ].sum(),
    "tap_on_padding": lambda x: F.conv1d(const([[1.0, 1.0, 1.0]]), x.sqrt()[None, None], padding=1)[0, 0],
    "linear_resize": lambda x: F.interpolate(
        x.sqrt().flip(0)[None, None], 5, mode="linear", align_corners=True
    )[..., :3:2].sum(),
    "constant_grid": lambda x: F.grid_sample(
        x.sqrt().flip(0)[None, None, None], const([[[[-1, 0], [0, 0]]]]), align_corners=True
    ).sum(),
    "beyond_a_margin": lambda x: 4 * F.multi_margin_loss(F.pad(x.sqrt(), (0, 1), value=2.0), torch.tensor(3)),
    "beyond_a_label_margin": lambda x: (
        5 * F.multilabel_margin_loss(torch.cat([const([9, 2]), x.sqrt()]), torch.tensor([0, 1, -1, 0, 0]))
    ),
    "clamped_logit": lambda x: 4 * (x.sqrt() / 4).logit(0.1).sigmoid().sum(),
    "prelu_weight_of_a_positive_input": lambda x: -F.prelu(const([[1.0, -1.0, -1.0]]), x.sqrt()).sum(),
    "divisor_above_the_dividend": lambda x: -const([0.5, 3.5, 4.5]).fmod(x.sqrt() + 1).sum(),
    "later_unknown": lambda x: (
        torch.linalg.solve_triangular(
            const([[1, 0, 0], [1, 1, 0], [1, 1, 1]]), x.sqrt().flip(0)[:, None], upper=False
        )[:2, 0]
        @ const([2.0, 1.0])
    ),
    "complex": lambda x: torch.view_as_real(torch.complex(x.sqrt(), x).conj() * 1)[1:, 0].sum(),
}
MASKED = {name: (ZERO_FIRST, naive, rest_of_roots) for name, naive in DROPS.items()}

# Each of these gives the first of three logits no weight.
IN_LOG_SPACE = {
    "logsumexp": lambda z: z.logsumexp(0),
    "softmax": lambda z: z.softmax(0)[-1],
    "log_softmax": lambda z: z.log_softmax(0)[-1],
    "exp": lambda z: z.exp().sum().log(),
    "logaddexp": lambda z: torch.logaddexp(z, z[-1].detach())[:-1].sum(),
    "logaddexp2": lambda z: torch.logaddexp2(z, z[-1].detach())[:-1].sum(),
    "logcumsumexp": lambda z: z.logcumsumexp(0)[-1],
    "logcumsumexp_backwards": lambda z: z.flip(0).logcumsumexp(0)[-1],
    "softmax_of_a_second_term": lambda z: (z[-1].sin() + z).softmax(0)[-1],
    "softmax_of_a_concatenation": lambda z: torch.cat([z[-1:].sin(), z]).softmax(0)[-1],
    "exp_of_log_softmax": lambda z: z.log_softmax(0).exp().square().sum(),
}
for name, reduce in IN_LOG_SPACE.items():
    MASKED[f"{name}_of_distances"] = (
        ZERO_FIRST,
        lambda x, reduce=reduce: reduce(BIAS - x.sqrt()),
        lambda x, reduce=reduce: reduce(BIAS[1:] - x[1:].sqrt()),
    )
    MASKED[f"{name}_with_learned_temperature"] = (
        lambda: (var([0.3, -0.2, 1.0]), var(1.5)),
        lambda z, t, reduce=reduce: reduce((z + BIAS) / t),
        lambda z, t, reduce=reduce: reduce((z + BIAS)[1:] / t),
    )
    MASKED[f"{name}_of_filled_log"] = (
        ZERO_FIRST,
        lambda p, reduce=reduce: reduce(p.log().masked_fill(~KEEP, -INF)),
        lambda p, reduce=reduce: reduce(p[1:].log()),
    )


def moved_about(x):
    for _ in range(15):
        x = x.view(1, 3).flip(1).t()[:, 0].flip(0)
    return x


def banning_in_ctc(fill):
    """The last token is banned throughout, and one of the target's in the first frame."""
    banned = torch.tensor([[0, 0, 1, 1], *[[0, 0, 0, 1]] * 3]).bool()[:, None]
    return lambda z: F.ctc_loss(
        z.masked_fill(banned, fill).log_softmax(2), torch.tensor([[1, 2]]), (4,), (2,)
    )


MASKED["softmax_after_many_views"] = (
    ZERO_FIRST,
    lambda x: moved_about(x.sqrt() + BIAS).softmax(0)[1],
    lambda x: (x[1:].sqrt() + BIAS[1:]).softmax(0)[0],
)
MASKED["pooling_after_many_views"] = (
    ZERO_FIRST,
    lambda x: (x.sqrt() * moved_about((x.sin() + BIAS).softmax(0))).sum(),
    lambda x: (x[1:].sqrt() * (x[1:].sin() + BIAS[1:]).softmax(0)).sum(),
)
MASKED["ctc_with_banned_tokens"] = (
    lambda: (var(noise(7, 4, 1, 4)),),
    banning_in_ctc(-INF),
    banning_in_ctc(-1e4),
)


def overwritten_by_infinity(x):
    z = x.clone()
    z[~KEEP] = -INF
    return z


def scaled_on_a_view(x):
    z = x.sqrt() + 2000 * (x.sign() - x[1].sign())
    z[1:] *= 2
    return z.exp().sum()


def attending(scores, values):
    return scores.softmax(0)[None] @ values[:, None]


for name, fill in {
    "assignment": overwritten_by_infinity,
    "scatter": lambda x: x.scatter(0, torch.tensor([0]), -INF),
    "padding": lambda x: F.pad(x[1:], (1, 0), value=-INF),
    "concatenation": lambda x: torch.cat([BIAS[:1], x[1:]]),
}.items():
    MASKED[f"entropy_after_{name}"] = (
        ZERO_FIRST,
        lambda x, fill=fill: torch.special.entr(fill(x).softmax(0)).sum(),
        lambda x: torch.special.entr(x[1:].softmax(0)).sum(),
    )
MASKED["values_that_attention_masks"] = (
    ZERO_FIRST,
    lambda x: attending(x.sin() + BIAS, x.sqrt()).sum(),
    lambda x: attending(x[1:].sin() + BIAS[1:], x[1:].sqrt()).sum(),
)
MASKED["pooling_by_filled_scores"] = (
    ZERO_FIRST,
    lambda x: (x.sqrt() * x.sin().masked_fill(~KEEP, -INF).softmax(0)).sum(),
    lambda x: (x[1:].sqrt() * x[1:].sin().softmax(0)).sum(),
)


def viterbi_like(scores, steps):
    allowed = const([[0.0, 0.0, -INF], [-INF, 0.0, 0.0], [-INF, -INF, 0.0]])
    alpha = const([0.0, -INF, -INF])
    for emission in steps:
        alpha = (alpha[:, None] + scores + allowed).logsumexp(0) + emission
    return alpha.logsumexp(0)


def viterbi_by_paths(scores, steps):
    paths = [(0, 0), (0, 1), (1, 1), (1, 2)]
    return torch.stack([scores[0, a] + steps[0, a] + scores[a, b] + steps[1, b] for a, b in paths]).logsumexp(
        0
    )


MASKED["forward_algorithm"] = (
    lambda: (var(noise(1, 3, 3)), var(noise(2, 2, 3))),
    viterbi_like,
    viterbi_by_paths,
)
for name, mask in {"added": lambda z: z + BIAS, "filled": lambda z: z.masked_fill(~KEEP, -INF)}.items():
    MASKED[f"entropy_of_softmax_with_{name}_mask"] = (
        ZERO_FIRST,
        lambda z, mask=mask: torch.special.entr(mask(z).softmax(0)).sum(),
        lambda z, mask=mask: torch.special.entr(mask(z)[1:].softmax(0)).sum(),
    )
MASKED["xlogy_with_constant_zero"] = (
    ZERO_FIRST,
    lambda p: torch.xlogy(KEEP.to(WIDEST), p).sum(),
    lambda p: p[1:].log().sum(),
)
MASKED["masked_before_two_steps"] = (
    lambda: (var(noise(3, 3, 2)), var(noise(4, 2, 2))),
    lambda x, w: (x @ w * KEEP[:, None]).square().sum(1).sqrt().sum(),
    lambda x, w: (x[1:] @ w).norm(dim=1).sum(),
)
MASKED["distinct_eigenvector_beside_a_repeated_pair"] = (
    lambda: (var([1.0, 1.0, 3.0]), var(0.0)),
    lambda d, c: torch.linalg.eigh(d.diag() + c * (1 - torch.eye(3))).eigenvectors[:, 2].sum().abs(),
    lambda d, c: 1 + c / (d[2] - d[0]) + c / (d[2] - d[1]),
)


def rows(bad, *shape, at=1):
    return put(noise(5, *shape), at, bad)


def square(w):
    return w[:9].view(3, 3)


def spd(bad, w):
    x = rows(bad, 3, 3, 3) @ square(w)
    return x @ x.mT + torch.eye(3)


def attention(bad, w, **options):
    x = rows(bad, 2, 2, 4, 3) @ square(w)
    return F.scaled_dot_product_attention(x, x * 2, x.tanh(), **options)[0]


def attention_features(bad, w):
    """Each of two heads of the values has a bad feature of its own, and serves two heads of the queries."""
    x = rows(bad, 1, 8, 2, 3, at=(0, [6, 7], 0, [2, 0]))
    query, key, value = x[:, :4] @ square(w), x[:, 4:6] * w[:3], x[:, 6:] * w[9]
    attended = F.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    return torch.cat([attended[:, :2, :, :2], attended[:, 2:, :, 1:]])


def attention_by_hand(bad, w):
    real = torch.arange(4) < 3
    x = rows(bad, 4, 3, at=3) @ square(w)
    scores = (x @ x.T).masked_fill(~real, -INF)
    return (scores.softmax(-1) @ x.masked_fill(~real[:, None], 0))[:3]


def ctc(bad, w):
    logits = (rows(bad, 5, 2, 3, at=(4, 1)) @ square(w)).log_softmax(-1)
    return F.ctc_loss(logits, torch.tensor([[1, 2], [2, 1]]), (5, 4), (2, 2))


def sampled(bad, w):
    image = rows(bad, 1, 1, 6, 6, at=(0, 0, 5, 5)) * w[0]
    return F.grid_sample(image, (w[1:9].tanh() * 0.3).view(1, 2, 2, 2), align_corners=False)


POISONED = {
    "cumsum_tail": lambda bad, w: (rows(bad, 5, at=3) * w[0]).cumsum(0)[:3],
    "cumprod_tail": lambda bad, w: (rows(bad, 2, 5, at=(0, 3)) * w[0]).cumprod(-1)[:, :3],
    "prod_row": lambda bad, w: (rows(bad, 3, 4) * w[:4]).prod(-1)[::2],
    "logcumsumexp_tail": lambda bad, w: (rows(bad, 5, at=3) * w[0]).logcumsumexp(0)[:3],
    "variance_row": lambda bad, w: (rows(bad, 3, 4) * w[:4]).std(1)[::2],
    "cosine_row": lambda bad, w: F.cosine_similarity(rows(bad, 3, 4) * w[:4], w[None, 4:8])[::2],
    "cdist_row": lambda bad, w: torch.cdist(rows(bad, 3, 3), square(w))[::2],
    "cdist_manhattan": lambda bad, w: torch.cdist(square(w), rows(bad, 3, 3) * w[9], p=1)[:, ::2],
    "cdist_by_product": lambda bad, w: torch.cdist(rows(bad, 30, 3), square(w))[2:],
    "pdist_point": lambda bad, w: F.pdist(rows(bad, 3, 3) * w[:3])[1],
    "cross_row": lambda bad, w: torch.linalg.cross(rows(bad, 3, 3), w[None, :3])[::2],
    "cross_component": lambda bad, w: torch.linalg.cross(rows(bad, 3), w[:3])[1],
    "layer_norm_weight": lambda bad, w: F.layer_norm(square(w), (3,), rows(bad, 3))[:, ::2],
    "group_norm_weight": lambda bad, w: F.group_norm(square(w), 1, rows(bad, 3), w[:3])[:, ::2],
    "outer_row": lambda bad, w: torch.outer(rows(bad, 3), w)[::2],
    "addr_row": lambda bad, w: torch.addr(square(w), rows(bad, 3), w[:3])[::2],
    "kron_block": lambda bad, w: torch.kron(rows(bad, 2, 2), square(w))[:3],
    "one_entry_of_a_product": lambda bad, w: (rows(bad, 3, 3) @ square(w)).diagonal()[::2],
    "row_and_column": lambda bad, w: (lambda x: (x @ x.T)[::2, ::2])(rows(bad, 3, 3) * w[:3]),
    "baddbmm": lambda bad, w: torch.baddbmm(w[:3], rows(bad, 3, 2, 3), square(w).expand(3, 3, 3))[::2],
    "fft_row": lambda bad, w: torch.fft.irfft(torch.fft.rfft(rows(bad, 3, 8) * w[:8]) * w[:5])[::2],
    "stft_frames": lambda bad, w: torch.stft(
        rows(bad, 16, at=15) * w[0], 4, window=w[:4], center=False, return_complex=True
    )[:, :8].abs(),
    "complex_product": lambda bad, w: (rows(bad, 3, 3) * (1 + 2j) @ torch.polar(square(w), square(w)).mH)[
        ::2
    ].abs(),
    "conjugate_data": lambda bad, w: ((rows(bad, 3, 3) * (1 + 2j)).conj() @ (square(w) * (2 - 1j)))[::2].imag,
    "solve_member": lambda bad, w: torch.linalg.solve_ex(spd(bad, w), w[:3]).result[::2],
    "inverse_member": lambda bad, w: torch.linalg.inv_ex(spd(bad, w)).inverse[::2],
    "det_member": lambda bad, w: torch.linalg.det(spd(bad, w))[::2],
    "slogdet_member": lambda bad, w: torch.linalg.slogdet(spd(bad, w)).logabsdet[::2],
    "cholesky_member": lambda bad, w: torch.linalg.cholesky_ex(spd(bad, w)).L[::2],
    "cholesky_solve_member": lambda bad, w: torch.cholesky_solve(square(w), spd(bad, w).tril())[::2],
    "triangular_member": lambda bad, w: torch.linalg.solve_triangular(spd(bad, w), square(w), upper=True)[
        ::2
    ],
    "triangular_tail": lambda bad, w: torch.linalg.solve_triangular(
        rows(bad, 3, 3, at=(2, 1)) * w[9] + 3 * torch.eye(3), square(w), upper=False
    )[:2],
    "qr_member": lambda bad, w: torch.linalg.qr(spd(bad, w)).Q[::2],
    "lu_member": lambda bad, w: torch.linalg.lu_factor_ex(spd(bad, w)).LU[::2],
    "matrix_exp_member": lambda bad, w: torch.linalg.matrix_exp(spd(bad, w) / 9)[::2],
    "matrix_power_member": lambda bad, w: torch.linalg.matrix_power(spd(bad, w) / 9, 3)[::2],
    "image_corner": lambda bad, w: F.conv2d(rows(bad, 1, 1, 6, 6, at=(0, 0, 5, 5)), square(w)[None, None])[
        ..., :3
    ],
    "stride_skips_the_edge": lambda bad, w: F.conv1d(
        rows(bad, 1, 6, at=(0, 5)) * w[9], w[None, None, :3], stride=2
    ),
    "depthwise_channel": lambda bad, w: F.conv1d(rows(bad, 3, 5) * w[9], square(w)[:, None], groups=3)[::2],
    "sampled_image": sampled,
    "attention_sequence": attention,
    "causal_attention_sequence": lambda bad, w: attention(bad, w, is_causal=True),
    "masked_attention_sequence": lambda bad, w: attention(bad, w, attn_mask=torch.ones(4, 4).triu().bool()),
    "attention_sequence_features": attention_features,
    "attention_by_hand": attention_by_hand,
    "ctc_frames": ctc,
    "message_passing": lambda bad, w: (
        w.new_zeros(3, 3)
        .index_add(0, torch.tensor([0, 1, 2]), (rows(bad, 3, 3) @ square(w))[[2, 1, 0]].tanh())[::2]
        .softmax(-1)
    ),
}

GENUINE = {
    "abs": lambda x: x.sqrt().abs().square().sum(),
    "norm_at_the_origin": lambda x: x[:1].sqrt().norm().square(),
    "std_of_equal_values": lambda x: torch.cat([x[:1].sqrt(), x.new_zeros(1)]).std().square(),
    "cdist_at_zero": lambda x: torch.cdist(x[None, :1].sqrt(), x.new_zeros(1, 1)).square().sum(),
    "pdist_at_zero": lambda x: F.pdist(torch.stack([x[:1].sqrt(), x.new_zeros(1)])).square().sum(),
    "sinc": lambda x: x.sqrt().sinc().sum(),
    "variable_zero_factor": lambda x: (x.sqrt() * x.sqrt().sin()).sum(),
    "variable_zero_in_a_matrix": lambda x: (x.sqrt()[None] @ x.sqrt()[:, None]).sum(),
    "variable_zero_in_a_kernel": lambda x: F.conv1d(x.sqrt()[None], x.sqrt()[None, None]).sum(),
    "prod_with_zeros": lambda x: torch.cat([x.sqrt(), x.sqrt()]).prod(),
    "cumprod_with_zeros": lambda x: torch.cat([x.sqrt(), x.sqrt()]).cumprod(0)[-1],
    "perfect_fit": lambda x: F.mse_loss(x.sqrt(), x.detach().sqrt()),
    "perfect_huber_fit": lambda x: F.huber_loss(x.sqrt(), x.detach().sqrt()),
    "cancelling_terms": lambda x: (lambda y: (y.exp() - y).sum())(x.sqrt()),
    "saturated_tanh": lambda x: (x.sqrt() + 50).tanh().sum(),
    "underflowing_exp": lambda x: (-1000 * x.sqrt().exp()).exp().sum(),
    "underflowing_softmax": lambda x: (
        F.linear(const([[-1e3]]), x.sqrt()[:, None] - 1, x).neg().softmax(1)[0, 1]
    ),
    "log_of_an_underflowing_softmax": lambda x: (x * 200 + const([1.0, 2.0, 3.0])).softmax(0)[0].log() + x[0],
    "root_of_softmax_of_log_zero": lambda x: (x.log() + const([1.0, 2.0, 3.0])).softmax(0).sqrt().sum(),
    "clamp_on_its_bound": lambda x: x.sqrt().clamp(min=0).square().sum(),
    "in_place_clamp_on_its_bound": lambda x: (x.sqrt() + 0)[None].clamp_(min=0).square().sum(),
    "hardtanh_on_its_bound": lambda x: F.hardtanh(x.sqrt(), 0, 10).square().sum(),
    "threshold_on_its_bound": lambda x: F.threshold(x.sqrt(), 0, 0).square().sum(),
    "maximum_tie": lambda x: x.sqrt().maximum(torch.zeros_like(x)).square().sum(),
    "fmax_tie": lambda x: torch.zeros_like(x).fmax(x.sqrt()).square().sum(),
    "values_that_attention_reads": lambda x: attending(x.sin() + BIAS.flip(0), x.sqrt()).sum(),
    "weights_times_a_variable_zero": lambda x: ((x + BIAS.flip(0)).softmax(0) * x.sqrt() * x.sqrt()).sum(),
    "weights_of_log_zero": lambda x: attending(x.log() / 2 + 1, x.sqrt()).sum(),
    "underflow_after_an_in_place_product": scaled_on_a_view,
    "underflow_after_a_choice_of_variables": lambda x: attending(
        torch.where(x > 0, x, 900 * (x - x[1])), x.sqrt()
    ).sum(),
    "weights_that_float16_loses": lambda x: (
        (5 * x + BIAS.flip(0)).softmax(0).half() * x.sqrt().half()
    ).sum(),
    "guard_of_lp_pool": lambda x: F.lp_pool1d(x[[0, 0]].sqrt()[None], 2, 2).square().sum(),
    "guard_of_lp_pool_over_an_image": lambda x: F.lp_pool2d(x[:1].sqrt()[None, None], 1, 1).square().sum(),
    "relu_of_a_square": lambda x: x.sqrt().square()[None].relu().sum(),
    "on_a_margin": lambda x: F.multi_margin_loss(F.pad(x.sqrt(), (0, 1), value=1.0), torch.tensor(3), p=2),
    "on_a_label_margin": lambda x: F.multilabel_margin_loss(
        F.pad(x.sqrt(), (0, 1), value=1.0), torch.tensor([3, -1, 0, 0])
    ),
    "logit_on_its_bound": lambda x: (x.sqrt() + 0.25).logit(0.25).sum(),
    "prelu_of_a_variable_zero": lambda x: F.prelu(-x.detach()[None] - x, x.sqrt()).sum(),
    "grid_on_the_border": lambda x: F.grid_sample(
        const([[[[1.0, 2.0]]]]), F.pad(x[:1].sqrt() - 1, (0, 1))[None, None, None], "bilinear", "border", True
    ).sum(),
    "ctc_of_log_zero": lambda x: F.ctc_loss(
        torch.stack([x.flip(0) + 1, x]).log().log_softmax(1)[:, None], torch.tensor([[1]]), (2,), (1,)
    ),
    "ctc_without_an_alignment": lambda x: F.ctc_loss(
        (x + BIAS.flip(0)).log_softmax(0).expand(2, 1, 3), torch.tensor([[2]]), (2,), (1,)
    ),
    "amin_winner": lambda x: x.sqrt().amin().square(),
    "used_once_and_dropped_once": lambda x: (lambda y: y[1:].sum() + y.square().sum())(x.sqrt()),
    "dropped_once_and_used_once": lambda x: (lambda y: y.square().sum() + y[1:].sum())(x.sqrt()),
    "nan_through_clamp": lambda x: (x - 1).sqrt().clamp(0, 10).sum(),
    "nan_through_relu": lambda x: (x - 1).sqrt().relu().sum(),
    "nan_through_hardtanh": lambda x: F.hardtanh((x - 1).sqrt()).sum(),
    "nan_through_amax": lambda x: (x - 1).sqrt().amax(),
    "nan_through_max": lambda x: (x - 1).sqrt().max(),
    "nan_through_maximum": lambda x: (x - 1).sqrt().maximum(x).sum(),
    "softmax_of_log_zero": lambda x: (x.log() + const([1.0, 2.0, 3.0])).softmax(0)[1],
    "log_softmax_of_log_zero": lambda x: (x.log() + 1).log_softmax(0)[1],
    "exp_of_shifted_log_zero": lambda x: (x.log() + 1).exp().sum(),
    "logaddexp_of_log_zero": lambda x: torch.logaddexp(x.log(), x).sum(),
    "logcumsumexp_of_log_zero": lambda x: x.log().logcumsumexp(0)[-1],
    "scaled_log_zero": lambda x: (x.log() * x[1] / 4).logsumexp(0),
    "nested_log_zero": lambda x: torch.stack([x[:1].log().logsumexp(0), x[1]]).logsumexp(0),
    "pole_of_a_quotient": lambda x: (1 - x[1] / x).logsumexp(0),
    "pole_of_a_power": lambda x: (1 - x**-0.3).logsumexp(0),
    "nan_in_a_used_row": lambda x: (
        (put(noise(1, 3, 3), ([0, 1], 0), NAN) @ x)[1:].nan_to_num().sum() + x.sqrt()[0]
    ),
    "inf_in_a_used_row": lambda x: (put(noise(1, 3, 3), ([0, 1], 0), INF) @ (x + 1))[1:].tanh().sum(),
    "inf_in_a_used_window": lambda x: (
        F.conv1d(const([[INF, 1, INF, 1, 1]]), (x + 1)[None, None])[0, 1:].tanh().sum()
    ),
    "nan_in_a_used_normalised_row": lambda x: F.layer_norm(put(noise(1, 3, 3), ([0, 1], 0), NAN), (3,), x)[
        1:
    ].sum(),
    "nan_in_a_used_group": lambda x: F.group_norm(put(noise(1, 3, 3, 2), ([0, 1], 0), NAN), 1, x)[1:].sum(),
    "nan_in_batch_statistics": lambda x: F.batch_norm(rows(NAN, 3, 3), None, None, x, training=True)[
        ::2
    ].sum(),
    "nan_used_by_a_later_step": lambda x: (const([1.0, NAN, 1.0]) * x[1]).cumsum(0)[2],
}
