"""Hard operations with a gradient that learning can use."""

from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from gradvalve import checks, trees
from gradvalve._torch.nodes import ELEMENTWISE, NodeInfo
from gradvalve._torch.operators import is_traced, make_apply, operator
from gradvalve._torch.tensors import batched_per_sample, transforms_active
from gradvalve.checks import Number
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import moved, working_dtype

Tree = TypeVar("Tree")

_SLOPES = {"identity": 1.0, "zero": 0.0, "inward": 1.0}
_NUMBERS = (int, float)
# Beyond this many units of softness, exp underflows in float64.
_FAR = 750.0


def clamp(
    x: Tensor,
    min: Number | None = None,
    max: Number | None = None,
    *,
    grad: Literal["identity", "inward", "zero"] | float = "identity",
) -> Tensor:
    """`torch.clamp`, with a gradient of 1 inside the range, bounds included, and `grad` outside it.

    Args:
        x: The input.
        min: The lower bound. A tensor broadcasts, and learns from the elements below it.
        max: The upper bound, likewise.
        grad: `"identity"` passes the gradient as it is. `"inward"` passes only what descent would use to
            come back, so that `x` does not drift away; it has no forward mode. `"zero"` blocks it, and a
            number is a leak slope.

    >>> x = torch.tensor(0.96, requires_grad=True)
    >>> y = gv.clamp(x, 4, 6)
    >>> y.item(), torch.autograd.grad(y, x)
    (4.0, (tensor(1.),))
    """
    plain = type(x) is Tensor and type(min) in _NUMBERS and type(max) in _NUMBERS and grad == "identity"
    if plain and not is_traced(x) and min <= max:  # type: ignore[operator]
        return _apply_straight_through(x, torch.clamp, min, max)
    _check_tensor("clamp", x)
    if min is None and max is None:
        raise ValueError("clamp needs a bound. Write, say, clamp(x, 0, 1) or clamp(x, max=1).")
    if not isinstance(grad, str):
        slope = checks.real("clamp's grad", grad, "finite", "grad=0.1")
    elif grad in _SLOPES:
        slope = _SLOPES[grad]
    else:
        raise ValueError(f"clamp's grad is {grad!r}. Write 'identity', 'inward', 'zero' or a leak slope.")
    return _clamp(x, *_tensor_or_number("min", min), *_tensor_or_number("max", max), slope, grad == "inward")


def soft_clamp(
    x: Tensor, min: Number | None = None, max: Number | None = None, *, softness: Number
) -> Tensor:
    """A smooth clamp with its true gradient, σ((x − min) / softness) − σ((x − max) / softness).

    It differs from the hard clamp by at most softness · log 2, at the bounds.

    >>> gv.soft_clamp(torch.tensor([-0.1, 0.0, 0.5, 9.0]), 0, 1, softness=0.1)
    tensor([0.0313, 0.0693, 0.5000, 1.0000])
    """
    softness = checks.number("soft_clamp's softness", softness, "finite and positive", "softness=0.1")
    _check_tensor("soft_clamp", x)
    if isinstance(softness, Tensor) and softness.is_cpu:
        capture.refuse(x.device, "soft_clamp", *capture.ON_THE_CPU)
    dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
    x = x.to(working_dtype(dtype))
    hard = clamp(x, min, max, grad="zero")
    lift = 0.0 if min is None else _bump(x - min, softness)
    drop = 0.0 if max is None else _bump(max - x, softness)
    result = hard + (lift - drop)
    return result.to(dtype) if result.dtype == x.dtype else result


def _bump(depth: Tensor, softness: Number) -> Tensor:
    """softness · log1p(exp(−|depth| / softness)). At depth 0 it has the slope of the inside, as `clamp` does."""
    near = depth.abs() < _FAR * softness
    distance = torch.where(near, torch.where(depth >= 0, depth, -depth), 0.0)
    return torch.where(near, softness * torch.log1p(torch.exp(-distance / softness)), 0.0)


def round(x: Tensor) -> Tensor:
    """`torch.round` with a gradient of 1.

    >>> torch.func.grad_and_value(gv.round)(torch.tensor(1.7))
    (tensor(1.), tensor(2.))
    """
    return _stepwise(_check_tensor("round", x), "round")


def floor(x: Tensor) -> Tensor:
    """`torch.floor` with a gradient of 1.

    >>> torch.func.grad_and_value(gv.floor)(torch.tensor(1.7))
    (tensor(1.), tensor(1.))
    """
    return _stepwise(_check_tensor("floor", x), "floor")


def ceil(x: Tensor) -> Tensor:
    """`torch.ceil` with a gradient of 1.

    >>> torch.func.grad_and_value(gv.ceil)(torch.tensor(1.2))
    (tensor(1.), tensor(2.))
    """
    return _stepwise(_check_tensor("ceil", x), "ceil")


def sign(x: Tensor) -> Tensor:
    """`torch.sign` with a gradient of 1.

    >>> torch.func.grad_and_value(gv.sign)(torch.tensor(-0.3))
    (tensor(1.), tensor(-1.))
    """
    return _stepwise(_check_tensor("sign", x), "sign")


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """The value of the first tensor with the derivatives of the second (Bengio et al., 2013).

    An integer or boolean `value` takes the dtype of `surrogate`.

    >>> torch.func.grad_and_value(lambda x: gv.straight_through(x > 0, x.sigmoid()))(torch.tensor(0.0))
    (tensor(0.2500), tensor(0.))
    """
    return _straight_through(
        _check_tensor("straight_through", value), _check_tensor("straight_through", surrogate)
    )


def stop_gradient(tree: Tree) -> Tree:
    """A copy of `tree` through which no derivative passes, in reverse or forward mode.

    To unstick a clamp that kills the gradient, use `clamp`, not this.

    >>> gv.stop_gradient({"x": torch.ones(2, requires_grad=True)})
    {'x': tensor([1., 1.])}
    """
    if isinstance(tree, torch.nn.Module):
        raise TypeError(
            "stop_gradient takes tensors. To freeze a module, write module.requires_grad_(False)."
        )
    return trees.map_differentiable(lambda tensors: [tensor.detach().clone() for tensor in tensors], tree)


def _check_tensor(function: str, x: Tensor) -> Tensor:
    if not isinstance(x, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"{function} takes a tensor, not {type(x).__name__}. Write torch.as_tensor(x).")
    return x


def _tensor_or_number(name: str, bound: Any) -> tuple[Tensor | None, float | None]:
    if bound is None or isinstance(bound, (Tensor, torch.fx.Proxy)):
        return bound, None  # type: ignore[return-value]
    number = checks.real(f"clamp's {name}", bound, "a number", "clamp(x, 0, 1)")
    return None, bound if isinstance(bound, int) else number


@operator(
    "clamp",
    "Tensor x, Tensor? low, Scalar? min, Tensor? high, Scalar? max, float slope, bool inward",
    "Tensor",
)
def _clamp(x: Tensor, low: Any, min: Any, high: Any, max: Any, slope: float, inward: bool) -> Tensor:
    if low is None and high is None:
        low, high = min, max
    elif min is not None:
        low = _number_like(min, x, high)
    elif max is not None:
        high = _number_like(max, x, low)
    ordered = (high if low is None else low) <= (low if high is None else high)
    checks.require(ordered, "clamp's min is above its max, or a bound is NaN. Write the lower bound first.")
    if slope == 1 and not (inward or isinstance(low, Tensor) or isinstance(high, Tensor)):
        return _apply_straight_through(x, torch.clamp, low, high)
    if not x.is_cpu:
        low, high = _on_device_of(low, x), _on_device_of(high, x)
    if inward and transforms_active():
        x = batched_per_sample(x)
    return _apply_clamp(x, low, high, slope, inward)


def _on_device_of(bound: Any, x: Tensor) -> Any:
    """Unlike arithmetic, `torch.clamp` on a GPU may refuse a 0-d tensor from the host."""
    return moved(bound, x.device) if isinstance(bound, Tensor) and bound.is_cpu and not bound.ndim else bound


def _number_like(number: float, x: Tensor, other_bound: Tensor) -> Tensor:
    dtype = torch.result_type(x, other_bound)
    if isinstance(number, float) and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    return torch.full((), number, dtype=dtype, device=x.device)


@operator("stepwise", "Tensor x, str name", "Tensor")
def _stepwise(x: Tensor, name: str) -> Tensor:
    return _apply_straight_through(x, getattr(torch, name))


@operator("straight_through", "Tensor value, Tensor surrogate", "Tensor")
def _straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    if value.shape != surrogate.shape:
        raise ValueError(
            f"straight_through's value has shape {list(value.shape)} and its surrogate {list(surrogate.shape)}. "
            "Make them equal, say with expand_as."
        )
    if not trees.is_differentiable(surrogate):
        raise TypeError(f"A surrogate of {surrogate.dtype} has no derivative. Write the hard value first.")
    value = value.detach() if trees.is_differentiable(value) else value.to(surrogate.dtype)
    if value.is_complex() != surrogate.is_complex():
        raise TypeError("straight_through's value and surrogate must both be real or both complex. Cast one.")
    if transforms_active():
        # Under vmap the value must be batched wherever the surrogate is, or the samples' gradients would mix.
        value = torch.where(torch.ones_like(surrogate, dtype=torch.bool), value, value)
    return _apply_straight_through(surrogate, _copy_of_second, value)


def _copy_of_second(surrogate: Tensor, value: Tensor) -> Tensor:
    return value.clone()


class StraightThrough(torch.autograd.Function):
    """`operation(x, *arguments)`, with the derivatives of `x`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, operation: Any, *arguments: Any) -> Tensor:
        return operation(x, *arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.dtype, ctx.others, ctx.gradvalve = output.dtype, (None,) * (len(inputs) - 1), ELEMENTWISE

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *ctx.others

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent.to(ctx.dtype, copy=True)


class Clamp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, low: Any, high: Any, slope: float, inward: bool) -> Tensor:
        return torch.clamp(x, low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, low, high, ctx.slope, ctx.inward = inputs
        ctx.dtype, ctx.gradvalve = output.dtype, ELEMENTWISE if ctx.inward else _BlockingClamp()
        ctx.numbers = None if isinstance(low, Tensor) or isinstance(high, Tensor) else (low, high)
        saved = (x, low, high) if ctx.numbers is None else (x,)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        below, above = _beyond_bounds(ctx)
        if ctx.inward:
            passed = torch.where((below & (gradient > 0)) | (above & (gradient < 0)), 0.0, gradient)
        else:
            passed = _leaked(gradient, below | above, ctx.slope)
        sides = zip(ctx.needs_input_grad[1:3], (below, above), strict=True)
        of_bounds = [torch.where(side, gradient, 0.0) if learns else None for learns, side in sides]
        return passed, *of_bounds, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, low: Tensor | None, high: Tensor | None, *_: None) -> Tensor:
        if ctx.inward:
            raise RuntimeError(
                "clamp(grad='inward') looks at the sign of the gradient, so it has no forward-mode derivative. "
                "Use reverse mode, or grad='identity'."
            )
        below, above = _beyond_bounds(ctx)
        result = _leaked(tangent, below | above, ctx.slope)
        for side, bound in ((below, low), (above, high)):
            result = result if bound is None else result + torch.where(side, bound, 0.0)
        return result.to(ctx.dtype)


class _BlockingClamp(NodeInfo):
    is_elementwise = True

    def blocking_clamp(self, node: Any) -> tuple[Any, Any, Any]:
        return _input_and_bounds(node)


def _input_and_bounds(ctx: Any) -> Any:
    x, *bounds = ctx.saved_tensors
    return x, *(bounds or ctx.numbers)


def _beyond_bounds(ctx: Any) -> tuple[Any, Any]:
    x, low, high = _input_and_bounds(ctx)
    return False if low is None else x < low, False if high is None else x > high


def _leaked(gradient: Tensor, outside: Tensor, slope: float) -> Tensor:
    # Selected, not multiplied: a blocked inf must give 0.
    return torch.where(outside, gradient * slope if slope else 0.0, gradient)


_apply_straight_through = make_apply(StraightThrough)
_apply_clamp = make_apply(Clamp)
