"""Masks through interpolation and `grid_sample`, whose results are weighted sums of a few neighbours.

A weight that the sizes or a constant grid make exactly zero is a mask, like any other constant zero factor.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gradvalve._torch.backward import Signature
from gradvalve.masks.call import AtenCall, mask_rule
from gradvalve.masks.ops.fused import random_like
from gradvalve.masks.ops.movement import probe
from gradvalve.masks.usage import NOWHERE, Used, along, both, either, indicator, is_number, keep, simplify

_INTERPOLATIONS = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
_INTERPOLATIONS += " _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
# The values of `interpolation_mode` and of `padding_mode`.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_GRID_SAMPLE = Signature(torch.ops.aten.grid_sampler_2d_backward.default)


def _with_nonzero_weight(call: AtenCall, run: Callable[[Tensor], Tensor], *, is_cubic: bool) -> Used:
    """The results of the linear map `run` that a used element of the first operand reaches with some weight."""
    gradient, used = call[0], call.term(call[0])
    ones = indicator(used, gradient, torch.promote_types(gradient.dtype, torch.float32))
    if not is_cubic:
        return simplify(run(ones) != 0)
    if call.context.is_traced:
        return run(probe(used, gradient)) != 0
    # Cubic weights have both signs and may cancel on equal values, but not on two sets of random ones.
    first, second = (run(ones * random_like(ones, seed)) != 0 for seed in (0, 1))
    return simplify(first | second)


@mask_rule(_INTERPOLATIONS, multiplies=True)
@mask_rule(" ".join(f"{name}_backward" for name in _INTERPOLATIONS.split()), multiplies=True)
def _interpolation(call: AtenCall) -> Used:
    name = call.signature.names[0]
    return _with_nonzero_weight(call, lambda x: call.rerun({name: x}), is_cubic="bicubic" in call.name)


def _sampled_points(call: AtenCall) -> Used:
    """The points of the grid at which some channel is used, as (batch, *position, 1)."""
    used = along(call.term(call[0]), [1])
    return None if used is None else used.movedim(1, -1)


def _sampled_pixels(call: AtenCall) -> Used:
    grid, mode = keep(call["grid"], _sampled_points(call)), call["interpolation_mode"]

    def run(grid: Tensor, gradient: Tensor) -> Tensor:
        return call.rerun({"grid": grid, "grad_output": gradient, "output_mask": [True, False]})[0]

    def weighted(grid: Tensor) -> Used:
        return _with_nonzero_weight(call, functools.partial(run, grid), is_cubic=mode == _BICUBIC)

    is_precise = grid.itemsize > 2  # In 16 bits a small weight may underflow.
    if is_precise and call.is_fixed(call["grid"]):
        return weighted(grid)
    read = simplify(run(grid, probe(call.term(call[0]), call[0])) != 0)
    if not is_precise or call.context.is_traced or mode != _BILINEAR or call["padding_mode"] == _ZEROS:
        return read
    # The grid is a variable, so a zero weight is a mask only if it stays zero nearby, as it does beyond the border.
    step = _rounding(grid).nan_to_num(0, 0)
    return both(read, functools.reduce(either, map(weighted, (grid - step, grid, grid + step))))


def _rounding(grid: Tensor) -> Tensor:
    """More than the error with which the kernel turns a coordinate into a pixel's position."""
    return 16 * torch.finfo(grid.dtype).eps * (1 + grid.abs())


def _sloped_coordinates(call: AtenCall) -> Used:
    """The coordinates of the grid that a sample changes with: all but those far enough outside the image."""
    grid, mode, padding = call["grid"], call["interpolation_mode"], call["padding_mode"]
    if mode == _NEAREST:
        return NOWHERE
    # How many pixels beyond the centre of the last one the sample still changes.
    reach = (mode == _BICUBIC) + (padding == _ZEROS)
    from_centre = ((grid + 1) % 4 - 2).abs() - 1 if padding == _REFLECTION else grid
    from_centre = from_centre.abs() - _rounding(grid)
    outside, pinned = [], []
    for offset, size in zip(from_centre.unbind(-1), reversed(call["input"].shape[2:]), strict=True):
        outside.append(offset * (size - 1 if call["align_corners"] else size) > size - 1 + 2 * reach)
        is_pinned = is_number(size, 1) and (call["align_corners"] or padding != _ZEROS)
        pinned.append(torch.full_like(offset, is_pinned, dtype=torch.bool))
    beyond = torch.stack(outside, -1)
    flat = torch.stack(pinned, -1) | (beyond.any(-1, keepdim=True) if padding == _ZEROS else beyond)
    return simplify(~(flat & grid.isfinite().all(-1, keepdim=True)))


def _clear_grid_sample(call: AtenCall) -> dict[str, Tensor]:
    if call.term(call[0]) is None:
        return {}
    cleared = {"grid": keep(call["grid"], _sampled_points(call))}
    if not call.is_fixed(call["grid"]):  # Only the grid's gradient reads the image.
        cleared["input"] = keep(call["input"], _sampled_pixels(call))
    return cleared


@mask_rule("grid_sampler_2d_backward grid_sampler_3d_backward", clear=_clear_grid_sample)
def _grid_sample(call: AtenCall) -> list[Used]:
    pixels = _sampled_pixels(call) if call["output_mask"][0] else None
    return [pixels, both(_sampled_points(call), _sloped_coordinates(call))]


def _as_grid_sample(call: AtenCall) -> AtenCall:
    """PyTorch leaves only this one combination of options to cuDNN."""
    operands = call["grad_output"], call["self"], call["grid"]
    return call.as_call_of(_GRID_SAMPLE, *operands, _BILINEAR, _ZEROS, True, [True, True])


def _clear_cudnn_grid_sample(call: AtenCall) -> dict[str, Tensor]:
    cleared = _clear_grid_sample(_as_grid_sample(call))
    return {"self" if name == "input" else name: operand for name, operand in cleared.items()}


@mask_rule("cudnn_grid_sampler_backward", clear=_clear_cudnn_grid_sample)
def _cudnn_grid_sample(call: AtenCall) -> list[Used]:
    return _grid_sample(_as_grid_sample(call))
