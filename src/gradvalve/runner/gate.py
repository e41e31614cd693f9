"""The identity whose backward pass runs rules."""

from typing import Any

import torch
from torch import Tensor

from gradvalve import scaling, trees
from gradvalve._torch import features
from gradvalve._torch.operators import applier, is_exporting, is_traced, leave_graph, never_compiled, operator
from gradvalve._torch.tensors import (
    derivatives_are_transformed,
    one_per_sample,
    requires_grad_at_any_level,
    transforms_active,
)
from gradvalve.rules import encoding
from gradvalve.runner.passage import Passage
from gradvalve.runner.resolution import Rules
from gradvalve.runner.users_tree import UsersTree, zeros_maker
from gradvalve.scaling import LossScale


def in_backprop(rules: Rules, tree: Any, scale: LossScale | None) -> Any:
    """A copy of the tree, whose gradients go through the rules together."""
    features.FUNCTIONS.require()
    is_plain = type(tree) is Tensor and tree.requires_grad and not (is_traced(tree) or transforms_active())
    if is_plain and encoding.can_encode(rules):
        for rule in rules:
            rule._check([tree])
        return _apply_gate(Passage(rules, scale, [0], None), tree)[0]
    leaves, rebuild = trees.flatten(tree)
    tensors, slots = _distinct(leaves)
    if not tensors:
        return tree
    if encoding.can_encode(rules):
        if is_traced(tensors):
            outputs = _gate_encoded(tensors, *encoding.encode(rules), *scaling.encode(scale))
        else:
            outputs = gated(tensors, rules, scale, None)
    else:
        others = [leaf if slot is None else None for leaf, slot in zip(leaves, slots, strict=True)]
        gate = gated
        if is_traced(tensors):
            _keep_out_of_the_graph(tensors)
            gate = _gate_outside_graph
        outputs = gate(tensors, rules, scale, (others, slots, rebuild))
    return rebuild(
        [leaf if slot is None else outputs[slot] for leaf, slot in zip(leaves, slots, strict=True)]
    )


def _distinct(leaves: list[Any]) -> tuple[list[Tensor], list[int | None]]:
    """The tensors, and each leaf's place among them: one that is listed twice has one gradient, and counts once."""
    tensors: list[Tensor] = []
    slots: list[int | None] = []
    known: dict[int, int] = {}
    for leaf in leaves:
        slot = None
        if trees.is_differentiable(leaf):
            if torch.compiler.is_dynamo_compiling():  # `id` would tie the graph to these very tensors.
                slot = ([i for i, tensor in enumerate(tensors) if tensor is leaf] + [len(tensors)])[0]
            else:
                slot = known.setdefault(id(leaf), len(tensors))
            if slot == len(tensors):
                tensors.append(leaf)
        slots.append(slot)
    return tensors, slots


def _keep_out_of_the_graph(tensors: list[Tensor]) -> None:
    if is_exporting() or isinstance(tensors[0], torch.fx.Proxy):
        raise RuntimeError(
            "An exported or traced graph cannot hold a Python function or a subclass of Rule, and would "
            "train without it. Use built-in rules here, or remove the hook before exporting."
        )
    leave_graph("A graph cannot hold a Python function in gv.hook: use built-in rules, or fullgraph=False.")


@operator("hook", f"Tensor[] tensors, {encoding.SCHEMA}, {scaling.SCHEMA}", "Tensor[]")
def _gate_encoded(
    tensors: list[Tensor], text: str, numbers: list[float], settings: list[Tensor], *scale: Any
) -> list[Tensor]:
    return gated(tensors, encoding.decode(text, numbers, settings), scaling.decode(*scale), None)


def gated(tensors: list[Tensor], rules: Rules, scale: LossScale | None, outline: Any) -> list[Tensor]:
    live = [slot for slot, tensor in enumerate(tensors) if requires_grad_at_any_level(tensor)]
    members = [tensors[slot] for slot in live]
    for rule in rules:
        rule._check(members)
    if not live or not torch.is_grad_enabled():
        return [tensor.clone() for tensor in tensors]
    if transforms_active():
        members = [one_per_sample(member) for member in members]
    tree = outline and UsersTree(outline, tensors)
    outputs = dict(zip(live, _apply_gate(Passage(rules, scale, live, tree), *members), strict=True))
    return [outputs[slot] if slot in outputs else tensor.clone() for slot, tensor in enumerate(tensors)]


_gate_outside_graph = never_compiled(gated)


class Hook(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(passage: Passage, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A view would forbid in-place operations on the result, and an alias would let them reach the input.
        return tuple([tensor.clone() for tensor in tensors])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.passage = inputs[0]
        if len(inputs) == 2:  # For `branch`: a built-in rule moves no gradient from one element to another.
            ctx.is_elementwise = inputs[0].tree is None
        elif derivatives_are_transformed():  # Only then can a tangent be missing.
            ctx.zeros = [zeros_maker(tensor) for tensor in inputs[1:]]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.passage(gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(
            ctx.zeros[i]() if tangent is None else tangent.clone() for i, tangent in enumerate(tangents)
        )


_apply_gate = applier(Hook)
