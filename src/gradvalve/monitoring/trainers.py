"""What a trainer's callback needs of a monitor."""

import contextlib
from collections.abc import Callable
from typing import Any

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

    def start(self, step: int | None, log: Callable[[dict[str, float], int], object]) -> None:
        """Counts from the trainer's step. A monitor without a logger of its own gets the trainer's."""
        monitor = self.monitor
        monitor._logger.fallback = lambda values, step: log(
            {f"gradvalve/{k}": x for k, x in values.items()}, step
        )
        monitor._steps.finds_incidents = True
        if step is not None:
            monitor._steps.count_from(step)

    def replayable(
        self, function: Callable[..., Any], in_replay: Callable[[], Any] = contextlib.nullcontext
    ) -> Callable[..., Any]:
        """`in_replay` gives a context that keeps the trainer from taking note of a replay."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with in_replay() if self.monitor._recorder.is_replaying else contextlib.nullcontext():
                return function(*args, **kwargs)

        return self.monitor.replayable(run)

    def model_calls(self) -> ModelCalls:
        return ModelCalls(self.monitor._recorder)
