"""Each fused attention kernel, against attention in float64 over only the queries and keys that are used."""

import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gradvalve as gv
from gradvalve.masks import mode
from tests import standin
from tests.masks.assertions import all_finite, assert_near_oracle
from tests.waiting import no_waiting

aten, NAN, INF = torch.ops.aten, torch.nan, torch.inf


def chosen(backend):
    def attend(query, key, value, bias, is_causal, dropout=0.0):
        with sdpa_kernel(backend):
            grouped = backend != SDPBackend.EFFICIENT_ATTENTION
            return F.scaled_dot_product_attention(
                query, key, value, bias, dropout, is_causal, enable_gqa=grouped
            )

    return attend


def flash_by_name(query, key, value, bias, is_causal, dropout=0.0):
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal)[0]


def flash_by_position(query, key, value, bias, is_causal, dropout=0.0):
    tensors, lengths = (x.transpose(1, 2) for x in (query, key, value)), (query.shape[2], key.shape[2])
    out = aten._flash_attention_forward(*tensors, None, None, *lengths, dropout, is_causal, False)[0]
    return out.transpose(1, 2)


def efficient_by_name(query, key, value, bias, is_causal, dropout=0.0):
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    return aten._efficient_attention_forward(*tensors, *[None] * 5, dropout, 2 * is_causal, True)[
        0
    ].transpose(1, 2)


def overrideable(query, key, value, bias, is_causal, dropout=0.0):
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -INF)
    return aten._scaled_dot_product_fused_attention_overrideable(query, key, value, bias, dropout, is_causal)[
        0
    ]


class Kernel(NamedTuple):
    attend: object
    dtype: torch.dtype
    biases: tuple = ()
    has_groups: bool = False
    is_square: bool = False  # Whether a causal mask needs as many keys as queries.
    ends_at_last_key: bool = False  # Whether a causal mask is aligned at the bottom right.


CONSTANT, LEARNED = ("keys", "pairs"), ("learned, added", "learned, filled")
KERNELS = {
    "cpu": Kernel(chosen(SDPBackend.FLASH_ATTENTION), torch.float32, CONSTANT, has_groups=True),
    "flash": Kernel(chosen(SDPBackend.FLASH_ATTENTION), torch.float16, has_groups=True, is_square=True),
    "efficient": Kernel(chosen(SDPBackend.EFFICIENT_ATTENTION), torch.float32, CONSTANT + LEARNED),
    "cudnn": Kernel(chosen(SDPBackend.CUDNN_ATTENTION), torch.bfloat16, CONSTANT, has_groups=True),
    # `causal_lower_right` calls these two.
    "flash by name": Kernel(flash_by_name, torch.bfloat16, has_groups=True, ends_at_last_key=True),
    "efficient by name": Kernel(efficient_by_name, torch.float32, ends_at_last_key=True),
    "flash by position": Kernel(flash_by_position, torch.float16, has_groups=True, ends_at_last_key=True),
    "overrideable": Kernel(overrideable, torch.float32, CONSTANT + LEARNED, has_groups=True),
}
MARKS = {name: [pytest.mark.accelerator] for name in KERNELS} | {"cpu": [pytest.mark.cpu_only]}
MARKS["overrideable"].append(pytest.mark.skipif(standin.state.mode is None, reason="CUDA has no such kernel"))
for name in ("flash", "efficient", "cudnn"):
    MARKS[name].append(pytest.mark.needs("a choice of attention kernels"))


def on(*names):
    return pytest.mark.parametrize(
        "kernel", [pytest.param(KERNELS[name], id=name, marks=MARKS[name]) for name in names or KERNELS]
    )


class Problem:
    """Attention on square roots. They are NaN where the forward pass allows it, and else have an infinite slope."""

    def __init__(self, kernel, seed):
        self.kernel, rng = kernel, random.Random(seed)
        self.bias = rng.choice([None, *kernel.biases, *kernel.biases])
        self.is_causal = rng.random() < (0.6 if self.bias is None else 0.3 * (kernel.attend is overrideable))
        length, count = rng.randint(2, 5), rng.randint(2, 6)
        if self.is_causal:
            count = length if kernel.is_square else max(count, length * kernel.ends_at_last_key)
        with torch.device("cpu"):
            torch.manual_seed(seed)
            self.kept = torch.rand(3, length) < 0.6
            self.kept[0, 0], self.kept[2] = True, False
            self.visible = torch.rand(3, 1, 1 if self.bias == "keys" else length, count) < 0.5
            self.visible[..., 0] = True
            pairs = (self.visible | (self.bias is None))[:, 0] & self.kept[..., None]
            self.pairs = pairs.tril((count - length) * kernel.ends_at_last_key) if self.is_causal else pairs
            heads = rng.choice([1, 2, 4]) if kernel.has_groups else 4
            query = torch.rand(3, 4, length, 8).add(0.5).masked_fill(~self.kept[:, None, :, None], -1)
            key, value = torch.rand(2, 3, heads, count, 8).add(0.5) * self.pairs.any(1)[:, None, :, None]
            key[2] = value[2] = -1
            bias = torch.rand(3, 1, length, count).add(0.5) * self.pairs[:, None]
            bias.masked_fill_(~self.kept[:, None, :, None], -1)
            self.inputs = [x.to(kernel.dtype) for x in (query, key, value, bias)][
                : 3 + (self.bias in LEARNED)
            ]
            self.weights = torch.randn(query.shape)

    def loss(self, visible, kept, weights, query, key, value, learned=None):
        bias = visible if self.bias in CONSTANT else None
        if self.bias == "learned, added":
            bias = learned.sqrt() + torch.where(visible, 0.0, -INF)
        elif self.bias == "learned, filled":
            bias = learned.sqrt().masked_fill(~visible, -INF)
        out = self.kernel.attend(query.sqrt(), key.sqrt(), value.sqrt(), bias, self.is_causal)
        return (torch.where(kept[:, None, :, None], out, 0) * weights).sum()

    def forward(self, device, wrap=lambda function: function):
        leaves = [x.to(device, copy=True).requires_grad_() for x in self.inputs]
        constants = (x.to(device) for x in (self.visible, self.kept, self.weights))
        return wrap(self.loss)(*constants, *leaves), leaves

    def oracle(self):
        query, key, value, *learned = leaves = [x.double().requires_grad_() for x in self.inputs]
        loss = 0
        for sample, row in self.kept.nonzero().tolist():
            seen = self.pairs[sample, row]
            k, v = (x[sample][:, seen].sqrt().repeat_interleave(4 // x.shape[1], 0) for x in (key, value))
            scores = (k * query[sample, :, row, None].sqrt()).sum(-1) / 8**0.5
            scores = scores + (learned[0][sample, 0, row][seen].sqrt() if learned else 0)
            loss += ((scores.softmax(-1)[..., None] * v).sum(1) * self.weights[sample, :, row]).sum()
        return torch.autograd.grad(loss, leaves)


@on()
@pytest.mark.parametrize("seed", range(16))
def test_random_padding_and_masks(kernel, seed, device):
    problem = Problem(kernel, seed)
    loss, leaves = problem.forward(device)
    assert not all_finite(torch.autograd.grad(loss, leaves, retain_graph=True))
    assert_near_oracle(torch.autograd.grad(gv.respect_masks(loss), leaves), problem.oracle())


@on()
@pytest.mark.parametrize(
    ("seed", "dynamic"),
    [(0, False), *(pytest.param(seed, seed % 4 == 1, marks=pytest.mark.heavy) for seed in range(1, 12))],
)
def test_random_padding_and_masks_compiled(kernel, seed, dynamic, device):
    torch.compiler.reset()
    problem = Problem(kernel, seed)
    compile = torch.compile(backend="gradvalve_eager", fullgraph=True, dynamic=dynamic)
    loss, leaves = problem.forward(device, compile)
    with no_waiting(device) if device.type != "cpu" else device:
        found = torch.autograd.grad(loss, leaves)
    assert_near_oracle(found, problem.oracle())


@on()
@pytest.mark.parametrize("position", range(3))
def test_a_nan_in_a_used_row_stays(kernel, position, device):
    problem = Problem(kernel, 1)
    problem.inputs[position][0, 0, 0, 0] = NAN
    loss, leaves = problem.forward(device)
    query, key, _ = torch.autograd.grad(gv.respect_masks(loss), leaves[:3])
    assert query[0, 0, 0].isnan().all() and key[0, 0, 0].isnan().all()
    assert all_finite([query[1:], key[1:]])


def random_inputs(kernel):
    return [torch.randn(2, 2, 5, 8, dtype=kernel.dtype).requires_grad_() for _ in range(3)]


@on("flash", "efficient", "cudnn")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_kernel_that_is_asked_for_runs(kernel, is_compiled, monkeypatch):
    torch.compiler.reset()
    names, find = [], mode.rule_for
    monkeypatch.setattr(mode, "rule_for", lambda signature: names.append(signature.name) or find(signature))

    def loss(*inputs):
        return kernel.attend(*(x.sqrt() for x in inputs), None, False)[0].sum()

    run = torch.compile(loss, backend="gradvalve_eager", fullgraph=True) if is_compiled else loss
    gv.respect_masks(run(*random_inputs(kernel))).backward()
    (name,) = {name for name in names if "attention" in name}
    assert KERNELS[name.removeprefix("_scaled_dot_product_").removesuffix("_attention_backward")] is kernel


@on()
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("rows", [2, 5])
def test_a_healthy_backward_kernel_runs_once(kernel, is_causal, rows, monkeypatch):
    reruns, rerun = [], mode.AtenCall.rerun
    monkeypatch.setattr(mode.AtenCall, "rerun", lambda call, x: reruns.append(call.name) or rerun(call, x))
    inputs = random_inputs(kernel)
    out = kernel.attend(*(x.exp().log() for x in inputs), None, is_causal)
    loss = out[:, :, :rows].square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gv.respect_masks(loss), inputs), expected)
    assert not [name for name in reruns if "attention" in name]


@on(*list(KERNELS)[1:])
def test_a_repair_drops_the_same_weights(kernel):
    def gradients(padding, wrap):
        torch.manual_seed(1)
        query, key, value = inputs = random_inputs(kernel)
        padded = query + torch.tensor([0, 0, 0, padding, padding], dtype=kernel.dtype)[:, None]
        out = kernel.attend(padded, key, value, None, False, dropout=0.5)
        return torch.autograd.grad(wrap(out[:, :, :3].square().sum()), inputs)

    torch.testing.assert_close(gradients(NAN, gv.respect_masks), gradients(0, lambda loss: loss))


@on("cpu", "efficient", "cudnn")
def test_an_infinite_gradient_does_not_reach_a_masked_value(kernel):
    query, key, value = random_inputs(kernel)
    out = kernel.attend(query, key, value, (torch.arange(5) < 3).expand(2, 1, 5, 5), False)
    (found,) = torch.autograd.grad(gv.respect_masks((out * INF).sum()), value)
    assert not found[:, :, 3:].any() and not found[:, :, :3].isfinite().any()


@on("cudnn")
@pytest.mark.parametrize("way", ["no other key", "a huge score"])
def test_a_key_behind_a_finite_bias_is_used_if_it_gets_weight(kernel, way):
    """PyTorch may hand cuDNN −65504 for False. The NaN in the last query calls for a repair."""
    query, key, value = (x.detach() for x in random_inputs(kernel))
    bias = torch.full((2, 1, 5, 5), -65504.0, dtype=kernel.dtype)
    if way == "a huge score":
        bias[..., 0], query[...], key[:, :, 1] = 0, 256, 256
    out = kernel.attend(query.index_fill(2, torch.tensor(4), NAN), key, value.requires_grad_(), bias, False)
    (found,) = torch.autograd.grad(gv.respect_masks(out[:, :, :4].sum()), value)
    torch.testing.assert_close(found.sum(2), torch.full_like(found[:, :, 0], 4), rtol=0.05, atol=0)


@on("efficient")
def test_minus_infinity_that_a_variable_bias_computes_is_no_mask(kernel):
    query, key, value = random_inputs(kernel)
    prior = torch.tensor([1.0, 1, 0, 1, 1]).repeat(2, 2, 5, 1).requires_grad_()
    out = kernel.attend(query, key, value, prior.log(), False)
    assert torch.autograd.grad(gv.respect_masks(out.sum()), prior)[0][..., 2].isnan().all()


@pytest.mark.accelerator
def test_packed_sequences_warn():
    query, key, value = (torch.randn(1, 6, 2, 8).requires_grad_() for _ in range(3))
    padded = query + torch.tensor([0, 0, 0, 0, 0, NAN])[:, None, None]
    starts = torch.tensor([0, 6], dtype=torch.int32)
    out = aten._efficient_attention_forward(padded, key, value, None, starts, starts, 6, 6, 0.0, 0, True)[0]
    with pytest.warns(RuntimeWarning, match="_efficient_attention_backward"):
        assert not all_finite(torch.autograd.grad(gv.respect_masks(out[:, :5].sum()), key))
