"""The hot loops in PyTorch (`reference`, `foreach`), C++ (`cpu`) and Triton, and the choice between them."""

from gradvalve.kernels.selection import backend, describe, forced, instruction_set, native_function

__all__ = ["backend", "describe", "forced", "instruction_set", "native_function"]
