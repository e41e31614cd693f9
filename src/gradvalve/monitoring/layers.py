"""Which layer each parameter belongs to, and the norms of the layers' gradients, weights and updates.

All of it stays on the parameters' device, so that the host need not wait.
"""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gradvalve._torch.watching import WRAPPER_NAMES
from gradvalve.engine import shards, storage
from gradvalve.engine.flow import Flow
from gradvalve.kernels.numerics import constants, moved, working_dtype

ROOT, OTHER = "root", "other"  # For the model's own parameters, and for those outside it.
ABSENT = -1.0  # In place of the norm of a layer that had no gradient.
SAMPLE = 2**16  # The update of a larger parameter is measured on about this many of its elements.
_REPLICATORS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class Norms(NamedTuple):
    weights: list[Tensor]
    values: Tensor  # One for each.


class Place(NamedTuple):
    layer: int
    name: str  # The parameter's.


def norms_of(weights: list[Tensor], tensors: list[Tensor]) -> Norms:
    """Across all shards."""
    with torch.no_grad():
        return Norms(weights, Flow(tensors).norms(2))


def joined(parts: list[Norms]) -> Norms:
    if len(parts) == 1:
        return parts[0]
    values = [moved(part.values, parts[0].values.device, parts[0].values.dtype) for part in parts]
    return Norms([weight for part in parts for weight in part.weights], torch.cat(values))


class Layers:
    def __init__(self, model: Module, depth: int | None) -> None:
        self._model, self._depth = model, depth
        self.names: list[str] = []  # A layer keeps its number, and new ones are appended.
        self.kinds: list[str] = []
        self._places: dict[Tensor, Place] = {}
        self._indices: list[tuple[list[Tensor], Tensor]] = []  # The latest results of `_index_of`.

    def places(self, weights: list[Tensor]) -> list[Place]:
        if not all(map(self._places.__contains__, weights)):
            self._look(weights)
        return [self._places[weight] for weight in weights]

    def _look(self, wanted: list[Tensor]) -> None:
        model, numbers = self._model, {name: number for number, name in enumerate(self.names)}
        outside = [w for w, place in self._places.items() if self.names[place.layer] == OTHER]
        self._places, self._indices = {}, []

        def number_of(layer: str, kind: str) -> int:
            if numbers.setdefault(layer, len(self.names)) == len(self.names):
                self.names.append(layer)
                self.kinds.append(kind)
            return numbers[layer]

        kinds = {}
        for words, module in _modules_of(model):
            kinds[words] = type(module).__name__
            for name, weight in module.named_parameters(recurse=False):
                if weight not in self._places:
                    layer = words[: self._depth]
                    number = number_of(".".join(layer) or ROOT, kinds[layer])
                    self._places[weight] = Place(number, ".".join((*words, name)))
        for other in (*outside, *wanted):
            if other not in self._places:
                name = f"a tensor of shape {list(other.shape)}"
                self._places[other] = Place(number_of(OTHER, ""), name)

    def parameter_names(self) -> list[list[str]]:
        names: list[list[str]] = [[] for _ in self.names]
        for place in self._places.values():
            names[place.layer].append(place.name)
        return names

    def by_layer(self, norms: Norms) -> Tensor:
        """Each layer's norm, or ABSENT."""
        index = self._index_of(norms)
        # Relative to the largest that is finite, since the squares could overflow.
        unit = norms.values.nan_to_num(0, 0).amax().clamp(min=torch.finfo(norms.values.dtype).tiny)
        squares = norms.values.new_zeros(len(self.names)).index_add_(0, index, (norms.values / unit).square())
        is_absent = torch.ones_like(squares, dtype=torch.bool).index_fill_(0, index, False)
        return (squares.sqrt_() * unit).masked_fill_(is_absent, ABSENT)

    def _index_of(self, norms: Norms) -> Tensor:
        for weights, index in self._indices:
            is_alike = len(weights) == len(norms.weights) and index.device == norms.values.device
            if is_alike and all(map(operator.is_, weights, norms.weights)):
                return index
        numbers = [place.layer for place in self.places(norms.weights)]
        index = constants(numbers, norms.values.device, torch.float32).long()
        self._indices = [(norms.weights, index), *self._indices[:2]]
        return index


def _modules_of(model: Module) -> list[tuple[tuple[str, ...], Module]]:
    """Each with its path, less what compilation, checkpointing and data parallelism add to that."""
    paths: dict[str, tuple[str, ...]] = {}
    modules = dict(model.named_modules())
    for path in modules:
        parent, _, word = path.rpartition(".")
        is_wrapped = word in WRAPPER_NAMES or (word == "module" and isinstance(modules[parent], _REPLICATORS))
        paths[path] = (paths[parent] if is_wrapped else (*paths[parent], word)) if path else ()
    return [(paths[path], module) for path, module in modules.items()]


class UpdateProbe:
    """Holds a sample of each weight for the length of one step."""

    @torch.no_grad()
    def __init__(self, weights: list[Tensor]) -> None:
        self.before = norms_of(weights, weights)
        self._samples = [_sample(weight).clone() for weight in weights]

    @torch.no_grad()
    def changes(self) -> Norms:
        weights, differences, factors = self.before.weights, [], []
        for weight, old in zip(weights, self._samples, strict=True):
            differences.append(old.to(working_dtype(old.dtype)).sub_(_sample(weight)))
            factors.append(math.sqrt(storage.values(weight).numel() / (len(old) or 1)))
        norms = Flow(differences).norms(2)
        return Norms(
            weights, shards.across_ranks(norms * constants(factors, norms.device, norms.dtype), weights, 2)
        )


def _sample(weight: Tensor) -> Tensor:
    values = storage.values(weight)
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    stride = -(-values.numel() // SAMPLE) or 1
    while stride > 1 and math.gcd(stride, values.numel()) > 1:  # Or it would keep to a few columns.
        stride += 1
    return values.flatten()[::stride]
