"""Sees what the script's own code does with `.grad`: clears it, reads it, or makes an update of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradvalve._torch.patches import Patch
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture import measure
from gradvalve.diagnosis.capture.events import GradCleared, GradRead
from gradvalve.diagnosis.capture.watch import Watch
from gradvalve.diagnosis.capture.weights import Weight

_ALIASES = {"data", "detach", "requires_grad"}
_ZEROING = {"zero", "fill", "foreach_zero"}
_COPYING = {"clone", "deepcopy", "numpy", "array", "tolist"}
_ADDING = {"add", "sub", "addcmul", "addcdiv"}


class GradUses:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        # Each `.grad` that the script has fetched, and what it has computed from such tensors alone.
        self._derived: WeakIdDict[Weight] = WeakIdDict()
        self._updates: WeakIdDict[Weight] = WeakIdDict()  # The results of `weight - rate * gradient`.

    @property
    def is_following(self) -> bool:
        return bool(self._derived.data or self._updates.data)

    @contextlib.contextmanager
    def watch_zero_grad(self) -> Iterator[None]:
        weights = self._watch.weights

        def of_module(module: Module) -> list[Weight]:
            return list(map(weights.of, module.parameters()))

        with (
            Patch(Optimizer, "zero_grad", self._watched(Optimizer.zero_grad, weights.of_optimizer)),
            Patch(Module, "zero_grad", self._watched(Module.zero_grad, of_module)),
        ):
            yield

    def _watched(self, zero_grad: Callable[..., None], weights_of: Callable[[Any], list[Weight]]) -> Any:
        watch = self._watch

        def emit(owner: Any) -> None:
            self._note_replaced(weights_of(owner))

        @functools.wraps(zero_grad)
        def watched(owner: Any, *args: Any, **kwargs: Any) -> None:
            watch.resume_after_failed_step()
            was_in = watch.mode.take_out()
            try:
                zero_grad(owner, *args, **kwargs)
            finally:
                if was_in:
                    watch.mode.put_back()
            if watch.is_open and not watch.is_stepping:
                watch.guarded(emit, owner)

        return watched

    def note_attribute(self, args: tuple[Any, ...], result: Tensor | None) -> None:
        """After `tensor.grad` has been read, or has been set to `args[1]`."""
        watch, tensor = self._watch, args[0]
        if len(args) == 1:
            if result is not None and tensor.is_leaf:
                self._derived[result] = watch.weights.of(tensor)
            return
        source = None if args[1] is None else self._derived.get(args[1])
        if source is None or source.tensor() is not tensor:
            if source is not None:  # It is handed to another weight.
                source.is_gradient_used = True
                watch.emit(GradRead(source))
            self._note_replaced([watch.weights.of(tensor)])

    def _note_replaced(self, weights: list[Weight]) -> None:
        watch = self._watch
        # A gradient that outlives its place in `.grad` has been set aside by the script.
        for weight in set(self._derived.data.copy().values()).intersection(weights) if self._derived else ():
            if getattr(weight.tensor(), "grad", None) is None:
                watch.emit(GradRead(weight))
        watch.emit(GradCleared(watch.frames.user_line(), weights))

    def follow(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """After each call."""
        for tensor in inputs if self._updates else ():
            if (weight := self._updates.pop(tensor, None)) is not None:
                weight.unused_updates -= 1
        if not self._derived or not any(sources := list(map(self._derived.get, inputs))):
            return
        watch, weights = self._watch, list(dict.fromkeys(filter(None, sources)))
        if name in _ZEROING:
            zeroed = [w for w in weights if not measure.norm(getattr(w.tensor(), "grad", None))]
            watch.emit(GradCleared(watch.frames.user_line(), zeroed))
            return
        if name == "copy" and sources[0] and not any(sources[1:]):
            watch.emit(GradCleared(watch.frames.user_line(), weights))
            return
        others = [x for x, source in zip(inputs, sources, strict=True) if source is None]
        if outputs and name in _ADDING and others and outputs[0] is not inputs[0]:
            self._note_update(weights[0], others[0], outputs[0])
        is_used = name in _COPYING or any(x.ndim or x.requires_grad for x in others)
        for weight in () if name in _ALIASES else weights:
            weight.is_gradient_used |= is_used
            watch.emit(GradRead(weight))
        for output in () if is_used else outputs:
            if output.numel() > 1 or output.shape == inputs[0].shape:
                self._derived[output] = weights[0]

    def _note_update(self, weight: Weight, operand: Tensor, result: Tensor) -> None:
        ours, theirs = measure.values(weight.tensor()), measure.values(operand)
        if ours is not None and theirs is not None and ours.data_ptr() == theirs.data_ptr():
            self._updates[result] = weight
            weight.unused_updates += 1
            weight.update_line = self._watch.frames.user_line()
