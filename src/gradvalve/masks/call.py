"""The interface of a mask rule: the ATen call that it is given, and the registry of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.backward import Signature
from gradvalve._torch.tensors import storage_of
from gradvalve.masks.nodes import NodeContext, makes_masked_weights
from gradvalve.masks.store import MaskInfo
from gradvalve.masks.usage import NOWHERE, Used, both, broadcasts_to, either, fit, shrink, simplify

_COMPUTED = "_gradvalve_computed"


class UnsupportedError(RuntimeError):
    """The masks of an operation's results cannot be told."""


class AtenCall:
    """One ATen operation of a backward pass. `call[0]` or `call["name"]` is an operand, with the schema's defaults.

    A *variable* is a value that depends on something that requires grad; the zeros of anything else are masks. While
    `strict` is set, elements that only a −inf cancels count as used.
    """

    def __init__(
        self,
        signature: Signature,
        args: tuple,
        kwargs: dict[str, Any],
        infos: dict[int, MaskInfo],
        context: NodeContext,
    ) -> None:
        self.signature, self.name = signature, signature.name
        self.args = args
        self.kwargs = kwargs
        if signature.outs:
            self.kwargs = {name: value for name, value in kwargs.items() if name not in signature.outs}
        self.infos = infos
        self.context = context
        self.strict = False

    def __getitem__(self, key: int | str) -> Any:
        position = key if isinstance(key, int) else self.signature.positions.get(key)
        if position is None:
            return None
        if position < len(self.args):
            return self.args[position]
        name = self.signature.names[position]
        return self.kwargs.get(name, self.signature.defaults[name])

    @property
    def cancels(self) -> bool:
        """Whether elements that a −inf cancels are to be left out."""
        return self.context.cancels and not self.strict

    def carries_gradient(self, operand: Any) -> bool:
        return (info := self.infos.get(id(operand))) is not None and info.is_gradient

    def term(self, operand: Any) -> Used:
        """The mask of an operand that is added or moved into the result."""
        if not isinstance(operand, Tensor):
            return NOWHERE if operand is None or operand == 0 else None
        info = self.infos.get(id(operand))
        if info is None:
            return None
        used = info.strict if self.strict else info.used
        if used is not None and self.context.is_custom and not info.is_gradient:
            # A user's Function may have filled its zeros from NumPy or C.
            return simplify(used | (operand != 0))
        return used

    def factor(self, operand: Any) -> Used:
        """The mask of an operand that multiplies. A constant factor is unused where it is zero."""
        if not isinstance(operand, Tensor):
            return NOWHERE if operand == 0 and not self.context.is_custom else None
        if info := self.infos.get(id(operand)):
            return self.term(operand) if info.is_gradient or not self.context.is_custom else None
        if not self.is_fixed(operand) and (self.strict or not is_masked_weights(operand, self.context)):
            return None
        return fit(self.unless_undecided(operand, simplify(shrink(operand).bool())), operand)

    def is_fixed(self, operand: Tensor) -> bool:
        """Whether the operand is a constant, or the choice that a selecting node has made."""
        if storage_of(operand) is None:
            return False
        if operand.is_floating_point() or operand.is_complex():
            if is_variable(operand, self.context):
                return self.context.selects and _label(operand, self.context) == "choice"
            return id(operand) not in self.infos
        label = _label(operand, self.context)
        return label is None or (self.context.selects and label in ("value", "choice"))

    def is_decided(self, index: Tensor) -> bool:
        """Whether an index or a boolean mask is fixed, with no tie or NaN behind it."""
        return self.is_fixed(index) and not (self.context.undecided and _label(index, self.context))

    def unless_undecided(self, choice: Tensor, used: Used) -> Used:
        """The mask that a comparison gives, with the elements where it met a tie or a NaN counted as used."""
        for undecided in self.context.undecided if _label(choice, self.context) else ():
            if broadcasts_to(undecided, choice):
                used = either(used, undecided)
        return used

    def select(self, condition: Tensor, if_true: Used, if_false: Used) -> Used:
        """The mask of `where(condition, a, b)`, from those of a and b."""
        if not self.is_fixed(condition):
            return either(if_true, if_false)
        chosen = shrink(condition).bool()
        first = NOWHERE if if_true is NOWHERE else both(self.unless_undecided(condition, chosen), if_true)
        second = NOWHERE if if_false is NOWHERE else both(self.unless_undecided(condition, ~chosen), if_false)
        return either(first, second)

    def changed(self, operands: dict[str, Any]) -> "AtenCall":
        names = self.signature.names[: len(self.args)]
        args = tuple(operands.get(name, value) for name, value in zip(names, self.args, strict=True))
        kwargs = self.kwargs | {name: value for name, value in operands.items() if name not in names}
        call = AtenCall(self.signature, args, kwargs, self.infos, self.context)
        call.strict = self.strict
        return call

    def rerun(self, operands: dict[str, Any]) -> Any:
        """The operation, out of place, with some operands replaced."""
        call = self.changed(operands)
        return self.signature.functional(*call.args, **call.kwargs)

    def floating(self) -> dict[str, Tensor]:
        """The floating and complex tensors among the operands, by name."""
        named = {**dict(zip(self.signature.names, self.args, strict=False)), **self.kwargs}
        return {name: value for name, value in named.items() if is_floating(value)}


class MaskRule(NamedTuple):
    """How masks pass through an operation.

    `masks(call)` gives the mask of the result, or a list with one for each result. If a result is not finite and the
    operation `multiplies`, its unused elements are set to zero. If that is not enough, `recompute(call, results)` gives
    the results with unused terms left out of their sums.
    """

    masks: Callable[[AtenCall], "Used | list[Used]"]
    multiplies: bool = False
    recompute: Callable[[AtenCall, list[Any]], Sequence[Any]] | None = None


MASK_RULES: dict[str, MaskRule] = {}


def mask_rule(names: str, *, multiplies: bool = False, recompute: Callable | None = None) -> Callable:
    """Registers the decorated `masks` function for the ATen operations in `names`."""

    def register(masks: Callable) -> Callable:
        MASK_RULES.update(
            dict.fromkeys(names.split(), MaskRule(masks, multiplies or recompute is not None, recompute))
        )
        return masks

    return register


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def is_variable(tensor: Tensor, context: NodeContext) -> bool:
    if tensor.requires_grad or _label(tensor, context):
        return True
    return not context.sees_constants and is_floating(tensor)


def is_masked_weights(tensor: Tensor, context: NodeContext) -> bool:
    """Whether it is a masked softmax's result. Never in float16, where unmasked weights often underflow."""
    if not context.has_masked_weights or tensor.dtype is torch.float16 or storage_of(tensor) is None:
        return False
    label = _label(tensor, context)
    return label == "masked weights" if label else makes_masked_weights(tensor.grad_fn)


def label_alias(result: Tensor, operand: Tensor, context: NodeContext) -> None:
    if is_masked_weights(operand, context):
        setattr(result, _COMPUTED, (context.run_id, "masked weights", None))
    elif is_variable(operand, context):
        label_computed(result, [operand], context)


def label_computed(
    result: Tensor, operands: list[Tensor], context: NodeContext, of_gradient: bool = False
) -> None:
    """Marks a tensor that the node has computed from variables, and which would otherwise look like a constant.

    The label is "of a gradient", "choice" (from a boolean mask alone), "value" or "masked weights".
    """
    if of_gradient or any(_label(operand, context) == "of a gradient" for operand in operands):
        label = "of a gradient"
    else:
        label = "choice" if len(operands) == 1 and operands[0].dtype == torch.bool else "value"
    # Under create_graph a condition is saved, and must not pass for the user's mask in the next pass:
    # `norm` zeroes its slope where it is 0, and the second derivative there is not 0 for all that.
    is_lasting = result.dtype == torch.bool and (not context.selects or bool(context.undecided))
    setattr(result, _COMPUTED, (context.run_id, label, "from an earlier pass" if is_lasting else None))


def _label(tensor: Tensor, context: NodeContext) -> str | None:
    run_id, label, afterwards = getattr(tensor, _COMPUTED, (None, None, None))
    return label if run_id == context.run_id else afterwards


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]
