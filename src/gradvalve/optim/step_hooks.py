"""The hooks around `optimizer.step()` that run all of one optimizer's attachments."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradvalve._torch import optimizers
from gradvalve._torch.operators import never_compiled
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import Op, differs
from gradvalve.optim.attachment import GRADS, UPDATES, Attachment
from gradvalve.optim.in_place import transform_gradients
from gradvalve.optim.parameters import Member, is_known, members, writable_values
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

    def skip(self) -> None:
        """A hook cannot call a step off, but an optimizer passes over a parameter that has no gradient."""
        self.skipped = True
        self.withheld = [(member.weight, member.weight.grad) for member in self.everyone]
        for weight, _ in self.withheld:
            weight.grad = None


class StepHooks:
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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_step": None, "_before": {}}

    def note_skipped_step(self) -> None:
        """For an optimizer that has called its step off itself."""
        if self._step is not None:
            self._step.skipped = True

    @never_compiled
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizers.in_nested_step(optimizer):
            return None
        self._step = step = _Step(members(optimizer))
        # A GradScaler calls a fused optimizer even on overflow, and leaves the unscaling to it.
        if getattr(optimizer, "found_inf", False):
            return step.skip()
        wrap = functools.partial(self._followed_by_rules, optimizer, step)
        with_closure = optimizers.with_closure_wrapped(args, kwargs, wrap)
        step.has_closure = with_closure is not None
        with self._undone_on_error(optimizer, step):
            for attachment in self.attachments:
                attachment.check(step.everyone, is_stepping=True)
            if with_closure is None or not is_known(optimizer):
                self._remember_weights(optimizer, step)
            return with_closure or self._on_gradients(optimizer, step)

    @never_compiled
    def after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if optimizers.in_nested_step(optimizer) or self._step is None:
            return
        step, self._step = self._step, None
        for weight, gradient in step.withheld:
            weight.grad = gradient
        if step.skipped:
            return
        stepping = [member for member in step.everyone if member.number in step.with_gradient]
        # An optimizer that works without gradients may move any parameter.
        moving = stepping or [member for member in step.everyone if member.weight.requires_grad]
        with torch.no_grad(), self._undone_on_error(optimizer, step):
            if step.has_closure and not step.has_evaluated:
                raise RuntimeError(
                    f"{type(optimizer).__name__} did not call the closure that it was given, after which the "
                    "rules were to act. Run the backward pass yourself, and call step() without it."
                )
            self._closure_is_tried |= step.has_closure
            unruled = [member.weight.clone() for member in moving] if isinstance(optimizer, LBFGS) else None
            for attachment in self.attachments:
                attachment.on_updates(
                    optimizer, [m for m in moving if m.number in self._before], self._before
                )
            for attachment in self.attachments:
                attachment.on_state(optimizer, stepping)
            if unruled and not all(map(torch.equal, unruled, (member.weight for member in moving))):
                # Its curvature estimate assumes that the step it proposed was taken.
                optimizer.state.clear()

    def _followed_by_rules(self, optimizer: Optimizer, step: _Step, closure: Callable[..., Any]) -> Any:
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            with self._undone_on_error(optimizer, step):
                is_at_start = self._is_at_start(optimizer, step)
            loss = closure(*args, **kwargs)
            if is_at_start:  # What a forward pass does to the weights, as max_norm does, is not the update.
                self._remember_weights(optimizer, step)
            step.has_evaluated = True
            with self._undone_on_error(optimizer, step):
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
        on_gradients = [attachment for attachment in self.attachments if GRADS in attachment.places]
        if not stepping or not on_gradients:
            return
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
        trainable = [m for m in step.everyone if m.weight.requires_grad or m.weight.grad is not None]
        is_trial = step.has_closure and not (self._closure_is_tried or is_known(optimizer))
        may_fail = is_trial or any(attachment.may_fail_after_the_step for attachment in self.attachments)
        if not (may_fail or isinstance(optimizer, LBFGS)):
            ruled = [a.chosen(trainable) for a in self.attachments if UPDATES in a.places]
            trainable = list({member.number: member for chosen in ruled for member in chosen}.values())
        sources = writable_values([member.weight for member in trainable])
        spare, self._before = self._before, {}
        for member, source in zip(trainable, sources, strict=True):
            copy = spare.pop(member.number, None)
            fits = copy is not None and (copy.shape, copy.dtype, copy.device) == (
                source.shape,
                source.dtype,
                source.device,
            )
            self._before[member.number] = copy if copy is not None and fits else torch.empty_like(source)
        if sources:
            elementwise.run([Op("load", (sources,)), Op("store", (list(self._before.values()),), (1.0,))])
        step.remembered = trainable

    @contextlib.contextmanager
    def _undone_on_error(self, optimizer: Optimizer, step: _Step) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with torch.no_grad():
                for member in step.remembered:
                    writable_values([member.weight])[0].copy_(self._before[member.number])
            optimizers.forget_scaler(optimizer)
            raise
