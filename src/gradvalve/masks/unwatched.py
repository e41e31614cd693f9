"""Finds the masks of a node that has run without a mode, from its results. On small tensors that is much cheaper.

An unused element of a result is 0, or NaN until it is repaired. So a result with neither has no mask, and an
element-wise node has made none of its own if the only such elements are those of its gradient's mask. If the results
do not show that, the node is run again under a mode.

On an accelerator only nodes whose results need no mask run this way, since each look at a result is a wait.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from gradvalve._torch import nodes
from gradvalve._torch.backward import NodeMode, Operator, can_run_again, result_size
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.nodes import Node, kind_of, result_shape, saved
from gradvalve._torch.tensors import is_plain
from gradvalve.masks import user_hooks, whole_nodes
from gradvalve.masks.call import MASK_RULES, AtenCall, UnsupportedError, as_list
from gradvalve.masks.mode import MaskMode, MaskPass, signature_of
from gradvalve.masks.nodes import NodeContext
from gradvalve.masks.slopes import MOVING
from gradvalve.masks.store import UNKNOWN, MaskInfo, MaskStore
from gradvalve.masks.usage import Used, along, both, fit, is_finite, simplify, summed_to
from gradvalve.masks.wholly_used import FACTORS, WhollyUsed, makes_no_mask

_SMALL = 8192  # In elements. Above this, the checks and a second run may cost more than a mode does.
# Like the element-wise nodes, these can be run twice, and often give a result without a zero.
_REPEATABLE = nodes.LOSSES | {*nodes.MATRIX_PRODUCTS, *nodes.ADDED_PRODUCTS}
_REPEATABLE |= {"Sum", "Mean", "Var", "Std", "Norm", "LinalgVectorNorm", "LinalgCross", "Cumsum", "Logsumexp"}
_REPEATABLE |= {"Softmax", "LogSoftmax", "NativeLayerNorm", "Index", "IndexSelect", "IndexAdd", "ScatterAdd"}
_REPEATABLE |= {"SafeSoftmax", "NllLoss", "Convolution"}
_LOSSES_BY_CLASS = {"NllLoss", "NllLoss2D"}
_CHECKED_ONCE = nodes.PRODUCTS | nodes.SOFTMAXES | nodes.ATTENTIONS | _LOSSES_BY_CLASS
_CHECKED_ONCE |= {*nodes.ADDED_PRODUCTS, "Linear", "Convolution", "NativeGroupNorm"}
_CHOOSING = ("Where", "MaskedFill", "Relu")
_RELU = torch.ops.aten.threshold_backward.default


def suits(node: Node, wholly_used: WhollyUsed, *, has_repaired: bool) -> bool:
    """Whether a node on the CPU is to run without a mode.

    A large one does so only if a check for finiteness is all that its results need. Once the pass has met a NaN it
    must also have finite slopes, or it would often run twice.
    """
    kind, size = kind_of(node), result_size(node)
    if not _is_elementwise(node, kind):
        if kind not in _REPEATABLE or whole_nodes.is_whole_node(node):
            return False
        inputs = [math.prod(result_shape(*edge)) for edge in node.next_functions if edge[0] is not None]
        size = size and max(size, *inputs)
    if size > _SMALL:
        if has_repaired and not wholly_used.slopes.are_finite_from(node):
            return False
        has_known_masks = kind in FACTORS and makes_no_mask(node, kind, node.next_functions)
        if not has_known_masks and any(map(wholly_used.needs_mask, node.next_functions)):
            return False
    # A hook of the user's could see the results before they are repaired, or write to a masked gradient.
    return size > 0 and can_run_again(node) and not user_hooks.may_precede(node)


def suits_on_device(node: Node, wholly_used: WhollyUsed) -> bool:
    """Whether a node on an accelerator is to run without a mode, under which the host would wait several times.

    It does if one check for finiteness is all that its results need, and is likely to pass.
    """
    kind = kind_of(node)
    if (
        kind not in _CHECKED_ONCE
        or not (result_size(node) and can_run_again(node))
        or user_hooks.may_precede(node)
    ):
        return False
    if kind in _LOSSES_BY_CLASS:
        return not any(map(wholly_used.needs_mask, node.next_functions))
    return wholly_used.slopes.are_finite_from(node)


def _is_elementwise(node: Node, kind: str) -> bool:
    if kind in nodes.LOSSES:
        return nodes.is_elementwise(node)
    return kind not in nodes.OPAQUE and nodes.is_pointwise(kind)


class UnwatchedRun:
    """One run of a node that `suits`, with its one gradient. Its methods raise UnsupportedError if it takes a mode."""

    def __init__(
        self, node: Node, gradient: Tensor, info: MaskInfo, store: MaskStore, *, is_first_order: bool
    ) -> None:
        self._node, self._kind, self._gradient, self._info = node, kind_of(node), gradient, info
        self._store, self._is_first_order = store, is_first_order
        self._has_masks = info.used is not None or self._kind in _CHOOSING
        self._is_elementwise = self._has_masks and _is_elementwise(node, self._kind)

    def repair(self, position: int, result: Tensor) -> None:
        """Sets the NaNs at the result's unused elements to zero, in place."""
        if not (is_plain(result) and result.is_cpu):
            raise UnsupportedError
        if (self._kind in MOVING and not self._info.lost_at) or self._is_clean(result):
            return
        gradient, info = self._gradient, self._info
        if not self._is_elementwise or info.strict is not info.used:
            raise UnsupportedError
        used, is_summed = self._used_elements(position, info.used), result.shape != gradient.shape
        terms = as_list(self._node(gradient))[position] if is_summed else result
        if used is None or terms.shape != gradient.shape:
            raise UnsupportedError
        # The gradient or a view of it is not this node's to write to, and has no NaN at an unused element.
        if terms.untyped_storage() is gradient.untyped_storage():
            raise UnsupportedError
        # Keep the version at 0: that is what the aliases that a DTensor makes of it have, and the store compares them.
        terms.data.masked_fill_(used.logical_not(), 0)
        if is_summed:
            result.data.copy_(terms.sum_to_size(result.shape))
        if not self._is_clean(result):
            raise UnsupportedError

    def info_of(self, position: int, result: Tensor) -> MaskInfo:
        """For a result that has been repaired."""
        node, kind, info = self._node, self._kind, self._info
        if not result.numel():
            return MaskInfo()
        is_exact = kind in _CHOOSING or makes_no_mask(
            node, kind, node.next_functions, only_linear=not self._is_first_order
        )
        if self._has_masks and not self._is_elementwise and kind not in FACTORS:
            if kind == "Sum" and (found := self._store.read(result)) is not None and found is not UNKNOWN:
                return found._replace(is_gradient=True)  # The result is a view of the gradient.
            is_exact = False
        used = strict = self._mask(position, result, info.used)
        if not is_exact:
            count = result.numel() if used is None else int(used.sum()) * result.numel() // used.numel()
            if int(result.count_nonzero()) != count:
                raise UnsupportedError
        if info.strict is not info.used and used is not None:
            if not is_exact:
                raise UnsupportedError
            strict = self._mask(position, result, info.strict)
        return MaskInfo(used, strict, True, info.lost_at)

    def _is_clean(self, result: Tensor) -> bool:
        """No unused element gives an infinity, but after a lost mask one calls for the warning."""
        if self._info.lost_at or result.numel() > _SMALL:
            return is_finite(result)
        return torch.equal(result, result)

    def _mask(self, position: int, result: Tensor, arriving: Used) -> Used:
        """The result's mask, if the node makes none of its own or only chooses elements."""
        if self._is_elementwise:
            used = self._used_elements(position, arriving)
            return used if result.shape == self._gradient.shape else simplify(summed_to(used, result.shape))
        if self._kind not in FACTORS:
            return None
        # From the end, the results belong to the right factor, the left one, and a term that is added.
        dim = {1: -2, 2: -1}.get(len(self._node.next_functions) - position)
        return simplify(summed_to(arriving, result.shape)) if dim is None else along(arriving, [dim])

    def _used_elements(self, position: int, arriving: Used) -> Used:
        """The mask of an element-wise node's result, before it is summed over broadcast dimensions."""
        node, kind, gradient = self._node, self._kind, self._gradient
        if kind not in _CHOOSING:
            return arriving
        if kind == "Relu":
            infos = {id(gradient): MaskInfo(arriving, arriving)}
            operands = gradient, saved(node, "result"), 0
            call = AtenCall(signature_of(_RELU), operands, {}, infos, NodeContext(node, lambda: None))
            return cast(Used, MASK_RULES[call.name].masks(call))
        chosen = saved(node, "condition" if kind == "Where" else "mask")
        # A condition that an earlier pass computed is no mask. `NodeContext` labels it with an attribute.
        if not is_plain(chosen) or not chosen.is_cpu or chosen.dtype != torch.bool or vars(chosen):
            raise UnsupportedError
        if (kind, position) == ("MaskedFill", 1):  # The fill value, whose gradient is a sum.
            raise UnsupportedError
        chosen = chosen if (kind, position) == ("Where", 0) else ~chosen
        return both(arriving, fit(simplify(chosen), gradient))


class SumsMode(NodeMode):
    """For the end of a node that had no mode, when the engine adds its results to those of other nodes."""

    def __init__(self, node: Node, owner: MaskPass, masked: list[Tensor]) -> None:
        self._node, self._owner, self._masked = node, owner, {id(result): result for result in masked}
        self._full: MaskMode | None = None

    @skipped_by_dynamo
    def __torch_dispatch__(self, operator: Operator, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if self._full is None:
            # Any other operation prepares a term, as the copy of a lazy conjugate does.
            if signature_of(operator).name == "add" and self._masked.keys().isdisjoint(map(id, args)):
                return operator(*args, **kwargs or {})
            self._full = MaskMode(self._node, self._owner)
        return self._full.__torch_dispatch__(operator, types, args, kwargs)


def run_again(node: Node, gradient: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The node's results once more, summed and cast as the engine has done with the first ones."""
    again = as_list(node(gradient))
    return tuple(None if old is None else _like(old, new) for old, new in zip(results, again, strict=True))


def _like(old: Tensor, new: Any) -> Tensor:
    return (new if new.shape == old.shape else new.sum_to_size(old.shape)).to(old.device, old.dtype)
