"""The recurrent time loop in C++, forward and backward."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradvalve._torch.tensors import is_plain_memory

from ..program import span
from ..recurrent import GATES, Clip, Clipped, Scan, State, Weights, live_rows
from ..selection import native_function
from . import buffers

DTYPES = (torch.float32, torch.float64)
_SAVED_SLOTS = {"LSTM": 5, "GRU": 4, "RNN_TANH": 1, "RNN_RELU": 1}
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole")
_WEIGHT_GRADIENTS = tuple(f"grad_{name}" for name in _WEIGHTS)
_STATE = (("h_in", "h_out"), ("c_in", "c_out"))
_CPU = torch.device("cpu")
_CACHED_WEIGHT_BYTES = 300 << 10
_PRODUCTS_PER_THREAD = 1 << 15  # in a step; with fewer, meeting the others costs more than it saves


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Clip(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "kind"),
        *_fields(ctypes.c_double, "low high order"),
        *_fields(ctypes.c_int64, "per_sample per_tensor keep_nonfinite"),
    )


class _Scan(ctypes.Structure):
    """Mirrors `Scan` in csrc/recurrent_worker.h."""

    _fields_ = (
        *_fields(ctypes.c_int64, "cell is_double is_backward reverse steps batch rows inputs hidden outputs"),
        *_fields(ctypes.c_int64, "unit_groups row_groups output_stride"),
        *_fields(_Clip, "gate_clip state_clip"),
        *_fields(
            ctypes.c_void_p, f"batch_sizes input {' '.join(_WEIGHTS)} h_in c_in h_out c_out output saved"
        ),
        *_fields(ctypes.c_void_p, f"grad_input {' '.join(_WEIGHT_GRADIENTS)} trace workspace"),
        ("acted", ctypes.c_int64 * 2),
        ("compared", ctypes.c_double * 2),
    )


def saved_width(cell: str, weights: Weights) -> int:
    """The number of values that `forward` saves for each row."""
    height, outputs = weights.hh.shape
    return _SAVED_SLOTS[cell] * (height // GATES[cell]) + outputs


def forward(
    scan: Scan, input: Tensor, state: State, weights: Weights, save: bool
) -> tuple[list[Tensor], Tensor | None]:
    """The output with the last state, and, if asked, what `backward` needs."""
    call = _Call(scan, input, state, weights)
    results = [call.write("output", call.output_shape)]
    for (name_in, name_out), part, shape in zip(_STATE, state, call.state_shapes, strict=False):
        call.read(name_in, part, shape)
        results.append(call.write(name_out, shape))
    saved = call.point("saved", buffers.borrow(call.saved_shape, call.dtype)) if save else None
    call.run()
    return results, saved


def backward(
    scan: Scan,
    input: Tensor,
    state: State,
    weights: Weights,
    saved: Tensor,
    arriving: Sequence[Tensor | None],
    wanted: Sequence[bool],
    clips: Sequence[Clip | None],
    record: bool,
) -> tuple[list[Tensor | None], Clipped]:
    """The wanted gradients of the input, the first state and the weights, from those of `forward`'s results.

    `clips` are those of the gates and of the state.
    """
    call = _Call(scan, input, state, weights)
    arguments = call.arguments
    arguments.is_backward = True
    arguments.gate_clip, arguments.state_clip = map(_native_clip, clips)
    call.read("saved", saved, call.saved_shape)
    call.read_output_gradient(arriving[0])
    shapes = {"grad_input": tuple(input.shape)}
    for (name_in, name_out), gradient, shape in zip(_STATE, arriving[1:], call.state_shapes, strict=False):
        shapes[name_out] = shape
        if gradient is not None:
            call.read(name_in, gradient, shape)
    shapes.update(zip(_WEIGHT_GRADIENTS, call.weight_shapes, strict=True))
    gradients = [
        call.write(name, shape) if want and operand is not None else None
        for (name, shape), operand, want in zip(
            shapes.items(), (input, *state, *weights), wanted, strict=True
        )
    ]
    trace = None
    if record:
        trace = call.point("trace", torch.empty(scan.steps, 2, 2, dtype=torch.float64, device=_CPU))
    call.run()
    return gradients, Clipped(arguments.acted, arguments.compared, trace)


def _native_clip(clip: Clip | None) -> _Clip:
    if clip is None:
        return _Clip()
    return _Clip(1 if clip.order is None else 2, clip.low, clip.high, clip.order or 0, *clip[3:])


@functools.lru_cache(maxsize=256)
def _grid(threads: int, batch: int, hidden: int, outputs: int, gates: int, itemsize: int) -> tuple[int, int]:
    """Unit groups and row groups. Row groups need not meet, but each of them reads all the weights."""
    weights = gates * hidden * outputs
    threads = max(1, min(threads, batch * weights // _PRODUCTS_PER_THREAD))
    most_unit_groups = max(1, min(hidden // 16, outputs, threads))
    grids = [(units, max(1, min(threads // units, batch // 4))) for units in range(1, most_unit_groups + 1)]
    return max(grids, key=lambda g: (g[0] * g[1], -max(weights * itemsize // g[0], _CACHED_WEIGHT_BYTES)))


class _Call:
    """Checks each tensor before its pointer is taken, and keeps it alive."""

    def __init__(self, scan: Scan, input: Tensor, state: State, weights: Weights) -> None:
        lstm, self.dtype, self.gates = scan.cell == "LSTM", input.dtype, GATES[scan.cell]
        if self.dtype not in DTYPES or len(state) != 1 + lstm:
            raise RuntimeError("The C++ kernel takes float32 or float64, and the whole state of the cell.")
        if not lstm and (weights.hr is not None or weights.peephole is not None):
            raise RuntimeError("Only an LSTM has a projection or peepholes.")
        (rows, inputs), (batch, outputs) = input.shape, state[0].shape
        hidden = outputs if weights.hr is None else state[1].shape[1]
        if min(scan.steps, inputs, hidden, outputs) < 1:
            raise RuntimeError("The C++ kernel needs at least one step, one input and one hidden unit.")
        live_rows(scan, rows, batch)
        kind = list(GATES).index(scan.cell), self.dtype == torch.float64, False, scan.reverse
        self.arguments = _Scan(*kind, scan.steps, batch, rows, inputs, hidden, outputs)
        self.alive: list[Tensor] = []
        height = self.gates * hidden
        biases = (height,), (height,)
        self.weight_shapes = (height, inputs), (height, outputs), *biases, (outputs, hidden), (3, hidden)
        self.output_shape, self.state_shapes = (rows, outputs), ((batch, outputs), (batch, hidden))
        self.saved_shape = rows, _SAVED_SLOTS[scan.cell] * hidden + outputs
        if scan.batch_sizes is not None:
            self.point("batch_sizes", scan.batch_sizes.to(_CPU, torch.int64).contiguous())
        self.read("input", input, (rows, inputs))
        for name, weight, shape in zip(_WEIGHTS, weights, self.weight_shapes, strict=True):
            if weight is not None:
                self.read(name, weight, shape)

    def point(self, name: str, tensor: Tensor) -> Tensor:
        self.alive.append(tensor)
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
        return self.point(name, torch.empty(shape, dtype=self.dtype, device=_CPU))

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

    def _check(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape or tensor.dtype != self.dtype or not is_plain_memory(tensor):
            raise RuntimeError(
                f"Expected {name} to be a dense {self.dtype} tensor of shape {shape} on the CPU, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
            )
        end = (tensor.storage_offset() + span(tensor)) * self.dtype.itemsize
        if end > tensor.untyped_storage().nbytes() and tensor.numel():
            raise RuntimeError(f"The memory of {name} has been freed.")
