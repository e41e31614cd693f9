"""gradvalve in a Lightning `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from gradvalve.integrations.base import CallbackBase, TrainerScale, refuse_engine

__all__ = ["GradvalveCallback"]


class GradvalveCallback(CallbackBase, Callback):
    """Attaches rules to each of the trainer's optimizers, declares its loss scale and logs the rules' stats.

    `grads`, `updates`, `state` and `params` are those of `gv.attach`. `watch` names more rules to log, such
    as those of hooks. Limits inside backprop apply to the gradient of the loss that `training_step` returns.

    >>> from gradvalve.integrations.lightning import GradvalveCallback
    >>> callbacks = [GradvalveCallback(grads=gv.ZClip(), updates=gv.ClipValue(1e-3))]
    """

    _declaration: TrainerScale | None = None
    _step_before = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            refuse_engine("DeepSpeed")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This is before the optimizers are restored, as a sharded checkpoint needs.
        self._attach(trainer.optimizers, pl_module)
        if trainer.gradient_clip_val:
            self._warn_of_clipping("Trainer(gradient_clip_val=...)", "Leave it out.")

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._withdraw()
        self._attach(trainer.optimizers, trainer.lightning_module)  # The module may have made new ones.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._declaration = TrainerScale(scaler, 1 / trainer.accumulate_grad_batches)
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._withdraw()
        every = trainer.log_every_n_steps
        if every and trainer.global_step // every > self._step_before // every and (stats := self.stats()):
            for logger in trainer.loggers:
                logger.log_metrics(stats, step=trainer.global_step - 1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._withdraw()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._withdraw()

    def _withdraw(self) -> None:
        if self._declaration is not None:
            self._declaration.close()
            self._declaration = None
