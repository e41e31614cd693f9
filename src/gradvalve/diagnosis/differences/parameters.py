"""Reads the `params` of `check_gradients`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gradvalve import trees
from gradvalve._torch.watching import WRAPPER_NAMES
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.weights import WeightRegistry


def named_parameters(params: Any, frames: UserFrames) -> tuple[list[tuple[str, Tensor]], list[Module]]:
    """Each tensor once, under its name in `params` or else in the calling code; and the modules that were given."""
    modules: list[Module] = []
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in _walk(params, "", modules):
        found.setdefault(id(tensor), (name, tensor))
    if any(is_lazy(tensor) for _, tensor in found.values()):
        raise ValueError(
            "check_gradients was given a lazy module that has no weights yet. Call it once first."
        )
    if not any(tensor.requires_grad for _, tensor in found.values()):
        what = "none of those in params requires grad" if found else "params is empty"
        raise ValueError(f"check_gradients needs a tensor that requires grad, but {what}.")
    registry = WeightRegistry(frames)
    unnamed = {
        key: registry.of(tensor) for key, (name, tensor) in found.items() if not name or len(modules) > 1
    }
    registry.look_up(unnamed.values())
    for key, weight in unnamed.items():
        if weight.is_named or not found[key][0]:
            found[key] = registry.name(weight), found[key][1]
    for name, tensor in found.values():
        if not tensor.is_leaf:
            raise ValueError(
                f"check_gradients moves leaf tensors, but {name} was computed from another. "
                "Pass that one, or make this a leaf with .detach().requires_grad_()."
            )
    return list(found.values()), modules


def _walk(value: Any, name: str, modules: list[Module]) -> Iterator[tuple[str, Tensor]]:
    def joined(*parts: str) -> str:
        return ".".join(part for part in (name, *parts) if part and part not in WRAPPER_NAMES)

    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Module):
        modules.append(value)
        yield from ((joined(*path.split(".")), tensor) for path, tensor in value.named_parameters())
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _walk(member, joined(str(key)), modules)
    elif (
        isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str)
    ):  # From `named_parameters()`.
        yield from _walk(value[1], joined(value[0]), modules)
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        for position, member in enumerate(value):
            yield from _walk(member, name and joined(str(position)), modules)
    else:
        raise TypeError(
            "check_gradients' params must be a module, a tensor, or an iterable or dict of these, but it has "
            f"{trees.describe(value)}."
        )
