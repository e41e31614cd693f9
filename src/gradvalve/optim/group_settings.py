"""The settings of a chain's steps, as its parameter groups hold them."""

from typing import Any

from torch import Tensor

from gradvalve.optim.steps import BuiltInStep, Step

# Settings that a group may have, and the step without which each would be ignored.
_NEEDS = {
    "weight_decay": "WeightDecay(...)",
    "momentum": "Momentum()",
    "betas": "Adam() or Lion()",
    "eps": "Adam() or RMSprop()",
    "maximize": "Scale(-1) at its start",
    "amsgrad": "Adam(amsgrad=True)",
    "nesterov": "Momentum(nesterov=True)",
    "centered": "RMSprop(centered=True)",
}


class GroupSettings:
    """`every` has each setting: its step, the step's name for it, and its key in a parameter group."""

    def __init__(self, parts: list[Any], names: list[dict[str, str]]) -> None:
        pairs = zip(parts, names, strict=True)
        self.every = [
            (s, name, keys[name]) for s, keys in pairs if isinstance(s, Step) for name in s.defaults
        ]
        self.keys = {key for *_, key in self.every}
        self._fixed = [
            (s, n, key) for s, n, key in self.every if isinstance(s, BuiltInStep) and n in s._fixed
        ]
        used = {name for _, name, _ in self.every}
        self._unused = [name for name in _NEEDS if name not in used]

    def of(self, group: dict[str, Any], source: str) -> dict[str, Any]:
        """Every step's settings for a group, checked. `source` names the group in an error."""
        settings = {}
        for step, name, key in self.every:
            value = group.get(key, group.get(name, step.defaults[name]))
            settings[key] = step._checked(name, value) if isinstance(step, BuiltInStep) else value
        self.refuse_ignored({**group, **settings}, source)
        return settings

    def refuse_ignored(self, group: dict[str, Any], source: str) -> None:
        """It runs at every step too, since a schedule may write any key into a group."""
        for step, name, key in self._fixed:
            if bool(group.get(key, step.defaults[name])) != step.defaults[name]:
                raise ValueError(
                    f"{source} has {name}={group[key]}, but the chain has {step!r}, and that holds for every group. "
                    f"Write {type(step).__name__}({name}={group[key]})."
                )
        for name in self._unused:
            value = group.get(name)
            if value is not None and (value.any() if isinstance(value, Tensor) else value):
                raise ValueError(
                    f"{source} has {name}={value}, which no step of this chain would use. "
                    f"Add {_NEEDS[name]} to the chain, or leave {name} out."
                )
