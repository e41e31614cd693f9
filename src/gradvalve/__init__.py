"""Decide what flows backward in PyTorch, and find out what did."""

from gradvalve import _moved, nn, optim, self_checks  # noqa: F401  (self_checks registers them)
from gradvalve._doctor import check_gradients, doctor
from gradvalve._monitor import monitor
from gradvalve.engine.scaling import loss_scale, set_loss_scale
from gradvalve.hooks import hook, hook_module
from gradvalve.masks import branch, respect_masks, where
from gradvalve.masks.compiled import trainers as _trainers
from gradvalve.optim.attach import attach
from gradvalve.optim.clip_grad import clip_grad_norm_, clip_grad_value_
from gradvalve.rules import (
    AGC,
    AdaGC,
    AutoClip,
    ClipNorm,
    ClipRMS,
    ClipValue,
    NanToNum,
    Normalize,
    Record,
    Rule,
    Scale,
    SkipNonFinite,
    SkipSpike,
    ZClip,
    each,
)
from gradvalve.scanning import scan
from gradvalve.surrogates import ceil, clamp, floor, round, sign, soft_clamp, stop_gradient, straight_through

_moved.add_old_names()
_trainers.register_backend_names()

__version__ = "0.1.0"

__all__ = [
    "AGC",
    "AdaGC",
    "AutoClip",
    "ClipNorm",
    "ClipRMS",
    "ClipValue",
    "NanToNum",
    "Normalize",
    "Record",
    "Rule",
    "Scale",
    "SkipNonFinite",
    "SkipSpike",
    "ZClip",
    "attach",
    "branch",
    "ceil",
    "check_gradients",
    "clamp",
    "clip_grad_norm_",
    "clip_grad_value_",
    "doctor",
    "each",
    "floor",
    "hook",
    "hook_module",
    "loss_scale",
    "monitor",
    "nn",
    "optim",
    "respect_masks",
    "round",
    "scan",
    "set_loss_scale",
    "sign",
    "soft_clamp",
    "stop_gradient",
    "straight_through",
    "where",
]
