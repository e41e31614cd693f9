"""`Route`, and the layout of a chain: which of its steps and rules each parameter passes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve import trees
from gradvalve.engine.rule import resolve
from gradvalve.optim import histories
from gradvalve.optim.step_state import free_name
from gradvalve.optim.steps import LR, BuiltInStep, Step, is_fused
from gradvalve.rules import Rule, SkipNonFinite, SkipSpike
from gradvalve.rules.skipping import only_looks

Path = tuple[int, ...]  # The positions of the parts that one parameter passes.
_RESERVED = {"params", "param_names", histories.KEY}
_MOST_ROUTES = 64


class Route:
    """A fork in a `Chain`: parameters for which `test(weight)` holds take `steps`, and the rest `otherwise`.

    Each of the two is a step, a rule or a list of them, and a rule there sees only that side's parameters. The test
    is asked once for each parameter. If the sides have an `LR` each, every parameter group is split in two, so that
    schedulers see both rates.

    >>> from gradvalve.optim import LR, Adam, Chain, Muon, Route, WeightDecay
    >>> fork = Route(lambda weight: weight.ndim == 2, [Muon(), WeightDecay(0.1), LR(0.02)], [Adam(), LR(3e-4)])
    >>> optimizer = Chain(torch.nn.Linear(3, 2), gv.ClipNorm(1), fork)
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.02, 0.0003]
    """

    def __init__(self, test: Callable[[Tensor], Any], steps: Any, otherwise: Any = ()) -> None:
        if not callable(test) or isinstance(test, (Rule, type)):
            raise TypeError(
                f"Route takes a function of a parameter first, not {type(test).__name__}. "
                "Write, say, Route(lambda weight: weight.ndim == 2, Muon(), Adam())."
            )
        self.test, self.steps, self.otherwise = test, tuple(flattened([steps])), tuple(flattened([otherwise]))
        _refuse_too_many(self)

    def __repr__(self) -> str:
        name = getattr(self.test, "__name__", type(self.test).__name__)
        return f"Route({name}, {list(self.steps)}, {list(self.otherwise)})"


def flattened(steps: Any) -> Iterator["Step | Rule | Route"]:
    for step in trees.unnested(steps):
        if isinstance(step, Route):
            yield step
        elif isinstance(step, Step):
            name = type(step).__name__
            if type(step).update is Step.update:
                raise TypeError(f"{name} must implement update(self, tensor, weight, state, group).")
            if not isinstance(step.defaults, dict) or step.defaults.keys() & _RESERVED:
                raise TypeError(
                    f"{name}.defaults must be a dict of settings, without the keys that a parameter "
                    f"group has already: 'params', 'param_names' and {histories.KEY!r}."
                )
            yield step
        elif isinstance(step, Optimizer):
            raise TypeError(
                f"A Chain cannot hold torch's {type(step).__name__}. Use the steps of gv.optim, "
                "or add rules to that optimizer with gv.attach."
            )
        else:
            yield from resolve(step, "Chain", at_optimizer=True)


def _walk(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        yield step
        if isinstance(step, Route):
            yield from _walk((*step.steps, *step.otherwise))


def _refuse_too_many(route: Route) -> None:
    if sum(isinstance(step, Route) for step in _walk([route])) > _MOST_ROUTES:
        raise ValueError(
            f"A Route can hold at most {_MOST_ROUTES} in all. Use parameter groups for settings."
        )


def parts_of(steps: Sequence[Any]) -> list[Any]:
    """The steps and rules, with those of each Route in its place."""
    return [step for step in _walk(steps) if not isinstance(step, Route)]


def path_of(weight: Tensor, steps: Sequence[Any], start: int = 0) -> Path:
    path: list[int] = []
    for step in steps:
        if not isinstance(step, Route):
            path.append(start)
        elif _holds(step, weight):
            path += path_of(weight, step.steps, start)
        else:
            path += path_of(weight, step.otherwise, start + len(parts_of(step.steps)))
        start += len(parts_of([step]))
    return tuple(path)


def _holds(route: Route, weight: Tensor) -> bool:
    if is_lazy(weight):
        raise ValueError(
            "A Route with an LR on each side must sort the parameters now, and a lazy module's have no shape yet. "
            "Run one forward pass before you make the Chain."
        )
    try:
        return bool(route.test(weight))
    except RuntimeError as error:
        raise RuntimeError(
            f"A Route's test failed on a parameter of shape {list(weight.shape)}: {error}. It must give one True or "
            "False. For `weight in chosen`, make `chosen` a set, since a list compares the values."
        ) from error


def _rate_counts(steps: Sequence[Any]) -> set[int]:
    """How many `LR`s a parameter can pass."""
    counts = {0}
    for step in steps:
        is_route = isinstance(step, Route)
        added = (
            _rate_counts(step.steps) | _rate_counts(step.otherwise) if is_route else {isinstance(step, LR)}
        )
        counts = {count + more for count in counts for more in added}
    return counts


def check_order(steps: Sequence[Any]) -> None:
    if wrong := _rate_counts(steps) - {1}:
        is_routed = any(isinstance(step, Route) for step in steps)
        raise ValueError(
            f"A Chain needs exactly one LR, and {'a way through ' * is_routed}this one has {min(wrong)}. "
            + ("Put one after the Route, or one on each of its sides. " * is_routed)
            + "Write, say, Chain(params, Adam(), LR(1e-3)); for a second factor there is gv.Scale."
        )
    changing = [step for step in _walk(steps) if not only_looks(step)]
    if any(isinstance(step, SkipNonFinite) for step in changing[1:]):
        raise ValueError(
            "SkipNonFinite must come first in a Chain, before anything has changed the state or hidden an inf. "
            "Write Chain(params, SkipNonFinite(), ...)."
        )
    parts = parts_of(steps)
    if any(isinstance(part, SkipSpike) for part in parts[first_step(parts) :]):
        raise ValueError(
            "SkipSpike must come before the steps of a Chain, which change the state. "
            "Write Chain(params, SkipSpike(), ...)."
        )


def first_step(parts: Sequence[Any]) -> int:
    """The position from which on it is too late to skip."""
    return next(position for position, part in enumerate(parts) if isinstance(part, Step))


def stored_names(steps: Sequence[Any]) -> list[dict[str, str]]:
    """For each step, the stored key of each setting, and of each state if it is fused. Built-in steps go first."""
    taken: set[str] = set()
    names: list[dict[str, str]] = [{} for _ in steps]
    for i, step in sorted(enumerate(steps), key=lambda pair: not isinstance(pair[1], BuiltInStep)):
        if isinstance(step, Step):
            state = step.init(torch.empty(0, device="cpu")) if is_fused(step) else ()
            names[i] = {name: free_name(name, taken) for name in (*step.defaults, *state)}
            if isinstance(step, LR):  # No group passes two, so they share the key that schedulers write.
                names[i]["lr"] = "lr"
    return names
