"""What the trainers' callbacks have in common."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve.engine.rule import RuleLike
from gradvalve.engine.scaling import loss_scale
from gradvalve.optim import histories
from gradvalve.optim.attach import OptimizerHandle, attach, stepping_optimizer
from gradvalve.optim.parameters import Parameters
from gradvalve.rules import Rule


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
    ) -> None:
        if watch is not None and not (
            isinstance(watch, Mapping) and all(isinstance(rule, Rule) for rule in watch.values())
        ):
            raise TypeError('watch takes rules by name. Write, say, watch={"gates": lstm.gate_grad}.')
        # The rules may be attached more than once, and an iterator can be read only once.
        given = {"grads": grads, "updates": updates, "state": state, "params": _lasting(params)}
        self._arguments: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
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

    def _attach(self, optimizers: Sequence[Any], model: object = None, *, resumed: bool = False) -> None:
        """The rules stay attached when training ends, so that a later checkpoint has their histories."""
        given = {stepping_optimizer(optimizer): optimizer for optimizer in optimizers}
        fresh = [optimizer for optimizer in given if optimizer not in self._optimizers]
        lost = resumed and any(histories.KEY not in optimizer.param_groups[0] for optimizer in fresh)
        with contextlib.ExitStack() as undo:
            self._handles = [
                undo.enter_context(attach(given[o], **self._arguments)) for o in fresh if self._arguments
            ]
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
        rules: dict[str, Rule] = {}
        for i, optimizer in enumerate(self._optimizers):
            rules |= {
                f"{key}/optimizer{i}" if i else key: rule
                for key, rule in histories.rules_of(optimizer).items()
            }
        return rules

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


def _lasting(params: Any) -> Any:
    return list(params) if hasattr(params, "__next__") else params
