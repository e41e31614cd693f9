"""A function of one tensor as a rule."""

from collections.abc import Callable

from torch import Tensor

from gradvalve.engine.context import Context
from gradvalve.engine.rule import Function, Rule


class Each(Function):
    def __repr__(self) -> str:
        return f"each({getattr(self.function, '__name__', type(self.function).__name__)})"

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        return [self.function(tensor) for tensor in tensors]


def each(function: Callable[[Tensor], Tensor]) -> Rule:
    """The rule that applies a function of one tensor to every tensor.

    >>> gv.each(torch.sign)([torch.tensor(-2.0), torch.tensor(3.0)])
    [tensor(-1.), tensor(1.)]
    """
    if not callable(function):
        kind = type(function).__name__
        raise TypeError(f"each takes a function, not {kind}. Write, say, each(torch.sign).")
    return Each(function)
