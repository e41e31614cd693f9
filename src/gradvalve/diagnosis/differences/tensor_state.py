"""Finds the tensors that a function uses but does not make, and undoes its changes to them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch import nodes, watching
from gradvalve._torch.backward import running_node
from gradvalve._torch.intercepting import Interceptor, accumulation_hooks, gradient_hooks, set_version
from gradvalve._torch.tensors import are_plain, node_of, transform_levels, untransformed, version
from gradvalve._torch.weak import WeakIdDict
from gradvalve.diagnosis.capture.measure import tensors_in
from gradvalve.diagnosis.differences.python_state import PythonState


class _Saved:
    """One tensor as it was found. It does not refer to the tensor object."""

    def __init__(self, tensor: Tensor) -> None:
        self.data = tensor.data if are_plain([tensor]) and not tensor.is_inference() else None
        self.copy = (
            None if self.data is None else self.data.clone()
        )  # Kept only if the function writes to it.
        self.is_written, self.version = False, version(tensor)
        self.is_leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.grad = tensor.grad if self.is_leaf else None
        self.hooks = dict(gradient_hooks(tensor)), dict(accumulation_hooks(tensor))

    def prepare(self, tensor: Tensor) -> None:
        """Lets a backward pass fill `.grad` without a hook, such as an optimizer's, acting on that."""
        if self.is_leaf:
            tensor.grad = None
            accumulation_hooks(tensor).clear()

    def restore(self, tensor: Tensor) -> None:
        if self.data is not None:
            if self.copy is not None and (self.is_written or not _are_same(self.data, self.copy)):
                self.is_written = True
                self.data.copy_(self.copy)
            if tensor.dtype != self.data.dtype or not tensor.is_set_to(self.data):
                tensor.data = self.data
            if version(tensor) != self.version:
                set_version(tensor, self.version)
        if self.is_leaf and tensor.is_leaf:
            tensor.grad = self.grad
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
        for table, before in zip(
            (gradient_hooks(tensor), accumulation_hooks(tensor)), self.hooks, strict=True
        ):
            table.clear()
            table.update(before)


def _are_same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class TensorState(Interceptor):
    """While it intercepts, it saves each tensor and generator from outside at its first use."""

    def __init__(self, python: PythonState) -> None:
        super().__init__()
        self._python = python
        self._saved: WeakIdDict[_Saved] = WeakIdDict()
        self._made: WeakIdDict[bool] = WeakIdDict()
        self.given_nodes: set[int] = set()  # The numbers of the nodes of such tensors, in the forward pass.

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self._python.add_generator(generator)
        for tensor in tensors_in((*args, *kwargs.values())):
            self.add(tensor)
        result = func(*args, **kwargs)
        for tensor in tensors_in((result,)):
            self._made[transform_levels(tensor)[-1]] = True
        return result

    def apply(self, apply: Callable[..., Any], function: type, args: Any, kwargs: Any) -> Any:
        return self.call(apply, args, kwargs)

    def add(self, tensor: Tensor) -> None:
        tensor = transform_levels(tensor)[-1]
        if tensor not in self._made and tensor not in self._saved and not torch.nn.parameter.is_lazy(tensor):
            with watching.unwatched(), untransformed(), torch.inference_mode(False):
                saved = self._saved[tensor] = _Saved(tensor)
                saved.prepare(tensor)
                if running_node() is None and (node := node_of(tensor)) is not None:
                    self.given_nodes.add(nodes.number_of(node))

    def replaceable(self) -> Iterator[tuple[Tensor, bool]]:
        """The tensors whose `.data` may be replaced for a run, and whether the function writes to each."""
        return ((x, saved.is_written) for x, saved in self._saved.items() if saved.data is not None)

    def drop_needless_copies(self) -> None:
        for _, saved in self._saved.items():
            saved.copy = saved.copy if saved.is_written else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes what the block does to the saved tensors and Python objects."""
        try:
            for tensor, saved in self._saved.items():
                saved.prepare(tensor)
            yield
        finally:
            try:
                self._restore()
            except KeyboardInterrupt:
                self._restore()
                raise

    def _restore(self) -> None:
        with watching.unwatched():
            for tensor, saved in self._saved.items():
                saved.restore(tensor)
        self._python.restore()
