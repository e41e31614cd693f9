"""A warning whose condition is computed on the device."""

import torch
from torch import Tensor


class Alarm:
    def __init__(self) -> None:
        self._warned = False
        self._arriving: Tensor | None = None

    def goes_off(self, condition: bool | Tensor) -> bool:
        """True the first time that the condition holds, and never again."""
        if self._warned or (isinstance(condition, Tensor) and condition.is_meta):
            return False
        if isinstance(condition, Tensor) and condition.is_cuda:
            # The flag is read a step late, from pinned memory, so that the host never waits.
            if self._arriving is None:
                self._arriving = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            earlier = bool(self._arriving)
            self._arriving.copy_(condition, non_blocking=True)
            condition = earlier
        self._warned = bool(condition)
        return self._warned
