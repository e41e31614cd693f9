"""The Function behind `gv.hook`: an identity whose backward unscales the gradients, runs rules, and rescales them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve import trees
from gradvalve._torch import features
from gradvalve._torch.backward import running_pass
from gradvalve._torch.dynamo import graph_break, is_exporting, never_compiled
from gradvalve._torch.nodes import NodeInfo
from gradvalve._torch.operators import is_traced, make_apply, operator
from gradvalve._torch.tensors import (
    batched_per_sample,
    derivatives_are_transformed,
    dispatch_mode_active,
    transform_levels,
    transforms_active,
)
from gradvalve.engine import bypass, scaling, shards, storage, tracing
from gradvalve.engine.context import Columns, Context
from gradvalve.engine.flow import Flow
from gradvalve.engine.rule import (
    Function,
    Rules,
    can_be_traced,
    check_rules,
    count_calls,
    is_elementwise_rule,
    operation_of,
    run_rule,
)
from gradvalve.engine.scaling import LossScale
from gradvalve.engine.user_code import checked_leaves
from gradvalve.kernels import elementwise
from gradvalve.kernels.numerics import working_dtype


def hook_tree(rules: Rules, tree: Any, scale: LossScale | None) -> Any:
    """A copy of the tree, whose gradients go through the rules together."""
    features.FUNCTIONS.require()
    is_plain = type(tree) is Tensor and tree.requires_grad and not is_traced(tree)
    if is_plain and not derivatives_are_transformed() and can_be_traced(rules):
        check_rules(rules, [tree])
        return PlainHook.apply(HookedRules(rules, scale, [0], None), tree)[0]
    leaves, rebuild = trees.flatten(tree)
    tensors, slots = _distinct(leaves)
    if not tensors:
        return tree
    if any(rule._has_columns for rule in rules):
        tensors, slots = _with_placeholders(leaves, tensors, slots)
    if not can_be_traced(rules):
        others = [leaf if slot is None else None for leaf, slot in zip(leaves, slots, strict=True)]
        hook = hook_tensors
        if is_traced(tensors):
            _keep_out_of_the_graph(tensors)
            hook = _hook_outside_graph
        outputs = hook(tensors, rules, scale, (others, slots, rebuild))
    elif is_traced(tensors):
        outputs = _hook_in_graph(tensors, *tracing.encode(rules), *scaling.encode(scale))
    else:
        outputs = hook_tensors(tensors, rules, scale)
    return rebuild([x if slot is None else outputs[slot] for x, slot in zip(leaves, slots, strict=True)])


def hook_leaves(rules: Rules, scale: LossScale | None, leaves: list[Any]) -> list[Any]:
    """`hook_tree` for a flat list, with rules that do not need the tree around it. No graph records the call."""
    tensors, slots = _distinct(leaves)
    if any(rule._has_columns for rule in rules):  # A column for each floating tensor, and none for a None.
        tensors, slots = _with_placeholders([0 if x is None else x for x in leaves], tensors, slots)
    outputs = hook_tensors(tensors, rules, scale)
    return [x if slot is None else outputs[slot] for x, slot in zip(leaves, slots, strict=True)]


def repeated_hook(rules: Rules, scale: LossScale | None, like: list[Any]) -> Callable[[list[Any]], list[Any]]:
    """`hook_leaves` for many lists with the shapes and dtypes of `like`, which share their checks and their kernel."""
    features.FUNCTIONS.require()
    if derivatives_are_transformed():
        return functools.partial(hook_leaves, rules, scale)
    hooked, is_checked = HookedRules(rules, scale, list(range(len(like))), None), False

    def hook(leaves: list[Any]) -> list[Any]:
        nonlocal is_checked
        for leaf in leaves:
            if type(leaf) is not Tensor or not leaf.requires_grad:
                return hook_leaves(rules, scale, leaves)
        if len(set(map(id, leaves))) < len(leaves):
            return hook_leaves(rules, scale, leaves)
        if not is_checked:
            check_rules(rules, leaves)
            is_checked = True
        return list(PlainHook.apply(hooked, *leaves))

    return hook


def _distinct(leaves: list[Any]) -> tuple[list[Tensor], list[int | None]]:
    """The distinct tensors, and each leaf's slot: its index among them. A repeated tensor has only one gradient."""
    tensors: list[Tensor] = []
    slots: list[int | None] = []
    known: dict[int, int] = {}
    for leaf in leaves:
        slot = None
        if trees.is_differentiable(leaf):
            if torch.compiler.is_dynamo_compiling():  # `id` would make Dynamo guard on these very tensors.
                slot = ([i for i, tensor in enumerate(tensors) if tensor is leaf] + [len(tensors)])[0]
            else:
                slot = known.setdefault(id(leaf), len(tensors))
            if slot == len(tensors):
                tensors.append(leaf)
        slots.append(slot)
    return tensors, slots


def _with_placeholders(
    leaves: list[Any], tensors: list[Tensor], slots: list[int | None]
) -> tuple[list[Tensor], list[int | None]]:
    """Gives an empty tensor the slot of each None and each repeat, so that those shift no column of a `Record`."""
    filled: list[Tensor] = []
    moved: dict[int, int] = {}
    for leaf, slot in zip(leaves, slots, strict=True):
        if slot is not None and slot not in moved:
            moved[slot] = len(filled)
            filled.append(leaf)
        elif slot is not None or leaf is None:
            filled.append(tensors[0].new_empty(0))
    return filled, [None if slot is None else moved[slot] for slot in slots]


def _keep_out_of_the_graph(tensors: list[Tensor]) -> None:
    if is_exporting() or isinstance(tensors[0], torch.fx.Proxy):
        raise RuntimeError(
            "An exported or traced graph cannot hold a Python function or a subclass of Rule, and would "
            "train without it. Use built-in rules here, or remove the hook before exporting."
        )
    graph_break("A graph cannot hold a Python function in gv.hook: use built-in rules, or fullgraph=False.")


@operator("hook", f"Tensor[] tensors, {tracing.SCHEMA}, {scaling.SCHEMA}", "Tensor[]")
def _hook_in_graph(tensors: list[Tensor], *encoded: Any) -> list[Tensor]:
    return hook_tensors(tensors, tracing.decode(*encoded[:3]), scaling.decode(*encoded[3:]))


def hook_tensors(
    tensors: list[Tensor], rules: Rules, scale: LossScale | None, outline: Any = None
) -> list[Tensor]:
    """`outline` describes the tree around the tensors, for a rule that is a plain function: see `_TreeShape`."""
    live = [slot for slot, x in enumerate(tensors) if any(t.requires_grad for t in transform_levels(x))]
    inputs = [tensors[slot] for slot in live]
    check_rules(rules, inputs)
    if not live or not torch.is_grad_enabled():
        return [tensor.clone() for tensor in tensors]
    if transforms_active():
        inputs = [batched_per_sample(tensor) for tensor in inputs]
    tree = outline and _TreeShape(outline, tensors)
    hooked = HookedRules(rules, scale, live, tree, len(tensors))
    outputs = dict(zip(live, _apply_hook(hooked, *inputs), strict=True))
    return [outputs[slot] if slot in outputs else tensor.clone() for slot, tensor in enumerate(tensors)]


_hook_outside_graph = never_compiled(hook_tensors)


class Hook(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(hooked: "HookedRules", *tensors: Tensor) -> tuple[Tensor, ...]:
        # A view would forbid in-place operations on the result, and an alias would let them reach the input.
        return tuple(map(torch.clone, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.gradvalve = inputs[0]
        if len(inputs) > 2 and derivatives_are_transformed():  # Only then can a tangent be missing.
            ctx.zeros = [shards.zeros_maker(tensor) for tensor in inputs[1:]]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradvalve(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(ctx.zeros[i]() if t is None else t.clone() for i, t in enumerate(tangents))


_apply_hook = make_apply(Hook)


class PlainHook(torch.autograd.Function):
    """`Hook` in fewer Python calls, for use outside torch.func and forward mode."""

    @staticmethod
    def forward(ctx: Any, hooked: "HookedRules", *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradvalve = hooked
        ctx.set_materialize_grads(False)
        return tuple(map(torch.clone, tensors))

    backward = staticmethod(Hook.backward)


class HookedRules(NodeInfo):
    """The backward pass of one `Hook`. `live` are the slots of its inputs: the tensors that require grad."""

    is_hook = True

    def __init__(
        self, rules: Rules, scale: Any, live: list[int], tree: "_TreeShape | None", slots: int = 0
    ) -> None:
        self.rules, self.scale, self.live, self.tree = rules, scale, live, tree
        self.slots = slots or max(live, default=-1) + 1  # How many there are, live or not.
        self.is_elementwise = tree is None and len(live) == 1
        # One element-wise rule is the usual hook, and a Flow would cost more than its kernel.
        is_usual = scale is None and len(rules) == 1 and is_elementwise_rule(rules[0])
        self._has_shortcut = is_usual and not features.HOOK_SHORTCUT.problem()
        self._shortcut: tuple[int | None, Any] = None, None

    def __call__(self, gradients: Sequence[Any]) -> Iterable[Tensor | None]:
        if bypass.is_on:
            return gradients
        if self._has_shortcut and not (torch.is_grad_enabled() or dispatch_mode_active()):
            task, shortcut = self._shortcut
            if task != (running := running_pass()) and type(None) not in map(type, gradients):
                # It holds for the whole backward pass, in which the steps of a scan share it.
                shortcut = elementwise.bind_one(operation_of(self.rules[0]), gradients)
                self._shortcut = running, shortcut
            if shortcut is not None and (found := shortcut(gradients)):
                count_calls(self.rules[0], 1, found[1], found[2])
                return found[0]
        given = [gradient for gradient in gradients if gradient is not None]
        present = [slot for slot, gradient in zip(self.live, gradients, strict=True) if gradient is not None]
        results = iter(self._run_unscaled(given, present) if given else ())
        return (None if gradient is None else next(results) for gradient in gradients)

    def _run_unscaled(self, given: list[Tensor], present: list[int]) -> list[Tensor]:
        if self.scale is None:
            if any(gradient.dtype is torch.float16 for gradient in given):
                scaling.warn_of_undeclared_float16()
            return self._run(given, present)
        factors = {device: self.scale.value(device) for device in {gradient.device for gradient in given}}
        scaled = [g if g.layout is torch.strided else g.to_dense() for g in shards.summed(given)]
        unscaled = [_unscaled(gradient, factors[gradient.device]) for gradient in scaled]
        triples = zip(scaled, unscaled, self._run(unscaled, present), strict=True)
        rescaled = [self._rescaled(*triple, factors[triple[0].device]) for triple in triples]
        return [storage.in_layout_of(*pair) for pair in zip(given, rescaled, strict=True)]

    def _rescaled(self, scaled: Tensor, unscaled: Tensor, result: Tensor, factor: Tensor) -> Tensor:
        """result · factor, but the original bits where the rules changed nothing or a GradScaler must see an inf."""
        if result is unscaled:
            return scaled
        rescaled = (result * factor.to(result.dtype.to_real())).to(scaled.dtype)
        if torch.is_grad_enabled():  # Equal values may differ in their derivatives.
            return torch.where(scaled.isfinite(), rescaled, scaled) if self.scale.has_scaler else rescaled
        keep = result == unscaled
        return torch.where(keep | ~scaled.isfinite() if self.scale.has_scaler else keep, scaled, rescaled)

    def _run(self, gradients: list[Tensor], present: list[int]) -> list[Tensor]:
        flow, columns = Flow(gradients), Columns(present, self.slots)
        for rule in self.rules:
            if self.tree is not None and type(rule) is Function:
                rule = _FunctionOfTree(rule.function, self.tree, present)
            run_rule(rule, flow, Context(None, columns))
        return flow.results()


def _unscaled(gradient: Tensor, factor: Tensor) -> Tensor:
    wide = gradient.to(working_dtype(gradient.dtype))
    return wide / factor.to(wide.dtype.to_real())


class _TreeShape:
    """The hooked tree without its tensors: its other leaves, each leaf's slot, and a function that rebuilds it."""

    def __init__(self, outline: Any, tensors: list[Tensor]) -> None:
        self.others, self.slots, self.rebuild = outline
        self.zeros = [shards.zeros_maker(tensor) for tensor in tensors]


class _FunctionOfTree(Function):
    """Calls a plain function with the gradients in the shape of the tree that was hooked."""

    def __init__(self, function: Callable[[Any], Any], tree: _TreeShape, present: list[int]) -> None:
        super().__init__(function)
        self._tree, self._present = tree, present

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        tree, gradients = self._tree, dict(zip(self._present, tensors, strict=True))
        # A tensor that is unused, frozen or a repeat gets zeros.
        leaves = [
            other if slot is None else gradients.pop(slot) if slot in gradients else tree.zeros[slot]()
            for other, slot in zip(tree.others, tree.slots, strict=True)
        ]
        # The tree is built twice, since the function may rearrange the containers that it is given.
        results = checked_leaves(self, tree.rebuild(leaves), self.function(tree.rebuild(leaves)))
        # Reversed, so that a repeated tensor gets the result from its first position.
        by_slot = dict(zip(tree.slots[::-1], results[::-1], strict=True))
        return [by_slot[slot] for slot in self._present]
