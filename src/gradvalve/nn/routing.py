"""Chooses how one direction runs."""

import torch
from torch import Tensor

from gradvalve import scaling
from gradvalve._torch.operators import is_traced
from gradvalve._torch.tensors import derivatives_are_transformed, dispatch_mode_active, transforms_active
from gradvalve.kernels.recurrent import Scan, State, Weights
from gradvalve.nn import operators
from gradvalve.nn.base import widened
from gradvalve.nn.direction import Direction, OneNode, has_native_kernel
from gradvalve.nn.valves import Valves


def run(
    scan: Scan, input: Tensor, state: State, weights: Weights, valves: Valves, row: int = 0
) -> list[Tensor]:
    """The output and the last state, in float32 or wider. `row` is the direction's place in `h_n`."""
    operands = [widened(tensor) for tensor in (input, *state, *weights)]
    scale = scaling.declared()
    if is_traced(input):
        return operators.run(scan, operands, valves, row, scale)
    direction = Direction(scan, valves.gate_rules, valves.state_rules, scale, valves.recorder, row)
    if valves.recorder is not None and transforms_active():
        raise RuntimeError("A recurrent layer cannot record under torch.func. Set its record to False.")
    if derivatives_are_transformed() or not has_native_kernel(operands):
        return direction.reference(operands)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
    if training and not direction.can_fuse():
        return direction.reference(operands)
    if dispatch_mode_active():
        # Not the reference: a checkpoint that is replayed under a mode must save what it saved before.
        return operators.run(scan, operands, valves, row, scale)
    if not training:
        return direction.native(operands, False)[0]
    for rule in (*valves.gate_rules, *valves.state_rules):
        rule._check([])
    return list(OneNode.apply(direction.native, direction.backward, *operands))
