"""The live scale of a GradScaler, and the forward passes that reentrant checkpointing replays."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def create_scale(scaler: Any) -> None:
    """A scaler has no scale tensor until its first use."""
    if scaler._scale is None:
        scaler.scale(torch.ones((), device=scaler._device))


def live_scale(scaler: Any) -> Tensor:
    """The tensor that the scaler updates in place."""
    return scaler._scale


def enclosing_function_contexts() -> Iterator[Any]:
    """The `ctx` of each autograd.Function whose forward is running this code."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, torch.autograd.function.FunctionCtx):
                yield first
        frame = frame.f_back
