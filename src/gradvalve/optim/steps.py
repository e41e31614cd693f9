"""The parts of an optimizer that are not rules: `Step`, and the built-in steps. A `Chain` runs them."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve.checks import Number
from gradvalve.kernels.numerics import as_wide_tensor, constants
from gradvalve.kernels.program import Op
from gradvalve.optim.parameters import writable_values
from gradvalve.optim.step_state import Batch

State = dict[str, Any]
Group = Mapping[str, Any]

_FRACTION = "at least 0 and below 1"
_SIZES = ("lr", "eps", "weight_decay", "momentum", "dampening")
_RANGES = {"alpha": _FRACTION, **dict.fromkeys(_SIZES, "finite and zero or more")}
_FLAGS = {"nesterov", "amsgrad", "centered", "eps_inside_root", "decoupled"}


def checked_setting(name: str, value: Any) -> Any:
    """Checks a setting of a built-in step. One that a subclass has added is returned as it is."""
    if name == "betas":
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise TypeError(f"betas must be two numbers, not {value!r}. Write, say, betas=(0.9, 0.999).")
        return tuple(checks.real("Each of betas", beta, _FRACTION, "betas=(0.9, 0.999)") for beta in value)
    if name in _RANGES:
        return (checks.number if name == "lr" else checks.real)(name, value, _RANGES[name], f"{name}=0.01")
    if name in _FLAGS and isinstance(value, Tensor) and value.numel() != 1:
        raise TypeError(f"{name} must be True or False, not a tensor. Write, say, {name}=True.")
    return bool(value) if name in _FLAGS else value


class Step:
    """A part of a `Chain` that has settings and state. A subclass implements `update`, and usually `init`.

    >>> class Average(gv.optim.Step):
    ...     def init(self, weight):
    ...         return {"average": torch.zeros_like(weight)}
    ...
    ...     def update(self, tensor, weight, state, group):
    ...         return state["average"].lerp_(tensor, 1 - group["beta"])
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = gv.optim.Chain([weight], Average(beta=0.9), gv.optim.LR(1.0))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([-0.1000])

    Attributes:
        defaults: Its settings, from the keyword arguments or set by the subclass. They are copied into each
            parameter group, where a group's own values and schedulers override them.
    """

    defaults: dict[str, Any] = {}  # noqa: RUF012

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        step = super().__new__(cls)
        # A subclass may write to `self.defaults` without calling `__init__`, which must not change the class's dict.
        if isinstance(defaults := getattr(cls, "defaults", None), dict):
            vars(step)["defaults"] = dict(defaults)
        return step

    def __init__(self, **defaults: Any) -> None:
        self.defaults = {**self.defaults, **defaults}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.defaults.items())})"

    def init(self, weight: Tensor) -> dict[str, Any]:
        """The first state of one parameter, with every key that it will have. It lives in `optimizer.state`."""
        return {}

    def update(self, tensor: Tensor, weight: Tensor, state: dict[str, Any], group: Group) -> Tensor:
        """What to pass on for one parameter, given what the part before passed on: at first, the gradient.

        It may change `tensor` and `state`, and must only read `weight` and `group`.
        """
        raise NotImplementedError


class BuiltInStep(Step):
    """Most also have `_fused`: the same as `update` for all parameters at once, as one kernel operation."""

    # Settings that decide which state there is, so they are the same for all groups.
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        items = first if isinstance(first, (list, tuple)) else ()
        # Refuses the arguments of a torch.optim optimizer, unless a subclass has an `__init__` that may want them.
        if cls.__init__.__module__.startswith("gradvalve.optim.") and (
            (isinstance(first, Iterable) and not isinstance(first, (Tensor, list, tuple, str)))
            or isinstance(first, (torch.nn.Module, torch.nn.Parameter))
            or any(isinstance(item, (Tensor, dict, tuple)) for item in items)
            or "params" in kwargs
            or ("lr" in kwargs and not issubclass(cls, LR))
            or ("weight_decay" in kwargs and not issubclass(cls, WeightDecay))
        ):
            own = "" if cls in (LR, WeightDecay) else f"gv.optim.{cls.__name__}(), "
            raise TypeError(
                f"gv.optim.{cls.__name__} is one step of a chain, not an optimizer: it takes no parameters. Write "
                f"gv.optim.Chain(model.parameters(), {own}gv.optim.WeightDecay(0.01), gv.optim.LR(1e-3))."
            )
        return super().__new__(cls)

    def __init__(self, **defaults: Any) -> None:
        super().__init__(**{name: self._checked(name, value) for name, value in defaults.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The pickles of 0.1.0 have `defaults` under the name `_settings`.
        vars(self).update({"defaults" if key == "_settings" else key: value for key, value in state.items()})

    def _checked(self, name: str, value: Any) -> Any:
        return checked_setting(name, value)

    def _check_weight(self, weight: Tensor) -> None:
        """Raises if the step cannot take this parameter."""

    def _fused(self, batch: Batch) -> Op:
        raise NotImplementedError


def is_fused(step: object) -> bool:
    """A subclass of a built-in step is fused unless it has an `init` or an `update` of its own."""
    if not isinstance(step, BuiltInStep):
        return False
    base: Any = next(kind for kind in type(step).__mro__ if "_fused" in vars(kind))
    return (step.init, step.update) == (base.init.__get__(step), base.update.__get__(step))


def _zeros(weight: Tensor, *keys: str, with_step: bool = False) -> State:
    count = {"step": torch.zeros((), dtype=torch.float32, device="cpu")} if with_step else {}
    return count | {key: torch.zeros_like(weight) for key in keys}


def _on_real_parts(update: Any) -> Any:
    """Lets an update that changes its state in place treat a complex number as two real ones, as torch.optim does."""

    @functools.wraps(update)
    def on_real_parts(self: Step, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        if not tensor.is_complex():
            return update(self, tensor, weight, state, group)
        parts = {k: torch.view_as_real(x) for k, x in state.items() if torch.is_tensor(x) and x.is_complex()}
        return torch.view_as_complex(update(self, torch.view_as_real(tensor), weight, state | parts, group))

    return on_real_parts


class Momentum(BuiltInStep):
    """v ← momentum · v + (1 − dampening) · x, as in `torch.optim.SGD`. It passes on v, or x + momentum · v.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.Momentum(0.9), gv.optim.LR(0.1))
    """

    _fixed = ("nesterov",)

    def __init__(self, momentum: float = 0.9, *, dampening: float = 0.0, nesterov: bool = False) -> None:
        super().__init__(momentum=momentum, dampening=dampening, nesterov=nesterov)

    def init(self, weight: Tensor) -> State:
        return {"momentum_buffer": None}

    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        momentum, velocity = group["momentum"], state["momentum_buffer"]
        is_first = velocity is None or not momentum
        velocity = tensor.clone() if is_first else momentum * velocity + (1 - group["dampening"]) * tensor
        state["momentum_buffer"] = velocity
        return tensor + momentum * velocity if group["nesterov"] else velocity

    def _fused(self, batch: Batch) -> Op:
        momenta = batch.setting("momentum")
        triples = zip(batch.has("momentum_buffer"), momenta, batch.setting("dampening"), strict=True)
        gains = [1 - dampening if started and momentum else 1.0 for started, momentum, dampening in triples]
        nesterov = float(self.defaults["nesterov"])
        return Op("momentum", batch.buffers("momentum_buffer"), (momenta, gains, nesterov))


class Adam(BuiltInStep):
    """m̂ / (√v̂ + eps), about 1 per element (Kingma and Ba, 2015), or AMSGrad (Reddi et al., 2018).

    >>> from gradvalve.optim import LR, Adam, Chain, WeightDecay
    >>> adamw = Chain(torch.nn.Linear(3, 2).parameters(), Adam(), WeightDecay(0.01), LR(1e-3))
    """

    _fixed = ("amsgrad",)

    def __init__(
        self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, *, amsgrad: bool = False
    ) -> None:
        super().__init__(betas=betas, eps=eps, amsgrad=amsgrad)

    def init(self, weight: Tensor) -> State:
        peak = ["max_exp_avg_sq"] if self.defaults["amsgrad"] else []
        return _zeros(weight, "exp_avg", "exp_avg_sq", *peak, with_step=True)

    @_on_real_parts
    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        (beta1, beta2), count = group["betas"], state["step"].add_(1).item()
        mean = state["exp_avg"].lerp_(tensor, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(tensor**2, 1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        return mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + group["eps"])

    def _fused(self, batch: Batch) -> Op:
        counts = batch.count_step()
        first, second = map(list, zip(*batch.setting("betas"), strict=True))
        mean_correctors, root_correctors = _correctors(first, counts, 1.0), _correctors(second, counts, 0.5)
        buffers = batch.buffers("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return Op("adam", buffers, (first, second, batch.setting("eps"), mean_correctors, root_correctors))


def _correctors(betas: list[float], counts: list[float] | Tensor, power: float) -> list[float] | Tensor:
    """(1 − β^count)^−power, which takes out a moving average's bias toward its start at zero."""
    if isinstance(counts, list):
        shares = [1 - beta**count for beta, count in zip(betas, counts, strict=True)]
        return [1 / share for share in shares] if power == 1 else [share**-power for share in shares]
    # The subtraction would lose most of a float32's digits.
    logs = constants([math.log(beta) if beta else -math.inf for beta in betas], counts.device, counts.dtype)
    return logs.mul_(counts).expm1_().neg_().pow_(-power)


class RMSprop(BuiltInStep):
    """x / (√v + eps), where v is the moving mean square, or the variance if `centered`.

    With `eps_inside_root` it is x / √(v + eps), as in the optimizer of Graves (2013):

    >>> from gradvalve.optim import LR, Chain, Momentum, RMSprop
    >>> rmsprop = RMSprop(0.95, 1e-4, centered=True, eps_inside_root=True)
    >>> graves = Chain(torch.nn.Linear(3, 2).parameters(), rmsprop, LR(1e-4), Momentum(0.9))
    """

    _fixed = ("centered", "eps_inside_root")

    def __init__(
        self, alpha: float = 0.99, eps: float = 1e-8, *, centered: bool = False, eps_inside_root: bool = False
    ) -> None:
        super().__init__(alpha=alpha, eps=eps, centered=centered, eps_inside_root=eps_inside_root)

    def init(self, weight: Tensor) -> State:
        return _zeros(weight, "square_avg", *["grad_avg"] * self.defaults["centered"], with_step=True)

    @_on_real_parts
    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        state["step"].add_(1)
        variance = state["square_avg"].lerp_(tensor**2, 1 - group["alpha"])
        if group["centered"]:
            variance = (variance - state["grad_avg"].lerp_(tensor, 1 - group["alpha"]) ** 2).clamp(min=0)
        eps = group["eps"]
        return tensor / ((variance + eps).sqrt() if group["eps_inside_root"] else variance.sqrt() + eps)

    def _fused(self, batch: Batch) -> Op:
        batch.count_step()  # torch.optim.RMSprop wants it in a checkpoint.
        eps = batch.setting("eps")
        inside, outside = (eps, 0.0) if self.defaults["eps_inside_root"] else (0.0, eps)
        buffers = batch.buffers("square_avg", "grad_avg")
        return Op("rmsprop", buffers, (batch.setting("alpha"), inside, outside))


class Lion(BuiltInStep):
    """sign(β₁ m + (1 − β₁) x), then m ← β₂ m + (1 − β₂) x (Chen et al., 2023).

    >>> lion = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.Lion(), gv.optim.LR(1e-4))
    """

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(betas=betas)

    def init(self, weight: Tensor) -> State:
        return _zeros(weight, "exp_avg")

    @_on_real_parts
    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        blend = state["exp_avg"].lerp(tensor, 1 - group["betas"][0])
        state["exp_avg"].lerp_(tensor, 1 - group["betas"][1])
        return torch.where(blend.isnan(), blend, blend.sign())  # torch.sign turns NaN into 0.

    def _fused(self, batch: Batch) -> Op:
        first, second = map(list, zip(*batch.setting("betas"), strict=True))
        return Op("lion", batch.buffers("exp_avg"), (first, second))


class WeightDecay(BuiltInStep):
    """Adds weight_decay · w. Before `Adam` it is an L2 penalty; after it, AdamW's decoupled decay.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.WeightDecay(1e-4), gv.optim.LR(0.1))
    """

    def __init__(self, weight_decay: float) -> None:
        super().__init__(weight_decay=weight_decay)

    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        return tensor + group["weight_decay"] * weight if group["weight_decay"] else tensor

    def _fused(self, batch: Batch) -> Op:
        return Op("decay", (writable_values(batch.weights),), (batch.setting("weight_decay"),))


class LR(BuiltInStep):
    """Multiplies by the group's learning rate. Each parameter passes exactly one; after it, x is in the weights' units.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.LR(0.1))
    """

    def __init__(self, lr: Number) -> None:
        super().__init__(lr=lr)

    def update(self, tensor: Tensor, weight: Tensor, state: State, group: Group) -> Tensor:
        return group["lr"] * tensor

    def _fused(self, batch: Batch) -> Op:
        rates = batch.setting("lr")
        distinct = {id(rate): rate for rate in rates}
        device = next((x.device for x in distinct.values() if isinstance(x, Tensor) and not x.is_cpu), None)
        if device is None:
            return Op("scale", (), ([float(rate) for rate in rates],))
        if len(distinct) == 1 and rates[0].is_floating_point():
            return Op("scale", (), (rates[0].reshape(()),))
        tensors = {key: as_wide_tensor(rate, device).reshape(()) for key, rate in distinct.items()}
        return Op("scale", (), (torch.stack([tensors[id(rate)] for rate in rates]),))


def warn_of_float16_squares(steps: Iterable[object], weights: list[Tensor]) -> None:
    squaring = next((step for step in steps if isinstance(step, (Adam, RMSprop))), None)
    if squaring is not None and any(w.dtype is torch.float16 and w.requires_grad for w in weights):
        warnings.warn(
            f"{type(squaring).__name__} keeps its state in the weights' dtype, and in float16 the squares of small "
            "gradients underflow, which makes its steps far too large. Use bfloat16, or float32 with autocast.",
            RuntimeWarning,
            stacklevel=3,
        )
