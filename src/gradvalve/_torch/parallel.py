"""What PyTorch's ways of sharding do to parameters, modules and checkpoints, and collectives that can be traced."""

import contextlib
import copy
import gc
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.patches import call_stack

# By module: the name for messages, and whether the library cuts single tensors into flat slices.
_PARTITIONERS = {
    "torch.distributed.optim.zero_redundancy_optimizer": ("ZeroRedundancyOptimizer", False),
    "fairscale.optim.oss": ("OSS", False),
    "deepspeed.runtime.zero.stage": ("DeepSpeed", True),
    "deepspeed.runtime.bf16_optimizer": ("DeepSpeed", True),
    "deepspeed.runtime.fp16.fused_optimizer": ("DeepSpeed", True),
    "megatron.core.optimizer.distrib_optimizer": ("Megatron-LM", True),
}
_PARTITIONING_MODULES = tuple(_PARTITIONERS)


def has_flat_shards(weights: list[Tensor]) -> bool:
    """Whether FullyShardedDataParallel, the older FSDP, holds any of them."""
    if "torch.distributed.fsdp" not in sys.modules or not dist.is_initialized():
        return False
    features.OLDER_FSDP.require()
    mark = sys.modules["torch.distributed.fsdp._common_utils"].FSDP_FLATTENED
    return any(hasattr(weight, mark) for weight in weights)


def sharded_original(parameter: Tensor) -> Tensor | None:
    """The optimizer's parameter, if this is the whole one that FSDP2 gathers from it for forward and backward."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    for state in (reference() for reference in list(states.values())):
        # Before it had several groups, a state had one or none.
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for one in (one for group in groups for one in getattr(group, "fsdp_params", ())):
            if getattr(one, "_unsharded_param", None) is parameter:
                return one.sharded_param
    return None


def is_gathering() -> bool:
    """Whether FSDP2 is making such a parameter, which `sharded_original` will know only afterwards."""
    is_loaded = "torch.distributed.fsdp" in sys.modules
    return is_loaded and any(frame.f_code.co_name == "init_unsharded_param" for frame in call_stack())


def partitioning_caller() -> tuple[str, bool] | None:
    """The library that is running this code for its share of the parameters, and whether it cuts tensors apart.

    Nothing on the inner optimizer or on its parameters shows this, so it is read from the call stack.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    for frame in call_stack():
        if (module := str(frame.f_globals.get("__name__"))).startswith(_PARTITIONING_MODULES):
            name, splits_tensors = next(v for prefix, v in _PARTITIONERS.items() if module.startswith(prefix))
            return (name, splits_tensors) if splits_tensors or dist.get_world_size() > 1 else None
    return None


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def replicating_modules(weights: list[Tensor]) -> list[Any]:
    """The DistributedDataParallel modules that hold any of them. A parameter does not show that, so this searches."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    wanted, kind = set(map(id, weights)), torch.nn.parallel.DistributedDataParallel
    wrappers = (x for x in gc.get_objects() if issubclass(type(x), kind) and "reducer" in vars(x))
    return [wrapper for wrapper in wrappers if not wanted.isdisjoint(map(id, wrapper.parameters()))]


def groups_sharing(weights: list[Any]) -> tuple[str, ...]:
    """The process groups, by name, whose ranks train these weights together: by their meshes, or under DDP."""
    if not has_other_ranks():
        return ()
    meshes = {id(mesh): mesh for weight in weights if (mesh := getattr(weight, "device_mesh", None))}
    names = [name for mesh in meshes.values() for name in groups_of(mesh)]
    replicas = (wrapper.process_group for wrapper in replicating_modules(weights))
    return tuple(dict.fromkeys([*names, *(group.group_name for group in replicas if group.size() > 1)]))


def gather_objects(value: Any, groups: tuple[str, ...]) -> dict[int, Any]:
    """Every rank's value, by its global rank."""
    found = {dist.get_rank() if has_other_ranks() else 0: value}
    for group in map(dist.distributed_c10d._resolve_process_group, groups):  # type: ignore[arg-type]
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, found, group)
        found = {rank: one for part in parts for rank, one in part.items()}
    return dict(sorted(found.items()))


@contextlib.contextmanager
def replicas_apart(wrapper: Any) -> Iterator[None]:
    """Lets a DistributedDataParallel module run forward and backward by itself, and leave no trace in its reducer."""
    before = wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync
    tables = [module._parameters for module in wrapper.modules()] if wrapper.find_unused_parameters else []
    originals = list(map(dict, tables))
    # Even under `no_sync` the reducer notes which parameters were used, so it must not see the real ones.
    aliases = {w: torch.nn.Parameter(w.detach(), w.requires_grad) for w in wrapper.parameters() if tables}
    try:
        wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
        for table in tables:
            table.update({name: aliases.get(weight) for name, weight in table.items()})
        yield
    finally:
        wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = before
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


def is_making_state() -> bool:
    """Whether torch.distributed.checkpoint is running its step of zeros, which only creates an optimizer's state."""
    if "torch.distributed.checkpoint" not in sys.modules:
        return False
    return any(frame.f_code.co_name == "_init_optim_state" for frame in call_stack())


def is_tensor_parallel(module: Any) -> bool:
    return "_distribute_module_applied" in module.__dict__


def run_first(module: Any, kind: type) -> None:
    """Puts forward hooks of this kind, in their order, before the one that unwraps a DTensor output."""
    for key, hook in reversed(list(module._forward_hooks.items())):
        if isinstance(hook, kind):
            module._forward_hooks.move_to_end(key, last=False)


def with_entry_intact(groups: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """From within a load hook: the parameter groups, with the first one's `key` as the user passed it.

    `set_optimizer_state_dict(full_state_dict=True)` takes nested values apart and loses the empty ones. When it
    broadcasts, the other ranks get only the parts that they had already, so their histories would be empty.
    """
    frame: Any = next((f for f in call_stack() if f.f_code.co_name == "_load_optim_state_dict"), None)
    options: Any = frame and frame.f_locals.get("info")
    if not getattr(options, "full_state_dict", False) or not groups or not groups[0]["params"]:
        return groups
    given, name = frame.f_locals["state_dict"], groups[0]["params"][0]
    entries = (group.get(key) for group in given.get("param_groups", ()) if name in group["params"])
    entry = [copy.deepcopy(next(entries, None))]
    if options.broadcast_from_rank0:
        dist.broadcast_object_list(entry, src=0)
    first = {k: value for k, value in groups[0].items() if k != key}
    return [first if entry[0] is None else {**first, key: entry[0]}, *groups[1:]]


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


def wait_for_collective(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)
