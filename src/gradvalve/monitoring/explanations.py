"""Says why a step went wrong, from its gradient and from what the replay of each rank's calls has shown."""

import dataclasses
import math
from typing import NamedTuple

from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.monitoring.replay import Outcome

_LAYERS_NAMED, _BATCHES_NAMED = 3, 8
_SAME_LOSS = 0.05  # Compiled code rounds differently, and draws other random numbers.
_STANDS_OUT = 3  # A batch is to blame if its gradient is this many times the median of the others.
_SPIKE_FIX = (
    "Look at that batch, and mend or drop its bad samples. If it is sound and such steps grow frequent, lower the "
    "learning rate."
)


class Fault(NamedTuple):
    """What the monitor has seen of the step itself, which is the same on all ranks."""

    step: int
    rule: str | None  # The one that skipped a finite gradient. None if the gradient is not finite.
    norms: dict[str, float]  # By layer.
    usual: dict[str, float]  # The same, in the last step that went well.
    parameters: dict[str, list[str]]  # Each layer's.

    def layers(self) -> list[str]:
        """Those that are not finite, or else those that have added most to the norm, largest first."""
        if self.rule is None:
            return [name for name, norm in self.norms.items() if not math.isfinite(norm)]
        total = math.hypot(*self.norms.values()) or 1.0
        added = {
            name: (x / total) ** 2 - (self.usual.get(name, 0.0) / total) ** 2
            for name, x in self.norms.items()
        }
        first, *rest = sorted(added, key=added.__getitem__, reverse=True)[:_LAYERS_NAMED]
        return [first, *(name for name in rest if added[name] > 0.05)]


class Batch(NamedTuple):
    rank: int
    number: int
    outcome: Outcome


class Explanation(NamedTuple):
    summary: str
    findings: list[Finding]
    notes: list[str]
    culprits: list[Batch]
    is_reproduced: bool


def explain(fault: Fault, outcomes: dict[int, list[Outcome]], line: Line) -> Explanation:
    """`line` is that of the step, for a finding that has no better one."""
    batches = [Batch(rank, i, one) for rank, own in outcomes.items() for i, one in enumerate(own)]
    words = _Words(outcomes)
    notes = [f"The replay of {words.of(x)} {problem}." for x in batches for problem in x.outcome.problems]
    found = (_of_nonfinite if fault.rule is None else _of_skip)(fault, batches, words, line)
    return found._replace(notes=[*found.notes, *notes[:_BATCHES_NAMED]])


class _Words:
    def __init__(self, outcomes: dict[int, list[Outcome]]) -> None:
        self._counts = {rank: len(own) for rank, own in outcomes.items()}

    def of(self, batch: Batch) -> str:
        count = self._counts[batch.rank]
        name = f"micro-batch {batch.number} (of {count}, counted from 0)" if count > 1 else "the batch"
        return name + f" on rank {batch.rank}" * (len(self._counts) > 1)

    def of_all(self, batches: list[Batch]) -> str:
        more = f" and {len(batches) - _BATCHES_NAMED} more" * (len(batches) > _BATCHES_NAMED)
        return " and ".join(map(self.of, batches[:_BATCHES_NAMED])) + more


def _of_nonfinite(fault: Fault, batches: list[Batch], words: _Words, line: Line) -> Explanation:
    layers = fault.layers()
    where = "every layer" if len(layers) == len(fault.norms) > 1 else _listed(layers)
    summary = f"The gradient of step {fault.step} is not finite, in {where}."
    culprits = [batch for batch in batches if not math.isfinite(batch.outcome.norm)]
    findings: dict[tuple[str, str, int], Finding] = {}
    # Of each rank only the first, since it may have left a NaN in a buffer for the next ones.
    for batch in {batch.rank: batch for batch in reversed(culprits)}.values():
        for one in batch.outcome.findings:
            message = f"{one.message} That happened in {words.of(batch)}."
            findings[one.kind, one.file, one.line] = dataclasses.replace(
                one, step=fault.step, message=message
            )
    if culprits:
        summary += f" It came from {words.of_all(culprits)}."
    if findings:
        return Explanation(summary, list(findings.values()), [], culprits, True)
    if culprits:
        line, why = culprits[0].outcome.line or line, "The doctor could not tell which operation made it."
        fix = "Run the saved batch under torch.autograd.detect_anomaly()."
    elif batches:
        why = "The replay did not reproduce the fault: all its gradients were finite."
        fix = (
            "Look at what the replay leaves out: code between the replayable function and step(), compiled kernels "
            "and their random numbers, the all-reduce, state outside the model's buffers, and the hardware."
        )
    else:
        why, fix = (
            "There was no call to replay.",
            "Mark the forward and backward pass with @monitor.replayable.",
        )
    finding = Finding("nonfinite-gradient", *line, fault.step, _parameters(fault), f"{summary} {why}", fix)
    return Explanation(summary, [finding], [] if culprits else [why], culprits, bool(culprits))


def _of_skip(fault: Fault, batches: list[Batch], words: _Words, line: Line) -> Explanation:
    total, usual = math.hypot(*fault.norms.values()), math.hypot(*fault.usual.values())
    against = f", against {usual:.3g} before it" if fault.usual else ""
    shares = (f"{name} ({(fault.norms[name] / (total or 1)) ** 2:.0%})" for name in fault.layers())
    summary = (
        f"{fault.rule} skipped step {fault.step}, whose gradient has a norm of {total:.3g}{against}. "
        f"By their shares of its square, the layers that added most are {_listed(list(shares))}."
    )
    # The step's gradient is the sum or the mean of the batches', so it cannot be much larger than they are.
    is_large = sum(batch.outcome.norm for batch in batches) >= 0.5 * total
    is_reproduced = bool(batches) and is_large and all(_has_same_loss(batch.outcome) for batch in batches)
    culprits = _outliers(batches) if is_reproduced else []
    notes, fix = [], _SPIKE_FIX
    if culprits:
        worst = culprits[0].outcome
        loss = "" if worst.loss is None else f" and a loss of {worst.loss:.3g}"
        summary += f" It came from {words.of_all(culprits)}, with a norm of {worst.norm:.3g}{loss}."
        if others := [batch.outcome.norm for batch in batches if batch not in culprits]:
            summary += f" The largest norm among the others is {max(others):.3g}."
    elif is_reproduced:
        summary += " No one batch stands out: all have gradients of about the same size."
        fix = "Look at the steps before it. If such steps grow frequent, lower the learning rate."
    else:
        notes = ["The replay did not reproduce the fault." if batches else "There was no call to replay."]
    lines = (batch.outcome.line for batch in culprits or batches)
    message = " ".join([summary, *notes])
    spike = Finding(
        "diverging", *next(filter(None, lines), line), fault.step, _parameters(fault), message, fix
    )
    causes = [dataclasses.replace(x, step=fault.step) for one in culprits[:1] for x in one.outcome.findings]
    return Explanation(summary, [*causes, spike], notes, culprits, is_reproduced)


def _outliers(batches: list[Batch]) -> list[Batch]:
    """Largest first. The only batch of a step is its own outlier."""
    ordered = sorted(batches, key=lambda batch: -batch.outcome.norm)
    if len(ordered) == 1:
        return ordered
    floor = max(_STANDS_OUT * ordered[len(ordered) // 2].outcome.norm, ordered[0].outcome.norm / _STANDS_OUT)
    return [batch for batch in ordered if batch.outcome.norm > floor]


def _has_same_loss(outcome: Outcome) -> bool:
    if outcome.first_loss is None or outcome.loss is None:
        return True
    return math.isclose(outcome.first_loss, outcome.loss, rel_tol=_SAME_LOSS, abs_tol=1e-6)


def _parameters(fault: Fault) -> list[str]:
    return [name for layer in fault.layers() for name in fault.parameters[layer]]


def _listed(names: list[str]) -> str:
    if len(names) > _LAYERS_NAMED:
        return f"{', '.join(names[:_LAYERS_NAMED])} and {len(names) - _LAYERS_NAMED} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
