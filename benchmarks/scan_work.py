"""What the suites on `scan` share. Run as a module, it prints a fresh process's compile time or peak memory."""

import sys
import time

import torch

import gradvalve as gv
from benchmarks.recurrent_work import peak_bytes

SHAPES = [(200, 16, 32, 64), (100, 64, 256, 256), (700, 1, 3, 400)]
OTHER_SHAPES = [(50, 128, 64, 128), (400, 4, 16, 256), (300, 32, 64, 96), (1000, 8, 8, 32)]


class Cell(torch.nn.Module):
    """An LSTM with layer normalisation of its gates and of its cell."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.from_input = torch.nn.Linear(inputs, 4 * hidden)
        self.from_state = torch.nn.Linear(hidden, 4 * hidden, bias=False)
        self.gate_norm, self.cell_norm = torch.nn.LayerNorm(4 * hidden), torch.nn.LayerNorm(hidden)

    def forward(self, state, x):
        h, c = state
        i, f, g, o = self.gate_norm(self.from_input(x) + self.from_state(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.cell_norm(c).tanh()
        return (h, c), h


def clipped(gradient):
    return gradient.clamp(-1, 1)


def by_hand(step, state, xs):
    ys = []
    for x in xs.unbind():
        for part in state:
            if part.requires_grad:
                part.register_hook(clipped)
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


def scanning(**options):
    rule = gv.ClipValue(1)
    return lambda step, state, xs: gv.scan(step, state, xs, state_grad=rule, **options)


def training(loop, shape, cell=None):
    steps, batch, inputs, hidden = shape
    cell, xs = cell or Cell(inputs, hidden), torch.randn(steps, batch, inputs, requires_grad=True)
    init, gradient = tuple(torch.zeros(2, batch, hidden)), torch.randn(steps, batch, hidden)
    return lambda: torch.autograd.grad(loop(cell, init, xs)[1], [xs, *cell.parameters()], gradient)


def simulating(loop, steps):
    """Four damped pendulums, each driven by a torque."""
    friction, torques = torch.tensor(0.1, requires_grad=True), torch.randn(steps, 4, requires_grad=True)

    def step(state, torque):
        angle, speed = state
        speed = speed + 0.01 * (torque - angle.sin() - friction * speed)
        return (angle + 0.01 * speed, speed), angle

    return lambda: torch.autograd.grad(
        loop(step, tuple(torch.ones(2, 4)), torques)[1].sum(), [friction, torques]
    )


def _first_call(steps):
    start = time.perf_counter()
    training(scanning(compile=True), (steps, 2, 8, 16))()
    return time.perf_counter() - start


def _added_memory(steps, checkpoint, compile):
    """Only the last state is used, so that no output grows with the length."""
    cell, loop = Cell(1, 256), scanning(checkpoint=checkpoint or None, compile=bool(compile))

    def step(state, x):
        return cell(state, x)[0], None

    def run(steps):
        sum(loop(step, tuple(torch.zeros(2, 32, 256)), torch.randn(steps, 32, 1))[0]).sum().backward()

    run(4)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Forgets the peak of compiling.
    before = peak_bytes()
    run(steps)
    return peak_bytes() - before


if __name__ == "__main__":
    print({"time": _first_call, "memory": _added_memory}[sys.argv[1]](*map(int, sys.argv[2:])))
