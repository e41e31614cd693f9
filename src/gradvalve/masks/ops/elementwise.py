"""Masks through element-wise operations."""

import torch
from torch import Tensor

from gradvalve.masks.call import Call, Handler, UnsupportedError, handles
from gradvalve.masks.usage import NOWHERE, Used, both, either, shrink, simplify


@handles("clone _to_copy neg conj_physical _conj_physical")
@handles("abs sqrt sign sgn tanh sin asinh expm1 log1p nan_to_num round trunc relu deg2rad rad2deg")
def _keeping_zero(call: Call) -> Used:
    return call.term(call[0])


@handles("copy fill")
def _replacing(call: Call) -> Used:
    return call.term(call[1])


@handles("zero")
def _zero(call: Call) -> Used:
    return NOWHERE


@handles("add sub rsub complex")
def _sum(call: Call) -> Used:
    return either(call.term(call[0]), call.term(call[1]))


@handles("mul native_dropout_backward", multiplies=True)
def _product(call: Call) -> Used:
    used = both(call.factor(call[0]), call.factor(call[1]))
    if not call.cancels or not call.carries_gradient(call[0]):
        return used
    if call.scope.kind in ("Exp", "Exp2") and isinstance(call[1], Tensor):
        return both(used, simplify(call[1] != 0))
    return both(used, call.scope.weighted)


@handles("div", multiplies=True)
def _quotient(call: Call) -> Used:
    used, divisor = call.factor(call[0]), call[1]
    if isinstance(divisor, Tensor) and divisor.is_floating_point() and call.is_fixed(divisor):
        used = both(used, simplify(~shrink(divisor).isinf()))
    return both(used, call.scope.weighted) if call.cancels and call.carries_gradient(call[0]) else used


def _redo_fused_product(call: Call, results: list[Tensor]) -> list[Tensor]:
    used = _added_product(call)
    return results if used is None else [torch.where(used, results[0], call[0])]


def _added_product(call: Call) -> Used:
    return both(call.factor(call[1]), call.factor(call[2]) if call.name == "addcmul" else None)


@handles("addcmul addcdiv", redo=_redo_fused_product)
def _fused_product(call: Call) -> Used:
    return either(call.term(call[0]), _added_product(call))


@handles("where")
def _where(call: Call) -> Used:
    return call.select(call[0], call.term(call[1]), call.term(call[2]))


@handles("masked_fill")
def _masked_fill(call: Call) -> Used:
    return call.select(call[1], call.term(call[2]), call.term(call[0]))


@handles("clamp clamp_min clamp_max")
def _clamp(call: Call) -> Used:
    low, high = call["min"], call["max"]
    around_zero = (low is None or torch.as_tensor(low <= 0).all()) and (
        high is None or torch.as_tensor(high >= 0).all()
    )
    return call.term(call[0]) if around_zero else None


@handles("xlogy special_xlog1py", multiplies=True)
@handles("elu_backward leaky_relu_backward softplus_backward log_sigmoid_backward", multiplies=True)
@handles("mse_loss_backward huber_loss_backward smooth_l1_loss_backward", multiplies=True)
@handles("soft_margin_loss_backward binary_cross_entropy_backward", multiplies=True)
@handles("rrelu_with_noise_backward _prelu_kernel_backward", multiplies=True)
def _derivative(call: Call) -> Used:
    """The gradient times a slope."""
    weight = call["weight"] if call.name == "binary_cross_entropy_backward" else None
    return both(call.term(call[0]), None if weight is None else call.factor(weight))


# Where each activation is flat. A tie is not.
_FLAT = {
    "threshold_backward": lambda x, call: x < call[2],
    "hardtanh_backward": lambda x, call: (x < call[2]) | (x > call[3]),
    "hardshrink_backward": lambda x, call: x.abs() < call[2],
    "softshrink_backward": lambda x, call: x.abs() < call[2],
    "hardsigmoid_backward": lambda x, call: x.abs() > 3,
    "hardswish_backward": lambda x, call: x < -3,
}


@handles(" ".join(_FLAT), multiplies=True)
def _partly_flat(call: Call) -> Used:
    if call.name == "threshold_backward" and call[2] == 0 and call.scope.kind in ("Relu", "CopySlices"):
        # relu keeps only its result, in which a tie cannot be seen.
        return both(call.term(call[0]), call[1].bool())
    return both(call.term(call[0]), ~_FLAT[call.name](call[1], call))


@handles("glu_backward", multiplies=True)
def _glu(call: Call) -> Used:
    used, dim = call.term(call[0]), call["dim"]
    return used if used is None or used.shape[dim] == 1 else torch.cat([used, used], dim)


def _nonlinear(call: Call) -> Used:
    """Tests and powers of a gradient belong to norms and statistics; nothing says that they keep a zero."""
    if call.name == "pow" and not isinstance(call[1], Tensor) and call[1].real > 0:
        return call.term(call[0])
    raise UnsupportedError


DERIVATIVE = Handler(_derivative, multiplies=True)
NONLINEAR = Handler(_nonlinear)
