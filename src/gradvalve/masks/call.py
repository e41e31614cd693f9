"""One ATen operation of a backward pass, with what is known of its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.backward import Signature, storage_of
from gradvalve.masks.ledger import Mark
from gradvalve.masks.nodes import Scope, makes_masked_weights
from gradvalve.masks.usage import NOWHERE, Used, both, broadcasts_to, either, fit, shrink, simplify

_COMPUTED = "_gradvalve_computed"


class UnsupportedError(RuntimeError):
    """The masks of an operation's results cannot be told."""


class Call:
    """Operands are read by position or by name, with the schema's defaults filled in."""

    def __init__(
        self, signature: Signature, args: tuple, kwargs: dict[str, Any], marks: dict[int, Mark], scope: Scope
    ) -> None:
        self.signature, self.name = signature, signature.name
        self.args = args
        self.kwargs = kwargs
        if signature.outs:
            self.kwargs = {name: value for name, value in kwargs.items() if name not in signature.outs}
        self.marks = marks
        self.scope = scope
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
        return self.scope.cancels and not self.strict

    def carries_gradient(self, operand: Any) -> bool:
        return (mark := self.marks.get(id(operand))) is not None and mark.is_gradient

    def term(self, operand: Any) -> Used:
        """The mask of an operand that is added or moved into the result."""
        if not isinstance(operand, Tensor):
            return NOWHERE if operand is None or operand == 0 else None
        mark = self.marks.get(id(operand))
        if mark is None:
            return None
        used = mark.strict if self.strict else mark.used
        if used is not None and self.scope.is_custom and not mark.is_gradient:
            # A user's Function may have filled its zeros from NumPy or C.
            return simplify(used | (operand != 0))
        return used

    def factor(self, operand: Any) -> Used:
        """The mask of an operand that multiplies, which takes in the zeros of a constant."""
        if not isinstance(operand, Tensor):
            return NOWHERE if operand == 0 and not self.scope.is_custom else None
        if mark := self.marks.get(id(operand)):
            return self.term(operand) if mark.is_gradient or not self.scope.is_custom else None
        if not self.is_fixed(operand) and (self.strict or not is_masked_weights(operand, self.scope)):
            return None
        return fit(self.unless_undecided(operand, simplify(shrink(operand).bool())), operand)

    def is_fixed(self, operand: Tensor) -> bool:
        """Whether the operand is a constant, or the choice that a selecting node has made."""
        if storage_of(operand) is None:
            return False
        if operand.is_floating_point() or operand.is_complex():
            if is_variable(operand, self.scope):
                return self.scope.selects and _label(operand, self.scope) == "choice"
            return id(operand) not in self.marks
        label = _label(operand, self.scope)
        return label is None or (self.scope.selects and label in ("value", "choice"))

    def is_decided(self, index: Tensor) -> bool:
        """Whether an index or a boolean mask is fixed, with no tie or NaN behind it."""
        return self.is_fixed(index) and not (self.scope.undecided and _label(index, self.scope))

    def unless_undecided(self, choice: Tensor, used: Used) -> Used:
        for undecided in self.scope.undecided if _label(choice, self.scope) else ():
            if broadcasts_to(undecided, choice):
                used = either(used, undecided)
        return used

    def select(self, condition: Tensor, if_true: Used, if_false: Used) -> Used:
        if not self.is_fixed(condition):
            return either(if_true, if_false)
        chosen = shrink(condition).bool()
        first = NOWHERE if if_true is NOWHERE else both(self.unless_undecided(condition, chosen), if_true)
        second = NOWHERE if if_false is NOWHERE else both(self.unless_undecided(condition, ~chosen), if_false)
        return either(first, second)

    def changed(self, operands: dict[str, Any]) -> "Call":
        names = self.signature.names[: len(self.args)]
        args = tuple(operands.get(name, value) for name, value in zip(names, self.args, strict=True))
        kwargs = self.kwargs | {name: value for name, value in operands.items() if name not in names}
        call = Call(self.signature, args, kwargs, self.marks, self.scope)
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


class Handler(NamedTuple):
    """How masks pass through an operation.

    `masks` gives the mask of the result, or a list with one for each. If a result is not finite, its unused
    elements are set to zero when `multiplies`; `redo` then gives all the results with unused terms left out
    of their sums.
    """

    masks: Callable[[Call], "Used | list[Used]"]
    multiplies: bool = False
    redo: Callable[[Call, list[Any]], Sequence[Any]] | None = None


HANDLERS: dict[str, Handler] = {}


def handles(names: str, *, multiplies: bool = False, redo: Callable | None = None) -> Callable:
    """Registers the decorated `masks` function for the ATen operations in `names`."""

    def register(masks: Callable) -> Callable:
        HANDLERS.update(dict.fromkeys(names.split(), Handler(masks, multiplies or redo is not None, redo)))
        return masks

    return register


def is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def is_variable(tensor: Tensor, scope: Scope) -> bool:
    if tensor.requires_grad or _label(tensor, scope):
        return True
    return not scope.sees_constants and is_floating(tensor)


def is_masked_weights(tensor: Tensor, scope: Scope) -> bool:
    """Never in float16, where weights that no mask has touched underflow as a matter of course."""
    if not scope.has_masked_weights or tensor.dtype is torch.float16 or storage_of(tensor) is None:
        return False
    label = _label(tensor, scope)
    return label == "masked weights" if label else makes_masked_weights(tensor.grad_fn)


def label_alias(result: Tensor, operand: Tensor, scope: Scope) -> None:
    if is_masked_weights(operand, scope):
        setattr(result, _COMPUTED, (scope.serial, "masked weights", None))
    elif is_variable(operand, scope):
        label_computed(result, [operand], scope)


def label_computed(result: Tensor, operands: list[Tensor], scope: Scope, of_gradient: bool = False) -> None:
    """Labels a function of variables: without a graph it would pass for a constant."""
    if of_gradient or any(_label(operand, scope) == "of a gradient" for operand in operands):
        label = "of a gradient"
    else:
        label = "choice" if len(operands) == 1 and operands[0].dtype == torch.bool else "value"
    # Under create_graph a condition is saved, and must not pass for the user's mask in the next pass:
    # `norm` zeroes its slope where it is 0, and the second derivative there is not 0 for all that.
    is_lasting = result.dtype == torch.bool and (not scope.selects or bool(scope.undecided))
    setattr(result, _COMPUTED, (scope.serial, label, "from an earlier pass" if is_lasting else None))


def _label(tensor: Tensor, scope: Scope) -> str | None:
    serial, label, afterwards = getattr(tensor, _COMPUTED, (None, None, None))
    return label if serial == scope.serial else afterwards


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]
