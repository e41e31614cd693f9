"""LSTM, GRU and RNN."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradvalve._torch.amp import autocast_is_on, autocast_off
from gradvalve._torch.dynamo import allow_rnn_subclass, is_exporting
from gradvalve._torch.operators import has_replaced_weights, is_traced
from gradvalve._torch.tensors import is_jit_tracing, unsafe_view
from gradvalve.engine.rule import RuleLike
from gradvalve.kernels.cpu import recurrent as cpu
from gradvalve.kernels.recurrent import Scan, State, Weights
from gradvalve.kernels.table import CELLS
from gradvalve.nn.base import WithRules, agree, initial_state, mismatch, new_peepholes, refuse_shards
from gradvalve.nn.options import RuleOptions, check_flag
from gradvalve.nn.recording import Trace
from gradvalve.nn.resets import check_reset, reset_rows

MOST_STEPS = 100_000_000


class _Layer(WithRules, torch.nn.RNNBase):
    record: bool

    def __init__(
        self,
        *args: Any,
        gate_grad: RuleLike | None = None,
        state_grad: RuleLike | None = None,
        record: bool = False,
        **kwargs: Any,
    ) -> None:
        options = RuleOptions(gate_grad, state_grad, record)
        super().__init__(*args, **kwargs)
        self._set_options(options)

    def _set_options(self, options: RuleOptions) -> None:
        # Here and not at import, so that a program without these layers keeps Dynamo as it is.
        allow_rnn_subclass(_Layer)
        super()._set_options(options)

    @property
    def trace(self) -> Trace | None:
        """With `record=True`, what the last backward pass saw at each timestep. Until then, None."""
        recorder = self._rule_options.recorder
        return None if recorder is None else recorder.read(len(self._suffixes()))

    def forward(self, input: Any, hx: Any = None, *, reset: Any = None) -> tuple[Any, Any]:
        """Takes and returns what the torch.nn layer of the same name does.

        Args:
            input: As in torch.nn.
            hx: As in torch.nn.
            reset: Booleans that mark the first step of each episode, laid out like `input` without its features, or
                packed like it. Where true, that sample starts the step from zeros in every layer. Neither a state
                nor a gradient crosses that boundary, in either direction of a bidirectional layer.

        >>> gru, x = gv.nn.GRU(3, 8), torch.randn(5, 3)
        >>> output, _ = gru(x, reset=torch.tensor([False, False, True, False, False]))
        >>> torch.allclose(output[2:], gru(x[2:])[0], atol=1e-6)
        True
        """
        packed = isinstance(input, PackedSequence)
        data = input.data if packed else input
        # An expanded tensor can be of any length at no cost. In a graph the length may be symbolic.
        if not (packed or is_traced(input)) and (steps := self._steps(input)) > MOST_STEPS:
            raise ValueError(
                f"The input has {steps:,} timesteps, and the limit is {MOST_STEPS:,}. Check batch_first, or "
                "run the sequence in pieces and pass the state on."
            )
        if reset is None:
            if self._is_left_to_pytorch(input, data, hx):
                return self._run_pytorch(input, data, hx)
        elif not packed and (first := self._reset_for_pytorch(input, hx, reset)):
            return self._run_pytorch(input, data, first if self.mode == "LSTM" else first[0])
        weights = [self._weights(suffix) for suffix in self._suffixes()]
        refuse_shards(data, weights[0])
        arranged = self._arrange_packed(input, hx) if packed else self._arrange_padded(input, hx)
        scan, rows, state = arranged or self._refuse(input, hx)
        if data.shape[-1] != self.input_size or not agree(weights[0].ih, (data, *state)):
            self._refuse(input, hx)
        if reset is not None:
            flags = reset_rows(reset, input, self.batch_first)
            scan = Scan(scan.cell, scan.steps, scan.batch_sizes, False, flags)
        results = self._cast(self._run_layers(scan, rows, state, weights), data, state)
        output: Any = results[0]
        last = results[1:]
        if packed:
            if input.unsorted_indices is not None:
                last = [part.index_select(1, input.unsorted_indices) for part in last]
            output = PackedSequence(output, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
        elif input.dim() == 2:
            last = [part.squeeze(1) for part in last]
        else:
            output = unsafe_view(output, (scan.steps, state[0].shape[1], output.shape[1]))
            output = output.transpose(0, 1) if self.batch_first else output
        return output, (tuple(last) if self.mode == "LSTM" else last[0])

    def _is_left_to_pytorch(self, input: Any, data: Tensor, hx: Any) -> bool:
        """Whether torch.nn's kernel gives the same result, and no slower. `data` is the input's tensor."""
        if self._is_plain() and (not data.is_cpu or is_exporting() or is_jit_tracing()):
            return True
        # On a CPU, PyTorch warns that a projection is slow.
        if not self._suits_pytorch(data) or (data.is_cpu and (self.proj_size or autocast_is_on(data))):
            return False
        # FSDP swaps the weights, and its all-gathers would not reach them in the buffer to which they were moved.
        if not data.is_cpu and has_replaced_weights(self):
            return False
        steps = self._steps(input) if input is data else len(input.batch_sizes)
        if data.is_cpu and cpu.outruns_pytorch(self.mode, data.shape, steps, self.hidden_size):
            # For a single step, packing the weights does not pay.
            return steps == 1 and input is data and self._is_inference(data, hx)
        # A checkpoint repeats a no_grad pass on our kernel, which could not repeat the draws of cuDNN's dropout.
        draws = self.training and self.dropout and self.num_layers > 1
        return self._is_plain() or (not draws and self._is_inference(data, hx))

    def _reset_for_pytorch(self, input: Tensor, hx: Any, reset: Any) -> State | None:
        """The first state after the reset, if the input is a single step that torch.nn's kernel can then run."""
        if is_traced(input) or self.bidirectional or self._steps(input) != 1:
            return None
        batch = () if input.dim() == 2 else (input.shape[0 if self.batch_first else 1],)
        state = self._initial_state(input, hx, batch) if self._is_left_to_pytorch(input, input, hx) else None
        if state is None:
            return None
        check_reset(reset, input, self.batch_first)
        flags = reset.reshape(-1, 1)
        return tuple(part.masked_fill(flags, 0) for part in state)

    def _run_pytorch(self, input: Any, data: Tensor, hx: Any) -> tuple[Any, Any]:
        """torch.nn's forward pass in the dtypes of ours. Under autocast, cuDNN may take float16 for bfloat16."""
        if self._is_plain():
            return super().forward(input, hx)
        parts = () if hx is None else tuple(hx) if isinstance(hx, (tuple, list)) else (hx,)
        if not (autocast_is_on(data) and agree(weight := self._weights("_l0").ih, (data, *parts))):
            return super().forward(input, hx)
        state = tuple(part.to(weight.dtype) for part in parts)
        with autocast_off(data):
            output, last = super().forward(
                input.to(weight.dtype), state[0] if len(state) == 1 else state or None
            )
        results = [output if input is data else output.data, *(last if self.mode == "LSTM" else [last])]
        rows, *last = self._cast(results, data, parts or (data,))
        output = rows if input is data else output._replace(data=rows)
        return output, (tuple(last) if self.mode == "LSTM" else last[0])

    def _weights_in_use(self) -> Iterator[Tensor | None]:
        for suffix in self._suffixes():
            yield from self._weights(suffix)

    def _steps(self, input: Tensor) -> int:
        if input.dim() not in (2, 3):
            return 0
        return input.shape[1 if self.batch_first and input.dim() == 3 else 0]

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _weights(self, suffix: str) -> Weights:
        """By name, so that parametrizations and `functional_call` take effect."""
        return Weights(
            getattr(self, "weight_ih" + suffix),
            getattr(self, "weight_hh" + suffix),
            getattr(self, "bias_ih" + suffix) if self.bias else None,
            getattr(self, "bias_hh" + suffix) if self.bias else None,
            getattr(self, "weight_hr" + suffix) if self.proj_size else None,
            getattr(self, "weight_peephole" + suffix) if self.peephole else None,
        )

    def _arrange_padded(self, input: Tensor, hx: Any) -> tuple[Scan, Tensor, State] | None:
        """The loop, the input as rows in packed order, and the first state. None if they do not fit."""
        if input.dim() == 2:
            steps, state = input.shape[0], self._initial_state(input, hx, ())
            state = None if state is None else tuple(part.unsqueeze(1) for part in state)
        elif input.dim() == 3:
            input = input.transpose(0, 1) if self.batch_first else input
            steps, state = input.shape[0], self._initial_state(input, hx, (input.shape[1],))
        else:
            return None
        return None if state is None or steps == 0 else (Scan(self.mode, steps), input.flatten(0, -2), state)

    def _arrange_packed(self, input: PackedSequence, hx: Any) -> tuple[Scan, Tensor, State] | None:
        data, batch_sizes, order, _ = input
        if data.dim() != 2 or batch_sizes.dim() != 1 or batch_sizes.shape[0] == 0:
            return None
        state = self._initial_state(data, hx, (batch_sizes[0].item() if order is None else order.shape[0],))
        if state is None:
            return None
        if order is not None and hx is not None:
            state = tuple(part.index_select(1, order) for part in state)
        return Scan(self.mode, batch_sizes.shape[0], batch_sizes), data, state

    def _initial_state(self, input: Tensor, hx: Any, batch: tuple[Any, ...]) -> State | None:
        rows = self.num_layers * (2 if self.bidirectional else 1)
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: CELLS[self.mode].state_parts]
        return initial_state(input, hx, [(rows, *batch, size) for size in sizes])

    def _refuse(self, input: Any, hx: Any) -> NoReturn:
        """Lets torch.nn raise its own error for this input, if it has one."""
        if not isinstance(input, PackedSequence):
            super().forward(input, hx)
        elif hx is None:
            self.check_input(input.data, input.batch_sizes)
        else:  # nn.LSTM itself does not check packed input.
            self.check_forward_args(input.data, hx, input.batch_sizes)
        raise mismatch(self)

    def _run_layers(self, scan: Scan, rows: Tensor, state: State, weights: list[Weights]) -> list[Tensor]:
        directions = 2 if self.bidirectional else 1
        firsts = [part.unbind() for part in state]
        lasts = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                rows = torch.nn.functional.dropout(rows, self.dropout, self.training)
            outputs = []
            for row in range(layer * directions, (layer + 1) * directions):
                one_way = Scan(scan.cell, scan.steps, scan.batch_sizes, row % directions == 1, scan.reset)
                first = tuple(parts[row] for parts in firsts)
                results = self._run_direction(one_way, (rows, *first, *weights[row]), row)
                outputs.append(results[0])
                lasts.append(results[1:])
            rows = torch.cat(outputs, 1) if self.bidirectional else outputs[0]
        return [rows, *[torch.stack([last[part] for last in lasts]) for part in range(len(state))]]


class LSTM(_Layer, torch.nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments and `state_dict`, and rules that act at every timestep.

    Args:
        gate_grad: Acts on the derivatives of the gates' pre-activations, one `(batch, 4 * hidden)` tensor.
            `ClipValue(10)` is the clip of Graves (2013).
        state_grad: Acts on `(dh, dc)`, what a step sends back to the state that it received.
        record: Keeps the gradient's norm and the share clipped at each timestep, in `trace`.
        peephole: Lets the gates see the cell. Adds `weight_peephole_l[k]`, of shape `(3, hidden)`, whose rows
            belong to the input, forget and output gate.

    >>> lstm = gv.nn.LSTM(3, 8, gate_grad=gv.ClipValue(10))
    >>> output, (h, c) = lstm(torch.ones(5, 1, 3))
    >>> (1e6 * output.sum()).backward()
    >>> lstm.bias_ih_l0.grad.abs().max()  # five steps of at most 10
    tensor(50.)
    """

    def __init__(
        self,
        *args: Any,
        gate_grad: RuleLike | None = None,
        state_grad: RuleLike | None = None,
        record: bool = False,
        peephole: bool = False,
        **kwargs: Any,
    ) -> None:
        check_flag("peephole", peephole)
        super().__init__(*args, gate_grad=gate_grad, state_grad=state_grad, record=record, **kwargs)
        # Drawn last, so that the other weights are those of nn.LSTM for the same seed.
        for suffix in self._suffixes() if peephole else ():
            self.register_parameter("weight_peephole" + suffix, new_peepholes(self.weight_ih_l0))
        self.peephole = peephole


class GRU(_Layer, torch.nn.GRU):
    """`torch.nn.GRU`, with `gate_grad`, `state_grad` and `record` as in `LSTM`.

    `gate_grad` gets the derivatives of the arguments of the two sigmoids and the tanh, as one
    `(batch, 3 * hidden)` tensor. `state_grad` gets `dh`.

    >>> gru = gv.nn.GRU(3, 8, state_grad=gv.ClipNorm(1, dim=-1))
    >>> h0 = torch.zeros(1, 2, 8, requires_grad=True)
    >>> (1e6 * gru(torch.ones(5, 2, 3), h0)[0].sum()).backward()
    >>> h0.grad.norm(dim=-1)
    tensor([[1.0000, 1.0000]])
    """

    _keeps_state_precision = True


class RNN(_Layer, torch.nn.RNN):
    """`torch.nn.RNN`, with `gate_grad`, `state_grad` and `record` as in `LSTM`.

    `gate_grad` gets the derivative of the nonlinearity's argument, and `state_grad` gets `dh`.

    >>> rnn = gv.nn.RNN(3, 8, nonlinearity="relu", state_grad=gv.ClipValue(1))
    >>> rnn(torch.ones(5, 2, 3))[0].sum().backward()
    >>> rnn.state_grad.stats.calls
    5
    """
