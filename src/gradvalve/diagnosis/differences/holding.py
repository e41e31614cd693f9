"""Turns the loss into the function whose derivative backprop is meant to give, so that differences can check it.

One run at the present weights records what is cut from the graph on purpose, and runs at other weights get those
values back. A surrogate is replaced by its linear form around the recorded point.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradvalve import surrogates, trees
from gradvalve._torch import watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.intercepting import (
    Interceptor,
    body_that_detaches,
    has_implicit_gradient,
    is_inside_function,
)
from gradvalve._torch.tensors import storage_of, transform_levels, untransformed
from gradvalve.diagnosis.capture.frames import UserFrames
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.calls import (
    Key,
    Keys,
    definition_of,
    mapped,
    name_of,
    norm,
    writes_first_argument,
)
from gradvalve.diagnosis.findings import Line

# An edit behind autograd's back is taken for a straight-through step, such as `y.data.round_()`. Rescaling is not one.
_SCALINGS = {"mul_", "div_", "neg_", "pow_", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
# These read one triangle of a matrix, and their gradient is for changes that keep it symmetric.
_SYMMETRIC = {"cholesky", "linalg_cholesky", "linalg_cholesky_ex", "linalg_eigh", "linalg_eigvalsh"}
_ARRAYS_WATCHED = 4  # The latest NumPy views. Writes to them pass through no PyTorch call.


@dataclasses.dataclass
class Tape:
    """What the run at the present weights has recorded."""

    values: dict[Key, Tensor] = dataclasses.field(default_factory=dict)
    # Writes that autograd did not see.
    edits: dict[Line, torch.Size] = dataclasses.field(default_factory=dict)
    cuts: set[Line] = dataclasses.field(default_factory=set)  # Where a value was taken without its graph.


class _Link(NamedTuple):
    """A held copy stands in for an alias of `source`, so a write to the copy must reach the source."""

    source: Tensor
    copy: Tensor
    before: Tensor


class Holding(Interceptor):
    """For one run. Without a tape it holds nothing, as suits the run that takes the gradient.

    `passed` are the user's surrogate Functions, which it replaces by straight-through ones: each as its class, and as
    its definition with a line. `is_inlined` tells by its line whether to run a reentrant checkpoint as plain code.
    """

    def __init__(
        self, frames: UserFrames, tape: Tape | None, passed: set[Any], is_inlined: Callable[[Line], bool]
    ) -> None:
        super().__init__()
        self._frames, self._tape, self._passed, self._is_inlined = frames, tape, passed, is_inlined
        self._keys = Keys(frames)
        self._is_recording = tape is not None and not tape.values
        self._links: dict[Any, _Link] = {}  # By the storage of the copy.
        self._arrays: list[tuple[_Link, Line]] = []
        self._took_gradient = False
        self._steps: dict[
            int, tuple[Tensor, Tensor]
        ] = {}  # Each surrogate's result by its id, and its held value.

    def backward(
        self, engine: Callable[..., Any], roots: Any, seeds: Any, _: bool, *more: Any, **named: Any
    ) -> Any:
        """Keeps the graph, since a closure that was written for an optimizer runs a backward pass of its own."""
        self._took_gradient = True
        return super().backward(engine, roots, seeds, True, *more, **named)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        if not name or is_inside_function():
            return func(*args, **kwargs)
        if ("fake_quant" in name or has_implicit_gradient(func)) and torch.is_grad_enabled():
            return self._straight_through(func, args, kwargs)
        if self._tape is None or running_node() is not None:
            return func(*args, **kwargs)
        for link, line in self._arrays[-_ARRAYS_WATCHED:]:
            self._pass_on_write(link, line)
        if (body := body_that_detaches(func)) is not None:
            with self:
                return body(*args, **kwargs)
        if func is torch.embedding and len(args) > 2 and args[2] >= 0:  # The padding row gets no gradient.
            result, is_padding = func(*args, **kwargs), args[1] == args[2]
            return torch.where(is_padding[..., None], self._held(result), result)
        if name in ("detach", "data", "detach_", "data=") and args and self._may_move(args[0]):
            return self._detach(name, func, args)
        if name in _SYMMETRIC and args and _is_live(args[0]) and len(transform_levels(args[0])) == 1:
            args = self._kept_symmetric(args[0]), *args[1:]
        return self._compute(name, func, args, kwargs)

    def _kept_symmetric(self, matrix: Tensor) -> Tensor:
        """Unless the code fills only one triangle, for which that gradient is indeed wrong."""
        at = self._held(matrix)
        change = matrix.detach() - at
        if norm(at - at.mH) <= 1e-5 * norm(at) and change.triu(1).any() and change.tril(-1).any():
            return matrix + (change.mH - change) / 2
        return matrix

    def _may_move(self, value: Any) -> bool:
        """Whether it may depend on the parameters. A gradient that `loss_fn` takes does so without a graph."""
        return _is_live(value) or (self._took_gradient and trees.is_differentiable(value))

    def _detach(self, name: str, func: Any, args: Any) -> Any:
        tensor = args[0]
        if name == "detach_":
            tensor.data = self._held(tensor)
            return func(tensor)
        if name != "data=":
            return self._alias(tensor)
        new = args[1]
        if new.shape != tensor.shape:
            return func(*args)
        if (link := self._link_of(new)) is not None and link.source.is_set_to(tensor):
            return None  # The end of `x.data += y`, whose write has reached `x` already.
        self._note_edit(self._frames.user_line(), tensor)
        return func(tensor, self._held(new) + (tensor.detach() - self._held(tensor)))

    def _compute(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        originals: dict[int, Tensor] = {}

        def held(value: Any) -> Any:
            if self._may_move(value):
                copy = self._alias(value)
                originals[id(copy)] = value
                return copy
            return value

        if not torch.is_grad_enabled():
            args, kwargs = mapped(held, tuple(args)), mapped(held, kwargs)
        result = func(*args, **kwargs)
        if (
            args
            and id(args[0]) in self._steps
            and isinstance(result, Tensor)
            and not trees.is_differentiable(result)
        ):
            return func(
                self._steps[id(args[0])][1], *args[1:], **kwargs
            )  # An index or a mask needs the exact step.
        target = kwargs.get("out", args[0] if args else None)
        if self._steps and writes_first_argument(name, kwargs):
            self._steps.pop(id(target), None)
        if self._links and (link := self._link_of(target)) is not None:
            if name in ("numpy", "__array__"):
                self._arrays.append((link, self._frames.user_line()))
            elif name in _SCALINGS and target is link.copy and not link.source.is_leaf:
                func(link.source.data, *args[1:], **kwargs)
                link.before.copy_(link.copy.detach())
                self._note_edit(self._frames.user_line(), link.source)
            elif "out" in kwargs or writes_first_argument(name, kwargs):
                self._pass_on_write(link, self._frames.user_line())
        return originals.get(id(result), result)

    def _held(self, tensor: Tensor) -> Tensor:
        """A copy with no graph, and with the values that this call saw at the present weights."""
        copy = tensor.detach().clone()
        if self._tape is not None and running_node() is None:
            key, inner = self._keys.next("held"), transform_levels(copy)[-1]
            with untransformed():
                if self._is_recording:
                    self._tape.values[key] = inner.clone()
                elif (value := self._tape.values.get(key)) is not None and value.shape == inner.shape:
                    inner.copy_(value)
        return copy

    def _alias(self, tensor: Tensor) -> Tensor:
        copy = self._held(tensor)
        if self._tape is not None and self._is_recording:
            self._tape.cuts.add(self._frames.user_line())
        if len(transform_levels(copy)) == 1 and (storage := storage_of(copy)) is not None:
            self._links[storage] = _Link(tensor, copy, copy.clone())
        return copy

    def _link_of(self, value: Any) -> _Link | None:
        is_plain = isinstance(value, Tensor) and len(transform_levels(value)) == 1
        return self._links.get(storage_of(value)) if is_plain else None

    def _pass_on_write(self, link: _Link, line: Line) -> None:
        new, data = link.copy.detach(), link.source.data
        if new.shape == data.shape and (changed := (new != link.before) & ~new.isnan()).any():
            data.copy_(torch.where(changed, new + (data - link.before).nan_to_num(), data))
            link.before.data.copy_(new)
            self._note_edit(line, link.source)

    def _note_edit(self, line: Line, tensor: Tensor) -> None:
        if self._tape is not None and self._is_recording:
            self._tape.edits[line] = tensor.shape

    def apply(self, apply: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if is_inside_function() or not torch.is_grad_enabled():
            return apply(*args, **kwargs)
        if function is CheckpointFunction and self._is_inlined(self._frames.user_line()):
            return args[0](*args[2:]) if any(map(_is_live, tensors_in(args))) else apply(*args)
        use = definition_of(function), self._frames.user_line()
        if not self._passed.isdisjoint((function, use)) or has_implicit_gradient(function):
            return self._straight_through(apply, args, kwargs)
        if function.backward is surrogates.Clamp.backward:
            x, low, high, slope, _ = args
            result = apply(
                x, low, high, slope, False
            )  # "inward" selects by the gradient's sign, as a rule would.
            return (
                self._linear(result, lambda: self._change_of_clamp(x, low, high, slope)) if slope else result
            )
        result = apply(*args, **kwargs)
        if function.backward is surrogates.StraightThrough.backward:
            return self._linear(result, lambda: self._change(args[0]))
        return result

    def _straight_through(self, operation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Each result takes the derivative of the first input of its shape, and none if there is no such input."""
        inputs = [x for x in tensors_in(args) if _is_live(x)]
        with watching.unwatched(), torch.no_grad():
            result = operation(
                *mapped(lambda x: x.clone() if any(x is y for y in inputs) else x, args), **kwargs
            )

        def linked(value: Any) -> Any:
            if not trees.is_differentiable(value):
                return value
            source = next((x for x in inputs if x.shape == value.shape), None)
            with watching.unwatched():
                return self._held(value) if source is None else surrogates.straight_through(value, source)

        return mapped(linked, result)

    def _linear(self, result: Tensor, change: Callable[[], Tensor]) -> Tensor:
        if self._tape is not None and result.requires_grad:
            with watching.unwatched():
                self._steps[id(result)] = result, self._held(result)
                value = transform_levels(self._steps[id(result)][1] + change())[-1]
                with untransformed():
                    transform_levels(result)[-1].data.copy_(value)
        return result

    def _change(self, tensor: Tensor) -> Tensor:
        return (tensor.detach() - self._held(tensor)).nan_to_num()

    def _change_of_clamp(self, x: Tensor, low: Any, high: Any, slope: float) -> Tensor:
        change, at = self._change(x), self._held(x)
        total = change
        for bound, is_beyond in ((low, torch.lt), (high, torch.gt)):
            if isinstance(bound, Tensor):
                total = torch.where(
                    is_beyond(at, self._held(bound)), slope * change + self._change(bound), total
                )
            elif bound is not None:
                total = torch.where(is_beyond(at, bound), slope * change, total)
        return total


def _is_live(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and any(x.requires_grad for x in transform_levels(tensor))
