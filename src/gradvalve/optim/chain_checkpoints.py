"""How a chain's checkpoint suits the equivalent `torch.optim` optimizer, and whether one fits the chain."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from gradvalve.optim import checkpoints, histories
from gradvalve.optim.group_settings import GroupSettings
from gradvalve.optim.route import parts_of
from gradvalve.optim.steps import Adam, Momentum, WeightDecay, checked_setting
from gradvalve.rules import Rule


def step_names(steps: Sequence[Any]) -> tuple[str, ...]:
    """The steps that a checkpoint must have been saved with. Rules and weight decay may differ between runs."""
    return tuple(type(step).__name__ for step in parts_of(steps) if not isinstance(step, (Rule, WeightDecay)))


def neutral_settings(steps: Sequence[Any]) -> dict[str, Any]:
    """Keys that torch's optimizers expect of every group, with the values that do nothing."""
    neutral: dict[str, Any] = {"weight_decay": 0.0}
    if not any(isinstance(step, (Momentum, Adam)) for step in parts_of(steps)):
        neutral |= {"momentum": 0.0, "dampening": 0.0}
    if (decoupled := _decay_is_decoupled(steps)) is not None:
        neutral["decoupled_weight_decay"] = decoupled
    return neutral


def _decay_is_decoupled(steps: Sequence[Any]) -> bool | None:
    """Whether `WeightDecay` comes after `Adam`, as in AdamW. None unless the chain has both."""
    is_adam = [isinstance(step, Adam) for step in steps if isinstance(step, (Adam, WeightDecay))]
    return is_adam[0] if any(is_adam) and not all(is_adam) else None


def check_steps(groups: list[dict[str, Any]], steps: Sequence[Any], settings: GroupSettings) -> None:
    record = groups[0].get(histories.KEY) if groups else None
    saved = record.get("steps") if isinstance(record, dict) else None  # None if it is not from a Chain.
    is_named = isinstance(saved, (tuple, list)) and all(isinstance(name, str) for name in saved)
    if saved is not None and not is_named:
        raise checkpoints.damaged("it does not name the steps of its chain")
    if saved is not None and tuple(saved) != (ours := step_names(steps)):
        raise _misfit(f"was saved from a chain of {', '.join(saved)}, and this one is {', '.join(ours)}")
    # Another optimizer's checkpoint may lack a setting, and so may one from before a WeightDecay was added.
    own = [key for step, _, key in settings.every if not isinstance(step, WeightDecay)]
    for key in ["lr"] if saved is None else own:
        if any(key not in group for group in groups):
            raise _misfit(f"has no {key!r}")


def check_state(entry: Any, wanted: set[str], among: set[str] | None) -> None:
    """One parameter's state must be empty or have the `wanted` keys. With `among`, only those keys are looked at."""
    if not isinstance(entry, dict):
        raise checkpoints.damaged("the state of a parameter is not a dict")
    held = {key for key, value in entry.items() if value is not None}
    if held and (held if among is None else held & among) != wanted:
        raise _misfit(f"keeps the state {sorted(held)}, and this chain keeps {sorted(wanted)}")


def check_decay(groups: list[dict[str, Any]], steps: Sequence[Any], defaults: dict[str, Any]) -> None:
    if (decoupled := _decay_is_decoupled(steps)) is not None and any(
        checked_setting("decoupled", group.get("decoupled_weight_decay", decoupled)) != decoupled
        and group.get("weight_decay", defaults["weight_decay"])
        for group in groups
    ):
        side = "before" if decoupled else "after"
        raise _misfit(f"has its weight decay {side} Adam, and this chain does not")


def restore_uncast(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """PyTorch casts every tensor but "step" to the weight's dtype, and bfloat16 cannot count past 256.

    It also takes a string for a sequence, and garbles it.
    """
    for group, saved in zip(optimizer.param_groups, checkpoint["param_groups"], strict=True):
        for weight, name in zip(group["params"], saved["params"], strict=True):
            for key, value in checkpoint["state"].get(name, {}).items():
                if re.fullmatch(r"step_\d+", str(key)) or isinstance(value, str):
                    optimizer.state[weight][key] = copy.deepcopy(value)


def _misfit(reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint {reason}. Nothing was loaded. Build the chain as it was when it was saved."
    )
