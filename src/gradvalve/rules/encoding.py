"""Built-in rules as the arguments of an operator: text, numbers and tensors."""

import ast
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from gradvalve._torch.operators import is_exporting
from gradvalve.rules.stats import tally_for

Class = TypeVar("Class", bound=type)
SCHEMA = "str rules, float[] numbers, Tensor[] settings"

_classes: dict[str, Any] = {}


def built_in(cls: Class) -> Class:
    """Marks exactly this class as safe to fuse and to encode: a user's subclass may do anything."""
    cls._exact_type = _classes[cls.__name__] = cls  # type: ignore[attr-defined]
    return cls


def can_encode(rules: Sequence[Any]) -> bool:
    return all(type(rule) is rule._exact_type for rule in rules)


def encode(rules: Sequence[Any]) -> tuple[str, list[float], list[Tensor]]:
    """Dynamo traces this, so it stays plain. Tensor settings become inputs and can change freely."""
    lines, numbers, tensors = [], [], []
    for rule in rules:
        settings = rule._settings()
        if rule._tally is not None and not is_exporting():
            settings["token"] = rule._tally.token
        words = [type(rule).__name__]
        for name, value in settings.items():
            if isinstance(value, Tensor):
                tensors.append(value.detach())
                words.append(f"{name}=tensor")
            elif name == "dim" and value is not None:
                numbers += [dim * 1.0 for dim in rule._dims]
                words += ["dim=dimension"] * len(rule._dims)
            elif isinstance(value, (float, int)) and not isinstance(value, bool):
                numbers.append(value * 1.0)
                words.append(f"{name}=number")
            else:
                words.append(f"{name}={value}")
        lines.append(";".join(words))
    return "\n".join(lines), numbers, tensors


def decode(text: str, numbers: Sequence[float], tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    sources: dict[str, Any] = {"number": iter(numbers), "tensor": iter(tensors)}
    rules = []
    for line in text.splitlines():
        kind, *words = line.split(";")
        settings: dict[str, Any] = {}
        for name, value in (word.split("=") for word in words):
            if value == "dimension":
                settings[name] = (*settings.get(name, ()), int(next(sources["number"])))
            else:
                settings[name] = next(sources[value]) if value in sources else ast.literal_eval(value)
        rule = object.__new__(_classes[kind])
        rule._tally = tally_for(settings.pop("token", None))
        vars(rule).update(settings)
        rules.append(rule)
    return tuple(rules)
