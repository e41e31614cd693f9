"""The Triton kernels. They import Triton, so they are loaded only once GRADVALVE_KERNELS=triton asks."""
