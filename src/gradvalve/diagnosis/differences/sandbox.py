"""Runs a custom Function's `forward` and `backward` again, in such a way that the script cannot tell."""

import collections
import contextlib
import io
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch.intercepting import Interceptor
from gradvalve._torch.nodes import function_of
from gradvalve._torch.tensors import random_state_restored
from gradvalve.diagnosis.capture import suspended
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import name_of
from gradvalve.diagnosis.differences.python_state import PythonState
from gradvalve.diagnosis.differences.tensor_state import TensorState
from gradvalve.diagnosis.differences.tracing import nodes_behind
from gradvalve.diagnosis.differences.widening import Widening, wider
from gradvalve.diagnosis.findings import Line
from gradvalve.engine.bypass import rules_bypassed
from gradvalve.engine.stats import counts_restored

Result = TypeVar("Result")

# Built-in functions whose effect cannot be undone. `next` counts only in the user's own code.
_IRREVERSIBLE = re.compile(
    "open|write(lines|rows?)?|send(all)?|input|system|fork(_exec)?|unlink|rename|mkdir"
)
_REACHES_OUT = re.compile(
    r"queue$|multiprocessing|tensorboard|wandb|mlflow|tqdm|matplotlib|torch\.serialization"
)
_RANDOM = re.compile("^rand|^(bernoulli|normal|uniform|multinomial|exponential|poisson|dropout)_?$")


class IrreversibleCall(BaseException):
    """Stops the Function just before it reaches outside the process. `except Exception` does not catch it."""


class _Muted(io.TextIOBase):
    """Drops what the thread that made it writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)


class Habits(Interceptor):
    """Notes how a Function computes, which tells an approximation from a mistake."""

    def __init__(self, frames: UserFrames) -> None:
        super().__init__()
        self._frames = frames
        self.calls: collections.Counter[tuple[Line, str]] = collections.Counter()
        self.runs_autograd = self.makes_bytes = self.is_in_backward = self.saves = False
        self.draws_in: set[bool] = set()  # The values of `is_in_backward` at which it drew random numbers.

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        self.runs_autograd |= func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
        if isinstance(result, Tensor) and (name := name_of(func)):
            self.calls[self._frames.user_line(), name] += 1
            if _RANDOM.search(name):
                self.draws_in.add(self.is_in_backward)
            self.makes_bytes |= result.itemsize == 1 and result.dtype is not torch.bool
        return result


class Sandbox:
    """One application of a Function. Each run gets copies of the arguments, and what it changes is undone."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frames: UserFrames
    ) -> None:
        self.function, self.frames, self._kwargs = function, frames, kwargs
        self.live = [i for i, x in enumerate(args) if trees.is_differentiable(x) and x.requires_grad]
        self._originals = [x.detach().clone() if isinstance(x, Tensor) else x for x in args]
        self._devices = {x.device for x in tensors_in(args)}
        self._python = PythonState([function, args, kwargs], frames, everything=True)
        self._state = TensorState(self._python)
        self.compute_in(None)

    def compute_in(self, real: torch.dtype | None) -> None:
        """None stands for the code's own precision."""
        self._real = real
        self.args = [
            x.to(wider(x.dtype, real)) if real and isinstance(x, Tensor) else x for x in self._originals
        ]

    def within(self, work: Callable[[], Result]) -> Result:
        """Does the work on a new thread, which has none of the script's modes, autocast or saved-tensor hooks."""
        device, level = torch.get_default_device(), logging.root.manager.disable

        def run() -> Result:
            out: Any = _Muted(sys.stdout)
            error: Any = _Muted(sys.stderr)
            same_device = contextlib.nullcontext() if device.type == "cpu" else device
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error), same_device:
                return work()

        try:
            logging.disable()
            with suspended(), rules_bypassed(), counts_restored(), ThreadPoolExecutor(1) as pool:
                return pool.submit(run).result()
        finally:
            logging.disable(level)

    def forward(self, changes: dict[int, Any] | None = None) -> list[Tensor]:
        """The results that have a gradient. `changes` replaces arguments by their positions."""
        with self._running(None):
            return [x.detach().clone() for x in self._apply(changes or {})[1]]

    def backward(
        self, arriving: list[Tensor], changes: dict[int, Any] | None = None, habits: Habits | None = None
    ) -> dict[int, Tensor | None]:
        """What it sends to each input that requires grad, as the engine would pass that on."""
        with self._running(habits):
            everything, outputs = self._apply(changes or {})
            node = next(x for x in nodes_behind([outputs[0].grad_fn]) if function_of(x) is self.function)
            given = {id(x): g.to(x.dtype, copy=True) for x, g in zip(outputs, arriving, strict=True)}
            gradients = [
                given.get(id(x), torch.zeros_like(x)) if isinstance(x, Tensor) else None for x in everything
            ]
            with torch.no_grad():
                if habits is not None:
                    habits.is_in_backward, habits.saves = True, bool(node.saved_tensors)
                sent = node.apply(*gradients)
            sent = sent if isinstance(sent, (tuple, list)) else (sent,)
            return {i: _like(sent[i], self.args[i]) for i in self.live}

    def _apply(self, changes: dict[int, Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
        args = [changes.get(i, x) for i, x in enumerate(self.args)]
        # The second copy is no leaf, so that `forward` may write to it.
        args = [
            x.clone().requires_grad_(i in self.live).clone() if isinstance(x, Tensor) else x
            for i, x in enumerate(args)
        ]
        result = self.function.apply(*args, **self._kwargs)
        everything = result if isinstance(result, tuple) else (result,)
        return everything, [x for x in everything if isinstance(x, Tensor) and x.grad_fn is not None]

    @contextlib.contextmanager
    def _running(self, habits: Habits | None) -> Iterator[None]:
        with self._state.restored(), random_state_restored(self._devices), contextlib.ExitStack() as stack:
            # The state comes last, so that it sees each tensor before a copy takes its place.
            for layer in filter(None, (Widening(self._real) if self._real else None, habits, self._state)):
                stack.enter_context(layer.intercepting())
            try:
                sys.setprofile(self._refuse_irreversible)
                yield
            finally:
                sys.setprofile(None)

    def _refuse_irreversible(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and _REACHES_OUT.match(module := frame.f_globals.get("__name__") or ""):
            raise IrreversibleCall(module)
        if event == "c_call":
            name, code = called.__name__, frame.f_code
            if _IRREVERSIBLE.fullmatch(name) or (name == "next" and self.frames.own_file(code)):
                raise IrreversibleCall(name)
            # The arguments cannot be seen from here, but their keywords are among the caller's constants.
            if name == "print" and any(type(x) is tuple and "file" in x for x in code.co_consts):
                raise IrreversibleCall("print(file=...)")


def _like(gradient: Tensor | None, value: Tensor) -> Tensor | None:
    if gradient is None:
        return None
    gradient = gradient.detach().to_dense().sum_to_size(value.shape)
    return (gradient if value.is_complex() else gradient.real).to(value.device, value.dtype, copy=True)
