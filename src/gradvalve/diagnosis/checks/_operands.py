"""Tells whether two operands that broadcast against each other hold one value for each of the same samples."""

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import base_of, node_of
from gradvalve._torch.watching import undispatched
from gradvalve.diagnosis.capture import measure

_LONGEST_WALK = 64
_RESCALING = nodes.MOVES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div"}
_SCORING = {"Addmm", "Mm", "Mv", "Linear", "Sum", "Sigmoid", "Tanh"}


def is_misaligned(column: Tensor, row: Tensor) -> bool:
    """Whether they differ only by dimensions of length 1, which put their samples along different dimensions."""
    sizes = [[size for size in x.shape if size != 1] for x in (column, row)]
    shift = column.ndim - row.ndim
    return sizes[0] == sizes[1] and shift > 0 and len(row) == len(column) and column.shape[shift] == 1


def has_new_dimension(tensor: Tensor) -> bool:
    base, node = base_of(tensor), node_of(tensor)
    if node is not None and (kind := nodes.kind_of(node)) not in nodes.VIEWS:
        return kind == "Unsqueeze"
    return base is not None and base.ndim < tensor.ndim


def is_unsqueezed(tensor: Tensor) -> bool:
    """Whether a trained vector has been made a column by hand, as in `1 - x[:, None]`."""
    return any(nodes.kind_of(node) == "Unsqueeze" for node in _last_nodes(tensor))


def are_scored_alike(one: Tensor, other: Tensor) -> bool:
    """Whether both come straight from a layer of one kind, as the scores of two sets of samples do."""
    first, second = (nodes.kind_of(_last_nodes(x)[-1]) for x in (one, other))
    return first == second and first in _SCORING


def _last_nodes(tensor: Tensor) -> list[Node]:
    """Its node and those before it, back to the first that does more than select or rescale."""
    found = [node_of(tensor)]
    while found[-1] is not None and nodes.kind_of(found[-1]) in _RESCALING and len(found) < _LONGEST_WALK:
        sources = [source for source, _ in nodes.hold_sources(found[-1]) if source is not None]
        if len(sources) != 1:
            break
        found += sources
    return found


def is_table(constants: Tensor, prediction: Tensor) -> bool:
    """Whether they cannot be the samples' own targets: all equal, or a grid that the samples do not lie along."""
    ours, theirs = measure.values(constants), measure.values(prediction)
    if ours is None or theirs is None or ours.is_complex() or theirs.is_complex():
        return False

    def test(ours: Tensor) -> bool:
        steps, predicted = ours.flatten().float().diff(), theirs.flatten().float()
        if not steps.any():
            return True
        is_grid = (steps - steps[0]).abs().amax() < 0.01 * steps[0].abs()
        return bool(is_grid and predicted.diff().square().mean() > predicted.var())

    return undispatched(test, ours)


def are_equal(one: Tensor, other: Tensor) -> bool:
    ours, theirs = measure.values(one), measure.values(other)
    if ours is None or theirs is None or ours.device != theirs.device:
        return False
    return undispatched(
        lambda x: bool((x.flatten() == theirs.flatten()).all() & (x != x.flatten()[0]).any()), ours
    )


def may_be_samples(is_sum: bool, column: Tensor, row: Tensor) -> bool:
    """Whether both may hold one value for each sample, and neither a set of centres, candidates or draws."""
    trained = [x for x in (column, row) if x.requires_grad]
    if row.numel() > len(row):
        is_similarity = len(trained) == 2 or (row.ndim == 2 and not is_sum)
        if is_similarity or has_new_dimension(column):
            return False  # The usual way to compare each vector with each of a set.
    if any(x.is_leaf for x in trained):
        return False
    return all(map(_comes_from_a_layer, trained)) or _are_correlated(column, row)


def _comes_from_a_layer(tensor: Tensor) -> bool:
    """False if it is computed from parameters element by element."""
    waiting = [node_of(tensor)]
    for node in waiting:
        kind = nodes.kind_of(node)
        is_plain = kind in nodes.MOVES - {"Index", "Gather"} or kind in (
            nodes.LEAF,
            "Softmax",
            "Cumsum",
            "Sort",
        )
        if len(waiting) > _LONGEST_WALK or not (is_plain or nodes.is_elementwise(node)):
            return True
        waiting += [source for source, _ in nodes.hold_sources(node) if source is not None]
    return False


def _are_correlated(one: Tensor, other: Tensor) -> bool:
    """Beyond chance, as a prediction and its target are. Two sorted grids would be too, so they do not count."""
    ours, theirs = measure.sample(one), measure.sample(other)
    if ours is None or theirs is None:
        return False

    def test(ours: Tensor) -> bool:
        both = torch.stack([ours.float().cpu(), theirs.float().cpu()])
        is_grid = bool((both.diff() >= 0).all())
        return not is_grid and abs(torch.corrcoef(both)[0, 1].item()) > min(0.95, 4.5 / len(ours) ** 0.5)

    return undispatched(test, ours)
