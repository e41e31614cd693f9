"""Decides which steps are incidents, and which of those are replayed. With several ranks, all decide alike."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradvalve import trees
from gradvalve._torch import parallel
from gradvalve.diagnosis import Report
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.findings import Conclusions
from gradvalve.diagnosis.report.terminal import printable, short_path
from gradvalve.monitoring import files
from gradvalve.monitoring.calls import MOST_CALLS, Recorder
from gradvalve.monitoring.explanations import Explanation, Fault, explain
from gradvalve.monitoring.history import FixedReport, History
from gradvalve.monitoring.layers import ABSENT, Layers, Norms
from gradvalve.monitoring.logs import warn
from gradvalve.monitoring.replay import Outcome, replay

MOST_INCIDENTS = 32
_RECHECK = 1000  # After this many steps, what looks like a repeat is replayed to make sure.
_RANKS_THAT_WRITE = 8  # Besides those whose batch was to blame.


@dataclasses.dataclass
class Incident:
    """A step whose gradient was not finite, or that a rule skipped.

    Attributes:
        step: The first step at which it happened, counted from 0.
        report: The doctor's report on the replay.
        path: The folder with its report and its batch, or None if none was written.
        count: How often it has happened.
        last_step: The latest step at which it did.
    """

    step: int
    report: Report
    path: Path | None = None
    count: int = 1
    last_step: int = 0


@dataclasses.dataclass
class _Sighting:
    incident: Incident
    replayed_at: int


class Incidents:
    def __init__(self, recorder: Recorder, layers: Layers, history: History, folder: Path | None) -> None:
        self._recorder, self._layers, self._history, self._folder = recorder, layers, history, folder
        self.found: list[Incident] = []
        self.unlisted = 0  # Those beyond MOST_INCIDENTS.
        self._by_signature: dict[Any, _Sighting] = {}
        self._by_cause: dict[Any, Incident] = {}
        self._usual: dict[str, float] = {}
        self._latest: tuple[list[Tensor], dict[str, float]] | None = (
            None  # Of a step that has yet to be judged.
        )
        self._good_scale: float | None = None  # A GradScaler's, in the last step without an overflow.
        self._groups: tuple[str, ...] | None = None

    def on_gradients(self, step: int, norms: Norms, scaler: Any) -> None:
        """Before the rules. Here the host waits."""
        values = zip(self._layers.names, self._layers.by_layer(norms).tolist(), strict=True)
        by_layer = {name: norm for name, norm in values if norm != ABSENT}
        self._latest = None
        if not all(map(math.isfinite, by_layer.values())):
            self._handle(step, None, norms.weights, by_layer, scaler)
            return
        self._latest = norms.weights, by_layer
        if scaler is not None:
            self._good_scale = scaler.get_scale()

    def on_step(self, step: int, skipped_by: str | None) -> None:
        if self._latest is not None and skipped_by is not None:
            latest, self._latest = self._latest, None
            self._handle(step, skipped_by, *latest, None)

    def end_step(self) -> None:
        if self._latest is not None:
            self._usual, self._latest = self._latest[1], None

    def _handle(
        self, step: int, rule: str | None, weights: list[Tensor], norms: dict[str, float], scaler: Any
    ) -> None:
        parameters = dict(zip(self._layers.names, self._layers.parameter_names(), strict=True))
        fault = Fault(step, rule, norms, self._usual, parameters)
        if self._groups is None:
            self._groups = parallel.groups_sharing(weights)
        has_bad_loss, has_bad_input = self._symptoms()
        if scaler is not None and not (has_bad_loss or has_bad_input) and self._is_seeking_scale(scaler):
            return
        signature = rule, tuple(fault.layers()[: 1 if rule else None]), has_bad_loss, has_bad_input
        known = self._by_signature.get(signature)
        if known is not None and step - known.replayed_at < _RECHECK:
            self._count(known.incident, step)
        elif len(self.found) >= MOST_INCIDENTS:
            self._count_unlisted()
        else:
            outcomes = parallel.gather_objects(self._replay(weights, scaler), self._groups)
            found = explain(fault, outcomes, UserFrames().user_line())
            if scaler is not None and not found.is_reproduced and not has_bad_loss:
                return  # At a scale of 1 the gradient is finite.
            if len(self._by_signature) >= 8 * MOST_INCIDENTS:
                self._by_signature.clear()
            self._by_signature[signature] = _Sighting(self._incident_for(fault, found, outcomes), step)

    def _symptoms(self) -> tuple[bool, bool]:
        """Whether a loss is not finite, and whether an input holds NaN, on any rank."""
        if parallel.has_other_ranks() and not self._groups:
            return False, False  # There is no way to agree, and the ranks must not decide differently.
        calls = self._recorder.calls
        has_bad_loss = any(call.loss is not None and not math.isfinite(call.loss) for call in calls)
        has_bad_input = any(_has_nan(x) for call in calls for x in trees.flatten(call.arguments)[0])
        answers = parallel.gather_objects((has_bad_loss, has_bad_input), self._groups or ()).values()
        return any(answer[0] for answer in answers), any(answer[1] for answer in answers)

    def _is_seeking_scale(self, scaler: Any) -> bool:
        """Whether the scaler is trying a scale that has not yet served, where an overflow is to be expected."""
        return scaler.get_scale() > (self._good_scale or 1.0)

    def _replay(self, weights: list[Tensor], scaler: Any) -> list[Outcome]:
        if not self._recorder.calls:
            return []
        self._recorder.depth, self._recorder.is_replaying = 1, True
        try:
            return replay(self._recorder, weights, scaler)
        except Exception as error:  # The other ranks are waiting for an answer.
            return [Outcome(None, problems=[f"could not be set up: {error!r}"])]
        finally:
            self._recorder.depth, self._recorder.is_replaying = 0, False

    def _incident_for(self, fault: Fault, found: Explanation, outcomes: dict[int, list[Outcome]]) -> Incident:
        first, step = found.findings[0], fault.step
        cause = first.kind, first.file, first.line, fault.rule and fault.layers()[0], found.is_reproduced
        if (known := self._by_cause.get(cause)) is not None:
            return self._count(known, step)
        notes = [*([] if found.summary in found.findings[-1].message else [found.summary]), *found.notes]
        notes += self._remarks(fault)
        passes = sum(map(len, outcomes.values()))
        conclusions = Conclusions(
            f"step {step}", 1, passes, found.findings, notes, is_complete=found.is_reproduced
        )
        report = Report(FixedReport(conclusions, self._history.charts()))
        incident = self._by_cause[cause] = Incident(step, report, last_step=step)
        self.found.append(incident)
        self._write(incident, found)
        where = "monitor.incidents" if incident.path is None else str(incident.path)
        headline = f"{found.summary} See {first.kind} at {short_path(first.file)}:{first.line}, in {where}."
        logging.getLogger("gradvalve").warning("gradvalve: %s", printable(headline))
        return incident

    def _remarks(self, fault: Fault) -> list[str]:
        recorder, remarks = self._recorder, []
        if recorder.dropped:
            remarks.append(f"Only the first {MOST_CALLS:,} calls of the step were replayed.")
        with_nan = (name for name, buffer in recorder.model.named_buffers() if _has_nan(buffer))
        if fault.rule is None and (name := next(with_nan, None)):
            remarks.append(f"The buffer {name} holds NaN, and skipping the step does not mend that.")
        return remarks

    def _write(self, incident: Incident, found: Explanation) -> None:
        rank = dist.get_rank() if parallel.has_other_ranks() else None
        is_wanted = (rank or 0) < _RANKS_THAT_WRITE or any(batch.rank == rank for batch in found.culprits)
        if self._folder is None or not is_wanted:
            return
        try:
            incident.path = files.write(
                self._folder, incident.step, rank, incident.report, self._recorder.calls
            )
        except Exception as error:
            warn(
                f"The monitor could not write the incident of step {incident.step} to {self._folder}: {error}. "
                "The run goes on, and the report is in monitor.incidents."
            )

    def _count(self, incident: Incident, step: int) -> Incident:
        incident.count, incident.last_step = incident.count + 1, step
        return incident

    def _count_unlisted(self) -> None:
        self.unlisted += 1
        if self.unlisted == 1:
            warn(f"The monitor has explained {MOST_INCIDENTS} incidents. It will only count further ones.")


def _has_nan(x: Any) -> bool:
    is_dense = type(x) is Tensor and x.layout is torch.strided and not (x.is_nested or x.is_meta)
    return is_dense and bool(x.isnan().any())
