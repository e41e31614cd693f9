"""The language of the element-wise kernels: a program is a list of `Op`s over a list of tensors.

A value x passes through the operations in turn, in float32 or wider.

| name       | buffers                | scalars                         | what it does                       |
|------------|------------------------|---------------------------------|------------------------------------|
| load       | source                 |                                 | starts x                           |
| difference | old, new               |                                 | starts x as old − new              |
| clamp      |                        | low, high                       | reports (acted, largest magnitude) |
| nan_to_num |                        | nan, posinf, neginf             | reports the same                   |
| scale      |                        | factor                          |                                    |
| decay      | weights                | rate                            | adds rate · weights                |
| momentum   | velocity               | momentum, gain, nesterov        |                                    |
| adam       | mean, square[, peak]   | β₁, β₂, ε, both bias correctors |                                    |
| rmsprop    | square[, mean]         | α, ε inside, ε outside the root |                                    |
| lion       | mean                   | β₁, β₂                          |                                    |
| store      | target                 | [not read again soon]           |                                    |
| subtract   | weights                |                                 | weights −= x                       |
| confine    | weights                | tolerance, low, high, rescaled  | the same, for an x that is limited |
| restore    | old, new               | tolerance                       | new = old − x where x was changed  |

A 16-bit weight is rounded toward its old value if `restore` writes it, or if `confine` would otherwise move
it beyond [low, high]. Both report whether, in some tensor, the limited elements that rounding left at their old
value outnumber `tolerance` times those that moved. For `confine` these are the ones on a bound, or all of them
if `rescaled`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The same for every tensor (a float or a 0-d tensor), or one each (a list or a 1-d tensor).
Scalar = float | list[float] | Tensor
Report = Callable[[bool | Tensor, float | Tensor | None], None]


# In the order of `Code` in csrc/elementwise.cpp, each with the buffers that it writes.
WRITES = {
    "load": (),
    "difference": (),
    "clamp": (),
    "nan_to_num": (),
    "scale": (),
    "decay": (),
    "momentum": (0,),
    "adam": (0, 1, 2),
    "rmsprop": (0, 1),
    "lion": (0,),
    "store": (0,),
    "subtract": (0,),
    "confine": (0,),
    "restore": (1,),
    "norm": (),
}
REPORTING_FREEZES = ("confine", "restore")
_requires_grad = operator.attrgetter("requires_grad")


class Op(NamedTuple):
    name: str
    buffers: tuple[list[Tensor], ...] = ()
    scalars: tuple[Scalar, ...] = ()
    report: Report | None = None

    def narrowed(self, indices: Sequence[int], report: Report | None) -> "Op":
        """The same operation on some of the tensors."""
        buffers = tuple([column[i] for i in indices] for column in self.buffers)
        return Op(self.name, buffers, tuple(_narrowed(scalar, indices) for scalar in self.scalars), report)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to`, without waiting for the device where that is safe."""
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu)


def detached(tensor: Tensor) -> Tensor:
    """A batch of `is_grads_batched` has no `detach`."""
    return tensor.detach() if tensor.requires_grad else tensor


def differs(before: Tensor, after: Tensor) -> Tensor:
    """Which elements have changed. A NaN that stays NaN has not."""
    return (before != after) & ~(before.isnan() & after.isnan())


def span(tensor: Tensor) -> int:
    """How many elements lie in memory from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def untracked(tensors: list[Tensor]) -> bool:
    """Whether autograd may be left out."""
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
        return scalar[moved(torch.tensor(indices, device="cpu"), scalar.device)]
    return scalar
