"""Checks what `scan` is given and what its step returns, and turns their trees into lists of leaves.

Dynamo traces this file, so it uses only simple Python.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch.amp import autocast_is_on
from gradvalve.engine.backprop import hook_tree
from gradvalve.engine.rule import Rules
from gradvalve.engine.scaling import LossScale
from gradvalve.scanning.plain import Leaves

_ADVICE = "Put the tensors in a tuple, list or dict."


def count(name: str, value: Any) -> Any:
    """A number of steps, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"scan's {name} is a whole number of steps, such as {name}=50, but got {value!r}.")
    if value < 1:
        raise ValueError(f"scan's {name} must be at least 1, but got {value}.")
    return value if isinstance(value, (int, torch.SymInt)) else value.__index__()


class Arguments:
    """The trees of one call, as leaves, and the step as a function of leaves."""

    def __init__(self, step: Callable[[Any, Any], Any], init: Any, xs: Any, length: int | None) -> None:
        if not callable(step):
            raise TypeError(
                f"scan takes the step first, as in gv.scan(step, init, xs), but got {trees.describe(step)}."
            )
        self.step = step
        self.init, self.rebuild_state = trees.flatten(init)
        self.xs, self.rebuild_x = trees.flatten(xs)
        trees.refuse_unopened(self.init + self.xs, _ADVICE)
        self.init_tree = self.rebuild_state(self.init)  # The step may change the containers that it is given.
        self.length = _length(xs, self.xs, length)

    def check_reset(self, reset: Any) -> None:
        if not isinstance(reset, Tensor) or reset.dtype != torch.bool:
            found = reset.dtype if isinstance(reset, Tensor) else type(reset).__name__
            raise TypeError(f"scan's reset must be a tensor of booleans, as in done.bool(), but got {found}.")
        leaves = [leaf for leaf in self.init if leaf is not None]
        fits = reset.ndim == 2 and reset.shape[0] == self.length
        for leaf in leaves:
            fits = fits and isinstance(leaf, Tensor) and leaf.ndim > 0 and leaf.shape[0] == reset.shape[1]
        if not fits:
            raise ValueError(
                f"scan's reset must have the shape (time, batch), with the batch as dimension 0 of every tensor of "
                f"the state. It is {trees.describe(reset)}, for {self.length} steps and the state "
                f"{trees.describe(self.init_tree)}."
            )
        for leaf in leaves:
            if leaf.device != reset.device:
                raise ValueError(
                    f"scan's reset is on {reset.device}, but the state is on {leaf.device}. Move it with reset.to()."
                )

    def call(self, state: Leaves, x: Leaves) -> tuple[Leaves, Any]:
        """The leaves of the next state, and the output."""
        return self.checked(self.step(self.rebuild_state(state), self.rebuild_x(x)))

    def checked(self, returned: Any) -> tuple[Leaves, Any]:
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(
                f"scan's step must return (state, y), but returned {trees.describe(returned)}. "
                "With no output, return (state, None)."
            )
        leaves = trees.matching_leaves(self.init_tree, returned[0])
        if leaves is not None and not _are_alike(self.init, leaves):
            leaves = [_widened(first, leaf) for first, leaf in zip(self.init, leaves, strict=True)]
            leaves = leaves if _are_alike(self.init, leaves) else None
        if leaves is None:
            raise ValueError(
                "The state of scan must keep its structure, shapes, dtypes and devices. It starts as "
                f"{_described(self.init_tree)}, but the step returned {_described(returned[0])}. "
                "Make init like what the step returns."
            )
        return leaves, returned[1]

    def hook(self, rules: Rules, scale: LossScale | None, state: Leaves) -> Leaves:
        """The state with `state_grad` on it. A plain function gets the gradients in the shape of the state."""
        return trees.flatten(hook_tree(rules, self.rebuild_state(state), scale))[0]


class CheckedStep:
    """The step as `plain.run` calls it. Each output must be like the first."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._first: Leaves | None = None
        self._outline: Any = None  # Of a result that has passed the checks unchanged.

    def __call__(self, state: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        arguments = self._arguments
        returned = arguments.step(arguments.rebuild_state(state), arguments.rebuild_x(x))
        leaves: Leaves = []
        outline = None if torch.compiler.is_compiling() else _outline(returned, leaves, 0)
        if outline is not None and outline == self._outline:
            return leaves[: len(state)], leaves[len(state) :]
        state, y = self._checked(returned)
        if outline is not None and list(map(id, leaves)) == list(map(id, state + y)):
            self._outline = outline
        return state, y

    def _checked(self, returned: Any) -> tuple[Leaves, Leaves]:
        state, y = self._arguments.checked(returned)
        if self._first is None:
            self._first, self.rebuild_y = output_leaves(y)
            self._first_tree = self.rebuild_y(self._first)
        leaves = trees.matching_leaves(self._first_tree, y)
        if leaves is None or not _are_alike(self._first, leaves):
            raise ValueError(
                f"scan stacks its outputs, so they must all be alike. The first is {_described(self._first_tree)}, "
                f"but a later one is {_described(y)}."
            )
        return state, leaves


def _outline(tree: Any, leaves: Leaves, depth: int) -> Any:
    """For a small nest of tuples, lists and dicts, all that the checks look at, and else None. It collects the leaves.

    Comparing two of these costs a fraction of the checks.
    """
    kind = type(tree)
    if kind not in (tuple, list, dict) or depth > 3 or len(tree) > 32:
        return None
    parts: list[Any] = [kind, *tree] if kind is dict else [kind]
    for child in tree.values() if kind is dict else tree:
        if type(child) is Tensor or child is None:
            leaves.append(child)
            parts.append(None if child is None else (child.dtype, child.device, child.shape))
        elif (part := _outline(child, leaves, depth + 1)) is None:
            return None
        else:
            parts.append(part)
    return parts


def output_leaves(y: Any) -> tuple[Leaves, trees.Rebuild]:
    leaves, rebuild = trees.flatten(y)
    for leaf in leaves:
        if not (leaf is None or isinstance(leaf, Tensor)):
            raise TypeError(
                f"scan stacks its outputs, so they must be tensors or None, but the step returned {trees.describe(y)}."
            )
    return leaves, rebuild


def _length(xs: Any, leaves: Leaves, length: int | None) -> int:
    lengths = []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.ndim > 0:
            lengths.append(leaf.shape[0])
        elif leaf is not None:
            raise TypeError(
                f"scan's xs must be tensors with time as dimension 0, but got {trees.describe(xs)}. "
                "Let the step capture what is the same at every step."
            )
    if length is None and not lengths:
        raise TypeError("scan needs xs, or the number of steps, as in length=100.")
    expected = lengths[0] if length is None else length
    if any(found != expected for found in lengths):
        given = "" if length is None else f", with length={length}"
        raise ValueError(
            f"scan's xs must all have the same length in dimension 0, but got {trees.describe(xs)}{given}."
        )
    if expected == 0:
        raise ValueError(f"scan needs at least one step to know its outputs, but xs is {trees.describe(xs)}.")
    return expected


def _are_alike(firsts: Leaves, leaves: Leaves) -> bool:
    """A number may change its value, but not into a tensor or a container."""
    for first, leaf in zip(firsts, leaves, strict=True):
        if not isinstance(first, Tensor):
            numbers = isinstance(first, (int, float)) and isinstance(leaf, (int, float))
            if not numbers and type(leaf) is not type(first):
                return False
        elif not (isinstance(leaf, Tensor) and _kind(leaf) == _kind(first)):
            return False
    return True


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape


def _widened(first: Any, leaf: Any) -> Any:
    """Autocast narrows the result of a product, and a float32 state takes that back without loss."""
    if not (isinstance(first, Tensor) and isinstance(leaf, Tensor) and autocast_is_on(leaf)):
        return leaf
    is_narrowed = first.dtype == torch.float32 and leaf.dtype == torch.get_autocast_dtype(leaf.device.type)
    return leaf.float() if is_narrowed else leaf


def _described(tree: Any) -> str:
    kinds = [f"{x.dtype} on {x.device}" for x in trees.flatten(tree)[0][:12] if isinstance(x, Tensor)]
    kinds = kinds[:1] if all(kind == kinds[0] for kind in kinds) else kinds
    return trees.describe(tree) + (f" of {', '.join(kinds)}" if kinds else "")
