"""Fuses the work of several rules and steps: element-wise operations are queued, and then run in one pass."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.tensors import is_readable
from gradvalve.engine import shards, storage
from gradvalve.kernels import capture, elementwise
from gradvalve.kernels.numerics import widest_dtype, working_dtype
from gradvalve.kernels.program import Op
from gradvalve.kernels.table import OPERATIONS


class Flow:
    """A list of tensors, and the program of operations that is still to run on them.

    The program runs on dense, real, local values (storage.py). `templates` are tensors with the layout, dtype and
    sharding that the results will have.
    """

    def __init__(self, tensors: list[Tensor], *, widen: bool = False) -> None:
        """With `widen`, 16-bit values stay in float32 between one rule and the next."""
        features.FUNCTIONS.require()
        if len(tensors) > 1:
            capture.refuse_cpu_tensors(tensors)
        self._originals = tensors
        self._widen = widen
        # While tracing, the operator that records statistics returns a 1. It is multiplied into the results, so
        # that compilation keeps the operator.
        self.recorded: list[Tensor] = []
        self.restart(tensors)
        self._start = self.program[0]

    @classmethod
    def of_changes(cls, before: list[Tensor], tensors: list[Tensor]) -> "Flow":
        """The flow of old − new, where `before` is a copy of the old `storage.values` of `tensors`."""
        flow = cls(tensors, widen=True)
        flow.program = [Op("difference", (before, flow.program[0].buffers[0]))]
        flow._start = flow.program[0]
        return flow

    def restart(self, tensors: list[Tensor]) -> None:
        """Starts a new program from these tensors."""
        self._ordinary = storage.all_ordinary(tensors)
        self.templates = tensors if self._ordinary else storage.coalesced(tensors)
        stored = tensors if self._ordinary else [storage.values(tensor) for tensor in self.templates]
        self.program = [Op("load", (stored,))]

    @property
    def _is_empty(self) -> bool:
        return len(self.program) == 1 and self.program[0].name == "load"

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has been queued or run since the flow was made."""
        return self.program[-1] is self._start

    def __len__(self) -> int:
        return len(self.templates)

    @property
    def device(self) -> torch.device:
        return self.templates[0].device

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
        """Makes sparse tensors dense, for work that may change a zero or that depends on positions."""
        if not self._ordinary and any(template.is_sparse for template in self.templates):
            tensors = self.templates if self._is_empty else self.tensors()
            self.restart([tensor.to_dense() if tensor.is_sparse else tensor for tensor in tensors])

    def norms(self, ord: float) -> Tensor:
        """Each whole tensor's norm at this point, as a float64 vector."""
        if ord != 2 and any(template.is_complex() for template in self.templates):
            return Flow([_magnitudes(tensor) for tensor in self.tensors()]).norms(ord)
        norms = None if self._is_empty else elementwise.dry_run_norms(self.program, ord)
        if norms is None:
            if not self._is_empty:
                self.tensors()
            norms = elementwise.norms(self.program[0].buffers[0], ord)
        return norms if self._ordinary else shards.across_ranks(norms, self.templates, ord)

    def for_reading(self) -> "Flow":
        """A flow of the same values, whose norms can be taken with no effect on the bits of this one's results.

        Where no kernel has a dry run, a norm runs the program, which rounds 16-bit values and ends `is_untouched`.
        """
        if self._is_empty or any(OPERATIONS[op.name].writes for op in self.program):
            return self  # An optimizer's step must run only once, and its flow does not round.
        other = copy.copy(self)
        other.program, other._widen = [op._replace(report=None) for op in self.program], True
        return other

    def unit_norms(self) -> Tensor | None:
        """The 2-norms of all slices along dimension 0, in one vector. None unless a kernel takes them together."""
        return elementwise.dry_run_unit_norms(self.program) if self._ordinary else None

    def tensors(self) -> list[Tensor]:
        """Runs the program. If it is empty, these are the tensors that came in."""
        sources = self.program[0].buffers[0]
        dtypes = [working_dtype(source.dtype) if self._widen else source.dtype for source in sources]
        if self._is_empty and not (self._widen and any(source.itemsize < 4 for source in sources)):
            return self.templates
        values = elementwise.evaluate(self.program, dtypes)
        self.program = [Op("load", (values,))]
        if not self._ordinary:
            values = [storage.from_values(*pair) for pair in zip(self.templates, values, strict=True)]
        self.templates = values
        return values

    def results(self) -> list[Tensor]:
        """The results, laid out as the tensors that came in."""
        results = self.tensors()
        for one in self.recorded:
            results = [result * one for result in results]
        return [
            result if original.layout is torch.strided else storage.in_layout_of(original, result)
            for original, result in zip(self._originals, results, strict=True)
        ]

    def finish(self, op: Op) -> None:
        """Runs the program, ending with an operation that writes the results somewhere."""
        elementwise.run([*self.program, op])

    def write_back(self, assign: Callable[[int, Tensor], None], others: list[Tensor]) -> None:
        """Writes the results into the tensors that came in, as DDP's buckets need.

        One that cannot be written to, or that shares memory with another or with `others`, is replaced by
        `assign(position, result)`.
        """
        tensors = self._originals
        if self.is_untouched:
            # Keep the all-reduce of a `Partial` DTensor, or the optimizer would do it again.
            for i, summed in enumerate(() if self.templates is tensors else self.templates):
                if shards.is_pending_sum(tensors[i]):
                    assign(i, summed)
            return
        # With grad enabled the results carry a graph, so all the tensors are replaced.
        replaced = range(len(tensors)) if torch.is_grad_enabled() else storage.overlapping(tensors + others)
        if not replaced and storage.all_ordinary(tensors):
            return self.finish(Op("store", (tensors,)))
        writable = [storage.is_writable(tensor) and i not in replaced for i, tensor in enumerate(tensors)]
        if all(writable):
            return self.finish(Op("store", ([storage.values(tensor) for tensor in tensors],)))
        for i, result in enumerate(self.results()):
            tensors[i].copy_(result) if writable[i] else assign(i, result)


def _magnitudes(tensor: Tensor) -> Tensor:
    return tensor.to(widest_dtype(tensor.device).to_complex()).abs() if tensor.is_complex() else tensor
