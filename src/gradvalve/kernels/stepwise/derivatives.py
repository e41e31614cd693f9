"""The backward pass of each cell, by the steps.

A gate's derivative is the state's gradient times a slope that depends on the forward pass alone. So the slopes of
all steps are computed beforehand, in one `(slots, rows, hidden)` table, and a step multiplies its rows in place.
The first slots then hold what it sends back to its state, and the others the gates' derivatives.

Every `out=` is contiguous: MPS has silently dropped results that were written to a tensor with gaps.
"""

import torch
from torch import Tensor

from gradvalve.kernels.recurrent import State, Weights

_sigmoid_slope = torch.ops.aten.sigmoid_backward.default  # (x, y) -> x · y · (1 − y)
_tanh_slope = torch.ops.aten.tanh_backward.default  # (x, y) -> x · (1 − y²)


class Derivatives:
    """`gates` and `state` are `(rows, parts, width)`. A step's rows of them are filled by the two methods in turn."""

    gates: Tensor
    state: Tensor

    def __init__(self, saved: Tensor, weights: Weights, sizes: list[int], above: Tensor) -> None:
        """`above` is the gradient of the output."""
        self.weights, self.sizes, self.above = weights, sizes, above.split(sizes)

    def to_gates(self, time: int, carried: State) -> None:
        """`carried` is what the next step has sent back."""
        raise NotImplementedError

    def to_state(self, time: int, clipped: Tensor) -> None:
        """`clipped` is the gates' derivatives after the rules, as a contiguous matrix."""
        raise NotImplementedError

    def of_state_term(self, clipped: Tensor) -> Tensor:
        """After the loop: the derivative of the state's term of the gates, given that of the input's term."""
        return clipped

    def of_projection(self) -> Tensor | None:
        return None

    def of_peepholes(self, clipped: Tensor) -> Tensor | None:
        return None


class Lstm(Derivatives):
    def __init__(self, saved: Tensor, weights: Weights, sizes: list[int], above: Tensor) -> None:
        super().__init__(saved, weights, sizes, above)
        i, f, z, self.o, self.old_c = saved[:, : -above.shape[1]].chunk(5, 1)
        self.c = torch.addcmul(f * self.old_c, i, z)
        squashed = self.c.tanh()
        by_dc = f, _sigmoid_slope(z, i), _sigmoid_slope(self.old_c, f), _tanh_slope(i, z)
        # Slot 0 holds the slope of h in c, until the step has used it.
        table = torch.stack([_tanh_slope(self.o, squashed), *by_dc, _sigmoid_slope(squashed, self.o)])
        self.gates, self.state = table[2:].transpose(0, 1), table[:2].transpose(0, 1)
        self.for_h, self.for_c, self.for_o = (table[slot].split(sizes) for slot in (0, 1, 5))
        self.by_dc = table[1:5].split(sizes, 1)
        if weights.hr is not None:  # The parts of the state differ in width, so they lie side by side.
            self.state, self.dh = (
                saved.new_empty(len(saved), 1, sum(weights.hr.shape)),
                above.new_empty(above.shape),
            )
            self.state_by_step, self.dh_by_step = self.state[:, 0].split(sizes), self.dh.split(sizes)

    def to_gates(self, time: int, carried: State) -> None:
        if self.weights.hr is None:
            dh = carried[0] + self.above[time]
        else:
            dh = torch.add(carried[0], self.above[time], out=self.dh_by_step[time]) @ self.weights.hr
        dc = torch.addcmul(carried[1], dh, self.for_h[time])
        self.for_o[time].mul_(dh)
        if self.weights.peephole is not None:
            dc = torch.addcmul(dc, self.for_o[time], self.weights.peephole[2])
        self.by_dc[time].mul_(dc)

    def to_state(self, time: int, clipped: Tensor) -> None:
        if (peephole := self.weights.peephole) is not None:
            i, f, _, _ = clipped.chunk(4, 1)
            self.for_c[time].addcmul_(i, peephole[0]).addcmul_(f, peephole[1])
        if self.weights.hr is None:
            torch.mm(clipped, self.weights.hh, out=self.for_h[time])
        else:
            torch.cat([clipped @ self.weights.hh, self.for_c[time]], 1, out=self.state_by_step[time])

    def of_projection(self) -> Tensor:
        return self.dh.T @ (self.o * self.c.tanh())

    def of_peepholes(self, clipped: Tensor) -> Tensor:
        i, f, _, o = clipped.chunk(4, 1)
        return torch.stack([(i * self.old_c).sum(0), (f * self.old_c).sum(0), (o * self.c).sum(0)])


class Gru(Derivatives):
    def __init__(self, saved: Tensor, weights: Weights, sizes: list[int], above: Tensor) -> None:
        super().__init__(saved, weights, sizes, above)
        r, z, n, state_n, old_h = saved.chunk(5, 1)
        for_n = _tanh_slope(1 - z, n)
        table = torch.stack([z, _sigmoid_slope(for_n * state_n, r), _sigmoid_slope(old_h - n, z), for_n])
        self.gates, self.state = table[1:].transpose(0, 1), table[:1].transpose(0, 1)
        self.by_dh, self.for_h = table.split(sizes, 1), table[0].split(sizes)
        # The reset gate multiplies the state's term of n.
        self.state_term = torch.cat([r.new_ones(()).expand(len(r), 2 * r.shape[1]), r], 1)
        self.state_term_by_step = self.state_term.split(sizes)

    def to_gates(self, time: int, carried: State) -> None:
        self.by_dh[time].mul_(carried[0] + self.above[time])

    def to_state(self, time: int, clipped: Tensor) -> None:
        self.for_h[time].addmm_(self.state_term_by_step[time].mul_(clipped), self.weights.hh)

    def of_state_term(self, clipped: Tensor) -> Tensor:
        return self.state_term


class Tanh(Derivatives):
    def __init__(self, saved: Tensor, weights: Weights, sizes: list[int], above: Tensor) -> None:
        super().__init__(saved, weights, sizes, above)
        self.gates, self.state = saved.new_empty(2, len(saved), 1, above.shape[1])
        self.h = saved.chunk(2, 1)[0].split(sizes)
        self.for_gate, self.for_h = self.gates[:, 0].split(sizes), self.state[:, 0].split(sizes)

    def to_gates(self, time: int, carried: State) -> None:
        dh = carried[0] + self.above[time]
        torch.ops.aten.tanh_backward.grad_input(dh, self.h[time], grad_input=self.for_gate[time])

    def to_state(self, time: int, clipped: Tensor) -> None:
        torch.mm(clipped, self.weights.hh, out=self.for_h[time])


class Relu(Tanh):
    def to_gates(self, time: int, carried: State) -> None:
        dh = carried[0] + self.above[time]
        # Selected and not multiplied, so that an inf stops at a flat unit.
        torch.ops.aten.threshold_backward.grad_input(dh, self.h[time], 0, grad_input=self.for_gate[time])


OF_CELL = {"LSTM": Lstm, "GRU": Gru, "RNN_TANH": Tanh, "RNN_RELU": Relu}
