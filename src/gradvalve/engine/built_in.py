"""The base of the built-in rules, and the schedules that their settings may be."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradvalve import checks
from gradvalve.engine import tracing
from gradvalve.engine.rule import Rule
from gradvalve.engine.stats import Tally


class BuiltIn(Rule):
    """The base of the classes in gradvalve.rules. A user's subclass of one is run like any other user's rule."""

    _arguments: ClassVar[tuple[str, ...]] = ()  # The attributes that hold its settings.
    _is_elementwise: ClassVar[bool] = False  # Set it if `apply` queues one operation, and reads no tensor.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_built_in = cls.__module__.startswith("gradvalve.rules.")
        if cls._is_built_in:
            tracing.CLASSES[cls.__name__] = cls
            cls._arguments = vars(cls).get("_arguments") or tuple(inspect.signature(cls).parameters)

    def __init__(self) -> None:
        if (scheduled := schedules_of(self)) and not self._is_built_in and _has_own_apply(self):
            raise TypeError(
                f"{type(self).__name__} has an apply of its own, so its {scheduled[0]} cannot be a schedule. Give it "
                "a number, and set it from context.step in that method."
            )
        (self._with(dict(self._schedulable)) if scheduled else self)._validate()
        # A rule that is made inside traced code cannot be reached afterwards, so it counts nothing.
        self._tally = None if torch.compiler.is_compiling() else Tally()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in self._arguments)})"

    def _validate(self) -> None:
        """Checks and normalises the settings. It runs before each use, since the user may change them."""

    def _check(self, tensors: list[Tensor]) -> None:
        self._validate()

    def _with(self, values: Mapping[str, Any]) -> "BuiltIn":
        """A copy that has these values in place of its schedules, and adds to the same statistics."""
        rule = copy.copy(self)
        vars(rule).update({name: values[name] for name in schedules_of(self)})
        return rule


def _has_own_apply(rule: Rule) -> bool:
    return not type(rule).apply.__module__.startswith("gradvalve.rules.")


def schedules_of(rule: Rule) -> list[str]:
    """The names of its settings that are functions of the step."""
    return [name for name, _ in rule._schedulable if checks.is_schedule(getattr(rule, name))]


def at_step(rule: Any, step: Callable[[], int] | None) -> Any:
    """The rule with each schedule's value, checked. Without a `step`, with values that only pass the checks."""
    if not (isinstance(rule, BuiltIn) and (names := schedules_of(rule))):
        return rule
    if step is None:
        return rule._with(dict(rule._schedulable))
    now = step()
    rule = rule._with({name: getattr(rule, name)(now) for name in names})
    try:
        rule._validate()
    except (TypeError, ValueError) as error:
        raise type(error)(f"A schedule's value for step {now} is unusable. {error}") from None
    return rule
