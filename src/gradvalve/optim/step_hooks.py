"""The hooks around `optimizer.step()` that run all of one optimizer's attachments."""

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
from gradvalve._torch import features, optimizers
from gradvalve._torch.backward import version
from gradvalve._torch.operators import never_compiled
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import Op, differs
from gradvalve.optim import weight_copies
from gradvalve.optim.attachment import GRADS, STATE, UPDATES, Attachment
from gradvalve.optim.averages import Averages
from gradvalve.optim.in_place import transform_gradients
from gradvalve.optim.parameters import Member, is_known, members, trainable, writable_values
from gradvalve.optim.shared_memory import PrivateCopies
from gradvalve.rules import shards
from gradvalve.rules.encoding import can_encode
from gradvalve.rules.skipping import SkipNonFinite, SkipStep


class _Step:
    """What one step's hooks tell each other."""

    def __init__(self, everyone: list[Member]) -> None:
        self.everyone = everyone
        self.with_gradient: set[int] = set()
        self.withheld: list[tuple[Tensor, Tensor | None]] = []
        self.skipped = self.has_closure = self.has_evaluated = False
        self.remembered: list[Member] = []
        # Those whose rules are yet to act on the state, once the optimizer has begun to change that.
        self.owing: list[Attachment] = []
        self.state_versions: list[Any] = []
        self.averages: Averages | None = None
        self.private_copies = PrivateCopies()

    def skip(self) -> None:
        """A hook cannot call a step off, but an optimizer passes over a parameter that has no gradient."""
        self.skipped = True
        self.owing = []
        self.withheld = [(member.weight, member.weight.grad) for member in self.everyone]
        for weight, _ in self.withheld:
            weight.grad = None

    def return_gradients(self) -> None:
        for weight, gradient in self.withheld:
            weight.grad = gradient

    def stepping(self) -> list[Member]:
        return [member for member in self.everyone if member.number in self.with_gradient]


class StepHooks:
    _copy_watch: weight_copies.CopyWatch | None = None  # On the class, since the pickles of 0.1.0 lack it.

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._step: _Step | None = None
        # Kept from step to step, since fresh memory costs more than the copy does.
        self._before: dict[int, Tensor] = {}
        # Only a step shows whether a strange optimizer's use of its closure suits the rules.
        self._closure_is_tried = False

    def add(self, attachment: Attachment) -> None:
        self.attachments.append(attachment)
        self._closure_is_tried = False

    @property
    def acts_after_the_step(self) -> bool:
        return any(place != GRADS for attachment in self.attachments for place in attachment.places)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None, "_before": {}}

    def note_skipped_step(self) -> None:
        """For an optimizer that has called its step off itself."""
        if self._step is not None:
            self._step.skipped, self._step.owing = True, []

    def around_step(
        self, optimizer: Optimizer, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Undoes a step that raises between the optimizer's update and the rules. Ctrl-C waits for its end."""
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
        """It is too late to undo it: the user may have loaded other weights since."""
        step, self._step = self._step, None
        if step is None:
            return
        step.private_copies.publish()
        if step.owing and any(UPDATES in a.places for a in self.attachments):
            warnings.warn(
                "The last step raised, and had been called past the wrapper that gv.attach put on optimizer.step, so "
                "what it did to the weights was not limited. Look optimizer.step up after attaching.",
                RuntimeWarning,
                stacklevel=2,
            )

    @never_compiled
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizers.in_nested_step(optimizer):
            return None
        self._drop_unfinished_step()
        self._step = step = _Step(members(optimizer))
        # A GradScaler calls a fused optimizer even on overflow, and leaves the unscaling to it.
        if getattr(optimizer, "found_inf", False):
            return step.skip()
        wrap = functools.partial(self._followed_by_rules, optimizer, step)
        with_closure = optimizers.with_closure_wrapped(args, kwargs, wrap)
        step.has_closure = with_closure is not None
        with self._undone_on_error(optimizer):
            features.OPTIMIZERS.require()
            for attachment in self.attachments:
                attachment.follow(step.everyone)
                attachment.check(optimizer, step.everyone, is_stepping=True)
                if UPDATES in attachment.places:
                    if self._copy_watch and self._copy_watch.found:
                        raise weight_copies.refusal(optimizer, self._copy_watch.found)
                    step.private_copies.take(optimizer, trainable(attachment.chosen(step.everyone)))
            if with_closure is None or not is_known(optimizer):
                self._remember_weights(optimizer, step)
            return with_closure or self._on_gradients(optimizer, step)

    @never_compiled
    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if optimizers.in_nested_step(optimizer) or (step := self._step) is None:
            return
        with torch.no_grad(), self._undone_on_error(optimizer):
            step.return_gradients()
            if step.skipped:
                if not is_known(optimizer):  # It may move a weight that has no gradient.
                    self._restore_weights(step)
            elif step.has_closure and not step.has_evaluated:
                raise RuntimeError(
                    f"{type(optimizer).__name__} did not call the closure that it was given, after which the "
                    "rules were to act. Run the backward pass yourself, and call step() without it."
                )
            else:
                self._closure_is_tried |= step.has_closure
                self._on_updates(optimizer, step)
                self._on_state(optimizer, step)
            step.private_copies.publish()
            self._step = None

    def _on_updates(self, optimizer: Optimizer, step: _Step) -> None:
        if not (
            on_updates := [attachment for attachment in self.attachments if UPDATES in attachment.places]
        ):
            return
        moved = [member for member in step.remembered if self._has_stepped(optimizer, step, member)]
        if not is_known(optimizer):
            self._copy_watch = self._copy_watch or weight_copies.CopyWatch()
            self._copy_watch.look(optimizer, [m for a in on_updates for m in a.chosen(moved)], self._before)
        unruled = [member.weight.clone() for member in moved] if isinstance(optimizer, (LBFGS, ASGD)) else []
        for attachment in on_updates:
            attachment.on_updates(optimizer, moved, self._before)
        if step.averages:
            step.averages.correct([member.weight for member in moved], unruled)
        elif unruled and not all(map(torch.equal, unruled, (member.weight for member in moved))):
            # LBFGS's curvature estimate assumes that the step it proposed was taken.
            optimizer.state.clear()

    def _has_stepped(self, optimizer: Optimizer, step: _Step, member: Member) -> bool:
        # An optimizer that works without gradients may move any parameter.
        if member.number in step.with_gradient or not step.with_gradient:
            return True
        if is_known(optimizer) or shards.is_sharded(member.weight):  # All ranks must give the same answer.
            return False
        return bool(differs(writable_values([member.weight])[0], self._before[member.number]).any())

    def _on_state(self, optimizer: Optimizer, step: _Step) -> None:
        while step.owing:
            try:
                step.owing[0].on_state(optimizer, step.stepping())
            except Exception:
                del step.owing[0]  # It would only fail again. One that Ctrl-C cut short is run again.
                raise
            del step.owing[0]

    def _followed_by_rules(self, optimizer: Optimizer, step: _Step, closure: Callable[..., Any]) -> Any:
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            with self._undone_on_error(optimizer):
                is_at_start = self._is_at_start(optimizer, step)
            interrupts.set_holding(False)
            loss = closure(*args, **kwargs)
            interrupts.set_holding(True)
            if is_at_start:  # What a forward pass does to the weights, as max_norm does, is not the update.
                self._remember_weights(optimizer, step)
            step.has_evaluated = True
            with self._undone_on_error(optimizer):
                if step.skipped:
                    step.skip()
                else:
                    self._on_gradients(optimizer, step)
            return loss

        return evaluate

    @never_compiled
    @torch.no_grad()
    def _is_at_start(self, optimizer: Optimizer, step: _Step) -> bool:
        """Whether the closure is about to run for the first time, on weights that have not moved."""
        may_skip = any(
            isinstance(r, SkipNonFinite) for a in self.attachments for r in a.places.get(GRADS, ())
        )
        if step.has_evaluated and not may_skip:
            return False
        weights = writable_values([member.weight for member in step.remembered])
        has_moved = any(differs(*pair).any() for pair in zip(weights, self._before.values(), strict=False))
        if has_moved and may_skip:
            raise RuntimeError(
                f"SkipNonFinite cannot skip a step of {type(optimizer).__name__}, which moves the weights before "
                "it calls the closure. Check the loss in the closure instead."
            )
        return not (has_moved or step.has_evaluated)

    @never_compiled
    def _on_gradients(self, optimizer: Any, step: _Step) -> None:
        stepping = [member for member in step.everyone if member.weight.grad is not None]
        step.with_gradient.update(member.number for member in stepping)
        if stepping and (on_gradients := [a for a in self.attachments if GRADS in a.places]):
            self._transform_gradients(optimizer, step, stepping, on_gradients)
        step.state_versions = step.state_versions or self._state_versions(optimizer, stepping)
        step.owing = [] if step.skipped else list(self.attachments)

    def _transform_gradients(
        self, optimizer: Any, step: _Step, stepping: list[Member], on_gradients: list[Attachment]
    ) -> None:
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            inverse = scale.double().reciprocal().reshape(())
            transform_gradients([member.weight for member in stepping], lambda flow: flow.scale(inverse))
            optimizer.grad_scale = None
        # One attachment writes nothing until all its rules have run, but the one before it has written by then.
        may_fail_late = not all(can_encode(attachment.places[GRADS]) for attachment in on_gradients[1:])
        copies = [
            (m.weight, m.weight.grad.clone()) for m in stepping if may_fail_late and m.weight.grad is not None
        ]
        try:
            for attachment in on_gradients:
                attachment.on_gradients(optimizer, stepping)
        except SkipStep:
            step.skip()
        except BaseException:
            for weight, gradient in copies:
                weight.grad = gradient
            raise

    @never_compiled
    @torch.no_grad()
    def _remember_weights(self, optimizer: Optimizer, step: _Step) -> None:
        kept = [m for m in step.everyone if m.weight.requires_grad or m.weight.grad is not None]
        kept = [member for member in kept if not is_lazy(member.weight)]
        is_trial = step.has_closure and not (self._closure_is_tried or is_known(optimizer))
        may_fail = is_trial or any(a.may_fail_after_the_step(optimizer, kept) for a in self.attachments)
        if not (may_fail or isinstance(optimizer, LBFGS)):
            ruled = {m.number for a in self.attachments if UPDATES in a.places for m in a.chosen(kept)}
            kept = [member for member in kept if member.number in ruled]
        sources = writable_values([member.weight for member in kept])
        spare, self._before, step.remembered = self._before, {}, []
        for member, source in zip(kept, sources, strict=True):
            copy = spare.pop(member.number, None)
            fits = copy is not None and _form(copy) == _form(source)
            self._before[member.number] = copy if copy is not None and fits else torch.empty_like(source)
        if sources:
            elementwise.run([Op("load", (sources,)), Op("store", (list(self._before.values()),), (1.0,))])
        step.remembered = kept
        if isinstance(optimizer, ASGD):
            step.averages = Averages(optimizer, [member.weight for member in kept])

    def _state_versions(self, optimizer: Optimizer, stepping: list[Member]) -> list[Any]:
        """Changes when the optimizer writes to state that has rules. A fused kernel may show only in the count."""
        keys = [p.removeprefix(STATE) for a in self.attachments for p in a.places if p.startswith(STATE)]
        states = [optimizer.state.get(member.weight, {}) for member in stepping if keys]
        values = (state.get(key) for state in states for key in (*keys, "step"))
        return [(id(value), version(value)) if isinstance(value, Tensor) else id(value) for value in values]

    def _restore_weights(self, step: _Step) -> None:
        for member in step.remembered:
            writable_values([member.weight])[0].copy_(self._before[member.number])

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
        step.return_gradients()
        self._restore_weights(step)
        step.private_copies.publish()
        if step.averages:
            step.averages.restore()
        optimizers.forget_scaler(optimizer)
        if isinstance(optimizer, LBFGS) and step.remembered and step.has_evaluated:
            optimizer.state.clear()
        has_advanced = self._state_versions(optimizer, step.stepping()) != step.state_versions
        while step.owing and has_advanced:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self._on_state(optimizer, step)
        self._step = None


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()
