"""Trains a small FSDP2 model with an adaptive clip, and saves or resumes a distributed checkpoint.

    torchrun --nproc-per-node 2 examples/sharded_training.py --checkpoint /tmp/sharded

Run it again with a larger --steps to resume. It uses GPUs if there is one for each process.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradvalve as gv


def batch(step, device):
    """Each rank has its own. One batch has wild targets, and on one rank another has a NaN."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    x = torch.randn(64, 8, generator=generator)
    y = x[:, :1].sin() + x[:, 1:2] * x[:, 2:3]
    if step == 15:
        y *= 1000
    if step == 25 and dist.get_rank() == 0:
        y[0] = torch.nan
    return x.to(device), y.to(device)


def training_state(model, optimizer, step):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def train(device, steps, checkpoint):
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    skip, zclip = gv.SkipNonFinite(), gv.ZClip(warmup=10, max_norm=None)
    # Before loading: a distributed checkpoint fills in only what the optimizer already has a place for.
    gv.attach(optimizer, grads=[skip, zclip], updates=gv.ClipNorm(0.2))

    done = 0
    if checkpoint and (checkpoint / ".metadata").exists():
        dcp.load(state := training_state(model, optimizer, 0), checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]
        skip.reset_stats()
        zclip.reset_stats()

    for step in range(done + 1, steps + 1):
        x, y = batch(step, device)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(
                f"step {step}: loss {loss.item():.4f}, clipped {zclip.stats.acted}, skipped {skip.stats.acted}"
            )

    if checkpoint and steps > done:
        dcp.save(training_state(model, optimizer, steps), checkpoint_id=checkpoint)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
    parser.add_argument(
        "--checkpoint", type=Path, help="a folder to resume from, if it exists, and to save to"
    )
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(
            "start it with torchrun, as in: torchrun --nproc-per-node 2 examples/sharded_training.py"
        )

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        train("cuda" if on_gpus else "cpu", options.steps, options.checkpoint)
        dist.barrier()  # A gloo thread that is still freeing a collective's tensors would abort Python's exit.
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
