"""Skips, Muon and the monitor under DDP and FSDP2. Each runs on all ranks."""

import functools
import math
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain, Muon, Route, WeightDecay
from tests.distributed.dtensor_checks import meshes
from tests.monitor.runs import NAN_LINE, Net, assert_identical, batch


def ddp(model, **options):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options)


def fsdp(model):
    fully_shard(model.first, mesh=meshes()[0])
    return fully_shard(model, mesh=meshes()[0])


WRAPPERS = {"ddp": ddp, "ddp-unused": functools.partial(ddp, find_unused_parameters=True), "fsdp": fsdp}


def whole(tensors):
    return [x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for x in tensors]


def new_model(wrap, **options):
    torch.manual_seed(0)
    return wrap(Net(**options))


def incidents(wrap):
    """Rank 1 has a NaN in its second micro-batch of steps 0 and 6, and rank 0 a spike in its first of step 8."""
    faults = {(0, 1, 1): "nan", (6, 1, 1): "nan", (8, 0, 0): "spike"}

    def train(folder):
        model = new_model(wrap)
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        gv.attach(optimizer, grads=[gv.SkipNonFinite(), gv.SkipSpike(warmup=4)])

        def run(x, y, weight):
            (loss := (model(x, weight) - y).square().mean()).backward()
            return loss

        monitor = folder and gv.monitor(model, optimizer, incidents=folder, every=3)
        run = monitor.replayable(run) if monitor else run
        for step in range(11):
            optimizer.zero_grad()
            for part in range(2):
                given = batch(step, 2 * dist.get_rank() + part, faults.get((step, dist.get_rank(), part)))
                if hasattr(model, "no_sync") and not part:
                    with model.no_sync():
                        run(*given)
                else:
                    run(*given)
            optimizer.step()
        return monitor, [whole([*model.parameters(), *model.buffers()]), torch.rand(2)]

    with tempfile.TemporaryDirectory() as folder:
        monitor, state = train(folder)
        assert_identical(state, train(None)[1])
        assert [(x.step, x.count) for x in monitor.incidents] == [(0, 2), (8, 1)]
        nan, spike = (incident.report.findings[0] for incident in monitor.incidents)
        assert nan.line == NAN_LINE and "micro-batch 1 (of 2, counted from 0) on rank 1" in nan.message, nan
        assert "came from micro-batch 0 (of 2, counted from 0) on rank 0," in spike.message, spike
        assert monitor.incidents[0].path == Path(folder) / f"step-000000-rank{dist.get_rank()}"


def hybrid(model, *rules):
    fork = Route(lambda w: w.ndim == 2, [Muon(), WeightDecay(0.1), LR(0.02)], [Adam(), LR(0.003)])
    return Chain(model, *rules, fork)


def step_on(model, optimizer, step, fault=None):
    """All ranks get the same batch, so that one process is the oracle."""
    x, y, weight = batch(step, fault=fault)
    torch.manual_seed(step)
    optimizer.zero_grad()
    (model(x, weight) - y).square().mean().backward()
    optimizer.step()


def muon_and_logs(wrap):
    def train(wrap):
        model, logged = new_model(wrap, normed=False), []
        optimizer = hybrid(model, gv.ClipNorm(1))
        gv.monitor(model, optimizer, log=lambda values, _: logged.append(values), every=2)
        for step in range(4):
            step_on(model, optimizer, step)
        return whole(model.parameters()), logged

    (weights, logged), (expected, expected_logs) = train(wrap), train(lambda model: model)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3)
    assert logged[0] == pytest.approx(expected_logs[0], rel=1e-2) and len(logged) == 2


class SkipsOnOneRank(gv.Rule):
    def apply(self, tensors, context):
        if (context.step, dist.get_rank()) == (1, 1):
            context.skip()
        return tensors


def ranks_agree_on_a_skip(wrap):
    model = new_model(wrap)
    optimizer, rule, moved = torch.optim.SGD(model.parameters(), 0.1), SkipsOnOneRank(), []
    gv.attach(optimizer, grads=[rule, gv.ClipNorm(1)])
    for step in range(3):
        before = whole(model.parameters())
        step_on(model, optimizer, step)
        moved.append(not all(map(torch.equal, before, whole(model.parameters()))))
    assert moved == [True, False, True] and rule.stats.acted == 1


def a_skip_that_the_ranks_did_not_expect_is_refused():
    def helper(context):
        context.skip()

    class Indirect(gv.Rule):
        def apply(self, tensors, context):
            helper(context)

    gv.attach(optimizer := torch.optim.SGD((model := new_model(ddp)).parameters()), grads=Indirect())
    with pytest.raises(RuntimeError, match="may_skip = True"):
        step_on(model, optimizer, 0)


def a_spike_in_one_shard_of_two_optimizers():
    model = new_model(fsdp, normed=False)
    pair = [torch.optim.SGD(part.parameters(), 0.01) for part in (model.first, model.last)]
    gv.attach(pair, grads=[rule := gv.SkipSpike(warmup=2)])
    for size in (1.0, 1.0, 1.0 + 99 * dist.get_rank()):
        before = whole(model.parameters())
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        model.first.bias.grad.to_local().fill_(size)
        pair[1].step(), pair[0].step()
    assert_identical(whole(model.parameters()), before)
    assert rule.stats.acted == 1 and rule.stats.norm == pytest.approx(math.sqrt(45 + 4e4))


def resuming_from_a_distributed_checkpoint():
    def new():
        model = new_model(fsdp, normed=False)
        return model, hybrid(model, gv.SkipSpike(warmup=3), gv.ClipNorm(lambda step: 1 / (1 + step)))

    def train(model, optimizer, steps):
        for step in steps:
            step_on(model, optimizer, step, "spike" if step == 4 else None)
        return whole(model.parameters())

    first, second = new(), new()
    get_state_dict(*first)  # Its step of zeros must not count.
    train(*first, range(3))
    dist.broadcast_object_list(folder := [tempfile.mkdtemp() if dist.get_rank() == 0 else None])
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder[0])
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder[0])
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_identical(train(*second, range(3, 6)), train(*first, range(3, 6)))
    assert second[1].param_groups[0]["gradvalve"]["steps_taken"] == 6
    dist.barrier()
    shutil.rmtree(folder[0], ignore_errors=True)


CHECKS = {
    f"{check.__name__}-{name}": functools.partial(check, wrap)
    for check in (incidents, muon_and_logs, ranks_agree_on_a_skip)
    for name, wrap in WRAPPERS.items()
} | {
    check.__name__: check
    for check in (
        a_skip_that_the_ranks_did_not_expect_is_refused,
        a_spike_in_one_shard_of_two_optimizers,
        resuming_from_a_distributed_checkpoint,
    )
}
