"""Follows the steps of a monitor's optimizers. One step is a round, in which each of them steps at most once."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve._torch import amp, optimizers, parallel
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.patches import Patch
from gradvalve.engine import shards
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import moved
from gradvalve.monitoring.calls import Recorder
from gradvalve.monitoring.incidents import Incidents
from gradvalve.monitoring.layers import Norms, UpdateProbe, joined, norms_of
from gradvalve.monitoring.logs import Entry, Window
from gradvalve.optim import histories
from gradvalve.optim.parameters import members, trainable
from gradvalve.optim.rounds import Round, is_still_scaled


class StepFollower:
    def __init__(
        self,
        every: int,
        window: Window,
        recorder: Recorder,
        incidents: Incidents,
        deliver: Callable[[Entry], None],
    ) -> None:
        self._every, self._window, self._recorder, self._incidents = every, window, recorder, incidents
        self._deliver = deliver
        self.optimizers: list[Optimizer] = []
        self.step: int | None = None  # The one that is under way. It is unknown until the first.
        self.finds_incidents = False
        self._handles: list[Any] = []
        self._round = Round()
        self._stepped: set[int] = set()  # In this round, by their positions.
        self._norms: dict[int, Norms] = {}  # Of each one's gradients in this round.
        self._taking_turns: set[int] = set()  # Those that last stepped on a backward pass of their own.
        self._is_scaled = False
        self._probe: UpdateProbe | None = None
        self._updates: list[tuple[Norms, Norms]] = []
        self._hook_calls = 0

    def add(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            shards.refuse_flat_shards([member.weight for member in members(optimizer)])
            self.optimizers.append(optimizer)
            self._handles += optimizers.observe(optimizer, self._before_step, self._after_step)
            tell_of_skips(self)

    def count_from(self, step: int) -> None:
        self.step = step
        self._window.start_counting(self.optimizers)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.optimizers, self._taking_turns = [], set()
        self._norms, self._updates, self._stepped, self._round = {}, [], set(), Round()
        tell_of_skips(self)

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        if optimizers.in_nested_step(optimizer) or parallel.is_making_state():
            return None
        self._hook_calls += 1
        position = self._begin(optimizer)
        weights = self._weights_of(optimizer) if self._is_due else []
        self._probe = UpdateProbe(weights) if weights else None
        is_first = True

        def evaluate(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            loss = closure(*args, **kwargs)
            if is_first:
                is_first = False
                self._measure(position, None)
            return loss

        wrapped = optimizers.with_closure_wrapped(args, kwargs, lambda x: functools.partial(evaluate, x))
        return wrapped or self._measure(position, amp.stepping_scaler())

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if optimizers.in_nested_step(optimizer) or parallel.is_making_state() or self.step is None:
            return
        if (probe := self._probe) is not None:
            self._probe = None
            self._updates.append((probe.before, probe.changes()))
        del probe
        if (registry := histories.registry_of(optimizer)) is not None:
            skipped_by, registry.skipped_by = registry.skipped_by, None
            self._incidents.on_step(self.step, skipped_by)
        self._finish(self.optimizers.index(optimizer))

    def around_scaler(self, scaler: GradScaler, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        calls, result = self._hook_calls, step()
        if calls == self._hook_calls:
            self._measure(position := self._begin(optimizer), scaler)
            self._finish(position)
        return result

    def _begin(self, optimizer: Optimizer) -> int:
        if self._recorder.depth:
            raise RuntimeError(
                "optimizer.step() was called inside a replayable function, so a replay would take the step again. "
                "Keep only the forward and the backward pass in that function."
            )
        for weight in optimizer.param_groups[0]["params"][:1]:
            capture.refuse_host_reads(weight.device, "A monitored step", "Leave step() out of the graph.")
        if self.step is None:
            self.count_from(max(map(_steps_so_far, self.optimizers)))
        if (position := self.optimizers.index(optimizer)) in self._stepped:
            self._end_round()
        if (registry := histories.registry_of(optimizer)) is not None and not self._stepped:
            registry.skipped_by = None
        return position

    @property
    def _is_due(self) -> bool:
        return ((self.step or 0) + 1) % self._every == 0

    def _weights_of(self, optimizer: Optimizer) -> list[Tensor]:
        """Those that it trains, and that no earlier optimizer has."""
        earlier = self.optimizers[: self.optimizers.index(optimizer)]
        taken = {id(member.weight) for other in earlier for member in members(other)}
        return [weight for weight in trainable(members(optimizer)) if id(weight) not in taken]

    @never_compiled
    @torch.no_grad()
    def _measure(self, position: int, scaler: Any) -> None:
        """The gradients of all that have yet to step, since rules that they share run at the first."""
        if self._round.joins(self.optimizers, position):
            self._taking_turns.discard(position)
            if position in self._norms:
                return
        elif self._stepped:
            self._taking_turns.add(position)
        # The gradients of one that takes turns are left from its last step.
        left_out = self._stepped | (self._taking_turns - {position})
        self._round.begin(self.optimizers, position)
        self._is_scaled, fresh = scaler is not None, {}
        for i, optimizer in enumerate(self.optimizers):
            weights = [] if i in left_out else [w for w in self._weights_of(optimizer) if w.grad is not None]
            if weights:
                fresh[i] = norms = norms_of(weights, [weight.grad for weight in weights])  # type: ignore[misc]
                if is_still_scaled(scaler, optimizer):
                    norms.values.div_(moved(amp.live_scale(scaler), norms.values.device).reshape(()))
        self._norms |= fresh
        if fresh and self.finds_incidents:
            self._incidents.on_gradients(self.step or 0, joined(list(fresh.values())), scaler)

    def _finish(self, position: int) -> None:
        self._stepped.add(position)
        self._round.remember(self.optimizers)
        for loss in self._recorder.spend():
            self._window.add_loss(self.step or 0, loss)
        if len(self._stepped) == len(self.optimizers):
            self._end_round()

    @torch.no_grad()
    def _end_round(self) -> None:
        assert self.step is not None
        norms, updates, is_due = list(self._norms.values()), self._updates, self._is_due
        self._norms, self._updates, self._stepped, self._round = {}, [], set(), Round()
        self.step += 1
        self._incidents.end_step()
        if self._recorder.is_spent:
            self._recorder.clear()
        if norms:
            self._window.add_gradients(joined(norms), may_overflow=self._is_scaled)
        if is_due:
            weights = [weight for optimizer in self.optimizers for weight in self._weights_of(optimizer)]
            self._deliver(self._window.close(self.step - 1, self.optimizers, weights, updates))


def _steps_so_far(optimizer: Optimizer) -> int:
    """So that a run which was resumed goes on counting where it stopped."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    count = next((x for x in counts if isinstance(x, (int, float)) or getattr(x, "ndim", 1) == 0), 0)
    return max(histories.steps_taken(optimizer), int(count))  # type: ignore[arg-type]


_followers: weakref.WeakSet[StepFollower] = weakref.WeakSet()
_patches: list[Patch] = []


def tell_of_skips(follower: StepFollower) -> None:
    """A step that a GradScaler skips runs no hook. So `GradScaler.step` is wrapped while any optimizer is followed."""
    (_followers.add if follower.optimizers else _followers.discard)(follower)
    if _patches and not _followers:
        _patches.pop().undo()
    if _patches or not _followers:
        return
    original = GradScaler.step

    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, scaler, optimizer, *args, **kwargs)
        optimizer = optimizers.without_trainer_wrappers(optimizer)
        for one in _followers if patch.is_active and scaler.is_enabled() else ():
            if optimizer in one.optimizers:
                run = functools.partial(one.around_scaler, scaler, optimizer, run)
        return run()

    _patches.append(patch := Patch(GradScaler, "step", step))
