"""The recurrent cells and their time loop, differentiated by autograd to any order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from gradvalve._torch.operators import make_apply
from gradvalve.kernels.recurrent import Scan, State, Weights, live_rows, restarts_by_step

# Identities whose backward applies the rules. They are told the timestep first.
GateHook = Callable[[int, Tensor], Tensor]
StateHook = Callable[[int, State], State]
_Hook = Callable[[Tensor], Tensor] | None


def forward(
    scan: Scan,
    input: Tensor,
    state: State,
    weights: Weights,
    gate_hook: GateHook | None = None,
    state_hook: StateHook | None = None,
) -> tuple[Tensor, State]:
    """The output for every row of `input`, and each sequence's last state."""
    batch = state[0].shape[0]
    sizes = live_rows(scan, input.shape[0], batch)
    projections = linear(input, weights.ih, weights.bias_ih).split(sizes)
    if state_hook:
        # Adding this zero makes every part of the initial state require grad, so that the first step's rule sees
        # the gradients of all of them, whichever the caller asks for.
        anchor = sum(tensor[:0].sum() for tensor in (input, *state, *weights) if tensor is not None)
        state = tuple(part + anchor for part in state)
    cell = {"LSTM": _lstm, "GRU": _gru, "RNN_TANH": _tanh, "RNN_RELU": _relu}[scan.cell]
    outputs, restarts = [], restarts_by_step(scan, sizes)
    for time in range(scan.steps)[:: -1 if scan.reverse else 1]:
        rows = sizes[time]
        live = state if rows == batch else tuple(part[:rows] for part in state)
        if restarts is not None:
            live = tuple(torch.where(restarts[time], 0, part) for part in live)
        if state_hook:
            live = state_hook(time, live)
        from_state = linear(live[0], weights.hh, weights.bias_hh)
        hook = partial(gate_hook, time) if gate_hook else None
        live = cell(projections[time], from_state, live, weights, hook)
        outputs.append(live[0])
        if rows < batch:
            live = tuple(torch.cat([new, old[rows:]]) for new, old in zip(live, state, strict=True))
        state = live
    return torch.cat(outputs[::-1] if scan.reverse else outputs), state


def _lstm(from_input: Tensor, from_state: Tensor, state: State, weights: Weights, hook: _Hook) -> State:
    def new_c(i: Tensor, f: Tensor, z: Tensor) -> Tensor:
        return f.sigmoid() * state[1] + i.sigmoid() * z.tanh()

    gates = from_input + from_state
    if weights.peephole is None:
        i, f, z, o = (hook(gates) if hook else gates).chunk(4, -1)
        c = new_c(i, f, z)
    else:
        i, f, z, o = gates.chunk(4, -1)
        peep_i, peep_f, peep_o = weights.peephole.unbind()
        i, f = i + peep_i * state[1], f + peep_f * state[1]
        c = new_c(i, f, z)
        if hook:
            i, f, z, o = hook(torch.cat([i, f, z, o + _before_hook(peep_o, c)], -1)).chunk(4, -1)
            c = new_c(i, f, z)
            o = o + _after_hook(peep_o, c)
        else:
            o = o + peep_o * c
    h = o.sigmoid() * c.tanh()
    return (h if weights.hr is None else linear(h, weights.hr)), c


def _gru(from_input: Tensor, from_state: Tensor, state: State, weights: Weights, hook: _Hook) -> State:
    input_r, input_z, n = from_input.chunk(3, -1)
    state_r, state_z, state_n = from_state.chunk(3, -1)
    r, z = input_r + state_r, input_z + state_z
    if hook:
        r, z, n = hook(torch.cat([r, z, n + _before_hook(state_n, r.sigmoid())], -1)).chunk(3, -1)
        n = n + _after_hook(state_n, r.sigmoid())
    else:
        n = n + state_n * r.sigmoid()
    return (torch.lerp(n.tanh(), state[0], z.sigmoid()),)


def _tanh(from_input: Tensor, from_state: Tensor, state: State, weights: Weights, hook: _Hook) -> State:
    total = from_input + from_state
    return ((hook(total) if hook else total).tanh(),)


def _relu(from_input: Tensor, from_state: Tensor, state: State, weights: Weights, hook: _Hook) -> State:
    total = from_input + from_state
    return ((hook(total) if hook else total).relu(),)


def _before_hook(outer: Tensor, inner: Tensor) -> Tensor:
    """Adds up with `_after_hook` to outer · inner, where `inner` is computed from the same step's other gates.

    The rule runs once, on all the gates' unclipped derivatives. So `inner` must get its gradient from before the rule,
    and `outer` from after it. The second term is zero with a zero gradient, and keeps higher derivatives exact.
    """
    return outer * inner.detach() + _finite_gradient((outer - outer.detach()) * (inner - inner.detach()))


def _after_hook(outer: Tensor, inner: Tensor) -> Tensor:
    return outer.detach() * (inner - inner.detach())


class _FiniteGradient(torch.autograd.Function):
    """An identity for a product of two zeros, whose gradient would be NaN where an infinite one arrives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(zeros: Tensor) -> Tensor:
        return zeros.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0, 0, 0)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.clone()


_finite_gradient = make_apply(_FiniteGradient)
