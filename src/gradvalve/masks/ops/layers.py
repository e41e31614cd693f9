"""Masks through the kernels of common layers, which work row by row or channel by channel.

So the mask is nearly free, and a repair is one more run, with the unused rows set to zero.
"""

from typing import Any

import torch
from torch import Tensor

from gradvalve.masks import usage
from gradvalve.masks.call import AtenCall, mask_rule
from gradvalve.masks.ops import fused
from gradvalve.masks.usage import (
    Used,
    along,
    both,
    either,
    has_nonfinite,
    indicator,
    is_number,
    keep,
    simplify,
    varies,
)


def _clear_softmax(call: AtenCall) -> dict[str, Tensor]:
    if (may_ignore := call.context.may_ignore_zero_weights()) is None:
        return {}
    return {"grad_output": keep(call[0], either(call["output"].bool(), ~may_ignore))}


@mask_rule("_softmax_backward_data", clear=_clear_softmax, repairs_unmasked=True)
def _softmax(call: AtenCall) -> Used:
    rows = along(call.term(call[0]), [call["dim"]])
    return both(rows, simplify(call["output"].bool())) if call.cancels else rows


@mask_rule("_log_softmax_backward_data", multiplies=True)
def _log_softmax(call: AtenCall) -> Used:
    used, output = call.term(call[0]), call["output"]
    rows = along(used, [call["dim"]])
    if not call.cancels or used is None or (not call.context.is_traced and output.amin() > -torch.inf):
        return rows
    finite = simplify(output != -torch.inf)
    return both(rows, either(used, finite))


def _normalised_dims(call: AtenCall) -> range:
    return range(call["input"].ndim - len(call["normalized_shape"]), call["input"].ndim)


def _clear_layer_norm(call: AtenCall) -> dict[str, Tensor]:
    rows = along(call.term(call[0]), _normalised_dims(call))
    names = [name for name in ("input", "mean", "rstd") if call[name] is not None and rows is not None]
    return {name: keep(call[name], rows) for name in names} | _clear_weight(call, _layer_norm(call)[1])


def _clear_weight(call: AtenCall, features: Used) -> dict[str, Tensor]:
    """A norm's weight multiplies the gradient before the features are summed."""
    if call["weight"] is None or features is None or is_number(features.numel(), 1):
        return {}
    return {"weight": keep(call["weight"], features)}


def _recompute_layer_norm(call: AtenCall, results: list[Any]) -> list[Any]:
    if cleared := _clear_layer_norm(call):
        # Ask only for the non-finite results: the input's gradient is most of the kernel's work.
        wanted = [has_nonfinite([result]) for result in results]
        again = call.rerun(cleared | {"output_mask": wanted})
        results = [new if redone else old for old, new, redone in zip(results, again, wanted, strict=True)]
    return fused.recompute(call, results) if has_nonfinite(results) else results


@mask_rule(
    "native_layer_norm_backward _fused_rms_norm_backward",
    clear=_clear_layer_norm,
    recompute=_recompute_layer_norm,
)
def _layer_norm(call: AtenCall) -> list[Used]:
    used, dims = call.term(call[0]), _normalised_dims(call)
    features = along(used, range(dims.start))
    if features is not None:
        features = features.reshape(features.shape[dims.start :])
    return [along(used, dims), features, features][: len(call["output_mask"])]


def _uses_batch_statistics(call: AtenCall) -> bool:
    """PyTorch calls the kernels of cuDNN and MIOpen, which have no such argument, only in training."""
    return call["train"] is not False and call["update"] is not False


def _clear_batch_norm(call: AtenCall) -> dict[str, Tensor]:
    """In training a channel is used as a whole, and channels do not mix."""
    used = None if _uses_batch_statistics(call) else call.term(call[0])
    return {} if used is None else {"input": keep(call["input"], used)}


@mask_rule("cudnn_batch_norm_backward miopen_batch_norm_backward", multiplies=True)
@mask_rule("native_batch_norm_backward batch_norm_backward", clear=_clear_batch_norm)
def _batch_norm(call: AtenCall) -> list[Used]:
    gradient = call[0] if call["grad_output"] is None else call["grad_output"]
    used = call.term(gradient)
    channels = along(used, [dim for dim in range(gradient.ndim) if dim != 1])
    flat = None if channels is None else channels.flatten()
    return [channels if _uses_batch_statistics(call) else used, flat, flat]


def _groups(call: AtenCall) -> Used:
    """The used groups of each sample, as (sample, group)."""
    used = along(call.term(call[0]), range(2, call[0].ndim))
    if used is None:
        return None
    used = used.reshape(used.shape[:2])
    return simplify(used.unflatten(1, (call["group"], -1)).any(2)) if varies(used, 1) else used


def _clear_group_norm(call: AtenCall) -> dict[str, Tensor]:
    groups = _groups(call)
    statistics = {name: keep(call[name], groups) for name in ("mean", "rstd")}
    inputs, channels, _ = _group_norm(call)
    return statistics | {"input": keep(call["input"], inputs)} | _clear_weight(call, channels)


def _recompute_group_norm(call: AtenCall, results: list[Any]) -> list[Any]:
    if call.term(call[0]) is not None:
        results = list(call.rerun(_clear_group_norm(call)))
    return fused.recompute(call, results) if has_nonfinite(results) else results


@mask_rule("native_group_norm_backward", clear=_clear_group_norm, recompute=_recompute_group_norm)
def _group_norm(call: AtenCall) -> list[Used]:
    inputs, positions = _groups(call), range(2, call[0].ndim)
    if inputs is not None:
        inputs = inputs.repeat_interleave(call["C"] // call["group"], 1) if varies(inputs, 1) else inputs
        inputs = inputs.reshape(*inputs.shape, *(1 for _ in positions))
    channels = along(call.term(call[0]), [0, *positions])
    flat = None if channels is None else channels.flatten()
    return [inputs, flat, flat]


def _clear_distances(call: AtenCall) -> dict[str, Tensor]:
    used = call.term(call[0])
    if call.name == "_pdist_backward":
        return {"self": keep(call[1], _distances(call)), "pdist": keep(call["pdist"], used)}
    others = along(used, [-2])
    cleared = {"x1": keep(call["x1"], _distances(call)), "cdist": keep(call["cdist"], used).contiguous()}
    return cleared | {"x2": keep(call["x2"], None if others is None else others.mT)}


@mask_rule("_cdist_backward _pdist_backward", clear=_clear_distances)
def _distances(call: AtenCall) -> Used:
    """These kernels give zero at a distance of zero, which is a choice of subgradient and not a mask."""
    used, points = call.term(call[0]), call[1]
    if call["p"] == 0:  # It counts the coordinates that differ.
        return usage.NOWHERE
    if call["p"] == torch.inf:  # Only the largest difference of each pair is used.
        call.context.has_coarse_mask = True
    if used is None or call.name == "_cdist_backward":
        return along(used, [-1])
    count = points.shape[0]
    pairs = torch.triu_indices(count, count, 1, device=points.device)
    uses = indicator(used, call[0], torch.int32).repeat(2)
    return uses.new_zeros(count).index_add(0, pairs.flatten(), uses)[:, None] > 0
