"""Mixed precision: autocast, a GradScaler's attributes, and which forward passes a checkpoint will replay."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradvalve._torch.patches import call_stack


def create_scale(scaler: Any) -> None:
    """A scaler has no scale tensor until its first use."""
    if scaler._scale is None:
        scaler.scale(torch.ones((), device=scaler._device))


def live_scale(scaler: Any) -> Tensor:
    """The tensor that the scaler updates in place."""
    return scaler._scale


def has_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def has_found_inf(scaler: Any, optimizer: Optimizer) -> bool:
    """Since the scaler's last update. The gradients that held it may be gone by now."""
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return any(state.get("found_inf_per_device", {}).values())


def stepping_scaler() -> Any:
    """The GradScaler whose `step` is running this code, if there is one."""
    owners = (frame.f_locals.get("self") for frame in call_stack() if frame.f_code.co_name == "step")
    return next((owner for owner in owners if isinstance(owner, GradScaler) and owner.is_enabled()), None)


def enclosing_function_contexts() -> Iterator[Any]:
    """The `ctx` of each autograd.Function whose forward is running this code."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    for frame in call_stack():
        if (code := frame.f_code).co_name == "forward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, torch.autograd.function.FunctionCtx):
                yield first


def forget_scaler(optimizer: Optimizer) -> None:
    """A GradScaler leaves these on a fused optimizer whose step raises, and would use them again."""
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)


def scaler_found_inf(optimizer: Optimizer) -> Tensor | None:
    """A GradScaler calls a fused optimizer even on overflow, and tells it so by this flag."""
    return None if (found := getattr(optimizer, "found_inf", None)) is None else torch.as_tensor(found)


def take_pending_scale(optimizer: Any) -> Tensor | None:
    """The scale that a GradScaler has left a fused optimizer to divide by. The caller must now do that."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        optimizer.grad_scale = None
    return scale


def autocast_is_on(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
