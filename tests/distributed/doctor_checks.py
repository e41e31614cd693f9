"""The doctor under FSDP2, which computes with gathered copies of the parameters and frees them. On all ranks."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradvalve as gv
from tests.distributed.dtensor_checks import meshes


def train(fault):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    for part in (model[0], model):
        fully_shard(part, mesh=meshes()[0])
    optimizer = torch.optim.SGD((model[2] if fault == "not-optimized" else model).parameters(), 0.05)
    torch.manual_seed(dist.get_rank())
    for step, x in enumerate(torch.randn(24, 32, 4)):
        if fault != "stale-gradient":
            optimizer.zero_grad()
        output = (0 * model(x)).sqrt() if (fault, step) == ("nonfinite-gradient", 20) else model(x)
        (output - x[:, :1]).square().mean().backward()
        if fault != "no-update":
            optimizer.step()
    return [weight.to_local() for weight in model.parameters()]


def examine(fault):
    with gv.doctor() as report:
        weights = train(fault)
    torch.testing.assert_close(weights, train(fault), rtol=0, atol=0, equal_nan=True)
    assert [(one.kind, one.parameters[0]) for one in report.findings] == [(fault, "0.weight")] * bool(
        fault
    ), report
    assert fault or (report.clean and report.verdict.startswith("Learning:")), report


FAULTS = (None, "not-optimized", "stale-gradient", "no-update", "nonfinite-gradient")
CHECKS = {f"doctor-{fault}": functools.partial(examine, fault) for fault in FAULTS}
