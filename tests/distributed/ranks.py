"""Runs many checks in one group of gloo processes on loopback, and keeps each one's outcome."""

import datetime
import json
import os
import sys
import traceback
import warnings

import torch
import torch.distributed as dist


def run(checks, world_size, folder):
    """Takes functions by name. Returns each one's failures, as text that is empty if there are none."""
    torch.multiprocessing.spawn(_worker, (checks, world_size, folder), nprocs=world_size)
    outcomes = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]
    return {name: "".join(outcome[name] for outcome in outcomes) for name in outcomes[0]}


def _worker(rank, checks, world_size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", message=".*gradvalve")
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=180),
    )
    outcome = {}
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check()
            outcome[name] = ""
        except BaseException:  # pytest's own failures are no Exceptions.
            outcome[name] = f"On rank {rank}: {traceback.format_exc()}"
    (folder / f"{rank}.json").write_text(json.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
