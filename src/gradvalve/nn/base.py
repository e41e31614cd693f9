"""What the recurrent layers and cells have in common."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.amp import autocast_is_on
from gradvalve._torch.operators import is_traced
from gradvalve._torch.tensors import (
    are_plain,
    derivatives_are_transformed,
    dispatch_mode_active,
    transforms_active,
)
from gradvalve.engine import scaling
from gradvalve.engine.rule import RuleLike, check_rules
from gradvalve.engine.shards import is_sharded
from gradvalve.kernels.recurrent import Operands, Scan, State, Weights
from gradvalve.kernels.stepwise import recurrent as stepwise
from gradvalve.kernels.table import CELLS
from gradvalve.nn.direction import Direction, FusedDirection, fast_kernel
from gradvalve.nn.operators import run_as_operator
from gradvalve.nn.options import OPTIONS, RuleOptions


class WithRules:
    """Adds the rule options to a torch.nn recurrent layer or cell, before which it stands among the bases."""

    gate_grad: RuleLike | None
    state_grad: RuleLike | None
    peephole: bool = False
    _rule_options: RuleOptions
    # Under autocast, PyTorch's result has the lower precision, or else the wider of that and the state's.
    _keeps_state_precision: ClassVar[bool] = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            self._set_options(RuleOptions(**{**self._rule_options.given, name: value}))
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # 0.1.0 had the options under another name.
        super().__setstate__({"_rule_options" if k == "_valves" else k: v for k, v in state.items()})  # type: ignore[misc]
        self._set_options(self._rule_options)

    def _set_options(self, options: RuleOptions) -> None:
        features.RECURRENT.require()
        vars(self).update(options.given, _rule_options=options)

    def extra_repr(self) -> str:
        options = {**self._rule_options.given, "peephole": self.peephole}
        given = [f"{name}={x!r}" for name, x in options.items() if x is not None and x is not False]
        return ", ".join([super().extra_repr(), *given])  # type: ignore[misc]

    def _is_plain(self) -> bool:
        """Whether torch.nn's own code would do the same."""
        return not (self.peephole or self._rule_options.has_rules or self._rule_options.recorder is not None)

    def _suits_pytorch(self, input: Tensor) -> bool:
        """Whether torch.nn's forward pass is as good as ours. On a CPU, ours is more accurate in 16 bits."""
        if self.peephole or is_traced(input) or derivatives_are_transformed():
            return False
        return not (input.is_cpu and input.dtype.itemsize < 4)

    def _is_inference(self, input: Tensor, hx: Any) -> bool:
        """Whether no backward pass can follow, in which rules would act."""
        if torch.is_grad_enabled():
            given = input, *(hx if isinstance(hx, (tuple, list)) else (hx,))
            # Parameters first, since reading a weight runs its parametrization. A weight may also be a plain tensor.
            tensors = itertools.chain(given, self.parameters(), self._weights_in_use())  # type: ignore[attr-defined]
            if any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
                return False
        scaling.declared()  # This may be the first pass of a reentrant checkpoint, which has to remember it.
        return True

    def _weights_in_use(self) -> Iterator[Tensor | None]:
        raise NotImplementedError

    def _run_direction(self, scan: Scan, operands: Operands, row: int = 0) -> list[Tensor]:
        """The output and the last state, in float32 or wider. `row` is the direction's position in `h_n`."""
        # In 16 bits a recurrence would pile up rounding errors.
        operands = [x if x is None or x.dtype.itemsize >= 4 else x.float() for x in operands]
        options, scale = self._rule_options, scaling.declared()
        if is_traced(operands[0]):
            return run_as_operator(scan, operands, options, row, scale)
        direction = Direction(scan, options.gate_rules, options.state_rules, scale, options.recorder, row)
        if options.recorder is not None and transforms_active():
            raise RuntimeError("A recurrent layer cannot record under torch.func. Set its record to False.")
        if derivatives_are_transformed() or not (kernel := fast_kernel(operands)):
            return direction.reference(operands)
        if scan.reset is not None and not are_plain([scan.reset]):
            return direction.reference(operands)
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
        if training:
            if not direction.can_fuse():
                return direction.reference(operands)
            check_rules(direction.rules, [])
        if dispatch_mode_active() and kernel is not stepwise:
            # Not the reference: a checkpoint that is replayed under a mode must save what it saved before.
            return run_as_operator(scan, operands, options, row, scale)
        if training:
            return list(FusedDirection.apply(direction, *operands))
        return direction.native(operands, save=False)[0]

    def _cast(self, results: list[Tensor], input: Tensor, state: State) -> list[Tensor]:
        """The results, in the dtype that torch.nn gives for this input and first state."""
        if (dtype := input.dtype) != torch.float64 and autocast_is_on(input):
            dtype = torch.get_autocast_dtype(input.device.type)
            dtype = torch.promote_types(dtype, state[-1].dtype) if self._keeps_state_precision else dtype
        if dtype == torch.float16 and scaling.declared() is None and not is_traced(results):
            for result in results:
                if result.requires_grad and self._rule_options.has_rules:
                    result.register_hook(lambda _: scaling.warn_of_undeclared_float16())
        return [result if result.dtype == dtype else result.to(dtype) for result in results]


def agree(weight: Tensor, tensors: tuple[Tensor, ...]) -> bool:
    """Whether the tensors have the weight's device and dtype, or one that autocast would reconcile."""
    for tensor in tensors:
        if tensor.device != weight.device:
            return False
        mixable = tensor.is_floating_point() and torch.float64 not in (tensor.dtype, weight.dtype)
        if tensor.dtype != weight.dtype and not (mixable and autocast_is_on(tensor)):
            return False
    return True


def refuse_shards(input: Tensor, weights: Weights) -> None:
    if is_sharded(input) or is_sharded(weights.ih):
        raise TypeError(
            "A recurrent layer cannot run on DTensors. "
            "Pass it x.full_tensor(), and leave it out of the tensor-parallel plan."
        )


def initial_state(input: Tensor, hx: Any, shapes: list[tuple[Any, ...]]) -> State | None:
    """`hx` as a tuple, or zeros. None if it does not have these shapes."""
    if hx is None:
        zeros = input.new_zeros(shapes[0])
        return tuple(zeros if shape == shapes[0] else input.new_zeros(shape) for shape in shapes)
    state = (hx,) if len(shapes) == 1 else hx
    if not isinstance(state, (tuple, list)) or len(state) != len(shapes):
        return None
    for part, shape in zip(state, shapes, strict=True):
        if not isinstance(part, Tensor) or part.shape != shape:
            return None
    return tuple(state)


def mismatch(module: torch.nn.Module) -> RuntimeError:
    return RuntimeError(
        f"The input and the state do not fit this {type(module).__name__}. They need the dtype and the device of "
        "its weights, one batch size, and at least one timestep; an LSTM's state is a pair (h, c)."
    )


def new_peepholes(weight_ih: Any) -> torch.nn.Parameter:
    hidden = len(weight_ih) // CELLS["LSTM"].gates
    return torch.nn.Parameter(weight_ih.new_empty(3, hidden).uniform_(-(hidden**-0.5), hidden**-0.5))
