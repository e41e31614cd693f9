"""The kernels in plain PyTorch: the oracle of the fast ones, and their fallback."""
