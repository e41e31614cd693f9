"""Checks of whole models under DDP, FSDP2 and tensor parallelism. Each runs on all ranks."""

import copy
import functools
import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradvalve as gv
from gradvalve.optim import LR, Adam, Chain
from tests.compatibility import table
from tests.compatibility.features import (
    FEATURES,
    Feature,
    accumulate,
    batches,
    distance_from_plain_loop,
    train,
    weights_of,
)
from tests.distributed.dtensor_checks import meshes

DOUBLE = torch.float64


def own_micro_batch(model, pair):
    model(pair[dist.get_rank() * 2 // dist.get_world_size()]).backward()


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), own_micro_batch


def fsdp(model, mesh=None):
    mesh = meshes()[0] if mesh is None else mesh
    for layer in (model.first, *getattr(model.middle, "layers", ()), model.last):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh), own_micro_batch


def tensor_parallel(model, mesh=None, use_local_output=False):
    """The middle of the model gets a DTensor."""
    plan = {"first": ColwiseParallel(use_local_output=use_local_output), "last": RowwiseParallel()}
    if hasattr(model.middle, "layer"):  # The scan's step, whose state is sharded.
        plan["middle.layer"] = ColwiseParallel(input_layouts=Shard(-1), use_local_output=False)
    return parallelize_module(model, meshes()[0] if mesh is None else mesh, plan), accumulate


def hybrid(model):
    return fsdp(model, meshes()[1])


def fsdp_over_tensor_parallel(model):
    grid = meshes()[1]
    return fsdp(tensor_parallel(model, grid["b"])[0], grid["a"])


STACKS = {"DDP": ddp, "FSDP2": fsdp, "Tensor parallel": tensor_parallel}


def distance(feature, stack):
    model, backward = stack(feature.model(DOUBLE))
    return distance_from_plain_loop(feature, train(feature, model, 20, backward, DOUBLE), 20)


def cell(name, setting):
    table.check(name, setting, lambda: distance(FEATURES[name], STACKS[setting]), 1e-9)


def on_a_grid(name, stack):
    assert distance(FEATURES[name], stack) < 1e-9


def module_hooks_span_the_shards():
    """The layers hand each other plain local slices, as they do by default."""

    def hook(model):
        gv.hook_module(model.first, outputs=gv.ClipValue(0.05))
        gv.hook_module(model.first, outputs=gv.ClipNorm(0.1))
        gv.hook_module(model.last, inputs=gv.ClipNorm(0.3), outputs=gv.ClipNorm(1))
        return model

    feature = Feature()
    expected = train(feature, hook(feature.model(DOUBLE)), 20, dtype=DOUBLE)
    model, _ = tensor_parallel(feature.model(DOUBLE), use_local_output=True)
    torch.testing.assert_close(train(feature, hook(model), 20, dtype=DOUBLE), expected)
    too_early, _ = tensor_parallel(hook(feature.model(DOUBLE)), use_local_output=True)
    with pytest.raises(RuntimeError, match="after parallelize_module"):
        train(feature, too_early, 1, dtype=DOUBLE)


def module_hooks_on_sharded_layers():
    def hook(model):
        for module in (model.first, model.last):
            gv.hook_module(module, inputs=gv.ClipNorm(0.3), outputs=gv.ClipNorm(0.2))
        return model

    feature = Feature()
    expected = train(feature, hook(feature.model(DOUBLE)), 20, dtype=DOUBLE)
    for model in (fsdp(hook(feature.model(DOUBLE)))[0], hook(fsdp(feature.model(DOUBLE))[0])):
        torch.testing.assert_close(train(feature, model, 20, own_micro_batch, DOUBLE), expected)


def declared_world_size():
    """Makes an element-wise limit mean what it does for one process with the whole batch."""
    feature = Feature(FEATURES["loss_scale"].middle)
    expected = train(
        feature, feature.model(DOUBLE), 20, lambda m, pair: m(pair.flatten(0, 1)).backward(), DOUBLE
    )
    with gv.loss_scale(2):
        found = train(feature, ddp(feature.model(DOUBLE))[0], 20, own_micro_batch, DOUBLE)
    torch.testing.assert_close(found, expected)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def rules():
        return {"grads": gv.ZClip(warmup=3), "updates": gv.ClipNorm(0.02)}

    def optimizer(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.02, momentum=0.5)

    model, backward = ddp(Feature().model(DOUBLE))
    found = train(Feature(optimizer=optimizer, rules=rules), model, 20, backward, DOUBLE)
    assert distance_from_plain_loop(Feature(rules=rules), found, 20) < 1e-9


def overflow_on_one_rank(stack, fused):
    """The first step is spoiled, and the rest must be those of a run without it."""
    feature = Feature(
        FEATURES["loss_scale"].middle,
        lambda model: torch.optim.Adam(model.parameters(), 0.01, fused=fused),
        lambda: {"grads": [gv.SkipNonFinite(1), gv.ZClip(warmup=2)], "updates": gv.ClipNorm(0.02)},
    )
    model, _ = stack(feature.model())
    optimizer, scaler, data = feature.attached(model), torch.amp.GradScaler("cpu", 1024), batches(4)
    for step, pair in enumerate([data[0], *data]):
        optimizer.zero_grad()
        with gv.loss_scale(scaler):
            loss = model(pair[dist.get_rank()])
        scaler.scale(loss * (math.inf if (step, dist.get_rank()) == (0, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert distance_from_plain_loop(feature, weights_of(model), 4) < 1e-4


def adaptive():
    windows = [gv.AutoClip(80), gv.AutoClip(70, history=30)]
    return [gv.SkipNonFinite(), *windows, gv.ZClip(z=1, warmup=3, max_norm=None), gv.AdaGC(warmup=3)]


def two_groups(model):
    first, *rest = model.parameters()
    return [{"params": rest}, {"params": [first]}]


RESUMED = {
    "adam": Feature(
        optimizer=lambda model: torch.optim.AdamW(two_groups(model), 0.01),
        rules=lambda: {
            "grads": adaptive(),
            "updates": gv.AutoClip(50),
            "state": {"exp_avg": gv.AutoClip(50)},
        },
    ),
    "stateless": Feature(
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.02), rules=lambda: {"grads": adaptive()}
    ),
    "chain": Feature(optimizer=lambda model: Chain(two_groups(model), adaptive(), Adam(), LR(0.01))),
    "plain-chain": FEATURES["optim.Chain"],
}


def shared_folder():
    folder = [tempfile.TemporaryDirectory() if dist.get_rank() == 0 else None]
    name = [folder[0] and folder[0].name]
    dist.broadcast_object_list(name)
    return folder[0], Path(name[0])


def resume(name, stack, options, other_stack=None):
    feature, data, options = RESUMED[name], batches(10, DOUBLE), StateDictOptions(**options)
    _keeper, folder = shared_folder()

    def start(stack):
        model, backward = stack(feature.model(DOUBLE))
        return model, feature.attached(model), backward

    def advance(model, optimizer, backward, pairs):
        for pair in pairs:
            backward(model, pair)
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    def state(model, optimizer, _):
        return dict(
            zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True)
        )

    first = start(stack)
    advance(*first, data[:6])
    if options.full_state_dict:
        loaded = copy.deepcopy(state(*first))
        if options.broadcast_from_rank0 and dist.get_rank():
            loaded = {"model": {}, "optimizer": {}}
        second = start(stack)
    else:
        dcp.save(state(*first), checkpoint_id=folder)
        second = start(other_stack or stack)
        dcp.load(loaded := state(*second), checkpoint_id=folder)
    set_model_state_dict(second[0], loaded["model"], options=options)
    set_optimizer_state_dict(*second[:2], loaded["optimizer"], options=options)
    expected, found = advance(*first, data[6:]), advance(*second, data[6:])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12 if other_stack else 0)
    assert distance_from_plain_loop(feature, found, 10) < 1e-9
    dist.barrier()


LAYOUTS = {"nested": {}, "flattened": {"flatten_optimizer_state_dict": True}}
FULL = {"full_state_dict": True}
partial = functools.partial

CHECKS = {
    **{f"{setting}-{name}": partial(cell, name, setting) for setting in STACKS for name in FEATURES},
    **{
        f"overflow-{stack.__name__}-{fused=}": partial(overflow_on_one_rank, stack, fused)
        for stack in (ddp, fsdp)
        for fused in (False, True)
    },
    **{
        f"resume-{name}-{stack.__name__}-{layout}": partial(resume, name, stack, options)
        for name, stack in (("adam", fsdp), ("stateless", ddp), ("chain", fsdp))
        for layout, options in LAYOUTS.items()
    },
    "resume-resharded": partial(resume, "chain", fsdp, {}, tensor_parallel),
    "resume-full": partial(resume, "plain-chain", fsdp, FULL),
    "resume-broadcast-adam": partial(resume, "adam", ddp, FULL | {"broadcast_from_rank0": True}),
    "resume-broadcast-chain": partial(resume, "chain", fsdp, FULL | {"broadcast_from_rank0": True}),
} | {
    check.__name__: check
    for check in (
        module_hooks_span_the_shards,
        module_hooks_on_sharded_layers,
        declared_world_size,
        zero_redundancy,
    )
}
GRID_CHECKS = {
    f"{stack.__name__}-{name}": partial(on_a_grid, name, stack)
    for stack in (hybrid, fsdp_over_tensor_parallel)
    for name in ("attach", "AGC", "optim.Chain", "clip_grad_norm_")
}
