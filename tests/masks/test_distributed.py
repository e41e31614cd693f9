"""Two gloo processes on loopback, with NaN padding, against one process with the real rows alone."""

import copy
import datetime
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradvalve as gv

pytestmark = [pytest.mark.heavy, pytest.mark.cpu_only]


def data_parallel(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fully_sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for layer in (model[0], model[2], model[4], model[6]):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(), "4": ColwiseParallel(), "6": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def train(rank, parallelise, mesh):
    torch.manual_seed(0)
    layers = [
        nn.Linear(4, 8),
        nn.GELU(),
        nn.Linear(8, 4),
        nn.LayerNorm(4),
        nn.Linear(4, 8),
        nn.Tanh(),
        nn.Linear(8, 4),
    ]
    alone = nn.Sequential(*layers).double()
    model = parallelise(copy.deepcopy(alone), mesh)
    optimizers = [torch.optim.SGD(x.parameters(), 0.05, foreach=False) for x in (model, alone)]
    for step in range(20):
        batches = torch.randn(2, 5, 4, dtype=torch.float64)
        # The ranks differ in which rows are padding, and in whether any are.
        real = torch.arange(5) < torch.tensor([[5 - step % 2], [5 - step % 3]])
        batches[~real] = torch.nan
        if parallelise is tensor_parallel:
            gv.respect_masks(model(batches)[real].square().sum() / 10).backward()
        else:
            gv.respect_masks(model(batches[rank])[real[rank]].square().sum() / 5).backward()
        (alone(batches[real]).square().sum() / 10).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, expected)


def worker(rank, rendezvous):
    from torch.distributed.device_mesh import init_device_mesh

    warnings.filterwarnings("error", message="gradvalve")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    for parallelise in (data_parallel, fully_sharded, tensor_parallel):
        train(rank, parallelise, mesh)
    dist.destroy_process_group()


def test_ddp_fsdp2_and_tensor_parallel_give_the_weights_of_one_process(tmp_path):
    torch.multiprocessing.spawn(worker, ((tmp_path / "rendezvous").as_uri(),), nprocs=2)
