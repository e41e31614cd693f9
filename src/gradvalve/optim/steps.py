"""The parts of an optimizer that are not rules. A `Chain` runs them."""

import operator
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve._torch.tensors import foreach_add_
from gradvalve.checks import Number
from gradvalve.kernels.program import Op, moved
from gradvalve.optim.parameters import writable_values

_FRACTION = "at least 0 and below 1"
_SIZE = "finite and zero or more"
_RANGES = {
    "lr": _SIZE,
    "eps": _SIZE,
    "weight_decay": _SIZE,
    "momentum": _SIZE,
    "dampening": _SIZE,
    "alpha": _FRACTION,
}


def checked_setting(name: str, value: Any) -> Any:
    if name == "betas":
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise TypeError(f"betas must be two numbers, not {value!r}. Write, say, betas=(0.9, 0.999).")
        return tuple(checks.real("Each of betas", beta, _FRACTION, "betas=(0.9, 0.999)") for beta in value)
    if name not in _RANGES:
        if isinstance(value, Tensor) and value.numel() != 1:
            raise TypeError(f"{name} must be True or False, not a tensor. Write, say, {name}=True.")
        return bool(value)
    return (checks.number if name == "lr" else checks.real)(name, value, _RANGES[name], f"{name}=0.01")


class Slice:
    """One step's view of the stepping parameters, with their settings and state under its own names."""

    def __init__(
        self,
        weights: list[Tensor],
        groups: list[dict[str, Any]],
        states: list[dict[str, Any]],
        names: dict[str, str],
    ) -> None:
        self.weights, self._groups, self._states, self._names = weights, groups, states, names

    def setting(self, name: str) -> list[Any]:
        return list(map(operator.itemgetter(self._names[name]), self._groups))

    def has(self, name: str) -> list[bool]:
        return [state.get(self._names[name]) is not None for state in self._states]

    def buffer(self, name: str) -> list[Tensor]:
        key = self._names[name]
        for state, weight in zip(self._states, self.weights, strict=True):
            if state.get(key) is None:
                state[key] = torch.zeros_like(weight)
        return writable_values([state[key] for state in self._states])

    def count_step(self) -> list[float]:
        key = self._names["step"]
        if key != "step":
            # A Python number: loading a checkpoint casts any other tensor to the weight's dtype.
            for state in self._states:
                state[key] = state.get(key, 0.0) + 1
            return [state[key] for state in self._states]
        for state in self._states:
            if not getattr(state.get(key), "is_cpu", False):
                state[key] = torch.tensor(float(state.get(key, 0)), dtype=torch.float32, device="cpu")
        counters = [state[key] for state in self._states]
        foreach_add_(counters, torch.ones((), dtype=torch.float32, device="cpu"), alpha=1.0)
        return list(map(Tensor.tolist, counters))  # type: ignore[arg-type]


class Step:
    """Settings live in the parameter groups, under torch.optim's names, where schedulers change them."""

    # Settings that decide which state there is, so they are the same for all groups.
    _fixed: ClassVar[tuple[str, ...]] = ()
    _settings: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        items = first if isinstance(first, (list, tuple)) else ()
        is_iterator = isinstance(first, Iterable) and not isinstance(first, (Tensor, list, tuple, str))
        if (
            is_iterator
            or isinstance(first, (torch.nn.Module, torch.nn.Parameter))
            or any(isinstance(item, (Tensor, dict, tuple)) for item in items)
            or "params" in kwargs
            or ("lr" in kwargs and cls is not LR)
            or ("weight_decay" in kwargs and cls is not WeightDecay)
        ):
            own = "" if cls in (LR, WeightDecay) else f"gv.optim.{cls.__name__}(), "
            raise TypeError(
                f"gv.optim.{cls.__name__} is one step of a chain, not an optimizer: it takes no parameters. Write "
                f"gv.optim.Chain(model.parameters(), {own}gv.optim.WeightDecay(0.01), gv.optim.LR(1e-3))."
            )
        return super().__new__(cls)

    def __init__(self, **settings: Any) -> None:
        self._settings = {name: checked_setting(name, value) for name, value in settings.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._settings.items())})"

    def _state_keys(self) -> tuple[str, ...]:
        return ()

    def _op(self, chain: Slice) -> Op:
        raise NotImplementedError


class Momentum(Step):
    """v ← momentum · v + (1 − dampening) · x, as in `torch.optim.SGD`. It passes on v, or x + momentum · v.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.Momentum(0.9), gv.optim.LR(0.1))
    """

    _fixed = ("nesterov",)

    def __init__(self, momentum: float = 0.9, *, dampening: float = 0.0, nesterov: bool = False) -> None:
        super().__init__(momentum=momentum, dampening=dampening, nesterov=nesterov)

    def _state_keys(self) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _op(self, chain: Slice) -> Op:
        momenta = chain.setting("momentum")
        triples = zip(chain.has("momentum_buffer"), momenta, chain.setting("dampening"), strict=True)
        gains = [1 - dampening if started and momentum else 1.0 for started, momentum, dampening in triples]
        return Op(
            "momentum",
            (chain.buffer("momentum_buffer"),),
            (momenta, gains, float(self._settings["nesterov"])),
        )


class Adam(Step):
    """m̂ / (√v̂ + eps), about 1 per element (Kingma and Ba, 2015), or AMSGrad (Reddi et al., 2018).

    >>> from gradvalve.optim import LR, Adam, Chain, WeightDecay
    >>> adamw = Chain(torch.nn.Linear(3, 2).parameters(), Adam(), WeightDecay(0.01), LR(1e-3))
    """

    _fixed = ("amsgrad",)

    def __init__(
        self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, *, amsgrad: bool = False
    ) -> None:
        super().__init__(betas=betas, eps=eps, amsgrad=amsgrad)

    def _state_keys(self) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * self._settings["amsgrad"]

    def _op(self, chain: Slice) -> Op:
        counts = chain.count_step()
        first, second = map(list, zip(*chain.setting("betas"), strict=True))
        mean_correctors = [1 / (1 - beta**count) for beta, count in zip(first, counts, strict=True)]
        root_correctors = [(1 - beta**count) ** -0.5 for beta, count in zip(second, counts, strict=True)]
        buffers = tuple(chain.buffer(key) for key in self._state_keys()[1:])
        return Op("adam", buffers, (first, second, chain.setting("eps"), mean_correctors, root_correctors))


class RMSprop(Step):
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

    def _state_keys(self) -> tuple[str, ...]:
        return ("step", "square_avg") + ("grad_avg",) * self._settings["centered"]

    def _op(self, chain: Slice) -> Op:
        chain.count_step()  # torch.optim.RMSprop wants it in a checkpoint.
        eps = chain.setting("eps")
        inside, outside = (eps, 0.0) if self._settings["eps_inside_root"] else (0.0, eps)
        buffers = tuple(chain.buffer(key) for key in self._state_keys()[1:])
        return Op("rmsprop", buffers, (chain.setting("alpha"), inside, outside))


def warn_of_float16_squares(steps: Iterable[object], weights: list[Tensor]) -> None:
    squaring = next((step for step in steps if isinstance(step, (Adam, RMSprop))), None)
    if squaring is not None and any(w.dtype is torch.float16 and w.requires_grad for w in weights):
        warnings.warn(
            f"{type(squaring).__name__} keeps its state in the weights' dtype, and in float16 the squares of small "
            "gradients underflow, which makes its steps far too large. Use bfloat16, or float32 with autocast.",
            RuntimeWarning,
            stacklevel=3,
        )


class Lion(Step):
    """sign(β₁ m + (1 − β₁) x), then m ← β₂ m + (1 − β₂) x (Chen et al., 2023).

    >>> lion = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.Lion(), gv.optim.LR(1e-4))
    """

    def __init__(self, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(betas=betas)

    def _state_keys(self) -> tuple[str, ...]:
        return ("exp_avg",)

    def _op(self, chain: Slice) -> Op:
        first, second = map(list, zip(*chain.setting("betas"), strict=True))
        return Op("lion", (chain.buffer("exp_avg"),), (first, second))


class WeightDecay(Step):
    """Adds weight_decay · w. Before `Adam` it is an L2 penalty; after it, AdamW's decoupled decay.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.WeightDecay(1e-4), gv.optim.LR(0.1))
    """

    def __init__(self, weight_decay: float) -> None:
        super().__init__(weight_decay=weight_decay)

    def _op(self, chain: Slice) -> Op:
        return Op("decay", (writable_values(chain.weights),), (chain.setting("weight_decay"),))


class LR(Step):
    """Multiplies by the group's learning rate. A chain has exactly one; after it, x is in the weights' units.

    >>> sgd = gv.optim.Chain(torch.nn.Linear(3, 2).parameters(), gv.optim.LR(0.1))
    """

    def __init__(self, lr: Number) -> None:
        super().__init__(lr=lr)

    def _op(self, chain: Slice) -> Op:
        rates = chain.setting("lr")
        device = next((rate.device for rate in rates if isinstance(rate, Tensor) and not rate.is_cpu), None)
        if device is None:
            return Op("scale", (), ([float(rate) for rate in rates],))
        tensors = [rate if isinstance(rate, Tensor) else torch.tensor(rate, device="cpu") for rate in rates]
        return Op("scale", (), (torch.stack([moved(rate, device, torch.float64) for rate in tensors]),))
