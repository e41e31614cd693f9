"""Takes nests of tuples, lists, dicts, dataclasses and registered pytree types apart and back together."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from gradvalve._torch.pytree import open_registered

Rebuild = Callable[[list[Any]], Any]

DEEPEST, MOST_ITEMS = 200, 1_000_000
_DEEPEST_DESCRIBED, _MOST_DESCRIBED = 4, 12


def is_differentiable(leaf: object) -> bool:
    """Whether a leaf is a floating or complex tensor, or a torch.fx Proxy."""
    if isinstance(leaf, Tensor):
        return leaf.is_floating_point() or leaf.is_complex()
    return isinstance(leaf, Proxy)


def flatten(tree: Any) -> tuple[list[Any], Rebuild]:
    """All the leaves in order, and a function that builds the same tree around other leaves."""
    if isinstance(tree, Tensor):
        return [tree], _only
    if type(tree) in (tuple, list) and len(tree) <= MOST_ITEMS and all([isinstance(x, Tensor) for x in tree]):
        return list(tree), tuple if type(tree) is tuple else list
    leaves: list[Any] = []
    build = _collect(tree, leaves, _Size(), 0)
    return leaves, lambda new: build(iter(new))


def unnested(items: Sequence[Any]) -> list[Any]:
    """What lies in a nest of lists and tuples, in order. No other container is opened."""
    found: list[Any] = []
    _unnest(items, found, _Size(), 0)
    return found


def refuse_unopened(leaves: list[Any], advice: str) -> None:
    """Refuses iterators, modules and sets: counted as leaves, the tensors in them would pass untouched."""
    for leaf in leaves:
        if not isinstance(leaf, Tensor) and (
            isinstance(leaf, (Iterator, torch.nn.Module))
            or (isinstance(leaf, (ValuesView, set)) and any(map(is_differentiable, leaf)))
        ):
            raise TypeError(
                f"Expected tensors in tuples, lists or dicts, not a {type(leaf).__name__}. {advice}"
            )


def map_differentiable(function: Callable[[list[Tensor]], list[Tensor]], tree: Any) -> Any:
    """The tree with its floating and complex tensors replaced, all at once, by `function`."""
    leaves, rebuild = flatten(tree)
    refuse_unopened(leaves, "Pass a list, as in list(gradients.values()).")
    positions = [i for i, leaf in enumerate(leaves) if is_differentiable(leaf)]
    if positions:
        for i, tensor in zip(positions, function([leaves[i] for i in positions]), strict=True):
            leaves[i] = tensor
    return rebuild(leaves)


def matching_leaves(template: Any, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of `template`'s, or None if structures or tensor shapes differ.

    A list may stand for a tuple, and the keys of a dict may come in any order.
    """
    expected, found = _open(template), _open(tree)
    if expected is None:
        if is_differentiable(template) and not (isinstance(tree, Tensor) and tree.shape == template.shape):
            return None
        return [tree]
    if found is None or len(found[0]) != len(expected[0]):
        return None
    if isinstance(template, dict) and isinstance(tree, dict) and template.keys() == tree.keys():
        children = [tree[key] for key in template]
    elif (isinstance(template, (tuple, list)) and isinstance(tree, (tuple, list))) or (
        type(template) is type(tree) and not isinstance(tree, dict)
    ):
        children = found[0]
    else:
        return None
    leaves = []
    for pair in zip(expected[0], children, strict=True):
        if (matched := matching_leaves(*pair)) is None:
            return None
        leaves += matched
    return leaves


def describe(tree: Any, depth: int = 0) -> str:
    """The structure and the shapes of a tree, for an error message. A large one is cut short."""
    if isinstance(tree, Tensor):
        return f"Tensor{list(tree.shape)}"
    opened = _open(tree)
    if opened is None:
        return "None" if tree is None else type(tree).__name__
    shown = _MOST_DESCRIBED if depth < _DEEPEST_DESCRIBED else 0
    if isinstance(tree, dict):
        parts = [f"{key!r}: {describe(tree[key], depth + 1)}" for key in list(tree)[:shown]]
    else:
        parts = [describe(child, depth + 1) for child in opened[0][:shown]]
    inside = ", ".join(parts + [f"... {len(opened[0])} in all"] * (len(opened[0]) > shown))
    if isinstance(tree, dict):
        return "{" + inside + "}"
    if type(tree) is list:
        return f"[{inside}]"
    return f"({inside})" if type(tree) is tuple else f"{type(tree).__name__}({inside})"


def _only(leaves: list[Any]) -> Any:
    return leaves[0]


def _next_leaf(new: Iterator[Any]) -> Any:
    return next(new)


class _Size:
    """Counts the items of a walk, since a list that holds another twice, sixty levels deep, has 2⁶⁰ of them."""

    def __init__(self) -> None:
        self.items = 0

    def add(self, children: Sequence[Any], depth: int) -> None:
        self.items += len(children)
        if depth >= DEEPEST:
            raise ValueError(
                f"These containers are nested more than {DEEPEST} deep, which is gradvalve's limit, or one of "
                "them holds itself. Pass a flat list."
            )
        if self.items > MOST_ITEMS:
            raise ValueError(
                f"These containers hold more than {MOST_ITEMS:,} items, which is gradvalve's limit. Pass only "
                "the tensors, or stack them."
            )


def _collect(node: Any, leaves: list[Any], size: _Size, depth: int) -> Callable[[Iterator[Any]], Any]:
    opened = _open(node)
    if opened is None:
        leaves.append(node)
        return _next_leaf
    children, close = opened
    size.add(children, depth)
    builders = [_collect(child, leaves, size, depth + 1) for child in children]
    return lambda new: close([build(new) for build in builders])


def _unnest(items: Sequence[Any], found: list[Any], size: _Size, depth: int) -> None:
    size.add(items, depth)
    for item in items:
        _unnest(item, found, size, depth + 1) if isinstance(item, (list, tuple)) else found.append(item)


def _open(node: Any) -> tuple[list[Any], Rebuild] | None:
    """The children of a container and a function that builds its like, or None for a leaf."""
    if isinstance(node, (Tensor, Proxy)):
        return None
    if (registered := open_registered(node)) is not None:
        return registered
    kind: Any = type(node)
    if isinstance(node, tuple):
        return list(node), (lambda new: kind(*new)) if hasattr(node, "_fields") else kind
    if isinstance(node, (dict, list)):
        return _open_subclass(node)
    if node is not None and dataclasses.is_dataclass(kind):  # Dynamo 2.9 cannot ask that of NoneType.
        return _open_dataclass(node)
    return None


def _open_subclass(node: Any) -> tuple[list[Any], Rebuild]:
    keys = list(node) if isinstance(node, dict) else range(len(node))
    shell = _with_items(node, keys, [None] * len(keys))
    return [node[key] for key in keys], lambda new: _with_items(shell, keys, new)


def _with_items(node: Any, keys: Any, values: list[Any]) -> Any:
    result = copy.copy(node)
    for key, value in zip(keys, values, strict=True):
        result[key] = value
    return result


def _open_dataclass(node: Any) -> tuple[list[Any], Rebuild]:
    kind = type(node)
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    # Dynamo cannot list the other attributes, and fails loudly on one that is missed.
    if not torch.compiler.is_dynamo_compiling():
        names += [name for name in getattr(node, "__dict__", ()) if name not in names]

    def close(children: list[Any]) -> Any:
        # Calling the class would run __post_init__ a second time on values that have been through it.
        result = object.__new__(kind)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(result, name, child)
        return result

    return [getattr(node, name) for name in names], close
