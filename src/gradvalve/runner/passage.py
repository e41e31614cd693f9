"""The gradients of a hooked tree: the loss scale comes off, the rules run, and it goes back on."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve import scaling
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import moved, working_dtype
from gradvalve.rules import ClipValue, Context, Rule, shards, storage
from gradvalve.rules.flow import Flow
from gradvalve.rules.functions import Function
from gradvalve.runner.resolution import Rules
from gradvalve.runner.users_tree import OnUsersTree, UsersTree


class Passage:
    """What happens to the gradients of one hooked tree."""

    def __init__(self, rules: Rules, scale: Any, live: list[int], tree: UsersTree | None) -> None:
        self.rules, self.scale, self.live, self.tree = rules, scale, live, tree

    def __call__(self, gradients: Sequence[Tensor | None]) -> Iterable[Tensor | None]:
        if self.scale is None and len(gradients) == len(self.rules) == 1:
            clipped = _clipped_at_once(self.rules[0], gradients[0])
            if clipped is not None:
                return (clipped,)
        given = [gradient for gradient in gradients if gradient is not None]
        present = [slot for slot, gradient in zip(self.live, gradients, strict=True) if gradient is not None]
        results = iter(self._true_gradients(given, present) if given else ())
        return (None if gradient is None else next(results) for gradient in gradients)

    def _true_gradients(self, given: list[Tensor], present: list[int]) -> list[Tensor]:
        if self.scale is None:
            if any(gradient.dtype is torch.float16 for gradient in given):
                scaling.warn_of_undeclared_float16()
            return self._run(given, present)
        factor = self.scale.value()
        scaled = [g if g.layout is torch.strided else g.to_dense() for g in shards.summed(given)]
        true = [_unscaled(gradient, factor) for gradient in scaled]
        triples = zip(scaled, true, self._run(true, present), strict=True)
        rescaled = [self._rescaled(*triple, factor) for triple in triples]
        return [storage.in_layout_of(*pair) for pair in zip(given, rescaled, strict=True)]

    def _rescaled(self, scaled: Tensor, true: Tensor, result: Tensor, factor: Tensor) -> Tensor:
        rescaled = (result * moved(factor, result.device, result.dtype.to_real())).to(scaled.dtype)
        if torch.is_grad_enabled():  # Equal values may differ in their derivatives.
            return torch.where(scaled.isfinite(), rescaled, scaled) if self.scale.has_scaler else rescaled
        keep = result == true
        return torch.where(keep | ~scaled.isfinite() if self.scale.has_scaler else keep, scaled, rescaled)

    def _run(self, gradients: list[Tensor], present: list[int]) -> list[Tensor]:
        flow, context = Flow(gradients), Context()
        for rule in self.rules:
            if self.tree is not None and type(rule) is Function:
                rule = OnUsersTree(rule.function, self.tree, present)
            rule._run(flow, context)
        return flow.results()


def _clipped_at_once(rule: Rule, gradient: Tensor | None) -> Tensor | None:
    """One tensor and one ClipValue is the usual hook, and a flow would cost more than its clamp."""
    if type(rule) is not ClipValue or type(rule.limit) is not float or gradient is None:
        return None
    if (outcome := elementwise.clamp(gradient, -rule.limit, rule.limit)) is None:
        return None
    if rule._tally is not None:
        rule._tally.add(1, outcome[1], outcome[2])
    return outcome[0]


def _unscaled(gradient: Tensor, factor: Tensor) -> Tensor:
    wide = gradient.to(working_dtype(gradient.dtype))
    return wide / moved(factor, wide.device, wide.dtype.to_real())
