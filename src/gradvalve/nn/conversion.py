"""Turns the recurrent layers of an existing model into gradvalve's."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from gradvalve.engine.rule import RuleLike
from gradvalve.nn.base import WithRules
from gradvalve.nn.cells import GRUCell, LSTMCell, RNNCell
from gradvalve.nn.layers import GRU, LSTM, RNN
from gradvalve.nn.options import RuleOptions

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS = {getattr(torch.nn, ours.__name__): ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)}


def convert(model: Model, *, gate_grad: RuleLike | None = None, state_grad: RuleLike | None = None) -> Model:
    """Turns every recurrent layer and cell of `model` into gradvalve's, in place, and returns `model`.

    Each stays the same object, with its parameters, hooks and parametrizations, so an existing optimizer
    goes on working. One that is already gradvalve's takes the rules that are given and keeps the others.

    >>> model = torch.nn.ModuleDict({"encoder": torch.nn.LSTM(3, 8)})
    >>> gv.nn.convert(model, gate_grad=gv.ClipValue(10))["encoder"]
    LSTM(3, 8, gate_grad=ClipValue(10.0))
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"convert takes a module, not {type(model).__name__}. Write gv.nn.convert(model, ...)."
        )
    options: dict[str, Any] = {"gate_grad": gate_grad, "state_grad": state_grad}
    given = {name: rule for name, rule in options.items() if rule is not None}
    RuleOptions(**given)
    # Whatever can fail comes first, so that a model is never left half converted.
    found = [
        (module, _new_class(name, module)) for name, module in model.named_modules() if _is_recurrent(module)
    ]
    if not found:
        warnings.warn(
            f"convert found no recurrent layer or cell in this {type(model).__name__}.", stacklevel=2
        )
    for module, new_class in found:
        kept = module._rule_options.given if isinstance(module, WithRules) else {}
        module.__class__ = new_class
        module._set_options(RuleOptions(**(kept | given)))
    return model


def _is_recurrent(module: torch.nn.Module) -> bool:
    scripted = "ScriptModule" in type(module).__name__ and getattr(module, "original_name", None)
    return isinstance(module, tuple(_OURS)) or any(scripted == theirs.__name__ for theirs in _OURS)


def _new_class(name: str, module: torch.nn.Module) -> type:
    if isinstance(module, WithRules):
        return type(module)
    theirs = parametrize.type_before_parametrizations(module)
    if theirs not in _OURS or "forward" in vars(module):
        raise TypeError(
            f"convert cannot tell what {name or 'the model'}, a {theirs.__name__}, does in its forward, and has "
            "changed nothing. Derive that class from the gv.nn layer in place of torch.nn's; convert before "
            "scripting, sharding or wrapping a layer."
        )
    if theirs is type(module):
        return _OURS[theirs]
    # A parametrized module has a class of its own, whose properties compute the weights.
    return type(type(module).__name__, (_OURS[theirs],), dict(vars(type(module))))
