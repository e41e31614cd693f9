"""The protocol that every rule follows."""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve.kernels.autocast import autocast_off
from gradvalve.kernels.program import Report, differs
from gradvalve.kernels.reference.norms import stacked
from gradvalve.rules import direct, shards
from gradvalve.rules.context import Context
from gradvalve.rules.flow import Flow
from gradvalve.rules.stats import Stats, Tally


class Rule:
    """What to do with a gradient, wherever it passes. A subclass implements `apply`.

    >>> class Sign(gv.Rule):
    ...     def apply(self, tensors, context):
    ...         return [tensor.sign() for tensor in tensors]
    >>> Sign()({"a": torch.tensor([-3.0, 2.0])})
    {'a': tensor([-1.,  1.])}

    Attributes:
        needs_weights: Set it in a subclass that reads `context.weights`.
        keeps_history: Set it in a subclass that uses `context.history`. With either set, places other
            than an optimizer refuse the rule at once.
    """

    needs_weights: ClassVar[bool] = False
    keeps_history: ClassVar[bool] = False
    _exact_type: ClassVar[type | None] = None

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        """Returns a tensor of the same shape for each of `tensors`, a flat list with no `None` in it."""
        raise NotImplementedError(f"{type(self).__name__} must implement apply(self, tensors, context).")

    def __call__(self, tree: Any) -> Any:
        """The transformed tree. The argument is left alone."""
        return trees.map_differentiable(lambda tensors: direct.apply(self, tensors), tree)

    @property
    def stats(self) -> Stats:
        """How often the rule acted, and the last norm that it saw. Reading it waits for the device."""
        return (self._tally or Tally()).read()

    def reset_stats(self) -> None:
        """Starts counting anew."""
        if self._tally is not None:
            self._tally.restart()

    @functools.cached_property
    def _tally(self) -> Any:
        return Tally()

    def _check(self, tensors: list[Tensor]) -> None:
        """Raises now what `apply` would raise later, on tensors of these shapes."""

    def _check_history(self, history: dict[str, Any], parameter_count: int) -> str | None:
        """Why a stored history cannot be this rule's, if it cannot."""
        return None

    def _run(self, flow: Flow, context: Context) -> None:
        flow.densify()
        given = flow.tensors()
        context._last_norm = None
        # Copies, because a gradient may be shared with another branch and user code may write to it.
        copies = [tensor.clone() for tensor in given]
        with autocast_off(given[0]):
            results = self._checked(given, self.apply(copies, context))
        changes = [
            differs(shards.local(a), shards.local(b)).any() for a, b in zip(given, results, strict=True)
        ]
        context._acted = stacked(changes).any()
        if self._tally is not None:
            self._tally.add(1, context._acted, context._last_norm)
        flow.restart(results)

    def _checked(self, given: list[Tensor], returned: Any) -> list[Tensor]:
        results = self._matched(given, returned)
        for tensor, result in zip(given, results, strict=True):
            if not trees.is_differentiable(result) or _kind(result) != _kind(tensor):
                raise TypeError(
                    f"{self!r} was given a {_kind(tensor)} tensor of {tensor.dtype} and returned a "
                    f"{_kind(result)} one of {result.dtype}. Return the same kind, as with result.to(given)."
                )
        pairs = zip(given, results, strict=True)
        return [shards.placed_like(tensor, result.to(tensor.dtype)) for tensor, result in pairs]

    def _matched(self, given: Any, returned: Any) -> list[Any]:
        leaves = trees.matching_leaves(given, returned)
        if leaves is None:
            raise ValueError(
                f"{self!r} was given {trees.describe(given)} but returned {trees.describe(returned)}. "
                "Return the same structure and shapes; gv.each(function) lifts a function of one tensor."
            )
        return leaves


class BuiltIn(Rule):
    """A rule that states its work as steps of a `Flow`, so that it can be fused with its neighbours."""

    # The attributes that rebuild it, as keyword arguments.
    _arguments: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._validate()
        # A rule that is made inside traced code cannot be reached afterwards, so it counts nothing.
        self._tally = None if torch.compiler.is_compiling() else Tally()

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({arguments})"

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        flow = Flow(tensors)
        self._lower(flow, context, context._note)
        return flow.results()

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._arguments}

    def _validate(self) -> None:
        """Checks the attributes, which the user may have changed since, and normalises them."""

    def _check(self, tensors: list[Tensor]) -> None:
        self._validate()

    def _lower(self, flow: Flow, context: Context, report: Report) -> None:
        raise NotImplementedError

    def _run(self, flow: Flow, context: Context) -> None:
        if type(self) is not self._exact_type:
            return super()._run(flow, context)

        def report(acted: bool | Tensor, norm: float | Tensor | None) -> None:
            context._acted = acted
            if self._tally is not None and (receipt := self._tally.add(1, acted, norm)) is not None:
                receipts.append(receipt)

        receipts = flow.receipts
        return self._lower(flow, context, report)


def _kind(tensor: Tensor) -> str:
    words = ["sharded"] * shards.is_sharded(tensor) + ["sparse"] * (tensor.layout is not torch.strided)
    return " ".join([*words, "complex" if tensor.is_complex() else "real", str(tensor.device)])
