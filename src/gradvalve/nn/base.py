"""What the recurrent layers and cells have in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import scaling
from gradvalve._torch import features
from gradvalve._torch.operators import is_traced
from gradvalve._torch.tensors import derivatives_are_transformed
from gradvalve.kernels.autocast import autocast_is_on
from gradvalve.kernels.program import working_dtype
from gradvalve.kernels.recurrent import GATES, State, Weights
from gradvalve.nn.valves import OPTIONS, Valves
from gradvalve.rules.shards import is_sharded
from gradvalve.runner import RuleLike


class Valved:
    """Comes before a torch.nn recurrent layer or cell among the bases."""

    gate_grad: RuleLike | None
    state_grad: RuleLike | None
    peephole: bool = False
    _valves: Valves
    # Under autocast, PyTorch's result has the lower precision, or else the wider of that and the state's.
    _keeps_state_precision: ClassVar[bool] = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS:
            self._set_valves(Valves(**{**self._valves.options, name: value}))
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        self._set_valves(self._valves)

    def _set_valves(self, valves: Valves) -> None:
        features.RECURRENT.require()
        vars(self).update(valves.options, _valves=valves)

    def extra_repr(self) -> str:
        options = {**self._valves.options, "peephole": self.peephole}
        given = [
            f"{name}={value!r}" for name, value in options.items() if value is not None and value is not False
        ]
        return ", ".join([super().extra_repr(), *given])  # type: ignore[misc]

    def _is_plain(self) -> bool:
        """Whether torch.nn's own code would do the same."""
        return not (self.peephole or self._valves.has_rules or self._valves.recorder is not None)

    def _is_plain_inference(self, input: Tensor) -> bool:
        """Whether torch.nn's code may take a single step, for which packing the weights would not pay."""
        if (
            self.peephole
            or torch.is_grad_enabled()
            or is_traced(input)
            or derivatives_are_transformed()
            or autocast_is_on(input)
            or input.dtype.itemsize < 4
        ):
            return False
        scaling.declared()  # This may be the first pass of a reentrant checkpoint, which has to remember it.
        return True

    def _result_dtype(self, input: Tensor, state: tuple[Tensor, ...]) -> torch.dtype:
        if input.dtype == torch.float64 or not autocast_is_on(input):
            return input.dtype
        lower = torch.get_autocast_dtype(input.device.type)
        return torch.promote_types(lower, state[-1].dtype) if self._keeps_state_precision else lower

    def _narrowed(self, results: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        if dtype == torch.float16 and scaling.declared() is None and not is_traced(results):
            for result in results:
                if result.requires_grad and self._valves.has_rules:
                    result.register_hook(lambda _: scaling.warn_of_undeclared_float16())
        return [result if result.dtype == dtype else result.to(dtype) for result in results]


def widened(tensor: Any) -> Any:
    """16-bit values are worked on in float32: a recurrence would pile up their rounding errors."""
    return tensor if tensor is None or tensor.dtype.itemsize >= 4 else tensor.to(working_dtype(tensor.dtype))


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
    hidden = len(weight_ih) // GATES["LSTM"]
    return torch.nn.Parameter(weight_ih.new_empty(3, hidden).uniform_(-(hidden**-0.5), hidden**-0.5))
