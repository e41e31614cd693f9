"""The user's loss as a function of the parameters alone: every evaluation starts from the same state, and leaves it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradvalve import interrupts, trees
from gradvalve._torch import nodes, watching
from gradvalve._torch.intercepting import Interceptor
from gradvalve._torch.nodes import Gradients, Node
from gradvalve._torch.tensors import node_of, random_state_restored
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import norm
from gradvalve.diagnosis.differences.holding import Holding, Tape
from gradvalve.diagnosis.differences.python_state import PythonState
from gradvalve.diagnosis.differences.tensor_state import TensorState
from gradvalve.diagnosis.differences.tracing import Trace, leaves_behind, nodes_behind
from gradvalve.diagnosis.differences.widening import Widening, wider
from gradvalve.diagnosis.findings import Line
from gradvalve.engine.bypass import rules_bypassed
from gradvalve.masks.passes import track_masks

Shift = dict[int, Tensor]  # A tensor for some of the parameters, by their positions.


class Gradient(NamedTuple):
    loss: float
    tensors: list[Tensor | None]  # Dense. None for a parameter that the graph does not reach.
    noise: float  # About the most that rounding can change the loss by.
    dtype: torch.dtype  # The least precise among the results that the gradient passes through.
    is_random: bool  # Whether PyTorch drew random numbers.

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and all(x is None or bool(x.isfinite().all()) for x in self.tensors)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class _CompiledMasks(Interceptor):
    """Does what our backend of torch.compile would have, had the code not been made to run eagerly."""

    def __init__(self, frames: UserFrames) -> None:
        super().__init__()
        self._frames = frames

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if live := [x for x in tensors_in((result,)) if node_of(x) is not None]:
            self._frames.user_stack()
            for tensor in live if self._frames.respects_masks else ():
                track_masks(tensor)
        return result


class Objective:
    def __init__(
        self, loss_fn: Callable[[], Any], params: list[Tensor], owners: list[Any], frames: UserFrames
    ) -> None:
        self.loss_fn, self.params, self.frames = loss_fn, params, frames
        self.point = [param.detach() for param in params]  # Where the gradient is taken.
        self.passed: set[Any] = set()  # The user's surrogate Functions, as `Holding` takes them.
        self.tape = Tape()
        self._python = PythonState([*owners, loss_fn], frames, everything=False)
        self._state = TensorState(self._python)
        self._real: torch.dtype | None = None
        self._wide_copies: dict[int, Tensor] = {}
        self._is_first = self._is_holding = True
        # DDP and FSDP keep hooks on a leaf's node. They must not run, and a change of dtype would lose them.
        self._has_ranks = dist.is_available() and dist.is_initialized()

    def compute_in(self, real: torch.dtype | None) -> None:
        """None stands for the code's own precision."""
        self._real, self._wide_copies = real, {}
        keeps = real is None or self._has_ranks
        self.point = [x.detach() if keeps else x.detach().to(wider(x.dtype, real)) for x in self.params]  # type: ignore[arg-type]

    def moved(self, direction: Shift, step: float) -> Shift:
        return {i: (self.point[i] + step * x).to(self.point[i].dtype) for i, x in direction.items()}

    def record(self, trace: Trace | None = None) -> float:
        """Records what is to be held fixed from now on, and returns the loss."""
        self.tape = Tape()
        return self.loss_at({}, trace)

    def loss_at(self, values: Shift, trace: Trace | None = None) -> float:
        tape = self.tape if self._is_holding else None
        with self._running(values, Holding(self.frames, tape, self.passed, lambda _: True), trace):
            return _number(self._loss())

    @contextlib.contextmanager
    def nothing_held(self) -> Iterator[None]:
        self._is_holding = False
        try:
            yield
        finally:
            self._is_holding = True

    def gradient(
        self,
        trace: Trace | None = None,
        before_backward: Callable[[Tensor], object] = lambda _: None,
        is_inlined: Callable[[Line], bool] = lambda _: False,
    ) -> Gradient:
        trace = trace or Trace(self.frames, is_detailed=False)
        with self._running({}, Holding(self.frames, None, self.passed, is_inlined), trace):
            first_node, draws = nodes.next_node_number(), self._generator_states()
            loss = self._loss()
            is_random = not all(map(torch.equal, draws, self._generator_states()))
            graph = nodes_behind([] if loss.grad_fn is None else [loss.grad_fn])
            if self._is_first:
                self._state.add(loss)
                self._refuse_old_graph(graph, first_node)
            for leaf in (node.variable for node in graph if nodes.kind_of(node) == nodes.LEAF):
                self._state.add(leaf)
            rounding = _Rounding(trace, loss)
            before_backward(loss)
            tensors = [None if x is None else x.detach().to_dense() for x in self.backward(loss)]
        for tensor, value in zip(tensors, self.point, strict=True):
            if (
                value.dtype.to_real() is rounding.dtype or self._real is None
            ):  # Or else it is cast up, exactly.
                rounding.add(value, tensor)
        return Gradient(rounding.loss, tensors, math.hypot(*rounding.terms), rounding.dtype, is_random)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Undoes whatever `loss_fn` and its backward pass change in the block."""
        with self._state.restored(), random_state_restored({x.device for x in self.params}), rules_bypassed():
            torch.clear_autocast_cache()  # It would give the casts of other weights.
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    @contextlib.contextmanager
    def _running(self, values: Shift, holding: Holding, trace: Trace | None) -> Iterator[None]:
        interrupts.set_holding(False)  # Nothing is patched or changed now, so a Ctrl-C may come through.
        interrupts.set_holding(True)
        layers = [
            self._state if self._is_first else None,
            _CompiledMasks(self.frames) if self._is_first or self.frames.saw_compiled else None,
            Widening(self._real) if self._real else None,
            holding,
            trace,
        ]
        with self.isolated(), contextlib.ExitStack() as stack:
            for i, param in enumerate(self.params):
                self._state.add(param)
                param.data = values.get(i, self.point[i]).clone()
            if self._real is not None:
                self._widen_the_others(self._real)
            for layer in filter(None, layers):
                stack.enter_context(layer.intercepting())
            yield
        if self._is_first:
            self._is_first = False
            self._state.drop_needless_copies()

    def _widen_the_others(self, real: torch.dtype) -> None:
        """Inputs and buffers, so that their `dtype` is the wide one and a write to a view of them is not lost."""
        for tensor, is_written in self._state.replaceable():
            dtype = wider(tensor.dtype, real)
            if dtype != tensor.dtype and not (self._has_ranks and tensor.requires_grad):
                if is_written or id(tensor) not in self._wide_copies:
                    self._wide_copies[id(tensor)] = tensor.detach().to(dtype)
                tensor.data = self._wide_copies[id(tensor)]

    def _loss(self) -> Tensor:
        loss = self.loss_fn()
        if not isinstance(loss, Tensor) or not loss.is_floating_point():
            found = f"a tensor of {loss.dtype}" if isinstance(loss, Tensor) else trees.describe(loss)
            raise TypeError(
                f"check_gradients needs loss_fn to return a real floating-point tensor, not {found}."
            )
        if loss.numel() != 1:
            raise ValueError(
                f"check_gradients needs a scalar loss, but loss_fn returned shape {list(loss.shape)}. "
                "Reduce it, say with .sum()."
            )
        return loss

    def backward(self, loss: Tensor) -> Gradients:
        if not loss.requires_grad:
            return [None] * len(self.params)
        if self._has_ranks:
            return torch.autograd.grad(loss, self.params, allow_unused=True)
        for param in self.params:
            param.grad = None
        loss.backward()  # A reentrant checkpoint refuses `autograd.grad`.
        return [param.grad for param in self.params]

    def _generator_states(self) -> list[Tensor]:
        devices = {x.device for x in self.params if not x.is_cpu}
        states = [torch.get_rng_state(), *(torch.get_device_module(x).get_rng_state(x) for x in devices)]
        return states + [generator.get_state() for generator in self._python.generators]

    def _refuse_old_graph(self, graph: list[Node], first_node: int) -> None:
        # A low number alone proves nothing: on a device, a derivative's graph is numbered by another thread.
        numbers = {number for number in self._state.given_nodes if number < first_node}
        old = (node for node in graph if nodes.number_of(node) in numbers)
        if not leaves_behind(old).isdisjoint(map(id, self.params)):
            raise ValueError(
                "loss_fn uses a tensor that was computed from the parameters before the call, so it does not follow "
                "them when they move. Put the whole forward pass inside loss_fn, or detach that tensor."
            )


def _number(loss: Tensor) -> float:
    with watching.unwatched():  # Or a trace would take it for the user's own `item()`.
        return loss.item()


class _Rounding:
    """Collects how much the rounding of each result can change the loss: its precision, times value, times gradient."""

    def __init__(self, trace: Trace, loss: Tensor) -> None:
        self.loss = _number(loss)
        self.terms, self.dtype = [torch.finfo(loss.dtype).eps * abs(self.loss)], loss.dtype
        for call in trace.calls.values():
            for (node, position), value in zip(call.slots, call.values, strict=True):
                node.register_hook(lambda _, arrived, x=value, i=position: self._add_result(x, arrived[i]))

    def _add_result(self, value: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and torch.finfo(value.dtype).eps > torch.finfo(self.dtype).eps:
            self.dtype = value.dtype.to_real()
        self.add(value, gradient)

    def add(self, value: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.shape == value.shape and gradient.layout is torch.strided:
            with watching.unwatched():
                self.terms.append(torch.finfo(value.dtype).eps * norm(value * gradient.detach()))
