"""A direction as one operator, so that tracers neither unroll it over time nor miss it.

Built-in rules travel in its arguments, where an exported graph keeps them. Python functions and the recorder
are looked up by a token when the backward pass runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradvalve import runner, scaling
from gradvalve._torch import features
from gradvalve._torch.operators import VERSION, is_exporting, opaque_operator
from gradvalve._torch.recurrent import below_autograd
from gradvalve._torch.tensors import has_values, is_jit_tracing
from gradvalve.kernels.cpu import recurrent as cpu
from gradvalve.kernels.recurrent import Scan
from gradvalve.nn.direction import Direction, Gradients, OneNode, Operands, has_native_kernel, split
from gradvalve.nn.valves import Valves
from gradvalve.rules import encoding
from gradvalve.scaling import LossScale

_SCHEMA = (
    f"str cell, SymInt steps, Tensor? batch_sizes, bool reverse, {encoding.SCHEMA}, int gate_rules, "
    f"Tensor? token, int row, {scaling.SCHEMA}, int version"
)
_BY_TOKEN = -1


class _Encoded(NamedTuple):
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

    @property
    def scan(self) -> Scan:
        return Scan(*self[:4])

    def without_token(self) -> Direction:
        rules = encoding.decode(self.text, self.numbers, self.settings)
        scale = scaling.decode(self.factors, self.declared, self.has_scaler)
        return Direction(self.scan, rules[: self.gate_rules], rules[self.gate_rules :], scale, None, self.row)

    def direction(self) -> Direction:
        direction = self.without_token()
        if self.token is None:
            return direction
        valves = Valves.named_by(self.token)
        return direction._replace(
            gate_rules=valves.gate_rules, state_rules=valves.state_rules, recorder=valves.recorder
        )


def run(scan: Scan, operands: Operands, valves: Valves, row: int, scale: LossScale | None) -> list[Tensor]:
    """Dynamo traces this, so it stays plain."""
    rules = [*valves.gate_rules, *valves.state_rules]
    encodable = encoding.can_encode(rules)
    by_token = not encodable or valves.recorder is not None
    if is_jit_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot hold a recurrent layer's rules or peepholes. Use torch.export."
        )
    if by_token and is_exporting():
        raise RuntimeError(
            "An exported recurrent layer cannot record, nor hold a Python function or a subclass of "
            "Rule. Use built-in rules and record=False."
        )
    text, numbers, settings = encoding.encode(rules if encodable else [])
    results = _forward(
        list(operands),
        False,
        scan.cell,
        scan.steps,
        scan.batch_sizes,
        scan.reverse,
        text,
        numbers,
        settings,
        len(valves.gate_rules) if encodable else _BY_TOKEN,
        valves.token if by_token else None,
        row if by_token else 0,
        *scaling.encode(scale),
        VERSION,
    )
    return results[:-2]


def _forward_shapes(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    """The output, the last state, the saved rows, and whether those were filled."""
    features.TRACING.require()
    input, state, weights = split(operands)
    return [
        input.new_empty(input.shape[0], state[0].shape[1]),
        *(part.new_empty(part.shape) for part in state),
        input.new_empty(input.shape[0] if save else 0, cpu.saved_width(arguments[0], weights)),
        torch.zeros((), dtype=torch.bool, device="cpu"),
    ]


def _forward_now(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    direction = Direction(_Encoded(*arguments).scan)
    if has_native_kernel(operands):
        results, saved = direction.native(operands, save)
        if saved is not None:
            return [*results, saved, torch.ones((), dtype=torch.bool, device="cpu")]
    else:
        with torch.no_grad():
            results = [result.contiguous() for result in direction.reference(operands)]
    return results + _forward_shapes(operands, save, *arguments)[-2:]


def _forward_with_autograd(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)):
        with below_autograd():
            return _forward(operands, save, *arguments)
    encoded = _Encoded(*arguments)
    save = operands[0].is_cpu and encoded.gate_rules != _BY_TOKEN and encoded.without_token().can_fuse()
    extras: list[Tensor] = []

    def forward(operands: Operands, _: bool) -> tuple[list[Tensor], Tensor]:
        with below_autograd():
            *results, saved, filled = _forward(list(operands), save, *arguments)
        extras.extend([saved, filled])
        return results, saved

    def backward(operands: Operands, saved: Tensor, arriving: Gradients, wanted: Sequence[bool]) -> Gradients:
        if has_values(saved):
            return encoded.direction().backward(operands, saved if filled else None, arriving, wanted)
        found = iter(_backward(operands, list(wanted), saved, filled, list(arriving), *arguments))
        return [next(found) if want else None for want in wanted]

    results = OneNode.apply(forward, backward, *operands)
    saved, filled = extras
    return [*results, saved, filled]


def _forward_transformed(operands: Operands, save: bool, *arguments: Any) -> list[Tensor]:
    encoded = _Encoded(*arguments)
    if encoded.token is not None:
        raise RuntimeError(
            "Under torch.compile and torch.func together, a recurrent layer cannot record, nor run a Python "
            "function or a subclass of Rule. Use built-in rules and record=False, or do not compile."
        )
    results = encoded.without_token().reference(operands, _already_decoded)
    return results + _forward_shapes(operands, False, *arguments)[-2:]


def _already_decoded(rules: runner.Rules, tree: Any, scale: Any) -> Any:
    """`in_backprop` for rules that have crossed an operator, and must not be encoded again."""
    if isinstance(tree, Tensor):
        return runner.gated([tree], rules, scale, None)[0]
    return tuple(runner.gated(list(tree), rules, scale, None))


def _backward_shapes(operands: Operands, wanted: list[bool], *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, want in zip(operands, wanted, strict=True) if want]


def _backward_now(
    operands: Operands,
    wanted: list[bool],
    saved: Tensor,
    filled: Tensor,
    arriving: Gradients,
    *arguments: Any,
) -> list[Tensor]:
    with torch.no_grad():
        found = (
            _Encoded(*arguments).direction().backward(operands, saved if filled else None, arriving, wanted)
        )
    return [
        x.new_zeros(x.shape) if gradient is None else gradient.contiguous()
        for x, gradient, want in zip(operands, found, wanted, strict=True)
        if want
    ]


_forward = opaque_operator(
    "recurrent",
    f"(Tensor?[] operands, bool save, {_SCHEMA}) -> Tensor[]",
    _forward_now,
    _forward_shapes,
    (_forward_with_autograd, _forward_transformed),
)
_backward = opaque_operator(
    "recurrent_backward",
    f"(Tensor?[] operands, bool[] wanted, Tensor saved, Tensor filled, Tensor?[] arriving, {_SCHEMA}) -> Tensor[]",
    _backward_now,
    _backward_shapes,
)
