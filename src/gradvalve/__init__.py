"""Decide what flows backward in PyTorch, and find out what did."""
