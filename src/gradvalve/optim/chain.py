"""An optimizer made of steps and rules."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from gradvalve import interrupts
from gradvalve._torch import features
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.optimizers import companion
from gradvalve.engine import shards
from gradvalve.engine.built_in import at_step
from gradvalve.engine.context import SkipStep
from gradvalve.engine.rule import RuleLike, check_rules
from gradvalve.kernels import capture
from gradvalve.kernels.program import Op
from gradvalve.optim import chain_checkpoints, checkpoints, freezing, histories, parameters, route, sites
from gradvalve.optim.group_settings import GroupSettings
from gradvalve.optim.lanes import Lanes
from gradvalve.optim.parameters import Member, OverlapCheck, members, refuse_partitions, writable_values
from gradvalve.optim.route import Path, Route
from gradvalve.optim.step_state import Batch, PythonSteps, is_on_device_of, match_state
from gradvalve.optim.steps import (
    LR,
    BuiltInStep,
    Step,
    is_fused,
    warn_of_float16_squares,
)
from gradvalve.rules import ClipValue, Record, Rule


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
        *steps: Steps, rules and `Route`s. Each parameter must pass exactly one `LR`.
        capturable: Keeps the step counts on the weights' device, so that `step()` can be captured in a CUDA graph.

    Attributes:
        steps: The steps and rules, in order.
    """

    _capturable = False  # On the class, since earlier pickles lack it.

    def __init__(self, params: ParamsT, *steps: Step | Route | RuleLike, capturable: bool = False) -> None:
        if isinstance(params, (Step, Route, Rule)):
            raise TypeError(
                "Chain takes the parameters first. Write Chain(model.parameters(), Adam(), LR(1e-3))."
            )
        features.OPTIMIZERS.require()
        self.steps = tuple(route.flattened(steps))
        route.check_order(self.steps)
        self._names = route.stored_names(self._parts)
        defaults = {key: step.defaults[name] for step, name, key in self._settings.every}
        self._capturable = bool(capturable)
        if capturable:  # torch.optim reads it from the groups of a checkpoint.
            defaults.setdefault("capturable", True)
        super().__init__(params.parameters() if isinstance(params, torch.nn.Module) else params, defaults)
        self._keys = histories.register(self, [("chain", rule) for rule in self._rules])
        histories.record(self)["steps"] = chain_checkpoints.step_names(self.steps)
        histories.learn_names(self, params)
        refuse_partitions(self._rules, [member.weight for member in members(self)])
        weights = parameters.trainable(members(self))
        parts = [at_step(part, None) for part in self._parts]
        for position in self._rule_keys:
            check_rules([parts[position]], self._passing(position, weights))
        parameters.refuse_overlaps(self, weights)
        self._alarm, self._overlaps = freezing.FreezeAlarm(), OverlapCheck()
        for path in dict.fromkeys(paths := self._paths_of(weights)):
            own = [weight for weight, other in zip(weights, paths, strict=True) if other == path]
            freezing.warn_if_below_spacing(_rules_after_lr(parts, path), own)
            warn_of_float16_squares([parts[position] for position in path], own)

    def __getstate__(self) -> dict[str, Any]:
        names = ("steps", "_names", "_keys", "_alarm", "_overlaps", "_capturable", "_known_paths")
        own = {name: getattr(self, name) for name in names}
        return {**super().__getstate__(), **own}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        before = len(self.param_groups)
        try:
            for group in self._by_rate(param_group):
                if isinstance(group, dict):
                    group.update(self._settings.of(group, "A parameter group"))
                super().add_param_group(group)
                self._check_weights(self.param_groups[-1])
        except BaseException:
            del self.param_groups[before:]
            raise

    def _check_weights(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.requires_grad and not is_lazy(weight)]
        for position, part in enumerate(self._parts):
            for weight in self._passing(position, weights) if isinstance(part, BuiltInStep) else ():
                part._check_weight(weight)

    def _by_rate(self, group: Any) -> list[Any]:
        """The group, or a part of it for each `LR` if its parameters pass different ones."""
        rates: dict[int, list[Any]] = {i: [] for i, part in enumerate(self._parts) if isinstance(part, LR)}
        if len(rates) == 1 or not isinstance(group, dict) or isinstance(given := group["params"], set):
            return [group]
        items: list[Any] = [given] if isinstance(given, Tensor) else list(given)
        if "param_names" in group and all(isinstance(item, Tensor) for item in items):
            items = list(zip(group["param_names"], items, strict=True))  # So that they are split too.
        for item in items:
            if not isinstance(weight := item[1] if isinstance(item, tuple) else item, Tensor):
                raise TypeError(
                    f"A Chain takes parameters, but was given a {type(weight).__name__} among them."
                )
            rates[next(i for i in self._paths_of([weight])[0] if i in rates)].append(item)
        parts = [{"lr": self._parts[i].defaults["lr"], **group, "params": x} for i, x in rates.items() if x]
        return parts or [{**group, "params": []}]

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
            return self._count_step()
        weights = [member.weight for member in stepping]
        for group in self.param_groups:
            self._settings.refuse_ignored(group, "A parameter group")
        step = functools.partial(sites.present_step, [self])
        parts = [at_step(part, step) for part in self._parts]
        for position in self._rule_keys:
            check_rules([parts[position]], self._passing(position, weights))
        self._overlaps(self, weights)
        if capture.is_capturing(weights[0].device):
            self._check_capture(weights)
        match_state(self, weights, [key for key in self._fused_keys if not key.startswith("step")])
        # Otherwise Ctrl-C could leave the step counts and the histories ahead of the moments.
        deferral = interrupts.Deferral()
        try:
            deferral.start()
            self._update(stepping, parts, why_partial)
            self._count_step()
            deferral.end()
        except BaseException:
            deferral.end()
            raise
        return None

    def _count_step(self) -> None:
        if companion(self, "hooks") is None:  # Or else those count it, after their own rules.
            histories.count_step(self)

    def _check_capture(self, weights: list[Tensor]) -> None:
        """Refuses what a replay would get wrong. Rules and the user's steps are checked as they run."""
        refuse = functools.partial(capture.refuse, weights[0].device, "This Chain")
        if not self._capturable and any(key.startswith("step") for key in self._fused_keys):
            refuse("it counts its steps on the host", "Write Chain(..., capturable=True).")
        for weight, path in zip(weights, paths := self._paths_of(weights), strict=True):
            state = self.state.get(weight, {})
            if not all(is_on_device_of(weight, state.get(key)) for key in self._fused_keys_on(path)):
                refuse(*capture.FIRST_STEP)
        if self._python_steps and any(self._python_steps.first_states(self, weights, paths)):
            refuse(*capture.FIRST_STEP)
        if any(
            getattr(group[key], "is_cpu", False) for group in self.param_groups for key in self._settings.keys
        ):
            refuse(*capture.ON_THE_CPU)

    def _update(self, stepping: list[Member], parts: list[Any], why_partial: str | None) -> None:
        weights = [member.weight for member in stepping]
        gradients: list[Any] = [weight.grad for weight in weights]
        if (targets := writable_values(weights)) is not weights:
            gradients = list(map(shards.placed_like, weights, shards.summed(gradients)))
        lanes = Lanes(stepping, self._paths_of(weights), gradients)
        try:
            rescaling = self._run_parts(lanes, stepping, parts, why_partial)
        except SkipStep:
            if (hooks := companion(self, "hooks")) is not None:
                hooks.note_skipped_step()
            return
        except Exception:
            lanes.run_queued()
            raise
        for chosen, (path, *_), flow in lanes.split(lambda path: bool(_rules_after_lr(parts, path)) and path):
            own = targets if chosen is stepping else writable_values([member.weight for member in chosen])
            flow.finish(self._subtraction(own, parts, path, rescaling))

    def _run_parts(
        self, lanes: Lanes, stepping: list[Member], parts: list[Any], why_partial: str | None
    ) -> dict[int, bool | Tensor]:
        """Returns whether each rule, other than a ClipValue, has acted."""
        weights, python_steps = [member.weight for member in stepping], self._python_steps
        firsts = python_steps.first_states(self, weights, self._paths_of(weights)) if python_steps else []
        rescaling: dict[int, bool | Tensor] = {}
        for position, part in enumerate(parts):
            if position == self._first_step:  # Not before: a skipped step must create no state.
                for weight, first in zip(weights, firsts, strict=False):
                    if first:
                        self.state[weight].update(first)
            for chosen, _, flow in lanes.through(position, together=isinstance(part, Rule)):
                own = weights if chosen is stepping else [member.weight for member in chosen]
                if isinstance(part, Rule):
                    why_no_skip = sites.TOO_LATE_TO_SKIP if position > self._first_step else None
                    key, indices = self._rule_keys[position], [member.number for member in chosen]
                    acted = sites.RuleSite([self], key, own, indices, why_partial, why_no_skip).run(
                        part, flow
                    )
                    rescaling[position] = type(part) is not ClipValue and acted
                    continue
                is_python = python_steps is not None and position in python_steps.steps
                # Asking for a parameter's state creates it, which a step that keeps none must not do.
                states = [self.state[w] for w in own] if is_python or self._state_keys[position] else []
                batch = Batch(own, [m.group for m in chosen], states, self._names[position], self._capturable)
                if python_steps and is_python:
                    flow.restart(python_steps.run(position, flow.tensors(), batch))
                else:
                    flow.add(part._fused(batch))
        return rescaling

    def _subtraction(
        self, targets: list[Tensor], parts: list[Any], path: Path, rescaling: dict[int, Any]
    ) -> Op:
        if not (limits := _rules_after_lr(parts, path)):
            return Op("subtract", (targets,))
        rescaled = functools.reduce(operator.or_, (rescaling.get(i, False) for i in _after_lr(parts, path)))
        bounds = freezing.final_bounds([parts[position] for position in path])
        scalars = freezing.tolerances(limits, targets), *bounds, rescaled * 1.0
        return Op("subtract_limited", (targets,), scalars, self._alarm)

    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. The equivalent `torch.optim` optimizer, if there is one, can load it too."""
        checkpoint = super().state_dict()
        neutral = chain_checkpoints.neutral_settings(self.steps)
        checkpoint["param_groups"] = [{**neutral, **group} for group in checkpoint["param_groups"]]
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`, also from the equivalent `torch.optim` optimizer."""
        checkpoints.check_structure(state_dict, histories.PATH)
        saved_groups = state_dict["param_groups"]
        try:
            groups = [{**group, **self._settings.of(group, "The checkpoint")} for group in saved_groups]
            self._check_checkpoint(saved_groups, state_dict["state"])
        except TypeError as error:
            raise checkpoints.damaged(str(error).partition(". Write")[0]) from None
        super().load_state_dict({**state_dict, "param_groups": groups})
        histories.record(self)["steps"] = chain_checkpoints.step_names(self.steps)
        # The chain decides where its counts are, unless a step has a setting of that name.
        for group in self.param_groups:
            if "capturable" not in self._settings.keys and (self._capturable or "capturable" in group):
                group["capturable"] = self._capturable
        chain_checkpoints.restore_uncast(self, state_dict)

    def _check_checkpoint(self, groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
        chain_checkpoints.check_steps(groups, self.steps, self._settings)
        names = [name for group in groups for name in group["params"]]
        weights = dict(zip(names, (w for group in self.param_groups for w in group["params"]), strict=False))
        among = (
            self._fused_keys if self._python_steps else None
        )  # `PythonSteps` checks its own, at the next step.
        for name, entry in state.items():
            wanted = self._fused_keys
            if name in weights and entry:
                wanted = self._fused_keys_on(*self._paths_of([weights[name]]))
            chain_checkpoints.check_state(entry, wanted, among)
        chain_checkpoints.check_decay(groups, self.steps, self.defaults)

    @functools.cached_property
    def _settings(self) -> GroupSettings:
        return GroupSettings(self._parts, self._names)

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        return [part for part in self._parts if isinstance(part, Rule)]

    @functools.cached_property
    def _parts(self) -> list[Any]:
        return route.parts_of(self.steps)

    @functools.cached_property
    def _first_step(self) -> int:
        return route.first_step(self._parts)

    @functools.cached_property
    def _rule_keys(self) -> dict[int, str]:
        """By their positions among the parts."""
        positions = (i for i, part in enumerate(self._parts) if isinstance(part, Rule))
        return dict(zip(positions, self._keys, strict=True))

    @functools.cached_property
    def _is_routed(self) -> bool:
        return any(isinstance(step, Route) for step in self.steps)

    @functools.cached_property
    def _known_paths(self) -> dict[Tensor, Path]:
        """A copy of the chain gets them too, since a test may know the parameters by identity."""
        return {}

    def _paths_of(self, weights: list[Tensor]) -> list[Path]:
        if not self._is_routed:
            return [tuple(range(len(self._parts)))] * len(weights)
        known = self._known_paths
        for weight in weights:
            if weight not in known:
                known[weight] = route.path_of(weight, self.steps)
        return [known[weight] for weight in weights]

    def _passing(self, position: int, weights: list[Tensor]) -> list[Tensor]:
        if not self._is_routed:
            return weights
        return [w for w, path in zip(weights, self._paths_of(weights), strict=True) if position in path]

    @functools.cached_property
    def _state_keys(self) -> list[set[str]]:
        """For each part, the keys that it uses in a parameter's state if it is fused."""
        return [set(names.values()) - self._settings.keys for names in self._names]

    def _fused_keys_on(self, path: Path) -> set[str]:
        return set().union(*(self._state_keys[position] for position in path))

    @functools.cached_property
    def _fused_keys(self) -> set[str]:
        return set().union(*self._state_keys)

    @functools.cached_property
    def _python_steps(self) -> PythonSteps | None:
        steps = {i: s for i, s in enumerate(self._parts) if isinstance(s, Step) and not is_fused(s)}
        return PythonSteps(steps, self._fused_keys) if steps else None


def _after_lr(parts: list[Any], path: Path) -> Path:
    return path[next(i for i, position in enumerate(path) if isinstance(parts[position], LR)) :]


def _rules_after_lr(parts: list[Any], path: Path) -> list[Rule]:
    """Those that may change the update."""
    late = (parts[position] for position in _after_lr(parts, path))
    return [part for part in late if isinstance(part, Rule) and not isinstance(part, Record)]
