"""Checks an optimizer's `state_dict` before any of it is loaded. Each fault is a ValueError."""

import math
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradvalve._torch.optimizers import metadata_of, with_metadata
from gradvalve.optim.parameters import SHAPED_LIKE_THE_WEIGHT, is_standard, name_of

Path = tuple[str | int, ...]

# A checkpoint that lacks one of an optimizer's settings of these names is from another kind of optimizer.
_REQUIRED_SETTINGS = {"lr", "eps", "weight_decay", "betas", "momentum", "dampening", "alpha", "rho", "etas"}
_REQUIRED_SETTINGS |= {"lr_decay", "lambd", "history_size"}
# These choose a kernel and change no result, so people drop them when they move a checkpoint.
_IMPLEMENTATIONS = {"foreach", "fused", "capturable", "differentiable"}
_ADAMS = ("step", "exp_avg", "exp_avg_sq")
# What each of torch.optim's optimizers keeps for a parameter that has stepped, whatever its options.
_STATE_KEYS = {
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam"), _ADAMS),
    "NAdam": (*_ADAMS, "mu_product"),
    "Adamax": ("step", "exp_avg", "exp_inf"),
    "Adadelta": ("step", "square_avg", "acc_delta"),
    "Adafactor": ("step",),
    "Adagrad": ("step", "sum"),
    "ASGD": ("step", "eta", "mu", "ax"),
    "RMSprop": ("step", "square_avg"),
    "Rprop": ("step", "prev", "step_size"),
}
_FLAG_STATE = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}
_COUNTERS = ("step", "mu_product", "eta", "mu")


def damaged(reason: str, advice: str = "Load another copy, or an earlier checkpoint.") -> ValueError:
    return ValueError(f"The checkpoint is damaged: {reason}. Nothing was loaded. {advice}")


def list_contents(optimizer: Optimizer, checkpoint: dict[str, Any], more: list[Path], steps: int) -> None:
    """Records what the checkpoint holds, since a lost entry looks like a parameter that has never stepped.

    The list is an attribute of `checkpoint["state"]`, as a module's `state_dict` has its `_metadata`. As a key, it
    would make torch.distributed.checkpoint demand it of checkpoints that were saved without it.
    """
    groups = checkpoint["param_groups"]
    entries = [(name, entry) for name, entry in checkpoint["state"].items() if isinstance(entry, Mapping)]
    paths: list[Path] = [("state", n, key) for n, entry in entries for key in entry if entry[key] is not None]
    settings = [key for key in optimizer.defaults if key not in _IMPLEMENTATIONS]
    paths += [("param_groups", i, key) for i, group in enumerate(groups) for key in settings if key in group]
    contents = {"params": [list(group["params"]) for group in groups], "paths": paths + more}
    checkpoint["state"] = with_metadata(
        checkpoint["state"], {"gradvalve": {**contents, "steps_taken": steps}}
    )


def listed_steps(checkpoint: dict[str, Any]) -> int:
    """The count of steps for a rule that asks for it only after this checkpoint was saved."""
    return metadata_of(checkpoint["state"]).get("gradvalve", {}).get("steps_taken", 0)


def check_structure(checkpoint: Any, optional: Path) -> None:
    """Checks the containers, and that all that `list_contents` recorded is there. `optional` may be gone whole."""
    if not isinstance(checkpoint, Mapping) or not isinstance(checkpoint.get("state"), Mapping):
        raise damaged('it has no dict under "state"', "Pass what optimizer.state_dict() returned.")
    groups = checkpoint.get("param_groups")
    if not isinstance(groups, (list, tuple)) or not all(isinstance(group, Mapping) for group in groups):
        raise damaged('it has no list of dicts under "param_groups"')
    for i, group in enumerate(groups):
        names = group.get("params")
        if not isinstance(names, (list, tuple)) or not all(isinstance(n, (Integral, str)) for n in names):
            raise damaged(f"group {i} does not list its parameters")
        if not isinstance(known := group.get("param_names", names), (list, tuple)) or len(known) < len(names):
            raise damaged(f"group {i} does not name all of its parameters")
    contents = metadata_of(checkpoint["state"]).get("gradvalve")
    if contents and contents["params"] == [list(group["params"]) for group in groups]:
        optional_is_gone = not _holds(checkpoint, optional)
        for path in contents["paths"]:
            if not (_holds(checkpoint, path) or (optional_is_gone and path[: len(optional)] == optional)):
                raise damaged(
                    f"it was saved with {''.join(f'[{key!r}]' for key in path)}, which is gone",
                    'If you deleted that on purpose, first write state_dict["state"] = dict(state_dict["state"]).',
                )


def _holds(tree: Any, path: Path) -> bool:
    for key in path:
        is_there = isinstance(tree, (list, tuple)) and isinstance(key, int) and key < len(tree)
        if not (is_there or (isinstance(tree, Mapping) and key in tree)):
            return False
        tree = tree[key]
    return tree is not None or path[0] != "state"


def check_fit(optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
    """Checks the settings and the state of a well-formed checkpoint against the optimizer that is to load it."""
    groups, state = checkpoint["param_groups"], checkpoint["state"]
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    for group in groups if is_torchs else ():
        _check_settings(optimizer, group)
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in optimizer.param_groups]:
        return  # PyTorch refuses this one itself.
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    saved = [(name, group) for group in groups for name in group["params"]]
    names = {name for name, _ in saved}
    if is_standard(optimizer) and (strays := state.keys() - names) and names - state.keys():
        raise damaged(f"it holds state under {strays.pop()!r}, which is none of its parameters")
    for number, (weight, (name, group)) in enumerate(zip(weights, saved, strict=True)):
        entry = state.get(name, {})
        required = _state_keys(optimizer, group) if is_torchs else ()
        if is_standard(optimizer) and (fault := _fault_in(entry, required)):
            raise damaged(f"the state of {name_of(optimizer, number)} {fault}")
        for key, value in entry.items() if isinstance(entry, Mapping) else ():
            # Another library's optimizer may use the same name for a state of another shape.
            like = optimizer.state.get(weight, {}).get(key, weight if is_standard(optimizer) else None)
            is_comparable = isinstance(value, Tensor) and isinstance(like, Tensor) and not is_lazy(like)
            if is_comparable and _stem(key) in SHAPED_LIKE_THE_WEIGHT and value.shape != like.shape:
                raise ValueError(
                    f"The checkpoint's {key!r} has shape {list(value.shape)} for {name_of(optimizer, number)}. "
                    "Nothing was loaded. Build the model and the optimizer as they were when it was saved."
                )


def _check_settings(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    kind = type(optimizer).__name__
    for name, default in optimizer.defaults.items():
        if name in _REQUIRED_SETTINGS and name not in group:
            raise ValueError(
                f"The checkpoint has no {name!r}, so it was not saved by {kind}. Nothing was "
                "loaded. Build the optimizer as it was when it was saved."
            )
        if not (name.endswith("_fn") or _is_like(group.get(name, default), default)):
            raise damaged(f"its {name!r} is {group[name]!r:.60}, where {kind} has {default!r}")


def _is_like(value: Any, default: Any) -> bool:
    """A setting may come from NumPy, or from the list type of a configuration library."""
    if isinstance(default, (tuple, list)):
        is_sequence = isinstance(value, Collection) and not isinstance(value, (str, Mapping))
        is_sequence = is_sequence and getattr(value, "ndim", 1) == 1
        return is_sequence and len(value) == len(default) and all(map(_is_like, value, default))
    if default is None or isinstance(default, bool):
        return value is None or _is_number(value)
    return _is_number(value) or not _is_number(default)


def _is_number(value: Any) -> bool:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = 0 if getattr(value, "is_meta", False) else value.item()
    return isinstance(value, Real) and math.isfinite(value)


def _state_keys(optimizer: Optimizer, group: Mapping[str, Any]) -> tuple[str, ...]:
    optional = [key for flag, key in _FLAG_STATE.items() if flag in optimizer.defaults and group.get(flag)]
    return (*_STATE_KEYS.get(type(optimizer).__name__, ()), *optional)


def _fault_in(entry: Any, required: tuple[str, ...]) -> str | None:
    if not isinstance(entry, Mapping):
        return f"is a {type(entry).__name__}, not a dict"
    if entry and (missing := [key for key in required if entry.get(key) is None]):
        return f"has no {missing[0]!r}"
    for key, value in entry.items():
        is_meta = getattr(value, "is_meta", False)
        if _stem(key) in _COUNTERS and not (_is_number(value) and (is_meta or value >= 0)):
            return f"has {value!r:.60} as its {key!r}"
        if _stem(key) in SHAPED_LIKE_THE_WEIGHT and not (value is None or isinstance(value, Tensor)):
            return f"has a {type(value).__name__} as its {key!r}"
    return None


def _stem(key: Any) -> str:
    """A chain stores the state of a second step of one kind as, say, `exp_avg_2`."""
    return re.sub(r"_\d+$", "", str(key))
