"""The C++ kernels. Each module checks device, dtype, shape and strides before it passes a pointer."""
