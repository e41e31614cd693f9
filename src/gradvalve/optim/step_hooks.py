"""The hooks around `optimizer.step()` that run the rules of `attach`.

`before_step` checks the rules, copies the weights if need be and runs the rules on the gradients. `after_step` runs
those on the updates, the weights and the state. No hook runs when a step raises, so `around_step` wraps it, to undo it.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import ASGD, LBFGS, Optimizer

from gradvalve import interrupts
from gradvalve._torch import amp, features, optimizers
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.tensors import version
from gradvalve.engine import shards
from gradvalve.engine.context import SkipStep
from gradvalve.engine.rule import Rule, may_raise
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import widest_dtype
from gradvalve.optim import histories, parameters, weight_copies
from gradvalve.optim.attachment import GRADS, UPDATES, WEIGHTS, Attachment
from gradvalve.optim.joint import Overflowed
from gradvalve.optim.parameters import Member, is_standard, members, trainable
from gradvalve.optim.snapshot import Snapshot

_LBFGS_CANNOT_SKIP = (
    "in LBFGS, which moves the weights between the gradients of one step. Check the loss instead."
)


class _StepCall:
    """The state of one call of `step()`, from one hook to the next."""

    def __init__(self, optimizer: Optimizer, buffers: dict[int, Tensor]) -> None:
        self.everyone, self.snapshot = members(optimizer), Snapshot(optimizer, buffers)
        self.with_gradient: set[int] = set()
        self.hidden_gradients: list[tuple[Tensor, Tensor | None]] = []
        self.skipped = self.has_closure = self.closure_has_run = self.has_overflowed = False
        # The attachments whose rules on the state are still to run, even if the step fails.
        self.awaiting_state: list[Attachment] = []
        self.state_versions: list[Any] = []

    def skip(self, *, has_overflowed: bool = False) -> None:
        """A hook cannot cancel a step, but an optimizer leaves alone a parameter whose `.grad` is None."""
        self.skipped, self.has_overflowed = True, self.has_overflowed or has_overflowed
        self.awaiting_state = []
        self.hidden_gradients = [(member.weight, member.weight.grad) for member in self.everyone]
        for weight, _ in self.hidden_gradients:
            weight.grad = None

    def restore_gradients(self) -> None:
        for weight, gradient in self.hidden_gradients:
            weight.grad = gradient

    def stepping(self) -> list[Member]:
        return [member for member in self.everyone if member.number in self.with_gradient]


class StepHooks:
    """Runs all the attachments of one optimizer. `before_step` and `after_step` are that optimizer's step hooks."""

    _copy_watch: weight_copies.CopyWatch | None = None  # On the class, since the pickles of 0.1.0 lack it.

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._step: _StepCall | None = None
        self._before: dict[int, Tensor] = {}  # The snapshot's buffers.
        # Only a first step shows whether a third-party optimizer calls its closure in a way that suits the rules.
        self._closure_is_tried = False

    def add(self, attachment: Attachment) -> None:
        self.attachments.append(attachment)
        self._closure_is_tried = False

    def rules_at(self, place: str) -> list[Rule]:
        return [rule for attachment in self.attachments for rule in attachment.places.get(place, ())]

    @property
    def acts_after_the_step(self) -> bool:
        return any(place != GRADS for attachment in self.attachments for place in attachment.places)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None, "_before": {}}

    def note_skipped_step(self) -> None:
        """A Chain calls this when one of its own rules has skipped the step."""
        if self._step is not None:
            self._step.skipped, self._step.awaiting_state = True, []

    def around_step(self, optimizer: Optimizer, step: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        """Undoes a step that raises between the optimizer's update and the rules. It defers Ctrl-C to the end."""
        if not self._is_outermost(optimizer):
            return step(*args, **kwargs)
        deferral = interrupts.Deferral()
        try:
            deferral.start()
            result = step(*args, **kwargs)
            deferral.end()
        except BaseException:
            try:
                self._undo(optimizer)
            finally:
                deferral.end()
            raise
        return result

    @never_compiled
    def _is_outermost(self, optimizer: Optimizer) -> bool:
        if self._step is not None and optimizers.step_depth(optimizer):
            return False
        self._drop_unfinished_step()
        return True

    def _drop_unfinished_step(self) -> None:
        """Forgets a step that raised outside `around_step`. It is not undone: other weights may be loaded by now."""
        step, self._step = self._step, None
        if step is None:
            return
        step.snapshot.publish()
        if step.awaiting_state and self.rules_at(UPDATES):
            warnings.warn(
                "The last step raised, and had been called past the wrapper that gv.attach put on optimizer.step, so "
                "what it did to the weights was not limited. Look optimizer.step up after attaching.",
                RuntimeWarning,
                stacklevel=2,
            )

    @never_compiled
    def before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        if optimizers.in_nested_step(optimizer):
            return None
        self._drop_unfinished_step()
        self._step = step = _StepCall(optimizer, self._before)
        if (found_inf := amp.scaler_found_inf(optimizer)) is not None:
            with self._undone_on_error(optimizer):
                capture.refuse_host_reads(
                    found_inf.device, "attach under a GradScaler", "Use bfloat16 autocast."
                )
            if found_inf:
                for attachment in self.attachments:
                    if attachment.joint is not None:
                        attachment.joint.on_overflow(optimizer)
                return step.skip(has_overflowed=True)
        wrap = functools.partial(self._wrap_closure, optimizer, step)
        with_closure = optimizers.with_closure_wrapped(args, kwargs, wrap)
        step.has_closure = with_closure is not None
        with self._undone_on_error(optimizer):
            features.OPTIMIZERS.require()
            for attachment in self.attachments:
                attachment.update_selection(step.everyone)
                attachment.check(optimizer, step.everyone, is_stepping=True)
                if attachment.rewrites_weights and self._copy_watch and self._copy_watch.found:
                    raise weight_copies.refusal(optimizer, self._copy_watch.found)
                if UPDATES in attachment.places:
                    step.snapshot.unshare(optimizer, trainable(attachment.chosen(step.everyone)))
            if with_closure is None or not is_standard(optimizer):
                self._take_snapshot(optimizer, step)
            return with_closure or self._on_gradients(optimizer, step)

    @never_compiled
    def after_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if optimizers.in_nested_step(optimizer) or (step := self._step) is None:
            return
        with torch.no_grad(), self._undone_on_error(optimizer):
            step.restore_gradients()
            if step.skipped:
                if not is_standard(optimizer):  # It may move a weight that has no gradient.
                    step.snapshot.restore()
            elif step.has_closure and not step.closure_has_run:
                raise RuntimeError(
                    f"{type(optimizer).__name__} did not call the closure that it was given, after which the "
                    "rules were to act. Run the backward pass yourself, and call step() without it."
                )
            else:
                self._closure_is_tried |= step.has_closure
                self._rewrite_weights(optimizer, step)
                self._on_state(optimizer, step)
            step.snapshot.publish()
            self._step = None
            if not step.has_overflowed:
                histories.count_step(optimizer)

    def _rewrite_weights(self, optimizer: Optimizer, step: _StepCall) -> None:
        if not (rewriting := [a for a in self.attachments if a.rewrites_weights]):
            return
        moved = [member for member in step.snapshot.members if self._has_stepped(optimizer, step, member)]
        if not is_standard(optimizer):
            self._copy_watch = self._copy_watch or weight_copies.CopyWatch()
            self._copy_watch.check(optimizer, [m for a in rewriting for m in a.chosen(moved)], self._before)
        proposed = {m.weight: m.weight.clone() for m in moved} if isinstance(optimizer, (LBFGS, ASGD)) else {}
        for attachment in rewriting:
            if UPDATES in attachment.places:
                attachment.on_updates(optimizer, moved, self._before)
        for attachment in rewriting:
            if WEIGHTS in attachment.places:
                attachment.on_weights(optimizer, step.everyone)
        step.snapshot.correct_averages(moved, proposed)
        if isinstance(optimizer, LBFGS) and not all(map(torch.equal, proposed, proposed.values())):
            optimizer.state.clear()  # Its curvature estimate assumes that the step it proposed was taken.

    def _has_stepped(self, optimizer: Optimizer, step: _StepCall, member: Member) -> bool:
        # An optimizer that works without gradients may move any parameter.
        if member.number in step.with_gradient or not step.with_gradient:
            return True
        if is_standard(optimizer) or shards.is_sharded(member.weight):  # All ranks must give the same answer.
            return False
        return step.snapshot.has_moved(member)

    def _on_state(self, optimizer: Optimizer, step: _StepCall) -> None:
        while step.awaiting_state:
            try:
                step.awaiting_state[0].on_state(optimizer, step.stepping())
            except Exception:
                # It would only fail again in `_undo`. One that Ctrl-C cut short stays, and is run again there.
                del step.awaiting_state[0]
                raise
            del step.awaiting_state[0]

    def _wrap_closure(self, optimizer: Optimizer, step: _StepCall, closure: Callable[..., Any]) -> Any:
        """A closure computes the gradients inside the step, so the rules on them run after each of its calls."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            with self._undone_on_error(optimizer):
                is_at_start = self._is_at_start(optimizer, step)
            interrupts.set_holding(False)
            loss = closure(*args, **kwargs)
            interrupts.set_holding(True)
            # A forward pass may change weights, as Embedding(max_norm=...) does, and that is no part of the update.
            if is_at_start:
                self._take_snapshot(optimizer, step)
            step.closure_has_run = True
            with self._undone_on_error(optimizer):
                if step.skipped:
                    step.skip()
                else:
                    self._on_gradients(optimizer, step)
            return loss

        return evaluate

    @never_compiled
    @torch.no_grad()
    def _is_at_start(self, optimizer: Optimizer, step: _StepCall) -> bool:
        """Whether the closure is about to run for the first time, on weights that have not moved."""
        skipper = next((rule for rule in self.rules_at(GRADS) if rule.may_skip), None)
        if step.closure_has_run and skipper is None:
            return False
        has_moved = any(map(step.snapshot.has_moved, step.snapshot.members))
        if has_moved and skipper is not None:
            raise RuntimeError(
                f"{type(skipper).__name__} cannot skip a step of {type(optimizer).__name__}, which moves the weights "
                "before it calls the closure. Check the loss in the closure instead."
            )
        return not (has_moved or step.closure_has_run)

    @never_compiled
    def _on_gradients(self, optimizer: Optimizer, step: _StepCall) -> None:
        stepping = [member for member in step.everyone if member.weight.grad is not None]
        step.with_gradient.update(member.number for member in stepping)
        self._transform_gradients(optimizer, step, stepping)
        step.state_versions = step.state_versions or self._state_versions(optimizer, stepping)
        step.awaiting_state = [] if step.skipped else list(self.attachments)

    def _transform_gradients(self, optimizer: Optimizer, step: _StepCall, stepping: list[Member]) -> None:
        # An optimizer without gradients still takes part in the round that it shares with others.
        if not (on_gradients := [a for a in self.attachments if GRADS in a.places and (stepping or a.joint)]):
            return
        weights: list[Any] = [member.weight for member in stepping]
        if weights and (scale := amp.take_pending_scale(optimizer)) is not None:
            inverse = scale.to(widest_dtype(scale.device)).reciprocal().reshape(())
            parameters.transform_gradients(weights, lambda flow: flow.scale(inverse))
        # One attachment writes nothing until all its rules have run, but the one before it has written by then.
        may_fail_late = any(may_raise(attachment.places[GRADS]) for attachment in on_gradients[1:])
        copies = [(weight, weight.grad.clone()) for weight in weights if may_fail_late]
        why_no_skip = _LBFGS_CANNOT_SKIP if isinstance(optimizer, LBFGS) else None
        try:
            for attachment in on_gradients:
                attachment.on_gradients(optimizer, stepping, why_no_skip)
        except SkipStep as skip:
            step.skip(has_overflowed=isinstance(skip, Overflowed))
        except BaseException:
            for weight, gradient in copies:
                weight.grad = gradient
            raise
        for joint in filter(None, (attachment.joint for attachment in on_gradients[:-1])):
            joint.after_rules()

    @never_compiled
    @torch.no_grad()
    def _take_snapshot(self, optimizer: Optimizer, step: _StepCall) -> None:
        """Copies the weights that have `updates=` rules, or all of them if the step may have to be undone."""
        kept = [m for m in step.everyone if m.weight.requires_grad or m.weight.grad is not None]
        kept = [member for member in kept if not is_lazy(member.weight)]
        may_fail = step.has_closure and not (self._closure_is_tried or is_standard(optimizer))
        may_fail = may_fail or any(a.may_fail_after_the_step(optimizer, kept) for a in self.attachments)
        if not (may_fail or isinstance(optimizer, LBFGS)):
            # A projection needs the old weights only to find a copy of the new ones, or to correct their average.
            is_plain = is_standard(optimizer) and not isinstance(optimizer, ASGD)
            needing = [
                a for a in self.attachments if (UPDATES in a.places if is_plain else a.rewrites_weights)
            ]
            limited = {member.number for attachment in needing for member in attachment.chosen(kept)}
            kept = [member for member in kept if member.number in limited]
        step.snapshot.take(kept)

    def _state_versions(self, optimizer: Optimizer, stepping: list[Member]) -> list[Any]:
        """The version counters of the state that has rules, and of `step`, since a fused kernel may bump no other."""
        keys = [key for attachment in self.attachments for key in attachment.state_keys]
        states = [optimizer.state.get(member.weight, {}) for member in stepping if keys]
        values = (state.get(key) for state in states for key in (*keys, "step"))
        return [(id(value), version(value)) if isinstance(value, Tensor) else id(value) for value in values]

    @contextlib.contextmanager
    def _undone_on_error(self, optimizer: Optimizer) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._undo(optimizer)
            raise

    @never_compiled
    @torch.no_grad()
    def _undo(self, optimizer: Optimizer) -> None:
        """Puts the weights back. The state has no copy to go back to, so its rules still act on it."""
        if (step := self._step) is None:
            return
        step.restore_gradients()
        step.snapshot.restore()
        step.snapshot.publish()
        amp.forget_scaler(optimizer)
        if isinstance(optimizer, LBFGS) and step.snapshot.members and step.closure_has_run:
            optimizer.state.clear()
        has_advanced = self._state_versions(optimizer, step.stepping()) != step.state_versions
        while step.awaiting_state and has_advanced:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self._on_state(optimizer, step)
        self._step = None
