"""`gv.check_gradients`: what it finds, what it leaves alone, and that it changes nothing."""

import copy
import json
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import gradvalve as gv
from tests.doctor.running import blamed, fixed, run, scripts, written

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")

SCRIPTS = scripts("gradients.txt")
in_float64 = pytest.mark.needs("float64")


def checked(folder, source):
    variables, _ = run(written(folder, source + "report = gv.check_gradients(loss, params)\n"))
    return variables["report"], variables


@in_float64
@pytest.mark.parametrize("name", [name for name, source in SCRIPTS.items() if not blamed(source)])
def test_a_right_gradient_is_clean(name, tmp_path):
    report, _ = checked(tmp_path, SCRIPTS[name])
    assert report.clean, report


@in_float64
@pytest.mark.parametrize("name", [name for name, source in SCRIPTS.items() if blamed(source)])
def test_a_wrong_one_is_narrowed_to_its_line_and_the_fix_cures_it(name, tmp_path):
    source = SCRIPTS[name]
    report, variables = checked(tmp_path, source)
    assert sorted((finding.kind, finding.line) for finding in report.findings) == blamed(source), report
    assert not report.clean
    if "affected" in variables:
        assert report.findings[0].parameters == variables["affected"]
    report, _ = checked(tmp_path, fixed(source))
    assert report.clean, report


class Skewed(torch.autograd.Function):
    """A sine whose slope is multiplied by `factor`. It refuses float64 if `is_picky`."""

    @staticmethod
    def forward(ctx, x, factor, is_picky=False):
        assert not (is_picky and x.dtype is torch.float64)
        ctx.slope = factor * x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None, None


def random_model(seed):
    """Layers, and a loss that puts `Skewed` after the first `cut` of them."""
    torch.manual_seed(seed)
    choose, width = random.Random(seed), 6
    kinds = [
        nn.ReLU,
        nn.Tanh,
        nn.GELU,
        nn.Hardtanh,
        nn.PReLU,
        lambda: nn.Dropout(0.2),
        lambda: nn.LayerNorm(width),
    ]
    kinds += [lambda: nn.BatchNorm1d(width), lambda: nn.MaxPool1d(3, 1, 1), lambda: nn.GRUCell(width, width)]
    blocks = [
        nn.Sequential(nn.Linear(width, width), choose.choice(kinds)()) for _ in range(choose.randint(1, 4))
    ]
    model, cut = nn.Sequential(*blocks), choose.randint(1, len(blocks))
    x, y = torch.randn(10, width), torch.randn(10, width)
    criterion = choose.choice([F.mse_loss, F.l1_loss, lambda a, b: F.cross_entropy(a, b.argmax(1))])
    return model, cut, lambda *how: criterion(model[cut:](Skewed.apply(model[:cut](x), *how)), y)


@in_float64
@pytest.mark.parametrize("seed", range(6))
def test_random_models_are_clean_until_a_wrong_backward_is_planted(seed):
    model, cut, loss = random_model(seed)
    report = gv.check_gradients(lambda: loss(1.0, False), model)
    assert report.clean, report
    (finding,) = gv.check_gradients(lambda: loss([1.02, 0.9, -1.0][seed % 3], False), model).findings
    assert "Skewed" in finding.message
    assert "0.0.weight" in finding.parameters
    assert all(int(name[0]) < cut for name in finding.parameters)


@pytest.mark.parametrize("seed", range(2))
def test_in_float32_alone_there_is_no_false_alarm_and_a_plain_error_is_found(seed):
    model, _, loss = random_model(seed)
    assert not gv.check_gradients(lambda: loss(1.0, True), model).findings
    report = gv.check_gradients(lambda: loss(1.5, True), model)
    assert [finding.kind for finding in report.findings] == ["wrong-gradient"], report


@pytest.mark.cpu_only
@pytest.mark.parametrize("factor", [1.0, 1.02])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, 0.0), (torch.float32, 1e7), (torch.float64, 1e17)]
)
def test_it_says_when_the_precision_is_too_low(dtype, offset, factor):
    weight = torch.linspace(-1, 1, 20, dtype=dtype).requires_grad_()
    is_picky = dtype is not torch.float64
    report = gv.check_gradients(
        lambda: Skewed.apply(weight, factor, is_picky).sum() + offset - offset, weight
    )
    assert not report.findings and not report.clean
    assert any("precision" in note for note in report.notes)


@in_float64
def test_a_gradient_that_underflows_in_its_own_precision_is_not_clean():
    weight = torch.ones(3, dtype=torch.float16, requires_grad=True)
    report = gv.check_gradients(lambda: (weight * 1e4).float().sum() * 1e-9, weight)
    assert not report.findings and not report.clean
    assert "float16 may be too low" in report.notes[0]


def test_a_loss_that_cannot_be_repeated_or_has_no_gradient_is_not_clean():
    weight, batches = torch.ones(3, requires_grad=True), iter(range(1, 1000))
    for loss, word in (
        (lambda: (weight * next(batches)).sum(), "each time"),
        (lambda: weight.detach().sum(), "No gradient"),
    ):
        report = gv.check_gradients(loss, weight)
        assert not report.findings and not report.clean
        assert word in " ".join(report.notes)


@in_float64
@pytest.mark.parametrize("length", [60, 120])
def test_a_chaotic_rollout_is_not_blamed(length):
    rate = torch.tensor(3.9, dtype=torch.float64, requires_grad=True)

    def loss():
        x = 0.3
        for _ in range(length):
            x = rate * (x * (1 - x))
        return x

    report = gv.check_gradients(loss, rate)
    assert not report.findings and "chaotic" in report.unchecked[0], report


@in_float64
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="This PyTorch has no TorchScript.")
def test_a_detach_in_torchscript_is_not_blamed_on_the_next_call():
    weight = torch.tensor([1.0, 2.0], requires_grad=True)
    scaled = torch.jit.trace(lambda x: x / x.detach().sum(), torch.ones(2))
    report = gv.check_gradients(lambda: scaled(weight).square().sum(), weight)
    assert not report.findings and "TorchScript" in report.unchecked[0], report


def test_it_says_what_it_held_fixed_and_counts_only_what_it_compared():
    used, cut = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    report = gv.check_gradients(loss := lambda: (used * cut.detach()).sum(), [used, cut])
    assert report.clean and "1 of 2 parameters" in report.verdict and "steps" not in str(report)
    assert f"test_check_gradients.py:{loss.__code__.co_firstlineno}" in report.notes[-1]


@pytest.mark.cpu_only
def test_quasi_random_points_are_repeated():
    weight = torch.ones(2, requires_grad=True)
    engine, twin = (torch.quasirandom.SobolEngine(2) for _ in range(2))
    assert gv.check_gradients(lambda: (weight * engine.draw(5)).sin().sum(), weight).clean
    assert torch.equal(engine.draw(5), twin.draw(5))


def test_ctrl_c_waits_for_the_end_of_one_run():
    weight, calls = torch.ones(2, requires_grad=True), []

    def loss():
        signal.raise_signal(signal.SIGINT)
        calls.append(None)
        return weight.sum()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            gv.check_gradients(loss, weight)
        assert len(calls) == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def snapshot(model, rule, generator):
    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    tensors += [
        torch.get_rng_state(),
        generator.get_state(),
        torch.as_tensor(np.random.get_state()[1].astype(int)),
    ]
    facts = [
        (x.data_ptr(), x._version, x.dtype, id(x.grad), len(x._backward_hooks or ()))
        for x in model.parameters()
    ]
    return copy.deepcopy(tensors), facts, rule.stats, random.getstate(), model.training


@pytest.mark.parametrize(
    "stop", [None, (1, ZeroDivisionError), (3, KeyboardInterrupt), (7, KeyboardInterrupt)]
)
def test_it_leaves_everything_as_it_was(stop):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    rule, generator, x = gv.ClipNorm(1e-3), torch.Generator(torch.get_default_device()), torch.randn(16, 4)
    gv.hook_module(model[0], outputs=rule)
    model(x).sum().backward()
    steps, calls = [], []
    model[0].weight.register_post_accumulate_grad_hook(steps.append)
    pending = model(x).sum()

    def loss():
        model[3].bias.register_hook(lambda _: None)
        value = (
            model(x + torch.rand(4, generator=generator) + np.random.rand() + random.random()).square().mean()
        )
        calls.append(None)
        if stop and len(calls) == stop[0]:
            model.eval()
            raise stop[1]
        return value

    before = snapshot(model, rule, generator)
    if stop:
        with pytest.raises(stop[1]):
            gv.check_gradients(loss, model)
    else:
        assert not gv.check_gradients(loss, model).findings
    after = snapshot(model, rule, generator)
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:] and not steps
    pending.backward()
    assert len(steps) == 1 and rule.stats.acted == 2


@pytest.mark.parametrize("factor", [1.0, 2.0, float("nan")])
def test_it_does_not_disturb_a_doctor(factor):
    def train(check):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1), torch.randn(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gv.doctor() as report:
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                if check:
                    inner = gv.check_gradients(lambda: Skewed.apply(model(x), factor, False).sum(), model)
                    assert bool(inner.findings) == (factor != 1)
                optimizer.step()
        return str(report), model.weight.tolist()

    assert train(check=True) == train(check=False)


@pytest.mark.cpu_only
def test_ddp_is_checked_and_goes_on_reducing():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)
        model, x, reduced = (
            nn.parallel.DistributedDataParallel(nn.Sequential(*layers)),
            torch.randn(16, 4),
            [],
        )

        def reduce(state, bucket):
            reduced.append(bucket.index())
            return allreduce_hook(state, bucket)

        model.register_comm_hook(None, reduce)
        report = gv.check_gradients(lambda: model(x).square().mean(), model)
        assert report.clean, report
        assert gv.check_gradients(lambda: Skewed.apply(model(x), 1.02, False).sum(), model).findings
        assert not reduced
        model(x).sum().backward()
        assert reduced
    finally:
        dist.destroy_process_group()


def test_the_report_is_the_doctors(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        report = gv.check_gradients(lambda: Skewed.apply(weight, 2.0, False).sum(), iter([weight, weight]))
    (finding,) = json.loads(report.to_json())["findings"]
    assert (finding["kind"], finding["file"], finding["parameters"]) == (
        "wrong-gradient",
        __file__,
        ["weight"],
    )
    report.save(tmp_path / "report.html")
    assert "Skewed.backward" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "wrong-gradient" in str(report)


def test_bad_arguments():
    weight = torch.ones(3, requires_grad=True)
    computed = weight.square().sum()
    for loss, params, error, words in [
        (computed, weight, TypeError, "takes a function"),
        (weight.sum, 3, TypeError, "must be a module"),
        (weight.sum, ["weight"], TypeError, "must be a module"),
        (weight.sum, [], ValueError, "is empty"),
        (weight.sum, torch.ones(3), ValueError, "requires grad"),
        (weight.sum, weight * 2, ValueError, "leaf"),
        (weight.sum, nn.LazyLinear(2), ValueError, "lazy"),
        (weight.square, weight, ValueError, "scalar loss"),
        (lambda: weight.sum().item(), weight, TypeError, "real floating-point tensor"),
        (lambda: computed + 1, weight, ValueError, "whole forward pass"),
        (lambda: computed, weight, ValueError, "whole forward pass"),
    ]:
        with pytest.raises(error, match=words):
            gv.check_gradients(loss, params)
    assert weight.tolist() == [1, 1, 1] and weight.grad is None
