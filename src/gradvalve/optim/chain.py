"""An optimizer made of steps and rules."""

import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gradvalve import interrupts, trees
from gradvalve._torch import features
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.optimizers import companion
from gradvalve.engine import shards
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import RuleLike, check_rules, resolve, run_rule
from gradvalve.kernels import capture
from gradvalve.kernels.program import Op
from gradvalve.optim import checkpoints, freezing, histories, parameters
from gradvalve.optim.parameters import Member, OverlapCheck, members, refuse_partitions, writable_values
from gradvalve.optim.step_state import Batch, PythonSteps, free_name, is_on_device_of, match_state
from gradvalve.optim.steps import (
    LR,
    Adam,
    BuiltInStep,
    Momentum,
    Step,
    WeightDecay,
    checked_setting,
    is_fused,
    warn_of_float16_squares,
)
from gradvalve.rules import ClipValue, Rule, SkipNonFinite
from gradvalve.rules.skipping import SkipStep

_RESERVED = {"params", "param_names", histories.KEY}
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


class Chain(Optimizer):
    """An optimizer made of steps and rules, in any order: the gradient goes in, and what comes out is
    subtracted from the weights. `.grad` is left alone.

    Parameter groups override `lr`, `betas`, `momentum`, `eps` and `weight_decay`. If two steps have a
    setting or a state of the same name, the second one's is stored with `_2` after it. The built-in steps get
    their names before any step of your own.

    >>> from gradvalve.optim import LR, Adam, Chain
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = Chain([weight], gv.ClipNorm(1), Adam(), gv.ClipValue(0.5), LR(0.1))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([-0.0500])

    Args:
        params: Parameters, parameter groups or a module.
        *steps: Steps and rules, with exactly one `LR` among them.
        capturable: Keeps the step counts on the weights' device, so that `step()` can be captured in a CUDA graph.

    Attributes:
        steps: The steps and rules, in order.
    """

    _capturable = False  # On the class, since earlier pickles lack it.

    def __init__(self, params: ParamsT, *steps: Step | RuleLike, capturable: bool = False) -> None:
        if isinstance(params, (Step, Rule)):
            raise TypeError(
                "Chain takes the parameters first. Write Chain(model.parameters(), Adam(), LR(1e-3))."
            )
        features.OPTIMIZERS.require()
        self.steps = tuple(_flattened(steps))
        _check_order(self.steps)
        self._names = _stored_names(self.steps)
        defaults = {key: step.defaults[name] for step, name, key in self._settings}
        self._capturable = bool(capturable)
        if capturable:  # torch.optim reads it from the groups of a checkpoint.
            defaults.setdefault("capturable", True)
        super().__init__(params.parameters() if isinstance(params, torch.nn.Module) else params, defaults)
        self._keys = histories.register(self, [("chain", rule) for rule in self._rules])
        histories.record(self)["steps"] = self._step_names()
        histories.learn_names(self, params)
        refuse_partitions(self._rules, [member.weight for member in members(self)])
        weights = parameters.trainable(members(self))
        check_rules(self._rules, weights)
        parameters.refuse_overlaps(self, weights)
        self._alarm, self._overlaps = freezing.FreezeAlarm(), OverlapCheck()
        freezing.warn_if_below_spacing(self._rules_after_lr(), weights)
        warn_of_float16_squares(self.steps, weights)

    def __getstate__(self) -> dict[str, Any]:
        names = ("steps", "_names", "_keys", "_alarm", "_overlaps", "_capturable")
        own = {name: getattr(self, name) for name in names}
        return {**super().__getstate__(), **own}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            param_group.update(self._settings_of(param_group, "A parameter group"))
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
        why_partial = refuse_partitions(self._rules, [member.weight for member in everyone])
        if not (stepping := [member for member in everyone if member.weight.grad is not None]):
            return
        weights = [member.weight for member in stepping]
        for group in self.param_groups:
            self._refuse_ignored_settings(group, "A parameter group")
        check_rules(self._rules, weights)
        self._overlaps(self, weights)
        if capture.is_capturing(weights[0].device):
            self._check_capture(weights)
        match_state(self, weights, [key for key in self._fused_keys if not key.startswith("step")])
        # Otherwise Ctrl-C could leave the step counts and the histories ahead of the moments.
        deferral = interrupts.Deferral()
        try:
            deferral.start()
            self._update(stepping, why_partial)
            deferral.end()
        except BaseException:
            deferral.end()
            raise

    def _check_capture(self, weights: list[Tensor]) -> None:
        """Refuses what a replay would get wrong. Rules and the user's steps are checked as they run."""
        refuse = functools.partial(capture.refuse, weights[0].device, "This Chain")
        if not self._capturable and any(key.startswith("step") for key in self._fused_keys):
            refuse("it counts its steps on the host", "Write Chain(..., capturable=True).")
        for weight in weights:
            state = self.state.get(weight, {})
            if not all(is_on_device_of(weight, state.get(key)) for key in self._fused_keys):
                refuse(*capture.FIRST_STEP)
        if self._python_steps and any(self._python_steps.first_states(self, weights)):
            refuse(*capture.FIRST_STEP)
        if any(
            getattr(group[key], "is_cpu", False) for group in self.param_groups for *_, key in self._settings
        ):
            refuse(*capture.ON_THE_CPU)

    def _update(self, stepping: list[Member], why_partial: str | None) -> None:
        weights, groups = [member.weight for member in stepping], [member.group for member in stepping]
        targets = writable_values(weights)
        gradients: list[Any] = [weight.grad for weight in weights]
        if targets is not weights:
            gradients = list(map(shards.placed_like, weights, shards.summed(gradients)))
        flow = Flow(gradients, widen=True)
        flow.densify()
        python_steps, keys = self._python_steps, iter(self._keys)
        firsts = python_steps.first_states(self, weights) if python_steps else []

        @functools.cache
        def states() -> list[dict[str, Any]]:
            """Asking for a parameter's state creates it, which a skipped or stateless step must not do."""
            for weight, first in zip(weights, firsts, strict=False):
                self.state[weight].update(first)
            return [self.state[weight] for weight in weights] if self._fused_keys or python_steps else []

        rescaled: bool | Tensor = False  # Whether a rule after LR, other than ClipValue, has acted.
        try:
            for position, (step, names) in enumerate(zip(self.steps, self._names, strict=True)):
                if isinstance(step, Rule):
                    context = histories.context_for(self, next(keys), stepping, why_partial)
                    acted = run_rule(step, flow, context)
                    rescaled = rescaled if type(step) is ClipValue else rescaled | acted
                    continue
                batch = Batch(weights, groups, states(), names, self._capturable)
                if python_steps and position in python_steps.steps:
                    flow.restart(python_steps.run(position, flow.tensors(), batch))
                elif isinstance(step, BuiltInStep):
                    flow.add(step._fused(batch))
                rescaled = False if isinstance(step, LR) else rescaled
        except SkipStep:
            if (hooks := companion(self, "hooks")) is not None:
                hooks.note_skipped_step()
            return
        if limits := self._rules_after_lr():
            scalars = freezing.tolerances(limits, targets), *freezing.final_bounds(self.steps), rescaled * 1.0
            flow.finish(Op("subtract_limited", (targets,), scalars, self._alarm))
        else:
            flow.finish(Op("subtract", (targets,)))

    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. The equivalent `torch.optim` optimizer, if there is one, can load it too."""
        checkpoint = super().state_dict()
        # Keys that torch's optimizers expect of every group, with the values that do nothing.
        neutral: dict[str, Any] = {"weight_decay": 0.0}
        if not any(isinstance(step, (Momentum, Adam)) for step in self.steps):
            neutral |= {"momentum": 0.0, "dampening": 0.0}
        if (decoupled := self._decay_is_decoupled()) is not None:
            neutral["decoupled_weight_decay"] = decoupled
        checkpoint["param_groups"] = [{**neutral, **group} for group in checkpoint["param_groups"]]
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`, also from the equivalent `torch.optim` optimizer."""
        checkpoints.check_structure(state_dict, histories.PATH)
        saved_groups = state_dict["param_groups"]
        try:
            groups = [{**group, **self._settings_of(group, "The checkpoint")} for group in saved_groups]
            self._check_checkpoint(saved_groups, state_dict["state"])
        except TypeError as error:
            raise checkpoints.damaged(str(error).partition(". Write")[0]) from None
        super().load_state_dict({**state_dict, "param_groups": groups})
        histories.record(self)["steps"] = self._step_names()
        # The chain decides where its counts are, unless a step has a setting of that name.
        is_setting = any(key == "capturable" for *_, key in self._settings)
        for group in self.param_groups:
            if not is_setting and (self._capturable or "capturable" in group):
                group["capturable"] = self._capturable
        # PyTorch casts every tensor but "step" to the weight's dtype, and bfloat16 cannot count past 256.
        # It also takes a string for a sequence, and garbles it.
        for group, saved in zip(self.param_groups, groups, strict=True):
            for weight, name in zip(group["params"], saved["params"], strict=True):
                for key, value in state_dict["state"].get(name, {}).items():
                    if re.fullmatch(r"step_\d+", str(key)) or isinstance(value, str):
                        self.state[weight][key] = copy.deepcopy(value)

    @functools.cached_property
    def _settings(self) -> list[tuple[Step, str, str]]:
        """Every setting: its step, the step's name for it, and its key in a parameter group."""
        pairs = zip(self.steps, self._names, strict=True)
        return [(s, name, keys[name]) for s, keys in pairs if isinstance(s, Step) for name in s.defaults]

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        return [step for step in self.steps if isinstance(step, Rule)]

    @functools.cached_property
    def _fused_keys(self) -> set[str]:
        """The keys that the fused steps use in each parameter's state."""
        return {key for names in self._names for key in names.values()} - {key for *_, key in self._settings}

    @functools.cached_property
    def _python_steps(self) -> PythonSteps | None:
        steps = {i: s for i, s in enumerate(self.steps) if isinstance(s, Step) and not is_fused(s)}
        return PythonSteps(steps, self._fused_keys) if steps else None

    def _step_names(self) -> tuple[str, ...]:
        """The steps that a checkpoint must have been saved with. Rules and weight decay may differ between runs."""
        return tuple(type(step).__name__ for step in self.steps if not isinstance(step, (Rule, WeightDecay)))

    def _rules_after_lr(self) -> list[Rule]:
        after = itertools.dropwhile(lambda step: not isinstance(step, LR), self.steps)
        return [step for step in after if isinstance(step, Rule)]

    def _decay_is_decoupled(self) -> bool | None:
        """Whether `WeightDecay` comes after `Adam`, as in AdamW. None unless the chain has both."""
        is_adam = [isinstance(step, Adam) for step in self.steps if isinstance(step, (Adam, WeightDecay))]
        return is_adam[0] if any(is_adam) and not all(is_adam) else None

    def _settings_of(self, group: dict[str, Any], source: str) -> dict[str, Any]:
        """Every step's settings for a group, checked. `source` names the group in an error."""
        settings = {}
        for step, name, key in self._settings:
            value = group.get(key, group.get(name, step.defaults[name]))
            settings[key] = checked_setting(name, value) if isinstance(step, BuiltInStep) else value
        self._refuse_ignored_settings({**group, **settings}, source)
        return settings

    def _refuse_ignored_settings(self, group: dict[str, Any], source: str) -> None:
        """It runs at every step too, since a schedule may write any key into a group."""
        for step, name, key in self._fixed_settings:
            if bool(group.get(key, step.defaults[name])) != step.defaults[name]:
                raise ValueError(
                    f"{source} has {name}={group[key]}, but the chain has {step!r}, and that holds for every group. "
                    f"Write {type(step).__name__}({name}={group[key]})."
                )
        for name in self._unused_settings:
            value = group.get(name)
            if value is not None and (value.any() if isinstance(value, Tensor) else value):
                raise ValueError(
                    f"{source} has {name}={value}, which no step of this chain would use. "
                    f"Add {_NEEDS[name]} to the chain, or leave {name} out."
                )

    @functools.cached_property
    def _fixed_settings(self) -> list[tuple[Step, str, str]]:
        return [(s, n, key) for s, n, key in self._settings if isinstance(s, BuiltInStep) and n in s._fixed]

    @functools.cached_property
    def _unused_settings(self) -> list[str]:
        used = {name for _, name, _ in self._settings}
        return [name for name in _NEEDS if name not in used]

    def _check_checkpoint(self, groups: list[dict[str, Any]], state: dict[Any, dict[str, Any]]) -> None:
        record = groups[0].get(histories.KEY) if groups else None
        saved = record.get("steps") if isinstance(record, dict) else None  # None if it is not from a Chain.
        is_named = isinstance(saved, (tuple, list)) and all(isinstance(name, str) for name in saved)
        if saved is not None and not is_named:
            raise checkpoints.damaged("it does not name the steps of its chain")
        if not all(isinstance(entry, dict) for entry in state.values()):
            raise checkpoints.damaged("the state of a parameter is not a dict")
        if saved is not None and tuple(saved) != (names := self._step_names()):
            raise _misfit(f"was saved from a chain of {', '.join(saved)}, and this one is {', '.join(names)}")
        # Another optimizer's checkpoint may lack a setting, and so may one from before a WeightDecay was added.
        own = [key for step, _, key in self._settings if not isinstance(step, WeightDecay)]
        for key in ["lr"] if saved is None else own:
            if any(key not in group for group in groups):
                raise _misfit(f"has no {key!r}")
        wanted = self._fused_keys
        for entry in state.values():
            held = {key for key, value in entry.items() if value is not None}
            # `PythonSteps` checks its own keys, at the next step.
            if held and not (held >= wanted if self._python_steps else held == wanted):
                raise _misfit(f"keeps the state {sorted(held)}, and this chain keeps {sorted(wanted)}")
        if (decoupled := self._decay_is_decoupled()) is not None and any(
            checked_setting("decoupled", group.get("decoupled_weight_decay", decoupled)) != decoupled
            and group.get("weight_decay", self.defaults["weight_decay"])
            for group in groups
        ):
            side = "before" if decoupled else "after"
            raise _misfit(f"has its weight decay {side} Adam, and this chain does not")


def _misfit(reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint {reason}. Nothing was loaded. Build the chain as it was when it was saved."
    )


def _flattened(steps: Any) -> Iterator[Step | Rule]:
    for step in trees.unnested(steps):
        if isinstance(step, Step):
            name = type(step).__name__
            if type(step).update is Step.update:
                raise TypeError(f"{name} must implement update(self, tensor, weight, state, group).")
            if not isinstance(step.defaults, dict) or step.defaults.keys() & _RESERVED:
                raise TypeError(
                    f"{name}.defaults must be a dict of settings, without the keys that a parameter "
                    f"group has already: 'params', 'param_names' and {histories.KEY!r}."
                )
            yield step
        elif isinstance(step, Optimizer):
            raise TypeError(
                f"A Chain cannot hold torch's {type(step).__name__}. Use the steps of gv.optim, "
                "or add rules to that optimizer with gv.attach."
            )
        else:
            yield from resolve(step, "Chain", at_optimizer=True)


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


def _stored_names(steps: tuple[Any, ...]) -> list[dict[str, str]]:
    """For each step, the stored key of each setting, and of each state if it is fused. Built-in steps go first."""
    taken: set[str] = set()
    names: list[dict[str, str]] = [{} for _ in steps]
    for i, step in sorted(enumerate(steps), key=lambda pair: not isinstance(pair[1], BuiltInStep)):
        if isinstance(step, Step):
            state = step.init(torch.empty(0, device="cpu")) if is_fused(step) else ()
            names[i] = {name: free_name(name, taken) for name in (*step.defaults, *state)}
    return names
