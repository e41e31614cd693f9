"""Checks the `reset` of a recurrent layer against its input, and lays it out as the kernels take it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradvalve._torch.operators import is_traced
from gradvalve._torch.tensors import has_values
from gradvalve.engine.shards import is_sharded

_PACK_IT = (
    "Pack it as the input was, with the same lengths and options: "
    "reset=pack_padded_sequence(reset, lengths, ...)."
)


def reset_rows(reset: Any, input: Any, batch_first: bool) -> Tensor:
    """A flag for each row of the input in packed order. A copy, so that `reset` may be refilled before backward."""
    check_reset(reset, input, batch_first)
    if isinstance(reset, PackedSequence):
        reset = reset.data
    elif batch_first and reset.dim() == 2:
        reset = reset.transpose(0, 1)
    return reset.clone(memory_format=torch.contiguous_format).flatten()


def check_reset(reset: Any, input: Any, batch_first: bool) -> None:
    """Raises unless `reset` fits `input`, which is known to fit the layer."""
    packed = isinstance(input, PackedSequence)
    if packed and not isinstance(reset, PackedSequence):
        raise TypeError(f"The input is a PackedSequence, but reset is a {type(reset).__name__}. {_PACK_IT}")
    if not packed and isinstance(reset, PackedSequence):
        raise TypeError(
            f"reset is a PackedSequence, but the input is a tensor of shape {tuple(input.shape)}. "
            "Pack both or neither."
        )
    flags, data = (reset.data, input.data) if packed else (reset, input)
    if not isinstance(flags, Tensor):
        raise TypeError(
            f"reset must be a tensor of booleans of shape {tuple(data.shape[:-1])}, not {type(reset).__name__}. "
            "Write reset=torch.as_tensor(reset, dtype=torch.bool, device=input.device)."
        )
    if is_sharded(flags) or flags.layout != torch.strided:
        kind, fix = ("a DTensor", "full_tensor") if is_sharded(flags) else (str(flags.layout), "to_dense")
        raise TypeError(f"reset is {kind}, but must be an ordinary tensor. Write reset=reset.{fix}().")
    if flags.dtype != torch.bool:
        fix = "reset.to(torch.bool)" if packed else "reset.bool()"
        raise TypeError(
            f"reset has dtype {flags.dtype}, but must have torch.bool. "
            f"If it is nonzero at the first step of each episode, write reset={fix}."
        )
    if flags.device != data.device:
        raise ValueError(
            f"reset is on {flags.device}, but the input is on {data.device}. "
            f"Write reset=reset.to('{data.device}')."
        )
    if packed:
        _check_packing(reset, input)
    elif flags.shape != data.shape[:-1]:
        raise _wrong_shape(tuple(flags.shape), tuple(data.shape), batch_first)


def _wrong_shape(found: tuple[int, ...], input: tuple[int, ...], batch_first: bool) -> ValueError:
    wanted = input[:-1]
    layout = "(time,)" if len(wanted) == 1 else "(batch, time)" if batch_first else "(time, batch)"
    if found == wanted[::-1]:
        fix = "Write reset=reset.T."
    elif [size for size in found if size != 1] == [size for size in wanted if size != 1]:
        fix = f"Write reset=reset.reshape{wanted}."
    else:
        fix = f"Start from torch.zeros({wanted}, dtype=torch.bool), and set the first step of each episode."
    return ValueError(
        f"reset has shape {found}, but an input of shape {input} needs {wanted}, that is {layout}. {fix}"
    )


def _check_packing(reset: PackedSequence, input: PackedSequence) -> None:
    if reset.data.shape != input.data.shape[:1]:
        raise ValueError(
            f"reset.data has shape {tuple(reset.data.shape)}, but the input needs {tuple(input.data.shape[:1])}: "
            f"one flag for each of its rows, with no feature dimension. {_PACK_IT}"
        )
    _check_same("batch_sizes", reset.batch_sizes, input.batch_sizes)
    _check_same("sorted_indices", reset.sorted_indices, input.sorted_indices)


def _check_same(name: str, of_reset: Tensor | None, of_input: Tensor | None) -> None:
    """Values are compared only on a CPU and outside a graph, so that the host never waits for a device."""
    if of_reset is None or of_input is None:
        same = of_reset is None and of_input is None
    elif is_traced(of_input) or not all(x.is_cpu and has_values(x) for x in (of_reset, of_input)):
        same = of_reset.shape == of_input.shape
    else:
        same = torch.equal(of_reset, of_input)
    if not same:
        raise ValueError(f"reset has {name}={of_reset}, but the input has {name}={of_input}. {_PACK_IT}")
