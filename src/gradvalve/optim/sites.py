"""What an optimizer tells a rule: its weights and their names, its history, and the step."""

import dataclasses
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradvalve._torch import parallel
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.context import Columns, Context, SkipStep
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import Rule, run_rule
from gradvalve.kernels import capture
from gradvalve.optim import histories
from gradvalve.optim.parameters import members, name_of, names_of

TOO_LATE_TO_SKIP = (
    "after the step had changed the optimizer's state, which cannot be undone. Put the rule in "
    "attach(grads=...), or before the first step of the Chain."
)
_rank_groups: weakref.WeakKeyDictionary[Optimizer, tuple[str, ...]] = weakref.WeakKeyDictionary()


def present_step(optimizers: Sequence[Optimizer]) -> int:
    """The number of the step that is under way. Once it has been asked for, checkpoints hold it."""
    for weight in optimizers[0].param_groups[0]["params"][:1]:
        reason = (
            "a replay would not advance the step",
            "Use a 0-d tensor on the device, and change it in place.",
        )
        capture.refuse(weight.device, "A schedule, or a rule that reads the step,", *reason)
    counts = list(map(histories.steps_taken, optimizers))
    for optimizer, count in zip(optimizers, counts, strict=True):
        histories.record(optimizer)[histories.COUNT] = count
    return max(counts)


@dataclasses.dataclass
class RuleSite:
    """The first optimizer keeps the history. With k of them, parameter n of the i-th has the index n · k + i."""

    optimizers: Sequence[Optimizer]
    key: str
    weights: list[Tensor]
    indices: list[int]
    why_partial: str | None
    why_no_skip: str | None
    share: tuple[int, int] = (0, 1)  # (i, k), where the rule runs for each of k optimizers by itself.

    def run(self, rule: Rule, flow: Flow) -> bool | Tensor:
        try:
            return run_rule(rule, flow, Context(self))
        except SkipStep:
            for optimizer in self.optimizers:
                name = repr(rule) if isinstance(rule, BuiltIn) else type(rule).__name__
                histories.registry_of(optimizer).skipped_by = name
            raise

    def history(self) -> dict[str, Any]:
        return histories.history(self.optimizers[0], self.key)

    def scratch(self) -> dict[str, Any]:
        return histories.registry_of(self.optimizers[0]).notes.setdefault(self.key, {})

    def step(self) -> int:
        return present_step(self.optimizers)

    def names(self) -> list[str]:
        count, tables = len(self.optimizers), list(map(names_of, self.optimizers))
        found = [tables[index % count][index // count] for index in self.indices]
        if not all(is_known for _, is_known in found) and not self.scratch().get("lacks_names"):
            self.scratch()["lacks_names"] = True
            warnings.warn(
                "A rule asked for context.names, but the optimizer has none, so it gets positions in their place. "
                "Make the optimizer from model.named_parameters(), or write attach(..., params=model).",
                RuntimeWarning,
                stacklevel=3,
            )
        return [
            name if is_known or count == 1 else f"optimizers[{index % count}].{name}"
            for index, (name, is_known) in zip(self.indices, found, strict=True)
        ]

    def describe(self, index: int) -> str:
        number, position = divmod(index, len(self.optimizers))
        name = name_of(optimizer := self.optimizers[position], number)
        return name if len(self.optimizers) == 1 else f"{type(optimizer).__name__}'s {name}"

    def columns(self) -> Columns:
        position, count = self.share
        most = max(sum(len(group["params"]) for group in o.param_groups) for o in self.optimizers)
        return Columns(
            [index * count + position for index in self.indices], most * len(self.optimizers) * count
        )

    def rank_groups(self) -> tuple[str, ...]:
        if not parallel.has_other_ranks():
            return ()
        if (home := self.optimizers[0]) not in _rank_groups:
            _rank_groups[home] = parallel.groups_sharing(
                [m.weight for o in self.optimizers for m in members(o)]
            )
        return _rank_groups[home]
