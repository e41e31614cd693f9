"""One doctor: the capture, with every check and the history listening to it."""

import contextlib
import dataclasses
import importlib
import pkgutil
from collections.abc import Iterator

from gradvalve.diagnosis import checks
from gradvalve.diagnosis.capture import capturing
from gradvalve.diagnosis.capture.steps import StepWatcher
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.checks._ranking import ranked
from gradvalve.diagnosis.findings import Conclusions, Finding, Unchecked, counted
from gradvalve.diagnosis.history import History

# Importing a check's module makes it a subclass of Check, which is all that registers it.
for module in pkgutil.iter_modules(checks.__path__):
    importlib.import_module(f"{checks.__name__}.{module.name}")


class Session:
    def __init__(self, most_steps: int | None = None, title: str = "") -> None:
        self.watch = watch = Watch(most_steps)
        self.remarks: list[str] = []  # Notes on how the script ended.
        self._title, self._steps = title, StepWatcher(watch)
        self._checks = [check(watch.run) for check in checks.Check.__subclasses__()]
        self._history = history = History(watch.run)
        for listener in (*self._checks, *history.listeners):
            watch.subscribe(listener)
        self.charts = history.charts
        self._final: list[Finding | str] | None = None  # Cached once the doctor has stopped watching.
        self._verdict = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._final = None
        with capturing(self.watch, self._steps), self._history.records.watching(self.watch.guarded):
            yield

    def progress(self) -> tuple[int, int]:
        return self.watch.run.step, self.watch.run.passes

    def conclude(self) -> Conclusions:
        watch, found = self.watch, self._final
        if found is None:
            found = []
            watch.guarded(self._steps.look_for_hand_updates)
            for check in self._checks:
                found += watch.guarded(lambda check: list(check.conclude()), check) or ()
            self._verdict = watch.guarded(self._history.verdict) or ""
            self._final = None if watch.is_open else found
        first, findings = watch.run.first_step, ranked([one for one in found if isinstance(one, Finding)])
        findings = [dataclasses.replace(one, step=first + one.step) for one in findings]
        obstacles = list(self._obstacles())
        notes = [*self.remarks, *(one for one in found if isinstance(one, str)), *obstacles]
        gaps = [one for one in found if isinstance(one, Unchecked)]
        unchecked = [*self.remarks, *obstacles, *gaps, *self._limits()]
        return Conclusions(
            self._title,
            *self.progress(),
            findings,
            notes,
            self._verdict,
            unchecked,
            not watch.failures,
            first,
        )

    def _obstacles(self) -> Iterator[str]:
        """What kept the doctor from seeing this run as it sees others."""
        watch = self.watch
        if watch.frames.saw_compiled:
            yield "Code under torch.compile ran eagerly, so that its lines could be named."
        if watch.unseen_passes:
            yield "Backward passes inside torch.func transforms were counted, but not examined."
        for place, error in watch.failures.items():
            yield f"One of the doctor's own checks failed, and may have missed something: {error} at {place}."

    def _limits(self) -> Iterator[str]:
        """What goes unchecked in ordinary runs too, and so is no note."""
        run = self.watch.run
        if run.was_cut_short and not self.remarks:
            yield "The run was cut short. This report covers what ran until then."
        if not run.passes:
            return
        if run.first_step:
            yield f"The first {counted(run.first_step, 'step')} ran unwatched, as asked."
        if not run.step_calls:
            why = "No optimizer took a step" if run.weights.saw_optimizer else "No optimizer was seen"
            yield f"{why}, so learning rates and the sizes of updates were not checked."
        if run.examined_passes < (seen := run.passes - self.watch.unseen_passes):
            yield (
                f"Only {run.examined_passes:,} of {counted(seen, 'backward pass')} were examined in full. The "
                "others repeated those, and were checked for NaNs and sudden changes."
            )
        yield "The whole gradient was not compared with finite differences. gv.check_gradients does that."
