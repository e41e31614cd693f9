"""`attach`, and the hooks around `optimizer.step()` that run its rules.

`before_step` checks the rules, copies the weights if need be and runs the rules on the gradients. `after_step` runs
those on the updates and on the state. No hook runs when a step raises, so `around_step` wraps it, to undo it.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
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
from gradvalve.engine.rule import Rule, RuleLike, Rules, may_raise, resolve
from gradvalve.kernels import capture
from gradvalve.kernels.numerics import widest_dtype
from gradvalve.optim import freezing, histories, parameters, weight_copies
from gradvalve.optim.attachment import GRADS, STATE, UPDATES, Attachment
from gradvalve.optim.chain import Chain
from gradvalve.optim.parameters import Member, Parameters, is_standard, members, trainable
from gradvalve.optim.snapshot import Snapshot
from gradvalve.rules import SkipNonFinite
from gradvalve.rules.skipping import SkipStep


class OptimizerHandle:
    """What `attach` returns. It is also a context manager."""

    def __init__(self, optimizer: Optimizer, attachment: Attachment) -> None:
        self._optimizer, self._attachment = weakref.ref(optimizer), attachment

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer(), self._attachment)

    def remove(self) -> None:
        """Takes the rules off the optimizer, and drops their histories."""
        optimizer = self._optimizer()
        hooks = None if optimizer is None else optimizers.companion(optimizer, "hooks")
        if optimizer is None or hooks is None or self._attachment not in hooks.attachments:
            return
        hooks.attachments.remove(self._attachment)
        histories.unregister(optimizer, [key for keys in self._attachment.keys.values() for key in keys])
        if not hooks.acts_after_the_step:
            optimizers.unwrap_step(optimizer)
        if not hooks.attachments:
            optimizers.uninstall(optimizer, "hooks")
            if not isinstance(optimizer, Chain):
                optimizers.uninstall(optimizer, "claims")

    def __enter__(self) -> "OptimizerHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def attach(
    optimizer: Optimizer,
    *,
    grads: RuleLike | None = None,
    updates: RuleLike | None = None,
    state: Mapping[str, RuleLike] | None = None,
    params: Parameters | None = None,
) -> OptimizerHandle:
    """Runs rules at every `step()` of an optimizer, which stays the same object. A second call appends.

    Args:
        optimizer: Any `torch.optim.Optimizer`.
        grads: Acts on the `.grad`s, in place, after accumulation, unscaling and all-reduce.
        updates: Acts on old − new weights, weight decay included. It costs one copy of the weights.
        state: Rules by state key, such as `"exp_avg"` or `"momentum_buffer"`. They act after the step.
        params: Narrows all three to these parameters, or to this module's. Norms span all that are chosen.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = torch.optim.Adam([weight], lr=0.1)
    >>> handle = gv.attach(optimizer, updates=gv.ClipValue(0.001))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([-0.0010])
    """
    features.OPTIMIZERS.require()
    given, optimizer = optimizer, stepping_optimizer(optimizer)
    places = _places(grads, updates, state)
    hooks = optimizers.companion(optimizer, "hooks") or StepHooks()
    _check_skipping(optimizer, places, hooks)
    attachment = Attachment(places, None if params is None else _own_parameters(optimizer, params))
    everyone = members(optimizer)
    attachment.update_selection(everyone, params)
    attachment.check(optimizer, everyone)
    freezing.warn_if_below_spacing(places.get(UPDATES, ()), trainable(attachment.chosen(everyone)))
    attachment.register_rules(optimizer)
    histories.learn_names(optimizer, params)
    hooks.add(attachment)
    optimizers.install(optimizer, "hooks", hooks)
    if hooks.acts_after_the_step:
        optimizers.wrap_step(optimizer)
        # Under a GradScaler, Accelerate calls the `step` that the optimizer had when it was prepared.
        if type(given).__name__ == "AcceleratedOptimizer" and getattr(given, "scaler", None) is not None:
            optimizers.wrap_step(given)
    return OptimizerHandle(optimizer, attachment)


def stepping_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer itself, or the one inside a trainer's wrapper."""
    while optimizers.is_trainer_wrapper(optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"attach takes an optimizer, not {type(optimizer).__name__}. Write gv.attach(optimizer, grads=rule)."
        )
    if type(optimizer).__name__ == "LayerWiseDummyOptimizer":
        raise TypeError(
            "A layer-wise optimizer steps during the backward pass, and the one that the trainer holds does nothing, "
            "so rules on it would never act. Use the optimizer without 'layerwise' in its name."
        )
    if not optimizers.runs_hooks(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} did not call Optimizer.__init__, so its step runs no hooks. "
            "Attach to the optimizer that it wraps."
        )
    if optimizers.steps_during_backward(optimizer):
        raise ValueError(
            "With overlap_with_ddp=True the weights move during the backward pass, so rules at step() would come "
            "too late. Make the optimizer without that option."
        )
    if optimizer.defaults.get("differentiable"):
        raise ValueError(
            "attach writes to the weights outside autograd, which would cut a differentiable=True optimizer's "
            "graph. Call the rule on the gradients yourself: rule(gradients) can be differentiated."
        )
    return optimizer


def _places(
    grads: RuleLike | None, updates: RuleLike | None, state: Mapping[str, RuleLike] | None
) -> dict[str, Rules]:
    if state is not None and not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise TypeError(
            'attach(state=...) takes a rule per key. Write state={"exp_avg": rule} for Adam, '
            'or state={"momentum_buffer": rule} for SGD.'
        )
    if state and "step" in state:
        raise ValueError(
            'The state "step" counts steps and must not be clipped. Write state={"exp_avg": rule}.'
        )
    given = {place: rule for place, rule in ((GRADS, grads), (UPDATES, updates)) if rule is not None}
    given.update({STATE + key: rule for key, rule in (state or {}).items()})
    if not given:
        raise TypeError(
            "attach needs grads=, updates= or state=. Write, say, attach(optimizer, grads=ClipNorm(1.0))."
        )
    places = {}
    for place, rule in given.items():
        if rules := resolve(rule, f"attach({place.partition('.')[0]}=...)", at_optimizer=True):
            places[place] = rules
    return places


def _check_skipping(optimizer: Optimizer, places: dict[str, Rules], hooks: "StepHooks") -> None:
    on_gradients: list[Any] = [*hooks.rules_at(GRADS), *places.get(GRADS, ())]
    if isinstance(optimizer, Chain):
        on_gradients += optimizer.steps
    later = on_gradients[1:] + [rule for place, rules in places.items() if place != GRADS for rule in rules]
    if any(isinstance(rule, SkipNonFinite) for rule in later):
        raise ValueError(
            "SkipNonFinite must be the first rule to see the gradients, since another could hide an inf. "
            "Write attach(optimizer, grads=[SkipNonFinite(), ...]), in the first call and nowhere else."
        )
    if isinstance(optimizer, LBFGS) and any(isinstance(rule, SkipNonFinite) for rule in on_gradients):
        raise ValueError(
            "SkipNonFinite cannot skip a step of LBFGS, which moves the weights between the gradients of one "
            "step. Check the loss in the closure instead."
        )


def _own_parameters(optimizer: Optimizer, params: Parameters) -> list[Tensor]:
    held = {id(member.weight) for member in members(optimizer)}
    weights = parameters.listed(params, "attach(params=...)")
    foreign = [weight for weight in weights if id(weight) not in held]
    if len(foreign) == len(weights) or any(weight.requires_grad for weight in foreign):
        first = next((weight for weight in foreign if weight.requires_grad), foreign[0])
        name = parameters.names_in(params).get(id(first))
        which = f"being {name!r}" if name else f"of shape {list(first.data.shape)}"
        raise ValueError(
            f"attach(params=...) names {len(foreign)} parameters that are not in this optimizer, the first "
            f"{which}. Name only its own, or call add_param_group first."
        )
    return weights


class _StepCall:
    """The state of one call of `step()`, from one hook to the next."""

    def __init__(self, optimizer: Optimizer, buffers: dict[int, Tensor]) -> None:
        self.everyone, self.snapshot = members(optimizer), Snapshot(optimizer, buffers)
        self.with_gradient: set[int] = set()
        self.hidden_gradients: list[tuple[Tensor, Tensor | None]] = []
        self.skipped = self.has_closure = self.closure_has_run = False
        # The attachments whose rules on the state are still to run, even if the step fails.
        self.awaiting_state: list[Attachment] = []
        self.state_versions: list[Any] = []

    def skip(self) -> None:
        """A hook cannot cancel a step, but an optimizer leaves alone a parameter whose `.grad` is None."""
        self.skipped = True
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
        """A Chain calls this when its own `SkipNonFinite` has skipped the step."""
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
                return step.skip()
        wrap = functools.partial(self._wrap_closure, optimizer, step)
        with_closure = optimizers.with_closure_wrapped(args, kwargs, wrap)
        step.has_closure = with_closure is not None
        with self._undone_on_error(optimizer):
            features.OPTIMIZERS.require()
            for attachment in self.attachments:
                attachment.update_selection(step.everyone)
                attachment.check(optimizer, step.everyone, is_stepping=True)
                if UPDATES in attachment.places:
                    if self._copy_watch and self._copy_watch.found:
                        raise weight_copies.refusal(optimizer, self._copy_watch.found)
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
                self._on_updates(optimizer, step)
                self._on_state(optimizer, step)
            step.snapshot.publish()
            self._step = None

    def _on_updates(self, optimizer: Optimizer, step: _StepCall) -> None:
        if not (on_updates := [a for a in self.attachments if UPDATES in a.places]):
            return
        moved = [member for member in step.snapshot.members if self._has_stepped(optimizer, step, member)]
        if not is_standard(optimizer):
            self._copy_watch = self._copy_watch or weight_copies.CopyWatch()
            self._copy_watch.check(optimizer, [m for a in on_updates for m in a.chosen(moved)], self._before)
        proposed = {m.weight: m.weight.clone() for m in moved} if isinstance(optimizer, (LBFGS, ASGD)) else {}
        for attachment in on_updates:
            attachment.on_updates(optimizer, moved, self._before)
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
        may_skip = any(isinstance(rule, SkipNonFinite) for rule in self.rules_at(GRADS))
        if step.closure_has_run and not may_skip:
            return False
        has_moved = any(map(step.snapshot.has_moved, step.snapshot.members))
        if has_moved and may_skip:
            raise RuntimeError(
                f"SkipNonFinite cannot skip a step of {type(optimizer).__name__}, which moves the weights before "
                "it calls the closure. Check the loss in the closure instead."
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
        if not stepping or not (on_gradients := [a for a in self.attachments if GRADS in a.places]):
            return
        weights: list[Any] = [member.weight for member in stepping]
        if (scale := amp.take_pending_scale(optimizer)) is not None:
            inverse = scale.to(widest_dtype(scale.device)).reciprocal().reshape(())
            parameters.transform_gradients(weights, lambda flow: flow.scale(inverse))
        # One attachment writes nothing until all its rules have run, but the one before it has written by then.
        may_fail_late = any(may_raise(attachment.places[GRADS]) for attachment in on_gradients[1:])
        copies = [(weight, weight.grad.clone()) for weight in weights if may_fail_late]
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
    def _take_snapshot(self, optimizer: Optimizer, step: _StepCall) -> None:
        """Copies the weights that have `updates=` rules, or all of them if the step may have to be undone."""
        kept = [m for m in step.everyone if m.weight.requires_grad or m.weight.grad is not None]
        kept = [member for member in kept if not is_lazy(member.weight)]
        may_fail = step.has_closure and not (self._closure_is_tried or is_standard(optimizer))
        may_fail = may_fail or any(a.may_fail_after_the_step(optimizer, kept) for a in self.attachments)
        if not (may_fail or isinstance(optimizer, LBFGS)):
            limited = {m.number for a in self.attachments if UPDATES in a.places for m in a.chosen(kept)}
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
