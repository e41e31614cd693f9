"""Decide what flows backward in PyTorch, and find out what did."""

from gradvalve.masks import branch, respect_masks, where

__all__ = ["branch", "respect_masks", "where"]
