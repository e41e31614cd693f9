"""An element-wise program is a list of `Op`s over a list of tensors. table.py says what each operation does."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve.kernels.numerics import as_wide_tensor
from gradvalve.kernels.table import OPERATIONS

# The same for every tensor (a float or a 0-d tensor), or one each (a list or a 1-d tensor).
Scalar = float | list[float] | Tensor
Report = Callable[[bool | Tensor, float | Tensor | None], None]


_requires_grad = operator.attrgetter("requires_grad")


class Op(NamedTuple):
    """One operation. Each buffer is a list with one tensor for each tensor of the program."""

    name: str
    buffers: tuple[list[Tensor], ...] = ()
    scalars: tuple[Scalar, ...] = ()
    report: Report | None = None

    def for_tensors(self, indices: Sequence[int], report: Report | None) -> "Op":
        """The same operation on some of the tensors."""
        buffers = tuple([column[i] for i in indices] for column in self.buffers)
        return Op(self.name, buffers, tuple(_narrowed(scalar, indices) for scalar in self.scalars), report)


def span(tensor: Tensor) -> int:
    """How many elements lie in memory from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def need_no_graph(tensors: list[Tensor]) -> bool:
    """Whether autograd would record nothing of an operation on these."""
    return not (torch.is_grad_enabled() and any(map(_requires_grad, tensors)))


def in_same_order(tensor: Tensor, source: Tensor) -> bool:
    """Whether both fill their memory without gaps or overlap, in the same order."""
    if tensor.is_contiguous():
        return source.is_contiguous()
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return (tensor.stride(), tensor.shape) == (source.stride(), source.shape)


def _narrowed(scalar: Scalar, indices: Sequence[int]) -> Scalar:
    if isinstance(scalar, list):
        return [scalar[i] for i in indices]
    if isinstance(scalar, Tensor) and scalar.ndim:
        return scalar[indices[0], None] if len(indices) == 1 else torch.stack([scalar[i] for i in indices])
    return scalar


def merged_report(reports: Sequence[tuple[Any, Any]]) -> tuple[bool | Tensor, float | Tensor | None]:
    """One operation's report, from those of several runs on some of the tensors each."""
    if len(reports) == 1:
        return reports[0]
    acted, norms = zip(*reports, strict=True)
    return _largest(acted) > 0, None if norms[0] is None else _largest(norms)


def _largest(values: tuple[Any, ...]) -> Tensor:
    device = next((value.device for value in values if isinstance(value, Tensor)), torch.device("cpu"))
    return torch.stack([as_wide_tensor(value, device) for value in values]).amax()


def count_writes(op: Op) -> None:
    """Tells autograd of the buffers that a kernel has written through their addresses."""
    for position in OPERATIONS[op.name].writes:
        if position < len(op.buffers):
            torch.autograd.graph.increment_version(op.buffers[position])
