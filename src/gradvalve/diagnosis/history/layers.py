"""Each parameter's gradient norm and update by step, and the layers that the parameters make up."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradvalve.diagnosis.capture.events import PassEnded, Run, Stepped
from gradvalve.diagnosis.capture.measure import norm_of_values
from gradvalve.diagnosis.capture.weights import Member, Weight
from gradvalve.diagnosis.report.charts import Layer, Row, Rows, State, largest
from gradvalve.engine import shards

COLUMNS = 96


@dataclasses.dataclass
class _Track:
    """The largest value in each column of steps, for the weights that have had one name."""

    weight: Weight  # The latest of them.
    has_moved: bool = False  # Whether an earlier one has.
    sample_size: int = 0
    gradients: Row = dataclasses.field(default_factory=lambda: [None] * COLUMNS)
    updates: Row = dataclasses.field(default_factory=lambda: [None] * COLUMNS)


class _Parameter(NamedTuple):
    model: str
    member: Member
    track: _Track | None
    state: State


class Tally(NamedTuple):
    moved: int
    trainable: int
    frozen: int


class Layers:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tracks: dict[Weight, _Track] = {}
        self._by_name: dict[tuple[str, str], _Track] = {}
        self.steps_per_column = 1

    def on_pass(self, event: PassEnded) -> None:
        column, tracks = self._column(), self._tracks
        for weight, norm in event.norms.items():
            if weight.was_looked_up:
                row = (tracks.get(weight) or self._new_track(weight)).gradients
                if (known := row[column]) is None or norm > known or math.isnan(norm):
                    row[column] = norm

    def on_step(self, event: Stepped) -> None:
        if not self._run.is_examining:
            return
        column = self._column()
        for weight in event.rates:
            track = self._tracks.get(weight) or self._new_track(weight)
            if (change := event.changes.get(weight)) and (norm := norm_of_values(change[0])):
                track.updates[column] = largest((track.updates[column], change[2] / norm))
                track.sample_size = change[0].numel()

    def _column(self) -> int:
        """That of the present step. When the rows are full, neighbouring columns merge."""
        while self._run.step >= COLUMNS * self.steps_per_column:
            self.steps_per_column *= 2
            for track in self._tracks.values():
                for row in (track.gradients, track.updates):
                    row[:] = [*map(largest, zip(row[::2], row[1::2], strict=True)), *[None] * (COLUMNS // 2)]
        return self._run.step // self.steps_per_column

    def _new_track(self, weight: Weight) -> _Track:
        """A weight takes over the track of its namesake, since a script may copy its model at every step."""
        track = self._by_name.setdefault((weight.variable, weight.path), _Track(weight))
        self._tracks.pop(track.weight, None)
        track.weight, track.has_moved = weight, track.has_moved or track.weight.has_moved
        self._tracks[weight] = track
        return track

    def tally(self) -> Tally:
        states = [one.state for one in self._parameters()]
        frozen = states.count(State.FROZEN)
        moved = sum(track.has_moved or track.weight.has_moved for track in self._tracks.values())
        # With more ranks than rows, this one may hold no part of a parameter.
        tensors = (track.weight.tensor() for track in self._tracks.values())
        elsewhere = sum(
            x is not None and shards.is_sharded(x) and not shards.local(x).numel() for x in tensors
        )
        return Tally(moved, max(moved, len(states) - frozen - elsewhere), frozen)

    def by_layer(self) -> tuple[list[Layer], Rows, Rows]:
        """The layers, the largest gradient norm in each, and the updates of each one's largest parameter."""
        layers: dict[str, Layer] = {}
        gradients, updates = {}, {}
        parameters, name_of = list(self._parameters()), self._run.weights.name
        has_several = len({one.model for one in parameters if one.model}) > 1
        for (model, path), group in itertools.groupby(parameters, _layer_of):
            own = list(group)
            is_split = len({one.state for one in own}) > 1
            for part in [[one] for one in own] if is_split else [own]:
                own_path = part[0].member.path if is_split else path
                name = f"{model}.{own_path}" if model and has_several else own_path
                while name in layers:
                    name += "'"
                names = [name_of(one.member.weight) for one in part if one.member.weight]
                layers[name] = Layer(name, model, own_path, part[0].member.layer_type, part[0].state, names)
                tracks = [one.track for one in part if one.track]
                gradients[name] = _combined(track.gradients for track in tracks)
                # Not a bias, which often starts at zero, so that any step is large beside it.
                main = sorted(tracks, key=lambda track: -track.sample_size)[:1]
                updates[name] = _combined(track.updates for track in main)
        gradients, updates = (
            {name: row for name, row in rows.items() if row} for rows in (gradients, updates)
        )
        return list(layers.values()), gradients, updates

    def _parameters(self) -> Iterator[_Parameter]:
        """Those of each model that is trained or frozen, in its own order, and then those that belong to none."""
        left = {(weight.variable, weight.path): track for weight, track in self._tracks.items()}
        for (model, _), members in self._run.weights.models.items():
            # A larger module may have claimed a weight since, and a tied one is listed under each of its names.
            own = [
                x for x in members if not x.weight or (x.weight.variable, x.weight.path) == (model, x.path)
            ]
            is_trained = any((model, member.path) in left for member in own)
            if is_trained or (any(x.weight for x in own) and all(x.is_frozen for x in own)):
                for member in own:
                    track = left.pop((model, member.path), None)
                    yield _Parameter(model, member, track, _state(member, track))
        has_trained = any(_is_trained(track) for track in self._tracks.values())
        for (model, path), track in left.items():
            if has_trained and not _is_trained(track):  # An input that asks for a gradient.
                continue
            tensor = track.weight.tensor()
            is_frozen = tensor is not None and not tensor.requires_grad
            member = Member(path, track.weight.layer_type, is_frozen, track.weight)
            yield _Parameter(model, member, track, _state(member, track))


def _is_trained(track: _Track) -> bool:
    weight = track.weight
    return bool(track.has_moved or weight.has_moved or weight.is_trained or weight.holder or weight.layer())


def _layer_of(parameter: _Parameter) -> tuple[str, str]:
    path = parameter.member.path
    return parameter.model, (parameter.model and path.rpartition(".")[0]) or path


def _state(member: Member, track: _Track | None) -> State:
    norms = [norm for norm in track.gradients if norm is not None] if track else []
    has_moved = track is not None and (track.has_moved or track.weight.has_moved)
    if any(norms):
        return State.UPDATED if has_moved else State.NEVER_UPDATED
    if norms:
        return State.ZERO_GRADIENT
    if has_moved and member.weight and member.weight.was_reached:  # The script writes its gradient by hand.
        return State.UPDATED
    return State.FROZEN if member.is_frozen else State.NO_GRADIENT


def _combined(rows: Iterable[Row]) -> Row:
    """The largest in each column, up to the last column that has a value."""
    combined = list(map(largest, zip(*rows, strict=True)))
    while combined and combined[-1] is None:
        combined.pop()
    return combined
