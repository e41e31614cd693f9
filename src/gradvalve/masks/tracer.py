"""Carries masks through the ATen operations of one autograd node, and mends what a 0 × inf has spoiled."""

from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from gradvalve._torch.backward import (
    Interceptor,
    Node,
    Operator,
    Signature,
    is_fake,
    is_wrapper,
    lazy_conjugates,
    running_node,
    saving_hooks,
    unseen_by_dynamo,
    version,
)
from gradvalve.masks.call import (
    Call,
    Handler,
    UnsupportedError,
    as_list,
    is_floating,
    is_variable,
    label_alias,
    label_computed,
)
from gradvalve.masks.ledger import Ledger, Mark
from gradvalve.masks.nodes import Scope
from gradvalve.masks.ops import handler_for
from gradvalve.masks.ops.collectives import exchange, is_collective
from gradvalve.masks.usage import NOWHERE, Used, is_finite, keep, simplify

_ZEROS = Mark(NOWHERE, NOWHERE, is_gradient=False)
_SHAPED_LIKE = {"empty_like", "ones_like", "rand_like", "randn_like"}
_SHAPED_LIKE |= {"new_empty", "new_empty_strided", "new_ones"}
# The ledger knows the masks of these from their strides.
_ALIASES = {"t", "transpose", "permute", "view", "_reshape_alias", "squeeze", "unsqueeze", "expand"}
_ALIASES |= {"detach", "alias", "_conj", "_neg_view"}
# Each with the position of its fill value.
_FILLED = {"zeros": None, "zeros_like": None, "new_zeros": None, "scalar_tensor": 0}
_FILLED |= {"full": 1, "full_like": 1, "new_full": 2}


@cache
def _look_up(operator: Operator) -> tuple[Signature, Handler | None]:
    signature = Signature(operator)
    return signature, handler_for(signature)


class Owner(Protocol):
    """The backward pass that a tracer works for."""

    ledger: Ledger
    losses: list[Tensor]

    def warn(self, lost_at: str) -> None: ...

    def descend(self, node: Node) -> "Tracer": ...


class Tracer(Interceptor):
    def __init__(self, node: Node, owner: Owner) -> None:
        self.scope = Scope(node, owner.losses)
        self.owner, self.ledger = owner, owner.ledger
        self.has_masks = False
        self._records_graph = torch.is_grad_enabled()
        self._saving_hooks = saving_hooks() if self._records_graph else None
        self._inner: Tracer | None = None

    @unseen_by_dynamo
    def __torch_dispatch__(self, operator: Operator, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        tracer = self
        if self.scope.is_custom and (node := running_node()) is not self.scope.node and node is not None:
            if self._inner is None or self._inner.scope.node is not node:
                self._inner = self.owner.descend(node)
            tracer = self._inner
        operands = _tensors((*args, *kwargs.values()) if kwargs else args)
        if types and any(map(is_wrapper, operands)):
            if any(map(is_fake, operands)):
                return operator(*args, **kwargs or {})
            # Its operations on plain tensors come back here, and those never require grad.
            tracer.scope.sees_constants = False
            return NotImplemented
        for operand in operands:
            if operand.dtype.is_complex:
                with lazy_conjugates():
                    return tracer._trace(operator, args, kwargs or {}, operands)
        return tracer._trace(operator, args, kwargs or {}, operands)

    def _trace(self, operator: Operator, args: tuple, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        signature, handler = _look_up(operator)
        name = signature.name
        if name in _ALIASES and not signature.written:
            result = operator(*args, **kwargs)
            if operands:
                label_alias(result, operands[0], self.scope)
            return result
        if name in _FILLED or name in _SHAPED_LIKE or name == "lift_fresh":
            result = operator(*args, **kwargs)
            if not signature.written and _is_blank(name, args, result):
                self.ledger.note(result, _ZEROS, version(result))
            return result
        marks = {id(operand): mark for operand in operands if (mark := self.ledger.read(operand))}
        is_gradient = any(mark.is_gradient for mark in marks.values())
        if is_gradient and self.scope.is_custom and handler and handler.multiplies:
            # A user's Function may have written to its gradient through `.data`, NumPy or C.
            marks = {id(x): self.ledger.verified(x, marks[id(x)]) for x in operands if id(x) in marks}
        if not is_gradient and self._is_recomputing():
            return operator(*args, **kwargs)
        if self.scope.observes and not is_gradient:
            self.scope.observe(name, args)
        call = Call(signature, args, kwargs, marks, self.scope)
        if is_gradient and signature.namespace != "aten" and is_collective(signature):
            with suppress(UnsupportedError):
                result, used = exchange(call)
                self.ledger.note(result, Mark(used, used), version(result))
                return result
        if signature.namespace == "c10d":  # These write to their operands without saying so.
            for operand in operands:
                self.ledger.forget(operand)
        if marks or (name in ("mul", "div") and any(_is_constant_with_zeros(call, x) for x in operands)):
            result = self._follow(operator, call, kwargs, handler, is_gradient)
        else:
            result = operator(*args, **kwargs)
        if marks or any(is_variable(operand, self.scope) for operand in operands):
            for tensor in _tensors((result,)):
                if not (is_gradient and is_floating(tensor)):
                    label_computed(tensor, operands, self.scope, is_gradient)
        return result

    def _is_recomputing(self) -> bool:
        """Whether a checkpoint is running its forward pass again."""
        return saving_hooks() != self._saving_hooks if self._records_graph else torch.is_grad_enabled()

    def _follow(
        self,
        operator: Operator,
        call: Call,
        kwargs: dict[str, Any],
        handler: Handler | None,
        is_gradient: bool,
    ) -> Any:
        signature, args, marks = call.signature, call.args, call.marks.values()
        lost_at = next((mark.lost_at for mark in marks if mark.lost_at), None)
        masked = any(mark.used is not None for mark in marks)
        used: Any = None
        strict: Any = None
        try:
            if handler is None:
                raise UnsupportedError
            used = strict = handler.masks(call)
            is_lenient = self.scope.cancels or self.scope.has_masked_weights
            if is_lenient or any(mark.strict is not mark.used for mark in marks):
                call.strict = True
                strict = handler.masks(call)
        except RuntimeError:  # A kernel may also refuse a probe; the gradient is then PyTorch's own.
            handler = used = strict = None
            if masked and is_gradient:
                lost_at = lost_at or f"{operator} in {self.scope.node.name()}"
        if handler and handler.redo and signature.written and not signature.outs:
            call.args = (args[0].clone(), *args[1:])
            if mark := call.marks.get(id(args[0])):
                call.marks[id(call.args[0])] = mark

        returned = operator(*args, **kwargs)

        results = _written(signature, args, kwargs) if signature.written else as_list(returned)
        used, strict = _one_each(used, results), _one_each(strict, results)
        masked = masked or any(mask is not None for mask in used)
        self.has_masks |= masked
        if is_gradient and handler and handler.multiplies and (masked or handler.redo) and _spoiled(results):
            call.strict = self.scope.may_make_infinity()
            used = strict if call.strict else used
            try:
                _mend(call, handler, results, used)
            except RuntimeError:
                lost_at = lost_at or f"{operator} in {self.scope.node.name()}"
        if lost_at and is_gradient and not signature.is_view and _spoiled(results):
            self.owner.warn(lost_at)
        for result, lenient, cautious in zip(results, used, strict, strict=True):
            if is_floating(result):
                mark = Mark(lenient, _shared(cautious, lenient), is_gradient, lost_at)
                if signature.is_inplace_view:
                    self.ledger.note(result, mark, version(result) + 1)
                elif signature.written:
                    self.ledger.overwrite(result, mark)
                else:
                    self.ledger.note(result, mark, version(args[0] if signature.is_view else result))
        return returned


def _mend(call: Call, handler: Handler, results: list[Any], used: list[Used]) -> None:
    for result, mask in zip(results, used, strict=True):
        if is_floating(result):
            keep(result, mask, inplace=True)
    if handler.redo and _spoiled(results):
        for result, mask, again in zip(results, used, handler.redo(call, results), strict=True):
            if is_floating(result) and again is not result:
                keep(result.copy_(again), mask, inplace=True)


def _is_blank(name: str, args: tuple, result: Tensor) -> bool:
    if name in _SHAPED_LIKE or not is_floating(result):
        return False
    if name == "lift_fresh":  # The number in `gradient[mask] = 0`.
        return result.ndim == 0 and not result.is_meta and bool(result == 0)
    position = _FILLED[name]
    return position is None or args[position] == 0


def _is_constant_with_zeros(call: Call, operand: Tensor) -> bool:
    return is_floating(operand) and not is_variable(operand, call.scope) and call.factor(operand) is not None


def _spoiled(results: list[Any]) -> bool:
    return any(is_floating(x) and x.layout == torch.strided and not is_finite(x) for x in results)


def _shared(strict: Used, used: Used) -> Used:
    """`used` itself if the two say the same, which spares later operations a second run."""
    if strict is used or used is None:
        return used
    if strict is None:
        return used if simplify(used) is None else None
    return used if strict.shape == used.shape and torch.equal(strict, used) else strict


def _one_each(used: "Used | list[Used]", results: list[Any]) -> list[Used]:
    return used if isinstance(used, list) else [used] * len(results)


def _written(signature: Signature, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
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
