"""Rules on tensors and on modules, in the middle of backprop."""

import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradvalve import trees
from gradvalve._torch import dynamo, parallel
from gradvalve.engine import scaling, shards
from gradvalve.engine.backprop import hook_tree
from gradvalve.engine.rule import RuleLike, resolve

Tree = TypeVar("Tree")

_USE_ATTACH = "For a model's parameter gradients, write gv.attach(optimizer, grads=rule)."


def hook(rule: RuleLike, tree: Tree) -> Tree:
    """A copy of `tree` whose gradients go through `rule`, all together, during backprop.

    Use the result: the argument, and every other use of it, is not affected. A plain function gets the
    gradients in the shape of `tree`, and returns that shape.

    >>> x, y = torch.tensor(2.0, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    >>> a, b = gv.hook(gv.Normalize(), (x, y))
    >>> torch.autograd.grad(2 * a * (b - 2) + 1, (x, y))
    (tensor(0.4472), tensor(0.8944))
    """
    if isinstance(rule, Tensor):
        raise TypeError("hook takes the rule first. Write gv.hook(rule, tensor).")
    rules = resolve(rule, "hook")
    if not (isinstance(tree, Tensor) and trees.is_differentiable(tree)):
        _check_tree(tree)
    return hook_tree(rules, tree, scaling.declared())


def _check_tree(tree: Any) -> None:
    leaves, _ = trees.flatten(tree)
    trees.refuse_unopened(leaves, f"{_USE_ATTACH} For a module's calls, use gv.hook_module.")
    if not any(trees.is_differentiable(leaf) for leaf in leaves):
        raise TypeError(f"hook found no floating-point tensor in {trees.describe(tree)}. {_USE_ATTACH}")


class _ModuleHook:
    """An object, not a closure, so that it survives deepcopy and pickle."""

    def __init__(self, rule: RuleLike, side: str) -> None:
        self.rules = resolve(rule, f"hook_module({side}=...)")
        dynamo.guard_module_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        dynamo.guard_module_hooks()
        vars(self).update(state)


class _OnInputs(_ModuleHook):
    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shards.require_sharded_inputs(module, args)
        scale = scaling.declared()
        if kwargs:
            return hook_tree(self.rules, (args, kwargs), scale)
        if len(args) == 1:
            return (hook_tree(self.rules, args[0], scale),), kwargs
        return hook_tree(self.rules, args, scale), kwargs


class _OnOutputs(_ModuleHook):
    def __call__(self, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if torch.is_grad_enabled() and not any(trees.is_differentiable(x) for x in trees.flatten(output)[0]):
            raise TypeError(
                f"hook_module(outputs=...) found no floating-point tensor in what {type(module).__name__} "
                f"returned, {trees.describe(output)}. Hook the submodule that makes the tensors."
            )
        return hook_tree(self.rules, output, scaling.declared())


class ModuleHandle:
    """What `hook_module` returns. It is also a context manager."""

    def __init__(self, handles: list[RemovableHandle]) -> None:
        self._handles = handles

    def remove(self) -> None:
        """Takes the rules off the module."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "ModuleHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def hook_module(
    module: torch.nn.Module, *, inputs: RuleLike | None = None, outputs: RuleLike | None = None
) -> ModuleHandle:
    """Applies `hook` to the inputs, the outputs or both of every call of `module`.

    It does not bound the `.grad` of the module's parameters: `attach` does. For `inputs`, a plain function
    gets the only argument, a tuple of several, or `(args, kwargs)` if the call has keywords.

    >>> layer, x = torch.nn.Linear(1, 1), torch.ones(1)
    >>> handle = gv.hook_module(layer, outputs=gv.ClipValue(1))
    >>> (100 * layer(x)).backward()
    >>> layer.bias.grad
    tensor([1.])
    >>> handle.remove()
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"hook_module takes a module, not {type(module).__name__}. For tensors, use gv.hook.")
    if inputs is None and outputs is None:
        raise TypeError(f"hook_module needs inputs=rule, outputs=rule or both. {_USE_ATTACH}")
    if type(module).forward is torch.nn.Module.forward and "forward" not in vars(module):
        raise TypeError(
            f"A {type(module).__name__} is never called, so a hook would never run. Hook its members."
        )
    if type(module).__name__ == "NonDynamicallyQuantizableLinear":
        warnings.warn(
            "MultiheadAttention uses the weights of its out_proj without calling it, so this hook will never run. "
            "Hook the attention module itself.",
            RuntimeWarning,
            stacklevel=2,
        )
    before = None if inputs is None else _OnInputs(inputs, "inputs")
    after = None if outputs is None else _OnOutputs(outputs, "outputs")
    handles = [] if before is None else [module.register_forward_pre_hook(before, with_kwargs=True)]
    if after is not None:
        handles.append(module.register_forward_hook(after))
        if parallel.is_tensor_parallel(module):
            parallel.run_first(module, _OnOutputs)
    return ModuleHandle(handles)
