"""Carries masks through the ATen operations of one autograd node, and repairs the NaNs that 0 × inf makes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from gradvalve._torch import backward
from gradvalve._torch.backward import NodeMode, Operator, Signature
from gradvalve._torch.dynamo import skipped_by_dynamo
from gradvalve._torch.nodes import Node
from gradvalve._torch.tensors import has_values, is_dispatch_subclass, is_fake, is_plain, version
from gradvalve.masks.call import AtenCall, MaskRule, as_list, flattened
from gradvalve.masks.nodes import NodeContext
from gradvalve.masks.ops import rule_for
from gradvalve.masks.ops.collectives import can_carry_mask, run_with_mask
from gradvalve.masks.store import MaskInfo, MaskStore, first_lost_at
from gradvalve.masks.usage import (
    NOWHERE,
    Used,
    are_equal,
    fit,
    has_nonfinite,
    is_large,
    is_number,
    keep,
    simplify,
)
from gradvalve.trees import is_differentiable

_META = torch.device("meta")
_ZEROS = MaskInfo(NOWHERE, NOWHERE, is_gradient=False)
# These read only the shape of their operand, and so do not inherit its mask.
_ALLOCATING = {"empty_like", "ones_like", "rand_like", "randn_like"}
_ALLOCATING |= {"new_empty", "new_empty_strided", "new_ones"}
# Factories of constant tensors, each with the position of its fill value, or None if that is always 0.
_FILLED = {"zeros": None, "zeros_like": None, "new_zeros": None, "scalar_tensor": 0}
_FILLED |= {"full": 1, "full_like": 1, "new_full": 2}


signature_of = cache(Signature)


class MaskPass(Protocol):
    """What a mode needs of its `BackwardPass`, which it cannot import without a cycle."""

    store: MaskStore
    has_repaired: bool

    def loss_is_finite(self) -> Tensor | None: ...

    def warn(self, lost_at: str) -> None: ...

    def nested_mode(self, node: Node) -> "MaskMode": ...

    def store_result(self, result: Tensor, info: MaskInfo) -> None: ...


class MaskMode(NodeMode):
    """The dispatch mode of one autograd node. If a custom Function runs a nested pass, each of its nodes gets one."""

    context_type = NodeContext
    # The store finds the masks of these views by their strides.
    aliases = frozenset(
        {"t", "transpose", "permute", "view", "_reshape_alias", "squeeze", "unsqueeze", "expand"}
    )
    aliases |= {"detach", "alias", "_conj", "_neg_view"}

    def __init__(self, node: Node, owner: MaskPass) -> None:
        self.context = self.context_type(node, owner.loss_is_finite)
        self.node, self.owner, self.store = node, owner, owner.store
        self.has_masks = False
        self._records_graph = torch.is_grad_enabled()
        self._saving_hooks = backward.saving_hooks() if self._records_graph else None
        self._inner: MaskMode | None = None

    @skipped_by_dynamo
    def __torch_dispatch__(self, operator: Operator, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        mode = self
        if self.context.is_custom and (node := backward.running_node()) not in (self.context.node, None):
            if self._inner is None or self._inner.context.node is not node:
                self._inner = self.owner.nested_mode(node)
            mode = self._inner
        operands = _tensors((*args, *kwargs.values()) if kwargs else args)
        if types and any(map(self._is_wrapper, operands)):
            if not self.context.is_traced and any(map(is_fake, operands)):
                return operator(*args, **kwargs or {})
            # The subclass's operations on its inner tensors come back here, and those never require grad.
            mode.context.can_tell_constants = False
            return NotImplemented
        for operand in operands:
            if operand.dtype.is_complex:
                with backward.lazy_conjugates():
                    return mode._dispatch(operator, args, kwargs or {}, operands)
        return mode._dispatch(operator, args, kwargs or {}, operands)

    _is_wrapper = staticmethod(is_dispatch_subclass)

    def _dispatch(self, operator: Operator, args: tuple, kwargs: dict, operands: list[Tensor]) -> Any:
        signature = signature_of(operator)
        name, context = signature.name, self.context
        if name in self.aliases and not signature.written:
            result = operator(*args, **kwargs)
            if operands:
                context.label_alias(result, operands[0])
            return result
        if name in _FILLED or name in _ALLOCATING or name == "lift_fresh":
            result = operator(*args, **kwargs)
            if not signature.written and _is_all_zeros(name, args, result) and not self._is_recomputing():
                self.store.write(result, _ZEROS, version(result))
            return result
        if kwargs.get("device") == _META:  # A product with PyTorch's lazy zeros finds its shape this way.
            return operator(*args, **kwargs)
        infos = {id(operand): info for operand in operands if (info := self.store.read(operand))}
        is_gradient, rule = any(info.is_gradient for info in infos.values()), rule_for(signature)
        if is_gradient and context.is_custom and rule and rule.multiplies:
            # A custom Function may have written to its gradient through `.data`, NumPy or C.
            infos = {id(x): self.store.verified(x, infos[id(x)]) for x in operands if id(x) in infos}
        if not is_gradient and self._is_recomputing():
            return operator(*args, **kwargs)
        if context.observes and not is_gradient:
            context.observe(name, args)
        call = AtenCall(signature, args, kwargs, infos, context)
        if is_gradient and signature.namespace != "aten" and not context.is_traced and can_carry_mask(call):
            result, used = run_with_mask(call)
            self.store.write(result, MaskInfo(used, used), version(result))
            return result
        if signature.namespace == "c10d":  # Their schemas do not say that they write to their operands.
            for operand in operands:
                self.store.forget(operand)
        if infos or (name in ("mul", "div") and any(_is_constant_with_zeros(call, x) for x in operands)):
            result = self._apply(operator, call, kwargs, rule, is_gradient)
        else:
            result = operator(*args, **kwargs)
        if infos or any(map(context.is_variable, operands)):
            if context.ties_or_nans and self._is_recomputing():
                # The node is building a graph of its own, as an adjoint method does. A condition in that graph
                # is the user's mask there, whatever ties the node's other comparisons have met.
                context = copy.copy(context)
                context.ties_or_nans = []
            for tensor in _tensors((result,)):
                if not (is_gradient and is_differentiable(tensor)):
                    context.label_computed(tensor, operands, is_gradient)
        return result

    def _is_recomputing(self) -> bool:
        """Whether a checkpoint is running its forward pass again."""
        if self._records_graph:
            return backward.saving_hooks() != self._saving_hooks
        return torch.is_grad_enabled()

    def _apply(self, operator: Operator, call: AtenCall, kwargs: dict, rule: Any, is_gradient: bool) -> Any:
        """Finds the results' masks, runs the operation, repairs its results if need be, and stores the masks."""
        signature, args, infos = call.signature, call.args, call.infos.values()
        lost_at = first_lost_at(infos)
        masked = any(info.used is not None for info in infos)
        rule, used, strict = self._find_masks(call, rule)
        if is_gradient and ((rule is None and masked) or self.context.has_coarse_mask):
            lost_at = lost_at or f"{operator} in {self.context.node.name()}"
        # An in-place operation destroys the operand that a second run would need.
        if rule and signature.written and rule.sums and not signature.outs:
            call.args = (args[0].clone(), *args[1:])
            if info := call.infos.get(id(args[0])):
                call.infos[id(call.args[0])] = info

        returned = operator(*args, **kwargs)

        results = written_by(signature, args, kwargs) if signature.written else flattened(returned)
        used, strict = one_each(used, results), one_each(strict, results)
        masked = masked or any(mask is not None for mask in used)
        self.has_masks |= masked
        can_repair = is_gradient and rule and rule.multiplies
        can_repair = can_repair and (
            masked or rule.repairs_unmasked or (rule.sums and call.has_masked_factor())
        )
        if can_repair and not rule.sums and all(map(_can_repair_unread, results, used, strict)):
            for result, mask in zip(results, used, strict=True):
                _repair_unread(result, mask)
        elif can_repair and has_nonfinite(results):
            self.owner.has_repaired = True
            call.strict = bool(self.context.may_make_infinity())
            used = strict if call.strict else used
            try:
                _repair(call, rule, results, used)
            except RuntimeError:
                lost_at = lost_at or f"{operator} in {self.context.node.name()}"
        if lost_at and is_gradient and not signature.is_view and has_nonfinite(results):
            self.owner.warn(lost_at)
        # Masks that were apart seldom meet again, and it takes a pass over large ones, or a wait, to find out.
        were_apart = any(info.strict is not info.used for info in infos)
        for result, mask, strict_mask in zip(results, used, strict, strict=True):
            if not (
                were_apart and strict_mask is not None and (is_large(strict_mask) or not strict_mask.is_cpu)
            ):
                strict_mask = _share_if_equal(strict_mask, mask)
            info = MaskInfo(mask, strict_mask, is_gradient, lost_at)
            self._store(call, result, info.compacted() if signature.name == "_unsafe_view" else info)
        return returned

    def _find_masks(self, call: AtenCall, rule: MaskRule | None) -> tuple[MaskRule | None, Any, Any]:
        """The rule, or None if it cannot handle the call, and the `used` and `strict` masks of the results."""
        if rule is None:
            return None, None, None
        try:
            used = strict = rule.masks(call)
            may_differ = self.context.cancels or self.context.has_masked_weights
            if may_differ or any(info.strict is not info.used for info in call.infos.values()):
                call.strict = True
                strict = rule.masks(call)
        except RuntimeError:  # A kernel may also refuse a mask rule's inputs.
            return None, None, None
        return rule, used, strict

    def _store(self, call: AtenCall, result: Any, info: MaskInfo) -> None:
        if not is_differentiable(result):
            return
        if call.signature.is_inplace_view:
            self.store.write(result, info, version(result) + 1)
        elif call.signature.written:
            self.store.write_in_place(result, info)
        else:
            self.store.write(result, info, version(call[0] if call.signature.is_view else result))


def _repair(call: AtenCall, rule: MaskRule, results: list[Any], used: list[Used]) -> None:
    for result, mask in zip(results, used, strict=True):
        if is_differentiable(result):
            keep(result, mask, inplace=True)
    if not (rule.sums and has_nonfinite(results)):
        return
    if rule.recompute:
        repaired = rule.recompute(call, results)
    else:
        repaired = as_list(call.rerun(cleared)) if rule.clear and (cleared := rule.clear(call)) else results
    for result, mask, again in zip(results, used, repaired, strict=True):
        if is_differentiable(result) and again is not result:
            keep(result.copy_(again), mask, inplace=True)


def _can_repair_unread(result: Any, used: Used, strict: Used) -> bool:
    """On an accelerator a selection costs less than waiting to learn whether it is needed."""
    if result is None:
        return True
    return not result.is_cpu and used is strict and result.is_floating_point() and is_plain(result)


def _repair_unread(result: Tensor | None, used: Used) -> None:
    """It changes no finite element."""
    if result is not None and (used := fit(used, result)) is not None:
        result.copy_(torch.where(used, result, result.nan_to_num(0, 0, 0)))


def _is_all_zeros(name: str, args: tuple, result: Tensor) -> bool:
    if name in _ALLOCATING or not is_differentiable(result):
        return False
    if name == "lift_fresh":  # The number in `gradient[mask] = 0`.
        return result.ndim == 0 and has_values(result) and bool(result == 0)
    position = _FILLED[name]
    return position is None or is_number(args[position], 0)


def _is_constant_with_zeros(call: AtenCall, operand: Tensor) -> bool:
    return (
        is_differentiable(operand)
        and not call.context.is_variable(operand)
        and call.factor(operand) is not None
    )


def _share_if_equal(strict: Used, used: Used) -> Used:
    """`used` itself if the two are equal, so that later operations run their mask rule only once."""
    if strict is used or used is None:
        return used
    if strict is None:
        return used if simplify(used) is None else None
    return used if are_equal(strict, used) else strict


def one_each(used: "Used | list[Used]", results: list[Any]) -> list[Used]:
    return used + [None] * (len(results) - len(used)) if isinstance(used, list) else [used] * len(results)


def written_by(signature: Signature, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    named = {**dict(zip(signature.names, args, strict=False)), **kwargs}
    return _tensors(tuple(named.get(name) for name in signature.written))


def _tensors(values: tuple) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class SuspendedMasks:
    """The masks of the gradients that a node was given. A missing gradient is used nowhere."""

    def __init__(self, store: MaskStore, given: Sequence[Tensor | None]) -> None:
        self._store = store
        infos = [MaskInfo(NOWHERE, NOWHERE) if x is None else store.read(x) for x in given]
        self._infos = [info if info is not None and info.is_gradient else MaskInfo() for info in infos]
        self.arriving = [info.strict for info in self._infos]

    def hand_on(self, results: Sequence[Tensor | None], follow: Callable[[list[Used]], list[Used]]) -> None:
        """Stores the masks of the node's results, which `follow` computes from those of the given gradients."""
        used = strict = follow(self.arriving)
        if any(info.used is not info.strict for info in self._infos):
            used = follow([info.used for info in self._infos])
        lost_at = first_lost_at(self._infos)
        for result, mask, strict_mask in zip(results, used, strict, strict=True):
            if result is not None:
                self._store.write(result, MaskInfo(mask, strict_mask, lost_at=lost_at), version(result))


@contextmanager
def masks_suspended(given: Sequence[Tensor | None]) -> Iterator[SuspendedMasks | None]:
    """Switches the node's mode off, for a kernel that handles masks itself. Gives None if the node has no mode."""
    mode = backward.pop_node_mode()
    try:
        yield SuspendedMasks(mode.store, given) if isinstance(mode, MaskMode) else None
    finally:
        if mode is not None:
            mode.start()
