"""Masks through operations that move and add up elements, and multiply by nothing that could be infinite."""

import math
from typing import Any

import torch
from torch import Tensor

from gradvalve.masks.call import Call, Handler, UnsupportedError, as_list, handles, is_floating
from gradvalve.masks.usage import NOWHERE, Used, along, indicator, reshape, shrink, simplify


def _view(call: Call) -> Used | list[Used]:
    used = call.term(call[0])
    if used is None or used.numel() == 1:
        return None if used is None else used.reshape(())
    if call.signature.functional is None:
        raise UnsupportedError
    return [
        shrink(view) for view in as_list(call.rerun({call.signature.names[0]: used.expand(call[0].shape)}))
    ]


@handles("view _unsafe_view _reshape_alias")
def _reshape(call: Call) -> Used:
    used, shape = call.term(call[0]), call[1]
    if used is None or isinstance(shape, torch.dtype):
        return None
    if -1 in shape:
        shape = [call[0].numel() // -math.prod(shape) if size == -1 else size for size in shape]
    return reshape(used, call[0].shape, shape)


@handles("as_strided")
def _as_strided(call: Call) -> Used:
    source, used = call[0], call.term(call[0])
    if used is None or any(
        size > 1 and not step for size, step in zip(used.shape, source.stride(), strict=True)
    ):
        return None
    memory = used.new_ones(source.untyped_storage().nbytes() // source.element_size())
    own = memory.as_strided(source.shape, source.stride(), source.storage_offset())
    shrink(own).copy_(used)
    offset = source.storage_offset() if call[3] is None else call[3]
    return simplify(memory.as_strided(call[1], call[2], offset))


@handles("view_as_real")
def _view_as_real(call: Call) -> Used:
    used = call.term(call[0])
    return None if used is None else used.unsqueeze(-1)


@handles("view_as_complex")
def _view_as_complex(call: Call) -> Used:
    used = along(call.term(call[0]), [-1])
    return None if used is None else used.squeeze(-1)


@handles("sum mean")
def _reduction(call: Call) -> Used:
    source = call[0]
    dims = [dim % max(source.ndim, 1) for dim in call["dim"] or range(source.ndim)]
    used = along(call.term(source), dims)
    return used if used is None or call["keepdim"] or used.ndim == 0 else used.squeeze(dims)


@handles("_fft_c2c _fft_r2c _fft_c2r")
def _fourier(call: Call) -> Used:
    return along(call.term(call[0]), call["dim"])


@handles("nll_loss_backward nll_loss2d_backward", multiplies=True)
def _negative_log_likelihood(call: Call) -> Used:
    gradient, weight = call[0], call["weight"]
    ones = {"grad_output": indicator(call.term(gradient), gradient)}
    ones["total_weight"] = torch.ones_like(call["total_weight"])
    if weight is not None:
        ones["weight"] = indicator(call.factor(weight), weight)
    return call.rerun(ones).bool()


@handles("cat stack flip roll rot90 repeat tril triu trace cumsum diag_embed constant_pad_nd block_diag")
@handles("index _unsafe_index index_select gather take masked_select embedding unfold_backward im2col col2im")
@handles("index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill put masked_scatter")
@handles("scatter scatter_add slice_scatter select_scatter diagonal_scatter as_strided_scatter")
@handles("slice_backward select_backward diagonal_backward masked_scatter_backward embedding_dense_backward")
@handles("pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d max_unpool3d")
@handles("_unsafe_masked_index _unsafe_masked_index_put_accumulate unsafe_split unsafe_split_with_sizes")
@handles("avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
@handles("reflection_pad1d reflection_pad2d reflection_pad3d")
@handles("replication_pad1d replication_pad2d replication_pad3d")
@handles("upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d")
@handles("upsample_bicubic2d upsample_trilinear3d")
def _probed(call: Call) -> Used | list[Used]:
    """Runs the operation on NaN for each used element and zero for each unused one."""
    if call["reduce"] is not None or call.signature.functional is None:
        raise UnsupportedError
    probes: dict[str, Any] = {}
    for name in call.signature.names:
        operand = call[name]
        for item in as_list(operand):
            if isinstance(item, Tensor) and not is_floating(item) and not call.is_fixed(item):
                raise UnsupportedError
        if name in call.signature.outs or (name == "self" and "backward" in call.name):
            continue
        if is_floating(operand):
            probes[name] = probe(call.term(operand), operand)
        elif isinstance(operand, (list, tuple)) and any(map(is_floating, operand)):
            probes[name] = [probe(call.term(item), item) for item in operand]
    return [simplify(result.bool()) for result in as_list(call.rerun(probes))]


def probe(used: Used, tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or not is_floating(tensor):
        raise UnsupportedError
    if used is None or used is NOWHERE:
        return tensor.new_full(tensor.shape, torch.nan if used is None else 0)
    values = torch.where(used, torch.nan, 0.0).to(tensor.device, tensor.dtype)
    return values.expand(tensor.shape).contiguous()


VIEW = Handler(_view)
PROBED = Handler(_probed)
