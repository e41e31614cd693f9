"""`rule(tree)`: a rule applied to tensors in hand."""

from typing import Any

from torch import Tensor

from gradvalve._torch.operators import is_traced, never_compiled, operator
from gradvalve.rules import encoding
from gradvalve.rules.context import Context
from gradvalve.rules.flow import Flow


def apply(rule: Any, tensors: list[Tensor]) -> list[Tensor]:
    refuse_without_optimizer(rule, "rule(tree)")
    if not is_traced(tensors):
        return _apply(rule, tensors)
    if encoding.can_encode([rule]):
        return _apply_encoded(tensors, *encoding.encode([rule]))
    return _apply_outside_graph(rule, tensors)


def refuse_without_optimizer(rule: Any, place: str) -> None:
    if rule.needs_weights or rule.keeps_history:
        need = "needs the weights" if rule.needs_weights else "keeps a history from step to step"
        name = type(rule).__name__
        raise ValueError(
            f"{name} {need}, which only an optimizer has, so {place} cannot take it. "
            f"Write gv.attach(optimizer, grads={name}(...)), or put it in gv.optim.Chain."
        )


def _apply(rule: Any, tensors: list[Tensor]) -> list[Tensor]:
    rule._check(tensors)
    flow = Flow(tensors)
    rule._run(flow, Context())
    pairs = zip(tensors, flow.results(), strict=True)
    return [result.clone() if result is tensor else result for tensor, result in pairs]


_apply_outside_graph = never_compiled(_apply)


@operator("apply_rule", f"Tensor[] tensors, {encoding.SCHEMA}", "Tensor[]")
def _apply_encoded(
    tensors: list[Tensor], text: str, numbers: list[float], settings: list[Tensor]
) -> list[Tensor]:
    (rule,) = encoding.decode(text, numbers, settings)
    return _apply(rule, tensors)
