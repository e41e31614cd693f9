"""Runs rules for a place."""

from gradvalve.runner.gate import Hook, gated, in_backprop
from gradvalve.runner.resolution import RuleLike, Rules, resolve

__all__ = ["Hook", "RuleLike", "Rules", "gated", "in_backprop", "resolve"]
