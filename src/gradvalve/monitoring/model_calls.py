"""Replays for a loop that has no function to replay: each call of the model, with the gradient that it got back.

The code that computes the loss from the model's outputs cannot be run again. What it sent to them is kept instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch import amp, nodes
from gradvalve._torch.dynamo import never_compiled
from gradvalve._torch.tensors import node_of
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.findings import Finding, Line
from gradvalve.engine.flow import Flow
from gradvalve.monitoring.calls import LARGE_INPUT, Call, Recorder
from gradvalve.monitoring.replay import FoundCause

_OUTPUTS = (
    "gradvalve.outputs"  # In a node's metadata: for each of its results that the model returned, an _Output.
)


class _Seed(NamedTuple):
    """Of a large gradient only the norm is kept, and the replay draws a direction."""

    position: int  # Among the leaves of what the model returned.
    values: Tensor
    is_norm: bool


class _Replay:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.seeds = model, list[_Seed]()
        self.line, self.scaler = Line("<unknown>", 0), None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        leaves = trees.flatten(self._model(*args, **kwargs))[0]
        pairs = [(leaves[seed.position], seed) for seed in self.seeds]
        if all(measure.is_finite(x) for x, _ in pairs) and not all(
            measure.is_finite(x.values) for _, x in pairs
        ):
            message = "The model's outputs are finite, but the loss sends them a gradient that is not."
            fix = (
                "Look at the code between the model's call and this line. To have its operation named, move the "
                "forward and backward pass into a function under @monitor.replayable."
            )
            raise FoundCause(Finding("nonfinite-gradient", *self.line, 0, [], message, fix))
        total: Any = sum((x.conj() * _gradient(x, seed)).sum().real for x, seed in pairs)
        (total if self.scaler is None else self.scaler.scale(total)).backward()


def _gradient(output: Tensor, seed: _Seed) -> Tensor:
    # Outputs that are not finite are the cause, and their gradient only an effect.
    values = seed.values.nan_to_num(1.0, 1.0, 1.0)
    return torch.randn_like(output) * (values / math.sqrt(output.numel())) if seed.is_norm else values


class _Output(NamedTuple):
    call: Call
    position: int


class ModelCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._frames = recorder, UserFrames()
        self._open: list[Call | None] = []
        self._oldest: float = (
            math.inf
        )  # No node with a lower number is an output that awaits its backward pass.
        self._handles = [
            recorder.model.register_forward_pre_hook(_Hook(self._before), with_kwargs=True, prepend=True),
            recorder.model.register_forward_hook(_Hook(self._after), always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    @never_compiled
    def _before(self, model: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._open.append(None)
        if torch.is_grad_enabled() and not self._recorder.depth:
            self._oldest = min(self._oldest, nodes.next_node_number())
            self._open[-1] = self._recorder.begin(_Replay(model), args, kwargs)

    @never_compiled
    def _after(self, model: torch.nn.Module, args: Any, result: Any) -> None:
        if self._open and (call := self._open.pop()) is not None:
            for position, leaf in enumerate(trees.flatten(result)[0]):
                if isinstance(leaf, Tensor) and (node := node_of(leaf)) is not None:
                    node.metadata.setdefault(_OUTPUTS, {})[leaf.output_nr] = _Output(call, position)

    @never_compiled
    def before_backward(self, loss: Tensor, share: float, scaler: Any) -> None:
        """The loss is about to be multiplied by `share`, and by the scaler's scale."""
        if self._recorder.depth or (root := node_of(loss)) is None:
            return
        scale = None
        if scaler is not None and scaler.is_enabled():
            amp.create_scale(scaler)
            scale = amp.live_scale(scaler).clone()
        oldest, self._oldest = self._oldest, math.inf
        reached: dict[int, Call] = {}
        if (own := root.metadata.get(_OUTPUTS, {}).get(loss.output_nr)) is not None:
            _keep(own, torch.full_like(loss.detach(), share), None)
            reached[id(own.call)] = own.call
        waiting, seen = [] if own else [root], {root}
        for node in waiting:
            for slot, (source, number) in enumerate(node.next_functions):
                if source is None:
                    continue
                if (output := source.metadata.get(_OUTPUTS, {}).get(number)) is not None:
                    node.register_hook(functools.partial(_keep_sent, output, slot, scale))
                    reached[id(output.call)] = output.call
                elif source not in seen and nodes.number_of(source) >= oldest:
                    seen.add(source)
                    waiting.append(source)
        for call in reached.values():
            replay: Any = call.function
            replay.line, replay.scaler = self._frames.user_line(), None if scale is None else scaler
            if not any(call is known for known in self._recorder.calls):
                self._recorder.end(call, loss)


def _keep_sent(output: _Output, slot: int, scale: Tensor | None, sent: Any, received: Any) -> None:
    if sent[slot] is not None:
        _keep(output, sent[slot].detach(), scale)


def _keep(output: _Output, gradient: Tensor, scale: Tensor | None) -> None:
    is_norm = gradient.numel() * gradient.itemsize > LARGE_INPUT
    values = Flow([gradient]).norms(2)[0] if is_norm else gradient.clone()
    replay: Any = output.call.function
    replay.seeds.append(_Seed(output.position, values if scale is None else values / scale, is_norm))


class _Hook:
    """Does nothing in a copy of the model, such as an average of its weights."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *args: Any) -> None:
        if self._action is not None:
            self._action(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
