"""The interface of a mask rule: the ATen call that it is given, and the registry of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradvalve._torch.backward import Signature
from gradvalve._torch.tensors import storage_of
from gradvalve.masks.nodes import NodeContext
from gradvalve.masks.store import MaskInfo
from gradvalve.masks.usage import NOWHERE, Used, both, either, fit, is_number, shrink, simplify
from gradvalve.trees import is_differentiable


class UnsupportedError(RuntimeError):
    """A mask rule cannot handle this call, so all of its results count as used."""


class AtenCall:
    """One ATen operation of a backward pass. `call[0]` or `call["name"]` is an operand, with the schema's defaults.

    `infos` is keyed by the id of an operand. While `strict` is set, elements that only a −inf cancels count as used.
    """

    def __init__(
        self, signature: Signature, args: tuple, kwargs: dict, infos: dict, context: NodeContext
    ) -> None:
        self.signature, self.name = signature, signature.name
        self.args, self.kwargs = args, kwargs
        if signature.outs:
            self.kwargs = {name: value for name, value in kwargs.items() if name not in signature.outs}
        self.infos: dict[int, MaskInfo] = infos
        self.context = context
        self.strict = False
        # The masks of constant factors by id, each with its factor so that the id stays taken.
        self._factors: dict[int, tuple[Tensor, Used]] = {}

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
            return NOWHERE if operand is None or is_number(operand, 0) else None
        if is_number(operand.numel(), 0):  # A sum over none of its elements is zero by construction.
            return fit(NOWHERE, operand)
        info = self.infos.get(id(operand))
        if info is None:
            return None
        used = info.strict if self.strict else info.used
        if used is not None and self.context.is_custom and not (info.is_gradient or self.context.is_traced):
            # A custom Function may have written into a tensor of zeros through NumPy or C.
            return simplify(used | (operand != 0))
        return used

    def factor(self, operand: Any) -> Used:
        """The mask of an operand that multiplies. A constant factor is unused where it is zero."""
        if not isinstance(operand, Tensor):
            return NOWHERE if is_number(operand, 0) and not self.context.is_custom else None
        if info := self.infos.get(id(operand)):
            return self.term(operand) if info.is_gradient or not self.context.is_custom else None
        if not self.is_fixed(operand) and (self.strict or not self.context.is_masked_weights(operand)):
            return None
        if id(operand) not in self._factors:
            nonzero = self.with_ties_used(operand, simplify(shrink(operand).bool()))
            self._factors[id(operand)] = operand, fit(nonzero, operand)
        return self._factors[id(operand)][1]

    def has_masked_factor(self) -> bool:
        """Whether `factor` has found a constant with a zero."""
        return any(used is not None for _, used in self._factors.values())

    def is_fixed(self, operand: Tensor) -> bool:
        """Whether the operand is a constant, or the outcome of a comparison in a node such as `amax` or `clamp`."""
        if storage_of(operand) is None:
            return False
        if is_differentiable(operand):
            if self.context.is_variable(operand):
                return self.context.selects and self.context.label(operand) == "choice"
            return id(operand) not in self.infos
        label = self.context.label(operand)
        return label is None or (self.context.selects and label in ("value", "choice"))

    def is_fixed_index(self, index: Tensor) -> bool:
        """Whether an index or a boolean mask is fixed, and does not come from a comparison that met a tie or a NaN."""
        return self.is_fixed(index) and not (self.context.ties_or_nans and self.context.label(index))

    def with_ties_used(self, choice: Tensor, used: Used) -> Used:
        """The mask that a comparison gives, with the elements where it met a tie or a NaN counted as used."""
        for elements in self.context.ties_or_nans if self.context.label(choice) else ():
            sizes = zip(reversed(elements.shape), reversed(choice.shape), strict=False)
            if elements.ndim <= choice.ndim and all(
                is_number(size, 1) or size == full for size, full in sizes
            ):
                used = either(used, elements)
        return used

    def select(self, condition: Tensor, if_true: Used, if_false: Used) -> Used:
        """The mask of `where(condition, a, b)`, from those of a and b."""
        if not self.is_fixed(condition):
            return either(if_true, if_false)
        chosen = shrink(condition).bool()
        first = NOWHERE if if_true is NOWHERE else both(self.with_ties_used(condition, chosen), if_true)
        second = NOWHERE if if_false is NOWHERE else both(self.with_ties_used(condition, ~chosen), if_false)
        return either(first, second)

    def replaced(self, operands: dict[str, Any]) -> "AtenCall":
        names = self.signature.names[: len(self.args)]
        args = tuple(operands.get(name, value) for name, value in zip(names, self.args, strict=True))
        kwargs = self.kwargs | {name: value for name, value in operands.items() if name not in names}
        call = AtenCall(self.signature, args, kwargs, self.infos, self.context)
        call.strict = self.strict
        return call

    def as_call_of(self, signature: Signature, *args: Any) -> "AtenCall":
        """The same work as a call of another operator, so that its rule can be used."""
        call = AtenCall(signature, args, {}, dict(self.infos), self.context)
        call.strict = self.strict
        return call

    def rerun(self, operands: dict[str, Any]) -> Any:
        """The operation, out of place, with some operands replaced."""
        call = self.replaced(operands)
        return self.signature.functional(*call.args, **call.kwargs)

    def floating(self) -> dict[str, Tensor]:
        """The floating and complex tensors among the operands, by name."""
        named = {**dict(zip(self.signature.names, self.args, strict=False)), **self.kwargs}
        return {name: value for name, value in named.items() if is_differentiable(value)}


class MaskRule(NamedTuple):
    """How masks pass through an operation, in eager mode and in compiled code.

    `masks(call)` gives the mask of the result, or a list with one for each result; those beyond its end are used.
    If the operation `multiplies`, the unused elements of its result are set to zero. If it also sums products, that is
    not enough, and `clear(call)` gives operands to run it on, by name, with zeros where only unused gradients meet
    them. Compiled code always does both, so these two functions must not read a symbolic tensor's values.

    Eager mode repairs only a result that is not finite. It prefers `recompute(call, results)` to `clear`: that may read
    values, and gives the results with every unused term left out of their sums. It looks at a result only if that
    or an operand has a mask, unless the rule `repairs_unmasked`, by zeros that `masks` does not look for.
    """

    masks: Callable[[AtenCall], "Used | list[Used]"]
    multiplies: bool = False
    clear: Callable[[AtenCall], dict[str, Any]] | None = None
    recompute: Callable[[AtenCall, list[Any]], Sequence[Any]] | None = None
    repairs_unmasked: bool = False

    @property
    def sums(self) -> bool:
        return self.clear is not None or self.recompute is not None


MASK_RULES: dict[str, MaskRule] = {}


def mask_rule(
    names: str,
    *,
    multiplies: bool = False,
    clear: Callable | None = None,
    recompute: Callable | None = None,
    repairs_unmasked: bool = False,
) -> Callable:
    """Registers the decorated `masks` function for the operations in `names`: "mul" in ATen, else "library::name"."""

    def register(masks: Callable) -> Callable:
        sums = clear is not None or recompute is not None
        rule = MaskRule(masks, multiplies or sums, clear, recompute, repairs_unmasked)
        MASK_RULES.update(dict.fromkeys((name.removeprefix("aten::") for name in names.split()), rule))
        return masks

    return register


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def flattened(results: Any) -> list[Any]:
    """`as_list`, for results among which there may be lists, such as the gradients of a recurrent layer's weights."""
    if isinstance(results, Tensor):
        return [results]
    return [item for result in as_list(results) for item in as_list(result)]
