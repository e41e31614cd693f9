"""Lists of parameters: those that a user passes, and those that an optimizer holds."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve.kernels.program import span
from gradvalve.rules import shards, storage

Parameters = torch.nn.Module | Tensor | Iterable[Tensor]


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


def name_of(optimizer: Optimizer, number: int) -> str:
    for group in optimizer.param_groups:
        if number < len(group["params"]):
            break
        number -= len(group["params"])
    if "param_names" in group:
        return repr(group["param_names"][number])
    position = next(i for i, other in enumerate(optimizer.param_groups) if other is group)
    return f"param_groups[{position}]['params'][{number}] of shape {list(group['params'][number].shape)}"


class OverlapCheck:
    """`refuse_overlaps` at every step would be slow, so it looks when given more parameters than ever before."""

    def __init__(self) -> None:
        self._most = 0

    def __call__(self, weights: list[Tensor]) -> None:
        if len(weights) > self._most:
            refuse_overlaps(weights)
            self._most = len(weights)


def refuse_overlaps(weights: list[Tensor]) -> None:
    """One pass over all the weights would write twice to memory that two of them share."""
    parts = [
        part for part in map(shards.local, weights) if not is_lazy(part) and part.layout is torch.strided
    ]
    stored = [part for part in parts if part.numel() and part.data_ptr() and not part.is_meta]
    ranges = sorted((str(part.device), part.data_ptr(), _sure_bytes(part)) for part in stored)
    for (device, start, size), (next_device, next_start, _) in itertools.pairwise(ranges):
        if device == next_device and next_start < start + size:
            raise ValueError(
                "Two of the optimizer's parameters share their memory, so its update has no one meaning. Tie "
                "them as one Parameter, as in decoder.weight = encoder.weight, and transpose it in forward."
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
