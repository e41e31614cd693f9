"""A collective that torch.compile can trace."""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor


def groups_of(mesh: Any) -> tuple[str, ...]:
    """The fewest process groups that span the mesh, by name: a traced mesh cannot hand out the groups."""
    if mesh.ndim > 1 and math.prod(mesh.shape) == dist.get_world_size():
        world: Any = dist.group.WORLD
        return (world.group_name,)
    return tuple(name for name, size in zip(mesh._dim_group_names, mesh.shape, strict=True) if size > 1)


def gather_rows(values: Tensor, group: Any) -> Tensor:
    """Every rank's vector, one row each."""
    from torch.distributed import _functional_collectives as functional

    gather = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
    rows = gather(values[None], 0, group)
    return rows.wait() if isinstance(rows, functional.AsyncCollectiveTensor) else rows
