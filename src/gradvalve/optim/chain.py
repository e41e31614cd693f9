"""An optimizer made of steps and rules."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gradvalve import interrupts, runner, trees
from gradvalve._torch import features
from gradvalve._torch.operators import never_compiled
from gradvalve._torch.optimizers import companion
from gradvalve.kernels.program import Op
from gradvalve.optim import checkpoints, freezing, histories, partitions
from gradvalve.optim.parameters import (
    Member,
    OverlapCheck,
    members,
    refuse_overlaps,
    trainable,
    writable_values,
)
from gradvalve.optim.state import match_state
from gradvalve.optim.steps import (
    LR,
    Adam,
    Momentum,
    Slice,
    Step,
    WeightDecay,
    checked_setting,
    warn_of_float16_squares,
)
from gradvalve.rules import ClipValue, Rule, SkipNonFinite, shards
from gradvalve.rules.flow import Flow
from gradvalve.rules.skipping import SkipStep
from gradvalve.runner import RuleLike

# What a group may ask for, and the step that would have to be there to do it.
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


class Chain(Optimizer):
    """An optimizer made of steps and rules, in any order: the gradient goes in, and what comes out is
    subtracted from the weights. `.grad` is left alone.

    Parameter groups override `lr`, `betas`, `momentum`, `eps` and `weight_decay`. If two steps have a
    setting or a state of the same name, the second one's is stored with `_2` after it.

    >>> from gradvalve.optim import LR, Adam, Chain
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = Chain([weight], gv.ClipNorm(1), Adam(), gv.ClipValue(0.5), LR(0.1))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([-0.0500])

    Attributes:
        steps: The steps and rules, in order.
    """

    def __init__(self, params: ParamsT, *steps: Step | RuleLike) -> None:
        if isinstance(params, (Step, Rule)):
            raise TypeError(
                "Chain takes the parameters first. Write Chain(model.parameters(), Adam(), LR(1e-3))."
            )
        features.OPTIMIZERS.require()
        self.steps = tuple(_flattened(steps))
        _check_order(self.steps)
        self._names = _stored_names(self.steps)
        defaults = {
            names[name]: value for step, names in self._parts() for name, value in step._settings.items()
        }
        super().__init__(params.parameters() if isinstance(params, torch.nn.Module) else params, defaults)
        self._keys = histories.claim(self, [("chain", step) for step in self.steps if isinstance(step, Rule)])
        histories.record(self)["steps"] = self._outline()
        histories.learn_names(self, params)
        partitions.check(self.steps, [member.weight for member in members(self)])
        weights = trainable(members(self))
        self._check_rules(weights)
        refuse_overlaps(self, weights)
        self._alarm, self._overlaps = freezing.FreezeAlarm(), OverlapCheck()
        freezing.warn_if_below_spacing(self._rules_after_lr(), weights)
        warn_of_float16_squares(self.steps, weights)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("steps", "_names", "_keys", "_alarm", "_overlaps")}
        return {**super().__getstate__(), **own}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group.update(self._settings_of(param_group))
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step, after calling `closure` if there is one, and returns what that returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._advance()
        return loss

    @never_compiled
    @torch.no_grad()
    def _advance(self) -> None:
        features.OPTIMIZERS.require()
        everyone = members(self)
        partial = partitions.check(self.steps, [member.weight for member in everyone])
        if not (stepping := [member for member in everyone if member.weight.grad is not None]):
            return
        weights = [member.weight for member in stepping]
        for group in self.param_groups:
            self._refuse_ignored_settings(group, "A parameter group")
        self._check_rules(weights)
        self._overlaps(self, weights)
        match_state(self, weights, [key for key in self._state_keys() if not key.startswith("step")])
        # Or Ctrl-C could leave the step counts and the histories ahead of the moments.
        deferral = interrupts.Deferral()
        try:
            deferral.start()
            self._update(stepping, partial)
            deferral.end()
        except BaseException:
            deferral.end()
            raise

    def _update(self, stepping: list[Member], partial: str | None) -> None:
        weights = [member.weight for member in stepping]
        targets = writable_values(weights)
        gradients: list[Any] = [weight.grad for weight in weights]
        if targets is not weights:
            gradients = list(map(shards.placed_like, weights, shards.summed(gradients)))
        flow = Flow(gradients, widen=True)
        flow.densify()
        keys, groups = iter(self._keys), [member.group for member in stepping]
        # Asking for a parameter's state creates it, which a skipped or stateless step must not do.
        states = functools.cache(
            lambda: [self.state[weight] for weight in weights] if self._state_keys() else []
        )
        rescaled: bool | Tensor = False
        try:
            for step, names in zip(self.steps, self._names, strict=True):
                if isinstance(step, Step):
                    flow.add(step._op(Slice(weights, groups, states(), names)))
                    rescaled = False if isinstance(step, LR) else rescaled
                else:
                    step._run(flow, context := histories.context_for(self, next(keys), stepping, partial))
                    rescaled = rescaled if type(step) is ClipValue else rescaled | context._acted
        except SkipStep:
            if (hooks := companion(self, "hooks")) is not None:
                hooks.note_skipped_step()
            return
        if limits := self._rules_after_lr():
            scalars = freezing.tolerances(limits, targets), *freezing.final_bounds(self.steps), rescaled * 1.0
            flow.finish(Op("confine", (targets,), scalars, self._alarm))
        else:
            flow.finish(Op("subtract", (targets,)))

    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. The torch.optim optimizer that the chain spells can load it too."""
        checkpoint = super().state_dict()
        kinds = {type(step) for step in self.steps}
        # Keys that torch's optimizers expect of every group, with the values that do nothing.
        neutral: dict[str, Any] = {"weight_decay": 0.0}
        if Momentum not in kinds and Adam not in kinds:
            neutral |= {"momentum": 0.0, "dampening": 0.0}
        if (decoupled := self._decay_is_decoupled()) is not None:
            neutral["decoupled_weight_decay"] = decoupled
        checkpoint["param_groups"] = [{**neutral, **group} for group in checkpoint["param_groups"]]
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`, also from the torch.optim optimizer that the chain spells."""
        checkpoints.check_structure(state_dict, histories.PATH)
        try:
            groups = [
                {**group, **self._settings_of(group, stored=True)} for group in state_dict["param_groups"]
            ]
            self._check_checkpoint(state_dict["param_groups"], state_dict["state"])
        except TypeError as error:
            raise checkpoints.damaged(str(error).partition(". Write")[0]) from None
        super().load_state_dict({**state_dict, "param_groups": groups})
        histories.record(self)["steps"] = self._outline()

    def _parts(self) -> list[tuple[Step, dict[str, str]]]:
        return [
            (step, names)
            for step, names in zip(self.steps, self._names, strict=True)
            if isinstance(step, Step)
        ]

    def _state_keys(self) -> set[str]:
        return {names[key] for step, names in self._parts() for key in step._state_keys()}

    def _outline(self) -> tuple[str, ...]:
        """What gives the state its meaning. Rules and decay may come and go between runs."""
        return tuple(type(step).__name__ for step, _ in self._parts() if not isinstance(step, WeightDecay))

    def _rules_after_lr(self) -> list[Rule]:
        after = itertools.dropwhile(lambda step: not isinstance(step, LR), self.steps)
        return [step for step in after if isinstance(step, Rule)]

    def _decay_is_decoupled(self) -> bool | None:
        kinds = [type(step) for step in self.steps]
        return (
            kinds.index(WeightDecay) > kinds.index(Adam) if WeightDecay in kinds and Adam in kinds else None
        )

    def _check_rules(self, weights: list[Tensor]) -> None:
        for step in self.steps:
            if isinstance(step, Rule):
                step._check(weights)

    def _settings_of(self, group: dict[str, Any], *, stored: bool = False) -> dict[str, Any]:
        """Every step's settings for a group, checked."""
        settings = {
            names[name]: checked_setting(name, group.get(names[name], group.get(name, default)))
            for step, names in self._parts()
            for name, default in step._settings.items()
        }
        self._refuse_ignored_settings(
            {**group, **settings}, "The checkpoint" if stored else "A parameter group"
        )
        return settings

    def _refuse_ignored_settings(self, group: dict[str, Any], source: str) -> None:
        """It runs at every step too, since a schedule may write any key into a group."""
        for key, name, step in self._fixed_settings:
            if bool(group.get(key, step._settings[name])) != step._settings[name]:
                raise ValueError(
                    f"{source} has {name}={group[key]}, but the chain has {step!r}, and that holds for every group. "
                    f"Write {type(step).__name__}({name}={group[key]})."
                )
        for name in self._unused_settings:
            if (value := group.get(name)) is not None and (
                value.any() if isinstance(value, Tensor) else value
            ):
                raise ValueError(
                    f"{source} has {name}={value}, which no step of this chain would use. "
                    f"Add {_NEEDS[name]} to the chain, or leave {name} out."
                )

    @functools.cached_property
    def _fixed_settings(self) -> list[tuple[str, str, Step]]:
        """Each with its key in a group, its own name and its step."""
        return [(names[name], name, step) for step, names in self._parts() for name in step._fixed]

    @functools.cached_property
    def _unused_settings(self) -> list[str]:
        return [name for name in _NEEDS if not any(name in step._settings for step, _ in self._parts())]

    def _check_checkpoint(self, groups: list[dict[str, Any]], state: dict[Any, dict[str, Any]]) -> None:
        record = groups[0].get(histories.KEY) if groups else None
        saved = record.get("steps") if isinstance(record, dict) else None
        if saved is not None and not (
            isinstance(saved, (tuple, list)) and all(isinstance(n, str) for n in saved)
        ):
            raise checkpoints.damaged("it does not name the steps of its chain")
        if not all(isinstance(entry, dict) for entry in state.values()):
            raise checkpoints.damaged("the state of a parameter is not a dict")
        outline = self._outline() if saved is None else tuple(saved)
        # Another optimizer's checkpoint may lack a setting, and so may one from before a WeightDecay was added.
        own = [
            names[name]
            for step, names in self._parts()
            for name in step._settings
            if type(step) is not WeightDecay
        ]
        lost = [
            name for name in (["lr"] if saved is None else own) if any(name not in group for group in groups)
        ]
        wanted = self._state_keys()
        held = [{key for key, value in entry.items() if value is not None} for entry in state.values()]
        odd = next((keys for keys in held if keys and keys != wanted), None)
        decoupled = self._decay_is_decoupled()
        if outline != self._outline():
            reason = f"was saved from a chain of {', '.join(outline)}, and this one is {', '.join(self._outline())}"
        elif lost:
            reason = f"has no {lost[0]!r}"
        elif odd is not None:
            reason = f"keeps the state {sorted(odd)}, and this chain keeps {sorted(wanted)}"
        elif decoupled is not None and any(
            checked_setting("decoupled", group.get("decoupled_weight_decay", decoupled)) != decoupled
            and group.get("weight_decay", self.defaults["weight_decay"])
            for group in groups
        ):
            reason = (
                f"has its weight decay {'before' if decoupled else 'after'} Adam, and this chain does not"
            )
        else:
            return
        raise ValueError(
            f"The checkpoint {reason}. Nothing was loaded. Build the chain as it was when it was saved."
        )


def _flattened(steps: Any) -> Iterator[Step | Rule]:
    for step in trees.unnested(steps):
        if isinstance(step, Step):
            yield step
        elif isinstance(step, Optimizer):
            raise TypeError(
                f"A Chain cannot hold torch's {type(step).__name__}. Use the steps of gv.optim, "
                "or add rules to that optimizer with gv.attach."
            )
        else:
            yield from runner.resolve(step, "Chain", at_optimizer=True)


def _check_order(steps: tuple[Step | Rule, ...]) -> None:
    rates = sum(isinstance(step, LR) for step in steps)
    if rates != 1:
        raise ValueError(
            f"A Chain needs exactly one LR, and this one has {rates}. Write, say, "
            "Chain(params, Adam(), LR(1e-3)); for a second factor there is gv.Scale."
        )
    if any(isinstance(step, SkipNonFinite) for step in steps[1:]):
        raise ValueError(
            "SkipNonFinite must come first in a Chain, before anything has changed the state or hidden an inf. "
            "Write Chain(params, SkipNonFinite(), ...)."
        )


def _stored_names(steps: tuple[Step | Rule, ...]) -> list[dict[str, str]]:
    """For each step, where its settings and state are stored."""
    uses: dict[str, int] = {}
    stored = []
    for step in steps:
        own = (*step._settings, *step._state_keys()) if isinstance(step, Step) else ()
        uses.update({name: uses.get(name, 0) + 1 for name in own})
        stored.append({name: name if uses[name] == 1 else f"{name}_{uses[name]}" for name in own})
    return stored
