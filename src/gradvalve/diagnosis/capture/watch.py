"""What the parts of the capture share: the run, its listeners, and the switch that hides the doctor's own work."""

import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from gradvalve._torch import watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.optimizers import step_depth
from gradvalve.diagnosis.capture.backlog import Backlog
from gradvalve.diagnosis.capture.events import Run
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.graph import Graph
from gradvalve.diagnosis.capture.lineage import Lineages
from gradvalve.diagnosis.capture.measure import CannotWatchError
from gradvalve.diagnosis.capture.nan_sources import NanSources
from gradvalve.diagnosis.capture.pace import Pace
from gradvalve.diagnosis.capture.weights import WeightRegistry


class StopScript(BaseException):
    """Ends the script after the steps that were asked for. `except Exception` does not catch it."""


class _Thread(threading.local):
    """Each thread has its own, since autograd runs the nodes of the CPU and of each device side by side."""

    is_paused: bool | None = None  # None in a thread that the doctor has not met.
    is_own_work = False  # Inside `guarded`, where backward passes are ignored too.
    sees_calls = False  # Whether its forward calls go through the ForwardWatcher.


class Watch:
    def __init__(self, most_steps: int | None) -> None:
        self.frames = UserFrames()
        self.weights = WeightRegistry(self.frames)
        self.nan_sources, self.lineages = NanSources(self.frames), Lineages(self.frames, self.weights)
        self.run = Run(self.weights)
        self.pace, self.backlog = Pace(self.run), Backlog()
        self.graph: Graph | None = None  # Of the backward pass that is running.
        self.is_open = self.was_stopped = False
        self.is_stepping = False  # Inside an optimizer's step, forward calls under no_grad are ignored.
        self.stepper: Callable[[], Optimizer | None] = lambda: (
            None
        )  # The optimizer that has last begun a step.
        self.thread = _Thread()
        self.mode = (
            watching.RemovableMode()
        )  # The ForwardWatcher, which is taken out where it has nothing to see.
        self.is_hooked = False  # Whether the script has set hooks on gradients, or retained any.
        self.unseen_passes = 0
        self.failures: dict[str, str] = {}  # Errors in the doctor's own code, by where they were raised.
        self._most_steps = most_steps
        self._handlers: dict[type, list[Callable[[Any], None]]] = {}

    @property
    def is_paused(self) -> bool:
        """Whether this thread's forward calls are ignored. Those inside a backward pass are."""
        is_paused = self.thread.is_paused
        return not self.is_open or (running_node() is not None if is_paused is None else is_paused)

    def subscribe(self, listener: object) -> None:
        """Each of its methods named `on_...` gets the events of the type that its `event` is annotated with."""
        for method in [getattr(listener, name) for name in dir(listener) if name.startswith("on_")]:
            self._handlers.setdefault(method.__annotations__["event"], []).append(method)

    def emit(self, event: object) -> None:
        """Only call this inside `guarded`, or the handlers' own PyTorch calls are taken for the script's."""
        for handler in self._handlers.get(type(event), ()):
            try:
                handler(event)
            except Exception as error:
                self._note_failure(error)

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Runs the doctor's own code, unwatched. If that fails the script goes on, and the report says so."""
        thread = self.thread
        before = thread.is_paused, thread.is_own_work
        thread.is_paused = thread.is_own_work = True
        try:
            with watching.unwatched():
                return work(*args)
        except Exception as error:
            self._note_failure(error)
        finally:
            thread.is_paused, thread.is_own_work = before

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, CannotWatchError):
            raise error
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.failures.setdefault(f"{os.path.basename(place.filename)}:{place.lineno}", repr(error))

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        thread = self.thread
        before = thread.is_paused, thread.sees_calls
        thread.is_paused, thread.sees_calls = is_paused, not is_paused
        try:
            yield
        finally:
            thread.is_paused, thread.sees_calls = before

    def resume_after_failed_step(self) -> None:
        """A step that raises runs no second hook, which would have ended it."""
        if self.is_stepping and not ((optimizer := self.stepper()) and step_depth(optimizer)):
            self.is_stepping = False
            self.mode.put_back()

    def stop_if_done(self) -> None:
        if self._most_steps is not None and self.run.step >= self._most_steps:
            if self.was_stopped:
                os._exit(0)  # A bare `except:` has swallowed StopScript. The command still reports.
            self.was_stopped = self.run.was_cut_short = True
            raise StopScript
