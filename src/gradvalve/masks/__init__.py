"""Gradients that leave out the elements a loss never uses."""

from gradvalve.masks.branches import branch
from gradvalve.masks.gates import respect_masks, where

__all__ = ["branch", "respect_masks", "where"]
