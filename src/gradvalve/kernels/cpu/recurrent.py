"""The recurrent time loop in C++, forward and backward."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ..recurrent import GATES, Clip, Scan, State, Weights, live_rows
from ..selection import native_function
from . import buffers

DTYPES = (torch.float32, torch.float64)
_SAVED_SLOTS = {"LSTM": 5, "GRU": 4, "RNN_TANH": 1, "RNN_RELU": 1}
_WEIGHT_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "peephole")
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
        *_fields(ctypes.c_int64, "cell is_double is_backward reverse record steps batch rows inputs hidden"),
        *_fields(ctypes.c_int64, "outputs unit_groups row_groups output_stride"),
        *_fields(_Clip, "gate_clip state_clip"),
        *_fields(ctypes.c_void_p, f"batch_sizes input {' '.join(_WEIGHT_FIELDS)} h c output saved"),
        *_fields(ctypes.c_void_p, " ".join(f"grad_{name}" for name in ("input", *_WEIGHT_FIELDS))),
        *_fields(ctypes.c_void_p, "trace workspace"),
    )


def saved_width(cell: str, weights: Weights) -> int:
    """The number of values that `forward` saves for each row."""
    return _SAVED_SLOTS[cell] * (weights.hh.shape[0] // GATES[cell]) + weights.hh.shape[1]


def forward(
    scan: Scan, input: Tensor, state: State, weights: Weights, save: bool
) -> tuple[Tensor, State, Tensor]:
    """The output, the last state, and what `backward` needs: nothing unless `save`."""
    call = _Call(scan, input, state, weights)
    output = call.write("output", len(input), call.outputs)
    width = saved_width(scan.cell, weights)
    saved = call.borrow("saved", len(input), width) if save else input.new_empty(0, width)
    threads = torch.get_num_threads()
    while (granted := call.run(threads)) is not None:
        threads = granted
    return output, call.state, saved


def backward(
    scan: Scan,
    input: Tensor,
    weights: Weights,
    saved: Tensor,
    grad_output: Tensor,
    grad_state: State,
    wanted: Sequence[bool],
    gate_clip: Clip | None,
    state_clip: Clip | None,
    record: bool,
) -> tuple[Tensor | None, State, list[Tensor | None], Tensor | None]:
    """Gradients of the input, the first state and the weights; `wanted` covers the input and the weights.

    Last, if anything is clipped or recorded, a `(steps, 2, 3)` trace: for the gates and for the state, the
    raw norm (if recorded), the share of elements changed, and the largest value compared with the limit.
    """
    call = _Call(scan, input, grad_state, weights)
    arguments = call.arguments
    arguments.is_backward, arguments.record = True, record
    arguments.gate_clip, arguments.state_clip = _native_clip(gate_clip), _native_clip(state_clip)
    call.read("saved", saved, len(input), saved_width(scan.cell, weights))
    call.read_rows("output", grad_output, len(input), call.outputs)
    grad_input = call.write("grad_input", *input.shape) if wanted[0] else None
    trace = None
    if gate_clip or state_clip or record:
        trace = torch.empty(scan.steps, 2, 3, dtype=torch.float64, device="cpu")
        arguments.trace = trace.data_ptr()
    threads: int | None = torch.get_num_threads()
    while threads is not None:
        copies = call.grid(threads)[1]
        grads = [
            call.write(f"grad_{name}", *(copies,)[: copies > 1], *weight.shape)
            if want and weight is not None
            else None
            for name, weight, want in zip(_WEIGHT_FIELDS, weights, wanted[1:], strict=True)
        ]
        threads = call.run(threads)
    if copies > 1:
        grads = [None if grad is None else grad.sum(0) for grad in grads]
    return grad_input, call.state, grads, trace


def _native_clip(clip: Clip | None) -> _Clip:
    if clip is None:
        return _Clip()
    return _Clip(1 if clip.order is None else 2, clip.low, clip.high, clip.order or 0, *clip[3:])


class _Call:
    """Checks each tensor before its pointer is taken, and keeps it alive."""

    def __init__(self, scan: Scan, input: Tensor, state: State, weights: Weights) -> None:
        lstm = scan.cell == "LSTM"
        if input.dtype not in DTYPES or input.dim() != 2 or weights.hh.dim() != 2 or len(state) != 1 + lstm:
            raise RuntimeError(
                "The C++ kernel takes float32 or float64 matrices, and the cell's whole state."
            )
        (rows, inputs), (height, self.outputs) = input.shape, weights.hh.shape
        batch, hidden = len(state[0]), height // GATES[scan.cell]
        if min(scan.steps, inputs, hidden, self.outputs) < 1:
            raise RuntimeError("The C++ kernel needs at least one step, one input and one hidden unit.")
        if not lstm and (weights.hr is not None or weights.peephole is not None):
            raise RuntimeError("Only an LSTM has a projection or peepholes.")
        live_rows(scan, rows, batch)
        self.dtype, self.alive = input.dtype, dict[str, Tensor]()
        cell, is_double = list(GATES).index(scan.cell), input.dtype == torch.float64
        self.arguments = _Scan(cell, is_double, False, scan.reverse, False, scan.steps, batch, rows, inputs)
        self.arguments.hidden, self.arguments.outputs = hidden, self.outputs
        if scan.batch_sizes is not None:
            self._point("batch_sizes", scan.batch_sizes.to("cpu", torch.int64).contiguous())
        self.read("input", input, rows, inputs)
        height, width = GATES[scan.cell] * hidden, hidden if weights.hr is None else self.outputs
        shapes = (height, inputs), (height, width), (height,), (height,), (width, hidden), (3, hidden)
        for name, weight, shape in zip(_WEIGHT_FIELDS, weights, shapes, strict=True):
            if weight is not None:
                self.read(name, weight, *shape)
        for name, part, size in zip("hc", state, (width, hidden), strict=False):
            self._check(name, part, (batch, size))
            self._point(name, part.clone(memory_format=torch.contiguous_format))
        self.state = tuple(self.alive[name] for name in "hc"[: len(state)])

    def read(self, name: str, tensor: Tensor, *shape: int) -> None:
        self._check(name, tensor, shape)
        self._point(name, tensor.resolve_neg().contiguous())

    def read_rows(self, name: str, tensor: Tensor, *shape: int) -> None:
        """Without a copy for a slice of columns, nor for the repeated row that `sum` sends back."""
        self._check(name, tensor, shape)
        repeated = tensor.stride(0) == 0
        tensor = (tensor[:1] if repeated else tensor).resolve_neg()
        self._point(name, tensor := tensor if tensor.stride(1) == 1 else tensor.contiguous())
        self.arguments.output_stride = 0 if repeated else tensor.stride(0)

    def write(self, name: str, *shape: int) -> Tensor:
        return self._point(name, torch.empty(shape, dtype=self.dtype, device="cpu"))

    def borrow(self, name: str, *shape: int) -> Tensor:
        return self._point(name, buffers.borrow(shape, self.dtype))

    def grid(self, threads: int) -> tuple[int, int]:
        """Unit groups and row groups. Rows need no meeting, but each row group reads all the weights."""
        batch, weight_hh = self.arguments.batch, self.alive["weight_hh"]
        threads = max(1, min(threads, batch * weight_hh.numel() // _PRODUCTS_PER_THREAD))
        most_unit_groups = max(1, min(self.arguments.hidden // 16, self.outputs, threads))
        grids = [
            (units, max(1, min(threads // units, batch // 4))) for units in range(1, most_unit_groups + 1)
        ]
        return max(grids, key=lambda g: (g[0] * g[1], -max(weight_hh.nbytes // g[0], _CACHED_WEIGHT_BYTES)))

    def run(self, threads: int) -> int | None:
        """None once it is done, else the smaller number of threads that OpenMP will grant."""
        arguments = self.arguments
        arguments.unit_groups, arguments.row_groups = self.grid(threads)
        measure = native_function("recurrent_workspace")
        measure.restype = ctypes.c_int64
        self.borrow("workspace", measure(ctypes.byref(arguments)) // self.dtype.itemsize)
        granted = native_function("recurrent_run")(ctypes.byref(arguments))
        return granted if granted < arguments.unit_groups * arguments.row_groups else None

    def _check(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape or tensor.dtype != self.dtype or not tensor.is_cpu or tensor.is_sparse:
            raise RuntimeError(
                f"Expected {name} to be a dense {self.dtype} tensor of shape {shape} on the CPU, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
            )
        last = sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
        if (
            tensor.numel()
            and (tensor.storage_offset() + last) * tensor.itemsize >= tensor.untyped_storage().nbytes()
        ):
            raise RuntimeError(f"The memory of {name} has been freed.")

    def _point(self, name: str, tensor: Tensor) -> Tensor:
        self.alive[name] = tensor
        setattr(self.arguments, name, tensor.data_ptr())
        return tensor
