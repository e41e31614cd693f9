"""Notices a NaN or inf at which the script may stop before its backward pass has ended."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch.parallel import has_other_ranks
from gradvalve._torch.tensors import node_of
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import BackwardEnded, BackwardRaised, BadLossTested
from gradvalve.diagnosis.capture.graph import ForwardCall, Graph, call_of
from gradvalve.diagnosis.capture.nan_sources import NanSource
from gradvalve.diagnosis.capture.replay import Pass, replay
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.findings import Line

FINITE_TESTS = {"isnan", "isfinite", "isinf"}
NAMES_A_NAN = re.compile(r"(\b|_)(nans?|infs?|infinite|finite|nonfinite)(\b|_)", re.IGNORECASE)
_OTHER_CAUSE = re.compile("shape|size|type|device|dim|grad|index|memory", re.IGNORECASE)


def has_other_cause(error: BaseException) -> bool:
    """Whether it is an error that PyTorch would raise whatever the values."""
    is_other = isinstance(error, (RuntimeError, TypeError, IndexError)) and _OTHER_CAUSE.search(str(error))
    return bool(is_other and not NAMES_A_NAN.search(str(error)))


class BadValueMet(NamedTuple):
    """The script has compared or read a non-finite tensor, or a call has refused one."""

    source: NanSource
    line: Line
    call: str
    has_raised: bool
    is_differentiable: bool
    has_gone_on: Callable[[], bool]  # Whether the script has since computed anything finite from its weights.


class AnomalyRaised(NamedTuple):
    """`detect_anomaly` has ended a backward pass. `whole` is that pass, run again to its end."""

    whole: BackwardEnded


class StopWatcher:
    def __init__(self, watch: Watch, retained: WeakIdDict[bool]) -> None:
        self._watch, self._retained = watch, retained
        self.finite_calls = 0  # Differentiable calls that met no NaN or inf.
        self._loss_lines: set[Line] = set()
        watch.subscribe(self)

    def note_test(self, name: str, tested: Tensor) -> None:
        source = self._watch.nan_sources.of_any(name, tested)
        if source is None:
            return
        if not source.is_mask or tested.numel() == 1:
            self._emit(source, tested, name, False)
        is_read = name in ("item", "float") and not self._is_metric(tested)
        if tested.requires_grad and tested.numel() == 1 and (is_read or name in (*FINITE_TESTS, "ne")):
            self._watch.emit(BadLossTested(source))

    def on_backward(self, event: BackwardEnded) -> None:
        self._loss_lines.update(vertex.line for vertex in event.graph.vertices)

    def _is_metric(self, tensor: Tensor) -> bool:
        """Whether it comes from a line that has had no part in any loss so far."""
        call = None if (node := node_of(tensor)) is None else call_of(node)
        return call is not None and bool(self._loss_lines) and call.stack[0] not in self._loss_lines

    def note_error(self, name: str, inputs: list[Tensor], error: Exception) -> None:
        for tensor in () if has_other_cause(error) else inputs:
            source = self._watch.nan_sources.of_any(name, tensor)
            if source is not None and (not source.is_mask or NAMES_A_NAN.search(str(error))):
                self._emit(source, tensor, name, True)
                return

    def _progress(self) -> int:
        return self.finite_calls + self._watch.backlog.settled

    def _emit(self, source: NanSource, tensor: Tensor, name: str, has_raised: bool) -> None:
        calls, line = self._progress(), self._watch.frames.user_line()
        met = BadValueMet(
            source, line, name, has_raised, tensor.requires_grad, lambda: self._progress() > calls
        )
        self._watch.emit(met)

    def on_backward_raised(self, event: BackwardRaised) -> None:
        watch, roots = self._watch, event.roots
        is_anomaly = torch.is_anomaly_enabled() and "returned nan values" in str(event.error)
        if not is_anomaly or has_other_ranks() or any(root.numel() != 1 for root in roots):
            return
        seeds = tuple(map(torch.ones_like, roots))
        this = Pass(self._run_unchecked, roots, seeds, (), ForwardCall((event.line,), "backward"), 0)
        nothing = Graph(watch.weights, watch.guarded, lambda *_: None)
        if (graph := replay(watch, self._retained, this, nothing, False, 1.0)) is None:
            return
        loss = next((root for root in roots if not measure.is_finite(root)), None)
        source = None if loss is None else watch.nan_sources.of(loss)
        again = functools.partial(replay, watch, self._retained, this, graph)
        if loss is not None or graph.bad_leaves():
            whole = BackwardEnded(graph, False, loss is not None, source, graph.bad_leaves(), [], again)
            watch.emit(AnomalyRaised(whole))
        graph.release()

    def _run_unchecked(self, roots: Any, seeds: Any, *_: Any, **__: Any) -> None:
        self._watch.thread.is_own_work = True  # Not one of the script's passes. `replay` puts this back.
        with torch.autograd.set_detect_anomaly(False):
            torch.autograd.backward(roots, seeds, retain_graph=True)
