"""What a step asks of an accelerator: few operations, however many tensors, and at most 1 GiB of temporaries."""

import pytest
import torch

import gradvalve as gv
from benchmarks.counting import cost_of
from benchmarks.suites.device_work import EMBEDDING, GPT2, WORK, step_cost
from gradvalve.kernels.foreach import chunks
from gradvalve.optim import LR, Adam, Chain, Lion, Momentum, RMSprop, WeightDecay
from tests import standin
from tests.oracles import ADAPTIVE
from tests.waiting import no_waiting

GIB = 2**30
DTYPES = [torch.float32, torch.bfloat16]
TARGETS = {work: (ours, most) for work, (ours, _, most) in WORK.items() if most}


def after_sgd(place, make_rule):
    def build(weights):
        optimizer = torch.optim.SGD(weights, 0.1, 0.9, foreach=True)
        gv.attach(optimizer, **{place: {"momentum_buffer": make_rule()} if place == "state" else make_rule()})
        return optimizer.step

    return build


def chained(make_steps, **options):
    def build(weights):
        groups = [{"params": weights[0::2]}, {"params": weights[1::2], "lr": 0.2}]
        return Chain([group for group in groups if group["params"]], *make_steps(), **options).step

    return build


def every_step():
    return (
        Momentum(),
        Adam(amsgrad=True),
        RMSprop(centered=True),
        Lion(),
        WeightDecay(0.1),
        LR(0.1),
        gv.ClipNorm(1),
    )


RULES = {name: ADAPTIVE[name][0] for name in ("auto-window", "z", "adagc")} | {
    "per-tensor": lambda: gv.ClipNorm(1, per_tensor=True),
    "third-order": lambda: gv.Normalize(ord=3),
    "rms": lambda: gv.ClipRMS(1),
    "range": lambda: gv.ClipValue(0.1, 0.2),
    "nan-to-num": gv.NanToNum,
}
OTHERS = {
    f"{name} on {place}": after_sgd(place, RULES[name]) for name in RULES for place in ("grads", "updates")
}
OTHERS |= {
    "state": after_sgd("state", lambda: gv.ClipValue(1)),
    "every step": chained(every_step, capturable=True),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("work", [work for work in TARGETS if "AGC" not in work])
def test_the_counts_on_gpt2(work, dtype):
    build, most = TARGETS[work]
    cost = step_cost(build, GPT2, dtype)
    assert cost.operations <= most, cost.by_operator
    assert cost.temporaries <= GIB


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_temporaries_beside_a_large_embedding(name):
    build = OTHERS.get(name) or TARGETS[name][0]
    assert step_cost(build, EMBEDDING, torch.bfloat16).temporaries <= GIB


@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_the_count_does_not_grow_with_the_number_of_tensors(name, device):
    build, place = OTHERS.get(name) or TARGETS[name][0], "meta" if device.type == "cpu" else device
    few, many = (
        step_cost(build, [(3, 5), (4,)] * count, torch.float32, place).operations for count in (1, 4)
    )
    assert many - few <= (6 * 4 if "AGC" in name else 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("rule", [gv.AGC, lambda: gv.ClipRMS(1)])
def test_odd_layouts_cost_no_more_memory_and_slow_no_other_tensor(rule):
    def build(weights):
        weights[0].grad = weights[0].grad.T.contiguous().T
        weights[1].grad = torch.ones(4, 8, dtype=torch.bfloat16, device="meta")[:, ::2]
        return Chain(weights, Adam(), rule(), LR(0.1)).step

    shapes = [*EMBEDDING, (4, 4), (0,), (2**28,), (2, 2**13, 2**14)]
    few, many = (step_cost(build, shapes + [(3,)] * count, torch.bfloat16) for count in (1, 11))
    assert few.temporaries <= GIB
    assert many.operations - few.operations == (10 * 3 if rule is gv.AGC else 0)


@pytest.mark.accelerator
@pytest.mark.filterwarnings("ignore:After the rule")
@pytest.mark.parametrize("name", [*TARGETS, *OTHERS])
def test_the_device_itself_sees_no_wait_and_no_more_memory(name, device, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_BYTES", 2**19)
    weights = [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(512, 512), (9,)]]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (step := (OTHERS.get(name) or TARGETS[name][0])(weights))()
    with no_waiting(device):
        assert peak_bytes(step, device) <= 2**19 + 2**16


def peak_bytes(work, device):
    if device.type == standin.NAME:
        return standin.peak_bytes(work)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.cpu_only
def test_the_counter_sees_a_list_that_cuda_cannot_batch_and_a_hidden_copy():
    tensors = [torch.ones(4, 8, device="meta") for _ in range(3)]
    batched = cost_of(lambda: torch._foreach_add_(tensors, tensors))
    assert (batched.operations, batched.bytes_moved, batched.temporaries) == (1, 3 * 3 * 128, 0)
    assert (
        cost_of(
            lambda: torch._foreach_neg_([*tensors, torch.empty(2, dtype=torch.half, device="meta")])
        ).operations
        == 4
    )
    assert cost_of(lambda: torch.linalg.vector_norm(tensors[0], dtype=torch.float64)).temporaries == 256 + 8
