"""`gv.monitor`, which loads the monitoring only when it is called."""

import os
from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.optim import Optimizer

from gradvalve._doctor import prepare
from gradvalve._torch import features, parallel

if TYPE_CHECKING:
    from gradvalve.monitoring import Monitor


def monitor(
    model: Module,
    *optimizers: Optimizer,
    log: Any = None,
    every: int = 1,
    depth: int | None = None,
    incidents: str | os.PathLike[str] | None = None,
) -> "Monitor":
    """Logs each layer's gradient and update through a long run, and explains the steps that go wrong.

    It changes no bit of the run. With several ranks, make it on each, with the same `every`.

    Args:
        model: Its modules that own parameters are the layers.
        *optimizers: Without any, it follows each optimizer that steps one of the model's parameters.
        log: A function of `(values, step)`, such as `wandb.log`, or a TensorBoard `SummaryWriter`. The values are
            `grad_norm`, `grad_norm/<layer>`, `update_ratio/<layer>`, `weight_norm/<layer>` and `rate/<rule>`.
        every: Logs after each run of this many steps. The gradient norms are the largest in that run.
        depth: Merges the layers below this depth, so that with 2 each `blocks.<n>` is one.
        incidents: A folder for the report and the batch of each incident. See `Monitor.replayable`.

    >>> model, logged = torch.nn.Sequential(torch.nn.Linear(3, 1)), {}
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> monitor = gv.monitor(model, optimizer, log=lambda values, step: logged.update(values))
    >>> model(torch.ones(3)).sum().backward()
    >>> optimizer.step()
    >>> logged["grad_norm/0"]
    2.0
    >>> monitor.remove()
    """
    features.MONITOR.require()
    if parallel.has_other_ranks():
        features.GATHERED_REPORTS.require()
    prepare()
    from gradvalve.monitoring import Monitor

    return Monitor(model, optimizers, log, every, depth, incidents)
