"""LSTMCell, GRUCell and RNNCell: one timestep of the layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.amp import autocast_is_on
from gradvalve.engine.rule import RuleLike
from gradvalve.kernels.recurrent import Scan, Weights
from gradvalve.kernels.table import CELLS
from gradvalve.nn.base import WithRules, agree, initial_state, mismatch, new_peepholes, refuse_shards
from gradvalve.nn.options import RuleOptions, check_flag


class _Cell(WithRules, torch.nn.RNNCellBase):
    def __init__(
        self,
        *args: Any,
        gate_grad: RuleLike | None = None,
        state_grad: RuleLike | None = None,
        device: Any = None,
        **kwargs: Any,
    ) -> None:
        options = RuleOptions(gate_grad, state_grad)
        # `skip_init` looks for `device` in the signature, but it may also come by position.
        kwargs |= {} if device is None else {"device": device}
        super().__init__(*args, **kwargs)
        self._set_options(options)

    def _mode(self) -> str | None:
        raise NotImplementedError

    def _weights_in_use(self) -> Iterator[Tensor | None]:
        yield from (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Takes and returns what the torch.nn cell of the same name does."""
        if self._is_plain():
            return super().forward(input, hx)
        if self._suits_pytorch(input) and not autocast_is_on(input) and self._is_inference(input, hx):
            return super().forward(input, hx)
        mode = self._mode()
        peephole: Any = self.weight_peephole if self.peephole else None
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, None, peephole)
        refuse_shards(input, weights)
        shapes = [(*input.shape[:-1], self.hidden_size)] * (CELLS[mode].state_parts if mode else 1)
        state = initial_state(input, hx, shapes)
        fits = input.dim() in (1, 2) and input.shape[-1] == self.input_size
        if mode is None or state is None or not fits or not agree(weights.ih, (input, *state)):
            super().forward(input, hx)  # So that the error is PyTorch's own.
            raise mismatch(self)
        batched = input.dim() == 2
        if not batched:
            input, state = input.unsqueeze(0), tuple(part.unsqueeze(0) for part in state)
        last = self._run_direction(Scan(mode, 1), (input, *state, *weights))[1:]
        last = self._cast(last if batched else [part.squeeze(0) for part in last], input, state)
        return tuple(last) if mode == "LSTM" else last[0]


class LSTMCell(_Cell, torch.nn.LSTMCell):
    """`torch.nn.LSTMCell`, with `gate_grad`, `state_grad` and `peephole` as in `LSTM`.

    >>> cell = gv.nn.LSTMCell(3, 8, gate_grad=gv.ClipValue(10), peephole=True)
    >>> h, c = cell(torch.ones(1, 3))
    >>> (1e6 * h.sum()).backward()
    >>> cell.bias_ih.grad.abs().max(), cell.weight_peephole.shape
    (tensor(10.), torch.Size([3, 8]))
    """

    _keeps_state_precision = True

    def __init__(
        self,
        *args: Any,
        gate_grad: RuleLike | None = None,
        state_grad: RuleLike | None = None,
        peephole: bool = False,
        device: Any = None,
        **kwargs: Any,
    ) -> None:
        check_flag("peephole", peephole)
        super().__init__(*args, gate_grad=gate_grad, state_grad=state_grad, device=device, **kwargs)
        if peephole:
            self.weight_peephole = new_peepholes(self.weight_ih)
        self.peephole = peephole

    def _mode(self) -> str:
        return "LSTM"


class GRUCell(_Cell, torch.nn.GRUCell):
    """`torch.nn.GRUCell`, with `gate_grad` and `state_grad` as in `GRU`.

    >>> cell, h = gv.nn.GRUCell(3, 8, state_grad=gv.ClipValue(1)), torch.zeros(8, requires_grad=True)
    >>> (1e6 * cell(torch.ones(3), h).sum()).backward()
    >>> h.grad.abs().max()
    tensor(1.)
    """

    _keeps_state_precision = True

    def _mode(self) -> str:
        return "GRU"


class RNNCell(_Cell, torch.nn.RNNCell):
    """`torch.nn.RNNCell`, with `gate_grad` and `state_grad` as in `RNN`.

    >>> cell = gv.nn.RNNCell(3, 2, gate_grad=gv.ClipValue(1))
    >>> (1e6 * cell(torch.ones(3)).sum()).backward()
    >>> cell.bias_ih.grad
    tensor([1., 1.])
    """

    def _mode(self) -> str | None:
        return {"tanh": "RNN_TANH", "relu": "RNN_RELU"}.get(self.nonlinearity)
