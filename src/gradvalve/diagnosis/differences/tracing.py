"""Lists the calls of one forward pass that involve a gradient, and follows the backward pass through them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch import watching
from gradvalve._torch.backward import running_node, saving_hooks
from gradvalve._torch.intercepting import Interceptor, is_inside_function
from gradvalve._torch.nodes import LEAF, Node, hold_sources, kind_of, next_node_number
from gradvalve._torch.patches import call_stack
from gradvalve._torch.tensors import base_of, is_plain, node_of, transforms_active
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import Key, Keys, dot, name_of, writes_first_argument
from gradvalve.diagnosis.findings import Line

Slot = tuple[Node, int]  # One result of a node.


@dataclasses.dataclass(eq=False)
class Call:
    key: Key
    values: list[Tensor]  # Its results that have a graph.
    slots: list[Slot]
    results: list[
        Tensor
    ]  # The same, not copied. In torch 2.9 only a tensor keeps a custom Function's node alive.
    shapes: list[torch.Size]  # Of its inputs and results.
    # Digests of the arguments that have no graph: the boolean and integer tensors, and the real numbers.
    conditions: list[float]
    constants: list[float]
    escaped: list[float]  # The same for its results that have no graph, though an input has.
    checkpoint: Line | None  # The call of the checkpoint that it is inside.
    application: tuple[Any, Any, Any] | None  # For a custom Function: the class and its arguments.

    @property
    def line(self) -> Line:
        return self.key.stack[0]

    @property
    def leaves(self) -> frozenset[int]:
        return leaves_behind(node for node, _ in self.slots)


class Trace(Interceptor):
    """For one run. Unless `is_detailed`, it keeps only the results, and does not copy them."""

    def __init__(self, frames: UserFrames, *, is_detailed: bool) -> None:
        super().__init__()
        self._frames, self._keys, self._is_detailed = frames, Keys(frames), is_detailed
        self.calls: dict[Key, Call] = {}
        self.hooks: dict[
            Slot | int, Line
        ] = {}  # Where hooks were registered: by slot, or by the id of a leaf.
        self.unseen: set[int] = set()  # The numbers of the nodes made between calls, as by TorchScript.
        self._next_node = next_node_number()

    def backward(self, engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return engine(*args, **kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        if func is Tensor.register_hook:
            self.hooks[id(args[0]) if args[0].is_leaf else _slot(args[0])] = self._frames.user_line()
        elif func is torch.autograd.grad:
            name = "autograd.grad"
        return self._traced(name, func, args, kwargs, None)

    def apply(self, apply: Callable[..., Any], function: type, args: Any, kwargs: Any) -> Any:
        return self._traced(function.__name__, apply, args, kwargs, (function, args, kwargs))

    def _traced(self, name: str, func: Any, args: Any, kwargs: Any, application: Any) -> Any:
        is_forward = running_node() is None
        if is_forward and not is_inside_function():
            self.unseen.update(range(self._next_node, next_node_number()))
        result = func(*args, **kwargs)
        is_hidden = is_inside_function() or transforms_active() or not is_forward
        if name and name != "data=" and torch.is_grad_enabled() and not is_hidden:
            with watching.unwatched():
                self._add(
                    name, (*args, *kwargs.values()), result, writes_first_argument(name, kwargs), application
                )
        if is_forward:
            self._next_node = next_node_number()
        return result

    def _add(self, name: str, arguments: Any, result: Any, is_write: bool, application: Any) -> None:
        inputs, outputs = list(tensors_in(arguments)), list(tensors_in((result,)))
        if is_write and inputs:  # A write to a view gives its base a new node too.
            outputs = [x for x in (inputs[0], base_of(inputs[0])) if x is not None]
        live = [x for x in outputs if node_of(x) is not None and is_plain(x)]
        if not (live or application or any(x.requires_grad for x in inputs)):
            return
        call = Call(
            self._keys.next(name), [], [_slot(x) for x in live], live, [], [], [], [], None, application
        )
        call.values = [x.detach().clone() if self._is_detailed else x.detach() for x in live]
        self.calls[call.key] = call
        if self._is_detailed:
            plain = [x for x in inputs if not x.requires_grad and is_plain(x)]
            call.shapes = [x.shape for x in (*inputs, *live) if not x.is_nested]
            call.conditions = _digests(x for x in plain if not trees.is_differentiable(x))
            call.constants = _digests((*filter(trees.is_differentiable, plain), *_numbers(arguments)))
            cut = (x for x in outputs if trees.is_differentiable(x) and not x.requires_grad and is_plain(x))
            call.escaped = _digests((*cut, *_numbers((result,))))
            call.checkpoint = self.checkpoint_call() if saving_hooks() else None

    def drop_graph(self) -> None:
        self.hooks.clear()
        for call in self.calls.values():
            call.slots, call.results, call.application = [], [], None

    def checkpoint_call(self) -> Line | None:
        is_outside = False
        for frame in call_stack():
            is_outside |= frame.f_globals.get("__name__") == torch.utils.checkpoint.__name__
            if is_outside and (file := self._frames.own_file(frame.f_code)):
                return Line(file, frame.f_lineno)
        return None


def nodes_behind(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and the nodes that they send gradients to, short of those for which `stop` holds."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        for source, _ in hold_sources(node):
            if source is not None and source not in seen and not stop(source):
                seen.add(source)
                found.append(source)
    return found


def leaves_behind(roots: Iterable[Node]) -> frozenset[int]:
    """The ids of the leaf tensors that these nodes send gradients to."""
    return frozenset(id(node.variable) for node in nodes_behind(roots) if kind_of(node) == LEAF)


def _slot(tensor: Tensor) -> Slot:
    return tensor.grad_fn, tensor.output_nr


def _numbers(items: Iterable[Any]) -> Iterator[float]:
    for item in items:
        if isinstance(item, (list, tuple)):
            yield from _numbers(item[:64])
        elif isinstance(item, (float, complex)):
            yield item.real + item.imag


def _digests(items: Iterable[Tensor | float]) -> list[float]:
    """For each a number that changes when any element does."""
    digests = []
    for item in items:
        if isinstance(item, Tensor):
            flat = item.flatten() if trees.is_differentiable(item) else item.flatten().float()
            digests.append(dot(flat, torch.linspace(1, 2, len(flat), device=flat.device)))
        elif item == item:
            digests.append(item)
    return digests
