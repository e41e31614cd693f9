"""What the trainers' callbacks have in common."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve.engine.rule import RuleLike
from gradvalve.engine.scaling import loss_scale
from gradvalve.optim import histories
from gradvalve.optim.attach import OptimizerHandle, attach, stepping_optimizer
from gradvalve.optim.parameters import Parameters, listed, members
from gradvalve.rules import Rule

if TYPE_CHECKING:
    from gradvalve.monitoring import Monitor
    from gradvalve.monitoring.trainers import TrainerLink


class TrainerScale:
    """A trainer's loss scale. Only the newest holds, so that two callbacks do not declare it twice."""

    _open: ClassVar[list["TrainerScale"]] = []
    _blocks = contextlib.ExitStack()

    def __init__(self, scaler: GradScaler | None, share: float | Tensor) -> None:
        self._factors: list[GradScaler | float | Tensor] = [] if scaler is None else [scaler]
        if isinstance(share, Tensor) or share != 1:
            self._factors.append(share)
        self._open.append(self)
        self._declare_the_newest()

    def close(self) -> None:
        self._open.remove(self)
        self._declare_the_newest()

    def _declare_the_newest(self) -> None:
        self._blocks.close()
        for factor in self._open[-1]._factors if self._open else ():
            self._blocks.enter_context(loss_scale(factor))


class CallbackBase:
    def __init__(
        self,
        *,
        grads: RuleLike | None = None,
        updates: RuleLike | None = None,
        state: Mapping[str, RuleLike] | None = None,
        params: Parameters | None = None,
        watch: Mapping[str, Rule] | None = None,
        weights: RuleLike | None = None,
        rules: Sequence[Mapping[str, Any]] = (),
        monitor: "Monitor | None" = None,
    ) -> None:
        if watch is not None and not (
            isinstance(watch, Mapping) and all(isinstance(rule, Rule) for rule in watch.values())
        ):
            raise TypeError('watch takes rules by name. Write, say, watch={"gates": lstm.gate_grad}.')
        given = {"grads": grads, "updates": updates, "state": state, "params": params, "weights": weights}
        self._arguments, self._sets = _lasting(given), _checked_sets(rules)
        self._link: TrainerLink | None = None
        if monitor is not None:
            from gradvalve.monitoring import trainers

            self._link = trainers.TrainerLink(monitor)
        self._watched = dict(watch or {})
        self._optimizers: list[Optimizer] = []
        self._handles: list[OptimizerHandle] = []

    def stats(self) -> dict[str, float]:
        """What is logged: `acted`, `rate` and `norm` of the optimizers' rules and of the watched ones."""
        values = {}
        for name, rule in (self._rules() | self._watched).items():
            stats = rule.stats
            for field in ("acted", "rate", "norm"):
                if stats.calls and (value := getattr(stats, field)) is not None:
                    values[f"gradvalve/{name}/{field}"] = float(value)
        return values

    def _stats_among(self, callbacks: Sequence[object]) -> dict[str, float]:
        """The first of a trainer's callbacks logs for all, so that no value is logged twice."""
        ours = [callback for callback in callbacks if isinstance(callback, CallbackBase)] or [self]
        return {key: x for one in ours for key, x in one.stats().items()} if ours[0] is self else {}

    def _attach(self, optimizers: Sequence[Any], model: object = None, *, resumed: bool = False) -> None:
        """The rules stay attached when training ends, so that a later checkpoint has their histories."""
        given = {stepping_optimizer(optimizer): optimizer for optimizer in optimizers}
        fresh = [optimizer for optimizer in given if optimizer not in self._optimizers]
        lost = resumed and any(histories.KEY not in optimizer.param_groups[0] for optimizer in fresh)
        with contextlib.ExitStack() as undo:
            calls = [(o, self._arguments) for o in fresh if self._arguments]
            calls += [call for one in self._sets if fresh for call in _shares(one, list(given), fresh)]
            self._handles = [undo.enter_context(attach(given[o], **arguments)) for o, arguments in calls]
            undo.pop_all()
        self._optimizers = list(given)
        for optimizer in fresh:
            histories.learn_names(optimizer, model)
        if lost and any(rule.keeps_history for rule in self._rules().values()):
            warnings.warn(
                "The checkpoint brought no history for gradvalve's rules, so they start afresh. If it was saved "
                "with them, attach them to the optimizer yourself, before the checkpoint is loaded.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _rules(self) -> dict[str, Rule]:
        return histories.labelled_rules(self._optimizers)

    def _warn_of_clipping(self, setting: str, remedy: str) -> None:
        if any(key.startswith(("grads/", "chain/")) for key in self._rules()):
            warnings.warn(
                f"{setting} clips the gradients before gradvalve's rules see them, so they are clipped twice and "
                f"an adaptive rule never sees a spike. {remedy}",
                UserWarning,
                stacklevel=3,
            )


def refuse_engine(name: str) -> None:
    raise ValueError(
        f"{name} keeps the gradients and the loss scale to itself, so rules would act on the wrong values or "
        "not at all. Use DDP or FSDP2, with an optimizer that has an ordinary step()."
    )


def check_accelerator(accelerator: Any) -> None:
    if accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM"):
        refuse_engine(accelerator.distributed_type.value)
    if accelerator.has_lomo_optimizer:
        refuse_engine("LOMO")


def _lasting(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given. The rules may be attached more than once, and an iterator can be read only once."""
    return {name: list(x) if hasattr(x, "__next__") else x for name, x in arguments.items() if x is not None}


def _checked_sets(sets: Any) -> list[dict[str, Any]]:
    known = {"grads", "updates", "state", "params", "weights"}
    if not (
        isinstance(sets, (list, tuple)) and all(isinstance(x, Mapping) and x.keys() <= known for x in sets)
    ):
        raise TypeError(
            "rules takes a list of dicts, each with the arguments of one gv.attach. "
            'Write, say, rules=[{"params": model.head, "grads": gv.ClipNorm(0.1)}].'
        )
    return list(map(_lasting, sets))


def _shares(arguments: dict[str, Any], optimizers: list[Optimizer], fresh: list[Optimizer]) -> list[Any]:
    """The calls of `attach` for one set: an optimizer gets the part of its parameters that it holds."""
    if "params" not in arguments or len(optimizers) == 1:
        return [(optimizer, arguments) for optimizer in fresh]
    held = {optimizer: {id(member.weight) for member in members(optimizer)} for optimizer in optimizers}
    weights = listed(arguments["params"], "rules")
    if any(w.requires_grad and not any(id(w) in own for own in held.values()) for w in weights):
        raise ValueError(
            "rules names parameters that none of the trainer's optimizers holds. Leave those out."
        )
    shares = ((optimizer, [w for w in weights if id(w) in held[optimizer]]) for optimizer in fresh)
    return [(optimizer, {**arguments, "params": own}) for optimizer, own in shares if own]
