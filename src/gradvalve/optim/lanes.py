"""The tensors of one step of a chain. Parameters that have passed the same parts so far share a `Flow`."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from gradvalve.engine.flow import Flow
from gradvalve.optim.parameters import Member
from gradvalve.optim.route import Path


class Lane(NamedTuple):
    members: list[Member]
    paths: list[Path]  # Each member's.
    flow: Flow


class Lanes:
    def __init__(self, members: list[Member], paths: list[Path], gradients: list[Tensor]) -> None:
        (flow := Flow(gradients, widen=True)).densify()
        self._lanes = [Lane(members, paths, flow)]
        self._only_path = paths[0] if paths.count(paths[0]) == len(paths) else None

    def through(self, position: int, *, together: bool) -> list[Lane]:
        """Those that pass this part. A rule needs them `together`, in one."""
        if self._only_path is not None:
            return self._lanes if position in self._only_path else []
        self.split(lambda path: position in path)
        passing = [lane for lane in self._lanes if position in lane.paths[0]]
        if together and len(passing) > 1:
            rows = sorted((row for lane in passing for row in _rows(lane)), key=lambda row: row[0].number)
            passing = [_lane_of(rows)]
            self._lanes = [lane for lane in self._lanes if position not in lane.paths[0]] + passing
        return passing

    def split(self, key: Callable[[Path], Hashable]) -> list[Lane]:
        """All of them, divided so that the paths in each agree in `key`."""
        if self._only_path is None:
            self._lanes = [part for lane in self._lanes for part in _divided(lane, key)]
        return self._lanes

    def run_queued(self) -> None:
        """A step counts itself at once and only queues the update of its moments, which an error must not drop."""
        if self._only_path is None:  # A single lane was run before the part that failed.
            for lane in self._lanes:
                lane.flow.tensors()


_Row = tuple[Member, Path, Tensor]


def _rows(lane: Lane) -> list[_Row]:
    return list(zip(lane.members, lane.paths, lane.flow.tensors(), strict=True))


def _lane_of(rows: list[_Row]) -> Lane:
    members, paths, tensors = zip(*rows, strict=True)
    return Lane(list(members), list(paths), Flow(list(tensors), widen=True))


def _divided(lane: Lane, key: Callable[[Path], Hashable]) -> list[Lane]:
    keys = {path: key(path) for path in dict.fromkeys(lane.paths)}
    if len(distinct := dict.fromkeys(keys.values())) == 1:
        return [lane]
    rows = _rows(lane)
    return [_lane_of([row for row in rows if keys[row[1]] == wanted]) for wanted in distinct]
