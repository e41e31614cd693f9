"""Built-in rules as the arguments of an operator, so that compiled and exported graphs hold them.

The text has a line for each rule, such as "ClipNorm;limit=number;ord=number;dim=None;per_tensor=False". Its numbers
and tensors are passed beside it, so that they can change without a recompile. Exported programs store this format.
"""

import ast
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.dynamo import is_exporting
from gradvalve._torch.operators import opaque_operator
from gradvalve._torch.tensors import has_values, transform_levels
from gradvalve.engine.stats import Tally, tallies
from gradvalve.kernels.numerics import detached

SCHEMA = "str rules, float[] numbers, Tensor[] settings"

CLASSES: dict[str, Any] = {}  # The built-in rules by name.


def encode(rules: Sequence[Any]) -> tuple[str, list[float], list[Tensor]]:
    """Dynamo traces this, so it uses only simple Python."""
    lines, numbers, tensors = [], [], []
    for rule in rules:
        settings = {name: getattr(rule, name) for name in rule._arguments}
        if rule._tally is not None and not is_exporting():
            settings["token"] = rule._tally.token
        words = [type(rule).__name__]
        for name, value in settings.items():
            if isinstance(value, Tensor):
                tensors.append(value.detach())
                words.append(f"{name}=tensor")
            elif name == "dim" and value is not None:
                dims = (value,) if isinstance(value, int) else value
                numbers += [dim * 1.0 for dim in dims]
                words += ["dim=dimension"] * len(dims)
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
        rule = object.__new__(CLASSES[kind])
        rule._tally = _tally_for(settings.pop("token", None))
        vars(rule).update(settings)
        rules.append(rule)
    return tuple(rules)


class _TracedTally:
    """Counts from inside a graph, by an operator. `add` returns that operator's 1, for `Flow.recorded`."""

    def __init__(self, token: Tensor) -> None:
        self._token = token

    def add(self, calls: int, acted: bool | Tensor, norm: float | Tensor | None) -> Tensor | None:
        if not isinstance(acted, Tensor):
            acted = torch.full((), acted, device="cpu")
        measured = transform_levels(detached(norm))[-1] if isinstance(norm, Tensor) else None
        return _record(self._token, calls, transform_levels(acted)[-1], measured)


def _tally_for(token: Tensor | None) -> Tally | _TracedTally | None:
    if token is None:
        return None
    token = transform_levels(token)[-1]
    return tallies.owner(token) if has_values(token) else _TracedTally(token)


def _record_now(token: Tensor, calls: int, acted: Tensor, norm: Tensor | None) -> Tensor:
    if (tally := tallies.owner(token)) is not None:
        # Compiled code reuses its buffers.
        tally.add(calls, acted, None if norm is None else norm.clone())
    return _one(token, calls, acted, norm)


def _one(token: Tensor, calls: int, acted: Tensor, norm: Tensor | None) -> Tensor:
    return acted.new_ones(())


_RECORD_SCHEMA = "(Tensor token, int calls, Tensor acted, Tensor? norm) -> Tensor"
_record = opaque_operator("record", _RECORD_SCHEMA, _record_now, _one)
