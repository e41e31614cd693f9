"""Masks through PyTorch's recurrent kernels: the fused cells of a GPU, and the whole layers of each library."""

from typing import Any

import torch
from torch import Tensor

from gradvalve.masks.call import AtenCall, UnsupportedError, flattened, mask_rule
from gradvalve.masks.usage import NOWHERE, Used, along, either, fit, indicator, keep, up_to_last, varies


def _side_by_side(masks: list[Used], state: Tensor) -> Used:
    """The mask of a cell's gates, from one for each gate that is shaped like the (batch, unit) state."""
    first = masks[0]
    if all(used is first for used in masks) and not varies(first, 1):
        return first
    return torch.cat([indicator(used, state, torch.bool) for used in masks], 1)


def _summed_over_batch(used: Used) -> Used:
    return None if (used := along(used, [0])) is None else used[0]


def _lstm_cell_masks(call: AtenCall) -> tuple[Used, Used, Used]:
    """Those of the new hidden state, the old cell state and the gates. Only the first needs the output gate."""
    hidden, cell = (call.term(call[name]) for name in ("grad_hy", "grad_cy"))
    units, hidden = either(hidden, cell), fit(hidden, call["cx"])
    return hidden, units, _side_by_side([units, units, units, hidden], call["cx"])


def _clear_lstm_cell(call: AtenCall) -> dict[str, Tensor]:
    masks = zip(("cy", "cx", "workspace"), _lstm_cell_masks(call), strict=True)
    return {name: keep(call[name], used) for name, used in masks if used is not None}


@mask_rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_lstm_cell_backward", clear=_clear_lstm_cell)
def _lstm_cell(call: AtenCall) -> list[Used]:
    _, units, gates = _lstm_cell_masks(call)
    bias = _summed_over_batch(gates)
    return [gates, units, bias] if call.name.endswith("impl") else [gates, gates, units, bias, bias]


def _clear_gru_cell(call: AtenCall) -> dict[str, Tensor]:
    """The workspace holds five values of each unit."""
    used = call.term(call[0])
    return {} if used is None else {"workspace": keep(call["workspace"], _side_by_side([used] * 5, call[0]))}


@mask_rule("_thnn_fused_gru_cell_backward", clear=_clear_gru_cell)
def _gru_cell(call: AtenCall) -> list[Used]:
    units = call.term(call[0])
    gates = _side_by_side([units] * 3, call[0])
    return [gates, gates, units, *[_summed_over_batch(gates)] * 2]


def _used_outputs(call: AtenCall) -> Used:
    return call.term(call["grad_y" if call.name == "lstm_mps_backward" else "grad_output"])


def _used_steps(call: AtenCall, *, time: int, is_reversed: bool = False) -> Used:
    """The steps that a used output or final state depends on in one direction, laid out like the input."""
    steps = along(_used_outputs(call), [-1])
    for name in ("grad_hy", "grad_cy"):
        if call[name] is not None:
            final = along(call.term(call[name]), [0, -1] if call[name].ndim == 3 else [-1])
            steps = either(steps, None if final is None else final.reshape(-1, 1).unsqueeze(time))
    if steps is None or steps is NOWHERE:
        return fit(steps, call["input"])
    if not is_reversed:
        return up_to_last(steps, time)
    backwards = up_to_last(steps.flip(time), time)
    return None if backwards is None else backwards.flip(time)


def _recompute_onednn(call: AtenCall, results: list[Any]) -> list[Any]:
    """oneDNN keeps its gates in a buffer of its own layout, so the forward pass is run again as well."""
    steps, *_, states = _onednn(call)
    if steps is None:
        return results
    cleared = {name: keep(call[name], states) for name in ("hx_", "cx_tmp")}
    cleared["input"] = keep(call["input"], steps)
    weights = [call[f"weight{i}"] for i in range(1, 5)]
    options = "reverse batch_sizes mode hidden_size num_layers has_biases bidirectional batch_first train"
    with torch.enable_grad():  # Without it no buffer is made.
        outputs = torch.ops.aten.mkldnn_rnn_layer(
            cleared["input"], *weights, cleared["hx_"], cleared["cx_tmp"], *(call[x] for x in options.split())
        )
    return list(call.rerun(cleared | dict(zip(("output", "hy_", "cy_", "workspace"), outputs, strict=True))))


@mask_rule("mkldnn_rnn_layer_backward", recompute=_recompute_onednn)
def _onednn(call: AtenCall) -> list[Used]:
    steps = _used_steps(call, time=0, is_reversed=call["reverse"])
    sequences = along(steps, [0])
    states = None if sequences is None else sequences[0]
    return [steps, None, None, None, None, states, states]


# Each with its forward operator, that one's arguments after the input, and the names of its results in the backward.
_OPTIONS = "num_layers batch_first dropout train bidirectional batch_sizes dropout_state"
_LAYERS = {
    "_cudnn_rnn_backward": (
        "_cudnn_rnn",
        f"weight weight_stride0 weight_buf hx cx mode hidden_size proj_size {_OPTIONS}",
        {"output": 0, "reserve": 3},
    ),
    "miopen_rnn_backward": (
        "miopen_rnn",
        f"weight weight_stride0 hx cx mode hidden_size {_OPTIONS}",
        {"output": 0, "reserve": 3},
    ),
    "lstm_mps_backward": (
        "_lstm_mps",
        "hx params has_biases num_layers dropout train bidirectional batch_first",
        {"z_state": 3, "cell_state_fwd": 4, "layersOutputs": 5},
    ),
}


def _recompute_layers(call: AtenCall, results: list[Any]) -> list[Any]:
    """These too keep their gates in a buffer, so the forward pass is run again. Its dropout could not be repeated."""
    steps, states, _ = _layers(call)
    if steps is None:
        return results
    if call["train"] and call["dropout"] and call["num_layers"] > 1:
        raise UnsupportedError
    cleared: dict[str, Any] = {"input": keep(call["input"], steps)}
    if isinstance(call["hx"], Tensor):
        cleared |= {name: keep(call[name], states) for name in ("hx", "cx") if call[name] is not None}
    else:
        cleared["hx"] = [keep(state, states) for state in call["hx"]]
    forward, names, buffers = _LAYERS[call.name]
    arguments = (cleared.get(name, call[name]) for name in ("input", *names.split()))
    outputs = getattr(torch.ops.aten, forward)(*arguments)
    return flattened(call.rerun(cleared | {name: outputs[position] for name, position in buffers.items()}))


def _note_lone_direction(call: AtenCall) -> None:
    """Both directions share a mask, so a NaN that only an unused one meets stays."""
    if (outputs := _used_outputs(call)) is not None and outputs.ndim and varies(outputs, -1):
        call.context.note_coarse_mask(outputs.unflatten(-1, (2, -1)).any(-1), [-1])
    for name in ("grad_hy", "grad_cy"):
        if (final := call.term(call[name])) is not None and final.ndim and varies(final, 0):
            call.context.note_coarse_mask(final.unflatten(0, (-1, 2)), [1])


def _note_unused_layers(call: AtenCall, time: int) -> None:
    """All layers share a mask too. Those above the highest used final state are unused, unless an output is used."""
    if (outputs := along(_used_outputs(call), [time, -1])) is None:
        return
    finals = [call.term(call[name]) for name in ("grad_hy", "grad_cy")]
    if (final := along(either(*finals), [-1])) is not None and final.ndim and varies(final, 0):
        call.context.note_coarse_mask(either(up_to_last(final, 0), outputs.reshape(1, -1, 1)), [0])


@mask_rule(" ".join(_LAYERS), recompute=_recompute_layers)
def _layers(call: AtenCall) -> list[Used]:
    """The masks of the input and the two states. The weights, which follow, count as used."""
    if call["batch_sizes"] or call.context.is_traced:
        raise UnsupportedError
    time = int(call["batch_first"])
    steps = _used_steps(call, time=time)
    sequences = along(steps, [time])
    if call["bidirectional"]:
        steps = sequences
        _note_lone_direction(call)
    _note_unused_layers(call, time)
    states = None if sequences is None else sequences.reshape(1, -1, 1)
    return [steps, states, states]
