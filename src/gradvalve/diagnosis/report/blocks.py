"""Groups a model's layers by block, and a long list of blocks into ranges."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gradvalve.diagnosis.report.charts import Layer, State

_LARGEST_BLOCK = 32  # In layers. A larger numbered module is a stack of blocks.


class Group(NamedTuple):
    """Neighbouring layers that share a row of a chart. `first` and `last` name the ends of a range."""

    layers: list[Layer]
    first: str
    last: str

    @property
    def label(self) -> str:
        if self.first == self.last:
            return self.first
        same_parent = self.first.rpartition(".")[0] == self.last.rpartition(".")[0]
        return f"{self.first} … {self.last.rpartition('.')[2] if same_parent else self.last}"


def blocks_of(layers: Sequence[Layer]) -> list[Group]:
    """A block is a numbered module such as `encoder.layers.3`, or else a child of the model."""
    sizes = collections.Counter((layer.model, path) for layer in layers for path in _ancestors(layer))

    def block_of(layer: Layer) -> tuple[str, str]:
        paths = [path for path in _ancestors(layer) if sizes[layer.model, path] <= _LARGEST_BLOCK]
        numbered = (path for path in paths if path.rpartition(".")[2].isdecimal())
        return layer.model, next(numbered, paths[0] if paths else layer.path)

    groups = []
    for (_, name), members in itertools.groupby(layers, block_of):
        own = list(members)
        name = name if len(own) > 1 else own[0].path
        groups.append(Group(own, name, name))
    return groups


def overview(blocks: list[Group], most: int) -> list[Group]:
    """About `most` rows. As far as they allow, a row ends wherever a fault begins or ends."""
    groups = []
    for block in blocks:
        parts = [list(part) for _, part in itertools.groupby(block.layers, _fault)]
        groups += [Group(x, x[0].path, x[-1].path) for x in parts] if 1 < len(parts) <= 3 else [block]
    runs = [list(run) for _, run in itertools.groupby(groups, _model_and_states)]
    runs = runs if len(runs) <= most / 2 else [groups]
    size = math.ceil(len(groups) / most)
    chunks = (run[start : start + size] for run in runs for start in range(0, len(run), size))
    return [
        Group([x for group in chunk for x in group.layers], chunk[0].first, chunk[-1].last)
        for chunk in chunks
    ]


def _ancestors(layer: Layer) -> list[str]:
    """The paths of the modules that lead to it, outermost first, and its own."""
    return list(itertools.accumulate(layer.path.split("."), "{}.{}".format)) if layer.model else []


def _fault(layer: Layer) -> State | None:
    return None if layer.state in (State.UPDATED, State.FROZEN) else layer.state


def _model_and_states(group: Group) -> tuple[str, set[State]]:
    return group.layers[0].model, {layer.state for layer in group.layers}
