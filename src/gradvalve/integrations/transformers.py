"""gradvalve in a Hugging Face `Trainer`."""

import contextlib
from typing import Any

from transformers import Trainer, TrainerCallback

from gradvalve._torch.patches import Patch
from gradvalve.integrations.base import CallbackBase, TrainerScale, check_accelerator

__all__ = ["GradvalveCallback"]


class GradvalveCallback(CallbackBase, TrainerCallback):
    """Attaches rules to the trainer's optimizer, declares its loss scale and logs the rules' stats.

    `grads`, `updates`, `weights`, `state` and `params` are those of `gv.attach`, and `rules` is a list of dicts of
    them, for further sets of parameters. `watch` names more rules to log, such as those of hooks. With a `monitor`,
    its incidents need no decorator. Limits inside backprop apply to the gradient of one micro-batch's mean loss.

    >>> from gradvalve.integrations.transformers import GradvalveCallback
    >>> def add_rules(trainer):
    ...     trainer.add_callback(GradvalveCallback(trainer, grads=gv.ZClip(), updates=gv.ClipValue(1e-3)))
    """

    def __init__(self, trainer: Trainer | None = None, **rules: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(
                "GradvalveCallback needs the trainer, which does not show itself to callbacks. Make the trainer "
                "first, then write trainer.add_callback(GradvalveCallback(trainer, grads=rule))."
            )
        super().__init__(**rules)
        self._trainer = trainer
        self._undo = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        check_accelerator(trainer.accelerator)
        self._attach([trainer.optimizer], trainer.model, resumed=state.global_step > 0)
        if args.max_grad_norm:
            self._warn_of_clipping(f"max_grad_norm={args.max_grad_norm}", "Set max_grad_norm=0.")
        if not isinstance(trainer.training_step, _DeclaredStep):
            self._undo.enter_context(Patch(trainer, "training_step", _DeclaredStep(trainer)))
        if self._link is not None:
            self._link.start(self._optimizers, state.global_step, lambda values, step: trainer.log(values))
            declared: Any = trainer.training_step
            self._undo.enter_context(Patch(declared, "step", self._link.replayable(declared.step)))

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The reporters have already seen these logs, so the stats go in an entry of their own.
        if "loss" in kwargs["logs"] and (
            stats := self._stats_among(self._trainer.callback_handler.callbacks)
        ):
            self._trainer.log(stats)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._undo.close()


class _DeclaredStep:
    """Declares the loss scale around `training_step`. A callback could not, since no event follows an exception."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.step = trainer, trainer.training_step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # It divides the loss by a count of its own, which is usually 1.
        accelerator = self._trainer.accelerator
        share = 1 / (
            self._trainer.current_gradient_accumulation_steps * accelerator.gradient_accumulation_steps
        )
        with contextlib.closing(TrainerScale(accelerator.scaler, share)):
            return self.step(*args, **kwargs)
