"""The recurrent time loop in C++, forward and backward. Pass it only tensors that `plain_addresses` accepts."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from gradvalve._torch.tensors import has_values, plain_addresses
from gradvalve.kernels.cpu import buffers, library
from gradvalve.kernels.program import span
from gradvalve.kernels.recurrent import (
    Gradients,
    Operands,
    RuleReport,
    Scan,
    State,
    StepRules,
    Wanted,
    Weights,
    live_rows,
    restarts,
    saved_width,
    split,
)
from gradvalve.kernels.selection import instruction_set, native_function
from gradvalve.kernels.table import CELLS, opcodes

DTYPES = (torch.float32, torch.float64)
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole")
_WEIGHT_GRADIENTS = tuple(f"grad_{name}" for name in _WEIGHTS)
_STATE = (("h_in", "h_out"), ("c_in", "c_out"))
_CPU = torch.device("cpu")
_CODES = opcodes("cpu_recurrent")
_CACHED_WEIGHT_BYTES = 300 << 10
_PRODUCTS_PER_THREAD = 1 << 15  # in a step; with fewer, the barrier costs more than it saves
_FEW_PRODUCTS = 1 << 17  # for one gate in a step


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Rule(ctypes.Structure):
    """Mirrors `Rule` in csrc/recurrent_rules.h."""

    _fields_ = (
        ("code", ctypes.c_int64),
        ("scalars", ctypes.c_double * 4),
        ("acted", ctypes.c_int64),
        ("compared", ctypes.c_double),
    )


class _Scan(ctypes.Structure):
    """Mirrors `Scan` in csrc/recurrent_worker.h."""

    _fields_ = (
        *_fields(ctypes.c_int64, "cell gates saved_slots is_double is_backward reverse steps batch rows"),
        *_fields(ctypes.c_int64, "inputs hidden outputs unit_groups row_groups output_stride"),
        *_fields(ctypes.c_int64, "gate_rules state_rules keep_nonfinite"),
        *_fields(ctypes.c_void_p, f"rules batch_sizes restarts input {' '.join(_WEIGHTS)}"),
        *_fields(ctypes.c_void_p, "h_in c_in h_out c_out"),
        *_fields(ctypes.c_void_p, f"output saved grad_input {' '.join(_WEIGHT_GRADIENTS)} trace workspace"),
    )


def takes(operands: Operands) -> bool:
    """Whether the kernel can run on these. It refuses freed memory, on which PyTorch's own kernels may crash."""
    tensors = [tensor for tensor in operands if tensor is not None]
    if plain_addresses(tensors) is not None:
        return operands[0].dtype in DTYPES and all(tensor.is_cpu for tensor in tensors)
    for name, weight in zip(_WEIGHTS, operands[-6:], strict=True):
        if weight is not None and has_values(weight) and weight.layout is torch.strided:
            _refuse_freed(name, weight)
    return False


def takes_rules(rules: StepRules) -> bool:
    return all(op.name in _CODES for op in (*rules.on_gates, *rules.on_state))


def outruns_pytorch(cell: str, shape: torch.Size, steps: int, hidden: int) -> bool:
    """Whether to prefer this kernel to torch.nn's for an input of this shape, where either would do."""
    if isinstance(loaded := library.load(), str):
        return False
    if instruction_set() != "baseline" and (loaded.threaded or torch.get_num_threads() == 1):
        return True
    # Our products are then the slower, so we win only where PyTorch's time goes to its many small operations.
    if not shape or not steps or (cell == "LSTM" and torch.backends.mkldnn.is_available()):
        return False
    return shape[:-1].numel() // steps * hidden * (shape[-1] + hidden) <= _FEW_PRODUCTS


def forward(scan: Scan, operands: Operands, save: bool) -> tuple[list[Tensor], Tensor | None]:
    """The output with the last state, and, if asked, what `backward` needs."""
    input, state, weights = split(operands)
    launch = _Launch(scan, input, state, weights)
    results = [launch.write("output", launch.output_shape)]
    for (name_in, name_out), part, shape in zip(_STATE, state, launch.state_shapes, strict=False):
        launch.read(name_in, part, shape)
        results.append(launch.write(name_out, shape))
    saved = launch.point("saved", buffers.borrow(launch.saved_shape, launch.dtype)) if save else None
    launch.run()
    return results, saved


def backward(
    scan: Scan, operands: Operands, saved: Tensor, arriving: Gradients, wanted: Wanted, rules: StepRules
) -> tuple[Gradients, RuleReport]:
    """The wanted gradients of the input, the first state and the weights, from those of `forward`'s results."""
    launch = _Launch(scan, *split(operands))
    arguments = launch.arguments
    arguments.is_backward = True
    ops: list[Any] = [*rules.on_gates, *rules.on_state]
    table = (_Rule * len(ops))(*[_Rule(_CODES[op.name], tuple(map(float, op.scalars))) for op in ops])
    arguments.rules, arguments.keep_nonfinite = ctypes.addressof(table), rules.keep_nonfinite
    arguments.gate_rules, arguments.state_rules = len(rules.on_gates), len(rules.on_state)
    launch.read("saved", saved, launch.saved_shape)
    launch.read_output_gradient(arriving[0])
    shapes = {"grad_input": tuple(operands[0].shape)}
    for (name_in, name_out), gradient, shape in zip(_STATE, arriving[1:], launch.state_shapes, strict=False):
        shapes[name_out] = shape
        if gradient is not None:
            launch.read(name_in, gradient, shape)
    shapes.update(zip(_WEIGHT_GRADIENTS, launch.weight_shapes, strict=True))
    gradients = [
        launch.write(name, shape) if want and operand is not None else None
        for (name, shape), operand, want in zip(shapes.items(), operands, wanted, strict=True)
    ]
    trace = None
    if rules.record:
        trace = launch.point("trace", torch.empty(scan.steps, 2, 2, dtype=torch.float64, device=_CPU))
    launch.run()
    return gradients, RuleReport([rule.acted for rule in table], [rule.compared for rule in table], trace)


@functools.lru_cache(maxsize=256)
def _grid(threads: int, batch: int, hidden: int, outputs: int, gates: int, itemsize: int) -> tuple[int, int]:
    """Into how many groups the threads split the hidden units and the batch: see csrc/recurrent_worker.h."""
    weights = gates * hidden * outputs
    threads = max(1, min(threads, batch * weights // _PRODUCTS_PER_THREAD))
    most_unit_groups = max(1, min(hidden // 16, outputs, threads))
    grids = [(units, max(1, min(threads // units, batch // 4))) for units in range(1, most_unit_groups + 1)]
    return max(grids, key=lambda g: (g[0] * g[1], -max(weights * itemsize // g[0], _CACHED_WEIGHT_BYTES)))


class _Launch:
    """Checks each tensor before its pointer is taken, and keeps it alive."""

    def __init__(self, scan: Scan, input: Tensor, state: State, weights: Weights) -> None:
        cell = CELLS[scan.cell]
        self.dtype, self.gates = input.dtype, cell.gates
        if self.dtype not in DTYPES or len(state) != cell.state_parts:
            raise RuntimeError("The C++ kernel takes float32 or float64, and the whole state of the cell.")
        if scan.cell != "LSTM" and (weights.hr is not None or weights.peephole is not None):
            raise RuntimeError("Only an LSTM has a projection or peepholes.")
        (rows, inputs), (batch, outputs) = input.shape, state[0].shape
        hidden = outputs if weights.hr is None else state[1].shape[1]
        if min(scan.steps, inputs, hidden, outputs) < 1:
            raise RuntimeError("The C++ kernel needs at least one step, one input and one hidden unit.")
        sizes = live_rows(scan, rows, batch)
        kind = list(CELLS).index(scan.cell), cell.gates, cell.saved, self.dtype == torch.float64
        self.arguments = _Scan(*kind, False, scan.reverse, scan.steps, batch, rows, inputs, hidden, outputs)
        self.kept_alive: list[Tensor] = []
        height = self.gates * hidden
        biases = (height,), (height,)
        self.weight_shapes = (height, inputs), (height, outputs), *biases, (outputs, hidden), (3, hidden)
        self.output_shape, self.state_shapes = (rows, outputs), ((batch, outputs), (batch, hidden))
        if scan.batch_sizes is not None:
            self.point("batch_sizes", scan.batch_sizes.to(_CPU, torch.int64).contiguous())
        if scan.reset is not None:
            self._check("reset", scan.reset, (rows,), torch.bool)
        if (flags := restarts(scan, sizes)) is not None:
            self.point("restarts", flags.contiguous())
        self.read("input", input, (rows, inputs))
        for name, weight, shape in zip(_WEIGHTS, weights, self.weight_shapes, strict=True):
            if weight is not None:
                self.read(name, weight, shape)
        self.saved_shape = rows, saved_width(scan.cell, weights)

    def point(self, name: str, tensor: Tensor) -> Tensor:
        self.kept_alive.append(tensor)
        setattr(self.arguments, name, tensor.data_ptr())
        return tensor

    def read(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        self._check(name, tensor, shape)
        self.point(name, tensor.contiguous())

    def read_output_gradient(self, tensor: Tensor | None) -> None:
        """Without a copy for a slice of columns, nor for the repeated row that `sum` sends back."""
        if tensor is None:
            tensor = torch.zeros((), dtype=self.dtype, device=_CPU).expand(self.output_shape)
        self._check("the output's gradient", tensor, self.output_shape)
        repeated = tensor.stride(0) == 0
        if tensor.stride(1) != 1:
            tensor = (tensor[:1] if repeated else tensor).contiguous()
        self.arguments.output_stride = 0 if repeated else tensor.stride(0)
        self.point("output", tensor)

    def write(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.point(name, buffers.empty(shape, self.dtype))

    def run(self) -> None:
        arguments, threads = self.arguments, torch.get_num_threads()
        sizes = arguments.batch, arguments.hidden, arguments.outputs, self.gates, self.dtype.itemsize
        measure, run = native_function("recurrent_workspace"), native_function("recurrent_run")
        measure.restype = ctypes.c_int64
        while True:
            arguments.unit_groups, arguments.row_groups = _grid(threads, *sizes)
            workspace = buffers.take(measure(ctypes.byref(arguments)))
            arguments.workspace = workspace.data_ptr()
            threads = run(ctypes.byref(arguments))
            buffers.give_back(workspace)
            if threads >= arguments.unit_groups * arguments.row_groups:  # Else OpenMP granted too few.
                return

    def _check(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        dtype = dtype or self.dtype
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            raise RuntimeError(
                f"Expected {name} to be a dense {dtype} tensor of shape {shape} on the CPU, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
            )
        _refuse_freed(name, tensor)


def _refuse_freed(name: str, tensor: Tensor) -> None:
    end = (tensor.storage_offset() + span(tensor)) * tensor.itemsize
    if end > tensor.untyped_storage().nbytes() and tensor.numel():
        raise RuntimeError(f"The memory of {name} has been freed.")
