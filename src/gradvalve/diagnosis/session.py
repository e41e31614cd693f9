"""One doctor: the capture, with every check and the history listening to it."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

from gradvalve.diagnosis import checks
from gradvalve.diagnosis.capture import capturing
from gradvalve.diagnosis.capture.steps import StepWatcher
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.checks._ranking import ranked
from gradvalve.diagnosis.findings import Conclusions, Finding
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
        history = History(watch.run)
        for listener in (*self._checks, history):
            watch.subscribe(listener)
        self.charts = history.charts
        self._final: list[Finding | str] | None = None  # Cached once the doctor has stopped watching.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._final = None
        with capturing(self.watch, self._steps):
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
            self._final = None if watch.is_open else found
        notes = [*self.remarks, *(one for one in found if isinstance(one, str))]
        if watch.frames.saw_compiled:
            notes.append("Code under torch.compile ran eagerly, so that its lines could be named.")
        if watch.unseen_passes:
            notes.append("Backward passes inside torch.func transforms were counted, but not examined.")
        failed = "One of the doctor's own checks failed, and may have missed something"
        notes += [f"{failed}: {error} at {place}." for place, error in watch.failures.items()]
        findings = ranked([one for one in found if isinstance(one, Finding)])
        return Conclusions(self._title, *self.progress(), findings, notes)
