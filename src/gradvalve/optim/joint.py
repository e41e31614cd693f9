"""Rules on the gradients of several optimizers together. They run at the first `step()` of each round."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch import amp
from gradvalve.engine.built_in import at_step
from gradvalve.engine.context import SkipStep
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import Rules, check_rules
from gradvalve.kernels.numerics import widest_dtype
from gradvalve.optim.parameters import Member, members, refuse_partitions, transform_gradients
from gradvalve.optim.rounds import Round, is_still_scaled
from gradvalve.optim.sites import RuleSite, present_step


class Overflowed(SkipStep):
    """Under a GradScaler, another of the optimizers has a gradient that is not finite."""


class JointGradients:
    """`keys` are those of the rules in the first optimizer, which keeps their histories."""

    def __init__(self, optimizers: Sequence[Optimizer], rules: Rules, keys: list[str]) -> None:
        self.optimizers, self.rules, self.keys = list(optimizers), rules, keys
        self._round = Round()
        self._skip: type[SkipStep] | None = None  # How this round was skipped, if it was.

    def on_overflow(self, optimizer: Optimizer) -> None:
        """A GradScaler has told this fused optimizer to skip its step."""
        if not self._round.joins(self.optimizers, position := self.optimizers.index(optimizer)):
            self._skip = Overflowed
            self._round.begin(self.optimizers, position)

    def on_gradients(self, optimizer: Optimizer, chosen: list[list[Member]], why_no_skip: str | None) -> None:
        """`chosen` has each optimizer's parameters that the rules are for."""
        if not self._round.joins(self.optimizers, position := self.optimizers.index(optimizer)):
            try:
                self._run(optimizer, chosen, why_no_skip)
                self._skip = None
            except SkipStep as skip:
                self._skip = type(skip)
            self._round.begin(self.optimizers, position)
        if self._skip is not None:
            raise self._skip

    def after_rules(self) -> None:
        """Later rules may have replaced gradients, which are this round's all the same."""
        self._round.remember(self.optimizers)

    def _run(self, stepping: Optimizer, chosen: list[list[Member]], why_no_skip: str | None) -> None:
        scaler, found, scaled = amp.stepping_scaler(), {}, []
        for position, (optimizer, own) in enumerate(zip(self.optimizers, chosen, strict=True)):
            for number, weight, _ in own:
                if weight.grad is not None and id(weight) not in found:
                    found[id(weight)] = weight, number * len(chosen) + position
                    if optimizer is not stepping and is_still_scaled(scaler, optimizer):
                        scaled.append(weight)
        if scaler is not None and self._has_overflowed(scaler):
            raise Overflowed
        if not found:
            return
        weights, indices = map(list, zip(*found.values(), strict=True))
        rules = [at_step(rule, lambda: present_step(self.optimizers)) for rule in self.rules]
        why_partial = refuse_partitions(rules, weights)
        check_rules(rules, weights)

        def run(flow: Flow) -> None:
            for rule, key in zip(rules, self.keys, strict=True):
                RuleSite(self.optimizers, key, weights, indices, why_partial, why_no_skip).run(rule, flow)

        others = [weight for weight in self._weights() if id(weight) not in found]
        _multiply(scaled, scale := amp.live_scale(scaler) if scaled else None, power=-1)
        try:
            transform_gradients(weights, run, others)
        finally:  # The scaler will unscale them when their optimizer steps.
            _multiply(scaled, scale, power=1)

    def _weights(self) -> list[Tensor]:
        return [member.weight for optimizer in self.optimizers for member in members(optimizer)]

    def _has_overflowed(self, scaler: Any) -> bool:
        if any(amp.has_found_inf(scaler, optimizer) for optimizer in self.optimizers):
            return True
        gradients = [weight.grad.detach() for weight in self._weights() if weight.grad is not None]
        return bool(gradients) and not Flow(gradients).norms(math.inf).isfinite().all()


def _multiply(weights: list[Tensor], scale: Tensor | None, power: int) -> None:
    if scale is not None:
        factor = scale.to(widest_dtype(scale.device)).reshape(()) ** power
        transform_gradients(weights, lambda flow: flow.scale(factor))
