"""Decides whether a script has stopped because of a NaN or inf that no backward pass has seen."""

import traceback
from typing import NamedTuple

from gradvalve.diagnosis.capture.nan_reasons import Reason
from gradvalve.diagnosis.capture.nan_sources import COMPUTED, NanSource
from gradvalve.diagnosis.capture.stops import FINITE_TESTS, NAMES_A_NAN, BadValueMet, has_other_cause

_SKIPS_IN_A_ROW = 10  # A script that ends with this many bad losses has stopped training.


class Stop(NamedTuple):
    source: NanSource
    step: int
    outcome: str  # A sentence.


class Stops:
    def __init__(self) -> None:
        # Since the last backward pass: the latest bad value that was met, and the first bad loss that was tested.
        self._met: BadValueMet | None = None
        self._loss: Stop | None = None
        self._step = 0
        self._raised: Stop | None = None
        self._has_guard = False  # Whether the script has gone on after a bad loss, and so handles it.
        self._latest_loss: NanSource | None = None
        self._skips = 0

    def note_value(self, event: BadValueMet, step: int) -> None:
        # What the script prints before it stops is no news.
        is_echo = (
            (met := self._met)
            and met.source is event.source
            and _is_about_nan(met)
            and not _is_about_nan(event)
        )
        if not is_echo:
            self._met, self._step = event, step

    def note_loss(self, source: NanSource, step: int) -> None:
        self._loss = self._loss or Stop(source, step, "The loss is not finite.")
        # The mean of an empty selection may be a metric of a class that is absent.
        self._skips += source is not self._latest_loss and source.reason is not Reason.EMPTY
        self._latest_loss = source

    def note_pass(self) -> None:
        self._has_guard |= self._loss is not None
        self._loss, self._met, self._skips = None, None, 0

    def note_error(self, error: Exception) -> None:
        if (met := self._met) is None or has_other_cause(error):
            return
        causes = [x for x in (error, error.__cause__, error.__context__) if x is not None]
        lines = {(f.f_code.co_filename, n) for x in causes for f, n in traceback.walk_tb(x.__traceback__)}
        is_there = any(n == met.line.number and met.line.file.endswith(file) for file, n in lines)
        is_next = _is_about_nan(met) and met.source.how == COMPUTED and not met.has_gone_on()
        if is_there or is_next or any(NAMES_A_NAN.search(str(x)) for x in causes):
            self._raised = Stop(met.source, self._step, _outcome(met, f"raises {type(error).__name__}"))

    def stop(self, passes: int) -> Stop | None:
        if self._raised is not None:
            return self._raised
        if self._loss is not None and self._skips >= _SKIPS_IN_A_ROW:
            return self._loss._replace(
                outcome=f"The script skips its last {self._skips:,} losses, none finite."
            )
        if self._has_guard:
            return None
        if self._loss is not None or (met := self._met) is None:
            return self._loss
        # Predictions for rows with missing data are rightly NaN.
        is_fault = met.is_differentiable and (met.source.how == COMPUTED or not passes)
        if is_fault and _is_about_nan(met) and not met.has_gone_on():
            return Stop(met.source, self._step, _outcome(met, "stops"))
        return None


def _is_about_nan(met: BadValueMet) -> bool:
    """Whether the call was about the bad values, as an ordinary comparison need not be."""
    return met.has_raised or met.call in FINITE_TESTS


def _outcome(met: BadValueMet, ending: str) -> str:
    place = met.line.seen_from(met.source.line)
    noticed = f"{met.call} on {place} refuses them" if met.has_raised else f"a check on {place} finds them"
    return f"Then {noticed}, and the script {ending}."
