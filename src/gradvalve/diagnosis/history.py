"""The numbers behind the charts, in a size that does not depend on the length of the run."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from gradvalve.diagnosis.sites import Line
from gradvalve.diagnosis.weights import Weight
from gradvalve.rules import Rule
from gradvalve.weak import ByIdentity

COLUMNS = 96
_PROFILE_POINTS = 400
_MOST_PROFILES = 8


class Table:
    """A value per weight and step. When it is full, neighbouring columns merge into the larger of the two."""

    def __init__(self) -> None:
        self.rows: dict[Weight, list[float | None]] = {}
        self.width = 1
        self.used = 0

    def add(self, step: int, values: dict[Weight, float]) -> None:
        while step // self.width >= COLUMNS:
            self.width *= 2
            self.used = (self.used + 1) // 2
            for row in self.rows.values():
                row[:] = [*map(_larger, row[::2], row[1::2]), *[None] * (COLUMNS // 2)]
        column = step // self.width
        self.used = max(self.used, column + 1)
        for weight, value in values.items():
            if weight not in self.rows:
                self.rows[weight] = [None] * COLUMNS
            self.rows[weight][column] = _larger(self.rows[weight][column], value)

    def by_layer(self, name: Callable[[Weight], str]) -> dict[str, list[float | None]]:
        """The largest value among the weights of each layer."""
        layers: dict[str, list[float | None]] = {}
        for weight in sorted(self.rows, key=lambda weight: weight.number):
            layer = (weight.holder_size and name(weight).rpartition(".")[0]) or name(weight)
            row = self.rows[weight][: self.used]
            layers[layer] = list(map(_larger, layers.get(layer, row), row))
        return layers


def _larger(a: float | None, b: float | None) -> float | None:
    if a is None or b is None:
        return b if a is None else a
    return a if math.isnan(a) or a > b else b


@dataclasses.dataclass
class Profile:
    """The gradient's norm at each timestep, the first timestep first."""

    step: int
    timesteps: int
    norms: list[float]


@dataclasses.dataclass
class Count:
    calls: int = 0
    acted: int = 0
    label: str = ""


class History:
    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self.gradients, self.updates = Table(), Table()
        # For each line, the steepest profile seen.
        self.profiles: dict[Line, Profile] = {}
        self.counts: dict[tuple[Line, str], Count] = {}
        self._read: ByIdentity[tuple[int, int]] = ByIdentity()
        self.wants_profile = True

    def add_gradients(self, sizes: dict[Weight, float]) -> None:
        self.gradients.add(self._step(), sizes)

    def add_updates(self, changes: dict[Weight, float], sizes: dict[Weight, float]) -> None:
        self.updates.add(self._step(), {w: changes[w] / size for w, size in sizes.items() if size})

    def add_profile(self, line: Line, norms: list[float]) -> None:
        known = self.profiles.get(line)
        new = Profile(self._step(), len(norms), norms[:: math.ceil(len(norms) / _PROFILE_POINTS) or 1])
        if len(self.profiles) < _MOST_PROFILES if known is None else _steepness(new) > _steepness(known):
            self.profiles[line] = new

    def count(self, label: str, line: Line, calls: int, acted: int, key: str = "") -> None:
        count = self.counts.setdefault((line, key or label), Count())
        count.calls, count.acted, count.label = count.calls + calls, count.acted + acted, label

    def count_rules(self, rules: Iterable[Rule], line: Line, place: str = "") -> None:
        """Adds what each rule has done since it was last read. One may be made anew at every step."""
        for index, rule in enumerate(rules):
            stats, (calls, acted) = rule.stats, self._read.get(rule) or (0, 0)
            calls, acted = (0, 0) if stats.calls < calls else (calls, acted)
            self._read.set(rule, (stats.calls, stats.acted))
            if stats.calls > calls:
                label, key = f"{rule!r} in {place}" if place else repr(rule), f"{place}{index}{type(rule)}"
                self.count(label, line, stats.calls - calls, stats.acted - acted, key)


def _steepness(profile: Profile) -> float:
    finite = [norm for norm in profile.norms if 0 < norm < math.inf]
    return max(finite) / finite[-1] if finite else 0.0
