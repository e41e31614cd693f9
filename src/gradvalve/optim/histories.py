"""Where rules keep their histories, and the checks on a checkpoint that brings some.

They lie in `param_groups[0]["gradvalve"]`, the one spot that plain optimizers and
torch.distributed.checkpoint both carry uncast:

    {"version": 1, "histories": (("grads/ZClip/0", {...}), ...), "steps": ("Adam", "LR")}

A key is the place, the rule's class and its rank among its like. `steps` is for a Chain only. They are
tuples because distributed checkpointing stores a tuple whole, where it wants every key and shape of a dict
or list to be there before loading.
"""

import functools
import itertools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch import optimizers, parallel
from gradvalve.optim.parameters import Member, is_known, name_of
from gradvalve.rules import Context, Rule

KEY = "gradvalve"
VERSION = 1
_SHAPED_LIKE_THE_WEIGHT = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "grad_avg",
    "sum",
    "exp_inf",
    "acc_delta",
    "ax",
    "prev",
)
# A checkpoint that lacks one of an optimizer's settings of these names is from another kind of optimizer.
_TELLING_SETTINGS = (
    "betas",
    "momentum",
    "dampening",
    "alpha",
    "rho",
    "etas",
    "lr_decay",
    "lambd",
    "history_size",
)
_START_AFRESH = f'To start the histories afresh, delete ["param_groups"][0]["{KEY}"] from the state_dict.'


class Claims:
    """The rules of one optimizer, by the keys of their histories."""

    def __init__(self) -> None:
        self.rules: dict[str, Rule] = {}

    def before_load(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
        groups = checkpoint["param_groups"] = parallel.with_entry_intact(checkpoint["param_groups"], KEY)
        if groups and KEY in groups[0]:
            groups = checkpoint["param_groups"] = [
                {**groups[0], KEY: _without_gaps(groups[0][KEY], self.rules)},
                *groups[1:],
            ]
            _check_record(groups[0][KEY], self.rules, optimizer)
        _check_kind(optimizer, groups)
        if [len(group["params"]) for group in groups] != [
            len(group["params"]) for group in optimizer.param_groups
        ]:
            return  # PyTorch refuses this one itself.
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        saved_names = (name for group in groups for name in group["params"])
        for number, (weight, name) in enumerate(zip(weights, saved_names, strict=True)):
            for key in _SHAPED_LIKE_THE_WEIGHT:
                value = checkpoint["state"].get(name, {}).get(key)
                # Another library's optimizer may use the same name for a state of another shape.
                like = optimizer.state.get(weight, {}).get(key, weight if is_known(optimizer) else None)
                if isinstance(value, Tensor) and isinstance(like, Tensor) and value.shape != like.shape:
                    raise ValueError(
                        f"The checkpoint's {key!r} has shape {list(value.shape)} for {name_of(optimizer, number)}. "
                        "Nothing was loaded. Build the model and the optimizer as they were when it was saved."
                    )

    def after_load(self, optimizer: Optimizer) -> None:
        for key, rule in self.rules.items():
            if rule.keeps_history:
                history(optimizer, key)


def claim(optimizer: Optimizer, placed: list[tuple[str, Rule]]) -> list[str]:
    """Gives each (place, rule) its key, adopting a history that was loaded earlier."""
    claims = optimizers.companion(optimizer, "claims") or Claims()
    rules, keys = dict(claims.rules), []
    for place, rule in placed:
        candidates = (f"{place}/{type(rule).__name__}/{rank}" for rank in itertools.count())
        keys.append(next(key for key in candidates if key not in rules))
        rules[keys[-1]] = rule
    _check_record(optimizer.param_groups[0].get(KEY), rules, optimizer)
    claims.rules = rules
    optimizers.install(optimizer, "claims", claims)
    claims.after_load(optimizer)
    return keys


def release(optimizer: Optimizer, keys: list[str]) -> None:
    """The other rules keep their keys: a resumed run may attach all of them again, and remove these later."""
    claims = optimizers.companion(optimizer, "claims")
    claims.rules = {key: rule for key, rule in claims.rules.items() if key not in keys}
    if (stored := optimizer.param_groups[0].get(KEY)) is not None:
        kept = tuple(pair for pair in stored["histories"] if pair[0] not in keys)
        # A new dict: a state_dict that was taken earlier holds the old one.
        optimizer.param_groups[0][KEY] = {**stored, "histories": kept}
        if not kept and "steps" not in stored:
            del optimizer.param_groups[0][KEY]


def _without_gaps(stored: Any, rules: dict[str, Rule]) -> Any:
    """The record under the keys of these rules, if it differs only by the ranks that removed rules left empty."""
    wanted = sorted((key for key, rule in rules.items() if rule.keeps_history), key=_stem_and_rank)
    try:
        saved = sorted(stored["histories"], key=lambda pair: _stem_and_rank(pair[0]))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError):
        return stored
    if [_stem_and_rank(pair[0])[0] for pair in saved] != [_stem_and_rank(key)[0] for key in wanted]:
        return stored
    renamed = {pair[0]: key for pair, key in zip(saved, wanted, strict=True)}
    return {**stored, "histories": tuple((renamed[pair[0]], *pair[1:]) for pair in stored["histories"])}


def _stem_and_rank(key: str) -> tuple[str, int]:
    stem, _, rank = key.rpartition("/")
    return stem, int(rank)


def record(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer.param_groups[0].setdefault(KEY, {"version": VERSION, "histories": ()})


def history(optimizer: Optimizer, key: str) -> dict[str, Any]:
    stored = record(optimizer)
    for name, found in stored["histories"]:
        if name == key:
            return found
    stored["histories"] = (*stored["histories"], (key, {}))
    return stored["histories"][-1][1]


def context_for(
    optimizer: Optimizer, key: str, chosen: list[Member], weights: list[Tensor] | None = None
) -> Context:
    return Context(
        weights or [member.weight for member in chosen],
        [member.number for member in chosen],
        functools.partial(history, optimizer, key),
        functools.partial(name_of, optimizer),
    )


def _check_kind(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    for name in _TELLING_SETTINGS if type(optimizer).__module__.startswith("torch.optim.") else ():
        if name in optimizer.defaults and any(name not in group for group in groups):
            raise ValueError(
                f"The checkpoint has no {name!r}, so it was not saved by {type(optimizer).__name__}. Nothing was "
                "loaded. Build the optimizer as it was when it was saved."
            )


def _check_record(stored: Any, rules: dict[str, Rule], optimizer: Optimizer) -> None:
    if stored is None:
        return
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION:
        raise ValueError(
            f"The checkpoint's gradvalve record has format version {version!r}, and this release reads version "
            f"{VERSION}. Nothing was changed. Upgrade gradvalve. {_START_AFRESH}"
        )
    try:
        saved = {key: dict(found) for key, found in stored["histories"]}
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"The checkpoint's gradvalve record is damaged. Nothing was changed. {_START_AFRESH}"
        ) from None
    # Either alone is fine: a rule that is yet to be attached, or one that is new in this run.
    unclaimed = [key for key in saved if key not in rules]
    unserved = [key for key, rule in rules.items() if rule.keeps_history and key not in saved]
    if unclaimed and unserved:
        raise ValueError(
            f"The checkpoint holds a history for {unclaimed}, but the optimizer's rules want one for {unserved}. "
            f"Nothing was changed. Attach the rules that it was saved with first. {_START_AFRESH}"
        )
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    for key, found in saved.items():
        if found and key in rules and (reason := rules[key]._check_history(found, count)):
            raise ValueError(
                f"The checkpoint's history does not fit {rules[key]!r}: {reason}. Nothing was changed. "
                f"Give the rule the settings that it was saved with. {_START_AFRESH}"
            )
