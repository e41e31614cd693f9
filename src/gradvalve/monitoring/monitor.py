"""The object that `gv.monitor` returns."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradvalve import checks
from gradvalve._torch import optimizers as private
from gradvalve._torch.dynamo import never_compiled
from gradvalve.diagnosis import Report
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.findings import Conclusions, Line, counted
from gradvalve.diagnosis.report import render_for
from gradvalve.monitoring import files
from gradvalve.monitoring.calls import Call, Recorder
from gradvalve.monitoring.history import FixedReport, History
from gradvalve.monitoring.incidents import Incident, Incidents
from gradvalve.monitoring.layers import Layers
from gradvalve.monitoring.logs import Entry, Logger, Window
from gradvalve.monitoring.steps import StepFollower
from gradvalve.optim import histories
from gradvalve.optim.parameters import members

Function = TypeVar("Function", bound=Callable[..., Any])


class Monitor:
    """What `gv.monitor` returns. It is also a context manager."""

    def __init__(
        self, model: Module, optimizers: Sequence[Any], log: Any, every: int, depth: int | None, folder: Any
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"monitor takes the model first, not {type(model).__name__}. Write gv.monitor(model, optimizer); "
                "for several models, pass an nn.ModuleDict of them."
            )
        stepping = [_stepping(one) for given in optimizers for one in _listed(given)]
        every = checks.count("every", every, 1, "every=10")
        depth = None if depth is None else checks.count("depth", depth, 0, "depth=2")
        path = None if folder is None else files.checked_folder(folder)
        self._model, self._logger, self._recorder = model, Logger(log), Recorder(model)
        layers = Layers(model, depth)
        self._history = History(layers, every, UserFrames().user_line())
        self._incidents = Incidents(self._recorder, layers, self._history, path)
        self._steps = StepFollower(
            every, Window(layers, every), self._recorder, self._incidents, self._deliver
        )
        self._steps.finds_incidents, self._is_removed = path is not None, False
        if foreign := [type(one).__name__ for one in stepping if not self._trains_model(one)]:
            raise ValueError(
                f"This {foreign[0]} holds none of the model's parameters. Pass the model that it was made from."
            )
        self._adoption = None if stepping else register_optimizer_step_pre_hook(self._adopt)
        try:
            for optimizer in stepping:
                self._follow(optimizer)
        except BaseException:
            self.remove()
            raise

    @property
    def incidents(self) -> list[Incident]:
        """One for each cause so far, oldest first."""
        return list(self._incidents.found)

    def replayable(self, function: Function) -> Function:
        """Marks the function that does one batch's forward and backward pass, and returns its loss or anything else.

        When a step's gradient is not finite, or a rule skips the step, the monitor runs that step's calls again,
        eagerly and under the doctor, and adds to `incidents`. It then puts gradients, buffers and random streams
        back, so the run goes on as it would have. This makes the host wait for the device once in each step.
        """
        is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
        if not callable(function) or is_lazy:
            raise TypeError("replayable takes a plain function. Write @monitor.replayable above its def.")
        self._steps.finds_incidents = True
        if (code := getattr(inspect.unwrap(function), "__code__", None)) is not None:
            self._history.loss_line = Line(code.co_filename, code.co_firstlineno)

        @functools.wraps(function, updated=())
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if (call := self._begin(function, args, kwargs)) is None:
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            finally:
                self._leave()
            self._end(call, result)
            return result

        return cast(Function, recorded)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the doctor's page for the run so far to a path that ends in `.html`, or its JSON to a `.json`."""
        steps, incidents = self._steps.step or 0, self._incidents
        findings = [finding for incident in incidents.found for finding in incident.report.findings]
        notes = [
            f"The incident of step {x.step:,} happened {x.count:,} times, last in step {x.last_step:,}."
            for x in incidents.found
            if x.count > 1
        ]
        notes += [f"{counted(incidents.unlisted, 'further incident')} were not explained."] * bool(
            incidents.unlisted
        )
        gaps = [
            "A monitor runs the doctor's checks only on incidents. For all of them, run `gradvalve doctor`."
        ]
        gaps += ["No function is replayable, so incidents were not looked for."] * (
            not self._steps.finds_incidents
        )
        found = Conclusions(
            "monitor", steps, steps, findings, notes, self._history.verdict(steps), gaps, counts_passes=False
        )
        files.replace_text(Path(path), render_for(Report(FixedReport(found, self._history.charts())), path))

    def remove(self) -> None:
        """Ends the monitoring. A replayable function goes on working, and `incidents` and `save` stay available."""
        self._is_removed = True
        if self._adoption is not None:
            self._adoption.remove()
        self._steps.remove()
        self._recorder.clear()
        self._recorder.buffers.clear()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _trains_model(self, optimizer: Optimizer) -> bool:
        own = set(map(id, self._model.parameters()))
        return any(id(member.weight) in own for member in members(optimizer))

    def _follow(self, optimizer: Optimizer) -> None:
        self._steps.add(optimizer)
        histories.learn_names(optimizer, self._model)

    @never_compiled
    def _adopt(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in self._steps.optimizers and self._trains_model(optimizer):
            self._follow(optimizer)

    def _deliver(self, entry: Entry) -> None:
        self._history.add(entry, self._steps.optimizers)
        self._logger(entry.values(), entry.step)

    @never_compiled
    def _begin(self, function: Callable[..., Any], args: tuple, kwargs: dict) -> Call | None:
        if self._is_removed or self._recorder.depth or not torch.is_grad_enabled():
            return None
        call = self._recorder.begin(function, args, kwargs)
        self._recorder.depth += 1
        return call

    @never_compiled
    def _leave(self) -> None:
        self._recorder.depth -= 1

    @never_compiled
    def _end(self, call: Call, result: Any) -> None:
        self._recorder.end(call, result)


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, (list, tuple)) else [given]


def _stepping(optimizer: Any) -> Optimizer:
    optimizer = private.without_trainer_wrappers(optimizer)
    if not isinstance(optimizer, Optimizer) or not private.runs_hooks(optimizer):
        raise TypeError(
            f"monitor takes optimizers after the model, and cannot follow a {type(optimizer).__name__}. Write "
            "gv.monitor(model, optimizer, log=...), with the optimizer inside any wrapper."
        )
    return optimizer
