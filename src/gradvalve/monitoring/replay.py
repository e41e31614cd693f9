"""Runs a step's calls again, eagerly and under the doctor, and leaves no trace of that in the run."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import amp, parallel
from gradvalve.diagnosis.capture import suspended
from gradvalve.diagnosis.capture.events import PassEnded
from gradvalve.diagnosis.capture.side_effects import Journal
from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.diagnosis.session import Session
from gradvalve.engine import storage
from gradvalve.engine.scaling import LossScale
from gradvalve.engine.stats import counts_restored
from gradvalve.monitoring.calls import Call, RandomStates, Recorder, SavedBuffer, copied, loss_in

# The kinds that can explain one bad step. The others are about a whole run.
_CAUSES = {"nonfinite-loss", "nonfinite-gradient", "masked-nan", "exploding-gradient", "wrong-gradient"}


class FoundCause(Exception):
    """Ends a replay that knows the cause of a NaN better than the doctor could."""


@dataclasses.dataclass
class Outcome:
    """Of one call on one rank. It is sent to the other ranks."""

    first_loss: float | None  # What it returned in the run.
    loss: float | None = None  # And in the replay.
    norm: float = 0.0  # Of its own gradient, before any all-reduce.
    line: Line | None = None  # Of its first backward pass.
    findings: list[Finding] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)

    def on_pass(self, event: PassEnded) -> None:
        if event.accumulates:
            self.line = self.line or event.stack[0]
            self.norm = math.hypot(
                self.norm, *(x for w, x in event.norms.items() if w.is_parameter or w.holder)
            )


def replay(recorder: Recorder, weights: list[Tensor], scaler: Any) -> list[Outcome]:
    """With several ranks, all must call it together. A `scaler` is set to 1 meanwhile, so that nothing overflows."""
    weights = list(dict.fromkeys([*weights, *recorder.model.parameters()]))
    journal, first = Journal(), recorder.calls[0].random_states
    generators = [one for call in recorder.calls for one in call.random_states.generators]
    with contextlib.ExitStack() as undo:
        undo.callback(RandomStates(first.devices, generators).restore)
        undo.callback(_set_gradients, weights, [weight.grad for weight in weights])
        for block in (suspended(), counts_restored(), warnings.catch_warnings(record=True)):
            undo.enter_context(block)
        warnings.simplefilter("always")  # As an error, one that only eager code gives would end the replay.
        for call in recorder.calls:
            undo.callback(call.variables.restore, call.variables.read())
        for buffer in recorder.buffers.values():
            undo.enter_context(_as_it_was(buffer))
        if scaler is not None:
            undo.enter_context(_holding(amp.live_scale(scaler), 1.0))
        undo.enter_context(journal.undo)
        journal.note_objects()
        for attributes, before in recorder.attributes:
            undo.callback(attributes.update, attributes.copy())  # The journal does not see frozen objects.
            attributes.update(before)
        replicas, outcomes = parallel.replicating_modules(weights), []
        for call in recorder.calls:
            _set_gradients(weights, [None] * len(weights))
            with contextlib.ExitStack() as apart:
                for wrapper in replicas:
                    apart.enter_context(parallel.replicas_apart(wrapper))
                outcomes.append(_examine(call, journal))
        return outcomes


def _set_gradients(weights: list[Tensor], gradients: list[Any]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


@contextlib.contextmanager
def _holding(tensor: Tensor, values: Tensor | float) -> Iterator[None]:
    """Writes through `.data`, since a new version would fail a graph that the script still holds."""
    now = tensor.detach().clone()
    try:
        tensor.data[...] = values
        yield
    finally:
        tensor.data.copy_(now)


@contextlib.contextmanager
def _as_it_was(buffer: SavedBuffer) -> Iterator[None]:
    tensor, present = buffer.tensor, buffer.table.get(buffer.name)
    is_writable = tensor.layout is torch.strided and not storage.overlapping([tensor])
    try:
        buffer.table[buffer.name] = tensor
        with contextlib.ExitStack() as undo:
            if is_writable and tensor.shape == buffer.values.shape and not tensor.is_inference():
                undo.enter_context(_holding(tensor, buffer.values))
            yield
    finally:
        buffer.table[buffer.name] = present


def _examine(call: Call, journal: Journal) -> Outcome:
    outcome, session = Outcome(None if call.loss is None else float(call.loss)), Session()
    session.watch.subscribe(outcome)
    args, kwargs = copied(call.arguments)

    def run() -> Any:
        loss = loss_in(call.function(*args, **kwargs))
        # A trainer runs the backward pass itself, on what the function returns.
        if outcome.line is None and isinstance(loss, Tensor) and loss.requires_grad:
            _scaled(loss, call.loss_scale).backward()
        return loss

    try:
        with call.surroundings(), session.watching():
            loss = journal.call(run)
        outcome.loss = loss.item() if isinstance(loss, Tensor) else loss
    except FoundCause as cause:
        return Outcome(outcome.first_loss, norm=math.nan, findings=list(cause.args))
    except Exception as error:
        outcome.problems.append(f"raised {error!r}")
    else:
        outcome.problems += ["ran no backward pass"] * (outcome.line is None)
    outcome.findings = [finding for finding in session.conclude().findings if finding.kind in _CAUSES]
    outcome.problems += [
        f"made one of the doctor's checks fail ({x})" for x in session.watch.failures.values()
    ]
    return outcome


def _scaled(loss: Tensor, declared: LossScale | None) -> Tensor:
    for constant in declared.constants if declared else ():
        loss = loss * constant.item()
    for scaler in declared.scalers if declared else ():
        loss = scaler.scale(loss)
    return loss
