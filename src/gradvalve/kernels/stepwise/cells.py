"""One timestep of each cell, forward. Each returns the new state, and a row of `saved` (table.py) in pieces.

Nothing is written in place, since selective checkpointing may keep the result of any operation.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gradvalve._torch import operators
from gradvalve.kernels.recurrent import State, Weights

# Takes the input's term of the gates, which includes both biases, or in a GRU only its own.
Step = Callable[[Tensor, State, Weights], tuple[State, tuple[Tensor, ...]]]


def step_of(cell: str, weights: Weights) -> Step:
    if cell == "LSTM" and weights.peephole is not None:
        return _peephole_lstm
    if cell in ("LSTM", "GRU") and operators.has_fused_cells(weights.hh.device):
        return _fused_lstm if cell == "LSTM" else _fused_gru
    return {"LSTM": _lstm, "GRU": _gru, "RNN_TANH": _tanh, "RNN_RELU": _relu}[cell]


def _lstm(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    gates = torch.addmm(from_input, state[0], weights.hh.T)
    (i, f, _, o), z = gates.sigmoid().chunk(4, 1), gates.chunk(4, 1)[2].tanh()
    c = torch.addcmul(f * state[1], i, z)
    return (_projected(o * c.tanh(), weights), c), (i, f, z, o, *state[::-1])


def _fused_lstm(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    h, c, gates = operators.fused_lstm_cell(from_input, state[0] @ weights.hh.T, state[1])
    return (_projected(h, weights), c), (gates, *state[::-1])


def _peephole_lstm(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    assert weights.peephole is not None
    gates = torch.addmm(from_input, state[0], weights.hh.T).unflatten(1, (4, -1))
    i, f = torch.addcmul(gates[:, :2], weights.peephole[:2], state[1][:, None]).sigmoid().unbind(1)
    c = torch.addcmul(f * state[1], i, z := gates[:, 2].tanh())
    o = torch.addcmul(gates[:, 3], weights.peephole[2], c).sigmoid()
    return (_projected(o * c.tanh(), weights), c), (i, f, z, o, *state[::-1])


def _projected(h: Tensor, weights: Weights) -> Tensor:
    return h if weights.hr is None else h @ weights.hr.T


def _gru(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    from_state = _from_state(state[0], weights)
    r, z, _ = (from_input + from_state).sigmoid().chunk(3, 1)
    state_n = from_state.chunk(3, 1)[2]
    n = torch.addcmul(from_input.chunk(3, 1)[2], r, state_n).tanh()
    return (torch.lerp(n, state[0], z),), (r, z, n, state_n, state[0])


def _fused_gru(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    h, kept = operators.fused_gru_cell(from_input, _from_state(state[0], weights), state[0])
    hidden = h.shape[1]
    return (h,), (kept[:, : 3 * hidden], kept[:, 4 * hidden :], state[0])


def _from_state(h: Tensor, weights: Weights) -> Tensor:
    return torch.nn.functional.linear(h, weights.hh, weights.bias_hh)


def _tanh(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    h = torch.addmm(from_input, state[0], weights.hh.T).tanh()
    return (h,), (h, state[0])


def _relu(from_input: Tensor, state: State, weights: Weights) -> tuple[State, tuple[Tensor, ...]]:
    h = torch.addmm(from_input, state[0], weights.hh.T).relu()
    return (h,), (h, state[0])
