"""A direction as one operator, so that tracers neither unroll it over time nor miss the C++ kernel.

Built-in rules are among its arguments, where an exported graph keeps them. Python functions and the recorder
are looked up by a token when the backward pass runs.

Exported programs call an operator by its schema, which therefore never changes. So a call with `reset` goes to a
second pair of operators, with that as one more argument and the same kernels.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve._torch import features
from gradvalve._torch.dynamo import is_exporting
from gradvalve._torch.operators import VERSION, below_autograd, opaque_operator
from gradvalve._torch.steps import is_tracing_a_step
from gradvalve._torch.tensors import has_values, is_jit_tracing
from gradvalve.engine import scaling, tracing
from gradvalve.engine.backprop import hook_tensors
from gradvalve.engine.rule import Rules, can_be_traced, is_elementwise_rule, operation_of
from gradvalve.engine.scaling import LossScale
from gradvalve.kernels.recurrent import Gradients, Operands, Scan, Wanted, saved_width, split
from gradvalve.masks.call import AtenCall, UnsupportedError, mask_rule
from gradvalve.masks.usage import Used, either, is_number, keep
from gradvalve.nn.direction import Direction, FusedDirection, among_operands, fast_kernel
from gradvalve.nn.options import RuleOptions
from gradvalve.nn.step_masks import operand_masks

_SCHEMA = (
    f"str cell, SymInt steps, Tensor? batch_sizes, bool reverse, {tracing.SCHEMA}, int gate_rules, "
    f"Tensor? token, int row, {scaling.SCHEMA}, int version"
)
_BY_TOKEN = -1


class _Encoded(NamedTuple):
    """The arguments of `_SCHEMA`, and `reset` if the operator has it."""

    cell: str
    steps: int
    batch_sizes: Tensor | None
    reverse: bool
    text: str
    numbers: list[float]
    settings: list[Tensor]
    gate_rules: int  # how many of the encoded rules are the gates', or _BY_TOKEN
    token: Tensor | None
    row: int
    factors: list[Tensor]
    declared: bool
    has_scaler: bool
    version: int
    reset: Tensor | None = None

    @property
    def scan(self) -> Scan:
        return Scan(self.cell, self.steps, self.batch_sizes, self.reverse, self.reset)

    def direction(self, kind: type[Direction] = Direction) -> Direction:
        scale = scaling.decode(self.factors, self.declared, self.has_scaler)
        if self.token is not None and has_values(self.token):
            options = RuleOptions.named_by(self.token)
            return kind(self.scan, options.gate_rules, options.state_rules, scale, options.recorder, self.row)
        rules = tracing.decode(self.text, self.numbers, self.settings)
        return kind(self.scan, rules[: self.gate_rules], rules[self.gate_rules :], scale, None, self.row)


def run_as_operator(
    scan: Scan, operands: Operands, options: RuleOptions, row: int, scale: LossScale | None
) -> list[Tensor]:
    """Dynamo traces this, so it uses only simple Python."""
    rules = [*options.gate_rules, *options.state_rules]
    encodable = can_be_traced(rules)
    by_token = not encodable or options.recorder is not None
    if is_jit_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot hold a recurrent layer's rules, peepholes or reset. Use torch.export."
        )
    if by_token and is_exporting():
        raise RuntimeError(
            "An exported recurrent layer cannot record, nor hold a Python function or a subclass of "
            "Rule. Use built-in rules and record=False."
        )
    encoded = tracing.encode(rules if encodable else [])
    gate_rules = len(options.gate_rules) if encodable else _BY_TOKEN
    token = (options.token, row) if by_token else (None, 0)
    loop = scan.cell, scan.steps, scan.batch_sizes, scan.reverse
    arguments = *loop, *encoded, gate_rules, *token, *scaling.encode(scale), VERSION
    if scan.reset is None:
        return _PLAIN.forward(list(operands), False, *arguments)[:-2]
    return _WITH_RESET.forward(list(operands), False, *arguments, scan.reset)[:-2]


def _operators_for(arguments: tuple[Any, ...]) -> "_Operators":
    return _PLAIN if _Encoded(*arguments).reset is None else _WITH_RESET


def _forward_fake(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    """The output, the last state, the saved rows, and whether those were filled."""
    features.TRACING.require()
    input, state, weights = split(operands)
    return [
        input.new_empty(input.shape[0], state[0].shape[1]),
        *(part.new_empty(part.shape) for part in state),
        input.new_empty(input.shape[0] if save else 0, saved_width(arguments[0], weights)),
        torch.zeros((), dtype=torch.bool, device="cpu"),
    ]


def _forward_kernel(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    direction = Direction(_Encoded(*arguments).scan)
    if fast_kernel(operands):
        results, saved = direction.native(operands, save)
        if saved is not None:
            return [*results, saved, torch.ones((), dtype=torch.bool, device="cpu")]
    else:
        with torch.no_grad():
            results = [result.contiguous() for result in direction.reference(operands)]
    return results + _forward_fake(operands, save, *arguments)[-2:]


class _ThroughOperators(Direction):
    """Runs its two passes as operators, where a tracer sees them."""

    arguments: tuple[Any, ...]
    extras: list[Tensor]  # The last two results of the forward operator.

    def native(self, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
        save = _Encoded(*self.arguments).gate_rules != _BY_TOKEN and self.can_fuse()
        forward = _operators_for(self.arguments).forward
        with below_autograd():
            *results, saved, self.filled = forward(list(operands), save, *self.arguments)
        self.extras = [saved, self.filled]
        return results, saved

    def backward(self, operands: Operands, saved: Any, arriving: Gradients, wanted: Wanted) -> Gradients:
        if has_values(saved):
            return super().backward(operands, saved if self.filled else None, arriving, wanted)
        backward = _operators_for(self.arguments).backward
        found = backward(operands, list(wanted), saved, self.filled, list(arriving), *self.arguments)
        return among_operands(found, wanted)


def _forward_with_autograd(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    if is_tracing_a_step() and (encoded := _Encoded(*arguments)).steps == 1 and encoded.token is None:
        # A cell in a compiled scan, which can take its weights' gradients out of the loop if it sees the products.
        return _forward_transformed(operands, save, *arguments)
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)):
        with below_autograd():
            return _operators_for(arguments).forward(operands, save, *arguments)
    direction: Any = _Encoded(*arguments).direction(_ThroughOperators)
    direction.arguments = arguments
    # The extras leave the direction, which would keep the saved rows after the backward pass has freed them.
    return [*FusedDirection.apply(direction, *operands), *vars(direction).pop("extras")]


def _forward_transformed(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    encoded = _Encoded(*arguments)
    if encoded.token is not None:
        raise RuntimeError(
            "Under torch.compile and torch.func together, a recurrent layer cannot record, nor run a Python "
            "function or a subclass of Rule. Use built-in rules and record=False, or do not compile."
        )
    results = encoded.direction().reference(operands, _already_decoded)
    return results + _forward_fake(operands, False, *arguments)[-2:]


def _already_decoded(rules: Rules, tree: Any, scale: Any) -> Any:
    """`hook_tree` for rules that have crossed an operator, and must not be encoded again."""
    if isinstance(tree, Tensor):
        return hook_tensors([tree], rules, scale)[0]
    return tuple(hook_tensors(list(tree), rules, scale))


def _backward_fake(operands: Operands, wanted: Wanted, *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, want in zip(operands, wanted, strict=True) if want]


def _backward_kernel(
    operands: Operands, wanted: Wanted, saved: Tensor, filled: Tensor, arriving: Gradients, *arguments: Any
) -> list[Tensor]:
    direction = _Encoded(*arguments).direction()
    with torch.no_grad():
        found = direction.backward(operands, saved if filled else None, arriving, wanted)
    pairs = itertools.compress(zip(operands, found, strict=True), wanted)
    return [x.new_zeros(x.shape) if gradient is None else gradient.contiguous() for x, gradient in pairs]


def _backward_masks(call: AtenCall) -> list[Used]:
    """The mask of each operand's gradient. A rule that may turn a zero into something else ends the masks."""
    encoded = _Encoded(*call.args[call.signature.names.index("cell") :])
    if encoded.gate_rules == _BY_TOKEN or not (direction := encoded.direction()).can_fuse():
        raise UnsupportedError
    masks = operand_masks(encoded.scan, call["operands"], [call.term(x) for x in call["arriving"]])
    for op in (operation_of(rule) for rule in direction.rules if is_elementwise_rule(rule)):
        bounds: Any = op.scalars
        for moves_zero in (bounds[0] > 0, bounds[1] < 0) if op.name == "clamp" else ():
            if isinstance(moves_zero, Tensor):
                masks = [either(used, moves_zero) for used in masks]
            elif moves_zero:
                raise UnsupportedError
    return masks


def _clear_unused_steps(call: AtenCall) -> dict[str, Any]:
    rows, states, *_ = _backward_masks(call)
    if rows is None:
        return {}
    input, state, weights = split(call["operands"])
    saved = call["saved"] if is_number(call["saved"].shape[0], 0) else keep(call["saved"], rows)
    return {"operands": [keep(input, rows), *(keep(x, states) for x in state), *weights], "saved": saved}


@mask_rule(
    "gradvalve::recurrent_backward gradvalve::recurrent_with_reset_backward", clear=_clear_unused_steps
)
def _wanted_masks(call: AtenCall) -> list[Used]:
    return list(itertools.compress(_backward_masks(call), call["wanted"]))


class _Operators:
    """`gradvalve::name` and `gradvalve::name_backward`, whose last arguments are those of `schema`."""

    def __init__(self, name: str, schema: str) -> None:
        self.forward = opaque_operator(
            name,
            f"(Tensor?[] operands, bool save, {schema}) -> Tensor[]",
            _forward_kernel,
            _forward_fake,
            (_forward_with_autograd, _forward_transformed),
        )
        self.backward = opaque_operator(
            f"{name}_backward",
            "(Tensor?[] operands, bool[] wanted, Tensor saved, Tensor filled, Tensor?[] arriving, "
            f"{schema}) -> Tensor[]",
            _backward_kernel,
            _backward_fake,
        )


_PLAIN = _Operators("recurrent", _SCHEMA)
_WITH_RESET = _Operators("recurrent_with_reset", f"{_SCHEMA}, Tensor reset")
