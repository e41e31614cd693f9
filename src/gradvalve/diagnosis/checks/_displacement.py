"""How far weights have moved since a snapshot, and what that has done to the loss."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.weights import Weight

Snapshot = dict[Weight, Tensor]  # A copy of some elements of each weight, or of its gradient.


class Shift(NamedTuple):
    """Of one weight. Both norms are estimates for the whole tensor."""

    direction: Tensor  # The change of its sampled elements, at unit length.
    distance: float
    size: float  # Its norm before the change.


def sampled(tensor: Tensor | None) -> Tensor | None:
    sample = measure.sample(tensor)
    return None if sample is None else sample.clone() if sample.dtype.itemsize > 2 else sample.float()


def snapshot(weights: Iterable[Weight]) -> Snapshot:
    return {weight: x for weight in weights if (x := sampled(weight.tensor())) is not None}


def shifts(before: Snapshot, after: Snapshot) -> dict[Weight, Shift]:
    """Of the weights that have changed and are still finite."""
    found = {}
    for weight, now in after.items():
        old, tensor = before.get(weight), weight.tensor()
        if old is not None and tensor is not None and _are_alike(old, now):
            distance = measure.norm_of_values(change := now - old)
            if 0 < distance < math.inf:
                scale = math.sqrt(tensor.numel() / len(now))
                found[weight] = Shift(
                    change / distance, scale * distance, scale * measure.norm_of_values(old)
                )
    return found


def slopes(
    moved: dict[Weight, Shift], gradients: Snapshot, norms: Mapping[Weight, float]
) -> dict[Weight, float]:
    """Each weight's gradient times its displacement: to first order, what the move has added to the loss.

    `gradients` give only the direction, so they may be scaled or accumulated. `norms` give the length.
    """
    found = {}
    for weight, shift in moved.items():
        gradient = gradients.get(weight)
        if gradient is None or not _are_alike(gradient, shift.direction):
            continue
        if 0 < (length := measure.norm_of_values(gradient)) < math.inf:
            cosine = (gradient / length * shift.direction).sum().item()
            found[weight] = cosine * shift.distance * norms.get(weight, 0.0)
    return found


def downhill_shares(moved: dict[Weight, Shift], gradients: Snapshot) -> dict[Weight, float]:
    """For each weight, 1 if every element has moved against its gradient, -1 if along it, and near 0 for noise."""
    found = {}
    for weight, shift in moved.items():
        if (gradient := gradients.get(weight)) is not None and _are_alike(gradient, shift.direction):
            products = gradient * shift.direction
            if 0 < (total := products.abs().sum().item()) < math.inf:
                found[weight] = -products.sum().item() / total
    return found


def relative_change(moved: dict[Weight, Shift], norms: Mapping[Weight, float]) -> float:
    """The displacement over the weights' own size, each weight counted by the norm of its gradient."""
    distance = sum(norms.get(weight, 0.0) * shift.distance for weight, shift in moved.items())
    size = sum(norms.get(weight, 0.0) * shift.size for weight, shift in moved.items())
    return distance / size if size else math.inf if distance else 0.0


def farthest(moved: dict[Weight, Shift]) -> Weight:
    """The weight that has moved most for its size."""
    return max(moved, key=lambda weight: moved[weight].distance / (moved[weight].size or math.inf))


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.device) == (b.shape, b.device)
