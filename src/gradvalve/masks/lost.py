"""Notices where a mask is lost: at a hook, in a custom Function or in a sparse tensor. Words the warning."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from gradvalve._torch.nodes import FUNCTIONS, Node, is_compiled_node, kind_of
from gradvalve._torch.tensors import plain_tensors, storage_of
from gradvalve.kernels import capture
from gradvalve.masks.mode import MaskPass
from gradvalve.masks.store import UNKNOWN, MaskInfo, first_lost_at
from gradvalve.masks.usage import is_finite


class Sender(Protocol):
    """The run of a node that has sent a gradient upstream."""

    node: Node
    has_masks: bool


def warn(lost_at: str) -> None:
    warnings.warn(
        f"gradvalve cannot follow masks through {lost_at}, and the gradient is not finite there or "
        "further upstream. It is left as it is, though the cause may be an unused element. Give that "
        "operation finite inputs, or drop the unused elements before it.",
        RuntimeWarning,
        stacklevel=3,
    )


def warn_of_compiled_autograd() -> None:
    warnings.warn(
        "gradvalve cannot follow masks under compiled autograd, other than within one region compiled with "
        'backend="gradvalve". Run the backward pass eagerly, or use gv.branch.',
        RuntimeWarning,
        stacklevel=2,
    )


def refuse_capture(device: torch.device, node: Node) -> None:
    capture.refuse(
        device,
        f"An eager backward pass that respects masks, here at {node.name()},",
        "the host reads values to decide what to repair, and a replay would repeat those decisions",
        'Compile the model together with its loss, with backend="gradvalve", or use gv.branch.',
    )


def after_replacement(sender: Sender | None, has_earlier_passes: bool) -> MaskInfo:
    """For a gradient that is not the tensor that `sender` made."""
    if sender is None or not sender.has_masks or kind_of(sender.node) in FUNCTIONS:
        return MaskInfo()
    place = f"a tensor hook before {sender.node.name()}, or another use of that tensor outside the masks"
    if has_earlier_passes:
        place += " (to use a value as well as its gradient, rebind it: E = gv.respect_masks(E))"
    return MaskInfo(lost_at=place)


def has_sparse(gradients: Sequence[Tensor | None]) -> bool:
    return any(x is not None and x.layout != torch.strided and not x.is_nested for x in gradients)


def after_sparse(owner: MaskPass, node: Node, results: Sequence[Tensor | None]) -> None:
    """For a node that was given a sparse gradient, for which the store can hold no mask."""
    for result in inner_tensors(results):
        info = owner.store.read(result) or MaskInfo()
        owner.store_result(
            result, info._replace(is_gradient=True, lost_at=f"a sparse tensor in {node.name()}")
        )


def after_custom(
    owner: MaskPass, node: Node, given: Sequence[MaskInfo], results: Sequence[Tensor | None]
) -> None:
    """A custom Function may bypass the dispatcher, so its masks are checked against its results."""
    lost_at = first_lost_at(given)
    if is_compiled_node(node):
        lost_at = 'a region compiled by torch.compile (compile it with backend="gradvalve")'
    elif any(info.used is not None for info in given):
        lost_at = lost_at or node.name()
    for result in inner_tensors(results):
        info = owner.store.read(result)
        if info is None or info is UNKNOWN or not info.is_gradient or is_compiled_node(node):
            has_zeros = not result.all()  # They may be a mask that the Function applied.
            info = MaskInfo(lost_at=lost_at or (node.name() if has_zeros else None))
        elif info.used is not None:
            if not is_finite(result) and not result.masked_fill(info.used, 0).isfinite().all():
                owner.warn(node.name())
            info = info.with_nonzeros_used(result)
        owner.store_result(result, info)


def inner_tensors(gradients: Sequence[Tensor | None]) -> Iterator[Tensor]:
    """The tensors in the gradients for which the store can hold a mask."""
    for gradient in gradients:
        if gradient is not None:
            yield from (plain for plain in plain_tensors(gradient) if storage_of(plain) is not None)
