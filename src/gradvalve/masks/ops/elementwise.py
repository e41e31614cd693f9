"""Masks through element-wise operations."""

import torch
from torch import Tensor

from gradvalve.masks.call import AtenCall, MaskRule, UnsupportedError, mask_rule
from gradvalve.masks.nodes import is_guarding_relu
from gradvalve.masks.usage import NOWHERE, Used, both, either, shrink, simplify, varies


@mask_rule("clone _to_copy neg conj_physical _conj_physical")
@mask_rule("abs sqrt sign sgn tanh sin asinh expm1 log1p nan_to_num round trunc relu deg2rad rad2deg")
def _keeping_zero(call: AtenCall) -> Used:
    return call.term(call[0])


@mask_rule("copy fill")
def _replacing(call: AtenCall) -> Used:
    return call.term(call[1])


@mask_rule("zero")
def _zero(call: AtenCall) -> Used:
    return NOWHERE


@mask_rule("add sub rsub complex")
def _sum(call: AtenCall) -> Used:
    return either(call.term(call[0]), call.term(call[1]))


@mask_rule("native_dropout_backward", multiplies=True)
def _dropout(call: AtenCall) -> Used:
    """Unlike `factor`, this does not read whether the mask drops anything, which it nearly always does."""
    return call.select(call[1], call.factor(call[0]), NOWHERE)


@mask_rule("mul", multiplies=True)
def _product(call: AtenCall) -> Used:
    used = both(call.factor(call[0]), call.factor(call[1]))
    if call.context.kind in ("Fmod", "Remainder") and call.carries_gradient(call[0]):
        # The factor is the rounded quotient. Where that is 0, the result does not depend on the divisor.
        return both(used, simplify(call[1] != 0)) if isinstance(call[1], Tensor) else used
    if not call.cancels or not call.carries_gradient(call[0]):
        return used
    if call.context.kind in ("Exp", "Exp2") and isinstance(call[1], Tensor):
        return both(used, simplify(call[1] != 0))
    return both(used, call.context.uncancelled)


@mask_rule("div", multiplies=True)
def _quotient(call: AtenCall) -> Used:
    used, divisor = call.factor(call[0]), call[1]
    if isinstance(divisor, Tensor) and divisor.is_floating_point() and call.is_fixed(divisor):
        used = both(used, simplify(~shrink(divisor).isinf()))
    return both(used, call.context.uncancelled) if call.cancels and call.carries_gradient(call[0]) else used


def _clear_fused_product(call: AtenCall) -> dict[str, Tensor]:
    if (used := _added_product(call)) is None:
        return {}
    return {"tensor1": torch.where(used, call[1], 0), "tensor2": torch.where(used, call[2], 1)}


def _added_product(call: AtenCall) -> Used:
    return both(call.factor(call[1]), call.factor(call[2]) if call.name == "addcmul" else None)


@mask_rule("addcmul addcdiv", clear=_clear_fused_product)
def _fused_product(call: AtenCall) -> Used:
    return either(call.term(call[0]), _added_product(call))


@mask_rule("where")
def _where(call: AtenCall) -> Used:
    return call.select(call[0], call.term(call[1]), call.term(call[2]))


@mask_rule("masked_fill")
def _masked_fill(call: AtenCall) -> Used:
    return call.select(call[1], call.term(call[2]), call.term(call[0]))


@mask_rule("clamp clamp_min clamp_max")
def _clamp(call: AtenCall) -> Used:
    """A zero stays zero where it lies within the bounds."""
    low, high = call["min"], call["max"]
    used = call.term(call[0])
    for keeps_zero in (low is None or low <= 0, high is None or high >= 0):
        if isinstance(keeps_zero, Tensor):
            used = either(used, ~keeps_zero)
        elif not keeps_zero:
            return None
    return used


@mask_rule("xlogy special_xlog1py", multiplies=True)
@mask_rule("elu_backward leaky_relu_backward softplus_backward log_sigmoid_backward", multiplies=True)
@mask_rule("mse_loss_backward huber_loss_backward smooth_l1_loss_backward", multiplies=True)
@mask_rule("soft_margin_loss_backward binary_cross_entropy_backward", multiplies=True)
@mask_rule("rrelu_with_noise_backward", multiplies=True)
def _derivative(call: AtenCall) -> Used:
    """The gradient times a slope."""
    weight = call["weight"] if call.name == "binary_cross_entropy_backward" else None
    return both(call.term(call[0]), None if weight is None else call.factor(weight))


@mask_rule("_prelu_kernel_backward", multiplies=True)
def _prelu(call: AtenCall) -> list[Used]:
    """The weight multiplies only the negative inputs. An input of exactly 0 counts as being on both sides."""
    used, x = call.term(call[0]), call[1]
    slopes = call.factor(call["weight"])
    inputs = used if slopes is None else both(used, either(~(x < 0), slopes))
    return [inputs, both(both(used, ~(x > 0)), call.factor(x))]


@mask_rule("logit_backward", multiplies=True)
def _logit(call: AtenCall) -> Used:
    """It is flat outside [eps, 1 − eps]. The kernel's own slope shows how it rounded those bounds."""
    used, x = call.term(call[0]), call[1]
    if call["eps"] is None:
        return used
    return both(used, simplify((call.rerun({"grad_output": torch.ones_like(x)}) != 0) | x.isnan()))


# Where each activation is flat. An input exactly at the boundary counts as used.
_FLAT = {
    "threshold_backward": lambda x, call: x < call[2],
    "hardtanh_backward": lambda x, call: (x < call[2]) | (x > call[3]),
    "hardshrink_backward": lambda x, call: x.abs() < call[2],
    "softshrink_backward": lambda x, call: x.abs() < call[2],
    "hardsigmoid_backward": lambda x, call: x.abs() > 3,
    "hardswish_backward": lambda x, call: x < -3,
}


@mask_rule(" ".join(_FLAT), multiplies=True)
def _partly_flat(call: AtenCall) -> Used:
    if call.name == "threshold_backward" and call[2] == 0 and call.context.kind in ("Relu", "CopySlices"):
        # relu saves only its result, in which an input of 0 looks like a negative one.
        if is_guarding_relu(call.context.node):
            return call.term(call[0])
        return both(call.term(call[0]), call[1].bool())
    return both(call.term(call[0]), ~_FLAT[call.name](call[1], call))


@mask_rule("glu_backward", multiplies=True)
def _glu(call: AtenCall) -> Used:
    used, dim = call.term(call[0]), call["dim"]
    return torch.cat([used, used], dim) if used is not None and varies(used, dim) else used


def _nonlinear(call: AtenCall) -> Used:
    """Of the other element-wise functions of a gradient, only a positive power is known to keep a zero."""
    if call.name == "pow" and not isinstance(call[1], Tensor) and call[1].real > 0:
        return call.term(call[0])
    raise UnsupportedError


DERIVATIVE = MaskRule(_derivative, multiplies=True)
NONLINEAR = MaskRule(_nonlinear)
