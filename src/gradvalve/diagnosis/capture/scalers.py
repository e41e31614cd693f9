"""Watches GradScalers: their scale, when they unscale, and the steps that they skip."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve._torch.amp import has_unscaled
from gradvalve._torch.patches import Patch
from gradvalve.diagnosis.capture.events import StepSkipped, Unscaled
from gradvalve.diagnosis.capture.watch import Watch


@contextlib.contextmanager
def watch_scalers(watch: Watch, count_step: Callable[[Optimizer], None]) -> Iterator[None]:
    run = watch.run
    originals = {name: getattr(GradScaler, name) for name in ("scale", "get_scale", "unscale_", "step")}

    def emit(kind: type, optimizer: Optimizer) -> None:
        watch.guarded(lambda: watch.emit(kind(run.weights.of_optimizer(optimizer))))

    def note_unscaling(scaler: GradScaler, optimizer: Optimizer) -> None:
        if scaler.is_enabled() and run.scale is not None and not has_unscaled(scaler, optimizer):
            emit(Unscaled, optimizer)

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        result = originals["scale"](scaler, outputs)
        if scaler.is_enabled():
            run.scale, run.knows_scale = originals["get_scale"](scaler), False
        return result

    def get_scale(scaler: GradScaler) -> float:
        run.knows_scale = True
        return originals["get_scale"](scaler)

    def unscale_(scaler: GradScaler, optimizer: Optimizer) -> None:
        note_unscaling(scaler, optimizer)
        with watch.paused():
            originals["unscale_"](scaler, optimizer)

    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        note_unscaling(scaler, optimizer)  # A fused optimizer unscales without a call of `unscale_`.
        calls = run.step_calls
        result = originals["step"](scaler, optimizer, *args, **kwargs)
        if run.step_calls == calls:
            emit(StepSkipped, optimizer)
            watch.guarded(count_step, optimizer)
        return result

    wrappers: list[Any] = [scale, get_scale, unscale_, step]
    with contextlib.ExitStack() as patches:
        for (name, original), wrapper in zip(originals.items(), wrappers, strict=True):
            patches.enter_context(Patch(GradScaler, name, functools.wraps(original)(wrapper)))
        yield
