"""The rules of one call to `attach`, and how they act on gradients, updates, weights and state."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch.tensors import is_dispatch_subclass
from gradvalve.engine import shards, storage
from gradvalve.engine.built_in import at_step, schedules_of
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import Rules, check_rules, may_raise
from gradvalve.kernels.program import Op
from gradvalve.optim import freezing, histories, parameters, sites, weight_copies
from gradvalve.optim.joint import JointGradients
from gradvalve.optim.parameters import Member, OverlapCheck, describe, is_standard, transform_gradients
from gradvalve.optim.selection import Selection

GRADS, UPDATES, WEIGHTS, STATE = "grads", "updates", "weights", "state."
ONE_OF_SEVERAL = (
    "Each of several optimizers has its updates, weights and state only after its own step, so no norm can span them "
    "all. Take a norm for each tensor (per_tensor=True), attach this rule to each optimizer by itself, or make one "
    "gv.optim.Chain of them with Route."
)


class Attachment:
    """`places` has the rules under "grads", "updates", "weights" and "state.<key>". `only` is `params=`, if given.

    A call with several optimizers makes one for each. Those are `siblings`, and `joint` runs their "grads".
    """

    # Defaults on the class, since earlier pickles lack them.
    siblings: Sequence["Attachment"] = ()
    joint: JointGradients | None = None
    _scheduled: Mapping[str, Rules] = {}  # The places that have schedules, with this step's values.
    _selection: "Selection | None" = None
    _why_partial: str | None = None

    def __init__(self, places: dict[str, Rules], only: list[Tensor] | None) -> None:
        self.places, self.only = places, only
        self.keys: dict[str, list[str]] = {}
        self._alarm, self._overlaps = freezing.FreezeAlarm(), OverlapCheck()
        self._state_is_known = not self.state_keys  # Whether a step has shown that the optimizer keeps them.

    @property
    def state_keys(self) -> list[str]:
        return [place.removeprefix(STATE) for place in self.places if place.startswith(STATE)]

    def register_rules(self, optimizer: Optimizer, *, is_first: bool) -> None:
        own = self.places if is_first else self._own_places
        placed = [(place, rule) for place, rules in own.items() for rule in rules]
        keys = iter(histories.register(optimizer, placed, shared=bool(self.siblings)))
        self.keys = {place: [next(keys) for _ in rules] for place, rules in own.items()}

    @property
    def _own_places(self) -> dict[str, Rules]:
        return {place: rules for place, rules in self.places.items() if place != GRADS or not self.siblings}

    @property
    def rewrites_weights(self) -> bool:
        return UPDATES in self.places or WEIGHTS in self.places

    def rules_at(self, place: str) -> Rules:
        return self._scheduled.get(place) or self.places.get(place, ())

    def update_selection(self, members: list[Member], params: object = None) -> None:
        """Brings `params=` up to date with the optimizer's parameters. `attach` passes that argument, once."""
        if self.only is not None:
            self._selection = self._selection or Selection(members, params)
            self.only = self._selection.update(self.only, members)

    def chosen(self, members: list[Member]) -> list[Member]:
        if self.only is None:
            return members
        wanted = {id(weight) for weight in self.only}
        return [member for member in members if id(member.weight) in wanted]

    def may_fail_after_the_step(self, optimizer: Optimizer, members: list[Member]) -> bool:
        """If so, the snapshot must have all the weights, so that the step can be undone."""
        late = [rule for place, rules in self.places.items() if place != GRADS for rule in rules]
        on_state = [rule for key in self.state_keys for rule in self.places[STATE + key]]
        # The state of a parameter that gets its first gradient later may have a shape that these rules refuse.
        may_refuse = any(rule.needs_weights or getattr(rule, "dim", None) is not None for rule in on_state)
        if on_state and not is_standard(optimizer):  # Or it may be quantised.
            may_refuse |= any(w.grad is not None and not optimizer.state.get(w) for _, w, _ in members)
        return not self._state_is_known or may_raise(late) or may_refuse

    def check(self, optimizer: Optimizer, members: list[Member], *, is_stepping: bool = False) -> None:
        """Raises every error that can be foreseen, so that it comes before the step changes anything."""
        step = functools.partial(sites.present_step, [optimizer]) if is_stepping else None
        self._scheduled = {
            place: tuple(at_step(rule, step) for rule in rules)
            for place, rules in (self._own_places if is_stepping else self.places).items()
            if any(map(schedules_of, rules))
        }
        every_rule = [rule for rules in self.places.values() for rule in rules]
        self._why_partial = parameters.refuse_partitions(every_rule, [member.weight for member in members])
        self._why_partial = self._why_partial or (ONE_OF_SEVERAL if self.siblings else None)
        weights = parameters.trainable(self.chosen(members))
        if self.rewrites_weights:
            (self._overlaps if is_stepping else parameters.refuse_overlaps)(optimizer, weights)
            weight_copies.refuse_swapped_weights(optimizer)
        for place in self._own_places if is_stepping else self.places:
            check_rules(self.rules_at(place), [] if place.startswith(STATE) else weights)
            if place.startswith(STATE):
                _refuse_quantised(optimizer, weights, place.removeprefix(STATE))

    def on_gradients(self, optimizer: Optimizer, stepping: list[Member], why_no_skip: str | None) -> None:
        if self.joint is not None:
            pairs = zip(self.siblings, map(parameters.members, self.joint.optimizers), strict=True)
            return self.joint.on_gradients(optimizer, list(itertools.starmap(_selected, pairs)), why_no_skip)
        if not (chosen := self.chosen(stepping)):
            return None
        taken = {member.number for member in chosen}
        others = [member.weight for member in stepping if member.number not in taken]
        weights = [member.weight for member in chosen]
        run = functools.partial(self._run, GRADS, optimizer=optimizer, chosen=chosen, why_no_skip=why_no_skip)
        return transform_gradients(weights, run, others)

    def on_updates(self, optimizer: Optimizer, stepping: list[Member], before: dict[int, Tensor]) -> None:
        if not (chosen := self.chosen(stepping)):
            return
        weights, old = [member.weight for member in chosen], [before[member.number] for member in chosen]
        flow = Flow.of_changes(old, weights)
        new = flow.program[0].buffers[1]
        self._run(UPDATES, flow, optimizer, chosen, list(map(storage.from_values, weights, old)))
        if not flow.is_untouched:
            tolerances = freezing.tolerances(self.rules_at(UPDATES), new)
            flow.finish(Op("replace_update", (old, new), (tolerances,), self._alarm))

    def on_weights(self, optimizer: Optimizer, everyone: list[Member]) -> None:
        """All that are trained, with a gradient in this step or not, so that a norm always spans the same ones."""
        chosen = [m for m in self.chosen(everyone) if parameters.trainable([m]) or m.weight.grad is not None]
        if not chosen:
            return
        weights = [member.weight.detach() for member in chosen]
        targets = parameters.writable_values(weights)
        self._run(WEIGHTS, flow := Flow(weights), optimizer, chosen)
        if not flow.is_untouched:
            flow.finish(Op("store", (targets,)))

    def on_state(self, optimizer: Optimizer, stepping: list[Member]) -> None:
        if not (chosen := self.chosen(stepping)):
            return
        holders = {key: self._holders(optimizer, chosen, key) for key in self.state_keys}
        for key, members in holders.items():
            if members:
                self._on_state_key(optimizer, members, key)
        self._state_is_known = True

    def _on_state_key(self, optimizer: Optimizer, holders: list[Member], key: str) -> None:
        states = [optimizer.state[member.weight] for member in holders]
        tensors = [state[key] for state in states]
        check_rules(rules := self.rules_at(STATE + key), tensors)
        rule = next((rule for rule in rules if rule.needs_weights), None)
        if rule is not None and any(t.shape != m.weight.shape for t, m in zip(tensors, holders, strict=True)):
            raise ValueError(
                f"{rule!r} needs tensors shaped like the weights, and {key!r} is not. Use ClipNorm."
            )
        flow = Flow(tensors)
        self._run(STATE + key, flow, optimizer, holders)
        flow.write_back(lambda i, result: states[i].update({key: result}), [])

    def _holders(self, optimizer: Optimizer, chosen: list[Member], key: str) -> list[Member]:
        """Those that have this state. At the first step it is an error if none has."""
        _refuse_quantised(optimizer, [member.weight for member in chosen], key)
        kept = [_clippable(optimizer.state.get(member.weight, {})) for member in chosen]
        holders = [member for member, keys in zip(chosen, kept, strict=True) if key in keys]
        if not holders and not self._state_is_known:
            _refuse_quantised(optimizer, [member.weight for member in chosen], None)
            raise ValueError(_unknown_key(type(optimizer).__name__, key, sorted(set().union(*kept))))
        return holders

    def _run(
        self,
        place: str,
        flow: Flow,
        optimizer: Optimizer,
        chosen: list[Member],
        weights: Any = None,
        why_no_skip: str | None = sites.TOO_LATE_TO_SKIP,
    ) -> None:
        weights, indices = weights or [m.weight for m in chosen], [m.number for m in chosen]
        share = (self.siblings.index(self), len(self.siblings)) if self.siblings else (0, 1)
        for rule, key in zip(self.rules_at(place), self.keys[place], strict=True):
            site = sites.RuleSite([optimizer], key, weights, indices, self._why_partial, why_no_skip, share)
            site.run(rule, flow)


def _selected(attachment: Attachment, members: list[Member]) -> list[Member]:
    attachment.update_selection(members)
    return attachment.chosen(members)


def _refuse_quantised(optimizer: Optimizer, weights: list[Tensor], key: str | None) -> None:
    """Refuses to clip quantised state, or the scales that are kept beside it. A `key` of None means any."""
    for weight in () if is_standard(optimizer) else weights:
        state = optimizer.state.get(weight, {})
        packed = [name for name, value in state.items() if _is_quantised(value, weight)]
        if not packed or (key is not None and key not in state):
            continue
        if key is None or key in packed or getattr(state[key], "shape", None) != weight.shape:
            raise ValueError(
                f"{type(optimizer).__name__} keeps {' and '.join(map(repr, packed))} quantised for "
                f"{describe(optimizer, weight)}, so attach(state=...) cannot clip its state. Clip the gradient or "
                "the update instead, as in attach(optimizer, grads=ClipNorm(1.0))."
            )


def _is_quantised(value: object, weight: Tensor) -> bool:
    """bitsandbytes keeps bytes, and torchao a tensor subclass that holds them."""
    if not isinstance(value, Tensor) or value.numel() != weight.numel() or value.dtype is torch.bool:
        return False
    part = shards.local(value)
    return part.itemsize == 1 or (is_dispatch_subclass(part) and type(part) is not type(shards.local(weight)))


def _clippable(state: dict[str, Any]) -> set[str]:
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}
    return {key for key, value in tensors.items() if value.is_floating_point() or value.is_complex()}


def _unknown_key(optimizer: str, key: str, kept: list[str]) -> str:
    if not kept:
        return (
            f"attach(state=...) names {key!r}, but this {optimizer} keeps no state to clip. "
            "Give it a momentum, or write updates=ClipValue(...) instead."
        )
    best = next((name for name in ("momentum_buffer", "exp_avg") if name in kept), None)
    return (
        f"attach(state=...) names {key!r}, but {optimizer} keeps {' and '.join(map(repr, kept))}. "
        f'To clip {"its momentum" if best else "one"}, write state={{"{best or kept[0]}": ClipValue(1.0)}}.'
    )
