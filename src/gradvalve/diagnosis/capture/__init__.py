"""Patches and hooks PyTorch to watch a run, and emits the events of events.py."""

import contextlib
import os
from collections.abc import Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradvalve._torch import watching
from gradvalve._torch.checkpoints import around_checkpoints
from gradvalve.diagnosis.capture.backward import BackwardWatcher
from gradvalve.diagnosis.capture.checkpoints import CheckpointWatcher
from gradvalve.diagnosis.capture.clipping import ClipWatcher
from gradvalve.diagnosis.capture.events import ScriptRaised
from gradvalve.diagnosis.capture.failures import FailureWatcher
from gradvalve.diagnosis.capture.forward import ForwardWatcher
from gradvalve.diagnosis.capture.grad_uses import GradUses
from gradvalve.diagnosis.capture.steps import StepWatcher
from gradvalve.diagnosis.capture.watch import Watch

_open: list[Watch] = []  # At most one.


@contextlib.contextmanager
def capturing(watch: Watch, steps: StepWatcher) -> Iterator[None]:
    if _open:
        raise RuntimeError("A doctor is watching already. Use either the command or one `with gv.doctor()`.")
    clips, grad_uses = ClipWatcher(watch), GradUses(watch)
    forward = ForwardWatcher(watch, clips, grad_uses)
    checkpoints = CheckpointWatcher(watch)
    watch.subscribe(checkpoints)
    watch.subscribe(FailureWatcher(watch))
    with (
        torch.compiler.set_stance("force_eager"),
        watching.around_engine(BackwardWatcher(watch, forward, steps).run),
        watching.around_functions(forward.apply_function),
        watching.around_new_leaves(forward.note_new_leaf),
        around_checkpoints(checkpoints.new_observer),
        watching.hidden_from_fast_paths(forward),
        clips.watch_functions(),
        grad_uses.watch_zero_grad(),
        steps.watch_new_optimizers(),
        steps.watch_scalers(),
        register_optimizer_step_pre_hook(steps.before_step),
        register_optimizer_step_post_hook(steps.after_step),
        watch.mode.entered(forward),
    ):
        try:
            _open.append(watch)
            watch.is_open, watch.thread.is_paused, watch.thread.sees_calls = True, False, True
            yield
        except BaseException as error:
            watch.run.was_cut_short |= not isinstance(error, (SystemExit, GeneratorExit))
            watch.guarded(watch.backlog.catch_up_on_all)
            if isinstance(error, Exception):
                watch.guarded(watch.emit, ScriptRaised(error))
            raise
        finally:
            _close()
            watch.backlog.clear()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hides a block, in all threads, from the doctor that is watching. Another doctor may watch inside it."""
    watches = _open[:]
    try:
        _close()
        yield
    finally:
        _open[:] = watches
        for watch in watches:
            watch.is_open = True


def _close() -> None:
    while _open:
        _open.pop().is_open = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close)  # A DataLoader's workers are not watched.
