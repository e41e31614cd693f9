"""Counts a script's steps as the doctor would, with nothing that slows it, until it is time to watch."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradvalve._torch import parallel, watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.optimizers import in_nested_step
from gradvalve._torch.patches import Patch


class Countdown:
    """Calls `then` with the count, right after so many steps. With no optimizer, each backward pass is a step."""

    def __init__(self, steps: int, then: Callable[[int], object]) -> None:
        self._wanted, self._then = steps, then
        self.steps = 0
        self._step_calls = 0
        self._has_optimizer = self._is_over = False
        # How many steps each optimizer has taken, and what `steps` was after its latest.
        self._counts = weakref.WeakKeyDictionary[Optimizer, int]()
        self._latest = weakref.WeakKeyDictionary[Optimizer, int]()
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Countdown":
        step, add_param_group = GradScaler.step, Optimizer.add_param_group

        @functools.wraps(step)
        def scaler_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            calls, result = self._step_calls, step(scaler, optimizer, *args, **kwargs)
            if calls == self._step_calls and not self._is_over:  # It has skipped the step.
                self._count(optimizer)
                self._end_if_due()
            return result

        @functools.wraps(add_param_group)
        def note_optimizer(optimizer: Optimizer, param_group: Any) -> None:
            self._has_optimizer = True
            self._counts.setdefault(optimizer, 0)
            add_param_group(optimizer, param_group)

        self._undo.enter_context(Patch(GradScaler, "step", scaler_step))
        self._undo.enter_context(Patch(Optimizer, "add_param_group", note_optimizer))
        self._undo.enter_context(watching.around_engine(self._run_pass))
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over = True
        self._undo.close()

    @never_compiled
    def _run_pass(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = engine(*args, **kwargs)
        if not self._has_optimizer and running_node() is None:
            self.steps += 1
            self._end_if_due()
        return result

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if in_nested_step(optimizer) or parallel.is_making_state():
            return
        self._count(optimizer)
        if self.steps >= self._wanted:
            # Not a global hook: the doctor adds to those, which PyTorch would be iterating over.
            self._undo.callback(optimizer.register_step_post_hook(self._after_step).remove)

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not in_nested_step(optimizer):
            self._end_if_due()

    def _count(self, optimizer: Optimizer) -> None:
        self._step_calls, self._has_optimizer = self._step_calls + 1, True
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        latest = self._latest.get(optimizer, self.steps - bool(self._latest))
        # With several optimizers, the first to take a step advances the count.
        self._latest[optimizer] = self.steps = (
            self.steps + (latest >= self.steps) if self._step_calls > 1 else 1
        )

    def _end_if_due(self) -> None:
        """It waits for an optimizer that has taken each step but the last."""
        is_waiting = self.steps == self._wanted and self.steps - 1 in self._counts.values()
        if self.steps >= self._wanted and not (is_waiting or self._is_over):
            self.__exit__()
            self._then(self.steps)
