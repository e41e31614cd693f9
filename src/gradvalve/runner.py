"""Runs rules for a place: what counts as a rule, and the identity whose backward pass applies them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradvalve import scaling, trees
from gradvalve._torch.operators import applier, is_traced, leave_graph, never_compiled, operator
from gradvalve._torch.tensors import requires_grad_at_any_level
from gradvalve.kernels import elementwise
from gradvalve.kernels.program import moved, working_dtype
from gradvalve.rules import ClipValue, Context, Rule, encoding, shards, storage
from gradvalve.rules.direct import refuse_without_optimizer
from gradvalve.rules.flow import Flow
from gradvalve.rules.functions import Function
from gradvalve.scaling import LossScale

RuleLike = Rule | Callable[[Any], Any] | Sequence["RuleLike"]
Rules = tuple[Rule, ...]


def resolve(given: RuleLike, place: str, *, at_optimizer: bool = False) -> Rules:
    """A rule, a plain function or a list of them, as a flat tuple of rules that `place` can run."""
    if isinstance(given, Rule):
        if not at_optimizer:
            refuse_without_optimizer(given, place)
        return (given,)
    if isinstance(given, (list, tuple)):
        return tuple(rule for item in given for rule in resolve(item, place, at_optimizer=at_optimizer))
    if isinstance(given, type):
        raise TypeError(
            f"{place} was given the class {given.__name__}. Write {given.__name__}(...) to make one."
        )
    if callable(given) and not isinstance(given, torch.nn.Module):
        return (Function(given),)
    raise TypeError(
        f"{place} takes a rule, a function or a list of them, not {type(given).__name__}. "
        "Write, say, gv.ClipValue(1.0) or gv.ClipNorm(1.0)."
    )


def in_backprop(rules: Rules, tree: Any, scale: LossScale | None) -> Any:
    """A copy of the tree, whose gradients go through the rules together."""
    if type(tree) is Tensor and tree.requires_grad and encoding.can_encode(rules) and not is_traced(tree):
        for rule in rules:
            rule._check([tree])
        return _apply_gate(_Passage(rules, scale, [0], None), tree)[0]
    leaves, rebuild = trees.flatten(tree)
    tensors: list[Tensor] = []
    # A tensor that is listed twice has one gradient, and counts once in a norm.
    slots = [_slot(leaf, tensors) if trees.is_differentiable(leaf) else None for leaf in leaves]
    if not tensors:
        return tree
    if encoding.can_encode(rules):
        if is_traced(tensors):
            declared, has_scaler = scale is not None, scale is not None and scale.has_scaler
            factors = [] if scale is None else scale.factors()
            outputs = _gate_encoded(tensors, *encoding.encode(rules), factors, declared, has_scaler)
        else:
            outputs = _gate(tensors, rules, scale, None)
    else:
        others = [leaf if slot is None else None for leaf, slot in zip(leaves, slots, strict=True)]
        gate = _gate
        if is_traced(tensors):
            _keep_out_of_the_graph(tensors)
            gate = _gate_outside_graph
        outputs = gate(tensors, rules, scale, (others, slots, rebuild))
    return rebuild(
        [leaf if slot is None else outputs[slot] for leaf, slot in zip(leaves, slots, strict=True)]
    )


def _slot(leaf: Tensor, tensors: list[Tensor]) -> int:
    for slot, tensor in enumerate(tensors):
        if tensor is leaf:
            return slot
    tensors.append(leaf)
    return len(tensors) - 1


def _keep_out_of_the_graph(tensors: list[Tensor]) -> None:
    if torch.compiler.is_exporting() or isinstance(tensors[0], torch.fx.Proxy):
        raise RuntimeError(
            "An exported or traced graph cannot hold a Python function or a subclass of Rule, and would "
            "train without it. Use built-in rules here, or remove the hook before exporting."
        )
    leave_graph("A graph cannot hold a Python function in gv.hook: use built-in rules, or fullgraph=False.")


class _TracedScale:
    def __init__(self, factors: list[Tensor], has_scaler: bool) -> None:
        self.factors, self.has_scaler = factors, has_scaler

    def value(self) -> Tensor:
        return scaling.product(self.factors)


@operator(
    "hook", f"Tensor[] tensors, {encoding.SCHEMA}, Tensor[] scale, bool declared, bool has_scaler", "Tensor[]"
)
def _gate_encoded(
    tensors: list[Tensor],
    text: str,
    numbers: list[float],
    settings: list[Tensor],
    factors: list[Tensor],
    declared: bool,
    has_scaler: bool,
) -> list[Tensor]:
    scale = _TracedScale(factors, has_scaler) if declared else None
    return _gate(tensors, encoding.decode(text, numbers, settings), scale, None)


def _gate(tensors: list[Tensor], rules: Rules, scale: Any, outline: Any) -> list[Tensor]:
    live = [slot for slot, tensor in enumerate(tensors) if requires_grad_at_any_level(tensor)]
    members = [tensors[slot] for slot in live]
    for rule in rules:
        rule._check(members)
    if not live or not torch.is_grad_enabled():
        return [tensor.clone() for tensor in tensors]
    tree = outline and _UsersTree(outline, tensors)
    gated = dict(zip(live, _apply_gate(_Passage(rules, scale, live, tree), *members), strict=True))
    return [gated[slot] if slot in gated else tensor.clone() for slot, tensor in enumerate(tensors)]


_gate_outside_graph = never_compiled(_gate)


class _UsersTree:
    """The shape of the tree that was hooked, without its tensors."""

    def __init__(
        self, outline: tuple[list[Any], list[int | None], trees.Rebuild], tensors: list[Tensor]
    ) -> None:
        self.others, self.slots, self.rebuild = outline
        self.zeros = [_zeros_maker(tensor) for tensor in tensors]

    def around(self, gradients: dict[int, Tensor]) -> Any:
        """The tree of gradients. A member that is unused, frozen or a repeat has zeros."""
        waiting = dict(gradients)
        return self.rebuild(
            [
                other if slot is None else waiting.pop(slot) if slot in waiting else self.zeros[slot]()
                for other, slot in zip(self.others, self.slots, strict=True)
            ]
        )


class _OnUsersTree(Function):
    def __init__(self, function: Callable[[Any], Any], tree: _UsersTree, present: list[int]) -> None:
        super().__init__(function)
        self._tree, self._present = tree, present

    def apply(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        given = self._tree.around(dict(zip(self._present, tensors, strict=True)))
        # The function may rearrange the containers that it is given.
        leaves, rebuild = trees.flatten(given)
        results = self._matched(rebuild(leaves), self.function(given))
        return [results[self._tree.slots.index(slot)] for slot in self._present]


class _Passage:
    """What happens to the gradients of one hooked tree."""

    def __init__(self, rules: Rules, scale: Any, live: list[int], tree: _UsersTree | None) -> None:
        self.rules, self.scale, self.live, self.tree = rules, scale, live, tree

    def __call__(self, gradients: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
        if self.scale is None and len(gradients) == len(self.rules) == 1:
            clipped = _clipped_at_once(self.rules[0], gradients[0])
            if clipped is not None:
                return iter((clipped,))
        given = [gradient for gradient in gradients if gradient is not None]
        present = [slot for slot, gradient in zip(self.live, gradients, strict=True) if gradient is not None]
        results = iter(self._true_gradients(given, present) if given else ())
        return (None if gradient is None else next(results) for gradient in gradients)

    def _true_gradients(self, given: list[Tensor], present: list[int]) -> list[Tensor]:
        if self.scale is None:
            if any(gradient.dtype is torch.float16 for gradient in given):
                scaling.warn_of_undeclared_float16()
            return self._run(given, present)
        factor = self.scale.value()
        scaled = [shards.whole_along(g, ()) if g.layout is torch.strided else g.to_dense() for g in given]
        true = [_unscaled(gradient, factor) for gradient in scaled]
        triples = zip(scaled, true, self._run(true, present), strict=True)
        rescaled = [self._rescaled(*triple, factor) for triple in triples]
        return [storage.in_layout_of(*pair) for pair in zip(given, rescaled, strict=True)]

    def _rescaled(self, scaled: Tensor, true: Tensor, result: Tensor, factor: Tensor) -> Tensor:
        rescaled = (result * moved(factor, result.device, result.dtype.to_real())).to(scaled.dtype)
        if torch.is_grad_enabled():  # Equal values may differ in their derivatives.
            return torch.where(scaled.isfinite(), rescaled, scaled) if self.scale.has_scaler else rescaled
        keep = result == true
        return torch.where(keep | ~scaled.isfinite() if self.scale.has_scaler else keep, scaled, rescaled)

    def _run(self, gradients: list[Tensor], present: list[int]) -> list[Tensor]:
        flow, context = Flow(gradients), Context()
        for rule in self.rules:
            if self.tree is not None and type(rule) is Function:
                rule = _OnUsersTree(rule.function, self.tree, present)
            rule._run(flow, context)
        return flow.results()


def _clipped_at_once(rule: Rule, gradient: Tensor | None) -> Tensor | None:
    """One tensor and one ClipValue is the usual hook, and a flow would cost more than its clamp."""
    if type(rule) is not ClipValue or type(rule.limit) is not float or gradient is None:
        return None
    if (outcome := elementwise.clamp(gradient, -rule.limit, rule.limit)) is None:
        return None
    if rule._tally is not None:
        rule._tally.add(1, outcome[1], outcome[2])
    return outcome[0]


def _unscaled(gradient: Tensor, factor: Tensor) -> Tensor:
    wide = gradient.to(working_dtype(gradient.dtype))
    return wide / moved(factor, wide.device, wide.dtype.to_real())


def _zeros_maker(tensor: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return lambda: torch.zeros(shape, dtype=dtype, device=device)


class Hook(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(passage: _Passage, *tensors: Tensor) -> tuple[Tensor, ...]:
        # A view would forbid in-place operations on the result, and an alias would let them reach the input.
        return tuple([tensor.clone() for tensor in tensors])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.passage = inputs[0]
        if len(inputs) > 2:  # Only then can a tangent be missing.
            ctx.zeros = [_zeros_maker(tensor) for tensor in inputs[1:]]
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
