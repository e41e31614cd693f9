"""What the parts of the capture share: the run, its listeners, and the switch that hides the doctor's own work."""

import contextlib
import os
import traceback
import typing
from collections.abc import Callable, Iterator
from typing import Any

from gradvalve._torch import watching
from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.graph import Graph
from gradvalve.diagnosis.capture.lineage import Lineages
from gradvalve.diagnosis.capture.nan_sources import NanSources
from gradvalve.diagnosis.capture.weights import WeightRegistry


class StopScript(BaseException):
    """Ends the script after the steps that were asked for. `except Exception` does not catch it."""


class Watch:
    def __init__(self, most_steps: int | None) -> None:
        self.frames = UserFrames()
        self.weights = WeightRegistry(self.frames)
        self.nan_sources, self.lineages = NanSources(self.frames), Lineages(self.frames, self.weights)
        self.run = Run(self.weights)
        self.graph: Graph | None = None  # Of the backward pass that is running.
        self.is_open = self.was_stopped = False
        # Forward calls are ignored while it is paused, and under no_grad inside an optimizer's step.
        self.is_paused, self.is_stepping = True, False
        self.is_own_work = False  # Inside `guarded`, where backward passes are ignored too.
        self.unseen_passes = 0
        self.failures: dict[str, str] = {}  # Errors in the doctor's own code, by where they were raised.
        self._most_steps = most_steps
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}

    def subscribe(self, listener: object) -> None:
        """Each of its methods named `on_...` gets the events of the type that its `event` is annotated with."""
        for method in [getattr(listener, name) for name in dir(listener) if name.startswith("on_")]:
            self._handlers.setdefault(typing.get_type_hints(method)["event"], []).append(method)

    def emit(self, event: object) -> None:
        """Only call this inside `guarded`, or the handlers' own PyTorch calls are taken for the script's."""
        for handler in self._handlers.get(type(event), ()):
            try:
                handler(event)
            except Exception as error:
                self._note_failure(error)

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Runs the doctor's own code, unwatched. If that fails the script goes on, and the report says so."""
        before = self.is_paused, self.is_own_work
        self.is_paused = self.is_own_work = True
        try:
            with watching.unwatched():
                return work(*args)
        except Exception as error:
            self._note_failure(error)
        finally:
            self.is_paused, self.is_own_work = before

    def _note_failure(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.failures.setdefault(f"{os.path.basename(place.filename)}:{place.lineno}", repr(error))

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        before, self.is_paused = self.is_paused, is_paused or not self.is_open
        try:
            yield
        finally:
            self.is_paused = before

    def stop_if_done(self) -> None:
        if self._most_steps is not None and self.run.step >= self._most_steps:
            if self.was_stopped:
                os._exit(0)  # A bare `except:` has swallowed StopScript. The command still reports.
            self.was_stopped = True
            raise StopScript
