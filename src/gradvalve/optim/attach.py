"""`attach`: checks its arguments, and puts the rules on one optimizer or on several."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradvalve._torch import features, optimizers
from gradvalve.engine.built_in import BuiltIn
from gradvalve.engine.rule import RuleLike, Rules, resolve
from gradvalve.optim import freezing, histories, parameters
from gradvalve.optim.attachment import GRADS, ONE_OF_SEVERAL, STATE, UPDATES, WEIGHTS, Attachment
from gradvalve.optim.chain import Chain
from gradvalve.optim.joint import JointGradients
from gradvalve.optim.parameters import Parameters, members, trainable
from gradvalve.optim.route import parts_of
from gradvalve.optim.step_hooks import StepHooks
from gradvalve.rules import SkipNonFinite, SkipSpike
from gradvalve.rules.skipping import only_looks


class OptimizerHandle:
    """What `attach` returns. It is also a context manager."""

    def __init__(self, optimizer: Optimizer, attachment: Attachment, *others: "OptimizerHandle") -> None:
        self._optimizer, self._attachment, self._others = weakref.ref(optimizer), attachment, others

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer(), self._attachment, *self._others)

    def remove(self) -> None:
        """Takes the rules off the optimizers, and drops their histories."""
        for other in self._others:
            other.remove()
        optimizer = self._optimizer()
        hooks = None if optimizer is None else optimizers.companion(optimizer, "hooks")
        if optimizer is not None and hooks is not None and self._attachment in hooks.attachments:
            hooks.attachments.remove(self._attachment)
            _unregister(optimizer, self._attachment)
            if not hooks.acts_after_the_step:
                optimizers.unwrap_step(optimizer)
            if not hooks.attachments:
                optimizers.uninstall(optimizer, "hooks")

    def __enter__(self) -> "OptimizerHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def attach(
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    grads: RuleLike | None = None,
    updates: RuleLike | None = None,
    state: Mapping[str, RuleLike] | None = None,
    params: Parameters | None = None,
    weights: RuleLike | None = None,
) -> OptimizerHandle:
    """Runs rules at every `step()` of an optimizer, which stays the same object. A second call appends.

    Args:
        optimizer: Any `torch.optim.Optimizer`, or a list of those that step on the same backward passes. Their
            gradients then have one norm and one decision to skip, taken at the first `step()` of each round.
        grads: Acts on the `.grad`s, in place, after accumulation, unscaling and all-reduce.
        updates: Acts on old − new weights, weight decay included. It costs one copy of the weights.
        state: Rules by state key, such as `"exp_avg"` or `"momentum_buffer"`. They act after the step.
        params: Narrows all the rules to these parameters, or to this module's. Norms span all that are chosen.
        weights: Acts on the weights themselves, after the step and after `updates`: a projection.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = torch.optim.Adam([weight], lr=0.1)
    >>> handle = gv.attach(optimizer, updates=gv.ClipValue(0.001))
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.detach()
    tensor([-0.0010])
    """
    features.OPTIMIZERS.require()
    given = _distinct(optimizer if isinstance(optimizer, (list, tuple)) else [optimizer])
    places = _places({GRADS: grads, UPDATES: updates, WEIGHTS: weights}, state)
    if len(given) > 1:
        _check_sharing(list(given), places)
    chosen = None if params is None else _own_parameters(list(given), params)
    attachments = {one: _checked_attachment(one, places, chosen, params) for one in given}
    _register(attachments, places)
    for one, attachment in attachments.items():
        histories.learn_names(one, params)
        _install(one, given[one], attachment)
    (first, attachment), *rest = attachments.items()
    return OptimizerHandle(first, attachment, *(OptimizerHandle(*pair) for pair in rest))


def _distinct(given: Sequence[Any]) -> dict[Optimizer, Any]:
    """Each optimizer that steps, with the object that was passed for it."""
    found = {stepping_optimizer(one): one for one in given}
    if not found or len(found) < len(given):
        problem = "the same optimizer twice" if found else "no optimizer"
        raise ValueError(f"attach was given {problem}. Write, say, gv.attach([muon, adamw], grads=rule).")
    return found


def _checked_attachment(
    optimizer: Optimizer, places: dict[str, Rules], chosen: list[Tensor] | None, params: object
) -> Attachment:
    _check_skipping(optimizer, places)
    attachment, everyone = Attachment(places, chosen), members(optimizer)
    attachment.update_selection(everyone, params)
    attachment.check(optimizer, everyone)
    freezing.warn_if_below_spacing(attachment.rules_at(UPDATES), trainable(attachment.chosen(everyone)))
    return attachment


def _register(attachments: dict[Optimizer, Attachment], places: dict[str, Rules]) -> None:
    """Gives the rules their keys and histories, in all of the optimizers or in none."""
    first, *_ = siblings = list(attachments.values())
    try:
        for optimizer, attachment in attachments.items():
            attachment.siblings = siblings if len(siblings) > 1 else ()
            attachment.register_rules(optimizer, is_first=attachment is first)
    except BaseException:
        for optimizer, attachment in attachments.items():
            if attachment.keys:
                _unregister(optimizer, attachment, keeps_histories=True)
        raise
    if len(siblings) > 1 and GRADS in places:
        joint = JointGradients(list(attachments), places[GRADS], first.keys[GRADS])
        for attachment in siblings:
            attachment.joint = joint


def _unregister(optimizer: Optimizer, attachment: Attachment, *, keeps_histories: bool = False) -> None:
    keys = [key for keys in attachment.keys.values() for key in keys]
    histories.unregister(optimizer, keys, keeps_histories=keeps_histories)
    if not (_hooks_of(optimizer).attachments or isinstance(optimizer, Chain)):
        optimizers.uninstall(optimizer, "claims")


def _hooks_of(optimizer: Optimizer) -> StepHooks:
    return optimizers.companion(optimizer, "hooks") or StepHooks()


def _install(optimizer: Optimizer, given: Any, attachment: Attachment) -> None:
    (hooks := _hooks_of(optimizer)).add(attachment)
    optimizers.install(optimizer, "hooks", hooks)
    if hooks.acts_after_the_step:
        optimizers.wrap_step(optimizer)
        # Under a GradScaler, Accelerate calls the `step` that the optimizer had when it was prepared.
        if type(given).__name__ == "AcceleratedOptimizer" and getattr(given, "scaler", None) is not None:
            optimizers.wrap_step(given)


def stepping_optimizer(optimizer: Any) -> Optimizer:
    """The optimizer itself, or the one inside a trainer's wrapper."""
    optimizer = optimizers.without_trainer_wrappers(optimizer)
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


def _places(named: dict[str, RuleLike | None], state: Mapping[str, RuleLike] | None) -> dict[str, Rules]:
    if state is not None and not (isinstance(state, Mapping) and all(isinstance(key, str) for key in state)):
        raise TypeError(
            'attach(state=...) takes a rule per key. Write state={"exp_avg": rule} for Adam, '
            'or state={"momentum_buffer": rule} for SGD.'
        )
    if state and "step" in state:
        raise ValueError(
            'The state "step" counts steps and must not be clipped. Write state={"exp_avg": rule}.'
        )
    given = {place: rule for place, rule in named.items() if rule is not None}
    given.update({STATE + key: rule for key, rule in (state or {}).items()})
    if not given:
        raise TypeError(
            "attach needs grads=, updates= or state=, or weights=. Write, say, attach(optimizer, grads=ClipNorm(1.0))."
        )
    places = {}
    for place, rule in given.items():
        if rules := resolve(rule, f"attach({place.partition('.')[0]}=...)", at_optimizer=True):
            places[place] = rules
    return places


def _check_skipping(optimizer: Optimizer, places: dict[str, Rules]) -> None:
    on_gradients: list[Any] = [*_hooks_of(optimizer).rules_at(GRADS), *places.get(GRADS, ())]
    if isinstance(optimizer, Chain):
        on_gradients += parts_of(optimizer.steps)
    late = [rule for place, rules in places.items() if place != GRADS for rule in rules]
    changing = [rule for rule in on_gradients if not only_looks(rule)]
    if any(isinstance(rule, SkipNonFinite) for rule in changing[1:] + late):
        raise ValueError(
            "SkipNonFinite must be the first rule to see the gradients, since another could hide an inf. "
            "Write attach(optimizer, grads=[SkipNonFinite(), ...]), in the first call and nowhere else."
        )
    if any(isinstance(rule, SkipSpike) for rule in late):
        raise ValueError(
            "SkipSpike cannot skip a step that has been taken. Write attach(optimizer, grads=...)."
        )
    skipper = next((rule for rule in on_gradients if isinstance(rule, (SkipNonFinite, SkipSpike))), None)
    if isinstance(optimizer, LBFGS) and skipper is not None:
        raise ValueError(
            f"{type(skipper).__name__} cannot skip a step of LBFGS, which moves the weights between the gradients of "
            "one step. Check the loss in the closure instead."
        )


def _check_sharing(several: list[Optimizer], places: dict[str, Rules]) -> None:
    late = [rule for place, rules in places.items() if place != GRADS for rule in rules]
    if rule := next((x for x in late if isinstance(x, BuiltIn) and not parameters.is_per_tensor(x)), None):
        raise ValueError(f"{rule!r} takes one norm over all its tensors. {ONE_OF_SEVERAL}")
    for optimizer in several if GRADS in places else ():
        earlier = (x for x in _hooks_of(optimizer).attachments if GRADS in x.places)
        if any(x.joint is None or set(x.joint.optimizers) != set(several) for x in earlier):
            raise ValueError(
                f"This {type(optimizer).__name__} has rules on its gradients already. Shared rules run at whichever "
                "optimizer steps first, and so could not come after those. Attach the shared rules first."
            )


def _own_parameters(holders: list[Optimizer], params: Parameters) -> list[Tensor]:
    held = {id(member.weight) for optimizer in holders for member in members(optimizer)}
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
