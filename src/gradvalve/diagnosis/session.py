"""Watches a run: hands each event to the checks, and collects what they conclude."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradvalve._torch import watching
from gradvalve._torch.optimizers import in_nested_step, with_closure_wrapped
from gradvalve.diagnosis import patches
from gradvalve.diagnosis.births import Births
from gradvalve.diagnosis.clips import Clips
from gradvalve.diagnosis.dead import Dead
from gradvalve.diagnosis.detached import Detached
from gradvalve.diagnosis.findings import KINDS, Finding
from gradvalve.diagnosis.forward import Watcher
from gradvalve.diagnosis.graph import Graph
from gradvalve.diagnosis.growth import Growth
from gradvalve.diagnosis.history import History
from gradvalve.diagnosis.hooks import Hooks
from gradvalve.diagnosis.lineage import Lineages
from gradvalve.diagnosis.nonfinite import NonFinite, Replay
from gradvalve.diagnosis.passes import Passes
from gradvalve.diagnosis.sites import Sites
from gradvalve.diagnosis.updates import Updates
from gradvalve.diagnosis.weights import Weight, Weights
from gradvalve.weak import ByIdentity

# After this many backward passes with no step, the script is taken to do without its optimizer.
_LONGEST_ACCUMULATION = 256
_PASSES_THAT_NAME_ALL = 3


class Enough(BaseException):
    """Ends the script after the steps that were asked for. `except Exception` does not catch it."""


class Session:
    running: "Session | None" = None

    def __init__(self, most_steps: int | None = None) -> None:
        self.sites = Sites()
        self.weights = Weights(self.sites)
        self.births, self.lineages = Births(self.sites), Lineages(self.sites, self.weights)
        self.history = History(lambda: self.step)
        self.clips, self.hooks, self.updates = Clips(self), Hooks(self), Updates(self)
        self.nonfinite, self.dead = NonFinite(self), Dead(self)
        self.detached, self.growth = Detached(self), Growth(self)
        self.watcher = Watcher(self)
        self.step = self.passes = self.step_calls = self.unseen_passes = 0
        # What a GradScaler has multiplied the loss by.
        self.scale: float | None = None
        self.is_open = self.is_replaying = self.was_stopped = False
        # Forward calls are not looked at: at all, because they are the doctor's own, or without grad mode.
        self.is_idle, self.is_working, self.is_stepping = True, False, False
        self.failures: dict[str, str] = {}
        self._most_steps = most_steps
        self._passes_since_step = 0
        self._steps_of: ByIdentity[int] = ByIdentity()
        self._gradient_sizes: dict[Weight, float] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if Session.running is not None:
            raise RuntimeError(
                "A doctor is watching already. Use either the command or one `with gv.doctor()`."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(watching.around_engine(Passes(self).run))
            stack.enter_context(watching.around_functions(self.watcher.apply_function))
            stack.enter_context(watching.hidden_from_fast_paths(self.watcher))
            for patch in (
                patches.clip_functions,
                patches.scalers,
                patches.new_parameters,
                patches.new_variables,
            ):
                stack.enter_context(patch(self))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(watching.entered(self.watcher))
            stack.callback(_close)
            Session.running, self.is_open, self.is_idle = self, True, False
            yield

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Runs the doctor's own code, unwatched. If that fails the script goes on, and the report says so."""
        before = self.is_idle, self.is_working
        self.is_idle = self.is_working = True
        try:
            with watching.unwatched():
                return work(*args)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            self.failures.setdefault(f"{os.path.basename(place.filename)}:{place.lineno}", repr(error))
            return None
        finally:
            self.is_idle, self.is_working = before

    @contextlib.contextmanager
    def idle(self, is_idle: bool = True) -> Iterator[None]:
        before, self.is_idle = self.is_idle, is_idle or not self.is_open
        try:
            yield
        finally:
            self.is_idle = before

    def watch_call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a piece of the forward pass in the middle of a backward pass."""
        with self.idle(False), self.watcher:
            return function(*args)

    def stop_if_done(self) -> None:
        if self._most_steps is not None and self.step >= self._most_steps:
            if self.was_stopped:
                os._exit(0)  # A bare `except:` has swallowed it. The command reports before a hard exit.
            self.was_stopped = True
            raise Enough

    def after_pass(self, graph: Graph, roots: list[Tensor], replay: Replay) -> None:
        sizes = {leaf.weight: leaf.sent[0] for leaf in graph.leaves if leaf.weight is not None}
        self.weights.look_up(w for w in sizes if w.is_trained or self.passes < _PASSES_THAT_NAME_ALL)
        is_finite = self.guarded(self.nonfinite.judge, graph, roots, replay)
        self.guarded(self.detached.judge, graph, roots)
        self.guarded(self.hooks.judge, graph)
        if is_finite:
            self.guarded(self.dead.judge, graph)
        if is_finite or not self.updates.has_spoiled:
            self.guarded(self.growth.judge, graph)
        self.clips.after_backward(set(sizes))
        known = {
            w: size / (self.scale or 1) for w, size in sizes.items() if size is not None and w.was_sought
        }
        self._gradient_sizes.update(known)
        self.history.add_gradients(known)
        self._count_pass()

    def after_unseen_pass(self) -> None:
        self.unseen_passes += 1
        self.clips.after_backward(None)
        self._count_pass()

    def _count_pass(self) -> None:
        self.passes += 1
        self._passes_since_step += 1
        has_optimizer = self.step_calls or self.weights.saw_optimizer
        if not has_optimizer or self._passes_since_step > _LONGEST_ACCUMULATION:
            self.step += 1

    def skipped_step(self, optimizer: Optimizer) -> None:
        """A GradScaler found an overflow."""
        self.clips.stepped(self.weights.of_optimizer(optimizer), ignores_size=False)
        self._count_step(optimizer)

    def _count_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, a step ends when the first of them has taken it."""
        taken = self._steps_of.get(optimizer)
        if taken is None:
            # The first passes may have been counted as steps, and an optimizer may be new in each step.
            self.step = self.step if self.step_calls else 0
            is_partner = self.step == 1 and bool(self._steps_of)
            taken = 0 if is_partner else self.step
        self._steps_of.set(optimizer, taken + 1)
        self.step = max(self.step, taken + 1)
        self.step_calls += 1
        self._passes_since_step = 0

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_open or in_nested_step(optimizer):
            return None
        if self.step_calls and (self._steps_of.get(optimizer) or 0) >= self.step:
            self.stop_if_done()
        self.guarded(self._begin_step, optimizer)
        self.is_stepping = True
        return with_closure_wrapped(args, kwargs, self._watched_closure)

    def _watched_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.is_stepping = False
            result = closure(*args, **kwargs)
            self.is_stepping = True
            return result

        return watched

    def _begin_step(self, optimizer: Optimizer) -> None:
        weights = self.weights.of_optimizer(optimizer)
        for weight in weights:
            weight.is_optimized = True
        self.weights.look_up(weights)
        self.weights.saw_optimizer = True
        if not self.step_calls:
            self.step = 0
        self.updates.before(optimizer, weights, self.sites.here()[0])

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_open and not in_nested_step(optimizer):
            self.is_stepping = False
            self.guarded(self._end_step, optimizer)
            self.guarded(self._count_step, optimizer)

    def _end_step(self, optimizer: Optimizer) -> None:
        weights = self.weights.of_optimizer(optimizer)
        sizes = {w: self._gradient_sizes.pop(w) for w in weights if w in self._gradient_sizes}
        self.clips.stepped(weights, self.updates.after(optimizer, sizes))
        self.detached.stepped(weights, self.sites.here()[0])

    def conclude(self) -> tuple[list[Finding], list[str]]:
        """The findings, causes first, and remarks on the run."""
        notes: list[str] = []
        found = self.guarded(self.nonfinite.conclude, notes) or []
        for check in (self.clips, self.hooks, self.detached, self.dead, self.growth, self.updates):
            found += self.guarded(check.conclude) or []
        found.sort(key=lambda one: (one.step, KINDS.index(one.kind)))
        if self.sites.saw_compiled:
            notes.append("Code under torch.compile ran eagerly, so that its lines could be named.")
        if self.unseen_passes:
            notes.append("Backward passes inside torch.func transforms were counted, but not examined.")
        for place, error in self.failures.items():
            notes.append(
                f"One of the doctor's own checks failed, and may have missed something: {error} at {place}."
            )
        return _without_consequences(found), notes


def _without_consequences(found: list[Finding]) -> list[Finding]:
    """An explosion ends in overflow, and a NaN in the weights silences or spoils all that follows."""
    for index, one in enumerate(found):
        if one.kind == "exploding-gradient":
            overflows = ("nonfinite-gradient", "nonfinite-loss", "bad-update", "dead-gradient")
            return found[: index + 1] + [later for later in found[index + 1 :] if later.kind not in overflows]
    return found


def _close() -> None:
    if (session := Session.running) is not None:
        Session.running, session.is_open, session.is_idle = None, False, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close)  # A DataLoader's workers are not watched.
