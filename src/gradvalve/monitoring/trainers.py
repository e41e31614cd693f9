"""What a trainer's callback needs of a monitor."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from gradvalve.monitoring.model_calls import ModelCalls
from gradvalve.monitoring.monitor import Monitor


class TrainerLink:
    def __init__(self, monitor: object) -> None:
        if not isinstance(monitor, Monitor):
            raise TypeError(
                f"monitor takes what gv.monitor returns, not {type(monitor).__name__}. "
                "Write, say, monitor=gv.monitor(model, every=10)."
            )
        self.monitor = monitor

    def start(
        self, optimizers: list[Optimizer], step: int | None, log: Callable[[dict[str, float], int], object]
    ) -> None:
        """Counts from the trainer's step. A monitor without a logger of its own gets the trainer's."""
        monitor = self.monitor
        monitor._logger.fallback = lambda values, step: log(
            {f"gradvalve/{k}": x for k, x in values.items()}, step
        )
        monitor._steps.finds_incidents = True
        if optimizers and monitor._adoption is not None and not monitor._is_removed:
            monitor._steps.remove()  # Those of an earlier run, which will not step again.
            for optimizer in optimizers:  # Now, since a GradScaler may skip the first steps.
                monitor._adopt(optimizer, (), {})
        if step is not None:
            monitor._steps.count_from(step)

    def replayable(
        self, function: Callable[..., Any], in_replay: Callable[[], Any] = contextlib.nullcontext
    ) -> Callable[..., Any]:
        """`in_replay` gives a context that keeps the trainer from taking note of a replay."""

        @functools.wraps(function, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            with in_replay() if self.monitor._recorder.is_replaying else contextlib.nullcontext():
                return function(*args, **kwargs)

        return self.monitor.replayable(run)

    def model_calls(self) -> ModelCalls:
        return ModelCalls(self.monitor._recorder)
