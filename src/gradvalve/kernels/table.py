"""The one table of kernel operations, and the one table of recurrent cells.

setup.py makes the C++ enums from this file, so it imports no PyTorch. Triton switches on the names themselves.

A value x passes through the operations of a program in turn, in float32 or wider. To add an operation, add a row
here and a function to reference/elementwise.py. A program that uses it runs on the reference kernel, until another
kernel has a case for it and is named in its row.
"""

from typing import NamedTuple

# What an operation reports of each tensor.
CHANGES = "whether it changed an element, and the largest magnitude that it was given"
FREEZES = (
    "whether the limited updates that rounded away outnumber `tolerance` times those that moved a weight"
)

_FAST = ("cpu", "foreach", "triton")
_IN_TIME_LOOP = (*_FAST, "cpu_recurrent")


class Operation(NamedTuple):
    """`buffers` and `scalars` name its arguments in order, with a "?" after those that may be left out."""

    buffers: str = ""
    scalars: str = ""
    writes: tuple[int, ...] = ()  # Positions among the buffers.
    reports: str | None = None
    kernels: tuple[str, ...] = ()  # Beside the reference.


OPERATIONS = {
    # A program starts with one of these: x = source, or x = old − new.
    "load": Operation("source", kernels=_FAST),
    "difference": Operation("old new", kernels=_FAST),
    # Rules.
    "clamp": Operation("", "low high", (), CHANGES, _IN_TIME_LOOP),
    "nan_to_num": Operation("", "nan posinf neginf", (), CHANGES, _IN_TIME_LOOP),
    "scale": Operation("", "factor", kernels=_IN_TIME_LOOP),
    # Optimizer steps, whose formulas are in optim/steps.py.
    "decay": Operation("weights", "rate", kernels=_FAST),
    "momentum": Operation("velocity", "momentum gain nesterov", (0,), None, _FAST),
    "adam": Operation(
        "mean square peak?", "beta1 beta2 eps mean_corrector root_corrector", (0, 1, 2), None, _FAST
    ),
    "rmsprop": Operation("square mean?", "alpha eps_inside_root eps_outside_root", (0, 1), None, _FAST),
    "lion": Operation("mean", "beta1 beta2", (0,), None, _FAST),
    # target = x, and weights −= x.
    "store": Operation("target", "bypass_cache?", (0,), None, _FAST),
    "subtract": Operation("weights", "", (0,), None, _FAST),
    # weights −= x, with 16-bit weights rounded toward their old value if they would move beyond [low, high]. The
    # limited elements are those on a bound, or all of them if `rescaled`.
    "subtract_limited": Operation("weights", "tolerance low high rescaled", (0,), FREEZES, _FAST),
    # new = old − x where x differs from old − new, with 16-bit weights rounded toward their old value.
    "replace_update": Operation("old new", "tolerance", (1,), FREEZES, _FAST),
    # These two are not element-wise, so only a kernel's own launcher uses them: to end a dry run, and for ClipNorm.
    "norm": Operation("", "order", kernels=("cpu",)),
    "clip_norm": Operation("", "limit order per_sample per_tensor", (), CHANGES, ("cpu_recurrent",)),
    # x is multiplied by a factor for each slice along dimension 0, or by one if it is a vector. So `factors` holds a
    # vector for each tensor.
    "scale_units": Operation("factors", kernels=("foreach",)),
}


def opcodes(kernel: str) -> dict[str, int]:
    """The operations that a kernel supports, each with its row's number."""
    return {name: code for code, (name, row) in enumerate(OPERATIONS.items()) if kernel in row.kernels}


class Cell(NamedTuple):
    gates: int
    state_parts: int  # (h, c) or (h,)
    # The vectors of hidden units that a step saves for its backward pass, before the h that it received.
    saved: int


# Named as torch.nn's `mode`.
CELLS = {
    "LSTM": Cell(gates=4, state_parts=2, saved=5),  # i, f, z, o and the c that it received
    "GRU": Cell(gates=3, state_parts=1, saved=4),  # r, z, n and the state's term of n
    "RNN_TANH": Cell(gates=1, state_parts=1, saved=1),  # the new h
    "RNN_RELU": Cell(gates=1, state_parts=1, saved=1),
}


def cpp_macros() -> list[str]:
    """The compiler flags from which csrc/operations.h makes its enums."""
    codes = opcodes("cpu") | opcodes("cpu_recurrent")
    return [
        "-DGV_OPERATIONS=" + ",".join(f"{name}={code}" for name, code in codes.items()),
        "-DGV_CELLS=" + ",".join(CELLS),
    ]
