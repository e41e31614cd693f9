"""Where rules keep their histories, and the checks on a checkpoint that brings some.

They lie in `param_groups[0]["gradvalve"]`, the one place that plain optimizers and
torch.distributed.checkpoint both carry uncast:

    {"version": 1, "histories": (("grads/ZClip/0", {...}), ...), "steps": ("Adam", "LR"), "steps_taken": 7}

A key is the place, the rule's class, and an index among the rules of that class there. `steps` is for a Chain only.
They are tuples because distributed checkpointing stores a tuple whole, whereas it wants every key and shape of a
dict or list to be there before loading. For the same reason `steps_taken` is there only once a rule has a use for it:
otherwise distributed checkpoints that were saved without it would not load.
"""

import itertools
import re
import sys
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from gradvalve._torch import optimizers, parallel
from gradvalve.engine.built_in import schedules_of
from gradvalve.engine.rule import fault_in_history, is_built_in
from gradvalve.optim import checkpoints
from gradvalve.optim.parameters import has_known_class, members, names_in
from gradvalve.rules import Rule, SkipSpike

KEY = "gradvalve"
VERSION = 1
COUNT = "steps_taken"
PATH = ("param_groups", 0, KEY)
_START_AFRESH = f'To start the histories afresh, delete ["param_groups"][0]["{KEY}"] from the state_dict.'


class RuleRegistry:
    """All the rules of one optimizer, by key. Its methods are that optimizer's `state_dict` hooks."""

    # Defaults on the class, since earlier pickles lack them.
    steps_taken = 0
    _steps_to_load = 0
    shared: frozenset[str] = frozenset()  # The keys of the rules that also span other optimizers.
    skipped_by: str | None = None  # The rule that has skipped a step, until a monitor has taken note.

    def __init__(self) -> None:
        self.rules: dict[str, Rule] = {}
        self.names: dict[int, str] = {}  # The parameters' names by number, for messages.
        self.notes: dict[str, dict[str, Any]] = {}  # Each rule's `Site.scratch`.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"names": {}, "notes": {}, **state})  # 0.1.0 had neither.

    def after_save(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
        if not has_known_class(optimizer):
            return
        stored = optimizer.param_groups[0].get(KEY, {})
        paths: list[checkpoints.Path] = [(*PATH, name) for name in stored]
        for i, (key, found) in enumerate(stored.get("histories", ())):
            paths.append(at := (*PATH, "histories", i, 1))
            # The state_dict shares the history with the optimizer, and a user's rule may yet delete entries from it.
            if key in self.rules and is_built_in(self.rules[key]):
                for name, value in found.items():
                    last_item = (len(value) - 1,) if isinstance(value, list) and value else ()
                    paths.append((*at, name, *last_item))
        checkpoints.list_contents(optimizer, checkpoint, paths, steps_taken(optimizer))

    def before_load(self, optimizer: Optimizer, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_structure(checkpoint, PATH)
        groups = checkpoint["param_groups"] = parallel.with_entry_intact(checkpoint["param_groups"], KEY)
        if groups and KEY in groups[0]:
            _check_form(groups[0][KEY])
            stored = _renumbered(groups[0][KEY], self.rules)
            checkpoint["param_groups"] = [{**groups[0], KEY: stored}, *groups[1:]]
            _check_histories(stored, self.rules, optimizer, self.shared)
        checkpoints.check_fit(optimizer, checkpoint)
        self._steps_to_load = checkpoints.listed_steps(checkpoint)

    def after_load(self, optimizer: Optimizer) -> None:
        self.steps_taken = self._steps_to_load
        self.make_entries(optimizer)

    def make_entries(self, optimizer: Optimizer) -> None:
        for key, rule in self.rules.items():
            if rule.keeps_history:
                history(optimizer, key)
            if isinstance(rule, SkipSpike) or schedules_of(rule):
                record(optimizer).setdefault(COUNT, self.steps_taken)


def registry_of(optimizer: Optimizer) -> Any:
    return optimizers.companion(optimizer, "claims")


def register(optimizer: Optimizer, placed: list[tuple[str, Rule]], *, shared: bool = False) -> list[str]:
    """Gives each (place, rule) its key, adopting a history that was loaded earlier."""
    registry = registry_of(optimizer) or RuleRegistry()
    rules, keys = dict(registry.rules), []
    for place, rule in placed:
        candidates = (f"{place}/{type(rule).__name__}/{index}" for index in itertools.count())
        keys.append(next(key for key in candidates if key not in rules))
        rules[keys[-1]] = rule
    spanning = registry.shared.union(keys if shared else ())
    if (stored := optimizer.param_groups[0].get(KEY)) is not None:
        _check_form(stored)
        _check_histories(stored, rules, optimizer, spanning)
    registry.rules, registry.shared = rules, spanning
    optimizers.install(optimizer, "claims", registry)
    registry.make_entries(optimizer)
    return keys


def learn_names(optimizer: Optimizer, module: object) -> None:
    """Lets messages name the parameters, if `module` is one. The longest name wins: it is from an outer module."""
    if (registry := registry_of(optimizer)) is not None and (names := names_in(module)):
        for number, weight, _ in members(optimizer):
            registry.names[number] = max(registry.names.get(number, ""), names.get(id(weight), ""), key=len)


def unregister(optimizer: Optimizer, keys: list[str], *, keeps_histories: bool = False) -> None:
    """The other rules keep their keys: a resumed run may attach all of them again, and remove these later."""
    registry = registry_of(optimizer)
    registry.rules = {key: rule for key, rule in registry.rules.items() if key not in keys}
    registry.notes = {key: notes for key, notes in registry.notes.items() if key not in keys}
    registry.shared, registry.steps_taken = registry.shared.difference(keys), steps_taken(optimizer)
    if (stored := optimizer.param_groups[0].get(KEY)) is not None:
        kept = tuple(
            pair for pair in stored["histories"] if pair[0] not in keys or (keeps_histories and pair[1])
        )
        # A new dict: a state_dict that was taken earlier holds the old one.
        optimizer.param_groups[0][KEY] = {**stored, "histories": kept}
        if not (kept or "steps" in stored or (COUNT in stored and registry.rules)):
            del optimizer.param_groups[0][KEY]


def _renumbered(stored: Any, rules: dict[str, Rule]) -> Any:
    """The record under the keys of these rules, if it differs only by the indices that removed rules left unused."""
    wanted = sorted((key for key, rule in rules.items() if rule.keeps_history), key=_split_key)
    saved = sorted(stored["histories"], key=lambda pair: _split_key(pair[0]))
    if [_split_key(pair[0])[0] for pair in saved] != [_split_key(key)[0] for key in wanted]:
        return stored
    renamed = {pair[0]: key for pair, key in zip(saved, wanted, strict=True)}
    return {**stored, "histories": tuple((renamed[pair[0]], *pair[1:]) for pair in stored["histories"])}


def _split_key(key: str) -> tuple[str, int]:
    stem, _, index = key.rpartition("/")
    return stem, int(index)


def record(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer.param_groups[0].setdefault(KEY, {"version": VERSION, "histories": ()})


def history(optimizer: Optimizer, key: str) -> dict[str, Any]:
    stored = record(optimizer)
    for name, found in stored["histories"]:
        if name == key:
            return found
    stored["histories"] = (*stored["histories"], (key, {}))
    return stored["histories"][-1][1]


def steps_taken(optimizer: Optimizer) -> int:
    """Since its first rule was attached. Those that a rule skipped count, and those that a GradScaler did do not."""
    unsaved = getattr(registry_of(optimizer), "steps_taken", 0)
    return optimizer.param_groups[0].get(KEY, {}).get(COUNT, unsaved)


def count_step(optimizer: Optimizer) -> None:
    if not parallel.is_making_state():
        count = registry_of(optimizer).steps_taken = steps_taken(optimizer) + 1
        if COUNT in (stored := optimizer.param_groups[0].get(KEY, {})):
            stored[COUNT] = count


def _check_form(stored: Any) -> None:
    version = stored.get("version") if isinstance(stored, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"The checkpoint's gradvalve record has format version {version}, and this release reads version "
            f"{VERSION}. Nothing was changed. Upgrade gradvalve. {_START_AFRESH}"
        )
    pairs: Any = stored.get("histories") if type(version) is int and version == VERSION else None
    is_list = isinstance(pairs, (tuple, list)) and all(map(_is_history, pairs))
    is_whole = is_list and type(count := stored.get(COUNT, 0)) is int and count >= 0
    if not is_whole or len(dict(pairs)) != len(pairs):
        raise ValueError(
            f"The checkpoint's gradvalve record is damaged. Nothing was changed. {_START_AFRESH}"
        )


def _is_history(pair: Any) -> bool:
    is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], dict)
    return is_pair and isinstance(pair[0], str) and re.fullmatch(r".+/.+/\d+", pair[0]) is not None


def _check_histories(
    stored: dict[str, Any], rules: dict[str, Rule], optimizer: Optimizer, shared: frozenset[str]
) -> None:
    saved = dict(stored["histories"])
    # Either alone is fine: a rule that is yet to be attached, or one that is new in this run.
    unused = [key for key in saved if key not in rules]
    missing = [key for key, rule in rules.items() if rule.keeps_history and key not in saved]
    if unused and missing:
        raise ValueError(
            f"The checkpoint holds a history for {unused}, but the optimizer's rules want one for {missing}. "
            f"Nothing was changed. Attach the rules that it was saved with first. {_START_AFRESH}"
        )
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    for key, found in saved.items():
        most = sys.maxsize if key in shared else count
        if found and key in rules and (reason := fault_in_history(rules[key], found, most)):
            raise ValueError(
                f"The checkpoint's history does not fit {rules[key]!r}: {reason}. Nothing was changed. "
                f"Give the rule the settings that it was saved with. {_START_AFRESH}"
            )


def rules_of(optimizer: Optimizer) -> dict[str, Rule]:
    """All the rules that are attached to it or chained in it, by keys such as "updates/ClipValue/0"."""
    return getattr(registry_of(optimizer), "rules", {})


def labelled_rules(optimizers: Sequence[Optimizer]) -> dict[str, Rule]:
    """By keys such as "grads/ClipNorm/0", to which all but the first optimizer add their number."""
    return {
        f"{key}/optimizer{i}" if i else key: rule
        for i, optimizer in enumerate(optimizers)
        for key, rule in rules_of(optimizer).items()
    }
