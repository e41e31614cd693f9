"""Element-wise programs and norms in a fixed number of PyTorch operations: the default on an accelerator."""
