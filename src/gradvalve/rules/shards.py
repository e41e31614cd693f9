"""DTensors: the part that this rank holds, and norms that span the ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvalve.kernels.program import moved
from gradvalve.kernels.reference.norms import joint, stacked


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class would add a second to `import gradvalve`."""
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "device_mesh")


def is_pending_sum(tensor: Any) -> bool:
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def spread_like(template: Any, part: Tensor) -> Tensor:
    """The inverse of `local`."""
    if not is_sharded(template):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = template.device_mesh, template.placements
    return DTensor.from_local(part, mesh, placements, shape=template.shape, stride=template.stride())


def placed_like(template: Any, tensor: Any) -> Tensor:
    if is_sharded(tensor) and tensor.placements != template.placements:
        return tensor.redistribute(placements=template.placements)
    return tensor


def whole_along(tensor: Any, dims: tuple[int, ...]) -> Tensor:
    """With pending sums done, and with every rank holding the full length of `dims`."""
    if not is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    gathered = {dim % max(tensor.ndim, 1) for dim in dims}
    placements = tuple(
        Replicate() if placement.is_partial() or getattr(placement, "dim", None) in gathered else placement
        for placement in tensor.placements
    )
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)


def across_ranks(norms: Tensor, tensors: list[Any], ord: float) -> Tensor:
    """Each whole tensor's norm from that of its local part, in one collective per mesh.

    The parts are gathered, not summed, so nothing overflows and all ranks get the same bits.
    """
    by_mesh: dict[Any, list[int]] = {}
    for i, tensor in enumerate(tensors):
        if is_sharded(tensor) and not all(placement.is_replicate() for placement in tensor.placements):
            by_mesh.setdefault(tensor.device_mesh, []).append(i)
    if not by_mesh:
        return norms
    results = list(norms.unbind())
    for mesh, positions in by_mesh.items():
        parts = [results[i] if _counts_here(tensors[i]) else torch.zeros_like(results[i]) for i in positions]
        whole = moved(stacked(parts), local(tensors[positions[0]]).device)
        for group in _groups(mesh):
            whole = joint(_gathered(whole, group), ord)
        for i, value in zip(positions, whole.unbind(), strict=True):
            results[i] = value
    return stacked(results)


def _counts_here(tensor: Any) -> bool:
    """Of the ranks that hold copies of one shard, the first speaks for all."""
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and coordinate for placement, coordinate in pairs)


def _groups(mesh: Any) -> list[Any]:
    if mesh.ndim > 1 and math.prod(mesh.shape) == dist.get_world_size():
        return [dist.group.WORLD]
    return mesh.get_all_groups()


def _gathered(values: Tensor, group: Any) -> Tensor:
    from gradvalve._torch.collectives import gather_rows

    if values.requires_grad:
        raise RuntimeError(
            "A norm over a sharded tensor cannot be differentiated again. "
            "Run this backward pass without create_graph=True, or apply the rule to tensor.full_tensor()."
        )
    return gather_rows(values, group)
