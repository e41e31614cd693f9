"""The weights as they were before a step: to measure its update, and to undo it if it fails."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import ASGD, Optimizer

from gradvalve.engine import shards
from gradvalve.kernels import elementwise
from gradvalve.kernels.numerics import differs
from gradvalve.kernels.program import Op
from gradvalve.optim import weight_copies
from gradvalve.optim.parameters import Member, describe, is_standard, writable_values


class Snapshot:
    """`buffers` are kept from step to step, since fresh memory costs more than the copy does."""

    def __init__(self, optimizer: Optimizer, buffers: dict[int, Tensor]) -> None:
        self.members: list[Member] = []
        self.values = buffers  # By each member's number.
        # Not the optimizer itself, which holds this object after a failed step: that would be a reference cycle.
        self._asgd_state = optimizer.state if isinstance(optimizer, ASGD) else None
        # ASGD's average of each weight ("ax"), and the rate at which that moves ("mu").
        self._averages: dict[Tensor, tuple[Tensor, Tensor]] = {}
        # Each parameter that `unshare` has taken, its shared data, and the values that those had then.
        self._unshared: list[tuple[Tensor, Tensor, Tensor]] = []

    def take(self, members: list[Member]) -> None:
        sources = writable_values([member.weight for member in members])
        spare, self.members = self.values.copy(), []
        self.values.clear()
        for member, source in zip(members, sources, strict=True):
            copy = spare.pop(member.number, None)
            if copy is None or _metadata(copy) != _metadata(source):
                copy = torch.empty_like(source)
            self.values[member.number] = copy
        if sources:
            elementwise.run([Op("load", (sources,)), Op("store", (list(self.values.values()),), (1.0,))])
        self._averages = {w: (s["ax"].clone(), s["mu"].clone()) for w, s in self._asgd_states(members)}
        self.members = members

    def has_moved(self, member: Member) -> bool:
        return bool(differs(writable_values([member.weight])[0], self.values[member.number]).any())

    def restore(self) -> None:
        for member in self.members:
            writable_values([member.weight])[0].copy_(self.values[member.number])
        for weight, state in self._asgd_states(self.members):
            state["ax"].copy_(self._averages.get(weight, (weight,))[0])

    def correct_averages(self, members: list[Member], proposed: dict[Tensor, Tensor]) -> None:
        """ASGD has averaged the `proposed` weights. This puts the limited weights in their place in the average."""
        for weight, state in self._asgd_states(members):
            state["ax"] += self._averages.get(weight, (None, 1))[1] * (weight - proposed[weight])

    def _asgd_states(self, members: list[Member]) -> list[tuple[Tensor, dict[str, Any]]]:
        states = self._asgd_state
        return [(m.weight, states[m.weight]) for m in members if states.get(m.weight)] if states else []

    def unshare(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        """Points parameters in shared memory, as under Hogwild, to private copies until `publish`.

        Old minus new weights would otherwise count other processes' steps as a part of this one.
        """
        shared = list(filter(_is_shared, weights))
        if shared and not is_standard(optimizer) and (viewed := weight_copies.viewed_by(optimizer, shared)):
            raise ValueError(
                f"{describe(optimizer, viewed[0])} is in shared memory, and {type(optimizer).__name__} keeps a view "
                "of it, so attach(updates=...) cannot tell its steps from those of other processes. Use grads=, or "
                "a gv.optim.Chain with the rule after LR."
            )
        for weight in shared:
            self._unshared.append((weight, weight.data, start := weight.data.clone()))
            weight.data = start.clone()

    def publish(self) -> None:
        """Adds what has changed to the shared weights, and points the parameters back to them."""
        while self._unshared:
            weight, shared, start = self._unshared[-1]
            private, weight.data = weight.data, shared
            del self._unshared[-1]
            # Ctrl-C came before `unshare` replaced the data, or just after an earlier `publish` put it back.
            if private.data_ptr() == shared.data_ptr():
                continue
            shared += (change := torch.where(private == start, 0, private - start))
            # Adds that sum's rounding error, so that a single process gets exactly the bits that it computed.
            if (rest := (private - (start + change)).nan_to_num(0, 0, 0)).any():
                shared += rest


def _is_shared(weight: Tensor) -> bool:
    is_ordinary = weight.is_cpu and weight.layout is torch.strided and not shards.is_sharded(weight)
    return is_ordinary and weight.untyped_storage().is_shared()


def _metadata(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()
