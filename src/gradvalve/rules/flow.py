"""Tensors on their way through rules. Element-wise work waits, so that a run of it takes one pass."""

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.tensors import is_readable
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import Op, working_dtype
from gradvalve.rules import shards, storage


class Flow:
    def __init__(self, tensors: list[Tensor], *, widen: bool = False) -> None:
        """With `widen`, 16-bit values stay in float32 between one rule and the next."""
        features.FUNCTIONS.require()
        self._originals = tensors
        self._widen = widen
        self.receipts: list[Tensor] = []
        self.restart(tensors)
        self._start = self.program[0]

    @classmethod
    def of_changes(cls, before: list[Tensor], tensors: list[Tensor]) -> "Flow":
        """The flow of old − new, where `before` is a copy of the values that `tensors` once stored."""
        flow = cls(tensors, widen=True)
        flow.program = [Op("difference", (before, flow.program[0].buffers[0]))]
        flow._start = flow.program[0]
        return flow

    def restart(self, tensors: list[Tensor]) -> None:
        """Goes on from these tensors."""
        self._ordinary = storage.all_ordinary(tensors)
        self.templates = tensors if self._ordinary else storage.settled(tensors)
        stored = tensors if self._ordinary else [storage.values(tensor) for tensor in self.templates]
        self.program = [Op("load", (stored,))]

    @property
    def is_idle(self) -> bool:
        return len(self.program) == 1 and self.program[0].name == "load"

    @property
    def is_untouched(self) -> bool:
        return self.program[-1] is self._start

    def add(self, op: Op) -> None:
        self.program.append(op)

    def scale(self, factors: Tensor) -> bool | Tensor:
        """Multiplies by one factor, or by one per tensor, and says whether any differs from 1."""
        acts: bool | Tensor
        if is_readable(factors):
            acts = factors.tolist() != ([1.0] * len(factors) if factors.ndim else 1.0)
        else:
            acts = (factors != 1).any()
        if acts is not False:
            self.add(Op("scale", (), (factors,)))
        return acts

    def densify(self) -> None:
        """For work that may change a zero, or that needs to know where each element lies."""
        if not self._ordinary and any(template.is_sparse for template in self.templates):
            self.restart([tensor.to_dense() if tensor.is_sparse else tensor for tensor in self.tensors()])

    def norms(self, ord: float) -> Tensor:
        """Each whole tensor's norm at this point, as a float64 vector."""
        if ord != 2 and any(template.is_complex() for template in self.templates):
            return Flow([_moduli(tensor) for tensor in self.tensors()]).norms(ord)
        norms = None if self.is_idle else elementwise.rehearsed_norms(self.program, ord)
        if norms is None:
            if not self.is_idle:
                self.tensors()
            norms = elementwise.norms(self.program[0].buffers[0], ord)
        return norms if self._ordinary else shards.across_ranks(norms, self.templates, ord)

    def tensors(self) -> list[Tensor]:
        """Does the waiting work. If there is none, these are the tensors that came in."""
        sources = self.program[0].buffers[0]
        dtypes = [working_dtype(source.dtype) if self._widen else source.dtype for source in sources]
        if self.is_idle and not (self._widen and any(source.itemsize < 4 for source in sources)):
            return self.templates
        values = elementwise.evaluate(self.program, dtypes)
        self.program = [Op("load", (values,))]
        if not self._ordinary:
            values = [storage.holding(*pair) for pair in zip(self.templates, values, strict=True)]
        self.templates = values
        return values

    def results(self) -> list[Tensor]:
        """The outcome, laid out as the tensors that came in."""
        results = self.tensors()
        # A compiler drops the call that records statistics unless the outcome depends on it.
        for receipt in self.receipts:
            results = [result * receipt for result in results]
        return [
            result if original.layout is torch.strided else storage.in_layout_of(original, result)
            for original, result in zip(self._originals, results, strict=True)
        ]

    def finish(self, op: Op) -> None:
        """Ends with an operation that writes the outcome somewhere."""
        elementwise.run([*self.program, op])


def _moduli(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor
