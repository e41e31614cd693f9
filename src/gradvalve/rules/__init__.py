"""The built-in rules: formulas only, the same in a hook and at an optimizer."""

from gradvalve.engine.context import Context
from gradvalve.engine.rule import Rule
from gradvalve.engine.stats import Stats
from gradvalve.rules.adaptive import AGC, AdaGC, AutoClip, ZClip
from gradvalve.rules.by_norm import ClipNorm, ClipRMS, Normalize
from gradvalve.rules.by_value import ClipValue, NanToNum, Scale
from gradvalve.rules.functions import each
from gradvalve.rules.recording import Record
from gradvalve.rules.skipping import SkipNonFinite, SkipSpike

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
    "Record",
    "Rule",
    "Scale",
    "SkipNonFinite",
    "SkipSpike",
    "Stats",
    "ZClip",
    "each",
]
