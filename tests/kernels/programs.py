"""Element-wise programs that use every operation, for comparing one kernel with another."""

import math

import torch

from gradvalve.kernels import elementwise
from gradvalve.kernels.numerics import widest_dtype
from gradvalve.kernels.program import Op

# Each takes: a maker of buffers, the number of tensors, and a report.
PROGRAMS = {
    "clamp": lambda new, n, report: [Op("clamp", (), (-0.5, torch.tensor(1.0)), report)],
    "idle-clamp": lambda new, n, report: [
        Op("nan_to_num", (), (1.0, 2.0, 3.0)),
        Op("clamp", (), (-99.0, 99.0), report),
    ],
    "nan_to_num": lambda new, n, report: [Op("nan_to_num", (), (1.0, 2.0, -3.0), report)],
    "scale": lambda new, n, report: [
        Op("scale", (), (torch.arange(n, dtype=widest_dtype(torch.get_default_device())) - 2,))
    ],
    "scale_units": lambda new, n, report: [Op("scale_units", ([torch.tensor([i - 2.0]) for i in range(n)],))],
    "decay": lambda new, n, report: [Op("decay", (new(),), ([0.1 * i for i in range(n)],))],
    "momentum": lambda new, n, report: [Op("momentum", (new(),), (0.9, 0.5, 0.0))],
    "nesterov": lambda new, n, report: [Op("momentum", (new(),), (0.9, 1.0, 1.0))],
    "adam": lambda new, n, report: [Op("adam", (new(), new(True)), (0.9, 0.99, 1e-3, 2.0, 3.0))],
    "amsgrad": lambda new, n, report: [
        Op("adam", (new(), new(True), new(True)), (0.9, 0.99, 1e-3, 2.0, 3.0))
    ],
    "rmsprop": lambda new, n, report: [Op("rmsprop", (new(True),), (0.9, 0.0, 0.1))],
    "centered": lambda new, n, report: [Op("rmsprop", (new(True), new()), (0.9, 0.5, 0.0))],
    "lion": lambda new, n, report: [Op("lion", (new(),), (0.75, 0.99))],
    "subtract": lambda new, n, report: [Op("subtract", (new(),))],
    "limited": lambda new, n, report: limited_subtraction(new(), 0.7, 0.0, report),
    "limited-and-frozen": lambda new, n, report: limited_subtraction(new(), 1e-9, 0.0, report),
    "rescaled-and-frozen": lambda new, n, report: [
        Op("scale", (), (1e-20,)),
        *limited_subtraction(new(), math.inf, 1.0, report),
    ],
    "replace": lambda new, n, report: replaced_update(new(), new(), 0.7, report),
    "frozen": lambda new, n, report: replaced_update(new(), new(), 1e-9, report),
}


def limited_subtraction(weights, limit, rescaled, report):
    limited = Op("subtract_limited", (weights,), ([0.0] * len(weights), -limit, limit, rescaled), report)
    return [Op("clamp", (), (-limit, limit)), limited]


def replaced_update(old, now, limit, report):
    replace = Op("replace_update", (old, now), ([0.0] * len(old),), report)
    return [Op("difference", (old, now)), Op("clamp", (), (-limit, limit)), replace]


def outcome(name, sizes, dtype):
    """The values, every buffer and the reports after a program has run on seeded data."""
    torch.manual_seed(1)
    buffers, reports = [], []

    def new(positive=False):
        buffers.append(
            [(torch.rand(size) + 0.1 if positive else torch.randn(size)).to(dtype) for size in sizes]
        )
        return buffers[-1]

    def report(acted, norm):
        reports.append(torch.tensor([float(acted), 0.0 if norm is None else float(norm)]))

    sources = new()
    sources[-1][:4] = torch.tensor([math.nan, math.inf, -math.inf, 0])
    program = PROGRAMS[name](new, len(sizes), report)
    if program[0].name != "difference":
        program.insert(0, Op("load", (sources,)))
    return elementwise.evaluate(program, [dtype] * len(sizes)), buffers, reports


def assert_same_outcome(found, expected):
    rtol = 1e-5 if found[0][0].dtype in (torch.float32, torch.float64) else 2**-7
    torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-5, equal_nan=True)
