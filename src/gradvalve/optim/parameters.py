"""Lists of parameters: those that a user passes, and those that an optimizer holds."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve._torch.optimizers import companion
from gradvalve.kernels.program import span
from gradvalve.rules import shards, storage

Parameters = torch.nn.Module | Tensor | Iterable[Tensor]
# The moments and other state of torch.optim's optimizers and of a chain.
SHAPED_LIKE_THE_WEIGHT = {
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "grad_avg",
}
SHAPED_LIKE_THE_WEIGHT |= {"sum", "exp_inf", "acc_delta", "ax", "prev"}


class Member(NamedTuple):
    """A parameter, with its number in the optimizer's `state_dict` and its group."""

    number: int
    weight: Tensor
    group: dict[str, Any]


def listed(parameters: Parameters, place: str) -> list[Tensor]:
    """Each parameter once, however often it is tied."""
    if isinstance(parameters, torch.nn.Module):
        parameters = parameters.parameters()
    if not isinstance(parameters, Iterable):
        raise TypeError(f"{place} takes parameters, not {type(parameters).__name__}. Pass the model.")
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not tensors:
        raise ValueError(
            f"{place} was given no parameters. An iterator such as model.parameters() can be read only once: "
            "pass the model itself, or a list."
        )
    for kind in set(map(type, tensors)):
        if not issubclass(kind, Tensor):
            raise TypeError(
                f"{place} takes parameters, but was given a {kind.__name__} among them. "
                "Pass the model, or model.parameters()."
            )
    return list({id(tensor): tensor for tensor in tensors}.values())


def members(optimizer: Optimizer) -> list[Member]:
    found: dict[int, Member] = {}
    pairs = ((weight, group) for group in optimizer.param_groups for weight in group["params"])
    for number, (weight, group) in enumerate(pairs):
        if id(weight) not in found:
            found[id(weight)] = Member(number, weight, group)
    return list(found.values())


def is_known(optimizer: Optimizer) -> bool:
    """Whether its class is PyTorch's or ours: state has the weights' shapes, and a closure is called first."""
    return type(optimizer).__module__.startswith(("torch.optim.", "gradvalve."))


def trainable(members: list[Member]) -> list[Tensor]:
    """A lazy module's parameter that is yet to be given its shape is left out."""
    return [weight for _, weight, _ in members if weight.requires_grad and not is_lazy(weight)]


def names_in(module: object) -> dict[int, str]:
    """Each parameter's name by its `id`, if this is a module."""
    return (
        {id(w): name for name, w in module.named_parameters()} if isinstance(module, torch.nn.Module) else {}
    )


def name_of(optimizer: Optimizer, number: int) -> str:
    """For messages: the name from the optimizer's groups, or from a module that gradvalve was shown."""
    learnt = getattr(companion(optimizer, "claims"), "names", {}).get(number)
    for group in optimizer.param_groups:
        if number < len(group["params"]):
            break
        number -= len(group["params"])
    if "param_names" in group:
        return repr(group["param_names"][number])
    position = next(i for i, other in enumerate(optimizer.param_groups) if other is group)
    name = repr(learnt) if learnt else f"param_groups[{position}]['params'][{number}]"
    weight = group["params"][number]
    return name if is_lazy(weight) else f"{name} of shape {list(weight.shape)}"


def describe(optimizer: Optimizer, weight: Tensor) -> str:
    return name_of(optimizer, next(member.number for member in members(optimizer) if member.weight is weight))


class OverlapCheck:
    """`refuse_overlaps` at every step would be slow, so it looks when given more parameters than ever before."""

    def __init__(self) -> None:
        self._most = 0

    def __call__(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        if len(weights) > self._most:
            refuse_overlaps(optimizer, weights)
            self._most = len(weights)


def refuse_overlaps(optimizer: Optimizer, weights: list[Tensor]) -> None:
    """One pass over all the weights would write twice to memory that two of them share."""
    ranges = sorted(
        (str(part.device), part.data_ptr(), _sure_bytes(part), i)
        for i, part in enumerate(map(shards.local, weights))
        if part.layout is torch.strided and part.numel() and part.data_ptr() and not part.is_meta
    )
    for (device, start, size, i), (next_device, next_start, _, j) in itertools.pairwise(ranges):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"{describe(optimizer, weights[i])} and {describe(optimizer, weights[j])} share their memory, so "
                "its update has no one meaning. Tie them as one Parameter, as in decoder.weight = encoder.weight, "
                "and transpose it in forward."
            )


def _sure_bytes(tensor: Tensor) -> int:
    """How far from its address it surely reaches. The gaps of a slice may belong to another parameter."""
    return tensor.nbytes if span(tensor) == tensor.numel() else tensor.itemsize


def writable_values(weights: list[Tensor]) -> list[Tensor]:
    """Views through which a kernel changes the weights."""
    if storage.all_ordinary(weights):
        return weights
    if not all(map(storage.is_writable, weights)):
        raise ValueError(
            "gradvalve cannot write to a parameter that is sparse, lazily conjugated or a pending sum. "
            "Make it an ordinary tensor, with to_dense() or resolve_conj()."
        )
    return [storage.values(weight) for weight in weights]
