"""Rules on an existing optimizer."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradvalve import runner
from gradvalve._torch import features, optimizers
from gradvalve.optim import freezing, histories
from gradvalve.optim.attachment import GRADS, STATE, UPDATES, Attachment
from gradvalve.optim.chain import Chain
from gradvalve.optim.parameters import Parameters, listed, members, names_in, trainable
from gradvalve.optim.step_hooks import StepHooks
from gradvalve.rules import SkipNonFinite
from gradvalve.runner import RuleLike, Rules

# These pass `step` on and do nothing to the weights themselves.
_TRAINER_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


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
        histories.release(optimizer, [key for keys in self._attachment.keys.values() for key in keys])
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
    attachment.follow(everyone, params)
    attachment.check(optimizer, everyone)
    freezing.warn_if_below_spacing(places.get(UPDATES, ()), trainable(attachment.chosen(everyone)))
    attachment.claim_histories(optimizer)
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
    while _TRAINER_WRAPPERS & {kind.__name__ for kind in type(optimizer).__mro__}:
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
    resolved = {
        place: runner.resolve(rule, f"attach({place.partition('.')[0]}=...)", at_optimizer=True)
        for place, rule in given.items()
    }
    return {place: rules for place, rules in resolved.items() if rules}


def _check_skipping(optimizer: Optimizer, places: dict[str, Rules], hooks: StepHooks) -> None:
    on_gradients: list[Any] = [rule for a in hooks.attachments for rule in a.places.get(GRADS, ())] + [
        *places.get(GRADS, ())
    ]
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
    weights = listed(params, "attach(params=...)")
    strangers = [weight for weight in weights if id(weight) not in held]
    if len(strangers) == len(weights) or any(weight.requires_grad for weight in strangers):
        first = next((weight for weight in strangers if weight.requires_grad), strangers[0])
        name = names_in(params).get(id(first))
        which = f"being {name!r}" if name else f"of shape {list(first.data.shape)}"
        raise ValueError(
            f"attach(params=...) names {len(strangers)} parameters that are not in this optimizer, the first "
            f"{which}. Name only its own, or call add_param_group first."
        )
    return weights
