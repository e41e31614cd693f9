"""DTensors: the part that this rank holds, and norms that span the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import features, parallel
from gradvalve.kernels.numerics import joint_norm, moved, stacked


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class would add a second to `import gradvalve`."""
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "device_mesh")


def is_pending_sum(tensor: Any) -> bool:
    """Whether it is a DTensor with a `Partial` placement, whose ranks hold terms that are yet to be added up."""
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def refuse_flat_shards(weights: list[Tensor]) -> None:
    """The older FSDP gives each rank plain tensors, which do not say how to combine their norms."""
    if parallel.has_flat_shards(weights):
        raise ValueError(
            "These parameters belong to FullyShardedDataParallel, so a rule would see one rank's slice as if it "
            "were the whole. Shard the model with torch.distributed.fsdp.fully_shard (FSDP2) instead."
        )


def require_sharded_inputs(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
    """A hook that was registered before `parallelize_module` runs before the input has become a DTensor."""
    if parallel.is_tensor_parallel(module) and args and not any(map(is_sharded, args)):
        raise RuntimeError(
            f"hook_module(inputs=...) got no DTensor in a tensor-parallel {type(module).__name__}, so it might "
            "take one rank's slice for the whole. Call hook_module after parallelize_module."
        )


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def from_local(template: Any, part: Tensor) -> Tensor:
    """The inverse of `local`."""
    return _from_local_like(template)(part) if is_sharded(template) else part


def zeros_maker(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that makes zeros like the tensor, which may be a DTensor, without keeping it alive."""
    wrap, part = _from_local_like(tensor) if is_sharded(tensor) else lambda zeros: zeros, local(tensor)
    shape, dtype, device = part.shape, part.dtype, part.device
    return lambda: wrap(torch.zeros(shape, dtype=dtype, device=device))


def _from_local_like(template: Any) -> Callable[[Tensor], Tensor]:
    """A function that wraps a local part with the template's placements, but `Replicate` for `Partial`."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, shape, stride = template.device_mesh, template.shape, template.stride()
    placements = [Replicate() if placement.is_partial() else placement for placement in template.placements]
    return lambda part: DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)


def summed(tensors: list[Any]) -> list[Tensor]:
    """The tensors with `Partial` placements all-reduced, in one collective for each mesh, placement and dtype."""
    if not any(map(is_pending_sum, tensors)):
        return tensors
    from torch.distributed.tensor import DTensor, Partial, Replicate

    results = list(tensors)
    alike: dict[Any, list[int]] = {}
    for i, tensor in enumerate(tensors):
        if not is_pending_sum(tensor):
            continue
        sums = tuple(placement if placement.is_partial() else Replicate() for placement in tensor.placements)
        if tensor.requires_grad or not all(type(placement) in (Partial, Replicate) for placement in sums):
            results[i] = whole_along(tensor, ())
        else:
            alike.setdefault((tensor.device_mesh, sums, tensor.dtype), []).append(i)
    for (mesh, sums, _), positions in alike.items():
        terms = [local(tensors[i]) for i in positions]
        total = DTensor.from_local(torch.cat([term.flatten() for term in terms]), mesh, sums).full_tensor()
        parts = total.split([term.numel() for term in terms])
        for i, term, part in zip(positions, terms, parts, strict=True):
            results[i] = from_local(tensors[i], torch.empty_like(term).copy_(part.view(term.shape)))
    return results


def placed_like(template: Any, tensor: Any) -> Tensor:
    if is_sharded(tensor) and tensor.placements != template.placements:
        return tensor.redistribute(placements=template.placements)
    return tensor


def whole_along(tensor: Any, dims: tuple[int, ...]) -> Tensor:
    """The tensor with `Partial` placements all-reduced, and with every rank holding the full length of `dims`."""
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
    sharded = (i for i, tensor in enumerate(tensors) if is_sharded(tensor))
    split = [i for i in sharded if not all(placement.is_replicate() for placement in tensors[i].placements)]
    if not split:
        return norms
    if norms.requires_grad:
        raise RuntimeError(
            "A norm over a sharded tensor has no derivative here. Apply the rule to tensor.full_tensor(), or to a "
            "detached tensor; in a hook or on .grad, run the backward pass without create_graph=True."
        )
    features.SHARDED_NORMS.require()
    by_mesh: dict[Any, list[int]] = {}
    for i in split:
        if (mesh := tensors[i].device_mesh).get_coordinate() is None:
            raise ValueError(
                "A DTensor lies on a mesh that leaves out this rank, which therefore cannot know its norm. "
                "Give each rank only the tensors of meshes that it belongs to."
            )
        by_mesh.setdefault((tensors[i].device, parallel.groups_of(mesh)), []).append(i)
    results, zero = list(norms.unbind()), norms.new_zeros(())
    for (device, groups), positions in by_mesh.items():
        parts = [results[i] if _counts_here(tensors[i]) else zero for i in positions]
        whole = moved(stacked(parts), device)
        for group in groups:
            whole = joint_norm(parallel.gather_rows(whole, group), ord)
        for i, value in zip(positions, whole.unbind(), strict=True):
            results[i] = value
    return stacked(results)


def _counts_here(tensor: Any) -> bool:
    """Of the ranks that hold copies of one shard, only the first adds it to a norm."""
    pairs = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(placement.is_replicate() and coordinate for placement, coordinate in pairs)


def on_any_rank(flag: bool, groups: tuple[str, ...], device: torch.device) -> bool:
    """Whether it holds on some rank of these process groups. With any group, the host waits for the answer."""
    if not groups:
        return flag
    features.SHARDED_NORMS.require()
    flags = torch.full((1,), float(flag), device=device)
    for group in groups:
        flags = parallel.gather_rows(flags, group).amax(0)
    return bool(flags)
