"""Autocast, which must not lower the precision of a rule or of a recurrence."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def autocast_is_on(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
