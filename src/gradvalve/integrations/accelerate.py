"""gradvalve in a training loop that uses Accelerate."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch.optim import Optimizer

from gradvalve._torch.patches import Patch
from gradvalve.integrations.base import CallbackBase, TrainerScale, check_accelerator

__all__ = ["GradvalveCallback"]


class GradvalveCallback(CallbackBase):
    """Attaches rules to prepared optimizers and declares the accelerator's loss scale, until `remove()`.

    Make it after `prepare` and before `load_state`. It is also a context manager.
    `grads`, `updates`, `weights`, `state` and `params` are those of `gv.attach`, and `rules` is a list of dicts of
    them, for further sets of parameters. `watch` names more rules to log, such as those of hooks. With a `monitor`,
    its incidents need no decorator. Limits inside backprop apply to the gradient of the loss that is passed to
    `accelerator.backward`.

    >>> from accelerate import Accelerator
    >>> from gradvalve.integrations.accelerate import GradvalveCallback
    >>> accelerator = Accelerator()
    >>> optimizer = accelerator.prepare(torch.optim.AdamW(torch.nn.Linear(3, 2).parameters()))
    >>> with GradvalveCallback(accelerator, optimizer, grads=gv.ZClip()) as valve:
    ...     valve.log(step=0)
    """

    def __init__(self, accelerator: Accelerator, *optimizers: Optimizer, **rules: Any) -> None:
        super().__init__(**rules)
        if not isinstance(accelerator, Accelerator) or ((self._arguments or self._sets) and not optimizers):
            raise TypeError(
                "GradvalveCallback takes the accelerator, then the optimizer. "
                "Write GradvalveCallback(accelerator, optimizer, grads=rule)."
            )
        check_accelerator(accelerator)
        self._attach(optimizers)
        self._accelerator = accelerator
        self._undo = contextlib.ExitStack()
        for handle in self._handles:
            self._undo.enter_context(handle)
        # Rules read it in backward, by when the number of micro-batches may have been changed.
        share = torch.tensor(1 / accelerator.gradient_accumulation_steps, dtype=torch.float64, device="cpu")
        self._undo.callback(TrainerScale(accelerator.scaler, share).close)

        def follow_accumulation(*args: Any, **kwargs: Any) -> None:
            if share.item() != 1 / accelerator.gradient_accumulation_steps:
                share.fill_(1 / accelerator.gradient_accumulation_steps)

        self._before("backward", follow_accumulation)
        self._before("clip_grad_norm_", self._warn_of_the_call)
        self._before("clip_grad_value_", self._warn_of_the_call)
        if self._link is not None:
            self._link.start(self._optimizers, None, lambda values, step: accelerator.log(values, step=step))
            self._undo.callback((calls := self._link.model_calls()).remove)

            def note_loss(loss: torch.Tensor, **options: Any) -> None:
                calls.before_backward(loss, 1 / accelerator.gradient_accumulation_steps, accelerator.scaler)

            self._before("backward", note_loss)

    def log(self, step: int | None = None) -> None:
        """Sends `stats()` to the accelerator's trackers."""
        self._accelerator.log(self.stats(), step=step)

    def remove(self) -> None:
        """Takes the rules off, drops their histories and withdraws the loss scale."""
        self._undo.close()

    def __enter__(self) -> "GradvalveCallback":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _warn_of_the_call(self, *args: Any, **kwargs: Any) -> None:
        self._warn_of_clipping("The accelerator's clip_grad_norm_ or clip_grad_value_", "Remove that call.")

    def _before(self, name: str, action: Callable[..., None]) -> None:
        method = getattr(self._accelerator, name)

        def preceded(*args: Any, **kwargs: Any) -> Any:
            if patch.is_active:
                action(*args, **kwargs)
            return method(*args, **kwargs)

        patch = self._undo.enter_context(Patch(self._accelerator, name, preceded))
