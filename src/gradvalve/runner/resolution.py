"""What counts as a rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradvalve import trees
from gradvalve.rules import Rule
from gradvalve.rules.direct import refuse_without_optimizer
from gradvalve.rules.functions import Function

RuleLike = Rule | Callable[[Any], Any] | Sequence["RuleLike"]
Rules = tuple[Rule, ...]


def resolve(given: RuleLike, place: str, *, at_optimizer: bool = False) -> Rules:
    """A rule, a plain function or a list of them, as a flat tuple of rules that `place` can run."""
    if isinstance(given, Rule):
        if not at_optimizer:
            refuse_without_optimizer(given, place)
        return (given,)
    if isinstance(given, (list, tuple)):
        items = trees.unnested(given)
        return tuple(rule for item in items for rule in resolve(item, place, at_optimizer=at_optimizer))
    if isinstance(given, type):
        raise TypeError(
            f"{place} was given the class {given.__name__}. Write {given.__name__}(...) to make one."
        )
    if callable(given) and not isinstance(given, torch.nn.Module):
        return (Function(given),)
    raise TypeError(
        f"{place} takes a rule, a function or a list of them, not {type(given).__name__}. "
        "Write, say, gv.ClipValue(1.0) or gv.ClipNorm(1.0)."
    )
