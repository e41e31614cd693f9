"""gradvalve in a Lightning `Trainer`."""

import functools
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from gradvalve._torch.patches import Patch
from gradvalve.integrations.base import CallbackBase, TrainerScale, refuse_engine

__all__ = ["GradvalveCallback"]


class GradvalveCallback(CallbackBase, Callback):
    """Attaches rules to each of the trainer's optimizers, declares its loss scale and logs the rules' stats.

    `grads`, `updates`, `weights`, `state` and `params` are those of `gv.attach`, and `rules` is a list of dicts of
    them, for further sets of parameters. `watch` names more rules to log, such as those of hooks. With a `monitor`,
    its incidents need no decorator. Limits inside backprop apply to the gradient of the loss that `training_step`
    returns.

    >>> from gradvalve.integrations.lightning import GradvalveCallback
    >>> callbacks = [GradvalveCallback(grads=gv.ZClip(), updates=gv.ClipValue(1e-3))]
    """

    _declaration: TrainerScale | None = None
    _step_before = 0
    _recording: Patch | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            refuse_engine("DeepSpeed")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This is before the optimizers are restored, as a sharded checkpoint needs.
        self._attach(trainer.optimizers, pl_module)
        if trainer.gradient_clip_val:
            self._warn_of_clipping("Trainer(gradient_clip_val=...)", "Leave it out.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def log(values: dict[str, float], step: int) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(values, step=step)

        if self._link is not None:
            # With several optimizers, Lightning counts the step of each.
            self._link.start(
                self._optimizers, trainer.global_step if len(trainer.optimizers) == 1 else None, log
            )

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._withdraw()
        self._attach(trainer.optimizers, trainer.lightning_module)  # The module may have made new ones.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._declaration = TrainerScale(scaler, 1 / trainer.accumulate_grad_batches)
        self._step_before = trainer.global_step
        # Under manual optimization, `training_step` also steps, and so cannot be replayed.
        if self._link is not None and (module := trainer.lightning_module).automatic_optimization:
            muted = functools.partial(_logging_nothing, module)
            step = self._link.replayable(trainer.strategy.training_step, muted)
            self._recording = Patch(trainer.strategy, "training_step", step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._withdraw()
        every = trainer.log_every_n_steps
        if every and trainer.global_step // every > self._step_before // every:
            stats = self._stats_among(trainer.callbacks)
            for logger in trainer.loggers if stats else ():
                logger.log_metrics(stats, step=trainer.global_step - 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._withdraw()

    def _withdraw(self) -> None:
        if self._recording is not None:
            self._recording.undo()
            self._recording = None
        if self._declaration is not None:
            self._declaration.close()
            self._declaration = None


def _logging_nothing(module: LightningModule) -> Patch:
    return Patch(module, "log", lambda *args, **kwargs: None)
