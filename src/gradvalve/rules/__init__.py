"""What to do with a gradient. A rule knows no place."""

from gradvalve.rules.adaptive import AGC, AdaGC, AutoClip, ZClip
from gradvalve.rules.base import Rule
from gradvalve.rules.by_norm import ClipNorm, ClipRMS, Normalize
from gradvalve.rules.by_value import ClipValue, NanToNum, Scale
from gradvalve.rules.context import Context
from gradvalve.rules.functions import each
from gradvalve.rules.skipping import SkipNonFinite
from gradvalve.rules.stats import Stats

__all__ = [
    "AGC",
    "AdaGC",
    "AutoClip",
    "ClipNorm",
    "ClipRMS",
    "ClipValue",
    "Context",
    "NanToNum",
    "Normalize",
    "Rule",
    "Scale",
    "SkipNonFinite",
    "Stats",
    "ZClip",
    "each",
]
